"""Qwen3.5, dense and MoE: a hybrid of Gated DeltaNet layers and gated attention layers with partial RoPE."""

from dataclasses import replace

from actors.worker.layers.attention import Attention
from actors.worker.layers.base import AttentionLayer
from actors.worker.layers.gated_delta_net import GatedDeltaNet
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


class Qwen3_5ForCausalLM(CausalLM):
    norm_weight_offset = 1.0
    supports_partial_rotary_factor = True

    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        attention = self._build_attention(name, layer_config)
        return DecoderLayer(name, attention, self.build_mlp(f"{name}.mlp", layer_config))

    def _build_attention(self, layer_name: str, layer_config: LayerConfig) -> AttentionLayer:
        if layer_config.linear_attention:
            return GatedDeltaNet(f"{layer_name}.linear_attn", layer_config.linear_attention)
        spec = replace(layer_config.attention.spec, gated=True)
        return Attention(f"{layer_name}.self_attn", replace(layer_config.attention, spec=spec, qk_norm=True))
