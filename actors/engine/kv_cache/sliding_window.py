"""The KV cache of sliding-window layers, in which a sequence keeps only the blocks that its next tokens attend to."""

import numpy as np

from actors.common.math_utils import ceil_div
from actors.engine.kv_cache.block_pool import BlockPool
from actors.engine.kv_cache.single_type_manager import PrefixCacheHit, SingleTypeKVCacheManager
from actors.engine.sequence import SequenceTable
from actors.protocol.runner import RunnerCapacity, get_max_window_blocks


class SlidingWindowManager(SingleTypeKVCacheManager):
    """A row has blocks at indices [`_start_indices[row]`, `_end_indices[row]`) of its block table.

    Blocks are allocated step by step. Admission and growth reserve for the worst case, so allocation cannot fail.
    """

    def __init__(self, table: SequenceTable, capacity: RunnerCapacity, window_size: int, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_tables = np.zeros((table.num_rows, ceil_div(capacity.max_model_len, capacity.block_size)), np.int32)
        self._table = table
        self._window_size = window_size
        self._block_size = capacity.block_size
        self._start_indices = np.zeros(table.num_rows, np.int32)
        self._end_indices = np.zeros(table.num_rows, np.int32)
        self._max_blocks_per_sequence = get_max_window_blocks(window_size, capacity.block_size)
        self._max_blocks_per_step = capacity.max_num_batched_tokens // capacity.block_size

    def get_cache_hit_mask(self, block_hashes: list[bytes]) -> np.ndarray:
        # A sequence can start where no block inside the preceding window is missing.
        miss_counts = np.cumsum([0, *(block_hash not in self.pool for block_hash in block_hashes)])
        window_starts = self._get_first_block_in_window(np.arange(len(miss_counts)) * self._block_size)
        return miss_counts == miss_counts[window_starts]

    def can_add_sequence(self, hit: PrefixCacheHit, num_blocks: int) -> bool:
        return self._can_reserve(np.append(self._table.num_blocks, num_blocks))

    def add_sequence(self, row: int, hit: PrefixCacheHit) -> None:
        end = len(hit.block_hashes)
        start = int(self._get_first_block_in_window(end * self._block_size))
        cached_block_ids = self.pool.find_cached_blocks(hit.block_hashes[start:])
        self.block_tables[row, start:end] = self.pool.allocate_blocks(0, cached_block_ids)
        self._start_indices[row] = start
        self._end_indices[row] = end

    def free_sequence(self, row: int) -> None:
        self._free_range(row, self._start_indices[row], self._end_indices[row])

    def can_grow_sequence(self, row: int, num_blocks: int) -> bool:
        block_counts = self._table.num_blocks.copy()
        block_counts[row] = num_blocks
        return self._can_reserve(block_counts)

    def remove_skipped_blocks(self, rows: np.ndarray) -> None:
        """Free the blocks that have left the window, and those that only rejected draft tokens were written to."""
        num_computed_tokens = self._table.num_computed_tokens[rows]
        # A step in flight may reject all its drafts, and then has computed only the tokens that the host knows.
        starts = self._get_first_block_in_window(np.minimum(num_computed_tokens, self._table.num_tokens[rows]))
        ends = ceil_div(num_computed_tokens, self._block_size)
        has_skipped_blocks = (starts > self._start_indices[rows]) | (ends < self._end_indices[rows])
        for index in np.flatnonzero(has_skipped_blocks).tolist():
            row = rows[index]
            self._free_range(row, self._start_indices[row], starts[index])
            self._free_range(row, ends[index], self._end_indices[row])
        self._start_indices[rows] = starts
        self._end_indices[rows] = ends

    def allocate_step_blocks(self, rows: np.ndarray, seq_lens: np.ndarray) -> None:
        ends = ceil_div(seq_lens, self._block_size)
        for index in np.flatnonzero(ends > self._end_indices[rows]).tolist():
            row = rows[index]
            old_end = self._end_indices[row]
            new_end = ends[index]
            self.block_tables[row, old_end:new_end] = self.pool.allocate_blocks(new_end - old_end)
            self._end_indices[row] = new_end

    def cache_blocks(self, row: int, block_indices: range, block_hashes: list[bytes]) -> None:
        for index in block_indices:
            if index >= self._start_indices[row]:
                self.pool.cache_block(self.block_tables.item(row, index), block_hashes[index])

    def _can_reserve(self, block_counts: np.ndarray) -> bool:
        """Return whether any step fits in the pool if the sequences have lengths of `block_counts` blocks."""
        num_window_blocks = np.minimum(block_counts, self._max_blocks_per_sequence).sum()
        return min(block_counts.sum(), num_window_blocks + self._max_blocks_per_step) <= self.pool.num_blocks

    def _free_range(self, row: int, start: int, end: int) -> None:
        self.pool.free_blocks(self.block_tables[row, start:end].tolist())

    def _get_first_block_in_window(self, positions: np.ndarray | int) -> np.ndarray:
        return np.maximum(positions + 1 - self._window_size, 0) // self._block_size
