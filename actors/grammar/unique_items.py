"""Enforces `uniqueItems` on free values, which no context-free grammar can, by removing tokens from the bitmasks.

A token stays allowed only if the grammar has a continuation after it in which every item differs from the previous
ones, so the output never reaches a dead end. The state depends only on the output's tokens, so it is the same after a
draft, a preemption or a failover.

The arrays are located by a probe grammar: a copy of the request's grammar in which `UNIQUE_ARRAY_MARKER` may follow
their opening bracket. It generates no masks. This works wherever a schema is embedded, such as in an XML tool call.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from actors.errors import RequestError
from actors.grammar.json_schema.lexemes import UNIQUE_ARRAY_MARKER
from actors.grammar.unique_items_scanner import ScanState, scan_bytes
from actors.grammar.unique_items_tokens import get_token_index
from actors.grammar.vocabulary import Vocabulary

# The bytes to try in a search, starting with those that most often end it.
_STRING_BYTES = b"z0" + bytes(range(0x20, 0x100))
_VALUE_BYTES = b']} "9876543210,[{-.:tfnrualseE+'
_ZERO_WITH_EXPONENT = re.compile(rb"-?0[.0]*[eE]")  # masked, as hundreds of continuations all equal 0
_MAX_SEARCH_STATES = 4096  # for one token; a token whose search exceeds this is masked
# In a string or a number, one of these bytes almost always makes a prefix of a previous item distinct.
_DISTINCT_STRING_SUFFIXES = (b"z", b"0")
_DISTINCT_NUMBER_SUFFIXES = (b"7", b"3")


class _Position(NamedTuple):
    token_ids: list[int]  # after the accepted output
    state: ScanState


class UniqueItemsFilter:
    """One sequence's state in the arrays with `uniqueItems`."""

    def __init__(self, vocabulary: Vocabulary, automaton: LLMatcher, probe: LLMatcher) -> None:
        """`automaton` runs the request's grammar. The caller advances it, after each `accept_token`."""
        self._vocabulary = vocabulary
        self._token_ids_by_bytes = vocabulary.token_ids_by_bytes
        self._token_index = get_token_index(vocabulary)
        self._automaton = automaton
        self._probe = probe
        self._state = ScanState()

    def accept_token(self, token_id: int) -> None:
        position = self._advance(_Position([], self._state), token_id)
        if position is None:
            raise make_exhausted_error()
        if not self._probe.consume_token(token_id):
            reason = self._probe.get_error().partition("\n")[0]
            raise RequestError(f"The grammar failed during generation: {reason}")
        self._state = position.state

    @property
    def is_in_array(self) -> bool:
        return bool(self._state.arrays)

    def filter_bitmasks(self, rows: np.ndarray, draft: list[int]) -> None:
        """`rows` are the uint32 bitmasks of the next token and after each token of `draft`."""
        position: _Position | None = _Position([], self._state)
        for row, draft_token_id in zip(rows, [*draft, None], strict=True):
            assert position
            is_allowed = np.unpackbits(row.view(np.uint8), bitorder="little").view(bool)
            is_allowed[self._find_rejected_tokens(position, is_allowed)] = False
            if not is_allowed.any():  # the sequence fails when it accepts this token
                is_allowed[self._vocabulary.eos_token_id] = True
            row[:] = np.packbits(is_allowed, bitorder="little").view(np.uint32)
            if draft_token_id in (None, self._vocabulary.eos_token_id) or not is_allowed[draft_token_id]:
                return
            assert draft_token_id is not None
            position = self._advance(position, draft_token_id)

    def _find_rejected_tokens(self, position: _Position, is_allowed: np.ndarray) -> list[int]:
        candidates = self._token_index.list_candidates(position.state, is_allowed)
        token_ids = [
            *candidates.other,
            *(token_id for token_id in candidates.verbatim if not self._has_distinct_suffix(position, token_id)),
            *self._filter_separators(position, candidates.separators),
        ]
        return [token_id for token_id in token_ids if self._find_distinct_continuation(position, token_id) is None]

    def _has_distinct_suffix(self, position: _Position, token_id: int) -> bool:
        """The first step of the search, without scanning, for a token that is appended to the item unchanged."""
        state = position.state
        text = state.pending + self._vocabulary.get_token_bytes(token_id)
        for suffix in _DISTINCT_STRING_SUFFIXES if state.is_in_string else _DISTINCT_NUMBER_SUFFIXES:
            suffix_ids = self._token_ids_by_bytes.get(suffix)
            if not suffix_ids or any(array.has_remainder(text + suffix) for array in state.arrays):
                continue
            if _allows_tokens(self._automaton, [*position.token_ids, token_id, suffix_ids[0]]):
                return True
        return False

    def _filter_separators(self, position: _Position, token_ids: list[int]) -> list[int]:
        """Search once for a distinct start of the next item, and return the tokens after which it does not apply."""
        end = self._find_distinct_continuation(position, token_ids[0]) if token_ids else None
        if end is None or len(end.state.arrays) != 1:
            return token_ids
        (array,) = position.state.arrays
        (next_array,) = end.state.arrays
        if len(next_array.previous_items) != len(array.previous_items) + 1:
            return token_ids
        continuation = end.token_ids[len(position.token_ids) + 1 :]
        return [
            token_id
            for token_id in token_ids
            if (array.item + self._vocabulary.get_token_bytes(token_id)).startswith(next_array.item)
            or not _allows_tokens(self._automaton, [*position.token_ids, token_id, *continuation])
        ]

    def _find_distinct_continuation(self, start: _Position, token_id: int) -> _Position | None:
        """Search the grammar after `token_id`, depth first and byte by byte, until no item can be a duplicate."""
        first_position = self._advance(start, token_id)
        if first_position is None:
            return None
        stack: list[Iterator[_Position]] = [iter([first_position])]
        for _ in range(_MAX_SEARCH_STATES):
            position = next(stack[-1], None)
            if position is None:
                stack.pop()
                if not stack:
                    return None
                continue
            if _ZERO_WITH_EXPONENT.match(position.state.pending):
                continue
            remainder = next(position.state.iter_remainders(), None)
            if remainder is None:
                return position
            stack.append(self._iter_successors(position, remainder[:1]))
        return None

    def _iter_successors(self, position: _Position, duplicate_byte: bytes) -> Iterator[_Position]:
        """`duplicate_byte` continues a previous item. It is tried early, as the grammar may allow no other byte."""
        candidates = _STRING_BYTES if position.state.is_in_string else _VALUE_BYTES
        for byte in _order_bytes(candidates, duplicate_byte):
            token_ids = self._token_ids_by_bytes.get(byte)
            if token_ids and _allows_tokens(self._automaton, [*position.token_ids, token_ids[0]]):
                next_position = self._advance(position, token_ids[0])
                if next_position:
                    yield next_position

    def _advance(self, position: _Position, token_id: int) -> _Position | None:
        """Return None if `token_id` completes a duplicate."""
        opens_unique_array = functools.partial(self._opens_unique_array, position.token_ids)
        state = scan_bytes(position.state, self._vocabulary.get_token_bytes(token_id), opens_unique_array)
        return None if state is None else _Position([*position.token_ids, token_id], state)

    def _opens_unique_array(self, token_ids: list[int], text: bytes) -> bool:
        marked_token_ids = [*token_ids, *self._vocabulary.encode(text + UNIQUE_ARRAY_MARKER.encode())]
        return _allows_tokens(self._probe, marked_token_ids) and not _allows_tokens(self._automaton, marked_token_ids)


@functools.cache
def _order_bytes(candidates: bytes, duplicate_byte: bytes) -> list[bytes]:
    return [bytes([byte]) for byte in dict.fromkeys(candidates[:2] + duplicate_byte + candidates)]


def _allows_tokens(matcher: LLMatcher, token_ids: list[int]) -> bool:
    return matcher.validate_tokens(token_ids) == len(token_ids)


def make_exhausted_error() -> RequestError:
    return RequestError('The schema allows too few distinct values for an array with "uniqueItems" and "minItems".')
