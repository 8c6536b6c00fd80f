"""Converts a config.json to a `ModelConfig`, with transformers' defaults and RoPE frequencies."""

from pathlib import Path
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from actors.errors import ModelLoadError
from actors.worker.kernels.specs import SWIGLU_ALPHA, SWIGLU_LIMIT, AttentionSpec, GatedDeltaNetSpec, QueryScaling
from actors.worker.layers.attention import AttentionConfig
from actors.worker.layers.moe import MoEConfig
from actors.worker.layers.per_layer_input import PerLayerInputConfig
from actors.worker.layers.rotary import RopeConfig
from actors.worker.models.causal_lm import CausalLM
from actors.worker.models.config import LayerConfig, ModelConfig, check_supported
from actors.worker.models.registry import MODEL_REGISTRY, resolve_architecture

ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention")
# `dynamic` and `longrope` change the frequencies as a sequence grows, which would invalidate the cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
# If a config has one of these fields, it must have one of the listed values.
SUPPORTED_CONFIG_VALUES: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (None, False, "vision"),
    "attn_logit_softcapping": (None,),
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "swiglu_limit": (SWIGLU_LIMIT,),
    "swiglu_alpha": (SWIGLU_ALPHA,),
}


def convert_hf_config(config_dict: dict[str, Any], path: Path) -> ModelConfig:
    """Convert `config_dict`, the contents of the file `path`. Raise ModelLoadError for an unsupported value."""
    architecture = resolve_architecture(config_dict)
    architecture_spec = MODEL_REGISTRY[architecture]
    model_class = architecture_spec.model_class
    text_config_dict = config_dict.get("text_config") or config_dict
    try:
        hf_config = CONFIG_MAPPING[architecture_spec.model_type].from_dict(dict(text_config_dict))
    except Exception as error:  # transformers' validators raise many types
        raise ModelLoadError(f"{path} is not valid: {error}") from None
    for field_name, supported_values in SUPPORTED_CONFIG_VALUES.items():
        if hasattr(hf_config, field_name):
            check_supported(field_name, getattr(hf_config, field_name), supported_values)
    activation_field = model_class.activation_config_field
    check_supported(activation_field, getattr(hf_config, activation_field), model_class.supported_activation_names)
    merged_dict = text_config_dict | config_dict
    return ModelConfig(
        architecture=architecture,
        layers=tuple(_convert_layer(model_class, hf_config, index) for index in range(hf_config.num_hidden_layers)),
        hidden_size=hf_config.hidden_size,
        vocab_size=hf_config.vocab_size,
        max_position_embeddings=_get_max_context_length(hf_config, text_config_dict),
        rms_norm_eps=hf_config.rms_norm_eps,
        mlp_bias=getattr(hf_config, "mlp_bias", False),
        tie_word_embeddings=bool(
            getattr(hf_config, "tie_word_embeddings", None) or config_dict.get("tie_word_embeddings")
        ),
        final_logit_softcapping=_get_declared_field(hf_config, "final_logit_softcapping"),
        dtype=_resolve_dtype(model_class, merged_dict),
        quantization_config=merged_dict.get("quantization_config") or merged_dict.get("compression_config") or {},
        per_layer_input=_convert_per_layer_input(hf_config, config_dict),
    )


def _get_declared_field(hf_config: Any, field_name: str) -> Any:
    """Return None if the architecture does not declare `field_name`, even if the file has it, as transformers does."""
    return getattr(hf_config, field_name) if hasattr(type(hf_config), field_name) else None


def _convert_per_layer_input(hf_config: Any, config_dict: dict[str, Any]) -> PerLayerInputConfig | None:
    if not _get_declared_field(hf_config, "hidden_size_per_layer_input"):
        return None
    placeholder_ids = (config_dict.get(f"{modality}_token_id") for modality in ("image", "video", "audio"))
    return PerLayerInputConfig(
        size=hf_config.hidden_size_per_layer_input,
        num_layers=hf_config.num_hidden_layers,
        vocab_size=hf_config.vocab_size_per_layer_input,
        pad_token_id=hf_config.pad_token_id or 0,
        placeholder_token_ids=tuple(token_id for token_id in placeholder_ids if token_id is not None),
    )


