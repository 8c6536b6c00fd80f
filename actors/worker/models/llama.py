"""Llama, and the architectures that differ from it only in options."""

from dataclasses import dataclass, replace

from actors.worker.layers.attention import Attention
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


@dataclass(frozen=True)
class LlamaVariant:
    """The options that an architecture fixes, and that its config.json therefore omits."""

    model_type: str
    qkv_bias: bool = False
    qk_norm: bool = False


# Each entry is also an entry of MODEL_REGISTRY.
LLAMA_VARIANTS = {
    "Llama": LlamaVariant("llama"),
    "Mistral": LlamaVariant("mistral"),
    "Ministral": LlamaVariant("ministral"),
    "Ministral3": LlamaVariant("ministral3"),
    "Mixtral": LlamaVariant("mixtral"),
    "Qwen2": LlamaVariant("qwen2", qkv_bias=True),
    "Qwen3": LlamaVariant("qwen3", qk_norm=True),
    "Qwen3Moe": LlamaVariant("qwen3_moe", qk_norm=True),
}


class LlamaForCausalLM(CausalLM):
    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        variant = LLAMA_VARIANTS[self.config.architecture]
        attention_config = replace(
            layer_config.attention,
            qkv_bias=variant.qkv_bias or layer_config.attention.qkv_bias,
            qk_norm=variant.qk_norm,
        )
        attention = Attention(f"{name}.self_attn", attention_config)
        return DecoderLayer(name, attention, self.build_mlp(f"{name}.mlp", layer_config))
