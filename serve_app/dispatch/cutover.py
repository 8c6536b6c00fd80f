"""Keeps a new ingress replica out of service while only the old ingress replicas can use a model's engine replicas."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from ray.exceptions import RayError

from actors.common.logging import logger
from actors.common.ray_compat import list_running_deployments
from actors.cutover import clear_cutover_request, is_cutover_requested, request_cutover
from serve_app.dispatch.engine_handle import EngineHandle

POLL_INTERVAL_S = 0.5


class _ModelCutover:
    """Tracks whether a redeploy changes one model incompatibly and, if so, whether its new engine has loaded."""

    def __init__(self, app_name: str, handle: EngineHandle) -> None:
        self.deployment_name = handle.deployment_name
        self.state: Literal["unknown", "unchanged", "loading", "loaded"] = "unknown"
        self._app_name = app_name
        self._handle = handle

    async def update_state(self, is_running: bool) -> None:
        if self.state == "unchanged":
            return
        settings = self._handle.settings
        is_compatible = await self._handle.probe_replica() if is_running else None
        if self.state == "loading":
            if is_compatible or not await asyncio.to_thread(is_cutover_requested, self._app_name, settings):
                self.state = "loaded"
        elif is_compatible:
            self.state = "unchanged"
        elif is_compatible is False:
            logger.info("The previous deployment serves all requests until %s has loaded", settings.name)
            self.state = "loading"
            await asyncio.to_thread(request_cutover, self._app_name, settings)

    async def clear_request(self) -> None:
        if self.state in ("loading", "loaded"):
            await asyncio.to_thread(clear_cutover_request, self._app_name, self._handle.settings)


async def wait_for_cutover(app_name: str, ingress_name: str, engine_handles: Sequence[EngineHandle]) -> None:
    """Wait while another ingress replica and an incompatible engine replica run, until a new engine has loaded.

    The first changed model to load ends the wait, because Serve then stops its old replicas. If the load fails, Serve
    keeps them, and the wait lasts until the next deployment.
    """
    running_names = await asyncio.to_thread(list_running_deployments, app_name)
    # A call to a deployment with no replica would block, or would start a model that is scaled to zero.
    models = [_ModelCutover(app_name, handle) for handle in engine_handles if handle.deployment_name in running_names]
    try:
        while await _needs_old_ingress(models, ingress_name, running_names):
            await asyncio.sleep(POLL_INTERVAL_S)
            with suppress(RayError, KeyError):  # the controller may be restarting
                running_names = await asyncio.to_thread(list_running_deployments, app_name)
    finally:
        for model in models:
            await model.clear_request()


async def _needs_old_ingress(models: list[_ModelCutover], ingress_name: str, running_names: set[str]) -> bool:
    if ingress_name not in running_names:
        return False
    for model in models:
        await model.update_state(is_running=model.deployment_name in running_names)
        if model.state == "loaded":
            return False
    return any(model.state != "unchanged" and model.deployment_name in running_names for model in models)
