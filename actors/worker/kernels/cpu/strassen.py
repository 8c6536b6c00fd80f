"""The linear layers of encoders on AVX2: one level of Strassen's algorithm over Winograd's inner product.

The quadrants of the activations are the two rows of a pair by the two halves of a group of inputs. Those of the weights
are these halves by the two strips of a block of outputs. The arithmetic is exact modulo 2^32, so a row's result is that
of a plain matmul, whichever row it is paired with.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from actors.worker.kernels.cpu.int_math import ceil_div, round_up
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int32Ptr, Int64Ptr, inline, jitable, kernel_factory
from actors.worker.kernels.cpu.metadata import NUM_TOKENS
from actors.worker.kernels.cpu.simd import (
    CACHE_LINE_BYTES,
    WIDE_LANES,
    advance,
    broadcast,
    cast_pointer,
    fma,
    load,
    prefetch,
    reinterpret,
    store,
    to_float,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, ROWS_PER_CHUNK, claim_chunk
from actors.worker.kernels.cpu.wide_vectors import (
    broadcast_wide,
    load_wide,
    store_wide,
)
from actors.worker.kernels.cpu.winograd import (
    STRIP_STEP_WORDS,
    STRIP_WIDTH,
    add_words,
    compute_correction,
    compute_scale,
    multiply_adjacent_words,
    multiply_strip,
    multiply_words,
    quantize_row,
    subtract_words,
)

BLOCK_WIDTH = 2 * STRIP_WIDTH
INPUTS_PER_STEP = 8  # one k-step of each half of a group
# Two activations plus two weights are below 2^15. Rounding adds up to 12 to a norm, and their product is below 2^31.
_MAX_ACTIVATION_MAGNITUDE = 10_230
MAX_WEIGHT_MAGNITUDE = 6_140
_MAX_ACTIVATION_NORM = 52_000
MAX_WEIGHT_NORM = 41_250

# Each product's operand is (quadrant, sign, other quadrant), in row-major order. A sign of 0 omits the other quadrant.
_ACTIVATION_OPERANDS = ((0, 1, 3), (2, 1, 3), (0, 0, 0), (3, 0, 0), (0, 1, 1), (2, -1, 0), (1, -1, 3))
_WEIGHT_OPERANDS = ((0, 1, 3), (0, 0, 0), (1, -1, 3), (2, -1, 0), (3, 0, 0), (0, 1, 1), (2, 1, 3))
_NUM_PRODUCTS = len(_WEIGHT_OPERANDS)

_PAIRS_PER_CHUNK = ROWS_PER_CHUNK // 2
_MAX_RANGE_PAIRS = 256  # the pairs of one range share each strip that is built
_LINE_WORDS = CACHE_LINE_BYTES // 4


@jitable
def _get_span_words(num_steps: int) -> int:
    """A span is one product's operand for a pair. A last vector has its correction and, in the first, both scales."""
    return 2 * num_steps + LANES


@inline
def _get_row_scales(first_span: Int32Ptr, num_steps: int) -> Float32Ptr:
    return cast_pointer(advance(first_span, 2 * num_steps + 1), np.float32)


def get_row_words(num_groups: int, num_steps: int) -> int:
    """Return the size of the packed activations of one row."""
    return num_groups * _NUM_PRODUCTS * _get_span_words(num_steps) // 2


@inline
def _get_operand_words(num_rows: int, num_steps: int) -> int:
    """Return the distance between the spans of two products. An odd number of chunks avoids cache set conflicts."""
    return (ceil_div(num_rows, ROWS_PER_CHUNK) | 1) * _PAIRS_PER_CHUNK * _get_span_words(num_steps)


@inline
def _combine_words(words: Any, sign: int, other_words: Any) -> Any:
    if sign == 0:
        return words
    return add_words(words, other_words) if sign > 0 else subtract_words(words, other_words)


@inline
def _quantize_group(values: Float32Ptr, size: int, num_words: int, out: Int32Ptr) -> np.float32:
    """Write `num_words` words, and return their scale. A non-finite row gets zeros, which keep its partner exact."""
    scale = compute_scale(values, size, _MAX_ACTIVATION_MAGNITUDE, _MAX_ACTIVATION_NORM)
    if not np.isfinite(scale):
        size = 0
    quantize_row(values, size, scale, out)
    for i in range(round_up(size, WIDE_LANES) >> 1, num_words, LANES):
        store(out, i, 0)
    return scale


