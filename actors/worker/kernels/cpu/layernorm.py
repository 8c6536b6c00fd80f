"""RMSNorm."""

from collections.abc import Callable

import numpy as np

from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Float64Bits, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.metadata import NUM_TOKENS
from actors.worker.kernels.cpu.simd import (
    advance,
    bitcast_to_float64,
    broadcast,
    fma,
    is_null,
    load,
    load_masked,
    reduce_sum,
    store,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, ROWS_PER_CHUNK, claim_chunk


@inline
def compute_dot_product(x: Float32Ptr, y: Float32Ptr, size: int) -> float:
    acc = broadcast(0.0)
    for i in range(0, size, LANES):
        acc = fma(load_masked(x, i, size, 0.0), load_masked(y, i, size, 0.0), acc)
    return reduce_sum(acc)


@inline
def apply_rms_norm(x: Float32Ptr, size: int, weight: Float32Ptr, eps: float, out: Float32Ptr) -> None:
    """Write `size` values to `out`, rounded up to a multiple of LANES."""
    inverse_rms = 1 / np.sqrt(compute_dot_product(x, x, size) / size + eps)
    for i in range(0, size, LANES):
        store(out, i, load(x, i) * inverse_rms * load(weight, i))


@kernel_factory
def compile_fused_add_rms_norm() -> Callable:
    def fused_add_rms_norm_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # [num_tokens, stride], like `residual` and `out`
        residual: Float32Ptr,  # nullable
        stride: int,
        hidden_size: int,
        weight: Float32Ptr,
        eps: Float64Bits,
        out: Float32Ptr,
        scale: Float64Bits,
        input_norm_weight: Float32Ptr,  # nullable
        input_norm_eps: Float64Bits,
    ) -> int:
        """Write the new residual to `residual`, or to `x` if `residual` is null, and its norm to `out`."""
        new_residual = x if is_null(residual) else residual
        num_chunks = ceil_div(metadata[NUM_TOKENS], ROWS_PER_CHUNK)
        while claim_chunk(worker, num_chunks):
            chunk = worker[CHUNK_INDEX]
            for row in range(chunk * ROWS_PER_CHUNK, min(metadata[NUM_TOKENS], (chunk + 1) * ROWS_PER_CHUNK)):
                offset = row * stride
                if not is_null(input_norm_weight):
                    x_row = advance(x, offset)
                    apply_rms_norm(x_row, hidden_size, input_norm_weight, bitcast_to_float64(input_norm_eps), x_row)
                for i in range(offset, offset + hidden_size, LANES):
                    values = load(x, i) if is_null(residual) else load(x, i) + load(residual, i)
                    store(new_residual, i, values * bitcast_to_float64(scale))
                residual_row = advance(new_residual, offset)
                apply_rms_norm(residual_row, hidden_size, weight, bitcast_to_float64(eps), advance(out, offset))
        return num_chunks

    return fused_add_rms_norm_kernel
