"""Identifies what a model does to the output of its head, so that the head can run at the sampled tokens only."""

from dataclasses import dataclass

import torch
from torch import Tensor

from actors.errors import ModelLoadError


@dataclass(frozen=True)
class LogitsTransform:
    """logits = softcap * tanh(scale * x / softcap), or scale * x without a softcap."""

    scale: float
    softcap: float | None


def make_probe_logits(vocab_size: int) -> Tensor:
    """Return [1, 1, vocab_size] values whose signs alternate, and whose magnitudes grow from tiny to saturating."""
    logits = torch.logspace(-6, 6, vocab_size, dtype=torch.float64)
    logits[1::2] *= -1
    return logits.view(1, 1, vocab_size)


def fit_logits_transform(probe_logits: Tensor, output_logits: Tensor) -> LogitsTransform:
    """Return the transform that maps `probe_logits` to `output_logits`. Raise ModelLoadError if there is none."""
    if not output_logits.is_meta and output_logits.shape == probe_logits.shape:
        inputs = probe_logits.flatten()
        outputs = output_logits.flatten().double()
        scale = float(outputs[0] / inputs[0])
        softcap = float(outputs.abs().max())
        if torch.allclose(outputs, scale * inputs, atol=0):
            return LogitsTransform(scale, softcap=None)
        if torch.allclose(outputs, softcap * torch.tanh(scale * inputs / softcap), atol=0):
            return LogitsTransform(scale, softcap)
    raise ModelLoadError("it changes the output of its head by more than a scale and a soft cap")
