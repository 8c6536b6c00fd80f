"""Caches each converted config on disk, because importing transformers takes a quarter of a small model's load time."""

import json
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from pydantic import TypeAdapter

from actors.checkpoint import read_config_dict
from actors.errors import ModelLoadError
from actors.worker.models.config import ModelConfig
from actors.worker.models.registry import is_native_architecture

_CODEC = TypeAdapter(ModelConfig)
# The cache key hashes the entire worker package, so that it covers the conversion wherever its code is moved.
SOURCE_DIRECTORY = Path(__file__).parents[1]


def read_config(
    model_directory: Path, hf_overrides: dict[str, Any] | None = None, model_impl: str = "headrace"
) -> ModelConfig:
    config_dict = read_config_dict(model_directory, hf_overrides)
    if not config_dict:
        raise ModelLoadError(f"{model_directory} has no config.json")
    if model_impl == "transformers" or (model_impl == "auto" and not is_native_architecture(config_dict)):
        from actors.worker.models.transformers_backend.config import convert_transformers_config

        return convert_transformers_config(config_dict)  # not cached, as the model imports transformers anyway
    return convert_config(config_dict, model_directory / "config.json")


def convert_config(config_dict: dict[str, Any], path: Path) -> ModelConfig:
    """`path` names the file in error messages."""
    cache_path = Path(constants.HF_ASSETS_CACHE, "headrace", f"{_compute_cache_key(config_dict)}.json")
    with suppress(OSError, ValueError):  # the entry is missing or truncated
        return _CODEC.validate_json(cache_path.read_bytes())
    from actors.worker.models.hf_config import convert_hf_config  # imports transformers

    config = convert_hf_config(config_dict, path)
    with suppress(OSError):  # the cache is read-only
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(_CODEC.dump_json(config))
    return config


def _compute_cache_key(config_dict: dict[str, Any]) -> str:
    digest = sha256(json.dumps([config_dict, version("transformers")]).encode())
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
