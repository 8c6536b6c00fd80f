"""Incrementally converts a tool call's arguments, in any format's syntax, to a valid JSON object."""

import difflib
import functools
import json
import re
from typing import NamedTuple

import regex

from actors.grammar.json_schema.constraints import get_json_type
from serve_app.chat.formats import ToolCallFormat
from serve_app.chat.json_repair import JsonRepairer, escape_string, quote_string, to_json_literal
from serve_app.chat.text_buffer import END_OF_OUTPUT, Reader, TextBuffer, TextSink, compile_alternatives, discard_text
from serve_app.chat.tool_schema import ToolSchema
from serve_app.chat.xml_syntax import XmlSyntax

_MAX_SCALAR_LENGTH = 64  # a longer raw value is not treated as a number or a constant
_MIN_TAG_SIMILARITY = 0.7  # of a misspelled closing tag: for `</parameter>`, accepts `</param>` but not `</parent>`

_SPACE = r"\s{0,64}"
_TEXT_SPAN = re.compile(r"[^<]*")
_VALUE_SPAN = re.compile(rf"(?:[^<\n]+|\n(?=[^<{END_OF_OUTPUT}]))*")  # text that cannot start the end of a value
_POSSIBLE_VALUE_END = regex.compile(rf"\n?[<{END_OF_OUTPUT}]")


class _XmlPatterns(NamedTuple):
    parameter_start: regex.Pattern
    function_end: regex.Pattern
    value_end: regex.Pattern  # a closing tag is part of the value unless more of the call's markup follows it
    redundant_value_end: regex.Pattern  # a closing tag that duplicates of itself or a separator follow
    next_parameter: regex.Pattern
    misspelled_value_end: regex.Pattern
    missing_value_end: regex.Pattern


@functools.cache
def _compile_xml_patterns(syntax: XmlSyntax) -> _XmlPatterns:
    name_prefix = regex.escape(syntax.name_prefix)
    closing_tag = regex.escape(syntax.closing_tag)
    padding = "\n" if syntax.pads_values else ""
    optional_padding = r"\n?" if syntax.pads_values else ""
    value_end = f"{optional_padding}{closing_tag}{_SPACE}"
    call_end = f"{syntax.call_end_pattern}|{END_OF_OUTPUT}"
    next_markup = f"{_SPACE}(?P<rest>{name_prefix}|{call_end})"
    # Without padding, a repeated closing tag cannot be told from a value that ends in one.
    repeated_markup = f"{closing_tag}|[,;>]" if syntax.pads_values else "[,;>]"
    return _XmlPatterns(
        parameter_start=regex.compile(syntax.lenient_start_pattern),
        function_end=regex.compile(syntax.function_end_pattern),
        value_end=compile_alternatives(
            f"{value_end}(?P<rest>{name_prefix}|{syntax.function_end_pattern}|{END_OF_OUTPUT})",
            rf"\n?(?P<rest>{regex.escape(syntax.call_end)})" if syntax.call_end else "",
        ),
        redundant_value_end=regex.compile(
            f"{padding}{closing_tag}(?:{_SPACE}(?:{repeated_markup})){{1,4}}{next_markup}"
        ),
        next_parameter=compile_alternatives(
            rf"\n?(?P<rest>{syntax.start_pattern})", f"{value_end}(?P<rest>{syntax.lenient_start_pattern})"
        ),
        misspelled_value_end=regex.compile(
            rf"{optional_padding}(?P<tag><[^<>\n{END_OF_OUTPUT}]{{1,280}}>?){next_markup}"
        ),
        missing_value_end=regex.compile(rf"\n?(?P<rest>{call_end})"),
    )


def read_arguments(
    buffer: TextBuffer, sink: TextSink, call_format: ToolCallFormat, schema: ToolSchema, is_constrained: bool
) -> Reader[None]:
    """Read one call's arguments from `buffer`, and pass a valid JSON object to `sink` in fragments.

    `is_constrained` is True if a grammar produced the output, so that no error recovery applies.
    """
    yield from buffer.read_whitespace()
    if call_format.argument_syntax == "xml" and (yield from buffer.peek()) != "{":
        yield from _XmlArgumentParser(buffer, sink, call_format, schema, is_constrained).read_parameters()
    else:
        yield from JsonRepairer(buffer, sink, call_format, is_constrained).read_object()


