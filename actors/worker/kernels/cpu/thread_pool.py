"""Runs a list of kernel calls on a pool of threads, which divide each kernel's chunks by work stealing.

There is no barrier: a thread waits only for chunks that have been claimed. If the OS deschedules a thread between
chunks, the others take over its work.

A kernel has the signature `kernel(worker, scratch, metadata, *arguments)`. It loops on `claim_chunk` and returns its
number of chunks. A thread may enter a kernel long after the launch has completed, so until it has claimed a chunk it
may read only `metadata`.
"""

import ctypes
import platform
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from actors.worker.kernels.cpu.jit import BytePtr, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.kernel_call import CALL_WORDS
from actors.worker.kernels.cpu.memory import allocate
from actors.worker.kernels.cpu.simd import Builder, advance, cast_pointer, define_intrinsic, get_address, i32, i64

ROWS_PER_CHUNK = 8  # for kernels that do little work per row

# The int64 fields of `worker`, which is one thread's state.
CHUNK_INDEX = 0  # the chunk that `claim_chunk` returned last
_CLAIM_COUNTERS = 1  # the address of thread 0's claim counter for the current kernel
_COUNTER_STRIDE = 2  # between the claim counters of consecutive threads
_THREAD_INDEX = 3
_NUM_THREADS = 4
_VICTIM_OFFSET = 5  # the partition to claim from, relative to this thread's
_NUM_CLAIMED = 6  # the chunks of the current kernel that this thread has claimed
_END_FLAG = 7  # the address of the launch's flag that `end_launch` sets
_WORKER_BYTES = 128

# A claim counter counts claims from the front of a partition in its low 32 bits, and from the back in its high 32 bits.
_FRONT_CLAIM = 1
_BACK_CLAIM = 1 << 32

_MAX_SPIN_POLLS = 400  # about 10 µs
_MAX_YIELD_POLLS = 4000  # about 2 ms


