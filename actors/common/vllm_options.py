"""Converts vLLM's options to settings, for flags, config files, `engine_kwargs` and keyword arguments alike."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic.fields import FieldInfo

from actors.common.logging import logger
from actors.common.settings_errors import make_unknown_setting_error
from actors.common.settings_parsing import (
    normalize_setting_name,
    normalize_value,
    parse_boolean,
    parse_json_object,
    resolve_setting,
)
from actors.common.vllm_option_table import VLLM_OPTIONS

_CHECKPOINT_QUANTIZATION_PATTERN = re.compile("(auto_)?(awq|gptq)|compressed|marlin|moe_wna16|mxfp4|modelopt|nvfp4")
_SAFETENSORS_LOAD_FORMATS = ("hf", "mistral", "fastsafetensors", "instanttensor", "runai_streamer")
_RUNNERS_BY_TASK = {
    "auto": "auto",
    "generate": "generate",
    "embed": "pooling",
    "embedding": "pooling",
    "classify": "pooling",
    "score": "pooling",
}


@dataclass
class ConvertedOptions:
    settings: dict[str, Any] = field(default_factory=dict)  # by canonical name, with unvalidated values
    errors: list[str] = field(default_factory=list)  # they quote no value, which may be a secret

    def add_settings(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if name not in self.settings:
                self.settings[name] = value
            elif name == "hf_overrides":  # several options convert to its keys
                overrides = [parse_json_object(self.settings[name]) or {}, parse_json_object(value) or {}]
                if not all(isinstance(entry, dict) for entry in overrides):
                    raise ValueError("'hf_overrides' must be a JSON object")
                self.settings[name] = overrides[0] | overrides[1]
            elif name != "runner" or self.settings[name] != value:  # `--runner pooling --convert embed` is common
                raise ValueError(f"{name!r} is set twice")


def convert_options(
    options: Mapping[Any, Any], fields: Mapping[str, FieldInfo], *, accepts_vllm_options: bool = True
) -> ConvertedOptions:
    """Return the settings among `fields` that `options` specify, and an error for each option that is rejected.

    An accepted option that needs no setting is logged.
    """
    converted = ConvertedOptions()
    values = {normalize_setting_name(raw_name): value for raw_name, value in options.items()}
    redundant_names = _find_redundant_options(values)
    for raw_name, raw_value in options.items():
        if normalize_setting_name(raw_name) in redundant_names:
            continue
        try:
            name, value = resolve_setting(raw_name, raw_value, fields)
            if accepts_vllm_options:
                settings = _convert_vllm_option(raw_name, name, value, fields)
            elif name in fields:
                settings = {name: value}
            else:
                raise make_unknown_setting_error(raw_name, fields)
            converted.add_settings(settings)
        except ValueError as error:
            converted.errors.append(str(error))
    has_expert_parallelism = normalize_value(str(values.get("enable_expert_parallel"))) == "true"
    if has_expert_parallelism and str(values.get("data_parallel_size") or 1) != "1":
        converted.errors.append(
            "expert parallelism across data-parallel ranks is not implemented; replace 'data_parallel_size' by "
            "'tensor_parallel_size' to split one model, or remove 'enable_expert_parallel' to run full replicas"
        )
    return converted


def _find_redundant_options(values: dict[str, Any]) -> list[str]:
    """Return the unsupported options whose values in `values` only repeat another option's."""
    names = []
    if values.get("tokenizer_revision") == values.get("revision") and not values.get("tokenizer"):
        names.append("tokenizer_revision")
    if str(values.get("data_parallel_size_local")) == str(values.get("data_parallel_size")):
        names.append("data_parallel_size_local")
    return names


def _convert_vllm_option(raw_name: object, name: str, value: Any, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    if name == "api_key" and "api_keys" in fields:  # also for a null value, which `Settings` rejects
        return {"api_keys": value}
    if name in CONVERTERS and value is not None:
        settings = CONVERTERS[name](value)
        if settings.keys() <= fields.keys():
            return settings
    if name in fields:
        return {name: value}
    positive_name = name.removeprefix("no_")
    option = VLLM_OPTIONS.get(positive_name)
    if value is None and (option or name in CONVERTERS):
        return {}
    if option is None or (positive_name != name and not option.is_boolean):
        other_names = [*VLLM_OPTIONS, *CONVERTERS, *(["api_key"] if "api_keys" in fields else [])]
        raise make_unknown_setting_error(raw_name, fields, other_names)
    if option.is_boolean:
        is_set = parse_boolean(raw_name, value)
        value = is_set if positive_name == name else not is_set
    accepted_values = option.accepted_values
    if accepted_values is not None and not _is_accepted_value(value, accepted_values):
        raise ValueError(f"{raw_name!r} is not supported: {option.reason}")
    _log_ignored_option(name, option.reason)
    return {}


def _is_accepted_value(value: Any, accepted_values: tuple[Any, ...]) -> bool:
    """A flag's value is a string, and a file's or a keyword argument's may have any type."""
    return value in accepted_values or str(value).strip().lower() in map(str, accepted_values)


@functools.cache  # settings are validated several times in one process
def _log_ignored_option(name: str, reason: str) -> None:
    logger.warning("Ignoring %s: %s", name, reason)


def _convert_quantization(value: Any) -> dict[str, Any]:
    """vLLM also takes the name of a checkpoint's format, which is detected here."""
    if _CHECKPOINT_QUANTIZATION_PATTERN.match(str(value).strip().lower()):
        _log_ignored_option("quantization", "the format of a quantized checkpoint is detected from its config")
        return {"require_quantized_checkpoint": True}
    return {"quantization": value}


def _convert_load_format(value: Any) -> dict[str, Any]:
    if normalize_value(value) not in _SAFETENSORS_LOAD_FORMATS:
        return {"load_format": value}
    _log_ignored_option("load_format", "weights are always read from safetensors files in Hugging Face's layout")
    return {"load_format": "auto"}


def _convert_task(value: Any) -> dict[str, Any]:
    runner = _RUNNERS_BY_TASK.get(normalize_value(str(value)) or "auto")
    if runner is None:
        raise ValueError(f"'task' and 'convert' must be one of: {', '.join(_RUNNERS_BY_TASK)}")
    return {} if runner == "auto" else {"runner": runner}


# The options that have an equivalent. Each function takes the option's value, and returns settings.
CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "data_parallel_size": lambda value: {"num_replicas": value},
    "kv_cache_memory": lambda value: {"kv_cache_memory_bytes": value},
    "rope_scaling": lambda value: {"hf_overrides": {"rope_scaling": parse_json_object(value)}},
    "rope_theta": lambda value: {"hf_overrides": {"rope_theta": value}},
    "task": _convert_task,
    "convert": _convert_task,
    "model_impl": lambda value: {"model_impl": "headrace" if normalize_value(value) == "vllm" else value},
    "quantization": _convert_quantization,
    "load_format": _convert_load_format,
}
