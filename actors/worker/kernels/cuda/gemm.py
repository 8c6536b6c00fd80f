"""The Triton GEMM, for dense layers and experts.

A program computes a transposed tile, weight @ input.T, so that the weights are the tensor cores' first operand. That
operand may come from registers, where packed weights are dequantized, and a small batch then wastes the least work.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.activations import CudaActivations, apply_gate, make_partial_sums
from actors.worker.kernels.cuda.dequantize import (
    PANEL_HEIGHT,
    get_dequantize_ptx,
    get_panel_words,
    get_word_pointers,
    load_planes,
)
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel, make_constant
from actors.worker.kernels.cuda.triton_utils import pdl_wait, prefetch_to_l2
from actors.worker.kernels.cuda.weights import LinearLayout, PackedLinear


class GemmConfig(NamedTuple):
    block_m: int  # input rows per tile
    block_n: int  # outputs per tile
    block_k: int
    num_warps: int
    num_stages: int
    use_tma: bool = False
    split_k: int = 1
    prefetches: bool = False  # whether weights are prefetched into L2 while the previous kernel runs


class GemmConstants(NamedTuple):
    """One kernel argument: the compile-time parameters of the tile functions."""

    SCHEME: tl.constexpr | None
    GROUP_SIZE: tl.constexpr
    DEQUANTIZE_PTX: tl.constexpr | None
    ACTIVATION: tl.constexpr | None
    EVEN_K: tl.constexpr  # whether BLOCK_K divides input_size
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    NUM_STAGES: tl.constexpr


class GemmInput(NamedTuple):
    """One kernel argument."""

    data: Tensor  # [num_rows, input_size]
    scales: Tensor | None = None  # [num_groups, num_rows], for fp8


@triton.jit
def _join_planes(planes):
    """Concatenate `planes` along K. This only renames registers."""
    if len(planes) == 2:
        joined = tl.permute(tl.join(planes[0], planes[1]), (0, 2, 1))
    else:
        joined = tl.permute(tl.join(tl.join(planes[0], planes[1]), tl.join(planes[2], planes[3])), (0, 3, 2, 1))
    return tl.reshape(joined, (joined.shape[0], len(planes) * planes[0].shape[1]))


@triton.jit
def _load_input(
    x, input_descriptor, input_rows, row_mask, first_column, input_size, NUM_COLUMNS: tl.constexpr, constants
):
    """Return the transposed input tile: [NUM_COLUMNS, BLOCK_M]."""
    if input_descriptor is not None:
        tile = input_descriptor.load([tl.program_id(0) * constants.BLOCK_M, first_column])
    else:
        columns = first_column + tl.arange(0, NUM_COLUMNS)[None, :]
        mask = row_mask[:, None] if constants.EVEN_K else row_mask[:, None] & (columns < input_size)
        tile = tl.load(x.data + input_rows[:, None].to(tl.int64) * input_size + columns, mask=mask, other=0.0)
    return tl.trans(tile)


@triton.jit
def _locate_weight(layer, expert, output_size, input_size, constants):
    """Return the pointer to `expert`'s weights, the elements per row or panel, and the elements per K step."""
    if layer.weight.dtype.element_ty == tl.int16:
        stride = get_panel_words(input_size, constants.SCHEME)
        num_rows = tl.cdiv(output_size, PANEL_HEIGHT)
        step_size = get_panel_words(constants.BLOCK_K, constants.SCHEME)
    else:
        stride = input_size
        num_rows = output_size
        step_size = constants.BLOCK_K
    return layer.weight + tl.cast(expert, tl.int64) * num_rows * stride, stride, step_size


