"""Builds the Serve application from its settings: the Ingress, one Engine per model, and the stored responses."""

import re
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.config import DeploymentActorConfig

import actors
from actors.checkpoint import pin_revision
from actors.common.placement import (
    HEAD_NODE_ACTOR_OPTIONS,
    get_rank_resources,
    resolve_device,
    select_placement_strategy,
)
from actors.common.rate_limiter import RateLimiter
from actors.common.ray_compat import pin_deployment_version
from actors.common.settings_errors import format_validation_errors
from actors.engine.deployment import Engine
from actors.errors import ModelLoadError
from actors.grammar.pool import build_compiler_actor_configs
from actors.pooling_config import read_pooling_config
from actors.response_cache import ResponseCache
from actors.settings import ModelSettings, ReplicaSettings, Settings, StoredResponseSettings
from actors.stored_responses import StoredResponses
from actors.worker.worker import DEFAULT_RUNNER, RunnerSpec
from serve_app.dispatch.cache_client import CACHE_ACTOR_NAME
from serve_app.dispatch.lease_client import MAX_IDLE_LEASES
from serve_app.dispatch.rate_limiter_client import RATE_LIMITER_ACTOR_NAME, needs_shared_rate_limiter
from serve_app.ingress import DRAIN_MARGIN_S, Ingress
from serve_app.llm_configs import convert_llm_configs

INGRESS_TARGET_ONGOING_REQUESTS = 256
INGRESS_MAX_ONGOING_REQUESTS = 16384
ENGINE_TARGET_UTILIZATION = 0.75  # as a fraction of `max_num_seqs`
MIN_ROUTER_QUEUE_SIZE = 256

_COMMON_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def build_app(args: dict[str, Any], runner: RunnerSpec = DEFAULT_RUNNER) -> serve.Application:
    """`runner` selects each rank's model runner. Benchmarks and tests substitute a fake one."""
    try:
        settings = Settings.model_validate(convert_llm_configs(args))
    except ValidationError as error:
        raise ValueError(format_validation_errors(error, "args")) from None
    if ray.is_initialized():
        models = [_resolve_model_settings(model) for model in settings.models]
        settings = settings.model_copy(update={"models": models})
    cpu_models = [model for model in settings.models if model.device == "cpu"]
    total_cpu_ranks = sum(model.tensor_parallel_size * model.max_replicas for model in cpu_models)
    engines = {}
    for model in settings.models:
        num_cpu_ranks = 1 if model.device == "cuda" else total_cpu_ranks
        deployment = _build_engine_deployment(model, settings)
        pin_deployment_version(deployment, compute_engine_version(model, runner))
        engines[model.name] = deployment.bind(model, runner, num_cpu_ranks)
    # An idle Ray actor takes about 0.5% of a core, so a server of only embedders starts none that it cannot use.
    generates_text = not ray.is_initialized() or any(map(_may_generate_text, settings.models))
    storage = None
    if generates_text and settings.stored_responses.enabled:
        storage = _build_storage_deployment(settings.stored_responses).bind(settings.stored_responses)
    return _build_ingress_deployment(settings, generates_text).bind(settings, engines, storage)


def get_engine_name(model: ModelSettings) -> str:
    """Return the name of the model's Serve deployment."""
    return "Engine:" + re.sub(r"[^\w.-]", "--", model.name)


def compute_engine_version(model: ModelSettings, runner: RunnerSpec) -> str:
    """A redeploy replaces a model's replicas only if this version changes.

    It covers Headrace's source, so that a new ingress never talks to an engine with another protocol.
    """
    # Replicas that do not reserve cores divide them among themselves at start-up.
    num_core_shares = model.max_replicas if _shares_cpu_cores(model) else None
    return _compute_version(model.compute_digest(), runner, num_core_shares)


def _compute_version(*inputs: object) -> str:
    return sha256(repr((*inputs, _hash_engine_source())).encode()).hexdigest()[:16]


