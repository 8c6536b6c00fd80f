"""The kernels of encoders: LayerNorm, GELU, and bidirectional attention over packed sequences."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.activations import (
    EPILOGUE_BLOCK_SIZE,
    CudaActivations,
    get_ungated_sums,
    load_sums,
    materialize,
)
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.triton_utils import next_power_of_2, pdl_wait
from actors.worker.kernels.specs import AttentionSpec, LayerNormParams

# The fields of a query tile, which is up to TILE_SIZE consecutive tokens of one sequence. A padding tile is all zeros.
TILE_START_ROW = tl.constexpr(0)
TILE_SEQ_START_ROW = tl.constexpr(1)
TILE_SEQ_END_ROW = tl.constexpr(2)
NUM_TILE_FIELDS = tl.constexpr(3)
TILE_SIZE = tl.constexpr(64)

_MIN_DOT_SIZE = 16
_MAX_KV_TILE_BYTES = 8192  # of the keys of one iteration; three stages of keys and values then fit in shared memory


@triton.jit
def _fused_add_layer_norm_kernel(
    sums,  # PartialSums
    residual_ptr,  # [num_rows, WIDTH], or None
    weight_ptr,  # [WIDTH]
    bias_ptr,  # [WIDTH]
    output_ptr,  # [num_rows, WIDTH]
    eps,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (num_rows,)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    mask = columns < WIDTH
    weight = tl.load(weight_ptr + columns, mask=mask, other=0.0)
    bias = tl.load(bias_ptr + columns, mask=mask, other=0.0)
    pdl_wait(USE_PDL)
    total = load_sums(sums, row, columns, mask, WIDTH)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + row * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    centered = tl.where(mask, total - tl.sum(total, 1, keep_dims=True) / WIDTH, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / WIDTH + eps)
    tl.store(output_ptr + row * WIDTH + columns, centered * inverse_std * weight + bias, mask=mask)


@triton.jit
def _gelu_kernel(
    sums,  # PartialSums
    output_ptr,  # [num_rows, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (num_rows, column blocks)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    mask = columns < WIDTH
    pdl_wait(USE_PDL)
    x = load_sums(sums, row, columns, mask, WIDTH)
    tl.store(output_ptr + row * WIDTH + columns, 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)), mask=mask)


@triton.jit
def _encoder_attention_kernel(
    qkv_ptr,  # [num_rows, 3, NUM_HEADS, HEAD_SIZE]
    tiles_ptr,  # [num_tiles, NUM_TILE_FIELDS]
    output_ptr,  # [num_rows, NUM_HEADS, HEAD_SIZE]; rows that are in no tile are not written
    log2_scale,  # the softmax scale times log2(e)
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Attention with online softmax. Grid: (num_tiles, NUM_HEADS)."""
    HIDDEN_SIZE: tl.constexpr = NUM_HEADS * HEAD_SIZE
    tile_ptr = tiles_ptr + tl.program_id(0) * NUM_TILE_FIELDS
    query_rows = tl.load(tile_ptr + TILE_START_ROW).to(tl.int64) + tl.arange(0, TILE_SIZE)[:, None]
    seq_start = tl.load(tile_ptr + TILE_SEQ_START_ROW)
    seq_end = tl.load(tile_ptr + TILE_SEQ_END_ROW)
    dims = tl.arange(0, BLOCK_D)[None, :]
    columns = tl.program_id(1) * HEAD_SIZE + dims
    query_mask = (query_rows < seq_end) & (dims < HEAD_SIZE)
    pdl_wait(USE_PDL)
    queries = tl.load(qkv_ptr + query_rows * (3 * HIDDEN_SIZE) + columns, mask=query_mask, other=0.0)
    max_scores = tl.full((TILE_SIZE, 1), float("-inf"), tl.float32)
    totals = tl.zeros((TILE_SIZE, 1), tl.float32)
    acc = tl.zeros((TILE_SIZE, BLOCK_D), tl.float32)
    for block_start in range(seq_start, seq_end, BLOCK_N):
        key_rows = block_start + tl.arange(0, BLOCK_N)
        key_pointers = qkv_ptr + key_rows.to(tl.int64)[:, None] * (3 * HIDDEN_SIZE) + HIDDEN_SIZE + columns
        key_mask = (key_rows[:, None] < seq_end) & (dims < HEAD_SIZE)
        keys = tl.load(key_pointers, mask=key_mask, other=0.0)
        values = tl.load(key_pointers + HIDDEN_SIZE, mask=key_mask, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * log2_scale
        scores = tl.where(key_rows[None, :] < seq_end, scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1, keep_dims=True))
        correction = tl.exp2(max_scores - new_max_scores)
        weights = tl.exp2(scores - new_max_scores)
        totals = totals * correction + tl.sum(weights, 1, keep_dims=True)
        acc = tl.dot(weights.to(values.dtype), values, acc * correction, input_precision="ieee")
        max_scores = new_max_scores
    tl.store(output_ptr + query_rows * HIDDEN_SIZE + columns, acc / totals, mask=query_mask)


def fused_add_layer_norm(
    properties: DeviceProperties, x: CudaActivations, residual: CudaActivations | None, norm: LayerNormParams
) -> CudaActivations:
    sums = get_ungated_sums(properties, x)
    output = sums.parts.new_empty(x.num_rows, x.width, dtype=x.dtype)
    launch_kernel(
        _fused_add_layer_norm_kernel,
        grid=(x.num_rows,),
        sums=sums,
        residual_ptr=None if residual is None else materialize(properties, residual),
        weight_ptr=norm.weight,
        bias_ptr=norm.bias,
        output_ptr=output,
        eps=norm.eps,
        WIDTH=x.width,
        BLOCK_SIZE=next_power_of_2(x.width),
        **properties.launch_options,
    )
    return CudaActivations.from_tensor(output)


def gelu(properties: DeviceProperties, x: CudaActivations) -> CudaActivations:
    sums = get_ungated_sums(properties, x)
    output = sums.parts.new_empty(x.num_rows, x.width, dtype=x.dtype)
    launch_kernel(
        _gelu_kernel,
        grid=(x.num_rows, ceil_div(x.width, EPILOGUE_BLOCK_SIZE)),
        sums=sums,
        output_ptr=output,
        WIDTH=x.width,
        BLOCK_SIZE=EPILOGUE_BLOCK_SIZE,
        **properties.launch_options,
    )
    return CudaActivations.from_tensor(output)


def encoder_attention(
    properties: DeviceProperties, tiles: Tensor, qkv: CudaActivations, spec: AttentionSpec
) -> CudaActivations:
    qkv_tensor = materialize(properties, qkv)
    output = torch.empty(qkv.num_rows, spec.num_heads * spec.head_size, dtype=qkv.dtype, device=qkv_tensor.device)
    block_d = max(_MIN_DOT_SIZE, next_power_of_2(spec.head_size))
    max_block_n = _MAX_KV_TILE_BYTES // (block_d * qkv.dtype.itemsize)
    launch_kernel(
        _encoder_attention_kernel,
        grid=(len(tiles), spec.num_heads),
        qkv_ptr=qkv_tensor,
        tiles_ptr=tiles,
        output_ptr=output,
        log2_scale=spec.scale * math.log2(math.e),
        NUM_HEADS=spec.num_heads,
        HEAD_SIZE=spec.head_size,
        BLOCK_N=max(_MIN_DOT_SIZE, min(TILE_SIZE.value, max_block_n)),
        BLOCK_D=block_d,
        **properties.launch_options,
    )
    return CudaActivations.from_tensor(output)
