"""Generates the GEMM of int16 activations, for two panels. `int16_formats.py` describes the arithmetic."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cpu.formats import I16_VECTOR, multiply_add_pairs
from actors.worker.kernels.cpu.gemm_common import (
    PANEL_ROW_BYTES,
    PREFETCH_DISTANCE_BYTES,
    GemmOperands,
    emit_ceil_div,
    emit_loop,
    emit_min,
    emit_prefetch,
    emit_row_count_switch,
    emit_zero_output,
    pin_to_register,
)
from actors.worker.kernels.cpu.int16_formats import (
    GROUP_CORRECTIONS_OFFSET,
    SPAN_CORRECTION_OFFSET,
    SPAN_SCALE_OFFSET,
    Int16,
)
from actors.worker.kernels.cpu.jit import CPU_NAME
from actors.worker.kernels.cpu.simd import (
    CACHE_LINE_BYTES,
    F32_VECTOR,
    I32_VECTOR,
    VECTOR_BYTES,
    Builder,
    f32,
    i32,
    i64,
)

# Either tile has 8 accumulators, which leaves just enough of AVX2's 16 registers.
_TILE_ROWS = 2  # by two panels
_MAX_DIRECT_ROWS = 4  # by one panel, whose weights are decoded in registers
_DECODED_FORMAT = Int16()
# A small batch reads each weight once. On Zen, a non-temporal prefetch keeps the weights from evicting the KV cache and
# Python's objects from L3. On Intel it would bypass L2 too, and with it the hardware prefetcher.
_BYPASSES_L3 = CPU_NAME.startswith("znver")


def emit_int16_gemm(builder: Builder, format: Int16, panel_stride: ir.Value, operands: GemmOperands) -> None:
    emit_zero_output(builder, operands, i64(2))
    with builder.if_else(builder.icmp_signed("<=", operands.num_rows, i64(_MAX_DIRECT_ROWS))) as (direct, tiled):
        with direct:
            _emit_direct_gemm(builder, format, panel_stride, operands)
        with tiled:
            _emit_tiled_gemm(builder, format, panel_stride, operands)


class _PrefetchPlan(NamedTuple):
    """Spreads a group's prefetches evenly over all passes through its k-steps, so that memory is never idle."""

    distance: int  # ahead of the group's start
    stride: ir.Value  # per k-step of a pass
    num_bytes: int = CACHE_LINE_BYTES  # at least `stride`, or some lines are left to the hardware prefetcher
    is_non_temporal: bool = False


class _Group:
    """One group of both panels, and the activations that it multiplies."""

    def __init__(
        self,
        builder: Builder,
        format: Int16,
        panel_stride: ir.Value,
        operands: GemmOperands,
        index: ir.Value,
        prefetch_plan: _PrefetchPlan,
    ) -> None:
        self.builder = builder
        self.format = format
        self._operands = operands
        first_panel = builder.offset(operands.weights, index, format.group_bytes)
        self.panels = [first_panel, builder.offset(first_panel, panel_stride)]
        self._spans = builder.offset(operands.x, index, operands.x_stride)
        remaining_steps = builder.sub(operands.num_steps, builder.mul(index, i64(format.steps_per_group)))
        self._num_steps = emit_min(builder, remaining_steps, format.steps_per_group)
        self._prefetch_plan = prefetch_plan
        self._prefetch_offset = cgutils.alloca_once_value(builder.ir_builder, i64(prefetch_plan.distance))

    @contextlib.contextmanager
    def emit_pass(self) -> Iterator[ir.Value]:
        """Emit a loop over the k-steps."""
        builder = self.builder
        plan = self._prefetch_plan
        with emit_loop(builder, self._num_steps) as step:
            offset = builder.load(self._prefetch_offset)
            for panel in self.panels:
                emit_prefetch(builder, builder.offset(panel, offset), plan.num_bytes, plan.is_non_temporal)
            builder.store(builder.add(offset, plan.stride), self._prefetch_offset)
            yield step

    def get_span(self, row: ir.Value) -> ir.Value:
        return self.builder.offset(self._spans, row, self.format.span_bytes)

    def get_output(self, row: ir.Value, panel_index: int) -> ir.Value:
        row_output = self.builder.offset(self._operands.out, row, self._operands.out_stride)
        return self.builder.offset(row_output, panel_index, PANEL_ROW_BYTES)

    def load_weights(self, panel_index: int, step: ir.Value) -> list[list[ir.Value]]:
        step_pointer = self.format.get_step_pointer(self.builder, self.panels[panel_index], step)
        return self.format.load_step(self.builder, step_pointer)


