"""Loads one rank's shard of a model, and runs the step loop's batches on it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from actors.common.logging import logger
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError
from actors.protocol.image_encoder import ImageEncoder
from actors.protocol.lora import AdapterFiles
from actors.protocol.runner import ForwardBatch, RunnerCapacity, SamplerOutput, SamplingMetadata
from actors.settings import ModelSettings
from actors.worker.device_memory import GIB, get_available_memory, profile_peak_memory
from actors.worker.distributed import OUT_OF_MEMORY_ERRORS, all_gather_logits
from actors.worker.kernels.backend import KernelBackend
from actors.worker.load_plan import LoadPlan, plan_model_load
from actors.worker.lora.model_loading import load_weights_with_lora
from actors.worker.sampler import Sampler
from actors.worker.spec_decode.draft_runners import DraftRunner
from actors.worker.spec_decode.drafter_plan import disable_drafter, load_drafter
from actors.worker.spec_decode.proposer import Drafts
from actors.worker.spec_decode.verifier import DraftVerifier, needs_verification


class TorchModelRunner:
    """Implements `RankRunner`. The process group and the current CUDA device must already be initialized."""

    def __init__(
        self,
        settings: ModelSettings,
        rank: int = 0,
        num_threads: int | None = None,
        backend_class: type[KernelBackend] | None = None,
    ) -> None:
        self.rank = rank
        self.tp_size = settings.tensor_parallel_size
        self.proposer: DraftRunner | None = None
        if num_threads:
            torch.set_num_threads(num_threads)
        start_time = time.monotonic()
        try:
            plan = plan_model_load(settings, rank, backend_class)
            self.proposer = load_drafter(settings, plan.drafter, plan.loader, plan.limits)
            if plan.drafter and not self.proposer:
                plan = plan_model_load(disable_drafter(settings), rank, backend_class)
            self._load_model(settings, plan)
            self._initialize_executor(settings, plan)
        except OUT_OF_MEMORY_ERRORS as error:
            raise ModelLoadError(f"out of memory while loading {settings.model}: {error}") from None
        self._sampler = Sampler(self.backend)
        self._verifier = DraftVerifier(self.executor, self.proposer, self.backend.device)
        if rank == 0:
            elapsed_s = time.monotonic() - start_time
            num_tokens = self.capacity.num_blocks * self.capacity.block_size
            logger.info("Loaded %s in %.1f s; its KV cache holds %d tokens", settings.name, elapsed_s, num_tokens)
            if self.capacity.blocks_per_state:
                num_state_tokens = self.capacity.blocks_per_state * self.capacity.block_size
                logger.info("Each sequence's recurrent state takes the memory of %d of those tokens", num_state_tokens)
            elif self.capacity.num_state_slots:
                logger.info("The recurrent layers have %d state slots", self.capacity.num_state_slots)

    def forward(self, batch: ForwardBatch) -> None:
        self._batch = batch
        self._prompt_logprob_indices = batch.prompt_logprob_indices.copy()
        if batch.lora_slots is not None:
            self._adapter_slots.wait_for_slots(batch.lora_slots.tolist())
        self.executor.launch_forward(batch)

    def get_logits(self) -> Tensor:
        """Return the logits of the last batch's samples.

        All ranks must call it once per step, directly or through `sample` or `execute_follower_step`.
        """
        return self._gather_logits(self.executor.get_logits())

    def iter_prompt_logits(self) -> Iterator[Tensor]:
        """Yield the logits at the last batch's `prompt_logprob_indices`, in chunks that fit the sampling memory."""
        indices = self._prompt_logprob_indices
        chunk_size = self.limits.max_num_samples
        for start in range(0, len(indices), chunk_size):
            yield self._gather_logits(self.executor.compute_logits_at(indices[start : start + chunk_size]))

    def sample(self, sampling_metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        wait_for_output = self._sampler.sample(
            self.get_logits(), self.iter_prompt_logits(), sampling_metadata, self._broadcast_sampled_tokens
        )
        drafts = self._verify_and_propose()
        return self._verifier.attach_drafts(wait_for_output, drafts) if drafts else wait_for_output

    def load_adapter(self, slot: int, files: AdapterFiles) -> Future[None]:
        return self._adapter_slots.load_adapter(slot, files)

    def execute_follower_step(self, batch: ForwardBatch) -> None:
        """Take part in the collectives of rank 0's `forward` and `sample`, in the same order."""
        self.forward(batch)
        self.get_logits()
        self._broadcast_sampled_tokens(
            torch.empty(len(batch.logits_indices), dtype=torch.int32, device=self.backend.device)
        )
        for _ in self.iter_prompt_logits():
            pass
        self._verify_and_propose()

    def _load_model(self, settings: ModelSettings, plan: LoadPlan) -> None:
        self.model = plan.model
        self.backend = plan.model.backend
        if self.rank == 0:
            logger.info(
                "Loading %s: %.1f GiB on each of %d %s rank(s), with %s",
                settings.name,
                plan.weight_bytes / GIB,
                self.tp_size,
                self.backend.device.type,
                self.model.implementation,
            )
        self._adapter_slots = load_weights_with_lora(self.model, plan.loader, settings)
        self.image_encoder: ImageEncoder | None = None
        if plan.vision and self.rank == 0:
            from actors.worker.multimodal.vision_encoder import load_vision_encoder  # imports transformers

            self.image_encoder = load_vision_encoder(settings, plan.vision, self.model, plan.limits.max_num_tokens)
        elif plan.vision:
            self.model.image_embeddings.attach_cache(None)

    def _initialize_executor(self, settings: ModelSettings, plan: LoadPlan) -> None:
        """Size and allocate the KV cache, then create the executor and warm it up."""
        backend = self.backend
        activation_bytes = 0
        if backend.device.type == "cuda":
            activation_bytes = profile_peak_memory(self.model, plan.limits, settings.autotune_kernels, self.proposer)
        if plan.vision:
            activation_bytes += plan.vision.activation_bytes  # a suspended encoder keeps its activations during a step
        # The profile's cos/sin caches count as used, because the final ones are allocated before they are freed.
        available_bytes = get_available_memory(settings, backend.device) - activation_bytes
        cache_config = plan.memory_planner.determine_kv_cache_config(available_bytes)
        self.limits = replace(plan.limits, max_blocks_per_seq=ceil_div(cache_config.max_model_len, backend.block_size))
        self.model.allocate_kv_cache(cache_config)
        draft_executors = self.proposer.create_executors(self.limits) if self.proposer else []
        self.executor = backend.create_executor(self.model, self.limits)
        for executor in (self.executor, *draft_executors):
            executor.warm_up()
        layout = self.model.get_kv_cache_layout()
        num_full_blocks, *num_window_blocks = cache_config.num_blocks
        max_num_draft_tokens = (
            self.limits.max_num_recorded_drafts if layout.state_bytes else self.limits.max_num_samples
        )
        self.capacity = RunnerCapacity(
            num_blocks=num_full_blocks,
            block_size=backend.block_size,
            max_model_len=cache_config.max_model_len,
            max_num_batched_tokens=self.limits.max_num_tokens,
            max_num_samples=self.limits.max_num_samples,
            vocab_size=self.model.config.vocab_size,
            memory_bound_token_count=backend.memory_bound_token_count,
            supports_overlap=backend.supports_overlap,
            sliding_window_groups=tuple(zip(layout.sliding_windows, num_window_blocks, strict=True)),
            num_state_slots=cache_config.num_state_slots,
            blocks_per_state=layout.get_blocks_per_state(backend),
            attention_parity_len=self.model.estimate_attention_parity_len(),
            drafter=self.proposer.spec if self.proposer else None,
            max_num_draft_tokens=max_num_draft_tokens,
        )

    def _broadcast_sampled_tokens(self, token_ids: Tensor) -> None:
        """Give rank 0's `token_ids` to every rank that needs them, for placeholders or for verification."""
        self._sampled_ids = token_ids
        supports_overlap = self.backend.supports_overlap
        if len(token_ids) and self.tp_size > 1 and (supports_overlap or needs_verification(self._batch)):
            dist.broadcast(token_ids, 0)
        if len(token_ids) and supports_overlap:
            self.executor.store_sampled_tokens(token_ids)

    def _verify_and_propose(self) -> Drafts | None:
        has_planned_drafts = self.backend.supports_overlap and self._batch.draft_counts is not None
        if has_planned_drafts or needs_verification(self._batch):
            return self._verifier.verify_and_propose(self._batch, self._sampled_ids)
        return None

    def _gather_logits(self, local_logits: Tensor) -> Tensor:
        """Apply any softcap to this rank's vocabulary shard, and all-gather the full vocabulary."""
        config = self.model.config
        softcap = config.final_logit_softcapping
        if softcap:
            local_logits.div_(softcap).tanh_().mul_(softcap)
        if self.tp_size == 1 or not len(local_logits):
            return local_logits
        return all_gather_logits(local_logits, config.vocab_size)
