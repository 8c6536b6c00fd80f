"""Encodes a kernel call as the array of 64-bit words that the thread pool executes."""

import struct
from typing import Any

import numpy as np
from torch import Tensor

from actors.worker.kernels.cpu.jit import CompiledKernel, Float64Bits

CALL_WORDS = 24  # an encoded call is the kernel's address, its arguments, and zero padding
_NUM_POOL_ARGUMENTS = 3  # the thread pool passes `worker`, `scratch` and `metadata`


def encode_call(kernel: CompiledKernel, /, **arguments: Any) -> list[int]:
    """Bind `arguments` to the parameters of `kernel` by name. Raise TypeError if one is missing, unknown or mistyped.

    A pointer argument is a tensor, an array, or None for a null pointer. The caller must keep its memory alive.
    """
    names = list(kernel.parameter_types)[_NUM_POOL_ARGUMENTS:]
    if arguments.keys() != set(names):
        missing = [name for name in names if name not in arguments]
        unknown = [name for name in arguments if name not in names]
        raise TypeError(f"{kernel.name}: missing arguments {missing}, unknown arguments {unknown}")
    if len(names) >= CALL_WORDS:
        raise TypeError(f"{kernel.name} has {len(names)} arguments, but CALL_WORDS allows at most {CALL_WORDS - 1}")
    words = [kernel.cfunc.address, *[_encode_argument(kernel, name, arguments[name]) for name in names]]
    return words + [0] * (CALL_WORDS - len(words))


def _encode_argument(kernel: CompiledKernel, name: str, value: Any) -> int:
    parameter_type = kernel.parameter_types[name]
    if parameter_type is int:
        if isinstance(value, (int, np.integer)):
            return int(value)
        expected = "an integer"
    elif parameter_type is Float64Bits:
        if isinstance(value, (int, float)):
            return struct.unpack("q", struct.pack("d", value))[0]
        expected = "a float"
    else:
        if isinstance(value, np.ndarray):
            return value.ctypes.data
        if isinstance(value, Tensor):
            return value.data_ptr()
        if value is None:
            return 0
        expected = "a tensor, an array or None"
    raise TypeError(f"{kernel.name}: argument {name} must be {expected}, got {value!r}")
