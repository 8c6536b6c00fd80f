"""Proposes draft tokens for the keys and punctuation that follow the current JSON value.

An incremental parser tracks the output's position in the schema hints. What the output did at the same position
earlier takes precedence over the hints, so arrays of records are predicted well even with no schema.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from actors.grammar.json_schema.lexemes import ITEM_SEPARATOR, KEY_SEPARATOR, STRING_PATTERN
from actors.grammar.vocabulary import Vocabulary

NO_HINT_INDEX = -1

# Each parser state is the pattern of the next lexeme, which is group 1.
_ParserState = re.Pattern[bytes]
_BEFORE_DOCUMENT = re.compile(rb"[^{\[]*([{\[])")
_BEFORE_KEY = re.compile(rf"({STRING_PATTERN}{KEY_SEPARATOR}|}})".encode())
_BEFORE_VALUE = re.compile(rf"({STRING_PATTERN}|[{{\[\]]|true|false|null|[-+.\deE]++(?=.))".encode())
_AFTER_VALUE = re.compile(rf"({ITEM_SEPARATOR}|[}}\]])".encode())

_COMMA = ITEM_SEPARATOR.encode()
_OPEN_PREFIXES = (b"", b'"', b"{", b"[")  # the prefixes that are not a complete constant
_MAX_PROPOSALS = 3
_MAX_BYTES = 128  # of a proposal, and of a key that the parser tracks
_MAX_SEARCHED_HINTS = 1000


class PropertyHint(NamedTuple):
    hint_index: int
    is_required: bool


class SchemaHint(msgspec.Struct, array_like=True):
    """The structure of one subschema. Indices refer to the grammar's list of hints."""

    prefix: bytes = b""  # the likely start of a value; for an `enum` or a `const`, an entire value
    properties: dict[bytes, PropertyHint] = {}  # keyed by the lexeme `"key": `
    item_index: int = NO_HINT_INDEX


_DEFAULT_HINT = SchemaHint(prefix=b'"')


class _Frame(NamedTuple):
    """An open object or array."""

    hint: SchemaHint
    parent_key: bytes
    is_array: bool
    current_key: bytes = b""
    num_items: int = 0  # including the current item

    @property
    def history_key(self) -> tuple[bytes, bytes]:
        return self.parent_key, b"[" if self.is_array else self.current_key


class _ValueRecord(NamedTuple):
    first_lexeme: bytes
    num_tokens: int


@functools.lru_cache(maxsize=32)
def _decode_hints(encoded_hints: bytes) -> list[SchemaHint]:
    return msgspec.msgpack.decode(encoded_hints, type=list[SchemaHint]) if encoded_hints else []


