"""The paged KV cache, and the kernel that applies QK norm and RoPE and then writes to it."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda import work_partition
from actors.worker.kernels.cuda.activations import PartialSums, load_sums
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel, make_constant
from actors.worker.kernels.cuda.metadata import AttentionMetadata
from actors.worker.kernels.cuda.triton_utils import cast_to_quant_dtype, compute_quant_scale, next_power_of_2, pdl_wait
from actors.worker.kernels.specs import AttentionSpec, RMSNormParams

BLOCK_SIZE = tl.constexpr(work_partition.BLOCK_SIZE)
MAX_HEADS_PER_PROGRAM = 16


class KVCache(NamedTuple):
    """One layer's cache. Each block of a tensor is contiguous, but the blocks may have any stride."""

    key_cache: Tensor  # [num_blocks, num_kv_heads, BLOCK_SIZE, head_size]
    value_cache: Tensor
    key_scales: Tensor | None  # [num_blocks, num_kv_heads, BLOCK_SIZE]; only for an 8-bit cache
    value_scales: Tensor | None


class AttentionConstants(NamedTuple):
    """One kernel argument: the compile-time description of an attention layer and its cache."""

    NUM_HEADS: tl.constexpr
    NUM_KV_HEADS: tl.constexpr
    NUM_PROJECTED_KV_HEADS: tl.constexpr  # 0 if the layer reads the cache of another layer
    HEAD_SIZE: tl.constexpr
    HEAD_SIZE_PADDED: tl.constexpr
    QUERY_STRIDE: tl.constexpr  # a row of queries has all heads, and then any gates
    GATED: tl.constexpr
    SCALING_BETA: tl.constexpr  # the fields of `QueryScaling`; an interval of 0 disables it
    SCALING_INTERVAL: tl.constexpr
    MROPE_ROW_END: tl.constexpr  # three times the entries of `mrope_section`; 0 without M-RoPE
    MROPE_COLUMN_END: tl.constexpr
    SLIDING_WINDOW: tl.constexpr  # 0 for full attention
    CACHE_GROUP: tl.constexpr
    NUM_CACHE_GROUPS: tl.constexpr
    BLOCK_STRIDE: tl.constexpr
    SCALE_BLOCK_STRIDE: tl.constexpr


def allocate_kv_cache(spec: AttentionSpec, num_blocks: int, dtype: torch.dtype, device: torch.device) -> KVCache:
    shape = (2, num_blocks, spec.num_kv_heads, BLOCK_SIZE.value)
    key_cache, value_cache = torch.zeros(*shape, spec.head_size, dtype=dtype, device=device)
    if dtype.itemsize > 1:
        return KVCache(key_cache, value_cache, key_scales=None, value_scales=None)
    key_scales, value_scales = torch.zeros(shape, device=device)
    return KVCache(key_cache, value_cache, key_scales, value_scales)


def get_padded_head_size(spec: AttentionSpec) -> int:
    return max(16, next_power_of_2(spec.head_size))


def get_query_stride(spec: AttentionSpec) -> int:
    return spec.num_heads * spec.head_size * (2 if spec.gated else 1)


def make_attention_constants(spec: AttentionSpec, kv_cache: KVCache, num_cache_groups: int) -> AttentionConstants:
    return AttentionConstants(
        NUM_HEADS=make_constant(spec.num_heads),
        NUM_KV_HEADS=make_constant(spec.num_kv_heads),
        NUM_PROJECTED_KV_HEADS=make_constant(spec.num_projected_kv_heads),
        HEAD_SIZE=make_constant(spec.head_size),
        HEAD_SIZE_PADDED=make_constant(get_padded_head_size(spec)),
        QUERY_STRIDE=make_constant(get_query_stride(spec)),
        GATED=make_constant(spec.gated),
        SCALING_BETA=make_constant(spec.query_scaling.beta if spec.query_scaling else 0),
        SCALING_INTERVAL=make_constant(spec.query_scaling.interval if spec.query_scaling else 0),
        MROPE_ROW_END=make_constant(3 * spec.mrope_section[1] if spec.mrope_section else 0),
        MROPE_COLUMN_END=make_constant(3 * spec.mrope_section[2] if spec.mrope_section else 0),
        SLIDING_WINDOW=make_constant(spec.sliding_window or 0),
        CACHE_GROUP=make_constant(spec.cache_group),
        NUM_CACHE_GROUPS=make_constant(num_cache_groups),
        BLOCK_STRIDE=make_constant(kv_cache.key_cache.stride(0)),
        SCALE_BLOCK_STRIDE=make_constant(0 if kv_cache.key_scales is None else kv_cache.key_scales.stride(0)),
    )


