"""Schedules a decoder that pools its last token, with the chunked prefill and the prefix cache of generation."""

from actors.engine.pooling.sequence import PoolingSequence, PoolingStep
from actors.engine.scheduler import Scheduler
from actors.protocol.engine import IterationStats
from actors.protocol.runner import RunnerCapacity


class DecoderScheduler:
    def __init__(self, capacity: RunnerCapacity, max_num_seqs: int, enable_prefix_caching: bool) -> None:
        self._scheduler = Scheduler(capacity, max_num_seqs, enable_prefix_caching)
        self.num_running = 0  # as of the last step

    @property
    def stats(self) -> IterationStats:
        return self._scheduler.stats

    @stats.setter
    def stats(self, stats: IterationStats) -> None:
        self._scheduler.stats = stats

    def add_sequences(self, sequences: list[PoolingSequence]) -> None:
        for sequence in sequences:
            self._scheduler.add_sequence(sequence)

    def abort_sequence(self, sequence: PoolingSequence) -> None:
        if not sequence.is_finished:
            self._scheduler.finish_sequence(sequence)

    def get_kv_cache_usage(self) -> float:
        return self._scheduler.kv_cache.get_usage()

    def reset_prefix_cache(self) -> None:
        self._scheduler.kv_cache.reset_prefix_cache()

    def schedule(self) -> PoolingStep | None:
        step = self._scheduler.schedule(in_flight=None)
        self.num_running = self._scheduler.num_running
        if step is None:
            return None
        # Steps run in order, so the next one may reuse these sequences' blocks.
        for sequence in step.sampled_sequences:
            self._scheduler.finish_sequence(sequence)
        return PoolingStep(step.batch, step.sampled_sequences)
