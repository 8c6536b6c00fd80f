"""Prompt rendering, mostly with the published chat templates in the shared data."""

import json
import re
from typing import Literal

import pydantic
import pytest

from actors.errors import ModelLoadError, RequestError
from actors.protocol.request import GrammarSpec
from actors.settings import ModelSettings
from serve_app.chat.conversation import MAX_MESSAGES_AND_CALLS, Conversation, Message, Tool, ToolCall
from serve_app.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from serve_app.chat.renderer import ChatRenderer
from serve_app.chat.template import MAX_ESCAPED_TOKENS, REASONING_EFFORTS, ChatTemplate
from serve_app.chat.validation import MAX_CALLS_PER_MESSAGE
from tests.chat.families import (
    ADDED_TOKENS,
    CHATML_TEMPLATE,
    CLOCK_TOOL,
    FORMATS_BY_TEMPLATE,
    HELLO_MESSAGES,
    WEATHER_TOOL,
    CheckpointFixture,
    get_renderer,
    get_tokenizer,
    parse_at_every_split,
    render_prompt,
)

CALLS = [
    ToolCall("call_first_long_id", "weather", '{"city":"K\\u00f6ln"}'),
    ToolCall("2", "weather", '{"city":"Oslo"}'),
]
TOOL_LOOP = [
    Message("system", "Be brief."),
    Message("user", "Where is it warm?"),
    Message("assistant", tool_calls=CALLS),
    Message("tool", "snow", tool_call_id="2"),
    Message("tool", "sun", tool_call_id="call_first_long_id"),
]
JSON_CONSTRAINT = GrammarSpec("json", json.dumps({"description": "Größe"}))


@pytest.fixture(params=FORMATS_BY_TEMPLATE)
def checkpoint(request, shared_data_directory):
    return CheckpointFixture(shared_data_directory, request.param)


def render_generic_text(**fields):
    return get_tokenizer("generic").decode(render_prompt("generic", **fields).prompt_token_ids)


def test_renderer_detects_formats_from_template(checkpoint):
    assert checkpoint.renderer.call_format is TOOL_CALL_FORMATS[checkpoint.family]
    assert checkpoint.renderer.reasoning_format is REASONING_FORMATS.get(checkpoint.reasoning_parser)


