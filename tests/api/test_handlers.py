"""Request ids, errors, disconnects and timeouts."""

import asyncio
import itertools
import json
import logging
import socket

import anthropic
import openai
import pytest

from actors.errors import RequestError
from benchmarks.harness.polling import wait_until
from serve_app.api import limits
from tests.api.fake_server import USER_MESSAGES, assert_error_response, parse_sse_events
from tests.processing.fake_engine import (
    HANG,
    FakeOutputStream,
)

BODIES_BY_PATH = {
    "/v1/chat/completions": {"messages": USER_MESSAGES},
    "/v1/completions": {"prompt": "hi", "max_tokens": 1000},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": USER_MESSAGES, "max_tokens": 1000},
}


async def call_asgi_app(app, body, send, disconnect):
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        if not messages:
            await disconnect.wait()
        return messages.pop() if messages else {"type": "http.disconnect"}

    await app({"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}, receive, send)


def test_handler_logs_request_id_but_no_text(server, engine, caplog):
    engine.set_output("@answer")
    with caplog.at_level(logging.INFO, "headrace"):
        response = server.post_chat(messages=[{"role": "user", "content": "@question"}])
        wait_until(lambda: response.headers["x-request-id"] in caplog.text)
    assert "@" not in caplog.text


def test_handler_generates_request_id_despite_client_header(server, engine):
    assert server.post_chat().headers["x-request-id"] == engine.request.request_id
    server.post_chat(headers={"x-request-id": "client-id"})
    assert engine.request.request_id != "client-id"


@pytest.mark.parametrize("stream", [False, True])
def test_handler_returns_http_error_before_first_token(server, engine, stream):
    assert assert_error_response(server.post_chat(stream=stream, model="other"), 404)["code"] == "model_not_found"
    response = server.post_completion(stream=stream, max_tokens=5000)
    assert assert_error_response(response)["code"] == "context_length_exceeded"
    engine.compile_error = RequestError("Bad schema.")
    response = server.post_chat(stream=stream, guided_json={"type": "int"})
    assert assert_error_response(response)["message"] == "Bad schema."
    engine.set_output([RequestError("The queue is full.", 429, retry_after=3)])
    response = server.post_chat(stream=stream)
    assert assert_error_response(response, 429)["type"] == "rate_limit_error"
    assert response.headers["retry-after"] == "3"
    assert engine.output_stream.closed.is_set()


@pytest.mark.parametrize("error", [RequestError("The engine died.", 503), KeyError("private")])
def test_stream_error_raises_in_chat_sdk(server, engine, error):
    engine.set_output(["a", "b", "c", error])
    deltas = []
    with pytest.raises(openai.APIError) as raised:
        for chunk in server.openai.chat.completions.create(model="small", messages=USER_MESSAGES, stream=True):
            deltas.append((chunk.choices[0].delta.content, chunk.choices[0].finish_reason))
    assert deltas == [("", None), ("a", None), ("b", None), ("c", None)]
    assert raised.value.body.keys() == {"message", "type", "param", "code"}
    assert "private" not in raised.value.message
    assert engine.output_stream.closed.is_set()
    assert assert_error_response(server.post_chat(), getattr(error, "status", 500))["type"] == "server_error"


def test_stream_error_raises_in_responses_and_messages_sdks(server, engine):
    engine.set_output(["a", RequestError("Unavailable.", 503)])
    with pytest.raises(anthropic.APIStatusError, match="Unavailable"):
        list(server.anthropic.messages.create(model="small", messages=USER_MESSAGES, max_tokens=9, stream=True))
    with pytest.raises(openai.APIError, match="Unavailable"):
        list(server.openai.responses.create(model="small", input="hi", stream=True))


@pytest.mark.parametrize("path", BODIES_BY_PATH)
def test_socket_close_aborts_request(server, engine, path):
    engine.set_output(["a", HANG])
    with server.http.stream("POST", path, json={**BODIES_BY_PATH[path], "stream": True}) as response:
        lines = response.iter_lines()
        assert next(lines)
        assert not engine.output_stream.closed.is_set()
    wait_until(engine.output_stream.closed.is_set)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("output", [[HANG], ["a", HANG]])
@pytest.mark.parametrize("cancel", [False, True])
def test_disconnect_or_cancellation_aborts_request_and_leaks_no_task(server, engine, stream, output, cancel):
    async def run_scenario():
        disconnect = asyncio.Event()
        task = asyncio.create_task(
            call_asgi_app(server.app, {"messages": USER_MESSAGES, "stream": stream}, asyncio.Queue().put, disconnect)
        )
        for _ in range(20):
            await asyncio.sleep(0)
        assert not engine.output_stream.closed.is_set()
        if cancel:
            task.cancel()
        else:
            disconnect.set()
        await asyncio.wait([task])
        await asyncio.sleep(0)
        if cancel:
            assert task.cancelled()
        else:
            assert task.exception() is None
        assert len(asyncio.all_tasks()) == 1

    engine.set_output(output)
    asyncio.run(run_scenario())
    assert engine.output_stream.closed.is_set()


def test_idle_timeout_applies_only_to_blocked_client(server, engine, monkeypatch):
    async def send_blocking(message):
        if message["type"] == "http.response.body":
            await asyncio.Future()

    async def run_scenario():
        body = {"messages": USER_MESSAGES, "stream": True}
        waiting_task = asyncio.create_task(call_asgi_app(server.app, body, asyncio.Queue().put, asyncio.Event()))
        for _ in range(3):
            await call_asgi_app(server.app, body, send_blocking, asyncio.Event())
        assert not waiting_task.done()
        closed_flags = sorted(output_stream.closed.is_set() for output_stream in engine.output_streams)
        assert closed_flags == [False, True, True, True]

    monkeypatch.setattr(limits, "CLIENT_IDLE_TIMEOUT_S", 0.01)
    engine.set_output(["a", HANG])
    asyncio.run(run_scenario())


def test_idle_timeout_spares_slow_reader_of_large_response(server, engine, monkeypatch):
    chunks = []

    async def send_slowly(message):
        chunks.append(message.get("body", b""))
        await asyncio.sleep(len(chunks[-1]) / 1e6)

    monkeypatch.setattr(limits, "CLIENT_IDLE_TIMEOUT_S", 0.25)
    engine.set_output([100] * 500)
    body = {"messages": USER_MESSAGES, "logprobs": True, "top_logprobs": 20, "n": 6}
    asyncio.run(call_asgi_app(server.app, body, send_slowly, asyncio.Event()))
    assert sum(map(len, chunks)) > 750_000  # as one write, it would take three timeouts
    assert max(map(len, chunks)) <= 2**16
    assert len(json.loads(b"".join(chunks))["choices"]) == 6


def test_incomplete_body_gets_408(server, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_IDLE_TIMEOUT_S", 0.05)
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 7\r\n\r\n{}")
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 408")
    assert json.loads(body)["error"]["code"] == "client_timeout"


def delay_read(monkeypatch, read_index):
    """Make the engine silent for 0.3 s before one of its outputs."""
    read = FakeOutputStream.read
    read_indices = itertools.count()

    async def read_after_delay(stream):
        if next(read_indices) == read_index:
            await asyncio.sleep(0.3)
        return await read(stream)

    monkeypatch.setattr(limits, "KEEP_ALIVE_INTERVAL_S", 0.02)
    monkeypatch.setattr(FakeOutputStream, "read", read_after_delay)


@pytest.mark.parametrize("path", BODIES_BY_PATH)
@pytest.mark.parametrize("read_index", [0, 1])
def test_silent_stream_gets_keep_alive_comments(server, engine, monkeypatch, path, read_index):
    engine.set_output(["a", "b"])
    expected_events = parse_sse_events(server.post(path, stream=True, **BODIES_BY_PATH[path]))
    delay_read(monkeypatch, read_index)
    response = server.post(path, stream=True, **BODIES_BY_PATH[path])
    assert ": keep-alive" in response.text.split("\n\n")
    assert [event.get("type") for event in parse_sse_events(response)] == [
        event.get("type") for event in expected_events
    ]


def test_error_after_keep_alive_comment_raises_in_sdk(server, engine, monkeypatch):
    engine.set_output([RequestError("Unavailable.", 503)])
    delay_read(monkeypatch, 0)
    stream = server.openai.responses.create(model="small", input="hi", stream=True)
    with pytest.raises(openai.APIError, match="Unavailable"):
        list(stream)
