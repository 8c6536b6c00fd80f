"""MoE routing, and the weighted sum of the experts' outputs.

Between the two, the experts' matmuls process one row for each (token, selected expert) pair, sorted by expert.
"""

from collections.abc import Callable

import numpy as np

from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.matmul import (
    BLOCK_END_ROW,
    BLOCK_EXPERT_ID,
    BLOCK_ROWS,
    BLOCK_START_ROW,
    NUM_BLOCK_FIELDS,
    get_max_expert_blocks,
)
from actors.worker.kernels.cpu.metadata import NUM_TOKENS
from actors.worker.kernels.cpu.simd import advance, broadcast, cast_pointer, fma, is_null, load, mul_sigmoid, store
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk
from actors.worker.kernels.specs import ROUTING_SUM_EPS


@inline
def _select_topk(scores: Float32Ptr, num_scores: int, top_k: int, topk_ids: Int64Ptr) -> None:
    """Select by insertion sort, which gives distinct indices even for NaN. Also writes `topk_ids[top_k]`."""
    for candidate in range(num_scores):
        index = min(candidate, top_k)
        while index != 0 and scores[candidate] > scores[topk_ids[index - 1]]:
            topk_ids[index] = topk_ids[index - 1]
            index -= 1
        topk_ids[index] = candidate


@inline
def _mask_unselected_groups(
    scores: Float32Ptr, num_experts: int, num_groups: int, top_k_groups: int, scratch: Int64Ptr
) -> None:
    """Set the scores of the experts outside the `top_k_groups` best groups to -inf."""
    group_size = num_experts // num_groups
    ranked_ids = scratch
    group_scores = cast_pointer(advance(scratch, num_groups + 2), np.float32)
    for group in range(num_groups):
        members = advance(scores, group * group_size)
        _select_topk(members, group_size, 2, ranked_ids)
        group_scores[group] = members[ranked_ids[0]] + members[ranked_ids[1]]
    _select_topk(group_scores, num_groups, num_groups, ranked_ids)
    for rank in range(top_k_groups, num_groups):
        for i in range(group_size):
            scores[ranked_ids[rank] * group_size + i] = -np.inf


@inline
def _route_by_sigmoid(
    logits: Float32Ptr,
    correction_bias: Float32Ptr,
    num_experts: int,
    top_k: int,
    num_groups: int,
    top_k_groups: int,
    renormalize: int,
    topk_ids: Int64Ptr,
    topk_weights: Float32Ptr,
    scratch: Int64Ptr,
) -> None:
    sigmoids = cast_pointer(scratch, np.float32)
    scores = advance(sigmoids, num_experts + LANES)
    for i in range(0, num_experts, LANES):
        store(sigmoids, i, mul_sigmoid(broadcast(1.0), load(logits, i)))
    for i in range(num_experts):
        scores[i] = sigmoids[i] + correction_bias[i]
    if top_k_groups < num_groups:
        _mask_unselected_groups(scores, num_experts, num_groups, top_k_groups, advance(scratch, num_experts + LANES))
    _select_topk(scores, num_experts, top_k, topk_ids)
    weight_sum = ROUTING_SUM_EPS
    for i in range(top_k):
        weight_sum += sigmoids[topk_ids[i]]
    for i in range(top_k):
        topk_weights[i] = sigmoids[topk_ids[i]] / (weight_sum if renormalize else 1.0)


@inline
def _route_by_softmax(
    logits: Float32Ptr,
    num_experts: int,
    top_k: int,
    renormalize: int,
    topk_ids: Int64Ptr,
    topk_weights: Float32Ptr,
) -> None:
    _select_topk(logits, num_experts, top_k, topk_ids)
    max_logit = logits[topk_ids[0]]
    exp_sum = 0.0
    for i in range(top_k if renormalize else num_experts):
        exp_sum += np.exp(logits[topk_ids[i] if renormalize else i] - max_logit)
    for i in range(top_k):
        topk_weights[i] = np.exp(logits[topk_ids[i]] - max_logit) / exp_sum


@inline
def _route_by_magnitude(
    weights: Float32Ptr, num_experts: int, top_k: int, topk_ids: Int64Ptr, topk_weights: Float32Ptr, scratch: Int64Ptr
) -> None:
    scores = cast_pointer(scratch, np.float32)
    for i in range(num_experts):
        scores[i] = abs(weights[i])
    _select_topk(scores, num_experts, top_k, topk_ids)
    for i in range(top_k):
        topk_weights[i] = weights[topk_ids[i]]


