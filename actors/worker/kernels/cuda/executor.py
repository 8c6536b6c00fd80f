"""Runs a model on a GPU. A batch of up to 2,048 tokens is padded to a captured size and replayed as CUDA graphs."""

from bisect import bisect_left
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from actors.protocol.runner import ForwardBatch, LogitAdjustments, SamplingMetadata
from actors.worker.kernels.acceptance import Anchors
from actors.worker.kernels.cuda.activations import CudaActivations, materialize
from actors.worker.kernels.cuda.autotuner import Autotuner
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.gemm_configs import TUNED_ROW_COUNTS, round_to_tuned_rows
from actors.worker.kernels.cuda.graphs import GraphPool
from actors.worker.kernels.cuda.launch import skip_launches
from actors.worker.kernels.cuda.metadata import (
    MAX_DECODE_QUERY_LEN,
    AttentionMetadata,
    AttentionPolicy,
    BatchShape,
    MetadataBuffer,
    pad_row_count,
)
from actors.worker.kernels.cuda.recurrent_replay import RecurrentReplay
from actors.worker.kernels.cuda.sampler import CudaSampler
from actors.worker.kernels.cuda.sdpa_ranges import SEGMENT_LENGTHS, select_sdpa_ranges
from actors.worker.kernels.cuda.verification import DraftAcceptor, correct_batch
from actors.worker.kernels.cuda.work_partition import BLOCK_SIZE
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.executor import BatchLimits, BatchOverrides, Model, ModelExecutor
from actors.worker.kernels.transfer import copy_to_device

CUDA_GRAPH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32), *range(512, 2049, 64))


@dataclass
class CudaForwardContext:
    metadata: AttentionMetadata
    sampled_token_ids: Tensor  # [2 * max_num_samples]: the previous step's samples and drafts, for placeholders
    max_num_recorded_drafts: int
    logits_indices: Tensor | None = None  # set before `Model.compute_logits`
    logits_output: Tensor | None = None  # where the logits should be written
    is_capturable: bool = True  # cleared by a forward pass that a CUDA graph cannot capture


class ExecutorBackend(Protocol):
    """The parts of `CudaBackend` that its executors use."""

    device: torch.device
    properties: DeviceProperties
    autotuner: Autotuner
    sampler: CudaSampler
    recurrent_replay: RecurrentReplay

    def set_forward_context(self, context: CudaForwardContext) -> AbstractContextManager[None]: ...

    def build_library_plans(self, policy: AttentionPolicy, max_query_len: int, max_seq_len: int) -> None: ...


