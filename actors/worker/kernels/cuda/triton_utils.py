"""Helpers that several kernel modules share.

With programmatic dependent launch (PDL), a kernel starts once every program of its predecessor has called
`gdc_launch_dependents`, and `pdl_wait` blocks until that predecessor has finished. Before `pdl_wait`, a kernel may read
only weights and the step's metadata, and may neither write nor return.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from actors.worker.quantization import quantized_weight

INT8_MAX = tl.constexpr(quantized_weight.INT8_MAX)
FP8_MAX = tl.constexpr(quantized_weight.FP8_MAX)
# Thread i prefetches $4 bytes at address $1 + i * $2, if i < $3.
_PREFETCH_PTX = tl.constexpr(
    "{ .reg .pred p; .reg .u32 i; .reg .u64 a; mov.u32 i, %tid.x; setp.lt.s32 p, i, $3; mad.wide.u32 a, i, $2, $1; "
    "@p cp.async.bulk.prefetch.L2.global [a], $4; mov.u32 $0, 0; }"
)


# Triton's own `next_power_of_2` and `cdiv` take microseconds on the host, so host code uses this and `ceil_div`.
def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr, LAUNCH_FIRST: tl.constexpr = False):
    """Wait for the previous kernel, and let the next one start.

    With LAUNCH_FIRST, the next kernel starts during the wait. A chain of small kernels uses it so that the GEMM behind
    them can prefetch its weights while they leave the memory bus idle.
    """
    if USE_PDL:
        if LAUNCH_FIRST:
            gdc_launch_dependents()
            gdc_wait()
        else:
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(pointer, row_stride_bytes, num_rows, num_bytes):
    """Prefetch `num_bytes` of each of `num_rows` rows, one row per thread. Needs sm90 and 16-byte multiples."""
    operands = [pointer.to(tl.int64), tl.cast(row_stride_bytes, tl.int32), tl.cast(num_rows, tl.int32)]
    operands += [tl.cast(num_bytes, tl.int32)]
    tl.inline_asm_elementwise(_PREFETCH_PTX, "=r,l,r,r,r", operands, dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def compute_quant_scale(absolute_max, dtype: tl.constexpr):
    return tl.maximum(absolute_max, 1e-20) / (INT8_MAX if dtype == tl.int8 else FP8_MAX)


@triton.jit
def cast_to_quant_dtype(values, dtype: tl.constexpr):
    if dtype == tl.int8:
        values = tl.floor(values + 0.5)
    return values.to(dtype)
