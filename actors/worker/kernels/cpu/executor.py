"""Runs a model on the CPU by recording it once and replaying the recording at every step."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.protocol.runner import ForwardBatch
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.cpu.memory import pause_prefaulting
from actors.worker.kernels.cpu.metadata import NUM_LOGITS, NUM_LORA_TILES, NUM_TOKENS, pack_batch_metadata
from actors.worker.kernels.cpu.recorder import CallRecorder, Recording
from actors.worker.kernels.cpu.sampling import compile_sampling
from actors.worker.kernels.cpu.thread_pool import ThreadPool
from actors.worker.kernels.executor import BatchLimits, Model, ModelExecutor


class KernelStream:
    """Runs launches on a thread pool in order, like a CUDA stream. The executors of one backend share it."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._join_pending: Callable[[], bool] | None = None

    def launch(
        self, kernel_calls: np.ndarray, metadata: np.ndarray, owner: Any = None, single_threaded: bool = False
    ) -> None:
        """Finish the previous launch and start `kernel_calls`. `owner` keeps their memory alive while they run."""
        self.synchronize()
        pause_prefaulting()
        self._join_pending = self._pool.launch(kernel_calls, metadata, owner, single_threaded)

    def run_concurrently(self, launches: list[tuple[np.ndarray, np.ndarray]], owner: Any) -> None:
        """Finish the previous launch, and then complete `launches`; see `ThreadPool.run_concurrently`."""
        self.synchronize()
        self._pool.run_concurrently(launches, owner)

    def replay(self, recording: Recording, metadata: np.ndarray, owner: Any) -> None:
        """Run `recording` through its last Python call, and launch the remaining kernels without waiting."""
        if metadata[NUM_LORA_TILES] and recording.lora_variant:
            recording = recording.lora_variant
        for kernel_calls, python_call in recording.segments:
            self.launch(kernel_calls, metadata, owner)
            if self.synchronize():
                return
            python_call(metadata)
        self.launch(recording.final_calls, metadata, owner)
        # With one thread, nothing runs a pending launch, and another rank could wait forever in its all-reduce.
        if self._pool.num_threads == 1:
            self.synchronize()

    def synchronize(self) -> bool:
        """Work on the pending launch in the calling thread until it is complete. Return whether a kernel ended it."""
        if self._join_pending is None:
            return False
        has_ended_early = self._join_pending()
        self._join_pending = None
        return has_ended_early


class CpuExecutor(ModelExecutor):
    def __init__(
        self, backend: KernelBackend[CallRecorder], stream: KernelStream, model: Model, limits: BatchLimits
    ) -> None:
        super().__init__(model, limits)
        self._backend = backend  # owns the shared memory of recorded all-reduces
        self._stream = stream
        self._recorder = CallRecorder(limits)
        with backend.set_forward_context(self._recorder):
            self._hidden_states = model.forward()
            forward_recording = self._recorder.flush_recording()
            logits = model.compute_logits(self._hidden_states)
            self._logits_recording = self._recorder.flush_recording()
        self.step_recording = forward_recording.concat(self._logits_recording)
        self._replay_calls = self._recorder.get_replay_calls()
        # Cache the views, because a forward pass evicts torch's slicing code from the CPU caches.
        self._get_logits_view = lru_cache(lambda num_rows: logits.data[:num_rows, : logits.width])

    def warm_up(self) -> None:
        compile_sampling()
        torch.set_num_threads(1)  # idle OpenMP threads spin on the cores that the thread pool needs

    def launch_forward(self, batch: ForwardBatch) -> None:
        self._batch = batch
        self.replay(self.step_recording, pack_batch_metadata(batch, batch.logits_indices))

    def replay(self, recording: Recording, metadata: np.ndarray) -> None:
        """Launch `recording`, whose buffers belong to this executor."""
        num_tokens = metadata.item(NUM_TOKENS)
        num_samples = metadata.item(NUM_LOGITS)
        if num_tokens > self.limits.max_num_tokens or num_samples > self.limits.max_num_samples:
            raise ValueError(f"A batch of {num_tokens} tokens and {num_samples} samples exceeds {self.limits}")
        self._stream.replay(recording, metadata, owner=self)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def get_logits(self) -> Tensor:
        self._stream.synchronize()
        return self._get_logits_view(len(self._batch.logits_indices))

    def compute_logits_at(self, token_indices: np.ndarray) -> Tensor:
        self.replay(self._logits_recording, pack_batch_metadata(self._batch, token_indices))
        self._stream.synchronize()
        return self._get_logits_view(len(token_indices))

    def gather_hidden_states(self, token_indices: np.ndarray) -> Tensor:
        self._stream.synchronize()
        valid_rows = self._hidden_states.data[: len(self._batch.input_ids), : self._hidden_states.width]
        return valid_rows[torch.tensor(token_indices)]

    def replay_drafts(self, replay_batch: ForwardBatch) -> None:
        metadata = pack_batch_metadata(replay_batch, replay_batch.logits_indices)
        self._stream.launch(self._replay_calls, metadata, owner=self)
