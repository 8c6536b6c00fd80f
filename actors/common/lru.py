"""A least-recently-used cache with a size limit in bytes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable


class LRUCache[Key: Hashable, Value]:
    """`get_size` returns a value's size in bytes, which must not change while the value is cached."""

    def __init__(self, max_bytes: int, get_size: Callable[[Value], int]) -> None:
        self._max_bytes = max_bytes
        self._get_size = get_size
        self._entries: OrderedDict[Key, Value] = OrderedDict()  # least recently used first
        self._num_bytes = 0

    def get(self, key: Key) -> Value | None:
        """Return the value of `key` and mark it as the most recently used, or return None on a miss."""
        value = self._entries.get(key)
        if value is not None:
            self._entries.move_to_end(key)
        return value

    def put(self, key: Key, value: Value) -> None:
        """Store `value` and evict entries until the cache fits `max_bytes`. A value above that limit is ignored."""
        size = self._get_size(value)
        if size > self._max_bytes:
            return
        self.discard(key)
        self._entries[key] = value
        self._num_bytes += size
        while self._num_bytes > self._max_bytes:
            self.discard(next(iter(self._entries)))

    def discard(self, key: Key) -> None:
        if key in self._entries:
            self._num_bytes -= self._get_size(self._entries.pop(key))
