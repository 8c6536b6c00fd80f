"""Polling with a timeout."""

import time
from collections.abc import Callable

DEFAULT_TIMEOUT_S = 180
_INITIAL_INTERVAL_S = 0.01
_BACKOFF_FACTOR = 1.5


def wait_until[T](
    condition: Callable[[], T | None], timeout_s: float = DEFAULT_TIMEOUT_S, max_interval_s: float = 0.2
) -> T:
    """Poll `condition` with exponential backoff, and return its first truthy result.

    Raises:
        TimeoutError: `condition` is still falsy after `timeout_s`.
    """
    deadline = time.monotonic() + timeout_s
    interval_s = _INITIAL_INTERVAL_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was not met within timeout_s={timeout_s:g}")
        time.sleep(interval_s)
        interval_s = min(interval_s * _BACKOFF_FACTOR, max_interval_s)
    return result
