"""Incrementally parses generated text into reasoning, content and tool calls.

The concatenated events do not depend on how the text is chunked. The arguments of every tool call are a valid JSON
object, unless the token limit truncates the call: they are then the prefix of one that had been streamed by then.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from serve_app.chat.argument_parser import read_arguments
from serve_app.chat.events import Event, EventType, merge_events
from serve_app.chat.formats import BARE_CALL_START_PATTERN, ToolCallFormat
from serve_app.chat.json_calls import ParsedCall, load_json_object, parse_bare_calls, parse_json_call
from serve_app.chat.json_repair import JsonRepairer
from serve_app.chat.output_format import OutputFormat
from serve_app.chat.text_buffer import Reader, TextBuffer, TextSink, compile_alternatives, discard_text
from serve_app.chat.tool_schema import ToolSchema


class _TagMatcher(NamedTuple):
    pattern: regex.Pattern
    # A fast search for a character that could start a tag, or for trailing whitespace.
    find_tag_start: Callable[[str], Any]


@functools.cache
def _compile_tags(tags: tuple[str, ...], consumes_tag: bool) -> _TagMatcher:
    alternatives = "|".join(map(regex.escape, tags))
    first_characters = re.escape("".join({tag[0] for tag in tags}))
    return _TagMatcher(
        pattern=regex.compile(alternatives if consumes_tag else f"(?P<rest>{alternatives})"),
        find_tag_start=re.compile(rf"[{first_characters}]|\s\Z").search,
    )


class OutputParser:
    """The parser of one choice. The generator `_read_output` is its state machine."""

    def __init__(self, output_format: OutputFormat) -> None:
        self.in_reasoning = output_format.initial_state == "in_reasoning"
        self.num_calls = 0
        self._format = output_format
        # True once all remaining text is content.
        self._is_passthrough = not output_format.reasoning_format and not output_format.call_format
        # Set while the state machine only forwards text, so that `feed` can bypass it for a chunk with no tag.
        self._find_tag_start: Callable[[str], Any] | None = None
        self._buffer = TextBuffer()
        self._events: list[Event] = []
        self._pending_whitespace: list[str] = []  # emitted only if text, not a tag, follows it
        self._section_type: EventType = "content"
        self._section_has_text = False
        self._has_content = output_format.initial_state == "in_content"
        self._is_after_tag = output_format.initial_state in ("in_reasoning", "after_reasoning")
        # Recorded only if `finish` may have to search the reasoning for calls.
        self._reasoning_parts: list[str] | None = None
        if output_format.call_format and not output_format.is_constrained:
            self._reasoning_parts = []
        self._state_machine = self._read_output()

    def feed(self, text: str) -> list[Event]:
        """Parse the next chunk of `text`, and return the events that it completes."""
        if self._is_passthrough:
            return [("content", text)] if text else []
        if self._find_tag_start and text and not self._find_tag_start(text):
            if self._pending_whitespace:
                text = "".join(self._pending_whitespace) + text
                self._pending_whitespace.clear()
            if self.in_reasoning and self._reasoning_parts is not None:
                self._reasoning_parts.append(text)
            return [(self._section_type, text)]
        self._buffer.append(text)
        return self._advance()

    def finish(self, is_truncated: bool) -> list[Event]:
        """Return the remaining events. If `is_truncated`, the token limit ended the output and no call is completed."""
        if self._is_passthrough:
            return []
        self._buffer.is_finished = True
        self._buffer.is_truncated = is_truncated
        events = self._advance()
        if self._reasoning_parts and not (is_truncated or self.num_calls or self._has_content):
            for call in _find_calls_in_reasoning("".join(self._reasoning_parts), self._format):
                self._start_call(call.name)(call.arguments)
            events += self._events
        return events

    def _advance(self) -> list[Event]:
        """Run the state machine until it needs more text, and return the events that it emitted."""
        self._find_tag_start = None
        next(self._state_machine, None)
        events = self._events
        self._events = []
        return merge_events(events) if len(events) > 1 else events

    def _read_output(self) -> Reader[None]:
        """Read one section of the output (reasoning, content, a call or markup) in each iteration."""
        output_format = self._format
        buffer = self._buffer
        reasoning_format = output_format.reasoning_format
        call_format = output_format.call_format
        # A grammar allows reasoning only at the start of the turn, so a later start tag is content.
        may_reason = output_format.initial_state == "turn_start" or not output_format.is_constrained
        if output_format.initial_state == "in_reasoning":
            yield from self._read_reasoning()
        elif output_format.initial_state == "in_content":
            yield from self._read_content()
        while True:
            yield from buffer.read_whitespace(self._pending_whitespace.append)
            if not (yield from buffer.peek()):
                break
            if call_format and (yield from self._read_bare_calls(call_format)):
                break
            if call_format and (yield from self._read_call(call_format)):
                may_reason = not output_format.is_constrained
            elif (yield from buffer.read_match(self._get_skip_pattern())):
                continue
            elif reasoning_format and may_reason and (yield from self._read_pattern(reasoning_format.start_pattern)):
                yield from self._read_reasoning()
                may_reason = not output_format.is_constrained
            elif reasoning_format and (yield from self._read_pattern(reasoning_format.content_start_pattern)):
                self._start_content_message()
                yield from self._read_content()
            elif not self._discard_truncated_markup() and not (yield from self._read_malformed_header()):
                self._emit_content(buffer.consume_character())
                yield from self._read_content()
        keeps_whitespace = self._has_content or not self._is_after_tag or output_format.content_type == "exact"
        if keeps_whitespace and not self.num_calls:
            self._emit("content", "".join(self._pending_whitespace))

    def _read_pattern(self, pattern: str) -> Reader[regex.Match | None]:
        return self._buffer.read_match(compile_alternatives(pattern))

    def _get_skip_pattern(self) -> regex.Pattern:
        reasoning_format = self._format.reasoning_format
        call_format = self._format.call_format
        return compile_alternatives(
            reasoning_format.skip_pattern if reasoning_format else "",
            call_format.skip_pattern if call_format and self.num_calls else "",
        )

    def _start_content_message(self) -> None:
        """Separate a channel format's next message from earlier content by an empty line."""
        self._pending_whitespace[:] = ["\n\n"] if self._has_content else []
        self._is_after_tag = False

    def _read_malformed_header(self) -> Reader[bool]:
        """Consume a channel header that lacks a required part, and return whether there was one."""
        reasoning_format = self._format.reasoning_format
        if reasoning_format is None or self._format.is_constrained:
            return False
        for pattern in reasoning_format.recovery_patterns:
            header = yield from self._read_pattern(pattern)
            if not header:
                continue
            if header.groupdict().get("reasoning"):
                yield from self._read_reasoning()
            else:
                self._start_content_message()
                yield from self._buffer.read_whitespace()
            return True
        return False

    def _read_reasoning(self) -> Reader[None]:
        reasoning_format = self._format.reasoning_format
        assert reasoning_format is not None
        self.in_reasoning = True
        self._section_type = "reasoning"
        self._section_has_text = False
        self._pending_whitespace.clear()
        if reasoning_format.has_channels and not self._format.is_constrained:
            # The next header also ends the reasoning, in case `end_tag` is missing.
            end_matcher = _compile_tags(reasoning_format.triggers, consumes_tag=False)
        else:
            end_suffix = reasoning_format.end_suffix if self._format.content_type == "exact" else ""
            end_matcher = _compile_tags((reasoning_format.end_tag + end_suffix,), consumes_tag=True)
        if (yield from self._forward_text(end_matcher, self._emit_reasoning)):
            self.in_reasoning = False
        else:
            remaining_text = self._buffer.consume_remaining()
            if not remaining_text.startswith(reasoning_format.end_tag):
                self._emit_reasoning(remaining_text)
        self._pending_whitespace.clear()
        self._is_after_tag = True

    def _read_content(self) -> Reader[None]:
        """Read content up to the next trigger tag."""
        triggers = self._format.triggers
        if self._format.content_type != "text" or not triggers:
            self._emit("content", "".join(self._pending_whitespace) + self._buffer.consume_remaining())
            self._pending_whitespace.clear()
            self._is_passthrough = True
            return
        self._section_type = "content"
        self._section_has_text = False
        if not (yield from self._forward_text(_compile_tags(triggers, consumes_tag=False), self._emit_content)):
            self._emit_content(self._buffer.consume_remaining())

    def _forward_text(self, end_matcher: _TagMatcher, sink: TextSink) -> Reader[bool]:
        """Run `TextBuffer.read_until`, and enable the fast path of `feed` whenever no text is buffered."""
        buffer = self._buffer
        reader = buffer.read_until(end_matcher.pattern, sink)
        try:
            while True:
                next(reader)
                if self._section_has_text and buffer.position == len(buffer.text):
                    self._find_tag_start = end_matcher.find_tag_start
                yield
        except StopIteration as stop:
            return bool(stop.value)

    def _read_call(self, call_format: ToolCallFormat) -> Reader[bool]:
        """Read a tool call if one starts at the current position, and return whether any text was consumed."""
        output_format = self._format
        buffer = self._buffer
        trigger = yield from buffer.peek_match(_compile_tags(call_format.triggers, consumes_tag=False).pattern)
        if not (trigger or call_format.untagged_call_pattern or self.num_calls):
            return False
        # Where no markup identifies a call, only the name of an offered tool distinguishes it from content.
        has_channels = output_format.reasoning_format is not None and output_format.reasoning_format.has_channels
        accepts_any_name = bool(trigger or self.num_calls or has_channels)

        header = yield from buffer.peek_match(compile_alternatives(call_format.header_pattern))
        if header:
            name = header["name"]
            if not accepts_any_name and name not in output_format.tool_schemas:
                return False
            buffer.consume_match(header)
            schema = output_format.tool_schemas.get(name) or ToolSchema({})
            yield from read_arguments(buffer, self._start_call(name), call_format, schema, output_format.is_constrained)
            return True
        if self._discard_truncated_markup():
            return True
        if output_format.is_constrained:
            return False
        prefix = yield from self._read_pattern(call_format.json_call_pattern)
        if prefix:
            yield from self._read_json_call(
                call_format, buffer.text[prefix.start() : buffer.position], accepts_any_name
            )
        return bool(prefix)

    def _read_bare_calls(self, call_format: ToolCallFormat) -> Reader[bool]:
        """Read the remaining output if it is only untagged calls, and return whether it is.

        A call that other text accompanies is an example, so the text is buffered to its end before it is classified.
        """
        if not call_format.allows_bare_calls or self._format.is_constrained or self._has_content or self.num_calls:
            return False
        buffer = self._buffer
        header = yield from buffer.peek_match(compile_alternatives(BARE_CALL_START_PATTERN))
        if not header or header["name"] not in self._format.tool_schemas:
            return False
        text = yield from buffer.peek_to_end()
        calls = parse_bare_calls(text, call_format)
        if buffer.is_truncated or not calls or any(call.name not in self._format.tool_schemas for call in calls):
            return False
        for call in calls:
            self._start_call(call.name)(call.arguments)
        buffer.consume_remaining()
        return True

    def _read_json_call(self, call_format: ToolCallFormat, prefix: str, accepts_any_name: bool) -> Reader[None]:
        """Buffer a JSON object that `header_pattern` did not match, then emit it as a call or else as content."""
        buffer = self._buffer
        raw_parts = [prefix]
        json_parts: list[str] = []
        start = buffer.position
        for _ in JsonRepairer(buffer, json_parts.append, call_format, is_constrained=False).read_value():
            raw_parts.append(buffer.text[start : buffer.position])
            yield
            start = buffer.position
        raw_parts.append(buffer.text[start : buffer.position])
        call = None if buffer.is_truncated else parse_json_call("".join(json_parts), call_format)
        if call and (accepts_any_name or call.name in self._format.tool_schemas):
            self._start_call(call.name)(call.arguments)
        elif prefix and buffer.is_truncated:
            buffer.consume_remaining()
        else:
            self._emit_content("".join(raw_parts))
            yield from self._read_content()

    def _start_call(self, name: str) -> TextSink:
        """Emit the start of a call to `name`, and return the sink for its arguments."""
        if self.num_calls and not self._format.allows_parallel_calls:
            return discard_text
        self.num_calls += 1
        self._is_after_tag = True
        self._events.append(("call", name))
        return self._emit_arguments

    def _discard_truncated_markup(self) -> bool:
        """Discard the remaining text if the token limit truncated it inside markup, and return whether it did."""
        buffer = self._buffer
        if not buffer.is_truncated:
            return False
        if (
            self._format.requires_call
            or self.num_calls
            or buffer.text.startswith(self._format.triggers, buffer.position)
        ):
            buffer.consume_remaining()
            return True
        return False

    def _emit_arguments(self, text: str) -> None:
        # Closing a truncated call would let a client execute it with incomplete values.
        if text and not self._buffer.is_truncated:
            self._events.append(("arguments", text))

    def _emit_reasoning(self, text: str) -> None:
        text = self._defer_trailing_whitespace(text if self._section_has_text else text.lstrip())
        if text:
            self._emit("reasoning", text)
            if self._reasoning_parts is not None:
                self._reasoning_parts.append(text)

    def _emit_content(self, text: str) -> None:
        text = self._defer_trailing_whitespace(text)
        if not text:
            return
        if self._is_after_tag and not self._has_content:
            if self._format.content_type == "text":
                text = text.lstrip("\n")
            elif self._format.content_type == "json":
                text = text.lstrip()
        self._has_content = True
        self._emit("content", text)

    def _defer_trailing_whitespace(self, text: str) -> str:
        """Return the text to emit now. Trailing whitespace is buffered, because it is dropped if a tag follows."""
        stripped_text = text.rstrip()
        whitespace = text[len(stripped_text) :]
        if stripped_text:
            stripped_text = "".join(self._pending_whitespace) + stripped_text
            self._pending_whitespace.clear()
            self._section_has_text = True
        if whitespace:
            self._pending_whitespace.append(whitespace)
        return stripped_text

    def _emit(self, event_type: EventType, text: str) -> None:
        if text:
            self._events.append((event_type, text))


def _find_calls_in_reasoning(reasoning: str, output_format: OutputFormat) -> list[ParsedCall]:
    """Return the complete calls to offered tools in `reasoning`, for a model that ended its turn inside it."""
    parser = OutputParser(
        replace(output_format, reasoning_format=None, initial_state="in_content", allows_parallel_calls=True)
    )
    calls: list[ParsedCall] = []
    num_tentative_calls = 0
    # Finishing as truncated leaves an incomplete call as invalid JSON, which is filtered out below.
    for event_type, text in merge_events(parser.feed(reasoning) + parser.finish(is_truncated=True)):
        if event_type == "call":
            calls.append(ParsedCall(text, ""))
        elif event_type == "arguments":
            calls[-1] = calls[-1]._replace(arguments=text)
        else:
            num_tentative_calls = len(calls)
    if len(calls) > 1:
        calls = calls[num_tentative_calls:]  # among several calls, those that text follows are tentative
    return [
        call
        for call in calls
        if call.name in output_format.tool_schemas and load_json_object(call.arguments) is not None
    ]
