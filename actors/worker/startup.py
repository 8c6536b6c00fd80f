"""Runs the start-up phases of a replica's ranks, and reports a phase that hangs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from actors.common.logging import logger
from actors.errors import ModelLoadError
from actors.protocol.runner import RunnerCapacity
from actors.settings import ModelSettings
from actors.worker.worker import RunnerSpec, WorkerPlacement

JOIN_TIMEOUT_S = 300  # includes importing torch, which is slow on a node with a cold disk cache
PROGRESS_INTERVAL_S = 60


async def load_ranks(
    workers: Sequence[Any],
    placements: list[WorkerPlacement],
    settings: ModelSettings,
    runner_spec: RunnerSpec,
    num_cpu_ranks: int,
) -> tuple[RunnerCapacity, str]:
    """Return rank 0's capacity and the model's fingerprint. `workers` are `RankWorker` actor handles."""
    num_nodes = len({placement.node_id for placement in placements})
    if num_nodes > 1:
        logger.warning("A replica of %s spans %d nodes, so every layer uses the network", settings.name, num_nodes)
    if runner_spec.loads_model:
        await wait_for_ranks(
            (worker.init_distributed.remote(placements) for worker in workers),
            f"joining the process group of {settings.name}",
            JOIN_TIMEOUT_S,
            "check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and set NCCL_DEBUG=INFO for details",
        )
        # A download has no time limit here: the hub client has its own timeout for a stalled transfer.
        await wait_for_ranks((worker.download_weights.remote() for worker in workers), f"downloading {settings.name}")
    results = await wait_for_ranks(
        (worker.load_model.remote(runner_spec, num_cpu_ranks) for worker in workers),
        f"loading {settings.name}",
        settings.load_timeout_s,
        "if the load is slow and not hung, raise load_timeout_s",
    )
    return results[0]


async def wait_for_ranks[T](
    calls: Iterable[Awaitable[T]], operation: str, timeout_s: float = math.inf, hint: str = ""
) -> list[T]:
    """Return the results of `calls`, one per rank. Raise the first error at once, or ModelLoadError on a timeout."""
    futures = [asyncio.ensure_future(call) for call in calls]
    start_time = time.monotonic()
    elapsed_s = 0.0
    try:
        while True:
            wait_s = min(PROGRESS_INTERVAL_S, timeout_s - elapsed_s)
            done, pending = await asyncio.wait(futures, timeout=wait_s, return_when=asyncio.FIRST_EXCEPTION)
            results = [future.result() for future in futures if future in done]
            if not pending:
                return results
            elapsed_s = time.monotonic() - start_time
            pending_ranks = [rank for rank, future in enumerate(futures) if future in pending]
            if elapsed_s >= timeout_s:
                raise ModelLoadError(f"rank(s) {pending_ranks} timed out after {timeout_s:g} s of {operation}; {hint}")
            logger.info("Rank(s) %s are still %s after %.0f s", pending_ranks, operation, elapsed_s)
    finally:
        for future in futures:
            future.cancel()
