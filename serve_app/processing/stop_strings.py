"""Finds stop strings in streamed text."""

import re
from bisect import bisect_right
from collections.abc import Iterable


class StopStringMatcher:
    """One request's stop strings, shared by its choices. A search takes time logarithmic in their number."""

    def __init__(self, stop_strings: list[str]) -> None:
        # A string that has another as its prefix never matches first, so it is dropped. Then only the two strings
        # adjacent to a text in sorted order matter: its predecessor may be its prefix, and its successor may extend it.
        self.stop_strings: list[str] = []
        for string in sorted(filter(None, stop_strings)):
            if not (self.stop_strings and string.startswith(self.stop_strings[-1])):
                self.stop_strings.append(string)
        # A prefilter on the first two characters, which rules out most text with one regex search.
        first_character = _build_character_class(string[:1] for string in self.stop_strings)
        second_character = _build_character_class(string[1:2] for string in self.stop_strings)
        single_character = _build_character_class(string for string in self.stop_strings if len(string) == 1)
        self._find_candidate = re.compile(rf"{first_character}(?={second_character}|\Z|(?<={single_character}))").search

    def split_at_stop(self, text: str) -> tuple[str, str, str | None]:
        """Return the text to emit, the suffix to buffer as it may start a stop string, and the earliest match."""
        stop_strings = self.stop_strings
        buffer_start = len(text)
        start = -1
        while candidate := self._find_candidate(text, start + 1):
            start = candidate.start()
            suffix = text[start:]
            successor = bisect_right(stop_strings, suffix)
            if successor > 0 and suffix.startswith(stop_strings[successor - 1]):
                return text[:start], "", stop_strings[successor - 1]
            if start < buffer_start and successor < len(stop_strings) and stop_strings[successor].startswith(suffix):
                buffer_start = start
        return text[:buffer_start], text[buffer_start:], None


def _build_character_class(characters: Iterable[str]) -> str:
    """Return a regex that matches any of `characters`, or one that never matches if there are none."""
    escaped = re.escape("".join(sorted(set(characters))))
    return f"[{escaped}]" if escaped else "(?!)"
