"""The ops that only draft models need. They follow the rules of `KernelBackend`'s ops.

A drafter runs several passes per step. They exchange data with each other and with the target through buffers: tensors
with one row per token, whose addresses never change, so that recorded passes and CUDA graphs can refer to them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.protocol.runner import SamplingMetadata
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits, ModelExecutor
from actors.worker.kernels.specs import Activations, AttentionSpec, LayerCache, PackedWeight, RMSNormParams

BUFFER_ROW_MULTIPLE = 64  # a backend may pad a batch up to the next multiple of this


class DraftSamplingParams(NamedTuple):
    """The fields of `SamplingMetadata` that apply to drafts, as tensors with one entry per row."""

    temperature: Tensor
    top_k: Tensor  # int32
    top_p: Tensor
    min_p: Tensor
    gumbel_seeds: Tensor  # int64


class DraftSamples(NamedTuple):
    token_ids: Tensor  # int32, in the target's vocabulary
    probabilities: Tensor  # float32: the softmax of the logits at `token_ids`; 0 if that is not a number


class PassModel:
    """Adapts a function that leaves its results in buffers to the `Model` protocol. It has no logits."""

    def __init__(self, run_pass: Callable[[], None]) -> None:
        self.forward = run_pass

    def compute_logits(self, hidden_states: Activations) -> Activations:
        return None


class DraftOps(ABC):
    def __init__(self, backend: KernelBackend) -> None:
        self.backend = backend
        self.needs_top_k = False  # whether the passes launched next have a proposal with a top_k; set by their caller

    def allocate_buffer(self, max_num_rows: int, *row_shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return zeros, with space for padding rows. The default dtype is that of the activations."""
        num_rows = ceil_div(max_num_rows, BUFFER_ROW_MULTIPLE) * BUFFER_ROW_MULTIPLE
        dtype = dtype or self.backend.activation_dtype
        return torch.zeros(num_rows, *row_shape, dtype=dtype, device=self.backend.device)

    def create_executor(
        self, run_pass: Callable[[], None], limits: BatchLimits, samples_tokens: bool = False
    ) -> ModelExecutor:
        """Return an executor without logits. Call `synchronize` before torch accesses a buffer that it uses."""
        return self.backend.create_executor(PassModel(run_pass), limits)

    def synchronize(self) -> None:  # noqa: B027
        """Order later torch calls after the launched passes. It does not block the host of a GPU."""

    @abstractmethod
    def load_rows(self, buffer: Tensor) -> Activations:
        """Return the first rows of `buffer`, which may be a range of columns. Later ops may overwrite those rows."""

    @abstractmethod
    def store_rows(self, x: Activations, buffer: Tensor) -> None:
        """Copy `x` to the first rows of `buffer`, which may be a range of columns."""

    def concat(self, *inputs: Activations) -> Activations:
        """Concatenate the columns of `inputs`."""
        return self.backend.call_torch(lambda *tensors: torch.cat(tensors, dim=1), *inputs)

    @abstractmethod
    def write_kv_cache(
        self,
        kv: Activations,
        spec: AttentionSpec,
        kv_cache: LayerCache,
        cos_sin_cache: PackedWeight,
        norms: Sequence[RMSNormParams],
    ) -> None:
        """Write to `kv_cache` as `KernelBackend.attention` does, without attending. `kv` has no queries or gates."""

    def compute_logits(self, hidden_states: Activations, head: PackedWeight) -> Activations:
        """Return float32 logits for all rows."""
        return self.backend.linear(hidden_states, head)

    @abstractmethod
    def run_torch(self, function: Callable[..., None], *inputs: Activations) -> None:
        """Like `KernelBackend.call_torch`, for a function that writes to buffers. It may call `sample_tensor`."""

    def sample_rows(
        self,
        logits: Activations,
        target_ids: Tensor | None,
        vocab_size: int,
        params: DraftSamplingParams,
        output: DraftSamples,
    ) -> None:
        """Apply `expand_vocabulary` and `sample_tensor` to `logits`. `params` and `output` are buffers."""

        def sample_into_output(logits_tensor: Tensor) -> None:
            num_rows = len(logits_tensor)
            row_params = DraftSamplingParams(*(buffer[:num_rows] for buffer in params))
            samples = self.sample_tensor(expand_vocabulary(logits_tensor, target_ids, vocab_size), row_params)
            for buffer, values in zip(output, samples, strict=True):
                buffer[:num_rows] = values

        self.run_torch(sample_into_output, logits)

    def sample_tensor(self, logits: Tensor, params: DraftSamplingParams) -> DraftSamples:
        """Sample with the noise that the target will use. `logits` is float32, and may be overwritten."""
        token_ids = self._sample_token_ids(logits, params)
        probabilities = logits.softmax(1).gather(1, token_ids[:, None].long())[:, 0]
        return DraftSamples(token_ids, probabilities.nan_to_num(0))

    def _sample_token_ids(self, logits: Tensor, params: DraftSamplingParams) -> Tensor:
        """This default reads `params` on the host."""
        zeros = np.zeros(len(logits), np.int32)
        metadata = SamplingMetadata(
            temperature=params.temperature.numpy(force=True),
            top_k=params.top_k.numpy(force=True),
            top_p=params.top_p.numpy(force=True),
            min_p=params.min_p.numpy(force=True),
            gumbel_seeds=params.gumbel_seeds.numpy(force=True).astype(np.uint64),
            logit_adjustments=None,
            grammar_bitmask=None,
            bitmask_indices=zeros - 1,
            logprob_sample_indices=zeros[:0],
            prompt_target_ids=zeros[:0],
            num_top_logprobs=0,
        )
        return self.backend.sample(logits, metadata)


def create_draft_ops(backend: KernelBackend) -> DraftOps:
    return resolve_name(backend.draft_ops_class)(backend)


def expand_vocabulary(logits: Tensor, target_ids: Tensor | None, vocab_size: int) -> Tensor:
    """Return float32 logits over the target's vocabulary. Column i has the token `target_ids[i]`; others get -inf."""
    if target_ids is None:
        return logits.float()
    expanded = logits.new_full((len(logits), vocab_size), -torch.inf, dtype=torch.float32)
    return expanded.index_copy_(1, target_ids, logits.float())
