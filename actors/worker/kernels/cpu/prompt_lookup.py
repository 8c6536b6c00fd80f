"""Mixes prompt lookup into each draft token, so that a drafter can copy from the context, also outside its vocabulary.

The longest suffix that occurred before has continuations. A token's score is its probability under the drafter plus
weight * (its share of those continuations), and the target's noise picks among the scores. Each n-gram size has a
weight, which is learned from the drafts on which the two sources disagreed. It stays near 0 if lookup does not help.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.cpu.formats import PANEL_WIDTH
from actors.worker.kernels.cpu.jit import Float32Ptr, Int32Ptr, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.kv_cache import get_page_index
from actors.worker.kernels.cpu.metadata import INPUT_IDS, NUM_SEQS, NUM_TOKENS, POSITIONS, QUERY_START_LOC, get_array
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.cpu.sampling import compute_token_noise
from actors.worker.kernels.cpu.simd import cast_pointer
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk
from actors.worker.kernels.draft_ops import DraftSamples, DraftSamplingParams

MAX_NGRAM_SIZE = 5
MAX_CONTINUATIONS = 8  # the latest ones
MAX_SEARCH_TOKENS = 8192
MIN_WINNING_LOG_WEIGHT = -4.0  # a weight is 0 at first, and at least this after lookup has won
MAX_LOG_WEIGHT = 8.0
LEARNING_RATE = 1.0
LOOKUP_NOISE_SCALE = 0.5  # the target's probability of a continuation is often near 0 or 1, where noise decides less
NO_COLUMN = -1
_NO_SLOT = -1
_MAX_NOISE = 30.0  # keeps the scores finite at any temperature


class _Disagreements(NamedTuple):
    """The first draft of each proposal, until the next step has the true token, if that step runs the drafter."""

    slots: np.ndarray  # of the pass's input token, or _NO_SLOT
    ngram_sizes: np.ndarray  # 0 if no weight makes lookup override the drafter
    model_ids: np.ndarray
    lookup_ids: np.ndarray
    break_even_log_weights: np.ndarray  # float32: above it, `lookup_ids` has the higher score


class PromptLookup:
    """The token cache is paged like cache group 0. A draft pass's input token is that of the next position."""

    def __init__(self, backend: KernelBackend[CallRecorder], num_blocks: int, max_num_proposals: int) -> None:
        self._backend = backend
        self._max_num_proposals = max_num_proposals
        self.log_weights = np.full(MAX_NGRAM_SIZE + 1, -np.inf, np.float32)
        disagreements = _Disagreements(
            slots=np.full(max_num_proposals, _NO_SLOT, np.int32),
            ngram_sizes=np.zeros(max_num_proposals, np.int32),
            model_ids=np.zeros(max_num_proposals, np.int32),
            lookup_ids=np.zeros(max_num_proposals, np.int32),
            break_even_log_weights=np.zeros(max_num_proposals, np.float32),
        )
        self._token_cache = np.zeros(num_blocks * PANEL_WIDTH, np.int32)
        self._state = {"log_weights": self.log_weights, **disagreements._asdict()}

    def write_tokens(self) -> None:
        """An op of the target's pass, so that the token cache is complete after steps without the drafter."""
        self._backend.forward_context.record_kernel_call(compile_write_tokens(), token_cache=self._token_cache)

    def update_weights(self) -> None:
        """An op of the context pass."""
        self._backend.forward_context.record_kernel_call(
            compile_update_weights(), **self._state, max_num_proposals=self._max_num_proposals
        )

    def revise_samples(
        self,
        logits: CpuActivations,
        target_ids: Tensor | None,
        vocab_size: int,
        params: DraftSamplingParams,
        samples: DraftSamples,
    ) -> None:
        """An op of the draft pass. It follows `DraftOps.sample_rows`, with the same arguments."""
        self._backend.forward_context.record_kernel_call(
            compile_prompt_lookup(),
            **self._state,
            token_cache=self._token_cache,
            logits=logits.data,
            logits_stride=logits.stride,
            token_columns=build_token_columns(target_ids, vocab_size),
            temperature=params.temperature,
            gumbel_seeds=params.gumbel_seeds,
            **samples._asdict(),
        )


