"""Divides a batch's attention into work items of similar size, on the host.

A tile is a range of consecutive query tokens of one sequence. A work item is one tile over one split of its keys. Tiles
are split in proportion to their keys, so that one long context occupies the whole GPU, alone or in a large batch.
"""

from typing import NamedTuple

import numpy as np
import triton.language as tl

from actors.common.math_utils import ceil_div

BLOCK_SIZE = 64  # tokens per KV cache block

# The fields of a work item. A tile has only the first four.
ITEM_START_ROW = tl.constexpr(0)
ITEM_NUM_TOKENS = tl.constexpr(1)
ITEM_START_POSITION = tl.constexpr(2)
ITEM_BLOCK_TABLE_OFFSET = tl.constexpr(3)
ITEM_SPLIT_INDEX = tl.constexpr(4)
ITEM_NUM_SPLITS = tl.constexpr(5)
ITEM_PARTIAL_ROW = tl.constexpr(6)  # token t of the tile writes its split s to partial row this + t * num_splits + s
NUM_ITEM_FIELDS = tl.constexpr(7)

# The fields of a merge item, which is one token of a tile that has several splits.
MERGE_ROW = tl.constexpr(0)
MERGE_PARTIAL_ROW = tl.constexpr(1)
MERGE_NUM_SPLITS = tl.constexpr(2)
NUM_MERGE_FIELDS = tl.constexpr(3)


class TilePolicy(NamedTuple):
    tile_size: int  # the maximum number of tokens in a tile
    target_num_items: int  # the number of equal work items that keeps every SM busy
    min_blocks_per_item: int  # below this, merging a split costs more than the split gains

    @property
    def max_num_partial_rows(self) -> int:
        """A split tile has more blocks than an item may have, so rounding up at most doubles its splits."""
        return 2 * self.target_num_items * self.tile_size


class WorkPartition(NamedTuple):
    items: np.ndarray  # [num_items, NUM_ITEM_FIELDS], the largest first
    merge_items: np.ndarray  # [num_merge_items, NUM_MERGE_FIELDS]


def split_into_tiles(queries: np.ndarray, tile_size: int) -> np.ndarray:
    """Split each row of `queries`, a tile of any length, into tiles of at most `tile_size` tokens."""
    query_lens = queries[:, ITEM_NUM_TOKENS.value]
    if query_lens.max(initial=0) <= tile_size:
        return queries
    tile_counts = (query_lens + tile_size - 1) // tile_size
    tiles = np.repeat(queries, tile_counts, axis=0)
    token_offsets = _enumerate_repeats(tile_counts) * tile_size
    tiles[:, ITEM_START_ROW.value] += token_offsets
    tiles[:, ITEM_NUM_TOKENS.value] = np.minimum(tiles[:, ITEM_NUM_TOKENS.value] - token_offsets, tile_size)
    tiles[:, ITEM_START_POSITION.value] += token_offsets
    return tiles


def partition_work(
    queries: np.ndarray, policy: TilePolicy, first_partial_row: int = 0, can_split: bool = True
) -> WorkPartition:
    """Return at most `num_tiles + policy.target_num_items` work items for `queries`, which are tiles of any length."""
    if not len(queries):
        return WorkPartition(np.empty((0, NUM_ITEM_FIELDS.value), int), np.empty((0, NUM_MERGE_FIELDS.value), int))
    tiles = split_into_tiles(queries, policy.tile_size)
    token_counts = tiles[:, ITEM_NUM_TOKENS.value]
    block_counts = (tiles[:, ITEM_START_POSITION.value] + token_counts + BLOCK_SIZE - 1) // BLOCK_SIZE
    total_blocks = int(block_counts.sum())
    blocks_per_item = ceil_div(total_blocks, policy.target_num_items) if can_split else total_blocks
    blocks_per_item = max(blocks_per_item, policy.min_blocks_per_item)
    split_counts = (block_counts + blocks_per_item - 1) // blocks_per_item
    merge_counts = np.where(split_counts > 1, token_counts, 0)
    partial_counts = merge_counts * split_counts
    partial_rows = first_partial_row + np.cumsum(partial_counts) - partial_counts

    order = np.argsort(-(block_counts // split_counts), kind="stable")
    item_tiles = np.repeat(order, split_counts[order])
    split_indices = _enumerate_repeats(split_counts[order])
    items = np.column_stack([tiles[item_tiles], split_indices, split_counts[item_tiles], partial_rows[item_tiles]])

    merge_tiles = np.repeat(np.arange(len(tiles)), merge_counts)
    token_offsets = _enumerate_repeats(merge_counts)
    merge_rows = tiles[merge_tiles, ITEM_START_ROW.value] + token_offsets
    merge_partial_rows = partial_rows[merge_tiles] + token_offsets * split_counts[merge_tiles]
    return WorkPartition(items, np.column_stack([merge_rows, merge_partial_rows, split_counts[merge_tiles]]))


def _enumerate_repeats(counts: np.ndarray) -> np.ndarray:
    """Return 0 to count - 1 for each of `counts`, concatenated."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1]) - np.repeat(ends - counts, counts)
