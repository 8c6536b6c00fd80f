"""Mixture-of-experts (MoE) layers."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from actors.errors import ModelLoadError
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activation, Activations, PackedWeight, RoutingConfig
from actors.worker.layers.base import Layer
from actors.worker.layers.mlp import GatedMLP, can_shard_mlp, count_mlp_params
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader


@dataclass(frozen=True)
class MoEConfig:
    num_experts: int
    top_k: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    shared_expert_intermediate_size: int = 0  # 0 if there is no shared expert
    # The remaining fields apply to `SigmoidMoEBlock`.
    routed_scaling_factor: float = 1.0
    num_groups: int = 1
    top_k_groups: int = 1

    def __post_init__(self) -> None:
        if not 0 < (self.top_k or 0) <= (self.num_experts or 0):  # config.json may have null for either
            raise ModelLoadError(f"the config routes each token to {self.top_k} of {self.num_experts} experts")
        if self.num_groups > 1:
            group_size, remainder = divmod(self.num_experts, self.num_groups)
            if remainder or group_size < 2 or self.top_k > self.top_k_groups * group_size:
                raise ModelLoadError(
                    f"the config cannot route each token to {self.top_k} of {self.num_experts} experts with "
                    f"n_group={self.num_groups} and topk_group={self.top_k_groups}"
                )


class SparseMoEBlock(Layer):
    """A router, its experts and an optional shared expert.

    Each rank has a shard of every expert, so that the ranks' work is balanced for any routing.
    A family whose checkpoint has another layout overrides `load_router` and `load_experts`.
    """

    shared_expert_name = "shared_expert"
    gates_shared_expert = True

    def __init__(self, name: str, config: MoEConfig, activation: Activation) -> None:
        self.name = name
        self.config = config
        self.activation = activation
        self.routing = RoutingConfig(config.top_k, config.norm_topk_prob)
        self.shared_expert = None
        if config.shared_expert_intermediate_size:
            self.shared_expert = GatedMLP(
                f"{name}.{self.shared_expert_name}", config.shared_expert_intermediate_size, activation
            )

    @property
    def activation_width(self) -> int:
        shared_width = self.shared_expert.activation_width if self.shared_expert else 0
        return 3 * self.config.top_k * self.config.moe_intermediate_size + shared_width

    def count_params(self, hidden_size: int) -> ParamCounts:
        total_intermediate_size = self.config.num_experts * self.config.moe_intermediate_size
        param_counts = count_mlp_params(f"{self.name}.experts.0", hidden_size, total_intermediate_size)
        if self.shared_expert:
            param_counts |= self.shared_expert.count_params(hidden_size)
        return param_counts

    def supports_tp_size(self, tp_size: int, alignment: int) -> bool:
        if self.shared_expert and not self.shared_expert.supports_tp_size(tp_size, alignment):
            return False
        return can_shard_mlp(self.config.moe_intermediate_size, tp_size, alignment)

    def load_weights(self, loader: WeightLoader) -> None:
        self.router = self.load_router(loader)
        if self.shared_expert:
            self.shared_expert.load_weights(loader)
        self.experts = self.load_experts(loader, loader.get_intermediate_shard(self.config.moe_intermediate_size))

    def load_router(self, loader: WeightLoader) -> PackedWeight:
        """Return a linear layer with one output per expert, and then one for any shared expert's gate."""
        outputs = [(f"{self.name}.gate", DimShard.unsharded(self.config.num_experts))]
        if self.shared_expert and self.gates_shared_expert:
            outputs.append((f"{self.name}.shared_expert_gate", DimShard.unsharded(1)))
        return loader.load_unquantized_linear(outputs)

    def load_experts(self, loader: WeightLoader, intermediate_shard: DimShard) -> PackedWeight:
        name = f"{self.name}.experts"
        num_experts = self.config.num_experts
        is_transposed = False
        if f"{name}.0.gate_up_proj.weight" in loader.reader:
            size = intermediate_shard.size
            # Qwen3-VL stores its stacked experts as [input_size, output_size].
            shapes = [loader.reader.get_shape(f"{name}.0.{layer}.weight") for layer in ("gate_up_proj", "down_proj")]
            is_transposed = shapes == [[loader.hidden_dim.size, 2 * size], [size, loader.hidden_dim.size]]
            outputs = [("gate_up_proj", intermediate_shard.offset_into(2 * size, offset)) for offset in (0, size)]
        else:
            outputs = [("gate_proj", intermediate_shard), ("up_proj", intermediate_shard)]
        load_linears = partial(loader.load_expert_linears, name, num_experts, is_transposed=is_transposed)
        return loader.backend.pack_experts(
            load_linears(outputs, loader.hidden_dim, activation=self.activation),
            load_linears([("down_proj", loader.hidden_dim)], intermediate_shard),
        )

    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        shared_output = self.shared_expert.forward(backend, hidden_states) if self.shared_expert else None
        router_logits = backend.compute_router_logits(hidden_states, self.router)
        return backend.fused_moe(hidden_states, router_logits, self.experts, self.routing, shared_output)


class SigmoidMoEBlock(SparseMoEBlock):
    """DeepSeek-V3's routing: a bias balances the selection of experts, and the weights are unbiased sigmoids."""

    shared_expert_name = "shared_experts"
    gates_shared_expert = False
    correction_bias_name = "gate.e_score_correction_bias"

    def load_weights(self, loader: WeightLoader) -> None:
        config = self.config
        bias = loader.load_float32(f"{self.name}.{self.correction_bias_name}", DimShard.unsharded(config.num_experts))
        self.routing = replace(
            self.routing,
            correction_bias=loader.backend.pack_vector(bias),
            expert_scales=loader.backend.pack_vector(torch.full_like(bias, config.routed_scaling_factor)),
            num_groups=config.num_groups,
            top_k_groups=config.top_k_groups,
        )
        super().load_weights(loader)
