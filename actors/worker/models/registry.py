"""Maps the `architectures` field of config.json to a model class."""

from dataclasses import dataclass
from typing import Any

from actors.errors import ModelLoadError
from actors.worker.kernels.backend import KernelBackend
from actors.worker.models.causal_lm import CausalLM
from actors.worker.models.config import ModelConfig, check_supported
from actors.worker.models.gemma import Gemma3ForCausalLM, Gemma4ForCausalLM
from actors.worker.models.glm4_moe import Glm4MoeForCausalLM
from actors.worker.models.gpt_oss import GptOssForCausalLM
from actors.worker.models.idefics3 import Idefics3ForCausalLM
from actors.worker.models.llama import LLAMA_VARIANTS, LlamaForCausalLM
from actors.worker.models.minimax_m2 import MiniMaxM2ForCausalLM
from actors.worker.models.qwen3_5 import Qwen3_5ForCausalLM
from actors.worker.models.qwen3_vl import Qwen3VLForCausalLM


@dataclass(frozen=True)
class ArchitectureSpec:
    model_type: str  # transformers' name of the text model's config
    model_class: type[CausalLM]
    is_multimodal_only: bool = False  # whether the key stands for XForConditionalGeneration only


# The key X stands for XForCausalLM. If `model_type` ends in _text, it also stands for XForConditionalGeneration.
MODEL_REGISTRY = {
    **{name: ArchitectureSpec(variant.model_type, LlamaForCausalLM) for name, variant in LLAMA_VARIANTS.items()},
    "Qwen3_5": ArchitectureSpec("qwen3_5_text", Qwen3_5ForCausalLM),
    "Qwen3_5Moe": ArchitectureSpec("qwen3_5_moe_text", Qwen3_5ForCausalLM),
    "Qwen3VL": ArchitectureSpec("qwen3_vl_text", Qwen3VLForCausalLM),
    "Qwen3VLMoe": ArchitectureSpec("qwen3_vl_moe_text", Qwen3VLForCausalLM),
    "Idefics3": ArchitectureSpec("llama", Idefics3ForCausalLM, is_multimodal_only=True),
    "Gemma3": ArchitectureSpec("gemma3_text", Gemma3ForCausalLM),
    "Gemma4": ArchitectureSpec("gemma4_text", Gemma4ForCausalLM),
    "Gemma4Unified": ArchitectureSpec("gemma4_unified_text", Gemma4ForCausalLM),
    "GptOss": ArchitectureSpec("gpt_oss", GptOssForCausalLM),
    "Glm4Moe": ArchitectureSpec("glm4_moe", Glm4MoeForCausalLM),
    "MiniMaxM2": ArchitectureSpec("minimax_m2", MiniMaxM2ForCausalLM),
}


def resolve_architecture(config_dict: dict[str, Any]) -> str:
    """Return the MODEL_REGISTRY key for a config.json, by its `architectures` or else by its `model_type`."""
    if config_dict.get("model_type") == "mistral3":  # a vision wrapper around Mistral or Ministral 3
        config_dict = {"model_type": "mistral"} | (config_dict.get("text_config") or {})
    class_name_by_model_type = {}
    multimodal_class_names = []
    for name, spec in MODEL_REGISTRY.items():
        if not spec.is_multimodal_only:
            class_name_by_model_type[spec.model_type.removesuffix("_text")] = f"{name}ForCausalLM"
        if spec.is_multimodal_only or spec.model_type.endswith("_text"):
            multimodal_class_names.append(f"{name}ForConditionalGeneration")
    if config_dict.get("architectures"):
        class_name = config_dict["architectures"][0]
    else:
        model_type = config_dict.get("model_type", "")
        class_name = class_name_by_model_type.get(model_type.removesuffix("_text"), model_type)
    check_supported("architecture", class_name, (*class_name_by_model_type.values(), *multimodal_class_names))
    if class_name == "MistralForCausalLM" and config_dict.get("layer_types"):  # as transformers does
        return "Ministral"
    return class_name.partition("For")[0]


def is_native_architecture(config_dict: dict[str, Any]) -> bool:
    try:
        resolve_architecture(config_dict)
    except ModelLoadError:
        return False
    return True


def get_model_class(config: ModelConfig) -> type[CausalLM]:
    if config.architecture in MODEL_REGISTRY:
        return MODEL_REGISTRY[config.architecture].model_class
    from actors.worker.models.transformers_backend.causal_lm import TransformersForCausalLM  # imports transformers

    return TransformersForCausalLM


def create_model(config: ModelConfig, backend: KernelBackend, tp_size: int) -> CausalLM:
    """Return the model of `config`, without weights."""
    return get_model_class(config)(config, backend, tp_size)
