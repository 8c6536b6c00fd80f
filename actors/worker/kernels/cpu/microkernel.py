"""The GEMM microkernels of every matmul and of attention, which are generated for the format and the vector width.

An output does not depend on the shape of its tile, so results are batch-invariant. Strides and offsets are in bytes.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from actors.worker.kernels.cpu.float_gemm import RegisterTile, emit_float_gemm
from actors.worker.kernels.cpu.formats import (
    I8_VECTOR,
    PANEL_WIDTH,
    CompressedBFloat16,
    PackedFormat,
    unpack_bfloat16_pairs,
)
from actors.worker.kernels.cpu.gemm_common import (
    PANEL_ROW_BYTES,
    GemmOperands,
    emit_ceil_div,
    emit_loop,
    emit_min,
    emit_row_count_switch,
    get_scales_pointer,
)
from actors.worker.kernels.cpu.int8_formats import Int8
from actors.worker.kernels.cpu.int8_gemm import emit_int8_gemm, load_weight_bytes
from actors.worker.kernels.cpu.int16_formats import Int16
from actors.worker.kernels.cpu.int16_gemm import emit_int16_gemm
from actors.worker.kernels.cpu.simd import (
    F32_VECTOR,
    VECTOR_BYTES,
    Builder,
    i8,
    i64,
    make_constant,
)


def define_microkernel(emit: Callable) -> Any:
    """Decorate `emit(builder, format, *values)` so that numba code can call it as `emit(format, *values)`."""

    def lower(context: Any, ir_builder: Any, signature: Any, args: Any) -> Any:
        emit(Builder(ir_builder), signature.args[0].format, *args[1:])
        return context.get_dummy_value()

    class Template(AbstractTemplate):
        key = emit

        def generic(self, argument_types: Any, keywords: Any) -> Any:
            return types.none(*[types.int64 if isinstance(arg, types.Integer) else arg for arg in argument_types])

    infer_global(emit, types.Function(Template))
    lower_builtin(emit, types.VarArg(types.Any))(lower)
    return emit


@define_microkernel
def multiply_panel(builder: Builder, format: PackedFormat, *arguments: Any) -> None:
    """Compute out = x @ weights for one panel. `arguments` are the fields of `GemmOperands`."""
    operands = GemmOperands(*arguments)
    if isinstance(format, Int8):
        emit_int8_gemm(builder, format, i64(1), i64(0), operands)
    else:
        emit_float_gemm(builder, format, [i64(0)], operands)


@define_microkernel
def multiply_panels(
    builder: Builder, format: PackedFormat, num_panels: Any, panel_stride: Any, *arguments: Any
) -> None:
    """Like `multiply_panel`, for 2 to `format.max_tile_panels` panels at intervals of `panel_stride`."""
    operands = GemmOperands(*arguments)
    if isinstance(format, Int8):
        if format.max_tile_panels == 2:
            num_panels = i64(2)  # a constant lets LLVM specialize the loops
        emit_int8_gemm(builder, format, num_panels, panel_stride, operands)
    elif isinstance(format, Int16):
        emit_int16_gemm(builder, format, panel_stride, operands)
    else:
        emit_float_gemm(builder, format, [i64(0), panel_stride], operands)


@define_microkernel
def multiply_paged_panel(
    builder: Builder,
    format: PackedFormat,
    num_rows: Any,
    x: Any,
    x_stride: Any,
    page_addresses: Any,
    prefetch_addresses: Any,
    offset_in_page: Any,
    num_steps: Any,
    out: Any,
    out_stride: Any,
) -> None:
    """Like `multiply_panel`, for a panel that has PANEL_WIDTH k-steps at `offset_in_page` in each of several pages."""
    for case_rows in emit_row_count_switch(builder, num_rows, format.max_tile_rows):
        tile = RegisterTile(builder, format, case_rows, x_stride, [i64(0)])
        with emit_loop(builder, emit_ceil_div(builder, num_steps, PANEL_WIDTH)) as page_index:

            def load_pointer(addresses: ir.Value, page_index: ir.Value = page_index) -> ir.Value:
                address = builder.load(builder.gep(addresses, [page_index]))
                return builder.inttoptr(builder.add(address, offset_in_page), i8.as_pointer())

            weights = load_pointer(page_addresses)
            prefetch_pointer = load_pointer(prefetch_addresses)
            remaining_steps = builder.sub(num_steps, builder.mul(page_index, i64(PANEL_WIDTH)))
            page_steps = emit_min(builder, remaining_steps, PANEL_WIDTH)
            page_x = builder.offset(x, page_index, PANEL_ROW_BYTES)
            tile.accumulate(page_x, weights, page_steps, prefetch_pointer, i64(format.step_bytes))
        tile.store(out, out_stride)


@define_microkernel
def dequantize_step(builder: Builder, format: PackedFormat, group: Any, step: Any, out: Any) -> None:
    """Write k-step `step` of `group`, times the group's scales, to `out` as float32 [inputs_per_step, PANEL_WIDTH]."""
    scales = []
    if format.scale_bytes:
        scales_pointer = group if isinstance(format, Int16) else get_scales_pointer(builder, format, group)
        scales = format.load_scales(builder, scales_pointer)
    # halves[half][i] is the float32 vector of input i, for one half of the panel.
    if isinstance(format, Int16):
        vectors_by_word = format.load_step(builder, format.get_step_pointer(builder, group, step))
        halves = [
            [
                builder.sitofp(builder.shuffle(pairs, range(i, PANEL_WIDTH, 2)), F32_VECTOR)
                for pairs in half
                for i in (0, 1)
            ]
            for half in zip(*vectors_by_word, strict=True)
        ]
    elif isinstance(format, Int8):
        weight_offset = make_constant(I8_VECTOR, format.weight_offset)
        signed_halves = [builder.sub(half, weight_offset) for half in load_weight_bytes(builder, format, group, step)]
        halves = [
            [builder.sitofp(builder.shuffle(half, range(i, VECTOR_BYTES, 4)), F32_VECTOR) for i in range(4)]
            for half in signed_halves
        ]
    else:
        vectors_by_word = format.load_step(builder, builder.offset(group, step, format.step_bytes))
        halves = [list(half) for half in zip(*vectors_by_word, strict=True)]
        if format.inputs_per_step > format.words_per_step:
            halves = [[vector for pairs in half for vector in unpack_bfloat16_pairs(builder, pairs)] for half in halves]
    for half, vectors in enumerate(halves):
        for input_index, vector in enumerate(vectors):
            pointer = builder.offset(out, 2 * input_index + half, VECTOR_BYTES)
            builder.write(pointer, builder.fmul(vector, scales[half]) if scales else vector)


@define_microkernel
def decode_step(builder: Builder, format: PackedFormat, group: Any, step: Any, out: Any) -> None:
    """Write k-step `step` of `group` to `out` in `format.decoded_format`."""
    if isinstance(format, CompressedBFloat16):
        format.decompress_step(builder, builder.offset(group, step, format.step_bytes), out)
    else:
        dequantize_step(builder, format, group, step, out)


@define_microkernel
def store_downcast(builder: Builder, format: PackedFormat, vector: Any, out: Any) -> None:
    """Write the float32 `vector` to `out` in the element type of `format`."""
    builder.write(out, format.downcast(builder, vector))
