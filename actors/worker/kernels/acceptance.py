"""Accepts draft tokens on the host, for backends without overlap. It defines the result of the CUDA kernel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.protocol.runner import ForwardBatch, StateIndices
from actors.protocol.sampling import compute_gumbel_seeds, count_accepted_drafts, find_first_mismatches

_OUTPUT_SLOT = StateIndices._fields.index("output_slot")


class Anchors(NamedTuple):
    """Where a draft model continues after a verified batch. `DraftInputs` describes the fields."""

    shifted_input_ids: Tensor
    batch_position_offsets: Tensor | None  # [num_seqs]: the offsets that were applied to the batch itself
    # The remaining fields are None if the batch has no `draft_requests`.
    last_token_indices: Tensor | None = None
    anchor_ids: Tensor | None = None
    position_offsets: Tensor | None = None
    gumbel_seeds: Tensor | None = None


def count_rejected_drafts(batch: ForwardBatch, sampled_ids: np.ndarray) -> np.ndarray:
    """Return the number of rejected draft tokens of each sequence."""
    rejected_counts = np.zeros(len(batch.seq_lens), np.int32)
    if batch.draft_counts is not None:
        seq_indices = batch.draft_counts.nonzero()[0]
        draft_counts = batch.draft_counts[seq_indices]
        last_sample_indices = batch.logits_indices.searchsorted(batch.query_start_loc[seq_indices + 1] - 1)
        input_ids = batch.input_ids[batch.logits_indices]
        accepted_counts = count_accepted_drafts(input_ids, sampled_ids, last_sample_indices, draft_counts)
        rejected_counts[seq_indices] = draft_counts - accepted_counts
    return rejected_counts


def find_anchors(batch: ForwardBatch, sampled_ids: np.ndarray) -> Anchors:
    assert batch.next_token_ids is not None
    last_indices = batch.query_start_loc[1:] - 1
    shifted_ids = np.empty_like(batch.input_ids)
    shifted_ids[:-1] = batch.input_ids[1:]
    shifted_ids[last_indices] = batch.next_token_ids
    shifted_ids[batch.logits_indices] = sampled_ids  # an accepted draft token equals the sample before it
    requests = batch.draft_requests
    if requests is None:
        return Anchors(torch.from_numpy(shifted_ids), None)
    seq_indices = requests["seq_index"]
    # Only a sampled token can differ from the next input, so the first difference is at the last valid token.
    last_token_indices = find_first_mismatches(
        batch.input_ids, shifted_ids, last_indices, batch.query_start_loc[seq_indices]
    )
    last_token_indices = last_token_indices.astype(np.int32)
    position_offsets = last_indices[seq_indices] - last_token_indices
    sample_positions = batch.positions[last_token_indices] + np.arange(1, requests["num_drafts"].item(0) + 1)[:, None]
    return Anchors(
        shifted_input_ids=torch.from_numpy(shifted_ids),
        batch_position_offsets=None,
        last_token_indices=torch.from_numpy(last_token_indices),
        anchor_ids=torch.from_numpy(shifted_ids[last_token_indices]),
        position_offsets=torch.from_numpy(position_offsets),
        gumbel_seeds=torch.from_numpy(compute_gumbel_seeds(requests["seed"], sample_positions).view(np.int64)),
    )


def get_draft_token_indices(batch: ForwardBatch) -> np.ndarray:
    """Return the indices of the draft tokens in `input_ids`. Recurrent layers record their inputs in this order."""
    assert batch.draft_counts is not None
    index_offsets = batch.query_start_loc[1:] - batch.draft_counts.cumsum()
    return np.arange(batch.draft_counts.sum()) + index_offsets.repeat(batch.draft_counts)


def build_replay_batch(batch: ForwardBatch, rejected_counts: np.ndarray) -> ForwardBatch:
    """Return a batch for recurrent layers only. Its queries are the drafts, and it saves the accepted tokens' state."""
    assert batch.draft_counts is not None and batch.state_indices is not None
    seq_indices = batch.draft_counts.nonzero()[0]
    draft_counts = batch.draft_counts[seq_indices]
    slots = batch.state_indices[seq_indices, _OUTPUT_SLOT]
    columns = StateIndices(slots, output_slot=slots, output_token_count=draft_counts - rejected_counts[seq_indices])
    token_indices = get_draft_token_indices(batch)
    return ForwardBatch(
        input_ids=batch.input_ids[token_indices],
        positions=batch.positions[token_indices],
        query_start_loc=np.concatenate(([0], draft_counts.cumsum()), dtype=np.int32),
        seq_lens=batch.seq_lens[seq_indices],
        block_tables=batch.block_tables[:, seq_indices],
        logits_indices=batch.logits_indices[:0],
        prompt_logprob_indices=batch.logits_indices[:0],
        state_indices=np.stack(np.broadcast_arrays(*columns), axis=1, dtype=np.int32),
    )
