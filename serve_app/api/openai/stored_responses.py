"""The stored state of the Responses API: it resolves a request's references, and serves /v1/responses/{id}."""

import asyncio
from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.json import decode, encode
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from actors.common.logging import logger
from actors.errors import RequestError
from actors.stored_responses import ResponseStorage, StoredItem, StoredResponse
from serve_app.api import limits
from serve_app.api.body import convert_value, decode_json, make_unsupported_error
from serve_app.api.handlers import GenerationHandler
from serve_app.api.openai.response_items import get_referenced_id, make_not_found_error, normalize_item
from serve_app.api.openai.responses import ResponsesRequest
from serve_app.api.openai.responses_serializer import ResponsesSerializer
from serve_app.api.rate_limits import RateLimiterClient
from serve_app.api.requests import GenerationRequest
from serve_app.api.serializer import JsonObject, ResponseSerializer
from serve_app.processing.served_model import ServedModel

_MAX_ID_LENGTH = 256


class _ResolvedRequest(ResponsesRequest, kw_only=True):
    """A request whose `input` has no references, with the items that precede it."""

    history: list[JsonObject]

    def get_history(self) -> list[JsonObject]:
        return self.history


class ResponsesHandler(GenerationHandler):
    def __init__(
        self, models: dict[str, ServedModel], rate_limiter: RateLimiterClient, storage: ResponseStorage | None
    ) -> None:
        super().__init__(models, ResponsesRequest, rate_limiter)
        self._storage = storage

    async def _load_stored_input(self, request: GenerationRequest, tenant: str) -> tuple[GenerationRequest, int]:
        assert isinstance(request, ResponsesRequest)
        if self._storage is None:
            request.store = False
            return request, 0
        items = request.get_input_items()
        ids_by_index = {index: item_id for index, item in enumerate(items) if (item_id := get_referenced_id(item))}
        if not ids_by_index and request.previous_response_id is None:
            return request, 0

        history: list[StoredItem] = []
        if request.previous_response_id is not None:
            previous = await _get_response(self._storage, tenant, request.previous_response_id, "previous_response_id")
            history = previous.input_items + previous.output_items
        stored_items = history.copy()
        if ids_by_index:
            referenced_items = await self._storage.get_items(tenant, list(ids_by_index.values()))
            for index, item in zip(ids_by_index, referenced_items, strict=True):
                if item is None:
                    raise make_not_found_error("item", ids_by_index[index], f"input[{index}]")
                stored_items.append(item)

        num_bytes = sum(len(item.json) for item in stored_items)
        _check_conversation_size(len(history) + len(items), num_bytes)
        decoded_items = await asyncio.to_thread(_decode_items, stored_items)
        replacements = dict(zip(ids_by_index, decoded_items[len(history) :], strict=True))
        fields = asdict(request)
        fields["input"] = [replacements.get(index, item) for index, item in enumerate(items)]
        return _ResolvedRequest(**fields, history=decoded_items[: len(history)]), num_bytes

    async def _store_response(self, request: GenerationRequest, serializer: ResponseSerializer, tenant: str) -> None:
        """The output is already generated, so a failure to store it does not fail the request."""
        assert isinstance(request, ResponsesRequest) and isinstance(serializer, ResponsesSerializer)
        if self._storage is None or not request.store:
            return
        response_id = serializer.body["id"]
        response = await asyncio.to_thread(_encode_response, request, serializer.body)
        try:
            if not await self._storage.put_response(tenant, response_id, response):
                logger.warning("%s is not stored: it does not fit in stored_responses.max_bytes", response_id)
        except RequestError as error:
            logger.warning("%s is not stored: %s", response_id, error)


class _PageOptions(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def build_stored_response_routes(storage: ResponseStorage | None) -> list[Route]:
    async def get_response(request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise make_unsupported_error("`stream` for a stored response", "stream")
        response = await _get_response(storage, request.scope["tenant"], request.path_params["response_id"])
        return Response(response.body, media_type="application/json")

    async def delete_response(request: Request) -> Response:
        response_id = request.path_params["response_id"]
        if storage is None or not await storage.delete_response(request.scope["tenant"], response_id):
            raise make_not_found_error("response", response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    async def list_input_items(request: Request) -> Response:
        options = convert_value(dict(request.query_params), _PageOptions)
        response = await _get_response(storage, request.scope["tenant"], request.path_params["response_id"])
        page = await asyncio.to_thread(_encode_page, response.input_items, options)
        return Response(page, media_type="application/json")

    return [
        Route("/v1/responses/{response_id}", get_response),
        Route("/v1/responses/{response_id}", delete_response, methods=["DELETE"]),
        Route("/v1/responses/{response_id}/input_items", list_input_items),
    ]


async def _get_response(
    storage: ResponseStorage | None, tenant: str, response_id: str, param: str | None = None
) -> StoredResponse:
    response = await storage.get_response(tenant, response_id) if storage else None
    if response is None:
        raise make_not_found_error("response", response_id, param)
    return response


def _check_conversation_size(num_items: int, num_stored_bytes: int) -> None:
    """References must not make a request larger than a body may be."""
    if num_items > limits.MAX_MESSAGES:
        message = f"With its stored items, the input has {num_items} items, and the limit is {limits.MAX_MESSAGES}."
        raise RequestError(message, param="input")
    max_bytes = limits.MAX_BODY_BYTES_WITH_IMAGES
    if num_stored_bytes > max_bytes:
        message = f"The stored items of the input have {num_stored_bytes} bytes, and the limit is {max_bytes}."
        raise RequestError(message, 413, param="input")


def _decode_items(items: list[StoredItem]) -> list[JsonObject]:
    return decode_json(b"[" + b",".join(item.json for item in items) + b"]")


def _encode_response(request: ResponsesRequest, body: JsonObject) -> StoredResponse:
    input_items = [*request.get_history(), *request.get_input_items()]
    return StoredResponse(encode(body), _encode_items(input_items), _encode_items(body["output"]))


def _encode_items(items: list[JsonObject]) -> list[StoredItem]:
    stored_items = []
    for index, item in enumerate(items):
        item_id = item.get("id")
        if not isinstance(item_id, str) or not 0 < len(item_id) <= _MAX_ID_LENGTH:
            # Derived from the content, so that a history that the client resends with each request is stored once.
            item_id = "item_" + sha256(encode((index, item))).hexdigest()[:24]
        stored_items.append(StoredItem(item_id, encode(item | {"id": item_id})))
    return stored_items


def _encode_page(items: list[StoredItem], options: _PageOptions) -> bytes:
    if options.order == "desc":
        items = items[::-1]
    if options.after is not None:
        indices_by_id = {item.id: index for index, item in enumerate(items)}
        if options.after not in indices_by_id:
            raise make_not_found_error("item", options.after, "after")
        items = items[indices_by_id[options.after] + 1 :]
    page = items[: options.limit]
    return encode(
        {
            "object": "list",
            "data": [normalize_item(decode(item.json)) for item in page],
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
            "has_more": len(items) > len(page),
        }
    )
