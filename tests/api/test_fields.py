"""Every known request field is either honored or rejected with a 400 that names it."""

import json

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsNonStreaming as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from serve_app.api import limits
from serve_app.api.anthropic.messages import MessagesRequest
from serve_app.api.fields import IGNORED_FIELDS
from serve_app.api.openai.chat import ChatRequest
from serve_app.api.openai.completions import CompletionRequest
from serve_app.api.openai.responses import ResponsesRequest
from serve_app.engine_client import CachePolicy
from tests.api.fake_server import USER_MESSAGES, assert_error_response, parse_sse_events

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
REQUEST_TYPES = {
    CHAT: ChatRequest,
    COMPLETIONS: CompletionRequest,
    RESPONSES: ResponsesRequest,
    MESSAGES: MessagesRequest,
}
REQUIRED_FIELDS = {
    CHAT: {"messages": USER_MESSAGES},
    COMPLETIONS: {"prompt": "hi"},
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": USER_MESSAGES, "max_tokens": 50},
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}


def send_request(server, path, **fields):
    return server.post(path, **REQUIRED_FIELDS[path] | fields)


@pytest.mark.parametrize("path", REQUEST_TYPES)
def test_api_rejects_every_known_field_that_it_does_not_declare(server, path):
    sdk_types = (ChatParams, CompletionParams, ResponseCreateParamsNonStreaming, MessageCreateParamsNonStreaming)
    known_fields = {name for sdk_type in sdk_types for name in sdk_type.__required_keys__ | sdk_type.__optional_keys__}
    known_fields -= {"betas", "user_profile_id", "workspace_id"}  # Anthropic's SDK sends these as headers
    known_fields |= {name for request_type in REQUEST_TYPES.values() for name in request_type.__struct_fields__}
    undeclared = known_fields - IGNORED_FIELDS - set(REQUEST_TYPES[path].__struct_fields__)
    assert {"thread", "compaction"} <= undeclared
    for name in sorted(undeclared):
        response = send_request(server, path, **{name: {"type": "anything"}})
        assert response.status_code == 400, name
        assert f"`{name}`" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", REQUEST_TYPES)
def test_api_accepts_neutral_values_of_undeclared_fields(server, path):
    request_type = REQUEST_TYPES[path]
    fields = {
        name: values[0]
        for name, values in request_type.unsupported_fields.items()
        if values and name not in request_type.__struct_fields__
    }
    assert send_request(server, path, **fields).status_code == 200


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"guided_choice": []}, "guided_choice"),
        (CHAT, {"guided_json": []}, "guided_json"),
        (CHAT, {"allowed_token_ids": []}, "allowed_token_ids"),
        (COMPLETIONS, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (RESPONSES, {"guided_choice": []}, "guided_choice"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (CHAT, {"priority": 2**63}, "priority"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {**FORMAT, "description": 5}}},
            "description",
        ),
        (MESSAGES, {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "output_config.task_budget"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
    ],
)
def test_unsatisfiable_field_is_rejected(server, engine, path, fields, param):
    response = send_request(server, path, **fields)
    assert response.status_code == 400
    assert param in response.json()["error"]["message"]
    assert engine.request is None


@pytest.mark.parametrize("path", REQUEST_TYPES)
def test_priority_reaches_engine(server, engine, path):
    send_request(server, path)
    assert engine.request.priority == 0
    send_request(server, path, priority=-3)
    assert engine.request.priority == -3


@pytest.mark.parametrize("path", REQUEST_TYPES)
def test_store_false_bypasses_response_cache(server, engine, path):
    send_request(server, path, temperature=0, store=True)
    assert engine.cache_policy == CachePolicy(read=True, write=True)
    send_request(server, path, temperature=0, store=False)
    assert engine.cache_policy == CachePolicy(read=False, write=False)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "description": "A port"}}},
        ),
        (CHAT, {"response_format": {**FORMAT, "description": "A port"}}),
        (RESPONSES, {"text": {"format": {**FORMAT, "description": "A port"}}}),
        (MESSAGES, {"output_config": {"format": {**FORMAT, "description": "A port"}}}),
    ],
)
def test_schema_description_reaches_prompt_but_not_grammar(server, engine, path, fields):
    send_request(server, path, **fields)
    assert engine.prompt_text.count("A port") == 1
    assert json.loads(engine.grammar_spec.text) == SCHEMA
    send_request(server, path, **fields, schema_in_prompt=False)
    assert "A port" not in engine.prompt_text


