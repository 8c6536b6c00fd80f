"""Records a forward pass as lists of native kernel calls, separated by the calls that must run in Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from actors.worker.kernels.cpu.formats import PANEL_WIDTH
from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import CompiledKernel
from actors.worker.kernels.cpu.kernel_call import CALL_WORDS, encode_call
from actors.worker.kernels.cpu.memory import allocate
from actors.worker.kernels.cpu.metadata import NUM_LOGITS, NUM_TOKENS
from actors.worker.kernels.cpu.thread_pool import ROWS_PER_CHUNK
from actors.worker.kernels.executor import BatchLimits

PythonCall = Callable[[np.ndarray], None]  # takes the batch metadata


def pad_row_count(num_rows: int) -> int:
    """Return the rows to allocate for `num_rows` rows of activations. Span-major activations need spare rows."""
    return round_up(num_rows, 16) + ROWS_PER_CHUNK


@dataclass(frozen=True, eq=False)
class CpuActivations:
    data: Tensor  # float32 [max rows, stride]; the columns from `width` to `stride` may contain anything
    width: int
    row_count_field: int  # the field of the batch metadata that gives the number of valid rows

    @property
    def stride(self) -> int:
        return self.data.shape[1]


@dataclass(frozen=True)
class Recording:
    """A call sequence: each segment's kernel calls and then its Python call, and finally `final_calls`."""

    segments: list[tuple[np.ndarray, PythonCall]]
    final_calls: np.ndarray
    lora_variant: "Recording | None" = None  # for a batch with adapters

    def concat(self, other: "Recording") -> "Recording":
        """Return this recording followed by `other`, merging the kernel calls at the boundary into one list."""
        lora_variant = self.lora_variant.concat(other.lora_variant or other) if self.lora_variant else None
        if not other.segments:
            return Recording(self.segments, np.concatenate([self.final_calls, other.final_calls]), lora_variant)
        kernel_calls, python_call = other.segments[0]
        merged_segment = (np.concatenate([self.final_calls, kernel_calls]), python_call)
        return Recording([*self.segments, merged_segment, *other.segments[1:]], other.final_calls, lora_variant)


class _RecordingBuilder:
    def __init__(self) -> None:
        self.pending_calls: list[list[int]] = []
        self._segments: list[tuple[np.ndarray, PythonCall]] = []

    def add_python_call(self, python_call: PythonCall) -> None:
        self._segments.append((self._flush_kernel_calls(), python_call))

    def flush_recording(self, lora_variant: Recording | None = None) -> Recording:
        recording = Recording(self._segments, self._flush_kernel_calls(), lora_variant)
        self._segments = []
        return recording

    def _flush_kernel_calls(self) -> np.ndarray:
        kernel_calls = np.array(self.pending_calls, np.int64).reshape(-1, CALL_WORDS)
        self.pending_calls = []
        return kernel_calls


class CallRecorder:
    """The CPU backend's forward context. It owns the memory that the recorded calls point to."""

    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        self._buffers_by_shape: dict[tuple[int, int], list[Tensor]] = {}
        self._referenced_activations: WeakSet[CpuActivations] = WeakSet()
        self._referenced_arguments: list[dict[str, Any]] = []
        self._base_builder = _RecordingBuilder()
        self._lora_builder = _RecordingBuilder()
        self._active_builders = [self._base_builder, self._lora_builder]
        self._replay_calls: list[list[int]] = []

    def get_max_rows(self, row_count_field: int) -> int:
        return self.limits.max_num_samples if row_count_field == NUM_LOGITS else self.limits.max_num_tokens

    def allocate_activations(self, width: int, max_rows: int = 0, row_count_field: int = NUM_TOKENS) -> CpuActivations:
        """Reuse a buffer that no handle refers to, if there is one, so that activations stay in the CPU cache."""
        num_rows = pad_row_count(max_rows or self.get_max_rows(row_count_field))
        stride = round_up(width, 2 * PANEL_WIDTH)
        used_addresses = {activations.data.data_ptr() for activations in self._referenced_activations}
        buffers = self._buffers_by_shape.setdefault((num_rows, stride), [])
        data = next((buffer for buffer in buffers if buffer.data_ptr() not in used_addresses), None)
        if data is None:
            data = allocate(4 * num_rows * stride).view(torch.float32).view(num_rows, stride)
            buffers.append(data)
        activations = CpuActivations(data, width, row_count_field)
        self._referenced_activations.add(activations)
        return activations

    @contextmanager
    def select_variant(self, has_adapters: bool) -> Iterator[None]:
        """Record calls only for batches with adapters, or only for those without. Other calls are for both."""
        self._active_builders = [self._lora_builder if has_adapters else self._base_builder]
        yield
        self._active_builders = [self._base_builder, self._lora_builder]

    def record_kernel_call(self, kernel: CompiledKernel, /, **arguments: Any) -> None:
        self._referenced_arguments.append(arguments)
        kernel_call = encode_call(kernel, **arguments)
        for builder in self._active_builders:
            builder.pending_calls.append(kernel_call)

    def record_replay_call(self, kernel: CompiledKernel, /, **arguments: Any) -> None:
        """Record a call that is not part of the forward pass, for `ModelExecutor.replay_drafts`."""
        self._referenced_arguments.append(arguments)
        self._replay_calls.append(encode_call(kernel, **arguments))

    def get_replay_calls(self) -> np.ndarray:
        return np.array(self._replay_calls, np.int64).reshape(-1, CALL_WORDS)

    def record_python_call(self, python_call: PythonCall) -> None:
        """`python_call` should refer to tensors and not to handles, which would prevent the reuse of their buffers."""
        for builder in self._active_builders:
            builder.add_python_call(python_call)

    def flush_recording(self) -> Recording:
        """Return the calls recorded since the last flush."""
        return self._base_builder.flush_recording(self._lora_builder.flush_recording())
