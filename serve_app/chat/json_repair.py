"""Incrementally converts one JSON-like value to valid JSON.

Valid JSON passes through unchanged. Gemma's notation, Python literals and malformed JSON are converted. The output is
valid by construction: text that could still turn out to be invalid, such as a comma or a key, is buffered until the
value after it starts, and every open string and container is closed when the input ends.
"""

import enum
import functools
import json
import re
from dataclasses import dataclass

import regex

from serve_app.chat.formats import GEMMA_QUOTE, ToolCallFormat
from serve_app.chat.text_buffer import END_OF_OUTPUT, Reader, TextBuffer, TextSink, compile_alternatives

_CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_NON_JSON_WHITESPACE = re.compile(r"[^ \t\r\n]")
_ESCAPE_SEQUENCE = regex.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')

_NUMBER_SPAN = re.compile(r"[0-9.eE+-]*")
_WORD_SPAN = re.compile(r"\w*")
_UNQUOTED_KEY_SPAN = re.compile(r'[^:=,{}\[\]()<`"]*')
_UNQUOTED_STRING_SPAN = re.compile(r'[^,}\])<`"\n]*')

_SPACE = r"\s{0,64}"
_IDENTIFIER = r"[A-Za-z_][\w.-]{0,63}"
_QUOTED_KEY = rf"""["']{_IDENTIFIER}["'] ?:"""
_UNQUOTED_KEY = rf"{_IDENTIFIER} ?[:=][^/]"  # a URL is not a key
_GEMMA_QUOTE = regex.escape(GEMMA_QUOTE)
_GEMMA_QUOTE_PATTERN = regex.compile(_GEMMA_QUOTE)
_NEXT_KEY = regex.compile(rf"{_SPACE}(?:{_QUOTED_KEY}|{_UNQUOTED_KEY})")
_MORE_UNQUOTED_TEXT = regex.compile(rf"""[ \t]{{0,8}}[^\s,}}\])\[<`"'{END_OF_OUTPUT}]""")
_UNQUOTED_STRING_END = regex.compile(rf"""[,\s]{{1,64}}(?:["'}}\])<`{END_OF_OUTPUT}]|{_UNQUOTED_KEY})""")
_PARENTHESIZED_OBJECT = regex.compile(rf"\({_SPACE}(?P<rest>\{{)")


@dataclass(frozen=True)
class _StringSyntax:
    """One kind of quoted string. No well-formed string matches the patterns that detect a misplaced quote."""

    has_escapes: bool
    text_span: re.Pattern[str]  # text that needs no repair and cannot start `missing_quote_pattern`
    quote_pattern: regex.Pattern
    missing_quote_pattern: regex.Pattern  # inside a string: syntax that shows that the closing quote was omitted
    missing_comma_pattern: regex.Pattern  # after a quote: the next item, with no comma before it
    continuation_pattern: regex.Pattern  # after a quote: text that shows that the quote is part of the value


@functools.cache
def _build_string_syntax(quote: str, terminators: tuple[str, ...], is_parenthesized: bool) -> _StringSyntax:
    """`is_parenthesized` is True inside `(...)`, where `)` may follow a closing quote."""
    closing_characters = r",}\])" if is_parenthesized else r",}\]"
    if quote == GEMMA_QUOTE:
        key = rf"{_IDENTIFIER}[:=]"
        return _StringSyntax(
            has_escapes=False,
            text_span=re.compile(rf"[^<{closing_characters}]*"),
            quote_pattern=_GEMMA_QUOTE_PATTERN,
            missing_quote_pattern=compile_alternatives(
                rf", ?{key}\[?{_GEMMA_QUOTE}[^\s<{closing_characters}]",
                rf"(?:, ?{key}[\w.+-]{{1,32}}){{0,8}}[}}\])]{{1,8}}<tool_call\|>(?:<\|tool_|{END_OF_OUTPUT})",
            ),
            missing_comma_pattern=compile_alternatives(rf"{_SPACE}{_UNQUOTED_KEY}", rf"\s{{1,64}}{_GEMMA_QUOTE}"),
            continuation_pattern=compile_alternatives(
                _GEMMA_QUOTE, rf"{_SPACE}[^\s<{closing_characters}{END_OF_OUTPUT}]"
            ),
        )
    call_ends = [END_OF_OUTPUT, *(rf"\n{regex.escape(terminator)}" for terminator in terminators)]
    return _StringSyntax(
        has_escapes=True,
        text_span=re.compile(rf"""(?:[^{quote}"\\\x00-\x1f,}}]+|\\["\\/bfnrt]|,(?= ?[^ {quote}]))*"""),
        quote_pattern=regex.compile(quote),
        missing_quote_pattern=compile_alternatives(
            rf", ?{quote}{_IDENTIFIER}{quote}:", rf"\}}[}}\]]{{0,7}}(?:{'|'.join(call_ends)})"
        ),
        missing_comma_pattern=compile_alternatives(rf"{_SPACE}{_QUOTED_KEY}", rf"\s{{1,64}}{quote}"),
        continuation_pattern=regex.compile(rf"{_SPACE}(?:[^\s<`\[{closing_characters}{END_OF_OUTPUT}]|\[[^A-Z])"),
    )


