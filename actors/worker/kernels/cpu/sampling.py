"""The sampling kernel: grammar bitmask, temperature, min-p, top-k, top-p, then Gumbel-max."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int32Ptr, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.simd import (
    MIN_EXP_INPUT,
    advance,
    broadcast,
    cast_pointer,
    exp,
    extract_lane,
    fma,
    iota,
    is_null,
    load,
    load_masked,
    log,
    maximum,
    reduce_any,
    reduce_max,
    reduce_sum,
    reinterpret,
    store,
    to_float,
    where,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk
from actors.worker.kernels.gumbel import HASH_MULTIPLIER_1, HASH_MULTIPLIER_2, HASH_MULTIPLIER_3

_NUM_SAMPLES = 0  # the only field of this kernel's `metadata`
_FLOAT32_MAX = np.finfo(np.float32).max
_MIN_GUMBEL_NOISE = np.float32(-2.9)
_MAX_GUMBEL_NOISE = np.float32(16.7)
_RADIX_BITS = 11
_NUM_BINS = 1 << _RADIX_BITS

# The filters that follow min-p, in order.
_TOP_K = 0
_TOP_P = 1


@inline
def _apply_bitmask(logits: Float32Ptr, vocab_size: int, bitmask: Int32Ptr, has_bitmask: bool, out: Float32Ptr) -> float:
    """Copy `logits` to `out`, and return their maximum. NaN, masked tokens and the last vector's padding get -inf."""
    max_logits = broadcast(-np.inf)
    lane_bits = 1 << iota(0)
    for i in range(0, vocab_size, LANES):
        values = maximum(load_masked(logits, i, vocab_size, -np.inf), -np.inf)
        values = where(values > _FLOAT32_MAX, _FLOAT32_MAX, values)
        if has_bitmask:
            values = where((lane_bits & (bitmask[i >> 5] >> (i & 31))) == 0, -np.inf, values)
        store(out, i, values)
        max_logits = maximum(values, max_logits)
    return reduce_max(max_logits)


@inline
def _find_first_index(x: Float32Ptr, value: float) -> int:
    """Return the first index of `value`, which must be in `x`."""
    i = 0
    while not reduce_any(load(x, i) == value):
        i += LANES
    while x[i] != value:
        i += 1
    return i


@inline
def _sum_above_threshold(logits: Float32Ptr, vocab_size: int, threshold: float, use_mass: bool) -> float:
    """Return the number of `logits` at or above `threshold`, or with `use_mass` the sum of their exponentials."""
    acc = broadcast(0.0)
    for i in range(0, vocab_size, LANES):
        if reduce_any(load(logits, i) >= threshold):
            acc += where(load(logits, i) >= threshold, exp(load(logits, i)) if use_mass else broadcast(1.0), 0.0)
    return reduce_sum(acc)


@inline
def _radix_select_threshold(
    logits: Float32Ptr,
    vocab_size: int,
    min_logit: float,
    target: float,
    use_mass: bool,
    histogram: Any,
    scratch: Float32Ptr,
) -> float:
    """Return the largest threshold such that the `logits` at or above it reach `target`.

    `target` is a count, or with `use_mass` a fraction of the probability mass. Only logits from `min_logit` to 0 are
    candidates. Their bit patterns increase as their values decrease, which permits a radix select.
    """
    if use_mass:
        target *= _sum_above_threshold(logits, vocab_size, min_logit, use_mass)
    # Few logits are usually above the threshold, so first try to raise `min_logit` with vectorized passes.
    for threshold in (-4.0, -7.0, -10.0, -14.0):
        if threshold > min_logit and _sum_above_threshold(logits, vocab_size, threshold, use_mass) > target * 1.001:
            min_logit = threshold
    candidates = scratch
    weights = advance(scratch, vocab_size + LANES)
    num_candidates = 0
    for i in range(0, vocab_size, LANES):
        if reduce_any(load(logits, i) >= min_logit):
            for j in range(i, i + LANES):  # branchless compaction: always store, and advance conditionally
                candidates[num_candidates] = logits[j]
                num_candidates += 1 if logits[j] >= min_logit else 0
    if not use_mass and num_candidates <= target:
        return min_logit
    for i in range(0, num_candidates, LANES):
        store(weights, i, exp(load(candidates, i)) if use_mass else broadcast(1.0))

    candidate_bits = cast_pointer(candidates, np.int32)
    for unclamped_shift in range(20, -3, -_RADIX_BITS):  # the 31 bits below the sign, in three digits
        for digit in range(_NUM_BINS):
            histogram[digit] = 0.0
        shift = max(unclamped_shift, 0)
        for i in range(num_candidates):
            histogram[(candidate_bits[i] >> shift) & (_NUM_BINS - 1)] += weights[i]
        selected_digit = 0
        for digit in range(_NUM_BINS):
            if histogram[digit] > 0:
                selected_digit = digit
                target -= histogram[digit]
                if target <= 0:
                    break
        target += histogram[selected_digit]
        num_remaining = 0
        for i in range(num_candidates):
            bits = candidate_bits[i]
            weight = weights[i]
            candidate_bits[num_remaining] = bits
            weights[num_remaining] = weight
            num_remaining += 1 if (bits >> shift) & (_NUM_BINS - 1) == selected_digit else 0
        num_candidates = num_remaining
    return candidates[0]