class CudaExecutor(ModelExecutor):
    """A step replays three graphs: the model, lm_head and the sampler. They are separate because the number of samples
    is independent of the number of tokens, and because the host computes grammar bitmasks during the first two."""

    def __init__(self, backend: ExecutorBackend, policy: AttentionPolicy, model: Model, limits: BatchLimits) -> None:
        super().__init__(model, limits)
        self._backend = backend
        self._policy = policy
        self.graph_sizes = CUDA_GRAPH_SIZES[: bisect_left(CUDA_GRAPH_SIZES, limits.max_num_tokens) + 1]
        self._logits_sizes = [size for size in CUDA_GRAPH_SIZES if size < limits.max_num_samples]
        self._logits_sizes.append(limits.max_num_samples)
        self.forward_graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}
        self._logits_graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # All graphs write to the same two buffers, so that none keeps memory of its own.
        self._hidden_buffer: Tensor | None = None
        self._logits_buffer: Tensor | None = None
        self._sampled_token_ids = torch.zeros(2 * limits.max_num_samples, dtype=torch.int32, device=backend.device)
        self._has_accepted_drafts = False  # whether the acceptor's `rejected_counts` describe the last batch
        self._max_num_rows = max(pad_row_count(limits.max_num_tokens), self.graph_sizes[-1])
        self._metadata_buffer = MetadataBuffer(backend.device, limits, self._max_num_rows, policy)
        self._acceptor = DraftAcceptor(
            limits, self._metadata_buffer.tensor, self._sampled_token_ids, backend.recurrent_replay
        )

    def tune_kernels(self) -> None:
        if not self._backend.properties.interpreted:
            self._backend.autotuner.tune(self._run_each_kernel_variant)

    def warm_up(self) -> None:
        """Compile every kernel variant that a step can need, and capture the CUDA graphs."""
        if self._backend.properties.interpreted:
            return
        with skip_launches():
            self._run_each_kernel_variant()
            self._run_sampler()
            self._run_verification()
        self._run_each_kernel_variant()
        is_capturable = self._context.is_capturable  # the next batch has a new context
        self._run_sampler()
        self._run_verification()
        self._backend.build_library_plans(self._policy, self.limits.max_num_tokens, self._get_max_seq_len())
        # gloo's collectives run on the host, so a graph cannot capture them.
        has_host_collectives = dist.is_initialized() and dist.get_world_size() > 1 and "nccl" not in dist.get_backend()
        if is_capturable and not has_host_collectives:
            self._capture_graphs()
        torch.cuda.synchronize()

    def launch_forward(self, batch: ForwardBatch) -> None:
        shape = self._write_batch(batch)
        if self._has_accepted_drafts:
            self._has_accepted_drafts = False
            previous_sample_indices = np.maximum(-1 - batch.input_ids[batch.query_start_loc[:-1]], -1)
            self._correct_batch(batch, self._acceptor.rejected_counts, previous_sample_indices)
        self._launch_model(batch, shape)

    def launch_with_overrides(self, batch: ForwardBatch, overrides: BatchOverrides) -> None:
        shape = self._write_batch(batch)
        metadata = self._context.metadata
        if overrides.input_ids is not None:
            metadata.input_ids[: len(overrides.input_ids)] = overrides.input_ids
        if overrides.position_offsets is not None:
            self._correct_batch(batch, overrides.position_offsets, np.arange(len(batch.seq_lens)))
        self._launch_model(batch, shape)

    def _write_batch(self, batch: ForwardBatch) -> BatchShape | None:
        """Copy `batch` to the device, and return the shape to which it is padded."""
        if self._backend.device.type == "cuda":
            torch.cuda.set_device(self._backend.device)  # each thread has its own current device
        sdpa_ranges = select_sdpa_ranges(batch, self.limits.max_blocks_per_seq)
        shape = None if sdpa_ranges else self._select_shape(batch)
        self._set_metadata(self._metadata_buffer.write(batch, shape, sdpa_ranges))
        return shape

    def _correct_batch(self, batch: ForwardBatch, position_offsets: Tensor, offset_indices: np.ndarray) -> None:
        block_table_width = min(batch.block_tables.shape[2], self.limits.max_blocks_per_seq)
        metadata = self._context.metadata
        correct_batch(batch, metadata, block_table_width, position_offsets, offset_indices, self._sampled_token_ids)

    def _launch_model(self, batch: ForwardBatch, shape: BatchShape | None) -> None:
        num_samples = len(batch.logits_indices)
        if shape not in self.forward_graphs:
            self._hidden_states = self._run_model()
            self._logits = self._run_lm_head(self._context.metadata.logits_indices[:num_samples], self._logits_buffer)
            return
        assert shape is not None and self._hidden_buffer is not None and self._logits_buffer is not None
        self.forward_graphs[shape].replay()
        if num_samples:
            self._logits_graphs[self._logits_sizes[bisect_left(self._logits_sizes, num_samples)]].replay()
        self._hidden_states = self._hidden_buffer
        self._logits = self._logits_buffer[:num_samples]

    def get_logits(self) -> Tensor:
        return self._logits

    def compute_logits_at(self, token_indices: np.ndarray) -> Tensor:
        return self._run_lm_head(copy_to_device(token_indices, self._backend.device))

    def gather_hidden_states(self, token_indices: np.ndarray) -> Tensor:
        return self._hidden_states.index_select(0, copy_to_device(token_indices, self._backend.device)).float()

    def store_sampled_tokens(self, token_ids: Tensor) -> None:
        self._sampled_token_ids[: len(token_ids)] = token_ids

    def store_draft_tokens(self, token_ids: Tensor) -> None:
        self._sampled_token_ids[self.limits.max_num_samples :][: token_ids.numel()].view_as(token_ids).copy_(token_ids)

    def accept_drafts(self, batch: ForwardBatch, sampled_ids: Tensor) -> Anchors | None:
        """It reads the copy of `sampled_ids` that `store_sampled_tokens` made."""
        anchors = self._acceptor.accept_drafts(batch, self._context.metadata)
        self._has_accepted_drafts = True
        return None if batch.next_token_ids is None else anchors

    def list_graph_shapes(self) -> list[BatchShape]:
        """A batch with no prefill has graphs of its own, which launch no prefill kernels."""
        shapes = [BatchShape(size, has_prefill=False) for size in self.graph_sizes if self._has_decode_shape(size)]
        shapes += [BatchShape(size, has_prefill=True) for size in self.graph_sizes if size > MAX_DECODE_QUERY_LEN]
        return sorted(shape._replace(has_lora=has_lora) for shape in shapes for has_lora in self._list_lora_variants())

    def _list_lora_variants(self) -> list[bool]:
        return [False, True] if self.limits.max_loras else [False]

    def _has_decode_shape(self, size: int) -> bool:
        return size <= max(self.limits.max_num_samples, MAX_DECODE_QUERY_LEN)

    def _select_shape(self, batch: ForwardBatch) -> BatchShape | None:
        index = bisect_left(self.graph_sizes, len(batch.input_ids))
        if index == len(self.graph_sizes):
            return None
        size = self.graph_sizes[index]
        has_prefill = bool(np.diff(batch.query_start_loc).max() > MAX_DECODE_QUERY_LEN)
        return BatchShape(size, has_prefill or not self._has_decode_shape(size), batch.lora_slots is not None)

    def _set_metadata(self, metadata: AttentionMetadata) -> None:
        self._context = CudaForwardContext(metadata, self._sampled_token_ids, self.limits.max_num_recorded_drafts)

    def _set_dummy_metadata(self, shape: BatchShape) -> None:
        batch = make_dummy_batch([1], BLOCK_SIZE, num_cache_groups=self.limits.num_cache_groups)
        self._set_metadata(self._metadata_buffer.write(batch, shape, sdpa_ranges=[]))

    def _run_model(self) -> Tensor:
        with self._backend.set_forward_context(self._context):
            return materialize(self._backend.properties, self.model.forward())

    def _run_lm_head(self, token_indices: Tensor, buffer: Tensor | None = None) -> Tensor:
        """Return the logits at `token_indices`, in the first rows of `buffer` if there is one."""
        output = None if buffer is None else buffer[: len(token_indices)]
        self._context.logits_indices = token_indices
        self._context.logits_output = output
        with self._backend.set_forward_context(self._context):
            activations = self.model.compute_logits(CudaActivations.from_tensor(self._hidden_states))
        logits = materialize(self._backend.properties, activations)
        if output is None or logits.data_ptr() == output.data_ptr():
            return logits
        return output.copy_(logits)

    def _get_max_seq_len(self) -> int:
        return self.limits.max_blocks_per_seq * BLOCK_SIZE

    def _run_each_kernel_variant(self) -> None:
        """Run a batch of each size that has its own kernel variants, then the longest prefills."""
        # Triton specializes on whether a stride is a multiple of 16, and some strides are multiples of the row count.
        unaligned_sizes = [size for size in self.graph_sizes if size % 16]
        sizes = sorted({*_list_tuned_sizes(self._max_num_rows), *unaligned_sizes})
        for num_rows, has_lora in product(sizes, self._list_lora_variants()):
            self._set_dummy_metadata(BatchShape(num_rows, num_rows > MAX_DECODE_QUERY_LEN, has_lora))
            self._hidden_states = self._run_model()
        for num_rows in _list_tuned_sizes(self.limits.max_num_samples):
            self._run_lm_head(self._context.metadata.logits_indices[:num_rows])
        # Positions must stay inside the RoPE cache, whose last block may be partly absent.
        max_seq_len = self._get_max_seq_len() - BLOCK_SIZE + 1
        query_len = min(self.limits.max_num_tokens, max_seq_len, 2 * SEGMENT_LENGTHS[-1])
        # Merging cuDNN's results differs for no cached segment, and for the last and the other ones.
        for num_cached_tokens in (SEGMENT_LENGTHS[-1] // 2, 3 * SEGMENT_LENGTHS[-1]):
            num_computed_tokens = min(num_cached_tokens, max_seq_len - query_len)
            self.launch_forward(
                make_dummy_batch([query_len], BLOCK_SIZE, num_computed_tokens, self.limits.num_cache_groups)
            )

    def _run_sampler(self) -> None:
        ones = np.ones(1, np.float32)
        zeros = np.zeros(1, np.int32)
        sampling_metadata = SamplingMetadata(
            temperature=ones,
            top_k=zeros + 1,
            top_p=ones,
            min_p=ones,
            gumbel_seeds=zeros.astype(np.uint64),
            logit_adjustments=LogitAdjustments(sample_indices=zeros, token_ids=zeros, penalties=ones, biases=ones),
            grammar_bitmask=None,
            bitmask_indices=zeros - 1,
            logprob_sample_indices=zeros,
            prompt_target_ids=zeros,
            num_top_logprobs=0,
        )
        self._backend.sampler.sample(self._logits, sampling_metadata)

    def _can_verify_drafts(self) -> bool:
        return min(self.limits.max_num_samples, self.limits.max_num_tokens) >= 2

    def _run_verification(self) -> None:
        """Verify a draft of one token, and correct the batch after it."""
        if not self._can_verify_drafts():
            return
        batch = make_dummy_batch([2], BLOCK_SIZE, num_cache_groups=self.limits.num_cache_groups)
        batch.logits_indices = np.arange(2, dtype=np.int32)
        batch.draft_counts = np.ones(1, np.int32)
        if not (self.limits.max_num_recorded_drafts and self._backend.recurrent_replay.has_layers):
            batch.state_indices = None
        self._write_batch(batch)
        self._correct_batch(batch, self._acceptor.rejected_counts, offset_indices=np.full(1, -1))
        self.accept_drafts(batch, self._sampled_token_ids)
        self._has_accepted_drafts = False

    def _capture_graphs(self) -> None:
        hidden_buffer = self._hidden_states.new_zeros(self.graph_sizes[-1], self._hidden_states.shape[1])
        logits_buffer = self._logits.new_zeros(self.limits.max_num_samples, self._logits.shape[1])
        self._hidden_states = self._hidden_buffer = hidden_buffer
        self._logits = self._logits_buffer = logits_buffer

        def run_model_into_buffer() -> None:
            hidden_states = self._run_model()
            hidden_buffer[: len(hidden_states)] = hidden_states

        pool = GraphPool()
        for shape in reversed(self.list_graph_shapes()):  # largest first, so that the smaller graphs reuse its memory
            self._set_dummy_metadata(shape)
            self.forward_graphs[shape] = pool.capture_graph(run_model_into_buffer)
        for size in reversed(self._logits_sizes):
            token_indices = self._context.metadata.logits_indices[:size]
            self._logits_graphs[size] = pool.capture_graph(partial(self._run_lm_head, token_indices, logits_buffer))
        if self._can_verify_drafts():
            self._acceptor.capture_graphs(pool)
        # With tensor parallelism, the sampler gets a copy that is gathered from all ranks.
        if not dist.is_initialized() or dist.get_world_size() == 1:
            self._backend.sampler.capture_graphs(logits_buffer, self._logits_sizes)


def _list_tuned_sizes(max_size: int) -> list[int]:
    return [min(size, max_size) for size in TUNED_ROW_COUNTS if size <= round_to_tuned_rows(max_size)]
