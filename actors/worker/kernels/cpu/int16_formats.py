"""The formats that multiply in 16-bit fixed point, which outruns float32 on AVX2 and is about as precise as float16.

Each group of weights and each span of activations is scaled to a bounded L2 norm. By the Cauchy-Schwarz inequality
their dot product then fits in int32, so partial sums may wrap around, and the result is exact in any order.

Winograd's inner product halves the multiplications. For one k-step's pairs of inputs, x = (a, b) and w = (c, d):
    x . w = (a + d) . (b + c) - a . b - c . d
The last two terms depend on one operand each. Their negated sums, the corrections, are stored with its scale.
"""

import numpy as np
from llvmlite import ir

from actors.worker.kernels.cpu.formats import (
    I8_VECTOR,
    I16_VECTOR,
    PANEL_WIDTH,
    PackedFormat,
    load_nibbles,
    look_up_bytes,
    multiply_add_pairs,
    unpack_bfloat16_pairs,
)
from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import CPU_FEATURES
from actors.worker.kernels.cpu.simd import I32_VECTOR, VECTOR_BYTES, Builder, make_constant

# AVX-512 has two vector ports where AVX2 has three or four, so the additions would cancel the gain.
HAS_FAST_INT16 = "avx2" in CPU_FEATURES and "avx512bw" not in CPU_FEATURES

INT16_GROUP_SIZE = 128
# Rounding adds up to 6 to a norm.
# Even then, an activation plus a weight is below 2^15, and a product of norms below 2^31.
MAX_ACTIVATION_NORM = 16_370
MAX_WEIGHT_NORM = 131_000
MAX_WEIGHT_MAGNITUDE = 255 << 6

# A span is the int16 values of one group of activations, a float32 scale and an int32 correction.
SPAN_SCALE_OFFSET = 2 * INT16_GROUP_SIZE
SPAN_CORRECTION_OFFSET = SPAN_SCALE_OFFSET + 4

# A group is the outputs' bfloat16 scales, with the two vectors interleaved, their int32 corrections, and its k-steps.
GROUP_CORRECTIONS_OFFSET = 2 * PANEL_WIDTH
GROUP_HEADER_BYTES = 6 * PANEL_WIDTH


class Int16(PackedFormat):
    """The layout that `CompressedInt16` decodes to. As an encoder's format, it only selects fixed-point arithmetic.

    The scales of weights are powers of two. The last group of a panel may have fewer k-steps.
    """

    weight_bits = 16
    inputs_per_step = 4
    activation_dtype = np.int16
    scale_bytes = GROUP_HEADER_BYTES // PANEL_WIDTH
    group_size = INT16_GROUP_SIZE
    max_tile_rows = 128
    min_tile_panels = 2
    span_bytes = SPAN_CORRECTION_OFFSET + 4

    def get_row_words(self, input_size: int) -> int:
        return ceil_div(input_size, self.group_size) * self.span_bytes // 4

    def get_step_pointer(self, builder: Builder, group: ir.Value, step: ir.Value) -> ir.Value:
        return builder.offset(builder.offset(group, GROUP_HEADER_BYTES), step, self.step_bytes)

    def load_step(self, builder: Builder, pointer: ir.Value) -> list[list[ir.Value]]:
        vectors = [builder.read(builder.offset(pointer, index, VECTOR_BYTES), I16_VECTOR) for index in range(4)]
        return [vectors[:2], vectors[2:]]

    def load_scales(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return unpack_bfloat16_pairs(builder, builder.read(pointer, I32_VECTOR))


class CompressedInt16(Int16):
    """bfloat16 weights in 12 bits each, because small batches are memory-bound.

    Their fixed-point values have at most 8 significant bits, so each is an unsigned byte times one of MULTIPLIERS. Only
    a weight below 1/64 of its group's largest may have been rounded. A k-step contains one vector of 4-bit indices
    into MULTIPLIERS, and a vector of bytes for each activation word. The panel's two vectors alternate in all three.
    """

    NEGATIVE_CODE = 8
    MULTIPLIERS = (*(1 << shift for shift in range(7)), 0, *(-1 << shift for shift in range(7)), 0)
    weight_bits = 12

    def load_step(self, builder: Builder, pointer: ir.Value) -> list[list[ir.Value]]:
        vectors_by_word = []
        for word_index, codes in enumerate(load_nibbles(builder, pointer)):
            multipliers = look_up_bytes(builder, self.MULTIPLIERS, builder.bitcast(codes, I8_VECTOR))
            magnitudes = builder.read(builder.offset(pointer, 1 + word_index, VECTOR_BYTES), I8_VECTOR)
            # The instruction adds the products of two adjacent bytes, so clear one of their multipliers.
            multiplier_pairs = builder.bitcast(multipliers, I16_VECTOR)
            halves = [builder.and_(multiplier_pairs, make_constant(I16_VECTOR, mask)) for mask in (0xFF, ~0xFF)]
            vectors_by_word.append(
                [multiply_add_pairs(builder, magnitudes, builder.bitcast(half, I8_VECTOR)) for half in halves]
            )
        return vectors_by_word
