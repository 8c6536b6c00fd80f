"""The activations that the CUDA backend's ops exchange.

A GEMM may leave work to its consumer: summing split-K or expert partial sums, applying fp8 scales, the bias or the
gate. RMSNorm and RoPE do that work while they load their input, which saves a kernel and a pass over memory. For other
consumers, the epilogue kernel does it.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels import specs
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel, make_constant
from actors.worker.kernels.cuda.triton_utils import compute_quant_scale, next_power_of_2, pdl_wait

SWIGLU_ALPHA = tl.constexpr(specs.SWIGLU_ALPHA)
SWIGLU_LIMIT = tl.constexpr(specs.SWIGLU_LIMIT)
EPILOGUE_BLOCK_SIZE = 1024


class PartialSums(NamedTuple):
    """One kernel argument, whose value is parts.sum(0) * row_scales[:, None] * column_scales + bias."""

    parts: Tensor  # [num_parts, num_rows, width]
    num_parts: tl.constexpr
    part_stride: int
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    bias: Tensor | None = None


class QuantizedRows(NamedTuple):
    """One kernel argument: the fp8 input of a GEMM."""

    data: Tensor  # [num_rows, width]
    scales: Tensor  # float32 [num_groups, num_rows]
    group_size: tl.constexpr  # 0 if each row has one scale


@dataclass
class CudaActivations:
    sums: PartialSums
    dtype: torch.dtype  # of the materialized tensor
    activation: specs.Activation | None = None  # a gate that is still to be applied to `sums`
    quantized: QuantizedRows | None = None  # the same values, if an fp8 layer has needed them or probably will
    is_gemm_output: bool = False

    @classmethod
    def from_tensor(cls, tensor: Tensor, quantized: QuantizedRows | None = None) -> "CudaActivations":
        return cls(make_partial_sums(tensor[None]), tensor.dtype, quantized=quantized)

    @property
    def num_rows(self) -> int:
        return self.sums.parts.shape[1]

    @property
    def width(self) -> int:
        return self.sums.parts.shape[2] // (2 if self.activation else 1)

    @property
    def is_materialized(self) -> bool:
        sums = self.sums
        has_epilogue = self.activation or sums.column_scales is not None or sums.bias is not None
        return len(sums.parts) == 1 and sums.parts.dtype == self.dtype and not has_epilogue


def make_partial_sums(parts: Tensor, **epilogue: Tensor | None) -> PartialSums:
    return PartialSums(parts, make_constant(len(parts)), parts.shape[1] * parts.shape[2], **epilogue)


def allocate_quantized_rows(num_rows: int, width: int, group_size: int, device: torch.device) -> QuantizedRows:
    data = torch.empty(num_rows, width, dtype=torch.float8_e4m3fn, device=device)
    scales = torch.empty(width // group_size if group_size else 1, num_rows, device=device)
    return QuantizedRows(data, scales, make_constant(group_size))


@triton.jit
def load_sums(sums, row, columns, mask, WIDTH: tl.constexpr):
    """Return the float32 values of a `PartialSums` at one `row` and any block of `columns`; 0 outside `mask`.

    The parts bypass L1, whose lines may be stale in a kernel that has not yet called `pdl_wait`.
    """
    pointers = sums.parts + row * WIDTH + columns
    total = tl.load(pointers, mask=mask, other=0.0, cache_modifier=".cg").to(tl.float32)
    for _ in tl.static_range(1, sums.num_parts):
        pointers += sums.part_stride
        total += tl.load(pointers, mask=mask, other=0.0, cache_modifier=".cg").to(tl.float32)
    if sums.column_scales is not None:
        column_scales = tl.load(sums.column_scales + columns, mask=mask, other=0.0, eviction_policy="evict_last")
        total *= tl.load(sums.row_scales + row) * column_scales
    if sums.bias is not None:
        total += tl.load(sums.bias + columns, mask=mask, other=0.0)
    return total


@triton.jit
def apply_gate(values, ACTIVATION: tl.constexpr):
    """Map [rows, 2 * n] `values`, whose columns alternate between gate and up, to [rows, n]."""
    gate, up = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    if ACTIVATION == "clamped_silu":
        gate = tl.minimum(gate, SWIGLU_LIMIT)
        up = tl.minimum(tl.maximum(up, -SWIGLU_LIMIT), SWIGLU_LIMIT) + 1
        sigmoid_input = SWIGLU_ALPHA * gate
    elif ACTIVATION == "gelu":  # (1 + tanh(x)) / 2 = sigmoid(2 * x)
        sigmoid_input = 1.5957691216 * (gate + 0.044715 * gate * gate * gate)
    else:
        sigmoid_input = gate
    return gate * tl.sigmoid(sigmoid_input) * up


@triton.jit
def store_quantized(quantized, values, first_column, WIDTH: tl.constexpr):
    """Store [1, n] `values` in row `program_id(0)` of a `QuantizedRows`. They must cover entire groups."""
    GROUP_SIZE: tl.constexpr = quantized.group_size if quantized.group_size else values.shape[1]
    NUM_GROUPS: tl.constexpr = values.shape[1] // GROUP_SIZE
    row = tl.program_id(0).to(tl.int64)
    groups = tl.reshape(values, (NUM_GROUPS, GROUP_SIZE))
    scales = compute_quant_scale(tl.max(tl.abs(groups), 1), quantized.data.dtype.element_ty)
    group_starts = first_column + tl.arange(0, NUM_GROUPS) * GROUP_SIZE
    columns = group_starts[:, None] + tl.arange(0, GROUP_SIZE)[None, :]
    tl.store(quantized.data + row * WIDTH + columns, groups * (1 / scales)[:, None], mask=columns < WIDTH)
    scale_offsets = group_starts // GROUP_SIZE * tl.num_programs(0) + row
    tl.store(quantized.scales + scale_offsets, scales, mask=group_starts < WIDTH)


@triton.jit
def _epilogue_kernel(
    sums,  # PartialSums
    output_ptr,  # [num_rows, WIDTH], or None
    quantized,  # QuantizedRows, or None
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LAUNCH_FIRST: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Finish a GEMM's output, and store it plainly or in fp8. Grid: (num_rows, column blocks)."""
    INPUTS_PER_OUTPUT: tl.constexpr = 1 if ACTIVATION is None else 2
    row = tl.program_id(0).to(tl.int64)
    first_column = tl.program_id(1) * BLOCK_SIZE
    input_columns = first_column * INPUTS_PER_OUTPUT + tl.arange(0, BLOCK_SIZE * INPUTS_PER_OUTPUT)[None, :]
    pdl_wait(USE_PDL, LAUNCH_FIRST)
    values = load_sums(sums, row, input_columns, input_columns < WIDTH * INPUTS_PER_OUTPUT, WIDTH * INPUTS_PER_OUTPUT)
    if ACTIVATION is not None:
        values = apply_gate(values, ACTIVATION)
    if output_ptr is not None:
        columns = first_column + tl.arange(0, BLOCK_SIZE)[None, :]
        tl.store(output_ptr + row * WIDTH + columns, values, mask=columns < WIDTH)
    else:
        store_quantized(quantized, values, first_column, WIDTH)


