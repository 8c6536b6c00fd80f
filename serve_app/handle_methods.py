"""The methods that other deployments, drivers and Ray Data call on the application's handle."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.applications import Starlette

from actors.common.ray_compat import is_streaming_handle_call
from actors.errors import RequestError
from serve_app.api.in_process import encode_request, stream_response
from serve_app.client import Json, SSEDecoder
from serve_app.python_errors import make_api_error

Headers = Mapping[str, str] | None

# Each chunk is a Ray message, which costs far more than a write to a socket, so all streams share this rate.
MAX_CHUNKS_PER_S = 500
MAX_CHUNK_INTERVAL_S = 0.05  # Ray Serve LLM's fixed interval


class HandleMethods:
    """Each method takes and returns the JSON bodies of its HTTP route. The names are those of Ray Serve LLM.

    Through `handle.options(stream=True)`, a method yields the chunks of a streaming request, or the one response of any
    other. With `headers`, the call is authenticated like an HTTP request.
    """

    _api: Starlette
    _num_streams = 0

    async def chat(self, request: Any, headers: Headers = None) -> Any:
        return await self._call_route("/v1/chat/completions", request, headers)

    async def completions(self, request: Any, headers: Headers = None) -> Any:
        return await self._call_route("/v1/completions", request, headers)

    async def embeddings(self, request: Any, headers: Headers = None) -> Any:
        return await self._call_route("/v1/embeddings", request, headers)

    async def score(self, request: Any, headers: Headers = None) -> Any:
        return await self._call_route("/v1/score", request, headers)

    async def tokenize(self, request: Any, headers: Headers = None) -> Any:
        return await self._call_route("/tokenize", request, headers)

    async def detokenize(self, request: Any, headers: Headers = None) -> Any:
        return await self._call_route("/detokenize", request, headers)

    async def _call_route(self, path: str, request: Any, headers: Headers) -> Any:
        headers = getattr(headers, "headers", headers)  # Ray Serve LLM's callers pass a `RawRequestInfo`
        if is_streaming_handle_call():
            return self._iter_streamed_bodies(path, request, headers)
        (body,) = [body async for body in self._iter_bodies(path, request, headers, can_stream=False)]
        return body

    async def _iter_streamed_bodies(self, path: str, request: Any, headers: Headers) -> AsyncGenerator[Json]:
        self._num_streams += 1
        try:
            async with aclosing(self._iter_bodies(path, request, headers, can_stream=True)) as bodies:
                async for body in bodies:
                    yield body
        finally:
            self._num_streams -= 1

    def _get_chunk_interval_s(self) -> float:
        return min(self._num_streams / MAX_CHUNKS_PER_S, MAX_CHUNK_INTERVAL_S)

    async def _iter_bodies(self, path: str, request: Any, headers: Headers, can_stream: bool) -> AsyncGenerator[Json]:
        decoder = SSEDecoder()
        json_parts = []
        try:
            parts = stream_response(self._api, path, encode_request(request), headers, self._get_chunk_interval_s)
            async with aclosing(parts):
                async for part in parts:
                    if part.headers[b"content-type"] == b"application/json":
                        json_parts.append(part.body)
                        continue
                    if not can_stream:
                        message = "`stream` is true, so call the method through `handle.options(stream=True)`."
                        raise RequestError(message, param="stream")
                    for chunk in decoder.feed(part.body):
                        yield _check_for_error(chunk, status=500)  # an error event has no status
            if json_parts:
                yield _check_for_error(msgspec.json.decode(b"".join(json_parts)), part.status)
        except RequestError as error:
            raise make_api_error(error) from None


def _check_for_error(body: Json, status: int) -> Json:
    if error := body.get("error"):
        raise RequestError(error["message"], status, error["param"], error["code"])
    return body
