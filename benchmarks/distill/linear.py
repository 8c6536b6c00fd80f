"""Matrix products through NumPy. On AMD CPUs, its OpenBLAS is 1.4 times as fast as torch's MKL."""

from typing import Any

import torch
from torch import Tensor, nn


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = context.saved_tensors
        needs_left, needs_right = context.needs_input_grad
        left_gradient = matmul(gradient, right.T) if needs_left else None
        right_gradient = matmul(gradient.T, left).T if needs_right else None  # in the layout of a transposed weight
        return left_gradient, right_gradient


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return _Matmul.apply(left, right)


class Linear(nn.Linear):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(input_size, output_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return matmul(x, self.weight.T)
