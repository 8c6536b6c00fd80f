"""The layout of the paged KV cache, and the kernel that applies RoPE and writes to the cache.

A page contains one KV head of one block of PANEL_WIDTH tokens. Its keys are one panel with a column per token. Its
values are panels with a k-step per token. An int8 page ends with each key's float32 scale, then each value's.
"""

from collections.abc import Callable

import numpy as np

from actors.worker.kernels.cpu.formats import PANEL_WIDTH, Int8KVCache, PackedFormat
from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import LANES, BytePtr, Float32Ptr, Float64Bits, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.layernorm import apply_rms_norm
from actors.worker.kernels.cpu.metadata import (
    BLOCK_TABLE_OFFSETS,
    BLOCK_TABLES,
    CACHE_GROUP_STRIDE,
    MROPE_OFFSETS,
    NUM_TILES,
    NUM_TOKENS,
    POSITIONS,
    TILE_START_LOC,
    get_array,
)
from actors.worker.kernels.cpu.microkernel import store_downcast
from actors.worker.kernels.cpu.simd import (
    absolute,
    advance,
    bitcast_to_float64,
    broadcast,
    cast_pointer,
    is_null,
    load,
    load_masked,
    maximum,
    reduce_max,
    store,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk

_KEY = 0
_VALUE = 1


def get_page_bytes(format: PackedFormat, head_size: int) -> int:
    scale_bytes = 2 * 4 * PANEL_WIDTH if isinstance(format, Int8KVCache) else 0
    return (head_size + round_up(head_size, PANEL_WIDTH)) * format.step_bytes + scale_bytes


@inline
def get_page_index(
    metadata: Int64Ptr, cache_group: int, token: int, position: int, num_blocks: int, kv_head: int
) -> int:
    """Return the index of the page that contains `position` of the sequence of `token`."""
    table_offset = cache_group * metadata[CACHE_GROUP_STRIDE] + get_array(metadata, BLOCK_TABLE_OFFSETS)[token]
    return kv_head * num_blocks + get_array(metadata, BLOCK_TABLES)[table_offset + position // PANEL_WIDTH]


@inline
def _apply_norm_and_rope(
    x: Float32Ptr,
    head_size: int,
    norm_weight: Float32Ptr,
    eps: Float64Bits,
    cos_sin: Float32Ptr,
    scale: float,
    scratch: Float32Ptr,
    out: Float32Ptr,
) -> None:
    """Normalize one head unless `norm_weight` is null, and rotate it. Writes up to LANES - 1 values past its end."""
    if not is_null(norm_weight):
        apply_rms_norm(x, head_size, norm_weight, bitcast_to_float64(eps), scratch)
        x = scratch
    half = head_size // 2
    # Write the first half before the second, because its last vector may overlap the second half.
    for i in range(0, half, LANES):
        store(out, i, (load(x, i) * load(cos_sin, i) - load(x, half + i) * load(cos_sin, half + i)) * scale)
    for i in range(0, half, LANES):
        store(out, half + i, (load(x, half + i) * load(cos_sin, i) + load(x, i) * load(cos_sin, half + i)) * scale)


@inline
def _gather_mrope_cos_sin(
    cos_sin: Float32Ptr, head_size: int, offsets: Int64Ptr, mrope_section: Int64Ptr, out: Float32Ptr
) -> None:
    """Take each frequency from the row of the cos/sin cache that is its axis's offset away from the row `cos_sin`."""
    half = head_size // 2
    for i in range(half):
        axis = i % 3 if i < 3 * mrope_section[i % 3] else 0
        out[i] = cos_sin[offsets[axis] * head_size + i]
        out[half + i] = cos_sin[offsets[axis] * head_size + half + i]


@kernel_factory
def compile_rope_and_cache(format: PackedFormat) -> Callable:
    storage_dtype = np.dtype(f"u{format.weight_bits // 8}").type
    is_quantized = isinstance(format, Int8KVCache)
    is_interleaved = format.is_interleaved

    def rope_and_cache_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        kv_cache: BytePtr,  # [num_kv_heads, num_blocks, page_bytes]
        num_blocks: int,
        page_bytes: int,
        num_kv_heads: int,
        num_queries_per_kv: int,
        head_size: int,
        cache_group: int,
        queries: Float32Ptr,  # output [num_kv_heads, num_tokens, num_queries_per_kv, query_stride]
        query_stride: int,
        qkv: Float32Ptr,  # [num_tokens, qkv_stride]
        qkv_stride: int,
        cos_sin_cache: Float32Ptr,  # [max_position, head_size]
        mrope_section: Int64Ptr,  # [3], nullable
        query_scale: Float64Bits,
        scaling_beta: Float64Bits,  # the fields of `QueryScaling`; an interval of 0 disables it
        scaling_interval: int,
        query_only: int,
        eps: Float64Bits,
        q_norm_weight: Float32Ptr,  # [head_size] and nullable, like the next two
        k_norm_weight: Float32Ptr,
        v_norm_weight: Float32Ptr,
    ) -> int:
        """A chunk is one KV head of one query tile."""
        padded_head_size = round_up(head_size, PANEL_WIDTH)
        key = advance(scratch, padded_head_size + LANES)
        converted = cast_pointer(advance(scratch, 2 * (padded_head_size + LANES)), storage_dtype)
        mrope_cos_sin = advance(scratch, 3 * (padded_head_size + LANES))
        while claim_chunk(worker, metadata[NUM_TILES] * num_kv_heads):
            chunk = worker[CHUNK_INDEX]
            tile_index = chunk // num_kv_heads
            kv_head = chunk % num_kv_heads
            tile_start_loc = get_array(metadata, TILE_START_LOC)
            for token in range(tile_start_loc[tile_index], tile_start_loc[tile_index + 1]):
                position = get_array(metadata, POSITIONS)[token]
                row = advance(qkv, token * qkv_stride)
                cos_sin = advance(cos_sin_cache, position * head_size)
                if metadata[MROPE_OFFSETS] and not is_null(mrope_section):
                    offsets = advance(get_array(metadata, MROPE_OFFSETS), 3 * token)
                    _gather_mrope_cos_sin(cos_sin, head_size, offsets, mrope_section, mrope_cos_sin)
                    cos_sin = mrope_cos_sin
                scale = bitcast_to_float64(query_scale)
                if scaling_interval:
                    scale *= 1 + bitcast_to_float64(scaling_beta) * np.log1p(position // scaling_interval)
                for query_index in range(num_queries_per_kv):
                    query_row = (kv_head * metadata[NUM_TOKENS] + token) * num_queries_per_kv + query_index
                    query = advance(queries, query_row * query_stride)
                    raw_query = advance(row, (kv_head * num_queries_per_kv + query_index) * head_size)
                    _apply_norm_and_rope(raw_query, head_size, q_norm_weight, eps, cos_sin, scale, scratch, query)
                if query_only:
                    continue
                raw_key = advance(row, (num_kv_heads * num_queries_per_kv + kv_head) * head_size)
                _apply_norm_and_rope(raw_key, head_size, k_norm_weight, eps, cos_sin, 1.0, scratch, key)
                value = advance(row, (num_kv_heads * (num_queries_per_kv + 1) + kv_head) * head_size)
                if not is_null(v_norm_weight):
                    apply_rms_norm(value, head_size, v_norm_weight, bitcast_to_float64(eps), scratch)
                    value = scratch

                page_index = get_page_index(metadata, cache_group, token, position, num_blocks, kv_head)
                page = cast_pointer(advance(kv_cache, page_index * page_bytes), storage_dtype)
                slot = position % PANEL_WIDTH
                for kv_index in range(_KEY, _VALUE + 1):
                    x = key if kv_index == _KEY else value
                    quant_scale = np.float32(1)
                    if is_quantized:
                        abs_max = broadcast(1e-20)
                        for i in range(0, head_size, LANES):
                            abs_max = maximum(absolute(load_masked(x, i, head_size, 0.0)), abs_max)
                        quant_scale = reduce_max(abs_max) / np.float32(127)
                        scales = cast_pointer(advance(page, (head_size + padded_head_size) * PANEL_WIDTH), np.float32)
                        scales[kv_index * PANEL_WIDTH + slot] = quant_scale
                    for i in range(0, head_size, LANES):
                        vector = load(x, i) / quant_scale if is_quantized else load(x, i)
                        store_downcast(format, vector, advance(converted, i))
                    for i in range(head_size):
                        if kv_index == _KEY:
                            step = i
                            column = slot
                        else:
                            step = head_size + i // PANEL_WIDTH * PANEL_WIDTH + slot
                            column = i % PANEL_WIDTH
                        if is_interleaved:
                            column = column % LANES * 2 + column // LANES
                        page[step * PANEL_WIDTH + column] = converted[i]
        return metadata[NUM_TILES] * num_kv_heads

    return rope_and_cache_kernel
