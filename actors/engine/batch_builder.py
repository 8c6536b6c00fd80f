"""Turns the tokens that the scheduler has chosen into the inputs of a forward pass."""

from dataclasses import dataclass, field

import numpy as np

from actors.engine.kv_cache.manager import KVCacheManager
from actors.engine.sequence import Sequence, SequenceTable
from actors.engine.spec_decode.budget import ProposalPlan
from actors.protocol.runner import DRAFT_REQUEST_DTYPE, NO_LORA_SLOT, NO_NEXT_TOKEN, ForwardBatch


@dataclass(slots=True)
class SchedulerOutput:
    batch: ForwardBatch
    # The sequences whose last token this step computes. Each has one sample, plus one per draft token.
    sampled_sequences: list[Sequence]
    sampled_rows: np.ndarray
    sample_counts: np.ndarray
    sample_ends: np.ndarray  # the cumulative sum of `sample_counts`
    # Per sample. Its position and any draft token are final once the previous step's output has been read.
    sample_positions: np.ndarray
    sample_input_ids: np.ndarray
    prompt_logprob_counts: dict[Sequence, int]  # in the order of `batch.prompt_logprob_indices`
    prompt_target_ids: np.ndarray  # the token that follows each of `batch.prompt_logprob_indices`
    proposal_rows: np.ndarray  # those of `sampled_rows` for which the draft model proposes
    num_model_drafts: int = 0  # per row of `proposal_rows`, at most
    # Sequences that were sampled without their grammar mask, whose results must be ignored.
    discarded_sequences: set[Sequence] = field(default_factory=set)

    @property
    def has_draft_tokens(self) -> bool:
        return len(self.batch.logits_indices) > len(self.sampled_sequences)

    def get_draft_token_ids(self, rows: np.ndarray) -> list[list[int]]:
        """Return the draft tokens of each of `rows`, which must be in `sampled_rows`."""
        indices = self.sampled_rows.searchsorted(rows)
        ends = self.sample_ends[indices]
        starts = ends - self.sample_counts[indices] + 1
        input_ids = self.sample_input_ids.tolist()
        return [input_ids[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def build_batch(table: SequenceTable, kv_cache: KVCacheManager, rows: np.ndarray) -> SchedulerOutput:
    """Build the step that computes `num_scheduled_tokens` of each of `rows`, from `num_computed_tokens` on."""
    query_lens = table.num_scheduled_tokens[rows]
    starts = table.num_computed_tokens[rows]
    seq_lens = starts + query_lens
    query_start_loc = np.concatenate(([0], query_lens.cumsum()), dtype=np.int32)
    token_rows = rows.repeat(query_lens)
    position_offsets = starts - query_start_loc[:-1]  # a token's position minus its index in the batch
    positions = np.arange(len(token_rows), dtype=np.int32) + position_offsets.repeat(query_lens)
    logits_indices = np.flatnonzero(positions >= table.target_lengths[token_rows] - 1).astype(np.int32)
    sample_counts = seq_lens - table.target_lengths[rows] + 1
    is_sampled = sample_counts > 0
    sampled_rows = rows[is_sampled]

    prompt_logprob_counts = {}
    index_ranges = [np.empty(0, np.int32)]
    for index in np.flatnonzero(table.needs_prompt_logprobs[rows]).tolist():
        sequence = table.sequences[rows[index]]
        # A preempted sequence recomputes positions whose prompt logprobs it already has.
        start = max(starts[index], len(sequence.prompt_logprobs or ()))
        end = min(seq_lens[index], sequence.num_prompt_tokens - 1)
        if start < end:
            prompt_logprob_counts[sequence] = int(end - start)
            index_ranges.append(np.arange(start, end) - position_offsets[index])
    prompt_logprob_indices = np.concatenate(index_ranges, dtype=np.int32)

    lora_slots = table.lora_slots[rows]
    batch = ForwardBatch(
        input_ids=table.token_ids[token_rows, positions],
        positions=positions,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        block_tables=kv_cache.build_block_tables(rows, int(seq_lens.max())),
        logits_indices=logits_indices,
        prompt_logprob_indices=prompt_logprob_indices,
        state_indices=kv_cache.build_state_indices(rows, starts, seq_lens),
        lora_slots=lora_slots if lora_slots.max() > NO_LORA_SLOT else None,
    )
    if len(logits_indices) > len(sampled_rows):
        batch.draft_counts = np.maximum(sample_counts - 1, 0)
    sample_counts = sample_counts[is_sampled]
    return SchedulerOutput(
        batch=batch,
        sampled_sequences=[table.sequences[row] for row in sampled_rows.tolist()],
        sampled_rows=sampled_rows,
        sample_counts=sample_counts,
        sample_ends=sample_counts.cumsum(),
        sample_positions=positions[logits_indices],
        sample_input_ids=batch.input_ids[logits_indices],
        proposal_rows=rows[:0],
        prompt_logprob_counts=prompt_logprob_counts,
        prompt_target_ids=table.token_ids[token_rows[prompt_logprob_indices], positions[prompt_logprob_indices] + 1],
    )


def add_drafter_inputs(
    step: SchedulerOutput, table: SequenceTable, rows: np.ndarray, proposal_rows: np.ndarray, plan: ProposalPlan
) -> None:
    """Run the draft model on `step`, which computes `rows`, and request the drafts of `plan` for `proposal_rows`."""
    batch = step.batch
    is_sampled = batch.seq_lens >= table.target_lengths[rows]
    batch.next_token_ids = np.where(is_sampled, NO_NEXT_TOKEN, table.token_ids[rows, batch.seq_lens])
    if len(proposal_rows) == 0:
        return
    requests = np.empty(len(proposal_rows), DRAFT_REQUEST_DTYPE)
    requests["seed"] = table.seeds[proposal_rows]
    requests["seq_index"] = rows.searchsorted(proposal_rows)
    requests["num_drafts"] = plan.num_drafts
    requests["temperature"] = table.temperature[proposal_rows]
    requests["top_k"] = table.top_k[proposal_rows]
    requests["top_p"] = table.top_p[proposal_rows]
    requests["min_p"] = table.min_p[proposal_rows]
    batch.draft_requests = requests
    step.proposal_rows = proposal_rows
    step.num_model_drafts = plan.num_drafts
    if plan.stop_rule:
        batch.draft_bin_rates, batch.min_draft_probabilities = plan.stop_rule
