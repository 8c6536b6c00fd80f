"""MoE routing on the device. A pair is one token's choice of one expert, numbered choice_index * num_tokens + token."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.worker.kernels import specs
from actors.worker.kernels.cuda.activations import PartialSums, load_sums
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel, make_constant
from actors.worker.kernels.cuda.triton_utils import next_power_of_2, pdl_wait
from actors.worker.kernels.specs import RoutingConfig

ROUTING_SUM_EPS = tl.constexpr(specs.ROUTING_SUM_EPS)


class Router(NamedTuple):
    """One kernel argument: all that determines each token's experts and their weights."""

    logits: PartialSums  # [num_tokens, LOGITS_WIDTH]
    expert_scales: Tensor | None  # [NUM_EXPERTS]
    correction_bias: Tensor | None  # [NUM_EXPERTS]
    positions: Tensor  # [num_tokens]; negative for padding
    NUM_EXPERTS: tl.constexpr
    NUM_EXPERTS_PADDED: tl.constexpr
    LOGITS_WIDTH: tl.constexpr
    TOP_K: tl.constexpr
    HAS_PRECOMPUTED_WEIGHTS: tl.constexpr
    RENORMALIZE: tl.constexpr
    NUM_GROUPS: tl.constexpr
    TOP_K_GROUPS: tl.constexpr


class ExpertAssignment(NamedTuple):
    """One kernel argument: the pairs, grouped by expert."""

    pair_ids: Tensor  # [num_experts, num_tokens]: the pairs of each expert, then stale values
    pair_counts: Tensor  # [NUM_EXPERTS_PADDED]
    pair_weights: Tensor  # [num_pairs]
    NUM_EXPERTS_PADDED: tl.constexpr


def make_router(logits: PartialSums, positions: Tensor, num_experts: int, routing: RoutingConfig) -> Router:
    return Router(
        logits,
        routing.expert_scales,
        routing.correction_bias,
        positions,
        NUM_EXPERTS=make_constant(num_experts),
        NUM_EXPERTS_PADDED=make_constant(next_power_of_2(num_experts)),
        LOGITS_WIDTH=make_constant(logits.parts.shape[2]),
        TOP_K=make_constant(routing.top_k),
        HAS_PRECOMPUTED_WEIGHTS=make_constant(routing.has_precomputed_weights),
        RENORMALIZE=make_constant(routing.renormalize),
        NUM_GROUPS=make_constant(routing.num_groups),
        TOP_K_GROUPS=make_constant(routing.top_k_groups),
    )


