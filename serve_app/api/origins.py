"""Decides which web pages may call the API, and serves CORS for them."""

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from actors.errors import RequestError
from serve_app.api.asgi import HttpConnection
from serve_app.api.rate_limits import RATE_LIMIT_HEADERS

# The playground sends this header. A page of another origin cannot, as its preflight request would be rejected.
PLAYGROUND_HEADER = b"x-headrace-playground"
_EXPOSED_HEADERS = ("retry-after", "x-cache", "x-request-id", "x-should-retry", *RATE_LIMIT_HEADERS)
# Names under these suffixes cannot be registered in public DNS.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


class OriginMiddleware:
    """Rejects a request whose `Origin` is not allowed. Clients other than browsers send none, and are not affected.

    CORS headers alone would not suffice: a browser sends a `text/plain` POST without a preflight request.
    """

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str] | None, has_api_keys: bool) -> None:
        """`allowed_origins=None` allows loopback origins."""
        self._app = app
        self._allowed_origins = allowed_origins
        self._has_api_keys = has_api_keys
        # Only requests from allowed origins reach this middleware, so it may reflect any origin.
        self._cors_app = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=_EXPOSED_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not any(name == b"origin" for name, _ in scope["headers"]):
            await self._app(scope, receive, send)
            return
        connection = HttpConnection(scope, receive, send)
        origin = connection.get_header(b"origin").lower()
        if self._is_allowed(origin):
            await self._cors_app(scope, receive, send)
            return
        # A page that uses DNS rebinding is same-origin for the browser, but it has no API key.
        if _is_same_origin(origin, connection) and (self._has_api_keys or _is_safe_from_dns_rebinding(origin)):
            await self._app(scope, receive, send)
            return
        if self._has_api_keys and _is_application_origin(origin):
            await self._app(scope, receive, send)
            return
        message = f"The origin {origin[:200]!r} is not allowed. Add it to the server's `allowed_origins` setting."
        await connection.send_error(RequestError(message, 403, code="origin_not_allowed"))

    def _is_allowed(self, origin: str) -> bool:
        if self._allowed_origins is None:
            return _is_loopback(_parse_hostname(origin))
        return "*" in self._allowed_origins or origin in self._allowed_origins


def _is_same_origin(origin: str, connection: HttpConnection) -> bool:
    """A reverse proxy may rewrite `Host`, so two headers that a cross-origin page cannot send count too."""
    if not _parse_hostname(origin):
        return False
    if connection.get_header(PLAYGROUND_HEADER) or connection.get_header(b"sec-fetch-site") == "same-origin":
        return True
    return urlsplit(origin).netloc == connection.get_header(b"host").lower()


def _is_application_origin(origin: str) -> bool:
    """Return whether `origin` has a scheme that no web page has, such as `chrome-extension` or a desktop app's."""
    scheme, separator, _ = origin.partition("://")
    return bool(separator) and scheme not in ("http", "https")


def _is_safe_from_dns_rebinding(origin: str) -> bool:
    """Return whether a third party is unable to make `origin` refer to this server by changing a DNS record."""
    hostname = _parse_hostname(origin)
    if origin.startswith("https://"):  # the server has no certificate for a third party's name
        return True
    if _parse_ip_address(hostname) is not None:
        return True
    return "." not in hostname or hostname.endswith(_PRIVATE_SUFFIXES) or hostname == socket.gethostname().lower()


def _is_loopback(hostname: str) -> bool:
    if (address := _parse_ip_address(hostname)) is not None:
        return address.is_loopback
    return hostname == "localhost" or hostname.endswith(".localhost")


def _parse_hostname(origin: str) -> str:
    """Return an empty string for `null` and for a malformed origin."""
    try:
        return urlsplit(origin).hostname or ""
    except ValueError:
        return ""


def _parse_ip_address(hostname: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(hostname)
    except ValueError:
        return None
