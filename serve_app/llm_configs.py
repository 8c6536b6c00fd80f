"""Converts the `args` of a Ray Serve LLM config, which has `llm_configs`, to Headrace's."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from actors.common.logging import logger
from actors.common.settings_errors import format_validation_errors
from actors.settings import ModelSettings
from serve_app.cli.strict_yaml import read_yaml_file, require_mapping

_LLM_CONFIG_KEYS = (
    "model_loading_config",
    "engine_kwargs",
    "deployment_config",
    "accelerator_type",
    "lora_config",
    "runtime_env",
    "log_engine_metrics",  # unused: metrics are always at /metrics, and never in the log
)
_REPLICA_KEYS = ("num_replicas", "autoscaling_config")
# Options that are accepted with a value that requests Headrace's only behavior.
_NEUTRAL_VALUES = {"llm_engine": "vLLM", "accelerator_config": {"kind": "gpu"}, "max_queued_requests": -1}
_ACCELERATOR_ALIASES = {"A10": "A10G"}
_HINTS = {
    "experimental_configs": "remove it. `ingress_deployment_config` in `args` sets the number of ingress replicas",
    **dict.fromkeys(("pip", "uv", "working_dir", "py_modules"), "move it to the application's `runtime_env`"),
    "placement_group_config": "use `gpus_per_rank` and `cpus_per_rank` in `engine_kwargs`",
    "ray_actor_options": "use `gpus_per_rank` and `cpus_per_rank` in `engine_kwargs`",
    "graceful_shutdown_timeout_s": "set `drain_timeout_s` in `args`",
}
# Serve's defaults for `num_replicas: auto`, and for an `autoscaling_config` alone.
_AUTO_MAX_REPLICAS = 100
_DEFAULT_MAX_REPLICAS = 1


def convert_llm_configs(args: dict[str, Any]) -> dict[str, Any]:
    """Return `args` with `models` in place of `llm_configs`. Raise `ValueError`, naming any unsupported option."""
    if "llm_configs" not in args:
        return args
    args = dict(args)
    llm_configs = args.pop("llm_configs")
    if "models" in args:
        raise ValueError("set `llm_configs` or `models`, not both")
    if not isinstance(llm_configs, list) or not llm_configs:
        raise ValueError("`llm_configs` must be a list of one or more models")
    args["models"] = [_convert_llm_config(config, f"llm_configs.{index}") for index, config in enumerate(llm_configs)]
    if ingress_config := args.pop("ingress_deployment_config", None):
        if "ingress" in args:
            raise ValueError("set `ingress_deployment_config` or `ingress`, not both")
        args["ingress"] = _convert_replicas(_read_section(ingress_config, "ingress_deployment_config", _REPLICA_KEYS))
    return args


def _convert_llm_config(raw_config: Any, path: str) -> dict[str, Any]:
    if isinstance(raw_config, str):
        raw_config = read_yaml_file(Path(raw_config))
    if isinstance(raw_config, BaseModel):  # Ray's `LLMConfig`
        raw_config = raw_config.model_dump(exclude_unset=True)
    config = _read_section(raw_config, path, _LLM_CONFIG_KEYS)
    _check_runtime_env(config.get("runtime_env"), f"{path}.runtime_env")
    settings = _convert_model_loading_config(config.get("model_loading_config"), f"{path}.model_loading_config")
    deployment_keys = (*_REPLICA_KEYS, "max_ongoing_requests", "max_queued_requests")
    deployment = _read_section(config.get("deployment_config"), f"{path}.deployment_config", deployment_keys)
    settings |= _convert_replicas(deployment)
    settings["max_queued_requests"] = deployment.get("max_queued_requests")
    accelerator_type = config.get("accelerator_type")
    settings["accelerator_type"] = _ACCELERATOR_ALIASES.get(str(accelerator_type), accelerator_type)
    lora_keys = ("dynamic_lora_loading_path", "max_num_adapters_per_replica")
    lora = _read_section(config.get("lora_config"), f"{path}.lora_config", lora_keys)
    if "dynamic_lora_loading_path" in lora:
        settings["lora_config"] = {"dynamic_lora_loading_path": lora["dynamic_lora_loading_path"]}
    settings = {name: value for name, value in settings.items() if value is not None}

    engine_kwargs = require_mapping(config.get("engine_kwargs") or {}, f"`{path}.engine_kwargs`")
    for name, value in engine_kwargs.items():
        if settings.setdefault(name, value) != value:
            raise ValueError(f"{path}.engine_kwargs.{name} contradicts another option of {path}")
    try:
        # Each of these bounds what a replica holds at once. Requests beyond the bound wait in the engine's queue.
        upper_bounds = {
            "max_num_seqs": deployment.get("max_ongoing_requests"),
            "max_loras": lora.get("max_num_adapters_per_replica"),
        }
        current = ModelSettings.model_validate(settings)
        bounded = ModelSettings.model_validate(settings | upper_bounds)
    except ValidationError as error:
        raise ValueError(format_validation_errors(error, path)) from None
    for name, upper_bound in upper_bounds.items():
        if upper_bound is not None:
            settings[name] = min(getattr(current, name), getattr(bounded, name))
    return settings


def _check_runtime_env(raw_runtime_env: Any, path: str) -> None:
    """The ingress and the grammar compilers read a model's files too, so a model has no environment of its own."""
    env_vars = _read_section(raw_runtime_env, path, ("env_vars",)).get("env_vars", {})
    for name in require_mapping(env_vars, f"`{path}.env_vars`"):
        if not str(name).startswith("VLLM_") or name == "VLLM_API_KEY":
            raise ValueError(
                f"{path}.env_vars.{name} is not supported; set it in the environment of Ray or `headrace serve`"
            )
        logger.warning("Ignoring %s.env_vars.%s: it configures vLLM", path, name)


def _convert_model_loading_config(raw_config: Any, path: str) -> dict[str, Any]:
    config = _read_section(raw_config, path, ("model_id", "model_source", "tokenizer_source"))
    if "model_id" not in config:
        raise ValueError(f"{path}.model_id is missing")
    source = config.get("model_source", config["model_id"])
    if isinstance(source, dict):
        source = _read_section(source, f"{path}.model_source", ("bucket_uri",)).get("bucket_uri")
    return {"model": source, "served_model_name": config["model_id"], "tokenizer": config.get("tokenizer_source")}


def _convert_replicas(deployment: dict[str, Any]) -> dict[str, Any]:
    num_replicas = deployment.get("num_replicas")
    if num_replicas != "auto" and "autoscaling_config" not in deployment:
        return {"num_replicas": num_replicas}
    autoscaling = dict(require_mapping(deployment.get("autoscaling_config", {}), "`autoscaling_config`"))
    if num_replicas == "auto":
        autoscaling.setdefault("max_replicas", _AUTO_MAX_REPLICAS)
        num_replicas = None
    autoscaling.setdefault("max_replicas", _DEFAULT_MAX_REPLICAS)
    return {"num_replicas": num_replicas, "autoscaling_config": autoscaling}


def _read_section(raw_section: Any, path: str, supported_keys: Collection[str]) -> dict[str, Any]:
    """Return the options of `raw_section` that request something. Raise `ValueError` if one is unsupported."""
    section = {}
    for key, value in require_mapping(raw_section or {}, f"`{path}`").items():
        if value in (None, {}, []) or value == _NEUTRAL_VALUES.get(key):
            continue
        if key not in supported_keys:
            hint = _HINTS.get(key, f"remove it. Supported options: {', '.join(supported_keys)}")
            raise ValueError(f"{path}.{key} is not supported; {hint}")
        section[key] = value
    return section
