import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import actors.worker.kernels.cuda

ROOT = Path(__file__).parents[3]


def compile_kernels(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.worker.cuda.compile_kernels", *arguments]
    return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))


@pytest.fixture(scope="module")
def sm90_report():
    return compile_kernels("90")


def test_every_kernel_compiles_for_sm90(sm90_report):
    sources = Path(actors.worker.kernels.cuda.__file__).parent.glob("*.py")
    kernel_names = {name for source in sources for name in re.findall(r"def (_\w+_kernel)\(", source.read_text())}
    assert {kernel["name"] for kernel in sm90_report["compiled"]} == kernel_names
    assert all(kernel["fits"] and kernel["waits"] == kernel["starts_early"] for kernel in sm90_report["compiled"])


def test_warm_up_compiles_every_variant_that_steps_need(sm90_report):
    assert sm90_report["late"] == []


@pytest.mark.slow
def test_matrix_loops_stay_in_registers_on_sm90():
    kernels = compile_kernels("90", "--machine-code")["compiled"]
    assert [kernel for kernel in kernels if kernel["loop_spills"]] == []
    assert [kernel for kernel in kernels if "gemm" in kernel["name"] and kernel["loop_shared_stores"]] == []
