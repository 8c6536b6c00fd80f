"""Integer rounding, callable from both kernels and Python."""

from actors.common import math_utils
from actors.worker.kernels.cpu.jit import jitable

ceil_div = jitable(math_utils.ceil_div)


@jitable
def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
