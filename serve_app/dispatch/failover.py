"""Runs a generation on an engine replica, and resumes it on another replica if that one fails."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from actors.common.logging import logger
from actors.errors import RequestError, make_overloaded_error, make_unavailable_error
from actors.metrics.definitions import IngressMetrics
from actors.protocol.engine import AttemptResult, RequestAttempt, RetryableFailure
from actors.protocol.request import EngineRequest
from actors.settings import Settings
from serve_app.dispatch.generation import Generation
from serve_app.dispatch.output_receiver import OutputReceiver, PendingAttempt

RETRY_INTERVAL_S = 0.2
# An attempt's last outputs (over ZeroMQ) and its result (over Ray) can arrive in either order.
COMPLETION_TIMEOUT_S = 10


class EngineReplicas(Protocol):
    """The engine replicas of one model."""

    has_replicas: bool
    on_scale_up: Callable[[], None]  # called when a replica is added to the running ones

    async def run_attempt(self, attempt: RequestAttempt) -> AttemptResult: ...


class FailoverRunner:
    def __init__(
        self, engines: EngineReplicas, receiver: OutputReceiver, settings: Settings, metrics: IngressMetrics
    ) -> None:
        self._engines = engines
        self._receiver = receiver
        self._settings = settings
        self._metrics = metrics
        # By attempt id, in submission order. `_rebalance_queued_attempts` removes the calls that it cancels.
        self._calls: dict[int, asyncio.Future[AttemptResult]] = {}
        engines.on_scale_up = self._rebalance_queued_attempts

    async def run_generation(self, generation: Generation, fingerprint: str) -> None:
        """Retry `generation` until it completes.

        `max_failovers` limits the retries after a replica failure, because the request itself may be the cause.
        """
        loop = asyncio.get_running_loop()
        excluded_replica_ids: list[str] = []
        num_replica_failures = 0
        deadline = loop.time() + self._settings.engine_wait_s
        was_admitted = bool(generation.outputs)  # an admitted request waits for capacity and is never rejected
        num_tokens_at_rejection = None  # set if an unhealthy replica rejected the previous attempt
        while failure := await self._run_attempt(generation, fingerprint, excluded_replica_ids):
            # Serve stops an unhealthy replica, which fails the calls that it has yet to reject. Those never ran.
            hit_stopped_replica = failure.replica_id is None and generation.num_tokens == num_tokens_at_rejection
            num_tokens_at_rejection = generation.num_tokens if failure.reason == "unhealthy" else None
            if failure.reason in ("replica_failed", "rebalanced"):
                deadline = loop.time() + self._settings.engine_wait_s
                was_admitted = True
            if failure.reason == "replica_failed" and not hit_stopped_replica:
                num_replica_failures += 1
                if num_replica_failures > self._settings.max_failovers:
                    generation.fail(self._make_replica_failure_error(num_replica_failures))
                    return
                logger.warning("Request %s is failing over after a replica failure", generation.request.request_id)
                self._metrics.failovers.inc()
            if failure.replica_id and failure.replica_id not in excluded_replica_ids:
                # The router selects an excluded replica again only if all replicas are excluded.
                excluded_replica_ids.append(failure.replica_id)
            elif failure.reason == "queue_full" and not was_admitted:
                generation.fail(make_overloaded_error())
            elif failure.reason == "fingerprint_mismatch":
                generation.fail(
                    make_unavailable_error("The model's weights were replaced while the request was in flight.")
                )
            elif loop.time() > deadline:
                generation.fail(self._make_timeout_error())
            else:
                await asyncio.sleep(RETRY_INTERVAL_S)

    def _rebalance_queued_attempts(self) -> None:
        """Cancel each attempt that has no output yet, in submission order, so that it is routed again."""
        for attempt_id, call in list(self._calls.items()):
            has_output = self._receiver.pending_attempts[attempt_id].engine_identity is not None
            if not has_output and not call.done():
                del self._calls[attempt_id]
                call.cancel()

    async def _run_attempt(
        self, generation: Generation, fingerprint: str, excluded_replica_ids: list[str]
    ) -> RetryableFailure | None:
        """Run the unfinished choices on one replica. Return None if `generation` has completed, or else the failure."""
        if generation.completion.done():
            return None
        choice_indices = sorted(generation.unfinished_indices)
        request = _build_resumed_request(generation, choice_indices)
        attempt = RequestAttempt(
            secrets.randbits(63), request, self._receiver.endpoint, fingerprint, excluded_replica_ids
        )
        generation.on_stop = lambda index, _: self._receiver.finish_sequence(attempt.attempt_id, index)
        call = asyncio.ensure_future(self._engines.run_attempt(attempt))
        self._calls[attempt.attempt_id] = call
        self._receiver.pending_attempts[attempt.attempt_id] = PendingAttempt(
            generation, choice_indices, on_missing_tokens=call.cancel
        )
        try:
            await self._wait_for_attempt(generation, call)
            if generation.completion.done():
                return None
            result = None if call.cancelled() else call.result()
            if isinstance(result, RetryableFailure):
                return result
            was_rebalanced = attempt.attempt_id not in self._calls
            return RetryableFailure(None, "rebalanced" if was_rebalanced else "replica_failed")
        finally:
            del self._receiver.pending_attempts[attempt.attempt_id]
            self._calls.pop(attempt.attempt_id, None)
            generation.on_stop = None
            call.cancel()

    async def _wait_for_attempt(self, generation: Generation, call: asyncio.Future[AttemptResult]) -> None:
        """Wait until `generation` or `call` completes. If it succeeded, also wait for the other one."""
        futures: list[asyncio.Future] = [generation.completion, call]
        timeout_s = self._settings.engine_wait_s
        initial_num_tokens = generation.num_tokens
        while True:
            done, _ = await asyncio.wait(futures, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if done:
                break
            # Serve queues a call indefinitely while the deployment has no replica.
            if generation.num_tokens == initial_num_tokens and not self._engines.has_replicas:
                generation.fail(self._make_timeout_error())
        if generation.is_finished:
            await asyncio.wait([call], timeout=COMPLETION_TIMEOUT_S)  # Serve would count a cancellation as an error
        if generation.completion.done() or call.cancelled():
            return
        result = call.result()
        if isinstance(result, RequestError):
            generation.fail(result)
        elif result is None:
            await asyncio.wait([generation.completion], timeout=COMPLETION_TIMEOUT_S)

    def _make_replica_failure_error(self, num_replica_failures: int) -> RequestError:
        message = (
            "The model's replica failed while running this request, "
            f"and max_failovers={self._settings.max_failovers} allows no further retry."
        )
        # A request that was running during several failures may have caused them, so clients should not resend it.
        return make_unavailable_error(message, should_retry=num_replica_failures == 1)

    def _make_timeout_error(self) -> RequestError:
        return make_unavailable_error(
            f"No replica of the model was ready within engine_wait_s={self._settings.engine_wait_s:g}."
        )


def _build_resumed_request(generation: Generation, choice_indices: list[int]) -> EngineRequest:
    """Return the request for `choice_indices` only, each resuming after the tokens that it has generated."""
    sequences = []
    for index in choice_indices:
        output = generation.outputs.get(index)
        resumed_token_ids = output.token_ids.copy() if output else []
        sequences.append(replace(generation.request.sequences[index], resumed_token_ids=resumed_token_ids))
    return replace(generation.request, sequences=sequences)
