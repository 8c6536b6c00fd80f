"""An ingress replica's handle to one model's Engine deployment."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from actors.common.logging import logger
from actors.common.ray_compat import DeploymentDetails
from actors.errors import RequestError, make_unavailable_error
from actors.protocol.engine import AttemptResult, RequestAttempt, RetryableFailure
from actors.protocol.lease import LeaseEvent
from actors.protocol.request import ModelInfo
from actors.settings import ModelSettings
from serve_app.dispatch.failover import RETRY_INTERVAL_S
from serve_app.dispatch.lease_client import LeaseClient, LeaseUnavailableError
from serve_app.engine_client import READY_STATUS, ModelState, ModelStatus

PROBE_TIMEOUT_S = 2


class EngineHandle:
    """Implements `EngineReplicas` over a Serve handle, and derives the model's status from the deployment's."""

    def __init__(self, handle: DeploymentHandle, settings: ModelSettings, timeout_s: float) -> None:
        self.deployment_name = handle.deployment_name
        self.has_replicas = False
        self.on_scale_up: Callable[[], None] = lambda: None
        self.status = ModelStatus(ModelState.LOADING, f"{settings.name} is loading.")
        self.settings = settings
        self._handle = handle
        self._timeout_s = timeout_s
        self._model_info: ModelInfo | None = None
        self._is_model_info_provisional = False  # it is from a replica of another version, whose limits may differ
        self._running_replica_ids: set[str] = set()
        self._leases = LeaseClient(self._stream_lease_events)

    def update_status(self, details: DeploymentDetails, load_error: str | None = None) -> None:
        if self._is_model_info_provisional:
            self._model_info = None
        previous_ids = self._running_replica_ids
        self._running_replica_ids = {replica.replica_id for replica in details.replicas if replica.state == "RUNNING"}
        # A redeploy is not a scale-up: it adds no capacity, and its new replicas may have different weights.
        has_stopping_replica = any(replica.state == "STOPPING" for replica in details.replicas)
        is_redeploying = details.status == "UPDATING" or has_stopping_replica
        if previous_ids and previous_ids < self._running_replica_ids and not is_redeploying:
            self.on_scale_up()
        self.has_replicas = bool(self._running_replica_ids)
        deploy_failed = details.status == "DEPLOY_FAILED"
        if self.has_replicas or (self.settings.min_replicas == 0 and not deploy_failed):
            self.status = READY_STATUS
        else:
            state = ModelState.FAILED if deploy_failed or load_error else ModelState.LOADING
            cause = load_error or details.message.strip() or "It is loading."
            self.status = ModelStatus(state, f"{self.settings.name} is not ready. {cause}")

    async def get_model_info(self) -> ModelInfo:
        """Return the cached model info. The first call starts a replica if the model is scaled to zero."""
        model_info = self._model_info
        if model_info is None:
            try:
                model_info = await asyncio.wait_for(self._wait_for_model_info(), self._timeout_s)
            except (RayError, RayServeException, TimeoutError):
                raise self._make_unavailable_error(f"{self.settings.name} is not ready.") from None
        return model_info

    async def probe_replica(self) -> bool | None:
        """Return whether one replica is compatible with `settings`, or None if none answers. Cache its model info."""
        with suppress(RayError, RayServeException, TimeoutError):
            return await asyncio.wait_for(self._fetch_model_info(), PROBE_TIMEOUT_S) is not None
        return None

    async def run_attempt(self, attempt: RequestAttempt) -> AttemptResult:
        try:
            result = await self._send_attempt(attempt)
        except BackPressureError:
            return RetryableFailure(None, "queue_full")
        except DeploymentUnavailableError:
            return self._make_unavailable_error(f"{self.settings.name} has failed.")
        except (RayError, RayServeException) as error:
            logger.warning("The engine call for request %s raised %s", attempt.request.request_id, type(error).__name__)
            return RetryableFailure(None, "replica_failed")
        if isinstance(result, RetryableFailure) and result.reason == "fingerprint_mismatch":
            # The weights may have been overwritten in place. If a redeploy has replaced them, no replica will be
            # compatible again, so the cached info stays and requests fail without waiting for one.
            await self.probe_replica()
        return result

    async def _send_attempt(self, attempt: RequestAttempt) -> AttemptResult:
        """A lease bypasses Serve's router, so it is used only if the router would have no replica to select."""
        if self.settings.max_replicas == 1 and not attempt.excluded_replica_ids:
            with suppress(LeaseUnavailableError):
                return await self._leases.run_attempt(attempt)
        return await call_remote_method(self._handle.generate, attempt)

    async def _stream_lease_events(self) -> AsyncGenerator[LeaseEvent]:
        """End without an error if the call fails, which `LeaseClient` treats as a failure of the replica."""
        response: Any = self._handle.options(method_name="hold_lease", stream=True).remote()
        try:
            with suppress(RayError, RayServeException):
                async for event in response:
                    yield event
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def _wait_for_model_info(self) -> ModelInfo:
        while (model_info := await self._fetch_model_info()) is None:
            await asyncio.sleep(RETRY_INTERVAL_S)
        return model_info

    async def _fetch_model_info(self) -> ModelInfo | None:
        """Return None if an incompatible replica responds, which happens during a redeploy."""
        settings, model_info = await call_remote_method(self._handle.describe)
        if not self.settings.is_compatible(settings):
            return None
        self._model_info = model_info
        self._is_model_info_provisional = settings.compute_digest() != self.settings.compute_digest()
        self.status = READY_STATUS
        self.has_replicas = True
        return model_info

    def _make_unavailable_error(self, default_message: str) -> RequestError:
        """Use `default_message` if `status` is ready: it is polled, so it can lag behind a failed call."""
        return make_unavailable_error(default_message if self.status.state is ModelState.READY else self.status.message)


async def call_remote_method(method_handle: DeploymentHandle, *arguments: Any) -> Any:
    """Call a deployment's method, and propagate a cancellation to the replica."""
    response: Any = method_handle.remote(*arguments)
    try:
        return await response
    except asyncio.CancelledError:
        response.cancel()
        raise
