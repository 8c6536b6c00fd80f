"""Launches Triton kernels, or only compiles them."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl

_is_compile_only = ContextVar("is_compile_only", default=False)


def launch_kernel(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    # Triton 3.10 stops fusing multiplications and additions by default.
    kernel.run(grid=grid, warmup=_is_compile_only.get(), enable_fp_fusion=True, **arguments)


@lru_cache(maxsize=None, typed=True)
def make_constant(value: float | str | None) -> Any:
    """Mark a field of a tuple argument as a compile-time constant. Reusing the wrappers shortens each launch.

    None is constant as it is, and Triton's interpreter would not recognize it in a wrapper.
    """
    return None if value is None else tl.constexpr(value)


@contextmanager
def skip_launches() -> Iterator[None]:
    """Make `launch_kernel` compile its kernel on a thread pool, and not run it. Wait for the compilations on exit.

    Triton kernels' outputs stay uninitialized, so the caller must not use them as indices. A compilation error is
    raised by the kernel's next real launch.
    """
    token = _is_compile_only.set(True)
    try:
        with (
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            yield
    finally:
        _is_compile_only.reset(token)
