"""Selects the format of a weight matrix, and packs the matrix into panels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from actors.worker.kernels.cpu.bfloat16_packing import EXCEPTION_BLOCK_BYTES, compress_bfloat16
from actors.worker.kernels.cpu.formats import (
    GROUP_SIZE,
    PANEL_WIDTH,
    UNQUANTIZED_FORMATS,
    CompressedBFloat16,
    Float8,
    GroupedFloat8,
    PackedFormat,
)
from actors.worker.kernels.cpu.int8_formats import Int4, Int8, Mxfp4, Nvfp4
from actors.worker.kernels.cpu.int16_formats import HAS_FAST_INT16, CompressedInt16
from actors.worker.kernels.cpu.int16_packing import pack_int16_panels
from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import CPU_FEATURES, LANES
from actors.worker.kernels.cpu.memory import Arena
from actors.worker.kernels.cpu.panel_layout import PANEL_HEADER_BYTES, as_bytes, compute_row_scale, pack_steps
from actors.worker.kernels.specs import Activation
from actors.worker.quantization.quantized_weight import Weight

_FLOAT16_MAX_EXPONENT = 15
_MAX_WEIGHTS_PER_SLICE = 1 << 20  # packed at a time, which bounds the size of temporary tensors
_INTEGER_FORMATS = {"int8": Int8(), "int4": Int4(), "mxfp4": Mxfp4(), "nvfp4": Nvfp4()}


@dataclass(frozen=True)
class PackedMatrix:
    format: PackedFormat
    panels: Tensor  # uint8 [num_panels, panel_bytes]; num_panels is even
    exception_blocks: Tensor | None  # for `CompressedBFloat16`; directly follows `panels` in memory
    output_size: int
    input_size: int
    num_steps: int
    activation: Activation | None  # if set, the first vector of each panel gates the second
    input_permutation: Tensor | None


def select_format(weight: Weight) -> PackedFormat:
    if isinstance(weight, Tensor):
        if weight.dtype == torch.bfloat16 and HAS_FAST_INT16:
            return CompressedInt16()
        if weight.dtype == torch.bfloat16 and "avx2" in CPU_FEATURES:
            return CompressedBFloat16()
        return UNQUANTIZED_FORMATS[weight.dtype]
    if weight.scheme == "fp8":
        return Float8() if weight.scales.shape[1] == 1 else GroupedFloat8()
    return _INTEGER_FORMATS[weight.scheme]


def pack_matrix(
    weight: Weight, bias: Tensor | None, activation: Activation | None, format: PackedFormat, arena: Arena
) -> PackedMatrix:
    num_weight_rows, input_size = weight.shape
    output_size = num_weight_rows // 2 if activation else num_weight_rows
    num_steps = format.count_steps(input_size)
    padded_input_size = num_steps * format.inputs_per_step
    row_indices = assign_rows_to_panels(output_size, is_gated=activation is not None)
    num_panels = len(row_indices)
    panel_bytes = PANEL_HEADER_BYTES + format.get_body_bytes(num_steps)
    is_compressed = isinstance(format, CompressedBFloat16)
    # In the worst case, each k-step has an exception block in addition to the shared block of zeros.
    max_exception_bytes = (num_panels * num_steps + 1) * EXCEPTION_BLOCK_BYTES if is_compressed else 0
    num_bytes = num_panels * panel_bytes
    panels = arena.allocate(num_bytes, max_bytes=num_bytes + max_exception_bytes).view(-1, panel_bytes)
    headers = panels[:, :PANEL_HEADER_BYTES].view(torch.float32)
    headers[:, PANEL_WIDTH:] = 0 if bias is None else bias[row_indices]

    exception_blocks = None
    if isinstance(weight, Tensor) and is_compressed:
        num_exception_blocks = compress_bfloat16(weight, row_indices, padded_input_size, panels)
        exception_blocks = arena.extend(num_exception_blocks * EXCEPTION_BLOCK_BYTES)
    else:
        panels_per_slice = max(1, _MAX_WEIGHTS_PER_SLICE // (PANEL_WIDTH * padded_input_size))
        for start in range(0, num_panels, panels_per_slice):
            panel_slice = slice(start, start + panels_per_slice)
            slice_rows = row_indices[panel_slice].flatten()
            if isinstance(weight, Tensor) and isinstance(format, CompressedInt16):
                pack_int16_panels(format, weight.index_select(0, slice_rows), panels[panel_slice])
                continue
            output_scales, bodies = _pack_rows(format, weight, slice_rows, padded_input_size)
            panels[panel_slice, PANEL_HEADER_BYTES:] = bodies
            headers[panel_slice, :PANEL_WIDTH] = output_scales.view(-1, PANEL_WIDTH) * format.output_scale
    return PackedMatrix(
        format=format,
        panels=panels,
        exception_blocks=exception_blocks,
        output_size=output_size,
        input_size=input_size,
        num_steps=num_steps,
        activation=activation,
        input_permutation=None if isinstance(weight, Tensor) else weight.input_permutation,
    )


def assign_rows_to_panels(output_size: int, is_gated: bool) -> Tensor:
    """Return the weight row of each panel column, as [num_panels, PANEL_WIDTH]. Padding repeats the last row."""
    padded_output_size = round_up(output_size, PANEL_WIDTH if is_gated else 2 * PANEL_WIDTH)
    row_indices = torch.arange(padded_output_size).clamp_max(output_size - 1)
    if is_gated:
        gate_rows = row_indices.view(-1, LANES)
        row_indices = torch.stack([gate_rows, gate_rows + output_size], dim=1)
    return row_indices.view(-1, PANEL_WIDTH)


def _pack_rows(
    format: PackedFormat, weight: Weight, row_indices: Tensor, padded_input_size: int
) -> tuple[Tensor, Tensor]:
    """Return the scale of each row in `row_indices`, and the bytes of their panels without the headers."""
    if isinstance(weight, Tensor):
        return torch.ones(len(row_indices)), pack_steps(format, weight.index_select(0, row_indices), padded_input_size)
    rows = weight.select_rows(row_indices)
    steps = pack_steps(format, rows.qweight.view(torch.uint8), padded_input_size)
    scales = rows.scales.float()
    if not format.scale_bytes:
        return scales, steps

    # Dividing by a power of two brings a row's group scales into float16's range, and keeps float16 scales exact.
    biased_exponents = scales.abs().amax(1).view(torch.int32).numpy() >> 23
    row_scales = torch.from_numpy(compute_row_scale(biased_exponents, _FLOAT16_MAX_EXPONENT)).float()
    group_parameters = [(scales / row_scales[:, None]).half()]
    if rows.row_scales is not None:
        row_scales *= rows.row_scales
    if rows.zero_points is not None:
        group_parameters.append(rows.zero_points)
    source_groups = torch.arange(0, padded_input_size, format.inputs_per_scale) // rows.group_size
    num_groups = padded_input_size // GROUP_SIZE
    group_fields = [steps.view(len(steps), num_groups, -1)]  # each is [num_panels, num_groups, bytes]
    for parameter in group_parameters:
        panel_parameters = parameter[:, source_groups].unflatten(0, (-1, PANEL_WIDTH)).transpose(1, 2)
        group_fields.append(as_bytes(panel_parameters).unflatten(1, (num_groups, -1)))
    return row_scales, torch.cat(group_fields, dim=2).flatten(1)
