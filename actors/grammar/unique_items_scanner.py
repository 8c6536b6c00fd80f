"""Scans generated JSON for duplicates in the arrays that have `uniqueItems`.

Items are compared in a canonical form, in which `"\\u0061"` equals `"a"`, `1.0` equals `1`, and keys are sorted.
States are immutable, so that a caller can try several continuations of one state. No input raises an error, as an
ambiguous grammar can continue an array's bracket with text that is not JSON.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

_STRING_LEXEME = re.compile(
    rb'(?P<text>[^"\\]+)|(?P<quote>")'
    rb"|(?P<escape>\\[^u]|\\u(?:[dD][89abAB]..\\u....|(?![dD][89abAB])....))|(?P<pending>.+)",
    re.DOTALL,
)
_VALUE_LEXEME = re.compile(
    rb'(?P<pending>[-\d][-+.\deE]*+\Z)|(?P<number>[-\d][-+.\deE]*)|(?P<quote>")'
    rb"|(?P<open>[\[{])|(?P<close>[\]}])|(?P<comma>,)|(?P<text>.)",
    re.DOTALL,
)
_PLAIN_NUMBER = re.compile(rb"(?!-0[.0]*\Z)[-\d][\d.]{0,14}")


class OpenArray(NamedTuple):
    """An array with `uniqueItems` that is not closed yet."""

    depth: int  # of its items
    item: bytes = b""  # the canonical text of the current item so far
    previous_items: tuple[bytes, ...] = ()  # sorted

    def iter_remainders(self, pending_prefix: bytes = b"") -> Iterator[bytes]:
        """Yield the rest of each previous item that starts with the current item and `pending_prefix`."""
        prefix = self.item + pending_prefix
        for index in range(bisect_left(self.previous_items, prefix), len(self.previous_items)):
            if not self.previous_items[index].startswith(prefix):
                return
            yield self.previous_items[index][len(prefix) :]

    def has_remainder(self, pending_prefix: bytes) -> bool:
        prefix = self.item + pending_prefix
        index = bisect_left(self.previous_items, prefix)
        return index < len(self.previous_items) and self.previous_items[index].startswith(prefix)


class ScanState(NamedTuple):
    """Text outside the arrays is not parsed, as it need not be JSON."""

    arrays: tuple[OpenArray, ...] = ()  # outermost first
    depth: int = 0
    is_in_string: bool = False
    pending: bytes = b""  # an incomplete number or escape

    def iter_remainders(self) -> Iterator[bytes]:
        """Yield the continuations with which an item could equal a previous one. If there are none, it cannot."""
        prefix = self.pending if is_plain_number(self.pending) else b""
        if b"." in prefix:
            prefix = prefix.rstrip(b"0").rstrip(b".")
        for array in self.arrays:
            yield from array.iter_remainders(prefix)


def is_plain_number(text: bytes) -> bool:
    """Return whether `text` starts like its canonical form: it has few digits and no exponent, and is not -0."""
    return bool(_PLAIN_NUMBER.fullmatch(text))


def scan_bytes(state: ScanState, data: bytes, opens_unique_array: Callable[[bytes], bool]) -> ScanState | None:
    """Return the state after `data`, or None if `data` completes a duplicate.

    `opens_unique_array` is called with each prefix of `data` that ends in a `[`.
    """
    arrays = list(state.arrays)
    depth = state.depth
    is_in_string = state.is_in_string
    text = state.pending + data
    position = 0
    while position < len(text):
        if not arrays:
            position = text.find(b"[", position)
            if position < 0:
                break
        match = (_STRING_LEXEME if is_in_string else _VALUE_LEXEME).match(text, position)
        assert match
        lexeme_type = match.lastgroup
        lexeme = match[0]
        position = match.end()
        if lexeme_type == "pending":
            return ScanState(tuple(arrays), depth, is_in_string, lexeme)
        if lexeme_type in ("comma", "close") and depth == arrays[-1].depth:
            array = arrays.pop()
            if _is_duplicate(array):
                return None
            if lexeme_type == "comma":
                items = _insert_items(array.previous_items, {array.item, _sort_keys(array.item)})
                arrays = [*_extend_items(arrays, lexeme), OpenArray(depth, b"", items)]
                continue
        arrays = _extend_items(arrays, _canonicalize_lexeme(lexeme_type, lexeme))
        if lexeme_type == "quote":
            is_in_string = not is_in_string
        elif lexeme_type == "close":
            depth -= 1
            if arrays and depth == arrays[-1].depth and _is_duplicate(arrays[-1]):
                return None
        elif lexeme_type == "open":
            is_unique = lexeme == b"[" and opens_unique_array(text[len(state.pending) : position])
            if is_unique or arrays:
                depth += 1
            if is_unique:
                arrays.append(OpenArray(depth))
    return ScanState(tuple(arrays), depth, is_in_string)


def _insert_items(sorted_items: tuple[bytes, ...], new_items: set[bytes]) -> tuple[bytes, ...]:
    for item in new_items:
        index = bisect_left(sorted_items, item)
        sorted_items = (*sorted_items[:index], item, *sorted_items[index:])
    return sorted_items


def _extend_items(arrays: list[OpenArray], lexeme: bytes) -> list[OpenArray]:
    """Append `lexeme` to the current item of each array. The space after a comma belongs to no item."""
    return [OpenArray(array.depth, (array.item + lexeme).lstrip(), array.previous_items) for array in arrays]


def _is_duplicate(array: OpenArray) -> bool:
    item = _sort_keys(array.item)
    index = bisect_left(array.previous_items, item)
    return array.previous_items[index : index + 1] == (item,)


def _sort_keys(item: bytes) -> bytes:
    if b"{" in item:
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(item), ensure_ascii=False, sort_keys=True).encode()
    return item


def _canonicalize_lexeme(lexeme_type: str | None, lexeme: bytes) -> bytes:
    if lexeme_type not in ("escape", "number"):
        return lexeme
    with suppress(ValueError):
        if lexeme_type == "escape":
            return json.dumps(json.loads(b'"%s"' % lexeme), ensure_ascii=False)[1:-1].encode()
        number = float(lexeme) + 0.0  # as most JSON parsers read it; the sum removes the sign of zero
        return f"{Decimal(repr(number)):f}".removesuffix(".0").encode()
    return lexeme
