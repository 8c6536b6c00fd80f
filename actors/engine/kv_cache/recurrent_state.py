"""The state slots of recurrent layers: one per running sequence, and prefix snapshots in the remaining slots.

A recurrent state cannot be rolled back, so a prefix is reusable only at a snapshot. A sequence takes up to two: where
it diverges from a cached prefix (as after a system prompt), and at the end of its prompt (for the next chat turn).
"""

import numpy as np

from actors.engine.kv_cache.block_pool import BlockPool
from actors.engine.kv_cache.single_type_manager import PrefixCacheHit, SingleTypeKVCacheManager
from actors.engine.sequence import SequenceTable
from actors.protocol.runner import RunnerCapacity

# A prompt may end in a generation prompt, such as <think>, that the next turn's prompt does not contain.
GENERATION_PROMPT_MARGIN = 4
NO_SNAPSHOT = np.iinfo(np.int32).max
NO_SLOT = -1


class RecurrentStateManager(SingleTypeKVCacheManager):
    def __init__(self, table: SequenceTable, capacity: RunnerCapacity, pool: BlockPool, enable_snapshots: bool) -> None:
        self.pool = pool
        self._table = table
        self._block_size = capacity.block_size
        self._enable_snapshots = enable_snapshots
        self._input_slots = np.zeros(table.num_rows, np.int32)
        self._output_slots = np.zeros(table.num_rows, np.int32)
        # The sequence lengths at which the pending snapshots of each row are taken.
        self._next_snapshot_lengths = np.full(table.num_rows, NO_SNAPSHOT, np.int32)
        self._later_snapshot_lengths = np.full(table.num_rows, NO_SNAPSHOT, np.int32)
        # By row, the snapshot that its first chunk will read. That chunk may wait many steps for the vision encoder.
        self._pinned_snapshots: dict[int, int] = {}

    def get_cache_hit_mask(self, block_hashes: list[bytes]) -> np.ndarray:
        return np.array([True, *(block_hash in self.pool for block_hash in block_hashes)])

    def can_add_sequence(self, hit: PrefixCacheHit, num_blocks: int) -> bool:
        return self.pool.can_allocate(1, self.pool.find_cached_blocks(hit.block_hashes[-1:]))

    def add_sequence(self, row: int, hit: PrefixCacheHit) -> None:
        snapshot_slots = self.pool.find_cached_blocks(hit.block_hashes[-1:])
        self._output_slots[row] = self.pool.allocate_blocks(1, snapshot_slots)[-1]
        self._input_slots[row] = NO_SLOT
        if snapshot_slots:
            self._input_slots[row] = snapshot_slots[0]
            self._pinned_snapshots[row] = snapshot_slots[0]
        if not self._enable_snapshots:
            return
        num_prompt_blocks = (self._table.num_tokens.item(row) - 1 - GENERATION_PROMPT_MARGIN) // self._block_size
        num_common_blocks = min(hit.num_matched_blocks, num_prompt_blocks)
        if len(hit.block_hashes) < num_common_blocks < num_prompt_blocks:
            self._next_snapshot_lengths[row] = num_common_blocks * self._block_size
            self._later_snapshot_lengths[row] = num_prompt_blocks * self._block_size
        elif len(hit.block_hashes) < num_prompt_blocks:
            self._next_snapshot_lengths[row] = num_prompt_blocks * self._block_size

    def free_sequence(self, row: int) -> None:
        self.pool.free_blocks([self._output_slots.item(row), *self._pop_pinned_snapshots([row])])
        self._next_snapshot_lengths[row] = NO_SNAPSHOT
        self._later_snapshot_lengths[row] = NO_SNAPSHOT

    def has_pending_snapshot(self, block_hashes: list[bytes], num_hit_blocks: int) -> bool:
        """Return whether a running sequence will snapshot a prefix of `block_hashes` longer than `num_hit_blocks`."""
        for snapshot_lengths in (self._next_snapshot_lengths, self._later_snapshot_lengths):
            block_counts = snapshot_lengths // self._block_size
            for row in np.flatnonzero((block_counts > num_hit_blocks) & (block_counts <= len(block_hashes))).tolist():
                index = block_counts[row] - 1
                if self._table.sequences[row].block_hashes[index] == block_hashes[index]:
                    return True
        return False

    def get_max_chunk_ends(self, rows: np.ndarray | int) -> np.ndarray:
        """Return the maximum sequence lengths after this step. A chunk can write only one snapshot."""
        return self._later_snapshot_lengths[rows] - 1

    def build_state_indices(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return `ForwardBatch.state_indices` for chunks from `starts` to `ends`, which exclude draft tokens.

        Only later steps can hit the snapshots that this step writes.
        """
        snapshot_slots = np.full_like(starts, NO_SLOT)
        snapshot_token_counts = np.zeros_like(starts)
        used_snapshots = self._pop_pinned_snapshots(rows.tolist()) if self._pinned_snapshots else []
        for index in np.flatnonzero(self._next_snapshot_lengths[rows] <= ends).tolist():
            row = rows[index]
            snapshot_length = self._next_snapshot_lengths.item(row)
            self._next_snapshot_lengths[row] = self._later_snapshot_lengths[row]
            self._later_snapshot_lengths[row] = NO_SNAPSHOT
            block_hash = self._table.sequences[row].block_hashes[snapshot_length // self._block_size - 1]
            if block_hash not in self.pool and self.pool.num_free_blocks:
                [slot] = self.pool.allocate_blocks(1)
                self.pool.cache_block(slot, block_hash)
                used_snapshots.append(slot)
                snapshot_slots[index] = slot
                snapshot_token_counts[index] = snapshot_length - starts[index]
        output_slots = self._output_slots[rows]
        columns = [self._input_slots[rows], snapshot_slots, snapshot_token_counts, output_slots, ends - starts]
        self._input_slots[rows] = output_slots
        self.pool.free_blocks(used_snapshots)  # steps execute in order, so the next step may overwrite them
        return np.stack(columns, axis=1)

    def _pop_pinned_snapshots(self, rows: list[int]) -> list[int]:
        """Return the slots that are pinned for `rows`. The caller must free them."""
        return [self._pinned_snapshots.pop(row) for row in rows if row in self._pinned_snapshots]
