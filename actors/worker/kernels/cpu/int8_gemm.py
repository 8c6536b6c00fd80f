"""Generates the GEMM of int8 activations."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from actors.worker.kernels.cpu.formats import GROUP_SIZE, I8_VECTOR, PANEL_WIDTH
from actors.worker.kernels.cpu.gemm_common import (
    PANEL_ROW_BYTES,
    GemmOperands,
    emit_group_loop,
    emit_loop,
    emit_prefetch,
    emit_zero_output,
    get_scales_pointer,
    get_vector_pointer,
)
from actors.worker.kernels.cpu.int8_formats import SPAN_BYTES, SPAN_SIZE, Int8
from actors.worker.kernels.cpu.simd import F32_VECTOR, I32_VECTOR, Builder, f32, i32, i64, make_constant

_SCALE_ROW_BYTES = 2 * PANEL_WIDTH  # one float16 per output
_STEPS_PER_SPAN = SPAN_SIZE // Int8.inputs_per_step


def emit_int8_gemm(
    builder: Builder, format: Int8, num_panels: ir.Value, panel_stride: ir.Value, operands: GemmOperands
) -> None:
    """Keep a span's weights in registers and loop over the rows. The accumulators are rescaled too often to keep there.

    `x` is span-major: one span of every row, then the next span at `x_stride`. The rows' scales follow the last span.
    """
    spans_per_group = GROUP_SIZE // SPAN_SIZE
    inputs_per_pass = min(SPAN_SIZE, format.inputs_per_scale)  # over the rows
    partial_sums = cgutils.alloca_once(builder.ir_builder, I32_VECTOR, 2 * format.max_tile_rows)  # within one group
    emit_zero_output(builder, operands, num_panels)
    for group_index, group_weights, prefetch_pointer in emit_group_loop(builder, format, operands):
        with emit_loop(builder, num_panels) as panel_index:
            weights = builder.offset(group_weights, panel_index, panel_stride)
            out = builder.offset(operands.out, panel_index, PANEL_ROW_BYTES)
            # With more than two panels, software prefetches would hinder the hardware prefetcher.
            with builder.if_then(builder.icmp_signed("<=", num_panels, i64(2))):
                emit_prefetch(builder, builder.offset(prefetch_pointer, panel_index, panel_stride), format.group_bytes)
            for first_input in range(0, GROUP_SIZE, inputs_per_pass):
                span = first_input // SPAN_SIZE
                scale_index, offset_in_scale = divmod(first_input, format.inputs_per_scale)
                scales_pointer = get_scales_pointer(builder, format, weights)
                scales = format.load_scales(builder, builder.offset(scales_pointer, scale_index * _SCALE_ROW_BYTES))
                span_weights = _load_span_weights(builder, format, weights, first_input, inputs_per_pass)
                span_index = builder.add(builder.mul(group_index, i64(spans_per_group)), i64(span))
                x = builder.offset(operands.x, span_index, operands.x_stride)
                with emit_loop(builder, operands.num_rows) as row:
                    sums = _emit_span_dot_product(builder, format, builder.offset(x, row, SPAN_BYTES), span_weights)
                    destinations = []
                    for half in range(2):
                        destinations.append(get_vector_pointer(builder, partial_sums, row, PANEL_ROW_BYTES, half))
                        if offset_in_scale:
                            sums[half] = builder.add(sums[half], builder.read(destinations[half], I32_VECTOR))
                    if offset_in_scale + inputs_per_pass == format.inputs_per_scale:
                        destinations = [
                            get_vector_pointer(builder, out, row, operands.out_stride, half) for half in range(2)
                        ]
                        sums = [builder.sitofp(acc, F32_VECTOR) if acc.type == I32_VECTOR else acc for acc in sums]
                        previous_sums = [builder.read(pointer, F32_VECTOR) for pointer in destinations]
                        sums = list(map(builder.fma, sums, scales, previous_sums))
                    # Store last, so that LLVM can interleave the instructions of the two halves.
                    for pointer, acc in zip(destinations, sums, strict=True):
                        builder.write(pointer, acc)
    _emit_row_scaling(builder, num_panels, operands)


def _emit_row_scaling(builder: Builder, num_panels: ir.Value, operands: GemmOperands) -> None:
    """Multiply each output row of an integer GEMM by the scale of its activation row."""
    with emit_loop(builder, operands.num_rows) as row:
        num_vectors = builder.add(num_panels, num_panels)
        with emit_loop(builder, num_vectors) as vector_index:
            num_spans = builder.sdiv(operands.num_steps, i64(_STEPS_PER_SPAN))
            scale_pointer = builder.offset(builder.offset(operands.x, num_spans, operands.x_stride), row, SPAN_BYTES)
            pointer = get_vector_pointer(builder, operands.out, row, operands.out_stride, vector_index)
            sums = builder.read(pointer, F32_VECTOR)
            builder.write(pointer, builder.fmul(sums, builder.broadcast(builder.read(scale_pointer, f32))))


def _emit_span_dot_product(builder: Builder, format: Int8, span: ir.Value, span_weights: list) -> list[ir.Value]:
    """Return a panel's two vectors of dot products with one `span` of activations, in units of the row's scale."""
    *words, span_scale, initial_value = (
        builder.broadcast(builder.read(builder.offset(span, offset), i32)) for offset in range(0, SPAN_BYTES, 4)
    )
    sums = [initial_value, initial_value]
    for word, weight_vectors in zip(words, span_weights, strict=True):
        sums = [format.accumulate(builder, acc, vector, word) for acc, vector in zip(sums, weight_vectors, strict=True)]
    return [format.apply_span_scale(builder, acc, span_scale) for acc in sums]


def _load_span_weights(builder: Builder, format: Int8, group: ir.Value, first_input: int, num_inputs: int) -> list:
    """Return the weights of the span that contains `first_input`, with zeros outside the `num_inputs` from there.

    A span's trailer cancels `weight_offset` for all its inputs, so a part of a span cannot be multiplied alone.
    """
    first_step = first_input // SPAN_SIZE * _STEPS_PER_SPAN
    zeros = [make_constant(I8_VECTOR, format.weight_offset)] * 2
    span_weights = []
    for step in range(first_step, first_step + _STEPS_PER_SPAN):
        is_selected = first_input <= step * format.inputs_per_step < first_input + num_inputs
        span_weights.append(load_weight_bytes(builder, format, group, step) if is_selected else zeros)
    return span_weights


def load_weight_bytes(builder: Builder, format: Int8, group: ir.Value, step: Any) -> list[ir.Value]:
    """Return the two vectors of k-step `step` of `group` as bytes in which `format.weight_offset` represents 0."""
    corrections = format.load_zero_point_corrections(builder, get_scales_pointer(builder, format, group))
    vectors = format.load_weights(builder, builder.offset(group, step, format.step_bytes))
    return [
        builder.add(builder.bitcast(vector, I8_VECTOR), correction)
        for vector, correction in zip(vectors, corrections, strict=True)
    ]
