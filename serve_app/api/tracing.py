"""Exports OpenTelemetry traces over OTLP. A request's spans are built when it ends, from its `RequestRecord`."""

import os
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from serve_app.api.asgi import HttpConnection
from serve_app.api.request_record import RequestRecord

_HTTP_TRACES_PATH = "/v1/traces"
_OPERATIONS_BY_ROUTE = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), "rerank"),
    **dict.fromkeys(("/score", "/v1/score"), "score"),
    "/classify": "classify",
}


class RequestTracer:
    def __init__(self, endpoint: str) -> None:
        # Not the global provider, which Ray may use. OTEL_SERVICE_NAME overrides the default name.
        resource = Resource.create({SERVICE_NAME: "headrace"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_create_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("headrace")
        self._propagator = TraceContextTextMapPropagator()

    def export_request(self, connection: HttpConnection, method: str) -> None:
        """Queue the spans for the exporter's thread, which drops them if the collector is unavailable."""
        record = connection.record
        end_time = time.monotonic()
        clock_offset_s = time.time() - end_time

        def to_unix_ns(monotonic_time: float) -> int:
            return int((monotonic_time + clock_offset_s) * 1e9)

        headers = {name: connection.get_header(name.encode()) for name in ("traceparent", "tracestate")}
        operation = _OPERATIONS_BY_ROUTE.get(record.route)
        span = self._tracer.start_span(
            f"{operation} {record.model_name}" if operation and record.model_name else f"{method} {record.route}",
            self._propagator.extract(headers, Context()),
            SpanKind.SERVER,
            start_time=to_unix_ns(record.start_time),
        )
        if not span.is_recording():
            return
        phases = _list_phases(record)
        attributes = _build_http_attributes(record, method)
        if operation:
            attributes |= _build_gen_ai_attributes(record, operation, phases, end_time)
        span.set_attributes({name: value for name, value in attributes.items() if value not in (None, "", [])})
        if record.status >= 500:
            span.set_status(StatusCode.ERROR)
        context = set_span_in_context(span, Context())
        for name, (phase_start_time, phase_end_time) in phases.items():
            phase_span = self._tracer.start_span(name, context, start_time=to_unix_ns(phase_start_time))
            phase_span.end(to_unix_ns(phase_end_time))
        span.end(to_unix_ns(end_time))

    def flush_spans(self) -> None:
        """Block until the queued spans have been exported, or the export has timed out."""
        self._provider.force_flush()


def _create_exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, the default protocol is gRPC, except for a URL with OTLP's HTTP path."""
    path = urlsplit(endpoint).path
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "http/protobuf" or path.endswith(_HTTP_TRACES_PATH):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpSpanExporter

        return HttpSpanExporter(endpoint if path.strip("/") else endpoint.rstrip("/") + _HTTP_TRACES_PATH)
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcSpanExporter

    return GrpcSpanExporter(endpoint)


def _list_phases(record: RequestRecord) -> dict[str, tuple[float, float]]:
    """Return the start and end time of each phase. The engine reports only a duration, as its clock may differ."""
    trace = record.engine_trace
    if not trace or trace.submit_time is None or trace.close_time is None or record.cache_status == "hit":
        return {}
    if trace.first_output_time is None:
        return {"queue": (trace.submit_time, trace.close_time)}
    prefill_start_time = max(trace.submit_time, trace.first_output_time - trace.prefill_time_s)
    phases = {"queue": (trace.submit_time, prefill_start_time)}
    if record.num_output_tokens:
        phases["prefill"] = (prefill_start_time, trace.first_output_time)
        phases["decode"] = (trace.first_output_time, trace.close_time)
    else:
        phases["prefill"] = (prefill_start_time, trace.close_time)
    return phases


def _build_http_attributes(record: RequestRecord, method: str) -> dict[str, Any]:
    return {
        "http.request.method": method,
        "http.route": record.route,
        "http.response.status_code": record.status,
        "error.type": record.reason,
        "headrace.request_id": record.request_id,
        "headrace.key_name": record.key_name,
        "headrace.response_cache": record.cache_status,
    }


def _build_gen_ai_attributes(
    record: RequestRecord, operation: str, phases: dict[str, tuple[float, float]], end_time: float
) -> dict[str, Any]:
    """OpenTelemetry's GenAI conventions, and vLLM's `gen_ai.latency` attributes."""
    trace = record.engine_trace
    assert trace
    attributes = trace.attributes | {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "headrace",
        "gen_ai.request.model": record.adapter_name or record.model_name,
        "gen_ai.response.model": record.adapter_name or record.model_name,
        "gen_ai.response.finish_reasons": record.finish_reasons,
        "gen_ai.usage.input_tokens": record.num_prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.num_cached_tokens,
        "gen_ai.usage.output_tokens": record.num_output_tokens,
        "gen_ai.latency.e2e": end_time - record.start_time,
    }
    if trace.first_output_time is not None:
        attributes["gen_ai.latency.time_to_first_token"] = trace.first_output_time - record.start_time
    if "queue" in phases:
        queue_start_time, queue_end_time = phases["queue"]
        attributes["gen_ai.latency.time_in_queue"] = queue_end_time - queue_start_time
    return attributes
