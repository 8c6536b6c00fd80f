"""The operands, loops and addresses that all GEMM generators use. Their strides and offsets are in bytes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from actors.worker.kernels.cpu.formats import (
    PANEL_WIDTH,
    PackedFormat,
)
from actors.worker.kernels.cpu.simd import (
    CACHE_LINE_BYTES,
    VECTOR_BYTES,
    Builder,
    f32,
    i64,
)

PREFETCH_DISTANCE_BYTES = 1024  # while several panels are read concurrently
PANEL_ROW_BYTES = 4 * PANEL_WIDTH  # one float32 per output


@dataclass(frozen=True)
class GemmOperands:
    """The runtime arguments of `multiply_panel`, in order."""

    num_rows: ir.Value  # at most `format.max_tile_rows`
    x: ir.Value  # packed activations
    x_stride: ir.Value
    weights: ir.Value  # the panel's first k-step
    num_steps: ir.Value
    out: ir.Value  # float32 [num_rows, num_panels * PANEL_WIDTH]
    out_stride: ir.Value
    prefetch_pointer: ir.Value
    prefetch_stride: ir.Value  # how far `prefetch_pointer` advances per k-step


@contextlib.contextmanager
def emit_loop(builder: Builder, count: ir.Value) -> Iterator[ir.Value]:
    """Emit a loop that runs at least once. Unrolling is disabled, as it costs seconds of compile time and registers."""
    entry_block = builder.block
    body_block = builder.append_basic_block()
    exit_block = builder.append_basic_block()
    builder.branch(body_block)
    builder.position_at_end(body_block)
    index = builder.phi(i64)
    yield index
    next_index = builder.add(index, i64(1))
    index.add_incoming(i64(0), entry_block)
    index.add_incoming(next_index, builder.block)
    loop_metadata = builder.module.add_metadata([builder.module.get_unique_name("loop")])
    loop_metadata.operands = (loop_metadata, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge = builder.cbranch(builder.icmp_signed("<", next_index, count), body_block, exit_block)
    back_edge.set_metadata("llvm.loop", loop_metadata)
    builder.position_at_end(exit_block)


def emit_group_loop(builder: Builder, format: PackedFormat, operands: GemmOperands) -> Iterator[tuple]:
    """Emit a loop over a panel's groups. Yield the group's index, its weights and its prefetch pointer."""
    prefetch_stride = builder.sdiv(
        builder.mul(operands.prefetch_stride, i64(format.group_bytes)), i64(format.step_bytes)
    )
    num_groups = emit_ceil_div(builder, operands.num_steps, format.steps_per_group)
    with emit_loop(builder, num_groups) as group_index:
        weights = builder.offset(operands.weights, group_index, format.group_bytes)
        yield group_index, weights, builder.offset(operands.prefetch_pointer, group_index, prefetch_stride)


def emit_row_count_switch(builder: Builder, num_rows: ir.Value, max_rows: int) -> Iterator[int]:
    """Emit a switch on `num_rows`. Yield each value from 1 to `max_rows`, for the caller to emit that case."""
    exit_block = builder.append_basic_block()
    switch = builder.switch(num_rows, exit_block)
    for case_rows in range(1, max_rows + 1):
        case_block = builder.append_basic_block()
        switch.add_case(case_rows, case_block)
        builder.position_at_end(case_block)
        yield case_rows
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


def emit_ceil_div(builder: Builder, dividend: ir.Value, divisor: int) -> ir.Value:
    return builder.sdiv(builder.add(dividend, i64(divisor - 1)), i64(divisor))


def emit_min(builder: Builder, x: ir.Value, limit: int) -> ir.Value:
    return builder.call_function("llvm.smin.i64", i64, x, i64(limit))


def pin_to_register(builder: Builder, pointer: ir.Value) -> ir.Value:
    """Hide the origin of `pointer`. LLVM would otherwise derive each row's address from the last at every k-step."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def emit_prefetch(builder: Builder, pointer: ir.Value, num_bytes: int, is_non_temporal: bool = False) -> None:
    for offset in range(0, num_bytes, CACHE_LINE_BYTES):
        builder.prefetch(builder.offset(pointer, offset), is_non_temporal)


def get_vector_pointer(builder: Builder, matrix: ir.Value, row: Any, row_stride: Any, vector_index: Any) -> ir.Value:
    return builder.offset(builder.offset(matrix, row, row_stride), vector_index, VECTOR_BYTES)


def emit_zero_output(builder: Builder, operands: GemmOperands, num_panels: ir.Value) -> None:
    with emit_loop(builder, operands.num_rows) as row, emit_loop(builder, num_panels) as panel_index:
        pointer = builder.offset(builder.offset(operands.out, row, operands.out_stride), panel_index, PANEL_ROW_BYTES)
        builder.write(pin_to_register(builder, pointer), ir.VectorType(f32, PANEL_WIDTH)(None))


def get_scales_pointer(builder: Builder, format: PackedFormat, group: ir.Value) -> ir.Value:
    return builder.offset(group, format.steps_per_group, format.step_bytes)
