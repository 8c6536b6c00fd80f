"""Builds a transformers model on the meta device from a config.json, without running any of the checkpoint's code."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as hf_init
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from actors.errors import ModelLoadError

# With these fields, transformers could import code from the checkpoint or from a kernel repository on the Hub.
CODE_SELECTING_FIELDS = ("auto_map", "attn_implementation", "experts_implementation")


def parse_hf_config(config_dict: dict[str, Any]) -> PreTrainedConfig:
    """Return transformers' config for the contents of a config.json."""
    model_type = config_dict.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        detail = "; it needs the checkpoint's own code, which is never run" if "auto_map" in config_dict else ""
        raise ModelLoadError(f"transformers does not implement model_type {model_type!r}{detail}")
    try:
        fields = PreTrainedConfig._decode_special_floats(_remove_code_selecting_fields(config_dict))
        return CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:  # transformers' validators raise many types
        raise ModelLoadError(f"config.json is not valid: {error}") from None


def build_meta_model(
    auto_class: Any, config: PreTrainedConfig, dtype: torch.dtype, attn_implementation: str | None = None
) -> PreTrainedModel:
    """Return the model of `config` under `auto_class`, such as AutoModel, with no memory for its tensors.

    `attn_implementation` defaults to sdpa where the model supports it.
    """
    try:
        with torch.device("meta"), hf_init.meta_device_safe_creation_ops():
            model = auto_class.from_config(
                config, dtype=dtype, attn_implementation=attn_implementation, trust_remote_code=False
            )
    except Exception as error:  # a model's constructor may raise any type
        raise ModelLoadError(f"transformers cannot build this model: {describe_error(error)}") from None
    for name, tensor in model.state_dict().items():
        if not tensor.is_meta:  # some of torch's constructors ignore the default device
            set_tensor(model, name, tensor.to("meta"))
    return model.eval().requires_grad_(False)


def set_tensor(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    module_name, _, tensor_name = name.rpartition(".")
    module = model.get_submodule(module_name)
    is_parameter = isinstance(getattr(module, tensor_name), nn.Parameter)
    setattr(module, tensor_name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _remove_code_selecting_fields(value: Any) -> Any:
    if isinstance(value, list):
        return [_remove_code_selecting_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _remove_code_selecting_fields(item)
        for key, item in value.items()
        if not any(field in str(key) for field in CODE_SELECTING_FIELDS)
    }
