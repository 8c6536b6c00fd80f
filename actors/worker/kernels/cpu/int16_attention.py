"""One head's unmasked attention in 16-bit fixed point, with an online softmax over blocks of keys.

Each query and each key has its own scale. Within a block, so do each column of values and each query's probabilities.
"""

from typing import Any, NamedTuple

import numpy as np

from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int32Ptr, inline
from actors.worker.kernels.cpu.simd import (
    ROUNDING_BIAS,
    WIDE_LANES,
    absolute,
    advance,
    broadcast,
    cast_pointer,
    exp,
    fma,
    load,
    maximum,
    reduce_sum,
    reinterpret,
    round_to_int,
    store,
    store_scaled,
    to_float,
)
from actors.worker.kernels.cpu.wide_vectors import (
    broadcast_wide,
    load_wide,
    load_wide_masked,
    reduce_wide_max,
    store_wide,
    sum_parts,
)
from actors.worker.kernels.cpu.winograd import (
    MIN_SCALE,
    STRIP_STEP_WORDS,
    STRIP_WIDTH,
    compute_correction,
    compute_scale,
    multiply_strip,
    multiply_words,
    quantize_row,
    store_rounded,
)

BLOCK_KEYS = 128
_BLOCK_ROWS = 3 * LANES  # the queries that share one read of a strip

# The sum of any two operands is below 2^15. The limits on norms keep each dot product below 2^31, after rounding.
_MAX_MAGNITUDE = 16_000
_MAX_L2_NORM = 46_000  # of a query or a key
_MAX_L1_NORM = 131_000  # of a block's column of values

# A strip is preceded by its columns' int32 corrections and float32 scales.
_STRIP_HEADER_WORDS = 2 * STRIP_WIDTH
_VALUE_STRIP_WORDS = _STRIP_HEADER_WORDS + BLOCK_KEYS // 4 * STRIP_STEP_WORDS
_SCORES_STRIDE = BLOCK_KEYS + WIDE_LANES  # includes the padding after the last key
_MIN_EXPONENT = -32.0  # a probability this far below its block's largest is negligible
_EXPONENT_BIAS = ROUNDING_BIAS + 127


@inline
def _count_steps(size: int) -> int:
    return round_up(size, 8) >> 2


@inline
def _get_key_strip_words(head_size: int) -> int:
    return _STRIP_HEADER_WORDS + _count_steps(head_size) * STRIP_STEP_WORDS


@inline
def _get_scales(strip: Int32Ptr) -> Float32Ptr:
    return cast_pointer(advance(strip, STRIP_WIDTH), np.float32)


