"""The ASGI apps of the POST routes, which parse a request, process it and send the response."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from serve_app.api import limits
from serve_app.api.asgi import HttpConnection
from serve_app.api.body import check_size_without_images
from serve_app.api.pooling.base import PoolingRequest
from serve_app.api.rate_limits import RateLimiterClient, charge_request
from serve_app.api.request_record import RequestRecord
from serve_app.api.requests import GenerationRequest, TokenizerRequest
from serve_app.api.serializer import ResponseSerializer
from serve_app.api.sse import SSE_CONTENT_TYPE, SSE_HEADERS
from serve_app.api.timed_engine_client import TimedEngineClient
from serve_app.chat.conversation import Conversation
from serve_app.processing.image_download import download_images
from serve_app.processing.model_lookup import ServedAdapter, find_model
from serve_app.processing.pooling.output_processor import PoolingResult, run_pooling_request
from serve_app.processing.response_stream import ResponseStream
from serve_app.processing.served_model import LoadedModel, ServedModel
from serve_app.processing.submission import submit_request

# Larger inputs and outputs are processed in a thread, because all streams share the event loop.
_MAX_INLINE_BODY_BYTES = 4096  # takes a few milliseconds to tokenize
_MAX_INLINE_TOKENS = 256
_MAX_INLINE_VECTOR_VALUES = 2**16


class RequestHandler[RequestType: GenerationRequest | PoolingRequest | TokenizerRequest](ABC):
    """Reads the body, cancels the request if the client disconnects, and converts exceptions to error responses."""

    def __init__(
        self, models: dict[str, ServedModel], request_type: type[RequestType], rate_limiter: RateLimiterClient
    ) -> None:
        self._rate_limiter = rate_limiter
        self._models = models
        self._request_type = request_type
        self._max_body_bytes = (
            limits.MAX_BODY_BYTES_WITH_IMAGES if request_type.accepts_images else limits.MAX_BODY_BYTES
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HttpConnection(scope, receive, send)
        try:
            async with connection.cancel_on_disconnect(self._max_body_bytes) as body:
                await self._handle_request(connection, body, scope["tenant"])
        except ConnectionAbortedError:
            connection.record.set_disconnected()
        except Exception as error:
            if connection.is_response_started:
                raise
            await connection.send_error(connection.to_request_error(error))

    @abstractmethod
    async def _handle_request(self, connection: HttpConnection, body: bytes, tenant: str) -> None: ...

    async def _wait_for_model(self, name: str, record: RequestRecord) -> LoadedModel:
        served_model = find_model(self._models, name)
        base_model = served_model.base if isinstance(served_model, ServedAdapter) else served_model
        record.model_name = base_model.name
        model = await served_model.wait_until_ready()
        if model.adapter:
            record.adapter_name = model.adapter.name
        if record.engine_trace:
            return replace(model, engine_client=TimedEngineClient(model.engine_client, record.engine_trace))
        return model


class TokenizerHandler(RequestHandler[TokenizerRequest]):
    async def _handle_request(self, connection: HttpConnection, body: bytes, tenant: str) -> None:
        use_thread = len(body) > _MAX_INLINE_BODY_BYTES
        request = await _run_blocking(self._request_type.parse, body, use_thread)
        model = await self._wait_for_model(request.model, connection.record)
        conversation = await _load_conversation(request, model, len(body))
        use_thread = use_thread or bool(conversation.images)
        await connection.send_json(
            await _run_blocking(partial(request.build_response, model), conversation, use_thread)
        )


class PoolingHandler(RequestHandler[PoolingRequest]):
    async def _handle_request(self, connection: HttpConnection, body: bytes, tenant: str) -> None:
        use_thread = len(body) > _MAX_INLINE_BODY_BYTES
        request = await _run_blocking(self._request_type.parse, body, use_thread)
        model = await self._wait_for_model(request.model, connection.record)
        processed_request = await _run_blocking(request.to_processed_request, model, use_thread)
        async with charge_request(self._rate_limiter, connection.record, processed_request.num_tokens):
            result = await run_pooling_request(
                processed_request, connection.request_id, tenant, **_get_cache_options(connection)
            )
        connection.record.cache_status = result.cache_status
        build_response = partial(request.build_response, request_id=connection.request_id)
        response = await _run_blocking(build_response, result, result.vectors.size > _MAX_INLINE_VECTOR_VALUES)
        await connection.send_json(response, headers=[_build_cache_header(result)])


class GenerationHandler(RequestHandler[GenerationRequest]):
    async def _handle_request(self, connection: HttpConnection, body: bytes, tenant: str) -> None:
        use_thread = len(body) > _MAX_INLINE_BODY_BYTES
        request = await _run_blocking(self._request_type.parse, body, use_thread)
        model = await self._wait_for_model(request.model, connection.record)
        model.check_task("generate")
        request, num_stored_bytes = await self._load_stored_input(request, tenant)
        conversation = await _load_conversation(request, model, len(body) + num_stored_bytes)
        use_thread = len(body) + num_stored_bytes > _MAX_INLINE_BODY_BYTES or bool(conversation.images)
        processed_request = await _run_blocking(partial(request.to_processed_request, model), conversation, use_thread)
        num_prompt_tokens = sum(map(len, processed_request.prompts))
        async with charge_request(self._rate_limiter, connection.record, num_prompt_tokens):
            response = await submit_request(
                processed_request, connection.request_id, tenant, **_get_cache_options(connection)
            )
            try:
                serializer = request.create_serializer(response)
                if request.stream:
                    coroutine = _stream_response(connection, response, serializer)
                else:
                    coroutine = _collect_response(response, serializer)
                # A separate task, so that each token does not resume all the stack frames of Serve and Starlette.
                result = await asyncio.create_task(coroutine)
            finally:
                # Closing precedes the last bytes, so that an immediate repeat of the request hits the response cache.
                response.close()
                _record_response(connection.record, response)
        await self._store_response(request, serializer, tenant)
        if request.stream:
            await connection.send_body(result, more_body=False)
        else:
            await connection.send_json(result, headers=[_build_cache_header(response)])

    async def _load_stored_input(self, request: GenerationRequest, tenant: str) -> tuple[GenerationRequest, int]:
        """Return `request` with its references to stored state resolved, and the number of bytes that this adds."""
        return request, 0

    async def _store_response(self, request: GenerationRequest, serializer: ResponseSerializer, tenant: str) -> None:
        """Runs before the last bytes are sent, so that the client's next request can refer to the response."""


