"""Paged attention with online softmax. `kv_cache.py` describes the pages.

The context is divided into segments at fixed positions. Each segment yields a partial softmax state, and the states
are merged in order. A result therefore depends neither on the batch nor on which threads process the segments.

A softmax state is `padded_head_size` unnormalized outputs, then one vector with the fields _ROW_MAX and _EXP_SUM.
"""

from collections.abc import Callable

import numpy as np

from actors.worker.kernels.cpu.formats import PANEL_WIDTH, Int8KVCache, PackedFormat
from actors.worker.kernels.cpu.int_math import ceil_div, round_up
from actors.worker.kernels.cpu.jit import LANES, BytePtr, Float32Ptr, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.kv_cache import get_page_index
from actors.worker.kernels.cpu.metadata import MAX_SEQ_LEN, NUM_TILES, NUM_TOKENS, POSITIONS, TILE_START_LOC, get_array
from actors.worker.kernels.cpu.microkernel import multiply_paged_panel, multiply_panel
from actors.worker.kernels.cpu.simd import (
    advance,
    broadcast,
    cast_pointer,
    exp,
    fma,
    get_address,
    iota,
    is_null,
    load,
    maximum,
    mul_sigmoid,
    reduce_max,
    reduce_sum,
    store,
    store_scaled,
    where,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk

MAX_PARTIAL_STATES = 1024  # per query head: the maximum num_tokens * num_segments of a batch that uses split-KV
NO_SLIDING_WINDOW = 1 << 30
_SEGMENT_SIZE = 256
_PAGES_PER_SEGMENT = _SEGMENT_SIZE // PANEL_WIDTH
_INITIAL_MAX_SCORE = np.float32(-1e30)  # of a row that has not attended to any key
_ROW_MAX = 0
_EXP_SUM = 1


@inline
def _gather_page_addresses(
    metadata: Int64Ptr,
    last_keys: Int64Ptr,
    cache_group: int,
    chunk: int,
    segment_start: int,
    num_kv_heads: int,
    base_address: int,
    num_blocks: int,
    page_bytes: int,
    out: Int64Ptr,
) -> None:
    """Write the addresses of a segment's pages to `out`. Entries past the chunk's last key repeat its page."""
    last_token = get_array(metadata, TILE_START_LOC)[chunk // num_kv_heads + 1] - 1
    for i in range(_PAGES_PER_SEGMENT):
        position = min(segment_start + i * PANEL_WIDTH, last_keys[last_token])
        page_index = get_page_index(metadata, cache_group, last_token, position, num_blocks, chunk % num_kv_heads)
        out[i] = base_address + page_index * page_bytes


@inline
def _compute_partial_softmax(
    scores: Float32Ptr,
    start: int,
    end: int,
    first_key: int,
    last_key: int,
    page_addresses: Int64Ptr,
    scales_offset: int,
) -> tuple:
    """Replace `scores[start:end]` by exp(score - row_max), and return (row_max, exp_sum).

    Keys outside `first_key` to `last_key`, inclusive, get 0. If `scales_offset` is not 0, the cache is int8, and the
    scores are multiplied by the keys' scales before the softmax and by the values' scales after it.
    """
    max_scores = broadcast(_INITIAL_MAX_SCORE)
    exp_sums = broadcast(0.0)
    for i in range(start, end, LANES):
        score = load(scores, i)
        if scales_offset:
            scales = cast_pointer(page_addresses[i // PANEL_WIDTH] + scales_offset, np.float32)
            score *= load(scales, i % PANEL_WIDTH)
        if i < first_key or i + LANES > last_key:
            score = where((iota(i) >= first_key) & (iota(i) <= last_key), score, -np.inf)
        store(scores, i, score)
        max_scores = maximum(score, max_scores)
    row_max = reduce_max(max_scores)
    for i in range(start, end, LANES):
        weight = exp(load(scores, i) - row_max)
        exp_sums += weight
        if scales_offset:
            scales = cast_pointer(page_addresses[i // PANEL_WIDTH] + scales_offset, np.float32)
            value_scales = load(scales, PANEL_WIDTH + i % PANEL_WIDTH)
            weight = where(weight == 0.0, weight, weight * value_scales)  # a masked slot's scale may be NaN
        store(scores, i, weight)
    return row_max, reduce_sum(exp_sums)


@inline
def _merge_softmax_states(states: Float32Ptr, partial_states: Float32Ptr, num_rows: int, padded_head_size: int) -> None:
    state_size = padded_head_size + LANES
    row_max_index = padded_head_size + _ROW_MAX
    for row in range(num_rows):
        state = advance(states, row * state_size)
        partial_state = advance(partial_states, row * state_size)
        row_max = max(state[row_max_index], partial_state[row_max_index])
        state_scale = exp(broadcast(state[row_max_index] - row_max))
        partial_scale = exp(broadcast(partial_state[row_max_index] - row_max))
        for i in range(0, state_size, LANES):  # the last vector updates _EXP_SUM
            store(state, i, fma(load(state, i), state_scale, load(partial_state, i) * partial_scale))
        state[row_max_index] = row_max


@inline
def _attend_to_segment(
    format: PackedFormat,
    step_bytes: int,
    num_rows: int,  # at most `format.max_tile_rows`
    queries: Float32Ptr,
    query_stride_bytes: int,
    head_size: int,
    position: int,  # of the first row's token, relative to the segment's start
    last_keys: Int64Ptr,  # the last position that each token attends to, from the first row's token on
    segment_start: int,
    query_index: int,  # of the first row, among its token's `num_queries_per_kv` rows
    num_queries_per_kv: int,
    sliding_window: int,
    page_addresses: Int64Ptr,  # [2, _PAGES_PER_SEGMENT]: this segment's pages, then the pages to prefetch
    scales_offset: int,
    scratch: Float32Ptr,
    states: Float32Ptr,
) -> None:
    """Merge one segment into the softmax `states` of `num_rows` query rows."""
    first_page = max(0, position - sliding_window + 1) // PANEL_WIDTH
    start = first_page * PANEL_WIDTH
    end = min(_SEGMENT_SIZE, last_keys[(query_index + num_rows - 1) // num_queries_per_kv] - segment_start + 1)
    if start >= end:
        return
    padded_head_size = round_up(head_size, PANEL_WIDTH)
    state_size = padded_head_size + LANES
    values_offset = head_size * step_bytes
    scores = scratch
    scores_stride_bytes = 4 * _SEGMENT_SIZE
    partial_states = advance(scratch, num_rows * _SEGMENT_SIZE)

    # scores = queries @ keys, while prefetching the values
    for page_index in range(first_page, ceil_div(end, PANEL_WIDTH)):
        keys = cast_pointer(page_addresses[page_index], np.uint8)
        page_scores = advance(scores, page_index * PANEL_WIDTH)
        values = advance(keys, values_offset)
        multiply_panel(
            format,
            num_rows,
            queries,
            query_stride_bytes,
            keys,
            head_size,
            page_scores,
            scores_stride_bytes,
            values,
            step_bytes,
        )

    for row in range(num_rows):
        token = (query_index + row) // num_queries_per_kv
        first_key = position + token - sliding_window + 1
        last_key = last_keys[token] - segment_start
        row_scores = advance(scores, row * _SEGMENT_SIZE)
        row_max, exp_sum = _compute_partial_softmax(
            row_scores, start, end, first_key, last_key, page_addresses, scales_offset
        )
        partial_states[row * state_size + padded_head_size + _ROW_MAX] = row_max
        partial_states[row * state_size + padded_head_size + _EXP_SUM] = exp_sum

    # outputs = softmax weights @ values, while prefetching the next segment's keys
    weights = advance(scores, start)
    value_pages = advance(page_addresses, first_page)
    prefetch_pages = advance(page_addresses, _PAGES_PER_SEGMENT + first_page)
    for i in range(0, padded_head_size, PANEL_WIDTH):
        offset_in_page = values_offset + i * step_bytes
        outputs = advance(partial_states, i)
        multiply_paged_panel(
            format,
            num_rows,
            weights,
            scores_stride_bytes,
            value_pages,
            prefetch_pages,
            offset_in_page,
            end - start,
            outputs,
            4 * state_size,
        )
    _merge_softmax_states(states, partial_states, num_rows, padded_head_size)


@kernel_factory
def compile_paged_attention(format: PackedFormat) -> Callable:
    max_tile_rows = format.max_tile_rows
    step_bytes = format.step_bytes
    is_quantized = isinstance(format, Int8KVCache)

    def paged_attention_kernel(
        worker: Int64Ptr,
        scratch: Int64Ptr,
        metadata: Int64Ptr,
        kv_cache: BytePtr,  # [num_kv_heads, num_blocks, page_bytes]
        num_blocks: int,
        page_bytes: int,
        num_kv_heads: int,
        num_queries_per_kv: int,
        head_size: int,
        cache_group: int,
        queries: Float32Ptr,  # [num_kv_heads, num_tokens, num_queries_per_kv, query_stride]
        query_stride: int,
        sliding_window: int,
        last_keys_field: int,  # the array of `metadata` with the last position that each token attends to
        num_threads: int,
        partial_states: Float32Ptr,  # [num_segments, num_kv_heads, num_tokens, num_queries_per_kv, state_size]
        out: Float32Ptr,  # [num_tokens, out_stride], or null in the partial pass
        out_stride: int,
        sinks: Float32Ptr,  # [num_heads], nullable
        gates: Float32Ptr,  # [num_tokens, gates_stride], nullable
        gates_stride: int,
    ) -> int:
        """A chunk is one KV head of one query tile. It has a row for each token and query head.

        Each layer calls this kernel twice. If there are too few chunks for the threads, it uses split-KV: the partial
        pass claims each segment separately and writes `partial_states`, and the final pass merges them. Otherwise the
        partial pass returns immediately, and the final pass does all the work.
        """
        num_chunks = metadata[NUM_TILES] * num_kv_heads
        padded_head_size = round_up(head_size, PANEL_WIDTH)
        num_segments = ceil_div(metadata[MAX_SEQ_LEN], _SEGMENT_SIZE)
        use_split_kv = (
            num_threads > 1
            and num_chunks < 4 * num_threads
            and num_segments > 1
            and num_segments * metadata[NUM_TOKENS] <= MAX_PARTIAL_STATES
        )
        is_partial_pass = is_null(out)
        state_size = padded_head_size + LANES
        total_rows = num_kv_heads * metadata[NUM_TOKENS] * num_queries_per_kv
        if is_partial_pass and not use_split_kv:
            return 0
        num_splits = num_segments if is_partial_pass else 1
        scales_offset = (head_size + padded_head_size) * step_bytes if is_quantized else 0
        last_keys = get_array(metadata, last_keys_field)
        page_addresses = scratch
        prefetch_addresses = advance(scratch, _PAGES_PER_SEGMENT)
        segment_scratch = cast_pointer(advance(scratch, 2 * _PAGES_PER_SEGMENT), np.float32)
        local_states = advance(segment_scratch, max_tile_rows * (_SEGMENT_SIZE + state_size))

        while claim_chunk(worker, num_chunks * num_splits):
            chunk, split_index = divmod(worker[CHUNK_INDEX], num_splits)
            tile_index = chunk // num_kv_heads
            kv_head = chunk % num_kv_heads
            tile_start_loc = get_array(metadata, TILE_START_LOC)
            first_token = tile_start_loc[tile_index]
            num_tile_tokens = tile_start_loc[tile_index + 1] - first_token
            position = get_array(metadata, POSITIONS)[first_token]
            seq_len = last_keys[first_token + num_tile_tokens - 1] + 1
            num_rows = num_tile_tokens * num_queries_per_kv
            first_row = (kv_head * metadata[NUM_TOKENS] + first_token) * num_queries_per_kv
            states = local_states
            if is_partial_pass:
                states = advance(partial_states, (split_index * total_rows + first_row) * state_size)
            for i in range(0, num_rows * state_size, LANES):
                store(states, i, 0.0)
            for row in range(num_rows):
                statistics = advance(states, row * state_size + padded_head_size)
                statistics[_ROW_MAX] = _INITIAL_MAX_SCORE
                if not is_null(sinks) and not is_partial_pass:
                    statistics[_ROW_MAX] = sinks[kv_head * num_queries_per_kv + row % num_queries_per_kv]
                    statistics[_EXP_SUM] = 1

            first_segment = max(0, position - sliding_window + 1) // _SEGMENT_SIZE
            for segment in range(first_segment, ceil_div(seq_len, _SEGMENT_SIZE)):
                segment_start = segment * _SEGMENT_SIZE
                num_row_tiles = ceil_div(num_rows, max_tile_rows)
                if use_split_kv and not is_partial_pass:
                    segment_states = advance(partial_states, (segment * total_rows + first_row) * state_size)
                    _merge_softmax_states(states, segment_states, num_rows, padded_head_size)
                elif segment == split_index or not use_split_kv:
                    cache_address = get_address(kv_cache)
                    _gather_page_addresses(
                        metadata,
                        last_keys,
                        cache_group,
                        chunk,
                        segment_start,
                        num_kv_heads,
                        cache_address,
                        num_blocks,
                        page_bytes,
                        page_addresses,
                    )
                    if segment_start + _SEGMENT_SIZE < seq_len:
                        next_chunk = chunk
                        next_start = segment_start + _SEGMENT_SIZE
                    else:
                        next_chunk = chunk + 1
                        next_start = 0
                    next_chunk = min(next_chunk, num_chunks - 1)
                    # Prefetches add the values' offset to these addresses, so subtract it to prefetch the keys.
                    prefetch_base = cache_address - head_size * step_bytes
                    _gather_page_addresses(
                        metadata,
                        last_keys,
                        cache_group,
                        next_chunk,
                        next_start,
                        num_kv_heads,
                        prefetch_base,
                        num_blocks,
                        page_bytes,
                        prefetch_addresses,
                    )
                    for row_tile in range(num_row_tiles):
                        row = num_rows * row_tile // num_row_tiles
                        _attend_to_segment(
                            format=format,
                            step_bytes=step_bytes,
                            num_rows=num_rows * (row_tile + 1) // num_row_tiles - row,
                            queries=advance(queries, (first_row + row) * query_stride),
                            query_stride_bytes=4 * query_stride,
                            head_size=head_size,
                            position=position - segment_start + row // num_queries_per_kv,
                            last_keys=advance(last_keys, first_token + row // num_queries_per_kv),
                            segment_start=segment_start,
                            query_index=row % num_queries_per_kv,
                            num_queries_per_kv=num_queries_per_kv,
                            sliding_window=sliding_window,
                            page_addresses=page_addresses,
                            scales_offset=scales_offset,
                            scratch=segment_scratch,
                            states=advance(states, row * state_size),
                        )
            if is_partial_pass:
                continue

            for row in range(num_rows):
                token = first_token + row // num_queries_per_kv
                column = (kv_head * num_queries_per_kv + row % num_queries_per_kv) * head_size
                state = advance(states, row * state_size)
                if not is_null(gates):
                    for i in range(0, head_size, LANES):
                        store(state, i, mul_sigmoid(load(state, i), load(gates, token * gates_stride + column + i)))
                out_head = advance(out, token * out_stride + column)
                inverse_exp_sum = np.float32(1) / state[padded_head_size + _EXP_SUM]
                store_scaled(state, head_size, inverse_exp_sum, out_head)
        return num_chunks * num_splits

    return paged_attention_kernel
