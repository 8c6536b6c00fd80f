"""Logit adjustments of one sequence: penalties, `logit_bias`, `min_tokens`, `bad_words` and thinking budget."""

import copy
import itertools
from collections.abc import Iterator

import numpy as np

from actors.protocol.request import SamplingParams, SequenceRequest, ThinkingBudget

ADJUSTMENT_DTYPE = np.dtype([("token", np.int32), ("penalty", np.float32), ("bias", np.float32)])
FORCING_BIAS = 1e4  # outweighs any logit, but is finite so that a grammar mask still overrides it
_INITIAL_EXTRA_CAPACITY = 16


class LogitsProcessor:
    """Keeps one adjustment per affected token id, so that a step costs one array copy and no search."""

    def __init__(self, sequence_request: SequenceRequest) -> None:
        params = sequence_request.sampling_params
        self._params = params
        self._has_penalties = _has_penalties(params)
        self._thinking = _ThinkingBudgetState(params.thinking_budget) if params.thinking_budget else None
        self._num_output_tokens = 0
        self._output_token_counts: dict[int, int] = {}

        penalized_token_ids = dict.fromkeys(sequence_request.prompt_token_ids if params.repetition_penalty != 1 else ())
        stop_token_ids = params.stop_token_ids if params.min_tokens else []
        token_ids = penalized_token_ids | params.logit_bias | dict.fromkeys(stop_token_ids)
        token_ids |= dict.fromkeys(word[-1] for word in params.bad_words_token_ids)
        self._index_by_token_id = dict(zip(token_ids, itertools.count()))
        self._stop_token_indices = [self._index_by_token_id[token_id] for token_id in stop_token_ids]
        # Maps each bad word without its last token to the adjustments that ban that token.
        self._banned_indices_by_prefix: dict[tuple[int, ...], list[int]] = {}
        for *prefix, token_id in params.bad_words_token_ids:
            self._banned_indices_by_prefix.setdefault(tuple(prefix), []).append(self._index_by_token_id[token_id])
        self._prefix_lengths = sorted(set(map(len, self._banned_indices_by_prefix)))
        self._recent_token_ids: tuple[int, ...] = ()  # at least as many as the longest prefix has
        biased_indices = [self._index_by_token_id[token_id] for token_id in params.logit_bias]
        self._adjustments = np.zeros(len(token_ids) + _INITIAL_EXTRA_CAPACITY, ADJUSTMENT_DTYPE)
        self._adjustments["token"][: len(token_ids)] = list(token_ids)
        self._adjustments["penalty"] = 1
        self._adjustments["penalty"][: len(penalized_token_ids)] = params.repetition_penalty
        self._adjustments["bias"][biased_indices] = list(params.logit_bias.values())
        for token_id in sequence_request.resumed_token_ids:
            self.append_token(token_id)

    def append_token(self, token_id: int) -> None:
        params = self._params
        self._num_output_tokens += 1
        if self._thinking:
            self._thinking.append_token(token_id)
        if self._prefix_lengths:
            self._recent_token_ids = (*self._recent_token_ids, token_id)[-1 - self._prefix_lengths[-1] :]
        if self._has_penalties:
            count = self._output_token_counts.get(token_id, 0) + 1
            self._output_token_counts[token_id] = count
            bias = params.logit_bias.get(token_id, 0) - params.presence_penalty - params.frequency_penalty * count
            index = self._get_or_add_index(token_id)
            self._adjustments[index] = (token_id, params.repetition_penalty, bias)

    def iter_adjustments(self, draft_token_ids: list[int]) -> Iterator[np.ndarray]:
        """Yield the adjustments for the next position, then for the position after each draft token."""
        yield self._build_adjustments()
        if not draft_token_ids:
            return
        lookahead = copy.copy(self)
        lookahead._output_token_counts = self._output_token_counts.copy()
        lookahead._index_by_token_id = self._index_by_token_id.copy()
        lookahead._adjustments = self._adjustments.copy()
        lookahead._thinking = copy.copy(self._thinking)
        for token_id in draft_token_ids:
            lookahead.append_token(token_id)
            yield lookahead._build_adjustments()

    def _build_adjustments(self) -> np.ndarray:
        if self._thinking and (token_id := self._thinking.get_forced_token()) is not None:
            return np.array([(token_id, 1, FORCING_BIAS)], ADJUSTMENT_DTYPE)
        adjustments = self._adjustments[: len(self._index_by_token_id)].copy()
        if self._num_output_tokens < self._params.min_tokens:
            adjustments["bias"][self._stop_token_indices] = -FORCING_BIAS
        for length in self._prefix_lengths:
            suffix = self._recent_token_ids[-length:] if length else ()
            if banned_indices := self._banned_indices_by_prefix.get(suffix):
                adjustments["bias"][banned_indices] = -FORCING_BIAS
        return adjustments

    def _get_or_add_index(self, token_id: int) -> int:
        index = self._index_by_token_id.setdefault(token_id, len(self._index_by_token_id))
        if index == len(self._adjustments):
            self._adjustments = np.resize(self._adjustments, 2 * index)
        return index


def create_logits_processor(sequence_request: SequenceRequest) -> LogitsProcessor | None:
    """Return None if the sampling parameters of `sequence_request` adjust no logits."""
    params = sequence_request.sampling_params
    bans_tokens = params.min_tokens or params.bad_words_token_ids
    if _has_penalties(params) or params.logit_bias or bans_tokens or params.thinking_budget:
        return LogitsProcessor(sequence_request)
    return None


def _has_penalties(params: SamplingParams) -> bool:
    return params.presence_penalty != 0 or params.frequency_penalty != 0 or params.repetition_penalty != 1


class _ThinkingBudgetState:
    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._recent_token_ids: list[int] = []  # never mutated in place, so a shallow copy is independent
        self._is_reasoning = not budget.start_token_ids
        self._is_finished = False
        self._num_reasoning_tokens = 0

    def append_token(self, token_id: int) -> None:
        if self._is_finished:
            return
        expected_token_ids = self._budget.start_token_ids
        if self._is_reasoning:
            expected_token_ids = self._budget.end_token_ids
            self._num_reasoning_tokens += 1
        self._recent_token_ids = [*self._recent_token_ids, token_id][-len(expected_token_ids) :]
        if self._recent_token_ids == expected_token_ids:
            self._is_finished = self._is_reasoning
            self._is_reasoning = not self._is_reasoning
            self._recent_token_ids = []

    def get_forced_token(self) -> int | None:
        """Return the next of `end_token_ids` if the budget is exhausted, continuing any prefix already generated."""
        if not self._is_reasoning or self._num_reasoning_tokens < self._budget.max_tokens:
            return None
        end_token_ids = self._budget.end_token_ids
        for prefix_length in range(len(end_token_ids) - 1, 0, -1):
            if self._recent_token_ids[-prefix_length:] == end_token_ids[:prefix_length]:
                return end_token_ids[prefix_length]
        return end_token_ids[0]
