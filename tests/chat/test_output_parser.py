"""The output parser on well-formed outputs and their common variants."""

import json
import random

import pytest

from actors.protocol.request import GrammarSpec
from serve_app.chat.conversation import Message, Tool
from tests.chat.families import (
    CLOCK_TOOL,
    FAMILIES,
    REASONING_PARSERS,
    WEATHER_TOOL,
    ParsedCall,
    ParsedOutput,
    format_output,
    parse_at_every_split,
    parse_chunks,
    render_prompt,
    split_randomly,
)

NOTE_TOOL = Tool(
    "note",
    parameters={
        "type": "object",
        "properties": {
            "count": {"type": "integer"},
            "flag": {"type": "boolean"},
            "item": {"$ref": "#/$defs/Item"},
            "label": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "list": {"type": "array"},
            "mixed": {"type": ["integer", "string", "object"]},
            "text": {"type": "string"},
            "zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]},
        },
        "$defs": {"Item": {"type": "object"}, "Zip": {"type": "string"}},
    },
)
TOOLS = [WEATHER_TOOL, CLOCK_TOOL, NOTE_TOOL]
SAMPLE_ARGUMENTS = [
    {},
    {"count": 12},
    {"item": {"a": {"b": [1, -2.5e-9, None, True, "}"]}}},
    {"text": 'a "quote", a \\, a\nline, <b> and Köln 🫠\n'},
    {"text": "</tool_call> <tool_call|> [TOOL_CALLS] </parameter> <|end|> ```<｜tool▁call▁end｜> </think>"},
]
REASONING_FAMILIES = [family for family in FAMILIES if REASONING_PARSERS[family] != "none"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("arguments", SAMPLE_ARGUMENTS)
def test_parser_reads_content_and_two_calls_at_every_split(family, arguments):
    reasoning = "First,\n\nthink." if family in REASONING_FAMILIES else ""
    calls = [("note", arguments), ("clock", {})]
    parsed = parse_at_every_split(
        render_prompt(family, tools=TOOLS), format_output(family, reasoning, "Let me see.", calls)
    )
    assert (parsed.reasoning, parsed.content, parsed.decoded_calls) == (reasoning, "Let me see.", calls)
    assert parsed.calls[1].arguments == "{}"


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_streams_arguments_incrementally(family):
    text = format_output(family, calls=[("note", {"label": "x" * 200 + "#"})]).partition("#")[0]
    parser = render_prompt(family, tools=TOOLS).create_parser()
    events = [event for character in text for event in parser.feed(character)]
    assert events[0] == ("call", "note")
    assert "".join(text for _, text in events[1:]).endswith("x" * 200)


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_neither_completes_truncated_call_nor_emits_it_as_content(family):
    rendered = render_prompt(family, tools=TOOLS, tool_choice="required")
    text = format_output(family, calls=[("weather", {"city": 'a "b"', "days": 3})])
    complete_arguments = parse_chunks(rendered, [text]).calls[0].arguments
    for end in range(len(text)):
        parsed = parse_chunks(rendered, [text[:end]], is_truncated=True)
        assert parsed == parse_chunks(rendered, list(text[:end]), is_truncated=True)
        assert not parsed.content
        if parsed.calls and end <= text.rindex("3") + 1:
            assert not parsed.calls[0].arguments.endswith("}")
            assert complete_arguments.startswith(parsed.calls[0].arguments.partition("<")[0].removesuffix("\\n"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "text", ["<div>a</div>", "a <", "a [1] {b}\n", "  code", '{"name": "Bob", "age": 3}', "<tool_"]
)
def test_parser_preserves_content_that_resembles_markup(family, text):
    assert parse_at_every_split(
        render_prompt(family, tools=TOOLS), format_output(family, content=text)
    ) == ParsedOutput(content=text)


@pytest.mark.parametrize("text", ["Use the <tool_call> tag.", "<tool_call>", 'So: <tool_call>\n{"a": 1} and on'])
def test_parser_treats_tag_without_call_as_content(text):
    assert parse_at_every_split(render_prompt("hermes", tools=TOOLS), text) == ParsedOutput(content=text)


def test_parser_passes_text_through_without_tools_or_reasoning():
    parser = render_prompt("llama3_json").create_parser()
    assert [parser.feed(text) for text in (" ", "<", "")] == [[("content", " ")], [("content", "<")], []]
    assert parser.finish(False) == []


def test_parser_reports_in_reasoning_state():
    parser = render_prompt("hermes").create_parser()
    states = [(parser.feed(text), parser.in_reasoning) for text in ("<think>", "x</thi", "nk>ok")]
    assert states == [([], True), ([("reasoning", "x")], True), ([("content", "ok")], False)]


@pytest.mark.parametrize("family", REASONING_FAMILIES)
def test_parser_keeps_truncated_reasoning_out_of_content(family):
    text = format_output(family, "a\n\nb#").partition("#")[0]
    assert parse_at_every_split(render_prompt(family), text, is_truncated=True) == ParsedOutput(reasoning="a\n\nb")


def test_parser_treats_reasoning_tags_in_content_as_text():
    assert parse_at_every_split(render_prompt("hermes"), "Write <think>a</think>") == ParsedOutput(
        content="Write <think>a</think>"
    )


@pytest.mark.parametrize("family", ["hermes", "qwen3_xml", "mistral", "gemma4"])
def test_parser_returns_call_in_reasoning_only_if_output_has_nothing_else(family):
    rendered = render_prompt(family, tools=TOOLS)
    call = ("weather", {"city": "Köln"})
    draft = "Maybe " + format_output(family, calls=[call])

    def parse_calls(text, is_truncated=False):
        return parse_at_every_split(rendered, text, is_truncated).decoded_calls

    assert parse_calls(format_output(family, draft, calls=[("clock", {})])) == [("clock", {})]
    assert parse_calls(format_output(family, draft)) == [call]
    assert parse_calls(format_output(family, draft + "#").partition("#")[0]) == [call]
    assert parse_calls(format_output(family, draft), is_truncated=True) == []
    assert parse_calls(format_output(family, draft, "No need.")) == []
    assert parse_calls(format_output(family, draft.replace("weather", "unknown"))) == []
    assert parse_calls(format_output(family, draft.partition("Köln")[0])) == []


@pytest.mark.parametrize(
    ("name", "raw_text", "expected_value"),
    [
        ("zip", "00501", "00501"),
        ("zip", "12345", "12345"),
        ("zip", "null", None),
        ("text", "null", "null"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "\n  two\n", "\n  two\n"),
        ("text", "", ""),
        ("count", "3", 3),
        ("count", "many", "many"),
        ("count", "NaN", "NaN"),
        ("flag", "True", True),
        ("label", "None", None),
        ("item", '{"a": [1]}', {"a": [1]}),
        ("list", "['it\\'s', \"a\", None, {'b': False}]", ["it's", "a", None, {"b": False}]),
        ("mixed", "7", 7),
        ("mixed", "true", "true"),
        ("mixed", "{no json}", "{no json}"),
        ("mixed", json.dumps({"a": "b" * 99}), {"a": "b" * 99}),
        ("undeclared", "4", 4),
    ],
)
def test_xml_parser_coerces_values_to_schema_types(name, raw_text, expected_value):
    text = format_output("qwen3_xml", calls=[("note", {name: raw_text})])
    assert parse_at_every_split(render_prompt("qwen3_xml", tools=TOOLS), text).decoded_calls == [
        ("note", {name: expected_value})
    ]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"type": "string", "enum": ["red"]},
        {"const": "red"},
        {"$ref": "#/$defs/color"},
        {"allOf": [{"$ref": "#/$defs/color"}]},
        {"anyOf": [{"type": "string"}, {"type": "integer"}]},
    ],
)
@pytest.mark.parametrize(("is_nullable", "expected_value"), [(True, None), (False, "null")])
def test_xml_parser_reads_null_only_for_nullable_schema(schema, is_nullable, expected_value):
    parameters = {"properties": {"color": schema | {"nullable": is_nullable}}, "$defs": {"color": {"type": "string"}}}
    prompt = render_prompt("qwen3_xml", tools=[Tool("paint", parameters=parameters)])
    for raw_text, expected in (("null", expected_value), ("red", "red")):
        text = format_output("qwen3_xml", calls=[("paint", {"color": raw_text})])
        assert parse_at_every_split(prompt, text).decoded_calls == [("paint", {"color": expected})]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>{"name":"weather","arguments":{"city":"A"}}</tool_call>'),
        ("hermes", '<tool_call>\n{"arguments": {"city": "A"}, "name": "weather"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": "{\\"city\\": \\"A\\"}"}\n</tool_call>'),
        ("hermes", "<tool_call>\n{'name': 'weather', 'arguments': {'city': 'A'}}\n</tool_call>"),
        ("hermes", '\n<tool_call>\n{"name": "weather", "arguments": {"city": "A"}'),
        ("qwen3_xml", "<function=weather>\n<parameter=city>A</parameter></function>\n</tool_call>"),
        ("qwen3_xml", "<tool_call>\n<function=weather>\n<parameter=city>\nA\n</function>\n</tool_call>"),
        ("qwen3_xml", "<tool_call>\n<function=weather>\n<parameter=city>\nA\n</parameter>"),
        ("qwen3_xml", '<tool_call>\n<function=weather>\n{"city": "A"}\n</function>\n</tool_call>'),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "A"}}'),
        ("mistral_nemo", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "A"}, "id": "abcdef123"}]'),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]abcdef123[ARGS]{"city": "A"}'),
        ("gemma4", '<|tool_call>call:weather{"city": "A"}<tool_call|><|tool_response>'),
        ("harmony", ' to=functions.weather<|channel|>commentary json<|message|>{"city":"A"}<|call|>'),
        ("harmony", '<|channel|>analysis to=functions.weather code<|message|>{"city":"A"}'),
    ],
)
def test_parser_accepts_call_syntax_variants(family, text):
    parsed = parse_at_every_split(render_prompt(family, tools=TOOLS), text)
    assert (parsed.content, parsed.decoded_calls) == ("", [("weather", {"city": "A"})])