@cache
def _hash_engine_source() -> str:
    paths = sorted(Path(actors.__file__).parent.rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _shares_cpu_cores(model: ModelSettings) -> bool:
    return model.device == "cpu" and not model.cpus_per_rank


def _resolve_model_settings(model: ModelSettings) -> ModelSettings:
    """Pin `device`, and `revision` to a commit, so that replicas that start later resolve them identically."""
    model = resolve_device(model, has_gpu=bool(ray.cluster_resources().get("GPU")))
    with suppress(ModelLoadError):  # the model's Engine reports the error, and the other models can still serve
        return pin_revision(model)
    return model


def _may_generate_text(model: ModelSettings) -> bool:
    with suppress(Exception):  # the model's Engine reports any fault of its checkpoint, and the other models serve
        return read_pooling_config(model) is None
    return True


def _build_engine_deployment(model: ModelSettings, settings: Settings) -> serve.Deployment:
    admission_limit = model.max_num_seqs + model.max_queued_requests
    # A redeploy starts the new replica first, unless that would wait for the old replica's cores or GPUs.
    can_surge = _shares_cpu_cores(model)
    replica_options = _build_replica_options(
        model,
        target_ongoing_requests=ENGINE_TARGET_UTILIZATION * model.max_num_seqs,
        policy_function="actors.engine.autoscaling.compute_target_replicas",
    )
    return serve.deployment(
        Engine,
        name=get_engine_name(model),
        ray_actor_options={"num_cpus": 0},  # shares the first bundle with rank 0, which needs all of its resources
        placement_group_bundles=[get_rank_resources(model)] * model.tensor_parallel_size,
        placement_group_strategy=select_placement_strategy(model, _list_node_resources()),
        # Above `admission_limit`, so that requests wait in the engine's fair queue and not in Serve's FIFO queue.
        max_ongoing_requests=2 * admission_limit + 1 + MAX_IDLE_LEASES * settings.ingress.max_replicas,
        max_queued_requests=max(admission_limit, MIN_ROUTER_QUEUE_SIZE),
        request_router_config={"request_router_class": "serve_app.dispatch.router.PrefixRouter"},
        health_check_period_s=1,
        health_check_timeout_s=10,  # Serve replaces the replica after three consecutive timeouts
        max_constructor_retry_count=2,
        max_surge_percent=100 if can_surge else 0,
        graceful_shutdown_timeout_s=settings.drain_timeout_s,
        **replica_options,
        **_COMMON_DEPLOYMENT_OPTIONS,
    )


def _list_node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []


def _build_storage_deployment(settings: StoredResponseSettings) -> serve.Deployment:
    """Unlike an actor of the ingress, a deployment with a version of its own survives a redeploy."""
    deployment = serve.deployment(
        StoredResponses,
        ray_actor_options=dict(HEAD_NODE_ACTOR_OPTIONS),
        max_ongoing_requests=INGRESS_MAX_ONGOING_REQUESTS,
        health_check_period_s=1,
        health_check_timeout_s=10,
        **_COMMON_DEPLOYMENT_OPTIONS,
    )
    pin_deployment_version(deployment, _compute_version(settings))
    return deployment


def _build_ingress_deployment(settings: Settings, generates_text: bool) -> serve.Deployment:
    deployment_actors: list[Any] = []
    if generates_text:
        # Remove `api_keys`, because Serve's status shows the arguments of deployment actors.
        deployment_actors += build_compiler_actor_configs(settings.model_copy(update={"api_keys": []}))
    if settings.response_cache.enabled:
        cache_class = ray.remote(**HEAD_NODE_ACTOR_OPTIONS)(ResponseCache)
        deployment_actors.append(
            DeploymentActorConfig(name=CACHE_ACTOR_NAME, actor_class=cache_class, init_args=(settings.response_cache,))
        )
    if needs_shared_rate_limiter(settings):
        limiter_class = ray.remote(**HEAD_NODE_ACTOR_OPTIONS)(RateLimiter)
        deployment_actors.append(DeploymentActorConfig(name=RATE_LIMITER_ACTOR_NAME, actor_class=limiter_class))
    # Streams do not survive their ingress replica, so a single replica runs on the head node.
    is_single_replica = settings.ingress == ReplicaSettings()
    return serve.deployment(
        Ingress,
        name="Ingress",
        deployment_actors=deployment_actors,
        ray_actor_options=dict(HEAD_NODE_ACTOR_OPTIONS) if is_single_replica else {"num_cpus": 0},
        max_ongoing_requests=INGRESS_MAX_ONGOING_REQUESTS,
        max_surge_percent=100,
        graceful_shutdown_timeout_s=settings.drain_timeout_s + DRAIN_MARGIN_S,
        **_build_replica_options(settings.ingress, INGRESS_TARGET_ONGOING_REQUESTS),
        **_COMMON_DEPLOYMENT_OPTIONS,
    )


def _build_replica_options(
    replicas: ReplicaSettings, target_ongoing_requests: float, policy_function: str | None = None
) -> dict[str, Any]:
    """Return `num_replicas` or `autoscaling_config`. Values in `replicas.autoscaling_config` override the defaults."""
    if replicas.autoscaling_config is None:
        return {"num_replicas": replicas.num_replicas}
    config: dict[str, Any] = {"target_ongoing_requests": target_ongoing_requests}
    config |= replicas.autoscaling_config.model_dump(exclude_none=True)
    if policy_function:
        config["policy"] = {"policy_function": policy_function}
    return {"autoscaling_config": config}
