"""Runs the experts of transformers' MoE layers on the fused MoE op. The model's own code does the routing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from actors.worker.kernels.specs import Activation, Activations, RoutingConfig
from actors.worker.layers.mlp import count_mlp_params
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import OutputShards, WeightLoader
from actors.worker.models.transformers_backend.cpu_graph import run_op
from actors.worker.models.transformers_backend.gated_activation import identify_activation, make_probe_values


@dataclass(frozen=True)
class ExpertsPlan:
    name: str
    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: Activation
    has_bias: bool
    is_interleaved: bool  # whether the rows of gate_up_proj alternate between gate and up
    is_transposed: bool

    def count_params(self) -> ParamCounts:
        return count_mlp_params(f"{self.name}.0", self.hidden_size, self.num_experts * self.intermediate_size)


def is_experts_module(module: nn.Module) -> bool:
    """Return whether `module` implements transformers' experts interface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def plan_experts(name: str, module: Any) -> ExpertsPlan | None:
    """Return None if the fused MoE op cannot compute `module`, which then runs transformers' code."""
    tensor_names = {tensor_name.removesuffix("_bias") for tensor_name in module.state_dict()}
    if not module.has_gate or module.has_post_expert_norm or tensor_names != {"gate_up_proj", "down_proj"}:
        return None
    num_experts, hidden_size, intermediate_size = module.down_proj.shape
    if module.is_transposed:
        hidden_size, intermediate_size = intermediate_size, hidden_size
    gate_up = make_probe_values(2 * intermediate_size, seed=0)[0]
    output = module._apply_gate(gate_up.clone())
    halves_by_layout = {False: gate_up.chunk(2, dim=1), True: (gate_up[:, ::2], gate_up[:, 1::2])}
    for is_interleaved, (gate, up) in halves_by_layout.items():
        if activation := identify_activation(gate, up, output):
            return ExpertsPlan(
                name,
                num_experts,
                hidden_size,
                intermediate_size,
                activation,
                has_bias=module.has_bias,
                is_interleaved=is_interleaved,
                is_transposed=module.is_transposed,
            )
    return None


class KernelExperts(nn.Module):
    """Each rank has a shard of every expert."""

    def __init__(self, plan: ExpertsPlan, loader: WeightLoader) -> None:
        super().__init__()
        self.num_experts = plan.num_experts
        self._backend = loader.backend
        self._tp_size = loader.tp_size
        shard = loader.get_intermediate_shard(plan.intermediate_size)
        hidden_dim = DimShard.unsharded(plan.hidden_size)
        is_fused = any(f"{plan.name}.0.gate_up_proj.{suffix}" in loader.reader for suffix in ("weight", "blocks"))
        # mxfp4 stores [output_size, input_size], whatever the model's layout is.
        is_transposed = is_fused and plan.is_transposed and not loader.policy.checkpoint_format.expert_scheme
        outputs: OutputShards = [("gate_proj", shard), ("up_proj", shard)]
        row_permutation = None
        if is_fused and plan.is_interleaved:
            outputs = [("gate_up_proj", DimShard(2 * shard.size, 2 * shard.start, 2 * shard.stop))]
            row_permutation = torch.arange(2 * len(shard)).view(-1, 2).T.flatten()
        elif is_fused:
            outputs = [("gate_up_proj", shard.offset_into(2 * shard.size, offset)) for offset in (0, shard.size)]
        gate_up_projs = loader.load_expert_linears(
            plan.name,
            plan.num_experts,
            outputs,
            hidden_dim,
            has_bias=plan.has_bias,
            activation=plan.activation,
            row_permutation=row_permutation,
            is_transposed=is_transposed,
        )
        down_projs = loader.load_expert_linears(
            plan.name,
            plan.num_experts,
            [("down_proj", hidden_dim)],
            shard,
            has_bias=plan.has_bias,
            is_transposed=is_transposed,
        )
        self._experts = self._backend.pack_experts(gate_up_projs, down_projs)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`top_k_weights` may be negative, and a row of `top_k_index` may repeat an expert, as in LongCat-Flash."""
        weights = top_k_weights.new_zeros((len(top_k_weights), self.num_experts), dtype=torch.float32)
        weights.scatter_add_(1, top_k_index.long(), top_k_weights.float())
        self._routing = RoutingConfig(top_k=top_k_index.shape[1], has_precomputed_weights=True)
        return run_op(self._backend, self._apply_op, hidden_states, weights).to(hidden_states.dtype)

    def _apply_op(self, x: Activations, weights: Activations) -> Activations:
        output = self._backend.fused_moe(x, weights, self._experts, self._routing, None)
        return self._backend.all_reduce(output) if self._tp_size > 1 else output