@pytest.mark.parametrize(("path", "schema_field"), [(MESSAGES, "input_schema"), (RESPONSES, "parameters")])
def test_input_examples_reach_prompt(server, engine, path, schema_field):
    tool = {"name": "find", "description": "Finds a city.", schema_field: SCHEMA, "input_examples": [{"city": "Oslo"}]}
    send_request(server, path, tools=[tool])
    assert "Finds a city." in engine.prompt_text
    assert "Oslo" in engine.prompt_text


def test_messages_honors_both_stop_fields(server, engine):
    send_request(server, MESSAGES, stop="a", stop_sequences=["b"])
    assert engine.cache_policy.stop_config.stop_strings == ("a", "b")


def test_count_tokens_accepts_generation_fields(server):
    response = server.post(f"{MESSAGES}/count_tokens", messages=USER_MESSAGES, max_tokens=5, stop_sequences=["a"])
    assert response.json()["input_tokens"] > 0


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_excluded_from_response(reasoning_server, reasoning_engine, path, fields):
    reasoning_engine.set_output("<think>\nPondering\n</think>\n\nParis")
    assert "Pondering" in send_request(reasoning_server, path).text
    streamed = json.dumps(parse_sse_events(send_request(reasoning_server, path, stream=True, **fields)))
    for text in (send_request(reasoning_server, path, **fields).text, streamed):
        assert "Pond" not in text
        assert "Paris" in text


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_reasoning_object_controls_thinking(reasoning_server, reasoning_engine, path):
    for reasoning in ({"effort": "none"}, {"enabled": False}):
        send_request(reasoning_server, path, reasoning=reasoning)
        assert reasoning_engine.prompt_text.rstrip().endswith("</think>")
    send_request(reasoning_server, path, reasoning={"max_tokens": 7})
    assert reasoning_engine.sampling_params.thinking_budget.max_tokens == 7


def build_turns(assistant_messages):
    return [message for assistant_message in assistant_messages for message in (*USER_MESSAGES, assistant_message)]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("all", ["a", "b", "c"]),
        ({"type": "all"}, ["a", "b", "c"]),
        ({"type": "thinking_turns", "value": 2}, ["b", "c"]),
        ({"type": "thinking_turns", "value": 9}, ["a", "b", "c"]),
        (None, ["c"]),
    ],
)
def test_clear_thinking_keeps_last_turns(keep, expected):
    turns = build_turns({"role": "assistant", "content": [{"type": "thinking", "thinking": text}]} for text in "abc")
    edit = {"type": "clear_thinking_20251015", "keep": keep}
    body = {"messages": [*turns, *USER_MESSAGES], "max_tokens": 5, "context_management": {"edits": [edit]}}
    messages = MessagesRequest.parse(json.dumps(body).encode()).to_conversation().messages
    assert [message.reasoning for message in messages if message.reasoning] == expected


@pytest.mark.parametrize(("context", "expected"), [("current_turn", ["b"]), ("all_turns", ["a", "b"])])
def test_reasoning_context_selects_turns(context, expected):
    turns = build_turns({"role": "assistant", "reasoning": text} for text in "ab")
    body = {"messages": turns, "reasoning": {"context": context}}
    messages = ChatRequest.parse(json.dumps(body).encode()).to_conversation().messages
    assert [message.reasoning for message in messages if message.reasoning] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_echo_rejects_oversized_text_before_tokenizing(server, engine, monkeypatch, stream):
    monkeypatch.setattr("serve_app.processing.prompts.tokenize_prompt", None)
    response = server.post_completion(prompt="Hi" + "\x04" * 1_000_000, echo=True, n=128, stream=stream)
    error = assert_error_response(response)
    assert error["param"] == "echo"
    assert str(limits.MAX_ECHO_BYTES) in error["message"]
    assert engine.request is None


def test_echo_limit_counts_escapes_token_ids_and_n(server, engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ECHO_BYTES", 120)
    token_ids = engine.encode(" world") * 10
    for prompt in ("a" * 60, "\x04" * 9 + "abcdef", token_ids, ["a" * 30, token_ids[:5]]):
        assert server.post_completion(prompt=prompt, echo=True, n=2).status_code == 200
        assert assert_error_response(server.post_completion(prompt=prompt, echo=True, n=3))["param"] == "echo"
        assert server.post_completion(prompt=prompt, n=3).status_code == 200


def test_echo_limit_counts_duplicated_logprobs(server):
    fields = {"prompt": [50] * 1500, "echo": True, "logprobs": 5, "max_tokens": 0}
    assert server.post_completion(**fields).status_code == 200
    assert assert_error_response(server.post_completion(**fields, n=128))["param"] == "echo"
