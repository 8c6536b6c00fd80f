"""The queue of sequences that wait for admission, new or preempted."""

from bisect import bisect_left, insort
from collections.abc import KeysView
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from actors.engine.sequence import Sequence


class QueueEntry(NamedTuple):
    """Entries sort by priority, then by the length of their prefill, then by arrival."""

    priority: int
    num_uncomputed_tokens: int  # estimated when the sequence was queued
    arrival_index: int
    sequence: Sequence


_get_scheduling_order = attrgetter("priority", "arrival_index")


@dataclass(slots=True)
class _TenantQueue:
    by_arrival: list[QueueEntry] = field(default_factory=list)
    by_length: list[QueueEntry] = field(default_factory=list)


class RequestQueue:
    """Keeps each tenant's sequences in two orders, oldest first and shortest first. Priority precedes both."""

    def __init__(self) -> None:
        self._tenant_queues: dict[str, _TenantQueue] = {}
        self._entries: dict[Sequence, QueueEntry] = {}
        self._skipped_entries: list[QueueEntry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def get_tenants(self) -> KeysView[str]:
        return self._tenant_queues.keys()

    def add_sequence(self, sequence: Sequence, num_uncomputed_tokens: int) -> None:
        entry = QueueEntry(sequence.priority, num_uncomputed_tokens, sequence.arrival_index, sequence)
        self._entries[sequence] = entry
        queue = self._tenant_queues.get(sequence.tenant)
        if queue is None:
            queue = _TenantQueue()
            self._tenant_queues[sequence.tenant] = queue
        insort(queue.by_arrival, entry, key=_get_scheduling_order)
        insort(queue.by_length, entry)

    def remove_sequence(self, sequence: Sequence) -> None:
        """Remove `sequence` if it is queued."""
        entry = self._entries.pop(sequence, None)
        if entry is None:
            return
        queue = self._tenant_queues[sequence.tenant]
        del queue.by_arrival[bisect_left(queue.by_arrival, sequence.scheduling_order, key=_get_scheduling_order)]
        del queue.by_length[bisect_left(queue.by_length, entry)]
        if not queue.by_arrival:
            del self._tenant_queues[sequence.tenant]

    def peek_oldest(self, tenant: str) -> QueueEntry | None:
        queue = self._tenant_queues.get(tenant)
        return queue.by_arrival[0] if queue else None

    def peek_shortest(self, tenant: str) -> QueueEntry | None:
        queue = self._tenant_queues.get(tenant)
        return queue.by_length[0] if queue else None

    def skip_sequence(self, sequence: Sequence) -> None:
        """Hide `sequence` until `restore_skipped`, so that the sequences behind it can be admitted."""
        self._skipped_entries.append(self._entries[sequence])
        self.remove_sequence(sequence)

    def restore_skipped(self) -> None:
        while self._skipped_entries:
            entry = self._skipped_entries.pop()
            self.add_sequence(entry.sequence, entry.num_uncomputed_tokens)
