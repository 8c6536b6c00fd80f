"""Runs ops on torch tensors at once, for models whose code is plain torch. Each op is recorded at its first call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.cpu.executor import KernelStream
from actors.worker.kernels.cpu.metadata import NUM_TOKENS, pack_batch_metadata
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations, Recording, pad_row_count
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.executor import BatchLimits

# Outside a forward pass, an op's rows are processed in chunks of this size.
STANDALONE_LIMITS = BatchLimits(max_num_tokens=512, max_num_seqs=1, max_num_samples=1, max_blocks_per_seq=1)


@dataclass(frozen=True)
class _RecordedOp:
    recording: Recording
    inputs: list[Tensor]  # [max rows, width] views of buffers, which all the ops of a runner share
    output: Tensor


class EagerRunner:
    def __init__(self, backend: KernelBackend[CallRecorder], stream: KernelStream, limits: BatchLimits) -> None:
        self.step_metadata: np.ndarray | None = None  # set during a forward pass
        self._backend = backend
        self._stream = stream
        self._recorder = CallRecorder(limits)
        self._recorded_ops: dict[Callable[..., CpuActivations], _RecordedOp] = {}

    def run_op(self, op: Callable[..., CpuActivations], *inputs: Tensor) -> Tensor:
        recorded_op = self._recorded_ops.get(op) or self._record_op(op, inputs)
        num_rows = inputs[0].shape[0]
        if self.step_metadata is not None and self.step_metadata[NUM_TOKENS] == num_rows:
            return self._replay_op(recorded_op, inputs, self.step_metadata).clone(memory_format=torch.contiguous_format)
        chunk_size = self._recorder.limits.max_num_tokens
        last_chunk_start = max(0, num_rows - 1) // chunk_size * chunk_size
        num_padded_rows = max(pad_row_count(num_rows), last_chunk_start + pad_row_count(num_rows - last_chunk_start))
        output = torch.empty(num_padded_rows, recorded_op.output.shape[1])[:num_rows]
        for start in range(0, num_rows, chunk_size):
            rows = slice(start, min(start + chunk_size, num_rows))
            chunks = tuple(tensor[rows] for tensor in inputs)
            metadata = _build_row_count_metadata(rows.stop - start)
            if _can_replace_buffers(recorded_op, chunks):
                self._replay_without_copies(recorded_op, chunks, output[rows], metadata)
            else:
                output[rows] = self._replay_op(recorded_op, chunks, metadata)
        return output

    def _record_op(self, op: Callable[..., CpuActivations], inputs: tuple[Tensor, ...]) -> _RecordedOp:
        # A buffer that was allocated in inference mode could not be written outside it.
        with torch.inference_mode(False), self._backend.set_forward_context(self._recorder):
            handles = [self._recorder.allocate_activations(tensor.shape[1]) for tensor in inputs]
            output = op(*handles)
        self._recorded_ops[op] = _RecordedOp(
            self._recorder.flush_recording(),
            inputs=[handle.data[:, : handle.width] for handle in handles],
            output=output.data[:, : output.width],
        )
        return self._recorded_ops[op]

    def _replay_op(self, recorded_op: _RecordedOp, inputs: tuple[Tensor, ...], metadata: np.ndarray) -> Tensor:
        """Return a view of the output buffer, which the next op overwrites."""
        num_rows = inputs[0].shape[0]
        for buffer, tensor in zip(recorded_op.inputs, inputs, strict=True):
            buffer[:num_rows].copy_(tensor)
        self._stream.replay(recorded_op.recording, metadata, owner=self)
        self._stream.synchronize()
        return recorded_op.output[:num_rows]

    def _replay_without_copies(
        self, recorded_op: _RecordedOp, inputs: tuple[Tensor, ...], output: Tensor, metadata: np.ndarray
    ) -> None:
        """Replace the addresses of the op's buffers in its calls. `output` must be followed by spare rows."""
        recorded_calls = recorded_op.recording.final_calls
        kernel_calls = recorded_calls.copy()
        for buffer, tensor in zip((*recorded_op.inputs, recorded_op.output), (*inputs, output), strict=True):
            kernel_calls[recorded_calls == buffer.data_ptr()] = tensor.data_ptr()
        self._stream.launch(kernel_calls, metadata, owner=self)
        self._stream.synchronize()


def _can_replace_buffers(recorded_op: _RecordedOp, inputs: tuple[Tensor, ...]) -> bool:
    """Return whether only kernels refer to the op's buffers, which are distinct and have the tensors' layout."""
    buffers = (*recorded_op.inputs, recorded_op.output)
    return (
        not recorded_op.recording.segments
        and len({buffer.data_ptr() for buffer in buffers}) == len(buffers)
        and all(tensor.is_contiguous() and tensor.dtype == torch.float32 for tensor in (*buffers, *inputs))
    )


@lru_cache(maxsize=STANDALONE_LIMITS.max_num_tokens)
def _build_row_count_metadata(num_rows: int) -> np.ndarray:
    batch = make_dummy_batch([num_rows], block_size=num_rows)
    return pack_batch_metadata(batch, batch.logits_indices)
