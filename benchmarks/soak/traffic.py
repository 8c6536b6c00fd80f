"""A closed-loop traffic generator that counts the verdicts of its responses per fault window."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import aiohttp
import uvloop

from benchmarks.soak.cases import Request
from benchmarks.soak.responses import FlatContent, Response, Verdict

NO_FAULT = "no fault"
MAX_FAILURE_EXAMPLES = 5  # per verdict


class TrafficGenerator:
    def __init__(self, url: str, model: str, cases: list[Request], num_streams: int, seed: int) -> None:
        self.rng = random.Random(seed)
        self.model = model  # the one whose replicas the faults hit
        self.cases = cases
        self.is_stopped = False  # set it to send no further request
        self.active_fault = NO_FAULT
        self.in_flight: set[Response] = set()  # other threads must copy it before iterating
        self.counts_by_fault: dict[str, Counter[str]] = defaultdict(Counter)
        self.max_latency_by_fault: dict[str, float] = defaultdict(float)  # in seconds
        self.failure_examples: dict[Verdict, list[str]] = {}
        self.num_sent = 0
        self.num_cache_bypasses = 0  # only those that the client did not request
        self.last_cache_miss_time = 0.0  # the start time of that request
        self.last_second_turn_time = 0.0  # the latest start time of a correct request with a `first_turn`
        self._url = url
        self._num_streams = num_streams
        self._baseline_by_body: dict[str, FlatContent] = {}

    def record_baseline(self, requests: Iterable[Request]) -> None:
        """Store the expected responses. Each must be complete, and only invalid requests may be rejected."""

        def record_response(response: Response, fault: str) -> None:
            content = response.flatten_content()
            self._baseline_by_body[response.request.body_template] = content
            expected_statuses = (400, 404) if response.request.case_type == "invalid" else (200,)
            if response.status not in expected_statuses or response.classify(content) is not Verdict.CORRECT:
                raise RuntimeError(f"the baseline run failed: {_describe_mismatch(response, content)}")

        uvloop.run(self._send_requests(requests, record_response))

    def verify_against_baseline(self, requests: Iterable[Request]) -> None:
        uvloop.run(self._send_requests(requests, self._count_response))

    async def _send_requests(self, requests: Iterable[Request], on_response: Callable[[Response, str], None]) -> None:
        """Call `on_response` with each response and the fault that was active at its end, or else at its start."""
        shared_queue = iter(requests)

        async def send_sequentially(session: aiohttp.ClientSession) -> None:
            for request in shared_queue:
                if self.is_stopped:
                    return
                response = Response(request)
                initial_fault = self.active_fault
                self.num_sent += 1
                self.in_flight.add(response)
                await response.fetch(session)
                self.in_flight.remove(response)
                on_response(response, initial_fault if self.active_fault == NO_FAULT else self.active_fault)

        async with aiohttp.ClientSession(self._url, connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(send_sequentially(session) for _ in range(self._num_streams)))

    def _count_response(self, response: Response, fault: str) -> None:
        expected = self._baseline_by_body[response.request.body_template]
        verdict = response.classify(expected)
        counts = self.counts_by_fault[fault]
        counts["requests"] += 1
        counts[verdict] += 1
        latency_s = time.monotonic() - response.start_time
        self.max_latency_by_fault[fault] = max(self.max_latency_by_fault[fault], latency_s)
        if response.cache_status == "hit":
            counts["cache hits"] += 1
        elif response.cache_status == "miss":
            self.last_cache_miss_time = max(self.last_cache_miss_time, response.start_time)
        elif response.cache_status == "bypass" and not response.request.cache_control:
            self.num_cache_bypasses += 1
        if verdict is Verdict.CORRECT and response.request.first_turn:
            self.last_second_turn_time = max(self.last_second_turn_time, response.start_time)
        if verdict in (Verdict.CORRECT, Verdict.DISCONNECTED):
            return
        examples = self.failure_examples.setdefault(verdict, [])
        if len(examples) < MAX_FAILURE_EXAMPLES:
            examples.append(f"{verdict}, under {fault}: {_describe_mismatch(response, expected)}")


def _describe_mismatch(response: Response, expected: FlatContent) -> str:
    actual = response.flatten_content()
    request = response.request
    path = next((path for path in actual | expected if actual.get(path) != expected.get(path)), "status")
    return (
        f"{request.case_type} request to {request.path} returned status {response.status} with "
        f"x-cache={response.cache_status!r}. At {path}, expected {expected.get(path)!r:.300} but got "
        f"{actual.get(path)!r:.300}. End of the body: {response.body[-300:]!r}"
    )
