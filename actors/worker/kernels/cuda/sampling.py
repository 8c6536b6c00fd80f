"""Sampling, with each row's vocabulary partitioned over many programs.

Top-p needs no sort. If the Gumbel-max sample of a set lies in the nucleus, it is also the sample of the nucleus.
Otherwise every logit of the nucleus is larger than its logit, and sampling repeats over those with the same noise.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.protocol.runner import LogitAdjustments, SamplingMetadata
from actors.worker.kernels import gumbel
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.transfer import copy_to_device

HASH_MULTIPLIER_1 = tl.constexpr(gumbel.HASH_MULTIPLIER_1)
HASH_MULTIPLIER_2 = tl.constexpr(gumbel.HASH_MULTIPLIER_2)
HASH_MULTIPLIER_3 = tl.constexpr(gumbel.HASH_MULTIPLIER_3)
NEG_INF = tl.constexpr(float("-inf"))
FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
BLOCK = tl.constexpr(2048)
MAX_PARTITIONS = tl.constexpr(64)

# The 32-bit fields of one row's sampling parameters.
TEMPERATURE = tl.constexpr(0)
TOP_P = tl.constexpr(1)
MIN_P = tl.constexpr(2)
TOP_K = tl.constexpr(3)
BITMASK_INDEX = tl.constexpr(4)
SEED_LOW = tl.constexpr(5)
SEED_HIGH = tl.constexpr(6)
NUM_PARAMS = tl.constexpr(7)

# The 32-bit fields of one logit adjustment.
ADJUSTMENT_ROW = tl.constexpr(0)
ADJUSTMENT_TOKEN_ID = tl.constexpr(1)
ADJUSTMENT_PENALTY = tl.constexpr(2)
ADJUSTMENT_BIAS = tl.constexpr(3)
NUM_ADJUSTMENT_FIELDS = tl.constexpr(4)


@triton.jit
def _load_param(sampling_params_ptr, FIELD: tl.constexpr, dtype: tl.constexpr):
    """Load one sampling parameter of the row `tl.program_id(0)`."""
    return tl.load(sampling_params_ptr + tl.program_id(0) * NUM_PARAMS + FIELD).to(dtype, bitcast=True)


@triton.jit
def _load_partitions(results_ptr, num_partitions, other):
    """Load the per-partition results of the row `tl.program_id(0)`, padded with `other`."""
    partitions = tl.arange(0, MAX_PARTITIONS)
    ptrs = results_ptr + tl.program_id(0) * MAX_PARTITIONS + partitions
    return tl.load(ptrs, mask=partitions < num_partitions, other=other)


@triton.jit(do_not_specialize=["num_adjustments"])
def _apply_penalties_kernel(
    logits_ptr,  # [num_rows, logits_stride]; updated in place
    logits_stride,
    adjustments_ptr,  # [num_adjustments, NUM_ADJUSTMENT_FIELDS]
    num_adjustments,
):
    """Grid: (adjustment blocks,)."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = indices < num_adjustments
    adjustment_ptrs = adjustments_ptr + NUM_ADJUSTMENT_FIELDS * indices
    row_ptrs = logits_ptr + tl.load(adjustment_ptrs + ADJUSTMENT_ROW, mask=mask, other=0).to(tl.int64) * logits_stride
    logit_ptrs = row_ptrs + tl.load(adjustment_ptrs + ADJUSTMENT_TOKEN_ID, mask=mask, other=0)
    penalties = tl.load(adjustment_ptrs + ADJUSTMENT_PENALTY, mask=mask).to(tl.float32, bitcast=True)
    biases = tl.load(adjustment_ptrs + ADJUSTMENT_BIAS, mask=mask).to(tl.float32, bitcast=True)
    logits = tl.load(logit_ptrs, mask=mask)
    tl.store(logit_ptrs, tl.where(logits > 0, logits / penalties, logits * penalties) + biases, mask=mask)


