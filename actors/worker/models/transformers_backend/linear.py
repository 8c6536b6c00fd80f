"""The module that replaces a transformers model's linear layers."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, PackedWeight
from actors.worker.models.transformers_backend.cpu_graph import run_op


def is_linear(module: nn.Module) -> bool:
    """A subclass may compute something else, so it does not count."""
    return type(module) in (nn.Linear, Conv1D)


def get_linear_shape(module: nn.Module) -> tuple[int, int]:
    """Return the output size and the input size."""
    num_rows, num_columns = module.get_parameter("weight").shape
    return (num_columns, num_rows) if isinstance(module, Conv1D) else (num_rows, num_columns)


class ReplacedLinear(nn.Module):
    """Has the attributes that model code reads of a linear layer. Code that reads the weight's values gets NaN."""

    def __init__(self, backend: KernelBackend, original: nn.Module) -> None:
        super().__init__()
        self.backend = backend
        self.out_features, self.in_features = get_linear_shape(original)
        nan = torch.full((), torch.nan, dtype=backend.activation_dtype, device=backend.device)
        self.weight = nan.expand(original.get_parameter("weight").shape)
        self.bias = None if original.bias is None else nan.expand(self.out_features)


class KernelLinear(ReplacedLinear):
    """Runs a packed linear layer on the backend's kernels, for inputs of any shape."""

    def __init__(self, backend: KernelBackend, layer: PackedWeight, original: nn.Module) -> None:
        super().__init__(backend, original)
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        output = run_op(self.backend, self.apply_op, x.reshape(-1, x.shape[-1]))
        return output.view(*x.shape[:-1], output.shape[1]).to(x.dtype)

    def apply_op(self, x: Activations) -> Activations:
        return self.backend.linear(x, self.layer)
