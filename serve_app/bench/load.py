"""The load client.

It may share CPU cores with the server, so during a run it only timestamps and stores response bytes.
Responses are parsed after the run.
"""

import asyncio
import contextlib
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import httptools
import msgspec

from serve_app.client import Json, ServerClient, SSEDecoder

API_PATHS = {
    "chat": "chat/completions",
    "completions": "completions",
    "responses": "responses",
    "messages": "messages",
}
METRICS_LAG_S = 1.5  # a replica reports its metrics once per second
_GENERATED_TOKENS_METRIC = "vllm:generation_tokens_total"
_FORWARD_PASSES_METRIC = "headrace:sequence_passes_total"
_DELTA_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls", "text", "thinking", "partial_json")
_MAX_ERROR_BODY_BYTES = 300


class TokenCounters(NamedTuple):
    generated_tokens: float = 0
    forward_passes: float = 0  # summed over sequences


def get_token_counters(client: ServerClient) -> TokenCounters:
    """Read Headrace's counters from /metrics. Return zeros for any other server."""
    with contextlib.suppress(OSError):
        if _FORWARD_PASSES_METRIC in client.get("/metrics"):
            time.sleep(METRICS_LAG_S)
            exposition = client.get("/metrics")
            return TokenCounters(
                generated_tokens=_sum_samples(exposition, _GENERATED_TOKENS_METRIC),
                forward_passes=_sum_samples(exposition, _FORWARD_PASSES_METRIC),
            )
    return TokenCounters()


def _sum_samples(exposition: str, metric_name: str) -> float:
    return sum(map(float, re.findall(rf"(?m)^{metric_name}(?:{{.*}})? (\S+)", exposition)))


@dataclass
class RequestResult:
    """The outcome of one request. Times are from `time.monotonic`, which all processes of a machine share."""

    start_time: float
    end_time: float
    error: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    chunk_times: list[float] = field(default_factory=list)  # arrival time of each chunk that has output text
    chunk_texts: list[str] = field(default_factory=list)


class BenchmarkRequest(asyncio.Protocol):
    """One generation request on a dedicated connection."""

    def __init__(self, client: ServerClient, body: Json) -> None:
        self._client = client
        self._body = msgspec.json.encode(body)
        self._parser = httptools.HttpResponseParser(self)
        self._body_chunks: list[tuple[float, bytes]] = []  # (arrival time, data)
        self._error: str | None = None
        self._finished = asyncio.Event()

    async def run(self) -> None:
        """Send the request and wait until its response is complete, fails or times out."""
        url = urlsplit(f"{self._client.base_url}/v1/{API_PATHS[self._client.api]}")
        is_https = url.scheme == "https"
        port = url.port or (443 if is_https else 80)
        headers = self._client.headers | {"Host": url.netloc, "Content-Length": str(len(self._body))}
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        request_head = f"POST {url.path} HTTP/1.1\r\n{header_lines}\r\n".encode()
        self._start_time = time.monotonic()
        try:
            async with asyncio.timeout(self._client.timeout_s):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: self, cast(str, url.hostname), port, ssl=is_https or None
                )
                try:
                    transport.write(request_head + self._body)
                    await self._finished.wait()
                finally:
                    transport.abort()
        except OSError as error:  # includes TimeoutError
            self._error = repr(error)
        self._end_time = time.monotonic()

    def data_received(self, data: bytes) -> None:
        self._arrival_time = time.monotonic()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._error = f"invalid HTTP response: {error}"
            self._finished.set()

    def on_body(self, body: bytes) -> None:
        self._body_chunks.append((self._arrival_time, body))

    def on_message_complete(self) -> None:
        self._finished.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._finished.set()

    def get_result(self) -> RequestResult:
        """Parse the stored response. Call this after `run` has returned."""
        result = RequestResult(self._start_time, self._end_time, self._error or self._get_status_error())
        if result.error is None:
            try:
                _parse_events(self._iter_events(), result)
            except ValueError as error:
                result.error = str(error)
        return result

    def _get_status_error(self) -> str | None:
        status = self._parser.get_status_code()
        if status == 200:
            return None
        if not status:
            return "the connection closed before a response arrived"
        return f"HTTP {status}: {self._join_body()[:_MAX_ERROR_BODY_BYTES].decode(errors='replace')}"

    def _join_body(self) -> bytes:
        return b"".join(data for _, data in self._body_chunks)

    def _iter_events(self) -> Iterator[tuple[float, Json]]:
        """Yield (arrival time, event). A non-streaming response is a single event."""
        body = self._join_body()
        if body.lstrip().startswith(b"{"):
            yield self._end_time, msgspec.json.decode(body)
            return
        decoder = SSEDecoder()
        for arrival_time, data in self._body_chunks:
            for event in decoder.feed(data):
                yield arrival_time, event


