"""The formats that Chat Completions and Completions share."""

from tests.api.fake_server import parse_sse_events
from tests.api.tool_samples import (
    CHAT_TOOLS,
    TOOL_CALL_OUTPUT,
)


def test_response_bodies_match_openapi_schema(reasoning_server, reasoning_engine, assert_matches_openapi):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for fields in ({"tools": CHAT_TOOLS}, {"logprobs": True, "top_logprobs": 2, "max_tokens": 12}):
        assert_matches_openapi(reasoning_server.post_chat(**fields).json(), "CreateChatCompletionResponse")
        for chunk in parse_sse_events(reasoning_server.post_chat(**fields, **options)):
            assert_matches_openapi(chunk, "CreateChatCompletionStreamResponse")
    assert_matches_openapi(reasoning_server.post_completion(logprobs=2).json(), "CreateCompletionResponse")
    for chunk in parse_sse_events(reasoning_server.post_completion(logprobs=2, max_tokens=3, **options)):
        for choice in chunk["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"  # clients expect a null that the schema lacks
        assert_matches_openapi(chunk, "CreateCompletionResponse")
    assert_matches_openapi(reasoning_server.http.get("/v1/models").json(), "ListModelsResponse")
    assert_matches_openapi(reasoning_server.post_chat(n=0).json(), "ErrorResponse")


def test_logprobs_omit_or_clamp_negative_infinity(server):
    entries = server.post_chat(logprobs=True, top_logprobs=20).json()["choices"][0]["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [5]
    top = server.post_completion(logprobs=20).json()["choices"][0]["logprobs"]["top_logprobs"][0]
    assert (len(top), min(top.values())) == (20, -9999)
