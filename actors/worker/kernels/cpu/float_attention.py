"""One head's unmasked attention in float32."""

import numpy as np

from actors.worker.kernels.cpu.formats import PANEL_WIDTH, PackedFormat
from actors.worker.kernels.cpu.int_math import ceil_div, round_up
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, inline
from actors.worker.kernels.cpu.microkernel import multiply_panel
from actors.worker.kernels.cpu.simd import (
    advance,
    broadcast,
    exp,
    load,
    load_masked,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    store_scaled,
)

_FORMAT = PackedFormat()
_TILE_ROWS = _FORMAT.max_tile_rows
BLOCK_ROWS = 4 * _TILE_ROWS  # the queries that share one read of a head's keys and values


@inline
def pack_keys(
    keys: Float32Ptr, stride: int, seq_len: int, head_size: int, scratch: Float32Ptr, out: Float32Ptr
) -> None:
    """Write [num_panels, head_size, PANEL_WIDTH]. The padding repeats the last key, and so the last score."""
    for token in range(round_up(seq_len, PANEL_WIDTH)):
        key = advance(keys, min(token, seq_len - 1) * stride)
        column = advance(out, token // PANEL_WIDTH * PANEL_WIDTH * head_size + token % PANEL_WIDTH)
        for i in range(head_size):
            column[i * PANEL_WIDTH] = key[i]


@inline
def pack_values(values: Float32Ptr, stride: int, seq_len: int, head_size: int, out: Float32Ptr) -> None:
    """Write [num_panels, seq_len, PANEL_WIDTH]."""
    for token in range(seq_len):
        value = advance(values, token * stride)
        for i in range(0, round_up(head_size, PANEL_WIDTH), LANES):
            offset = (i // PANEL_WIDTH * seq_len + token) * PANEL_WIDTH + i % PANEL_WIDTH
            store(out, offset, load_masked(value, i, head_size, 0.0))


@inline
def _exponentiate_scores(scores: Float32Ptr, seq_len: int, scale: float) -> float:
    """Replace one query's `scores` by the numerators of their softmax, and return the denominator."""
    padded_len = round_up(seq_len, PANEL_WIDTH)
    low_max = load(scores, 0)
    high_max = load(scores, LANES)
    for i in range(PANEL_WIDTH, padded_len, PANEL_WIDTH):
        low_max = maximum(load(scores, i), low_max)
        high_max = maximum(load(scores, i + LANES), high_max)
    max_score = reduce_max(maximum(low_max, high_max))
    total = broadcast(0.0)
    for i in range(0, seq_len, LANES):
        numerators = exp((load_masked(scores, i, seq_len, -np.inf) - max_score) * scale)
        store(scores, i, numerators)
        total += numerators
    return reduce_sum(total)


@inline
def _multiply_block(
    num_rows: int, x: Float32Ptr, x_stride: int, panel: Float32Ptr, num_steps: int, out: Float32Ptr, out_stride: int
) -> None:
    for row in range(0, num_rows, _TILE_ROWS):
        tile_rows = min(_TILE_ROWS, num_rows - row)
        tile_x = advance(x, row * x_stride)
        tile_out = advance(out, row * out_stride)
        multiply_panel(_FORMAT, tile_rows, tile_x, 4 * x_stride, panel, num_steps, tile_out, 4 * out_stride, panel, 0)


@inline
def attend(
    queries: Float32Ptr,
    query_stride: int,
    num_queries: int,
    key_panels: Float32Ptr,  # from `pack_keys`
    value_panels: Float32Ptr,  # from `pack_values`
    seq_len: int,
    head_size: int,
    scale: float,
    scratch: Float32Ptr,
    out: Float32Ptr,
    out_stride: int,
) -> None:
    """Attend from each of one head's `queries` to all `seq_len` tokens."""
    scores_stride = (ceil_div(seq_len, PANEL_WIDTH) | 1) * PANEL_WIDTH  # odd, to avoid cache set conflicts
    scores = scratch
    weighted_sums = advance(scores, BLOCK_ROWS * scores_stride)
    inverse_totals = advance(weighted_sums, BLOCK_ROWS * PANEL_WIDTH)
    for block_start in range(0, num_queries, BLOCK_ROWS):
        num_rows = min(BLOCK_ROWS, num_queries - block_start)
        block_queries = advance(queries, block_start * query_stride)
        for token in range(0, seq_len, PANEL_WIDTH):
            panel = advance(key_panels, token * head_size)
            panel_scores = advance(scores, token)
            _multiply_block(num_rows, block_queries, query_stride, panel, head_size, panel_scores, scores_stride)
        for row in range(num_rows):
            inverse_totals[row] = 1 / _exponentiate_scores(advance(scores, row * scores_stride), seq_len, scale)
        block_out = advance(out, block_start * out_stride)
        for column in range(0, head_size, PANEL_WIDTH):
            panel = advance(value_panels, column * seq_len)
            _multiply_block(num_rows, scores, scores_stride, panel, seq_len, weighted_sums, PANEL_WIDTH)
            num_columns = min(PANEL_WIDTH, head_size - column)
            for row in range(num_rows):
                row_sums = advance(weighted_sums, row * PANEL_WIDTH)
                row_out = advance(block_out, row * out_stride + column)
                store_scaled(row_sums, num_columns, inverse_totals[row], row_out)
