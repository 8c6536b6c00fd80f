"""Attention for long prefills by cuDNN, over keys and values that are first gathered from the paged cache."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.kv_cache import BLOCK_SIZE, get_cache_offsets, get_query_stride
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.paged_attention import AttentionInputs, apply_output_gate
from actors.worker.kernels.cuda.sdpa_ranges import SdpaRange, SdpaShape
from actors.worker.kernels.specs import AttentionSpec

MERGE_BLOCK_TOKENS = tl.constexpr(32)


class AttentionState(NamedTuple):
    """One kernel argument: attention over some of the keys."""

    output: Tensor  # [num_rows, num_heads, head_size]
    lse: Tensor  # [num_heads, num_rows]: the natural log-sum-exp of the scores
    row_stride: int
    head_stride: int
    num_rows: int


@triton.jit(do_not_specialize=["block_table_offset", "num_tokens"])
def _gather_kv_kernel(
    kv_cache,  # KVCache
    block_tables_ptr,
    keys_ptr,  # [padded length, NUM_KV_HEADS, HEAD_SIZE]
    values_ptr,
    block_table_offset,
    num_tokens,
    layer,  # AttentionConstants
):
    """Copy `num_tokens` keys and values, dequantized and padded with zeros. Grid: (blocks, NUM_KV_HEADS)."""
    block = tl.program_id(0)
    kv_head = tl.program_id(1)
    block_offsets = tl.arange(0, BLOCK_SIZE)[:, None]
    tokens = block * BLOCK_SIZE + block_offsets
    dims = tl.arange(0, layer.HEAD_SIZE_PADDED)[None, :]
    table_ptr = block_tables_ptr + (block_table_offset + block) * layer.NUM_CACHE_GROUPS + layer.CACHE_GROUP
    block_id = tl.load(table_ptr, mask=block * BLOCK_SIZE < num_tokens, other=0)
    offsets, scale_offsets = get_cache_offsets(block_id, kv_head, block_offsets, layer)
    mask = (tokens < num_tokens) & (dims < layer.HEAD_SIZE)
    keys = tl.load(kv_cache.key_cache + offsets + dims, mask=mask, other=0.0)
    values = tl.load(kv_cache.value_cache + offsets + dims, mask=mask, other=0.0)
    if kv_cache.key_scales is not None:
        keys = keys.to(tl.float32) * tl.load(kv_cache.key_scales + scale_offsets, mask=tokens < num_tokens, other=0.0)
        value_scales = tl.load(kv_cache.value_scales + scale_offsets, mask=tokens < num_tokens, other=0.0)
        values = values.to(tl.float32) * value_scales
    output_offsets = (tokens.to(tl.int64) * layer.NUM_KV_HEADS + kv_head) * layer.HEAD_SIZE + dims
    tl.store(keys_ptr + output_offsets, keys, mask=dims < layer.HEAD_SIZE)
    tl.store(values_ptr + output_offsets, values, mask=dims < layer.HEAD_SIZE)


@triton.jit
def _locate_state(state, rows, head, dims):
    output_ptrs = state.output + rows.to(tl.int64) * state.row_stride + head * state.head_stride + dims
    return output_ptrs, state.lse + head * state.num_rows + rows


@triton.jit(do_not_specialize=["num_padding_rows", "start_row", "query_len"])
def _merge_attention_states_kernel(
    state,  # AttentionState of the causal square and any segments merged so far
    segment,  # AttentionState, or None
    queries_ptr,  # [num_tokens, QUERY_STRIDE]
    sinks_ptr,  # [NUM_HEADS] or None
    output_ptr,  # [num_tokens, NUM_HEADS, HEAD_SIZE] for the final result; None to update `state` in place
    num_padding_rows,  # the rows of `state` before the query
    start_row,
    query_len,
    layer,  # AttentionConstants
):
    """Grid: (NUM_HEADS, token blocks)."""
    head = tl.program_id(0)
    tokens = tl.program_id(1) * MERGE_BLOCK_TOKENS + tl.arange(0, MERGE_BLOCK_TOKENS)[:, None]
    dims = tl.arange(0, layer.HEAD_SIZE_PADDED)[None, :]
    token_mask = tokens < query_len
    mask = token_mask & (dims < layer.HEAD_SIZE)
    state_ptrs, lse_ptrs = _locate_state(state, num_padding_rows + tokens, head, dims)
    output = tl.load(state_ptrs, mask=mask, other=0.0).to(tl.float32)
    lse = tl.load(lse_ptrs, mask=token_mask, other=0.0)
    if segment is not None:
        segment_ptrs, segment_lse_ptrs = _locate_state(segment, tokens, head, dims)
        segment_lse = tl.load(segment_lse_ptrs, mask=token_mask, other=0.0)
        output += (tl.load(segment_ptrs, mask=mask, other=0.0) - output) * tl.sigmoid(segment_lse - lse)
        lse = tl.maximum(lse, segment_lse) + tl.log(1 + tl.exp(-tl.abs(lse - segment_lse)))
    if output_ptr is None:
        tl.debug_barrier()  # several warps load each element of `lse`
        tl.store(state_ptrs, output, mask=mask)
        tl.store(lse_ptrs, lse, mask=token_mask)
    else:
        if sinks_ptr is not None:
            output *= tl.sigmoid(lse - tl.load(sinks_ptr + head))
        rows = (start_row + tokens).to(tl.int64)
        output = apply_output_gate(output, queries_ptr, rows, head, dims, mask, layer)
        tl.store(output_ptr + (rows * layer.NUM_HEADS + head) * layer.HEAD_SIZE + dims, output, mask=mask)


def supports_sdpa(spec: AttentionSpec, dtype: torch.dtype) -> bool:
    is_fully_causal = spec.sliding_window is None and not spec.bidirectional
    return is_fully_causal and spec.head_size <= 256 and spec.head_size % 8 == 0 and dtype.itemsize == 2


def run_sdpa(inputs: AttentionInputs, sdpa_range: SdpaRange, output: Tensor) -> None:
    """Write the range's rows of `output`. `inputs.queries` needs `get_row_margin()` rows of storage on each side."""
    spec = inputs.spec
    # Padding rows of the queries contain arbitrary values, which affects only their own outputs.
    num_padding_rows = sdpa_range.num_computed_tokens - sdpa_range.square_start
    keys, values = _gather_kv(inputs, sdpa_range, sdpa_range.square_start, sdpa_range.square_len)
    square_queries = _view_heads(inputs.queries, spec, sdpa_range.start_row - num_padding_rows, sdpa_range.square_len)
    state = _attend(square_queries, keys, values, spec.scale, is_causal=True)

    def merge(segment: AttentionState | None, is_final: bool) -> None:
        launch_kernel(
            _merge_attention_states_kernel,
            grid=(spec.num_heads, ceil_div(sdpa_range.query_len, MERGE_BLOCK_TOKENS.value)),
            state=state,
            segment=segment,
            queries_ptr=inputs.queries,
            sinks_ptr=inputs.sinks,
            output_ptr=output if is_final else None,
            num_padding_rows=num_padding_rows,
            start_row=sdpa_range.start_row,
            query_len=sdpa_range.query_len,
            layer=inputs.layer,
        )

    queries = _view_heads(inputs.queries, spec, sdpa_range.start_row, sdpa_range.padded_query_len)
    for positions in sdpa_range.iter_segments():
        keys, values = _gather_kv(inputs, sdpa_range, positions.start, len(positions))
        segment = _attend(queries, keys, values, spec.scale, is_causal=False)
        merge(segment, is_final=positions.stop == sdpa_range.square_start)
    if not sdpa_range.square_start:
        merge(None, is_final=True)