class JsonDraftProposer:
    def __init__(self, encoded_hints: bytes, vocabulary: Vocabulary) -> None:
        self._hints = _decode_hints(encoded_hints)
        self._encode = vocabulary.encode
        self._stack: list[_Frame] = []
        self._state = _BEFORE_DOCUMENT
        self._partial_lexeme = b""
        self._num_value_tokens = 0
        # The output's most recent key and value at each `_Frame.history_key`, and array length at each parent key.
        self._next_key_history: dict[tuple[bytes, bytes], bytes] = {}
        self._value_history: dict[tuple[bytes, bytes], _ValueRecord] = {}
        self._array_length_history: dict[bytes, int] = {}

    def feed_bytes(self, token_bytes: bytes) -> None:
        """Parse one token. A control token, which has no bytes, or text that is not JSON resets the parser."""
        self._num_value_tokens += 1
        text = self._partial_lexeme + token_bytes
        if self._state is _BEFORE_VALUE and text[:1] == b'"' and token_bytes and b'"' not in token_bytes:
            self._partial_lexeme = text  # the token is inside a string
            return
        while match := self._state.match(text):
            self._update_history(match[1])
            self._state = self._apply_lexeme(self._stack, self._state, match[1])
            text = text[match.end() :]
            self._num_value_tokens = 0 if text in (b"", b'"') else 1
        is_desynchronized = len(text) > _MAX_BYTES and (self._state is not _BEFORE_VALUE or text[:1] != b'"')
        if is_desynchronized or not token_bytes or not self._stack:
            self._stack = []
            self._state = _BEFORE_DOCUMENT
            text = b""
        elif text == b'"':
            self._num_value_tokens = 0
        self._partial_lexeme = text

    def iter_proposals(self, min_probability: float) -> Iterator[list[int]]:
        """Yield drafts in descending order of probability. They differ at the first lexeme with several candidates."""
        if not self._stack:
            return
        end_probability = 1.0
        completed_value = None
        if self._state is _BEFORE_VALUE and self._partial_lexeme not in (b"", b'"'):
            end_probability = self._estimate_end_probability()
            completed_value = self._partial_lexeme
            if completed_value.startswith(b'"'):
                completed_value += b'"'
        if end_probability < min_probability:
            return
        for branch_index in range(_MAX_PROPOSALS):
            text = self._predict_text(branch_index, completed_value, min_probability / end_probability)
            if not text:
                return
            yield self._encode(text)

    def _estimate_end_probability(self) -> float:
        """Return the probability that the current value ends here. The constants are fitted to real instances."""
        frame = self._stack[-1]
        if self._get_value_hint(frame).prefix not in _OPEN_PREFIXES:
            return 1.0
        last_byte = self._partial_lexeme[-1:]
        if last_byte.isascii() and not last_byte.isalnum():
            return 0.01  # punctuation at the end of a string would share a token with the closing quote
        num_tokens = self._num_value_tokens
        previous_value = self._value_history.get(frame.history_key)
        if previous_value is None:
            return 1.8 / max(num_tokens, 6)
        # A value usually has the same length as the previous one at its position.
        excess_tokens = num_tokens - previous_value.num_tokens
        if excess_tokens < 0:
            return 0.7 * 0.35**-excess_tokens
        return 0.7 / (1 + excess_tokens / 4)

    def _predict_text(self, branch_index: int, completed_value: bytes | None, min_probability: float) -> bytes:
        """Return the text up to the next unpredictable value, or no bytes if there is no branch `branch_index`."""
        stack = self._stack.copy()
        state = self._state
        required_prefix = self._partial_lexeme
        text = b""
        while stack and len(text) < _MAX_BYTES + len(self._partial_lexeme):
            candidates = [completed_value] if completed_value else self._list_candidates(stack[-1], state)
            candidates = [candidate for candidate in candidates if candidate.startswith(required_prefix)]
            if state is _BEFORE_VALUE and not completed_value and candidates and candidates[0] not in _OPEN_PREFIXES:
                min_probability *= 2  # a predicted constant is correct about half of the time
                if min_probability > 1:
                    candidates = [b'"'] if candidates[0].startswith(b'"') else []
            candidate_index = 0
            if len(candidates) > 1:
                candidate_index = branch_index
                branch_index = 0
            if candidate_index >= len(candidates):
                break
            lexeme = candidates[candidate_index]
            text += lexeme
            if lexeme in (b"", b'"'):
                break
            required_prefix = b""
            completed_value = None
            if state is _AFTER_VALUE and lexeme.startswith(_COMMA + b'"'):
                state = _BEFORE_KEY
                lexeme = lexeme.removeprefix(_COMMA)
            state = self._apply_lexeme(stack, state, lexeme)
        return b"" if branch_index else text[len(self._partial_lexeme) :]

    def _list_candidates(self, frame: _Frame, state: _ParserState) -> list[bytes]:
        """Return the possible next lexemes in descending order of probability. A key includes its leading comma."""
        if state is _BEFORE_VALUE:
            return [self._predict_value_prefix(frame)]
        if frame.is_array:
            has_previous_length = frame.num_items == self._array_length_history.get(frame.parent_key)
            return [b"]", _COMMA] if has_previous_length else [_COMMA, b"]"]
        previous_key = self._next_key_history.get(frame.history_key)
        keys = [previous_key] if previous_key else []
        remaining_properties = iter(frame.hint.properties.items())
        if frame.current_key:
            for key, _ in remaining_properties:
                if key == frame.current_key:
                    break
        for key, property_hint in remaining_properties:
            keys.append(key)
            # Once a key has begun, all later keys are listed, since the caller filters them by that prefix.
            if property_hint.is_required or (len(keys) > _MAX_PROPOSALS and len(self._partial_lexeme) < 2):
                break
        else:
            keys.append(b"}")
        return [_COMMA + key if state is _AFTER_VALUE and key != b"}" else key for key in dict.fromkeys(keys)]

    def _predict_value_prefix(self, frame: _Frame) -> bytes:
        hint = self._get_value_hint(frame)
        previous_value = self._value_history.get(frame.history_key)
        if previous_value is None:
            return hint.prefix
        lexeme = previous_value.first_lexeme
        if hint.prefix not in _OPEN_PREFIXES or lexeme in (b"true", b"false", b"null"):
            return lexeme
        return lexeme[:1] if lexeme[:1] in _OPEN_PREFIXES else b""

    def _get_value_hint(self, frame: _Frame) -> SchemaHint:
        if frame.is_array:
            item_index = frame.hint.item_index
            return _DEFAULT_HINT if item_index == NO_HINT_INDEX else self._hints[item_index]
        property_hint = frame.hint.properties.get(frame.current_key)
        return _DEFAULT_HINT if property_hint is None else self._hints[property_hint.hint_index]

    def _update_history(self, lexeme: bytes) -> None:
        if not self._stack:
            return
        frame = self._stack[-1]
        if lexeme == b"]":
            self._array_length_history[frame.parent_key] = frame.num_items
        elif lexeme == b"}" or self._state is _BEFORE_KEY:
            self._next_key_history[frame.history_key] = lexeme
        elif self._state is _BEFORE_VALUE:
            # The token that ends a value usually contains only punctuation, so it is not counted.
            self._value_history[frame.history_key] = _ValueRecord(lexeme, max(self._num_value_tokens - 1, 1))

    def _apply_lexeme(self, stack: list[_Frame], state: _ParserState, lexeme: bytes) -> _ParserState:
        """Update `stack` in place, and return the next state."""
        if lexeme in (b"}", b"]"):
            stack.pop()
            return _AFTER_VALUE if stack else _BEFORE_DOCUMENT
        if not stack:
            return _push_frame(stack, lexeme, self._hints[0] if self._hints else _DEFAULT_HINT, parent_key=b"")
        frame = stack[-1]
        if state is _AFTER_VALUE:
            return _BEFORE_VALUE if frame.is_array else _BEFORE_KEY
        if state is _BEFORE_KEY:
            hint = frame.hint
            if not frame.current_key and lexeme not in hint.properties:
                # The first key identifies the subschema where there are several, as for tool call arguments.
                hint = next((other for other in self._hints[:_MAX_SEARCHED_HINTS] if lexeme in other.properties), hint)
            stack[-1] = _Frame(hint, frame.parent_key, is_array=False, current_key=lexeme)
            return _BEFORE_VALUE
        if frame.is_array:
            stack[-1] = _Frame(frame.hint, frame.parent_key, is_array=True, num_items=frame.num_items + 1)
        if lexeme not in (b"{", b"["):
            return _AFTER_VALUE
        parent_key = frame.parent_key + b"[" if frame.is_array else frame.current_key
        return _push_frame(stack, lexeme, self._get_value_hint(frame), parent_key)


def _push_frame(stack: list[_Frame], bracket: bytes, hint: SchemaHint, parent_key: bytes) -> _ParserState:
    is_array = bracket == b"["
    stack.append(_Frame(hint, parent_key[:_MAX_BYTES], is_array))
    return _BEFORE_VALUE if is_array else _BEFORE_KEY
