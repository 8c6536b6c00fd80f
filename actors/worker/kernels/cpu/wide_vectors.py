"""Loads, stores and reduces the wide vectors that `simd.VectorType` describes."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, inline
from actors.worker.kernels.cpu.simd import (
    NUM_PARTS,
    WIDE_LANES,
    VectorType,
    broadcast,
    load,
    load_masked,
    maximum,
    reduce_max,
    store,
)


def _return_argument(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """A wide vector and a tuple of its parts have the same representation."""
    return args[0]


def _join_parts(typing_context: Any, parts: Any) -> Any:
    return VectorType(parts.dtype.element_type, is_wide=True)(parts), _return_argument


def _split_parts(typing_context: Any, x: Any) -> Any:
    return types.UniTuple(VectorType(x.element_type), NUM_PARTS)(x), _return_argument


join_parts: Any = intrinsic(_join_parts)
split_parts: Any = intrinsic(_split_parts)


@inline
def broadcast_wide(value: float) -> Any:
    part = broadcast(value)
    return join_parts((part, part, part, part))


@inline
def load_wide(pointer: Any, index: int) -> Any:
    return join_parts(
        (
            load(pointer, index),
            load(pointer, index + LANES),
            load(pointer, index + 2 * LANES),
            load(pointer, index + 3 * LANES),
        )
    )


@inline
def load_wide_masked(pointer: Float32Ptr, index: int, end: int) -> Any:
    """Like `load_wide`, but elements at or past `end` are not read, and their lanes contain 0."""
    if index + WIDE_LANES <= end:
        return load_wide(pointer, index)
    return join_parts(
        (
            load_masked(pointer, index, end, 0.0),
            load_masked(pointer, index + LANES, end, 0.0),
            load_masked(pointer, index + 2 * LANES, end, 0.0),
            load_masked(pointer, index + 3 * LANES, end, 0.0),
        )
    )


@inline
def store_wide(pointer: Any, index: int, value: Any) -> None:
    first, second, third, fourth = split_parts(value)
    store(pointer, index, first)
    store(pointer, index + LANES, second)
    store(pointer, index + 2 * LANES, third)
    store(pointer, index + 3 * LANES, fourth)


@inline
def sum_parts(x: Any) -> Any:
    first, second, third, fourth = split_parts(x)
    return (first + second) + (third + fourth)


@inline
def reduce_wide_max(x: Any) -> Any:
    first, second, third, fourth = split_parts(x)
    return reduce_max(maximum(maximum(first, second), maximum(third, fourth)))