@triton.jit
def _apply_bitmask_kernel(
    logits_ptr,  # [num_rows, logits_stride]; updated in place
    logits_stride,
    vocab_size,
    sampling_params_ptr,  # [num_rows, NUM_PARAMS]
    bitmasks_ptr,  # [num_bitmasks, ceil(vocab_size / 32)]
    max_logits_ptr,  # [num_rows, MAX_PARTITIONS]
):
    """Set disallowed and NaN logits to -inf, and find each partition's maximum. Grid: (num_rows, num_partitions)."""
    row = tl.program_id(0).to(tl.int64)
    partition = tl.program_id(1)
    bitmask_index = _load_param(sampling_params_ptr, BITMASK_INDEX, tl.int32)
    max_logits = tl.full((BLOCK,), NEG_INF, tl.float32)
    num_masked_tokens = tl.where(bitmask_index >= 0, vocab_size, 0)
    for start in range(partition * BLOCK, vocab_size, tl.num_programs(1) * BLOCK):
        token_ids = start + tl.arange(0, BLOCK)
        logit_ptrs = logits_ptr + row * logits_stride + token_ids
        mask = token_ids < vocab_size
        word_ptrs = bitmasks_ptr + bitmask_index * tl.cdiv(vocab_size, 32) + token_ids // 32
        words = tl.load(word_ptrs, mask=token_ids < num_masked_tokens, other=-1)
        logits = tl.load(logit_ptrs, mask=mask, other=NEG_INF)
        is_allowed = (logits == logits) & (((words >> (token_ids % 32)) & 1) != 0)
        new_logits = tl.where(is_allowed, tl.minimum(logits, FLOAT32_MAX), NEG_INF)
        tl.store(logit_ptrs, new_logits, mask=mask & (new_logits != logits))
        max_logits = tl.maximum(max_logits, new_logits)
    tl.store(max_logits_ptr + row * MAX_PARTITIONS + partition, tl.max(max_logits))


@triton.jit
def _select_best_token(scores, token_ids):
    """Return the lowest token id among those with the maximum score."""
    return tl.min(tl.where(scores == tl.max(scores), token_ids, 2**31 - 1))


@triton.jit
def _scan_logits(
    row_logits_ptr,  # [vocab_size]
    vocab_size,
    sampling_params_ptr,  # [num_rows, NUM_PARAMS]
    max_logit,
    min_logit,
    start,
    step,
    EXCLUDE_MIN: tl.constexpr,  # whether logits equal to `min_logit` are excluded
    SAMPLE: tl.constexpr,  # if False, only the mass is computed
):
    """Scan the blocks at `start`, `start + step`, ... for logits that pass `min_logit` and min-p.

    Return their maximum score with Gumbel noise, its token id, and their unnormalized probability mass.
    """
    temperature = _load_param(sampling_params_ptr, TEMPERATURE, tl.float32)
    min_p = _load_param(sampling_params_ptr, MIN_P, tl.float32)
    seed_low = _load_param(sampling_params_ptr, SEED_LOW, tl.uint32)
    seed_high = _load_param(sampling_params_ptr, SEED_HIGH, tl.uint32)
    inverse_temperature = 1 / tl.where(temperature > 0, temperature, 1.0)
    best_scores = tl.full((BLOCK,), NEG_INF, tl.float32)
    best_token_ids = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for block_start in range(start, vocab_size, step):
        token_ids = block_start + tl.arange(0, BLOCK)
        logits = tl.load(row_logits_ptr + token_ids, mask=token_ids < vocab_size, other=NEG_INF)
        scores = (logits - tl.maximum(max_logit, -FLOAT32_MAX)) * inverse_temperature
        weights = tl.exp(scores)
        is_allowed = (logits > min_logit if EXCLUDE_MIN else logits >= min_logit) & (weights >= min_p)
        mass += tl.where(is_allowed, weights, 0.0)
        if SAMPLE:  # the same noise as `gumbel.compute_gumbel_noise`
            x = token_ids.to(tl.uint32) * HASH_MULTIPLIER_1 + seed_low
            x = ((x ^ (x >> 16)) * HASH_MULTIPLIER_2) ^ seed_high
            x = (x ^ (x >> 15)) * HASH_MULTIPLIER_3
            uniform = (((x ^ (x >> 16)) >> 9).to(tl.float32) + 0.5) * 2.0**-23
            scores -= tl.where(temperature > 0, tl.log(-tl.log(uniform)), 0.0)
            is_better = is_allowed & (scores > best_scores)
            best_scores = tl.where(is_better, scores, best_scores)
            best_token_ids = tl.where(is_better, token_ids, best_token_ids)
    return tl.max(best_scores), _select_best_token(best_scores, best_token_ids), tl.sum(mass)