@inline
def _hash_to_uniform(token_ids: Any, seed: int) -> Any:
    """Return the uniform values of `compute_gumbel_noise` for a vector of token ids."""
    x = token_ids * HASH_MULTIPLIER_1 + seed
    x = ((x ^ (x >> 16)) * HASH_MULTIPLIER_2) ^ (seed >> 32)
    x = (x ^ (x >> 15)) * HASH_MULTIPLIER_3
    x ^= x >> 16
    return (to_float(x >> 9) + 0.5) * 2.0**-23


@inline
def _convert_to_gumbel(uniform: Any) -> Any:
    return 0.0 - log(0.0 - log(uniform))


@inline
def compute_token_noise(token_id: int, seed: int) -> float:
    return extract_lane(_convert_to_gumbel(_hash_to_uniform(iota(token_id), seed)), 0)


@inline
def _sample_gumbel_max(logits: Float32Ptr, vocab_size: int, column_ids: Int32Ptr, min_logit: float, seed: int) -> int:
    """Return argmax(logits + noise) over `logits >= min_logit`. Skip vectors in which no noise can win."""
    best_score = _MIN_GUMBEL_NOISE
    best_column = 0
    for i in range(0, vocab_size, LANES):
        values = load(logits, i)
        if not reduce_any(values >= max(min_logit, best_score - _MAX_GUMBEL_NOISE)):
            continue
        uniform = _hash_to_uniform(iota(i) if is_null(column_ids) else load(column_ids, i), seed)
        # The noise is less than -log(1 - uniform), which the exponent of 1 - uniform bounds without a logarithm.
        negated_exponent = to_float(127 - (reinterpret(1.0 - uniform) >> 23))
        if reduce_any(fma(negated_exponent, 0.7, values) > best_score):
            scores = where(values >= min_logit, values + _convert_to_gumbel(uniform), -np.inf)
            if reduce_any(scores > best_score):
                store(logits, i, scores)
                best_score = reduce_max(scores)
                best_column = i + _find_first_index(advance(logits, i), best_score)
    return best_column


@inline
def _get_token_id(column_ids: Int32Ptr, column: int) -> int:
    return column if is_null(column_ids) else column_ids[column]


@kernel_factory
def compile_sampling() -> Callable:
    def sampling_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        logits: Float32Ptr,  # [num_samples, logits_stride]
        logits_stride: int,
        vocab_size: int,
        column_ids: Int32Ptr,  # each column's token id, padded to whole vectors; null if they are equal
        temperature: Float32Ptr,  # [num_samples], like the next five
        top_k: Int32Ptr,
        top_p: Float32Ptr,
        min_p: Float32Ptr,
        gumbel_seeds: Int64Ptr,
        bitmask_indices: Int32Ptr,
        grammar_bitmask: Int32Ptr,  # [num_bitmasks, bitmask_stride]
        bitmask_stride: int,  # 0 if there are no bitmasks
        token_ids: Int32Ptr,  # output [num_samples]
    ) -> int:
        """A chunk is one row of `logits`."""
        histogram = cast_pointer(scratch, np.float64)
        row_logits = advance(scratch, 2 * _NUM_BINS)
        while claim_chunk(worker, metadata[_NUM_SAMPLES]):
            row = worker[CHUNK_INDEX]
            has_bitmask = bitmask_stride > 0 and bitmask_indices[row] >= 0
            bitmask = advance(grammar_bitmask, bitmask_indices[row] * bitmask_stride)
            max_logit = _apply_bitmask(
                advance(logits, row * logits_stride), vocab_size, bitmask, has_bitmask, row_logits
            )
            if temperature[row] == 0 or max_logit == -np.inf:
                token_ids[row] = _get_token_id(column_ids, _find_first_index(row_logits, max_logit))
                continue
            for i in range(0, vocab_size, LANES):
                store(row_logits, i, (load(row_logits, i) - max_logit) / temperature[row])
            min_logit = max(np.log(min_p[row]), np.float32(MIN_EXP_INPUT))
            for filter_type in range(_TOP_K, _TOP_P + 1):
                is_top_p = filter_type == _TOP_P
                is_enabled = top_p[row] < 1 if is_top_p else top_k[row] > 0
                if is_enabled:
                    target = top_p[row] if is_top_p else top_k[row]
                    select_scratch = advance(row_logits, vocab_size + LANES)
                    min_logit = _radix_select_threshold(
                        row_logits, vocab_size, min_logit, target, is_top_p, histogram, select_scratch
                    )
            column = _sample_gumbel_max(row_logits, vocab_size, column_ids, min_logit, gumbel_seeds[row])
            token_ids[row] = _get_token_id(column_ids, column)
        return metadata[_NUM_SAMPLES]

    return sampling_kernel