def _emit_group_loop(
    builder: Builder, format: Int16, panel_stride: ir.Value, operands: GemmOperands, prefetch_plan: _PrefetchPlan
) -> Iterator[_Group]:
    with emit_loop(builder, emit_ceil_div(builder, operands.num_steps, format.steps_per_group)) as index:
        yield _Group(builder, format, panel_stride, operands, index, prefetch_plan)


class _Accumulators:
    """The int32 sums of one row and one panel within a group."""

    def __init__(self, group: _Group, row: ir.Value, panel_index: int) -> None:
        builder = group.builder
        self._group = group
        self._panel = group.panels[panel_index]
        self._span = group.get_span(row)
        self._output = group.get_output(row, panel_index)
        self._sums = [cgutils.alloca_once(builder.ir_builder, I32_VECTOR) for _ in range(2)]
        row_correction = builder.broadcast(builder.read(builder.offset(self._span, SPAN_CORRECTION_OFFSET), i32))
        for half, sums in enumerate(self._sums):
            corrections_pointer = builder.offset(self._panel, GROUP_CORRECTIONS_OFFSET + half * VECTOR_BYTES)
            builder.store(builder.add(row_correction, builder.read(corrections_pointer, I32_VECTOR)), sums)

    def load_words(self, step: ir.Value) -> list[ir.Value]:
        """Return the row's activations (a, b) of k-step `step`."""
        builder = self._group.builder
        step_pointer = builder.offset(self._span, step, 8)
        words = [builder.read(builder.offset(step_pointer, index, 4), i32) for index in range(2)]
        return [builder.bitcast(builder.broadcast(word), I16_VECTOR) for word in words]

    def accumulate(self, words: list[ir.Value], weights: list[list[ir.Value]]) -> None:
        builder = self._group.builder
        a, b = words
        for sums, c, d in zip(self._sums, *weights, strict=True):
            products = multiply_add_pairs(builder, builder.add(a, d), builder.add(b, c))
            builder.store(_emit_barrier(builder, builder.add(builder.load(sums), products)), sums)

    def add_to_output(self) -> None:
        builder = self._group.builder
        row_scale = builder.broadcast(builder.read(builder.offset(self._span, SPAN_SCALE_OFFSET), f32))
        for half, weight_scales in enumerate(self._group.format.load_scales(builder, self._panel)):
            pointer = builder.offset(self._output, half, VECTOR_BYTES)
            sums = builder.fmul(builder.sitofp(builder.load(self._sums[half]), F32_VECTOR), weight_scales)
            builder.write(pointer, builder.fma(sums, row_scale, builder.read(pointer, F32_VECTOR)))


def _emit_barrier(builder: Builder, vector: ir.Value) -> ir.Value:
    """Return `vector`, and keep LLVM from merging or moving loads across this point, which would spill registers."""
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=x,0,~{memory}", [vector], side_effect=True)


def _emit_direct_gemm(builder: Builder, format: Int16, panel_stride: ir.Value, operands: GemmOperands) -> None:
    for num_rows in emit_row_count_switch(builder, operands.num_rows, _MAX_DIRECT_ROWS):
        # A single row is the most memory-bound. It is fastest with both panels in one pass and a short distance.
        panel_indices_by_pass = [[0, 1]] if num_rows == 1 else [[0], [1]]
        stride = ceil_div(format.group_bytes, format.steps_per_group * len(panel_indices_by_pass))
        distance = min(num_rows * PREFETCH_DISTANCE_BYTES, format.group_bytes)
        prefetch_plan = _PrefetchPlan(distance, i64(stride), num_bytes=stride, is_non_temporal=_BYPASSES_L3)
        for group in _emit_group_loop(builder, format, panel_stride, operands, prefetch_plan):
            for panel_indices in panel_indices_by_pass:
                _emit_direct_tile(group, num_rows, panel_indices)


