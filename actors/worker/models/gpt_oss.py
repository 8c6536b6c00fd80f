"""gpt-oss: attention sinks, and an MoE with biases and a clamped SwiGLU."""

from dataclasses import replace

import torch

from actors.worker.kernels.specs import PackedWeight
from actors.worker.layers.attention import Attention
from actors.worker.layers.base import Layer
from actors.worker.layers.moe import SparseMoEBlock
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


class GptOssMoEBlock(SparseMoEBlock):
    def load_router(self, loader: WeightLoader) -> PackedWeight:
        outputs = [(f"{self.name}.router", DimShard.unsharded(self.config.num_experts))]
        return loader.load_unquantized_linear(outputs, has_bias=True)

    def load_experts(self, loader: WeightLoader, intermediate_shard: DimShard) -> PackedWeight:
        name = f"{self.name}.experts"
        # Only the mxfp4 format stores the experts as [output_size, input_size].
        is_transposed = loader.policy.checkpoint_format.expert_scheme is None
        # gate_up_proj interleaves its gate rows and up rows, and the kernels need all gate rows first.
        gate_up_rows = DimShard(2 * intermediate_shard.size, 2 * intermediate_shard.start, 2 * intermediate_shard.stop)
        gate_up_projs = loader.load_expert_linears(
            name,
            self.config.num_experts,
            [("gate_up_proj", gate_up_rows)],
            loader.hidden_dim,
            has_bias=True,
            activation=self.activation,
            row_permutation=torch.arange(len(gate_up_rows)).view(-1, 2).T.flatten(),
            is_transposed=is_transposed,
        )
        down_projs = loader.load_expert_linears(
            name,
            self.config.num_experts,
            [("down_proj", loader.hidden_dim)],
            intermediate_shard,
            has_bias=True,
            is_transposed=is_transposed,
        )
        return loader.backend.pack_experts(gate_up_projs, down_projs)


class GptOssForCausalLM(CausalLM):
    activation = "clamped_silu"

    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        attention = Attention(f"{name}.self_attn", replace(layer_config.attention, has_sinks=True))
        return DecoderLayer(name, attention, self.build_mlp(f"{name}.mlp", layer_config))

    def build_mlp(self, name: str, layer_config: LayerConfig) -> Layer:
        if layer_config.moe:
            return GptOssMoEBlock(name, layer_config.moe, self.activation)
        return super().build_mlp(name, layer_config)
