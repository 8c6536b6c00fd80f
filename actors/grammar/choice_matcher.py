"""Runs a precompiled choice index in the engine, where each mask is a lookup."""

import functools
from collections import defaultdict

import msgspec
import numpy as np


class ChoiceState(msgspec.Struct, array_like=True, frozen=True):
    """One state of the automaton. State 0 is the initial state."""

    next_states: dict[int, int]  # by token id
    is_final: bool
    # The nonzero words of the state's token bitmask, as two parallel uint32 arrays. A final state allows EOS.
    mask_word_indices: bytes
    mask_words: bytes


def build_state(next_states: dict[int, int], is_final: bool, eos_token_id: int) -> ChoiceState:
    allowed_tokens = [*next_states, eos_token_id] if is_final else next_states
    words: defaultdict[int, int] = defaultdict(int)
    for token in allowed_tokens:
        word_index, bit_index = divmod(token, 32)
        words[word_index] |= 1 << bit_index
    word_indices = np.fromiter(words, np.uint32)
    return ChoiceState(next_states, is_final, word_indices.tobytes(), np.fromiter(words.values(), np.uint32).tobytes())


@functools.lru_cache(maxsize=32)
def load_choice_index(choice_index: bytes, vocab_size: int) -> list[ChoiceState]:
    """Return no states for an empty index, or for one with a token that the model has no logit for."""
    if not choice_index:
        return []
    states = msgspec.msgpack.decode(choice_index, type=list[ChoiceState])
    if any(token >= vocab_size for state in states for token in state.next_states):
        return []
    return states


class ChoiceMatcher:
    """Implements the methods of `LLMatcher` that `GrammarMatcher` calls; that class handles stop tokens and drafts."""

    def __init__(self, states: list[ChoiceState]) -> None:
        self._states = states
        self._path = [states[0]]  # the initial state, then the state after each consumed token
        self._error = ""

    def is_error(self) -> bool:
        return bool(self._error)

    def get_error(self) -> str:
        return self._error

    def is_accepting(self) -> bool:
        return self._path[-1].is_final

    def is_stopped(self) -> bool:
        return not self._path[-1].next_states

    def consume_token(self, token: int) -> bool:
        states = self._follow_tokens([token])
        if not states:
            self._error = f"token {token} does not continue any of the choices"
        self._path += states
        return bool(states)

    def rollback(self, num_tokens: int) -> None:
        del self._path[len(self._path) - num_tokens :]

    def validate_tokens(self, tokens: list[int]) -> int:
        return len(self._follow_tokens(tokens))

    def compute_ff_tokens(self) -> list[int]:
        """Return the jump-forward tokens: each is the only one that its mask allows."""
        tokens = []
        state = self._path[-1]
        while len(state.next_states) == 1 and not state.is_final:
            [(token, next_state)] = state.next_states.items()
            tokens.append(token)
            state = self._states[next_state]
        return tokens

    def fill_bitmasks(self, rows: np.ndarray, draft: list[int]) -> None:
        """Write to the zeroed `rows` the mask of the next token, then the mask after each valid token of `draft`."""
        for row, state in zip(rows, [self._path[-1], *self._follow_tokens(draft)], strict=False):
            row[np.frombuffer(state.mask_word_indices, np.uint32)] = np.frombuffer(state.mask_words, np.int32)

    def _follow_tokens(self, tokens: list[int]) -> list[ChoiceState]:
        """Return the state after each of `tokens`, up to the first that is not allowed."""
        states = []
        state = self._path[-1]
        for token in tokens:
            if token not in state.next_states:
                break
            state = self._states[state.next_states[token]]
            states.append(state)
        return states
