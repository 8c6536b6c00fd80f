"""Runs a draft model's passes after a step of the target. Implements `DraftModelProposer`.

The context pass has all rows of the target's step, and writes any KV cache of the drafter. The draft pass has only the
rows of the sequences that draft, and includes the head and sampling.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from actors.protocol.runner import DrafterSpec, ForwardBatch
from actors.worker.kernels.draft_ops import DraftSamples, DraftSamplingParams
from actors.worker.kernels.executor import BatchLimits, ModelExecutor
from actors.worker.kernels.specs import Activations
from actors.worker.kernels.transfer import copy_to_device
from actors.worker.models.drafters.base import ChainDraftModel, DraftModel
from actors.worker.models.drafters.dflash import DFlashDraftModel
from actors.worker.spec_decode.proposer import DraftBatch, DraftInputs, Drafts

NO_INDICES = np.zeros(0, np.int32)
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p")  # of both DRAFT_REQUEST_DTYPE and `DraftSamplingParams`


class DraftRunner(ABC):
    def __init__(self, model: DraftModel, spec: DrafterSpec, limits: BatchLimits) -> None:
        """`limits` are the target's."""
        self.model = model
        self.spec = spec
        self._ops = model.ops
        max_num_proposals = min(limits.max_num_samples, limits.max_num_tokens) // spec.query_len
        self._max_num_proposals = max(1, min(limits.max_num_seqs, max_num_proposals))
        self._context_executor: ModelExecutor | None = None

    def create_executors(self, limits: BatchLimits) -> list[ModelExecutor]:
        """Call it after each allocation of the KV cache. The caller tunes or warms up the executors.

        It may add an op to the target's pass, so it must precede a target executor that records that pass.
        """
        limits = replace(limits, max_loras=0, max_num_recorded_drafts=0)  # no adapters and no recurrent layers
        max_num_rows = self._max_num_proposals * self.spec.query_len
        draft_limits = replace(limits, max_num_tokens=max_num_rows, max_num_seqs=self._max_num_proposals)
        self._draft_executor = self._ops.create_executor(self._run_draft_pass, draft_limits, samples_tokens=True)
        if self.model.reads_target_cache:
            return [self._draft_executor]
        self._context_executor = self._ops.create_executor(self._run_context_pass, limits)
        return [self._context_executor, self._draft_executor]

    def write_context(self, extend_batch: DraftBatch) -> None:
        if self._context_executor is not None:
            self._context_executor.launch_with_overrides(*build_pass_batch(extend_batch))

    @abstractmethod
    def propose_drafts(self, inputs: DraftInputs) -> Drafts: ...

    def _run_context_pass(self) -> None:
        self.model.write_context()

    @abstractmethod
    def _run_draft_pass(self) -> None:
        """The model of the draft executor."""

    def _copy_sampling_params(self, requests: np.ndarray, params: DraftSamplingParams) -> None:
        """Copy all but the seeds. The last dimension of each of `params` is the proposal."""
        self._ops.needs_top_k = bool(requests["top_k"].any())
        for name in SAMPLING_FIELDS:
            getattr(params, name)[..., : len(requests)] = copy_to_device(requests[name], self.model.backend.device)

    def _allocate_buffers(self, *row_shape: int) -> tuple[DraftSamplingParams, DraftSamples]:
        """Rows that no proposal has used are greedy, so padding rows are valid to sample."""

        def allocate(dtype: torch.dtype) -> Tensor:
            return self._ops.allocate_buffer(self._max_num_proposals, *row_shape, dtype=dtype)

        params = DraftSamplingParams(
            temperature=allocate(torch.float32),
            top_k=allocate(torch.int32),
            top_p=allocate(torch.float32).fill_(1),
            min_p=allocate(torch.float32),
            gumbel_seeds=allocate(torch.int64),
        )
        return params, DraftSamples(allocate(torch.int32), allocate(torch.float32))