@inline
def _build_span(quadrants: Int32Ptr, operand: tuple, num_steps: int, span: Int32Ptr) -> None:
    quadrant, sign, other_quadrant = operand
    quadrant_words = 2 * num_steps
    terms = reinterpret(broadcast(0.0))
    for i in range(0, quadrant_words, LANES):
        words = load(quadrants, quadrant * quadrant_words + i)
        words = _combine_words(words, sign, load(quadrants, other_quadrant * quadrant_words + i))
        store(span, i, words)
        terms += multiply_adjacent_words(words)
    span[quadrant_words] = compute_correction(terms)


@kernel_factory
def compile_strassen_packing() -> Callable:
    def strassen_packing_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # [num_tokens, x_stride]
        x_stride: int,
        input_size: int,
        num_groups: int,
        num_steps: int,
        out: Int32Ptr,  # [num_groups, products, pairs] spans
    ) -> int:
        """An odd last row is paired with itself."""
        num_rows = metadata[NUM_TOKENS]
        num_chunks = ceil_div(num_rows, ROWS_PER_CHUNK)
        group_size = num_steps * INPUTS_PER_STEP
        group_words = group_size >> 1
        operand_words = _get_operand_words(num_rows, num_steps)
        quadrants = cast_pointer(scratch, np.int32)
        while claim_chunk(worker, num_chunks):
            first_pair = worker[CHUNK_INDEX] * _PAIRS_PER_CHUNK
            for pair in range(first_pair, min(first_pair + _PAIRS_PER_CHUNK, ceil_div(num_rows, 2))):
                for group in range(num_groups):
                    span = advance(out, group * _NUM_PRODUCTS * operand_words + pair * _get_span_words(num_steps))
                    size = min(group_size, input_size - group * group_size)
                    scales = _get_row_scales(span, num_steps)
                    for i in range(2):
                        values = advance(x, min(2 * pair + i, num_rows - 1) * x_stride + group * group_size)
                        scales[i] = _quantize_group(values, size, group_words, advance(quadrants, i * group_words))
                    for operand in _ACTIVATION_OPERANDS:
                        _build_span(quadrants, operand, num_steps, span)
                        span = advance(span, operand_words)
        return num_chunks

    return strassen_packing_kernel


@inline
def _build_strip(quadrants: Int32Ptr, operand: tuple, num_steps: int, strip: Int32Ptr, corrections: Int32Ptr) -> None:
    quadrant, sign, other_quadrant = operand
    strip_words = num_steps * STRIP_STEP_WORDS
    words = advance(quadrants, quadrant * strip_words)
    other_words = advance(quadrants, other_quadrant * strip_words)
    sums = reinterpret(broadcast_wide(0.0))
    for i in range(0, strip_words, STRIP_STEP_WORDS):
        first_words = _combine_words(load_wide(words, i), sign, load_wide(other_words, i))
        second_words = _combine_words(load_wide(words, i + STRIP_WIDTH), sign, load_wide(other_words, i + STRIP_WIDTH))
        store_wide(strip, i, first_words)
        store_wide(strip, i + STRIP_WIDTH, second_words)
        sums -= multiply_words(first_words, second_words)
    store_wide(corrections, 0, sums)


@inline
def _prefetch_words(pointer: Any, start: int, end: int) -> None:
    for i in range(start, end, _LINE_WORDS):
        prefetch(advance(pointer, i))


@inline
def _sum_products(products: Int32Ptr) -> tuple:
    """Return the quadrants of the output, from Strassen's M1 to M7."""
    m1 = load_wide(products, 0)
    m2 = load_wide(products, STRIP_WIDTH)
    m3 = load_wide(products, 2 * STRIP_WIDTH)
    m4 = load_wide(products, 3 * STRIP_WIDTH)
    m5 = load_wide(products, 4 * STRIP_WIDTH)
    m6 = load_wide(products, 5 * STRIP_WIDTH)
    m7 = load_wide(products, 6 * STRIP_WIDTH)
    return (m1 + m4 - m5 + m7, m3 + m5), (m2 + m4, m1 - m2 + m3 + m6)


