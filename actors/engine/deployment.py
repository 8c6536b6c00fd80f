"""The Engine deployment: one tensor-parallel group. It supervises its ranks, tracks requests and reports load."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import Any

import ray
import zmq.asyncio
from msgspec import msgpack
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.common.background_tasks import check_background_tasks
from actors.common.ipc import bind_router_socket
from actors.common.logging import configure_logging, logger
from actors.common.placement import get_rank_resources
from actors.cutover import run_requested_cutover
from actors.engine.admission import AdmissionController
from actors.engine.entrypoint import run_step_loop
from actors.engine.lease_server import LeaseServer
from actors.errors import ModelLoadError, RequestError
from actors.load_errors import clear_load_error, record_load_error
from actors.metrics.aggregator import MetricsReporter
from actors.metrics.definitions import EngineMetrics
from actors.protocol.engine import (
    AbortRequest,
    AttemptResult,
    EngineHeartbeat,
    RequestAttempt,
    RetryableFailure,
    SchedulerStats,
)
from actors.protocol.lease import LeaseEvent
from actors.protocol.request import ModelInfo
from actors.settings import ModelSettings
from actors.worker.ray_worker import RankWorker
from actors.worker.startup import load_ranks
from actors.worker.worker import RunnerSpec, WorkerPlacement


class Engine:
    async def __init__(self, settings: ModelSettings, runner: RunnerSpec, num_cpu_ranks: int) -> None:  # type: ignore[misc]
        configure_logging()
        context = serve.get_replica_context()
        self._settings = settings
        self._replica_id = context.replica_id.unique_id
        self._admission = AdmissionController(settings.max_num_seqs + settings.max_queued_requests)
        self._completions: dict[int, asyncio.Future[RetryableFailure | None]] = {}
        self._scheduler_stats = SchedulerStats()
        self._error_message = ""  # set once the replica is unhealthy
        host = ray.util.get_node_ip_address()
        self._socket, endpoint = bind_router_socket(zmq.asyncio.Context.instance(), host)
        self._leases = LeaseServer(host, self.generate)
        metrics_reporter = MetricsReporter(context.app_name, self._replica_id)
        self._metrics = EngineMetrics(metrics_reporter.create_registry(), settings.name)
        self._workers = [self._start_rank(rank) for rank in range(settings.tensor_parallel_size)]
        clear_load_error(context.app_name, settings)
        try:
            placements = await asyncio.gather(*(worker.get_placement.remote() for worker in self._workers))
            await self._load_model(placements, runner, num_cpu_ranks)
        except (RayError, ModelLoadError) as error:
            cause = (
                error.cause if isinstance(error, RayTaskError) and isinstance(error.cause, ModelLoadError) else error
            )
            self._mark_unhealthy(f"Cannot load {settings.name}: {cause}")
            record_load_error(context.app_name, settings, self._error_message)
            raise ModelLoadError(self._error_message) from None
        step_loop = partial(run_step_loop, settings, endpoint)
        self._tasks = [
            asyncio.create_task(self._watch_rank(worker.run.remote(placements, step_loop)), name=f"watch rank {rank}")
            for rank, worker in enumerate(self._workers)
        ]
        self._rank_zero_identity, _ = await asyncio.wait_for(self._socket.recv_multipart(), settings.step_timeout_s)
        self._tasks.append(asyncio.create_task(self._receive_heartbeats(), name="receive heartbeats"))
        self._tasks.append(asyncio.create_task(self._leases.run_receive_loop(), name="receive leased attempts"))
        self._tasks.append(asyncio.create_task(metrics_reporter.run_push_loop(), name="push metrics"))
        await run_requested_cutover(context.app_name, settings)

    async def describe(self) -> tuple[ModelSettings, ModelInfo]:
        return self._settings, self._model_info

    async def generate(self, attempt: RequestAttempt) -> AttemptResult:
        """Wait until the request ends. Errors are returned, because Serve logs a traceback for each one raised."""
        if self._error_message:
            return RetryableFailure(self._replica_id, "unhealthy")
        if attempt.fingerprint != self._model_info.fingerprint:
            return RetryableFailure(self._replica_id, "fingerprint_mismatch")
        try:
            with self._admission.reserve_capacity(attempt.request):
                completion = asyncio.get_running_loop().create_future()
                self._completions[attempt.attempt_id] = completion
                self._send_message(attempt)
                return await completion
        except RequestError as error:
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                return RetryableFailure(self._replica_id, "queue_full")  # another replica may have capacity
            return error
        finally:
            if self._completions.pop(attempt.attempt_id, None):
                self._send_message(AbortRequest(attempt.attempt_id))

    async def hold_lease(self) -> AsyncIterator[LeaseEvent]:
        async with aclosing(self._leases.hold_lease()) as events:
            async for event in events:
                yield event

    async def check_health(self) -> None:
        if self._error_message:
            raise RuntimeError(self._error_message)
        check_background_tasks(self._tasks)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._scheduler_stats
        return {"running": stats.num_running, "waiting": stats.num_waiting, "kv_usage": stats.kv_cache_usage}

    def _start_rank(self, rank: int) -> Any:
        resources = get_rank_resources(self._settings)
        placement_group = ray.util.get_current_placement_group()
        assert placement_group
        strategy = PlacementGroupSchedulingStrategy(placement_group, rank)
        actor = ray.remote(num_cpus=resources["CPU"], num_gpus=resources.get("GPU", 0))(RankWorker)
        return actor.options(scheduling_strategy=strategy).remote(self._settings, rank)

    async def _load_model(self, placements: list[WorkerPlacement], runner: RunnerSpec, num_cpu_ranks: int) -> None:
        capacity, fingerprint = await load_ranks(self._workers, placements, self._settings, runner, num_cpu_ranks)
        kv_cache_tokens = capacity.num_blocks * capacity.block_size
        self._model_info = ModelInfo(capacity.max_model_len, capacity.vocab_size, fingerprint, kv_cache_tokens)

    async def _watch_rank(self, run_call: Awaitable[None]) -> None:
        try:
            await run_call
        except RayError as error:
            self._mark_unhealthy(f"A rank of {self._settings.name} has failed: {error}")

    async def _receive_heartbeats(self) -> None:
        decoder = msgpack.Decoder(EngineHeartbeat)
        timeout_s = self._settings.step_timeout_s
        while await self._socket.poll(timeout_s * 1000):
            _, message = await self._socket.recv_multipart()
            heartbeat = decoder.decode(message)
            self._scheduler_stats = heartbeat.scheduler_stats
            self._metrics.record(heartbeat)
            for attempt_id in heartbeat.finished_attempt_ids:
                self._complete_attempt(attempt_id, None)
        self._mark_unhealthy(f"The step loop of {self._settings.name} has made no progress in {timeout_s:g} s")

    def _mark_unhealthy(self, error_message: str) -> None:
        """Return all requests for failover. Serve replaces the replica once its health checks fail."""
        if self._error_message:
            return
        logger.error("%s", error_message)
        self._error_message = error_message
        self._scheduler_stats = SchedulerStats()
        for attempt_id in list(self._completions):
            self._complete_attempt(attempt_id, RetryableFailure(self._replica_id, "replica_failed"))
        for worker in self._workers:
            ray.kill(worker)

    def _complete_attempt(self, attempt_id: int, result: RetryableFailure | None) -> None:
        completion = self._completions.pop(attempt_id, None)
        if completion is not None and not completion.done():
            completion.set_result(result)

    def _send_message(self, message: RequestAttempt | AbortRequest) -> None:
        self._socket.send_multipart([self._rank_zero_identity, msgpack.encode(message)])  # never blocks: see `ipc.py`
