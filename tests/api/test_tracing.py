"""OpenTelemetry traces, as a collector receives them."""

import pytest

from actors.errors import RequestError
from benchmarks.harness.otlp_collector import (
    PARENT_SPAN_ID,
    TRACE_ID,
    TRACEPARENT,
    read_attributes,
    run_grpc_collector,
    run_http_collector,
)
from tests.api.fake_server import run_server


@pytest.fixture(scope="module", params=[run_http_collector, pytest.param(run_grpc_collector, marks=pytest.mark.slow)])
def collector(request):
    """gRPC's threads would outlive this module, and make later forks unsafe."""
    with request.param() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced_server(smollm_directory, collector):
    api_keys = [{"name": "alice", "key": "hunter2"}]
    with run_server({"m": smollm_directory}, otlp_traces_endpoint=collector.endpoint, api_keys=api_keys) as server:
        server.http.headers["x-api-key"] = "hunter2"
        yield server


@pytest.fixture
def trace_request(traced_server, collector):
    """A function that sends a chat request, and returns the exported spans by name."""

    def send_request(output="ok", traceparent=TRACEPARENT, **fields):
        collector.spans.clear()
        traced_server.engine_clients["m"].set_output(output)
        traced_server.post_chat(headers={"traceparent": traceparent}, **fields)
        traced_server.http.get("/health")  # the event loop has then ended the previous request
        traced_server.app.state.tracer.flush_spans()
        return {span.name: span for span in collector.spans}

    yield send_request
    traced_server.engine_clients["m"].reset()


@pytest.mark.parametrize("stream", [False, True])
def test_trace_continues_caller_with_phase_spans(trace_request, stream):
    messages = [{"role": "user", "content": "private question"}]
    spans = trace_request("private answer text", messages=messages, temperature=0.5, max_tokens=2, stream=stream)
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE_ID}
    assert "private" not in str(spans)
    assert "hunter2" not in str(spans)
    root = spans.pop("chat m")
    assert root.parent_span_id.hex() == PARENT_SPAN_ID
    assert list(spans) == ["queue", "prefill", "decode"]
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    times = [time for span in spans.values() for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    assert times == sorted(times)
    attributes = read_attributes(root)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 2,
        "gen_ai.usage.output_tokens": 2,
        "headrace.key_name": "alice",
    }
    assert {name: attributes[name] for name in expected} == expected
    assert attributes["gen_ai.response.finish_reasons"].values[0].string_value == "length"


def test_trace_marks_server_error(trace_request):
    root = trace_request(["a", RequestError("private", 503, code="model_unavailable")], stream=True)["chat m"]
    assert root.status.code == root.status.STATUS_CODE_ERROR
    assert read_attributes(root)["error.type"] == "model_unavailable"
    assert "private" not in str(root)


def test_trace_follows_sampling_flag_and_ignores_malformed_parent(trace_request):
    assert trace_request(traceparent=TRACEPARENT[:-2] + "00") == {}
    assert trace_request(traceparent="malformed")["chat m"].parent_span_id == b""


def test_trace_of_cache_hit_has_no_phase_spans(traced_server, trace_request):
    traced_server.engine_clients["m"].cache_status = "hit"
    assert list(trace_request()) == ["chat m"]


def test_request_is_not_traced_by_default(server, engine):
    server.post_chat(headers={"traceparent": TRACEPARENT}).raise_for_status()
    assert server.app.state.tracer is None
    assert not engine.request.is_traced
