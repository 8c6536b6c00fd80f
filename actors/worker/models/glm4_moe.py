"""GLM-4.5 to 4.7: leading dense layers, then sigmoid-routed experts with a shared expert."""

from dataclasses import replace

from actors.worker.layers.attention import Attention
from actors.worker.layers.moe import SigmoidMoEBlock
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


class Glm4MoeForCausalLM(CausalLM):
    supports_partial_rotary_factor = True

    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        attention = Attention(f"{name}.self_attn", replace(layer_config.attention, o_proj_bias=False))
        if layer_config.moe:
            return DecoderLayer(name, attention, SigmoidMoEBlock(f"{name}.mlp", layer_config.moe, self.activation))
        return DecoderLayer(name, attention, self.build_mlp(f"{name}.mlp", layer_config))

    def load_weights(self, loader: WeightLoader) -> None:
        # The multi-token prediction head is stored as one more decoder layer.
        loader.reader.ignore_prefixes((f"model.layers.{len(self.layers)}.",))
        super().load_weights(loader)