async def _load_conversation(
    request: GenerationRequest | TokenizerRequest, model: LoadedModel, num_body_bytes: int
) -> Conversation:
    """Return the request's conversation, with its remote images downloaded."""
    if num_body_bytes > _MAX_INLINE_BODY_BYTES:
        conversation = await asyncio.to_thread(request.to_conversation)
    else:
        conversation = request.to_conversation()
    check_size_without_images(num_body_bytes - sum(len(image.source) for image in conversation.images))
    return await download_images(model, conversation)


async def _collect_response(response: ResponseStream, serializer: ResponseSerializer) -> Any:
    """Return the JSON body of a non-streaming response."""
    choices = await response.read_all()
    num_logprobs = 0 if response.request.sampling_params.logprobs is None else response.num_output_tokens
    use_thread = num_logprobs + _count_echoed_tokens(response) > _MAX_INLINE_TOKENS
    return await _run_blocking(serializer.build_full_response, choices, use_thread)


async def _stream_response(
    connection: HttpConnection, response: ResponseStream, serializer: ResponseSerializer
) -> bytes:
    """Send all events except the final ones, and return those."""

    async def start_stream() -> None:
        if not connection.is_response_started:
            await connection.start_response(200, SSE_CONTENT_TYPE, [*SSE_HEADERS, _build_cache_header(response)])

    read_deltas = response.read
    serialize_delta = serializer.serialize_delta
    use_thread = _count_echoed_tokens(response) > _MAX_INLINE_TOKENS
    keep_alive_task = asyncio.create_task(connection.run_keep_alive_loop(start_stream))
    data = None
    try:
        # Headers wait for the first output or keep-alive comment, so that a rejection has an HTTP error status.
        deltas = await read_deltas()
        await start_stream()
        data = serializer.serialize_start()
        while True:
            if use_thread:
                data += await asyncio.to_thread(b"".join, map(serialize_delta, deltas))
            else:
                data += b"".join(map(serialize_delta, deltas))
            if not response.num_unfinished_choices:
                return data + serializer.serialize_end()
            if data:
                await connection.send_body(data, more_body=True)
                data = b""
            deltas = await read_deltas()
    except Exception as error:
        if not connection.is_response_started:
            raise
        request_error = connection.to_request_error(error)
        connection.record.set_error(request_error)
        if data is None:
            data = serializer.serialize_start()
        return data + serializer.serialize_error(request_error)
    finally:
        keep_alive_task.cancel()


def _record_response(record: RequestRecord, response: ResponseStream) -> None:
    record.num_cached_tokens = response.num_cached_tokens
    record.num_output_tokens = response.num_output_tokens
    record.cache_status = response.cache_status
    record.finish_reasons = [choice.finish_reason for choice in response.choices if choice.finish_reason]


def _count_echoed_tokens(response: ResponseStream) -> int:
    return response.num_prompt_tokens * response.request.n if response.request.echo else 0


def _get_cache_options(connection: HttpConnection) -> dict[str, bool]:
    directives = {directive.strip() for directive in connection.get_header(b"cache-control").lower().split(",")}
    return {"use_cache": "no-store" not in directives, "refresh_cache": "no-cache" in directives}


def _build_cache_header(response: ResponseStream | PoolingResult) -> tuple[bytes, bytes]:
    return b"x-cache", response.cache_status.encode()


async def _run_blocking[Result](function: Callable[[Any], Result], argument: Any, use_thread: bool) -> Result:
    return await asyncio.to_thread(function, argument) if use_thread else function(argument)
