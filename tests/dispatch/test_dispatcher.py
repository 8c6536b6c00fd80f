"""Failover, the response cache and request coalescing, over real sockets with fake engines."""

import asyncio
import functools
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import zmq
from msgspec import msgpack, structs
from prometheus_client import CollectorRegistry

from actors.common.ipc import SocketEndpoint, connect_dealer_socket
from actors.errors import RequestError
from actors.metrics.definitions import IngressMetrics
from actors.protocol.engine import AttemptResult, EngineOutputs, RetryableFailure
from actors.protocol.request import (
    CompiledGrammar,
    EngineRequest,
    ImageInput,
    ImagePlaceholder,
    SamplingParams,
    SequenceOutput,
    SequenceRequest,
    ThinkingBudget,
    TokenLogprob,
)
from actors.response_cache import ResponseStore
from actors.settings import CacheSettings, Settings
from serve_app.dispatch.coalescing import RequestCoalescer
from serve_app.dispatch.dispatcher import Dispatcher, compute_cache_key
from serve_app.dispatch.failover import FailoverRunner
from serve_app.dispatch.output_receiver import OutputReceiver, SubscribeRequest
from serve_app.engine_client import CachePolicy, StopConfig

READ_WRITE = CachePolicy(read=True, write=True)
READ_ONLY = CachePolicy(read=True)
WRITE_ONLY = CachePolicy(write=True)


def run_in_event_loop(test):
    @functools.wraps(test)
    def run_test(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 30))

    return run_test


def make_request(n=1, max_tokens=6):
    """Choice i has a limit of `max_tokens + i`."""
    return EngineRequest(
        "request", [SequenceRequest([1, 2], SamplingParams(max_tokens=max_tokens + index), index) for index in range(n)]
    )


def make_expected_tokens(*lengths):
    return [list(range(length)) for length in lengths]


class Fault(NamedTuple):
    """An attempt runs for `num_steps` and then returns `result`."""

    num_steps: int
    result: AttemptResult


class FakeEngines:
    """Generates the token ids 0, 1, 2, ... Each attempt consumes one of `faults`, and succeeds once none is left."""

    has_replicas = True

    def __init__(self, *faults):
        self.faults = list(faults)
        self.attempts = []
        self.num_cancelled = 0

    async def run_attempt(self, attempt):
        self.attempts.append(attempt)
        fault = self.faults.pop(0) if self.faults else Fault(100, None)
        with connect_dealer_socket(zmq.Context.instance(), attempt.output_endpoint) as socket:
            try:
                for step in range(fault.num_steps):
                    outputs = list(self.generate_outputs(attempt, step))
                    if not outputs:
                        break
                    socket.send(msgpack.encode(EngineOutputs(outputs)))
                    await asyncio.sleep(0.02)
            except asyncio.CancelledError:
                self.num_cancelled += 1
                raise
        return fault.result

    def generate_outputs(self, attempt, step):
        for index, sequence in enumerate(attempt.request.sequences):
            token_id = len(sequence.resumed_token_ids) + step
            if token_id < sequence.sampling_params.max_tokens:
                finish_reason = "length" if token_id + 1 == sequence.sampling_params.max_tokens else None
                yield (
                    attempt.attempt_id,
                    SequenceOutput(
                        index, [token_id], finish_reason, [TokenLogprob(-token_id, [], [])], token_offset=token_id
                    ),
                )


class FakeIngress:
    """One ingress replica's dispatcher. It is also the `CacheClient` of an in-process `response_store`."""

    def __init__(self, engines, response_store=None, **settings):
        self.receiver = OutputReceiver("127.0.0.1")
        self.response_store = response_store or ResponseStore(CacheSettings())
        coalescer = RequestCoalescer(self.receiver)
        metrics = IngressMetrics(CollectorRegistry(), "m")
        failover = FailoverRunner(engines, self.receiver, Settings(models=[{"model": "m"}], **settings), metrics)
        self.dispatcher = Dispatcher(failover, coalescer, self, metrics)
        self._receive_task = asyncio.create_task(self.receiver.run_receive_loop(coalescer.handle_peer_request))

    async def look_up_entry(self, cache_key):
        return self.response_store.look_up(cache_key, self.receiver.endpoint)

    async def complete_entry(self, cache_key, encoded_outputs):
        self.response_store.complete_entry(cache_key, encoded_outputs)

    def submit_request(self, request, cache_policy=READ_WRITE):
        return self.dispatcher.submit_request(request, cache_policy, "fingerprint")


class Response(NamedTuple):
    token_ids: list[list[int]]  # by choice
    cache_status: str


