"""Makes Triton's interpreter round as a GPU does.

As shipped, it stores bfloat16 as uint16 and computes on those integers, truncates when it converts to bfloat16, drops
the carry when it rounds to fp8, and ignores TF32. The order of a dot's float32 additions, the shorter accumulator of
Hopper's fp8 instructions and the GPU's approximate exponentials are not emulated.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_TORCH_DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}
_BIT_DTYPES = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32}
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_TF32_MASK = np.uint32(0xFFFFE000)  # tensor cores ignore the low 13 bits of a float32 operand

_original_binary_op = InterpreterBuilder.binary_op
_original_launch_grid = GridExecutor.__call__
_original_patch_language = interpreter._patch_lang


@contextmanager
def patch_interpreter() -> Iterator[None]:
    """Correct the interpreter's arithmetic, and remove two overheads that dominate its run time.

    Those are integer overflow checks whose result it discards, and patching `triton.language` again on every call of
    a Triton function.
    """
    patched_modules: set[str] = set()

    def patch_language_once(function: Callable[..., Any]) -> Any:
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return _original_patch_language(function)

    def launch_grid(*arguments: Any, **keywords: Any) -> None:
        patched_modules.clear()
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # padding rows are uninitialized
            _original_launch_grid(*arguments, **keywords)

    builder = interpreter.interpreter_builder
    replacements = [
        (interpreter, "_convert_float", _convert_float),
        (InterpreterBuilder, "binary_op", _apply_binary_op),
        (InterpreterBuilder, "create_dot", _compute_dot),
        (interpreter, "_patch_lang", patch_language_once),
        (GridExecutor, "__call__", launch_grid),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


def _upcast_to_float32(data: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    if dtype.is_bf16():
        return (data.astype(np.uint32) << 16).view(np.float32)
    if dtype.is_fp8e4nv():
        return _FP8_VALUES.take(data)
    return data.astype(np.float32)


def _convert_float(data: np.ndarray, source_dtype: tl.dtype, target_dtype: tl.dtype, rounding_mode: Any) -> np.ndarray:
    """Return the bits of `data` in `target_dtype`, rounded to nearest even."""
    values = torch.from_numpy(_upcast_to_float32(data, source_dtype))
    if target_dtype.is_fp8e4nv():  # the GPU's conversion saturates
        values = values.clamp(-_FP8_MAX, _FP8_MAX)
    return values.to(_TORCH_DTYPES[target_dtype.name]).view(_BIT_DTYPES[target_dtype.primitive_bitwidth]).numpy()


def _apply_binary_op(builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
    if left.data.dtype != np.uint16 or not left.dtype.scalar.is_bf16():
        return _original_binary_op(builder, left, right, op)
    result = op(_upcast_to_float32(left.data, tl.bfloat16), _upcast_to_float32(right.data, tl.bfloat16))
    if result.dtype == np.float32:  # not a comparison
        result = _convert_float(result, tl.float32, tl.bfloat16, rounding_mode=None)
    return TensorHandle(result, tl.bfloat16)


def _compute_dot(
    builder: InterpreterBuilder,
    left: TensorHandle,
    right: TensorHandle,
    accumulator: TensorHandle,
    input_precision: Any,
    max_num_imprecise_acc: int,
) -> TensorHandle:
    operands = [_upcast_to_float32(operand.data, operand.dtype.scalar) for operand in (left, right)]
    if left.dtype.scalar.is_fp32() and input_precision.name == "TF32":
        operands = [(operand.view(np.uint32) & _TF32_MASK).view(np.float32) for operand in operands]
    return TensorHandle(np.matmul(*operands) + accumulator.data, accumulator.dtype.scalar)
