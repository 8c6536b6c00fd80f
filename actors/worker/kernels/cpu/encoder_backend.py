"""The CPU backend of encoders, and its executor, which records the encoder once and replays it at every step."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from actors.errors import ModelLoadError
from actors.worker.kernels.cpu.backend import SCRATCH_BYTES, CpuBackend
from actors.worker.kernels.cpu.encoder_attention import compile_encoder_attention, get_packed_words, get_scratch_words
from actors.worker.kernels.cpu.encoder_ops import compile_gelu
from actors.worker.kernels.cpu.executor import KernelStream
from actors.worker.kernels.cpu.metadata import pack_encoder_metadata
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.encoder import EncoderBackend, EncoderFunction
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.specs import AttentionSpec

_MAX_MICROBATCHES = 4
_MIN_MICROBATCH_TOKENS = 128  # fewer would not amortize reading the weights once per microbatch


class _EncoderRecording:
    """One forward pass, with activation buffers of its own."""

    def __init__(self, backend: CpuBackend, encode: EncoderFunction, hidden_size: int, limits: BatchLimits) -> None:
        self._recorder = CallRecorder(limits)
        inputs = self._recorder.allocate_activations(hidden_size)
        with backend.set_forward_context(self._recorder):
            hidden_states = encode(inputs)
        recording = self._recorder.flush_recording()
        assert not recording.segments
        self.kernel_calls = recording.final_calls
        self.inputs = inputs.data[:, :hidden_size]
        self.hidden_states = hidden_states.data[:, : hidden_states.width]


class CpuEncoderExecutor:
    """Splits a batch into concurrent microbatches, because the ingress often takes the core of one of the threads."""

    def __init__(
        self, backend: CpuBackend, stream: KernelStream, encode: EncoderFunction, hidden_size: int, limits: BatchLimits
    ) -> None:
        self._stream = stream
        num_recordings = min(backend.num_threads, _MAX_MICROBATCHES)
        self._recordings = [_EncoderRecording(backend, encode, hidden_size, limits) for _ in range(num_recordings)]

    def warm_up(self, autotune_kernels: bool) -> None:
        torch.set_num_threads(1)  # idle OpenMP threads spin on the cores that the thread pool needs

    def run_forward(self, inputs_embeds: Tensor, query_start_loc: np.ndarray) -> Tensor:
        launches = []
        outputs = []
        for recording, start_rows in zip(self._recordings, self._split_batch(query_start_loc), strict=False):
            num_tokens = start_rows[-1] - start_rows[0]
            recording.inputs[:num_tokens] = inputs_embeds[start_rows[0] : start_rows[-1]]
            launches.append((recording.kernel_calls, pack_encoder_metadata(start_rows - start_rows[0])))
            outputs.append(recording.hidden_states[:num_tokens])
        self._stream.run_concurrently(launches, owner=self)
        return torch.cat(outputs)

    def _split_batch(self, query_start_loc: np.ndarray) -> list[np.ndarray]:
        """Return the slice of `query_start_loc` of each microbatch. They have similar numbers of tokens."""
        num_tokens = int(query_start_loc[-1])
        num_microbatches = max(1, min(len(self._recordings), num_tokens // _MIN_MICROBATCH_TOKENS))
        ideal_rows = np.linspace(0, num_tokens, num_microbatches + 1)
        boundaries = np.unique(np.abs(query_start_loc - ideal_rows[:, None]).argmin(axis=1))
        return [query_start_loc[start : end + 1] for start, end in pairwise(boundaries)]


class CpuEncoderBackend(CpuBackend, EncoderBackend[CallRecorder]):
    default_max_num_batched_tokens = 1024

    def create_encoder_executor(
        self, encode: EncoderFunction, hidden_size: int, limits: BatchLimits
    ) -> CpuEncoderExecutor:
        return CpuEncoderExecutor(self, self._stream, encode, hidden_size, limits)

    def gelu(self, x: CpuActivations) -> CpuActivations:
        self._record(compile_gelu(False), x=x.data, stride=x.stride, width=x.width)
        return x

    def encoder_attention(self, qkv: CpuActivations, spec: AttentionSpec) -> CpuActivations:
        max_seq_len = self.forward_context.limits.max_blocks_per_seq * self.block_size
        scratch_words = 2 * get_packed_words(max_seq_len, spec.head_size) + get_scratch_words(
            max_seq_len, spec.head_size
        )
        if 4 * scratch_words > SCRATCH_BYTES:
            raise ModelLoadError(f"an encoder on a CPU cannot attend to {max_seq_len} tokens; lower max_model_len")
        out = self._allocate(spec.num_heads * spec.head_size)
        self._record(
            compile_encoder_attention(self._encoder_format),
            qkv=qkv.data,
            qkv_stride=qkv.stride,
            num_heads=spec.num_heads,
            head_size=spec.head_size,
            scale=spec.scale,
            out=out.data,
            out_stride=out.stride,
        )
        return out
