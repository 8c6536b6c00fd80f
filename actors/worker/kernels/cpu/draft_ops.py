"""The draft ops of the CPU backend. A pass of EAGLE-3 or MTP is one launch of native kernels, sampling included."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cpu.draft_kernels import compile_copy_rows, compile_token_probability
from actors.worker.kernels.cpu.jit import LANES
from actors.worker.kernels.cpu.metadata import NUM_TOKENS
from actors.worker.kernels.cpu.prompt_lookup import build_token_columns
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.cpu.sampling import compile_sampling
from actors.worker.kernels.draft_ops import DraftOps, DraftSamples, DraftSamplingParams
from actors.worker.kernels.specs import AttentionSpec, RMSNormParams


class CpuDraftOps(DraftOps):
    backend: CpuBackend

    @property
    def _recorder(self) -> CallRecorder:
        return self.backend.forward_context

    def synchronize(self) -> None:
        self.backend.synchronize()

    def load_rows(self, buffer: Tensor) -> CpuActivations:
        out = self._recorder.allocate_activations(buffer.shape[1])
        self._record_copy(buffer, out.data, out.width)
        return out

    def store_rows(self, x: CpuActivations, buffer: Tensor) -> None:
        self._record_copy(x.data, buffer, x.width)

    def concat(self, *inputs: CpuActivations) -> CpuActivations:
        out = self._recorder.allocate_activations(sum(x.width for x in inputs))
        first_column = 0
        for x in inputs:
            self.store_rows(x, out.data[:, first_column:])
            first_column += x.width
        return out

    def write_kv_cache(
        self,
        kv: CpuActivations,
        spec: AttentionSpec,
        kv_cache: Tensor,
        cos_sin_cache: Tensor,
        norms: Sequence[RMSNormParams],
    ) -> None:
        self.backend.record_rope_and_cache(kv, replace(spec, num_heads=0), kv_cache, cos_sin_cache, norms, None)

    def run_torch(self, function: Callable[..., None], *inputs: CpuActivations) -> None:
        input_views = [x.data[:, : x.width] for x in inputs]

        def run_function(metadata: np.ndarray) -> None:
            num_rows = int(metadata[NUM_TOKENS])
            function(*(view[:num_rows] for view in input_views))

        self._recorder.record_python_call(run_function)

    def sample_rows(
        self,
        logits: CpuActivations,
        target_ids: Tensor | None,
        vocab_size: int,
        params: DraftSamplingParams,
        output: DraftSamples,
    ) -> None:
        column_ids = None if target_ids is None else np.pad(target_ids.int().numpy(), (0, LANES))
        self._recorder.record_kernel_call(
            compile_sampling(),
            logits=logits.data,
            logits_stride=logits.stride,
            vocab_size=logits.width,
            column_ids=column_ids,
            **params._asdict(),
            bitmask_indices=np.zeros(len(logits.data), np.int32),
            grammar_bitmask=None,
            bitmask_stride=0,
            token_ids=output.token_ids,
        )
        self._recorder.record_kernel_call(
            compile_token_probability(),
            logits=logits.data,
            logits_stride=logits.stride,
            num_logits=logits.width,
            token_columns=build_token_columns(target_ids, vocab_size),
            **output._asdict(),
        )

    def _record_copy(self, source: Tensor, destination: Tensor, width: int) -> None:
        self._recorder.record_kernel_call(
            compile_copy_rows(),
            source=source,
            source_stride=source.stride(0),
            width=width,
            destination=destination,
            destination_stride=destination.stride(0),
        )
