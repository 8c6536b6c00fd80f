"""API key authentication. Each key is a tenant."""

import hmac
from collections.abc import Iterable

from starlette.types import ASGIApp, Receive, Scope, Send

from actors.common.api_keys import ApiKey, hash_api_key
from actors.errors import RequestError
from serve_app.api.asgi import HttpConnection
from serve_app.api.in_process import TRUSTED_CALLER_KEY

_PUBLIC_PATHS = ("/health", "/")


class AuthenticationMiddleware:
    """Sets `scope["tenant"]`, and rejects a request without a valid key before its body is read."""

    def __init__(self, app: ASGIApp, api_keys: Iterable[ApiKey]) -> None:
        self._app = app
        self._keys_by_digest = {api_key.digest: api_key for api_key in api_keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["tenant"] = ""
        if self._keys_by_digest and scope["type"] == "http" and not scope.get(TRUSTED_CALLER_KEY):
            connection = HttpConnection(scope, receive, send)
            scope["tenant"] = self._find_tenant(connection)
            if api_key := self._keys_by_digest.get(scope["tenant"]):
                connection.record.key_name = api_key.name
                connection.record.key_limits = api_key.limits
            elif connection.path not in _PUBLIC_PATHS:
                message = "The API key is missing or invalid. Send it as `Authorization: Bearer KEY` or in `x-api-key`."
                error = RequestError(message, 401, code="invalid_api_key")
                await connection.send_error(error, [(b"www-authenticate", b"Bearer")])
                return
        await self._app(scope, receive, send)

    def _find_tenant(self, connection: HttpConnection) -> str:
        """Return the digest of the matching key, or an empty string. All keys are compared, in constant time."""
        scheme, _, credentials = connection.get_header(b"authorization").partition(" ")
        bearer_token = credentials if scheme.lower() == "bearer" else ""
        tenant = ""
        for provided_key in (connection.get_header(b"x-api-key"), bearer_token):
            provided_digest = hash_api_key(provided_key.encode("latin-1").strip())
            for digest in self._keys_by_digest:
                if hmac.compare_digest(provided_digest, digest):
                    tenant = digest
        return tenant
