"""`LeaseClient` and `LeaseServer` over real sockets, with a generator in place of the Serve call."""

import asyncio
import random
from contextlib import suppress

import pytest

from actors.common.ipc import SocketEndpoint
from actors.engine import lease_server
from actors.errors import RequestError
from actors.protocol.engine import RequestAttempt, RetryableFailure
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from serve_app.dispatch import lease_client
from serve_app.dispatch.lease_client import LeaseClient, LeaseUnavailableError
from tests.dispatch.test_dispatcher import run_in_event_loop


def make_attempt(attempt_id):
    request = EngineRequest("request", [SequenceRequest([1], SamplingParams())])
    return RequestAttempt(attempt_id, request, SocketEndpoint("", b""), "")


async def wait_until(predicate):
    while not predicate():
        await asyncio.sleep(0.001)


class LeaseHarness:
    """An attempt runs until the test sets its future in `results`."""

    def __init__(self):
        self.results = {}
        self.streams = []
        self.is_available = True
        self.server = lease_server.LeaseServer("127.0.0.1", self.run_attempt)
        self.client = LeaseClient(self.stream_events)
        self.receive_task = asyncio.create_task(self.server.run_receive_loop())

    async def run_attempt(self, attempt):
        assert attempt.attempt_id not in self.results
        self.results[attempt.attempt_id] = asyncio.get_running_loop().create_future()
        return await self.results[attempt.attempt_id]

    async def stream_events(self):
        self.streams.append(asyncio.current_task())
        if self.is_available:
            with suppress(asyncio.CancelledError):  # as `EngineHandle` suppresses the error of a failed call
                async for event in self.server.hold_lease():
                    yield event

    async def acquire_lease(self):
        for _ in range(2):
            with pytest.raises(LeaseUnavailableError):
                await self.client.run_attempt(make_attempt(0))
        await wait_until(lambda: self.client._newest_lease or not self.client._tasks)

    async def start_attempt(self, attempt_id):
        task = asyncio.create_task(self.client.run_attempt(make_attempt(attempt_id)))
        await wait_until(lambda: attempt_id in self.results or task.done())
        return task


@pytest.fixture(autouse=True)
def set_terms(monkeypatch):
    """A function that sets the term on each side. By default, no lease expires."""

    def set_term_constants(server_term_s, client_term_s):
        monkeypatch.setattr(lease_server, "LEASE_TERM_S", server_term_s)
        monkeypatch.setattr(lease_client, "LEASE_TERM_S", client_term_s)

    set_term_constants(100, 100)
    return set_term_constants


@run_in_event_loop
async def test_lease_is_not_requested_for_isolated_attempt():
    harness = LeaseHarness()
    with pytest.raises(LeaseUnavailableError):
        await harness.client.run_attempt(make_attempt(1))
    await asyncio.sleep(0)
    assert harness.streams == []


@run_in_event_loop
async def test_lease_returns_each_result_through_one_call():
    harness = LeaseHarness()
    await harness.acquire_lease()
    expected = [None, RequestError("too many sequences"), RetryableFailure("replica", "queue_full")]
    tasks = [await harness.start_attempt(attempt_id) for attempt_id in range(3)]
    for attempt_id in (2, 0, 1):
        harness.results[attempt_id].set_result(expected[attempt_id])
    assert await asyncio.gather(*tasks) == expected
    assert len(harness.streams) == 1


@run_in_event_loop
async def test_lease_outlasts_its_term_until_attempts_finish_or_are_aborted(set_terms):
    set_terms(0.3, 100)
    harness = LeaseHarness()
    await harness.acquire_lease()
    aborted = await harness.start_attempt(1)
    finished = await harness.start_attempt(2)
    await wait_until(lambda: harness.client._newest_lease.expiry_time < 0)
    with pytest.raises(LeaseUnavailableError):
        await harness.client.run_attempt(make_attempt(3))
    aborted.cancel()
    await wait_until(harness.results[1].cancelled)
    assert not harness.streams[0].done()
    harness.results[2].set_result(None)
    assert await finished is None
    await harness.streams[0]
    assert (harness.server._leases, harness.client._sockets) == ({}, {})


@run_in_event_loop
async def test_lease_returns_lost_attempt_at_end_of_term(set_terms):
    set_terms(0.3, 100)
    harness = LeaseHarness()
    await harness.acquire_lease()
    running = await harness.start_attempt(1)
    harness.receive_task.cancel()
    with pytest.raises(LeaseUnavailableError):
        await harness.client.run_attempt(make_attempt(2))
    assert not running.done()


@run_in_event_loop
async def test_lease_failure_aborts_attempts_and_reports_replica_failure():
    harness = LeaseHarness()
    await harness.acquire_lease()
    task = await harness.start_attempt(1)
    harness.streams[0].cancel()
    assert await task == RetryableFailure(None, "replica_failed")
    await wait_until(harness.results[1].cancelled)
    with pytest.raises(LeaseUnavailableError):
        await harness.client.run_attempt(make_attempt(2))


@run_in_event_loop
async def test_lease_that_is_refused_is_not_requested_for_every_attempt():
    harness = LeaseHarness()
    harness.is_available = False
    for _ in range(3):
        await harness.acquire_lease()
    assert len(harness.streams) == 1


@run_in_event_loop
async def test_lease_renewal_runs_each_attempt_once_or_not_at_all(set_terms):
    set_terms(0.02, 0.04)  # the shorter term of the replica makes some attempts arrive late
    harness = LeaseHarness()
    rng = random.Random(0)
    tasks = []
    while len(tasks) < 150 or len(harness.results) < 10:
        tasks.append(asyncio.create_task(harness.client.run_attempt(make_attempt(len(tasks)))))
        await asyncio.sleep(0.002 * rng.random())
        for result in harness.results.values():
            if not result.done() and rng.random() < 0.2:
                result.set_result(None)
    while harness.client._tasks:
        for result in harness.results.values():
            if not result.done():
                result.set_result(None)
        await asyncio.sleep(0.001)
    for attempt_id, outcome in enumerate(await asyncio.gather(*tasks, return_exceptions=True)):
        assert outcome is None if attempt_id in harness.results else isinstance(outcome, LeaseUnavailableError)
    assert len(harness.streams) > 1
    assert (harness.server._leases, harness.client._sockets) == ({}, {})