async def collect_response(stream, n=1):
    token_ids = [[] for _ in range(n)]
    num_finished = 0
    while num_finished < n:
        for output in await stream.read():
            assert [-entry.logprob for entry in output.logprobs] == output.token_ids
            token_ids[output.index] += output.token_ids
            if output.finish_reason is not None:
                num_finished += 1
    stream.close()
    await asyncio.sleep(0.05)  # let the dispatcher write to the cache
    return Response(token_ids, stream.cache_status)


@run_in_event_loop
async def test_failover_resumes_unfinished_choices_from_generated_tokens():
    engines = FakeEngines(Fault(6, RetryableFailure("a", "replica_failed")))
    response = await collect_response(FakeIngress(engines).submit_request(make_request(n=3)), n=3)
    assert response == Response(make_expected_tokens(6, 7, 8), "miss")
    retry = engines.attempts[1]
    assert [sequence.resumed_token_ids for sequence in retry.request.sequences] == make_expected_tokens(6, 6)
    assert retry.excluded_replica_ids == ["a"]


@run_in_event_loop
async def test_failover_stops_at_max_failovers_and_caches_nothing():
    unhealthy = Fault(0, RetryableFailure("a", "unhealthy"))
    replica_failure = Fault(1, RetryableFailure("b", "replica_failed"))
    engines = FakeEngines(unhealthy, unhealthy, replica_failure, replica_failure)
    ingress = FakeIngress(engines, max_failovers=1)
    with pytest.raises(RequestError, match="replica failed") as raised:
        await collect_response(ingress.submit_request(make_request()))
    assert len(engines.attempts) == 4
    assert raised.value.should_retry is False
    assert await collect_response(ingress.submit_request(make_request())) == Response(make_expected_tokens(6), "miss")


@run_in_event_loop
async def test_failover_counts_failed_replica_once_when_serve_stops_it():
    rank_failure = Fault(2, RetryableFailure("a", "replica_failed"))
    unhealthy = Fault(0, RetryableFailure("a", "unhealthy"))
    failed_call = Fault(0, RetryableFailure(None, "replica_failed"))
    ingress = FakeIngress(FakeEngines(rank_failure, unhealthy, failed_call), max_failovers=1)
    assert (await collect_response(ingress.submit_request(make_request()))).token_ids == make_expected_tokens(6)
    ingress = FakeIngress(FakeEngines(rank_failure, unhealthy, failed_call, failed_call), max_failovers=1)
    with pytest.raises(RequestError, match="replica failed"):
        await collect_response(ingress.submit_request(make_request()))


@pytest.mark.parametrize(("reason", "status"), [("queue_full", 429), ("fingerprint_mismatch", 503)])
@run_in_event_loop
async def test_failover_rejects_only_after_trying_every_replica(reason, status):
    rejections = [Fault(0, RetryableFailure(replica_id, reason)) for replica_id in "aba"]
    response = await collect_response(FakeIngress(FakeEngines(*rejections[:2])).submit_request(make_request()))
    assert response.token_ids == make_expected_tokens(6)
    with pytest.raises(RequestError) as raised:
        await FakeIngress(FakeEngines(*rejections)).submit_request(make_request()).read()
    assert raised.value.status == status


@pytest.mark.parametrize("num_generated", [0, 2])
@pytest.mark.parametrize("full_replica_id", ["b", None], ids=["replica", "router"])
@run_in_event_loop
async def test_failover_waits_for_capacity_for_admitted_request(num_generated, full_replica_id):
    queue_full = Fault(0, RetryableFailure(full_replica_id, "queue_full"))
    engines = FakeEngines(Fault(num_generated, RetryableFailure("a", "replica_failed")), queue_full, queue_full)
    response = await collect_response(FakeIngress(engines).submit_request(make_request()))
    assert response.token_ids == make_expected_tokens(6)


@run_in_event_loop
async def test_failover_rejects_new_request_when_router_queue_is_full():
    engines = FakeEngines(Fault(0, RetryableFailure(None, "queue_full")))
    with pytest.raises(RequestError, match="queue is full"):
        await FakeIngress(engines).submit_request(make_request()).read()


@run_in_event_loop
async def test_failover_rebalances_only_queued_requests_in_order_on_scale_up():
    class QueueingEngines(FakeEngines):
        """The second and third attempts stay queued."""

        async def run_attempt(self, attempt):
            if len(self.attempts) in (1, 2):
                self.attempts.append(attempt)
                await asyncio.Future()
            return await super().run_attempt(attempt)

    engines = QueueingEngines()
    ingress = FakeIngress(engines, max_failovers=0)
    lengths = (9, 2, 3)
    streams = [ingress.submit_request(make_request(max_tokens=length)) for length in lengths]
    while not streams[0].unread_outputs:
        await asyncio.sleep(0.01)
    engines.on_scale_up()
    for stream, length in zip(streams, lengths, strict=True):
        response = await collect_response(stream)
        assert response.token_ids == make_expected_tokens(length)
    assert [attempt.request.sequences[0].sampling_params.max_tokens for attempt in engines.attempts] == [9, 2, 3, 2, 3]


