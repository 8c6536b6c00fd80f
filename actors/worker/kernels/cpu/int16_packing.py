"""Converts activations and weights to the 16-bit fixed point of `int16_formats.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.cpu.formats import GROUP_SIZE, PANEL_WIDTH
from actors.worker.kernels.cpu.int16_formats import (
    GROUP_CORRECTIONS_OFFSET,
    GROUP_HEADER_BYTES,
    INT16_GROUP_SIZE,
    MAX_ACTIVATION_NORM,
    MAX_WEIGHT_MAGNITUDE,
    MAX_WEIGHT_NORM,
    SPAN_CORRECTION_OFFSET,
    SPAN_SCALE_OFFSET,
    CompressedInt16,
)
from actors.worker.kernels.cpu.jit import LANES, BytePtr, Float32Ptr, Int32Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.panel_layout import PANEL_HEADER_BYTES
from actors.worker.kernels.cpu.simd import (
    WIDE_LANES,
    absolute,
    advance,
    broadcast,
    cast_pointer,
    fma,
    load,
    maximum,
    reduce_sum,
    reinterpret,
    round_to_int,
    store,
    to_float,
    where,
)
from actors.worker.kernels.cpu.wide_vectors import broadcast_wide, load_wide, sum_parts
from actors.worker.kernels.cpu.winograd import MIN_SCALE, compute_scale, quantize_row

_WORDS_PER_GROUP = INT16_GROUP_SIZE // 2
_NEGATIVE_CODE = CompressedInt16.NEGATIVE_CODE


@inline
def _compute_norm(values: Float32Ptr, size: int) -> np.float32:
    squares = broadcast_wide(0.0)
    for i in range(0, size, WIDE_LANES):
        squares = fma(load_wide(values, i), load_wide(values, i), squares)
    return np.sqrt(reduce_sum(sum_parts(squares)))


@inline
def quantize_int16_row(values: Float32Ptr, size: int, out: BytePtr, span_stride: int) -> None:
    """Write the spans of `size` activations, a multiple of GROUP_SIZE, at intervals of `span_stride`."""
    # The scales have a loop of their own, so that the latencies of their square roots overlap.
    span = out
    for start in range(0, size, INT16_GROUP_SIZE):
        norm = _compute_norm(advance(values, start), min(INT16_GROUP_SIZE, size - start))
        # Unlike `max`, `np.maximum` propagates a NaN to the output.
        scale = np.maximum(norm * np.float32(1 / MAX_ACTIVATION_NORM), np.float32(MIN_SCALE))
        cast_pointer(advance(span, SPAN_SCALE_OFFSET), np.float32)[0] = scale
        span = advance(span, span_stride)
    span = out
    for start in range(0, size, INT16_GROUP_SIZE):
        scale = cast_pointer(advance(span, SPAN_SCALE_OFFSET), np.float32)[0]
        span_size = min(INT16_GROUP_SIZE, size - start)
        correction = quantize_row(advance(values, start), span_size, scale, cast_pointer(span, np.int32))
        cast_pointer(advance(span, SPAN_CORRECTION_OFFSET), np.int32)[0] = correction
        span = advance(span, span_stride)


def pack_int16_panels(format: CompressedInt16, rows: Tensor, panels: Tensor) -> None:
    """Fill `panels`, except for their biases, with the weights in [num_panels * PANEL_WIDTH, input_size] `rows`."""
    rows = rows.float()
    if num_padding_inputs := -rows.shape[1] % GROUP_SIZE:
        rows = F.pad(rows, (0, num_padding_inputs))
    scratch = torch.empty(PANEL_WIDTH * (_WORDS_PER_GROUP + 2), dtype=torch.int32)
    packer = _compile_int16_packer(format)
    arguments = {
        "rows_address": rows.data_ptr(),
        "input_size": rows.shape[1],
        "panels_address": panels.data_ptr(),
        "num_panels": len(panels),
        "panel_bytes": panels.stride(0),
        "scratch_address": scratch.data_ptr(),
    }
    packer.cfunc.ctypes(*(arguments[name] for name in packer.parameter_types))


@inline
def _compute_weight_scale(values: Float32Ptr, size: int) -> np.float32:
    """Return the smallest power of two that brings `values` within the limits, or NaN if they are not finite."""
    scale = compute_scale(values, size, MAX_WEIGHT_MAGNITUDE, MAX_WEIGHT_NORM)
    if not np.isfinite(scale):
        return np.float32(np.nan)
    return np.uint32((np.float32(scale).view(np.uint32) + 0x7FFFFF) & 0x7F800000).view(np.float32)


@inline
def _compress_weights(weights: Any) -> Any:
    """Return the unsigned byte and the code of each int32 in `weights`."""
    magnitudes = absolute(to_float(weights))
    shifts = (reinterpret(maximum(magnitudes, 128.0)) >> 23) - (127 + 7)
    return round_to_int(magnitudes) >> shifts, where(weights < 0, shifts + _NEGATIVE_CODE, shifts)


@inline
def _compress_step(words: Int32Ptr, out: Int32Ptr) -> None:
    """Convert one k-step from the layout of `Int16` to that of `CompressedInt16`."""
    all_codes = reinterpret(broadcast(0.0))
    for word_index in range(2):
        all_magnitudes = reinterpret(broadcast(0.0))
        for byte_index in range(4):
            pairs = load(words, (2 * word_index + byte_index % 2) * LANES)
            unsigned_weights = (pairs >> 16 * (byte_index // 2)) & 0xFFFF
            magnitudes, codes = _compress_weights((unsigned_weights ^ 0x8000) - 0x8000)
            all_magnitudes |= magnitudes << 8 * byte_index
            # The code of a non-finite weight is out of range, and must not reach the nibble of another output.
            all_codes |= (codes & 0xF) << (8 * byte_index + 4 * word_index)
        store(out, (1 + word_index) * LANES, all_magnitudes)
    store(out, 0, all_codes)


@kernel_factory
def _compile_int16_packer(format: CompressedInt16) -> Callable:
    step_bytes = format.step_bytes
    group_bytes = format.group_bytes

    def pack_int16_weights(
        rows_address: int,  # float32 [num_panels * PANEL_WIDTH, input_size]
        input_size: int,  # a multiple of GROUP_SIZE
        panels_address: int,
        num_panels: int,
        panel_bytes: int,
        scratch_address: int,
    ) -> int:
        group_words = cast_pointer(scratch_address, np.int32)  # [PANEL_WIDTH, _WORDS_PER_GROUP]
        step_words = advance(group_words, PANEL_WIDTH * _WORDS_PER_GROUP)  # [2, PANEL_WIDTH]
        for panel_index in range(num_panels):
            panel = cast_pointer(panels_address + panel_index * panel_bytes, np.uint8)
            rows = advance(cast_pointer(rows_address, np.float32), panel_index * PANEL_WIDTH * input_size)
            for output in range(PANEL_WIDTH):
                cast_pointer(panel, np.float32)[output] = 1
            group = advance(panel, PANEL_HEADER_BYTES)
            for start in range(0, input_size, INT16_GROUP_SIZE):
                size = min(INT16_GROUP_SIZE, input_size - start)
                scales = cast_pointer(group, np.uint16)
                corrections = cast_pointer(advance(group, GROUP_CORRECTIONS_OFFSET), np.int32)
                for output in range(PANEL_WIDTH):
                    values = advance(rows, output * input_size + start)
                    scale = _compute_weight_scale(values, size)
                    scales[2 * (output % LANES) + output // LANES] = np.float32(scale).view(np.uint32) >> 16
                    corrections[output] = quantize_row(
                        values, size, scale, advance(group_words, output * _WORDS_PER_GROUP)
                    )
                for step in range(size // 4):
                    out = cast_pointer(advance(group, GROUP_HEADER_BYTES + step * step_bytes), np.int32)
                    for output in range(PANEL_WIDTH):
                        step_words[output] = group_words[output * _WORDS_PER_GROUP + 2 * step]
                        step_words[PANEL_WIDTH + output] = group_words[output * _WORDS_PER_GROUP + 2 * step + 1]
                    _compress_step(step_words, out)
                group = advance(group, group_bytes)
        return 0

    return pack_int16_weights
