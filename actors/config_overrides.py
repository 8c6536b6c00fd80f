"""Applies the `hf_overrides` setting to the contents of a config.json."""

from typing import Any

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the old and the new name; transformers prefers the old one
_ROPE_TYPE_KEYS = ("rope_type", "type")
_OUTER_CONFIG_KEYS = ("architectures", "model_type", "text_config", "vision_config", "audio_config")


def apply_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with `overrides` merged into it. Objects are merged by key, and other values are replaced.

    In a multimodal config, a top-level override also applies to `text_config`, where the language model reads it.
    """
    if config.get("text_config"):
        text_overrides = {key: value for key, value in overrides.items() if key not in _OUTER_CONFIG_KEYS}
        config = config | {"text_config": _merge_objects(config["text_config"], text_overrides)}
    return _merge_objects(config, overrides)


def _merge_objects(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(stored)
    for key, value in overrides.items():
        if key in _ROPE_KEYS:
            merged |= _override_rope(merged, key, value)
        elif key in _ROPE_TYPE_KEYS and any(name in merged for name in _ROPE_TYPE_KEYS):
            merged |= {name: value for name in _ROPE_TYPE_KEYS if name in merged}
        elif key == "rope_theta" and "rope_theta" in (merged.get("rope_parameters") or {}):
            merged["rope_parameters"] = merged["rope_parameters"] | {key: value}
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merge_objects(merged[key], value)
        else:
            merged[key] = value
    return merged


def _override_rope(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return the updated RoPE field of `config`, under the name that `config` uses. It keeps its `rope_theta`."""
    stored_key = next((name for name in _ROPE_KEYS if config.get(name)), None)
    if stored_key is None or not isinstance(value, dict | None):
        return {key: value}
    parameters = value or {"rope_type": "default"}
    stored = config[stored_key]
    if "full_attention" in stored and not parameters.keys() & stored.keys():  # `stored` has an entry per layer type
        parameters = {"full_attention": parameters}
    return {stored_key: _merge_objects(stored, parameters)}
