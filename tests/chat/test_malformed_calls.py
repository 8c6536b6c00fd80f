"""Recovery from malformed tool calls, and the guarantee that arguments are valid JSON for any output."""

import json
import random
import re

import pytest

from serve_app.chat.conversation import Tool
from serve_app.chat.formats import GEMMA_QUOTE, REASONING_FORMATS, TOOL_CALL_FORMATS
from tests.chat.families import (
    FAMILIES,
    ParsedCall,
    ParsedOutput,
    format_output,
    parse_at_every_split,
    parse_chunks,
    render_prompt,
    split_randomly,
)

SAVE_TOOL = Tool(
    "save",
    parameters={"properties": {"path": {"type": "string"}, "body": {"type": "string"}, "tags": {"type": "array"}}},
)
FIND_TOOL = Tool("find", parameters={"properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}})
TOOLS = [SAVE_TOOL, FIND_TOOL]
PATH_AND_BODY = {"path": "a.txt", "body": "hi"}
BODY_ELEMENT = "<parameter=body>\nhi\n</parameter>\n"
SYNTAX_FRAGMENTS = [
    *"{}[]()<>\"'\\:=,` \n\t\0\x0b\xa0-.0e",
    *["null", "True", "NaN", "1e999", "\\u12", "\\ud83d", GEMMA_QUOTE, "<parameter=", "</parameter>", "</function>"],
]


def assert_single_call(family, text, name, expected_arguments):
    parsed = parse_at_every_split(render_prompt(family, tools=TOOLS), text)
    assert (parsed.content, parsed.decoded_calls) == ("", [(name, expected_arguments)])


def load_strict_json(text):
    def reject_constant(name):
        raise ValueError(f"{name} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def generate_string(rng):
    return "".join(rng.choices(["a", "b c", "Köln", "🫠", "key", *"{}[]()<>\"'\\:=,`\n "], k=rng.randrange(8)))


def generate_value(rng, depth):
    if depth and rng.random() < 0.3:
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if depth and rng.random() < 0.3:
        return {key: generate_value(rng, depth - 1) for key in rng.sample("abc", rng.randrange(3))}
    return rng.choice([generate_string(rng), generate_string(rng), 7, -2.5e-9, True, None])


def generate_calls(rng):
    calls = [
        ("save", {"path": generate_string(rng), "body": generate_string(rng), "tags": [generate_value(rng, 2)]}),
        ("find", {"query": generate_string(rng), "limit": rng.randrange(100)}),
    ]
    return rng.sample(calls, rng.randint(1, 2))


def corrupt_text(rng, text):
    """Delete, duplicate, replace or insert one tag, word or character, or drop a suffix."""
    lexemes = re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]|\w+|.", text, re.DOTALL) or [""]
    index = rng.randrange(len(lexemes))
    lexeme = lexemes[index]
    if rng.random() < 0.1:
        return "".join(lexemes[:index])
    fragment = rng.choice(SYNTAX_FRAGMENTS)
    lexemes[index] = rng.choice(["", lexeme[:-1], lexeme * 2, fragment, lexeme + fragment, rng.choice(lexemes)])
    return "".join(lexemes)


@pytest.mark.parametrize(
    ("parameters", "expected_arguments"),
    [
        ("<parameter=path>\na.txt\n" + BODY_ELEMENT, PATH_AND_BODY),
        ("<parameter=path>a.txt<parameter=body>hi", PATH_AND_BODY),
        *(
            (f"<parameter=path>\na.txt\n{tag}\n<parameter=body>\nhi\n{tag.replace('path', 'body')}\n", PATH_AND_BODY)
            for tag in ("</paramter>", "</parameter", "</param>", "<parameter>", "</parameter=path>", "</path>")
        ),
        ("<parameter=path\na.txt\n</parameter>\n" + BODY_ELEMENT, PATH_AND_BODY),
        ("<parameter=path>\na.txt\n</parameter>\n<parameter=body\nhi\n</parameter>\n", PATH_AND_BODY),
        ('<parameter name="path">\na.txt\n</parameter>\n<paramter=body>\nhi\n</parameter>\n', PATH_AND_BODY),
        ("</parameter>\n" + BODY_ELEMENT, {"body": "hi"}),
        ('<parameter=tags>\n["a", 1\n' + BODY_ELEMENT, {"tags": ["a", 1], "body": "hi"}),
        ("<parameter=body>\n<p>hi</p>\n", {"body": "<p>hi</p>"}),
    ],
)
def test_xml_parser_recovers_from_malformed_tags(parameters, expected_arguments):
    text = f"<tool_call>\n<function=save>\n{parameters}</function>\n</tool_call>"
    assert_single_call("qwen3_xml", text, "save", expected_arguments)


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n<function=save\n{BODY_ELEMENT}</function>\n</tool_call>",
        f"<tool_call>\nfunction=save>\n{BODY_ELEMENT}</function>\n</tool_call>",
        f"<tool_call>\n<function=save>\n{BODY_ELEMENT}</functon>\n</tool_call>",
        "<tool_call>\n<function=save>\n<parameter=body>\nhi\n</function>",
        "<tool_call>\n<function=save>\n<parameter=body>\nhi\n</tool_call>",
    ],
)
def test_xml_parser_recovers_from_malformed_function_element(text):
    assert_single_call("qwen3_xml", text, "save", {"body": "hi"})


