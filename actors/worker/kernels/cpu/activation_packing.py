"""Converts float32 activations to the operand that a packed format multiplies: float32, bfloat16, int16 or int8."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload

from actors.worker.kernels.cpu.formats import GROUP_SIZE, PackedFormat
from actors.worker.kernels.cpu.int8_formats import HAS_VNNI, SPAN_SIZE, Int8
from actors.worker.kernels.cpu.int16_packing import quantize_int16_row
from actors.worker.kernels.cpu.int_math import ceil_div, round_up
from actors.worker.kernels.cpu.jit import (
    INLINE_OPTIONS,
    LANES,
    BytePtr,
    Float32Ptr,
    Int32Ptr,
    Int64Ptr,
    inline,
    kernel_factory,
)
from actors.worker.kernels.cpu.metadata import LOGITS_INDICES, NUM_LOGITS, get_array
from actors.worker.kernels.cpu.microkernel import store_downcast
from actors.worker.kernels.cpu.simd import (
    absolute,
    advance,
    broadcast,
    cast_pointer,
    extract_lane,
    fma,
    is_null,
    load,
    maximum,
    reduce_max,
    round_to_int,
    shuffle_xor,
    store,
    store_truncated,
    to_float,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, ROWS_PER_CHUNK, claim_chunk

_MAX_SPAN_SCALE = 16_000  # so that the sum of a group's four scaled 16-bit accumulators fits in 32 bits
_INT8_WEIGHT_OFFSET = Int8.weight_offset


@inline
def get_span_stride(num_rows: int, span_bytes: int) -> int:
    """Return the bytes between a row's spans. It is an odd number of chunks, which avoids cache set conflicts."""
    return (ceil_div(num_rows, ROWS_PER_CHUNK) | 1) * ROWS_PER_CHUNK * span_bytes


@inline
def _sum_per_accumulator(x: Any) -> Any:
    """Sum lanes 4i and 4i + 1, and separately the other lanes. Each lane receives the sum that it is part of."""
    x += shuffle_xor(x, 1)
    x += shuffle_xor(x, 4)
    return x + shuffle_xor(x, 8 % LANES) if LANES > 8 else x


@inline
def _compute_min_span_scales(span: Float32Ptr, weight_offset: int) -> Any:
    """Return, per lane, the smallest scale at which `span` can be quantized to int8.

    16-bit accumulators with 8-bit weights add two limits on the quantized values: each pair's sum must be within 128,
    because its dot product saturates, and each accumulator's sum of absolute values must be within 255.
    """
    abs_max = broadcast(1e-20)
    abs_sum = broadcast(0.0)
    for i in range(0, SPAN_SIZE, LANES):
        values = load(span, i)
        abs_max = maximum(absolute(values), abs_max)
        if not HAS_VNNI and weight_offset == _INT8_WEIGHT_OFFSET:
            abs_max = maximum(absolute(values + shuffle_xor(values, 1)), abs_max)
            abs_sum += absolute(values)
    abs_max = maximum(shuffle_xor(abs_max, 1), abs_max)
    if HAS_VNNI:
        abs_max = maximum(shuffle_xor(abs_max, 2), abs_max)
    abs_max = maximum(shuffle_xor(abs_max, 4), abs_max)
    if LANES > 8:
        abs_max = maximum(shuffle_xor(abs_max, 8 % LANES), abs_max)
    return maximum(_sum_per_accumulator(abs_sum) * (126.9 / 250.9), abs_max) * (1 / 126.9)


@inline
def _quantize_span(span: Float32Ptr, span_scales: Any, row_scale: float, weight_offset: int, out: BytePtr) -> None:
    """Write the int8 values of `span`, then the trailer that `Int8` describes."""
    quantized_sum = broadcast(0.0)
    inverse_scales = 1.0 / (span_scales * row_scale)
    for i in range(0, SPAN_SIZE, LANES):
        quantized = round_to_int(load(span, i) * inverse_scales)
        store_truncated(out, i, quantized)
        quantized_sum += to_float(quantized)
    initial_values = _sum_per_accumulator(quantized_sum) * -weight_offset
    trailer = advance(out, SPAN_SIZE)
    if HAS_VNNI:
        cast_pointer(trailer, np.float32)[0] = extract_lane(span_scales, 0)
        cast_pointer(trailer, np.int32)[1] = extract_lane(initial_values, 0) + extract_lane(initial_values, 2)
    else:
        scale_pair = cast_pointer(trailer, np.int16)
        scale_pair[0] = np.int32(extract_lane(span_scales, 0))
        scale_pair[1] = np.int32(extract_lane(span_scales, 2))
        initial_value_pair = advance(scale_pair, 2)
        initial_value_pair[0] = np.int32(extract_lane(initial_values, 0))
        initial_value_pair[1] = np.int32(extract_lane(initial_values, 2))