@triton.jit
def get_cache_offsets(block_id, kv_head, block_offset, layer):
    """Return the offsets of a token's vector in the cache, and of its scale."""
    row = kv_head * BLOCK_SIZE + block_offset
    block_id = block_id.to(tl.int64)
    return block_id * layer.BLOCK_STRIDE + row * layer.HEAD_SIZE, block_id * layer.SCALE_BLOCK_STRIDE + row


@triton.jit
def _load_halves(pointers, mask, HEAD_SIZE: tl.constexpr):
    """Load the two halves of each head, whose elements RoPE pairs."""
    return tl.load(pointers, mask=mask, other=0.0), tl.load(pointers + HEAD_SIZE // 2, mask=mask, other=0.0)


@triton.jit
def _store_halves(pointers, x1, x2, mask, HEAD_SIZE: tl.constexpr):
    tl.store(pointers, x1, mask=mask)
    tl.store(pointers + HEAD_SIZE // 2, x2, mask=mask)


@triton.jit
def _load_heads(qkv, heads, head_mask, dims, norm_weight_ptr, eps, layer):
    """Return the normalized halves of `heads`, which index all heads of row `program_id(0)` of `qkv`."""
    HEAD_SIZE: tl.constexpr = layer.HEAD_SIZE
    WIDTH: tl.constexpr = layer.QUERY_STRIDE + 2 * layer.NUM_PROJECTED_KV_HEADS * HEAD_SIZE
    row = tl.program_id(0).to(tl.int64)
    columns = heads * HEAD_SIZE + dims
    mask = head_mask & (dims < HEAD_SIZE // 2)
    x1 = load_sums(qkv, row, columns, mask, WIDTH)
    x2 = load_sums(qkv, row, columns + HEAD_SIZE // 2, mask, WIDTH)
    if norm_weight_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / HEAD_SIZE + eps)[:, None]
        weight1, weight2 = _load_halves(norm_weight_ptr + dims, dims < HEAD_SIZE // 2, HEAD_SIZE)
        x1 *= inverse_rms * weight1
        x2 *= inverse_rms * weight2
    return x1, x2


@triton.jit
def _apply_rotary_emb(x1, x2, cos, sin):
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin


@triton.jit
def _store_kv(cache_ptr, scales_ptr, slot, kv_heads, head_mask, x1, x2, dims, layer):
    dtype: tl.constexpr = cache_ptr.dtype.element_ty
    offsets, scale_offsets = get_cache_offsets(slot // BLOCK_SIZE, kv_heads, slot % BLOCK_SIZE, layer)
    if scales_ptr is not None:
        scale = compute_quant_scale(tl.max(tl.maximum(tl.abs(x1), tl.abs(x2)), 1), dtype)[:, None]
        tl.store(scales_ptr + scale_offsets, scale, mask=head_mask)
        x1 /= scale
        x2 /= scale
    mask = head_mask & (dims < layer.HEAD_SIZE // 2)
    pointers = cache_ptr + offsets + dims
    _store_halves(pointers, cast_to_quant_dtype(x1, dtype), cast_to_quant_dtype(x2, dtype), mask, layer.HEAD_SIZE)


@triton.jit
def _rope_and_cache_kernel(
    qkv,  # PartialSums
    queries_ptr,  # [num_tokens, QUERY_STRIDE]
    kv_cache,  # KVCache
    positions_ptr,  # [num_tokens]
    mrope_offsets_ptr,  # [num_tokens, 3]
    slot_mapping_ptr,  # [num_tokens, NUM_CACHE_GROUPS]; -1 marks padding
    cos_sin_cache_ptr,  # [max_positions, HEAD_SIZE]
    q_norm_weight_ptr,  # [HEAD_SIZE] or None
    k_norm_weight_ptr,  # [HEAD_SIZE] or None
    v_norm_weight_ptr,  # [HEAD_SIZE] or None
    eps,
    layer,  # AttentionConstants
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (num_tokens, blocks of query heads + blocks of KV heads)."""
    HEAD_SIZE: tl.constexpr = layer.HEAD_SIZE
    NUM_HEADS: tl.constexpr = layer.NUM_HEADS
    NUM_KV_HEADS: tl.constexpr = layer.NUM_PROJECTED_KV_HEADS
    NUM_QUERY_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, layer.HEAD_SIZE_PADDED // 2)[None, :]
    slot = tl.load(slot_mapping_ptr + row * layer.NUM_CACHE_GROUPS + layer.CACHE_GROUP)
    position = tl.maximum(tl.load(positions_ptr + row), 0).to(tl.int64)
    cos_sin_ptrs = cos_sin_cache_ptr + position * HEAD_SIZE + dims
    if layer.MROPE_ROW_END + layer.MROPE_COLUMN_END > 0:
        axis_ends = tl.where(dims % 3 == 1, layer.MROPE_ROW_END, layer.MROPE_COLUMN_END)
        axes = tl.where(dims < axis_ends, dims % 3, 0)
        cos_sin_ptrs += tl.load(mrope_offsets_ptr + row * 3 + axes).to(tl.int64) * HEAD_SIZE
    cos, sin = _load_halves(cos_sin_ptrs, dims < HEAD_SIZE // 2, HEAD_SIZE)
    pdl_wait(USE_PDL)
    if tl.program_id(1) < NUM_QUERY_BLOCKS:
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        query_ptrs = queries_ptr + row * layer.QUERY_STRIDE + heads * HEAD_SIZE + dims
        query_mask = (heads < NUM_HEADS) & (dims < HEAD_SIZE // 2)
        q1, q2 = _load_heads(qkv, heads, heads < NUM_HEADS, dims, q_norm_weight_ptr, eps, layer)
        q1, q2 = _apply_rotary_emb(q1, q2, cos, sin)
        if layer.SCALING_INTERVAL:
            query_scale = 1 + layer.SCALING_BETA * tl.log((1 + position // layer.SCALING_INTERVAL).to(tl.float32))
            q1 *= query_scale
            q2 *= query_scale
        _store_halves(query_ptrs, q1, q2, query_mask, HEAD_SIZE)
        if layer.GATED:
            gate_heads = heads + (NUM_HEADS + 2 * NUM_KV_HEADS)
            gate1, gate2 = _load_heads(qkv, gate_heads, heads < NUM_HEADS, dims, None, eps, layer)
            _store_halves(query_ptrs + NUM_HEADS * HEAD_SIZE, gate1, gate2, query_mask, HEAD_SIZE)
    elif slot >= 0:
        kv_heads = (tl.program_id(1) - NUM_QUERY_BLOCKS) * BLOCK_KV_HEADS + tl.arange(0, BLOCK_KV_HEADS)[:, None]
        head_mask = kv_heads < NUM_KV_HEADS
        k1, k2 = _load_heads(qkv, kv_heads + NUM_HEADS, head_mask, dims, k_norm_weight_ptr, eps, layer)
        v1, v2 = _load_heads(qkv, kv_heads + (NUM_HEADS + NUM_KV_HEADS), head_mask, dims, v_norm_weight_ptr, eps, layer)
        k1, k2 = _apply_rotary_emb(k1, k2, cos, sin)
        _store_kv(kv_cache.key_cache, kv_cache.key_scales, slot, kv_heads, head_mask, k1, k2, dims, layer)
        _store_kv(kv_cache.value_cache, kv_cache.value_scales, slot, kv_heads, head_mask, v1, v2, dims, layer)


def apply_rope_and_cache(
    properties: DeviceProperties,
    metadata: AttentionMetadata,
    qkv: PartialSums,
    queries: Tensor,
    kv_cache: KVCache,
    layer: AttentionConstants,
    cos_sin_cache: Tensor,
    norms: Sequence[RMSNormParams],
) -> None:
    """Normalize and rotate the heads of `qkv`. Write its queries and gates to `queries`, and the rest to `kv_cache`."""
    q_norm_weight, k_norm_weight, v_norm_weight = [norm.weight for norm in norms] + [None] * (3 - len(norms))
    num_heads = layer.NUM_HEADS.value
    num_kv_heads = layer.NUM_PROJECTED_KV_HEADS.value
    block_heads = min(next_power_of_2(max(1, num_heads)), MAX_HEADS_PER_PROGRAM)  # no heads if only caching
    block_kv_heads = min(next_power_of_2(layer.NUM_KV_HEADS.value), MAX_HEADS_PER_PROGRAM // 2)
    launch_kernel(
        _rope_and_cache_kernel,
        grid=(len(queries), ceil_div(num_heads, block_heads) + ceil_div(num_kv_heads, block_kv_heads)),
        qkv=qkv,
        queries_ptr=queries,
        kv_cache=kv_cache,
        positions_ptr=metadata.positions,
        mrope_offsets_ptr=metadata.mrope_offsets,
        slot_mapping_ptr=metadata.slot_mapping,
        cos_sin_cache_ptr=cos_sin_cache,
        q_norm_weight_ptr=q_norm_weight,
        k_norm_weight_ptr=k_norm_weight,
        v_norm_weight_ptr=v_norm_weight,
        eps=norms[0].eps if norms else 0.0,
        layer=layer,
        BLOCK_HEADS=block_heads,
        BLOCK_KV_HEADS=block_kv_heads,
        **properties.launch_options,
    )