@pytest.mark.parametrize(
    "body", ["a\n<parameter=other>\nb", "a\n<parameter=path>\nb", '</param>\n<param name="tags">', "<body></body>"]
)
def test_xml_parser_keeps_quoted_markup_in_value(body):
    arguments = {"path": "a.txt", "body": body}
    assert_single_call("qwen3_xml", format_output("qwen3_xml", calls=[("save", arguments)]), "save", arguments)


@pytest.mark.parametrize(
    ("family", "query"), [("qwen3_xml", "a\n<parameter=limit>\n3"), ("gemma4", "a}<tool_call|><|tool_call>")]
)
def test_parser_applies_no_recovery_under_grammar(family, query):
    calls = [("find", {"query": query})]
    parsed = parse_at_every_split(
        render_prompt(family, tools=TOOLS, tool_choice="required"), format_output(family, calls=calls)
    )
    assert parsed.decoded_calls == calls


@pytest.mark.parametrize(
    ("arguments", "expected_arguments"),
    [
        ("{query:red bootsQ}", {"query": "red boots"}),
        ("{query:red, tall bootsQ,limit:2}", {"query": "red, tall boots", "limit": 2}),
        ("{query:Qred boots}", {"query": "red boots"}),
        ("{query:Qred boots,limit:2}", {"query": "red boots", "limit": 2}),
        ("{query:Qred,size:QtallQ}", {"query": "red", "size": "tall"}),
        ("{query:red,size:tall}", {"query": "red", "size": "tall"}),
        ("{query:Qsay QyesQ twiceQ}", {"query": 'say "yes" twice'}),
        ("{query:Qsay QyesQQ}", {"query": 'say "yes"'}),
        ("{query:QbootsQQ}", {"query": "boots"}),
        ("{query:QbootsQlimit:2}", {"query": "boots", "limit": 2}),
        ("{limit:2query:QbootsQ}", {"query": "boots", "limit": 2}),
        ("{query:QbootsQ", {"query": "boots"}),
        ("(query=QbootsQ, limit=2)", {"query": "boots", "limit": 2}),
        ("(limit=2, query=Qa (b)Q)", {"query": "a (b)", "limit": 2}),
        ("(query='boots', sizes=(1, 2))", {"query": "boots", "sizes": [1, 2]}),
        ("({query:QbootsQ})", {"query": "boots"}),
        ("()", {}),
    ],
)
def test_gemma_parser_recovers_from_malformed_arguments(arguments, expected_arguments):
    text = f"<|tool_call>call:find{arguments.replace('Q', GEMMA_QUOTE)}<tool_call|>"
    assert_single_call("gemma4", text, "find", expected_arguments)


@pytest.mark.parametrize(
    ("arguments", "expected_arguments"),
    [
        ('{"query": "x",}}', {"query": "x"}),
        ('{"query": "x"},}', {"query": "x"}),
        ('{"query": "x"', {"query": "x"}),
        ('{"query": "x}}', {"query": "x"}),
        ('{"query": x"}}', {"query": "x"}),
        ('{"query": "x", "limit": }}', {"query": "x"}),
        ('{"query": "x" "limit": 2}}', {"query": "x", "limit": 2}),
        ('{"limit": 2 "query" "x"}}', {"query": "x", "limit": 2}),
        ('{"query": "x, "limit": 2}}', {"query": "x", "limit": 2}),
        ('{"query": "say "yes" twice"}}', {"query": 'say "yes" twice'}),
        ('{,"sizes": [1,, 2,}}', {"sizes": [1, 2]}),
        ('{"limit":\xa02}}', {"limit": 2}),
        ('"{\\"query\\": \\"x\\","}', {"query": "x"}),
        ('"boots"}', {"arguments": "boots"}),
        ("[1e999]}", {"arguments": ["Infinity"]}),
    ],
)
def test_hermes_parser_repairs_malformed_json(arguments, expected_arguments):
    text = f'<tool_call>\n{{"name": "find", "arguments": {arguments}\n</tool_call>'
    assert_single_call("hermes", text, "find", expected_arguments)