@inline
def _build_expert_blocks(row_counts: Int64Ptr, num_experts: int, num_rows: int, expert_blocks: Int64Ptr) -> None:
    """Fill `expert_blocks`, and replace each expert's entry in `row_counts` by its first row.

    The matmul's number of chunks may depend only on the batch metadata, so some blocks are empty. They are distributed
    evenly, to balance the threads' partitions.
    """
    num_blocks = get_max_expert_blocks(num_rows, num_experts)
    for i in range(NUM_BLOCK_FIELDS * num_blocks):
        expert_blocks[i] = 0
    num_nonempty_blocks = 0
    for expert_id in range(num_experts):
        num_nonempty_blocks += ceil_div(row_counts[expert_id], BLOCK_ROWS)
    num_filled_blocks = 0
    start_row = 0
    for expert_id in range(num_experts):
        row_count = row_counts[expert_id]
        block_count = ceil_div(row_count, BLOCK_ROWS)
        for i in range(block_count):
            block_index = (num_filled_blocks + i) * num_blocks // num_nonempty_blocks
            block = advance(expert_blocks, NUM_BLOCK_FIELDS * block_index)
            block[BLOCK_EXPERT_ID] = expert_id
            block[BLOCK_START_ROW] = start_row + row_count * i // block_count
            block[BLOCK_END_ROW] = start_row + row_count * (i + 1) // block_count
        row_counts[expert_id] = start_row
        start_row += row_count
        num_filled_blocks += block_count


@kernel_factory
def compile_moe_routing() -> Callable:
    def moe_routing_kernel(
        worker: Int64Ptr,
        scratch: Int64Ptr,
        metadata: Int64Ptr,
        top_k: int,
        num_experts: int,
        router_logits: Float32Ptr,  # [num_tokens, logits_stride]
        logits_stride: int,
        topk_weights: Float32Ptr,  # output [num_tokens, top_k]
        sorted_row_indices: Int64Ptr,  # output [num_tokens, top_k]: each pair's row after sorting by expert
        has_precomputed_weights: int,
        renormalize: int,
        expert_scales: Float32Ptr,  # [num_experts], nullable
        correction_bias: Float32Ptr,  # [num_experts], nullable
        num_groups: int,
        top_k_groups: int,
        token_indices: Int64Ptr,  # output [num_tokens * top_k]: each sorted row's token
        expert_blocks: Int64Ptr,  # output [num_blocks, NUM_BLOCK_FIELDS]
    ) -> int:
        """Select each token's experts, and sort the pairs by expert with a counting sort, all in one chunk."""
        num_rows = metadata[NUM_TOKENS] * top_k
        row_counts = scratch
        topk_ids = advance(scratch, num_experts)
        routing_scratch = advance(topk_ids, num_rows + 1)
        while claim_chunk(worker, 1):
            for i in range(0, num_rows, top_k):
                logits = advance(router_logits, i // top_k * logits_stride)
                ids = advance(topk_ids, i)
                weights = advance(topk_weights, i)
                if has_precomputed_weights:
                    _route_by_magnitude(logits, num_experts, top_k, ids, weights, routing_scratch)
                elif is_null(correction_bias):
                    _route_by_softmax(logits, num_experts, top_k, renormalize, ids, weights)
                else:
                    _route_by_sigmoid(
                        logits,
                        correction_bias,
                        num_experts,
                        top_k,
                        num_groups,
                        top_k_groups,
                        renormalize,
                        ids,
                        weights,
                        routing_scratch,
                    )
            if not is_null(expert_scales):
                for i in range(num_rows):
                    topk_weights[i] *= expert_scales[topk_ids[i]]
            for expert_id in range(num_experts):
                row_counts[expert_id] = 0
            for i in range(num_rows):
                row_counts[topk_ids[i]] += 1
            _build_expert_blocks(row_counts, num_experts, num_rows, expert_blocks)
            next_rows = row_counts
            for i in range(num_rows):
                row = next_rows[topk_ids[i]]
                sorted_row_indices[i] = row
                token_indices[row] = i // top_k
                next_rows[topk_ids[i]] += 1
        return 1

    return moe_routing_kernel


@kernel_factory
def compile_moe_sum() -> Callable:
    def moe_sum_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        top_k: int,
        num_experts: int,
        router_logits: Float32Ptr,  # [num_tokens, logits_stride]
        logits_stride: int,
        topk_weights: Float32Ptr,  # [num_tokens, top_k]
        sorted_row_indices: Int64Ptr,  # [num_tokens, top_k]
        expert_outputs: Float32Ptr,  # [num_tokens * top_k, stride]
        shared_output: Float32Ptr,  # [num_tokens, stride], nullable
        has_shared_gate: int,  # whether column `num_experts` of `router_logits` gates `shared_output`
        out: Float32Ptr,  # [num_tokens, stride]
        stride: int,
        hidden_size: int,
    ) -> int:
        """A chunk is one token. Its rows are summed in top-k order, which does not depend on the batch."""
        while claim_chunk(worker, metadata[NUM_TOKENS]):
            token = worker[CHUNK_INDEX]
            shared_gate = broadcast(1.0)
            if has_shared_gate:
                shared_gate = mul_sigmoid(shared_gate, broadcast(router_logits[token * logits_stride + num_experts]))
            for i in range(0, hidden_size, LANES):
                acc = (
                    broadcast(0.0) if is_null(shared_output) else load(shared_output, token * stride + i) * shared_gate
                )
                for pair in range(token * top_k, (token + 1) * top_k):
                    acc = fma(load(expert_outputs, sorted_row_indices[pair] * stride + i), topk_weights[pair], acc)
                store(out, token * stride + i, acc)
        return metadata[NUM_TOKENS]

    return moe_sum_kernel
