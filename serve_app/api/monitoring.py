"""Reports each HTTP request when it ends: one log line, the request metrics and a trace."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.common.logging import logger
from actors.metrics.definitions import RequestMetrics
from serve_app.api.asgi import HttpConnection
from serve_app.api.request_record import RECORD_KEY, EngineTrace, RequestRecord

if TYPE_CHECKING:
    from serve_app.api.tracing import RequestTracer

UNKNOWN_ROUTE = "unknown"
_PROBE_ROUTES = ("/health", "/metrics")  # polled, so they are reported only if their key is rejected
_MAX_LOG_VALUE_CHARS = 200
_is_plain_value = re.compile(r"[\w./:@{}\[\]-]+", re.ASCII).fullmatch


class MonitoringMiddleware:
    """Creates the request's `RequestRecord`, which the inner layers fill in."""

    def __init__(
        self, app: ASGIApp, routes: Sequence[Route], metrics: RequestMetrics, tracer: "RequestTracer | None"
    ) -> None:
        self._app = app
        self._routes = routes
        self._metrics = metrics
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = RequestRecord(UNKNOWN_ROUTE, engine_trace=EngineTrace() if self._tracer else None)
        scope[RECORD_KEY] = record
        connection = HttpConnection(scope, receive, send)
        record.route = self._match_route(connection.path)

        async def send_and_record_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        except asyncio.CancelledError:  # Serve cancels the request of a client that disconnects
            record.set_disconnected()
            raise
        except Exception as error:
            record.set_error(connection.to_request_error(error))
            raise
        finally:
            if record.route not in _PROBE_ROUTES or record.status == 401:
                self._report_request(connection, scope["method"])

    def _match_route(self, path: str) -> str:
        return next((route.path_format for route in self._routes if route.path_regex.match(path)), UNKNOWN_ROUTE)

    def _report_request(self, connection: HttpConnection, method: str) -> None:
        record = connection.record
        latency_s = time.monotonic() - record.start_time
        level = logging.WARNING if record.status >= 500 else logging.INFO
        logger.log(level, "%s: %s", connection, _format_log_fields(record, method, latency_s))
        self._metrics.record_request(record.model_name, record.key_name, record.route, record.status, latency_s)
        if record.num_prompt_tokens:
            self._metrics.record_usage(
                record.model_name,
                record.key_name,
                record.num_prompt_tokens,
                record.num_cached_tokens,
                record.num_output_tokens,
            )
        if self._tracer:
            self._tracer.export_request(connection, method)


def _format_log_fields(record: RequestRecord, method: str, latency_s: float) -> str:
    """Return the non-empty fields in logfmt."""
    fields = {
        "method": method,
        "route": record.route,
        "model": record.model_name,
        "adapter": record.adapter_name,
        "key": record.key_name,
        "status": record.status,
        "reason": record.reason or ",".join(sorted(set(record.finish_reasons))),
        "param": record.param,
        "latency_s": f"{latency_s:.3f}",
        "prompt_tokens": record.num_prompt_tokens,
        "cached_tokens": record.num_cached_tokens,
        "output_tokens": record.num_output_tokens,
        "cache": record.cache_status,
    }
    return " ".join(f"{name}={_quote_value(str(value))}" for name, value in fields.items() if value)


def _quote_value(value: str) -> str:
    value = value[:_MAX_LOG_VALUE_CHARS]
    return value if _is_plain_value(value) else json.dumps(value)