def materialize(properties: DeviceProperties, x: CudaActivations) -> Tensor:
    """Return `x` as a [num_rows, width] tensor, which `x` refers to from then on."""
    if not x.is_materialized:
        output = x.sums.parts.new_empty(x.num_rows, x.width, dtype=x.dtype)
        launch_epilogue(properties, x, output)
        x.sums = make_partial_sums(output[None])
        x.activation = None
        x.is_gemm_output = False
    return x.sums.parts[0]


def get_ungated_sums(properties: DeviceProperties, x: CudaActivations) -> PartialSums:
    """Return `x` as an argument for `load_sums`."""
    if x.activation:
        materialize(properties, x)
    return x.sums


def quantize_rows(properties: DeviceProperties, x: CudaActivations, group_size: int) -> QuantizedRows:
    """Return `x` in fp8, with a scale per `group_size` columns, or per row if `group_size` is 0."""
    if x.quantized is None or x.quantized.group_size.value != group_size:
        x.quantized = allocate_quantized_rows(x.num_rows, x.width, group_size, x.sums.parts.device)
        launch_epilogue(properties, x, x.quantized)
    return x.quantized


def launch_epilogue(properties: DeviceProperties, x: CudaActivations, output: Tensor | QuantizedRows) -> None:
    quantized = output if isinstance(output, QuantizedRows) else None
    block_size = next_power_of_2(x.width)
    if quantized is None or quantized.group_size.value:
        block_size = min(block_size, EPILOGUE_BLOCK_SIZE)
    launch_kernel(
        _epilogue_kernel,
        grid=(x.num_rows, ceil_div(x.width, block_size)),
        sums=x.sums,
        output_ptr=None if quantized else output,
        quantized=quantized,
        WIDTH=x.width,
        ACTIVATION=x.activation,
        BLOCK_SIZE=block_size,
        LAUNCH_FIRST=not x.is_gemm_output,
        num_warps=max(4, min(16, block_size // 512)),
        **properties.launch_options,
    )