@inline
def _write_row(
    sums: tuple, row_scale: float, weight_scales: Float32Ptr, addend: Float32Ptr, num_columns: int, out: Float32Ptr
) -> None:
    for index in range(2):
        column = index * STRIP_WIDTH
        if column < num_columns:
            scaled_sums = to_float(sums[index]) * load_wide(weight_scales, column)
            store_wide(out, column, fma(scaled_sums, row_scale, load_wide(addend, column)))


@kernel_factory
def compile_strassen_matmul() -> Callable:
    def strassen_matmul_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Int32Ptr,  # from the packing kernel
        weights: Int32Ptr,  # [num_blocks, num_groups, 4] strips
        weight_scales: Float32Ptr,  # [num_blocks, num_groups, BLOCK_WIDTH]
        bias: Float32Ptr,  # [num_blocks, BLOCK_WIDTH]
        num_blocks: int,
        num_groups: int,
        num_steps: int,
        out: Float32Ptr,  # [num_tokens, out_stride], and a spare row
        out_stride: int,
    ) -> int:
        """A chunk is one block of outputs for a range of pairs.

        The next group's weights are prefetched between the pairs, and a pair's outputs are written right after its last
        product, so that memory accesses overlap the arithmetic.
        """
        total_pairs = ceil_div(metadata[NUM_TOKENS], 2)
        num_ranges = ceil_div(total_pairs, _MAX_RANGE_PAIRS)
        span_words = _get_span_words(num_steps)
        operand_words = _get_operand_words(metadata[NUM_TOKENS], num_steps)
        group_words = 4 * num_steps * STRIP_STEP_WORDS
        corrections = cast_pointer(scratch, np.int32)
        strip = advance(corrections, STRIP_WIDTH)
        products = advance(strip, num_steps * STRIP_STEP_WORDS)
        while claim_chunk(worker, num_ranges * num_blocks):
            range_index, block = divmod(worker[CHUNK_INDEX], num_blocks)
            first_pair = total_pairs * range_index // num_ranges
            num_pairs = total_pairs * (range_index + 1) // num_ranges - first_pair
            prefetch_words = round_up(ceil_div(group_words, _NUM_PRODUCTS * num_pairs), _LINE_WORDS)
            block_bias = advance(bias, block * BLOCK_WIDTH)
            block_out = advance(out, 2 * first_pair * out_stride + block * BLOCK_WIDTH)
            num_columns = out_stride - block * BLOCK_WIDTH
            for group in range(num_groups):
                quadrants = advance(weights, (block * num_groups + group) * group_words)
                scales = advance(weight_scales, (block * num_groups + group) * BLOCK_WIDTH)
                spans = advance(x, group * _NUM_PRODUCTS * operand_words + first_pair * span_words)
                prefetch_index = group_words
                for product in range(_NUM_PRODUCTS):
                    _build_strip(quadrants, _WEIGHT_OPERANDS[product], num_steps, strip, corrections)
                    for pair in range(num_pairs):
                        if prefetch_index < 2 * group_words:
                            _prefetch_words(quadrants, prefetch_index, prefetch_index + prefetch_words)
                            prefetch_index += prefetch_words
                        span = advance(spans, product * operand_words + pair * span_words)
                        sums = multiply_strip(span, span[2 * num_steps], strip, corrections, num_steps)
                        pair_products = advance(products, pair * _NUM_PRODUCTS * STRIP_WIDTH)
                        store_wide(pair_products, product * STRIP_WIDTH, sums)
                        if product < _NUM_PRODUCTS - 1:
                            continue
                        row_sums = _sum_products(pair_products)
                        row_scales = _get_row_scales(advance(spans, pair * span_words), num_steps)
                        for i in range(2):
                            row_out = advance(block_out, (2 * pair + i) * out_stride)
                            addend = row_out if group else block_bias
                            _write_row(row_sums[i], row_scales[i], scales, addend, num_columns, row_out)
                            _prefetch_words(advance(row_out, 2 * out_stride), 0, BLOCK_WIDTH)
        return num_ranges * num_blocks

    return strassen_matmul_kernel