def _emit_direct_tile(group: _Group, num_rows: int, panel_indices: list[int]) -> None:
    tile = [[_Accumulators(group, i64(row), panel_index) for row in range(num_rows)] for panel_index in panel_indices]
    with group.emit_pass() as step:
        for panel_index, panel_accumulators in zip(panel_indices, tile, strict=True):
            weights = group.load_weights(panel_index, step)
            for accumulators in panel_accumulators:
                accumulators.accumulate(accumulators.load_words(step), weights)
    for accumulators in itertools.chain.from_iterable(tile):
        accumulators.add_to_output()


def _emit_tiled_gemm(builder: Builder, format: Int16, panel_stride: ir.Value, operands: GemmOperands) -> None:
    """For each group, decode compressed weights to the L1 cache, and then loop over the rows."""
    num_full_tiles = builder.sdiv(operands.num_rows, i64(_TILE_ROWS))
    num_tiles = emit_ceil_div(builder, operands.num_rows, _TILE_ROWS)
    num_passes = builder.add(num_tiles, i64(1))
    bytes_per_step = ceil_div(format.group_bytes, format.steps_per_group)
    stride = builder.sdiv(builder.add(num_passes, i64(bytes_per_step - 1)), num_passes)
    for group in _emit_group_loop(builder, format, panel_stride, operands, _PrefetchPlan(format.group_bytes, stride)):
        decoded_panels = _emit_decoding(group)
        has_full_tiles = builder.icmp_signed(">", num_full_tiles, i64(0))
        with builder.if_then(has_full_tiles), emit_loop(builder, num_full_tiles) as tile_index:
            first_row = builder.mul(tile_index, i64(_TILE_ROWS))
            _emit_tile(group, decoded_panels, [builder.add(first_row, i64(row)) for row in range(_TILE_ROWS)])
        with builder.if_then(builder.icmp_signed(">", num_tiles, num_full_tiles)):
            _emit_tile(group, decoded_panels, [builder.sub(operands.num_rows, i64(1))])


def _emit_decoding(group: _Group) -> list[ir.Value]:
    """Return, for each panel, a buffer with the group's k-steps in `_DECODED_FORMAT`."""
    builder = group.builder
    num_vectors = _DECODED_FORMAT.group_bytes // VECTOR_BYTES
    # A barrier applies to a stack buffer only if its address has escaped.
    buffers = [
        pin_to_register(builder, cgutils.alloca_once(builder.ir_builder, I16_VECTOR, num_vectors)) for _ in group.panels
    ]
    with group.emit_pass() as step:
        for panel_index, buffer in enumerate(buffers):
            first_word, second_word = group.load_weights(panel_index, step)
            step_pointer = _DECODED_FORMAT.get_step_pointer(builder, buffer, step)
            for index, vector in enumerate(first_word + second_word):
                builder.write(builder.offset(step_pointer, index, VECTOR_BYTES), vector)
    return buffers


def _emit_tile(group: _Group, decoded_panels: list[ir.Value], rows: list[ir.Value]) -> None:
    """Each row loads the weights again. As memory operands they take neither a register nor an instruction."""
    builder = group.builder
    tile = [[_Accumulators(group, row, panel_index) for panel_index in range(2)] for row in rows]
    with group.emit_pass() as step:
        for row_accumulators in tile:
            words = row_accumulators[0].load_words(step)
            for accumulators, panel in zip(row_accumulators, decoded_panels, strict=True):
                step_pointer = _DECODED_FORMAT.get_step_pointer(builder, panel, step)
                accumulators.accumulate(words, _DECODED_FORMAT.load_step(builder, step_pointer))
    for accumulators in itertools.chain.from_iterable(tile):
        accumulators.add_to_output()
