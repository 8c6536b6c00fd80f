"""A tiny model of each family, with the structure of the published ones."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.worker.checkpoints import TINY_CONFIG, edit_config, edit_tensors, randomize_weights, save_checkpoint
from tests.worker.quantized import FORMATS

MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
HYBRID_ATTENTION = {
    "num_hidden_layers": 3,
    "sliding_window": 12,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
}
MROPE = {"rope_theta": 1e3, "partial_rotary_factor": 0.25, "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": MROPE | {"rope_type": "default"},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
GEMMA3 = HYBRID_ATTENTION | {
    "head_dim": 32,
    "query_pre_attn_scalar": 21,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = HYBRID_ATTENTION | {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 96}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": False}
GPT_OSS = {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2, "rope_parameters": YARN}
GEMMA4_EDGE = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": False,
    "use_bidirectional_attention": None,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": TINY_CONFIG["vocab_size"],
}
GLM4_MOE = {
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 64.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3 moe": ("qwen3_moe", MOE | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5 moe": ("qwen3_5_moe_text", QWEN3_5 | MOE | {"shared_expert_intermediate_size": 64}),
    "gemma 3": ("gemma3_text", GEMMA3),
    "gemma 4 moe": ("gemma4_text", GEMMA4 | GEMMA4_MOE),
    "gpt-oss": ("gpt_oss", HYBRID_ATTENTION | GPT_OSS),
    "gemma 4 e2b": ("gemma4_text", GEMMA4_EDGE | {"num_key_value_heads": 1, "use_double_wide_mlp": True}),
    "glm-4.5": ("glm4_moe", GLM4_MOE),
    "minimax-m2": ("minimax_m2", {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}),
    "ministral 3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL3_ROPE}),
}
VARIANTS = {
    "qwen3 moe, with a dense layer": ("qwen3_moe", MOE | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3.5, yarn": ("qwen3_5_text", QWEN3_5 | {"rope_parameters": MROPE | YARN}),
    "gemma 4": ("gemma4_text", GEMMA4 | {"attention_k_eq_v": False}),
    "gemma 4 e4b": ("gemma4_text", GEMMA4_EDGE),
    "glm-4.5 air": ("glm4_moe", GLM4_MOE | {"use_qk_norm": False, "routed_scaling_factor": 1.0}),
    "glm-4.5, grouped": ("glm4_moe", GLM4_MOE | {"n_group": 3, "topk_group": 2, "norm_topk_prob": False}),
    "qwen3.8": ("qwen3_5_text", QWEN3_5 | {"output_gate_type": "swish", "linear_num_value_heads": 6}),
    "gemma 4 unified": ("gemma4_unified_text", GEMMA4),
}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION_CONFIGS = {
    "qwen3.5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64},
    "gemma 3": VISION_SIZES | {"image_size": 28, "patch_size": 14},
    "gemma 4 moe": VISION_SIZES | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4},
}
VISION_CONFIGS["qwen3.5 moe"] = VISION_CONFIGS["qwen3.5"]
VISION_CONFIGS["gemma 4 e2b"] = VISION_CONFIGS["gemma 4 moe"]
VISION_CONFIGS["ministral 3"] = VISION_CONFIGS["gemma 3"] | {"head_dim": 16}


def save_family(directory, family, **overrides):
    model_type, config_fields = (FAMILIES | VARIANTS)[family]
    return save_checkpoint(directory, model_type, **config_fields | overrides)


def save_multimodal(directory, family):
    model_type, config_fields = FAMILIES[family]
    text_config = TINY_CONFIG | config_fields | {"model_type": model_type}
    wrapper_type = "mistral3" if model_type == "ministral3" else model_type.removesuffix("_text")
    config = AutoConfig.for_model(wrapper_type, text_config=text_config, vision_config=VISION_CONFIGS[family])
    model = randomize_weights(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(directory)
    return model


def save_mxfp4(directory, **overrides):
    """Save gpt-oss in its published format, and return a transformers model with the dequantized weights."""
    model = save_family(directory, "gpt-oss", **overrides)

    def replace_expert_weights(tensors):
        for name, weight in model.named_parameters():
            if name.endswith("_proj"):
                num_experts, input_size, output_size = tensors.pop(name).shape
                codes = torch.randint(16, (num_experts, output_size, input_size // 32, 32), dtype=torch.uint8)
                exponents = torch.randint(121, 125, codes.shape[:-1], dtype=torch.uint8)
                blocks = codes[..., ::2] | codes[..., 1::2] << 4
                tensors[f"{name}_blocks"] = blocks
                tensors[f"{name}_scales"] = exponents
                weight.copy_(convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32))

    edit_tensors(directory, replace_expert_weights)
    edit_config(directory, quantization_config={"quant_method": "mxfp4"})
    return model


def save_quantized_family(directory, format_name):
    """Save a Qwen3.5 MoE that quantizes the same layers as published ones, and return its dequantized model."""
    dequantized_directory = directory / "dequantized"
    model = save_family(directory, "qwen3.5 moe", hidden_size=128, moe_intermediate_size=384, num_experts=3)
    model.save_pretrained(dequantized_directory)
    quant_format = FORMATS[format_name]
    dequantized_weights = {}

    def replace_weights(tensors):
        for name in list(tensors):
            if name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")) and "shared_expert" not in name:
                dequantized_weights[name], layer_tensors = quant_format.generate_layer(tuple(tensors.pop(name).shape))
                prefix = name.removesuffix("weight")
                tensors.update({prefix + suffix: tensor for suffix, tensor in layer_tensors.items()})

    edit_tensors(directory, replace_weights)
    edit_config(directory, quantization_config=quant_format.quantization_config)
    edit_tensors(dequantized_directory, lambda tensors: tensors.update(dequantized_weights))
    assert any(".experts." in name for name in dequantized_weights)
    return AutoModelForCausalLM.from_pretrained(dequantized_directory).requires_grad_(False)
