"""Finishes a step after sampling: accepts its drafts, and has the draft model propose the next ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from actors.protocol.runner import ForwardBatch, SamplerOutput
from actors.worker.kernels.acceptance import Anchors
from actors.worker.kernels.executor import BatchOverrides, ModelExecutor
from actors.worker.kernels.transfer import copy_to_host
from actors.worker.spec_decode.proposer import DraftBatch, DraftInputs, DraftModelProposer, Drafts


def needs_verification(batch: ForwardBatch) -> bool:
    """Return whether state of the runner depends on which tokens are sampled for `batch`, besides placeholders."""
    has_recurrent_drafts = batch.draft_counts is not None and batch.state_indices is not None
    return has_recurrent_drafts or batch.next_token_ids is not None


class DraftVerifier:
    def __init__(self, executor: ModelExecutor, proposer: DraftModelProposer | None, device: torch.device) -> None:
        self._executor = executor
        self._proposer = proposer
        self._is_cuda = device.type == "cuda"

    def verify_and_propose(self, batch: ForwardBatch, sampled_ids: Tensor) -> Drafts | None:
        """All ranks call it after the sampling of `batch`. It does not wait for the device."""
        anchors = self._executor.accept_drafts(batch, sampled_ids)
        if anchors is None:
            return None
        assert self._proposer
        overrides = BatchOverrides(anchors.shifted_input_ids, anchors.batch_position_offsets)
        self._proposer.write_context(DraftBatch(batch, overrides))
        if batch.draft_requests is None:
            return None
        drafts = self._proposer.propose_drafts(_build_draft_inputs(batch, anchors))
        self._executor.store_draft_tokens(drafts.token_ids)
        return drafts

    def attach_drafts(
        self, wait_for_output: Callable[[], SamplerOutput], drafts: Drafts
    ) -> Callable[[], SamplerOutput]:
        """Start copying `drafts` to the host, and return a function that waits for them too."""
        token_ids = copy_to_host(drafts.token_ids)
        confidences = None if drafts.confidences is None else copy_to_host(drafts.confidences)
        copy_done_event = torch.cuda.current_stream().record_event() if self._is_cuda else None

        def wait_for_output_and_drafts() -> SamplerOutput:
            output = wait_for_output()
            if copy_done_event is not None:
                copy_done_event.synchronize()
            output.draft_token_ids = token_ids.numpy()
            output.draft_confidences = None if confidences is None else confidences.numpy()
            return output

        return wait_for_output_and_drafts


def _build_draft_inputs(batch: ForwardBatch, anchors: Anchors) -> DraftInputs:
    assert anchors.last_token_indices is not None and anchors.anchor_ids is not None
    assert anchors.position_offsets is not None and anchors.gumbel_seeds is not None
    return DraftInputs(
        batch=batch,
        last_token_indices=anchors.last_token_indices,
        anchor_ids=anchors.anchor_ids,
        position_offsets=anchors.position_offsets,
        gumbel_seeds=anchors.gumbel_seeds,
    )