def _parse_events(events: Iterator[tuple[float, Json]], result: RequestResult) -> None:
    """Fill in `result` from the events of any API in `API_PATHS`.

    Raises:
        ValueError: The response has an error event, no finish reason or no usage.
    """
    is_finished = False
    usage: Json = {}
    for arrival_time, event in events:
        event = event.get("response") or event
        if event.get("error"):
            raise ValueError(f"error event: {event['error']}")
        usage |= event.get("usage") or event.get("message", {}).get("usage") or {}
        for choice in event.get("choices") or [event]:
            is_finished = is_finished or _is_final_chunk(choice)
            if text := _get_delta_text(choice):
                result.chunk_times.append(arrival_time)
                result.chunk_texts.append(text)
    if not is_finished:
        raise ValueError("the response ended with no finish reason")
    if not usage:
        raise ValueError("the response has no usage field, so its tokens cannot be counted")
    result.input_tokens, result.output_tokens = read_token_counts(usage)


def read_token_counts(usage: Json) -> tuple[int, int]:
    """Return the numbers of input and output tokens in the `usage` of any API."""
    num_input_tokens = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
    # The Messages API excludes cached tokens from `input_tokens`.
    num_input_tokens += usage.get("cache_read_input_tokens") or 0
    return num_input_tokens, usage.get("completion_tokens") or usage.get("output_tokens") or 0


def _is_final_chunk(choice: Json) -> bool:
    return bool(
        choice.get("finish_reason")
        or choice.get("stop_reason")
        or choice.get("type") == "message_stop"
        or choice.get("status") in ("completed", "incomplete")
    )


def _get_delta_text(choice: Json) -> str:
    delta = choice.get("delta")
    if not delta and "index" in choice:  # the Completions API
        delta = choice.get("text")
    if not delta:
        return ""
    if isinstance(delta, str):
        return delta
    return next((str(delta[name]) for name in _DELTA_TEXT_FIELDS if delta.get(name)), "")


@dataclass(frozen=True)
class ArrivalPattern:
    """When requests are sent. The default is bursts of `num_streams` requests, each after the previous burst ends."""

    num_streams: int = 1
    closed_loop: bool = False  # keep `num_streams` requests in flight
    request_rate: float | None = None  # Poisson arrivals per second, with no concurrency limit


async def send_requests(
    client: ServerClient,
    bodies: Sequence[Json],
    arrivals: ArrivalPattern,
    on_request_end: Callable[[], object] = lambda: None,
) -> list[BenchmarkRequest]:
    """Send one request per body, and return the finished requests in the order of `bodies`."""
    requests = [BenchmarkRequest(client, body) for body in bodies]

    async def send_sequentially(queue: Iterable[BenchmarkRequest], delay_s: float = 0) -> None:
        await asyncio.sleep(delay_s)
        for request in queue:
            await request.run()
            on_request_end()

    if arrivals.request_rate:
        rng = random.Random(0)
        delay_s = 0.0
        senders = []
        for request in requests:
            senders.append(send_sequentially([request], delay_s))
            delay_s += rng.expovariate(arrivals.request_rate)
        await asyncio.gather(*senders)
    else:
        burst_size = len(requests) if arrivals.closed_loop else arrivals.num_streams
        for offset in range(0, len(requests), burst_size):
            shared_queue = iter(requests[offset : offset + burst_size])
            await asyncio.gather(*(send_sequentially(shared_queue) for _ in range(arrivals.num_streams)))
    return requests
