"""The input buffer of the incremental parsers.

A parser is a generator that consumes text from a `TextBuffer` and yields when it needs more. Its result must not
depend on how the text is chunked. While it waits, the buffer retains only a bounded suffix, so parsing takes linear
time.
"""

import functools
import re
from collections.abc import Callable, Generator

import regex

type Reader[Result] = Generator[None, None, Result]
type TextSink = Callable[[str], None]

# In a pattern passed to `TextBuffer.peek_match`, this character also matches the end of a complete output.
END_OF_OUTPUT = "\0"

_WHITESPACE = re.compile(r"\s*")


@functools.cache
def compile_alternatives(*patterns: str) -> regex.Pattern:
    """Compile the union of the non-empty `patterns`. The union of none never matches."""
    return regex.compile("|".join(filter(None, patterns)) or "(?!)")


def discard_text(text: str) -> None:
    """Ignore `text`."""


class TextBuffer:
    """Generated text, of which `text[position:]` has not been consumed."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_finished = False  # no more text will be appended
        self.is_truncated = False  # the token limit, not the model, ended the output

    def append(self, text: str) -> None:
        self.text = self.text[self.position :] + text
        self.position = 0

    def consume_to(self, end: int) -> str:
        consumed_text = self.text[self.position : end]
        self.position = end
        return consumed_text

    def consume_character(self) -> str:
        """Consume the character that `peek` returned."""
        return self.consume_to(self.position + 1)

    def consume_remaining(self) -> str:
        return self.consume_to(len(self.text))

    def consume_match(self, match: regex.Match) -> None:
        """Consume up to the group `rest` of `match` if that group matched, or else to the end of `match`."""
        if match.groupdict().get("rest") is None:
            self.position = min(match.end(), len(self.text))  # `END_OF_OUTPUT` is not part of the text
        else:
            self.position = match.start("rest")

    def peek(self) -> Reader[str]:
        """Return the next character without consuming it, or "" at the end of the output."""
        while self.position == len(self.text) and not self.is_finished:
            yield
        return self.text[self.position : self.position + 1]

    def peek_to_end(self) -> Reader[str]:
        """Wait for the end of the output, and return all unconsumed text without consuming it."""
        parts = [self.consume_remaining()]
        while not self.is_finished:
            yield
            parts.append(self.consume_remaining())
        self.append("".join(parts))
        return self.text

    def peek_match(self, pattern: regex.Pattern) -> Reader[regex.Match | None]:
        """Match `pattern` at the current position without consuming anything."""
        while (match := pattern.match(self.text, self.position, partial=True)) and match.partial:
            if self.is_truncated:
                return None
            if self.is_finished:
                return pattern.match(self.text + END_OF_OUTPUT, self.position)
            yield
        return match

    def read_match(self, pattern: regex.Pattern) -> Reader[regex.Match | None]:
        """Consume `pattern` if it matches at the current position."""
        match = yield from self.peek_match(pattern)
        if match:
            self.consume_match(match)
        return match

    def read_span(self, span_pattern: re.Pattern[str], sink: TextSink) -> Reader[None]:
        """Pass to `sink` the longest match of `span_pattern`, a repetition `(...)*` that may be empty."""
        while True:
            match = span_pattern.match(self.text, self.position)
            assert match is not None
            self.position = match.end()
            sink(match[0])
            if self.position < len(self.text) or self.is_finished:
                return
            yield

    def read_span_text(self, span_pattern: re.Pattern[str]) -> Reader[str]:
        """Consume and return the longest match of `span_pattern`."""
        parts: list[str] = []
        yield from self.read_span(span_pattern, parts.append)
        return "".join(parts)

    def read_whitespace(self, sink: TextSink = discard_text) -> Reader[None]:
        return self.read_span(_WHITESPACE, sink)

    def read_until(self, pattern: regex.Pattern, sink: TextSink) -> Reader[bool]:
        """Pass the text before `pattern` to `sink`, consume `pattern`, and return whether it was found.

        At the end of the output, a partial match is left unconsumed.
        """
        while True:
            match = pattern.search(self.text, self.position, partial=True)
            sink(self.consume_to(match.start() if match else len(self.text)))
            if match and not match.partial:
                self.consume_match(match)
                return True
            if self.is_finished:
                return False
            yield
