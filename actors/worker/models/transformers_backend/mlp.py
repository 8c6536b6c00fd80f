"""Replaces a gated MLP by two fused linear kernels. It is recognized by what it computes, not by its names."""

import inspect
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from actors.worker.kernels.specs import Activation, Activations
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.transformers_backend.cpu_graph import run_op
from actors.worker.models.transformers_backend.gated_activation import identify_activation, make_probe_values
from actors.worker.models.transformers_backend.linear import get_linear_shape, is_linear


@dataclass(frozen=True)
class GatedMLPPlan:
    name: str
    gate_name: str
    up_name: str  # equals `gate_name` if one layer has both
    down_name: str
    is_up_first: bool  # if one layer has both
    hidden_size: int
    intermediate_size: int
    activation: Activation
    has_bias: bool

    def count_params(self) -> ParamCounts:
        num_params = self.hidden_size * self.intermediate_size
        return {self.gate_name: 2 * num_params, self.down_name: num_params}


def plan_gated_mlp(name: str, module: nn.Module) -> GatedMLPPlan | None:
    """Return a plan if `module` computes down(activation(gate(x)) * up(x)) and nothing else."""
    linears = {f"{name}.{child_name}": child for child_name, child in module.named_children() if is_linear(child)}
    num_linear_tensors = sum(len(linear.state_dict()) for linear in linears.values())
    if len(linears) not in (2, 3) or len({linear.bias is None for linear in linears.values()}) != 1:
        return None
    if len(module.state_dict()) != num_linear_tensors or len(inspect.signature(module.forward).parameters) != 1:
        return None
    calls = _probe_linears(module, linears)
    if calls is None:
        return None
    *input_names, down_name = calls
    hidden_size, intermediate_size = get_linear_shape(linears[down_name])
    if any(get_linear_shape(linears[input_name])[1] != hidden_size for input_name in input_names):
        return None
    first, *others = torch.cat([calls[input_name].output for input_name in input_names], -1).split(
        intermediate_size, -1
    )
    if len(others) != 1 or others[0].shape != first.shape:
        return None
    for is_up_first, (gate, up) in {False: (first, others[0]), True: (others[0], first)}.items():
        if activation := identify_activation(gate, up, calls[down_name].input):
            ordered_names = input_names[::-1] if is_up_first else input_names
            return GatedMLPPlan(
                name,
                gate_name=ordered_names[0],
                up_name=ordered_names[-1],
                down_name=down_name,
                is_up_first=is_up_first,
                hidden_size=hidden_size,
                intermediate_size=intermediate_size,
                activation=activation,
                has_bias=linears[down_name].bias is not None,
            )
    return None


class KernelGatedMLP(nn.Module):
    def __init__(self, plan: GatedMLPPlan, loader: WeightLoader) -> None:
        super().__init__()
        self._backend = loader.backend
        self._tp_size = loader.tp_size
        shard = loader.get_intermediate_shard(plan.intermediate_size)
        shards = [shard, shard]
        if plan.gate_name == plan.up_name:
            offsets = (shard.size, 0) if plan.is_up_first else (0, shard.size)
            shards = [shard.offset_into(2 * shard.size, offset) for offset in offsets]
        hidden_dim = DimShard.unsharded(plan.hidden_size)
        outputs = list(zip((plan.gate_name, plan.up_name), shards, strict=True))
        self._gate_up_proj = loader.load_linear(outputs, hidden_dim, has_bias=plan.has_bias, activation=plan.activation)
        self._down_proj = loader.load_linear([(plan.down_name, hidden_dim)], shard, has_bias=plan.has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return run_op(self._backend, self._apply_op, x.reshape(-1, x.shape[-1])).view(x.shape)

    def _apply_op(self, x: Activations) -> Activations:
        output = self._backend.linear(self._backend.linear(x, self._gate_up_proj), self._down_proj)
        return self._backend.all_reduce(output) if self._tp_size > 1 else output


@dataclass(frozen=True)
class _ProbedCall:
    input: Tensor
    output: Tensor


def _probe_linears(module: nn.Module, linears: dict[str, nn.Module]) -> dict[str, _ProbedCall] | None:
    """Run `module` with linear layers that return random values, and return their calls in order.

    Return None unless each layer runs once, the last one gives the module's output, and the others get its input.
    """
    calls: list[tuple[str, _ProbedCall]] = []

    def return_random_values(name: str, x: Tensor) -> Tensor:
        output = make_probe_values(get_linear_shape(linears[name])[0], seed=len(calls) + 1)
        calls.append((name, _ProbedCall(x.clone(), output)))
        return output.clone()

    for name, linear in linears.items():
        linear.forward = partial(return_random_values, name)
    x = make_probe_values(get_linear_shape(next(iter(linears.values())))[1], seed=0)
    try:
        output = module(x.clone())
    except Exception:  # a module that is no MLP may raise any type
        return None
    finally:
        for linear in linears.values():
            del linear.forward
    if sorted(name for name, _ in calls) != sorted(linears) or not isinstance(output, Tensor):
        return None
    *input_calls, last_call = (call for _, call in calls)
    if output.is_meta or not torch.equal(output, last_call.output):
        return None
    return dict(calls) if all(torch.equal(call.input, x) for call in input_calls) else None