@run_in_event_loop
async def test_failover_regenerates_tokens_of_dropped_message():
    class LossyEngines(FakeEngines):
        """The first attempt drops the output of step 2."""

        def generate_outputs(self, attempt, step):
            if len(self.attempts) == 1 and step >= 2:
                step += 1
            return super().generate_outputs(attempt, step)

    engines = LossyEngines()
    response = await collect_response(FakeIngress(engines).submit_request(make_request()))
    assert response.token_ids == make_expected_tokens(6)
    assert engines.attempts[1].request.sequences[0].resumed_token_ids == [0, 1]


@run_in_event_loop
async def test_failover_times_out_without_replicas():
    class UnavailableEngines:
        has_replicas = False

        async def run_attempt(self, attempt):
            await asyncio.Future()

    with pytest.raises(RequestError, match="No replica") as raised:
        await FakeIngress(UnavailableEngines(), engine_wait_s=0.1).submit_request(make_request()).read()
    assert raised.value.status == 503


@run_in_event_loop
async def test_generation_limits_buffered_logprobs(monkeypatch):
    monkeypatch.setattr("serve_app.dispatch.generation.MAX_LOGPROBS", 3)
    with pytest.raises(RequestError, match="limit of 3 logprobs"):
        await collect_response(FakeIngress(FakeEngines()).submit_request(make_request()))


@run_in_event_loop
async def test_response_cache_omits_aborted_request():
    engines = FakeEngines()
    ingress = FakeIngress(engines)
    stream = ingress.submit_request(make_request(max_tokens=20))
    await stream.read()
    stream.close()
    response = await collect_response(ingress.submit_request(make_request(max_tokens=20)))
    assert response == Response(make_expected_tokens(20), "miss")
    assert engines.num_cancelled == 1


@run_in_event_loop
async def test_response_cache_stores_stopped_choice_truncated():
    ingress = FakeIngress(FakeEngines())
    stream = ingress.submit_request(make_request(max_tokens=9))
    num_outputs = 0
    while num_outputs < 3:
        num_outputs += len(await stream.read())
    stream.stop(0, num_tokens=2)
    stream.close()
    await asyncio.sleep(0.5)
    response = await collect_response(ingress.submit_request(make_request(max_tokens=9)))
    assert response == Response(make_expected_tokens(2), "hit")


@run_in_event_loop
async def test_response_cache_follows_cache_policy():
    engines = FakeEngines()
    ingress = FakeIngress(engines)
    cache_statuses = []
    for cache_policy in (READ_ONLY, READ_ONLY, WRITE_ONLY, READ_WRITE, WRITE_ONLY, CachePolicy()):
        response = await collect_response(ingress.submit_request(make_request(max_tokens=1), cache_policy))
        cache_statuses.append(response.cache_status)
    assert cache_statuses == ["miss", "miss", "bypass", "hit", "bypass", "bypass"]
    assert len(engines.attempts) == 5


@run_in_event_loop
async def test_coalescing_shares_generation_across_ingress_replicas():
    engines = FakeEngines()
    leader = FakeIngress(engines)
    follower = FakeIngress(engines, leader.response_store)
    first_stream = leader.submit_request(make_request(n=2, max_tokens=20))
    await first_stream.read()
    streams = [ingress.submit_request(make_request(n=2, max_tokens=20)) for ingress in (leader, follower)]
    first_stream.close()
    responses = await asyncio.gather(*(collect_response(stream, n=2) for stream in streams))
    assert responses == [Response(make_expected_tokens(20, 21), "hit")] * 2
    assert len(engines.attempts) == 1


@run_in_event_loop
async def test_coalescing_follower_stop_does_not_affect_newer_generation():
    leader = FakeIngress(FakeEngines())
    leader_stream = leader.submit_request(make_request(max_tokens=30))
    await leader_stream.read()
    follower_stream = FakeIngress(FakeEngines(), leader.response_store).submit_request(make_request(max_tokens=30))
    await follower_stream.read()
    newer_stream = leader.submit_request(make_request(max_tokens=30), WRITE_ONLY)
    await asyncio.sleep(0.1)
    follower_stream.stop(0, num_tokens=1)
    response = await collect_response(newer_stream)
    assert response.token_ids == make_expected_tokens(30)
    assert not any(output.finish_reason for output in await leader_stream.read())


