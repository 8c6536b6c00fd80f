"""The Engine replica's side of the leases that `actors/protocol/lease.py` describes."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Coroutine
from functools import partial
from typing import Any

import zmq.asyncio
from msgspec import msgpack

from actors.common.ipc import bind_router_socket
from actors.protocol.engine import AbortRequest, AttemptResult, RequestAttempt
from actors.protocol.lease import LEASE_TERM_S, AttemptsFinished, LeaseEvent, LeaseExpired, LeaseGranted, LeaseMessage


class _Lease:
    def __init__(self) -> None:
        self.is_expired = False
        self.tasks: dict[int, asyncio.Task[AttemptResult]] = {}  # by attempt id, until the result is reported
        self.finished_attempt_ids: list[int] = []
        self.change_event = asyncio.Event()

    def expire(self) -> None:
        self.is_expired = True
        self.change_event.set()

    def mark_finished(self, attempt_id: int, _: asyncio.Task[AttemptResult]) -> None:
        self.finished_attempt_ids.append(attempt_id)
        self.change_event.set()

    def pop_results(self) -> dict[int, AttemptResult]:
        """Omit the attempts that were aborted, as nothing waits for them."""
        tasks = {attempt_id: self.tasks.pop(attempt_id) for attempt_id in self.finished_attempt_ids}
        self.finished_attempt_ids.clear()
        return {attempt_id: task.result() for attempt_id, task in tasks.items() if not task.cancelled()}


class LeaseServer:
    def __init__(self, host: str, run_attempt: Callable[[RequestAttempt], Coroutine[Any, Any, AttemptResult]]) -> None:
        self._run_attempt = run_attempt
        self._socket, self._endpoint = bind_router_socket(zmq.asyncio.Context.instance(), host)
        self._leases: dict[int, _Lease] = {}
        self._lease_ids = itertools.count()

    async def hold_lease(self) -> AsyncGenerator[LeaseEvent]:
        """Yield the events of a new lease. Closing the generator aborts the lease's attempts."""
        lease_id = next(self._lease_ids)
        lease = _Lease()
        self._leases[lease_id] = lease
        expiry_timer = asyncio.get_running_loop().call_later(LEASE_TERM_S, lease.expire)
        has_reported_expiry = False
        try:
            yield LeaseGranted(lease_id, self._endpoint)
            while lease.tasks or not has_reported_expiry:
                await lease.change_event.wait()
                lease.change_event.clear()
                if results := lease.pop_results():
                    yield AttemptsFinished(results)
                if lease.is_expired and not has_reported_expiry:
                    has_reported_expiry = True
                    yield LeaseExpired(set(lease.tasks))
        finally:
            expiry_timer.cancel()
            del self._leases[lease_id]
            for task in lease.tasks.values():
                task.cancel()

    async def run_receive_loop(self) -> None:
        decode = msgpack.Decoder(LeaseMessage).decode
        while True:
            _, payload = await self._socket.recv_multipart()
            message = decode(payload)
            if lease := self._leases.get(message.lease_id):
                self._handle_message(lease, message.body)

    def _handle_message(self, lease: _Lease, body: RequestAttempt | AbortRequest) -> None:
        if isinstance(body, AbortRequest):
            if aborted_task := lease.tasks.get(body.attempt_id):
                aborted_task.cancel()
        elif not lease.is_expired:
            task = asyncio.create_task(self._run_attempt(body))
            task.add_done_callback(partial(lease.mark_finished, body.attempt_id))
            lease.tasks[body.attempt_id] = task