class ChainDraftRunner(DraftRunner):
    """EAGLE-3, MTP and the Gemma 4 assistant: one pass per draft. Torch calls must run after earlier passes."""

    model: ChainDraftModel

    def __init__(self, model: ChainDraftModel, max_num_drafts: int, limits: BatchLimits) -> None:
        self._position_step = 0 if model.reads_target_cache else 1
        spec = DrafterSpec(
            max_num_drafts,
            num_lookahead_slots=self._position_step * (max_num_drafts - 1),
            kv_depends_on_next_token=model.has_kv_cache,
            needs_every_step=model.has_kv_cache,
        )
        super().__init__(model, spec, limits)
        self._states = self._ops.allocate_buffer(self._max_num_proposals, model.context_states.shape[1])
        self._params, self._samples = self._allocate_buffers()
        _, self._chain_samples = self._allocate_buffers(max_num_drafts)

    def propose_drafts(self, inputs: DraftInputs) -> Drafts:
        """It ignores the stop rule, for which the host would have to wait for each pass."""
        num_proposals = len(inputs.requests)
        self._copy_sampling_params(inputs.requests, self._params)
        batch, overrides = build_pass_batch(inputs.build_lookahead_batch(inputs.anchor_ids, distance=0))
        torch.index_select(self.model.context_states, 0, inputs.last_token_indices, out=self._states[:num_proposals])
        step = self._position_step
        for index, seeds in enumerate(inputs.gumbel_seeds):
            self._params.gumbel_seeds[:num_proposals] = seeds
            self._draft_executor.launch_with_overrides(batch, overrides)
            for chain_buffer, pass_buffer in zip(self._chain_samples, self._samples, strict=True):
                chain_buffer[:num_proposals, index] = pass_buffer[:num_proposals]
            batch = replace(batch, positions=batch.positions + step, seq_lens=batch.seq_lens + step)
            overrides = overrides._replace(input_ids=self._samples.token_ids[:num_proposals])
        return self._slice_drafts(num_proposals, inputs.num_drafts)

    def _run_draft_pass(self) -> None:
        ops = self._ops
        hidden_states, next_state = self.model.run_draft_step(ops.load_rows(self._states))
        ops.store_rows(next_state, self._states)
        self._sample_drafts(self.model.head.compute_logits(ops, hidden_states))

    def _sample_drafts(self, logits: Activations) -> None:
        model = self.model
        self._ops.sample_rows(logits, model.head.target_ids, model.config.vocab_size, self._params, self._samples)

    def _slice_drafts(self, num_proposals: int, num_drafts: int) -> Drafts:
        return Drafts(*(buffer[:num_proposals, :num_drafts] for buffer in self._chain_samples))


class BlockDraftRunner(DraftRunner):
    """DFlash, DSpark and DFlash2. The block keeps its size if fewer drafts are requested, as they cost the same."""

    model: DFlashDraftModel

    def __init__(self, model: DFlashDraftModel, limits: BatchLimits) -> None:
        spec = DrafterSpec(
            model.max_num_drafts, model.num_block_rows, kv_depends_on_next_token=False, query_len=model.num_block_rows
        )
        super().__init__(model, spec, limits)
        self._block_ids = self._ops.allocate_buffer(self._max_num_proposals, model.num_block_rows, dtype=torch.int32)
        self._block_ids.fill_(model.options.mask_token_id)
        self._params, self._samples = self._allocate_buffers(model.max_num_drafts)

    def _run_draft_pass(self) -> None:
        hidden_states = self.model.run_block()
        logits = self.model.head.compute_logits(self._ops, hidden_states)
        self._ops.run_torch(self._select_drafts, logits, hidden_states)

    def _select_drafts(self, logits: Tensor, hidden_states: Tensor) -> None:
        model = self.model
        num_blocks = min(len(logits) // model.num_block_rows, self._max_num_proposals)  # the rest is padding
        if not num_blocks:
            return

        def view_blocks(tensor: Tensor) -> Tensor:
            return tensor[: num_blocks * model.num_block_rows].unflatten(0, (num_blocks, -1))

        samples = model.selector.select_drafts(
            self._ops,
            view_blocks(logits),
            view_blocks(hidden_states),
            anchor_ids=self._block_ids[:num_blocks, 0],
            params=DraftSamplingParams(*(buffer[:num_blocks] for buffer in self._params)),
        )
        for buffer, values in zip(self._samples, samples, strict=True):
            buffer[:num_blocks] = values

    def propose_drafts(self, inputs: DraftInputs) -> Drafts:
        num_proposals = len(inputs.requests)
        num_block_rows = self.model.num_block_rows
        self._copy_sampling_params(inputs.requests, DraftSamplingParams(*(buffer.T for buffer in self._params)))
        self._params.gumbel_seeds[:num_proposals, : inputs.num_drafts] = inputs.gumbel_seeds.T
        self._block_ids[:num_proposals, 0] = inputs.anchor_ids
        block = inputs.build_lookahead_batch(self._block_ids[:num_proposals].flatten(), 1, num_block_rows)
        last_visible_positions = (block.batch.seq_lens - 1).repeat(num_block_rows)
        self._draft_executor.launch_with_overrides(*build_pass_batch(block, last_visible_positions))
        self._ops.synchronize()
        return Drafts(*(buffer[:num_proposals, : inputs.num_drafts] for buffer in self._samples))


def build_pass_batch(draft_batch: DraftBatch, last_visible_positions: np.ndarray | None = None) -> DraftBatch:
    """Drop the logits, and the fields that only the target uses, such as its images and adapters."""
    batch, overrides = draft_batch
    pass_batch = ForwardBatch(
        input_ids=batch.input_ids,
        positions=batch.positions,
        query_start_loc=batch.query_start_loc,
        seq_lens=batch.seq_lens,
        block_tables=batch.block_tables,
        logits_indices=NO_INDICES,
        prompt_logprob_indices=NO_INDICES,
        last_visible_positions=last_visible_positions,
        mrope_offsets=batch.mrope_offsets,
    )
    return DraftBatch(pass_batch, overrides)