def test_parser_defaults_missing_arguments_to_empty_object():
    parsed = parse_at_every_split(render_prompt("hermes", tools=TOOLS), '<tool_call>{"name": "clock"}</tool_call>')
    assert parsed == ParsedOutput(calls=[ParsedCall("clock", "{}")])


def test_parser_preserves_valid_json_and_repairs_invalid_json():
    rendered = render_prompt("hermes", tools=TOOLS)
    call_template = '<tool_call>{"name": "note", "arguments": %s}</tool_call>'
    raw_text = '{ "a":1.0E3 ,\n"b" : "\\u00e9\\/" }'
    assert parse_at_every_split(rendered, call_template % raw_text).calls == [ParsedCall("note", raw_text)]
    assert parse_at_every_split(rendered, call_template % '{"a": "x\ny \\d"}').decoded_calls == [
        ("note", {"a": "x\ny \\d"})
    ]


def test_parser_keeps_content_after_call():
    text = format_output("hermes", content="One.\n", calls=[("clock", {})]) + "\nTwo."
    assert parse_at_every_split(render_prompt("hermes", tools=TOOLS), text).content.split() == ["One.", "Two."]


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_returns_only_first_call_without_parallel_calls(family):
    text = format_output(family, calls=[("clock", {}), ("weather", {"city": "A"})])
    parsed = parse_at_every_split(render_prompt(family, tools=TOOLS, parallel_tool_calls=False), text)
    assert parsed == ParsedOutput(calls=[ParsedCall("clock", "{}")])


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_returns_no_calls_for_tool_choice_none(family):
    assert not parse_chunks(
        render_prompt(family, tools=TOOLS, tool_choice="none"), [format_output(family, calls=[("clock", {})])]
    ).calls


