"""Shards linear layers as the model's `tp_plan` says, and fuses the layers that share an input."""

import re
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, PackedWeight
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.transformers_backend.cpu_graph import run_op
from actors.worker.models.transformers_backend.linear import KernelLinear, ReplacedLinear

ParallelStyle = Literal["replicate", "colwise", "colwise_gather_output", "rowwise", "rowwise_split_input"]


@dataclass(frozen=True)
class LinearPlan:
    name: str
    output_size: int
    input_size: int
    has_bias: bool
    style: ParallelStyle
    head_size: int | None  # set if the layer has fewer KV heads than there are ranks, which then replicate them

    @property
    def is_rowwise(self) -> bool:
        return self.style.startswith("rowwise")

    @property
    def is_colwise(self) -> bool:
        return self.style.startswith("colwise")

    def get_local_shape(self, tp_size: int) -> tuple[int, int]:
        """Return the output size and the input size that the model's code sees on one rank."""
        if self.style == "colwise":
            return self.head_size or self.output_size // tp_size, self.input_size
        if self.style == "rowwise":
            return self.output_size, self.input_size // tp_size
        return self.output_size, self.input_size

    def supports_tp_size(self, tp_size: int) -> bool:
        if self.head_size:
            return tp_size % (self.output_size // self.head_size) == 0
        if self.is_colwise:
            return self.output_size % tp_size == 0
        return not self.is_rowwise or self.input_size % tp_size == 0

    def get_rows(self, loader: WeightLoader) -> DimShard:
        if not self.is_colwise:
            return DimShard.unsharded(self.output_size)
        unit_size = self.head_size or 1
        return loader.get_shard(self.output_size // unit_size, unit_size)

    def get_columns(self, loader: WeightLoader) -> DimShard:
        return loader.get_shard(self.input_size) if self.is_rowwise else DimShard.unsharded(self.input_size)


def get_parallel_style(tp_plan: dict[str, str], name: str) -> ParallelStyle:
    """The keys of `tp_plan` have * for each layer index. A style that is not implemented replicates the layer."""
    style = tp_plan.get(name) or tp_plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name))
    match style:
        case "colwise" | "colwise_gather_output" | "rowwise" | "rowwise_split_input":
            return style
    return "replicate"


def replace_linears(model: nn.Module, plans: list[LinearPlan], loader: WeightLoader) -> None:
    """Load `plans` as one kernel layer. If there are several, they have the same input and are not rowwise."""
    outputs = [(plan.name, plan.get_rows(loader)) for plan in plans]
    first_plan = plans[0]
    columns = first_plan.get_columns(loader)
    layer = loader.load_linear(outputs, columns, has_bias=first_plan.has_bias)
    backend = loader.backend
    original = model.get_submodule(first_plan.name)
    linear = KernelLinear(backend, layer, original)
    if first_plan.is_rowwise:
        linear = RowParallelLinear(backend, layer, original, columns)
    elif first_plan.style == "colwise_gather_output":
        linear = GatheredLinear(backend, layer, original, first_plan.get_rows(loader))
    if len(plans) == 1:
        model.set_submodule(first_plan.name, linear)
        return
    fused_outputs = FusedOutputs(linear, [len(rows) for _, rows in outputs])
    for index, plan in enumerate(plans):
        model.set_submodule(plan.name, FusedLinearPart(backend, model.get_submodule(plan.name), fused_outputs, index))


class RowParallelLinear(KernelLinear):
    def __init__(self, backend: KernelBackend, layer: PackedWeight, original: nn.Module, columns: DimShard) -> None:
        super().__init__(backend, layer, original)
        self._columns = columns

    def forward(self, x: Tensor) -> Tensor:
        is_sharded = x.shape[-1] < self._columns.size
        return super().forward(x if is_sharded else x[..., self._columns.span])

    def apply_op(self, x: Activations) -> Activations:
        return self.backend.all_reduce(super().apply_op(x))


class GatheredLinear(KernelLinear):
    """Gathers the ranks' outputs by summing them, each padded with zeros, as the backends have no all-gather op."""

    def __init__(self, backend: KernelBackend, layer: PackedWeight, original: nn.Module, rows: DimShard) -> None:
        super().__init__(backend, layer, original)
        self._padding = (rows.start, rows.size - rows.stop)

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(super().forward(x), self._padding)
        return run_op(self.backend, self._all_reduce, padded.view(-1, self.out_features)).view(padded.shape)

    def _all_reduce(self, x: Activations) -> Activations:
        return self.backend.all_reduce(x)


class FusedOutputs:
    """Computes the outputs of several layers at the first one's call, and keeps each until its layer is called."""

    def __init__(self, linear: KernelLinear, output_sizes: list[int]) -> None:
        self._linear = linear
        self._output_sizes = output_sizes
        self._pending_outputs: dict[int, Tensor] = {}

    def take_output(self, index: int, x: Tensor) -> Tensor:
        if index == 0:
            self._pending_outputs = dict(enumerate(self._linear.forward(x).split_with_sizes(self._output_sizes, -1)))
        return self._pending_outputs.pop(index).contiguous()


class FusedLinearPart(ReplacedLinear):
    def __init__(self, backend: KernelBackend, original: nn.Module, fused_outputs: FusedOutputs, index: int) -> None:
        super().__init__(backend, original)
        self._fused_outputs = fused_outputs
        self._index = index

    def forward(self, x: Tensor) -> Tensor:
        return self._fused_outputs.take_output(self._index, x)
