"""Parsing and validation of request bodies."""

import logging

import pytest

from serve_app.api import limits
from serve_app.api.openai.chat import ChatRequest
from serve_app.api.openai.completions import CompletionRequest
from serve_app.processing import limits as processing_limits
from tests.api.fake_server import USER_MESSAGES, assert_error_response

TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("request_type", "method"), [(ChatRequest, "post_chat"), (CompletionRequest, "post_completion")]
)
def test_body_treats_null_and_empty_list_as_absent(server, engine, request_type, method):
    getattr(server, method)(temperature=0)
    expected = engine.request.sequences
    names = {*request_type.__struct_fields__, *request_type.unsupported_fields} - {
        "model",
        "messages",
        "prompt",
        "temperature",
    }
    empty = {"stop": [], "logit_bias": {}, "tools": [], "stop_token_ids": [], "functions": [], "bad_words": []}
    for fields in (dict.fromkeys(names), empty):
        assert getattr(server, method)(temperature=0, **fields).status_code == 200
        assert engine.request.sequences == expected


def test_body_accepts_ignored_fields_and_logs_unknown_ones_once(server, caplog):
    replayed_message = {"role": "assistant", "content": "x", "parsed": {"a": 1}}
    replayed_message |= dict.fromkeys(("refusal", "annotations", "audio", "function_call", "tool_calls"))
    fields = {"store": True, "metadata": {"a": "b"}, "user": "u", "service_tier": "auto", "prompt_cache_key": "k"}
    fields |= {"safety_identifier": "s", "modalities": ["text"], "best_of": 1, "foo\n": 1}
    with caplog.at_level(logging.INFO, "headrace"):
        for _ in range(2):
            response = server.post_chat(messages=[*USER_MESSAGES, replayed_message, *USER_MESSAGES], **fields)
            assert response.status_code == 200
    assert [line for line in caplog.messages if "field" in line] == ["Ignoring the unknown request field 'foo\\n'"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls[0].function"),
        *(({"temperature": value}, "temperature") for value in (-0.1, 2.1, "hot", "nan", True)),
        *(({"logit_bias": {key: 1}}, "logit_bias") for key in ("9999999", "-1", "x")),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        *(({"stop_token_ids": [token]}, "stop_token_ids") for token in (9999999, -1)),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"n": 0}, "n"),
        ({"best_of": 3}, "best_of"),
        ({"functions": [{"name": "f"}]}, "functions"),
        *(({name: ["x"]}, name) for name in ("logits_processors", "modalities", "documents")),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "response_format"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"structured_outputs": {"whitespace_pattern": " *"}}, "structured_outputs.whitespace_pattern"),
        ({"structured_outputs": {"jsno": {}}}, "structured_outputs"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_regex"),
        ({"n": processing_limits.MAX_N + 1}, "n"),
        ({"messages": USER_MESSAGES * (limits.MAX_MESSAGES + 1)}, "messages"),
        ({"tools": [TOOL] * (limits.MAX_TOOLS + 1)}, "tools"),
        ({"stop": ["x"] * (processing_limits.MAX_STOP_STRINGS + 1)}, "stop"),
        ({"stop": "x" * (processing_limits.MAX_STOP_STRING_CHARS + 1)}, "stop"),
        ({"logit_bias": dict.fromkeys(range(processing_limits.MAX_TOKEN_IDS + 1), 1)}, "logit_bias"),
    ],
)
def test_body_rejects_invalid_field_by_name(server, engine, fields, param):
    error = assert_error_response(server.post_chat(**fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert engine.request is None


@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": ', 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"a": ' + b"[" * limits.MAX_NESTING_DEPTH + b"]" * limits.MAX_NESTING_DEPTH + b"}", 400, "levels deep"),
        (b"[" * 100_000, 400, "levels deep"),
        (b'{"a": "\\\\", "b": ' + b"[" * 2000, 400, "levels deep"),
        (b'{"a": [' + b"{}," * limits.MAX_BODY_VALUES + b"{}]}", 413, "values"),
        (b'{"a": [' + b'"",' * 3 * limits.MAX_BODY_VALUES + b"1]}", 413, "values"),
        (b'{"a":[' + b'"",' * (2 * limits.MAX_BODY_VALUES - 1) + b'0],"b":' + b"[" * 5000, 413, "values"),
        (b" " * (limits.MAX_BODY_BYTES + 1), 413, "larger than"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_body_rejects_malformed_or_oversized_json(server, body, status, expected_text):
    assert expected_text in assert_error_response(server.http.post("/v1/completions", content=body), status)["message"]


def test_body_value_limit_excludes_token_ids_and_string_contents(server):
    num_values = limits.MAX_BODY_VALUES + 1
    assert server.post_chat(user='\\"[{,' * num_values).status_code == 200
    assert server.post("/detokenize", tokens=[50] * num_values).status_code == 200
    response = server.post_chat(chat_template_kwargs={"a": [50] * num_values})
    assert "values" in assert_error_response(response, 413)["message"]


def test_body_accepts_bom_and_omitted_model(server):
    assert server.http.post("/v1/completions", content=b'\xef\xbb\xbf{"prompt": "a"}').json()["model"] == "small"
