"""Counts the open requests of an ingress replica, and rejects new ones while the server shuts down."""

import asyncio
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from actors.errors import SHUTDOWN_MESSAGE, make_unavailable_error
from serve_app.api.asgi import HttpConnection

_POLL_INTERVAL_S = 0.05


class DrainState:
    def __init__(self) -> None:
        self.is_draining = False
        self.num_open_requests = 0

    async def drain_requests(self, timeout_s: float) -> None:
        """Reject new requests, and wait at most `timeout_s` for the open ones."""
        self.is_draining = True
        deadline = time.monotonic() + timeout_s
        while self.num_open_requests and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL_S)


class DrainMiddleware:
    """Applies only to POST requests, so that `/metrics` is available during a drain."""

    def __init__(self, app: ASGIApp, state: DrainState) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        if self._state.is_draining:
            await HttpConnection(scope, receive, send).send_error(make_unavailable_error(SHUTDOWN_MESSAGE))
            return
        self._state.num_open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._state.num_open_requests -= 1
