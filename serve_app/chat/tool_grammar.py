"""Builds the Lark grammar of a complete output: optional reasoning, then content or tool calls."""

import json
import re
from collections.abc import Iterable
from typing import Any

from actors.grammar.json_schema.lexemes import split_lexemes
from actors.protocol.request import GrammarSpec
from serve_app.chat.formats import GEMMA_QUOTE, ToolCallFormat
from serve_app.chat.lark_builder import LarkBuilder, escape_regex, join_alternatives, quote_literal
from serve_app.chat.output_format import OutputFormat
from serve_app.chat.tool_schema import (
    CONTEXT_KEYWORDS,
    ToolSchema,
    get_constraint_keywords,
    get_string_choices,
    is_simple_array,
    is_simple_object,
    is_simple_string,
)

_WHITESPACE_TERMINAL = r"/[ \n]{0,4}/"
# Matches a reference or `$id` in serialized JSON. The group is non-empty if it points into the root's definitions.
_REFERENCE_PATTERN = re.compile(r'"\$(?:ref|dynamicRef|recursiveRef|id)": "(#/(?:\$defs|definitions)/)?')
_CONSTANT_EXPRESSIONS = {"boolean": '("true" | "false" | "True" | "False")', "null": '("null" | "None")'}


def build_output_grammar(
    output_format: OutputFormat, content_constraint: GrammarSpec | None, special_tag_ids: dict[str, int]
) -> GrammarSpec:
    """`content_constraint` applies to the content. `special_tag_ids` maps tags that are special tokens to their ids."""
    builder = LarkBuilder(special_tag_ids)
    alternatives = _build_response_alternatives(builder, output_format, content_constraint is not None)
    reasoning = _build_reasoning(builder, output_format)
    grammar_text = "\n".join([f"start: {reasoning} {join_alternatives(alternatives)}", *builder.lines])
    schemas = tuple((name, schema_text) for schema_text, name in builder.schema_names.items())
    if output_format.requires_call:
        content_constraint = None
    return GrammarSpec("grammar", grammar_text, schemas, content_constraint, is_server_generated=True)


def _build_reasoning(builder: LarkBuilder, output_format: OutputFormat) -> str:
    reasoning_format = output_format.reasoning_format
    if reasoning_format is None or output_format.initial_state not in ("turn_start", "in_reasoning"):
        return ""
    text = builder.define_free_text([reasoning_format.end_tag])
    if output_format.content_type == "exact" or reasoning_format.has_channels:
        expression = builder.terminate_with(text, reasoning_format.end_tag + reasoning_format.end_suffix)
    else:
        expression = builder.terminate_with(text, reasoning_format.end_tag)
        expression += f" {builder.define_terminal(_WHITESPACE_TERMINAL)}"
    if output_format.initial_state == "in_reasoning":
        return expression
    start_tags = dict.fromkeys([reasoning_format.start_tag, reasoning_format.start_prefix + reasoning_format.start_tag])
    return f"({join_alternatives(map(builder.format_literal, start_tags))} {expression})?"


def _build_response_alternatives(
    builder: LarkBuilder, output_format: OutputFormat, has_content_constraint: bool
) -> list[str]:
    """Return the expressions for what may follow the reasoning: content, tool calls, or both alternatives."""
    reasoning_format = output_format.reasoning_format
    call_format = output_format.call_format
    channel_format = reasoning_format if reasoning_format and reasoning_format.has_channels else None
    is_continuation = output_format.initial_state == "in_content"

    excluded_starts = [escape_regex(reasoning_format.start_tag)] if reasoning_format else []
    if call_format and call_format.untagged_call_pattern:
        excluded_starts.append(call_format.untagged_call_pattern)
    free_text = builder.define_free_text(output_format.triggers, excluded_start="|".join(excluded_starts))

    alternatives = []
    if not output_format.requires_call:
        content_start = ""
        if channel_format and not is_continuation:
            content_start = builder.format_literal(channel_format.content_start_tag)
        # The grammar compiler binds `@answer` to the content constraint.
        alternatives.append(f"{content_start} {'@answer' if has_content_constraint else free_text}")
    if call_format is None or (is_continuation and (has_content_constraint or channel_format)):
        return alternatives

    if output_format.requires_call or has_content_constraint:
        calls = _build_calls(builder, output_format, call_format, leading_text=None)
    elif channel_format:
        calls = _build_calls(builder, output_format, call_format, leading_text=None)
        commentary = builder.terminate_with(free_text, channel_format.end_tag + channel_format.end_suffix)
        calls = f"({builder.format_literal(channel_format.commentary_tag)} {commentary})? {calls}"
    else:
        calls = _build_calls(builder, output_format, call_format, leading_text=free_text)
    return [*alternatives, calls]


