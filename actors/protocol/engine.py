"""The messages between an ingress replica, an Engine replica and its engine loop on rank 0."""

from typing import Literal

from msgspec import Struct

from actors.common.ipc import SocketEndpoint
from actors.errors import RequestError
from actors.protocol.request import EngineRequest, SequenceOutput


class RequestAttempt(Struct, tag=True):
    """One attempt to run `request` on one replica.

    A Serve handle call, its own or a lease's, stays open until it finishes, so that Serve observes load and failure.
    """

    attempt_id: int
    request: EngineRequest
    output_endpoint: SocketEndpoint
    fingerprint: str  # of the model for which the request was tokenized
    excluded_replica_ids: list[str] = []  # the replicas that have failed or rejected this request


class AbortRequest(Struct, tag=True):
    attempt_id: int


class FinishSequence(Struct, tag=True):
    """Stops one sequence early, for example because the ingress has matched a stop string."""

    attempt_id: int
    index: int  # into `EngineRequest.sequences`


class EngineOutputs(Struct, tag=True):
    """One step's results for one ingress replica, each paired with its attempt id."""

    outputs: list[tuple[int, SequenceOutput]] = []
    failures: list[tuple[int, RequestError]] = []


class IterationStats(Struct):
    """Counts and observations accumulated since the previous heartbeat."""

    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0
    num_sequence_steps: int = 0
    num_jump_forward_tokens: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_preemptions: int = 0
    queue_times_s: list[float] = []  # one per admitted sequence
    batch_token_counts: list[int] = []  # one per step
    batch_sequence_counts: list[int] = []  # one per step


class SchedulerStats(Struct):
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0


class EngineHeartbeat(Struct):
    """Sent by the engine loop to its Engine replica periodically, and whenever attempts finish.

    A heartbeat timeout means that the loop is unresponsive.
    """

    finished_attempt_ids: list[int]
    scheduler_stats: SchedulerStats
    iteration_stats: IterationStats


class RetryableFailure(Struct):
    """The result of an attempt that the replica did not complete, with no evidence that the request is the cause."""

    replica_id: str | None
    # With `unhealthy`, `queue_full` and `fingerprint_mismatch`, the replica never admitted the request.
    reason: Literal["replica_failed", "rebalanced", "unhealthy", "queue_full", "fingerprint_mismatch"]


AttemptResult = RequestError | RetryableFailure | None  # None is success
