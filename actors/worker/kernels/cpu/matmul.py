"""The matmul kernel of linear layers and MoE experts, with the scale, bias and gated activation in its epilogue."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actors.worker.kernels.cpu.activation_packing import convert_row, get_span_stride
from actors.worker.kernels.cpu.formats import PANEL_WIDTH, PackedFormat
from actors.worker.kernels.cpu.gemm_common import PREFETCH_DISTANCE_BYTES
from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import LANES, BytePtr, Float32Ptr, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.microkernel import decode_step, multiply_panel, multiply_panels
from actors.worker.kernels.cpu.panel_layout import PANEL_HEADER_BYTES
from actors.worker.kernels.cpu.simd import (
    CACHE_LINE_BYTES,
    advance,
    cast_pointer,
    fma,
    is_null,
    load,
    maximum,
    mul_sigmoid,
    prefetch,
    store,
    where,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk
from actors.worker.kernels.specs import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

BLOCK_ROWS = 48  # the minimum that amortizes one read of a matrix, and the maximum in an expert's row block
_BLOCK_BYTES = 384 << 10  # the activations of one row block, which stay in L2 while the panels are read
# Each thread converts up to this many rows for itself, which takes less time than another kernel and its barrier.
MAX_FUSED_PACKING_ROWS = 8

# The fields of an entry of `expert_blocks`, which assigns a range of rows to an expert.
BLOCK_EXPERT_ID = 0
BLOCK_START_ROW = 1
BLOCK_END_ROW = 2
NUM_BLOCK_FIELDS = 3

NO_ACTIVATION = 0
_SILU = 1
_GELU = 2
_CLAMPED_SILU = 3
ACTIVATION_IDS: dict[Activation | None, int] = {
    None: NO_ACTIVATION,
    "silu": _SILU,
    "gelu": _GELU,
    "clamped_silu": _CLAMPED_SILU,
}


@inline
def apply_tanh_gelu(x: Any) -> Any:
    return mul_sigmoid(x, x * fma(x * x, 0.044715, 1.0) * np.sqrt(8 / np.pi))  # (1 + tanh(y)) / 2 equals sigmoid(2y)


@inline
def apply_gated_activation(activation_id: int, gate: Any, up: Any) -> Any:
    if activation_id == _GELU:
        return apply_tanh_gelu(gate) * up
    sigmoid_input = gate
    if activation_id == _CLAMPED_SILU:
        gate = where(gate > SWIGLU_LIMIT, SWIGLU_LIMIT, gate)
        up = where(up > SWIGLU_LIMIT, SWIGLU_LIMIT, maximum(-SWIGLU_LIMIT, up)) + 1.0
        sigmoid_input = gate * SWIGLU_ALPHA
    return mul_sigmoid(gate, sigmoid_input) * up


@inline
def _apply_epilogue(
    acc: Float32Ptr,
    acc_stride: int,
    num_rows: int,
    panel_header: Float32Ptr,
    activation_id: int,
    out: Float32Ptr,
    out_stride: int,
) -> None:
    """Apply the scales and biases in `panel_header`, and then the activation, to one panel's accumulators."""
    scales = panel_header
    biases = advance(panel_header, PANEL_WIDTH)
    for row in range(num_rows):
        low = fma(load(acc, acc_stride * row), load(scales, 0), load(biases, 0))
        high = fma(load(acc, acc_stride * row + LANES), load(scales, LANES), load(biases, LANES))
        if activation_id != NO_ACTIVATION:
            store(out, row * out_stride, apply_gated_activation(activation_id, low, high))
        else:
            store(out, row * out_stride, low)
            store(out, row * out_stride + LANES, high)


@inline
def _prefetch_panels(weights: BytePtr, num_panels: int, panel_stride: int) -> None:
    """Prefetch the start of each panel, which the microkernel's own prefetches skip."""
    for i in range(num_panels):
        for offset in range(0, PREFETCH_DISTANCE_BYTES, CACHE_LINE_BYTES):
            prefetch(advance(weights, i * panel_stride + offset))