@inline
def pack_keys(
    keys: Float32Ptr, stride: int, seq_len: int, head_size: int, scratch: Float32Ptr, out: Float32Ptr
) -> None:
    """Write a strip for each STRIP_WIDTH keys. The columns after the last key are not initialized."""
    words = cast_pointer(scratch, np.int32)
    for token in range(seq_len):
        strip = advance(cast_pointer(out, np.int32), token // STRIP_WIDTH * _get_key_strip_words(head_size))
        column = advance(strip, token % STRIP_WIDTH)
        key = advance(keys, token * stride)
        scale = compute_scale(key, head_size, _MAX_MAGNITUDE, _MAX_L2_NORM)
        _get_scales(column)[0] = scale
        column[0] = quantize_row(key, head_size, scale, words)
        for i in range(2 * _count_steps(head_size)):
            column[_STRIP_HEADER_WORDS + i * STRIP_WIDTH] = words[i]


@inline
def _pack_value_strip(values: Float32Ptr, stride: int, num_keys: int, num_columns: int, out: Int32Ptr) -> None:
    """Write one strip. Zeros replace the values past `num_keys` or `num_columns`."""
    magnitudes = broadcast_wide(0.0)
    norms = broadcast_wide(0.0)
    for token in range(num_keys):
        magnitude = absolute(load_wide_masked(advance(values, token * stride), 0, num_columns))
        magnitudes = maximum(magnitude, magnitudes)
        norms += magnitude
    scales = maximum(maximum(magnitudes * (1 / _MAX_MAGNITUDE), MIN_SCALE), norms * (1 / _MAX_L1_NORM))
    inverse_scales = 1.0 / scales
    corrections = reinterpret(broadcast_wide(0.0))
    for step in range(_count_steps(num_keys)):
        first_words = _load_value_words(values, stride, 4 * step, num_keys, num_columns, inverse_scales)
        second_words = _load_value_words(values, stride, 4 * step + 2, num_keys, num_columns, inverse_scales)
        store_wide(out, _STRIP_HEADER_WORDS + step * STRIP_STEP_WORDS, first_words)
        store_wide(out, _STRIP_HEADER_WORDS + step * STRIP_STEP_WORDS + STRIP_WIDTH, second_words)
        corrections -= multiply_words(first_words, second_words)
    store_wide(out, 0, corrections)
    store_wide(_get_scales(out), 0, scales)


@inline
def _load_value_words(
    values: Float32Ptr, stride: int, token: int, num_keys: int, num_columns: int, inverse_scales: Any
) -> Any:
    """Return the values of `token` and of the next one."""
    low = load_wide_masked(advance(values, token * stride), 0, num_columns if token < num_keys else 0)
    high = load_wide_masked(advance(values, (token + 1) * stride), 0, num_columns if token + 1 < num_keys else 0)
    return (round_to_int(low * inverse_scales) & 0xFFFF) | (round_to_int(high * inverse_scales) << 16)


@inline
def pack_values(values: Float32Ptr, stride: int, seq_len: int, head_size: int, out: Float32Ptr) -> None:
    """Write, for each block of keys, a strip for each STRIP_WIDTH dimensions."""
    strip = cast_pointer(out, np.int32)
    for token in range(0, seq_len, BLOCK_KEYS):
        num_keys = min(BLOCK_KEYS, seq_len - token)
        for strip_start in range(0, head_size, STRIP_WIDTH):
            columns = advance(values, token * stride + strip_start)
            _pack_value_strip(columns, stride, num_keys, head_size - strip_start, strip)
            strip = advance(strip, _VALUE_STRIP_WORDS)


class _SoftmaxState(NamedTuple):
    """The scratch arrays of _BLOCK_ROWS queries. All but the first three have one element per query."""

    scores: Float32Ptr  # of the current block of keys, without the queries' scales; then the numerators' words
    outputs: Float32Ptr  # not yet divided by `totals`
    query_words: Int32Ptr
    query_corrections: Int32Ptr
    numerator_corrections: Int32Ptr
    query_scales: Float32Ptr
    max_scores: Float32Ptr
    totals: Float32Ptr
    block_max_scores: Float32Ptr
    block_totals: Float32Ptr
    previous_weights: Float32Ptr  # of the previous blocks, relative to the new `max_scores`
    block_weights: Float32Ptr


@inline
def _get_row_stride(head_size: int) -> int:
    """Return the stride of `outputs` and of `query_words`."""
    return round_up(head_size, STRIP_WIDTH)


@inline
def _allocate_state(scratch: Float32Ptr, head_size: int) -> _SoftmaxState:
    outputs = advance(scratch, _BLOCK_ROWS * _SCORES_STRIDE)
    query_words = cast_pointer(advance(outputs, _BLOCK_ROWS * _get_row_stride(head_size)), np.int32)
    corrections = advance(query_words, _BLOCK_ROWS * _get_row_stride(head_size))
    statistics = cast_pointer(advance(corrections, 2 * _BLOCK_ROWS), np.float32)
    return _SoftmaxState(
        scores=scratch,
        outputs=outputs,
        query_words=query_words,
        query_corrections=corrections,
        numerator_corrections=advance(corrections, _BLOCK_ROWS),
        query_scales=statistics,
        max_scores=advance(statistics, _BLOCK_ROWS),
        totals=advance(statistics, 2 * _BLOCK_ROWS),
        block_max_scores=advance(statistics, 3 * _BLOCK_ROWS),
        block_totals=advance(statistics, 4 * _BLOCK_ROWS),
        previous_weights=advance(statistics, 5 * _BLOCK_ROWS),
        block_weights=advance(statistics, 6 * _BLOCK_ROWS),
    )


@inline
def _compute_scores(num_rows: int, head_size: int, strip: Int32Ptr, column: int, state: _SoftmaxState) -> None:
    """Write the scores of one strip of keys, from `column` on."""
    steps = advance(strip, _STRIP_HEADER_WORDS)
    for row in range(num_rows):
        words = advance(state.query_words, row * _get_row_stride(head_size))
        sums = multiply_strip(words, state.query_corrections[row], steps, strip, _count_steps(head_size))
        store_wide(state.scores, row * _SCORES_STRIDE + column, to_float(sums) * load_wide(_get_scales(strip), 0))


@inline
def _find_max_score(scores: Float32Ptr, num_keys: int) -> np.float32:
    max_scores = load_wide(scores, 0)
    for i in range(WIDE_LANES, num_keys, WIDE_LANES):
        max_scores = maximum(load_wide(scores, i), max_scores)
    return reduce_wide_max(max_scores)


@inline
def _compute_numerators(exponents: Any) -> Any:
    """Return _MAX_MAGNITUDE * 2^exponents, to a relative error of 8e-5."""
    exponents = maximum(_MIN_EXPONENT, exponents)
    biased_integers = exponents + _EXPONENT_BIAS
    fractions = exponents - (biased_integers - _EXPONENT_BIAS)
    polynomial = fma(fractions, 0.05517167 * _MAX_MAGNITUDE, 0.24261112 * _MAX_MAGNITUDE)
    polynomial = fma(fma(polynomial, fractions, 0.69326099 * _MAX_MAGNITUDE), fractions, 0.99992807 * _MAX_MAGNITUDE)
    return polynomial * reinterpret(reinterpret(biased_integers) << 23)


@inline
def _exponentiate_scores(scores: Float32Ptr, num_keys: int, max_score: float, scale: float) -> tuple:
    """Replace `scores` by the words of their softmax's numerators. Return their sum and their correction."""
    exponent_scale = scale * np.float32(1 / np.log(2))
    totals = broadcast(0.0)
    terms = reinterpret(totals)
    for i in range(0, num_keys, WIDE_LANES):
        numerators = _compute_numerators((load_wide(scores, i) - max_score) * exponent_scale)
        terms += store_rounded(cast_pointer(scores, np.int32), i, numerators)
        totals += sum_parts(numerators)
    return reduce_sum(totals), compute_correction(terms)


@inline
def _quantize_queries(queries: Float32Ptr, stride: int, num_rows: int, head_size: int, state: _SoftmaxState) -> None:
    # The scales have a loop of their own, so that the latencies of their square roots overlap.
    for row in range(num_rows):
        state.query_scales[row] = compute_scale(advance(queries, row * stride), head_size, _MAX_MAGNITUDE, _MAX_L2_NORM)
    for row in range(num_rows):
        words = advance(state.query_words, row * _get_row_stride(head_size))
        query = advance(queries, row * stride)
        state.query_corrections[row] = quantize_row(query, head_size, state.query_scales[row], words)


@inline
def _update_softmax(num_rows: int, num_keys: int, scale: float, state: _SoftmaxState) -> None:
    """Replace a block's scores by its numerators, and compute the weights that merge it into the previous blocks."""
    if num_keys < BLOCK_KEYS:
        for row in range(num_rows):
            store_wide(state.scores, row * _SCORES_STRIDE + num_keys, broadcast_wide(-np.inf))
    for row in range(num_rows):
        state.block_max_scores[row] = _find_max_score(advance(state.scores, row * _SCORES_STRIDE), num_keys)
    for row in range(num_rows):
        scores = advance(state.scores, row * _SCORES_STRIDE)
        row_scale = state.query_scales[row] * scale
        total, correction = _exponentiate_scores(scores, num_keys, state.block_max_scores[row], row_scale)
        state.block_totals[row] = total
        state.numerator_corrections[row] = correction
    for i in range(0, num_rows, LANES):
        row_scales = load(state.query_scales, i) * scale
        max_scores = maximum(load(state.max_scores, i), load(state.block_max_scores, i))
        previous_weights = exp((load(state.max_scores, i) - max_scores) * row_scales)
        block_weights = exp((load(state.block_max_scores, i) - max_scores) * row_scales)
        block_totals = load(state.block_totals, i) * block_weights
        store(state.totals, i, fma(load(state.totals, i), previous_weights, block_totals))
        store(state.max_scores, i, max_scores)
        store(state.previous_weights, i, previous_weights)
        store(state.block_weights, i, block_weights)


@inline
def _accumulate_values(
    num_rows: int, num_keys: int, head_size: int, strip: Int32Ptr, column: int, state: _SoftmaxState
) -> None:
    """Merge the product of the numerators and one strip of values into the outputs from `column` on."""
    steps = advance(strip, _STRIP_HEADER_WORDS)
    for row in range(num_rows):
        numerators = cast_pointer(advance(state.scores, row * _SCORES_STRIDE), np.int32)
        sums = multiply_strip(numerators, state.numerator_corrections[row], steps, strip, _count_steps(num_keys))
        block_values = to_float(sums) * load_wide(_get_scales(strip), 0)
        outputs = advance(state.outputs, row * _get_row_stride(head_size))
        previous_values = load_wide(outputs, column) * state.previous_weights[row]
        store_wide(outputs, column, fma(block_values, state.block_weights[row], previous_values))


@inline
def attend(
    queries: Float32Ptr,
    query_stride: int,
    num_queries: int,
    packed_keys: Float32Ptr,
    packed_values: Float32Ptr,
    seq_len: int,
    head_size: int,
    scale: float,
    scratch: Float32Ptr,
    out: Float32Ptr,
    out_stride: int,
) -> None:
    state = _allocate_state(scratch, head_size)
    row_stride = _get_row_stride(head_size)
    for first_row in range(0, num_queries, _BLOCK_ROWS):
        num_rows = min(_BLOCK_ROWS, num_queries - first_row)
        _quantize_queries(advance(queries, first_row * query_stride), query_stride, num_rows, head_size, state)
        for i in range(0, num_rows, LANES):
            store(state.max_scores, i, -np.inf)
            store(state.totals, i, 0.0)
        for i in range(0, num_rows * row_stride, LANES):
            store(state.outputs, i, 0.0)
        key_strip = cast_pointer(packed_keys, np.int32)
        value_strip = cast_pointer(packed_values, np.int32)
        for first_key in range(0, seq_len, BLOCK_KEYS):
            num_keys = min(BLOCK_KEYS, seq_len - first_key)
            for column in range(0, num_keys, STRIP_WIDTH):
                _compute_scores(num_rows, head_size, key_strip, column, state)
                key_strip = advance(key_strip, _get_key_strip_words(head_size))
            _update_softmax(num_rows, num_keys, scale, state)
            for column in range(0, head_size, STRIP_WIDTH):
                _accumulate_values(num_rows, num_keys, head_size, value_strip, column, state)
                value_strip = advance(value_strip, _VALUE_STRIP_WORDS)
        for row in range(num_rows):
            row_out = advance(out, (first_row + row) * out_stride)
            store_scaled(advance(state.outputs, row * row_stride), head_size, 1 / state.totals[row], row_out)
