"""Allocates KV cache blocks and finds prefix cache hits, across the cache groups of all layer types."""

import numpy as np

from actors.common.math_utils import ceil_div
from actors.engine.kv_cache.block_hash import extend_block_hashes
from actors.engine.kv_cache.block_pool import BlockPool
from actors.engine.kv_cache.full_attention import FullAttentionManager
from actors.engine.kv_cache.recurrent_state import RecurrentStateManager
from actors.engine.kv_cache.shared_pool import SharedBlockPool
from actors.engine.kv_cache.single_type_manager import PrefixCacheHit, SingleTypeKVCacheManager
from actors.engine.kv_cache.sliding_window import SlidingWindowManager
from actors.engine.sequence import Sequence, SequenceTable
from actors.protocol.runner import RunnerCapacity


class KVCacheManager:
    """Owns the `num_blocks` and `num_cached_blocks` columns of the `SequenceTable`."""

    def __init__(self, table: SequenceTable, capacity: RunnerCapacity, enable_prefix_caching: bool) -> None:
        self._table = table
        self._block_size = capacity.block_size
        self._enable_prefix_caching = enable_prefix_caching
        drafter = capacity.drafter
        self._num_lookahead_slots = drafter.num_lookahead_slots if drafter else 0
        # The number of tokens after a block on which the draft model's entries in it depend.
        self._token_shift = 1 if drafter and drafter.kv_depends_on_next_token else 0
        self._shared_pool: SharedBlockPool | None = None
        if capacity.blocks_per_state:
            self._shared_pool = SharedBlockPool(capacity.num_state_slots, capacity.blocks_per_state)
        self.full_attention = FullAttentionManager(table, capacity, self._shared_pool or BlockPool(capacity.num_blocks))
        self.sliding_windows = [
            SlidingWindowManager(table, capacity, window_size, num_blocks)
            for window_size, num_blocks in capacity.sliding_window_groups
        ]
        self.managers: list[SingleTypeKVCacheManager] = [self.full_attention, *self.sliding_windows]
        self._recurrent_state: RecurrentStateManager | None = None
        if capacity.num_state_slots:
            state_pool = self._shared_pool.frames if self._shared_pool else BlockPool(capacity.num_state_slots)
            self._recurrent_state = RecurrentStateManager(
                table, capacity, state_pool, enable_snapshots=enable_prefix_caching
            )
            self.managers.append(self._recurrent_state)

    def get_usage(self) -> float:
        """Return the allocated fraction of the fullest pool. A shared pool counts each state as its blocks."""
        managers = [self.full_attention, *self.sliding_windows] if self._shared_pool else self.managers
        return max(1 - manager.pool.num_free_blocks / manager.pool.num_blocks for manager in managers)

    def reset_prefix_cache(self) -> None:
        for manager in self.managers:
            manager.pool.reset_prefix_cache()

    def find_longest_cache_hit(self, sequence: Sequence) -> PrefixCacheHit:
        """Return the longest prefix of a waiting `sequence` that every cache group can start after."""
        block_hashes = self._get_reusable_block_hashes(sequence)
        num_matched_blocks = len(self.full_attention.pool.find_cached_blocks(block_hashes))
        block_hashes = block_hashes[:num_matched_blocks]
        if num_matched_blocks and len(self.managers) > 1:
            hit_masks = [manager.get_cache_hit_mask(block_hashes) for manager in self.managers]
            num_hit_blocks = np.flatnonzero(np.all(hit_masks, axis=0))[-1]
            block_hashes = block_hashes[:num_hit_blocks]
        hit = PrefixCacheHit(block_hashes, num_matched_blocks)
        # A hit whose blocks are spread over too many frames may not fit even in an idle pool, so waiting cannot help.
        is_shared_pool_idle = self._shared_pool and self._shared_pool.num_free_blocks == self._shared_pool.num_blocks
        if is_shared_pool_idle and not self.can_add_sequence(hit, sequence.num_initial_tokens):
            return PrefixCacheHit([], num_matched_blocks=0)
        return hit

    def is_longer_hit_pending(self, sequence: Sequence, hit: PrefixCacheHit) -> bool:
        """Return whether a running sequence is about to cache a longer prefix of `sequence` than `hit`."""
        table = self._table
        block_hashes = self._get_reusable_block_hashes(sequence)
        miss_index = hit.num_matched_blocks
        if miss_index < len(block_hashes):
            for row in (table.is_running & (table.num_cached_blocks <= miss_index)).nonzero()[0].tolist():
                running_hashes = table.sequences[row].block_hashes
                if miss_index < len(running_hashes) and running_hashes[miss_index] == block_hashes[miss_index]:
                    chunk_end = table.num_computed_tokens[row] + table.num_scheduled_tokens[row]
                    if chunk_end < table.num_tokens[row]:
                        return True
        if self._recurrent_state is None:
            return False
        return self._recurrent_state.has_pending_snapshot(block_hashes, len(hit.block_hashes))

    def can_add_sequence(self, hit: PrefixCacheHit, num_tokens: int) -> bool:
        num_blocks = ceil_div(num_tokens, self._block_size)
        if pool := self._shared_pool:
            cached_block_ids = pool.find_cached_blocks(hit.block_hashes)
            snapshot_slots = pool.frames.find_cached_blocks(hit.block_hashes[-1:])
            if not pool.can_allocate_with_state(num_blocks - len(cached_block_ids), cached_block_ids, snapshot_slots):
                return False
        return all(manager.can_add_sequence(hit, num_blocks) for manager in self.managers)

    def add_sequence(self, row: int, hit: PrefixCacheHit) -> None:
        """Allocate blocks for all current tokens of `row`. Nothing is reserved for the tokens that it will generate."""
        # In a shared pool, the order matters: new blocks could evict the hit, or take the frame that the state needs.
        for manager in self.managers:
            manager.add_sequence(row, hit)
        self._table.num_blocks[row] = len(hit.block_hashes)
        self._table.num_cached_blocks[row] = len(hit.block_hashes)
        self._grow_sequence(row, ceil_div(self._table.num_tokens.item(row), self._block_size))

    def allocate_slots(self, row: int, num_tokens: int) -> bool:
        """Grow `row` to hold `num_tokens`. Return False, with nothing allocated, if a cache group is out of blocks."""
        num_blocks = ceil_div(num_tokens, self._block_size)
        if num_blocks <= self._table.num_blocks.item(row):
            return True
        for manager in self.managers:
            if not manager.can_grow_sequence(row, num_blocks):
                return False
        self._grow_sequence(row, num_blocks)
        return True

    def allocate_slots_where_free(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Do `allocate_slots` for each of `rows`, and return which of them hold their entry of `lengths`."""
        has_slots = lengths <= self._table.num_blocks[rows] * self._block_size
        for index in (~has_slots).nonzero()[0].tolist():
            has_slots[index] = self.allocate_slots(rows.item(index), lengths.item(index))
        return has_slots

    def free_sequence(self, row: int) -> None:
        table = self._table
        self._cache_full_blocks(row, table.num_computed_tokens.item(row))
        for manager in self.managers:
            manager.free_sequence(row)
        table.num_blocks[row] = 0
        table.num_cached_blocks[row] = 0

    def remove_skipped_blocks(self, rows: np.ndarray) -> None:
        for manager in self.managers:
            manager.remove_skipped_blocks(rows)

    def commit_scheduled_tokens(self, rows: np.ndarray) -> None:
        """Allocate the blocks that the scheduled tokens of `rows` write, and cache those that become full.

        Blocks are cached before the step executes, so that sequences admitted later in the same step can share them.
        The step must therefore execute these tokens: `rows` can no longer be preempted in it.
        """
        table = self._table
        seq_lens = table.num_computed_tokens[rows] + table.num_scheduled_tokens[rows]
        for manager in self.managers:
            manager.allocate_step_blocks(rows, seq_lens)
        final_lengths = np.minimum(seq_lens, table.num_tokens[rows] - self._token_shift)
        for index in np.flatnonzero(final_lengths // self._block_size > table.num_cached_blocks[rows]).tolist():
            self._cache_full_blocks(rows.item(index), final_lengths.item(index))

    def commit_chunk(self, row: int) -> None:
        """Do `commit_scheduled_tokens` for one row, without the overhead of array operations where possible."""
        table = self._table
        seq_len = table.num_computed_tokens.item(row) + table.num_scheduled_tokens.item(row)
        for manager in self.sliding_windows:
            manager.allocate_step_blocks(np.array([row]), np.array([seq_len]))
        self._cache_full_blocks(row, seq_len)

    def get_max_chunk_ends(self, rows: np.ndarray | int) -> np.ndarray:
        """Return the sequence lengths up to which one step can compute `rows`."""
        target_lengths = self._table.target_lengths[rows]
        if self._table.chunk_limits is not None:
            target_lengths = np.minimum(target_lengths, self._table.chunk_limits[rows])
        if self._recurrent_state is None:
            return target_lengths
        return np.minimum(target_lengths, self._recurrent_state.get_max_chunk_ends(rows))

    def count_unscheduled_tokens(self, row: int) -> int:
        """Return how many more tokens of `row` the step being scheduled can compute."""
        table = self._table
        if not table.is_running[row]:
            return 0
        chunk_end = table.num_computed_tokens.item(row) + table.num_scheduled_tokens.item(row)
        return int(self.get_max_chunk_ends(row)) - chunk_end

    def build_block_tables(self, rows: np.ndarray, max_seq_len: int) -> np.ndarray:
        """Return `ForwardBatch.block_tables`."""
        num_blocks = ceil_div(max_seq_len + self._num_lookahead_slots, self._block_size)
        paged_managers: list[FullAttentionManager | SlidingWindowManager] = [self.full_attention, *self.sliding_windows]
        return np.array([manager.block_tables[rows, :num_blocks] for manager in paged_managers])

    def build_state_indices(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
        """Return `ForwardBatch.state_indices`. Draft tokens are excluded from the saved state."""
        if self._recurrent_state is None:
            return None
        ends = np.minimum(ends, self._table.target_lengths[rows])
        return self._recurrent_state.build_state_indices(rows, starts, ends)

    def _grow_sequence(self, row: int, num_blocks: int) -> None:
        for manager in self.managers:
            manager.grow_sequence(row, num_blocks)
        self._table.num_blocks[row] = num_blocks

    def _get_reusable_block_hashes(self, sequence: Sequence) -> list[bytes]:
        """Return the hashes of the blocks that precede the first position whose logits `sequence` needs."""
        if not self._enable_prefix_caching:
            return []
        extend_block_hashes(sequence, sequence.initial_token_ids, self._block_size, self._token_shift)
        first_logits_position = len(sequence.initial_token_ids) - 1
        if sequence.num_pending_prompt_logprobs:
            first_logits_position = len(sequence.prompt_logprobs or ())
        return sequence.block_hashes[: first_logits_position // self._block_size]

    def _cache_full_blocks(self, row: int, num_computed_tokens: int) -> None:
        """Cache the blocks whose entries are final, which excludes placeholders and draft tokens."""
        table = self._table
        num_tokens = min(num_computed_tokens, table.num_tokens.item(row) - self._token_shift)
        num_full_blocks = num_tokens // self._block_size
        if self._enable_prefix_caching:
            sequence = table.sequences[row]
            token_ids = table.token_ids[row, : num_tokens + self._token_shift]
            extend_block_hashes(sequence, token_ids, self._block_size, self._token_shift)
            block_indices = range(table.num_cached_blocks.item(row), num_full_blocks)
            for manager in self.managers:
                manager.cache_blocks(row, block_indices, sequence.block_hashes)
        table.num_cached_blocks[row] = num_full_blocks
