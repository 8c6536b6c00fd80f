"""Sends one request, and classifies its response by comparing it with the fault-free baseline."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any

import aiohttp
import msgspec

from benchmarks.soak.cases import Request

REQUEST_TIMEOUT_S = 120
_SLOW_READ_BYTES = 64
_FAST_READ_BYTES = 2**20

# These differ between correct responses: they depend on ids, times, chunk boundaries or prefix cache hits.
_IGNORED_FIELDS = {
    "id",
    "call_id",
    "item_id",
    "previous_response_id",
    "created",
    "created_at",
    "completed_at",
    "sequence_number",
    "$comment",
    "cached_tokens",
    "cache_read_input_tokens",
    "input_tokens",
}
# Every chunk repeats these, so only their distinct values are compared.
_REPEATED_FIELDS = ("object", "model")
# These identify an object among its siblings, so they become part of its path.
_INDEX_FIELDS = ("type", "index", "output_index", "content_index")
# The soak test checks the framing too, so it matches raw bytes and does not use the lenient `SSEDecoder`.
_EVENT_PATTERN = re.compile(rb"(?m)^data: (.*)\n\n")
_FINAL_EVENT_PATTERN = re.compile(
    rb'data: (\[DONE\]|\{"type":"(message_stop|response\.completed|response\.incomplete)".*)\n\n\Z'
)
_INCREMENTAL_PATH_PATTERN = re.compile("^status|/choices|/delta")

FlatContent = dict[str, str]  # JSON path to the concatenation of all values at that path


class Verdict(StrEnum):
    """The values are column names of the report."""

    CORRECT = "right"
    DISCONNECTED = "left"  # the client disconnected, and what it had read was correct
    SERVER_ERROR = "refused"  # a 429, a 5xx or an error event
    NOT_FOUND = "not found"  # a 404 for the stored response of the first turn
    INCORRECT = "wrong"
    TRUNCATED = "cut"  # ended early with no error event
    TIMED_OUT = "hung"


class Termination(Enum):
    COMPLETED = auto()
    CLIENT_DISCONNECT = auto()
    CONNECTION_ERROR = auto()
    TIMEOUT = auto()


@dataclass(eq=False)
class Response:
    request: Request
    start_time: float = field(default_factory=time.monotonic)
    status: int = 0  # 0 until the headers arrive
    cache_status: str = ""  # the x-cache header
    body: bytes = b""
    termination: Termination = Termination.CONNECTION_ERROR

    async def fetch(self, session: aiohttp.ClientSession) -> None:
        request = self.request
        headers = {"x-api-key": request.api_key, "cache-control": request.cache_control}
        previous_response_id = ""
        if request.first_turn:
            first_turn = Response(replace(request.first_turn, api_key=request.api_key))
            await first_turn.fetch(session)
            if first_turn.status != 200 or first_turn.termination is not Termination.COMPLETED:
                self.status = first_turn.status
                self.body = first_turn.body
                self.termination = first_turn.termination
                return
            previous_response_id = msgspec.json.decode(first_turn.body)["id"]
        body = request.encode_body(previous_response_id)
        data = _send_in_two_chunks(body) if request.is_slow_client else body
        read_bufsize = _SLOW_READ_BYTES if request.is_slow_client else None
        try:
            async with (
                asyncio.timeout(request.disconnect_after_s or REQUEST_TIMEOUT_S),
                session.post(request.path, data=data, headers=headers, read_bufsize=read_bufsize) as response,
            ):
                self.status = response.status
                self.cache_status = response.headers.get("x-cache", "")
                await self._read_body(response.content)
            self.termination = Termination.COMPLETED
        except TimeoutError:
            self.termination = Termination.CLIENT_DISCONNECT if request.disconnect_after_s else Termination.TIMEOUT
        except aiohttp.ClientError as error:
            self.body += f"\n{error!r}".encode()

    async def _read_body(self, reader: aiohttp.StreamReader) -> None:
        if self.request.is_slow_client:
            # The read size doubles, so that a long body still finishes quickly.
            while chunk := await reader.read(_SLOW_READ_BYTES + len(self.body)):
                self.body += chunk
                await asyncio.sleep(0.1)
        else:
            while chunk := await reader.read(_FAST_READ_BYTES):
                self.body += chunk

    @property
    def is_stream(self) -> bool:
        return self.body.startswith((b"data:", b"event:", b":"))  # a keep-alive comment can precede the first event

    def flatten_content(self) -> FlatContent:
        """Return the content of a response from any API, in a form that is independent of chunk boundaries."""
        content = {"status": str(self.status)} if self.status else {}
        payloads = _EVENT_PATTERN.findall(self.body) if self.is_stream else [self.body]
        for payload in payloads:
            try:
                _flatten_json(msgspec.json.decode(payload), "", content)
            except msgspec.DecodeError:
                _flatten_json(payload, "not JSON", content)
        return content

    def classify(self, expected: FlatContent) -> Verdict:
        if self.termination is Termination.CONNECTION_ERROR:
            return Verdict.TRUNCATED
        if self.termination is Termination.TIMEOUT:
            return Verdict.TIMED_OUT
        if self.status == 429 or self.status >= 500:
            return Verdict.SERVER_ERROR
        if self.status == 404 and self.request.first_turn:
            return Verdict.NOT_FOUND
        content = self.flatten_content()
        has_error_event = self.is_stream and any(path.endswith("/message") and "/error" in path for path in content)
        if has_error_event or self.termination is Termination.CLIENT_DISCONNECT:
            if not _is_prefix(content, expected):
                return Verdict.INCORRECT
            return Verdict.SERVER_ERROR if has_error_event else Verdict.DISCONNECTED
        if self.is_stream and not _FINAL_EVENT_PATTERN.search(self.body):
            return Verdict.TRUNCATED
        return Verdict.CORRECT if content == expected else Verdict.INCORRECT


def _is_prefix(partial_content: FlatContent, expected: FlatContent) -> bool:
    return all(
        expected.get(path, "").startswith(value)
        for path, value in partial_content.items()
        if _INCREMENTAL_PATH_PATTERN.search(path)
    )


def _flatten_json(value: Any, path: str, content: FlatContent) -> None:
    """Append each non-empty leaf of `value` to `content`, under its path relative to `path`."""
    if isinstance(value, dict):
        indexes = [str(value[name]) for name in _INDEX_FIELDS if name in value]
        if indexes:
            path = f"{path}[{' '.join(indexes)}]"
            content.setdefault(path, "")
        # In the Completions API, the keys of `top_logprobs` are tokens, which can equal any field name.
        has_token_keys = path.endswith("/top_logprobs")
        for name, child in value.items():
            if name in _REPEATED_FIELDS and not has_token_keys:
                content[f"{path}/{name}={child}"] = ""
            elif has_token_keys or (name not in _IGNORED_FIELDS and name not in _INDEX_FIELDS):
                _flatten_json(child, f"{path}/{name}", content)
    elif isinstance(value, list):
        for child in value:
            _flatten_json(child, path, content)
    elif value is not None and value != "":
        text = value if isinstance(value, str) else f"{value!r},"
        content[path] = content.get(path, "") + text


async def _send_in_two_chunks(body: bytes) -> AsyncIterator[bytes]:
    yield body[: len(body) // 2]
    await asyncio.sleep(0.2)
    yield body[len(body) // 2 :]
