"""Tests the code that is generated for CPUs other than the host's."""

import os
import platform
import re
import subprocess
import sys

import pytest


def run_in_subprocess(*function_names, **environment):
    command = [sys.executable, "-m", "tests.worker.cpu.other_cpus", *function_names]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_emulated_avx512_kernels_match_reference():
    run_in_subprocess("emulate_avx512", "check_common_ops", "check_mxfp4_and_gated_delta_rule")


@pytest.mark.slow
def test_generic_kernels_match_reference():
    run_in_subprocess("check_common_ops", NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_matmul_uses_dot_product_instructions_on_zen_5(tmp_path):
    features = "+avx2,+avx512f,+avx512bw,+avx512vnni,+avx512bf16"
    target = {"NUMBA_CPU_NAME": "znver5", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assembly = run_in_subprocess("print_matmul_assembly", **target)
    assert all(re.search(f"{name}.*zmm", assembly) for name in ("vdpbf16ps", "vpdpbusd", "vpshufb"))