def _build_calls(
    builder: LarkBuilder, output_format: OutputFormat, call_format: ToolCallFormat, leading_text: str | None
) -> str:
    """Return an expression for one or more calls. `leading_text` is the terminal of any content before them."""
    arguments_by_tool = {
        name: _ArgumentGrammarBuilder(builder, name, schema, call_format).build_arguments()
        for name, schema in output_format.tool_schemas.items()
    }
    alternatives = []
    for prefix, infix in call_format.delimiters:
        call = builder.define_rule(
            join_alternatives(
                f"{builder.format_literal(name + infix)} {arguments}" for name, arguments in arguments_by_tool.items()
            )
        )
        if leading_text:
            # Content can precede only a call that starts with a trigger.
            is_tagged = prefix.startswith(call_format.triggers)
            terminal = leading_text if is_tagged else builder.define_terminal(_WHITESPACE_TERMINAL)
            first_call = f"{builder.terminate_with(terminal, prefix)} {call}"
        elif prefix.startswith("{") and output_format.content_type == "json":
            # An untagged call and JSON content must be split into the same lexemes up to their first difference.
            first_call = join_alternatives(
                f"{_format_json_lexemes(prefix + name + infix)} {arguments}"
                for name, arguments in arguments_by_tool.items()
            )
        else:
            first_call = f"{builder.format_literal(prefix)} {call}"
        later_calls = ""
        if output_format.allows_parallel_calls and call_format.separator is not None:
            later_calls = f"({builder.format_literal(call_format.separator)} {call})*"
        alternatives.append(f"{first_call} {later_calls} {builder.format_literal(call_format.suffix)}")
    return join_alternatives(alternatives)


