"""The disk cache key of compiled kernels covers every source that is compiled into them."""

import ast
import functools
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from actors.worker.kernels import gumbel, specs
from actors.worker.kernels.cpu import int8_formats, jit, microkernel
from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import inline
from actors.worker.kernels.cpu.simd import cast_pointer
from actors.worker.quantization import quantized_weight

# These modules run only in Python. Any value that they give to a kernel is a runtime argument or part of the key.
HOST_MODULES = {"backend", "draft_ops", "eager", "encoder_backend", "executor", "recorder"}


def iter_imported_modules(path):
    """Yield the project modules that `path` imports, except those from which it imports only annotations."""
    tree = ast.parse(path.read_text())
    annotations = [getattr(node, field, None) for node in ast.walk(tree) for field in ("annotation", "returns")]
    annotation_nodes = {node for annotation in annotations if annotation for node in ast.walk(annotation)}
    used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in annotation_nodes}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("actors"):
            module = importlib.import_module(node.module)
            for alias in node.names:
                if (alias.asname or alias.name) in used_names:
                    value = getattr(module, alias.name, None)
                    if value is None:  # a submodule that has not been imported yet
                        value = importlib.import_module(f"{node.module}.{alias.name}")
                    yield value if inspect.ismodule(value) else module


def test_source_paths_include_every_module_that_kernels_import():
    imported_paths = {
        Path(module.__file__)
        for path in jit.SOURCE_PATHS
        if path.stem not in HOST_MODULES
        for module in iter_imported_modules(path)
    }
    assert Path(gumbel.__file__) in imported_paths
    assert imported_paths <= set(jit.SOURCE_PATHS)


@pytest.mark.parametrize("module", [gumbel, specs, quantized_weight, microkernel], ids=lambda module: module.__name__)
def test_cache_key_changes_when_a_source_changes(module, monkeypatch):
    original_key = jit.compute_cache_key(())
    read_bytes = Path.read_bytes

    def read_edited_bytes(path):
        return read_bytes(path) + b"EDITED = 1" if path == Path(module.__file__) else read_bytes(path)

    monkeypatch.setattr(jit, "_hash_sources", functools.cache(jit._hash_sources.__wrapped__))
    monkeypatch.setattr(Path, "read_bytes", read_edited_bytes)
    assert jit.compute_cache_key(()) != original_key


def test_cache_key_differs_between_formats():
    assert jit.compute_cache_key((int8_formats.Int4(),)) != jit.compute_cache_key((int8_formats.Mxfp4(),))


def test_kernels_of_bfloat16_linear_layer_load_from_disk_cache_in_next_process():
    script = """
import torch
from actors.worker.kernels.cpu import activation_packing, matmul, packing
format = packing.select_format(torch.zeros(1, 1, dtype=torch.bfloat16))
kernels = [matmul.compile_matmul(format), activation_packing.compile_pack_activations(format)]
print(*(kernel.cfunc.cache_hits for kernel in kernels))
"""
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert outputs[1].split() == ["1", "1"]


def test_jitable_call_keeps_a_store_through_a_temporary_pointer():
    @inline
    def store_quotient(address):
        cast_pointer(address, np.int64)[0] = ceil_div(7, 2)

    out = np.zeros(1, np.int64)
    numba.njit(lambda address: store_quotient(address))(out.ctypes.data)
    assert out[0] == 4
