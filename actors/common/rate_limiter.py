"""Enforces the limits of API keys. It runs in the ingress replica, or as an actor that several replicas share."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from actors.common.api_keys import KeyLimits

RATE_WINDOW_S = 60

LimitName = Literal["requests_per_minute", "tokens_per_minute", "max_concurrent_requests"]


class BucketState(NamedTuple):
    limit: int
    remaining: int
    reset_s: float  # the time until the bucket is full


class Reservation(NamedTuple):
    request_id: str
    replica_id: str
    key_name: str
    limits: KeyLimits
    num_tokens: int


class LimitDecision(NamedTuple):
    exceeded_limit: LimitName | None
    retry_after_s: float
    requests: BucketState | None
    tokens: BucketState | None


class _TokenBucket:
    """Holds at most `limit`, and refills by `limit` per window. The balance is negative after an overdraft."""

    def __init__(self, limit: int, now: float) -> None:
        self._limit = limit
        self._balance = float(limit)
        self._update_time = now

    def refill(self, now: float) -> None:
        self._balance = min(self._limit, self._balance + (now - self._update_time) * self._limit / RATE_WINDOW_S)
        self._update_time = now

    def withdraw(self, amount: int) -> None:
        self._balance -= amount

    def get_wait_s(self, amount: int) -> float:
        return max(0, amount - self._balance) * RATE_WINDOW_S / self._limit

    def get_state(self) -> BucketState:
        return BucketState(self._limit, max(0, int(self._balance)), self.get_wait_s(self._limit))


@dataclass
class _KeyUsage:
    requests: _TokenBucket | None
    tokens: _TokenBucket | None
    reservations: dict[str, Reservation] = field(default_factory=dict)  # by request id


class RateLimiter:
    def __init__(self, get_time: Callable[[], float] = time.monotonic) -> None:
        self._get_time = get_time
        self._usage_by_key_name: dict[str, _KeyUsage] = {}

    def acquire(self, reservation: Reservation) -> LimitDecision:
        """Admit a request and withdraw its prompt tokens. A rejected request uses no quota."""
        usage = self._get_refilled_usage(reservation)
        wait_times_s: dict[LimitName, float] = {}
        if usage.requests:
            wait_times_s["requests_per_minute"] = usage.requests.get_wait_s(1)
        if usage.tokens:
            wait_times_s["tokens_per_minute"] = usage.tokens.get_wait_s(reservation.num_tokens)
        max_concurrent_requests = reservation.limits.max_concurrent_requests
        if max_concurrent_requests and len(usage.reservations) >= max_concurrent_requests:
            wait_times_s["max_concurrent_requests"] = 1  # the true time is unknown
        retry_after_s = max(wait_times_s.values(), default=0)
        exceeded_limit = max(wait_times_s, key=wait_times_s.__getitem__) if retry_after_s else None
        if exceeded_limit is None:
            usage.reservations[reservation.request_id] = reservation
            if usage.requests:
                usage.requests.withdraw(1)
            if usage.tokens:
                usage.tokens.withdraw(reservation.num_tokens)
        requests = usage.requests.get_state() if usage.requests else None
        tokens = usage.tokens.get_state() if usage.tokens else None
        return LimitDecision(exceeded_limit, retry_after_s, requests, tokens)

    def release(self, reservation: Reservation, num_used_tokens: int) -> None:
        """End a request, and correct its withdrawal to `num_used_tokens`. A request that is not open is ignored."""
        usage = self._get_refilled_usage(reservation)
        if usage.reservations.pop(reservation.request_id, None) and usage.tokens:
            usage.tokens.withdraw(num_used_tokens - reservation.num_tokens)

    def release_orphans(self, running_replica_ids: Collection[str]) -> None:
        """End the requests of ingress replicas that have died."""
        for usage in self._usage_by_key_name.values():
            for reservation in list(usage.reservations.values()):
                if reservation.replica_id not in running_replica_ids:
                    del usage.reservations[reservation.request_id]

    def _get_refilled_usage(self, reservation: Reservation) -> _KeyUsage:
        now = self._get_time()
        usage = self._usage_by_key_name.get(reservation.key_name)
        if usage is None:
            limits = reservation.limits
            requests = _TokenBucket(limits.requests_per_minute, now) if limits.requests_per_minute else None
            tokens = _TokenBucket(limits.tokens_per_minute, now) if limits.tokens_per_minute else None
            usage = _KeyUsage(requests, tokens)
            self._usage_by_key_name[reservation.key_name] = usage
        for bucket in filter(None, (usage.requests, usage.tokens)):
            bucket.refill(now)
        return usage
