"""Precompiles a list of choices into a token-level automaton, with Outlines' `outlines_core`."""

import bisect
from collections.abc import Iterator

import msgspec
import outlines_core

from actors.grammar.choice_matcher import ChoiceState, build_state
from actors.grammar.vocabulary import Vocabulary

# The automaton has at most one state per byte, and `outlines_core` tries every candidate token in every state.
# Past either limit, llguidance's lazily computed masks are cheaper than the index.
MAX_INDEXED_BYTES = 8192
MAX_TRANSITIONS = 32768
# Enough for the tokenizer to decide the first token of a suffix.
_LOOKAHEAD_BYTES = 64


def build_choice_index(choices: list[str], vocabulary: Vocabulary) -> bytes:
    """Return the `ChoiceState` list as msgpack, or no bytes if `choices` cannot be indexed within the limits."""
    encoded_choices = sorted({choice.encode() for choice in choices})
    if sum(map(len, encoded_choices)) > MAX_INDEXED_BYTES:
        return b""
    candidates = outlines_core.Vocabulary(
        vocabulary.eos_token_id, dict(_find_candidate_tokens(encoded_choices, vocabulary))
    )
    # Without `\z`, leftmost-first matching drops the tokens between a choice and a longer one that begins with it.
    # With it, `outlines_core` rejects an empty alternative, so `_export_states` adds the empty choice.
    pattern = "|".join(_escape_literal(choice.decode()) for choice in encoded_choices if choice)
    try:
        index = outlines_core.Index(rf"(?:{pattern})\z", candidates)
    except ValueError:  # every choice is empty, or the vocabulary cannot encode one
        return b""
    states = _export_states(index, encoded_choices, vocabulary)
    return msgspec.msgpack.encode(states) if states else b""


def _escape_literal(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _find_candidate_tokens(choices: list[bytes], vocabulary: Vocabulary) -> Iterator[tuple[bytes, list[int]]]:
    """Yield the tokens that are a substring of some choice, which are few however large the vocabulary is."""
    token_ids_by_bytes = vocabulary.token_ids_by_bytes
    sorted_token_bytes = vocabulary.sorted_token_bytes
    for choice in choices:
        for start in range(len(choice)):
            for end in range(start + 1, len(choice) + 1):
                substring = choice[start:end]
                position = bisect.bisect_left(sorted_token_bytes, substring)
                if position == len(sorted_token_bytes) or not sorted_token_bytes[position].startswith(substring):
                    break
                if substring in token_ids_by_bytes:
                    yield substring, token_ids_by_bytes[substring]


def _export_states(index: outlines_core.Index, choices: list[bytes], vocabulary: Vocabulary) -> list[ChoiceState]:
    """Number the reachable states breadth first, so equal choices give equal bytes and share cached responses.

    Return no states if there are more than `MAX_TRANSITIONS` transitions.
    """
    transitions = index.get_transitions()
    state_indices = {index.get_initial_state(): 0}
    queue = [(index.get_initial_state(), b"")]
    states = []
    transition_count = 0
    for state, prefix in queue:  # grows during the loop
        targets = transitions.get(state, {})
        tokens = targets.keys() - {vocabulary.eos_token_id}
        canonical_tokens = _find_canonical_tokens(prefix, choices, vocabulary)
        if canonical_tokens and canonical_tokens <= tokens:
            tokens = canonical_tokens
        next_states = {}
        for token in sorted(tokens):
            if targets[token] not in state_indices:
                state_indices[targets[token]] = len(queue)
                queue.append((targets[token], prefix + vocabulary.get_token_bytes(token)))
            next_states[token] = state_indices[targets[token]]
        transition_count += len(next_states)
        if transition_count > MAX_TRANSITIONS:
            return []
        is_final = index.is_final_state(state) if prefix else b"" in choices
        states.append(build_state(next_states, is_final, vocabulary.eos_token_id))
    return states


def _find_canonical_tokens(prefix: bytes, choices: list[bytes], vocabulary: Vocabulary) -> set[int]:
    """Where the byte after `prefix` is determined, return the token with which the tokenizer starts each suffix.

    Allowing only those keeps the tokenization that the model was trained on, and a single one is a jump-forward token.
    Return no tokens where the model can choose between bytes.
    """
    start = bisect.bisect_left(choices, prefix)
    end = bisect.bisect_left(choices, prefix + b"\xff")  # UTF-8 never contains 0xFF
    suffixes = {choice[len(prefix) : len(prefix) + _LOOKAHEAD_BYTES] for choice in choices[start:end]}
    if b"" in suffixes or len({suffix[0] for suffix in suffixes}) != 1:
        return set()
    return {token for suffix in suffixes for token in vocabulary.encode(suffix)[:1]}
