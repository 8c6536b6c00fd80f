"""Rounds vectors to int16, and multiplies them with Winograd's inner product. `int16_formats.py` has the arithmetic.

A word is a pair of int16. A row is a sequence of k-steps of two words. A strip is STRIP_WIDTH columns of a right
operand: for each k-step, the first word of every column and then the second word. All of it requires AVX2.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from actors.worker.kernels.cpu.formats import I16_VECTOR, multiply_add_pairs
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int32Ptr, inline
from actors.worker.kernels.cpu.simd import (
    I32_VECTOR,
    WIDE_LANES,
    Builder,
    FloatVector,
    IntVector,
    absolute,
    advance,
    broadcast,
    define_intrinsic,
    fma,
    i32,
    load,
    maximum,
    reduce_sum,
    reinterpret,
    store,
)
from actors.worker.kernels.cpu.wide_vectors import (
    broadcast_wide,
    join_parts,
    load_wide_masked,
    reduce_wide_max,
    split_parts,
    sum_parts,
)

STRIP_WIDTH = WIDE_LANES
STRIP_STEP_WORDS = 2 * STRIP_WIDTH
MIN_SCALE = 1e-22  # values whose squares underflow stay far below the limits at this scale


@define_intrinsic(lambda low, high: (IntVector, FloatVector, FloatVector))
def _round_to_words(builder: Builder, low: Any, high: Any) -> Any:
    """Return the nearest integers to `low` and then `high`."""
    integers = [builder.call_function("llvm.x86.avx.cvt.ps2dq.256", I32_VECTOR, half) for half in (low, high)]
    words = builder.bitcast(builder.call_function("llvm.x86.avx2.packssdw", I16_VECTOR, *integers), I32_VECTOR)
    return builder.shuffle(words, (0, 1, 4, 5, 2, 3, 6, 7))  # the instruction packs within 16-byte lanes


@define_intrinsic(lambda x, y: (IntVector, IntVector, IntVector))
def add_words(builder: Builder, x: Any, y: Any) -> Any:
    return builder.bitcast(builder.add(builder.bitcast(x, I16_VECTOR), builder.bitcast(y, I16_VECTOR)), I32_VECTOR)


@define_intrinsic(lambda x, y: (IntVector, IntVector, IntVector))
def subtract_words(builder: Builder, x: Any, y: Any) -> Any:
    return builder.bitcast(builder.sub(builder.bitcast(x, I16_VECTOR), builder.bitcast(y, I16_VECTOR)), I32_VECTOR)


@define_intrinsic(lambda x, y: (IntVector, IntVector, IntVector))
def multiply_words(builder: Builder, x: Any, y: Any) -> Any:
    """Return the int32 dot product of each lane's two words."""
    return multiply_add_pairs(builder, builder.bitcast(x, I16_VECTOR), builder.bitcast(y, I16_VECTOR))


@define_intrinsic(lambda words: (IntVector, IntVector))
def multiply_adjacent_words(builder: Builder, words: Any) -> Any:
    """Return a . b in both lanes of each k-step (a, b) of a row."""
    return multiply_words(builder, words, builder.shuffle(words, [lane ^ 1 for lane in range(LANES)]))


@define_intrinsic(lambda terms: (types.int32, IntVector))
def compute_correction(builder: Builder, terms: Any) -> Any:
    """Return a row's correction, given the sum of `multiply_adjacent_words` over its vectors."""
    even_lanes = builder.shuffle(terms, range(0, LANES, 2))
    return builder.neg(builder.call_function(f"llvm.vector.reduce.add.v{LANES // 2}i32", i32, even_lanes))


@inline
def compute_scale(values: Float32Ptr, size: int, max_magnitude: float, max_norm: float) -> np.float32:
    """Return the smallest divisor that brings `values` within both limits. It is not finite if a value is not."""
    magnitudes = broadcast_wide(0.0)
    squares = broadcast_wide(0.0)
    for i in range(0, size, WIDE_LANES):
        vector = load_wide_masked(values, i, size)
        magnitudes = maximum(absolute(vector), magnitudes)
        squares = fma(vector, vector, squares)
    magnitude_scale = max(reduce_wide_max(magnitudes) * np.float32(1 / max_magnitude), np.float32(MIN_SCALE))
    norm_scale = np.sqrt(reduce_sum(sum_parts(squares))) * np.float32(1 / max_norm)
    return np.maximum(norm_scale, magnitude_scale)  # unlike `max`, it propagates a NaN


@inline
def store_rounded(row: Int32Ptr, index: int, values: Any) -> Any:
    """Round a wide vector to the int16 of `row` from `index` on. Return its terms for `compute_correction`."""
    first, second, third, fourth = split_parts(values)
    low_words = _round_to_words(first, second)
    high_words = _round_to_words(third, fourth)
    store(row, index >> 1, low_words)
    store(row, (index >> 1) + LANES, high_words)
    return multiply_adjacent_words(low_words) + multiply_adjacent_words(high_words)


@inline
def quantize_row(values: Float32Ptr, size: int, scale: np.float32, out: Int32Ptr) -> int:
    """Write `values` / `scale` to `out`, with zeros up to a multiple of WIDE_LANES. Return their correction."""
    inverse_scale = np.float32(1) / scale
    terms = reinterpret(broadcast(0.0))
    for i in range(0, size, WIDE_LANES):
        terms += store_rounded(out, i, load_wide_masked(values, i, size) * inverse_scale)
    return compute_correction(terms)


@define_intrinsic(lambda x: (IntVector, IntVector))
def _keep_order(builder: Builder, x: Any) -> Any:
    """Return `x`. LLVM does not reorder these calls, and so computes their arguments in program order."""
    return builder.asm(ir.FunctionType(x.type, [x.type]), "", "=x,0", [x], side_effect=True)


@inline
def _accumulate_part(state: tuple, first_word: int, second_word: int, strip: Int32Ptr, column: int) -> tuple:
    """`state` is a vector of sums and the previous k-step's products.

    Adding the products one k-step late keeps an addition from waiting in the scheduler for its multiplication.
    """
    sums, previous_products = state
    first_sums = _keep_order(add_words(first_word, load(strip, STRIP_WIDTH + column)))
    second_sums = _keep_order(add_words(second_word, load(strip, column)))
    products = _keep_order(multiply_words(first_sums, second_sums))
    return _keep_order(sums + previous_products), products


@inline
def multiply_strip(
    row: Int32Ptr, row_correction: int, strip: Int32Ptr, strip_corrections: Int32Ptr, num_steps: int
) -> Any:
    """Return the dot products as a wide vector. `num_steps` must be even, and the strip should be in the L1 cache."""
    row_corrections = reinterpret(broadcast(0.0)) + row_correction
    first = (row_corrections, load(strip_corrections, 0))
    second = (row_corrections, load(strip_corrections, LANES))
    third = (row_corrections, load(strip_corrections, 2 * LANES))
    fourth = (row_corrections, load(strip_corrections, 3 * LANES))
    for _ in range(num_steps >> 1):
        for _ in range(2):
            first_word = row[0]
            second_word = row[1]
            first = _accumulate_part(first, first_word, second_word, strip, 0)
            second = _accumulate_part(second, first_word, second_word, strip, LANES)
            third = _accumulate_part(third, first_word, second_word, strip, 2 * LANES)
            fourth = _accumulate_part(fourth, first_word, second_word, strip, 3 * LANES)
            row = advance(row, 2)
            strip = advance(strip, STRIP_STEP_WORDS)
    return join_parts((first[0] + first[1], second[0] + second[1], third[0] + third[1], fourth[0] + fourth[1]))