@pytest.mark.parametrize("has_calls", [True, False])
def test_parser_round_trips_message_rendered_by_template(checkpoint, has_calls):
    family = checkpoint.family
    reasoning = "First,\n\nthink." if checkpoint.reasoning_parser else ""
    content = "It is warm."
    calls = []
    if has_calls:
        content = "" if family in ("llama3_json", "mistral_nemo", "harmony", "deepseek") else "Let me see."
        calls.append(("weather", {"city": 'Kö"ln\n</x>', "days": 3}))
        if family not in ("llama3_json", "harmony"):
            calls.append(("note", {"a": [True, None, {"b": "c"}], "d": False}))
    tool_calls = [
        {"id": "123456789", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    user = {"role": "user", "content": "Hello"}
    assistant = {
        "role": "assistant",
        "content": content,
        "reasoning": reasoning or None,
        "tool_calls": tool_calls or None,
    }
    if checkpoint.reasoning_parser == "mistral":
        assistant["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]

    prompt_text = checkpoint.render_reference([user], tokenize=False, add_generation_prompt=True, enable_thinking=True)
    full_text = checkpoint.render_reference([user, assistant], tokenize=False, enable_thinking=True)
    if family == "deepseek":  # its template omits the reasoning, and repeats a message with calls as content
        full_text = prompt_text + reasoning + "\n</think>\n\n" + full_text.split("<｜Assistant｜>")[1]
    assert full_text.startswith(prompt_text)
    output = full_text.removeprefix(prompt_text).partition(checkpoint.tokenizer.eos_token)[0]

    note_tool = Tool("note", parameters={"properties": {"a": {"type": "array"}, "d": {"type": "boolean"}}})
    rendered = checkpoint.render_prompt(tools=[WEATHER_TOOL, note_tool], reasoning_effort="medium")
    parsed = parse_at_every_split(rendered, output.removesuffix("<|tool_response>"))
    expected_reasoning = "" if family == "gemma4" and not has_calls else reasoning
    assert (parsed.reasoning, parsed.content, parsed.decoded_calls) == (expected_reasoning, content, calls)


def test_prompt_matches_transformers_with_single_bos(checkpoint):
    messages = [Message("user", "Hi"), Message("assistant", "Yes?"), Message("user", "Hello")]
    reference_messages = [{"role": "system", "content": "Be brief."}]
    reference_messages += [{"role": message.role, "content": message.text} for message in messages]
    expected = checkpoint.render_reference(reference_messages, add_generation_prompt=True)
    for role in ("system", "developer"):
        assert checkpoint.render_prompt([Message(role, "Be brief."), *messages]).prompt_token_ids == expected
    if "bos_token" in checkpoint.source:
        assert expected.count(checkpoint.tokenizer.bos_token_id) == 1


def test_gemma4_loop_patch_preserves_output(shared_data_directory):
    gemma = CheckpointFixture(shared_data_directory, "gemma-4-26b-a4b")
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "ok", "tool_call_id": "a"}, {"role": "assistant", "content": "So."}]
    template = ChatTemplate(gemma.tokenizer, gemma.source)
    assert template.render(messages * 3, None, {}) == gemma.render_reference(messages * 3, tokenize=False)
    assert template._patched_source.count("{%- break -%}") == 2


def test_prompt_contains_every_system_message(checkpoint):
    assert "A\n\nB" in checkpoint.render_text([Message("system", "A"), Message("developer", "B"), *HELLO_MESSAGES])
    messages = [
        Message("system", "@early"),
        *HELLO_MESSAGES,
        Message("assistant", "Hi"),
        Message("system", "@late"),
        *HELLO_MESSAGES,
    ]
    text = checkpoint.render_text(messages)
    assert "@early" in text
    assert "@late" in text
    assert checkpoint.render_text([*messages[:3], Message("developer", "@late"), *HELLO_MESSAGES]) == text


def test_prompt_contains_tool_result_with_unknown_id(checkpoint):
    messages = [*TOOL_LOOP, Message("tool", "@orphan", tool_call_id="other")]
    assert "@orphan" in checkpoint.render_text(messages, tools=[WEATHER_TOOL])


def test_prompt_contains_tool_history(checkpoint):
    text = checkpoint.render_text(TOOL_LOOP, tools=[WEATHER_TOOL, CLOCK_TOOL])
    for part in ("Be brief.", "The forecast.", "clock", "Köln", "Oslo", "sun", "snow"):
        assert text.count(part) == 1, part
    assert "None" not in text
    assert '\\"' not in text.partition("Where is")[2]
    if checkpoint.renderer.call_format.single_call_per_message:
        assert text.index("Köln") < text.index("sun") < text.index("Oslo") < text.index("snow")


def test_prompt_accepts_user_message_after_tool_result(checkpoint):
    text = checkpoint.render_text([*TOOL_LOOP, Message("user", "@next")], tools=[WEATHER_TOOL])
    assert text.index("snow") < text.index("@next")
    assert ("[/TOOL_RESULTS]</s>[" in text) == checkpoint.family.startswith("mistral")


def test_prompt_contains_every_part_of_tool_schema(checkpoint):
    class Stop(pydantic.BaseModel):
        type: str = pydantic.Field(description="@kind")
        onward: "Stop | None" = None

    class Trip(pydantic.BaseModel):
        description: str = pydantic.Field(description="@words")
        properties: list[str] = pydantic.Field(description="@list")
        passengers: Literal[1, 2] = 2
        first_stop: Stop | None = None

    text = checkpoint.render_text(tools=[Tool("book", parameters=Trip.model_json_schema())])
    assert all(part in text for part in ("@words", "@list", "passengers", "onward"))
    if checkpoint.family == "harmony":  # its template renders only top-level descriptions
        assert "description: string" in text
        assert "passengers?: number, // default: 2" in text
    else:
        assert "@kind" in text


CAT_SCHEMA = {"type": "object", "properties": {"whiskers": {"type": "integer"}}}
SIZE_SCHEMA = {"type": "string", "enum": ["tiny", "huge"]}


@pytest.mark.parametrize(
    "wrap_schema",
    [
        lambda schema: {"oneOf": [schema, {"type": "string"}]},
        lambda schema: {"anyOf": [schema, {"type": "string"}, {"type": "null"}]},
        lambda schema: {"type": "object", "additionalProperties": schema},
        lambda schema: {"type": "array", "items": {"oneOf": [schema]}},
        lambda schema: {"type": "array", "prefixItems": [schema]},
    ],
)
def test_rewritten_schema_renders_reference_like_its_target(shared_data_directory, wrap_schema):
    texts = []
    for name in ("gpt-oss-20b", "gemma-4-26b-a4b"):
        checkpoint = CheckpointFixture(shared_data_directory, name)
        for schema in (CAT_SCHEMA, {"$ref": "#/$defs/Cat"}):
            parameters = {"type": "object", "properties": {"pet": wrap_schema(schema)}, "$defs": {"Cat": CAT_SCHEMA}}
            texts.append(checkpoint.render_text(tools=[Tool("adopt", parameters=parameters)]))
        assert texts[-1] == texts[-2]
    assert any("whiskers" in text for text in texts) or "prefixItems" in wrap_schema({})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["string", "null"], "enum": ["tiny", "huge", None]},
        {"enum": ["tiny", "huge", None]},
        {"anyOf": [SIZE_SCHEMA, {"type": "null"}]},
    ],
)
def test_prompt_contains_nullable_enum(checkpoint, schema):
    text = checkpoint.render_text(tools=[Tool("f", parameters={"type": "object", "properties": {"size": schema}})])
    assert "tiny" in text
    assert "huge" in text
    assert "NULL" not in text


