"""Allocates memory for weights, caches and activations."""

import contextlib
import ctypes
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from queue import PriorityQueue
from typing import NamedTuple

import torch

from actors.worker.kernels.cpu.int_math import round_up

_HUGE_PAGE_BYTES = 2 << 20
_PADDING_BYTES = 256  # kernels load full vectors, even at the end of an array
_ARENA_ALIGNMENT = 128
_MIN_ARENA_REGION_BYTES = 256 << 20
_MADV_POPULATE_WRITE = 23  # if Linux does not support it, pages are faulted in on first access
_PREFAULT_PAUSE_S = 0.25


class _PrefaultRange(NamedTuple):
    offset_in_row: int  # the priority; lower offsets are prefaulted first
    address: int
    num_bytes: int
    owner: torch.Tensor  # keeps the range mapped


_madvise = ctypes.CDLL(None).madvise  # releases the GIL, which `mmap.madvise` does not
_prefault_executor = ThreadPoolExecutor(1, "prefault")
_prefault_queue: PriorityQueue[_PrefaultRange] = PriorityQueue()
_prefault_resume_time = 0.0


def allocate(num_bytes: int) -> torch.Tensor:
    """Return zeroed uint8 memory that is committed on first access, on huge pages if the system supports them."""
    use_huge_pages = num_bytes >= _HUGE_PAGE_BYTES
    alignment_bytes = _HUGE_PAGE_BYTES if use_huge_pages else 0
    region = mmap.mmap(-1, num_bytes + _PADDING_BYTES + alignment_bytes, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = 0
    if use_huge_pages:
        start = -memory.data_ptr() % _HUGE_PAGE_BYTES
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE, start, num_bytes)
    return memory[start : start + num_bytes]


def allocate_resident(num_bytes: int, num_rows: int = 1) -> torch.Tensor:
    """Like `allocate`, and prefault the pages while no step runs, because that can take a second per gigabyte.

    Each of the `num_rows` rows is used from its start, so the starts of all allocations' rows are prefaulted first.
    """
    memory = allocate(num_bytes)
    row_bytes = num_bytes // num_rows
    # Prefault one huge page per call, because each call blocks the process's other changes to its memory map.
    for start in range(0, num_bytes, _HUGE_PAGE_BYTES):
        end = min(start + _HUGE_PAGE_BYTES, num_bytes)
        _prefault_queue.put(_PrefaultRange((end - 1) % row_bytes, memory.data_ptr() + start, end - start, memory))
    _prefault_executor.submit(_prefault_pages)
    return memory


def pause_prefaulting() -> None:
    """Call at each step. Even at idle priority, prefaulting takes a time slice whenever a kernel thread yields."""
    global _prefault_resume_time
    _prefault_resume_time = time.monotonic() + _PREFAULT_PAUSE_S


def _prefault_pages() -> None:
    # SCHED_IDLE applies to this thread only. With `nice`, Linux would count its core as busy, and would schedule
    # several threads of the thread pool on one of the other cores.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    while not _prefault_queue.empty():
        if time.monotonic() < _prefault_resume_time:
            time.sleep(_PREFAULT_PAUSE_S)
            continue
        page_range = _prefault_queue.get()
        _madvise(ctypes.c_void_p(page_range.address), ctypes.c_size_t(page_range.num_bytes), _MADV_POPULATE_WRITE)


class Arena:
    """A bump allocator for weights, so that small ones also get huge pages and prefetches continue into the next."""

    def __init__(self) -> None:
        self._region = torch.empty(0, dtype=torch.uint8)
        self._used_bytes = 0

    def allocate(self, num_bytes: int, max_bytes: int = 0) -> torch.Tensor:
        """Return zeroed uint8 memory. Until the next allocation, `extend` can grow it to `max_bytes` in total."""
        reserved_bytes = max(num_bytes, max_bytes)
        start = round_up(self._used_bytes, _ARENA_ALIGNMENT)
        if start + reserved_bytes > len(self._region):
            self._region = allocate(max(reserved_bytes, _MIN_ARENA_REGION_BYTES))
            start = 0
        self._used_bytes = start + num_bytes
        return self._region[start : self._used_bytes]

    def extend(self, num_bytes: int) -> torch.Tensor:
        """Return the `num_bytes` bytes that directly follow the last allocation."""
        self._used_bytes += num_bytes
        return self._region[self._used_bytes - num_bytes : self._used_bytes]
