"""The counterpart of `EngineCore` for embedders and classifiers. Each sequence has one output, which is a vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from actors.engine.pooling.decoder_scheduler import DecoderScheduler
from actors.engine.pooling.encoder_scheduler import EncoderScheduler
from actors.engine.pooling.sequence import PoolingSequence
from actors.engine.sequence import Sequence
from actors.errors import RequestError, make_context_length_error
from actors.protocol.engine import EngineOutputs, IterationStats, SchedulerStats
from actors.protocol.pooling import PoolingRunner
from actors.protocol.request import EngineRequest, SequenceOutput
from actors.settings import ModelSettings


class _InFlightStep(NamedTuple):
    sequences: list[Sequence]
    wait_for_vectors: Callable[[], np.ndarray]


class PoolingCore:
    def __init__(self, runner: PoolingRunner[Any], settings: ModelSettings) -> None:
        self._runner = runner
        self._scheduler: EncoderScheduler | DecoderScheduler
        if runner.capacity.num_blocks:
            self._scheduler = DecoderScheduler(runner.capacity, settings.max_num_seqs, settings.enable_prefix_caching)
        else:
            self._scheduler = EncoderScheduler(runner.capacity, settings.max_num_seqs)
        self._requests: dict[int, dict[int, PoolingSequence]] = {}  # the unfinished sequences, by request id and index
        self._outputs = EngineOutputs()
        self._finished_request_ids: list[int] = []
        self._in_flight: _InFlightStep | None = None

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def add_request(self, request_id: int, request: EngineRequest) -> None:
        max_model_len = self._runner.capacity.max_model_len
        sequences = [
            PoolingSequence(request_id, request, index, max_model_len) for index in range(len(request.sequences))
        ]
        self._requests[request_id] = dict(enumerate(sequences))
        max_num_tokens = max(sequence.num_prompt_tokens for sequence in sequences)
        if max_num_tokens > max_model_len:
            self._fail_request(request_id, make_context_length_error(max_model_len, f"{max_num_tokens} tokens"))
        else:
            self._scheduler.add_sequences(sequences)

    def finish_sequence(self, request_id: int, index: int) -> None:
        if sequence := self._requests.get(request_id, {}).get(index):
            self._scheduler.abort_sequence(sequence)
            self._remove_sequence(sequence)

    def abort_request(self, request_id: int) -> None:
        for index in list(self._requests.get(request_id, ())):
            self.finish_sequence(request_id, index)

    def step(self) -> bool:
        """Schedule and launch one forward pass. Return False if there was nothing to do."""
        step = self._scheduler.schedule()
        if step is None:
            return self._emit_outputs()
        self._runner.forward(step.batch)
        launched_step = _InFlightStep(step.sequences, self._runner.pool())
        self._emit_outputs()
        self._in_flight = launched_step
        if not self._runner.capacity.supports_overlap:
            self._emit_outputs()
        return True

    def abort_step(self, error: RequestError) -> None:
        """Recover after `step` has raised: fail all requests, as the failed step may hold a part of any of them."""
        self._in_flight = None
        for request_id in list(self._requests):
            self._fail_request(request_id, error)
        self._scheduler.reset_prefix_cache()

    def pop_outputs(self) -> tuple[EngineOutputs, list[int]]:
        """Return the outputs and errors since the last call, and the ids of the requests that have ended in any way."""
        results = (self._outputs, self._finished_request_ids)
        self._outputs = EngineOutputs()
        self._finished_request_ids = []
        return results

    def pop_iteration_stats(self) -> IterationStats:
        stats = self._scheduler.stats
        self._scheduler.stats = IterationStats()
        return stats

    def get_scheduler_stats(self) -> SchedulerStats:
        num_sequences = sum(map(len, self._requests.values()))
        num_running = min(self._scheduler.num_running, num_sequences)
        return SchedulerStats(num_running, num_sequences - num_running, self._scheduler.get_kv_cache_usage())

    def _emit_outputs(self) -> bool:
        """Wait for the in-flight step, and finish its sequences. Return False if no step is in flight."""
        if self._in_flight is None:
            return False
        sequences, wait_for_vectors = self._in_flight
        self._in_flight = None
        vectors = wait_for_vectors()
        for sequence, vector, is_finite in zip(sequences, vectors, np.isfinite(vectors).all(axis=1), strict=True):
            if sequence.index not in self._requests.get(sequence.request_id, ()):  # it was aborted during the step
                continue
            if not is_finite:
                message = "The model's output is not finite. If it overflows float16, set `dtype` to another type."
                self._fail_request(sequence.request_id, RequestError(message, 500, should_retry=False))
                continue
            output = SequenceOutput(
                sequence.index, [], "stop", num_cached_tokens=sequence.num_cached_tokens, vector=vector.tobytes()
            )
            output.prefill_time_s = sequence.measure_prefill_time_s()
            self._outputs.outputs.append((sequence.request_id, output))
            self._remove_sequence(sequence)
        return True

    def _fail_request(self, request_id: int, error: RequestError) -> None:
        self._outputs.failures.append((request_id, error))
        self.abort_request(request_id)

    def _remove_sequence(self, sequence: Sequence) -> None:
        sequences = self._requests[sequence.request_id]
        del sequences[sequence.index]
        if not sequences:
            del self._requests[sequence.request_id]
            self._finished_request_ids.append(sequence.request_id)
