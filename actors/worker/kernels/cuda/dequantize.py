"""Dequantizes the packed int8, int4, MXFP4 and NVFP4 weights of `weights.py` in registers."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# It also types variables differently: tuples grow, and a constexpr is declared in each branch.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, no-redef, misc"

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda import weights
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.quantization.quantized_weight import QuantScheme

PLANE_WIDTH = tl.constexpr(weights.PLANE_WIDTH)
NVFP4_PLANE_WIDTH = tl.constexpr(weights.NVFP4_PLANE_WIDTH)
PANEL_HEIGHT = tl.constexpr(weights.PANEL_HEIGHT)


def get_dequantize_ptx(properties: DeviceProperties, layout: weights.LinearLayout, dtype: torch.dtype) -> str | None:
    """Return the `DEQUANTIZE_PTX` argument of `load_planes`."""
    if not layout.is_packed or dtype.itemsize != 2 or properties.interpreted:
        return None
    return _build_dequantize_ptx(layout.scheme, dtype)


@cache
def _build_dequantize_ptx(scheme: QuantScheme, dtype: torch.dtype) -> str:
    """Return PTX that dequantizes two words per instruction.

    The operands are an output register per plane, the words, then each plane's scale, and for int4 each plane's
    negated zero point. Additions and multiplications are written as `fma`, the only bfloat16 form that sm80 has.
    """
    is_bfloat16 = dtype == torch.bfloat16 or scheme in ("mxfp4", "nvfp4")
    fma = "fma.rn.bf16x2" if is_bfloat16 else "fma.rn.f16x2"
    one = "0x3f803f80" if is_bfloat16 else "0x3c003c00"
    magic = "0x43004300" if is_bfloat16 else "0x64006400"  # 128 or 1024, whose unit in the last place is 1
    lines = [".reg .b32 t, u, one, zero", f"mov.b32 one, {one}", "mov.b32 zero, 0x80008000"]
    if scheme == "int8":
        # A code is its low 7 bits less its sign bit. Each is ORed into the magic number, which then cancels.
        for plane in range(2):
            lines.append(f"shr.u32 t, $2, {8 * plane}")
            lines.append(f"lop3.b32 u, t, 0x00800080, {int(magic, 16) | 0x80008000:#x}, 0xea")
            lines.append(f"lop3.b32 t, t, 0x007f007f, {magic}, 0xea")
            lines.append(f"{fma} t, t, one, u")
            lines.append(f"{fma} ${plane}, t, ${3 + plane}, zero")
    elif scheme == "int4":
        for plane in range(4):
            lines.append(f"shr.u32 t, $4, {4 * plane}")
            lines.append(f"lop3.b32 t, t, 0x000f000f, {magic}, 0xea")
            lines.append(f"{fma} t, t, one, ${9 + plane}")
            lines.append(f"{fma} ${plane}, t, ${5 + plane}, zero")
    else:
        # At bits 15 and 8 to 6, a code is the bfloat16 of its value times 2**-126.
        for plane in range(3):
            lines.append(f"shl.b32 t, $4, {3 * plane}")
            lines.append("and.b32 t, t, 0x81c081c0")
            lines.append(f"{fma} ${plane}, t, ${5 + plane}, zero")
        lines += ["shl.b32 t, $4, 1", "and.b32 t, t, 0x80008000"]
        lines += ["shr.u32 u, $4, 5", "lop3.b32 t, u, 0x01000100, t, 0xea"]
        lines += ["shr.u32 u, $4, 4", "lop3.b32 t, u, 0x00c000c0, t, 0xea"]
        lines.append(f"{fma} $3, t, $8, zero")
    return "{ " + "; ".join(lines) + "; }"


@triton.jit
def _bitcast_low_half(words, dtype: tl.constexpr):
    return words.to(tl.int16).to(dtype, bitcast=True)[:, None]


@triton.jit
def _dequantize_plane(words, scale, zero_point, PLANE: tl.constexpr, SCHEME: tl.constexpr):
    """Return one plane in float32, without PTX: for float32 activations, and for Triton's interpreter."""
    bits = words.to(tl.int32)
    if SCHEME == "int8":
        values = (bits << 24 - 8 * PLANE >> 24).to(tl.float32)
    elif SCHEME == "int4":
        magic: tl.constexpr = 128 if scale.dtype == tl.bfloat16 else 1024
        values = ((bits >> 4 * PLANE & 15) + magic).to(tl.float32) + zero_point.to(tl.float32)
    elif PLANE < 3:
        values = ((bits << 3 * PLANE & 0x81C0) << 16).to(tl.float32, bitcast=True)
    else:
        values = ((bits << 1 & 0x8000 | bits >> 5 & 0x0100 | bits >> 4 & 0x00C0) << 16).to(tl.float32, bitcast=True)
    return values * scale.to(tl.float32)


