"""Named API keys and their limits."""

import openai
import pytest

from actors.common.api_keys import KeyLimits
from actors.errors import RequestError
from actors.settings import Settings
from benchmarks.harness.polling import wait_until
from serve_app.api.rate_limits import format_duration
from tests.api.fake_server import USER_MESSAGES, assert_error_response, parse_sse_events, run_server
from tests.api.test_handlers import delay_read
from tests.processing.fake_engine import HANG

API_KEYS = [
    {"name": "requests", "key": "old-secret, new-secret", "requests_per_minute": 2},
    {"name": "tokens", "key": "tokens-secret", "tokens_per_minute": 20},
    {"name": "refund", "key": "refund-secret", "tokens_per_minute": 20},
    {"name": "concurrency", "key": "concurrency-secret", "max_concurrent_requests": 1},
    "unlimited-secret",
]


@pytest.fixture(scope="module")
def shared_server(smollm_directory):
    with run_server({"small": smollm_directory}, api_keys=API_KEYS) as server:
        yield server


def post_with_key(server, key, **fields):
    return server.post_completion(headers={"x-api-key": key}, **fields)


def test_request_limit_is_shared_by_keys_of_one_name(server):
    responses = [post_with_key(server, key, stream=True) for key in ("old-secret", "new-secret")]
    assert [response.headers["x-ratelimit-remaining-requests"] for response in responses] == ["1", "0"]
    assert responses[0].headers["x-ratelimit-limit-requests"] == "2"
    assert responses[0].headers["x-ratelimit-reset-requests"] == "30s"
    with pytest.raises(openai.RateLimitError, match="'requests' has reached requests_per_minute=2") as raised:
        server.openai.with_options(api_key="old-secret").responses.create(model="small", input="hi")
    assert raised.value.code == "rate_limit_exceeded"
    assert 20 < int(raised.value.response.headers["retry-after"]) <= 30
    assert raised.value.response.headers["x-ratelimit-remaining-requests"] == "0"
    assert "x-ratelimit-limit-requests" not in post_with_key(server, "unlimited-secret").raise_for_status().headers


def test_token_limit_counts_prompt_and_output(server, engine):
    response = post_with_key(server, "tokens-secret", prompt=[100] * 21)
    assert "The prompt has 21 tokens" in assert_error_response(response, 429)["message"]
    assert response.headers["x-should-retry"] == "false"
    assert engine.request is None
    engine.set_output([100] * 100)
    response = post_with_key(server, "tokens-secret", prompt=[100] * 5, max_tokens=35)
    assert response.headers["x-ratelimit-remaining-tokens"] == "15"
    response = post_with_key(server, "tokens-secret")
    assert "tokens_per_minute=20" in assert_error_response(response, 429)["message"]
    assert 50 < int(response.headers["retry-after"]) <= 63


def test_token_limit_refunds_request_that_failed_without_output(server, engine, monkeypatch):
    engine.set_output([RequestError("Unavailable.", 503)])
    delay_read(monkeypatch, 0)
    assert "error" in parse_sse_events(post_with_key(server, "refund-secret", prompt=[100] * 20, stream=True))[-1]
    assert [post_with_key(server, "refund-secret", prompt=[100] * 20).status_code for _ in range(2)] == [503, 503]


def test_concurrency_limit_is_released_by_disconnect(server, engine):
    engine.set_output(["a", HANG])
    body = {"messages": USER_MESSAGES, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body, headers={"x-api-key": "concurrency-secret"}):
        response = post_with_key(server, "concurrency-secret")
        assert "max_concurrent_requests=1" in assert_error_response(response, 429)["message"]
    wait_until(engine.output_stream.closed.is_set)
    engine.set_output("ok")
    assert [post_with_key(server, "concurrency-secret").status_code for _ in range(3)] == [200] * 3


@pytest.mark.parametrize(
    ("duration_s", "expected"), [(0, "0s"), (0.0191, "20ms"), (1.5, "1.5s"), (59.9999, "1m0s"), (372.25, "6m12.25s")]
)
def test_format_duration_uses_go_notation(duration_s, expected):
    assert format_duration(duration_s) == expected


def test_named_key_keeps_limits_when_also_in_environment(monkeypatch):
    monkeypatch.setenv("HEADRACE_API_KEYS", "hunter2")
    named_key = {"name": "alice", "key": "hunter2", "requests-per-minute": "1_000"}
    settings = Settings(models=[{"model": "m"}], api_keys=[named_key, "hunter2"])
    assert [(key.name, key.limits) for key in settings.api_keys] == [("alice", KeyLimits(requests_per_minute=1000))]
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    ("api_keys", "message"),
    [
        ([{"hunter2": "alice"}], "needs `name` and `key`"),
        ([{"name": "a", "key": "hunter2", "rpm": 1}], "only other fields are requests_per_minute"),
        ([{"name": "a", "key": ""}], "not empty"),
        ([{"name": "a\nb", "key": "hunter2"}], "1 to 64 letters"),
        ([{"name": "anonymous", "key": "hunter2"}], "must not be"),
        ([{"name": "hunter2", "key": "hunter2"}], "must differ"),
        ([{"name": "a", "key": "hunter2", "tokens_per_minute": 0}], "positive integer"),
        ([{"name": "a", "key": "hunter2"}, {"name": "b", "key": "hunter2"}], "two names"),
        ([{"name": "a", "key": "hunter2"}, {"name": "a", "key": "k", "tokens_per_minute": 1}], "equal limits"),
    ],
)
def test_named_key_error_omits_key(api_keys, message):
    with pytest.raises(ValueError, match=message) as raised:
        Settings(models=[{"model": "m"}], api_keys=api_keys)
    assert "hunter2" not in str(raised.value)


def test_key_name_with_decomposed_accent_is_normalized():
    settings = Settings(models=[{"model": "m"}], api_keys=[{"name": "Jose\u0301", "key": "hunter2"}])
    assert settings.api_keys[0].name == "Jos\u00e9"
