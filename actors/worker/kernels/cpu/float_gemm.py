"""Generates the GEMM of floating-point activations, which accumulates each output in the order of its inputs."""

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from actors.worker.kernels.cpu.formats import PackedFormat
from actors.worker.kernels.cpu.gemm_common import (
    PANEL_ROW_BYTES,
    GemmOperands,
    emit_group_loop,
    emit_loop,
    emit_min,
    emit_prefetch,
    emit_row_count_switch,
    emit_zero_output,
    get_vector_pointer,
    pin_to_register,
)
from actors.worker.kernels.cpu.simd import F32_VECTOR, Builder, i32, i64, make_constant


class RegisterTile:
    """Float32 accumulators for `num_rows` rows and the panels at `panel_offsets`, which LLVM keeps in registers."""

    def __init__(
        self, builder: Builder, format: PackedFormat, num_rows: int, x_stride: ir.Value, panel_offsets: list[ir.Value]
    ) -> None:
        self.builder = builder
        self.format = format
        self.x_stride = x_stride
        self.panel_offsets = panel_offsets
        num_vectors = 2 * len(panel_offsets)
        self.accumulators = [
            [cgutils.alloca_once(builder.ir_builder, F32_VECTOR) for _ in range(num_vectors)] for _ in range(num_rows)
        ]
        for row_accumulators in self.accumulators:
            for acc in row_accumulators:
                builder.store(make_constant(F32_VECTOR, 0), acc)

    def accumulate(
        self, x: ir.Value, weights: ir.Value, num_steps: ir.Value, prefetch_pointer: ir.Value, prefetch_stride: ir.Value
    ) -> None:
        """Add x @ weights over `num_steps` k-steps. In a grouped format, the scales must follow the last k-step."""
        builder = self.builder
        format = self.format
        scales = []
        if format.scale_bytes:
            scales_pointer = builder.offset(weights, num_steps, format.step_bytes)
            for offset in self.panel_offsets:
                scales += format.load_scales(builder, builder.offset(scales_pointer, offset))
        x_rows = [
            pin_to_register(builder, builder.offset(x, row, self.x_stride)) for row in range(len(self.accumulators))
        ]
        with emit_loop(builder, num_steps) as step:
            for offset in self.panel_offsets:
                panel_prefetch_pointer = builder.offset(prefetch_pointer, offset)
                emit_prefetch(builder, builder.offset(panel_prefetch_pointer, step, prefetch_stride), format.step_bytes)
            step_pointer = builder.offset(weights, step, format.step_bytes)
            panels = [format.load_step(builder, builder.offset(step_pointer, offset)) for offset in self.panel_offsets]
            for word_index in range(format.words_per_step):
                weight_vectors = [vector for panel in panels for vector in panel[word_index]]
                if scales:
                    weight_vectors = list(map(builder.fmul, weight_vectors, scales))
                for x_row, row_accumulators in zip(x_rows, self.accumulators, strict=True):
                    step_words = builder.offset(x_row, step, 4 * format.words_per_step)
                    word = builder.broadcast(builder.read(builder.offset(step_words, word_index, 4), i32))
                    for acc, weight_vector in zip(row_accumulators, weight_vectors, strict=True):
                        builder.store(format.accumulate(builder, builder.load(acc), weight_vector, word), acc)

    def load(self, matrix: ir.Value, stride: ir.Value) -> None:
        for acc, pointer in self._iter_pointers(matrix, stride):
            self.builder.store(self.builder.read(pointer, F32_VECTOR), acc)

    def store(self, matrix: ir.Value, stride: ir.Value) -> None:
        for acc, pointer in self._iter_pointers(matrix, stride):
            self.builder.write(pointer, self.builder.load(acc))

    def _iter_pointers(self, matrix: ir.Value, stride: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Yield each accumulator with its address in `matrix`."""
        for row, row_accumulators in enumerate(self.accumulators):
            for vector_index, acc in enumerate(row_accumulators):
                yield acc, get_vector_pointer(self.builder, matrix, row, stride, vector_index)


def emit_float_gemm(
    builder: Builder, format: PackedFormat, panel_offsets: list[ir.Value], operands: GemmOperands
) -> None:
    for num_rows in emit_row_count_switch(builder, operands.num_rows, format.max_tile_rows):
        # With at most two rows, both panels fit in registers, and one panel alone would be bound by FMA latency.
        offsets_by_tile = [panel_offsets] if num_rows <= 2 else [[offset] for offset in panel_offsets]
        if len(offsets_by_tile) == 1 and not format.scale_bytes:
            tile = RegisterTile(builder, format, num_rows, operands.x_stride, panel_offsets)
            tile.accumulate(
                operands.x, operands.weights, operands.num_steps, operands.prefetch_pointer, operands.prefetch_stride
            )
            tile.store(operands.out, operands.out_stride)
            continue
        emit_zero_output(builder, operands, i64(len(panel_offsets)))
        for group_index, weights, prefetch_pointer in emit_group_loop(builder, format, operands):
            first_step = builder.mul(group_index, i64(format.steps_per_group))
            num_steps = emit_min(builder, builder.sub(operands.num_steps, first_step), format.steps_per_group)
            for tile_index, tile_offsets in enumerate(offsets_by_tile):
                tile = RegisterTile(builder, format, num_rows, operands.x_stride, tile_offsets)
                out = builder.offset(operands.out, tile_index, PANEL_ROW_BYTES)
                tile.load(out, operands.out_stride)
                x = builder.offset(operands.x, first_step, 4 * format.words_per_step)
                tile.accumulate(x, weights, num_steps, prefetch_pointer, operands.prefetch_stride)
                tile.store(out, operands.out_stride)
