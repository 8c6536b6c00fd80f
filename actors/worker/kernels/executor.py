"""The interface that runs one model on a `KernelBackend`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from actors.protocol.runner import ForwardBatch
from actors.worker.kernels.acceptance import Anchors, build_replay_batch, count_rejected_drafts, find_anchors
from actors.worker.kernels.specs import Activations


@dataclass(frozen=True)
class BatchLimits:
    """Upper bounds on one forward pass."""

    max_num_tokens: int
    max_num_seqs: int
    max_num_samples: int  # also bounds the indices of one `compute_logits_at` call
    max_blocks_per_seq: int
    num_cache_groups: int = 1
    max_loras: int = 0
    max_num_recorded_drafts: int = 0  # the draft tokens whose inputs each recurrent layer can record


class BatchOverrides(NamedTuple):
    """Corrections to a `ForwardBatch` that the host planned before they were known: int32 tensors on the device."""

    input_ids: Tensor | None = None  # [num_tokens]
    position_offsets: Tensor | None = None  # [num_seqs], not negative; subtracted from `positions` and `seq_lens`


class Model(Protocol):
    def forward(self) -> Activations:
        """Run from `KernelBackend.embed` to the final norm, and return the hidden states."""

    def compute_logits(self, hidden_states: Activations) -> Activations:
        """Return the result of `KernelBackend.compute_logits`. Must not overwrite `hidden_states`."""


class ModelExecutor(ABC):
    """Runs one model, and owns its per-step state: input buffers, activations and recorded forward passes.

    Create one with `KernelBackend.create_executor`. Executors that share a backend must be called from one thread at
    a time. Their forward passes run in launch order, and do not invalidate each other's results.

    Returned logits are valid until this executor's next `launch_forward` or `compute_logits_at`.
    """

    def __init__(self, model: Model, limits: BatchLimits) -> None:
        self.model = model
        self.limits = limits

    def tune_kernels(self) -> None:  # noqa: B027
        """Choose kernel configurations by timing them. All ranks call it, before `warm_up`."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile and capture what steps need. All ranks call it once. It may write to any KV cache block."""

    @abstractmethod
    def launch_forward(self, batch: ForwardBatch) -> None:
        """Start `model.forward`, then `model.compute_logits` at `batch.logits_indices`. Should not wait for either."""

    def launch_with_overrides(self, batch: ForwardBatch, overrides: BatchOverrides) -> None:
        """Like `launch_forward`. This default reads `overrides` on the host, so it serves backends without overlap."""
        batch = replace(batch)
        if overrides.input_ids is not None:
            batch.input_ids = overrides.input_ids.numpy(force=True)
        if overrides.position_offsets is not None:
            offsets = overrides.position_offsets.numpy(force=True)
            token_offsets = offsets.repeat(batch.query_start_loc[1:] - batch.query_start_loc[:-1])
            batch.positions = batch.positions - token_offsets
            if batch.last_visible_positions is not None:
                batch.last_visible_positions = batch.last_visible_positions - token_offsets
            batch.seq_lens = batch.seq_lens - offsets
        self.launch_forward(batch)

    @abstractmethod
    def get_logits(self) -> Tensor:
        """Return the last forward pass's float32 [num_samples, vocab shard size] logits.

        Call it once per step, before `compute_logits_at`, even if there are no samples.
        """

    @abstractmethod
    def compute_logits_at(self, token_indices: np.ndarray) -> Tensor:
        """Like `get_logits`, at other `token_indices` of the last forward pass."""

    @abstractmethod
    def gather_hidden_states(self, token_indices: np.ndarray) -> Tensor:
        """Return a float32 [len(token_indices), hidden size] copy of the last `model.forward` result."""

    def store_sampled_tokens(self, token_ids: Tensor) -> None:
        """Keep `token_ids` on the device for the next batch's placeholders. Requires `supports_overlap`."""
        raise NotImplementedError

    def store_draft_tokens(self, token_ids: Tensor) -> None:  # noqa: B027
        """Keep a draft model's `token_ids` on the device for the next batch's placeholders, if steps overlap."""

    def accept_drafts(self, batch: ForwardBatch, sampled_ids: Tensor) -> Anchors | None:
        """Make the accepted draft tokens of the last `batch` final. Return the anchors if it has `next_token_ids`.

        This default reads `sampled_ids` on the host, so it serves backends without overlap.
        """
        sampled_array = sampled_ids.numpy(force=True)
        if batch.draft_counts is not None and batch.state_indices is not None:
            self.replay_drafts(build_replay_batch(batch, count_rejected_drafts(batch, sampled_array)))
        return None if batch.next_token_ids is None else find_anchors(batch, sampled_array)

    def replay_drafts(self, replay_batch: ForwardBatch) -> None:
        """Run each recurrent layer's state update on the inputs that it recorded for the last batch's draft tokens."""
        raise NotImplementedError
