import gc

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        skip_unsupported_fp8(item)
    if torch.cuda.is_available():
        gc.collect()  # frees earlier tests' KV caches


def skip_unsupported_fp8(item):
    """A test of CUDA kernels that uses fp8 must have it in its name or its parameters' ids."""
    if "fp8" in item.name and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs compute capability 8.9")


@pytest.fixture
def triton_interpreter(request):
    """For tests of CUDA kernels, which run in Triton's interpreter unless there is a GPU."""
    from benchmarks.harness.triton_interpreter import patch_interpreter  # imports Triton

    skip_unsupported_fp8(request.node)
    with patch_interpreter():
        yield
