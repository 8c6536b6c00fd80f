"""The faults that need the models and keys of `python -m benchmarks.soak`. See `faults` for the calling convention."""

import random
import re
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, takewhile
from threading import Event

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.polling import wait_until
from benchmarks.soak.cases import Request
from benchmarks.soak.faults import (
    REQUEST_BUILDUP_S,
    count_failovers,
    find_rank_processes,
    is_alive,
    redeploy,
    wait_for_replacements,
    wait_for_stalled_requests,
)
from benchmarks.soak.feature_cases import EMBEDDER_NAME, build_flood_case, build_long_streams
from benchmarks.soak.responses import Response, Verdict
from benchmarks.soak.traffic import NO_FAULT, TrafficGenerator

FLOOD_API_KEY = "flood"
NUM_FLOOD_STREAMS = 48
NUM_REQUESTS_DURING_FLOOD = 100
_STREAM_POLL_INTERVAL_S = 0.01


class FeatureFaults:
    """The constructor records the baselines of the requests that these faults add to the regular traffic."""

    def __init__(self, cluster: Cluster, model: str, seed: int) -> None:
        cases = build_long_streams(model, random.Random(seed))
        cases = [replace(case, api_key=cluster.api_keys[0]) for case in cases]
        self._long_streams = TrafficGenerator(cluster.url, model, cases, len(cases), seed)
        self._long_streams.record_baseline(cases)
        flood_case = replace(build_flood_case(model), api_key=FLOOD_API_KEY)
        self._flood = TrafficGenerator(cluster.url, model, [flood_case], NUM_FLOOD_STREAMS, seed)
        self._flood.record_baseline([flood_case])

    def redeploy_mid_stream(self, cluster: Cluster, traffic: TrafficGenerator) -> int:
        """Keep long streams open during `redeploy`, so that the old replicas have some to drain."""
        with _repeat_in_background(self._long_streams, {Verdict.CORRECT}):
            return redeploy(cluster, traffic)

    def kill_ranks_mid_stream(self, cluster: Cluster, traffic: TrafficGenerator) -> int:
        """Kill one rank of every replica, so that each long stream must resume. Return the number of failovers."""
        num_replicas = len(cluster.list_replicas())
        initial_failovers = count_failovers(cluster)
        replicas = cluster.list_replicas(f"Engine:{traffic.model}")
        ranks_by_replica = [find_rank_processes(cluster, replica) for replica in replicas]
        old_processes = [cluster.get_process(replica["pid"]) for replica in replicas]
        old_processes += [rank for ranks in ranks_by_replica for rank in ranks]
        with self._open_long_streams() as streams:
            for index, ranks in enumerate(ranks_by_replica):
                ranks[index % len(ranks)].kill()
            wait_for_replacements(cluster, old_processes, num_replicas)
        _wait_for_failover_logs(cluster, streams)
        return count_failovers(cluster) - initial_failovers

    def flood_server(self, cluster: Cluster, traffic: TrafficGenerator) -> int:
        """Keep the queues full with one key's requests. Return the number that other keys completed meanwhile."""
        flood_counts = self._flood.counts_by_fault[NO_FAULT]
        regular_counts = traffic.counts_by_fault[traffic.active_fault]
        with _repeat_in_background(self._flood, {Verdict.CORRECT, Verdict.SERVER_ERROR}):
            wait_until(lambda: flood_counts[Verdict.SERVER_ERROR])
            initial_count = regular_counts[Verdict.CORRECT]
            wait_until(lambda: regular_counts[Verdict.CORRECT] - initial_count >= NUM_REQUESTS_DURING_FLOOD)
            return regular_counts[Verdict.CORRECT] - initial_count

    def terminate_server(self, cluster: Cluster, traffic: TrafficGenerator) -> int:
        """Send SIGTERM, and return the number of open requests. Every stream that has started must finish."""
        server = cluster.server
        processes = server.list_processes()
        with self._open_long_streams() as streams:
            num_open = len(traffic.in_flight) + len(streams)
            server.process.terminate()
            # New requests continue until the first 503, because they could not connect after the exit.
            counts = traffic.counts_by_fault[traffic.active_fault]
            wait_until(lambda: counts[Verdict.SERVER_ERROR] or server.has_exited(), max_interval_s=0.01)
            traffic.is_stopped = True
        wait_until(server.has_exited)
        if server.process.returncode:
            raise RuntimeError(f"the server exited with code {server.process.returncode}")
        wait_until(lambda: not any(map(is_alive, processes)))
        return num_open

    @contextmanager
    def _open_long_streams(self) -> Iterator[list[Response]]:
        """Yield once each stream has its first tokens. On exit, wait for the streams and verify them."""
        generator = self._long_streams

        def list_started_streams() -> list[Response] | None:
            streams = [response for response in generator.in_flight.copy() if b'"logprob"' in response.body]
            return streams if len(streams) == len(generator.cases) else None

        with _send_in_background(generator, generator.cases, {Verdict.CORRECT}):
            yield wait_until(list_started_streams, max_interval_s=_STREAM_POLL_INTERVAL_S)


