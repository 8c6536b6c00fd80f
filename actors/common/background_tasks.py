"""The health check for asyncio tasks that must run for the lifetime of a replica."""

import asyncio
from collections.abc import Iterable


def check_background_tasks(tasks: Iterable[asyncio.Task[None]]) -> None:
    """Raise `RuntimeError` if any of `tasks` has exited, with the task's exception as the cause."""
    for task in tasks:
        if task.done():
            raise RuntimeError(f"Background task {task.get_name()!r} exited unexpectedly") from task.exception()
