"""Selects the transformers class of a checkpoint, and checks that a step can run it."""

import sys
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from actors.errors import ModelLoadError
from actors.worker.models.config import ModelConfig
from actors.worker.models.transformers_backend.linear import get_linear_shape, is_linear
from actors.worker.models.transformers_backend.meta_model import build_meta_model, parse_hf_config
from actors.worker.models.transformers_backend.tracer import ModelTrace, trace_reference_pass, trace_step

AUTO_CLASSES = (
    (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),  # of which only the text model runs
)
CONTEXT_LENGTH_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
DEFAULT_CONTEXT_LENGTH = 2048
TRACE_DTYPE = torch.bfloat16  # not float32, so that the trace shows which layers the model runs in float32


@dataclass(frozen=True)
class ModelBuilder:
    auto_class: Any
    hf_config: PreTrainedConfig

    def build_model(self, dtype: torch.dtype = TRACE_DTYPE) -> PreTrainedModel:
        """Return a new model on the meta device."""
        model = build_meta_model(self.auto_class, deepcopy(self.hf_config), dtype, attn_implementation="eager")
        # This check reads the token ids on the host, and a step has no padding.
        vars(model.base_model)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        return model

    def build_traceable_model(self) -> PreTrainedModel:
        model = self.build_model()
        freeze_rope_frequencies(model)
        return model


@dataclass(frozen=True, kw_only=True)
class TransformersModelConfig(ModelConfig):
    """`architecture` is the name of a transformers class, and `layers` is empty."""

    builder: ModelBuilder
    reference_trace: ModelTrace
    step_trace: ModelTrace  # of one rank that has the whole model


def convert_transformers_config(config_dict: dict[str, Any]) -> TransformersModelConfig:
    """Raise ModelLoadError, with the reason, if transformers' code for this config.json cannot run in a step."""
    architecture = (config_dict.get("architectures") or [config_dict.get("model_type")])[0]
    try:
        return _trace_config(config_dict)
    except ModelLoadError as error:
        raise ModelLoadError(
            f"architecture {architecture!r} cannot run on transformers' model code: {error}"
        ) from error


def freeze_rope_frequencies(model: PreTrainedModel) -> None:
    """Stop `dynamic` and `longrope` RoPE from changing frequencies, which they only do beyond the served context."""
    module: Any
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if isinstance(rope_type, dict):
            module.rope_type = {key: _get_static_rope_type(value) for key, value in rope_type.items()}
        elif isinstance(rope_type, str):
            module.rope_type = _get_static_rope_type(rope_type)


def _get_static_rope_type(rope_type: str) -> str:
    return "default" if rope_type == "longrope" or "dynamic" in rope_type else rope_type


def _trace_config(config_dict: dict[str, Any]) -> TransformersModelConfig:
    hf_config = parse_hf_config(config_dict)
    builder = ModelBuilder(_select_auto_class(hf_config), hf_config)
    model = builder.build_traceable_model()
    if not any("ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[type(module).__module__]) for module in model.modules()):
        raise ModelLoadError(
            "none of its layers uses transformers' attention interface, which paged attention replaces"
        )
    head = model.get_output_embeddings()
    if head is None or not is_linear(head):
        raise ModelLoadError("its output embedding is not a linear layer")
    vocab_size, hidden_size = get_linear_shape(head)
    context_length = _get_context_length(model.config.get_text_config())
    reference_trace = trace_reference_pass(model, context_length)
    step_trace = trace_step(builder.build_traceable_model(), reference_trace, linear_shapes={})
    assert step_trace.logits_transform is not None
    merged_dict = (config_dict.get("text_config") or {}) | config_dict
    dtype = merged_dict.get("dtype") or merged_dict.get("torch_dtype")
    return TransformersModelConfig(
        architecture=type(model).__name__,
        layers=(),
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        max_position_embeddings=context_length,
        rms_norm_eps=0.0,
        mlp_bias=False,
        tie_word_embeddings=False,
        final_logit_softcapping=step_trace.logits_transform.softcap,
        dtype=dtype if dtype in ("float16", "bfloat16") else "float32",  # transformers' default
        quantization_config=merged_dict.get("quantization_config") or merged_dict.get("compression_config") or {},
        builder=builder,
        reference_trace=reference_trace,
        step_trace=step_trace,
    )


def _select_auto_class(hf_config: PreTrainedConfig) -> Any:
    if hf_config.is_encoder_decoder:
        raise ModelLoadError("it is an encoder-decoder model")
    for auto_class, class_names in AUTO_CLASSES:
        class_name = class_names.get(hf_config.model_type)
        if class_name and (not hf_config.architectures or hf_config.architectures[0] == class_name):
            return auto_class
    raise ModelLoadError(f"it is not transformers' causal language model for model_type {hf_config.model_type!r}")


def _get_context_length(text_config: PreTrainedConfig) -> int:
    lengths = (getattr(text_config, name, None) for name in CONTEXT_LENGTH_FIELDS)
    length = next(filter(None, lengths), DEFAULT_CONTEXT_LENGTH)
    rope_parameters = getattr(text_config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") == "yarn" and rope_parameters.get("factor"):
        return max(length, int(rope_parameters["factor"] * rope_parameters["original_max_position_embeddings"]))
    # Beyond its original length, longrope changes the frequencies of the keys that are already cached.
    for parameters in (rope_parameters, *rope_parameters.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            length = min(length, parameters["original_max_position_embeddings"])
    return length
