"""The requests that agents and SDKs send with their default settings."""

import json
from importlib.metadata import version

import jsonschema
import pytest

from tests.api.fake_server import USER_MESSAGES, assert_error_response, parse_sse_events
from tests.api.tool_samples import format_tool_call
from tests.image_samples import draw_quadrants, save_image, to_data_url
from tests.processing.fake_engine import MAX_MODEL_LEN

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
LIST_FILES = {"type": "function", "name": "list_files", "parameters": {"type": "object", "properties": {}}}
LS_TOOL = {"name": "ls", "input_schema": {"type": "object"}}
FIND_TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
BARE_CALL = '{"name": "find", "arguments": {"query": "x"}}'


def make_namespace(name):
    return {"type": "namespace", "name": name, "description": f"The {name} tools.", "tools": [LIST_FILES]}


def post_tool_result(server, content):
    messages = [
        *USER_MESSAGES,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "ls", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]},
    ]
    return server.post(MESSAGES, messages=messages, tools=[LS_TOOL], max_tokens=9)


def test_hosted_tool_is_omitted_from_prompt(server, engine):
    tools = [LIST_FILES, {"type": "web_search"}]
    engine.set_output(format_tool_call("list_files", "{}"))
    assert server.post(RESPONSES, input="Hi", tools=tools).json()["output"][0]["name"] == "list_files"
    assert "web_search" not in engine.prompt_text
    response = server.post(RESPONSES, input="Hi", tools=tools, tool_choice={"type": "web_search"})
    assert assert_error_response(response)["param"] == "tool_choice"
    tools = [LS_TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    assert server.post(MESSAGES, messages=USER_MESSAGES, tools=tools, max_tokens=9).status_code == 200
    assert "web_search" not in engine.prompt_text


@pytest.mark.parametrize(("namespaces", "prompt_name"), [(["disk"], "list_files"), (["s3", "disk"], "disk.list_files")])
def test_namespaced_call_round_trips(server, engine, namespaces, prompt_name):
    tools = list(map(make_namespace, namespaces))
    engine.set_output(format_tool_call(prompt_name, "{}"))
    (call,) = server.post(RESPONSES, input="Hi", tools=tools).json()["output"]
    assert (call["name"], call["namespace"]) == ("list_files", "disk")
    assert "The disk tools." in engine.prompt_text
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "a.txt"}
    server.post(RESPONSES, input=[*USER_MESSAGES, call, result], tools=tools)
    assert format_tool_call(prompt_name, "{}") in engine.prompt_text


@pytest.mark.parametrize("key", ["input", "text"])
def test_custom_tool_call_has_text_input(server, engine, assert_matches_openapi, key):
    tools = [{"type": "custom", "name": "write_note"}]
    text = 'Say "hi"\n'
    engine.set_output(format_tool_call("write_note", json.dumps({key: text})))
    events = parse_sse_events(server.post(RESPONSES, input="Hi", tools=tools, tool_choice=tools[0], stream=True))
    for event in events:
        assert_matches_openapi(event, "ResponseStreamEvent")
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", text)
    assert "".join(event.get("delta", "") for event in events) == text
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Saved."}
    server.post(RESPONSES, input=[*USER_MESSAGES, call, result], tools=tools)
    assert json.dumps(text) in engine.prompt_text
    assert "Saved." in engine.prompt_text


def test_history_of_builtin_tools_keeps_its_text(server, engine):
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [LIST_FILES]},
        *USER_MESSAGES,
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "MARKER1"}},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["MARKER2"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "MARKER3"}]},
    ]
    assert server.post(RESPONSES, input=items).status_code == 200
    assert all(text in engine.prompt_text for text in ("list_files", "MARKER1", "MARKER2", "MARKER3"))
    search_result = {"title": "MARKER5", "encrypted_content": "OPAQUE"}
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "MARKER4"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [search_result]},
    ]
    messages = [*USER_MESSAGES, {"role": "assistant", "content": blocks}, *USER_MESSAGES]
    assert server.post(MESSAGES, messages=messages, max_tokens=9).status_code == 200
    assert [text in engine.prompt_text for text in ("MARKER4", "MARKER5", "OPAQUE")] == [True, True, False]


