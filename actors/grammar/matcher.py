"""Runs grammars in the engine: token bitmasks, jump-forward tokens and drafts for each sequence."""

import itertools
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import (
    fill_next_token_bitmask,
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)

from actors.common.math_utils import ceil_div
from actors.errors import RequestError
from actors.grammar.choice_matcher import ChoiceMatcher, load_choice_index
from actors.grammar.json_proposer import JsonDraftProposer
from actors.grammar.unique_items import UniqueItemsFilter, make_exhausted_error
from actors.grammar.vocabulary import STACK_BYTES, Vocabulary
from actors.protocol.request import CompiledGrammar

# Far above the compiler's limits, because its random walk visits only some of a grammar's states.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=10_000_000,
    step_max_items=500_000,  # also limits the computation of forced text to under a second
    max_lexer_states=1_000_000,
    max_grammar_size=1_000_000,
    verbose_errors=False,
)
_BITS_PER_WORD = 32
_MAX_STABLE_LENGTH_ENTRIES = 4096
# Checking a tokenization takes quadratic time, so a long run of jump-forward tokens is returned over several calls.
_MAX_TOKENIZATION_CHECK_COST = 4096

_thread_state = threading.local()


class GrammarMatcher:
    """One sequence's state in its grammar.

    Only `is_finished` ends the sequence. A stop token that the grammar requires counts as text, and the sequence then
    ends on another stop token, so the last token is omitted from the output only if it is not part of the value.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammar: CompiledGrammar,
        stop_token_ids: list[int],
        stable_length_cache: dict[tuple[int, ...], int],
    ) -> None:
        self.automaton: LLMatcher | ChoiceMatcher
        choice_states = load_choice_index(grammar.choice_index, vocabulary.tokenizer.vocab_size)
        if choice_states:
            self.automaton = ChoiceMatcher(choice_states)
            stable_length_cache = {}  # a choice index may tokenize differently from llguidance
        else:
            self.automaton = LLMatcher(vocabulary.tokenizer, grammar.definition, log_level=0, limits=_PARSER_LIMITS)
        self.unique_items_filter: UniqueItemsFilter | None = None
        if grammar.probe_definition and isinstance(self.automaton, LLMatcher):
            probe = LLMatcher(vocabulary.tokenizer, grammar.probe_definition, log_level=0, limits=_PARSER_LIMITS)
            self.unique_items_filter = UniqueItemsFilter(vocabulary, self.automaton, probe)
        self._stable_length_cache = stable_length_cache
        self.eos_token_id = vocabulary.eos_token_id
        self.stop_token_ids = frozenset([*stop_token_ids, self.eos_token_id])
        self.stop_bits = _locate_bits(self.stop_token_ids - {self.eos_token_id})
        # llguidance already masks EOS, and the grammar determines where the control tokens that it names occur.
        self.suppressed_stop_bits = _locate_bits(self.stop_token_ids - {self.eos_token_id, *grammar.special_token_ids})
        self._tokenizer = vocabulary.tokenizer
        self._get_token_bytes = vocabulary.get_token_bytes
        self._proposer = JsonDraftProposer(grammar.schema_hints, vocabulary)
        self._last_token_id = -1
        self._jump_forward_tokens: list[int] | None = None  # None until computed for the current state
        if self.automaton.is_error():
            self._raise_error()
        self.is_finished = self.automaton.is_stopped()

    @property
    def is_accepting(self) -> bool:
        return self.is_finished or self.automaton.is_accepting()

    def accept_token(self, token_id: int, release_gil: bool = False) -> None:
        """Advance by `token_id`. Raise `RequestError` if the grammar rejects it or has failed.

        `release_gil` lets other threads run meanwhile, at the cost of a thread switch.
        """
        automaton = self.automaton
        is_stop_token = token_id in self.stop_token_ids
        if is_stop_token:
            if automaton.is_error():
                self._raise_error()
            if self.is_accepting:
                self.is_finished = True
                return
            if token_id == self.eos_token_id and self.unique_items_filter and self.unique_items_filter.is_in_array:
                raise make_exhausted_error()
        if self.unique_items_filter and not automaton.is_error():
            self.unique_items_filter.accept_token(token_id)
        if release_gil and isinstance(automaton, LLMatcher):
            is_consumed = _consume_token_without_gil(automaton, token_id, self._tokenizer)
        else:
            is_consumed = automaton.consume_token(token_id)
        if not is_consumed:
            self._raise_error()
        token_bytes = self._get_token_bytes(token_id)
        self._proposer.feed_bytes(token_bytes)
        self._last_token_id = token_id
        cached_tokens = self._jump_forward_tokens
        if cached_tokens and len(cached_tokens) > 1 and cached_tokens[0] == token_id:
            self._jump_forward_tokens = cached_tokens[1:]
        else:
            self._jump_forward_tokens = None
        if automaton.is_stopped():
            if automaton.is_error():
                self._raise_error()
            self.is_finished = not (token_bytes and is_stop_token)

    def get_jump_forward_tokens(self) -> list[int]:
        """Return the tokens that are each the only one allowed by the next consecutive bitmasks."""
        if self._jump_forward_tokens is None:
            token_ids = [] if self.is_finished else self.automaton.compute_ff_tokens()
            if len(token_ids) > 1:
                token_ids = self._trim_to_stable_tokenization(token_ids)
            self._jump_forward_tokens = self._truncate_at_stop_token(token_ids)
        return self._jump_forward_tokens.copy()

    def propose_draft(self, min_probability: float = 0.1) -> list[int]:
        """Return the tokens that follow if the current value ends here, unless that is below `min_probability`."""
        best_draft: list[int] = []
        for proposal in self._proposer.iter_proposals(min_probability):
            num_valid_tokens = self.count_valid_tokens(proposal)
            if num_valid_tokens == len(proposal):
                return proposal.copy()  # `proposal` belongs to the cache of `Vocabulary.encode`
            if num_valid_tokens > len(best_draft):
                best_draft = proposal[:num_valid_tokens]
        return best_draft

    def count_valid_tokens(self, token_ids: list[int]) -> int:
        """Return the length of the longest prefix of `token_ids` whose text is allowed next.

        A bitmask can nevertheless forbid a non-canonical tokenization of that text.
        """
        token_ids = self._truncate_at_stop_token(token_ids)
        return self.automaton.validate_tokens(token_ids) if token_ids and not self.is_finished else 0

    def _trim_to_stable_tokenization(self, token_ids: list[int]) -> list[int]:
        """Return the prefix of `token_ids` that consecutive bitmasks also produce.

        Each bitmask tokenizes the remaining forced text again, which can differ from tokenizing all of it once.
        """
        token_ids = token_ids[: max(_MAX_TOKENIZATION_CHECK_COST // len(token_ids), 1)]
        key = (self._last_token_id, *token_ids)
        stable_length = self._stable_length_cache.get(key)
        if stable_length is None:
            stable_length = 1
            for token_id, next_token_id in itertools.pairwise(token_ids):
                self.automaton.consume_token(token_id)
                if self.automaton.compute_ff_tokens()[:1] != [next_token_id]:
                    break
                stable_length += 1
            self.automaton.rollback(min(stable_length, len(token_ids) - 1))
            if len(self._stable_length_cache) >= _MAX_STABLE_LENGTH_ENTRIES:
                self._stable_length_cache.clear()
            self._stable_length_cache[key] = stable_length
        return token_ids[:stable_length]

    def _truncate_at_stop_token(self, token_ids: list[int]) -> list[int]:
        if self.stop_token_ids.isdisjoint(token_ids):
            return token_ids
        return list(itertools.takewhile(lambda token_id: token_id not in self.stop_token_ids, token_ids))

    def _raise_error(self) -> NoReturn:
        reason = self.automaton.get_error().partition("\n")[0]
        if "NoExtensionBias" in reason:
            raise RequestError(
                "The grammar has a dead end: neither a token nor EOS is allowed after the output so far."
            )
        if re.search("(?i)too many|items; max", reason):
            raise RequestError(f"The grammar is too complex at this position of the output: {reason}")
        # llguidance also reports a dead end as a parser error or a panic. A retry would fail identically.
        raise RequestError(f"The grammar failed during generation, as it allows no continuation: {reason}")


class GrammarBackend:
    """Creates the matchers of one model, and fills their bitmasks in parallel."""

    def __init__(self, tokenizer_directory: Path, vocab_size: int) -> None:
        # The thread that calls `create_matcher` needs more stack than the compiler had. Untouched pages cost no memory.
        threading.stack_size(2 * STACK_BYTES)
        self._stable_length_cache: dict[tuple[int, ...], int] = {}
        self._num_words = ceil_div(vocab_size, _BITS_PER_WORD)
        self.num_threads = _get_num_mask_threads()
        self._executor = LLExecutor(self.num_threads)
        # Loading blocks the GIL for up to a second, so it overlaps with Serve's readiness check of the replica.
        self._vocabulary_future = ThreadPoolExecutor(1).submit(Vocabulary, tokenizer_directory, vocab_size)

    def create_matcher(self, grammar: CompiledGrammar, stop_token_ids: list[int]) -> GrammarMatcher:
        error = self._vocabulary_future.exception()
        if error:  # a model with an unsupported tokenizer serves only unconstrained requests
            raise RequestError(str(error))
        return GrammarMatcher(self._vocabulary_future.result(), grammar, stop_token_ids, self._stable_length_cache)

    def replace_executor(self) -> None:
        """Give later calls of `fill_bitmasks` a new thread pool, so that they do not wait for a running call."""
        self._executor = LLExecutor(self.num_threads)

    def fill_bitmasks(self, items: list[tuple[GrammarMatcher, list[int]]]) -> np.ndarray:
        """Return, for each (matcher, draft), a bitmask row for the next token and one after each draft token."""
        executor = self._executor  # `replace_executor` may run during this call
        bitmasks = np.zeros((sum(1 + len(draft) for _, draft in items), self._num_words), np.int32)
        matchers_without_draft = []
        matchers_with_draft = []
        eos_drafts = []
        stop_token_rows = []
        unique_item_rows = []
        start_row = 0
        for matcher, draft in items:
            end_row = start_row + 1 + len(draft)
            if matcher.eos_token_id in draft:
                eos_drafts.append((matcher, bitmasks[start_row:end_row], draft))
                draft = draft[: draft.index(matcher.eos_token_id)]
            if isinstance(matcher.automaton, ChoiceMatcher):
                matcher.automaton.fill_bitmasks(bitmasks[start_row:end_row], draft)
            elif draft:
                matchers_with_draft.append((matcher.automaton, start_row, draft))
            else:
                matchers_without_draft.append((matcher.automaton, start_row))
            if matcher.unique_items_filter:
                unique_item_rows.append((matcher.unique_items_filter, bitmasks[start_row:][: 1 + len(draft)], draft))
            if matcher.stop_bits:
                stop_token_rows.append((matcher, bitmasks[start_row:end_row]))
            start_row = end_row
        if matchers_without_draft:
            fill_next_token_bitmask_par(executor, matchers_without_draft, bitmasks)
        if matchers_with_draft:
            fill_next_token_bitmask_par_with_draft_tokens(executor, matchers_with_draft, bitmasks)
        for matcher, rows, draft in eos_drafts:
            _fill_rows_after_eos(matcher, rows, draft)
        for matcher, rows in stop_token_rows:
            _apply_stop_token_bits(matcher, rows.view(np.uint32))
        for unique_items_filter, rows, draft in unique_item_rows:
            unique_items_filter.filter_bitmasks(rows.view(np.uint32), draft)
        return bitmasks


def _consume_token_without_gil(automaton: LLMatcher, token_id: int, tokenizer: LLTokenizer) -> bool:
    """llguidance releases the GIL only for a batch of two or more matchers, so this adds one that fails at once.

    Each calling thread has its own executor, which inherits its priority and delays no other thread.
    """
    if not hasattr(_thread_state, "executor"):
        _thread_state.executor = LLExecutor(1)
    invalid_matcher = LLMatcher(tokenizer, "", log_level=0)
    return _thread_state.executor.consume_token_par([(automaton, token_id), (invalid_matcher, token_id)])[0]


def _get_num_mask_threads() -> int:
    """Return 80% of the usable cores, at most 32, which is llguidance's default."""
    num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(32, max(1, num_cores * 4 // 5))


def _locate_bits(token_ids: frozenset[int]) -> list[tuple[int, int]]:
    """Return the word index and the bit of each token in a bitmask row."""
    return [(token_id // _BITS_PER_WORD, 1 << (token_id % _BITS_PER_WORD)) for token_id in token_ids]


def _is_token_allowed(row: np.ndarray, token_id: int) -> bool:
    word_index, bit_index = divmod(token_id, _BITS_PER_WORD)
    return bool(row.item(word_index) >> bit_index & 1)


def _fill_rows_after_eos(matcher: GrammarMatcher, rows: np.ndarray, draft: list[int]) -> None:
    """Fill the rows after an EOS in `draft` that the grammar requires as text. llguidance ends a draft at any EOS."""
    eos_token_id = matcher.eos_token_id
    eos_index = draft.index(eos_token_id)
    if isinstance(matcher.automaton, ChoiceMatcher) or not _is_token_allowed(rows[eos_index], eos_token_id):
        return
    automaton = matcher.automaton.deep_copy()
    automaton.try_consume_tokens(draft[:eos_index])
    for index, token_id in enumerate(draft[eos_index:], eos_index):
        if not _is_token_allowed(rows[index], token_id) or (token_id == eos_token_id and automaton.is_accepting()):
            return
        automaton.consume_token(token_id)
        fill_next_token_bitmask(automaton, rows, index + 1)


def _apply_stop_token_bits(matcher: GrammarMatcher, rows: np.ndarray) -> None:
    """Allow all stop tokens in the rows that allow EOS. In other rows, mask them unless no other token is allowed."""
    for row in rows:
        if _is_token_allowed(row, matcher.eos_token_id):
            for word_index, bit in matcher.stop_bits:
                row[word_index] |= bit
            continue
        allowed_bits = [
            (word_index, bit) for word_index, bit in matcher.suppressed_stop_bits if row.item(word_index) & bit
        ]
        for word_index, bit in allowed_bits:
            row[word_index] ^= bit
        if allowed_bits and not row.any():
            for word_index, bit in allowed_bits:
                row[word_index] |= bit
