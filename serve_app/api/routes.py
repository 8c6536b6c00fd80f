"""Builds the HTTP app: its routes, middleware and exception handlers."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from actors.common.api_keys import add_environment_keys
from actors.errors import RequestError
from actors.metrics.definitions import RequestMetrics
from actors.settings import Settings
from actors.stored_responses import ResponseStorage, StoredResponses
from serve_app.api import playground
from serve_app.api.anthropic.messages import CountTokensRequest, MessagesRequest
from serve_app.api.anthropic.models import format_anthropic_model, format_anthropic_model_list
from serve_app.api.asgi import RAW_SEND_KEY, HttpConnection
from serve_app.api.auth import AuthenticationMiddleware
from serve_app.api.drain import DrainMiddleware, DrainState
from serve_app.api.handlers import GenerationHandler, PoolingHandler, TokenizerHandler
from serve_app.api.health import get_health
from serve_app.api.monitoring import MonitoringMiddleware
from serve_app.api.openai.chat import ChatRequest
from serve_app.api.openai.completions import CompletionRequest
from serve_app.api.openai.responses import ResponsesRequest
from serve_app.api.openai.stored_responses import ResponsesHandler, build_stored_response_routes
from serve_app.api.openai.tokenize import DetokenizeRequest, TokenizeRequest
from serve_app.api.openapi import build_metadata_routes
from serve_app.api.origins import OriginMiddleware
from serve_app.api.pooling.base import PoolingRequest
from serve_app.api.pooling.embeddings import EmbeddingRequest
from serve_app.api.pooling.scoring import ClassifyRequest, RerankRequest, ScoreRequest
from serve_app.api.rate_limits import LocalRateLimiterClient, RateLimiterClient
from serve_app.api.requests import GenerationRequest, TokenizerRequest
from serve_app.api.serializer import JsonObject
from serve_app.engine_client import EngineClient, ModelState
from serve_app.processing.model_lookup import ServedAdapter, find_model, list_served_models
from serve_app.processing.served_model import ServedModel

if TYPE_CHECKING:
    from serve_app.api.tracing import RequestTracer

_GENERATION_ROUTES: dict[str, type[GenerationRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}
_POOLING_ROUTES: dict[str, type[PoolingRequest]] = {
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankRequest),
    **dict.fromkeys(("/score", "/v1/score"), ScoreRequest),
    "/classify": ClassifyRequest,
}
_TOKENIZER_ROUTES: dict[str, type[TokenizerRequest]] = {
    "/v1/messages/count_tokens": CountTokensRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}


class _RawSendApp(Starlette):
    """Stores the server's `send` in the scope before any middleware wraps it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[RAW_SEND_KEY] = send
        await super().__call__(scope, receive, send)