def kill_embedder_rank(cluster: Cluster, traffic: TrafficGenerator) -> int:
    """Kill a rank of the only replica of the embedder while requests wait for it. Return the number of failovers."""
    num_replicas = len(cluster.list_replicas())
    initial_failovers = count_failovers(cluster)
    (replica,) = cluster.list_replicas(f"Engine:{EMBEDDER_NAME}")
    ranks = find_rank_processes(cluster, replica)
    old_processes = [cluster.get_process(replica["pid"]), *ranks]
    rank = traffic.rng.choice(ranks)
    rank.suspend()
    wait_for_stalled_requests(traffic, lambda request: request.case_type == "embedding")
    time.sleep(REQUEST_BUILDUP_S)
    rank.kill()
    wait_for_replacements(cluster, old_processes, num_replicas)
    return count_failovers(cluster) - initial_failovers


def kill_storage(cluster: Cluster, traffic: TrafficGenerator) -> int:
    """Kill the actor that stores responses while it has pending calls. Return the number of requests that waited."""
    (storage,) = cluster.server.find_processes_by_title("StoredResponses")
    storage.suspend()
    waiting = wait_for_stalled_requests(traffic, lambda request: request.case_type == "stored")
    storage.kill()
    wait_until(lambda: set(cluster.server.find_processes_by_title("StoredResponses")) - {storage})
    restart_time = time.monotonic()
    wait_until(lambda: traffic.last_second_turn_time > restart_time)
    return len(waiting)


@contextmanager
def _repeat_in_background(generator: TrafficGenerator, allowed_verdicts: set[Verdict]) -> Iterator[None]:
    is_done = Event()
    requests = takewhile(lambda _: not is_done.is_set(), cycle(generator.cases))
    with _send_in_background(generator, requests, allowed_verdicts):
        try:
            yield
        finally:
            is_done.set()


@contextmanager
def _send_in_background(
    generator: TrafficGenerator, requests: Iterable[Request], allowed_verdicts: set[Verdict]
) -> Iterator[None]:
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(generator.verify_against_baseline, requests)
        yield
        future.result()
    counts = generator.counts_by_fault.pop(NO_FAULT)
    for verdict in set(Verdict) - allowed_verdicts:
        if counts[verdict]:
            examples = generator.failure_examples[verdict]
            raise RuntimeError(f"{counts[verdict]} additional responses were {verdict}, such as: {examples[0]}")


def _wait_for_failover_logs(cluster: Cluster, streams: list[Response]) -> None:
    request_ids = [re.findall(r'"chatcmpl-(\w+)"', stream.body.decode())[0] for stream in streams]
    messages = [f"Request {request_id} is failing over" for request_id in request_ids]
    try:
        wait_until(lambda: all(message in cluster.server.read_log() for message in messages), timeout_s=10)
    except TimeoutError:
        raise RuntimeError("a long stream had finished before its rank was killed") from None
