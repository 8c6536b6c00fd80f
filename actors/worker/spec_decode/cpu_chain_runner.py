"""Runs a chain drafter on the CPU backend, with prompt lookup and a stop rule.

A forward pass evicts Python's code and data from the CPU caches, after which a torch op takes tens of microseconds and
a NumPy call several. So this runner uses no torch ops, and derives the chain's batch metadata from the context pass's.
"""

from dataclasses import replace
from functools import lru_cache

from actors.worker.kernels.cpu.draft_chain import DraftChain
from actors.worker.kernels.cpu.executor import CpuExecutor
from actors.worker.kernels.cpu.metadata import pack_batch_metadata, select_decode_metadata
from actors.worker.kernels.cpu.prompt_lookup import PromptLookup
from actors.worker.kernels.executor import BatchLimits, ModelExecutor
from actors.worker.kernels.specs import Activations
from actors.worker.models.drafters.base import ChainDraftModel
from actors.worker.spec_decode.draft_runners import (
    NO_INDICES,
    SAMPLING_FIELDS,
    ChainDraftRunner,
    build_pass_batch,
)
from actors.worker.spec_decode.proposer import DraftBatch, DraftInputs, Drafts


class CpuChainDraftRunner(ChainDraftRunner):
    _context_executor: CpuExecutor | None
    _draft_executor: CpuExecutor

    def __init__(self, model: ChainDraftModel, max_num_drafts: int, limits: BatchLimits) -> None:
        super().__init__(model, max_num_drafts, limits)
        # Prompt lookup stores a pass's input token in the slot after the pass's position.
        self.spec = replace(self.spec, num_lookahead_slots=self._position_step * max_num_drafts)

    def create_executors(self, limits: BatchLimits) -> list[ModelExecutor]:
        model = self.model
        self.prompt_lookup = None
        if not model.reads_target_cache:
            num_blocks = model.target.kv_cache_config.num_blocks[0]
            self.prompt_lookup = PromptLookup(model.backend, num_blocks, self._max_num_proposals)
            model.capture.extra_op = self.prompt_lookup.write_tokens
        executors = super().create_executors(limits)
        self._chain = DraftChain(
            self._draft_executor, self._params.gumbel_seeds, self._samples, self._chain_samples, self._position_step
        )
        self._param_arrays = {name: getattr(self._params, name).numpy() for name in SAMPLING_FIELDS}
        self._states_array = self._states.numpy()
        self._context_states_array = model.context_states.numpy()
        self._get_drafts_view = lru_cache(self._slice_drafts)
        return executors

    def write_context(self, extend_batch: DraftBatch) -> None:
        batch, overrides = build_pass_batch(extend_batch)
        assert overrides.input_ids is not None and overrides.position_offsets is None
        batch.input_ids = overrides.input_ids.numpy()
        self._context_metadata = pack_batch_metadata(batch, NO_INDICES)
        if self._context_executor:
            self._context_executor.replay(self._context_executor.step_recording, self._context_metadata)

    def propose_drafts(self, inputs: DraftInputs) -> Drafts:
        num_proposals = len(inputs.requests)
        for name, array in self._param_arrays.items():
            array[:num_proposals] = inputs.requests[name]
        # A chain's first pass repeats the context pass's row of the last valid token, whose input is the anchor.
        token_indices = inputs.last_token_indices.numpy()
        metadata = select_decode_metadata(self._context_metadata, token_indices, self.spec.num_lookahead_slots)
        self._draft_executor.synchronize()
        self._states_array[:num_proposals] = self._context_states_array[token_indices]
        num_drafts = self._chain.run_passes(metadata, inputs.gumbel_seeds.numpy(), inputs.stop_rule)
        return self._get_drafts_view(num_proposals, num_drafts)

    def _run_context_pass(self) -> None:
        super()._run_context_pass()
        if self.prompt_lookup:
            self.prompt_lookup.update_weights()

    def _sample_drafts(self, logits: Activations) -> None:
        super()._sample_drafts(logits)
        if self.prompt_lookup:
            model = self.model
            self.prompt_lookup.revise_samples(
                logits, model.head.target_ids, model.config.vocab_size, self._params, self._samples
            )