def build_token_columns(target_ids: Tensor | None, vocab_size: int) -> np.ndarray:
    """Return the column of each of the target's tokens in the draft logits, or NO_COLUMN."""
    column_ids = np.arange(vocab_size) if target_ids is None else target_ids.numpy()
    token_columns = np.full(vocab_size, NO_COLUMN, np.int32)
    token_columns[column_ids] = np.arange(len(column_ids))
    return token_columns


@inline
def _get_slot(metadata: Int64Ptr, row: int, position: int) -> int:
    block_id = get_page_index(metadata, 0, row, position, 0, 0)
    return block_id * PANEL_WIDTH + position % PANEL_WIDTH


@inline
def _find_continuations(metadata: Int64Ptr, token_cache: Int32Ptr, row: int, continuations: Int32Ptr) -> tuple:
    """Write the tokens that followed the longest repeated suffix. Return its size and their number."""
    position = get_array(metadata, POSITIONS)[row] + 1
    ngram_size = 0
    num_continuations = 0
    for end in range(position - 1, max(position - MAX_SEARCH_TOKENS, -1), -1):
        size = 0
        while size < min(MAX_NGRAM_SIZE, end + 1):
            earlier_id = token_cache[_get_slot(metadata, row, end - size)]
            if earlier_id != token_cache[_get_slot(metadata, row, position - size)]:
                break
            size += 1
        if size > ngram_size:
            ngram_size = size
            num_continuations = 0
        if 0 < size == ngram_size and num_continuations < MAX_CONTINUATIONS:
            continuations[num_continuations] = token_cache[_get_slot(metadata, row, end + 1)]
            num_continuations += 1
    return ngram_size, num_continuations


@inline
def _compute_share(continuations: Int32Ptr, num_continuations: int, token_id: int) -> float:
    count = 0
    for index in range(num_continuations):
        if continuations[index] == token_id:
            count += 1
    return count / num_continuations


@kernel_factory
def compile_write_tokens() -> Callable:
    def write_tokens_kernel(worker: Int64Ptr, scratch: Float32Ptr, metadata: Int64Ptr, token_cache: Int32Ptr) -> int:
        while claim_chunk(worker, 1):
            for row in range(metadata[NUM_TOKENS]):
                position = get_array(metadata, POSITIONS)[row]
                token_cache[_get_slot(metadata, row, position)] = get_array(metadata, INPUT_IDS)[row]
        return 1

    return write_tokens_kernel


@kernel_factory
def compile_update_weights() -> Callable:
    def update_weights_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        log_weights: Float32Ptr,  # by n-gram size
        slots: Int32Ptr,  # this and the next four are the fields of `_Disagreements`
        ngram_sizes: Int32Ptr,
        model_ids: Int32Ptr,
        lookup_ids: Int32Ptr,
        break_even_log_weights: Float32Ptr,
        max_num_proposals: int,
    ) -> int:
        """Take a step of logistic regression for each disagreement that one side has won."""
        while claim_chunk(worker, 1):
            for seq_index in range(metadata[NUM_SEQS]):
                row = get_array(metadata, QUERY_START_LOC)[seq_index]
                slot = _get_slot(metadata, row, get_array(metadata, POSITIONS)[row])
                token_id = get_array(metadata, INPUT_IDS)[row]
                for index in range(max_num_proposals):
                    size = ngram_sizes[index]
                    if slots[index] != slot or size == 0:
                        continue
                    win_probability = 1 / (1 + np.exp(break_even_log_weights[index] - log_weights[size]))
                    if token_id == lookup_ids[index]:
                        log_weight = log_weights[size] + LEARNING_RATE * (1 - win_probability)
                        log_weights[size] = min(max(log_weight, MIN_WINNING_LOG_WEIGHT), MAX_LOG_WEIGHT)
                    elif token_id == model_ids[index]:
                        log_weights[size] -= LEARNING_RATE * win_probability
            for index in range(max_num_proposals):
                slots[index] = _NO_SLOT
        return 1

    return update_weights_kernel


