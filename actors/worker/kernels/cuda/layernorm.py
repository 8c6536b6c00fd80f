"""RMSNorm, fused with the residual addition and with fp8 quantization."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

from actors.worker.kernels.cuda.activations import (
    CudaActivations,
    allocate_quantized_rows,
    get_ungated_sums,
    load_sums,
    materialize,
    store_quantized,
)
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.triton_utils import next_power_of_2, pdl_wait
from actors.worker.kernels.specs import RMSNormParams


@triton.jit
def apply_rms_norm(values, weight, eps, WIDTH: tl.constexpr):
    return values * tl.rsqrt(tl.sum(values * values, -1, keep_dims=True) / WIDTH + eps) * weight


@triton.jit
def _fused_add_rms_norm_kernel(
    sums,  # PartialSums
    residual_ptr,  # [num_rows, WIDTH], or None
    input_weight_ptr,  # [WIDTH], or None
    weight_ptr,  # [WIDTH]
    new_residual_ptr,  # [num_rows, WIDTH], or None
    output_ptr,  # [num_rows, WIDTH]
    quantized,  # QuantizedRows for a copy of the output, or None
    input_eps,
    eps,
    scale,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (num_rows,)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    offsets = row * WIDTH + columns
    mask = columns < WIDTH
    weight = tl.load(weight_ptr + columns, mask=mask, other=0.0)
    pdl_wait(USE_PDL)
    total = load_sums(sums, row, columns, mask, WIDTH)
    if input_weight_ptr is not None:
        total = apply_rms_norm(total, tl.load(input_weight_ptr + columns, mask=mask, other=0.0), input_eps, WIDTH)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    total *= scale
    output = apply_rms_norm(total, weight, eps, WIDTH)
    tl.store(output_ptr + offsets, output, mask=mask)
    if new_residual_ptr is not None:
        tl.store(new_residual_ptr + offsets, total, mask=mask)
    if quantized is not None:
        store_quantized(quantized, output, 0, WIDTH)


def fused_add_rms_norm(
    properties: DeviceProperties,
    x: CudaActivations,
    residual: CudaActivations | None,
    norm: RMSNormParams,
    input_norm: RMSNormParams | None,
    scale: float,
    fp8_group_size: int | None,
) -> tuple[CudaActivations, CudaActivations]:
    """Unless `fp8_group_size` is None, also quantize the output for the fp8 layers that will read it."""
    sums = get_ungated_sums(properties, x)
    output = sums.parts.new_empty(x.num_rows, x.width, dtype=x.dtype)
    residual_tensor = None if residual is None else materialize(properties, residual)
    new_residual = residual_tensor
    if residual is None and (input_norm or scale != 1):
        new_residual = torch.empty_like(output)
    quantized = None
    if fp8_group_size is not None:
        quantized = allocate_quantized_rows(x.num_rows, x.width, fp8_group_size, output.device)
    launch_kernel(
        _fused_add_rms_norm_kernel,
        grid=(x.num_rows,),
        sums=sums,
        residual_ptr=residual_tensor,
        input_weight_ptr=input_norm.weight if input_norm else None,
        weight_ptr=norm.weight,
        new_residual_ptr=new_residual,
        output_ptr=output,
        quantized=quantized,
        input_eps=(input_norm or norm).eps,
        eps=norm.eps,
        scale=float(scale),
        WIDTH=x.width,
        BLOCK_SIZE=next_power_of_2(x.width),
        num_warps=8,
        **properties.launch_options,
    )
    normalized = CudaActivations.from_tensor(output, quantized)
    return normalized, x if new_residual is None else CudaActivations.from_tensor(new_residual)
