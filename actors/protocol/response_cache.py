"""The messages from an ingress replica to the response cache.

They cannot be defined in the actor's module, because Serve pickles that module by value, which drops struct tags.
"""

from msgspec import Struct

from actors.common.ipc import SocketEndpoint


class CacheLookup(Struct, tag=True):
    key: bytes
    requester: SocketEndpoint


class CacheStore(Struct, tag=True):
    key: bytes
    response: bytes | None  # None releases `key` without storing a response
