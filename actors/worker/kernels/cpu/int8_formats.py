"""The formats that multiply 8-bit and 4-bit weights by int8 activations."""

import numpy as np
from llvmlite import ir
from torch import Tensor

from actors.worker.kernels.cpu.formats import (
    GROUP_SIZE,
    HAS_X86_INTRINSICS,
    I8_VECTOR,
    I16_VECTOR,
    PANEL_WIDTH,
    PackedFormat,
    load_nibbles,
    load_vector_pair,
    look_up_bytes,
    multiply_add_pairs,
)
from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import CPU_FEATURES
from actors.worker.kernels.cpu.simd import F32_VECTOR, I32_VECTOR, VECTOR_BYTES, Builder, i8, i32, make_constant
from actors.worker.quantization.quantized_weight import FP4_VALUES, NVFP4_GROUP_SIZE

HAS_VNNI = {"avx512bw", "avx512vnni"} <= CPU_FEATURES  # without VNNI, byte products are accumulated in 16 bits

# A span is the int8 activations that are accumulated before a scale is applied. A trailer follows it; see `Int8`.
SPAN_SIZE = 32 if HAS_VNNI else 16
SPAN_BYTES = SPAN_SIZE + 8


class Int8(PackedFormat):
    """Weights as unsigned bytes, multiplied by signed int8 activations.

    Each span of activations has a trailer of two words: the span's scale, as an integer multiple of the row's scale,
    and the accumulator's initial value, which cancels `weight_offset`. Without VNNI, each word contains two int16
    values: one for inputs 4i and 4i + 1, and one for the other inputs.
    """

    weight_bits = 8
    inputs_per_step = 4
    activation_dtype = np.int8
    scale_bytes = 2
    max_tile_rows = 64
    max_tile_panels = 3
    weight_offset = 128
    span_bytes = SPAN_BYTES

    def get_row_words(self, input_size: int) -> int:
        num_spans = round_up(input_size, GROUP_SIZE) // SPAN_SIZE + 1  # the last span contains the row's scale
        return num_spans * SPAN_BYTES // 4

    def to_memory_layout(self, weights: Tensor) -> Tensor:
        return weights ^ 128

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return load_vector_pair(builder, pointer, i32, 4)

    def load_zero_point_corrections(self, builder: Builder, scales_pointer: ir.Value) -> list[ir.Value]:
        """Return the addends for a group's two weight vectors that move each zero point to `weight_offset`."""
        return [make_constant(I8_VECTOR, 0)] * 2

    def accumulate(self, builder: Builder, acc: ir.Value, weights: ir.Value, word: ir.Value) -> ir.Value:
        operands = [builder.bitcast(weights, I8_VECTOR), builder.bitcast(word, I8_VECTOR)]
        if HAS_VNNI:
            return builder.call_function("llvm.x86.avx512.vpdpbusd.512", I32_VECTOR, acc, *operands)
        acc = builder.add(builder.bitcast(acc, I16_VECTOR), multiply_add_pairs(builder, *operands))
        return builder.bitcast(acc, I32_VECTOR)

    def apply_span_scale(self, builder: Builder, acc: ir.Value, span_scale: ir.Value) -> ir.Value:
        if HAS_VNNI:
            return builder.fmul(builder.sitofp(acc, F32_VECTOR), builder.bitcast(span_scale, F32_VECTOR))
        # The 16-bit accumulators must be extended to 32 bits anyway, and that instruction also multiplies.
        return multiply_add_pairs(builder, builder.bitcast(acc, I16_VECTOR), builder.bitcast(span_scale, I16_VECTOR))


class Int4(Int8):
    """Unpacked to the bytes of `Int8` in registers. A group's scales are followed by its zero points."""

    weight_bits = 4
    scale_bytes = 3
    max_tile_panels = 2
    weight_offset = 16

    def to_memory_layout(self, weights: Tensor) -> Tensor:
        return weights[:, :, 0] | weights[:, :, 1] << 4

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return load_nibbles(builder, pointer)

    def load_zero_point_corrections(self, builder: Builder, scales_pointer: ir.Value) -> list[ir.Value]:
        zero_points = load_vector_pair(builder, builder.offset(scales_pointer, 2 * PANEL_WIDTH), i8, 1)
        output_of_byte = [byte_index // 4 for byte_index in range(VECTOR_BYTES)]
        weight_offset = make_constant(I8_VECTOR, self.weight_offset)
        return [builder.sub(weight_offset, builder.shuffle(half, output_of_byte)) for half in zero_points]


class Mxfp4(Int4):
    """Twice an e2m1 value is an integer, so these codes are also unpacked to the bytes of `Int8`."""

    scale_bytes = 2
    output_scale = 0.5
    load_zero_point_corrections = Int8.load_zero_point_corrections

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        nibbles = super().load_weights(builder, pointer)
        return [self._decode_e2m1(builder, builder.bitcast(codes, I8_VECTOR)) for codes in nibbles]

    def _decode_e2m1(self, builder: Builder, codes: ir.Value) -> ir.Value:
        if HAS_X86_INTRINSICS:
            return look_up_bytes(builder, [self.weight_offset + int(2 * value) for value in FP4_VALUES], codes)
        magnitude = builder.and_(codes, make_constant(I8_VECTOR, 7))
        for threshold in (4, 8):  # above each threshold, the spacing of the values doubles
            excess = builder.call_function(
                f"llvm.usub.sat.v{VECTOR_BYTES}i8", I8_VECTOR, magnitude, make_constant(I8_VECTOR, threshold)
            )
            magnitude = builder.add(magnitude, excess)
        zero = make_constant(I8_VECTOR, self.weight_offset)
        is_negative = builder.icmp_unsigned(">", codes, make_constant(I8_VECTOR, 7))
        return builder.select(is_negative, builder.sub(zero, magnitude), builder.add(zero, magnitude))


class Nvfp4(Mxfp4):
    scale_bytes = 4
    inputs_per_scale = NVFP4_GROUP_SIZE
