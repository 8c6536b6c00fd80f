"""The token buckets and the concurrency count, on a fake clock."""

import random

import pytest

from actors.common.api_keys import KeyLimits
from actors.common.rate_limiter import RateLimiter, Reservation


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


def make_reservation(request_id, num_tokens=1, replica_id="replica", **limits):
    return Reservation(str(request_id), replica_id, "alice", KeyLimits(**limits), num_tokens)


def test_acquire_succeeds_after_retry_delay():
    clock = FakeClock()
    limiter = RateLimiter(clock)
    decisions = [limiter.acquire(make_reservation(index, requests_per_minute=2)) for index in range(3)]
    assert [decision.exceeded_limit for decision in decisions] == [None, None, "requests_per_minute"]
    assert [decision.requests for decision in decisions] == [(2, 1, 30), (2, 0, 60), (2, 0, 60)]
    clock.now += decisions[-1].retry_after_s
    assert limiter.acquire(make_reservation(3, requests_per_minute=2)).exceeded_limit is None


def test_release_charges_output_tokens_as_overdraft():
    limiter = RateLimiter(FakeClock())
    reservation = make_reservation(0, num_tokens=10, tokens_per_minute=60)
    assert limiter.acquire(reservation).tokens.remaining == 50
    for _ in range(2):
        limiter.release(reservation, num_used_tokens=100)
    assert limiter.acquire(make_reservation(1, num_tokens=10, tokens_per_minute=60)).retry_after_s == 50


def test_release_orphans_frees_only_dead_replicas_requests():
    limiter = RateLimiter(FakeClock())
    for replica_id in ("live", "dead"):
        limiter.acquire(make_reservation(replica_id, replica_id=replica_id, max_concurrent_requests=2))
    limiter.release_orphans({"live"})
    decisions = [limiter.acquire(make_reservation(index, max_concurrent_requests=2)) for index in range(2)]
    assert [decision.exceeded_limit for decision in decisions] == [None, "max_concurrent_requests"]


@pytest.mark.parametrize("seed", range(5))
def test_admitted_tokens_follow_limit_under_overload(seed):
    rng = random.Random(seed)
    clock = FakeClock()
    limiter = RateLimiter(clock)
    total_tokens = 0
    for index in range(2000):
        clock.now += rng.random()
        reservation = make_reservation(index, rng.randint(1, 50), tokens_per_minute=600)
        if limiter.acquire(reservation).exceeded_limit is None:
            num_used_tokens = reservation.num_tokens + rng.randint(0, 100)
            limiter.release(reservation, num_used_tokens)
            total_tokens += num_used_tokens
    assert total_tokens == pytest.approx(600 + 10 * clock.now, abs=100)
