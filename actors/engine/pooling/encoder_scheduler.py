"""Packs entire sequences into the steps of a model that has no KV cache.

The next sequence comes from the tenant that has had the fewest tokens. A tenant alternates between its oldest sequence,
so that nothing starves, and one of its smallest request, so that a query does not wait for a bulk job.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from actors.engine.pooling.sequence import PoolingSequence, PoolingStep
from actors.engine.request_queue import RequestQueue
from actors.protocol.engine import IterationStats
from actors.protocol.pooling import EncoderBatch
from actors.protocol.runner import RunnerCapacity


@dataclass(slots=True)
class _TenantState:
    num_served_tokens: int
    takes_oldest: bool = False


class EncoderScheduler:
    def __init__(self, capacity: RunnerCapacity, max_num_seqs: int) -> None:
        self.stats = IterationStats()
        self.num_running = 0  # in the last step
        self._max_num_tokens = capacity.max_num_batched_tokens
        self._max_num_seqs = max_num_seqs
        self._waiting = RequestQueue()
        self._tenants: dict[str, _TenantState] = {}
        self._min_served_tokens = 0  # a tenant that was idle resumes from here, so that idling earns no credit

    def add_sequences(self, sequences: list[PoolingSequence]) -> None:
        """Queue the sequences of one request."""
        tenant = self._tenants.setdefault(sequences[0].tenant, _TenantState(0))
        tenant.num_served_tokens = max(tenant.num_served_tokens, self._min_served_tokens)
        num_request_tokens = sum(sequence.num_prompt_tokens for sequence in sequences)
        for sequence in sequences:
            self._waiting.add_sequence(sequence, num_request_tokens)

    def abort_sequence(self, sequence: PoolingSequence) -> None:
        self._waiting.remove_sequence(sequence)

    def get_kv_cache_usage(self) -> float:
        return 0.0

    def reset_prefix_cache(self) -> None:
        """There is no prefix cache, as each token's state depends on the tokens after it."""

    def schedule(self) -> PoolingStep | None:
        """A sequence that exceeds `max_num_batched_tokens` cannot be split, so it has a step of its own."""
        sequences: list[PoolingSequence] = []
        num_tokens = 0
        while self._waiting and len(sequences) < self._max_num_seqs:
            name = min(self._waiting.get_tenants(), key=lambda name: self._tenants[name].num_served_tokens)
            tenant = self._tenants[name]
            entry = self._waiting.peek_oldest(name) if tenant.takes_oldest else self._waiting.peek_shortest(name)
            assert entry
            sequence = cast(PoolingSequence, entry.sequence)
            if sequences and num_tokens + sequence.num_prompt_tokens > self._max_num_tokens:
                break
            self._waiting.remove_sequence(sequence)
            sequences.append(sequence)
            num_tokens += sequence.num_prompt_tokens
            self._min_served_tokens = tenant.num_served_tokens
            tenant.num_served_tokens += sequence.num_prompt_tokens
            tenant.takes_oldest = not tenant.takes_oldest
        self.num_running = len(sequences)
        if not sequences:
            return None
        self.stats.num_prompt_tokens += num_tokens
        self.stats.queue_times_s += [sequence.mark_scheduled() for sequence in sequences]
        self.stats.batch_token_counts.append(num_tokens)
        self.stats.batch_sequence_counts.append(len(sequences))
        return PoolingStep(_build_batch(sequences), list(sequences))


def _build_batch(sequences: list[PoolingSequence]) -> EncoderBatch:
    seq_lens = np.array([sequence.num_prompt_tokens for sequence in sequences], np.int32)
    query_start_loc = np.concatenate(([0], seq_lens.cumsum()), dtype=np.int32)
    positions = np.arange(query_start_loc[-1], dtype=np.int32) - query_start_loc[:-1].repeat(seq_lens)
    second_starts = [sequence.pooling_params.token_type_start or sequence.num_prompt_tokens for sequence in sequences]
    pooling_starts = np.array([sequence.pooling_params.pooling_start for sequence in sequences], np.int32)
    return EncoderBatch(
        input_ids=np.concatenate([sequence.initial_token_ids for sequence in sequences]),
        positions=positions,
        token_type_ids=(positions >= np.repeat(second_starts, seq_lens)).astype(np.int32),
        query_start_loc=query_start_loc,
        pooling_starts=np.minimum(pooling_starts, seq_lens - 1),
    )
