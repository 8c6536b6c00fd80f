"""An ingress replica's connection to the deployment that stores responses."""

import asyncio
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from actors.common.ray_compat import run_router_in_current_loop
from actors.errors import RequestError
from actors.stored_responses import StoredItem, StoredResponse
from serve_app.dispatch.engine_handle import call_remote_method

CALL_TIMEOUT_S = 10


class RemoteResponseStorage:
    """Implements `ResponseStorage`. While Serve replaces a failed replica, calls wait for up to `CALL_TIMEOUT_S`."""

    def __init__(self, handle: DeploymentHandle) -> None:
        run_router_in_current_loop(handle)
        self._handle = handle

    async def put_response(self, tenant: str, response_id: str, response: StoredResponse) -> bool:
        return await self._call_storage("put_response", tenant, response_id, response)

    async def get_response(self, tenant: str, response_id: str) -> StoredResponse | None:
        return await self._call_storage("get_response", tenant, response_id)

    async def get_items(self, tenant: str, item_ids: list[str]) -> list[StoredItem | None]:
        return await self._call_storage("get_items", tenant, item_ids)

    async def delete_response(self, tenant: str, response_id: str) -> bool:
        return await self._call_storage("delete_response", tenant, response_id)

    async def _call_storage(self, method_name: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                return await call_remote_method(getattr(self._handle, method_name), *arguments)
        except (RayError, RayServeException, TimeoutError):
            raise RequestError("Stored responses are temporarily unavailable.", 503, retry_after=1) from None
