"""Output grammars, run by the production grammar compiler and matchers."""

import contextlib
import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from actors.errors import RequestError
from actors.grammar.compiler import compile_grammar
from actors.grammar.matcher import GrammarBackend
from actors.grammar.vocabulary import Vocabulary
from actors.protocol.request import GrammarSpec
from serve_app.chat.conversation import Conversation, Message, Tool
from serve_app.chat.tool_schema import ToolSchema
from tests.chat.families import (
    CHATML_TEMPLATE,
    CLOCK_TOOL,
    FAMILIES,
    HELLO_MESSAGES,
    REASONING_PARSERS,
    WEATHER_TOOL,
    format_output,
    get_renderer,
    get_tokenizer,
    parse_chunks,
    render_prompt,
)

JSON_CONSTRAINT = GrammarSpec(
    "json", json.dumps({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]})
)
STRICT_WEATHER_TOOL = replace(WEATHER_TOOL, strict=True)
VALID_CALL = ("weather", {"city": "Köln", "days": 3})
INVALID_CALL = ("weather", {"city": "Köln", "days": 30})
CLOCK_CALL = ("clock", {})


def make_object_schema(definitions=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties), "$defs": definitions or {}}


NESTED_TOOL = Tool(
    "nested",
    parameters=make_object_schema(
        {"Tree": make_object_schema(kids={"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1})},
        code={"type": "string", "pattern": "^[0-9]{3}$"},
        either={"anyOf": [{"type": "integer", "minimum": 50}, {"type": "string", "maxLength": 2}]},
        flag={"type": "boolean"},
        free={},
        maybe={"anyOf": [{"type": "string", "minLength": 2}, {"type": "null"}]},
        pair={"type": "array", "items": {"type": ["number", "string"]}, "minItems": 2, "maxItems": 2},
        tree={"$ref": "#/$defs/Tree"},
        unit={"enum": ["C", "Celsius", "3"]},
    ),
)
NESTED_ARGUMENTS = {
    "either": 50,
    "flag": False,
    "free": 1,
    "maybe": None,
    "pair": [1.5, 2],
    "tree": {"kids": [{"kids": []}]},
    "unit": "3",
}
RECURSIVE_TOOL = Tool(
    "recursive", parameters={"properties": {"a b": {"$ref": "#"}}, "additionalProperties": {"type": "null"}}
)


class GrammarHarness:
    """Compiles a request's grammar for one family, and matches or samples outputs against it."""

    def __init__(self, family, tokenizer_directory):
        self.family = family
        self.tokenizer = get_tokenizer(family)
        self.tokenizer.save_pretrained(tokenizer_directory)
        self.vocabulary = Vocabulary(tokenizer_directory, len(self.tokenizer))
        self.matchers = GrammarBackend(tokenizer_directory, len(self.tokenizer))
        self.stop_ids = [self.tokenizer.eos_token_id, *get_renderer(family).stop_token_ids]
        self.supports_reasoning = REASONING_PARSERS[family] != "none"

    def compile_request(self, rendered=None, **fields):
        self.rendered = rendered or render_prompt(self.family, **fields)
        self.grammar = compile_grammar(self.rendered.grammar, self.vocabulary)

    def create_matcher(self):
        return self.matchers.create_matcher(self.grammar, self.stop_ids)

    def get_allowed_tokens(self, matcher):
        bitmask = self.matchers.fill_bitmasks([(matcher, [])])[0]
        return np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little")).tolist()

    def accepts_text(self, text):
        matcher = self.create_matcher()
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return (
            matcher.count_valid_tokens(tokens) == len(tokens)
            and all(matcher.automaton.consume_token(token) for token in tokens)
            and matcher.is_accepting
        )

    def accepts_output(self, reasoning="", content="", calls=()):
        reasoning = reasoning if self.supports_reasoning else ""
        return self.accepts_text(format_output(self.family, reasoning, content, calls))

    def generate(self, choose_token, max_tokens):
        """Return the generated text, or None if the grammar is not finished after `max_tokens`."""
        matcher = self.create_matcher()
        tokens = []
        while not matcher.is_finished:
            if len(tokens) == max_tokens:
                return None
            tokens.append(choose_token(self.get_allowed_tokens(matcher)))
            matcher.accept_token(tokens[-1])
        return self.tokenizer.decode([token for token in tokens if token not in self.stop_ids])


@pytest.fixture(scope="module", params=FAMILIES)
def harness(request, tmp_path_factory):
    return GrammarHarness(request.param, tmp_path_factory.mktemp("tokenizer"))


def test_grammar_is_omitted_for_unconstrained_request(harness):
    assert render_prompt(harness.family, tools=[WEATHER_TOOL], parallel_tool_calls=False).grammar is None
    assert render_prompt(harness.family, tools=[STRICT_WEATHER_TOOL], tool_choice="none").grammar is None
    assert render_prompt("llama3_json", content_constraint=JSON_CONSTRAINT).grammar is JSON_CONSTRAINT


def test_grammar_for_required_choice_accepts_only_valid_calls(harness):
    harness.compile_request(tools=[WEATHER_TOOL, CLOCK_TOOL], tool_choice="required")
    assert harness.accepts_output(calls=[VALID_CALL])
    assert harness.accepts_output("Hm.", calls=[CLOCK_CALL])
    assert harness.accepts_output(calls=[VALID_CALL, CLOCK_CALL]) == (harness.family != "harmony")
    for calls in ([INVALID_CALL], [("weather", {})], [("clock", {"a": 1})], [("other", {})], []):
        assert not harness.accepts_output("Hm.", calls=calls)
    assert not harness.accepts_output(content="No.")


def test_grammar_mask_allows_closing_tag_token_after_bounded_number(tmp_path):
    harness = GrammarHarness("glm47", tmp_path)
    harness.compile_request(tools=[WEATHER_TOOL], tool_choice="required")
    matcher = harness.create_matcher()
    for token_id in harness.tokenizer.encode(format_output("glm47", calls=[VALID_CALL]), add_special_tokens=False):
        assert token_id in harness.get_allowed_tokens(matcher)
        matcher.accept_token(token_id)


def test_grammar_rejects_undeclared_arguments(harness):
    undeclared_call = ("f", {"city": "Köln", "other": 1})
    harness.compile_request(
        tools=[Tool("f", parameters=make_object_schema(city={"type": "string"}))], tool_choice="required"
    )
    assert harness.accepts_output(calls=[("f", {"city": "Köln"})])
    assert not harness.accepts_output(calls=[undeclared_call])
    harness.compile_request(tools=[Tool("f", parameters={"type": "object", "properties": {}})], tool_choice="required")
    assert harness.accepts_output(calls=[("f", {})])
    assert not harness.accepts_output(calls=[undeclared_call])


def test_grammar_for_named_choice_forces_exactly_that_call(harness):
    fields = {"allowed_tools": ["weather"], "parallel_tool_calls": False, "reasoning_effort": "none"}
    harness.compile_request(tools=[WEATHER_TOOL, CLOCK_TOOL], tool_choice="required", **fields)
    assert harness.accepts_output(calls=[VALID_CALL])
    assert not harness.accepts_output(calls=[CLOCK_CALL])
    assert not harness.accepts_output(calls=[VALID_CALL, VALID_CALL])
    allowed_counts = []

    def choose_first(allowed_tokens):
        allowed_counts.append(len(allowed_tokens))
        return allowed_tokens[0]

    harness.generate(choose_first, 20)
    assert allowed_counts.count(1) >= 15


def test_grammar_enforces_strict_tools_with_auto_choice(harness):
    lenient = Tool("lenient", parameters={"properties": {"a": {"type": "integer", "not": {"pattern": "(?<=x)"}}}})
    harness.compile_request(tools=[STRICT_WEATHER_TOOL, CLOCK_TOOL, lenient])
    assert harness.accepts_output(content="Just <b>text</b>.\n")
    assert harness.accepts_output("Hm.", content='{"a": 1}')
    assert harness.accepts_output(calls=[VALID_CALL])
    assert harness.accepts_output("Hm.", "I will look.\n", [VALID_CALL])
    assert harness.accepts_output(calls=[("lenient", {"a": 1})])
    assert not harness.accepts_output(calls=[INVALID_CALL])
    assert not harness.accepts_output(content="I will look.", calls=[INVALID_CALL])


def test_grammar_enforces_allowed_tools_with_auto_choice(harness):
    harness.compile_request(tools=[WEATHER_TOOL, CLOCK_TOOL], allowed_tools=["clock"])
    assert harness.accepts_output(calls=[CLOCK_CALL])
    assert harness.accepts_output(content="No.")
    assert not harness.accepts_output(calls=[VALID_CALL])


def test_grammar_with_tools_and_schema_accepts_call_or_valid_content(harness):
    harness.compile_request(tools=[WEATHER_TOOL], content_constraint=JSON_CONSTRAINT)
    for reasoning in ("", "Hm."):
        assert harness.accepts_output(reasoning, calls=[VALID_CALL])
        assert harness.accepts_output(reasoning, '{"a": 1}')
        assert not harness.accepts_output(reasoning, "Prose.")
        assert not harness.accepts_output(reasoning, '{"a": "b"}')


@pytest.mark.parametrize("harness", ["llama3_json"], indirect=True)
@pytest.mark.parametrize(
    "schema", [{"type": "object"}, make_object_schema(name={"type": "string"}, age={"type": "integer"})]
)
def test_grammar_accepts_content_that_starts_like_untagged_call(harness, schema):
    harness.compile_request(tools=[WEATHER_TOOL], content_constraint=GrammarSpec("json", json.dumps(schema)))
    assert harness.accepts_output(calls=[VALID_CALL])
    for text in ('{"name": "Bob", "age": 3}', '{"name": "weather", "age": 3}'):
        assert harness.accepts_output(content=text)
        assert parse_chunks(harness.rendered, list(text)).content == text


@pytest.mark.parametrize("family", ["qwen3_xml", "gemma4", "glm45", "minimax_m2"])
def test_malformed_schema_raises_only_request_error(family):
    rng = random.Random(0)
    keywords = ["type", "properties", "required", "items", "enum", "const", "anyOf", "allOf", "$ref", "minLength", "a"]
    leaf_values = ["object", "string", "array", "#", "#/properties/a", "#/a/0", "a", -1, 2, None, True, [], {}]

    def generate_node(depth):
        if depth == 0 or rng.random() < 0.4:
            return rng.choice(leaf_values)
        if rng.random() < 0.3:
            return [generate_node(depth - 1)]
        return {key: generate_node(depth - 1) for key in rng.sample(keywords, 2)}

    for _ in range(300):
        tool = Tool(
            "f",
            parameters=make_object_schema(a=generate_node(3))
            | rng.choice([{}, {rng.choice(keywords): generate_node(2)}]),
        )
        with contextlib.suppress(RequestError):
            rendered = render_prompt(family, tools=[replace(tool, strict=rng.random() < 0.7), STRICT_WEATHER_TOOL])
            assert parse_chunks(rendered, [format_output(family, calls=[("f", {"a": 1})])]).calls[0].name == "f"


@pytest.mark.parametrize("definition", [{"enum": ["x" * 100_000]}, {"type": "array", "title": "x" * 100_000}])
def test_grammar_size_limit_rejects_repeated_large_definition(definition):
    properties = {f"p{index}": {"$ref": "#/$defs/Shared"} for index in range(100)}
    with pytest.raises(RequestError, match="expand to more than"):
        render_prompt(
            "qwen3_xml",
            tools=[Tool("f", parameters=make_object_schema({"Shared": definition}, **properties), strict=True)],
        )


def test_grammar_keeps_definitions_of_each_tool_separate(harness):
    first, second = (
        Tool(json_type, parameters=make_object_schema({"Item": {"type": json_type}}, item={"$ref": "#/$defs/Item"}))
        for json_type in ("integer", "array")
    )
    harness.compile_request(tools=[first, second], tool_choice="required")
    assert harness.accepts_output(calls=[("integer", {"item": 1})])
    assert harness.accepts_output(calls=[("array", {"item": []})])
    assert not harness.accepts_output(calls=[("integer", {"item": []})])
    assert not harness.accepts_output(calls=[("array", {"item": 1})])


def test_grammar_enforces_nested_values_in_native_syntax(harness):
    properties = {key: NESTED_TOOL.parameters["properties"][key] for key in NESTED_ARGUMENTS}
    harness.compile_request(
        tools=[Tool("nested", parameters=make_object_schema(NESTED_TOOL.parameters["$defs"], **properties))],
        tool_choice="required",
    )
    assert harness.accepts_output(calls=[("nested", NESTED_ARGUMENTS)])
    for override in ({"either": 49}, {"maybe": "a"}, {"pair": [1]}, {"tree": {"kids": [{}]}}, {"unit": "F"}):
        assert not harness.accepts_output(calls=[("nested", NESTED_ARGUMENTS | override)])


def test_grammar_rejects_unenforceable_schema(harness):
    with pytest.raises(RequestError):
        harness.compile_request(
            tools=[Tool("f", parameters=make_object_schema(a={"$ref": "#/$defs/Missing"}))], tool_choice="required"
        )


@pytest.mark.parametrize("mode", ["model opens", "template opens", "off"])
@pytest.mark.parametrize(
    ("constraint", "content"),
    [
        (JSON_CONSTRAINT, '{"a": 1}'),
        (GrammarSpec("regex", r"\n? [0-9]+ "), "\n 12 "),
        (GrammarSpec("choice", '["yes", "no"]'), "no"),
        (GrammarSpec("grammar", 'start: "a" "b"+'), "abb"),
    ],
)
@pytest.mark.parametrize("harness", ["hermes", "generic"], indirect=True)
def test_content_constraint_applies_after_reasoning(harness, mode, constraint, content):
    renderer = get_renderer(harness.family, CHATML_TEMPLATE + ("<think>\n" if mode == "template opens" else ""))
    messages = [*HELLO_MESSAGES, Message("assistant", "a</think>b"), *HELLO_MESSAGES]
    effort = "none" if mode == "off" else None
    harness.compile_request(
        renderer.render_conversation(Conversation(messages, content_constraint=constraint, reasoning_effort=effort))
    )
    reasoning_by_mode = {
        "model opens": "<think>\nFree {text.\n</think>\n\n",
        "template opens": "Free {text.</think>\n\n",
        "off": "",
    }
    assert harness.accepts_text(reasoning_by_mode[mode] + content)
    assert not harness.accepts_text(reasoning_by_mode[mode] + "```" + content)
    assert harness.accepts_text(content) == (mode != "template opens")
    assert mode != "off" or not harness.accepts_text(reasoning_by_mode["model opens"] + content)
    parsed = parse_chunks(harness.rendered, list(reasoning_by_mode[mode] + content))
    assert (parsed.reasoning, parsed.content) == ("" if mode == "off" else "Free {text.", content)


def test_thinking_budget_end_tokens_match_grammar_and_roll_back(harness):
    harness.compile_request(tools=[WEATHER_TOOL], tool_choice="required", thinking_budget=2)
    if not harness.supports_reasoning:
        assert harness.rendered.thinking_budget is None
        return
    budget = harness.rendered.thinking_budget
    matcher = harness.create_matcher()
    for token in budget.start_token_ids + harness.tokenizer.encode(" <", add_special_tokens=False):
        matcher.accept_token(token)
    initial_tokens = harness.get_allowed_tokens(matcher)
    assert matcher.automaton.consume_tokens(budget.end_token_ids)
    assert harness.get_allowed_tokens(matcher) != initial_tokens
    assert matcher.automaton.rollback(len(budget.end_token_ids))
    assert harness.get_allowed_tokens(matcher) == initial_tokens


def test_grammar_bounds_whitespace(harness):
    tool = Tool(
        "f",
        parameters=make_object_schema(a={"type": "integer", "maximum": 9, "minimum": 0})
        | {"additionalProperties": False},
    )
    harness.compile_request(tools=[tool], tool_choice="required", parallel_tool_calls=False, reasoning_effort="none")
    whitespace_tokens = {
        token for token in range(len(harness.tokenizer)) if harness.tokenizer.decode([token]).isspace()
    }
    text = harness.generate(lambda allowed: min(allowed, key=lambda token: token not in whitespace_tokens), 200)
    assert parse_chunks(harness.rendered, [text]).decoded_calls == [("f", {"a": 0})]


def test_grammar_samples_parse_to_valid_calls(harness):
    rng = random.Random(harness.family)
    tokenizer = harness.tokenizer
    markup = format_output(harness.family, "a", "b", [VALID_CALL]) + "null None </parameter>"
    byte_level_markup = markup.replace("\n", "Ċ").replace(" ", "Ġ")
    markup_bytes = tokenizer.convert_tokens_to_ids([character for character in byte_level_markup if character < "ȿ"])
    delimiter_tokens = {
        token for token in range(len(tokenizer)) if re.search(r'^<.+>$|["\]},]', tokenizer.decode([token]))
    }
    tools = {tool.name: replace(tool, strict=True) for tool in (WEATHER_TOOL, CLOCK_TOOL, NESTED_TOOL, RECURSIVE_TOOL)}
    tag_sequences = [
        tokenizer.encode(tag, add_special_tokens=False) for tag in ("\n</parameter>\n", "</think>", "<tool_call>")
    ]
    queued_tokens = []

    def choose_token(allowed_tokens):
        """Sample with a bias towards ending values, and towards generating tags as ordinary tokens."""
        if queued_tokens and queued_tokens[0] in allowed_tokens:
            return queued_tokens.pop(0)
        queued_tokens.clear()
        if rng.random() < 0.4:
            start = rng.randrange(len(markup_bytes))
            queued_tokens.extend(rng.choice([*tag_sequences, markup_bytes[start : start + 20]]))
        if rng.random() < 0.6:
            return rng.choice([token for token in allowed_tokens if token in delimiter_tokens] or allowed_tokens)
        return rng.choice(allowed_tokens)

    called_names = set()
    for fields in ({"tool_choice": "required"}, {}, {"content_constraint": JSON_CONSTRAINT}):
        harness.compile_request(tools=list(tools.values()), **fields)
        for _ in range(16):
            text = harness.generate(choose_token, 600)
            if text is None:
                continue
            parsed = parse_chunks(harness.rendered, [text])
            for name, arguments in parsed.decoded_calls:
                jsonschema.validate(arguments, tools[name].parameters or {"maxProperties": 0})
                called_names.add(name)
            if "tool_choice" in fields:
                assert parsed.calls and not parsed.content, text
            elif "content_constraint" in fields and not parsed.calls:
                jsonschema.validate(json.loads(parsed.content), json.loads(JSON_CONSTRAINT.text))
    assert called_names == set(tools)


def test_resolve_ref_indexes_list_without_iterating():
    class NonIterableList(list):
        __iter__ = None

    schema = ToolSchema({"anyOf": NonIterableList(["a", "b"])})
    assert [schema.resolve_ref(f"#/anyOf/{segment}") for segment in ("1", "2", "01", "-1", "x")] == [
        "b",
        None,
        None,
        None,
        None,
    ]


@pytest.mark.parametrize(("colors", "is_valid"), [(["red", "blue"], True), (["red", "red"], False)])
def test_masks_enforce_unique_items_in_arguments(harness, colors, is_valid):
    """The whole output is one draft, so the filter also looks ahead across reasoning and special tokens."""
    schema = make_object_schema(colors={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
    harness.compile_request(tools=[Tool("submit", parameters=schema)], tool_choice="required")
    reasoning = 'Is ["a", "a"] a set?' if harness.supports_reasoning else ""
    text = format_output(harness.family, reasoning, "", [("submit", {"colors": "VALUE"})])
    text = re.sub(r'(<\|"\|>|"|)VALUE\1', json.dumps(colors), text)
    tokens = harness.tokenizer.encode(text, add_special_tokens=False)
    assert harness.accepts_text(text)
    matcher = harness.create_matcher()
    masks = harness.matchers.fill_bitmasks([(matcher, tokens)])
    matcher.unique_items_filter = None
    unfiltered_masks = harness.matchers.fill_bitmasks([(matcher, tokens)])
    is_removed = np.unpackbits((masks ^ unfiltered_masks).view(np.uint8), axis=1, bitorder="little")
    assert is_removed[np.arange(len(tokens)), tokens].any() != is_valid
