"""One HTTP request and its response, over raw ASGI."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from actors.common.logging import logger
from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.errors import format_anthropic_error, format_openai_error
from serve_app.api.request_record import RECORD_KEY, RequestRecord

# The scope key of the server's `send`. Body messages bypass Starlette's three wrappers, which only inspect headers.
RAW_SEND_KEY = "headrace.send"

# A larger body is sent in slices, so that the idle timeout measures a slow client's progress.
_MAX_WRITE_BYTES = 64 * 2**10
_KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

Headers = Iterable[tuple[bytes, bytes]]


class HttpConnection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.record: RequestRecord = scope[RECORD_KEY]
        self.request_id = self.record.request_id
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.is_response_started = False
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive = receive
        self._send = send
        self._raw_send = scope[RAW_SEND_KEY]
        # Incremented before and after each read or write, so it is odd while one is blocked on the client.
        self._io_counter = 0

    def __str__(self) -> str:
        client_request_id = self.get_header(b"x-request-id")
        suffix = f" (x-request-id {client_request_id[:64]!r})" if client_request_id else ""
        return f"Request {self.request_id}{suffix}"

    def get_header(self, name: bytes) -> str:
        return self._headers.get(name, b"").decode("latin-1")

    @asynccontextmanager
    async def cancel_on_disconnect(self, max_body_bytes: int) -> AsyncIterator[bytes]:
        """Yield the request body.

        If the client disconnects, or blocks a read or a write for `CLIENT_IDLE_TIMEOUT_S`, cancel the `with` block and
        raise `ConnectionAbortedError`. A timeout before the end of the body raises a 408 error instead.
        """
        loop = asyncio.get_running_loop()
        cancel_scope = asyncio.timeout(None)
        idle_timer: asyncio.TimerHandle
        timeout_error: RequestError | None = None

        def cancel_request() -> None:
            if not cancel_scope.expired():
                cancel_scope.reschedule(0)

        def check_idle_timeout(previous_io_counter: int) -> None:
            nonlocal idle_timer, timeout_error
            is_blocked = self._io_counter % 2 == 1
            if is_blocked and self._io_counter == previous_io_counter:
                message = f"The client sent no more of the request body for {limits.CLIENT_IDLE_TIMEOUT_S:g} s."
                timeout_error = RequestError(message, 408, code="client_timeout")
                self.record.set_error(timeout_error)
                cancel_request()
            idle_timer = loop.call_later(limits.CLIENT_IDLE_TIMEOUT_S, check_idle_timeout, self._io_counter)

        async def listen_for_disconnect() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            cancel_request()

        idle_timer = loop.call_later(limits.CLIENT_IDLE_TIMEOUT_S, check_idle_timeout, 0)
        disconnect_task = None
        try:
            async with cancel_scope:
                body = await self._read_body(max_body_bytes)
                disconnect_task = loop.create_task(listen_for_disconnect())
                yield body
        except TimeoutError:
            if not cancel_scope.expired():
                raise
            if timeout_error and disconnect_task is None:
                raise timeout_error from None
            raise ConnectionAbortedError from None
        finally:
            idle_timer.cancel()
            if disconnect_task:
                disconnect_task.cancel()

    async def _read_body(self, max_bytes: int) -> bytes:
        chunks = []
        num_bytes = 0
        while True:
            self._io_counter += 1
            message = await self._receive()
            self._io_counter += 1
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            chunk = message.get("body", b"")
            chunks.append(chunk)
            num_bytes += len(chunk)
            if num_bytes > max_bytes:
                raise RequestError(f"The body is larger than {max_bytes // 2**20} MiB.", 413)
            if not message.get("more_body"):
                break
        if num_bytes > limits.MAX_BODY_BYTES:
            return await asyncio.to_thread(b"".join, chunks)  # a large join releases the GIL
        return b"".join(chunks)

    async def start_response(self, status: int, content_type: bytes, headers: Headers) -> None:
        headers = [(b"content-type", content_type), *headers, *self.record.response_headers]
        if b"x-request-id" not in self._headers:  # Serve adds one to every request, and copies it to the response
            headers.append((b"x-request-id", self.request_id.encode()))
        self.is_response_started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def send_body(self, data: bytes, more_body: bool) -> None:
        if len(data) > _MAX_WRITE_BYTES:
            for start in range(0, len(data), _MAX_WRITE_BYTES):
                end = start + _MAX_WRITE_BYTES
                await self.send_body(data[start:end], more_body or end < len(data))
            return
        self._io_counter += 1
        await self._raw_send({"type": "http.response.body", "body": data, "more_body": more_body})
        self._io_counter += 1

    async def run_keep_alive_loop(self, start_stream: Callable[[], Awaitable[None]]) -> None:
        """Send an SSE comment whenever a stream is silent, so that proxies do not close it."""
        await asyncio.sleep(limits.KEEP_ALIVE_INTERVAL_S)
        while True:
            previous_io_counter = self._io_counter
            await asyncio.sleep(limits.KEEP_ALIVE_INTERVAL_S)
            if self._io_counter == previous_io_counter and self._io_counter % 2 == 0:
                await start_stream()
                await self._raw_send({"type": "http.response.body", "body": _KEEP_ALIVE_COMMENT, "more_body": True})

    async def send_json(self, value: Any, status: int = 200, headers: Headers = ()) -> None:
        data = encode(value)
        await self.start_response(status, b"application/json", [(b"content-length", b"%d" % len(data)), *headers])
        await self.send_body(data, more_body=False)

    async def send_error(self, error: RequestError, headers: Headers = ()) -> None:
        if error.status == 408:
            headers = [*headers, (b"connection", b"close")]
        if error.status in (429, 503):
            headers = [*headers, (b"retry-after", b"%d" % (error.retry_after or 1))]
        if not error.should_retry:
            headers = [*headers, (b"x-should-retry", b"false")]
        format_error = format_anthropic_error if self.path.startswith("/v1/messages") else format_openai_error
        self.record.set_error(error)
        await self.send_json(format_error(error), error.status, headers)

    def to_request_error(self, error: Exception) -> RequestError:
        """Log an unexpected `error`, and replace it by a 500 error that does not reveal its message."""
        if isinstance(error, RequestError):
            return error
        logger.error("%s failed", self, exc_info=error)
        return RequestError(f"Internal server error. See the server log for request {self.request_id}.", 500)
