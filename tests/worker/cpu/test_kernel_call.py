from types import SimpleNamespace

import numpy as np
import pytest
import torch

from actors.worker.kernels.cpu.jit import CompiledKernel, Float32Ptr, Float64Bits, Int64Ptr
from actors.worker.kernels.cpu.kernel_call import CALL_WORDS, encode_call

ADDRESS = 0x1000
VALID_ARGUMENTS = {"x": None, "size": 3, "eps": 0.5}


def make_kernel(**parameter_types):
    pool_parameter_types = {"worker": Int64Ptr, "scratch": Float32Ptr, "metadata": Int64Ptr}
    return CompiledKernel("example_kernel", SimpleNamespace(address=ADDRESS), pool_parameter_types | parameter_types)


KERNEL = make_kernel(x=Float32Ptr, size=int, eps=Float64Bits)


def test_encode_call_orders_arguments_by_parameter():
    x = torch.zeros(3)
    words = encode_call(KERNEL, eps=0.5, size=3, x=x)
    assert words == [ADDRESS, x.data_ptr(), 3, np.float64(0.5).view(np.int64), *[0] * (CALL_WORDS - 4)]


def test_encode_call_converts_an_integer_for_a_float_parameter():
    assert encode_call(KERNEL, x=None, size=3, eps=1) == encode_call(KERNEL, x=None, size=3, eps=1.0)


@pytest.mark.parametrize("name", VALID_ARGUMENTS)
def test_encode_call_rejects_missing_argument(name):
    arguments = {key: value for key, value in VALID_ARGUMENTS.items() if key != name}
    with pytest.raises(TypeError, match=rf"example_kernel: missing arguments \['{name}'\]"):
        encode_call(KERNEL, **arguments)


@pytest.mark.parametrize("name", ["stride", "scratch"])
def test_encode_call_rejects_unknown_argument(name):
    with pytest.raises(TypeError, match=rf"unknown arguments \['{name}'\]"):
        encode_call(KERNEL, **VALID_ARGUMENTS, **{name: 1})


@pytest.mark.parametrize(
    ("name", "value"), [("x", 3), ("size", 0.5), ("size", None), ("size", torch.zeros(1)), ("eps", None)]
)
def test_encode_call_rejects_mistyped_argument(name, value):
    with pytest.raises(TypeError, match=f"argument {name} must be"):
        encode_call(KERNEL, **VALID_ARGUMENTS | {name: value})


def test_encode_call_rejects_kernel_with_too_many_parameters():
    names = [f"argument_{index}" for index in range(CALL_WORDS)]
    with pytest.raises(TypeError, match="CALL_WORDS"):
        encode_call(make_kernel(**dict.fromkeys(names, int)), **dict.fromkeys(names, 0))
