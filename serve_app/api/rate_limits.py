"""Applies an API key's limits to a request, with OpenAI's rate-limit errors and headers."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from actors.common.rate_limiter import LimitDecision, RateLimiter, Reservation
from actors.errors import RequestError
from serve_app.api.request_record import RequestRecord

RATE_LIMIT_HEADERS = tuple(
    f"x-ratelimit-{field}-{unit}" for unit in ("requests", "tokens") for field in ("limit", "remaining", "reset")
)


class RateLimiterClient(Protocol):
    replica_id: str

    async def acquire(self, reservation: Reservation) -> LimitDecision: ...

    async def release(self, reservation: Reservation, num_used_tokens: int) -> None: ...


class LocalRateLimiterClient:
    """The `RateLimiterClient` of a server that has one ingress replica."""

    replica_id = ""

    def __init__(self) -> None:
        self._limiter = RateLimiter()

    async def acquire(self, reservation: Reservation) -> LimitDecision:
        return self._limiter.acquire(reservation)

    async def release(self, reservation: Reservation, num_used_tokens: int) -> None:
        self._limiter.release(reservation, num_used_tokens)


@asynccontextmanager
async def charge_request(
    limiter: RateLimiterClient, record: RequestRecord, num_prompt_tokens: int
) -> AsyncIterator[None]:
    """Raise a 429 error if the key is over a limit. Otherwise charge it for the prompt and for `record`'s output.

    A request that fails before its first output is charged no tokens. One that its client cancels is charged.
    """
    reservation = None
    if record.key_limits:
        reservation = Reservation(
            record.request_id, limiter.replica_id, record.key_name, record.key_limits, num_prompt_tokens
        )
    has_failed = False
    try:
        if reservation:
            await _acquire_quota(limiter, reservation, record)
        record.num_prompt_tokens = num_prompt_tokens
        yield
        has_failed = record.status >= 400  # a stream that ended with an error event
    except Exception:
        has_failed = True
        raise
    finally:
        if has_failed and not record.num_output_tokens:
            record.num_prompt_tokens = 0
        if reservation:  # also if `acquire` was cancelled, as the actor may have admitted the request
            await limiter.release(reservation, record.num_prompt_tokens + record.num_output_tokens)


async def _acquire_quota(limiter: RateLimiterClient, reservation: Reservation, record: RequestRecord) -> None:
    decision = await limiter.acquire(reservation)
    for unit, state in ((b"requests", decision.requests), (b"tokens", decision.tokens)):
        if state:
            record.response_headers += [
                (b"x-ratelimit-limit-" + unit, b"%d" % state.limit),
                (b"x-ratelimit-remaining-" + unit, b"%d" % state.remaining),
                (b"x-ratelimit-reset-" + unit, format_duration(state.reset_s).encode()),
            ]
    if decision.exceeded_limit is None:
        return
    tokens_per_minute = reservation.limits.tokens_per_minute
    if tokens_per_minute and reservation.num_tokens > tokens_per_minute:
        message = (
            f"The prompt has {reservation.num_tokens} tokens, which exceeds "
            f"tokens_per_minute={tokens_per_minute} of the API key {reservation.key_name!r}."
        )
        raise RequestError(message, 429, code="rate_limit_exceeded", should_retry=False)
    retry_after_s = math.ceil(decision.retry_after_s)
    limit = f"{decision.exceeded_limit}={getattr(reservation.limits, decision.exceeded_limit)}"
    message = f"The API key {reservation.key_name!r} has reached {limit}. Try again in {retry_after_s}s."
    raise RequestError(message, 429, code="rate_limit_exceeded", retry_after=retry_after_s)


def format_duration(duration_s: float) -> str:
    """Format as OpenAI does, in Go's notation: `20ms`, `1.5s` or `6m0s`."""
    duration_ms = math.ceil(duration_s * 1000)
    if 0 < duration_ms < 1000:
        return f"{duration_ms}ms"
    minutes, remainder_ms = divmod(duration_ms, 60_000)
    seconds = f"{remainder_ms / 1000:g}s"
    return f"{minutes}m{seconds}" if minutes else seconds
