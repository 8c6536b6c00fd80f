"""An ingress replica's connection to the response cache actor."""

import asyncio
from contextlib import suppress

import zmq.asyncio
from msgspec import msgpack
from ray import serve
from ray.exceptions import RayError

from actors.common.ipc import SocketEndpoint, connect_dealer_socket
from actors.protocol.response_cache import CacheLookup, CacheStore
from serve_app.dispatch.dispatcher import CacheUnavailableError

CACHE_ACTOR_NAME = "ResponseCache"
REQUEST_TIMEOUT_S = 0.25
CONNECT_TIMEOUT_S = 1
RECONNECT_INTERVAL_S = 1

_decode_lookup_result = msgpack.Decoder(bytes | SocketEndpoint | None).decode


class ResponseCacheClient:
    """Implements `CacheClient`. Requests bypass an unavailable cache until Serve has replaced the actor."""

    def __init__(self, local_endpoint: SocketEndpoint) -> None:
        self._local_endpoint = local_endpoint  # where other ingress replicas can subscribe to this one's generations
        self._socket: zmq.asyncio.Socket | None = None

    async def run_reconnect_loop(self) -> None:
        while True:
            if self._socket is None:
                with suppress(RayError, ValueError, TimeoutError):
                    actor = await asyncio.to_thread(serve.get_deployment_actor, CACHE_ACTOR_NAME)
                    cache_endpoint = await asyncio.wait_for(actor.get_endpoint.remote(), CONNECT_TIMEOUT_S)
                    self._socket = connect_dealer_socket(zmq.asyncio.Context.instance(), cache_endpoint)
            await asyncio.sleep(RECONNECT_INTERVAL_S)

    async def look_up_entry(self, cache_key: bytes) -> bytes | SocketEndpoint | None:
        return _decode_lookup_result(await self._send_request(CacheLookup(cache_key, self._local_endpoint)))

    async def complete_entry(self, cache_key: bytes, encoded_outputs: bytes | None) -> None:
        with suppress(CacheUnavailableError):
            await self._send_request(CacheStore(cache_key, encoded_outputs))

    async def _send_request(self, request: CacheLookup | CacheStore) -> bytes:
        """Return the cache's response. Responses arrive in request order, so a timeout closes the connection."""
        socket = self._socket
        if socket is None:
            raise CacheUnavailableError
        socket.send(msgpack.encode(request))
        response = asyncio.ensure_future(socket.recv())
        await asyncio.wait([response], timeout=REQUEST_TIMEOUT_S)
        if response.done() and not response.cancelled():
            return response.result()
        if self._socket is socket:
            self._socket = None
            socket.close()  # also cancels the other pending `recv` calls
        raise CacheUnavailableError