@triton.jit(do_not_specialize=["max_top_k"])
def _gumbel_argmax_kernel(
    logits_ptr,  # [num_rows, logits_stride]
    logits_stride,
    vocab_size,
    sampling_params_ptr,  # [num_rows, NUM_PARAMS]
    topk_values_ptr,  # [num_rows, max_top_k], descending
    max_top_k,
    max_logits_ptr,  # [num_rows, MAX_PARTITIONS]
    candidate_scores_ptr,  # [num_rows, MAX_PARTITIONS]
    candidate_ids_ptr,  # [num_rows, MAX_PARTITIONS]
    masses_ptr,  # [num_rows, MAX_PARTITIONS]
):
    """Sample one candidate per partition, after top-k and min-p. Grid: (num_rows, num_partitions)."""
    row = tl.program_id(0).to(tl.int64)
    partition = tl.program_id(1)
    num_partitions = tl.num_programs(1)
    top_k = _load_param(sampling_params_ptr, TOP_K, tl.int32)
    max_logit = tl.max(_load_partitions(max_logits_ptr, num_partitions, other=NEG_INF))
    min_logit = tl.load(topk_values_ptr + row * max_top_k + top_k - 1, mask=top_k > 0, other=NEG_INF)
    score, token_id, mass = _scan_logits(
        logits_ptr + row * logits_stride,
        vocab_size,
        sampling_params_ptr,
        max_logit,
        min_logit,
        start=partition * BLOCK,
        step=num_partitions * BLOCK,
        EXCLUDE_MIN=False,
        SAMPLE=True,
    )
    tl.store(candidate_scores_ptr + row * MAX_PARTITIONS + partition, score)
    tl.store(candidate_ids_ptr + row * MAX_PARTITIONS + partition, token_id)
    tl.store(masses_ptr + row * MAX_PARTITIONS + partition, mass)


@triton.jit(do_not_specialize=["num_partitions"])
def _top_p_select_kernel(
    logits_ptr,  # [num_rows, logits_stride]
    logits_stride,
    vocab_size,
    sampling_params_ptr,  # [num_rows, NUM_PARAMS]
    num_partitions,
    max_logits_ptr,  # [num_rows, MAX_PARTITIONS]
    candidate_scores_ptr,  # [num_rows, MAX_PARTITIONS]
    candidate_ids_ptr,  # [num_rows, MAX_PARTITIONS]
    masses_ptr,  # [num_rows, MAX_PARTITIONS]
    output_ptr,  # [num_rows]
):
    """Select the best candidate, and resample until the token lies in the nucleus. Grid: (num_rows,)."""
    row_logits_ptr = logits_ptr + tl.program_id(0).to(tl.int64) * logits_stride
    max_logit = tl.max(_load_partitions(max_logits_ptr, num_partitions, other=NEG_INF))
    candidate_scores = _load_partitions(candidate_scores_ptr, num_partitions, other=NEG_INF)
    candidate_ids = _load_partitions(candidate_ids_ptr, num_partitions, other=0)
    token_id = _select_best_token(candidate_scores, candidate_ids)
    top_p = _load_param(sampling_params_ptr, TOP_P, tl.float32)
    nucleus_mass = top_p * tl.sum(_load_partitions(masses_ptr, num_partitions, other=0.0))
    needs_resample = top_p < 1
    while needs_resample:
        logit = tl.load(row_logits_ptr + token_id)
        _score, _token_id, mass_above = _scan_logits(
            row_logits_ptr,
            vocab_size,
            sampling_params_ptr,
            max_logit,
            min_logit=logit,
            start=0,
            step=BLOCK,
            EXCLUDE_MIN=True,
            SAMPLE=False,
        )
        needs_resample = (mass_above >= nucleus_mass) & (mass_above > 0)
        if needs_resample:
            _new_score, token_id, _mass = _scan_logits(
                row_logits_ptr,
                vocab_size,
                sampling_params_ptr,
                max_logit,
                min_logit=logit,
                start=0,
                step=BLOCK,
                EXCLUDE_MIN=True,
                SAMPLE=True,
            )
    tl.store(output_ptr + tl.program_id(0), token_id)


