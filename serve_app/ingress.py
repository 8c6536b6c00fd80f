"""The Ingress deployment, which connects the HTTP routes to the engines, the caches and the grammar compilers."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from actors.common.background_tasks import check_background_tasks
from actors.common.logging import configure_logging
from actors.common.ray_compat import (
    DeploymentDetails,
    get_deployment_details,
    list_running_deployments,
    run_router_in_current_loop,
)
from actors.errors import SHUTDOWN_MESSAGE, make_unavailable_error
from actors.grammar.pool import GrammarPool
from actors.load_errors import get_load_error
from actors.metrics.aggregator import MetricsReporter
from actors.metrics.definitions import IngressMetrics
from actors.process import set_gc_threshold
from actors.settings import Settings
from serve_app.dispatch.cache_client import ResponseCacheClient
from serve_app.dispatch.coalescing import RequestCoalescer
from serve_app.dispatch.cutover import wait_for_cutover
from serve_app.dispatch.dispatcher import Dispatcher
from serve_app.dispatch.engine_handle import EngineHandle
from serve_app.dispatch.failover import FailoverRunner
from serve_app.dispatch.output_receiver import OutputReceiver
from serve_app.dispatch.rate_limiter_client import SharedRateLimiterClient, needs_shared_rate_limiter
from serve_app.dispatch.remote_engine_client import RemoteEngineClient
from serve_app.dispatch.storage_client import RemoteResponseStorage
from serve_app.engine_client import ModelState
from serve_app.handle_methods import HandleMethods

if TYPE_CHECKING:
    from serve_app.processing.served_model import ServedModel

STATUS_POLL_INTERVAL_S = 2
# Serve kills a replica at its shutdown timeout. That is this much longer than `drain_timeout_s`, so that open streams
# end with an error event first.
DRAIN_MARGIN_S = 3 * STATUS_POLL_INTERVAL_S
SHUTDOWN_ERROR_TIMEOUT_S = 2  # for open requests to send their error after a drain has timed out
FAIL_REQUESTS_INTERVAL_S = 0.1  # `_fail_all_requests` repeats, because a request may not have been dispatched yet
TRACE_FLUSH_TIMEOUT_S = 2


@serve.ingress()
class Ingress(HandleMethods):
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, handles: dict[str, DeploymentHandle], storage_handle: DeploymentHandle | None
    ) -> None:
        configure_logging()
        set_gc_threshold()
        self._settings = settings
        self._context = serve.get_replica_context()
        self._metrics_reporter = MetricsReporter(self._context.app_name, self._context.replica_id.unique_id)
        receiver = OutputReceiver(ray.util.get_node_ip_address())
        grammar_pool = GrammarPool(settings)
        coalescer = RequestCoalescer(receiver)
        cache = ResponseCacheClient(receiver.endpoint) if settings.response_cache.enabled else None
        self._storage = RemoteResponseStorage(storage_handle) if storage_handle else None
        self._rate_limiter = None
        if needs_shared_rate_limiter(settings):
            self._rate_limiter = SharedRateLimiterClient(self._context.replica_id.unique_id)

        self._engine_clients: dict[str, RemoteEngineClient] = {}
        for model in settings.models:
            run_router_in_current_loop(handles[model.name])
            engine_handle = EngineHandle(handles[model.name], model, settings.engine_wait_s)
            metrics = IngressMetrics(self._metrics_reporter.create_registry(), model.name)
            metrics.model_ready.set_function(partial(_get_readiness, engine_handle))
            failover = FailoverRunner(engine_handle, receiver, settings, metrics)
            dispatcher = Dispatcher(failover, coalescer, cache, metrics)
            self._engine_clients[model.name] = RemoteEngineClient(
                model.name, engine_handle, dispatcher, grammar_pool, metrics
            )

        self._drain_started = asyncio.Event()
        self._tasks = [
            asyncio.create_task(receiver.run_receive_loop(coalescer.handle_peer_request), name="receive outputs"),
            asyncio.create_task(self._metrics_reporter.run_push_loop(), name="push metrics"),
            asyncio.create_task(self._poll_status(), name="poll status"),
            asyncio.create_task(self._enforce_drain_timeout(), name="enforce drain timeout"),
        ]
        if cache:
            self._tasks.append(asyncio.create_task(cache.run_reconnect_loop(), name="connect to response cache"))

        # Skip models that can scale to zero, as the call would start a replica.
        always_on_clients = [self._engine_clients[model.name] for model in settings.models if model.min_replicas]
        self._model_info_prefetch = asyncio.gather(
            *(client.get_model_info() for client in always_on_clients), return_exceptions=True
        )

    def __serve_build_asgi_app__(self) -> Starlette:
        # Imported lazily: it loads transformers, which would add a second to `build_app`.
        from serve_app.api.routes import build_api

        self._api = build_api(
            self._settings,
            dict(self._engine_clients),
            self._render_metrics,
            metrics_registry=self._metrics_reporter.create_registry(),
            rate_limiter=self._rate_limiter,
            response_storage=self._storage,
            on_startup=self._wait_until_ready,
        )
        return self._api

    async def _wait_until_ready(self, models: "list[ServedModel]") -> None:
        """Delay the end of start-up if another replica can serve meanwhile, because Serve then stops that one."""
        app_name = self._context.app_name
        ingress_name = self._context.deployment
        if ingress_name in await asyncio.to_thread(list_running_deployments, app_name):
            engine_handles = [client.engine_handle for client in self._engine_clients.values()]
            await asyncio.gather(
                wait_for_cutover(app_name, ingress_name, engine_handles),
                *(model.wait_for_tokenizer() for model in models),
            )

    async def check_health(self) -> None:
        check_background_tasks(self._tasks)

    async def drain_requests(self, timeout_s: float) -> None:
        """Reject new requests, and end those that are still open after `timeout_s` with an error."""
        drain_state = self._api.state.drain
        await drain_state.drain_requests(timeout_s)
        deadline = time.monotonic() + SHUTDOWN_ERROR_TIMEOUT_S
        while drain_state.num_open_requests and time.monotonic() < deadline:
            self._fail_all_requests()
            await drain_state.drain_requests(timeout_s=FAIL_REQUESTS_INTERVAL_S)
        if tracer := self._api.state.tracer:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(tracer.flush_spans), TRACE_FLUSH_TIMEOUT_S)

    def _fail_all_requests(self) -> None:
        for client in self._engine_clients.values():
            client.dispatcher.fail_all_requests(SHUTDOWN_MESSAGE)

    async def _render_metrics(self) -> bytes:
        text = await self._metrics_reporter.render_metrics()
        if text is None:
            raise make_unavailable_error("The metrics aggregator is temporarily unavailable.")
        return text

    async def _poll_status(self) -> None:
        """Detect the start of this replica's drain, and update each model's status."""
        while True:
            with suppress(RayError, KeyError):  # serving continues while the Serve controller is unavailable
                deployments = await asyncio.to_thread(get_deployment_details, self._context.app_name)
                ingress = deployments[self._context.deployment]
                if self._is_replica_stopping(ingress):
                    self._drain_started.set()
                await self._update_model_statuses(deployments)
                if self._rate_limiter:
                    await self._rate_limiter.release_orphans({replica.replica_id for replica in ingress.replicas})
            await asyncio.sleep(STATUS_POLL_INTERVAL_S)

    async def _enforce_drain_timeout(self) -> None:
        """Fail the open requests before Serve kills this replica, however slow the Serve controller is by then."""
        await self._drain_started.wait()
        await asyncio.sleep(self._settings.drain_timeout_s)
        while True:
            self._fail_all_requests()
            await asyncio.sleep(FAIL_REQUESTS_INTERVAL_S)

    async def _update_model_statuses(self, deployments: dict[str, DeploymentDetails]) -> None:
        for model in self._settings.models:
            engine_handle = self._engine_clients[model.name].engine_handle
            details = deployments.get(engine_handle.deployment_name)
            if details:  # absent if a redeploy has removed the model
                load_error = await asyncio.to_thread(get_load_error, self._context.app_name, model)
                engine_handle.update_status(details, load_error)

    def _is_replica_stopping(self, deployment: DeploymentDetails) -> bool:
        """Return whether Serve is draining this replica. Serve has no callback for the start of a drain."""
        replica_id = self._context.replica_id.unique_id
        return any(replica.replica_id == replica_id and replica.state == "STOPPING" for replica in deployment.replicas)


def _get_readiness(engine_handle: EngineHandle) -> float:
    return 1.0 if engine_handle.status.state is ModelState.READY else 0.0
