"""The cache of finished responses to deterministic requests, shared by all ingress replicas."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

import ray
import zmq
from msgspec import msgpack

from actors.common.ipc import SocketEndpoint, bind_router_socket
from actors.common.lru import LRUCache
from actors.protocol.response_cache import CacheLookup, CacheStore
from actors.settings import CacheSettings

ENTRY_OVERHEAD_BYTES = 300  # the key and the Python objects of one entry
MAX_IN_FLIGHT_ENTRIES = 65536


class _CacheEntry(NamedTuple):
    response: bytes
    expiry_time: float


def _get_entry_size(entry: _CacheEntry) -> int:
    return len(entry.response) + ENTRY_OVERHEAD_BYTES


class ResponseStore:
    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._entries: LRUCache[bytes, _CacheEntry] = LRUCache(settings.max_bytes, _get_entry_size)
        # The ingress replica that is generating each missing response. A stale owner only delays a requester briefly.
        self._in_flight_owners: OrderedDict[bytes, SocketEndpoint] = OrderedDict()

    def look_up(self, key: bytes, requester: SocketEndpoint) -> bytes | SocketEndpoint | None:
        """Return the cached response, or else the endpoint of another replica that is generating it.

        If there is neither, return None and record `requester` as the owner of `key`.
        """
        if entry := self._entries.get(key):
            if time.monotonic() < entry.expiry_time:
                return entry.response
            self._entries.discard(key)
        owner = self._in_flight_owners.setdefault(key, requester)
        if len(self._in_flight_owners) > MAX_IN_FLIGHT_ENTRIES:
            self._in_flight_owners.popitem(last=False)
        return None if owner == requester else owner

    def complete_entry(self, key: bytes, response: bytes | None) -> None:
        """Release the ownership of `key`, and store `response` unless it is None."""
        self._in_flight_owners.pop(key, None)
        if response is not None:
            self._entries.put(key, _CacheEntry(response, time.monotonic() + self._settings.ttl_s))


class ResponseCache:
    """The Ray actor. It serves requests in order over ZeroMQ, as a Ray call would add milliseconds to every miss."""

    def __init__(self, settings: CacheSettings) -> None:
        socket, self._endpoint = bind_router_socket(zmq.Context.instance(), ray.util.get_node_ip_address())
        threading.Thread(target=_serve_requests, args=(socket, ResponseStore(settings)), daemon=True).start()

    def get_endpoint(self) -> SocketEndpoint:
        return self._endpoint


def _serve_requests(socket: zmq.Socket, store: ResponseStore) -> None:
    decoder = msgpack.Decoder(CacheLookup | CacheStore)
    while True:
        peer_id, payload = socket.recv_multipart()
        result = None
        match decoder.decode(payload):
            case CacheLookup(key, requester):
                result = store.look_up(key, requester)
            case CacheStore(key, response):
                store.complete_entry(key, response)
        socket.send_multipart([peer_id, msgpack.encode(result)])