def _pack_fields(fields: list[np.ndarray]) -> np.ndarray:
    """Return `fields` as the columns of one int32 array. float32 fields keep their bit patterns."""
    columns = [field.view(np.int32) if field.dtype == np.float32 else field.astype(np.int32) for field in fields]
    return np.stack(columns, axis=1)


def pack_sampling_params(sampling_metadata: SamplingMetadata) -> np.ndarray:
    """Return [num_rows, NUM_PARAMS]."""
    bitmask_indices = (
        np.full(len(sampling_metadata.temperature), -1)
        if sampling_metadata.grammar_bitmask is None
        else sampling_metadata.bitmask_indices
    )
    seeds_high = sampling_metadata.gumbel_seeds >> np.uint64(32)
    return _pack_fields(
        [
            sampling_metadata.temperature,
            sampling_metadata.top_p,
            sampling_metadata.min_p,
            sampling_metadata.top_k,
            bitmask_indices,
            sampling_metadata.gumbel_seeds,
            seeds_high,
        ]
    )


def apply_logit_adjustments(logits: Tensor, edits: LogitAdjustments) -> None:
    adjustments = copy_to_device(
        _pack_fields([edits.sample_indices, edits.token_ids, edits.penalties, edits.biases]), logits.device
    )
    launch_kernel(
        _apply_penalties_kernel,
        grid=(ceil_div(len(adjustments), BLOCK.value),),
        logits_ptr=logits,
        logits_stride=logits.stride(0),
        adjustments_ptr=adjustments,
        num_adjustments=len(adjustments),
    )


def _get_topk_values(logits: Tensor, k: int) -> Tensor:
    """Return each row's `k` largest logits. A large `k` sorts with large temporaries, so rows go in chunks."""
    if k <= 4096:
        return logits.topk(k).values
    return torch.cat([rows.topk(k).values for rows in logits.split(16)])


def sample_tokens(logits: Tensor, sampling_params: Tensor, bitmasks: Tensor, max_top_k: int, token_ids: Tensor) -> None:
    """Write a token for each row of `logits` to `token_ids`. No row's top_k may exceed `max_top_k`."""
    num_rows, vocab_size = logits.shape
    logits_stride = logits.stride(0)
    num_partitions = min(MAX_PARTITIONS.value, ceil_div(vocab_size, BLOCK.value))
    max_logits, candidate_scores, masses = logits.new_empty(3, num_rows, MAX_PARTITIONS.value)
    candidate_ids = sampling_params.new_empty(num_rows, MAX_PARTITIONS.value)
    launch_kernel(
        _apply_bitmask_kernel,
        grid=(num_rows, num_partitions),
        logits_ptr=logits,
        logits_stride=logits_stride,
        vocab_size=vocab_size,
        sampling_params_ptr=sampling_params,
        bitmasks_ptr=bitmasks,
        max_logits_ptr=max_logits,
    )
    topk_values = _get_topk_values(logits, max_top_k) if max_top_k else max_logits
    launch_kernel(
        _gumbel_argmax_kernel,
        grid=(num_rows, num_partitions),
        logits_ptr=logits,
        logits_stride=logits_stride,
        vocab_size=vocab_size,
        sampling_params_ptr=sampling_params,
        topk_values_ptr=topk_values,
        max_top_k=max_top_k,
        max_logits_ptr=max_logits,
        candidate_scores_ptr=candidate_scores,
        candidate_ids_ptr=candidate_ids,
        masses_ptr=masses,
        num_warps=8,
    )
    launch_kernel(
        _top_p_select_kernel,
        grid=(num_rows,),
        logits_ptr=logits,
        logits_stride=logits_stride,
        vocab_size=vocab_size,
        sampling_params_ptr=sampling_params,
        num_partitions=num_partitions,
        max_logits_ptr=max_logits,
        candidate_scores_ptr=candidate_scores,
        candidate_ids_ptr=candidate_ids,
        masses_ptr=masses,
        output_ptr=token_ids,
        num_warps=16,
    )
