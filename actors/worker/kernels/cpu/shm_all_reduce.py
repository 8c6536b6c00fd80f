"""All-reduce through shared memory for ranks on one machine, because gloo takes a millisecond or more per call."""

import ctypes
import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int64Ptr, kernel_factory
from actors.worker.kernels.cpu.metadata import NUM_TOKENS
from actors.worker.kernels.cpu.simd import advance, broadcast, cast_pointer, load, store
from actors.worker.kernels.cpu.thread_pool import claim_chunk, fetch_add, wait_for_counter

_COUNTER_STRIDE = 16  # in int64 words, so that no two ranks' counters are in the same cache line


def _create_memory_file(name: str) -> int:
    """Return the descriptor of an anonymous file. Portable Python builds lack `os.memfd_create`, so call libc's."""
    close_on_exec = 1  # MFD_CLOEXEC
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create({name!r}) failed")
    return descriptor


def create_shared_buffer(slot_size: int) -> Tensor | None:
    """Return shared memory with a counter and two slots of `slot_size` float32 values for each rank.

    All ranks must call it. It returns None on every rank unless all of them can map the memory of rank 0.
    """
    num_bytes = dist.get_world_size() * (8 * _COUNTER_STRIDE + 2 * 4 * slot_size)
    nonce = secrets.randbits(63)
    buffer = None
    with open(_create_memory_file(str(nonce)), "rb") as local_file:
        handle = torch.tensor([os.getpid(), local_file.fileno(), nonce])
        os.ftruncate(local_file.fileno(), num_bytes)
        dist.broadcast(handle, 0)
        pid, descriptor, nonce = handle.tolist()
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(OSError):
            if os.readlink(path).startswith(f"/memfd:{nonce} "):  # on another machine, `path` may be any other file
                with open(path, "r+b") as file:
                    buffer = torch.frombuffer(mmap.mmap(file.fileno(), num_bytes), dtype=torch.uint8)
        num_failed_ranks = torch.tensor([int(buffer is None)])
        dist.all_reduce(num_failed_ranks)
    return None if num_failed_ranks.item() > 0 else buffer


@kernel_factory
def compile_all_reduce() -> Callable:
    def all_reduce_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # [num_tokens, stride], reduced in place
        stride: int,
        shared_buffer: Int64Ptr,  # counters [world_size, _COUNTER_STRIDE], then float32 [2, world_size, slot_size]
        slot_size: int,
        rank: int,
        world_size: int,
    ) -> int:
        """Sum in rank order, so that all ranks get identical results.

        A rank can lead another by at most one all-reduce, so double buffering suffices.
        """
        while claim_chunk(worker, 1):
            num_values = metadata[NUM_TOKENS] * stride
            sequence_number = shared_buffer[rank * _COUNTER_STRIDE]
            all_slots = cast_pointer(advance(shared_buffer, world_size * _COUNTER_STRIDE), np.float32)
            slots = advance(all_slots, sequence_number % 2 * world_size * slot_size)
            for i in range(0, num_values, LANES):
                store(slots, rank * slot_size + i, load(x, i))
            fetch_add(advance(shared_buffer, rank * _COUNTER_STRIDE), 1)
            for peer in range(world_size):
                wait_for_counter(advance(shared_buffer, peer * _COUNTER_STRIDE), sequence_number + 1)
            for i in range(0, num_values, LANES):
                acc = broadcast(0.0)
                for peer in range(world_size):
                    acc += load(slots, peer * slot_size + i)
                store(x, i, acc)
        return 1

    return all_reduce_kernel
