"""The memory layouts of packed matrices, and the instructions that multiply by each.

A matrix is divided into panels of PANEL_WIDTH outputs, which is two vectors. A panel is a sequence of k-steps. One
k-step contains the weights for 1, 2 or 4 inputs, which the kernel reads from an activation row as 32-bit words. In a
grouped format, the k-steps of each `group_size` inputs have their own scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant
from numba.extending import models, register_model, typeof_impl
from torch import Tensor

from actors.worker.kernels.cpu.int_math import ceil_div, round_up
from actors.worker.kernels.cpu.jit import CPU_FEATURES, LANES
from actors.worker.kernels.cpu.simd import (
    F32_VECTOR,
    I32_VECTOR,
    ROUNDING_BIAS,
    VECTOR_BYTES,
    Builder,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    make_constant,
)
from actors.worker.quantization.quantized_weight import MIN_GROUP_SIZE

PANEL_WIDTH = 2 * LANES
GROUP_SIZE = MIN_GROUP_SIZE
I16_VECTOR = ir.VectorType(i16, 2 * LANES)
I8_VECTOR = ir.VectorType(i8, 4 * LANES)
F16_VECTOR = ir.VectorType(f16, LANES)

HAS_X86_INTRINSICS = "avx512bw" in CPU_FEATURES or "avx2" in CPU_FEATURES


def load_vector_pair(builder: Builder, pointer: ir.Value, element_type: ir.Type, item_bytes: int) -> list[ir.Value]:
    vector_type = ir.VectorType(element_type, LANES)
    return [builder.read(builder.offset(pointer, half * LANES * item_bytes), vector_type) for half in range(2)]


def multiply_add_pairs(builder: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Multiply integer vectors and add adjacent products at twice the width. Bytes of `x` are unsigned."""
    if x.type == I16_VECTOR:
        result_type = I32_VECTOR
        instruction = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
        extend_x = builder.sext
    else:
        result_type = I16_VECTOR
        instruction = "avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw"
        extend_x = builder.zext
    if HAS_X86_INTRINSICS:
        return builder.call_function(f"llvm.x86.{instruction}", result_type, x, y)
    product_type = ir.VectorType(result_type.element, x.type.count)
    products = builder.mul(extend_x(x, product_type), builder.sext(y, product_type))
    even_products = builder.shuffle(products, range(0, product_type.count, 2))
    odd_products = builder.shuffle(products, range(1, product_type.count, 2))
    return builder.add(even_products, odd_products)


def load_nibbles(builder: Builder, pointer: ir.Value) -> list[ir.Value]:
    """Return the low nibbles and the high nibbles of one vector of bytes."""
    packed = builder.read(pointer, I32_VECTOR)
    shifted = builder.lshr(packed, make_constant(I32_VECTOR, 4))
    return [builder.and_(half, make_constant(I32_VECTOR, 0x0F0F0F0F)) for half in (packed, shifted)]


