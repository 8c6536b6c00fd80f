import gc
import threading
import time

import numpy as np

from actors.worker.kernels.cpu.jit import BytePtr, Int64Ptr, kernel_factory
from actors.worker.kernels.cpu.kernel_call import CALL_WORDS, encode_call
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, ThreadPool, claim_chunk, end_launch


@kernel_factory
def compile_add_rotated():
    def add_rotated_kernel(
        worker: Int64Ptr, scratch: BytePtr, metadata: Int64Ptr, source: Int64Ptr, out: Int64Ptr
    ) -> int:
        num_chunks = metadata[0]
        while claim_chunk(worker, num_chunks):
            index = worker[CHUNK_INDEX]
            out[index] += source[(index + 1) % num_chunks]
        return num_chunks

    return add_rotated_kernel


@kernel_factory
def compile_end_at_index():
    def end_at_index_kernel(worker: Int64Ptr, scratch: BytePtr, metadata: Int64Ptr, index: int) -> int:
        while claim_chunk(worker, 1):
            if index == metadata[1]:
                end_launch(worker)
        return 1

    return end_at_index_kernel


def test_end_launch_completes_the_earlier_calls_and_skips_the_later_ones():
    num_stages = 10
    num_chunks = 9
    pool = ThreadPool(num_threads=4, scratch_bytes=0)
    ones = np.ones(num_chunks, np.int64)
    counts = np.zeros(num_chunks, np.int64)
    add_ones = encode_call(compile_add_rotated(), source=ones, out=counts)
    stages = [[add_ones, encode_call(compile_end_at_index(), index=index)] for index in range(num_stages)]
    calls = np.concatenate(stages)
    for end_index in np.random.default_rng(0).integers(0, num_stages + 1, 500):
        counts[:] = 0
        join = pool.launch(calls, np.array([num_chunks, end_index]))
        assert join() == (end_index < num_stages)
        assert counts.tolist() == [min(end_index + 1, num_stages)] * num_chunks


def test_thread_pool_runs_each_chunk_once_after_the_previous_kernel():
    num_calls = 40
    max_chunks = 50
    pool = ThreadPool(num_threads=4, scratch_bytes=0)
    rng = np.random.default_rng(0)
    values = np.zeros((num_calls + 1, max_chunks), np.int64)
    calls = np.array(
        [encode_call(compile_add_rotated(), source=values[i], out=values[i + 1]) for i in range(num_calls)]
    )
    for num_chunks in rng.integers(0, max_chunks, 500):
        values[0] = rng.integers(1, 1000, max_chunks)
        values[1:] = 0
        join = pool.launch(calls, np.array([num_chunks]))
        join()
        assert values[-1].tolist() == [*np.roll(values[0, :num_chunks], -num_calls), *[0] * (max_chunks - num_chunks)]


def test_thread_pool_threads_sleep_between_launches_and_exit_with_the_pool():
    existing_threads = set(threading.enumerate())
    pool = ThreadPool(num_threads=3, scratch_bytes=0)
    pool_threads = set(threading.enumerate()) - existing_threads
    pool.launch(np.zeros((0, CALL_WORDS), np.int64), np.zeros(1, np.int64))()
    time.sleep(0.2)
    assert sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in pool_threads) < 0.05
    del pool
    gc.collect()
    for thread in pool_threads:
        thread.join(30)
    assert len(pool_threads) == 2
    assert not any(thread.is_alive() for thread in pool_threads)
