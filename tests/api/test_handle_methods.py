"""The handle's methods on the real HTTP app and a fake engine. tests/cluster/test_examples.py calls them over Ray."""

import asyncio
import pickle
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

from actors.errors import make_unavailable_error
from actors.settings import Settings
from headrace import APIError, InvalidRequestError
from serve_app import handle_methods
from serve_app.api.routes import build_api
from tests.api.fake_server import USER_MESSAGES
from tests.processing.fake_engine import HANG, FakeEngineClient


class Prompt(pydantic.BaseModel):
    prompt: str
    max_tokens: int | None = None


@pytest.fixture(scope="module")
def engine(smollm_directory):
    return FakeEngineClient(smollm_directory)


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def methods(smollm_directory, engine, runner):
    settings = Settings(models=[{"model": str(smollm_directory), "served_model_name": "model"}], api_keys=["secret"])
    methods = handle_methods.HandleMethods()
    methods._api = build_api(settings, {"model": engine})
    lifespan = methods._api.router.lifespan_context(methods._api)
    runner.run(lifespan.__aenter__())
    yield methods
    runner.run(lifespan.__aexit__(None, None, None))


@pytest.fixture
def collect_stream(runner, monkeypatch):
    async def collect_items(call):
        return [item async for item in await call]

    monkeypatch.setattr(handle_methods, "is_streaming_handle_call", lambda: True)
    return lambda call: runner.run(collect_items(call))


@pytest.mark.parametrize("body", [{"prompt": "hi"}, Prompt(prompt="hi"), {"prompt": np.array([5]), "n": np.int64(1)}])
def test_unary_call_returns_response_body(methods, engine, runner, body):
    engine.set_output("one two")
    assert runner.run(methods.completions(body))["choices"][0]["text"] == "one two"


def test_detokenize_inverts_tokenize(methods, runner):
    token_ids = runner.run(methods.tokenize({"prompt": "one two"}))["tokens"]
    assert runner.run(methods.detokenize({"tokens": token_ids}))["prompt"] == "one two"


def test_unary_call_joins_large_response(methods, engine, runner):
    engine.set_output("one " * 500)
    response = runner.run(methods.chat({"messages": USER_MESSAGES, "logprobs": True, "top_logprobs": 5}))
    assert len(response["choices"][0]["logprobs"]["content"]) > 500


def test_streaming_call_yields_chunks_or_one_response(methods, engine, collect_stream):
    engine.set_output("one two three")
    chunks = collect_stream(methods.chat({"messages": USER_MESSAGES, "stream": True}))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "one two three"
    (response,) = collect_stream(methods.chat({"messages": USER_MESSAGES}))
    assert response["choices"][0]["message"]["content"] == "one two three"


def test_streams_pause_after_each_write_in_proportion_to_their_number(methods, engine, runner, monkeypatch):
    async def read_stream():
        return [chunk async for chunk in await methods.completions({"prompt": "hi", "stream": True})]

    async def read_streams(num_streams):
        return await asyncio.gather(*(read_stream() for _ in range(num_streams)))

    def record_interval():
        intervals_s.append(get_interval_s())
        return 0

    get_interval_s = methods._get_chunk_interval_s
    monkeypatch.setattr(methods, "_get_chunk_interval_s", record_interval)
    monkeypatch.setattr(handle_methods, "is_streaming_handle_call", lambda: True)
    engine.set_output("one two three")
    for num_streams, expected_interval_s in [(30, 0.05), (4, 0.008), (1, 0.002)]:
        intervals_s = []
        runner.run(read_streams(num_streams))
        assert max(intervals_s) == expected_interval_s


def test_streaming_call_raises_error_event(methods, engine, collect_stream):
    engine.set_output(["one two", make_unavailable_error("The replica failed.")])
    with pytest.raises(APIError, match="The replica failed") as raised:
        collect_stream(methods.completions({"prompt": "hi", "stream": True}))
    assert not isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("fields", "param"), [({"top_p": 2}, "top_p"), ({"stream": True}, "stream"), ({"stop": object()}, None)]
)
def test_invalid_call_raises_picklable_value_error(methods, runner, fields, param):
    with pytest.raises(InvalidRequestError) as raised:
        runner.run(methods.completions({"prompt": "hi", **fields}))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.status, error.param) == (400, param)


def test_key_is_checked_only_if_headers_are_passed(methods, engine, runner):
    engine.set_output("ok")
    tenants = []
    for headers in (None, {"Authorization": "Bearer secret"}):
        runner.run(methods.completions({"prompt": "hi"}, headers))
        tenants.append(engine.request.tenant)
    assert tenants[0] != tenants[1]
    for headers in ({}, {"authorization": "Bearer wrong"}, SimpleNamespace(headers={})):
        with pytest.raises(APIError) as raised:
            runner.run(methods.completions({"prompt": "hi"}, headers))
        assert raised.value.status == 401


def test_cancelled_call_closes_engine_stream(methods, engine, runner):
    async def cancel_call():
        task = asyncio.create_task(methods.completions({"prompt": "hi"}))
        while not engine.output_stream:
            await asyncio.sleep(0.001)
        task.cancel()
        return await asyncio.to_thread(engine.output_stream.closed.wait, 30)

    engine.reset()
    engine.set_output(["one", HANG])
    assert runner.run(cancel_call())
