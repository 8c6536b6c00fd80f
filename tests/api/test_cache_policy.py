"""What a request tells the response cache."""

import pytest

from serve_app.engine_client import CachePolicy
from tests.api.fake_server import USER_MESSAGES


@pytest.mark.parametrize(
    ("fields", "cache_control", "cache_policy"),
    [
        ({}, "", CachePolicy(read=False, write=False)),
        ({"temperature": 0}, "", CachePolicy(read=True, write=True)),
        ({"seed": 0}, "", CachePolicy(read=True, write=True)),
        ({"seed": 0}, "max-age=5, No-Cache", CachePolicy(read=False, write=True)),
        ({"seed": 0}, "no-store", CachePolicy(read=False, write=False)),
    ],
)
def test_cache_policy_requires_deterministic_request(server, engine, fields, cache_control, cache_policy):
    assert server.post_chat(headers={"cache-control": cache_control}, **fields).headers["x-cache"] == "miss"
    assert engine.cache_policy == cache_policy


def test_stop_config_covers_options_that_affect_stopping(server, engine):
    tools = [{"type": "function", "function": {"name": "f"}}]
    variants = [{}, {"stop": "a"}, {"stop": "b"}, {"stop": "a", "skip_special_tokens": False}]
    variants += [{"stop": "a", "tools": tools}, {"stop": "a", "tools": tools, "tool_choice": "none"}]
    stop_configs = set()
    for fields in variants:
        assert server.post_chat(**fields).is_success
        stop_configs.add(engine.cache_policy.stop_config)
    assert server.post_completion(stop="a").is_success
    stop_configs.add(engine.cache_policy.stop_config)
    assert len(stop_configs) == len(variants) + 1


def test_greedy_requests_are_equal_across_apis(server, engine):
    server.post_chat(temperature=0, max_tokens=9, cache_salt="s")
    chat_request = engine.request
    server.post("/v1/responses", input="hi", temperature=0, max_output_tokens=9)
    assert (engine.request.sequences, chat_request.cache_salt) == (chat_request.sequences, "s")
    server.post("/v1/messages", messages=USER_MESSAGES, temperature=0, max_tokens=9)
    assert engine.request.sequences == chat_request.sequences
