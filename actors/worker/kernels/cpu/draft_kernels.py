"""The kernels that only draft models need."""

from collections.abc import Callable

import numpy as np

from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int32Ptr, Int64Ptr, kernel_factory
from actors.worker.kernels.cpu.metadata import NUM_TOKENS
from actors.worker.kernels.cpu.simd import (
    advance,
    broadcast,
    exp,
    load_masked,
    maximum,
    reduce_max,
    reduce_sum,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, ROWS_PER_CHUNK, claim_chunk


@kernel_factory
def compile_copy_rows() -> Callable:
    def copy_rows_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        source: Float32Ptr,  # [num_tokens, source_stride]
        source_stride: int,
        width: int,
        destination: Float32Ptr,  # [num_tokens, destination_stride]
        destination_stride: int,
    ) -> int:
        """Write exactly `width` values per row, so that the neighboring columns of `destination` keep theirs."""
        num_chunks = ceil_div(metadata[NUM_TOKENS], ROWS_PER_CHUNK)
        while claim_chunk(worker, num_chunks):
            chunk = worker[CHUNK_INDEX]
            for row in range(chunk * ROWS_PER_CHUNK, min(metadata[NUM_TOKENS], (chunk + 1) * ROWS_PER_CHUNK)):
                source_row = advance(source, row * source_stride)
                destination_row = advance(destination, row * destination_stride)
                for i in range(width):
                    destination_row[i] = source_row[i]
        return num_chunks

    return copy_rows_kernel


@kernel_factory
def compile_token_probability() -> Callable:
    def token_probability_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        logits: Float32Ptr,  # [num_tokens, logits_stride], over the draft vocabulary
        logits_stride: int,
        num_logits: int,
        token_columns: Int32Ptr,  # each token's column in `logits`
        token_ids: Int32Ptr,  # [num_tokens]
        probabilities: Float32Ptr,  # output [num_tokens]
    ) -> int:
        """A chunk is one row."""
        while claim_chunk(worker, metadata[NUM_TOKENS]):
            row = worker[CHUNK_INDEX]
            row_logits = advance(logits, row * logits_stride)
            max_logits = broadcast(-np.inf)
            for i in range(0, num_logits, LANES):
                max_logits = maximum(load_masked(row_logits, i, num_logits, -np.inf), max_logits)
            max_logit = reduce_max(max_logits)
            exp_sums = broadcast(0.0)
            for i in range(0, num_logits, LANES):
                exp_sums += exp(load_masked(row_logits, i, num_logits, -np.inf) - max_logit)
            token_logit = row_logits[token_columns[token_ids[row]]]
            probability = np.exp(token_logit - max_logit) / reduce_sum(exp_sums)
            probabilities[row] = probability if probability >= 0 else 0  # NaN fails the comparison
        return metadata[NUM_TOKENS]

    return token_probability_kernel
