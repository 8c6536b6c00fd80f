"""Builds the sampler's inputs for a step. It runs during the forward pass, once the previous tokens are known."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from actors.common.math_utils import ceil_div
from actors.engine.batch_builder import SchedulerOutput
from actors.engine.sequence import NO_LOGPROBS, Sequence, SequenceTable
from actors.engine.structured_output import StructuredOutputManager
from actors.protocol.runner import LogitAdjustments, SamplingMetadata
from actors.protocol.sampling import compute_gumbel_seeds

_NO_MASK = -1


class _SequenceSamples(NamedTuple):
    sequence: Sequence
    sample_indices: range
    draft_token_ids: list[int]


def build_sampling_metadata(
    step: SchedulerOutput, table: SequenceTable, structured_output: StructuredOutputManager, vocab_size: int
) -> SamplingMetadata:
    rows = np.repeat(step.sampled_rows, step.sample_counts)
    bitmask = None
    bitmask_indices = np.full(len(rows), _NO_MASK, np.int32)
    if constrained := list(_iter_samples(step, table.has_grammar)):
        drafts = {samples.sequence: samples.draft_token_ids for samples in constrained}
        bitmask, masked_sequences = structured_output.build_bitmask(drafts, step)
        indices_by_sequence = {samples.sequence: samples.sample_indices for samples in constrained}
        masked_indices = [index for sequence in masked_sequences for index in indices_by_sequence[sequence]]
        bitmask_indices[masked_indices] = np.arange(len(masked_indices))
    if restricted := list(_iter_samples(step, table.has_allowed_token_ids)):
        allowed_rows = np.zeros((len(restricted), ceil_div(vocab_size, 32)), np.int32)
        first_index = 0 if bitmask is None else len(bitmask)
        for index, samples in enumerate(restricted):
            words = samples.sequence.allowed_token_bitmask
            allowed_rows[index, : len(words)] = words
            bitmask_indices[samples.sample_indices] = first_index + index
        bitmask = allowed_rows if bitmask is None else np.concatenate([bitmask, allowed_rows])

    logprob_counts = table.num_logprobs[rows]
    num_top_logprobs = int(logprob_counts.max(initial=0))
    for sequence in step.prompt_logprob_counts:
        num_top_logprobs = max(num_top_logprobs, sequence.sampling_params.prompt_logprobs or 0)
    return SamplingMetadata(
        temperature=table.temperature[rows],
        top_k=table.top_k[rows],
        top_p=table.top_p[rows],
        min_p=table.min_p[rows],
        gumbel_seeds=compute_gumbel_seeds(table.seeds[rows], step.sample_positions),
        logit_adjustments=_build_logit_adjustments(step, table),
        grammar_bitmask=bitmask,
        bitmask_indices=bitmask_indices,
        logprob_sample_indices=np.flatnonzero(logprob_counts != NO_LOGPROBS).astype(np.int32),
        prompt_target_ids=step.prompt_target_ids,
        num_top_logprobs=num_top_logprobs,
    )


def _iter_samples(step: SchedulerOutput, is_row_selected: np.ndarray) -> Iterator[_SequenceSamples]:
    """Yield the samples of each unfinished sequence of `step` for whose row `is_row_selected` is True."""
    indices = is_row_selected[step.sampled_rows].nonzero()[0].tolist()
    if not indices:
        return
    sample_offsets = [0, *step.sample_ends.tolist()]
    input_ids = step.sample_input_ids.tolist()
    for index in indices:
        sequence = step.sampled_sequences[index]
        if not sequence.is_finished:
            start = sample_offsets[index]
            end = sample_offsets[index + 1]
            yield _SequenceSamples(sequence, range(start, end), input_ids[start + 1 : end])


def _build_logit_adjustments(step: SchedulerOutput, table: SequenceTable) -> LogitAdjustments | None:
    sample_indices: list[int] = []
    adjustments: list[np.ndarray] = []
    for samples in _iter_samples(step, table.has_logits_processor):
        assert samples.sequence.logits_processor
        sample_indices += samples.sample_indices
        adjustments += samples.sequence.logits_processor.iter_adjustments(samples.draft_token_ids)
    if not adjustments:
        return None
    return LogitAdjustments(
        sample_indices=np.repeat(np.array(sample_indices, np.int32), [len(entries) for entries in adjustments]),
        token_ids=np.concatenate([entries["token"] for entries in adjustments]),
        penalties=np.concatenate([entries["penalty"] for entries in adjustments]),
        biases=np.concatenate([entries["bias"] for entries in adjustments]),
    )
