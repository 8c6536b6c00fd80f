"""SIMD vectors of the host's width and raw pointers, for use inside numba functions. All of it is generic LLVM IR."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, inline

i1 = ir.IntType(1)
i8 = ir.IntType(8)
i16 = ir.IntType(16)
i32 = ir.IntType(32)
i64 = ir.IntType(64)
f16 = ir.HalfType()
f32 = ir.FloatType()
F32_VECTOR = ir.VectorType(f32, LANES)
I32_VECTOR = ir.VectorType(i32, LANES)
VECTOR_BYTES = 4 * LANES
CACHE_LINE_BYTES = 64
NUM_PARTS = 4
WIDE_LANES = NUM_PARTS * LANES

ROUNDING_BIAS = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low mantissa bits
_ROUNDING_BIAS_BITS = 0x4B400000
_ONE_BITS = 0x3F800000  # 1.0 as a float32
_SQRT_HALF_BITS = 0x3F3504F3  # sqrt(1/2) as a float32
MIN_EXP_INPUT = -64.0
_MAX_EXP_INPUT = 88.0


class Builder:
    """Wraps llvmlite's `IRBuilder`, and adds shorthand for vectors and byte addresses."""

    def __init__(self, ir_builder: ir.IRBuilder) -> None:
        self.ir_builder = ir_builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ir_builder, name)

    def call_function(self, name: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic or a C function by `name`."""
        function_type = ir.FunctionType(return_type, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, function_type, name), args)

    def shuffle(self, vector: ir.Value, lane_indices: Sequence[int]) -> ir.Value:
        indices = ir.Constant(ir.VectorType(i32, len(lane_indices)), list(lane_indices))
        return self.shuffle_vector(vector, vector, indices)

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        single_lane = self.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, i32(0))
        return self.shuffle(single_lane, [0] * LANES)

    def offset(self, pointer: ir.Value, count: ir.Value | int, item_bytes: ir.Value | int = 1) -> ir.Value:
        """Return `pointer` advanced by `count * item_bytes` bytes."""
        factors = [i64(factor) if isinstance(factor, int) else factor for factor in (count, item_bytes)]
        return self.gep(self.bitcast(pointer, i8.as_pointer()), [self.mul(*factors)])

    def read(self, pointer: ir.Value, value_type: ir.Type) -> ir.Value:
        """Load a `value_type` from an unaligned pointer of any type."""
        return self.load(self.bitcast(pointer, value_type.as_pointer()), align=1)

    def write(self, pointer: ir.Value, value: ir.Value) -> None:
        """Store `value` through an unaligned pointer of any type."""
        self.store(value, self.bitcast(pointer, value.type.as_pointer()), align=1)

    def prefetch(self, pointer: ir.Value, is_non_temporal: bool = False) -> None:
        locality = i32(0 if is_non_temporal else 3)
        # The other constants select a read and the data cache.
        self.call_function("llvm.prefetch.p0", ir.VoidType(), self.offset(pointer, 0), i32(0), locality, i32(1))

    def fma(self, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        return self.call_function(f"llvm.fmuladd.v{LANES}f32", F32_VECTOR, x, y, z)


def make_constant(vector_type: ir.VectorType, value: float) -> ir.Constant:
    """Return a constant vector with `value` in every lane."""
    return vector_type([value] * vector_type.count)


class VectorType(types.Type):
    """The numba type of a vector of LANES elements, or of a wide vector, which is NUM_PARTS of those.

    Every elementwise operation accepts wide vectors, and emits one instruction per part. That interleaves their chains
    of dependent instructions, of which a core's scheduler would otherwise hold too few to keep its units busy.
    """

    def __init__(self, element_type: types.Type, is_wide: bool = False) -> None:
        self.element_type = element_type
        self.is_wide = is_wide
        super().__init__(f"Vector({element_type}, is_wide={is_wide})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        part_type = ir.VectorType(manager.lookup(vector_type.element_type).get_value_type(), LANES)
        super().__init__(manager, vector_type, ir.ArrayType(part_type, NUM_PARTS) if vector_type.is_wide else part_type)


FloatVector = VectorType(types.float32)
IntVector = VectorType(types.int32)
MaskVector = VectorType(types.boolean)


def _is_wide(value_type: types.Type) -> bool:
    return isinstance(value_type, VectorType) and value_type.is_wide


def _get_part_type(value_type: Any) -> Any:
    return VectorType(value_type.element_type) if _is_wide(value_type) else value_type


def define_intrinsic(typer: Callable[..., tuple], python_operator: Any = None) -> Callable[[Callable], Any]:
    """Decorate `emit(builder, *values)` so that numba code can call it as `emit(*values)`, or as `python_operator`.

    `typer` maps the argument types to (return type, *parameter types). A scalar argument is cast to its parameter's
    type, and broadcast if that is a vector. If an argument is wide, `emit` must return a vector, and runs on each part.
    """

    def register(emit: Callable) -> Any:
        def lower(context: Any, ir_builder: Any, signature: Any, args: Any) -> Any:
            if not any(map(_is_wide, signature.args)):
                return lower_part(context, ir_builder, signature.args, args)
            part_types = [_get_part_type(argument_type) for argument_type in signature.args]
            results = []
            for index in range(NUM_PARTS):
                parts = [
                    ir_builder.extract_value(value, index) if _is_wide(argument_type) else value
                    for value, argument_type in zip(args, signature.args, strict=True)
                ]
                results.append(lower_part(context, ir_builder, part_types, parts))
            return cgutils.pack_array(ir_builder, results)

        def lower_part(context: Any, ir_builder: Any, argument_types: Any, args: Any) -> Any:
            builder = Builder(ir_builder)
            _, *parameter_types = typer(*argument_types)
            values = []
            for value, argument_type, parameter_type in zip(args, argument_types, parameter_types, strict=True):
                if isinstance(parameter_type, VectorType) and not isinstance(argument_type, VectorType):
                    scalar = context.cast(ir_builder, value, argument_type, parameter_type.element_type)
                    values.append(builder.broadcast(scalar))
                else:
                    values.append(context.cast(ir_builder, value, argument_type, parameter_type))
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        def infer_return_type(*argument_types: Any) -> Any:
            return_type, *_ = typer(*map(_get_part_type, argument_types)) or (None,)
            if not any(map(_is_wide, argument_types)):
                return return_type
            return VectorType(return_type.element_type, is_wide=True) if isinstance(return_type, VectorType) else None

        infer_return_type.__signature__ = inspect.signature(typer)  # type: ignore[attr-defined]
        type_callable(python_operator or emit)(lambda context: infer_return_type)
        if python_operator is None:
            lower_builtin(emit, types.VarArg(types.Any))(lower)
        else:
            lower_builtin(python_operator, VectorType, types.Any)(lower)
            lower_builtin(python_operator, types.Number, VectorType)(lower)
        return emit

    return register


def _define_operator(name: str, emit_float: Callable, emit_int: Callable, return_type: Any = None) -> None:
    """Define the binary operator `operator.<name>` and its in-place form for vectors."""

    def infer_types(x: Any, y: Any) -> tuple:
        vector_type = x if isinstance(x, VectorType) else y
        if not isinstance(vector_type, VectorType):
            return ()
        return (return_type or vector_type, vector_type, vector_type)

    def emit(builder: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        emit_instruction = emit_float if x.type == F32_VECTOR else emit_int
        return emit_instruction(builder.ir_builder, x, y)

    augmented_name = f"i{name.rstrip('_')}"
    for operator_name in (name, augmented_name):
        if hasattr(operator, operator_name):
            define_intrinsic(infer_types, getattr(operator, operator_name))(emit)


def _define_comparison(name: str, symbol: str) -> None:
    _define_operator(
        name,
        emit_float=lambda builder, x, y: builder.fcmp_ordered(symbol, x, y),
        emit_int=lambda builder, x, y: builder.icmp_signed(symbol, x, y),
        return_type=MaskVector,
    )


_define_operator("add", ir.IRBuilder.fadd, ir.IRBuilder.add)
_define_operator("sub", ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define_operator("mul", ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define_operator("truediv", ir.IRBuilder.fdiv, ir.IRBuilder.sdiv)
_define_operator("and_", ir.IRBuilder.and_, ir.IRBuilder.and_)
_define_operator("or_", ir.IRBuilder.or_, ir.IRBuilder.or_)
_define_operator("xor", ir.IRBuilder.xor, ir.IRBuilder.xor)
_define_operator("lshift", ir.IRBuilder.shl, ir.IRBuilder.shl)
_define_operator("rshift", ir.IRBuilder.lshr, ir.IRBuilder.lshr)  # a logical shift, as for unsigned integers
_define_comparison("lt", "<")
_define_comparison("le", "<=")
_define_comparison("gt", ">")
_define_comparison("ge", ">=")
_define_comparison("eq", "==")


# Pointers


@define_intrinsic(lambda pointer, count: (pointer, pointer, types.int64))
def advance(builder: Builder, pointer: Any, count: Any) -> Any:
    """Return `pointer + count`, in elements as in C."""
    return builder.gep(pointer, [count])


def _cast_pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Convert `address`, a pointer or an integer, to a pointer to `dtype`."""
    pointer_type = types.CPointer(dtype.instance_type)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(args[0], context.get_value_type(pointer_type))

    return pointer_type(address, dtype), lower


cast_pointer: Any = intrinsic(_cast_pointer)


@define_intrinsic(lambda pointer: (types.int64, pointer))
def get_address(builder: Builder, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, i64)


@define_intrinsic(lambda pointer: (types.boolean, pointer))
def is_null(builder: Builder, pointer: Any) -> Any:
    return cgutils.is_null(builder.ir_builder, pointer)


@define_intrinsic(lambda pointer: (types.none, pointer))
def prefetch(builder: Builder, pointer: Any) -> None:
    builder.prefetch(pointer)


@define_intrinsic(lambda pointer, index: (VectorType(pointer.dtype), pointer, types.int64))
def load(builder: Builder, pointer: Any, index: Any) -> Any:
    """Return the vector `pointer[index : index + LANES]`."""
    return builder.read(builder.gep(pointer, [index]), ir.VectorType(pointer.type.pointee, LANES))


@define_intrinsic(lambda pointer, mask, fill_value: (FloatVector, pointer, MaskVector, FloatVector))
def _load_with_mask(builder: Builder, pointer: Any, mask: Any, fill_value: Any) -> Any:
    alignment = i32(4)
    return builder.call_function(f"llvm.masked.load.v{LANES}f32.p0", F32_VECTOR, pointer, alignment, mask, fill_value)


@inline
def load_masked(pointer: Float32Ptr, index: int, end: int, fill_value: float) -> Any:
    """Like `load`, but elements at or past `end` are not read, and their lanes contain `fill_value`."""
    if index + LANES <= end:
        return load(pointer, index)
    return _load_with_mask(advance(pointer, index), iota(index) < end, fill_value)


@define_intrinsic(lambda pointer, index, value: (types.none, pointer, types.int64, VectorType(pointer.dtype)))
def store(builder: Builder, pointer: Any, index: Any, value: Any) -> None:
    builder.write(builder.gep(pointer, [index]), value)


@define_intrinsic(lambda pointer, index, value: (types.none, pointer, types.int64, IntVector))
def store_truncated(builder: Builder, pointer: Any, index: Any, value: Any) -> None:
    """Store the low bits of each lane of `value` through a pointer to narrower integers."""
    builder.write(builder.gep(pointer, [index]), builder.trunc(value, ir.VectorType(pointer.type.pointee, LANES)))


@inline
def store_scaled(values: Float32Ptr, size: int, scale: float, out: Float32Ptr) -> None:
    """Write `values` times `scale` to `out`, and nothing past `size` elements."""
    vector_end = size - size % LANES
    for i in range(0, vector_end, LANES):
        store(out, i, load(values, i) * scale)
    for i in range(vector_end, size):
        out[i] = values[i] * scale


# Lanes


@define_intrinsic(lambda value: (FloatVector, FloatVector))
def broadcast(builder: Builder, value: Any) -> Any:
    """Return a float32 vector with the scalar `value` in every lane."""
    return value


@define_intrinsic(lambda start: (IntVector, IntVector))
def iota(builder: Builder, start: Any) -> Any:
    """Return the int32 vector `start`, `start + 1`, and so on."""
    return builder.add(start, I32_VECTOR(list(range(LANES))))


@define_intrinsic(lambda x, index: (types.float32, FloatVector, types.int64))
def extract_lane(builder: Builder, x: Any, index: Any) -> Any:
    return builder.extract_element(x, index)


@define_intrinsic(lambda x, lane_mask: (FloatVector, FloatVector, types.int64))
def shuffle_xor(builder: Builder, x: Any, lane_mask: Any) -> Any:
    """Move lane `i ^ lane_mask` to lane i. For a constant `lane_mask`, LLVM emits a single shuffle."""
    result = x
    for index in range(LANES):
        element = builder.extract_element(x, builder.xor(i64(index), lane_mask))
        result = builder.insert_element(result, element, i32(index))
    return result


def _infer_where_types(mask: Any, x: Any, y: Any) -> tuple:
    vector_type = x if isinstance(x, VectorType) else y
    return (vector_type, MaskVector, vector_type, vector_type)


@define_intrinsic(_infer_where_types)
def where(builder: Builder, mask: Any, x: Any, y: Any) -> Any:
    return builder.select(mask, x, y)


# Conversions


@define_intrinsic(lambda x: (IntVector if x == FloatVector else FloatVector, x))
def reinterpret(builder: Builder, x: Any) -> Any:
    """Bitcast a float32 vector to int32, or an int32 vector to float32."""
    return builder.bitcast(x, I32_VECTOR if x.type == F32_VECTOR else F32_VECTOR)


@define_intrinsic(lambda x: (FloatVector, IntVector))
def to_float(builder: Builder, x: Any) -> Any:
    return builder.sitofp(x, F32_VECTOR)


@define_intrinsic(lambda bits: (types.float64, types.int64))
def bitcast_to_float64(builder: Builder, bits: Any) -> Any:
    """Return the value of a `Float64Bits` kernel argument."""
    return builder.bitcast(bits, ir.DoubleType())


@inline
def round_to_int(x: Any) -> Any:
    return reinterpret(x + ROUNDING_BIAS) - _ROUNDING_BIAS_BITS


# Reductions


def _emit_tree_reduction(builder: Builder, x: Any, combine: Callable) -> Any:
    while x.type.count > 1:
        half = x.type.count // 2
        x = combine(builder.shuffle(x, range(half)), builder.shuffle(x, range(half, 2 * half)))
    return builder.extract_element(x, i32(0))


@define_intrinsic(lambda mask: (types.boolean, MaskVector))
def reduce_any(builder: Builder, mask: Any) -> Any:
    return builder.call_function(f"llvm.vector.reduce.or.v{LANES}i1", i1, mask)


@define_intrinsic(lambda x: (types.float32, FloatVector))
def reduce_sum(builder: Builder, x: Any) -> Any:
    return _emit_tree_reduction(builder, x, builder.fadd)


@define_intrinsic(lambda x: (types.float32, FloatVector))
def reduce_max(builder: Builder, x: Any) -> Any:
    return _emit_tree_reduction(builder, x, lambda low, high: maximum(builder, low, high))


# Elementwise arithmetic


@define_intrinsic(lambda x: (FloatVector, FloatVector))
def absolute(builder: Builder, x: Any) -> Any:
    return builder.call_function(f"llvm.fabs.v{LANES}f32", F32_VECTOR, x)


@define_intrinsic(lambda x, y: (FloatVector, FloatVector, FloatVector))
def maximum(builder: Builder, x: Any, y: Any) -> Any:
    """Return the elementwise maximum, or `y` where either operand is NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@define_intrinsic(lambda x, y, z: (FloatVector, FloatVector, FloatVector, FloatVector))
def fma(builder: Builder, x: Any, y: Any, z: Any) -> Any:
    return builder.fma(x, y, z)


@inline
def exp(x: Any) -> Any:
    """Return e^x to a relative error of 3e-7. It is 0 below MIN_EXP_INPUT, which avoids slow subnormal products."""
    clamped = where(x > _MAX_EXP_INPUT, _MAX_EXP_INPUT, maximum(MIN_EXP_INPUT, x))
    # e^x = 2^exponent * e^r, where r = x - exponent * ln(2). ln(2) is split into two terms for precision.
    biased_exponent = fma(clamped, 1.4426950408889634, ROUNDING_BIAS)
    exponent = biased_exponent - ROUNDING_BIAS
    r = fma(exponent, 2.12194440e-4, fma(exponent, -0.693359375, clamped))
    polynomial = fma(fma(fma(fma(r, 0.00828929, 0.04189782), r, 0.16667652), r, 0.4999915), r, 0.9999997)
    return where(
        x < MIN_EXP_INPUT, 0.0, fma(polynomial, r, 1.0) * reinterpret((reinterpret(biased_exponent) + 127) << 23)
    )


@inline
def mul_sigmoid(x: Any, gate: Any) -> Any:
    """Return x * sigmoid(gate), which is 0 where `gate` is below MIN_EXP_INPUT."""
    return where(gate < MIN_EXP_INPUT, 0.0, x / (1.0 + exp(0.0 - gate)))


@inline
def log(x: Any) -> Any:
    """Return the natural logarithm of `x`, which must be positive and not subnormal."""
    bits = reinterpret(x) + (_ONE_BITS - _SQRT_HALF_BITS)  # puts the mantissa in [sqrt(1/2), sqrt(2))
    mantissa = reinterpret((bits & 0x7FFFFF) + _SQRT_HALF_BITS)
    # log(mantissa) = 2 * atanh(s)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    s_squared = s * s
    polynomial = fma(fma(fma(fma(s_squared, 2 / 9, 2 / 7), s_squared, 2 / 5), s_squared, 2 / 3), s_squared, 2.0)
    return fma(to_float((bits >> 23) - 127), np.log(2.0), s * polynomial)
