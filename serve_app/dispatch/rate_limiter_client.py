"""An ingress replica's connection to the actor that enforces API key limits across replicas."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError

from actors.common.logging import logger
from actors.common.rate_limiter import LimitDecision, RateLimiter, Reservation
from actors.settings import Settings

RATE_LIMITER_ACTOR_NAME = "RateLimiter"
CALL_TIMEOUT_S = 2
RECONNECT_INTERVAL_S = 5


def needs_shared_rate_limiter(settings: Settings) -> bool:
    return settings.ingress.max_replicas > 1 and any(api_key.limits for api_key in settings.api_keys)


class SharedRateLimiterClient:
    """Implements `RateLimiterClient`. While the actor is unavailable, this replica enforces the limits by itself."""

    def __init__(self, replica_id: str) -> None:
        self.replica_id = replica_id
        self._local_limiter = RateLimiter()
        self._actor: Any = None
        self._reconnect_time = 0.0
        self._actors_by_request_id: dict[str, Any] = {}

    async def acquire(self, reservation: Reservation) -> LimitDecision:
        if actor := await self._get_actor():
            self._actors_by_request_id[reservation.request_id] = actor
            if decision := await self._wait_for_call(actor.acquire.remote(reservation)):
                return decision
        return self._local_limiter.acquire(reservation)

    async def release(self, reservation: Reservation, num_used_tokens: int) -> None:
        """Wait for the actor, so that the client's next request finds the quota free on any replica."""
        self._local_limiter.release(reservation, num_used_tokens)
        if actor := self._actors_by_request_id.pop(reservation.request_id, None):
            await self._wait_for_call(actor.release.remote(reservation, num_used_tokens))

    async def release_orphans(self, running_replica_ids: Collection[str]) -> None:
        if actor := await self._get_actor():
            await self._wait_for_call(actor.release_orphans.remote(running_replica_ids))

    async def _get_actor(self) -> Any:
        if self._actor is None and time.monotonic() >= self._reconnect_time:
            self._reconnect_time = time.monotonic() + RECONNECT_INTERVAL_S
            with suppress(RayError, ValueError):
                self._actor = await asyncio.to_thread(serve.get_deployment_actor, RATE_LIMITER_ACTOR_NAME)
        return self._actor

    async def _wait_for_call(self, call: Any) -> Any:
        """Return None if the call fails."""
        try:
            return await asyncio.wait_for(call, CALL_TIMEOUT_S)
        except (RayError, TimeoutError):
            if self._actor:
                logger.warning("The rate limiter is unavailable, so API key limits apply per ingress replica")
            self._actor = None
            self._reconnect_time = time.monotonic() + RECONNECT_INTERVAL_S
            return None
