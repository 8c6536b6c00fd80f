"""Calls the HTTP app without a socket, so that handle calls and batch files take the same path as HTTP requests."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

import msgspec
import numpy as np
from pydantic import BaseModel
from starlette.types import ASGIApp, Message

from actors.errors import RequestError

# The scope key that exempts an in-process request from authentication. No HTTP client can set it.
TRUSTED_CALLER_KEY = "headrace.trusted_caller"


class ResponsePart(NamedTuple):
    """One write of a response's body."""

    status: int
    headers: dict[bytes, bytes]
    body: bytes


def encode_request(request: Any) -> bytes:
    """Encode a request body, which may contain Pydantic models, and the NumPy values of a Ray Data row."""
    try:
        return msgspec.json.encode(request, enc_hook=_convert_to_builtin)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The request cannot be encoded as JSON: {error}.") from None


async def stream_response(
    app: ASGIApp,
    path: str,
    body: bytes,
    headers: Mapping[str, str] | None = None,
    get_write_interval_s: Callable[[], float] | None = None,
) -> AsyncGenerator[ResponsePart]:
    """POST `body` to `path`. Closing the generator aborts the request.

    With `headers`, the request is authenticated like an HTTP client's. Without, it needs no API key.
    An event stream pauses for `get_write_interval_s()` after each write, and its next write merges the tokens so far.
    """
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()],
        TRUSTED_CALLER_KEY: headers is None,
    }
    request_messages: asyncio.Queue[Message] = asyncio.Queue()
    request_messages.put_nowait({"type": "http.request", "body": body})
    response_messages: asyncio.Queue[Message | None] = asyncio.Queue()

    async def send_message(message: Message) -> None:
        response_messages.put_nowait(message)
        # A slice of a large body does not end with a complete event.
        if get_write_interval_s and message.get("more_body") and message["body"].endswith(b"\n\n"):
            await asyncio.sleep(get_write_interval_s())

    task = asyncio.ensure_future(app(scope, request_messages.get, send_message))
    task.add_done_callback(lambda _: response_messages.put_nowait(None))
    try:
        while message := await response_messages.get():
            if message["type"] == "http.response.start":
                status = message["status"]
                response_headers = dict(message["headers"])
            else:
                yield ResponsePart(status, response_headers, message.get("body", b""))
        task.result()
    finally:
        request_messages.put_nowait({"type": "http.disconnect"})


async def fetch_response(app: ASGIApp, path: str, body: bytes) -> ResponsePart:
    """Like `stream_response`, but return the whole response."""
    async with aclosing(stream_response(app, path, body)) as stream:
        parts = [part async for part in stream]
    return parts[0]._replace(body=b"".join(part.body for part in parts))


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(value, str):  # msgspec does not encode subclasses
        return str(value)
    raise TypeError(f"it contains a value of type {type(value).__name__}")