@run_in_event_loop
async def test_coalescing_follower_resumes_after_leader_failure():
    leader = FakeIngress(FakeEngines(Fault(8, RequestError("engine error", 500))))
    await leader.submit_request(make_request(max_tokens=12)).read()
    follower = FakeIngress(FakeEngines(), leader.response_store)
    response = await collect_response(follower.submit_request(make_request(max_tokens=12)))
    assert response.token_ids == make_expected_tokens(12)


@run_in_event_loop
async def test_output_receiver_rejects_sender_without_curve_key():
    receiver = OutputReceiver("127.0.0.1")
    context = zmq.Context.instance()
    received = []
    receive_task = asyncio.create_task(receiver.run_receive_loop(lambda _, request: received.append(request.cache_key)))
    unencrypted_socket = context.socket(zmq.DEALER)
    unencrypted_socket.linger = 0
    unencrypted_socket.connect(receiver.endpoint.address)
    wrong_key, _ = zmq.curve_keypair()
    senders = {
        b"no key": unencrypted_socket,
        b"wrong key": connect_dealer_socket(context, SocketEndpoint(receiver.endpoint.address, wrong_key)),
        b"correct key": connect_dealer_socket(context, receiver.endpoint),
    }
    for name, sender in senders.items():
        sender.send(msgpack.encode(SubscribeRequest(name)))
    while not received:
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.3)
    assert received == [b"correct key"]
    assert not receive_task.done()
    for sender in senders.values():
        sender.close()


def make_image_request(digest):
    sequence = SequenceRequest([1, 2], SamplingParams(max_tokens=6), image_placeholders=[ImagePlaceholder(0, 0, 1)])
    return EngineRequest("request", [sequence], images=[ImageInput(digest, b"file " + digest, 1, 1)])


@run_in_event_loop
async def test_requests_that_differ_only_in_image_share_no_response():
    engines = FakeEngines()
    ingress = FakeIngress(engines)
    concurrent_streams = [ingress.submit_request(make_image_request(digest)) for digest in (b"a", b"b")]
    responses = [await collect_response(stream) for stream in concurrent_streams]
    for digest in (b"c", b"a"):
        responses.append(await collect_response(ingress.submit_request(make_image_request(digest))))
    assert [response.cache_status for response in responses] == ["miss", "miss", "miss", "hit"]
    assert [attempt.request.images[0].digest for attempt in engines.attempts] == [b"a", b"b", b"c"]


@run_in_event_loop
async def test_failover_resends_images():
    engines = FakeEngines(Fault(3, RetryableFailure("replica", "replica_failed")))
    request = make_image_request(b"a")
    response = await collect_response(FakeIngress(engines).submit_request(request))
    assert response.token_ids == make_expected_tokens(6)
    resumed_request = engines.attempts[1].request
    assert resumed_request.sequences[0].resumed_token_ids
    assert resumed_request.images == request.images
    assert resumed_request.sequences[0].image_placeholders == request.sequences[0].image_placeholders


def iter_single_field_variants(struct):
    """Yield a copy of `struct` for each of its fields, and of its sampling parameters, with that field changed."""
    replacements = {
        "grammar": CompiledGrammar("x"),
        "thinking_budget": ThinkingBudget(1, [], [2]),
        "logit_bias": {1: 1.0},
    }
    for field in struct.__struct_fields__:
        value = getattr(struct, field)
        if isinstance(value, SamplingParams):
            new_values = iter_single_field_variants(value)
        elif field in replacements:
            new_values = [replacements[field]]
        elif isinstance(value, list):
            new_values = [[*value, 1]]
        else:
            new_values = [(value or 0) + 1]
        for new_value in new_values:
            yield structs.replace(struct, **{field: new_value})


def test_cache_key_covers_every_field_that_affects_output():
    base = make_request()
    requests = [base, make_request(n=2)]
    requests += [EngineRequest("request", [sequence]) for sequence in iter_single_field_variants(base.sequences[0])]
    ignored_values = {"request_id": "other", "priority": 5, "is_traced": True}
    other_fields = set(EngineRequest.__struct_fields__) - {"sequences", "images", "adapter", *ignored_values}
    requests.append(structs.replace(base, adapter=SimpleNamespace(digest=b"a")))
    requests += [structs.replace(base, images=[ImageInput(digest, b"", 1, 1)]) for digest in (b"a", b"b")]
    requests += [structs.replace(base, **{field: "x"}) for field in other_fields]
    keys = [compute_cache_key(request, "fingerprint", None) for request in requests]
    keys.append(compute_cache_key(base, "other fingerprint", None))
    keys.append(compute_cache_key(base, "fingerprint", StopConfig(("x",))))
    assert len(set(keys)) == len(keys) > 20
    assert compute_cache_key(structs.replace(base, **ignored_values), "fingerprint", None) == keys[0]
