"""The contents of a model's config.json, in a form that does not depend on transformers."""

from dataclasses import dataclass
from typing import Any

from actors.errors import ModelLoadError
from actors.worker.kernels.specs import GatedDeltaNetSpec
from actors.worker.layers.attention import AttentionConfig
from actors.worker.layers.moe import MoEConfig
from actors.worker.layers.per_layer_input import PerLayerInputConfig


@dataclass(frozen=True)
class LayerConfig:
    attention: AttentionConfig
    linear_attention: GatedDeltaNetSpec | None  # if set, the layer uses it instead of `attention`
    intermediate_size: int  # of the dense MLP; 0 if the layer has none
    moe: MoEConfig | None
    shares_kv_cache: bool = False  # whether it attends to the cache of the last layer of its type that has one


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # a key of MODEL_REGISTRY, or the name of the transformers class that runs
    layers: tuple[LayerConfig, ...]
    hidden_size: int
    vocab_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    mlp_bias: bool
    tie_word_embeddings: bool
    final_logit_softcapping: float | None  # logits become cap * tanh(logits / cap)
    dtype: str  # the name of a torch dtype
    quantization_config: dict[str, Any]
    per_layer_input: PerLayerInputConfig | None = None


def check_supported(field_name: str, value: Any, supported_values: tuple[Any, ...]) -> None:
    if value not in supported_values:
        choices = ", ".join(map(str, supported_values))
        raise ModelLoadError(f"{field_name} {value!r} is not implemented; the supported values are: {choices}")
