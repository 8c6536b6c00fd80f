"""Quantizes weights at load time, with no calibration data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from actors.worker.quantization.quantized_weight import (
    FP4_VALUES,
    FP8_MAX,
    INT8_MAX,
    MIN_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    QuantizedWeight,
    QuantScheme,
    concat_weights,
)

MIN_SCALE = 2**-24  # the smallest positive float16
# Candidate numbers of int4 steps between a group's minimum and maximum. Above 15, the extremes are clipped.
INT4_STEP_COUNTS = (14.4, 15.0, 15.6, 16.3, 17.1)


def quantize(weight: Tensor, scheme: QuantScheme) -> QuantizedWeight:
    # Work in chunks, so that the float32 temporaries fit a CPU's cache and stay small on a GPU.
    chunk_numel = 2**23 if weight.is_cuda else 2**17
    rows_per_chunk = max(1, chunk_numel // weight.shape[1])
    quantizers = {
        "fp8": _quantize_fp8,
        "int8": _quantize_int8,
        "int4": _quantize_int4,
        "mxfp4": _quantize_mxfp4,
        "nvfp4": _quantize_nvfp4,
    }
    with _limit_threads_under_load():
        chunks = [quantizers[scheme](rows.float()) for rows in weight.split(rows_per_chunk)]
        quantized = concat_weights(chunks, weight.dtype)
    assert isinstance(quantized, QuantizedWeight)
    return quantized


@contextmanager
def _limit_threads_under_load() -> Iterator[None]:
    """Use one thread while the machine has more runnable threads than cores.

    OpenMP ends each small operation in a barrier, which then waits a time slice for a descheduled thread.
    """
    num_threads = torch.get_num_threads()
    if os.getloadavg()[0] > (os.cpu_count() or 1):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if torch.get_num_threads() != num_threads:
            torch.set_num_threads(num_threads)


def _split_into_groups(weight: Tensor) -> Tensor:
    """Use groups of 128 for wide layers: a GPU needs them for speed, and large models tolerate them."""
    input_size = weight.shape[1]
    group_size = 128 if input_size >= 2048 and input_size % 128 == 0 else MIN_GROUP_SIZE
    return weight.unflatten(1, (-1, group_size))


def _quantize_fp8(weight: Tensor) -> QuantizedWeight:
    scales = weight.abs().amax(1, keepdim=True).clamp_min(1e-20) / FP8_MAX
    return QuantizedWeight((weight / scales).to(torch.float8_e4m3fn), scales)


def _quantize_int8(weight: Tensor) -> QuantizedWeight:
    groups = _split_into_groups(weight)
    scales = (groups.abs().amax(2, keepdim=True) / INT8_MAX).clamp_min(MIN_SCALE).half()
    qweight = (groups / scales.float()).round_().clamp_(-INT8_MAX, INT8_MAX)
    return QuantizedWeight(qweight.to(torch.int8).flatten(1), scales[..., 0])


def _quantize_mxfp4(weight: Tensor) -> QuantizedWeight:
    """Used only for the dummy weights of an mxfp4 model."""
    groups = weight.unflatten(1, (-1, MIN_GROUP_SIZE))
    scales = (groups.abs().amax(2, keepdim=True) / max(FP4_VALUES)).clamp_min(MIN_SCALE).log2().ceil().exp2()
    return QuantizedWeight(_round_to_fp4(groups / scales).flatten(1), scales[..., 0])


def _quantize_nvfp4(weight: Tensor) -> QuantizedWeight:
    """Used only for the dummy weights of an nvfp4 model."""
    groups = weight.unflatten(1, (-1, NVFP4_GROUP_SIZE))
    exact_scales = groups.abs().amax(2).clamp_min(MIN_SCALE) / max(FP4_VALUES)
    row_scales = exact_scales.amax(1, keepdim=True) / FP8_MAX
    scales = (exact_scales / row_scales).to(torch.float8_e4m3fn).half()
    qweight = _round_to_fp4(groups / (scales * row_scales)[..., None])
    return QuantizedWeight(qweight.flatten(1), scales, row_scales=row_scales[:, 0])


def _round_to_fp4(values: Tensor) -> Tensor:
    """Return the index of the nearest of FP4_VALUES."""
    magnitudes = values.new_tensor(FP4_VALUES[:8])
    magnitude_codes = torch.bucketize(values.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    return torch.where(values < 0, magnitude_codes + len(magnitudes), magnitude_codes).to(torch.uint8)


def _quantize_int4(weight: Tensor) -> QuantizedWeight:
    """Round each group at several step sizes, fit a least-squares scale to each, and keep the lowest error."""
    groups = _split_into_groups(weight)
    minimum = groups.amin(2, keepdim=True).clamp_max(0)
    maximum = groups.amax(2, keepdim=True).clamp_min(0)
    step_counts = torch.tensor(INT4_STEP_COUNTS, device=weight.device).view(-1, 1, 1, 1)
    inverse_steps = step_counts / (maximum - minimum).clamp_min(1e-20)
    candidate_zero_points = (7.5 - (maximum + minimum) / 2 * inverse_steps).round_().clamp_(0, 15)
    levels = (groups * inverse_steps).round_().clamp_(-candidate_zero_points, 15 - candidate_zero_points)
    dot_products = (levels * groups).sum(3, keepdim=True)
    candidate_scales = dot_products / levels.square_().sum(3, keepdim=True).clamp_min(1)
    # The squared error is a constant minus dot_product * scale.
    best_indices = (dot_products * candidate_scales).max(0, keepdim=True).indices
    scales = candidate_scales.gather(0, best_indices)[0].clamp_min(MIN_SCALE).half()
    zero_points = candidate_zero_points.gather(0, best_indices)[0]
    qweight = (groups / scales.float()).round_().add_(zero_points).clamp_(0, 15)
    return QuantizedWeight(qweight.to(torch.uint8).flatten(1), scales[..., 0], zero_points[..., 0].to(torch.uint8))