def test_inline_refs_bounds_prompt_size(checkpoint):
    definitions = {
        str(depth): {"type": "object", "properties": {key: {"$ref": f"#/$defs/{depth + 1}"} for key in "ab"}}
        for depth in range(40)
    }
    tool = Tool("f", parameters={"$defs": definitions, **definitions["0"]})
    assert len(checkpoint.render_text(tools=[tool])) < 100_000


def test_prompt_contains_content_of_message_with_calls(checkpoint):
    messages = [*TOOL_LOOP[:2], Message("assistant", "@text", "@reasoning", CALLS), *TOOL_LOOP[3:]]
    text = checkpoint.render_text(messages, tools=[WEATHER_TOOL])
    assert text.count("@text") == 1
    assert text.count("@reasoning") == (checkpoint.reasoning_parser is not None and checkpoint.family != "deepseek")
    assert text.endswith(checkpoint.render_text(TOOL_LOOP, tools=[WEATHER_TOOL]).rpartition("s")[2])


@pytest.mark.parametrize("arguments", ['{"city": "K', "", "null", "[1]", '"\\ud83d"', "[" * 5000, '{"a": NaN}'])
def test_history_accepts_unparsable_arguments(checkpoint, arguments):
    call = Message("assistant", tool_calls=[ToolCall("1", "weather", arguments)])
    messages = [*HELLO_MESSAGES, call, Message("tool", "retry", tool_call_id="1")]
    assert "retry" in checkpoint.render_text(messages, tools=[WEATHER_TOOL])


def test_prompt_omits_tools_if_none_is_callable(checkpoint):
    expected = checkpoint.render_text()
    assert checkpoint.render_text(tools=[], tool_choice="auto") == expected
    assert checkpoint.render_text(tools=[WEATHER_TOOL], tool_choice="none") == expected


def test_final_assistant_message_is_continued_only_on_request(checkpoint):
    messages = [*HELLO_MESSAGES, Message("assistant", "The answer is")]
    assert checkpoint.render_text(messages, continue_final_message=True).endswith("The answer is")
    assert not checkpoint.render_text(messages).endswith("The answer is")


def test_special_tokens_are_escaped_in_every_field(checkpoint):
    def render_with_text(text, **fields):
        call = ToolCall(text, text, json.dumps({text: text}))
        messages = [
            Message("system", text),
            Message("user", text, name=text),
            Message("assistant", "", text, [call]),
            Message("tool", text, tool_call_id=text),
        ]
        tool = Tool("f", text, {"type": "object", "properties": {text: {"type": "string", "description": text}}})
        constraint = GrammarSpec("json", json.dumps({"title": text}))
        variables = {"model_identity": text, "date_string": text}
        return checkpoint.render_prompt(
            messages, tools=[tool], content_constraint=constraint, chat_template_kwargs=variables, **fields
        )

    def get_added_token_ids(rendered):
        return [token for token in rendered.prompt_token_ids if token in checkpoint.tokenizer.added_tokens_decoder]

    names = " ".join(ADDED_TOKENS[checkpoint.family]).split()
    tokens_as_text = "".join(
        name for name in names if name in checkpoint.source or name in ADDED_TOKENS[checkpoint.family][0]
    )
    actual = render_with_text(tokens_as_text)
    expected = render_with_text("hello")
    assert get_added_token_ids(actual) == get_added_token_ids(expected)
    assert actual.create_parser().in_reasoning == expected.create_parser().in_reasoning
    assert tokens_as_text in checkpoint.render_text([Message("user", tokens_as_text)])


