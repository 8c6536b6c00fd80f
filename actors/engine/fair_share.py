"""Divides sequence slots and KV cache blocks among tenants by dominant resource fairness.

A tenant's share is the larger of its fraction of `max_num_seqs` and its fraction of the full-attention blocks. A block
that several sequences reference counts once for each. A recurrent state in the same pool counts as its blocks.
"""

from collections.abc import Container, Iterable
from operator import attrgetter

import numpy as np

from actors.common.math_utils import ceil_div
from actors.engine.sequence import Sequence, SequenceTable
from actors.protocol.runner import RunnerCapacity


class FairSharePolicy:
    def __init__(self, table: SequenceTable, capacity: RunnerCapacity, max_num_seqs: int) -> None:
        self._table = table
        self._capacity = capacity
        self._max_num_seqs = max_num_seqs

    def get_shares(self) -> np.ndarray:
        """Return the share of each tenant, indexed by tenant id."""
        sequence_counts, block_counts = self._count_usage()
        return np.maximum(sequence_counts / self._max_num_seqs, block_counts / self._capacity.num_blocks)

    def get_share_after_admission(self, sequence: Sequence) -> float:
        """Return the share that the tenant of a waiting `sequence` would have with it."""
        tenant_id = self._table.get_tenant_id(sequence.tenant)
        sequence_counts, block_counts = self._count_usage()
        num_blocks = ceil_div(sequence.num_initial_tokens, self._capacity.block_size) + self._capacity.blocks_per_state
        return self._compute_share(sequence_counts[tenant_id] + 1, block_counts[tenant_id] + num_blocks)

    def select_victim_for_growth(self) -> Sequence:
        """Return the victim when no KV block is free: the last in scheduling order of the tenant with most blocks."""
        _, block_counts = self._count_usage()
        return _select_last(self._get_running_sequences(int(block_counts.argmax())))

    def select_victim_for_admission(self, sequence: Sequence, protected_rows: Container[int]) -> Sequence | None:
        """Return a sequence of another tenant to preempt for the waiting `sequence`, or None if that would be unfair.

        The victim's tenant keeps at least the share that the tenant of `sequence` reaches, so it cannot preempt back.
        """
        if self._table.num_tenants == 1:
            return None
        min_share = self.get_share_after_admission(sequence)
        sequence_counts, block_counts = self._count_usage()
        shares = self.get_shares()
        for tenant_id in np.argsort(-shares).tolist():
            if shares[tenant_id] <= min_share:
                break
            candidates = [other for other in self._get_running_sequences(tenant_id) if other.row not in protected_rows]
            if not candidates:
                continue
            victim = _select_last(candidates)
            num_victim_blocks = self._table.num_blocks[victim.row] + self._capacity.blocks_per_state
            num_remaining_blocks = block_counts[tenant_id] - num_victim_blocks
            if self._compute_share(sequence_counts[tenant_id] - 1, num_remaining_blocks) >= min_share:
                return victim
        return None

    def _count_usage(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of running sequences and the number of blocks, each indexed by tenant id."""
        table = self._table
        rows = table.get_running_rows()
        tenant_ids = table.tenant_ids[rows]
        sequence_counts = np.bincount(tenant_ids, minlength=table.num_tenants)
        block_counts = np.bincount(tenant_ids, weights=table.num_blocks[rows], minlength=table.num_tenants)
        if self._capacity.blocks_per_state:
            block_counts += sequence_counts * self._capacity.blocks_per_state
        return sequence_counts, block_counts

    def _compute_share(self, num_sequences: int, num_blocks: float) -> float:
        return max(num_sequences / self._max_num_seqs, num_blocks / self._capacity.num_blocks)

    def _get_running_sequences(self, tenant_id: int) -> list[Sequence]:
        table = self._table
        rows = np.flatnonzero(table.is_running & (table.tenant_ids == tenant_id))
        return [table.sequences[row] for row in rows.tolist()]


def _select_last(sequences: Iterable[Sequence]) -> Sequence:
    return max(sequences, key=attrgetter("scheduling_order"))