def look_up_bytes(builder: Builder, table: Sequence[int], codes: ir.Value) -> ir.Value:
    """Return `table[code]` for each byte of `codes`. `table` has 16 entries. Requires x86."""
    instruction = "avx512.pshuf.b.512" if LANES == 16 else "avx2.pshuf.b"
    return builder.call_function(f"llvm.x86.{instruction}", I8_VECTOR, I8_VECTOR([*table] * (LANES // 4)), codes)


def unpack_bfloat16_pairs(builder: Builder, words: ir.Value) -> list[ir.Value]:
    """Return the low and the high bfloat16 of each 32-bit word, as two float32 vectors."""
    low = builder.shl(words, make_constant(I32_VECTOR, 16))
    high = builder.and_(words, make_constant(I32_VECTOR, ~0xFFFF))
    return [builder.bitcast(low, F32_VECTOR), builder.bitcast(high, F32_VECTOR)]


def _round_to_bfloat16(builder: Builder, x: ir.Value) -> ir.Value:
    """Round to nearest, with ties to even."""
    bits = builder.bitcast(x, I32_VECTOR)
    is_odd = builder.and_(builder.lshr(bits, make_constant(I32_VECTOR, 16)), make_constant(I32_VECTOR, 1))
    rounded = builder.add(builder.add(bits, make_constant(I32_VECTOR, 0x7FFF)), is_odd)
    return builder.trunc(builder.lshr(rounded, make_constant(I32_VECTOR, 16)), ir.VectorType(i16, LANES))


@dataclass(frozen=True)
class PackedFormat:
    """The float32 format, and the base class of the others."""

    weight_bits: ClassVar[int] = 32
    inputs_per_step: ClassVar[int] = 1
    activation_dtype: ClassVar[Any] = np.float32  # what activations are converted to; uint16 stands for bfloat16
    scale_bytes: ClassVar[int] = 0  # per output and group
    group_size: ClassVar[int] = GROUP_SIZE
    inputs_per_scale: ClassVar[int] = GROUP_SIZE  # if it is less, a group ends with several rows of scales
    max_tile_rows: ClassVar[int] = 8 if LANES == 16 else 6  # limited by the number of vector registers
    min_tile_panels: ClassVar[int] = 1
    max_tile_panels: ClassVar[int] = 2  # read concurrently for a single row; more help only if it is memory-bound
    is_interleaved: ClassVar[bool] = False  # whether the elements of a panel's two vectors alternate in memory
    output_scale: ClassVar[float] = 1  # the true weights divided by the result of `load_weights`
    weight_offset: ClassVar[int] = 0  # in an integer format, the unsigned byte that represents a weight of 0
    # Integer activations are span-major: one span of every row, and then the next span. Each span has its own scale.
    span_bytes: ClassVar[int] = 0
    decoded_format: ClassVar["PackedFormat | None"] = None  # if `load_step` is slow, the format that large batches read

    @property
    def step_bytes(self) -> int:
        return PANEL_WIDTH * self.inputs_per_step * self.weight_bits // 8

    @property
    def steps_per_group(self) -> int:
        return self.group_size // self.inputs_per_step

    @property
    def group_bytes(self) -> int:
        return self.steps_per_group * self.step_bytes + PANEL_WIDTH * self.scale_bytes

    @property
    def words_per_step(self) -> int:
        """The number of 32-bit activation words that one k-step multiplies."""
        return self.inputs_per_step * np.dtype(self.activation_dtype).itemsize // 4

    def get_row_words(self, input_size: int) -> int:
        """Return the size of one row of packed activations, in 32-bit words."""
        return round_up(input_size, GROUP_SIZE) // self.inputs_per_step * self.words_per_step

    def count_steps(self, input_size: int) -> int:
        return round_up(input_size, GROUP_SIZE if self.scale_bytes else self.inputs_per_step) // self.inputs_per_step

    def get_body_bytes(self, num_steps: int) -> int:
        """Return the size of a panel without its header."""
        return num_steps * self.step_bytes + ceil_div(num_steps, self.steps_per_group) * PANEL_WIDTH * self.scale_bytes

    def to_memory_layout(self, weights: Tensor) -> Tensor:
        """Convert [num_panels, num_steps, 2, LANES, inputs_per_step] `weights` to their encoding in memory."""
        return weights.transpose(2, 3) if self.is_interleaved else weights

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        """Return the two weight vectors that multiply one activation word. Each output has one 32-bit lane."""
        return load_vector_pair(builder, pointer, f32, 4)

    def load_step(self, builder: Builder, pointer: ir.Value) -> list[list[ir.Value]]:
        """Return the result of `load_weights` for each activation word of one k-step."""
        return [self.load_weights(builder, pointer)]

    def load_scales(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return [builder.fpext(scales, F32_VECTOR) for scales in load_vector_pair(builder, pointer, f16, 2)]

    def accumulate(self, builder: Builder, acc: ir.Value, weights: ir.Value, word: ir.Value) -> ir.Value:
        """Return `acc` plus each lane's dot product of `weights` and the broadcast activation `word`."""
        return builder.fma(weights, builder.bitcast(word, F32_VECTOR), acc)

    def downcast(self, builder: Builder, x: ir.Value) -> ir.Value:
        """Convert the float32 vector `x` to this format's element type."""
        return x


class Float16(PackedFormat):
    weight_bits = 16

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return [builder.fpext(half, F32_VECTOR) for half in load_vector_pair(builder, pointer, f16, 2)]

    def downcast(self, builder: Builder, x: ir.Value) -> ir.Value:
        return builder.fptrunc(x, F16_VECTOR)


class BFloat16(PackedFormat):
    weight_bits = 16
    is_interleaved = True

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return unpack_bfloat16_pairs(builder, builder.read(pointer, I32_VECTOR))

    def downcast(self, builder: Builder, x: ir.Value) -> ir.Value:
        return _round_to_bfloat16(builder, x)


class BFloat16Pairs(BFloat16):
    """For CPUs with a bfloat16 dot product instruction. Activations are rounded to bfloat16."""

    inputs_per_step = 2
    activation_dtype = np.uint16
    is_interleaved = False

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return load_vector_pair(builder, pointer, i32, 4)

    def accumulate(self, builder: Builder, acc: ir.Value, weights: ir.Value, word: ir.Value) -> ir.Value:
        operands = [builder.bitcast(x, ir.VectorType(_BFloatType(), 2 * LANES)) for x in (weights, word)]
        return builder.call_function("llvm.x86.avx512bf16.dpbf16ps.512", F32_VECTOR, acc, *operands)


class _BFloatType(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    __hash__ = ir.Type.__hash__


_HostBFloat16 = BFloat16Pairs if "avx512bf16" in CPU_FEATURES else BFloat16


class CompressedBFloat16(_HostBFloat16):  # type: ignore[valid-type,misc]
    """bfloat16 weights, losslessly compressed to 12.5 bits each, because small batches are memory-bound.

    Each output's weights are scaled by a power of two so that the largest is just below 2^MAX_EXPONENT. Nearly all
    their high bytes are then among the 16 HIGH_BYTES. A k-step contains one vector of 4-bit indices into HIGH_BYTES,
    two vectors of low bytes, and the offset in 32-bit words to an exception block, which is XORed onto the high bytes.
    Most k-steps point to one shared block of zeros.
    """

    MAX_EXPONENT = 9
    HIGH_BYTES = (*range(60, 68), 0, *range(128 + 61, 128 + 68))
    decoded_format: ClassVar[PackedFormat] = _HostBFloat16()
    inputs_per_step = 4
    step_bytes = 3 * VECTOR_BYTES + 4

    def decompress_step(self, builder: Builder, pointer: ir.Value, out: ir.Value) -> None:
        """Write the k-step at `pointer` to `out`, as four vectors in `decoded_format`."""
        exception_offset = builder.read(builder.offset(pointer, 3 * VECTOR_BYTES), i32)
        exception_block = builder.offset(pointer, builder.zext(exception_offset, i64), 4)
        for half, codes in enumerate(load_nibbles(builder, pointer)):
            high_bytes = look_up_bytes(builder, self.HIGH_BYTES, builder.bitcast(codes, I8_VECTOR))
            corrections = builder.read(builder.offset(exception_block, half, VECTOR_BYTES), I8_VECTOR)
            high_bytes = builder.xor(high_bytes, corrections)
            low_bytes = builder.read(builder.offset(pointer, 1 + half, VECTOR_BYTES), I8_VECTOR)
            for part in range(2):  # punpcklbw, then punpckhbw; both interleave within 16-byte lanes
                indices = [i // 16 * 16 + 8 * part + i % 16 // 2 + i % 2 * VECTOR_BYTES for i in range(VECTOR_BYTES)]
                vector = builder.shuffle_vector(low_bytes, high_bytes, ir.VectorType(i32, VECTOR_BYTES)(indices))
                builder.write(builder.offset(out, 2 * half + part, VECTOR_BYTES), vector)

    def load_step(self, builder: Builder, pointer: ir.Value) -> list[list[ir.Value]]:
        buffer = cgutils.alloca_once(builder.ir_builder, I8_VECTOR, 4)  # LLVM promotes it to registers
        self.decompress_step(builder, pointer, buffer)
        return [
            self.load_weights(builder, builder.offset(buffer, word_index, self.decoded_format.step_bytes))
            for word_index in range(self.words_per_step)
        ]


class Int8KVCache(PackedFormat):
    """Signed int8 keys and values. The attention kernel applies their scales."""

    weight_bits = 8

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        return [builder.sitofp(half, F32_VECTOR) for half in load_vector_pair(builder, pointer, i8, 1)]

    def downcast(self, builder: Builder, x: ir.Value) -> ir.Value:
        rounded = builder.bitcast(builder.fadd(x, make_constant(F32_VECTOR, ROUNDING_BIAS)), I32_VECTOR)
        return builder.trunc(rounded, ir.VectorType(i8, LANES))


class Float8(PackedFormat):
    """e4m3 with one scale per output. Its bits, shifted into a float16, represent 1/256 of its value."""

    weight_bits = 8
    output_scale = 256
    decoded_format = PackedFormat()

    def load_weights(self, builder: Builder, pointer: ir.Value) -> list[ir.Value]:
        extended = builder.sext(builder.read(pointer, ir.VectorType(i8, PANEL_WIDTH)), I16_VECTOR)
        bits = builder.and_(builder.shl(extended, make_constant(I16_VECTOR, 7)), make_constant(I16_VECTOR, ~0x4000))
        return [
            builder.fpext(builder.bitcast(builder.shuffle(bits, range(start, start + LANES)), F16_VECTOR), F32_VECTOR)
            for start in (0, LANES)
        ]


class GroupedFloat8(Float8):
    scale_bytes = 2


UNQUANTIZED_FORMATS = {torch.float32: PackedFormat(), torch.float16: Float16(), torch.bfloat16: BFloat16()}


class _PackedFormatType(types.Dummy):
    """The numba type of a constant `PackedFormat`, through which a kernel passes its format to the microkernels."""

    def __init__(self, format: PackedFormat) -> None:
        self.format = format
        super().__init__(repr(format))


register_model(_PackedFormatType)(models.OpaqueModel)
typeof_impl.register(PackedFormat)(lambda format, context: _PackedFormatType(format))
lower_constant(_PackedFormatType)(lambda context, *_: context.get_dummy_value())
