"""Recognizes a drafter's config.json, and reads the fields that several methods share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from actors.common.settings_errors import format_validation_errors
from actors.errors import ModelLoadError
from actors.worker.layers.attention import AttentionConfig
from actors.worker.models.config import ModelConfig, check_supported
from actors.worker.models.config_cache import convert_config

DraftMethod = Literal["eagle3", "mtp", "dflash", "dspark", "dflash2"]

METHOD_BY_ARCHITECTURE: dict[str, DraftMethod] = {
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Qwen3Eagle3Model": "eagle3",
    "Gemma4AssistantForCausalLM": "mtp",
    "Gemma4UnifiedAssistantForCausalLM": "mtp",
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}
SPECULATORS_METHODS = ("eagle3", "dflash", "dspark", "dflash2")
# The fields that pass unchanged to transformers' config class.
DECODER_FIELDS = (
    "hidden_act",
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "max_position_embeddings",
)


class DecoderOptions(BaseModel):
    """The decoder of EAGLE-3 and DFlash, whose layers are those of Llama or Qwen3 for any target."""

    model_type: str = "qwen3"
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None

    def is_sliding_layer(self, layer_index: int) -> bool:
        return self.layer_types is not None and self.layer_types[layer_index] == "sliding_attention"


def detect_draft_method(config_dict: dict[str, Any]) -> DraftMethod:
    """Raise ModelLoadError, naming the variant, if it is not implemented."""
    if "speculators_model_type" in config_dict:
        check_supported("speculators_model_type", config_dict["speculators_model_type"], SPECULATORS_METHODS)
        return config_dict["speculators_model_type"]
    architecture = (config_dict.get("architectures") or [""])[0]
    if architecture == "LlamaForCausalLM" and "draft_vocab_size" in config_dict:  # the EAGLE authors' layout
        return "eagle3"
    check_supported("the draft architecture", architecture, tuple(METHOD_BY_ARCHITECTURE))
    return METHOD_BY_ARCHITECTURE[architecture]


def parse_options[Options: BaseModel](options_class: type[Options], fields: dict[str, Any]) -> Options:
    """A null field counts as absent."""
    try:
        return options_class.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        raise ModelLoadError(f"config.json is not supported: {format_validation_errors(error)}") from None


def read_decoder_config(config_dict: dict[str, Any], path: Path) -> tuple[DecoderOptions, ModelConfig]:
    """Return the decoder's options, and its config with full attention in every layer."""
    decoder_dict = config_dict.get("transformer_layer_config") or config_dict
    options = parse_options(DecoderOptions, decoder_dict)
    check_supported("model_type", options.model_type, ("llama", "qwen3"))
    if options.layer_types and len(options.layer_types) != options.num_hidden_layers:
        raise ModelLoadError(f"layer_types must have num_hidden_layers={options.num_hidden_layers} entries")
    fields = {name: decoder_dict[name] for name in DECODER_FIELDS if decoder_dict.get(name) is not None}
    fields |= options.model_dump(exclude={"model_type", "layer_types", "sliding_window"})
    fields["num_key_value_heads"] = options.num_key_value_heads or options.num_attention_heads
    fields["head_dim"] = options.head_dim or options.hidden_size // options.num_attention_heads
    fields["architectures"] = ["Qwen3ForCausalLM"]
    fields["quantization_config"] = config_dict.get("quantization_config")
    return options, convert_config(fields, path)


def build_attention_config(
    config: AttentionConfig, qk_norm: bool, sliding_window: int | None, bidirectional: bool = False
) -> AttentionConfig:
    """A window only masks keys: all draft layers are in cache group 0, which has the slots for provisional rows."""
    spec = replace(config.spec, sliding_window=sliding_window, bidirectional=bidirectional)
    return replace(config, spec=spec, qk_norm=qk_norm)


def convert_layer_ids_to_boundaries(layer_ids: Sequence[int]) -> list[int]:
    """The output of layer i is boundary i + 1."""
    return [layer_id + 1 for layer_id in layer_ids]
