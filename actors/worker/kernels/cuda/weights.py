"""The layouts in which the GEMM kernels read weights.

Unquantized and fp8 weights stay row-major, so that cuBLAS can read them too. int8, int4 and FP4 weights are packed
into int16 words whose codes lie one plane width apart. Dequantization is then elementwise, and its result is
already in the register layout of the tensor cores' first operand.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.specs import Activation
from actors.worker.quantization.quantized_weight import QuantizedWeight, QuantScheme, Weight, select_rows

PLANE_WIDTH = 32  # consecutive columns that occupy the same bits of consecutive words
# A plane needs one scale per row. With two, Triton passes the dequantized weights through shared memory.
NVFP4_PLANE_WIDTH = 16
PANEL_HEIGHT = 16  # output rows whose words are contiguous along K
MAX_GROUP_SIZE = 128  # larger groups repeat their scale; packed weights are padded to a multiple of it along K
# For each of a word's four FP4 codes, the bit positions of (mantissa, exponent 0, exponent 1, sign).
_FP4_BIT_POSITIONS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
_FP4_EXPONENT_OFFSET = 126  # the kernel's bit pattern for a code is the bfloat16 of its value times 2**-126
_MXFP4_EXPONENT_BIAS = 127 + _FP4_EXPONENT_OFFSET  # 127 is bfloat16's bias
_NVFP4_SCALE_DIVISOR = 512  # brings every float8_e4m3fn scale below 1, exactly


class LinearTensors(NamedTuple):
    """One kernel argument. For experts, each tensor has a leading dimension of num_experts."""

    weight: Tensor  # [N, K], or packed: int16 [N / PANEL_HEIGHT, chunks, PANEL_HEIGHT, plane width]
    channel_scales: Tensor | None = None  # float32 [N], applied to the accumulator
    # [K / group_size, N]. fp8: float32. Packed: int32, holding a 16-bit scale and for int4 the negated, biased zero
    # point above it; for MXFP4, the four exponent bytes of 128 columns; for NVFP4, the bfloat16 scales of two planes.
    group_scales: Tensor | None = None
    bias: Tensor | None = None  # float32 [N]


class LinearLayout(NamedTuple):
    """All that distinguishes one layer's GEMM from another's. Layers with equal layouts share their tuning results."""

    output_size: int  # N, before a gate halves it. Gate and up rows alternate, so that one tile contains both.
    input_size: int  # K
    activation: Activation | None
    has_bias: bool
    scheme: QuantScheme | None = None
    group_size: int = 0  # columns per row of `group_scales`; 0 if there are none

    @property
    def is_packed(self) -> bool:
        return self.scheme not in (None, "fp8")

    @property
    def has_fp8_block_scales(self) -> bool:
        return self.scheme == "fp8" and self.group_size > 0

    @property
    def bits_per_weight(self) -> int:
        """Of a quantized layout."""
        return 8 if self.scheme in ("fp8", "int8") else 4

    @property
    def chunk_width(self) -> int:
        """Of a packed layout: the columns of all planes that share their words."""
        plane_width = NVFP4_PLANE_WIDTH if self.scheme == "nvfp4" else PLANE_WIDTH
        return plane_width * 16 // self.bits_per_weight


@dataclass(frozen=True)
class PackedLinear:
    tensors: LinearTensors
    layout: LinearLayout
    input_permutation: Tensor | None = None


def pack_linear(weight: Weight, bias: Tensor | None, activation: Activation | None, dtype: torch.dtype) -> PackedLinear:
    output_size, input_size = weight.shape
    layout = LinearLayout(output_size, input_size, activation, has_bias=bias is not None)
    if activation:
        interleaved = torch.arange(output_size).view(2, -1).T.flatten()
        weight = select_rows(weight, interleaved)
        bias = None if bias is None else bias[interleaved]
    if isinstance(weight, Tensor):
        return PackedLinear(LinearTensors(weight, bias=bias), layout)
    if weight.scheme == "fp8":
        tensors, group_size = _pack_fp8(weight)
    elif weight.scheme == "mxfp4":
        tensors, group_size = _pack_mxfp4(weight)
    elif weight.scheme == "nvfp4":
        tensors, group_size = _pack_nvfp4(weight)
    else:
        tensors, group_size = _pack_integers(weight, torch.bfloat16 if dtype == torch.bfloat16 else torch.float16)
    layout = layout._replace(scheme=weight.scheme, group_size=group_size)
    return PackedLinear(tensors._replace(bias=bias), layout, weight.input_permutation)


def stack_experts(experts: Sequence[PackedLinear]) -> PackedLinear:
    fields = zip(*(expert.tensors for expert in experts), strict=True)
    tensors = LinearTensors._make(None if field[0] is None else torch.stack(field) for field in fields)
    return replace(experts[0], tensors=tensors)


def select_expert(experts: PackedLinear, index: int) -> PackedLinear:
    tensors = LinearTensors._make(None if tensor is None else tensor[index] for tensor in experts.tensors)
    return replace(experts, tensors=tensors)


def _pack_fp8(weight: QuantizedWeight) -> tuple[LinearTensors, int]:
    if weight.scales.shape[1] == 1:
        return LinearTensors(weight.qweight, channel_scales=weight.scales.float().flatten()), 0
    group_size = math.gcd(weight.group_size, MAX_GROUP_SIZE)
    scales = weight.scales.float().repeat_interleave(weight.group_size // group_size, 1)
    return LinearTensors(weight.qweight, group_scales=scales.T.contiguous()), group_size


def _pack_integers(weight: QuantizedWeight, scale_dtype: torch.dtype) -> tuple[LinearTensors, int]:
    channel_scales, relative_scales = _normalize_scales(weight.scales)
    negated_offsets = torch.zeros_like(relative_scales)
    if weight.zero_points is not None:
        # The kernel ORs a code into the mantissa of 1 / eps (128 in bfloat16), which adds that number to it exactly.
        negated_offsets = -(weight.zero_points.float() + 1 / torch.finfo(scale_dtype).eps)
    words = torch.stack([relative_scales, negated_offsets], -1).to(scale_dtype).view(torch.int32)[..., 0]
    group_size = math.gcd(weight.group_size, MAX_GROUP_SIZE)
    words = _pad_columns(words.repeat_interleave(weight.group_size // group_size, 1), MAX_GROUP_SIZE // group_size)
    num_bits = 8 if weight.scheme == "int8" else 4
    planes = _split_into_planes(weight.qweight, 16 // num_bits, PLANE_WIDTH)
    codes = torch.zeros_like(planes[0])
    for index, plane in enumerate(planes):
        codes |= plane << num_bits * index
    return LinearTensors(_arrange_panels(codes), channel_scales, words.T.contiguous()), group_size


def _pack_mxfp4(weight: QuantizedWeight) -> tuple[LinearTensors, int]:
    channel_scales, relative_scales = _normalize_scales(weight.scales)
    exponents = (relative_scales.log2().round() + _MXFP4_EXPONENT_BIAS).clamp_min(0).to(torch.uint8)
    words = _pad_columns(exponents, MAX_GROUP_SIZE // PLANE_WIDTH).contiguous().view(torch.int32)
    codes = _pack_fp4_codes(weight.qweight, PLANE_WIDTH)
    return LinearTensors(codes, channel_scales, words.T.contiguous()), MAX_GROUP_SIZE


def _pack_nvfp4(weight: QuantizedWeight) -> tuple[LinearTensors, int]:
    """The product of a code and its scale has at most six significant bits, so bfloat16 holds it exactly."""
    assert weight.row_scales is not None
    scales = (weight.scales.float() * (2.0**_FP4_EXPONENT_OFFSET / _NVFP4_SCALE_DIVISOR)).bfloat16()
    words = _pad_columns(scales, MAX_GROUP_SIZE // weight.group_size).contiguous().view(torch.int32)
    channel_scales = weight.row_scales * _NVFP4_SCALE_DIVISOR
    codes = _pack_fp4_codes(weight.qweight, NVFP4_PLANE_WIDTH)
    return LinearTensors(codes, channel_scales, words.T.contiguous()), 2 * NVFP4_PLANE_WIDTH


def _pack_fp4_codes(qweight: Tensor, plane_width: int) -> Tensor:
    planes = _split_into_planes(qweight, 4, plane_width)
    codes = torch.zeros_like(planes[0])
    for plane, positions in zip(planes, _FP4_BIT_POSITIONS, strict=True):
        for bit, position in enumerate(positions):
            codes |= (plane >> bit & 1) << position
    return _arrange_panels(codes)


def _normalize_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest scale, and the scales divided by it, which fit 16 bits whatever their magnitude."""
    channel_scales = scales.float().abs().amax(1).clamp_min(torch.finfo(torch.float32).tiny)
    return channel_scales, scales / channel_scales[:, None]


def _split_into_planes(qweight: Tensor, num_planes: int, plane_width: int) -> tuple[Tensor, ...]:
    """Return `num_planes` tensors of unsigned codes, each int16 [N, chunks, plane_width]."""
    codes = _pad_columns(qweight.view(torch.uint8), MAX_GROUP_SIZE).short()
    return codes.unflatten(1, (-1, num_planes, plane_width)).unbind(2)


def _arrange_panels(words: Tensor) -> Tensor:
    padded = F.pad(words, (0, 0, 0, 0, 0, -len(words) % PANEL_HEIGHT))
    return padded.unflatten(0, (-1, PANEL_HEIGHT)).transpose(1, 2).contiguous()


def _pad_columns(matrix: Tensor, multiple: int) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % multiple))
