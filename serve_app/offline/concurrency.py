"""Runs many requests with bounded concurrency and a progress bar."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar

    def __init__(self, total: int, initial: int = 0, disable: bool = False) -> None:
        self._num_output_tokens = 0
        self._start_time = time.monotonic()
        super().__init__(
            total=total, initial=initial, disable=disable, desc="Processed", unit="req", smoothing=0, miniters=1
        )

    def record_requests(self, num_requests: int, num_output_tokens: int = 0) -> None:
        self._num_output_tokens += num_output_tokens
        if self._num_output_tokens:
            tokens_per_s = self._num_output_tokens / (time.monotonic() - self._start_time)
            self.set_postfix_str(f"{tokens_per_s:.0f} output tokens/s", refresh=False)
        self.update(num_requests)


ProgressBar.set_lock(threading.RLock())  # the default lock is a semaphore, which starts a resource tracker process


async def run_concurrently[Item](
    function: Callable[[Item], Awaitable[None]], items: Iterable[Item], max_concurrency: int
) -> None:
    """Start `function` on each of `items`, in order. The first exception cancels the other calls, and is raised."""
    iterator = iter(items)

    async def run_worker() -> None:
        for item in iterator:
            await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(max_concurrency):
                group.create_task(run_worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def run_in_thread[Result](loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run `coroutine` on `loop`, and leave no thread behind. Ctrl-C cancels it.

    The calling thread may already run a loop, as a notebook's does, and `asyncio.run` would replace its SIGINT handler.
    """
    with ThreadPoolExecutor() as default_executor, ThreadPoolExecutor(1, "headrace") as loop_executor:
        loop.set_default_executor(default_executor)
        task = loop.create_task(coroutine)
        try:
            return loop_executor.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
