"""Selects the few tokens that can lead to a duplicate in an array with `uniqueItems`, so that no other is scanned."""

import functools
import re
from typing import NamedTuple

import numpy as np

from actors.grammar.unique_items_scanner import ScanState, is_plain_number
from actors.grammar.vocabulary import Vocabulary

_MAX_TOKEN_BYTES = 256
_MAX_CACHED_REMAINDERS = 2**14
_PLAIN_TEXT = re.compile(rb'[^"\\]*')
# The start of a text in a string that is already canonical. Other escapes can stand for any character.
_CANONICAL_START = re.compile(rb'[^"\\]*("|\\["\\bfnrt])?')
_DIGITS = re.compile(rb"(?!0\Z)\d{1,3}")  # a lone 0 can complete -0, whose canonical form differs
_DIGITS_AND_SUFFIX = b"1111"  # as long as the longest match of `_DIGITS`, and one more digit
_STARTS_SECOND_ITEM = rb'.*\[["\d\[{tfn-].*,.*'


class Candidates(NamedTuple):
    """The allowed tokens that may have to be masked."""

    other: list[int]
    verbatim: list[int]  # appended to the current item unchanged, which may then be a prefix of a previous item
    separators: list[int]  # end a string item that differs from the previous ones, and have a comma after it


class TokenIndex:
    """Classes of a vocabulary's tokens, as arrays of token ids."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._token_ids_by_bytes = vocabulary.token_ids_by_bytes
        texts_with_syntax = [text for text in self._token_ids_by_bytes if re.search(rb'["\\\[\d]', text)]

        def find_tokens(pattern: bytes) -> np.ndarray:
            texts = filter(re.compile(pattern, re.DOTALL).fullmatch, texts_with_syntax)
            return np.array([token_id for text in texts for token_id in self._token_ids_by_bytes[text]], np.int64)

        self._starts_second_item = find_tokens(_STARTS_SECOND_ITEM)
        self._ends_item = find_tokens(rb'.*".*[,\]}].*')
        self._ends_nested_item = np.union1d(find_tokens(rb'.*".*[\]}].*'), self._starts_second_item)
        self._separators = find_tokens(rb'[^"\\]*",')
        ends_array = np.setdiff1d(find_tokens(rb'[^"\\]*"\].*'), self._starts_second_item)
        self._ends_string_item = np.setdiff1d(self._ends_item, np.union1d(self._separators, ends_array))
        self._opens_string = find_tokens(rb' ?"([^"\\]|\\["\\bfnrt])*"?')
        self._digits = find_tokens(_DIGITS.pattern)
        self._ends_with_zero = np.intersect1d(self._digits, find_tokens(rb"\d*0"))
        # The tokens that have a quote or a backslash, by `_CANONICAL_START`.
        self._token_ids_by_start: dict[bytes, list[int]] = {}
        for token_id in find_tokens(rb'.*["\\].*').tolist():
            match = _CANONICAL_START.match(vocabulary.get_token_bytes(token_id))
            assert match
            self._token_ids_by_start.setdefault(match[0], []).append(token_id)
        self._find_string_prefix_tokens = functools.lru_cache(_MAX_CACHED_REMAINDERS)(self._scan_string_prefixes)
        self._find_value_prefix_tokens = functools.lru_cache(_MAX_CACHED_REMAINDERS)(self._scan_value_prefixes)

    def list_candidates(self, state: ScanState, is_allowed: np.ndarray) -> Candidates:
        """`is_allowed` has one boolean for each token."""
        if not state.arrays:
            return Candidates(_select_allowed(self._starts_second_item, is_allowed), [], [])
        if not state.is_in_string:
            return self._list_value_candidates(state, is_allowed)
        if state.pending:
            return Candidates(np.flatnonzero(is_allowed).tolist(), [], [])
        return self._list_string_candidates(state, is_allowed)

    def _list_string_candidates(self, state: ScanState, is_allowed: np.ndarray) -> Candidates:
        """A token whose start departs from all previous items matters only if it also ends an item."""
        verbatim_ids: set[int] = set()
        other_ids: set[int] = set()
        for remainder in state.iter_remainders():
            plain_ids, non_plain_ids = self._find_string_prefix_tokens(remainder[:_MAX_TOKEN_BYTES])
            verbatim_ids |= plain_ids
            other_ids |= non_plain_ids
        separator_ids = []
        if state.depth > state.arrays[-1].depth:
            item_end_ids = self._ends_nested_item
        elif len(state.arrays) > 1:
            item_end_ids = self._ends_item
        else:
            item_end_ids = self._ends_string_item
            separator_ids = list(set(_select_allowed(self._separators, is_allowed)) - other_ids)
        other_ids = {*_select_allowed(other_ids, is_allowed), *_select_allowed(item_end_ids, is_allowed)}
        return Candidates(list(other_ids), _select_allowed(verbatim_ids, is_allowed), separator_ids)

    def _list_value_candidates(self, state: ScanState, is_allowed: np.ndarray) -> Candidates:
        """Digits and the start of a string matter only if they continue a previous item."""
        is_candidate = is_allowed.copy()
        if not state.pending:
            is_candidate[self._opens_string] = False
        compares_digits = is_plain_number(state.pending + _DIGITS_AND_SUFFIX)
        if compares_digits:
            is_candidate[self._digits] = False
        digit_ids: set[int] = set()
        string_ids: set[int] = set()
        for array in state.arrays:
            for remainder in array.iter_remainders(state.pending):
                remainder_digit_ids, remainder_string_ids = self._find_value_prefix_tokens(remainder[:_MAX_TOKEN_BYTES])
                digit_ids |= remainder_digit_ids
                string_ids |= remainder_string_ids
        if b"." in state.pending and any(array.previous_items for array in state.arrays):
            digit_ids.update(self._ends_with_zero.tolist())  # the canonical form has no trailing zeros
        is_candidate[_select_allowed(string_ids, is_allowed)] = True
        verbatim_ids = _select_allowed(digit_ids, is_allowed) if compares_digits else []
        return Candidates(np.flatnonzero(is_candidate).tolist(), verbatim_ids, [])

    def _scan_string_prefixes(self, remainder: bytes) -> tuple[set[int], set[int]]:
        """Return the plain tokens that are a prefix of `remainder`, and the others whose canonical start is one."""
        prefixes = _list_prefixes(remainder)
        plain_prefixes = list(filter(_PLAIN_TEXT.fullmatch, prefixes))
        plain_ids = _look_up_token_ids(self._token_ids_by_bytes, plain_prefixes)
        return plain_ids, _look_up_token_ids(self._token_ids_by_start, prefixes)

    def _scan_value_prefixes(self, remainder: bytes) -> tuple[set[int], set[int]]:
        """Return the digit tokens and the string tokens that are a prefix of `remainder`, with or without a space."""
        prefixes = _list_prefixes(remainder)
        digit_prefixes = list(filter(_DIGITS.fullmatch, prefixes))
        string_prefixes = [space + prefix for prefix in prefixes if b'"' in prefix for space in (b"", b" ")]
        digit_ids = _look_up_token_ids(self._token_ids_by_bytes, digit_prefixes)
        return digit_ids, _look_up_token_ids(self._token_ids_by_bytes, string_prefixes)


@functools.lru_cache(maxsize=4)
def get_token_index(vocabulary: Vocabulary) -> TokenIndex:
    return TokenIndex(vocabulary)


def _list_prefixes(text: bytes) -> list[bytes]:
    return [text[:end] for end in range(len(text) + 1)]


def _look_up_token_ids(token_ids_by_text: dict[bytes, list[int]], texts: list[bytes]) -> set[int]:
    return {token_id for text in texts for token_id in token_ids_by_text.get(text, ())}


def _select_allowed(token_ids: np.ndarray | set[int], is_allowed: np.ndarray) -> list[int]:
    if isinstance(token_ids, set):
        token_ids = np.fromiter(token_ids, np.int64)
    return token_ids[is_allowed[token_ids]].tolist()
