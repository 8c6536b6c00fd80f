"""The decoder of Idefics3 and SmolVLM, which is Llama's."""

from actors.worker.layers.attention import Attention
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


class Idefics3ForCausalLM(CausalLM):
    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        attention = Attention(f"{name}.self_attn", layer_config.attention)
        return DecoderLayer(name, attention, self.build_mlp(f"{name}.mlp", layer_config))
