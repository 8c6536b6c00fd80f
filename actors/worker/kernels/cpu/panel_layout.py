"""What all packers share. A panel's header contains a float32 scale per output, and then a bias per output."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.cpu.formats import PANEL_WIDTH, PackedFormat
from actors.worker.kernels.cpu.jit import LANES, jitable

PANEL_HEADER_BYTES = 8 * PANEL_WIDTH
_MIN_ROW_EXPONENT = -100  # keeps a row's scale and its reciprocal normal float32 numbers


@jitable
def compute_row_scale(biased_exponent: Any, max_exponent: int) -> Any:
    """Return the power of two by which to divide a row, so that its largest magnitude is just below 2^max_exponent.

    `biased_exponent` is the float32 exponent field of that magnitude: a scalar, or an array with one for each row.
    """
    return 2.0 ** (np.maximum(biased_exponent - 126, _MIN_ROW_EXPONENT) - max_exponent)


def pack_steps(format: PackedFormat, rows: Tensor, padded_input_size: int) -> Tensor:
    """Return the k-steps of [num_panels * PANEL_WIDTH, input_size] `rows`, as uint8 [num_panels, bytes]."""
    if padded_input_size > rows.shape[1]:
        rows = F.pad(rows, (0, padded_input_size - rows.shape[1]))
    num_steps = padded_input_size // format.inputs_per_step
    steps = rows.view(-1, 2, LANES, num_steps, format.inputs_per_step).movedim(3, 1)
    return as_bytes(format.to_memory_layout(steps))


def as_bytes(panels: Tensor) -> Tensor:
    return panels.contiguous().view(-1).view(torch.uint8).view(len(panels), -1)
