"""The elementwise kernels of encoders: LayerNorm and GELU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import Float32Ptr, Float64Bits, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.matmul import apply_tanh_gelu
from actors.worker.kernels.cpu.metadata import NUM_TOKENS
from actors.worker.kernels.cpu.simd import (
    WIDE_LANES,
    absolute,
    advance,
    bitcast_to_float64,
    fma,
    is_null,
    maximum,
    reduce_sum,
    where,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, ROWS_PER_CHUNK, claim_chunk
from actors.worker.kernels.cpu.wide_vectors import (
    broadcast_wide,
    load_wide,
    load_wide_masked,
    store_wide,
    sum_parts,
)

_MAX_GELU_INPUT = 8.0  # beyond it, the normal distribution's tail is below float32's precision


@kernel_factory
def compile_fused_add_layer_norm() -> Callable:
    def fused_add_layer_norm_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # [num_tokens, stride], like `residual` and `out`
        residual: Float32Ptr,  # nullable
        stride: int,
        hidden_size: int,
        weight: Float32Ptr,
        bias: Float32Ptr,
        eps: Float64Bits,
        out: Float32Ptr,
    ) -> int:
        num_chunks = ceil_div(metadata[NUM_TOKENS], ROWS_PER_CHUNK)
        while claim_chunk(worker, num_chunks):
            chunk = worker[CHUNK_INDEX]
            for row in range(chunk * ROWS_PER_CHUNK, min(metadata[NUM_TOKENS], (chunk + 1) * ROWS_PER_CHUNK)):
                row_x = advance(x, row * stride)
                totals = broadcast_wide(0.0)
                for i in range(0, hidden_size, WIDE_LANES):
                    values = load_wide_masked(row_x, i, hidden_size)
                    if not is_null(residual):
                        values += load_wide_masked(advance(residual, row * stride), i, hidden_size)
                    store_wide(scratch, i, values)
                    totals += values
                mean = reduce_sum(sum_parts(totals)) / np.float32(hidden_size)
                store_wide(scratch, hidden_size, broadcast_wide(mean))  # so that the padding adds no variance
                squares = broadcast_wide(0.0)
                for i in range(0, hidden_size, WIDE_LANES):
                    deviations = load_wide(scratch, i) - mean
                    squares = fma(deviations, deviations, squares)
                inverse_std = 1 / np.sqrt(reduce_sum(sum_parts(squares)) / hidden_size + bitcast_to_float64(eps))
                for i in range(0, hidden_size, WIDE_LANES):
                    normalized = (load_wide(scratch, i) - mean) * inverse_std
                    scaled = normalized * load_wide_masked(weight, i, hidden_size)
                    store_wide(out, row * stride + i, scaled + load_wide_masked(bias, i, hidden_size))
        return num_chunks

    return fused_add_layer_norm_kernel


@inline
def _compute_gelu(x: Any) -> Any:
    """Return max(x, 0) - |x| * Q(|x|), where Q is the normal distribution's tail.

    Q(a) = p(a)^-16 / 2 to within 1.5e-7, by formula 26.2.19 of Abramowitz and Stegun. It needs no exponential.
    """
    magnitude = absolute(x)
    magnitude = where(magnitude > _MAX_GELU_INPUT, _MAX_GELU_INPUT, magnitude)
    polynomial = fma(fma(fma(magnitude, 5.383e-6, 4.88906e-5), magnitude, 3.80036e-5), magnitude, 3.2776263e-3)
    polynomial = fma(fma(fma(polynomial, magnitude, 2.11410061e-2), magnitude, 4.9867347e-2), magnitude, 1.0)
    for _ in range(4):
        polynomial *= polynomial
    return fma(magnitude / polynomial, -0.5, maximum(0.0, x))


@kernel_factory
def compile_gelu(use_tanh: bool) -> Callable:
    def gelu_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # [num_tokens, stride]; overwritten by the result
        stride: int,
        width: int,
    ) -> int:
        num_chunks = ceil_div(metadata[NUM_TOKENS], ROWS_PER_CHUNK)
        while claim_chunk(worker, num_chunks):
            chunk = worker[CHUNK_INDEX]
            for row in range(chunk * ROWS_PER_CHUNK, min(metadata[NUM_TOKENS], (chunk + 1) * ROWS_PER_CHUNK)):
                for i in range(row * stride, row * stride + width, WIDE_LANES):
                    values = load_wide(x, i)
                    store_wide(x, i, apply_tanh_gelu(values) if use_tanh else _compute_gelu(values))
        return num_chunks

    return gelu_kernel
