"""Bounds the number of sequences at a replica, so that overload is rejected quickly."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from actors.errors import RequestError, make_overloaded_error
from actors.protocol.request import EngineRequest


class AdmissionController:
    def __init__(self, max_num_sequences: int) -> None:
        self._max_num_sequences = max_num_sequences
        self._sequence_counts: Counter[str] = Counter()  # running or waiting, by tenant

    @contextmanager
    def reserve_capacity(self, request: EngineRequest) -> Iterator[None]:
        """Count the sequences of `request` for the duration of the context, or raise `RequestError`.

        A full replica still accepts a request that keeps its tenant within an equal share of `max_num_sequences`, up
        to twice `max_num_sequences` in total.
        """
        limit = self._max_num_sequences
        num_sequences = len(request.sequences)
        if num_sequences > limit:
            raise RequestError(
                f"The request has {num_sequences} sequences (prompts times `n`), and the limit is {limit} "
                "(max_num_seqs plus max_queued_requests).",
                param="n",
            )
        new_total = self._sequence_counts.total() + num_sequences
        tenant_limit = max(1, limit / len(self._sequence_counts.keys() | {request.tenant}))
        is_within_share = self._sequence_counts[request.tenant] + num_sequences <= tenant_limit
        if new_total > (2 * limit if is_within_share else limit):
            raise make_overloaded_error()
        reservation = Counter({request.tenant: num_sequences})
        self._sequence_counts += reservation
        try:
            yield
        finally:
            self._sequence_counts -= reservation
