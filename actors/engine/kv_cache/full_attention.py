"""The KV cache of full-attention layers, in which a sequence keeps a block for every position."""

import numpy as np

from actors.common.math_utils import ceil_div
from actors.engine.kv_cache.block_pool import BlockPool
from actors.engine.kv_cache.single_type_manager import PrefixCacheHit, SingleTypeKVCacheManager
from actors.engine.sequence import SequenceTable
from actors.protocol.runner import RunnerCapacity


class FullAttentionManager(SingleTypeKVCacheManager):
    def __init__(self, table: SequenceTable, capacity: RunnerCapacity, pool: BlockPool) -> None:
        self.pool = pool
        max_blocks_per_sequence = ceil_div(capacity.max_model_len, capacity.block_size)
        self.block_tables = np.zeros((table.num_rows, max_blocks_per_sequence), np.int32)
        self._table = table

    def get_cache_hit_mask(self, block_hashes: list[bytes]) -> np.ndarray:
        return np.arange(len(block_hashes) + 1) <= len(self.pool.find_cached_blocks(block_hashes))

    def can_add_sequence(self, hit: PrefixCacheHit, num_blocks: int) -> bool:
        cached_block_ids = self.pool.find_cached_blocks(hit.block_hashes)
        return self.pool.can_allocate(num_blocks - len(cached_block_ids), cached_block_ids)

    def add_sequence(self, row: int, hit: PrefixCacheHit) -> None:
        cached_block_ids = self.pool.find_cached_blocks(hit.block_hashes)
        self.block_tables[row, : len(cached_block_ids)] = self.pool.allocate_blocks(0, cached_block_ids)

    def free_sequence(self, row: int) -> None:
        self.pool.free_blocks(self.block_tables[row, : self._table.num_blocks[row]].tolist())

    def can_grow_sequence(self, row: int, num_blocks: int) -> bool:
        return num_blocks - self._table.num_blocks.item(row) <= self.pool.num_free_blocks

    def grow_sequence(self, row: int, num_blocks: int) -> None:
        num_allocated = self._table.num_blocks.item(row)
        self.block_tables[row, num_allocated:num_blocks] = self.pool.allocate_blocks(num_blocks - num_allocated)

    def cache_blocks(self, row: int, block_indices: range, block_hashes: list[bytes]) -> None:
        for index in block_indices:
            self.pool.cache_block(self.block_tables.item(row, index), block_hashes[index])