@kernel_factory
def compile_prompt_lookup() -> Callable:
    def prompt_lookup_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        token_cache: Int32Ptr,
        log_weights: Float32Ptr,
        slots: Int32Ptr,  # this and the next four are the fields of `_Disagreements`
        ngram_sizes: Int32Ptr,
        model_ids: Int32Ptr,
        lookup_ids: Int32Ptr,
        break_even_log_weights: Float32Ptr,
        logits: Float32Ptr,  # [num_tokens, logits_stride], over the draft vocabulary
        logits_stride: int,
        token_columns: Int32Ptr,
        temperature: Float32Ptr,
        gumbel_seeds: Int64Ptr,
        token_ids: Int32Ptr,  # the drafter's samples, which this replaces, like `probabilities`
        probabilities: Float32Ptr,
    ) -> int:
        """A chunk is one row."""
        continuations = cast_pointer(scratch, np.int32)
        while claim_chunk(worker, metadata[NUM_TOKENS]):
            row = worker[CHUNK_INDEX]
            slot = _get_slot(metadata, row, get_array(metadata, POSITIONS)[row] + 1)
            token_cache[slot] = get_array(metadata, INPUT_IDS)[row]
            is_first_draft = slots[row] == _NO_SLOT
            if is_first_draft:
                slots[row] = slot
                ngram_sizes[row] = 0
            ngram_size, num_continuations = _find_continuations(metadata, token_cache, row, continuations)
            model_id = token_ids[row]
            model_probability = probabilities[row]
            if ngram_size == 0 or model_probability == 0:
                continue
            model_logit = logits[row * logits_stride + token_columns[model_id]]
            model_noise = compute_token_noise(model_id, gumbel_seeds[row])
            model_share = _compute_share(continuations, num_continuations, model_id)

            # Find the continuation that overtakes the drafter's token at the lowest weight.
            break_even_weight = np.inf
            lookup_id = model_id
            lookup_probability = 0.0
            for index in range(num_continuations):
                token_id = continuations[index]
                probability = 0.0
                if token_columns[token_id] != NO_COLUMN:
                    logit = logits[row * logits_stride + token_columns[token_id]]
                    probability = model_probability * np.exp(logit - model_logit)
                noise = temperature[row] * (compute_token_noise(token_id, gumbel_seeds[row]) - model_noise)
                noise = min(noise, _MAX_NOISE)
                score_gap = model_probability - probability * np.exp(noise)
                if score_gap <= 0:  # the token is the drafter's sample, or a filter such as top-p has removed it
                    score_gap = model_probability
                    probability = 0.0
                share = _compute_share(continuations, num_continuations, token_id)
                slope = share * np.exp(LOOKUP_NOISE_SCALE * noise) - model_share
                if slope > 0 and score_gap / slope < break_even_weight:
                    break_even_weight = score_gap / slope
                    lookup_id = token_id
                    lookup_probability = probability
            if is_first_draft and lookup_id != model_id:
                ngram_sizes[row] = ngram_size
                model_ids[row] = model_id
                lookup_ids[row] = lookup_id
                break_even_log_weights[row] = np.log(break_even_weight)

            weight = np.exp(log_weights[ngram_size])
            if weight > break_even_weight:
                token_ids[row] = lookup_id
                probabilities[row] = lookup_probability
            share = _compute_share(continuations, num_continuations, token_ids[row])
            probabilities[row] = (probabilities[row] + weight * share) / (1 + weight)
        return metadata[NUM_TOKENS]

    return prompt_lookup_kernel
