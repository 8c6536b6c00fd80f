"""Integer arithmetic that several packages share."""

import numpy as np


def ceil_div[T: (int, np.ndarray)](dividend: T, divisor: int) -> T:
    return -(-dividend // divisor)
