import random

from actors.common.lru import LRUCache


def test_lru_cache_evicts_least_recently_used_entry():
    cache = LRUCache(4, len)
    cache.put("a", b"11")
    cache.put("b", b"22")
    cache.get("a")
    cache.put("c", b"33")
    assert [cache.get(key) for key in "abc"] == [b"11", None, b"33"]


def test_lru_cache_ignores_oversized_value_and_evicts_nothing():
    cache = LRUCache(4, len)
    cache.put("a", b"11")
    cache.put("b", b"22222")
    assert [cache.get(key) for key in "ab"] == [b"11", None]


def test_lru_cache_matches_reference_under_random_operations():
    rng = random.Random(0)
    cache = LRUCache(20, len)
    expected = {}  # least recently used first
    for _ in range(2000):
        key = rng.randrange(8)
        previous_value = expected.pop(key, None)
        operation = rng.choice(["get", "put", "discard"])
        if operation == "get":
            assert cache.get(key) == previous_value
            if previous_value is not None:
                expected[key] = previous_value
        elif operation == "put":
            expected[key] = rng.randbytes(rng.randrange(12))
            cache.put(key, expected[key])
            while sum(map(len, expected.values())) > 20:
                del expected[next(iter(expected))]
        else:
            cache.discard(key)
