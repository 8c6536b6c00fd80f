"""A lock whose time is divided equally among tenants."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field


@dataclass
class _TenantWaiters:
    virtual_time: float  # seconds for which the tenant has held the lock, counted from its start tag
    waiters: dict[int, asyncio.Future[None]] = field(default_factory=dict)  # by arrival number
    grants_newest_next: bool = False


class FairLock:
    """Start-time fair queueing: the waiting tenant with the lowest virtual time acquires the lock next.

    A tenant's grants alternate between its oldest and its newest waiter. A request that arrives after a burst
    therefore waits for at most two of the burst's requests, even on a server with no keys, and none starves.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._queues: dict[str, _TenantWaiters] = {}
        self._virtual_time = 0.0  # of the current owner, when it acquired the lock
        self._is_locked = False

    @contextlib.asynccontextmanager
    async def acquire(self, tenant: str, arrival_number: int) -> AsyncIterator[None]:
        """`arrival_number` is unique, and higher for a newer request."""
        queue = self._queues.setdefault(tenant, _TenantWaiters(self._virtual_time))
        # An idle tenant accumulates no credit.
        queue.virtual_time = max(queue.virtual_time, self._virtual_time)
        granted = asyncio.get_running_loop().create_future()
        queue.waiters[arrival_number] = granted
        self._grant_next()
        try:
            # Shielded, so that `granted` is done only if this waiter holds the lock.
            await asyncio.shield(granted)
            start_time = self._clock()
            try:
                yield
            finally:
                queue.virtual_time += self._clock() - start_time
        finally:
            if granted.done():
                self._is_locked = False
                self._grant_next()
            else:
                del queue.waiters[arrival_number]

    def _grant_next(self) -> None:
        if self._is_locked:
            return
        waiting_queues = [queue for queue in self._queues.values() if queue.waiters]
        if not waiting_queues:
            self._queues.clear()
            return
        queue = min(waiting_queues, key=lambda queue: queue.virtual_time)
        arrival_number = max(queue.waiters) if queue.grants_newest_next else min(queue.waiters)
        queue.grants_newest_next = not queue.grants_newest_next
        self._virtual_time = queue.virtual_time
        self._is_locked = True
        queue.waiters.pop(arrival_number).set_result(None)
