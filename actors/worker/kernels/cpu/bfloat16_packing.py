"""Packs a matrix in the `CompressedBFloat16` format."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.worker.kernels.cpu.formats import PANEL_WIDTH, CompressedBFloat16
from actors.worker.kernels.cpu.jit import inline, kernel_factory
from actors.worker.kernels.cpu.panel_layout import PANEL_HEADER_BYTES, compute_row_scale, pack_steps
from actors.worker.kernels.cpu.simd import VECTOR_BYTES, advance, cast_pointer

EXCEPTION_BLOCK_BYTES = 2 * VECTOR_BYTES
_COMPRESSED_MAX_EXPONENT = CompressedBFloat16.MAX_EXPONENT


def compress_bfloat16(weight: Tensor, row_indices: Tensor, padded_input_size: int, panels: Tensor) -> int:
    """Fill `panels` in the `CompressedBFloat16` format, and return the number of exception blocks written after it."""
    weight = weight.contiguous()
    scaled_rows = torch.zeros(PANEL_WIDTH, padded_input_size, dtype=torch.int16)
    # Pack the indices into `scaled_rows` of the first k-step's weights, to find their order in memory.
    inputs_per_step = CompressedBFloat16.inputs_per_step
    row_offsets = torch.arange(PANEL_WIDTH, dtype=torch.int32)[:, None] * padded_input_size
    step_indices = row_offsets + torch.arange(inputs_per_step, dtype=torch.int32)
    decoded_order = pack_steps(CompressedBFloat16.decoded_format, step_indices, inputs_per_step).view(torch.int32)
    # Invert the interleaving within 16-byte lanes that `decompress_step` applies.
    compressed_order = decoded_order.view(2, 2, -1, 8).transpose(1, 2).contiguous()
    compressor = _compile_bfloat16_compressor()
    arguments = {
        "weight_address": weight.data_ptr(),
        "row_indices_address": row_indices.data_ptr(),
        "scaled_rows_address": scaled_rows.data_ptr(),
        "order_address": compressed_order.data_ptr(),
        "panels_address": panels.data_ptr(),
        "num_panels": len(row_indices),
        "input_size": weight.shape[1],
        "padded_input_size": padded_input_size,
    }
    return compressor.cfunc.ctypes(*(arguments[name] for name in compressor.parameter_types))


@inline
def _scale_bfloat16_row(row: Any, size: int, out: Any) -> np.float32:
    """Write the bfloat16 bits in `row`, divided by the row's scale, to `out`. Return the scale."""
    abs_max_bits = np.uint16(0)
    for i in range(size):
        abs_max_bits = max(abs_max_bits, np.uint16(row[i] & 0x7FFF))
    scale = np.float32(compute_row_scale(int(abs_max_bits) >> 7, _COMPRESSED_MAX_EXPONENT))
    for i in range(size):
        # Adding 0 turns -0 into 0, whose high byte is in HIGH_BYTES.
        value = np.uint32(row[i] << 16).view(np.float32) * (np.float32(1) / scale) + np.float32(0)
        out[i] = np.float32(value).view(np.uint32) >> 16
    return scale


@kernel_factory
def _compile_bfloat16_compressor() -> Callable:
    step_bytes = CompressedBFloat16.step_bytes
    inputs_per_step = CompressedBFloat16.inputs_per_step
    high_byte_by_code = np.array(CompressedBFloat16.HIGH_BYTES, np.uint8)
    code_by_high_byte = np.zeros(256, np.uint8)
    code_by_high_byte[high_byte_by_code] = np.arange(16)

    def compress_bfloat16_panels(
        weight_address: int,  # bfloat16 [output_size, input_size]
        row_indices_address: int,  # int64 [num_panels, PANEL_WIDTH]
        scaled_rows_address: int,  # bfloat16 [PANEL_WIDTH, padded_input_size], zeroed scratch
        order_address: int,  # int32 [2, VECTOR_BYTES]: the index in `scaled_rows` of each weight of the first k-step
        panels_address: int,
        num_panels: int,
        input_size: int,
        padded_input_size: int,
    ) -> int:
        row_indices = cast_pointer(row_indices_address, np.int64)
        scaled_rows = cast_pointer(scaled_rows_address, np.uint16)
        order = cast_pointer(order_address, np.int32)
        num_steps = padded_input_size // inputs_per_step
        panel_bytes = PANEL_HEADER_BYTES + num_steps * step_bytes
        zero_block_address = panels_address + num_panels * panel_bytes
        num_exception_blocks = 1
        for panel_index in range(num_panels):
            panel_address = panels_address + panel_index * panel_bytes
            for i in range(PANEL_WIDTH):
                row = cast_pointer(
                    weight_address + 2 * input_size * row_indices[panel_index * PANEL_WIDTH + i], np.uint16
                )
                scale = _scale_bfloat16_row(row, input_size, advance(scaled_rows, i * padded_input_size))
                cast_pointer(panel_address, np.float32)[i] = scale
            for step in range(num_steps):
                step_address = panel_address + PANEL_HEADER_BYTES + step * step_bytes
                step_weights = advance(scaled_rows, inputs_per_step * step)
                codes = cast_pointer(step_address, np.uint8)
                low_bytes = advance(codes, VECTOR_BYTES)
                # Always write the next exception block. If it is all zeros, the next k-step reuses it.
                block_address = zero_block_address + num_exception_blocks * EXCEPTION_BLOCK_BYTES
                corrections = cast_pointer(block_address, np.uint8)
                correction_bits = 0
                for i in range(VECTOR_BYTES):
                    first = step_weights[order[i]]
                    second = step_weights[order[VECTOR_BYTES + i]]
                    low_bytes[i] = first
                    low_bytes[VECTOR_BYTES + i] = second
                    first_code = code_by_high_byte[first >> 8]
                    second_code = code_by_high_byte[second >> 8]
                    first_correction = (first >> 8) ^ high_byte_by_code[first_code]
                    second_correction = (second >> 8) ^ high_byte_by_code[second_code]
                    codes[i] = first_code | (second_code << 4)
                    corrections[i] = first_correction
                    corrections[VECTOR_BYTES + i] = second_correction
                    correction_bits |= first_correction | second_correction
                if correction_bits != 0:
                    num_exception_blocks += 1
                else:
                    block_address = zero_block_address
                cast_pointer(step_address + 3 * VECTOR_BYTES, np.uint32)[0] = (block_address - step_address) // 4
        return num_exception_blocks

    return compress_bfloat16_panels
