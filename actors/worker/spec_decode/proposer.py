"""The interface between draft verification and a draft model.

Tensors are on the backend's device. Their values depend on the step's sampled tokens, so a proposer must not read them
on the host if the backend supports overlap.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from actors.protocol.runner import DrafterSpec, ForwardBatch
from actors.protocol.sampling import DraftStopRule
from actors.worker.kernels.executor import BatchOverrides


class DraftBatch(NamedTuple):
    """The arguments of `ModelExecutor.launch_with_overrides`."""

    batch: ForwardBatch
    overrides: BatchOverrides


@dataclass(slots=True)
class DraftInputs:
    """A sequence's last valid token is its last accepted input, and its anchor is the token sampled there."""

    batch: ForwardBatch  # the target's, which has `draft_requests`
    last_token_indices: Tensor  # int32 [num_proposals]: the row of the last valid token in the target's batch
    anchor_ids: Tensor  # int32 [num_proposals]
    # int32 [num_proposals]: how far the last valid token's position is below the last position of the planned query
    position_offsets: Tensor
    gumbel_seeds: Tensor  # int64 [num_drafts, num_proposals]: the bits of the seed that the target will use per draft

    @property
    def requests(self) -> np.ndarray:
        assert self.batch.draft_requests is not None
        return self.batch.draft_requests

    @property
    def stop_rule(self) -> DraftStopRule | None:
        """If there is one, the proposer may apply it and return fewer drafts."""
        batch = self.batch
        if batch.draft_bin_rates is None or batch.min_draft_probabilities is None:
            return None
        return DraftStopRule(batch.draft_bin_rates, batch.min_draft_probabilities)

    @property
    def num_drafts(self) -> int:
        return len(self.gumbel_seeds)

    def build_lookahead_batch(self, input_ids: Tensor, distance: int, query_len: int = 1) -> DraftBatch:
        """Return a batch with a query for each of `requests`, and logits at all of its rows.

        A query starts `distance` positions after the last valid token, so the anchor is at distance 1. The last row's
        distance must not exceed `DrafterSpec.num_lookahead_slots`. `input_ids` is int32 [num_proposals * query_len].
        """
        target = self.batch
        seq_indices = self.requests["seq_index"]
        seq_lens = target.seq_lens[seq_indices] + (distance + query_len - 1)
        token_indices = np.arange(len(seq_lens) * query_len, dtype=np.int32)
        batch = ForwardBatch(
            input_ids=np.zeros_like(token_indices),
            positions=(seq_lens[:, None] + np.arange(-query_len, 0, dtype=np.int32)).ravel(),
            query_start_loc=np.arange(0, len(token_indices) + 1, query_len, dtype=np.int32),
            seq_lens=seq_lens,
            block_tables=target.block_tables[:, seq_indices],
            logits_indices=token_indices,
            prompt_logprob_indices=token_indices[:0],
        )
        if target.mrope_offsets is not None:  # text tokens after the last image all have the same offsets
            last_rows = target.query_start_loc[seq_indices + 1] - 1
            batch.mrope_offsets = target.mrope_offsets[last_rows].repeat(query_len, axis=0)
        return DraftBatch(batch, BatchOverrides(input_ids, self.position_offsets))


class Drafts(NamedTuple):
    token_ids: Tensor  # int32 [num_proposals, num_drafts], in the target's vocabulary
    # float32, of the same shape: a score from 0 to 1 that rises with the probability that a draft is accepted, given
    # that the earlier ones are. The engine calibrates it against the measured acceptance.
    confidences: Tensor | None = None


class DraftModelProposer(Protocol):
    """Runs a draft model on one rank."""

    spec: DrafterSpec

    def write_context(self, extend_batch: DraftBatch) -> None:
        """Run the drafter's context pass. All ranks call it after each step that has `next_token_ids`.

        `extend_batch` is the target's batch, rejected drafts included, with the token ids shifted left by one. The last
        valid token's row has the anchor, or the next prompt token.
        """

    def propose_drafts(self, inputs: DraftInputs) -> Drafts:
        """Launch the drafting, after `write_context`. The result needs to stay valid only until the next call.

        All ranks call it with equal `inputs`, and must return equal drafts.
        """