def test_history_of_builtin_tools_has_no_image_as_text(server, engine, vision_server, vision_engine):
    image_url = to_data_url(save_image(draw_quadrants()))
    image_data = image_url.partition(",")[2]
    screenshot = {"type": "computer_screenshot", "image_url": image_url}
    items = [
        *USER_MESSAGES,
        {"type": "image_generation_call", "id": "ig_1", "revised_prompt": "MARKER1", "result": image_data},
        {"type": "program", "id": "p_1", "call_id": "a", "code": "MARKER2", "fingerprint": "OPAQUE"},
        {"type": "program_output", "id": "p_2", "call_id": "a", "result": "MARKER3"},
        {"type": "computer_call", "call_id": "b", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "b", "output": screenshot},
    ]
    assert server.post(RESPONSES, input=items).status_code == 200
    assert all(text in engine.prompt_text for text in ("MARKER1", "MARKER2", "MARKER3", "cannot view"))
    assert not any(text in engine.prompt_text for text in (image_data, "OPAQUE"))
    assert vision_server.post(RESPONSES, input=items).status_code == 200
    assert len(vision_engine.request.images) == 1


@pytest.mark.parametrize(
    ("call_fields", "result_fields"),
    [
        ({"function_call": {"name": "find", "arguments": '{"input": "x"}'}}, {"role": "function", "name": "find"}),
        (
            {"tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "find", "input": "x"}}]},
            {"role": "tool", "tool_call_id": "a"},
        ),
    ],
    ids=["deprecated", "custom"],
)
def test_chat_history_renders_every_form_of_call_alike(reasoning_server, reasoning_engine, call_fields, result_fields):
    def render_history(call_fields, result_fields):
        messages = [*USER_MESSAGES, {"role": "assistant", **call_fields}, {"content": "Found.", **result_fields}]
        assert reasoning_server.post_chat(messages=messages, tools=[FIND_TOOL]).status_code == 200
        return reasoning_engine.prompt_text

    call = {"id": "a", "function": {"name": "find", "arguments": '{"input": "x"}'}}
    expected = render_history({"tool_calls": [call]}, {"role": "tool", "tool_call_id": "a"})
    assert render_history(call_fields, result_fields) == expected


def test_messages_history_keeps_summary_and_omits_server_state(server, engine):
    blocks = [
        {"type": "compaction", "content": "MARKER1", "encrypted_content": "OPAQUE"},
        {"type": "mcp_tool_listing", "mcp_server_name": "OPAQUE", "tools": []},
        {"type": "fallback", "from": {"model": "OPAQUE"}, "to": {"model": "OPAQUE"}},
        {"type": "text", "text": "MARKER2"},
    ]
    messages = [*USER_MESSAGES, {"role": "assistant", "content": blocks}, *USER_MESSAGES]
    assert server.post(MESSAGES, messages=messages, max_tokens=9).status_code == 200
    assert "assistant\nMARKER1\nMARKER2<|im_end|>" in engine.prompt_text


def test_tool_change_blocks_determine_offered_tools(server, engine):
    def render_prompt(tool_names, blocks):
        messages = [*USER_MESSAGES, {"role": "system", "content": blocks}] if blocks else USER_MESSAGES
        tools = [LS_TOOL | {"name": name} for name in tool_names]
        assert server.post(MESSAGES, messages=messages, tools=tools, max_tokens=9).status_code == 200
        return engine.prompt_text

    blocks = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "restored"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "removed"}},
        {"type": "tool_removal", "tool": {"type": "mcp_tool_reference", "server_name": "s", "name": "kept"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "restored"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LS_TOOL}},
    ]
    assert render_prompt(["kept", "restored", "removed"], blocks) == render_prompt(["kept", "restored", "ls"], [])


def test_auto_truncation_drops_oldest_turns_only_on_overflow(server, engine):
    items = [
        {"role": ("user", "assistant")[index % 2], "content": f"turn{index}:" + " word" * 300} for index in range(9)
    ]
    server.post(RESPONSES, input=items[:5], truncation="auto")
    assert "turn0:" in engine.prompt_text
    assert assert_error_response(server.post(RESPONSES, input=items))["code"] == "context_length_exceeded"
    assert server.post(RESPONSES, input=items, instructions="Be brief.", truncation="auto").status_code == 200
    assert [index for index in range(9) if f"turn{index}:" in engine.prompt_text] == [5, 6, 7, 8]
    assert "Be brief." in engine.prompt_text
    assert_error_response(server.post(RESPONSES, input=" word" * 3000, truncation="auto"))


@pytest.mark.parametrize(
    ("block", "expected_text"),
    [
        ({"type": "tool_reference", "tool_name": "ls"}, "The tool ls is available."),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}, "Document: T\nBody"),
        ({"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Body"}]}}, "Body"),
        ({"type": "search_result", "source": "s", "title": "T", "content": [{"text": "Body"}]}, "Source: s\nBody"),
        ({"type": "browser_state", "tabs": [{"title": "Docs"}]}, '"title":"Docs"'),
        ({"type": "image_url", "image_url": to_data_url(save_image(draw_quadrants()))}, "cannot view"),
    ],
)
def test_tool_result_block_becomes_text(server, engine, block, expected_text):
    assert post_tool_result(server, [block]).status_code == 200
    assert expected_text in engine.prompt_text


