"""The common representation of a quantized weight between a checkpoint format and a backend, which then packs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

QuantScheme = Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]

MIN_GROUP_SIZE = 32  # of every scheme except nvfp4
NVFP4_GROUP_SIZE = 16
INT8_MAX = 127
FP8_MAX = 448  # of float8_e4m3fn
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_SYMMETRIC_SCHEMES: dict[torch.dtype, QuantScheme] = {
    torch.float8_e4m3fn: "fp8",
    torch.int8: "int8",
    torch.uint8: "mxfp4",
}


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[n, k] = (qweight[n, k] - zero_points[n, k // group_size]) * scales[n, k // group_size].

    `group_size` is a multiple of MIN_GROUP_SIZE, or a full row. In mxfp4, `qweight` contains indices into FP4_VALUES,
    `group_size` is 32, and the scales are float32 powers of two. nvfp4 has the same indices, a `group_size` of 16,
    float8_e4m3fn values as its scales, and `row_scales` as a further factor.
    """

    qweight: Tensor  # [output_size, input_size]: float8_e4m3fn, int8, or uint8 with one 4-bit value per byte
    scales: Tensor  # [output_size, num_groups]: float16 or float32
    zero_points: Tensor | None = None  # [output_size, num_groups]: uint8 from 0 to 15; present only for int4
    input_permutation: Tensor | None = None  # [input_size] int32: column k multiplies input input_permutation[k]
    row_scales: Tensor | None = None  # [output_size] float32; present only for nvfp4

    @property
    def scheme(self) -> QuantScheme:
        if self.row_scales is not None:
            return "nvfp4"
        return "int4" if self.zero_points is not None else _SYMMETRIC_SCHEMES[self.qweight.dtype]

    @property
    def shape(self) -> torch.Size:
        return self.qweight.shape

    @property
    def group_size(self) -> int:
        return self.qweight.shape[1] // self.scales.shape[1]

    def select_rows(self, indices: Tensor | slice) -> "QuantizedWeight":
        qweight = self.qweight.view(torch.uint8)[indices].view(self.qweight.dtype)
        zero_points = None if self.zero_points is None else self.zero_points[indices]
        row_scales = None if self.row_scales is None else self.row_scales[indices]
        return QuantizedWeight(qweight, self.scales[indices], zero_points, self.input_permutation, row_scales)


Weight = Tensor | QuantizedWeight  # [output_size, input_size]


def select_rows(weight: Weight, indices: Tensor) -> Weight:
    return weight[indices] if isinstance(weight, Tensor) else weight.select_rows(indices)


def dequantize(weight: Weight) -> Tensor:
    """Return `weight` in float32, with any input permutation undone."""
    if isinstance(weight, Tensor):
        return weight.float()
    qweight = weight.qweight
    if weight.scheme in ("mxfp4", "nvfp4"):
        qweight = torch.tensor(FP4_VALUES, device=qweight.device)[qweight.int()]
    groups = qweight.float().unflatten(1, (-1, weight.group_size))
    if weight.zero_points is not None:
        groups -= weight.zero_points[..., None]
    dequantized = groups.mul_(weight.scales[..., None]).flatten(1)
    if weight.row_scales is not None:
        dequantized *= weight.row_scales[:, None]
    if weight.input_permutation is None:
        return dequantized
    return dequantized[:, weight.input_permutation.argsort()]


def concat_weights(weights: Sequence[Weight], dtype: torch.dtype) -> Weight:
    """Concatenate the rows of weights that share an input.

    One kernel cannot read several layouts, so weights whose layouts differ are dequantized to `dtype`.
    """
    if len(weights) == 1:
        return weights[0]
    compatible = [
        weight for weight in weights if isinstance(weight, QuantizedWeight) and has_same_layout(weight, weights[0])
    ]
    if len(compatible) < len(weights):
        return torch.cat([weight if isinstance(weight, Tensor) else dequantize(weight).to(dtype) for weight in weights])
    zero_points = [weight.zero_points for weight in compatible if weight.zero_points is not None]
    row_scales = [weight.row_scales for weight in compatible if weight.row_scales is not None]
    return QuantizedWeight(
        qweight=torch.cat([weight.qweight for weight in compatible]),
        scales=torch.cat([weight.scales for weight in compatible]),
        zero_points=torch.cat(zero_points) if zero_points else None,
        input_permutation=compatible[0].input_permutation,
        row_scales=torch.cat(row_scales) if row_scales else None,
    )


def has_same_layout(weight: QuantizedWeight, other: Weight) -> bool:
    """Return whether both weights have the same scheme, group size and input permutation."""
    if isinstance(other, Tensor) or weight.scheme != other.scheme or weight.group_size != other.group_size:
        return False
    if weight.input_permutation is None or other.input_permutation is None:
        return weight.input_permutation is other.input_permutation
    return torch.equal(weight.input_permutation, other.input_permutation)