@triton.jit
def prefetch_weight_tile(layer, expert, first_output, first_step, num_steps, output_size, input_size, constants):
    """Prefetch the weights of `num_steps` K steps of a tile into L2."""
    ELEMENT_BYTES: tl.constexpr = layer.weight.dtype.element_ty.primitive_bitwidth // 8
    HEIGHT: tl.constexpr = PANEL_HEIGHT if layer.weight.dtype.element_ty == tl.int16 else 1
    weight_ptr, stride, step_size = _locate_weight(layer, expert, output_size, input_size, constants)
    start = first_step * step_size
    length = tl.minimum(num_steps * step_size, stride - start)
    num_rows = tl.cdiv(tl.minimum(output_size - first_output, constants.BLOCK_N), HEIGHT)
    pointer = weight_ptr + (first_output // HEIGHT).to(tl.int64) * stride + start
    prefetch_to_l2(pointer, stride * ELEMENT_BYTES, tl.where(length > 0, num_rows, 0), length * ELEMENT_BYTES)


@triton.jit
def compute_tile(
    x,  # GemmInput
    input_rows,  # [BLOCK_M]
    row_mask,  # [BLOCK_M]
    num_input_rows,
    layer,  # LinearTensors
    expert,  # 0 for a dense layer
    first_output,
    first_step,
    end_step,
    output_size,
    input_size,
    constants,  # GemmConstants
    input_descriptor=None,
    weight_descriptor=None,
):
    """Return the float32 [BLOCK_M, BLOCK_N] product over a range of K steps. The range from step 0 adds the bias."""
    BLOCK_K: tl.constexpr = constants.BLOCK_K
    GROUP_SIZE: tl.constexpr = constants.GROUP_SIZE
    # Outputs past the end wrap around, so the loop needs no mask. They are not stored.
    outputs = (first_output + tl.arange(0, constants.BLOCK_N)) % output_size
    weight_ptr, stride, _step_size = _locate_weight(layer, expert, output_size, input_size, constants)
    accumulator = tl.zeros((constants.BLOCK_N, constants.BLOCK_M), tl.float32)
    if layer.weight.dtype.element_ty == tl.int16:
        words_ptrs = get_word_pointers(weight_ptr, outputs, stride, constants.SCHEME)
        PLANE_WIDTH: tl.constexpr = words_ptrs.shape[1]
        CHUNK_WIDTH: tl.constexpr = PLANE_WIDTH * (2 if constants.SCHEME == "int8" else 4)
        num_groups = tl.cdiv(input_size, 128) * (128 // GROUP_SIZE)
        scales_ptrs = layer.group_scales + expert * num_groups * output_size + outputs
        for step in tl.range(first_step, end_step, num_stages=constants.NUM_STAGES):
            for index in tl.static_range(BLOCK_K // CHUNK_WIDTH):
                chunk = step * (BLOCK_K // CHUNK_WIDTH) + index
                planes = load_planes(
                    words_ptrs,
                    scales_ptrs,
                    chunk,
                    output_size,
                    x.data.dtype.element_ty,
                    constants.SCHEME,
                    GROUP_SIZE,
                    constants.DEQUANTIZE_PTX,
                )
                first_column = chunk * CHUNK_WIDTH
                # The inputs of a narrower plane are too few for an asynchronous copy.
                if constants.BLOCK_M > 32 or input_descriptor is not None or PLANE_WIDTH < 32:
                    inputs = _load_input(
                        x, input_descriptor, input_rows, row_mask, first_column, input_size, CHUNK_WIDTH, constants
                    )
                    accumulator = tl.dot(_join_planes(planes), inputs, accumulator, input_precision="ieee")
                else:  # `mma.sync` loads the words with `ldmatrix` only if each plane has its own dot
                    for plane in tl.static_range(len(planes)):
                        column = first_column + plane * PLANE_WIDTH
                        inputs = _load_input(
                            x, input_descriptor, input_rows, row_mask, column, input_size, PLANE_WIDTH, constants
                        )
                        accumulator = tl.dot(planes[plane], inputs, accumulator, input_precision="ieee")
    else:
        weight_ptrs = weight_ptr + outputs[:, None].to(tl.int64) * stride
        for step in tl.range(first_step, end_step, num_stages=constants.NUM_STAGES):
            columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            if weight_descriptor is not None:
                weights = weight_descriptor.load([first_output, step * BLOCK_K])
            elif constants.EVEN_K:
                weights = tl.load(weight_ptrs + columns, eviction_policy="evict_first")
            else:
                weights = tl.load(weight_ptrs + columns, mask=columns < input_size, other=0.0)
            inputs = _load_input(
                x, input_descriptor, input_rows, row_mask, step * BLOCK_K, input_size, BLOCK_K, constants
            )
            if GROUP_SIZE:  # fp8 with block scales; BLOCK_K equals GROUP_SIZE
                group = expert * (input_size // GROUP_SIZE) + step
                weight_scales = tl.load(layer.group_scales + group * output_size + outputs)
                input_scales = tl.load(x.scales + step * num_input_rows + input_rows, mask=row_mask, other=0.0)
                accumulator += tl.dot(weights, inputs) * weight_scales[:, None] * input_scales[None, :]
            else:
                accumulator = tl.dot(weights, inputs, accumulator, input_precision="ieee")
        if x.scales is not None and not GROUP_SIZE:
            accumulator *= tl.load(x.scales + input_rows, mask=row_mask, other=0.0)[None, :]
    if layer.channel_scales is not None:
        accumulator *= tl.load(layer.channel_scales + expert * output_size + outputs)[:, None]
    if layer.bias is not None:
        bias = tl.load(layer.bias + expert * output_size + outputs)
        accumulator += tl.where(first_step == 0, bias, 0.0)[:, None]
    return tl.trans(accumulator)


@triton.jit
def store_tile(tile, output_ptr, output_rows, row_mask, first_output, output_size, constants):
    """Apply any gate to `tile`, and store it."""
    if constants.ACTIVATION is not None:
        tile = apply_gate(tile, constants.ACTIVATION)
        first_output = tl.multiple_of(first_output // 2, tile.shape[1])
        output_size //= 2
    columns = first_output + tl.arange(0, tile.shape[1])[None, :]
    pointers = output_ptr + output_rows[:, None].to(tl.int64) * output_size + columns
    tl.store(pointers, tile, mask=row_mask[:, None] & (columns < output_size))


@triton.jit(do_not_specialize=["num_rows", "num_prefetch_steps"])
def _gemm_kernel(
    x,  # GemmInput
    layer,  # LinearTensors
    output_ptr,  # [split_k, num_rows, output_size], or with a gate [num_rows, output_size / 2]
    num_rows,
    output_size,
    input_size,
    num_prefetch_steps,
    input_descriptor,  # for TMA loads of `x`, or None
    weight_descriptor,  # for TMA loads of row-major weights, or None
    constants,  # GemmConstants
    USE_PDL: tl.constexpr,
):
    """Grid: (row blocks, output blocks, split_k). The sizes are run-time values, so that layers share one binary."""
    rows = tl.program_id(0) * constants.BLOCK_M + tl.arange(0, constants.BLOCK_M)
    row_mask = rows < num_rows
    first_output = tl.program_id(1) * constants.BLOCK_N
    split = tl.program_id(2)
    num_steps = tl.cdiv(input_size, constants.BLOCK_K)
    first_step = num_steps * split // tl.num_programs(2)
    end_step = num_steps * (split + 1) // tl.num_programs(2)
    if USE_PDL:
        prefetch_weight_tile(layer, 0, first_output, first_step, num_prefetch_steps, output_size, input_size, constants)
    pdl_wait(USE_PDL)
    tile = compute_tile(
        x,
        rows,
        row_mask,
        num_rows,
        layer,
        0,
        first_output,
        first_step,
        end_step,
        output_size,
        input_size,
        constants,
        input_descriptor,
        weight_descriptor,
    )
    store_tile(tile, output_ptr, split * num_rows + rows, row_mask, first_output, output_size, constants)


def build_gemm_arguments(
    properties: DeviceProperties, x: GemmInput, layer: PackedLinear, config: GemmConfig
) -> dict[str, Any]:
    """Return the arguments and launch options that all GEMM kernels take."""
    layout = layer.layout
    constants = GemmConstants(
        SCHEME=make_constant(layout.scheme),
        GROUP_SIZE=make_constant(layout.group_size),
        DEQUANTIZE_PTX=make_constant(get_dequantize_ptx(properties, layout, x.data.dtype)),
        ACTIVATION=make_constant(layout.activation if config.split_k == 1 else None),
        EVEN_K=make_constant(layout.input_size % config.block_k == 0),
        BLOCK_M=make_constant(config.block_m),
        BLOCK_N=make_constant(config.block_n),
        BLOCK_K=make_constant(config.block_k),
        NUM_STAGES=make_constant(config.num_stages),
    )
    return {
        "x": x,
        "layer": layer.tensors,
        "output_size": layout.output_size,
        "input_size": layout.input_size,
        "constants": constants,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        **properties.launch_options,
    }


def count_prefetch_steps(layer: PackedLinear, config: GemmConfig, prefetch_bytes: int) -> int:
    """Return the K steps that each program must prefetch for one matrix to prefetch `prefetch_bytes` in total."""
    weight = layer.tensors.weight
    layout = layer.layout
    is_aligned = layout.is_packed or layout.input_size * weight.element_size() % 16 == 0
    if not config.prefetches or not is_aligned:
        return 0
    bits_per_weight = layout.bits_per_weight if layout.scheme else 8 * weight.element_size()
    step_bytes = layout.output_size * config.block_k * bits_per_weight // 8
    return min(prefetch_bytes // step_bytes, ceil_div(layout.input_size, config.block_k)) // config.split_k


def launch_gemm(
    properties: DeviceProperties,
    x: GemmInput,
    layer: PackedLinear,
    config: GemmConfig,
    dtype: torch.dtype,
    prefetch_bytes: int,
    output: Tensor | None = None,
) -> CudaActivations:
    """Multiply `x` by `layer`, into `output` if there is one and `config.split_k` is 1."""
    layout = layer.layout
    num_rows = len(x.data)
    if config.split_k > 1:
        parts = x.data.new_empty(config.split_k, num_rows, layout.output_size, dtype=torch.float32)
    elif output is None:
        parts = x.data.new_empty(1, num_rows, get_output_width(layout), dtype=dtype)
    else:
        parts = output[None]
    num_row_blocks = ceil_div(num_rows, config.block_m)
    launch_kernel(
        _gemm_kernel,
        grid=(num_row_blocks, ceil_div(layout.output_size, config.block_n), config.split_k),
        output_ptr=parts,
        num_rows=num_rows,
        num_prefetch_steps=count_prefetch_steps(layer, config, prefetch_bytes) if num_row_blocks == 1 else 0,
        **_make_descriptors(x.data, layer, config),
        **build_gemm_arguments(properties, x, layer, config),
    )
    pending_activation = layout.activation if config.split_k > 1 else None
    return CudaActivations(make_partial_sums(parts), dtype, pending_activation, is_gemm_output=True)


def get_output_width(layout: LinearLayout) -> int:
    return layout.output_size // 2 if layout.activation else layout.output_size


def _make_descriptors(inputs: Tensor, layer: PackedLinear, config: GemmConfig) -> dict[str, TensorDescriptor | None]:
    """Triton 3.6 takes descriptors only as arguments of their own, not inside a tuple."""
    layout = layer.layout
    input_descriptor = weight_descriptor = None
    if config.use_tma and layout.is_packed:
        input_descriptor = TensorDescriptor.from_tensor(inputs, [config.block_m, layout.chunk_width])
    elif config.use_tma:
        input_descriptor = TensorDescriptor.from_tensor(inputs, [config.block_m, config.block_k])
        weight_descriptor = TensorDescriptor.from_tensor(layer.tensors.weight, [config.block_n, config.block_k])
    return {"input_descriptor": input_descriptor, "weight_descriptor": weight_descriptor}