class _State(enum.Enum):
    """The position within the innermost container."""

    BEFORE_ITEM = enum.auto()  # after the opening bracket or a comma
    AFTER_KEY = enum.auto()
    AFTER_COLON = enum.auto()
    AFTER_ITEM = enum.auto()


@dataclass(slots=True)
class _Container:
    is_object: bool
    closing_bracket: str  # in the input
    has_items: bool = False


class JsonRepairer:
    """Reads one value from `buffer` and passes valid JSON to `sink`.

    If `is_constrained`, a grammar produced the input, so its strings are known to be terminated.
    """

    def __init__(self, buffer: TextBuffer, sink: TextSink, call_format: ToolCallFormat, is_constrained: bool) -> None:
        self._buffer = buffer
        self._sink = sink
        self._call_format = call_format
        self._is_constrained = is_constrained
        self._containers: list[_Container] = []
        self._state = _State.BEFORE_ITEM
        self._pending_parts: list[str] = []  # the comma, whitespace, key and colon before the next value
        self._is_parenthesized = False

    def read_object(self) -> Reader[None]:
        """Read a call's arguments. A value that is not an object becomes `{"arguments": value}`."""
        yield from self._buffer.read_whitespace()
        yield from self._buffer.read_match(_PARENTHESIZED_OBJECT)
        character = yield from self._buffer.peek()
        if character in ("{", "("):
            yield from self.read_value()
        elif character in ("", "<"):
            self._sink("{}")
        else:
            self._sink('{"arguments": ')
            yield from self.read_value()
            self._sink("}")

    def read_value(self) -> Reader[None]:
        """Read one value of any type. If there is none, emit `null`."""
        yield from self._buffer.read_whitespace()
        character = yield from self._buffer.peek()
        if (yield from self._is_at_call_end(character)):
            self._sink("null")
            return
        yield from self._read_item_value(character)
        while self._containers:
            character = yield from self._buffer.peek()
            if (yield from self._is_at_call_end(character)):
                break
            if character.isspace():
                yield from self._buffer.read_whitespace(self._append_whitespace)
            elif character in "}])":
                self._read_closing_bracket(character)
            elif character in ",:=":
                self._read_separator()
            else:
                yield from self._read_item(character)
        while self._containers:
            self._pending_parts.clear()
            self._close_container()

    def _is_at_call_end(self, character: str) -> Reader[bool]:
        """Return whether the output ends, or the format's markup resumes, at the next `character`."""
        if character == "<":
            return not (yield from self._buffer.peek_match(_GEMMA_QUOTE_PATTERN))
        if character == "[":
            triggers = compile_alternatives(*map(re.escape, self._call_format.triggers))
            return bool((yield from self._buffer.peek_match(triggers)))
        return character in ("", "`")

    def _append_whitespace(self, text: str) -> None:
        self._pending_parts.append(_NON_JSON_WHITESPACE.sub("", text))

    def _read_separator(self) -> None:
        """Consume a comma or a colon, and ignore it where it is not valid."""
        if self._buffer.consume_character() != ",":
            if self._state is _State.AFTER_KEY:
                self._pending_parts.append(":")
                self._state = _State.AFTER_COLON
        elif self._state is not _State.BEFORE_ITEM:
            if self._state is not _State.AFTER_ITEM:
                self._pending_parts.clear()  # a key with no value
            if self._containers[-1].has_items:
                self._pending_parts.append(",")
            self._state = _State.BEFORE_ITEM

    def _read_closing_bracket(self, bracket: str) -> None:
        if bracket == self._containers[-1].closing_bracket:
            self._buffer.consume_character()
            self._close_container()
        elif len(self._containers) > 1 and bracket == self._containers[-2].closing_bracket:
            self._close_container()  # the inner container's bracket is missing
        else:
            self._buffer.consume_character()

    def _close_container(self) -> None:
        pending_text = "".join(self._pending_parts)
        self._pending_parts.clear()
        whitespace = pending_text if pending_text.isspace() else ""  # drops a trailing comma or a key with no value
        self._sink(whitespace + ("}" if self._containers.pop().is_object else "]"))
        self._state = _State.AFTER_ITEM

    def _read_item(self, character: str) -> Reader[None]:
        """Read the key or value that starts with `character`, and insert a missing comma or colon before it."""
        container = self._containers[-1]
        if self._state is _State.AFTER_ITEM:
            self._pending_parts.insert(0, ",")
            self._state = _State.BEFORE_ITEM
        if container.is_object and self._state is _State.BEFORE_ITEM:
            yield from self._read_key(character)
            return
        if self._state is _State.AFTER_KEY:
            self._pending_parts.append(":")
        self._sink("".join(self._pending_parts))
        self._pending_parts.clear()
        container.has_items = True
        yield from self._read_item_value(character)

    def _read_key(self, character: str) -> Reader[None]:
        if character in _CLOSING_BRACKETS:
            self._buffer.consume_character()  # a container cannot be a key
            return
        if character in "\"'<":
            yield from self._read_quoted_string(character, self._pending_parts.append, is_key=True)
        else:
            key = yield from self._buffer.read_span_text(_UNQUOTED_KEY_SPAN)
            self._pending_parts.append(quote_string(key.rstrip()))
            if (yield from self._buffer.peek()) == '"':
                self._buffer.consume_character()  # the opening quote was missing
        self._state = _State.AFTER_KEY

    def _read_item_value(self, character: str) -> Reader[None]:
        """Read a scalar, or the opening bracket of a container."""
        if character in _CLOSING_BRACKETS:
            # Outermost parentheses enclose keyword arguments, and inner ones a tuple.
            is_object = character == "{" or (character == "(" and not self._containers)
            self._is_parenthesized |= character == "("
            self._containers.append(_Container(is_object, _CLOSING_BRACKETS[self._buffer.consume_character()]))
            self._sink("{" if is_object else "[")
            self._state = _State.BEFORE_ITEM
            return
        if character in "\"'<":
            yield from self._read_quoted_string(character, self._sink, is_key=False)
        else:
            yield from self._read_unquoted_value(character)
        self._state = _State.AFTER_ITEM

    def _read_unquoted_value(self, first_character: str) -> Reader[None]:
        """Read a number, a constant, or a string whose opening quote is missing."""
        buffer = self._buffer
        word = yield from buffer.read_span_text(_NUMBER_SPAN if first_character in "-0123456789" else _WORD_SPAN)
        literal = to_json_literal(word)
        if literal and (
            not (yield from buffer.peek_match(_MORE_UNQUOTED_TEXT)) or (yield from buffer.peek_match(_NEXT_KEY))
        ):
            self._sink(literal)
            return
        parts = [word]
        is_in_object = bool(self._containers) and self._containers[-1].is_object
        while True:
            yield from buffer.read_span(_UNQUOTED_STRING_SPAN, parts.append)
            character = yield from buffer.peek()
            if character == ")":
                is_text = not self._is_parenthesized
            elif character in (",", "\n") and is_in_object:
                is_text = not (yield from buffer.peek_match(_UNQUOTED_STRING_END))
            else:
                is_text = False
            if not is_text:
                break
            parts.append(buffer.consume_character())
        self._sink(quote_string("".join(parts).rstrip()))
        yield from buffer.read_match(compile_alternatives('"', _GEMMA_QUOTE))

    def _read_quoted_string(self, first_character: str, sink: TextSink, is_key: bool) -> Reader[None]:
        buffer = self._buffer
        quote = GEMMA_QUOTE if first_character == "<" else first_character
        syntax = _build_string_syntax(quote, self._call_format.terminators, self._is_parenthesized)
        text_sink = sink if syntax.has_escapes else lambda text: sink(escape_string(text))
        has_open_inner_quote = False
        buffer.consume_to(buffer.position + len(quote))
        sink('"')
        while True:
            yield from buffer.read_span(syntax.text_span, text_sink)
            character = yield from buffer.peek()
            if not character:
                break
            if character == "\\":
                sink((yield from self._read_escape_sequence()))
            elif character == quote[0] and (yield from buffer.read_match(syntax.quote_pattern)):
                if is_key or not (yield from self._is_inner_quote(syntax)):
                    break
                # A doubled closing quote is dropped, unless it closes a quotation inside the value.
                if has_open_inner_quote or not (yield from buffer.peek_match(syntax.quote_pattern)):
                    sink("'" if quote == "'" else '\\"')
                    has_open_inner_quote = not has_open_inner_quote
            elif not self._is_constrained and (yield from buffer.peek_match(syntax.missing_quote_pattern)):
                break
            else:
                sink(escape_string(buffer.consume_character()))
        sink('"')

    def _is_inner_quote(self, syntax: _StringSyntax) -> Reader[bool]:
        """Return whether the quote that was just consumed is an unescaped part of the string."""
        if not (yield from self._buffer.peek_match(syntax.continuation_pattern)):
            return False
        return not (yield from self._buffer.peek_match(syntax.missing_comma_pattern))

    def _read_escape_sequence(self) -> Reader[str]:
        """Consume a backslash, and return the JSON for it. In an invalid sequence it is a literal character."""
        match = yield from self._buffer.read_match(_ESCAPE_SEQUENCE)
        if match:
            return match[0]
        self._buffer.consume_character()
        if (yield from self._buffer.peek()) == "'":
            return self._buffer.consume_character()
        return "\\\\"


def repair_json_object(text: str, call_format: ToolCallFormat) -> str:
    """Return a valid JSON object for the complete `text`."""
    buffer = TextBuffer()
    buffer.append(text)
    buffer.is_finished = True
    parts: list[str] = []
    next(JsonRepairer(buffer, parts.append, call_format, is_constrained=False).read_object(), None)
    return "".join(parts)


def to_json_literal(word: str) -> str | None:
    """Return the JSON for `word` if it is a number, or a JSON or Python constant."""
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word)


def quote_string(text: str) -> str:
    return json.encoder.encode_basestring(text)


def escape_string(text: str) -> str:
    """Return `text` as the inside of a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]
