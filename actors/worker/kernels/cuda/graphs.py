"""Captures and times CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch

NUM_TIMED_REPLAYS = 3
MAX_TIMED_CALLS = 12  # enough to hide the graph's launch, and to cycle through more weights than L2 holds
TIMED_REPLAY_MS = 1.5  # slow calls are repeated only for about this long


class GraphPool:
    """Captures graphs that share one memory pool, and so must not run concurrently."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._memory_pool = torch.cuda.graph_pool_handle()

    def capture_graph(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """`function` must have run before with the same shapes. Unlike `torch.cuda.graph`, this neither synchronizes
        nor empties the allocator's cache, which would take longer than the capture."""
        graph = torch.cuda.CUDAGraph()
        with _disable_gc(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        return graph


class GraphTimer:
    """Times calls inside a graph, so that the host's launch overhead does not count."""

    def __init__(self) -> None:
        self._pool = GraphPool()
        self._last_graph: torch.cuda.CUDAGraph | None = None  # torch frees a pool that has no graph left

    def measure_microseconds(self, function: Callable[[int], object]) -> float:
        """Return the time of one `function(call_index)`. Call indices start at 1."""
        function(1)  # loads its kernels
        estimate_ms = _time_calls(lambda: function(1), num_timed_calls=1)
        num_calls = max(1, min(MAX_TIMED_CALLS, round(TIMED_REPLAY_MS / estimate_ms)))

        def call_repeatedly() -> None:
            for index in range(1, num_calls + 1):
                function(index)

        self._last_graph = self._pool.capture_graph(call_repeatedly)
        self._last_graph.replay()
        return _time_calls(self._last_graph.replay, NUM_TIMED_REPLAYS) * 1000 / num_calls


@contextmanager
def _disable_gc() -> Iterator[None]:
    """A collection can destroy an unreachable graph, such as an earlier model's, which invalidates a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _time_calls(function: Callable[[], object], num_timed_calls: int) -> float:
    """Return the fastest call's milliseconds on the device."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(num_timed_calls + 1)]
    events[0].record()
    for event in events[1:]:
        function()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events))