@define_intrinsic(lambda pointer, amount: (types.int64, pointer, types.int64))
def fetch_add(builder: Builder, pointer: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", pointer, amount, "acq_rel")


@define_intrinsic(lambda pointer: (types.int64, pointer))
def _load_acquire(builder: Builder, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "acquire", 8)


@define_intrinsic(lambda pointer: (types.int64, pointer))
def _poll_counter(builder: Builder, pointer: Any) -> Any:
    if platform.machine() == "x86_64":
        builder.call_function("llvm.x86.sse2.pause", ir.VoidType())
    return _load_acquire(builder, pointer)


@define_intrinsic(lambda: (types.int32,))
def _sleep_thread(builder: Builder) -> Any:
    return builder.call_function("usleep", i32, i32(1))


@define_intrinsic(lambda: (types.int32,))
def _yield_thread(builder: Builder) -> Any:
    return builder.call_function("sched_yield", i32)


@inline
def wait_for_counter(counter: Int64Ptr, target: int) -> None:
    """Spin, then yield, then sleep until `counter` reaches `target`.

    The thread that increments `counter` may need this core. Sleeping comes last, as each wakeup preempts that thread.
    """
    num_polls = 0
    while _poll_counter(counter) < target:
        num_polls += 1
        if num_polls > _MAX_SPIN_POLLS:
            if num_polls > _MAX_YIELD_POLLS:
                _sleep_thread()
            else:
                _yield_thread()


@define_intrinsic(lambda call, worker, scratch, metadata: (types.int64, call, worker, scratch, metadata))
def _call_kernel(builder: Builder, call: Any, *pool_arguments: Any) -> Any:
    """Pass all the words of the encoded `call`. C calling conventions let a function ignore surplus arguments."""
    address, *call_arguments = (builder.read(builder.offset(call, index, 8), i64) for index in range(CALL_WORDS))
    args = [*pool_arguments, *call_arguments]
    function_type = ir.FunctionType(i64, [arg.type for arg in args])
    return builder.call(builder.inttoptr(address, function_type.as_pointer()), args)


@inline
def claim_chunk(worker: Int64Ptr, num_chunks: int) -> bool:
    """Set `worker[CHUNK_INDEX]` to an unclaimed chunk, or return False if there is none.

    A thread claims its own partition from the front, so that prefetches continue into the next chunk. It then steals
    from the back of the other partitions.
    """
    num_threads = worker[_NUM_THREADS]
    while worker[_VICTIM_OFFSET] < num_threads:
        victim = worker[_THREAD_INDEX] + worker[_VICTIM_OFFSET]
        victim -= num_threads if victim >= num_threads else 0
        start = (num_chunks * victim + num_threads - 1) // num_threads
        end = (num_chunks * (victim + 1) + num_threads - 1) // num_threads
        if start < end:
            is_local = worker[_VICTIM_OFFSET] == 0
            counter = advance(cast_pointer(worker[_CLAIM_COUNTERS], np.int64), victim * worker[_COUNTER_STRIDE])
            claims = fetch_add(counter, _FRONT_CLAIM if is_local else _BACK_CLAIM)
            num_front_claims = claims & 0xFFFFFFFF
            num_back_claims = claims >> 32
            if start + num_front_claims + num_back_claims < end:
                worker[CHUNK_INDEX] = start + num_front_claims if is_local else end - 1 - num_back_claims
                worker[_NUM_CLAIMED] += 1
                return True
        worker[_VICTIM_OFFSET] += 1
    return False


@inline
def end_launch(worker: Int64Ptr) -> None:
    """Skip the launch's remaining calls. It must be the last action of a kernel's only chunk."""
    fetch_add(cast_pointer(worker[_END_FLAG], np.int64), 1)


@kernel_factory
def _compile_worker_loop() -> Callable:
    def run_kernel_calls(
        calls: Int64Ptr,  # [num_calls, CALL_WORDS]
        num_calls: int,
        metadata: Int64Ptr,
        counters: Int64Ptr,  # [1 + num_threads, num_calls]: completed chunks, then each thread's claim counters
        end_flag: Int64Ptr,
        num_threads: int,
        thread_index: int,
        thread_memory: BytePtr,  # `worker`, then `scratch`
    ) -> int:
        worker = cast_pointer(thread_memory, np.int64)
        worker[_COUNTER_STRIDE] = num_calls
        worker[_THREAD_INDEX] = thread_index
        worker[_NUM_THREADS] = num_threads
        worker[_END_FLAG] = get_address(end_flag)
        for call_index in range(num_calls):
            worker[_CLAIM_COUNTERS] = get_address(advance(counters, num_calls + call_index))
            worker[_VICTIM_OFFSET] = 0
            worker[_NUM_CLAIMED] = 0
            call = advance(calls, call_index * CALL_WORDS)
            num_chunks = _call_kernel(call, worker, advance(thread_memory, _WORKER_BYTES), metadata)
            completion_counter = advance(counters, call_index)
            if fetch_add(completion_counter, worker[_NUM_CLAIMED]) + worker[_NUM_CLAIMED] < num_chunks:
                wait_for_counter(completion_counter, num_chunks)
            if _load_acquire(end_flag):
                return 1
        return 0

    return run_kernel_calls


def _run_tasks(task_queue: queue.SimpleQueue, thread_index: int) -> None:
    while task := task_queue.get():
        task(thread_index)
        del task  # it refers to the pool, which could otherwise never be collected


class ThreadPool:
    """The calling thread is thread 0. The other threads sleep between launches."""

    def __init__(self, num_threads: int, scratch_bytes: int) -> None:
        self.num_threads = num_threads
        self._thread_memory = [allocate(_WORKER_BYTES + scratch_bytes) for _ in range(num_threads)]
        worker_loop = _compile_worker_loop()
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(worker_loop.parameter_types))
        self._run_kernel_calls = prototype(worker_loop.cfunc.address)
        self._task_queues: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in range(1, num_threads)]
        for index, task_queue in enumerate(self._task_queues, 1):
            threading.Thread(target=_run_tasks, args=(task_queue, index), name=f"kernels-{index}", daemon=True).start()
            weakref.finalize(self, task_queue.put, None)

    def launch(
        self, kernel_calls: np.ndarray, metadata: np.ndarray, owner: Any = None, single_threaded: bool = False
    ) -> Callable[[], bool]:
        """Start `kernel_calls`, and return a function that works on them until they are complete.

        Call that function before the next launch. It returns whether a kernel called `end_launch`. `owner`, which owns
        the calls' memory, stays alive while they run.
        """
        num_threads = 1 if single_threaded else self.num_threads
        run_task = self._create_task(kernel_calls, metadata, owner, num_threads)
        for task_queue in self._task_queues[: num_threads - 1]:
            task_queue.put(run_task)
        return run_task

    def run_concurrently(self, launches: list[tuple[np.ndarray, np.ndarray]], owner: Any) -> None:
        """Complete independent `launches`, each a pair of kernel calls and their metadata.

        The threads start on different launches, and then join the unfinished ones. Until then, a thread that the OS
        deschedules within a chunk does not stall the threads of other launches.
        """
        tasks = [self._create_task(calls, metadata, owner, self.num_threads) for calls, metadata in launches]

        def run_all_tasks(thread_index: int) -> None:
            for offset in range(len(tasks)):
                tasks[(thread_index + offset) % len(tasks)](thread_index)

        for task_queue in self._task_queues:
            task_queue.put(run_all_tasks)
        run_all_tasks(0)

    def _create_task(
        self, kernel_calls: np.ndarray, metadata: np.ndarray, owner: Any, num_threads: int
    ) -> Callable[..., bool]:
        # Each launch has new counters, so that a thread that starts late finds no chunk to claim.
        counters = np.zeros((1 + num_threads) * len(kernel_calls) + 1, np.int64)  # and then the end flag
        calls_address = kernel_calls.ctypes.data
        metadata_address = metadata.ctypes.data
        counters_address = counters.ctypes.data
        end_flag_address = counters_address + counters.nbytes - counters.itemsize

        def run_task(thread_index: int = 0, owners: Any = (owner, metadata, counters)) -> bool:
            has_ended_early = self._run_kernel_calls(
                calls_address,
                len(kernel_calls),
                metadata_address,
                counters_address,
                end_flag_address,
                num_threads,
                thread_index,
                self._thread_memory[thread_index].data_ptr(),
            )
            return bool(has_ended_early)

        return run_task