@inline
def _pack_rows(
    format: PackedFormat,
    x: Float32Ptr,
    x_stride: int,
    num_rows: int,
    input_size: int,
    scratch: Float32Ptr,
    row_bytes: int,
    span_stride: int,
) -> BytePtr:
    """Convert the rows of `x` for `format`, and return their address within `scratch`."""
    out = cast_pointer(advance(scratch, input_size), np.uint8)
    for row in range(num_rows):
        convert_row(format, advance(x, row * x_stride), input_size, scratch, advance(out, row * row_bytes), span_stride)
    return out


@inline
def get_max_expert_blocks(num_rows: int, num_experts: int) -> int:
    """Return the number of entries in `expert_blocks`, which suffices for any routing of `num_rows` rows."""
    return min(num_rows, num_experts + num_rows // BLOCK_ROWS)


@kernel_factory
def compile_matmul(format: PackedFormat) -> Callable:
    max_tile_rows = format.max_tile_rows
    min_tile_panels = format.min_tile_panels
    max_tile_panels = format.max_tile_panels
    step_bytes = format.step_bytes
    group_bytes = format.group_bytes
    steps_per_group = format.steps_per_group
    inputs_per_step = format.inputs_per_step
    words_per_step = format.words_per_step
    span_bytes = format.span_bytes
    needs_conversion = format.activation_dtype is not np.float32
    needs_decoding = format.decoded_format is not None
    decoded_format = format.decoded_format or format
    decoded_step_bytes = words_per_step * decoded_format.step_bytes

    def matmul_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        row_count_field: int,  # NUM_TOKENS or NUM_LOGITS
        rows_per_token: int,  # top_k for experts, and otherwise 1
        x: BytePtr,  # packed activations
        x_stride_bytes: int,
        unpacked_x: Float32Ptr,  # nullable; for at most MAX_FUSED_PACKING_ROWS rows, it is converted and replaces `x`
        unpacked_x_stride: int,
        panels: BytePtr,  # [num_panels, panel_bytes]
        num_panels: int,
        panel_bytes: int,
        num_steps: int,
        activation_id: int,
        out: Float32Ptr,  # [num_rows, out_stride]
        out_stride: int,
        expert_blocks: Int64Ptr,  # [num_blocks, NUM_BLOCK_FIELDS]
        expert_addresses: Int64Ptr,  # [num_experts]: each expert's `panels`
        num_experts: int,  # 0 for a linear layer
    ) -> int:
        """A chunk is one row block times one panel, or times two or three panels if the rows fit in one tile.

        Those panels are `panel_step` apart, because a core reads two long streams a third faster than one.
        """
        num_rows = metadata[row_count_field] * rows_per_token
        outputs_per_panel = LANES if activation_id != NO_ACTIVATION else PANEL_WIDTH
        if num_rows == 0:
            return 0
        total_tiles = ceil_div(num_rows, max_tile_rows)
        num_blocks = min(total_tiles, ceil_div(num_rows, max(BLOCK_ROWS, _BLOCK_BYTES // x_stride_bytes)))
        if total_tiles > 1:
            panels_per_chunk = min_tile_panels
        elif num_rows == 1:
            panels_per_chunk = max_tile_panels
        else:
            panels_per_chunk = 2
        panel_step = ceil_div(num_panels, panels_per_chunk)
        acc = scratch
        decoded_weights = cast_pointer(advance(scratch, max_tile_panels * PANEL_WIDTH * max_tile_rows), np.uint8)
        if num_experts:
            num_blocks = get_max_expert_blocks(num_rows, num_experts)
            chunks_per_block = num_panels
        else:
            chunks_per_block = panel_step
        # Integer activations are span-major, so the microkernel's stride is between spans and not between rows.
        x_row_bytes = span_bytes or x_stride_bytes
        x_stride = get_span_stride(num_rows, span_bytes) if span_bytes else x_stride_bytes

        needs_packing = not is_null(unpacked_x) and num_rows <= MAX_FUSED_PACKING_ROWS

        while claim_chunk(worker, num_blocks * chunks_per_block):
            block_index, panel_index = divmod(worker[CHUNK_INDEX], chunks_per_block)
            if num_experts:
                block = advance(expert_blocks, NUM_BLOCK_FIELDS * block_index)
                start_row = block[BLOCK_START_ROW]
                end_row = block[BLOCK_END_ROW]
                panels_per_chunk = 2 if end_row - start_row <= max_tile_rows else 1
                if start_row == end_row or panel_index % panels_per_chunk != 0:
                    continue
                panels = cast_pointer(expert_addresses[block[BLOCK_EXPERT_ID]], np.uint8)
                panel_index = panel_index // panels_per_chunk
                panel_step = num_panels // panels_per_chunk
            else:
                start_row = num_rows * (total_tiles * block_index // num_blocks) // total_tiles
                end_row = num_rows * (total_tiles * (block_index + 1) // num_blocks) // total_tiles
            panel = advance(panels, panel_index * panel_bytes)
            panel_stride = panel_step * panel_bytes
            num_tiles = ceil_div(end_row - start_row, max_tile_rows)
            last_panel_index = panel_index + (panels_per_chunk - 1) * panel_step
            tile_panels = panels_per_chunk - (1 if last_panel_index >= num_panels else 0)
            weights = advance(panel, PANEL_HEADER_BYTES)
            acc_stride = tile_panels * PANEL_WIDTH
            if needs_conversion and needs_packing:
                needs_packing = False
                _prefetch_panels(weights, tile_panels, panel_stride)
                input_size = num_steps * inputs_per_step
                packing_scratch = cast_pointer(advance(decoded_weights, num_steps * decoded_step_bytes), np.float32)
                x = _pack_rows(
                    format, unpacked_x, unpacked_x_stride, num_rows, input_size, packing_scratch, x_row_bytes, x_stride
                )
            if needs_decoding and tile_panels == 1:
                for k in range(num_steps):
                    group = advance(weights, k // steps_per_group * group_bytes)
                    decode_step(format, group, k % steps_per_group, advance(decoded_weights, k * decoded_step_bytes))

            for tile_index in range(num_tiles):
                row = start_row + (end_row - start_row) * tile_index // num_tiles
                tile_rows = start_row + (end_row - start_row) * (tile_index + 1) // num_tiles - row
                tile_x = advance(x, row * x_row_bytes)
                if min_tile_panels > 1 or tile_panels > 1:
                    prefetch_pointer = advance(weights, PREFETCH_DISTANCE_BYTES)
                    multiply_panels(
                        format,
                        tile_panels,
                        panel_stride,
                        tile_rows,
                        tile_x,
                        x_stride,
                        weights,
                        num_steps,
                        acc,
                        4 * acc_stride,
                        prefetch_pointer,
                        step_bytes,
                    )
                else:
                    # Each tile prefetches an equal part of the next panel.
                    prefetch_pointer = advance(panel, panel_bytes + panel_bytes * tile_index // num_tiles)
                    prefetch_stride = ceil_div(step_bytes, num_tiles * words_per_step)
                    tile_weights = decoded_weights if needs_decoding else weights
                    multiply_panel(
                        decoded_format,
                        tile_rows,
                        tile_x,
                        x_stride,
                        tile_weights,
                        num_steps * words_per_step,
                        acc,
                        4 * acc_stride,
                        prefetch_pointer,
                        prefetch_stride,
                    )
                for i in range(tile_panels):
                    header = cast_pointer(advance(panel, i * panel_stride), np.float32)
                    tile_out = advance(out, row * out_stride + (panel_index + i * panel_step) * outputs_per_panel)
                    panel_acc = advance(acc, i * PANEL_WIDTH)
                    _apply_epilogue(panel_acc, acc_stride, tile_rows, header, activation_id, tile_out, out_stride)
        return num_blocks * chunks_per_block

    return matmul_kernel