def test_parser_keeps_call_quoted_in_json_content_as_text():
    content = json.dumps({"a": "<tool_call>\n<function=clock>\n</function>"}).replace("\\n", " ")
    rendered = render_prompt("qwen3_xml", tools=TOOLS, content_constraint=GrammarSpec("json", "{}"))
    assert parse_at_every_split(rendered, format_output("qwen3_xml", "Hm.", content)) == ParsedOutput("Hm.", content)


def test_parser_keeps_leading_whitespace_of_continued_message():
    messages = [Message("user", "Hi"), Message("assistant", "It is")]
    rendered = render_prompt("hermes", messages=messages, tools=TOOLS, continue_final_message=True)
    assert parse_at_every_split(rendered, "\n <think>\n") == ParsedOutput(content="\n <think>\n")


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_result_is_independent_of_chunking(family):
    rng = random.Random(family)
    sample = format_output(family, "Hm.", "So.", [("note", arguments) for arguments in SAMPLE_ARGUMENTS])
    fragments = [*"<>{}[]\"'\\:, \n`", "<think>", "</think>", '<|"|>', "\\ud83d", "\\u12"]
    rendered_prompts = [
        render_prompt(family, tools=TOOLS, tool_choice=choice) for choice in ("auto", "required", "none")
    ]
    for _ in range(500):
        text = ""
        for _ in range(rng.randrange(1, 6)):
            start = rng.choice([0, sample.index("So.") + 3, rng.randrange(len(sample))])
            text += sample[start : start + rng.randrange(200)] + "".join(rng.choices(fragments, k=rng.randrange(3)))
        rendered = rng.choice(rendered_prompts)
        is_truncated = rng.random() < 0.5
        expected = parse_chunks(rendered, [text], is_truncated)
        assert parse_chunks(rendered, split_randomly(rng, text), is_truncated) == expected, text
