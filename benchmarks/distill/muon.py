"""Momentum with orthogonalized updates. torch's own Muon computes in bfloat16, which is slow on most CPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.distill.linear import matmul

MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
_SINGULAR_VALUE_FLOOR = 0.005  # relative to the Frobenius norm; smaller singular values are not raised to 1


class Muon:
    """The optimizer of one matrix, so that threads can update different ones."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._momentum = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        parameter = self._parameter
        assert parameter.grad is not None
        self._momentum.lerp_(parameter.grad, 1 - MOMENTUM)
        parameter.mul_(1 - learning_rate * WEIGHT_DECAY)
        parameter.sub_(_orthogonalize(parameter.grad.lerp(self._momentum, MOMENTUM)), alpha=learning_rate)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """On a CPU, an eigendecomposition takes less time than Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = F.normalize(matrix.flatten(), dim=0).view(matrix.shape)
    eigenvalues, eigenvectors = torch.linalg.eigh(matmul(matrix, matrix.T))
    inverse_root = matmul(eigenvectors * (eigenvalues + _SINGULAR_VALUE_FLOOR**2).rsqrt(), eigenvectors.T)
    return matmul(inverse_root, matrix)