class _XmlArgumentParser:
    """Reads the parameter elements of one call. `schema` determines the values' types."""

    def __init__(
        self, buffer: TextBuffer, sink: TextSink, call_format: ToolCallFormat, schema: ToolSchema, is_constrained: bool
    ) -> None:
        self._buffer = buffer
        self._sink = sink
        self._call_format = call_format
        self._syntax = call_format.xml_syntax
        self._patterns = _compile_xml_patterns(self._syntax)
        self._schema = schema
        self._is_constrained = is_constrained
        self._seen_names: set[str] = set()

    def read_parameters(self) -> Reader[None]:
        """Read up to the end of the function element. Text outside a parameter element is discarded."""
        buffer = self._buffer
        self._sink("{")
        while True:
            yield from buffer.read_span(_TEXT_SPAN, discard_text)
            if not (yield from buffer.peek()) or (yield from buffer.peek_match(self._patterns.function_end)):
                break
            start_tag = yield from buffer.read_match(self._patterns.parameter_start)
            if not start_tag:
                buffer.consume_character()
                continue
            name = self._normalize_name(start_tag["name"])
            separator = ", " if self._seen_names else ""
            self._sink(f"{separator}{quote_string(name)}: ")
            self._seen_names.add(name)
            if self._syntax.pads_values and start_tag["tag_end"] == ">" and (yield from buffer.peek()) == "\n":
                buffer.consume_character()
            yield from self._read_value(name)
        self._sink("}")

    def _normalize_name(self, name: str) -> str:
        return name if name in self._schema.properties else name.strip(" \r\"'")

    def _read_value(self, name: str) -> Reader[None]:
        property_schema = self._schema.properties.get(name)
        json_types = self._schema.get_json_types(property_schema)
        if "string" not in json_types:
            yield from self._buffer.read_whitespace()
        first_character = yield from self._buffer.peek()
        # A grammar generates as JSON every value that it cannot constrain as raw text.
        is_grammar_json = self._is_constrained and not self._schema.is_raw_text(property_schema)
        if is_grammar_json or ("string" not in json_types and first_character in ("{", "[", '"')):
            yield from JsonRepairer(self._buffer, self._sink, self._call_format, self._is_constrained).read_value()
            yield from self._read_raw_text(name, discard_text)
            return
        if json_types == {"string"}:
            self._sink('"')
            yield from self._read_raw_text(name, lambda text: self._sink(escape_string(text)))
            self._sink('"')
            return
        container_type = {"{": "object", "[": "array"}.get(first_character)
        writer = _RawValueWriter(self._sink, json_types, may_be_container=container_type in json_types)
        yield from self._read_raw_text(name, writer.write)
        writer.close()

    def _read_raw_text(self, name: str, sink: TextSink) -> Reader[None]:
        """Pass to `sink` the text up to the end of parameter `name`, and consume its closing tag."""
        buffer = self._buffer
        while True:
            yield from buffer.read_span(_VALUE_SPAN, sink)
            if not (yield from buffer.peek()):
                return
            if (yield from buffer.peek_match(_POSSIBLE_VALUE_END)):
                value_end = yield from self._match_value_end(name)
                if value_end:
                    buffer.consume_match(value_end)
                    return
            sink(buffer.consume_character())

    def _match_value_end(self, name: str) -> Reader[regex.Match | None]:
        """Match the closing tag of parameter `name`, or the markup that shows that it is missing or misspelled."""
        buffer = self._buffer
        match = yield from buffer.peek_match(self._patterns.value_end)
        if match or self._is_constrained:
            return match
        match = yield from buffer.peek_match(self._patterns.redundant_value_end)
        if match:
            return match
        match = yield from buffer.peek_match(self._patterns.next_parameter)
        if match and self._is_expected_parameter(self._normalize_name(match["name"])):
            return match
        match = yield from buffer.peek_match(self._patterns.misspelled_value_end)
        if match and _is_closing_tag(match["tag"], name, self._syntax.closing_tag):
            return match
        return (yield from buffer.peek_match(self._patterns.missing_value_end))

    def _is_expected_parameter(self, name: str) -> bool:
        """Return whether a start tag for `name` inside a value starts the next parameter, and is not quoted text."""
        is_declared = name in self._schema.properties or not self._schema.properties
        return is_declared and name not in self._seen_names


class _RawValueWriter:
    """Writes an unquoted value of unknown type as JSON. It buffers the value only while it could be a non-string."""

    def __init__(self, sink: TextSink, json_types: frozenset[str], may_be_container: bool) -> None:
        self._sink = sink
        self._json_types = json_types
        self._may_be_container = may_be_container
        self._pending_parts: list[str] = []
        self._pending_length = 0
        self._is_string = False

    def write(self, text: str) -> None:
        if self._is_string:
            self._sink(escape_string(text))
            return
        self._pending_parts.append(text)
        self._pending_length += len(text)
        if self._pending_length > _MAX_SCALAR_LENGTH and not self._may_be_container:
            self._is_string = True
            self._sink('"' + escape_string("".join(self._pending_parts)))

    def close(self) -> None:
        if self._is_string:
            self._sink('"')
        else:
            self._sink(_coerce_to_schema_type("".join(self._pending_parts), self._json_types))


def _is_closing_tag(tag: str, parameter_name: str, closing_tag: str) -> bool:
    """Return whether `tag` is a misspelling of `closing_tag`, or is `</parameter_name>`."""
    if tag == f"</{parameter_name}>":
        return True
    tag_name = tag.strip("</\\> ").partition("=")[0].lower()
    return difflib.SequenceMatcher(None, tag_name, closing_tag.strip("</>")).ratio() >= _MIN_TAG_SIMILARITY


def _coerce_to_schema_type(text: str, json_types: frozenset[str]) -> str:
    """Return `text` as a JSON value of one of `json_types` if it parses as one, or else as a JSON string."""
    literal = to_json_literal(text.strip()) or text.strip()
    try:
        json_type = get_json_type(json.loads(literal, parse_constant=int))  # `int` rejects NaN and Infinity
    except (ValueError, RecursionError):
        json_type = "string"
    if json_type != "string" and (json_type in json_types or "string" not in json_types):
        return literal
    return quote_string(text)