def test_pdf_document_is_rejected(server):
    response = post_tool_result(server, [{"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}])
    assert "document" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [("Nice \ud83c", "Nice \ufffd"), ("\udf89 🎉 \\ud83c \\\ud83c\ud83c!", "\ufffd 🎉 \\ud83c \\\ufffd\ufffd!")],
    ids=["truncated", "mixed"],
)
def test_lone_surrogate_becomes_replacement_character(server, engine, content, expected_text):
    assert server.post_chat(messages=[{"role": "user", "content": content}]).status_code == 200
    assert expected_text in engine.prompt_text


@pytest.mark.parametrize("thinking", ["hm", [{"type": "text", "text": "hm"}]])
def test_thinking_part_renders_like_reasoning_content(reasoning_server, reasoning_engine, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "Hello"}]
    reasoning_server.post_chat(messages=[*USER_MESSAGES, {"role": "assistant", "content": parts}])
    assert "<think>\nhm\n</think>\n\nHello" in reasoning_engine.prompt_text


@pytest.mark.parametrize(
    ("output", "num_calls"),
    [
        (BARE_CALL, 1),
        (f"```json\n{BARE_CALL}\n```\n", 1),
        (f"<think>a</think>\n{BARE_CALL}\n{BARE_CALL}", 2),
        (f"{BARE_CALL} is how a call looks.", 0),
        (f"Like this: {BARE_CALL}", 0),
        (BARE_CALL.replace("find", "other"), 0),
        (BARE_CALL[:-2], 0),
    ],
)
def test_untagged_json_is_a_call_only_as_whole_response(reasoning_server, reasoning_engine, output, num_calls):
    reasoning_engine.set_output(output)
    message = reasoning_server.post_chat(tools=[FIND_TOOL]).json()["choices"][0]["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    assert functions == [{"name": "find", "arguments": '{"query": "x"}'}] * num_calls
    assert message["content"] == (None if num_calls else output)


def test_max_tokens_is_lowered_to_remaining_context(server, engine):
    engine.set_output(" a" * MAX_MODEL_LEN)
    body = server.post_chat(max_tokens=32000).json()
    assert (body["choices"][0]["finish_reason"], body["usage"]["total_tokens"]) == ("length", MAX_MODEL_LEN)
    body = server.post(RESPONSES, input="hi", max_output_tokens=32000).json()
    assert (body["status"], body["usage"]["total_tokens"]) == ("incomplete", MAX_MODEL_LEN)
    response = server.post_chat(messages=[{"role": "user", "content": " a" * MAX_MODEL_LEN}], max_tokens=32000)
    assert assert_error_response(response)["code"] == "context_length_exceeded"


def test_verbosity_adds_instruction(server, engine):
    server.post_chat(verbosity="low")
    assert "concise" in engine.prompt_text
    server.post(RESPONSES, input="hi", text={"verbosity": "high"})
    assert "detailed" in engine.prompt_text


def test_messages_with_zero_max_tokens_only_prefills(server, engine):
    message = server.anthropic.messages.create(model="small", messages=USER_MESSAGES, max_tokens=0)
    assert (message.content, message.stop_reason, engine.sampling_params.max_tokens) == ([], "max_tokens", 0)


def test_thinking_between_tools_enables_reasoning(reasoning_server, reasoning_engine):
    reasoning_engine.set_output("<think>a</think>b")
    fields = {"messages": USER_MESSAGES, "max_tokens": 50, "thinking": {"type": "between_tools"}}
    assert reasoning_server.post(MESSAGES, **fields).json()["content"][0]["thinking"] == "a"


def test_anthropic_client_lists_models(server):
    (model,) = server.anthropic.models.list()
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", "small", MAX_MODEL_LEN)
    assert type(model).model_validate(model.to_dict()) == server.anthropic.models.retrieve("small")


def test_version_needs_no_package_metadata(server, monkeypatch):
    expected = version("headrace")
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **options: iter(()))
    assert server.http.get("/version").json() == {"version": expected}
    assert server.http.get("/openapi.json").json()["info"]["version"] == expected


def test_openapi_document_describes_routes(server):
    document = server.http.get("/openapi.json").json()
    assert document["paths"]["/v1/responses/{response_id}"].keys() == {"get", "delete"}
    content = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    validator = jsonschema.Draft202012Validator(content["application/json"]["schema"] | document)
    assert validator.is_valid({"messages": USER_MESSAGES, "temperature": 1})
    assert not validator.is_valid({"messages": USER_MESSAGES, "temperature": 3})