def _resolve_dtype(model_class: type[CausalLM], config_dict: dict[str, Any]) -> str:
    dtype: str = config_dict.get("dtype") or config_dict.get("torch_dtype", "")
    if dtype == "float32" or (dtype == "float16" and model_class.supports_float16):
        return dtype
    return "bfloat16"


def _get_max_context_length(hf_config: Any, config_dict: dict[str, Any]) -> int:
    # Dual chunk attention is not implemented, and is only needed beyond the length that the model was trained on.
    trained_length = (config_dict.get("dual_chunk_attention_config") or {}).get("original_max_position_embeddings")
    if trained_length:
        return trained_length
    rope_parameters = hf_config.rope_parameters
    if rope_parameters.get("rope_type") == "yarn" and rope_parameters.get("factor"):
        scaled_length = int(rope_parameters["factor"] * rope_parameters["original_max_position_embeddings"])
        return max(hf_config.max_position_embeddings, scaled_length)
    return hf_config.max_position_embeddings


def _get_layer_type(hf_config: Any, layer_index: int) -> str:
    layer_types = getattr(hf_config, "layer_types", None)
    if not layer_types:
        return "sliding_attention" if _get_declared_field(hf_config, "sliding_window") else "full_attention"
    supported_types: tuple[str, ...] = ATTENTION_LAYER_TYPES
    if _get_declared_field(hf_config, "linear_num_key_heads"):
        supported_types += ("linear_attention",)
    check_supported(f"layer_types[{layer_index}]", layer_types[layer_index], supported_types)
    return layer_types[layer_index]


def _convert_layer(model_class: type[CausalLM], hf_config: Any, layer_index: int) -> LayerConfig:
    layer_type = _get_layer_type(hf_config, layer_index)
    hf_layer_config = hf_config.per_layer_config[layer_index]
    attention = _convert_attention(model_class, hf_config, hf_layer_config, layer_type)
    linear_attention = None
    if layer_type == "linear_attention":
        linear_attention = GatedDeltaNetSpec(
            num_key_heads=hf_layer_config.linear_num_key_heads,
            num_value_heads=hf_layer_config.linear_num_value_heads,
            key_size=hf_layer_config.linear_key_head_dim,
            value_size=hf_layer_config.linear_value_head_dim,
            conv_kernel_size=hf_layer_config.linear_conv_kernel_dim,
        )
    intermediate_size, moe = _convert_feedforward(hf_layer_config, layer_index)
    num_shared_layers = _get_declared_field(hf_config, "num_kv_shared_layers") or 0
    shares_kv_cache = layer_index >= hf_config.num_hidden_layers - num_shared_layers
    if shares_kv_cache and _get_declared_field(hf_config, "use_double_wide_mlp"):
        intermediate_size *= 2
    return LayerConfig(attention, linear_attention, intermediate_size, moe, shares_kv_cache)


def _convert_attention(
    model_class: type[CausalLM], hf_config: Any, hf_layer_config: Any, layer_type: str
) -> AttentionConfig:
    sliding_window = _get_declared_field(hf_config, "sliding_window") if layer_type == "sliding_attention" else None
    num_heads = hf_layer_config.num_attention_heads
    head_size = getattr(hf_layer_config, "head_dim", None) or hf_layer_config.hidden_size // num_heads
    spec = AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=hf_layer_config.num_key_value_heads,
        head_size=head_size,
        scale=(_get_declared_field(hf_layer_config, "query_pre_attn_scalar") or head_size) ** -0.5,
        sliding_window=sliding_window,
        cache_group=1 if sliding_window else 0,  # a config has at most one window size
        query_scaling=_convert_query_scaling(hf_config),
    )
    attention_bias = bool(_get_declared_field(hf_config, "attention_bias"))
    attention_k_eq_v = bool(_get_declared_field(hf_layer_config, "attention_k_eq_v"))
    return AttentionConfig(
        spec=spec,
        rope=_convert_rope(model_class, hf_config, layer_type, head_size),
        qkv_bias=attention_bias,
        o_proj_bias=attention_bias,
        attention_k_eq_v=attention_k_eq_v and layer_type == "full_attention",
        qk_norm=bool(_get_declared_field(hf_config, "use_qk_norm")),
    )


