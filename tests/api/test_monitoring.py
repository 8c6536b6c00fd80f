"""The log line and the metrics of each request, and draining."""

import asyncio
import logging
import shlex

import pytest
from prometheus_client import generate_latest

from actors.errors import RequestError
from benchmarks.harness.polling import wait_until
from tests.api.fake_server import USER_MESSAGES, assert_error_response, run_server
from tests.processing.fake_engine import HANG


@pytest.fixture(scope="module")
def shared_server(smollm_directory):
    with run_server({"small": smollm_directory}, api_keys=[{"name": "Team A", "key": "hunter2"}]) as server:
        server.http.headers["x-api-key"] = "hunter2"
        yield server


@pytest.fixture
def read_log_fields(caplog):
    """A function that returns the fields of a response's log line."""

    def read_fields(response):
        request_id = response.headers["x-request-id"]
        (line,) = wait_until(lambda: [message for message in caplog.messages if request_id in message])
        assert "hunter2" not in line
        fields = dict(field.split("=", 1) for field in shlex.split(line.partition(": ")[2]))
        assert float(fields.pop("latency_s")) >= 0
        return fields

    caplog.set_level(logging.INFO, "headrace")
    return read_fields


def test_success_is_logged_and_counted(server, engine, read_log_fields):
    engine.set_output([100, 101, 102])
    engine.num_cached_tokens = 4
    assert read_log_fields(server.post_completion(prompt=[100] * 5, max_tokens=2)) == {
        "method": "POST",
        "route": "/v1/completions",
        "model": "small",
        "key": "Team A",
        "status": "200",
        "reason": "length",
        "prompt_tokens": "5",
        "cached_tokens": "4",
        "output_tokens": "2",
        "cache": "miss",
    }
    server.http.get("/health")  # the event loop has then recorded the previous request
    get_sample = server.metrics_registry.get_sample_value
    labels = {"model_name": "small", "key_name": "Team A"}
    assert get_sample("headrace:requests_total", labels | {"route": "/v1/completions", "status": "200"}) == 1
    for token_type, expected_count in {"prompt": 5, "cached": 4, "output": 2}.items():
        assert get_sample("headrace:usage_tokens_total", labels | {"type": token_type}) == expected_count


def test_rejection_is_logged_with_reason(server, read_log_fields):
    fields = read_log_fields(server.post_chat(messages=[{"role": "user", "content": "hi " * 3000}]))
    expected = {"model": "small", "key": "Team A", "status": "400", "reason": "context_length_exceeded"}
    assert expected.items() <= fields.items()
    assert read_log_fields(server.post_chat(temperature=-1))["param"] == "temperature"
    fields = read_log_fields(server.post_chat(headers={"x-api-key": "hunter22"}))
    assert {"key": "anonymous", "status": "401", "reason": "invalid_api_key"}.items() <= fields.items()


def test_stream_error_and_disconnect_are_logged(server, engine, read_log_fields):
    engine.set_output(["a", RequestError("Unavailable.", 503)])
    fields = read_log_fields(server.post_chat(stream=True))
    assert {"status": "503", "output_tokens": "1"}.items() <= fields.items()
    engine.set_output(["a", HANG])
    with server.http.stream(
        "POST", "/v1/chat/completions", json={"messages": USER_MESSAGES, "stream": True}
    ) as response:
        pass
    fields = read_log_fields(response)
    assert {"status": "499", "reason": "client_disconnected", "output_tokens": "1"}.items() <= fields.items()


def test_metric_labels_exclude_client_text(server, read_log_fields):
    assert read_log_fields(server.http.get("/client-text"))["route"] == "unknown"
    assert read_log_fields(server.http.get("/v1/models/client-text"))["route"] == "/v1/models/{name}"
    assert "model" not in read_log_fields(server.post_chat(model="client-text"))
    metrics_text = generate_latest(server.metrics_registry).decode()
    assert 'status="404"' in metrics_text
    assert "client-text" not in metrics_text
    assert "hunter2" not in metrics_text


def test_drain_rejects_new_requests_and_counts_open_ones(server, engine, monkeypatch):
    drain_state = server.app.state.drain
    monkeypatch.setattr(drain_state, "is_draining", False)  # restores it afterwards
    engine.set_output(["a", HANG])
    with server.http.stream("POST", "/v1/chat/completions", json={"messages": USER_MESSAGES, "stream": True}):
        asyncio.run(drain_state.drain_requests(timeout_s=0.01))
        assert drain_state.num_open_requests == 1
        assert "shutting down" in assert_error_response(server.post_chat(), 503)["message"]
        health = server.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "draining")
    asyncio.run(drain_state.drain_requests(timeout_s=60))
    assert drain_state.num_open_requests == 0
