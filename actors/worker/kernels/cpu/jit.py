"""Compiles kernels with numba, and caches the machine code on disk for each CPU model and version of the sources."""

import functools
import hashlib
import inspect
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import llvmlite.binding
import numba
from numba import types
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from actors.common import math_utils
from actors.protocol import lora as lora_protocol
from actors.protocol import runner, sampling
from actors.worker.kernels import gumbel, lora, specs
from actors.worker.quantization import quantized_weight

_, CPU_NAME, _CPU_FLAGS = cpu_target.target_context.codegen().magic_tuple()
CPU_FEATURES = frozenset(flag[1:] for flag in _CPU_FLAGS.split(",") if flag.startswith("+"))
LANES = 16 if "avx512bw" in CPU_FEATURES else 8  # 32-bit values per vector; LLVM splits it for narrower registers

if platform.machine() == "x86_64" and "f16c" not in CPU_FEATURES:  # LLVM then calls libgcc to convert float16
    llvmlite.binding.load_library_permanently("libgcc_s.so.1")

# Every file whose code or constants are compiled into kernels. numba's cache key covers only a kernel's own file.
SOURCE_PATHS = (
    *sorted(Path(__file__).parent.glob("*.py")),
    *(
        Path(inspect.getfile(module))
        for module in (gumbel, lora, lora_protocol, math_utils, quantized_weight, runner, sampling, specs)
    ),
)

_NUMBA_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
INLINE_OPTIONS: Any = {
    **_NUMBA_OPTIONS,
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

# A kernel's parameters are annotated with `int` or with one of these types. Each is passed as a 64-bit integer.
BytePtr = Annotated[Any, types.CPointer(types.uint8)]
Float32Ptr = Annotated[Any, types.CPointer(types.float32)]
Int32Ptr = Annotated[Any, types.CPointer(types.int32)]
Int64Ptr = Annotated[Any, types.CPointer(types.int64)]
Float64Bits = Annotated[int, types.int64]  # a float, which the kernel reads with `bitcast_to_float64`

inline: Any = numba.njit(**INLINE_OPTIONS)  # decorates a function that only kernels call
# Decorates a small function that both kernels and Python call. It must not use `inline="always"`: numba would then
# eliminate the caller's dead code, in which it includes a store through a pointer that is not used again.
jitable: Any = register_jitable(**INLINE_OPTIONS)


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    cfunc: Any  # numba's C function, which owns the machine code
    parameter_types: dict[str, Any]  # each parameter's annotation, in call order


@functools.cache
def _hash_sources() -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in SOURCE_PATHS)).digest()


_hash_sources()  # at import, so that the hash describes the loaded modules even if their files change later


def compute_cache_key(constants: tuple) -> str:
    """Return the disk cache key of a kernel that is specialized for `constants`."""
    key_fields = (_hash_sources(), CPU_NAME, sorted(CPU_FEATURES), constants)
    return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:16]


def kernel_factory(factory: Callable[..., Callable]) -> Callable[..., CompiledKernel]:
    """Decorate `factory(*constants)`, which returns a Python function, so that it returns that function compiled."""

    @functools.cache
    def compile_kernel(*constants: Any) -> CompiledKernel:
        function = factory(*constants)
        name = function.__name__
        # numba names cache files by `__qualname__`. Use one file per variant, because numba's index of the variants
        # in a file is not safe when concurrent processes compile different ones.
        function.__qualname__ = f"{name}_{compute_cache_key(constants)}"
        parameters = inspect.signature(function).parameters.values()
        parameter_types = {parameter.name: parameter.annotation for parameter in parameters}
        numba_types = [types.int64 if hint is int else hint.__metadata__[0] for hint in parameter_types.values()]
        cfunc = numba.cfunc(types.int64(*numba_types), cache=True, **_NUMBA_OPTIONS)(function)
        return CompiledKernel(name, cfunc, parameter_types)

    return compile_kernel
