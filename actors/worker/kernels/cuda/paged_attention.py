"""Triton attention over the paged KV cache, for the work items of `work_partition.py`."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.kv_cache import BLOCK_SIZE, AttentionConstants, KVCache, get_cache_offsets
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.metadata import AttentionMetadata
from actors.worker.kernels.cuda.triton_utils import next_power_of_2, pdl_wait, prefetch_to_l2
from actors.worker.kernels.cuda.work_partition import (
    ITEM_BLOCK_TABLE_OFFSET,
    ITEM_NUM_SPLITS,
    ITEM_NUM_TOKENS,
    ITEM_PARTIAL_ROW,
    ITEM_SPLIT_INDEX,
    ITEM_START_POSITION,
    ITEM_START_ROW,
    MERGE_NUM_SPLITS,
    MERGE_PARTIAL_ROW,
    MERGE_ROW,
    NUM_ITEM_FIELDS,
    NUM_MERGE_FIELDS,
)
from actors.worker.kernels.specs import AttentionSpec

LOG2_E = tl.constexpr(math.log2(math.e))
INITIAL_MAX_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no visible key gets weights of 0 and not NaN
VALUE_SCALE_FACTOR = tl.constexpr(256)  # keeps probabilities times value scales within float16's normal range
MAX_MERGE_PROGRAMS = 64  # per head


class AttentionInputs(NamedTuple):
    spec: AttentionSpec
    layer: AttentionConstants
    metadata: AttentionMetadata
    queries: Tensor  # [num_tokens, QUERY_STRIDE], after RoPE
    kv_cache: KVCache
    sinks: Tensor | None


class AttentionOutputs(NamedTuple):
    """One kernel argument."""

    final: Tensor  # [num_tokens, num_heads * head_size]
    partial: Tensor  # float32 [num_partial_rows, num_heads, head_size]
    partial_lse: Tensor  # float32 [num_partial_rows, num_heads]: the base-2 log-sum-exp of the scores


class PagedAttentionConfig(NamedTuple):
    tokens_per_program: int
    block_n: int  # keys per step
    num_warps: int
    num_stages: int
    max_registers: int | None = None
    num_prefetch_blocks: int = 0  # KV blocks that a decode program prefetches into L2 while RoPE runs


@triton.jit
def apply_output_gate(output, queries_ptr, rows, heads, dims, mask, layer):
    if layer.GATED:
        gate_ptrs = queries_ptr + rows * layer.QUERY_STRIDE + (heads + layer.NUM_HEADS) * layer.HEAD_SIZE + dims
        output *= tl.sigmoid(tl.load(gate_ptrs, mask=mask, other=0.0).to(tl.float32))
    return output


@triton.jit
def _limit_splits(num_splits, layer):
    """Splits are planned for the full context. A sliding window has fewer blocks to divide."""
    if layer.SLIDING_WINDOW:
        num_splits = tl.minimum(num_splits, layer.SLIDING_WINDOW // BLOCK_SIZE + 2)
    return num_splits


@triton.jit
def _attend_steps(
    query,  # [BLOCK_M, HEAD_SIZE_PADDED]
    state,  # the online softmax: (row_max, exp_sum, accumulator)
    kv_cache,
    table_ptr,
    kv_head,
    positions,  # [BLOCK_M]
    last_keys,  # [BLOCK_M]: the last position that each row attends to
    seq_len,
    first_step,
    end_step,
    scale,
    layer,
    BLOCK_N: tl.constexpr,
    IS_MASKED: tl.constexpr,  # if not, every key of these steps must be visible to every row
):
    STEPS_PER_BLOCK: tl.constexpr = BLOCK_SIZE // BLOCK_N
    row_max, exp_sum, accumulator = state
    dims = tl.arange(0, layer.HEAD_SIZE_PADDED)[None, :]
    for step in range(first_step, end_step):
        block = step // STEPS_PER_BLOCK
        block_id = tl.load(table_ptr + block * layer.NUM_CACHE_GROUPS)
        block_offsets = tl.arange(0, BLOCK_N) + (step - block * STEPS_PER_BLOCK) * BLOCK_N
        offsets, scale_offsets = get_cache_offsets(block_id, kv_head, block_offsets, layer)
        key_positions = step * BLOCK_N + tl.arange(0, BLOCK_N)
        # Slots past seq_len may contain another request's NaNs, which a weight of 0 would not hide.
        is_filled = key_positions < seq_len if IS_MASKED else tl.full((BLOCK_N,), True, tl.int1)
        mask = is_filled[:, None] & (dims < layer.HEAD_SIZE)
        keys = tl.load(kv_cache.key_cache + offsets[:, None] + dims, mask=mask, other=0.0)
        scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee")
        if kv_cache.key_scales is not None:
            scores *= tl.load(kv_cache.key_scales + scale_offsets)[None, :]
        if IS_MASKED:
            is_visible = key_positions[None, :] <= last_keys[:, None]
            if layer.SLIDING_WINDOW:
                is_visible &= positions[:, None] - key_positions[None, :] < layer.SLIDING_WINDOW
            scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        row_max = new_max
        exp_sum = exp_sum * alpha + tl.sum(weights, 1)
        if kv_cache.value_scales is not None:
            value_scales = tl.load(kv_cache.value_scales + scale_offsets, mask=is_filled, other=0.0)
            weights *= (value_scales * VALUE_SCALE_FACTOR)[None, :]
        values = tl.load(kv_cache.value_cache + offsets[:, None] + dims, mask=mask, other=0.0).to(query.dtype)
        accumulator = tl.dot(weights.to(query.dtype), values, accumulator * alpha[:, None], input_precision="ieee")
    return row_max, exp_sum, accumulator


@triton.jit
def _prefetch_blocks(kv_cache, table_ptr, kv_head, first_block, end_block, layer):
    NUM_BYTES: tl.constexpr = BLOCK_SIZE * layer.HEAD_SIZE * kv_cache.key_cache.dtype.element_ty.primitive_bitwidth // 8
    for block in range(first_block, end_block):
        offset, _ = get_cache_offsets(tl.load(table_ptr + block * layer.NUM_CACHE_GROUPS), kv_head, 0, layer)
        prefetch_to_l2(kv_cache.key_cache + offset, 0, 1, NUM_BYTES)
        prefetch_to_l2(kv_cache.value_cache + offset, 0, 1, NUM_BYTES)


@triton.jit(do_not_specialize=["first_item", "num_prefetch_blocks"])
def _paged_attention_kernel(
    queries_ptr,  # [num_tokens, QUERY_STRIDE]
    kv_cache,  # KVCache
    sinks_ptr,  # [NUM_HEADS] or None
    lookaheads_ptr,  # [num_tokens], or None for a causal layer
    items_ptr,  # [num_items, NUM_ITEM_FIELDS]
    block_tables_ptr,  # [num_seqs, num_blocks, NUM_CACHE_GROUPS]
    outputs,  # AttentionOutputs
    first_item,
    num_prefetch_blocks,
    scale,  # includes the factor log2(e)
    layer,  # AttentionConstants
    IS_PREFILL: tl.constexpr,
    NUM_SUBTILES: tl.constexpr,
    TOKENS_PER_PROGRAM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Attend with the query heads of one KV head, for some tokens of one work item.

    Grid: (num_items * NUM_SUBTILES * NUM_KV_HEADS,). An item that is one of several splits writes a partial output for
    `_merge_attention_splits_kernel`.
    """
    NUM_QUERIES_PER_KV: tl.constexpr = layer.NUM_HEADS // layer.NUM_KV_HEADS
    HEAD_SIZE: tl.constexpr = layer.HEAD_SIZE
    kv_head = tl.program_id(0) % layer.NUM_KV_HEADS
    subtile = tl.program_id(0) // layer.NUM_KV_HEADS
    item_ptr = items_ptr + (first_item + subtile // NUM_SUBTILES) * NUM_ITEM_FIELDS
    first_token = subtile % NUM_SUBTILES * TOKENS_PER_PROGRAM
    num_tokens = tl.minimum(tl.load(item_ptr + ITEM_NUM_TOKENS) - first_token, TOKENS_PER_PROGRAM)
    start_row = tl.load(item_ptr + ITEM_START_ROW) + first_token
    start_position = tl.load(item_ptr + ITEM_START_POSITION) + first_token
    table_offset = tl.load(item_ptr + ITEM_BLOCK_TABLE_OFFSET)
    table_ptr = block_tables_ptr + table_offset * layer.NUM_CACHE_GROUPS + layer.CACHE_GROUP
    split = tl.load(item_ptr + ITEM_SPLIT_INDEX)
    num_planned_splits = tl.load(item_ptr + ITEM_NUM_SPLITS)
    first_partial_row = tl.load(item_ptr + ITEM_PARTIAL_ROW)
    num_splits = tl.maximum(_limit_splits(num_planned_splits, layer), 1)
    is_active = (num_tokens > 0) & (split < num_splits)

    seq_len = start_position + num_tokens
    if lookaheads_ptr is not None:
        seq_len += tl.load(lookaheads_ptr + start_row + num_tokens - 1, mask=is_active, other=0)
    window_step = tl.maximum(start_position - layer.SLIDING_WINDOW + 1, 0) // BLOCK_N if layer.SLIDING_WINDOW else 0
    num_steps = tl.where(is_active, tl.cdiv(seq_len, BLOCK_N) - window_step, 0)
    first_step = window_step + num_steps * split // num_splits
    end_step = window_step + num_steps * (split + 1) // num_splits
    if USE_PDL and not IS_PREFILL:  # RoPE may still write to these blocks, which is harmless: L2 is coherent
        first_block = first_step * BLOCK_N // BLOCK_SIZE
        end_block = tl.minimum(tl.cdiv(end_step * BLOCK_N, BLOCK_SIZE), first_block + num_prefetch_blocks)
        _prefetch_blocks(kv_cache, table_ptr, kv_head, first_block, tl.where(is_active, end_block, 0), layer)
    pdl_wait(USE_PDL, LAUNCH_FIRST=True)
    if not is_active:
        return

    tokens = tl.arange(0, BLOCK_M) // NUM_QUERIES_PER_KV
    heads = kv_head * NUM_QUERIES_PER_KV + tl.arange(0, BLOCK_M) % NUM_QUERIES_PER_KV
    rows = (start_row + tokens).to(tl.int64)
    dims = tl.arange(0, layer.HEAD_SIZE_PADDED)[None, :]
    mask = (tokens < num_tokens)[:, None] & (dims < HEAD_SIZE)
    query = tl.load(queries_ptr + (rows * layer.QUERY_STRIDE + heads * HEAD_SIZE)[:, None] + dims, mask=mask, other=0.0)
    if kv_cache.key_scales is not None and query.dtype == tl.bfloat16:  # 8 bits convert to float16 in one instruction
        query = query.to(tl.float16)
    row_max = tl.full((BLOCK_M,), INITIAL_MAX_SCORE, tl.float32)
    exp_sum = tl.zeros((BLOCK_M,), tl.float32)
    if sinks_ptr is not None:  # counted in the first split only
        row_max = tl.where(split == 0, tl.load(sinks_ptr + heads).to(tl.float32) * LOG2_E, row_max)
        exp_sum = tl.where(split == 0, 1.0, exp_sum)
    state = (row_max, exp_sum, tl.zeros((BLOCK_M, layer.HEAD_SIZE_PADDED), tl.float32))
    positions = start_position + tokens
    last_keys = positions
    if lookaheads_ptr is not None:
        last_keys += tl.load(lookaheads_ptr + rows, mask=tokens < num_tokens, other=0)
    if IS_PREFILL and not layer.SLIDING_WINDOW:
        diagonal_step = tl.minimum(tl.maximum((start_position + 1) // BLOCK_N, first_step), end_step)
        state = _attend_steps(
            query,
            state,
            kv_cache,
            table_ptr,
            kv_head,
            positions,
            last_keys,
            seq_len,
            first_step,
            diagonal_step,
            scale,
            layer,
            BLOCK_N,
            IS_MASKED=False,
        )
        first_step = diagonal_step
    row_max, exp_sum, accumulator = _attend_steps(
        query,
        state,
        kv_cache,
        table_ptr,
        kv_head,
        positions,
        last_keys,
        seq_len,
        first_step,
        end_step,
        scale,
        layer,
        BLOCK_N,
        IS_MASKED=True,
    )

    exp_sum = tl.maximum(exp_sum, 1e-30)
    accumulator *= (1 / (exp_sum if kv_cache.value_scales is None else exp_sum * VALUE_SCALE_FACTOR))[:, None]
    accumulator = apply_output_gate(accumulator, queries_ptr, rows[:, None], heads[:, None], dims, mask, layer)
    if num_planned_splits == 1:
        tl.store(outputs.final + (rows * layer.NUM_HEADS + heads)[:, None] * HEAD_SIZE + dims, accumulator, mask=mask)
    else:
        partial_rows = first_partial_row + (first_token + tokens) * num_planned_splits + split
        partial_heads = partial_rows * layer.NUM_HEADS + heads
        tl.store(outputs.partial + partial_heads[:, None] * HEAD_SIZE + dims, accumulator, mask=mask)
        tl.store(outputs.partial_lse + partial_heads, row_max + tl.log2(exp_sum), mask=tokens < num_tokens)


@triton.jit
def _merge_attention_splits_kernel(
    outputs,  # AttentionOutputs
    merge_items_ptr,  # [num_merge_items, NUM_MERGE_FIELDS]
    num_merge_items_ptr,  # [1]
    layer,  # AttentionConstants
    BLOCK_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (NUM_HEADS, any number of programs, which divide the merge items)."""
    head = tl.program_id(0)
    dims = tl.arange(0, layer.HEAD_SIZE_PADDED)
    num_merge_items = tl.load(num_merge_items_ptr)
    pdl_wait(USE_PDL, LAUNCH_FIRST=True)
    for index in range(tl.program_id(1), num_merge_items, tl.num_programs(1)):
        item_ptr = merge_items_ptr + index * NUM_MERGE_FIELDS
        row = tl.load(item_ptr + MERGE_ROW).to(tl.int64)
        first_partial_row = tl.load(item_ptr + MERGE_PARTIAL_ROW)
        num_splits = _limit_splits(tl.load(item_ptr + MERGE_NUM_SPLITS), layer)
        max_lse = tl.full((), INITIAL_MAX_SCORE * 2, tl.float32)
        exp_sum = tl.zeros((), tl.float32)
        accumulator = tl.zeros((layer.HEAD_SIZE_PADDED,), tl.float32)
        for first_split in range(0, num_splits, BLOCK_SPLITS):
            splits = first_split + tl.arange(0, BLOCK_SPLITS)
            partial_heads = (first_partial_row + splits) * layer.NUM_HEADS + head
            lse = tl.load(outputs.partial_lse + partial_heads, mask=splits < num_splits, other=float("-inf"))
            partial_ptrs = outputs.partial + partial_heads[:, None] * layer.HEAD_SIZE + dims[None, :]
            mask = (splits < num_splits)[:, None] & (dims < layer.HEAD_SIZE)[None, :]
            partials = tl.load(partial_ptrs, mask=mask, other=0.0)
            new_max = tl.maximum(max_lse, tl.max(lse))
            weights = tl.exp2(lse - new_max)
            alpha = tl.exp2(max_lse - new_max)
            max_lse = new_max
            exp_sum = exp_sum * alpha + tl.sum(weights)
            accumulator = accumulator * alpha + tl.sum(partials * weights[:, None], 0)
        output_ptrs = outputs.final + (row * layer.NUM_HEADS + head) * layer.HEAD_SIZE + dims
        tl.store(output_ptrs, accumulator / exp_sum, mask=dims < layer.HEAD_SIZE)


def allocate_attention_outputs(inputs: AttentionInputs) -> AttentionOutputs:
    spec = inputs.spec
    metadata = inputs.metadata
    num_partial_rows = metadata.policy.decode.max_num_partial_rows
    if len(metadata.prefill_items):
        num_partial_rows += metadata.policy.prefill.max_num_partial_rows
    final = inputs.queries.new_empty(len(inputs.queries), spec.num_heads * spec.head_size)
    partial = final.new_empty(num_partial_rows, spec.num_heads, spec.head_size, dtype=torch.float32)
    return AttentionOutputs(final, partial, partial.new_empty(num_partial_rows, spec.num_heads))


def launch_paged_attention(
    properties: DeviceProperties,
    inputs: AttentionInputs,
    outputs: AttentionOutputs,
    config: PagedAttentionConfig,
    is_prefill: bool,
    first_item: int = 0,
) -> None:
    """Run the prefill or decode items from `first_item` on."""
    spec = inputs.spec
    metadata = inputs.metadata
    items = metadata.prefill_items if is_prefill else metadata.decode_items
    policy = metadata.policy.prefill if is_prefill else metadata.policy.decode
    num_items = len(items) // NUM_ITEM_FIELDS.value - first_item
    if not num_items:
        return
    num_subtiles = ceil_div(policy.tile_size, config.tokens_per_program)
    launch_kernel(
        _paged_attention_kernel,
        grid=(num_items * num_subtiles * spec.num_kv_heads,),
        queries_ptr=inputs.queries,
        kv_cache=inputs.kv_cache,
        sinks_ptr=inputs.sinks,
        lookaheads_ptr=metadata.lookaheads if spec.bidirectional else None,
        items_ptr=items,
        block_tables_ptr=metadata.block_tables,
        outputs=outputs,
        first_item=first_item,
        num_prefetch_blocks=config.num_prefetch_blocks,
        scale=spec.scale * LOG2_E.value,
        layer=inputs.layer,
        IS_PREFILL=is_prefill,
        NUM_SUBTILES=num_subtiles,
        TOKENS_PER_PROGRAM=config.tokens_per_program,
        BLOCK_M=get_block_m(spec, config.tokens_per_program),
        BLOCK_N=config.block_n,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        maxnreg=config.max_registers,
        **properties.launch_options,
    )


def merge_attention_splits(properties: DeviceProperties, inputs: AttentionInputs, outputs: AttentionOutputs) -> None:
    metadata = inputs.metadata
    max_num_merge_items = len(metadata.merge_items) // NUM_MERGE_FIELDS.value
    if not max_num_merge_items:
        return
    has_many_splits = len(inputs.queries) <= 4  # few tokens divide the GPU among them
    launch_kernel(
        _merge_attention_splits_kernel,
        grid=(inputs.spec.num_heads, min(max_num_merge_items, MAX_MERGE_PROGRAMS)),
        outputs=outputs,
        merge_items_ptr=metadata.merge_items,
        num_merge_items_ptr=metadata.num_merge_items,
        layer=inputs.layer,
        BLOCK_SPLITS=64 if has_many_splits else 16,
        num_warps=8 if has_many_splits else 2,
        **properties.launch_options,
    )


def get_block_m(spec: AttentionSpec, num_tokens: int) -> int:
    """Return the padded rows of a program: `num_tokens` times the query heads that share a KV head."""
    return max(16, next_power_of_2(num_tokens * spec.num_heads // spec.num_kv_heads))
