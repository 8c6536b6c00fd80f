"""Recognizes the gated activations that the linear kernels implement, by their values."""

from typing import get_args

import torch
from torch import Tensor

from actors.worker.kernels.reference import apply_gated_activation
from actors.worker.kernels.specs import Activation

NUM_PROBE_ROWS = 4


def make_probe_values(width: int, seed: int) -> Tensor:
    """Return random [1, rows, width] values with magnitudes up to about 10^4, so that any clamp changes some."""
    generator = torch.Generator().manual_seed(seed)
    shape = (1, NUM_PROBE_ROWS, width)
    return torch.randn(shape, generator=generator) * 10 ** (6 * torch.rand(shape, generator=generator) - 2)


def identify_activation(gate: Tensor, up: Tensor, output: Tensor) -> Activation | None:
    """Return the activation that maps `gate` and `up` to `output`, if there is one."""
    if output.shape != gate.shape:
        return None
    for activation in get_args(Activation):
        expected = apply_gated_activation(gate, up, activation)
        if ((output - expected).abs() <= 1e-5 * (expected.abs() + up.abs())).all():
            return activation
    return None