def test_mistral_parser_closes_call_at_next_trigger():
    text = '[TOOL_CALLS]find[ARGS]{"query": "x"[TOOL_CALLS]find[ARGS]{"limit": 2[TOOL_CALLS]find[ARGS]{}'
    parsed = parse_at_every_split(render_prompt("mistral", tools=TOOLS), text)
    assert parsed.decoded_calls == [("find", {"query": "x"}), ("find", {"limit": 2}), ("find", {})]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>find<|channel|>commentary to=functions.find<|message|>",
        "<|channel|>commentary<|end|><|start|>assistant<|channel|>commentary to=functions.find<|message|>",
        "<|channel|><|channel|>commentary to=functions.find <|channel|>commentary<|message|>",
        "<|channel|>to=functions.find<|message|>",
        "<|channel|>commentary to=functions.find <|constrain|>json",
        " to=functions.find <|constrain|>json<|message|>",
    ],
)
def test_harmony_parser_recovers_call_from_malformed_header(header):
    text = f'<|channel|>analysis<|message|>hm<|end|><|start|>assistant{header}{{"query":"x"}}'
    assert parse_at_every_split(render_prompt("harmony", tools=TOOLS), text) == ParsedOutput(
        "hm", "", [ParsedCall("find", '{"query":"x"}')]
    )


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize(
    "text",
    [
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary<|channel|>final<|message|>Hi",
        "<|channel|>analysis<|message|>hm<|end|><|channel|>commentary to=x<|end|><|channel|>final<|message|>Hi",
        "<|channel|>analysis<|message|>hm<|end|><|start|>final<|message|>Hi",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final Hi",
        "<|channel|>analysis<|message|>hm<|start|>assistant<|channel|>final<|message|>Hi",
        "<|channel|>analysis hm<|end|><|start|>assistant<|channel|>final<|message|>Hi",
    ],
)
def test_harmony_parser_keeps_malformed_header_out_of_content(text, tools):
    assert parse_at_every_split(render_prompt("harmony", tools=tools), text) == ParsedOutput("hm", "Hi")


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_preserves_well_formed_calls(family):
    rng = random.Random(family)
    rendered = render_prompt(family, tools=TOOLS)
    for _ in range(150):
        calls = generate_calls(rng)
        text = format_output(family, calls=calls)
        parsed = parse_chunks(rendered, split_randomly(rng, text))
        assert (parsed.content, parsed.decoded_calls) == ("", calls), text


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_returns_json_object_for_corrupted_calls(family):
    rng = random.Random(family)
    rendered_prompts = [
        render_prompt(family, tools=TOOLS, tool_choice=choice) for choice in ("auto", "auto", "auto", "required")
    ]
    num_samples = 400
    num_recovered_calls = 0
    for _ in range(num_samples):
        text = format_output(family, calls=generate_calls(rng))
        for _ in range(rng.randint(1, 4)):
            text = corrupt_text(rng, text)
        rendered = rng.choice(rendered_prompts)
        parsed = parse_chunks(rendered, [text])
        assert parse_chunks(rendered, split_randomly(rng, text)) == parsed, text
        for call in parsed.calls:
            assert isinstance(load_strict_json(call.arguments), dict), text
        num_recovered_calls += len(parsed.calls)

        # A truncated output gives a prefix of the arguments that the complete output gives.
        truncated_text = text[: rng.randint(0, len(text))]
        truncated = parse_chunks(rendered, [truncated_text], is_truncated=True)
        assert parse_chunks(rendered, split_randomly(rng, truncated_text), is_truncated=True) == truncated, (
            truncated_text
        )
        for call, complete_call in zip(truncated.calls, parsed.calls, strict=False):
            assert call.name == complete_call.name and complete_call.arguments.startswith(call.arguments), (
                truncated_text
            )
    assert num_recovered_calls > num_samples // 2


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_buffers_bounded_text(family):
    """Each chunk rescans the buffered text, so parsing is linear only if that is bounded."""
    prefix = format_output(family, calls=[("save", {"body": "#"})]).partition("#")[0]
    for unit in ("a", " ", "\n", ",a:1", "}", "<", "<a", '" ', GEMMA_QUOTE + " ", "</parameter> "):
        parser = render_prompt(family, tools=TOOLS).create_parser()
        parser.feed(prefix)
        for _ in range(15):
            parser.feed(unit * (100 // len(unit)))
            assert len(parser._buffer.text) - parser._buffer.position < 600, unit


@pytest.mark.parametrize("output_format", [*TOOL_CALL_FORMATS.values(), *REASONING_FORMATS.values()])
def test_format_lists_every_tag_that_it_generates(output_format):
    if hasattr(output_format, "delimiters"):
        literals = [output_format.separator or "", output_format.suffix, *sum(output_format.delimiters, ())]
    else:
        literals = [output_format.start_tag, output_format.end_tag, output_format.end_suffix]
        literals += [output_format.content_start_tag, output_format.commentary_tag]
    text = " ".join([*literals, *output_format.triggers, *output_format.stop_tags])
    assert set(re.findall(r"<[^<>\s]+>|\[[A-Z_/]+\]", text)) <= set(output_format.tags)


@pytest.mark.parametrize("suffix", ["\n</parameter>", "</parameter>\n</parameter>", ",", ">"])
def test_xml_value_excludes_closing_tag_with_redundant_suffix(suffix):
    elements = f"<parameter=path>\na.txt\n</parameter>{suffix}\n<parameter=body>\nhi\n</parameter>{suffix}\n"
    text = f"<tool_call>\n<function=save>\n{elements}</function>\n</tool_call>"
    assert_single_call("qwen3_xml", text, "save", PATH_AND_BODY)