def build_api(
    settings: Settings,
    engine_clients: dict[str, EngineClient],
    render_metrics: Callable[[], Awaitable[bytes]] | None = None,
    *,
    metrics_registry: CollectorRegistry | None = None,
    rate_limiter: RateLimiterClient | None = None,
    response_storage: ResponseStorage | None = None,  # by default, in this process
    on_startup: Callable[[list[ServedModel]], Awaitable[None]] | None = None,  # awaited while the tokenizers load
) -> Starlette:
    """`engine_clients` is keyed by served model name. The app's `state` has its `drain` state and its `tracer`."""
    models = {model.name: ServedModel(model, engine_clients[model.name]) for model in settings.models}
    created = int(time.time())
    drain_state = DrainState()
    tracer = _create_tracer(settings)
    storage = None
    if settings.stored_responses.enabled:
        storage = response_storage or StoredResponses(settings.stored_responses)

    @asynccontextmanager
    async def load_models(app: Starlette) -> AsyncIterator[None]:
        for model in models.values():
            model.start_loading()
        if on_startup:
            await on_startup(list(models.values()))
        yield
        if tracer:
            await asyncio.to_thread(tracer.flush_spans)

    async def list_models(request: Request) -> JSONResponse:
        served_models = list_served_models(models).items()
        model_cards = [await _build_model_card(model, created) | {"id": name} for name, model in served_models]
        if "anthropic-version" in request.headers:
            return JSONResponse(format_anthropic_model_list(model_cards))
        return JSONResponse({"object": "list", "data": model_cards})

    async def get_model(request: Request) -> JSONResponse:
        model = find_model(models, request.path_params["name"])
        if isinstance(model, ServedAdapter):
            await model.base.adapters.resolve_adapter(model.name)  # raises if it does not exist
        model_card = await _build_model_card(model, created) | {"id": request.path_params["name"] or model.name}
        return JSONResponse(
            format_anthropic_model(model_card) if "anthropic-version" in request.headers else model_card
        )

    async def get_metrics(request: Request) -> Response:
        return Response(await render_metrics() if render_metrics else b"", media_type="text/plain; version=0.0.4")

    # Keys that are set only in this replica's environment apply too.
    api_keys = add_environment_keys(settings.api_keys)
    exception_handlers: Any = {HTTPException: _handle_error, RequestError: _handle_error}
    routes = [
        *_build_post_routes(models, rate_limiter or LocalRateLimiterClient(), storage),
        *build_stored_response_routes(storage),
        *build_metadata_routes(_GENERATION_ROUTES | _POOLING_ROUTES | _TOKENIZER_ROUTES),
        Route("/", playground.get_page),
        Route("/health", partial(get_health, models, drain_state)),
        Route("/metrics", get_metrics),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
    ]
    app = _RawSendApp(
        routes=routes,
        middleware=[
            Middleware(MonitoringMiddleware, routes, RequestMetrics(metrics_registry or CollectorRegistry()), tracer),
            # Before authentication: a CORS preflight carries no key, and a 401 needs CORS headers to be readable.
            Middleware(OriginMiddleware, settings.allowed_origins, has_api_keys=bool(api_keys)),
            Middleware(AuthenticationMiddleware, api_keys),
            Middleware(DrainMiddleware, drain_state),
        ],
        exception_handlers=exception_handlers,
        lifespan=load_models,
    )
    app.state.drain = drain_state
    app.state.tracer = tracer
    return app


def _create_tracer(settings: Settings) -> "RequestTracer | None":
    if not settings.otlp_traces_endpoint:
        return None
    from serve_app.api.tracing import RequestTracer  # imports OpenTelemetry's SDK

    return RequestTracer(settings.otlp_traces_endpoint)


def _build_post_routes(
    models: dict[str, ServedModel], rate_limiter: RateLimiterClient, storage: ResponseStorage | None
) -> list[Route]:
    handlers: dict[str, ASGIApp] = {}
    for path, generation_request_type in _GENERATION_ROUTES.items():
        handlers[path] = GenerationHandler(models, generation_request_type, rate_limiter)
    handlers["/v1/responses"] = ResponsesHandler(models, rate_limiter, storage)
    for path, pooling_request_type in _POOLING_ROUTES.items():
        handlers[path] = PoolingHandler(models, pooling_request_type, rate_limiter)
    for path, tokenizer_request_type in _TOKENIZER_ROUTES.items():
        handlers[path] = TokenizerHandler(models, tokenizer_request_type, rate_limiter)
    return [Route(path, handler, methods=["POST"]) for path, handler in handlers.items()]


async def _build_model_card(model: ServedModel | ServedAdapter, created: int) -> JsonObject:
    if isinstance(model, ServedAdapter):
        return await _build_model_card(model.base, created) | {"id": model.name, "parent": model.base.name}
    model_card = {"id": model.name, "object": "model", "created": created, "owned_by": "headrace"}
    if model.task in ("embed", "classify"):
        model_card["task"] = model.task
    # `get_model_info` would start a replica of a model that is scaled to zero.
    if model.get_status().state is ModelState.READY and not model.can_scale_to_zero:
        with suppress(RequestError):
            model_card["max_model_len"] = (await model.engine_client.get_model_info()).max_model_len
    return model_card


async def _handle_error(request: Request, error: HTTPException | RequestError) -> ASGIApp:
    headers = []
    if isinstance(error, HTTPException):
        headers = [(name.lower().encode(), value.encode()) for name, value in (error.headers or {}).items()]
        path = request.scope["path"]
        message = f"{error.detail}: {request.method} {path[:200]}."
        if f"/v1{path}" in (*_GENERATION_ROUTES, *_POOLING_ROUTES, *_TOKENIZER_ROUTES, "/v1/models"):
            message += " Add /v1 to the base URL."
        error = RequestError(message, error.status_code)

    async def send_response(scope: Scope, receive: Receive, send: Send) -> None:
        await HttpConnection(scope, receive, send).send_error(error, headers)

    return send_response