@triton.jit
def load_planes(
    words_ptrs,  # [BLOCK_N, plane width], at chunk 0
    scales_ptrs,  # [BLOCK_N], at group 0
    chunk,
    output_size,
    dtype: tl.constexpr,
    SCHEME: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
):
    """Return the planes of one chunk, each [BLOCK_N, plane width] in `dtype`, without the channel scales."""
    NUM_PLANES: tl.constexpr = 2 if SCHEME == "int8" else 4
    IS_FP4: tl.constexpr = SCHEME == "mxfp4" or SCHEME == "nvfp4"
    SCALE_DTYPE: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 or IS_FP4 else tl.float16
    WIDTH: tl.constexpr = words_ptrs.shape[1]
    words = tl.load(words_ptrs + chunk * (PANEL_HEIGHT * WIDTH))
    scales = ()
    zero_points = ()
    for plane in tl.static_range(NUM_PLANES):
        if plane * WIDTH % GROUP_SIZE == 0:
            group = (chunk * NUM_PLANES + plane) * WIDTH // GROUP_SIZE
            scale_words = tl.load(scales_ptrs + group * output_size)
        if SCHEME == "mxfp4":
            scales += (_bitcast_low_half((scale_words >> 8 * plane & 255) << 7, SCALE_DTYPE),)
        elif SCHEME == "nvfp4":
            scales += (_bitcast_low_half(scale_words >> plane % 2 * 16, SCALE_DTYPE),)
        else:
            scales += (_bitcast_low_half(scale_words, SCALE_DTYPE),)
        zero_points += (_bitcast_low_half(scale_words >> 16, SCALE_DTYPE),)
    planes = ()
    if DEQUANTIZE_PTX is None:
        for plane in tl.static_range(NUM_PLANES):
            planes += (_dequantize_plane(words, scales[plane], zero_points[plane], plane, SCHEME).to(dtype),)
    else:
        operands = (words,)
        operands += scales
        if SCHEME == "int8":
            CONSTRAINTS: tl.constexpr = "=&r,=&r,r,r,r"
        elif SCHEME == "int4":
            CONSTRAINTS: tl.constexpr = "=&r,=&r,=&r,=&r,r,r,r,r,r,r,r,r,r"
            operands += zero_points
        else:
            CONSTRAINTS: tl.constexpr = "=&r,=&r,=&r,=&r,r,r,r,r,r"
        results = tl.inline_asm_elementwise(
            DEQUANTIZE_PTX, CONSTRAINTS, operands, dtype=(scales[0].dtype,) * NUM_PLANES, is_pure=True, pack=2
        )
        for plane in tl.static_range(NUM_PLANES):
            planes += (results[plane].to(dtype),)
    return planes


@triton.jit
def get_panel_words(input_size, SCHEME: tl.constexpr):
    WORDS_PER_128_COLUMNS: tl.constexpr = 64 if SCHEME == "int8" else 32
    return tl.cdiv(input_size, 128) * (PANEL_HEIGHT * WORDS_PER_128_COLUMNS)


@triton.jit
def get_word_pointers(weight_ptr, outputs, panel_words, SCHEME: tl.constexpr):
    """Return pointers to chunk 0 of the rows `outputs`: [BLOCK_N, plane width]."""
    WIDTH: tl.constexpr = NVFP4_PLANE_WIDTH if SCHEME == "nvfp4" else PLANE_WIDTH
    offsets = (outputs // PANEL_HEIGHT).to(tl.int64) * panel_words + outputs % PANEL_HEIGHT * WIDTH
    return weight_ptr + offsets[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _dequantize_kernel(
    layer,  # LinearTensors
    output_ptr,  # [output_size, input_size]
    output_size,
    input_size,
    SCHEME: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEQUANTIZE_PTX: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid: (chunks, output blocks)."""
    chunk = tl.program_id(0)
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = rows % output_size
    words_ptrs = get_word_pointers(layer.weight, outputs, get_panel_words(input_size, SCHEME), SCHEME)
    dtype: tl.constexpr = output_ptr.dtype.element_ty
    scales_ptrs = layer.group_scales + outputs
    planes = load_planes(words_ptrs, scales_ptrs, chunk, output_size, dtype, SCHEME, GROUP_SIZE, DEQUANTIZE_PTX)
    channel_scales = tl.load(layer.channel_scales + outputs)[:, None]
    WIDTH: tl.constexpr = words_ptrs.shape[1]
    for plane in tl.static_range(len(planes)):
        columns = (chunk * len(planes) + plane) * WIDTH + tl.arange(0, WIDTH)[None, :]
        mask = (rows[:, None] < output_size) & (columns < input_size)
        offsets = rows[:, None].to(tl.int64) * input_size + columns
        tl.store(output_ptr + offsets, planes[plane] * channel_scales, mask=mask)


def dequantize_weight(properties: DeviceProperties, layer: weights.PackedLinear, dtype: torch.dtype) -> Tensor:
    """Return the [output_size, input_size] weight of `layer` in `dtype`, for a library GEMM."""
    layout = layer.layout
    tensors = layer.tensors
    if layout.scheme is None:
        return tensors.weight
    if tensors.group_scales is None:
        assert tensors.channel_scales is not None
        return (tensors.weight.float() * tensors.channel_scales[:, None]).to(dtype)
    if layout.scheme == "fp8":
        groups = tensors.weight.float().unflatten(1, (-1, layout.group_size))
        return (groups * tensors.group_scales.T[..., None]).flatten(1).to(dtype)
    output = tensors.weight.new_empty(layout.output_size, layout.input_size, dtype=dtype)
    block_n = 64
    launch_kernel(
        _dequantize_kernel,
        grid=(tensors.weight.shape[1], ceil_div(layout.output_size, block_n)),
        layer=tensors,
        output_ptr=output,
        output_size=layout.output_size,
        input_size=layout.input_size,
        SCHEME=layout.scheme,
        GROUP_SIZE=layout.group_size,
        DEQUANTIZE_PTX=get_dequantize_ptx(properties, layout, dtype),
        BLOCK_N=block_n,
    )
    return output