def build_sdpa_plans(
    spec: AttentionSpec, shapes: Iterable[SdpaShape], dtype: torch.dtype, device: torch.device
) -> None:
    """Run each shape once. torch caches cuDNN's plans for each thread, so this must be the thread that runs steps."""
    for shape in shapes:
        queries = torch.zeros(shape.query_len, get_query_stride(spec), dtype=dtype, device=device)
        keys = queries.new_zeros(shape.key_len, spec.num_kv_heads, spec.head_size)
        _attend(_view_heads(queries, spec, 0, shape.query_len), keys, keys, spec.scale, shape.is_causal)


def call_cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, which `scaled_dot_product_attention` does not expose."""
    results = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, attn_bias=None, compute_log_sumexp=True, is_causal=is_causal, scale=scale
    )
    return results[0], results[1]


def _gather_kv(inputs: AttentionInputs, sdpa_range: SdpaRange, start: int, length: int) -> tuple[Tensor, Tensor]:
    """Return the keys and values of `length` positions. One segment at a time bounds the memory for any context."""
    spec = inputs.spec
    keys, values = inputs.queries.new_empty(2, length, spec.num_kv_heads, spec.head_size)
    launch_kernel(
        _gather_kv_kernel,
        grid=(length // BLOCK_SIZE.value, spec.num_kv_heads),
        kv_cache=inputs.kv_cache,
        block_tables_ptr=inputs.metadata.block_tables,
        keys_ptr=keys,
        values_ptr=values,
        block_table_offset=sdpa_range.block_table_offset + start // BLOCK_SIZE.value,
        num_tokens=sdpa_range.num_computed_tokens + sdpa_range.query_len - start,
        layer=inputs.layer,
    )
    return keys, values


def _view_heads(queries: Tensor, spec: AttentionSpec, start_row: int, num_rows: int) -> Tensor:
    """Return [num_rows, num_heads, head_size] from `start_row`, which may lie in the margins of `queries`."""
    row_stride = queries.stride(0)
    offset = int(queries.storage_offset()) + start_row * row_stride
    return queries.as_strided((num_rows, spec.num_heads, spec.head_size), (row_stride, spec.head_size, 1), offset)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, is_causal: bool) -> AttentionState:
    query, key, value = (tensor[None].transpose(1, 2) for tensor in (queries, keys, values))
    output, lse = call_cudnn_attention(query, key, value, scale, is_causal)
    _, num_heads, num_rows, _ = output.shape
    lse = lse.reshape(num_heads, num_rows).contiguous()
    return AttentionState(output, lse, row_stride=output.stride(2), head_stride=output.stride(1), num_rows=num_rows)
