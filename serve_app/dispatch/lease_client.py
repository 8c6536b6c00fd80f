"""The ingress replica's side of the leases that `actors/protocol/lease.py` describes."""

import asyncio
import contextvars
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import closing, contextmanager

import zmq.asyncio
from msgspec import msgpack

from actors.common.ipc import AnySocket, SocketEndpoint, connect_dealer_socket
from actors.protocol.engine import AbortRequest, AttemptResult, RequestAttempt, RetryableFailure
from actors.protocol.lease import LEASE_TERM_S, AttemptsFinished, LeaseEvent, LeaseExpired, LeaseGranted, LeaseMessage

RENEWAL_FRACTION = 0.75  # of `LEASE_TERM_S`, after which the next lease is requested
MAX_IDLE_LEASES = 2  # the terms of a lease and of its successor overlap


class LeaseUnavailableError(Exception):
    """The attempt has not started, and needs a Serve call of its own."""


class _Lease:
    def __init__(self, lease_id: int, socket: AnySocket, expiry_time: float) -> None:
        self.expiry_time = expiry_time
        self._lease_id = lease_id
        self._socket = socket
        self._results: dict[int, asyncio.Future[AttemptResult]] = {}  # by attempt id

    async def run_attempt(self, attempt: RequestAttempt) -> AttemptResult:
        result = asyncio.get_running_loop().create_future()
        self._send_message(attempt)
        self._results[attempt.attempt_id] = result
        try:
            return await result
        finally:
            if self._results.pop(attempt.attempt_id, None):
                self._send_message(AbortRequest(attempt.attempt_id))

    def handle_event(self, event: LeaseEvent) -> None:
        match event:
            case AttemptsFinished(results):
                for attempt_id, result in results.items():
                    if future := self._pop_future(attempt_id):
                        future.set_result(result)
            case LeaseExpired(open_attempt_ids):
                self.expiry_time = -math.inf
                for attempt_id in [key for key in self._results if key not in open_attempt_ids]:
                    if future := self._pop_future(attempt_id):
                        future.set_exception(LeaseUnavailableError())

    def close(self) -> None:
        """An attempt that has no result when the call ends was lost with its replica."""
        self.expiry_time = -math.inf
        self.handle_event(AttemptsFinished(dict.fromkeys(self._results, RetryableFailure(None, "replica_failed"))))

    def _pop_future(self, attempt_id: int) -> asyncio.Future[AttemptResult] | None:
        future = self._results.pop(attempt_id, None)
        return None if future is None or future.cancelled() else future

    def _send_message(self, body: RequestAttempt | AbortRequest) -> None:
        self._socket.send(msgpack.encode(LeaseMessage(self._lease_id, body)))  # never blocks: see `ipc.py`


class LeaseClient:
    """Holds leases while attempts arrive less than one term apart. No attempt waits for a lease to be granted."""

    def __init__(self, stream_events: Callable[[], AsyncGenerator[LeaseEvent]]) -> None:
        """`stream_events` makes the Serve call of a new lease."""
        self._stream_events = stream_events
        self._newest_lease: _Lease | None = None
        self._last_attempt_time = -math.inf
        self._renewal_time = -math.inf
        self._tasks: set[asyncio.Task[None]] = set()
        self._sockets: dict[SocketEndpoint, AnySocket] = {}
        self._lease_counts: Counter[SocketEndpoint] = Counter()

    async def run_attempt(self, attempt: RequestAttempt) -> AttemptResult:
        """Raise `LeaseUnavailableError` if no lease is valid, or if the replica did not receive `attempt` in time."""
        now = time.monotonic()
        if now >= self._renewal_time and now - self._last_attempt_time < LEASE_TERM_S:
            self._renewal_time = now + RENEWAL_FRACTION * LEASE_TERM_S
            # Use an empty context, because Serve cancels the calls made in the context of a cancelled request.
            task = asyncio.create_task(self._hold_lease(), context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)
        self._last_attempt_time = now
        if self._newest_lease is None or now >= self._newest_lease.expiry_time:
            raise LeaseUnavailableError
        return await self._newest_lease.run_attempt(attempt)

    async def _hold_lease(self) -> None:
        expiry_time = time.monotonic() + LEASE_TERM_S  # the replica's term starts later, and so it ends later
        events = self._stream_events()
        try:
            # Serve queues a call indefinitely while the deployment has no replica.
            grant = await asyncio.wait_for(anext(events), LEASE_TERM_S)
        except (StopAsyncIteration, TimeoutError):
            return
        assert isinstance(grant, LeaseGranted)
        with (
            self._share_socket(grant.endpoint) as socket,
            closing(_Lease(grant.lease_id, socket, expiry_time)) as lease,
        ):
            self._newest_lease = lease
            async for event in events:
                lease.handle_event(event)

    @contextmanager
    def _share_socket(self, endpoint: SocketEndpoint) -> Iterator[AnySocket]:
        """A lease stays open for as long as its longest attempt, so one socket each could exceed ZeroMQ's limit."""
        if endpoint not in self._sockets:
            self._sockets[endpoint] = connect_dealer_socket(zmq.asyncio.Context.instance(), endpoint)
        self._lease_counts[endpoint] += 1
        try:
            yield self._sockets[endpoint]
        finally:
            self._lease_counts[endpoint] -= 1
            if not self._lease_counts[endpoint]:
                del self._lease_counts[endpoint]
                self._sockets.pop(endpoint).close()