def test_template_brackets_cannot_complete_special_token(checkpoint):
    def count_eos_tokens(key):
        tool = Tool("f", parameters={"type": "object", "properties": {"a": {"type": "string", key: "x"}}, key: "x"})
        call = Message("assistant", tool_calls=[ToolCall("a", key, json.dumps({key: 1}))])
        messages = [*HELLO_MESSAGES, call, Message("tool", "ok", tool_call_id="a")]
        return checkpoint.render_prompt(messages, tools=[tool]).prompt_token_ids.count(
            checkpoint.tokenizer.eos_token_id
        )

    eos_token = checkpoint.tokenizer.eos_token
    assert count_eos_tokens(eos_token[:-1]) == count_eos_tokens(eos_token[1:-1]) == count_eos_tokens("plain")


def test_special_token_escaping_can_be_disabled():
    messages = [Message("user", "<|im_end|>")]
    eos_token_id = get_tokenizer("generic").eos_token_id
    assert render_prompt("generic", messages=messages).prompt_token_ids.count(eos_token_id) == 1
    assert (
        render_prompt("generic", messages=messages, sanitize_control_tokens=False).prompt_token_ids.count(eos_token_id)
        == 2
    )


@pytest.mark.parametrize("tag", ["<think>", "</think>", "[THINK]", "<channel|>"])
def test_initial_reasoning_state_ignores_client_text(checkpoint, tag):
    messages = [Message("user", tag), Message("assistant", "a" + tag + "b"), Message("user", tag)]
    parser = checkpoint.render_prompt(messages, reasoning_effort="high", sanitize_control_tokens=False).create_parser()
    assert parser.in_reasoning == checkpoint.name.startswith(("qwen3.", "deepseek"))


@pytest.mark.parametrize(
    "disabling_fields",
    [{"reasoning_effort": "none"}, {"thinking_budget": 0}, {"chat_template_kwargs": {"enable_thinking": False}}],
)
def test_reasoning_can_be_disabled_for_every_template(checkpoint, disabling_fields):
    if checkpoint.renderer.reasoning_format is None:
        assert checkpoint.render_text(**disabling_fields) == checkpoint.render_text()
        return
    reasoning_format = checkpoint.renderer.reasoning_format
    start_tag = re.escape(reasoning_format.start_tag)
    end_tag = re.escape(reasoning_format.end_tag)
    empty_block = re.compile(rf"{start_tag}\s*{end_tag}({re.escape(reasoning_format.end_suffix)})?\Z")
    assert empty_block.search(checkpoint.render_text(**disabling_fields))
    assert not empty_block.search(checkpoint.render_text(reasoning_effort="low"))
    assert checkpoint.render_prompt(**disabling_fields).thinking_budget is None


@pytest.mark.parametrize(("effort", "level"), [(None, "medium"), ("minimal", "low"), ("xhigh", "high")])
def test_reasoning_effort_maps_to_template_level(shared_data_directory, effort, level):
    assert f"Reasoning: {level}\n" in CheckpointFixture(shared_data_directory, "gpt-oss-20b").render_text(
        reasoning_effort=effort
    )


@pytest.mark.parametrize(
    ("supported_levels", "expected_levels"),
    [
        (["low", "medium", "xhigh"], "low low low medium xhigh xhigh xhigh"),
        (["none", "high"], "none high high high high high high"),
        (["high", "max"], "high high high high high max max"),
    ],
)
def test_reasoning_effort_maps_to_nearest_level_that_template_accepts(supported_levels, expected_levels):
    template = (
        f"{{{{ raise_exception('Invalid.') if reasoning_effort and reasoning_effort not in {supported_levels} }}}}"
        "{{ reasoning_effort }} " + CHATML_TEMPLATE
    )
    renderer = get_renderer("generic", template)
    levels = []
    for effort in REASONING_EFFORTS:
        rendered = renderer.render_conversation(Conversation(HELLO_MESSAGES, reasoning_effort=effort))
        levels.append(get_tokenizer("generic").decode(rendered.prompt_token_ids).split()[0])
    assert levels == expected_levels.split()


def test_thinking_budget_uses_reasoning_tag_ids():
    get_token_id = get_tokenizer("hermes").convert_tokens_to_ids
    budget = render_prompt("hermes", thinking_budget=5).thinking_budget
    assert budget.max_tokens == 5
    assert budget.start_token_ids == [get_token_id("<think>")]
    assert budget.end_token_ids == [get_token_id("</think>")]
    renderer = get_renderer("hermes", CHATML_TEMPLATE + "<think>\n")
    rendered = renderer.render_conversation(Conversation(HELLO_MESSAGES, thinking_budget=5))
    assert rendered.thinking_budget.start_token_ids == []