@triton.jit
def _rank_topk(scores, TOP_K: tl.constexpr):
    """Return the rank of each of `scores`, or TOP_K if it is not among the highest. The lower index wins a tie."""
    # One integer orders as (score, -index) does, so that each choice takes a single reduction.
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # adding 0 turns -0 into 0
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | scores.shape[0] - tl.arange(0, scores.shape[0])
    ranks = tl.full(scores.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = keys == tl.max(keys)
        ranks = tl.where(is_best, rank, ranks)
        keys = tl.where(is_best, -(2**63), keys)
    return ranks


@triton.jit
def _mask_unselected_groups(router, scores):
    """Set the scores of the experts outside the TOP_K_GROUPS best groups to -inf."""
    experts = tl.arange(0, router.NUM_EXPERTS_PADDED)
    groups = experts // (router.NUM_EXPERTS // router.NUM_GROUPS)
    group_scores = tl.full(scores.shape, float("-inf"), tl.float32)  # of each expert's group
    for group in tl.static_range(router.NUM_GROUPS):
        is_top_two = _rank_topk(tl.where(groups == group, scores, float("-inf")), 2) < 2
        group_scores = tl.where(groups == group, tl.sum(tl.where(is_top_two, scores, 0.0)), group_scores)
    selected_scores = tl.full(scores.shape, float("-inf"), tl.float32)
    for _ in tl.static_range(router.TOP_K_GROUPS):
        is_best = groups == tl.min(tl.where(group_scores == tl.max(group_scores), groups, router.NUM_GROUPS))
        selected_scores = tl.where(is_best, scores, selected_scores)
        group_scores = tl.where(is_best, float("-inf"), group_scores)
    return selected_scores


@triton.jit
def rank_experts(router, token):
    """Return each expert's choice index for `token` (TOP_K if it is not chosen), and its routing weight.

    The chosen experts are distinct whatever the logits. The lower expert wins a tie.
    """
    experts = tl.arange(0, router.NUM_EXPERTS_PADDED)
    mask = experts < router.NUM_EXPERTS
    logits = load_sums(router.logits, token, experts, mask, router.LOGITS_WIDTH)
    logits = tl.where(mask & (logits == logits), logits, float("-inf"))
    if router.HAS_PRECOMPUTED_WEIGHTS:
        weights = tl.where(logits > float("-inf"), logits, 0.0)
        choice_indices = _rank_topk(tl.abs(weights), router.TOP_K)
    elif router.correction_bias is None:
        choice_indices = _rank_topk(logits, router.TOP_K)
        weights = tl.exp(logits - tl.max(logits))
        weights /= tl.sum(tl.where(choice_indices < router.TOP_K, weights, 0.0) if router.RENORMALIZE else weights)
    else:
        weights = tl.sigmoid(logits)
        scores = weights + tl.load(router.correction_bias + experts, mask=mask, other=float("-inf"))
        if router.TOP_K_GROUPS < router.NUM_GROUPS:
            scores = _mask_unselected_groups(router, scores)
        choice_indices = _rank_topk(scores, router.TOP_K)
        if router.RENORMALIZE:
            weights /= tl.sum(tl.where(choice_indices < router.TOP_K, weights, 0.0)) + ROUTING_SUM_EPS
    if router.expert_scales is not None:
        weights *= tl.load(router.expert_scales + experts, mask=mask, other=0.0)
    return choice_indices, weights


@triton.jit
def _topk_softmax_kernel(
    router,  # Router
    expert_ids_ptr,  # [num_pairs]; -1 for padding, which then costs no expert's weights
    pair_weights_ptr,  # [num_pairs]
    USE_PDL: tl.constexpr,
):
    """Grid: (num_tokens,)."""
    token = tl.program_id(0)
    is_padding = tl.load(router.positions + token) < 0
    pdl_wait(USE_PDL)
    choice_indices, weights = rank_experts(router, token)
    pairs = choice_indices * tl.num_programs(0) + token
    is_chosen = choice_indices < router.TOP_K
    expert_ids = tl.where(is_padding, -1, tl.arange(0, router.NUM_EXPERTS_PADDED))
    tl.store(expert_ids_ptr + pairs, expert_ids, mask=is_chosen)
    tl.store(pair_weights_ptr + pairs, weights, mask=is_chosen)


@triton.jit(do_not_specialize=["num_tokens"])
def _group_by_expert_kernel(
    expert_ids_ptr,  # [num_pairs]
    assignment,  # ExpertAssignment
    num_tokens,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (NUM_EXPERTS_PADDED,)."""
    expert = tl.program_id(0)
    count = 0
    pdl_wait(USE_PDL, LAUNCH_FIRST=True)
    for first_pair in range(0, num_tokens * TOP_K, BLOCK_SIZE):
        pairs = first_pair + tl.arange(0, BLOCK_SIZE)
        is_assigned = tl.load(expert_ids_ptr + pairs, mask=pairs < num_tokens * TOP_K, other=-1) == expert
        offsets = count + tl.cumsum(is_assigned.to(tl.int32), 0) - 1
        tl.store(assignment.pair_ids + expert * num_tokens + offsets, pairs, mask=is_assigned)
        count += tl.sum(is_assigned.to(tl.int32))
    tl.store(assignment.pair_counts + expert, count)


def assign_experts(properties: DeviceProperties, router: Router) -> ExpertAssignment:
    num_tokens = len(router.positions)
    num_pairs = num_tokens * router.TOP_K.value
    expert_ids = router.positions.new_empty(num_pairs)
    assignment = ExpertAssignment(
        pair_ids=expert_ids.new_empty(router.NUM_EXPERTS.value, num_tokens),
        pair_counts=expert_ids.new_empty(router.NUM_EXPERTS_PADDED.value),
        pair_weights=expert_ids.new_empty(num_pairs, dtype=torch.float32),
        NUM_EXPERTS_PADDED=router.NUM_EXPERTS_PADDED,
    )
    launch_kernel(
        _topk_softmax_kernel,
        grid=(num_tokens,),
        router=router,
        expert_ids_ptr=expert_ids,
        pair_weights_ptr=assignment.pair_weights,
        num_warps=1,
        **properties.launch_options,
    )
    is_large = num_pairs > 1024
    launch_kernel(
        _group_by_expert_kernel,
        grid=(router.NUM_EXPERTS_PADDED.value,),
        expert_ids_ptr=expert_ids,
        assignment=assignment,
        num_tokens=num_tokens,
        TOP_K=router.TOP_K.value,
        BLOCK_SIZE=4096 if is_large else 1024,
        num_warps=16 if is_large else 4,
        **properties.launch_options,
    )
    return assignment