@inline
def _quantize_int8_row(
    x: Float32Ptr, size: int, weight_offset: int, scratch: Float32Ptr, out: BytePtr, span_stride: int
) -> None:
    """Write the quantized spans of `x` at intervals of `span_stride`, and then the row's float32 scale."""
    num_spans = size // SPAN_SIZE
    max_scales = broadcast(0.0)
    for i in range(num_spans):
        min_scales = _compute_min_span_scales(advance(x, i * SPAN_SIZE), weight_offset)
        store(scratch, i * LANES, min_scales)
        max_scales = maximum(min_scales, max_scales)
    row_scale = reduce_max(max_scales) * np.float32(1 / _MAX_SPAN_SCALE)
    cast_pointer(advance(out, num_spans * span_stride), np.float32)[0] = row_scale
    for i in range(num_spans):
        # Adding 0.501 rounds each span's scale up to an integer multiple of `row_scale`.
        span_scales = to_float(round_to_int(fma(load(scratch, i * LANES), np.float32(1) / row_scale, 0.501)))
        _quantize_span(advance(x, i * SPAN_SIZE), span_scales, row_scale, weight_offset, advance(out, i * span_stride))


def convert_row(
    format: PackedFormat, values: Float32Ptr, size: int, scratch: Float32Ptr, out: BytePtr, span_stride: int
) -> None:
    """Convert `size` activations, a multiple of GROUP_SIZE, for `format`."""
    raise TypeError("convert_row can be called only from a kernel")


# An overload, because numba's disk cache never matches a kernel whose closure contains a compiled function.
@overload(convert_row, jit_options=INLINE_OPTIONS, strict=False)
def _specialize_convert_row(format: Any, values: Any, size: Any, scratch: Any, out: Any, span_stride: Any) -> Callable:
    is_int8 = format.format.activation_dtype is np.int8
    is_int16 = format.format.activation_dtype is np.int16
    is_bfloat16 = format.format.activation_dtype is np.uint16
    weight_offset = format.format.weight_offset

    def convert_row_for_format(format: Any, values: Any, size: Any, scratch: Any, out: Any, span_stride: Any) -> None:
        if is_int16:
            quantize_int16_row(values, size, out, span_stride)
        elif is_int8:
            _quantize_int8_row(values, size, weight_offset, scratch, out, span_stride)
        else:
            for i in range(0, size, LANES):
                if is_bfloat16:
                    store_downcast(format, load(values, i), advance(out, 2 * i))
                else:
                    store(cast_pointer(out, np.float32), i, load(values, i))

    return convert_row_for_format


@kernel_factory
def compile_pack_activations(format: PackedFormat) -> Callable:
    span_bytes = format.span_bytes

    def pack_activations_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        row_count_field: int,  # NUM_TOKENS, or NUM_LOGITS to gather the rows at LOGITS_INDICES
        rows_per_token: int,
        x: Float32Ptr,
        x_stride: int,
        input_size: int,
        input_permutation: Int32Ptr,  # [input_size], nullable
        out: BytePtr,
        out_stride_bytes: int,
        row_indices: Int64Ptr,  # [num_rows], nullable: the rows of `x` to gather
        max_skipped_rows: int,  # the matmul converts up to this many rows itself
    ) -> int:
        """Gather rows of `x`, permute their columns, pad them to a multiple of GROUP_SIZE, and convert them."""
        num_rows = metadata[row_count_field] * rows_per_token
        if num_rows <= max_skipped_rows:
            return 0
        if row_count_field == NUM_LOGITS:
            row_indices = get_array(metadata, LOGITS_INDICES)
        num_chunks = ceil_div(num_rows, ROWS_PER_CHUNK)
        padded_size = round_up(input_size, GROUP_SIZE)
        span_stride = get_span_stride(num_rows, span_bytes)
        while claim_chunk(worker, num_chunks):
            chunk = worker[CHUNK_INDEX]
            for row in range(chunk * ROWS_PER_CHUNK, min(num_rows, (chunk + 1) * ROWS_PER_CHUNK)):
                source_row = row if is_null(row_indices) else row_indices[row]
                values = advance(x, source_row * x_stride)
                if not is_null(input_permutation) or input_size < padded_size:
                    for i in range(padded_size):
                        if i >= input_size:
                            scratch[i] = 0
                        else:
                            scratch[i] = values[i if is_null(input_permutation) else input_permutation[i]]
                    values = scratch
                out_row = advance(out, row * (span_bytes or out_stride_bytes))
                convert_row(format, values, padded_size, advance(scratch, padded_size), out_row, span_stride)
        return num_chunks

    return pack_activations_kernel
