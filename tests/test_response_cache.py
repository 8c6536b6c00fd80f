import time

from actors.common.ipc import SocketEndpoint
from actors.response_cache import ENTRY_OVERHEAD_BYTES, ResponseStore
from actors.settings import CacheSettings

FIRST_REPLICA = SocketEndpoint("first", b"")
SECOND_REPLICA = SocketEndpoint("second", b"")


def test_response_store_evicts_least_recently_used_entry_at_max_bytes():
    store = ResponseStore(CacheSettings(max_bytes=2 * (ENTRY_OVERHEAD_BYTES + 100)))
    for key in (b"a", b"b"):
        store.complete_entry(key, key * 100)
    store.look_up(b"a", FIRST_REPLICA)
    store.complete_entry(b"c", b"c" * 100)
    store.complete_entry(b"too big", b"d" * 1000)
    results = [store.look_up(key, FIRST_REPLICA) for key in (b"a", b"b", b"c", b"too big")]
    assert results == [b"a" * 100, None, b"c" * 100, None]


def test_response_store_expires_entry_after_ttl(monkeypatch):
    store = ResponseStore(CacheSettings(ttl_s=60))
    now = time.monotonic()
    store.complete_entry(b"a", b"response")
    monkeypatch.setattr(time, "monotonic", lambda: now + 59)
    assert store.look_up(b"a", FIRST_REPLICA) == b"response"
    monkeypatch.setattr(time, "monotonic", lambda: now + 70)
    assert store.look_up(b"a", FIRST_REPLICA) is None


def test_response_store_first_requester_owns_entry_until_completed():
    store = ResponseStore(CacheSettings())
    owners = [store.look_up(b"a", requester) for requester in (FIRST_REPLICA, SECOND_REPLICA, FIRST_REPLICA)]
    assert owners == [None, FIRST_REPLICA, None]
    store.complete_entry(b"a", None)
    owners = [store.look_up(b"a", requester) for requester in (SECOND_REPLICA, FIRST_REPLICA)]
    assert owners == [None, SECOND_REPLICA]