class _ArgumentGrammarBuilder:
    """Builds the grammar of one tool's arguments in a format's argument syntax.

    A value whose schema cannot be enforced in that syntax, such as one with `pattern`, is generated as JSON, which the
    argument parsers accept in every position.
    """

    def __init__(self, builder: LarkBuilder, tool_name: str, schema: ToolSchema, call_format: ToolCallFormat) -> None:
        self._builder = builder
        self._tool_name = tool_name
        self._schema = schema
        self._argument_syntax = call_format.argument_syntax
        self._xml_syntax = call_format.xml_syntax
        self._gemma_rules_by_node_id: dict[int, str] = {}

    def build_arguments(self) -> str:
        argument_syntax = self._argument_syntax
        root = self._schema.root
        # A subschema can be compiled separately only if all references point into the definitions copied to it.
        if argument_syntax != "json" and is_simple_object(root) and all(_REFERENCE_PATTERN.findall(json.dumps(root))):
            return self._build_xml_parameters(root) if argument_syntax == "xml" else self._define_gemma_rule(root)
        json_object = self._builder.define_schema(self._tool_name, root)
        return f'{json_object} "\\n"' if argument_syntax == "xml" else json_object

    def _build_json_value(self, node: Any) -> str:
        if isinstance(node, dict):
            if get_constraint_keywords(node) == {"type"} and str(node["type"]) in _CONSTANT_EXPRESSIONS:
                return _CONSTANT_EXPRESSIONS[node["type"]]
            root = self._schema.root
            inherited_keywords = CONTEXT_KEYWORDS if _REFERENCE_PATTERN.search(json.dumps(node)) else ("$schema",)
            node = node | {keyword: root[keyword] for keyword in inherited_keywords if keyword in root}
        return self._builder.define_schema(self._tool_name, node)

    def _build_raw_string(self, node: Any, end_text: str, excluded_tags: Iterable[str]) -> str | None:
        """Return an expression for an unescaped string and `end_text`, or None if `node` needs JSON."""
        builder = self._builder
        if is_simple_string(node):
            quantifier = f"{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}"
            return builder.terminate_with(builder.define_free_text(excluded_tags, quantifier), end_text)
        choices = get_string_choices(node)
        if not choices:
            return None
        return builder.terminate_with(builder.define_terminal(join_alternatives(map(quote_literal, choices))), end_text)

    def _build_xml_parameters(self, root: dict[str, Any]) -> str:
        elements = []
        for name, property_schema in root.get("properties", {}).items():
            start_tag = self._builder.format_literal(self._xml_syntax.name_prefix + name + self._xml_syntax.name_suffix)
            quantifier = "" if name in root.get("required", ()) else "?"
            elements.append(f"({start_tag} {self._build_xml_value(property_schema)}){quantifier}")
        return self._builder.define_rule(" ".join(elements)) if elements else ""

    def _build_xml_value(self, node: Any) -> str:
        """Return an expression for a value and its closing tag."""
        branches = self._schema.expand_union(node)
        builder = self._builder
        value_suffix = self._xml_syntax.value_suffix
        if not self._schema.is_raw_text(node):
            # If only a special token may follow a bounded number, llguidance computes an empty mask after the number.
            suffixes = dict.fromkeys([builder.format_literal(value_suffix), quote_literal(value_suffix)])
            return f"{join_alternatives(map(self._build_json_value, branches))} {join_alternatives(suffixes)}"
        return join_alternatives(
            self._build_raw_string(branch, value_suffix, self._xml_syntax.value_terminators)
            or builder.terminate_with(builder.define_terminal(_CONSTANT_EXPRESSIONS["null"]), value_suffix)
            for branch in branches
        )

    def _define_gemma_rule(self, node: Any) -> str:
        if id(node) not in self._gemma_rules_by_node_id:
            # The name is registered before the body is built, because a schema may be recursive.
            name = self._builder.allocate_name()
            self._gemma_rules_by_node_id[id(node)] = name
            body = join_alternatives(map(self._build_gemma_value, self._schema.expand_union(node)))
            self._builder.lines.append(f"{name}: {body}")
        return self._gemma_rules_by_node_id[id(node)]

    def _build_gemma_value(self, node: Any) -> str:
        string = self._build_raw_string(node, GEMMA_QUOTE, [GEMMA_QUOTE])
        if string:
            return f"{self._builder.format_literal(GEMMA_QUOTE)} {string}"
        if is_simple_object(node) and (node.get("properties") or node is self._schema.root):
            return f'"{{" {self._build_gemma_members(node)} "}}"'
        if is_simple_array(node):
            return f'"[" {self._build_gemma_items(node)} "]"'
        return self._build_json_value(node)

    def _build_gemma_items(self, node: dict[str, Any]) -> str:
        item = self._define_gemma_rule(node["items"])
        min_items = node.get("minItems", 0)
        max_items = node.get("maxItems")
        later_items = ""
        if max_items != 1:
            max_repeats = "" if max_items is None else max_items - 1
            later_items = f'("," {item}){{{max(min_items - 1, 0)},{max_repeats}}}'
        quantifier = "" if min_items else "?"
        return f"({item} {later_items}){quantifier}"

    def _build_gemma_members(self, node: dict[str, Any]) -> str:
        members = ""  # the rule for a non-empty list of the properties visited so far
        may_be_empty = True
        for name in sorted(node.get("properties", {}), key=str.lower):  # the order in which the template renders them
            member = f"{quote_literal(name + ':')} {self._define_gemma_rule(node['properties'][name])}"
            is_required = name in node.get("required", ())
            quantifier = "" if is_required else "?"
            alternatives = [f'{members} ("," {member}){quantifier}'] if members else []
            if may_be_empty:
                alternatives.append(member)
            members = self._builder.define_rule(join_alternatives(alternatives))
            if is_required:
                may_be_empty = False
        return f"{members}?" if members and may_be_empty else members


def _format_json_lexemes(text: str) -> str:
    """Return an expression for `text` with the lexeme boundaries that the JSON schema compiler uses."""
    return " ".join(map(quote_literal, split_lexemes(text)))