def _convert_query_scaling(hf_config: Any) -> QueryScaling | None:
    parameters = hf_config.rope_parameters
    if hf_config.model_type != "ministral3" or not parameters.get("llama_4_scaling_beta"):
        return None
    return QueryScaling(parameters["llama_4_scaling_beta"], parameters["original_max_position_embeddings"])


def _convert_feedforward(hf_config: Any, layer_index: int) -> tuple[int, MoEConfig | None]:
    """Return the layer's `intermediate_size` and `moe`."""
    if _get_declared_field(hf_config, "enable_moe_block"):  # in addition to the dense MLP
        moe = MoEConfig(
            num_experts=hf_config.num_experts,
            top_k=hf_config.top_k_experts,
            moe_intermediate_size=hf_config.moe_intermediate_size,
            norm_topk_prob=True,
        )
        return hf_config.intermediate_size, moe
    if _get_declared_field(hf_config, "n_routed_experts"):  # DeepSeek-V3's fields
        if layer_index < hf_config.first_k_dense_replace:
            return hf_config.intermediate_size, None
        moe = MoEConfig(
            num_experts=hf_config.n_routed_experts,
            top_k=hf_config.num_experts_per_tok,
            moe_intermediate_size=hf_config.moe_intermediate_size,
            norm_topk_prob=hf_config.norm_topk_prob,
            shared_expert_intermediate_size=hf_config.n_shared_experts * hf_config.moe_intermediate_size,
            routed_scaling_factor=hf_config.routed_scaling_factor,
            num_groups=hf_config.n_group,
            top_k_groups=hf_config.topk_group,
        )
        return 0, moe
    mlp_only_layers = _get_declared_field(hf_config, "mlp_only_layers") or ()
    sparse_step = _get_declared_field(hf_config, "decoder_sparse_step") or 1
    is_dense = layer_index in mlp_only_layers or (layer_index + 1) % sparse_step > 0
    if is_dense or not _get_declared_field(hf_config, "num_experts_per_tok") or not hf_config.num_experts:
        return hf_config.intermediate_size, None
    moe = MoEConfig(
        num_experts=hf_config.num_experts,
        top_k=hf_config.num_experts_per_tok,
        moe_intermediate_size=_get_declared_field(hf_config, "moe_intermediate_size") or hf_config.intermediate_size,
        norm_topk_prob=_get_declared_field(hf_config, "norm_topk_prob") is not False,
        shared_expert_intermediate_size=_get_declared_field(hf_config, "shared_expert_intermediate_size") or 0,
    )
    return 0, moe


def _convert_rope(model_class: type[CausalLM], hf_config: Any, layer_type: str, head_size: int) -> RopeConfig:
    """M-RoPE needs no handling: for text, its position components are all equal, which makes it standard RoPE."""
    parameters = hf_config.rope_parameters.get(layer_type, hf_config.rope_parameters)
    rope_type = parameters.get("rope_type")
    partial_rotary_factor = parameters.get("partial_rotary_factor", 1)
    check_supported("rope_type", rope_type, ROPE_TYPES)
    if rope_type != "proportional" and not model_class.supports_partial_rotary_factor:
        check_supported("partial_rotary_factor", partial_rotary_factor, (1,))
    if rope_type == "default":
        rotary_dim = int(head_size * partial_rotary_factor)
        inv_freq = 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
        attention_scaling = 1.0
    else:
        layer_kwargs = {"layer_type": layer_type} if layer_type in hf_config.rope_parameters else {}
        inv_freq, attention_scaling = ROPE_INIT_FUNCTIONS[rope_type](hf_config, **layer_kwargs)
    return RopeConfig(tuple(inv_freq.tolist()), attention_scaling, num_non_rotary_pairs=head_size // 2 - len(inv_freq))
