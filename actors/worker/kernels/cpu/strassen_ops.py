"""Packs a matrix for the kernels of `strassen.py`, and records their calls."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.cpu.int_math import ceil_div, round_up
from actors.worker.kernels.cpu.jit import LANES
from actors.worker.kernels.cpu.memory import Arena
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.cpu.strassen import (
    BLOCK_WIDTH,
    INPUTS_PER_STEP,
    MAX_WEIGHT_MAGNITUDE,
    MAX_WEIGHT_NORM,
    compile_strassen_matmul,
    compile_strassen_packing,
    get_row_words,
)
from actors.worker.kernels.cpu.winograd import MIN_SCALE, STRIP_WIDTH

_MAX_GROUP_SIZE = 512  # a strip then takes half of the L1 cache
_GROUP_ALIGNMENT = 4 * LANES  # each half of a group is whole vectors of words


@dataclass(frozen=True)
class StrassenMatrix:
    weights: Tensor  # int16 [num_blocks, num_groups, 2 halves, 2 strips, num_steps, 2 words, STRIP_WIDTH, 2]
    scales: Tensor  # [num_blocks, num_groups, BLOCK_WIDTH]
    bias: Tensor  # [num_blocks * BLOCK_WIDTH]
    output_size: int
    input_size: int
    num_steps: int


def pack_strassen_matrix(weight: Tensor, bias: Tensor | None, arena: Arena) -> StrassenMatrix:
    output_size, input_size = weight.shape
    num_blocks = ceil_div(output_size, BLOCK_WIDTH)
    num_groups = ceil_div(input_size, _MAX_GROUP_SIZE)
    group_size = round_up(ceil_div(input_size, num_groups), _GROUP_ALIGNMENT)
    num_steps = group_size // INPUTS_PER_STEP
    weights = arena.allocate(2 * num_blocks * BLOCK_WIDTH * num_groups * group_size).view(torch.int16)
    weights = weights.view(num_blocks, num_groups, 2, 2, num_steps, 2, STRIP_WIDTH, 2)
    scales = torch.empty(num_blocks, num_groups, BLOCK_WIDTH)
    for block, rows in enumerate(weight.split(BLOCK_WIDTH)):
        padding = (0, num_groups * group_size - input_size, 0, BLOCK_WIDTH - len(rows))
        groups = F.pad(rows.float(), padding).view(BLOCK_WIDTH, num_groups, group_size)
        magnitude_scales = groups.abs().amax(dim=2).div(MAX_WEIGHT_MAGNITUDE).clamp_min(MIN_SCALE)
        group_scales = torch.maximum(magnitude_scales, groups.norm(dim=2) / MAX_WEIGHT_NORM)
        # Zeros in place of non-finite weights keep the other strip's outputs exact.
        integers = groups.div(group_scales[..., None]).nan_to_num_(0).round_().short()
        steps = integers.view(2, STRIP_WIDTH, num_groups, 2, num_steps, 2, 2)
        weights[block].view(torch.int32).copy_(steps.view(torch.int32).permute(2, 3, 0, 4, 5, 1, 6))
        scales[block] = group_scales.T
    padded_bias = torch.zeros(num_blocks * BLOCK_WIDTH)
    if bias is not None:
        padded_bias[:output_size] = bias
    return StrassenMatrix(weights, scales, padded_bias, output_size, input_size, num_steps)


def record_strassen_matmul(recorder: CallRecorder, x: CpuActivations, matrix: StrassenMatrix) -> CpuActivations:
    num_blocks, num_groups, _ = matrix.scales.shape
    packed_x = recorder.allocate_activations(get_row_words(num_groups, matrix.num_steps))
    recorder.record_kernel_call(
        compile_strassen_packing(),
        x=x.data,
        x_stride=x.stride,
        input_size=matrix.input_size,
        num_groups=num_groups,
        num_steps=matrix.num_steps,
        out=packed_x.data,
    )
    out = recorder.allocate_activations(matrix.output_size)
    recorder.record_kernel_call(
        compile_strassen_matmul(),
        x=packed_x.data,
        weights=matrix.weights,
        weight_scales=matrix.scales,
        bias=matrix.bias,
        num_blocks=num_blocks,
        num_groups=num_groups,
        num_steps=matrix.num_steps,
        out=out.data,
        out_stride=out.stride,
    )
    return out
