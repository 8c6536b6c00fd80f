"""Checks a merged config against Serve's schema and the machine's resources."""

from typing import Any

from pydantic import BaseModel, ValidationError
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from actors.common.placement import ACCELERATOR_PREFIX, get_rank_resources, resolve_device
from actors.common.settings_errors import format_validation_errors, make_unknown_setting_error
from actors.errors import ModelLoadError
from actors.settings import ModelSettings, Settings
from serve_app.cli.config import ServerConfig


def validate_serve_config(config: ServerConfig) -> ServeDeploySchema:
    """Parse `config.document`, and reject unknown keys, which Serve would ignore."""
    document = config.document
    _reject_unknown_keys(document, ServeDeploySchema)
    _reject_unknown_keys(document["applications"][0], ServeApplicationSchema)
    _reject_unknown_keys(document["http_options"], HTTPOptionsSchema)
    try:
        return ServeDeploySchema.model_validate(document)
    except ValidationError as error:
        raise ModelLoadError(format_validation_errors(error)) from None


def check_resources(settings: Settings, available_resources: dict[str, float]) -> None:
    """Raise `ModelLoadError` if the models' ranks cannot be placed. Serve would wait for the resources indefinitely."""
    models = [resolve_device(model, has_gpu=bool(available_resources.get("GPU"))) for model in settings.models]
    for resource in ("GPU", "CPU"):
        required = sum(get_rank_resources(model).get(resource, 0) * _count_min_ranks(model) for model in models)
        available = available_resources.get(resource, 0)
        if round(required, 4) > available:  # Ray's precision for resource quantities
            raise ModelLoadError(
                f"the models' ranks need {required:g} {resource}(s), but this machine has {available:g}"
            )
    gpu_types = [name.removeprefix(ACCELERATOR_PREFIX) for name in available_resources if ACCELERATOR_PREFIX in name]
    for model in models:
        if gpu_types and model.accelerator_type not in (None, *gpu_types):
            raise ModelLoadError(f"accelerator_type is {model.accelerator_type}, but this machine has {gpu_types[0]}")
    num_gpus = available_resources.get("GPU", 0)
    for model in models:
        if model.device != "cuda":
            continue
        num_ranks = _count_min_ranks(model)
        ranks_per_gpu = int(1 / model.gpus_per_rank + 1e-6)
        if num_ranks > num_gpus * ranks_per_gpu:
            raise ModelLoadError(
                f"{num_ranks} ranks with gpus_per_rank={model.gpus_per_rank:g} do not fit on {num_gpus:g} GPU(s), "
                "because a rank cannot span GPUs"
            )


def _reject_unknown_keys(section: dict[str, Any], schema: type[BaseModel]) -> None:
    for key in section:
        if key not in schema.model_fields:
            raise ModelLoadError(str(make_unknown_setting_error(key, schema.model_fields)))


def _count_min_ranks(model: ModelSettings) -> int:
    """Return the ranks of `min_replicas` replicas, or of one replica if the model can scale to zero."""
    return model.tensor_parallel_size * max(1, model.min_replicas)