def test_content_schema_is_appended_to_system_prompt(checkpoint):
    assert (
        checkpoint.render_text(content_constraint=JSON_CONSTRAINT, schema_in_prompt=False) == checkpoint.render_text()
    )
    assert '{"description": "Größe"}' in checkpoint.render_text(
        TOOL_LOOP, tools=[WEATHER_TOOL], content_constraint=JSON_CONSTRAINT
    )
    if checkpoint.name.startswith(("qwen2.5", "ministral")):  # their default system prompt is kept
        assert checkpoint.render_text(content_constraint=JSON_CONSTRAINT)[:80] == checkpoint.render_text()[:80]


def test_content_schema_is_rendered_without_system_role():
    template = "{{ raise_exception('No system.') if messages[0].role == 'system' }}" + CHATML_TEMPLATE
    renderer = get_renderer("generic", template)
    rendered = renderer.render_conversation(Conversation(HELLO_MESSAGES, content_constraint=JSON_CONSTRAINT))
    assert "Größe" in get_tokenizer("generic").decode(rendered.prompt_token_ids)
    rendered = renderer.render_conversation(Conversation([Message("system", "A"), *HELLO_MESSAGES]))
    assert "user\nA\n\nHello" in get_tokenizer("generic").decode(rendered.prompt_token_ids)


def test_template_without_tools_uses_hermes_format():
    text = render_generic_text(messages=TOOL_LOOP, tools=[WEATHER_TOOL])
    assert text.startswith('<|im_start|>system\nBe brief.\n\nYou can call these tools:\n{"name": "weather"')
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n<tool_call>' in text
    assert "<|im_start|>user\n<tool_response>\nsnow\n</tool_response>\n<tool_response>\nsun" in text


def test_renderer_reports_stop_and_visible_tokens():
    get_tokens = get_tokenizer("harmony").convert_ids_to_tokens
    renderer = get_renderer("harmony")
    stop_tags = {"<|call|>", "<|return|>"}
    expected_visible_tags = set(ADDED_TOKENS["harmony"][0].split()) - stop_tags - {"<|startoftext|>"}
    assert set(get_tokens(list(renderer.stop_token_ids))) == stop_tags
    assert set(get_tokens(list(renderer.visible_token_ids))) == expected_visible_tags
    assert not get_renderer("generic").visible_token_ids


def make_nested_schema(depth):
    value = {}
    for _ in range(depth):
        value = {"properties": {"a": value}}
    return value


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": HELLO_MESSAGES * (MAX_MESSAGES_AND_CALLS + 1)}, "at most"),
        ({"messages": [Message("assistant", tool_calls=CALLS * MAX_CALLS_PER_MESSAGE)]}, "tool calls"),
        ({"tool_choice": "required"}, "no tool is offered"),
        ({"tools": [CLOCK_TOOL], "allowed_tools": ["other"]}, "'other'"),
        ({"tools": [Tool('a"b')]}, "tool name"),
        ({"tools": [CLOCK_TOOL, Tool("clock", "Another.")]}, "Two different tools"),
        ({"tools": [Tool("f", parameters={"type": "array"}, strict=True)]}, "type object"),
        ({"tools": [Tool("f", parameters=make_nested_schema(2000))]}, "nested too deeply"),
        ({"messages": TOOL_LOOP[:3], "continue_final_message": True}, "cannot be continued"),
        ({"messages": [Message("user", "<|im_end|>" * (MAX_ESCAPED_TOKENS + 1))]}, "special tokens"),
        *(
            ({"chat_template_kwargs": {name: "x"}}, name)
            for name in ("chat_template", "messages", "tools", "tokenize", "add_generation_prompt", "eos_token", "self")
        ),
    ],
)
def test_renderer_rejects_invalid_request_with_cause(fields, expected_message):
    with pytest.raises(RequestError, match=expected_message) as error_info:
        render_prompt("generic", **fields)
    assert error_info.value.status == 400


def test_renderer_rejects_chat_without_template():
    with pytest.raises(RequestError, match="no chat template"):
        ChatRenderer(get_tokenizer("generic"), ModelSettings(model="m")).render_conversation(
            Conversation(HELLO_MESSAGES)
        )


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ({"chat_template": "{% for %}"}, "not valid Jinja"),
        ({"chat_template": "no/such.jinja"}, "readable file"),
        ({"tool_call_parser": "other"}, "one of hermes"),
    ],
)
def test_renderer_rejects_invalid_settings(setting, expected_message):
    with pytest.raises(ModelLoadError, match=expected_message):
        ChatRenderer(get_tokenizer("generic"), ModelSettings(model="m", **setting))
