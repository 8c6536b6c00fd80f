"""The Ray resources that each actor requests."""

from typing import Any

from actors.common.ray_compat import HEAD_NODE_RESOURCE
from actors.settings import ModelSettings

# An actor on the head node survives the failure of any worker node, and prevents none from being scaled down.
HEAD_NODE_ACTOR_OPTIONS: dict[str, Any] = {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}}
ACCELERATOR_PREFIX = "accelerator_type:"  # of the resource that Ray gives a node for its GPU type
_MIN_BUNDLE_CPUS = 0.01  # a placement group's bundle cannot be empty
_TYPICAL_GPUS_PER_NODE = 8


def resolve_device(settings: ModelSettings, has_gpu: bool) -> ModelSettings:
    """Return `settings` with `device: auto` replaced by `cuda` or `cpu`."""
    if settings.device != "auto":
        return settings
    uses_gpu = has_gpu or settings.accelerator_type is not None  # the autoscaler may have yet to add such a node
    return settings.model_copy(update={"device": "cuda" if uses_gpu else "cpu"})


def get_rank_resources(settings: ModelSettings) -> dict[str, float]:
    """Return the placement group bundle of one rank."""
    resources = {"CPU": settings.cpus_per_rank or _MIN_BUNDLE_CPUS}
    if settings.device == "cuda":
        resources["GPU"] = settings.gpus_per_rank
    if settings.accelerator_type:
        resources[ACCELERATOR_PREFIX + settings.accelerator_type] = 0.001
    return resources


def select_placement_strategy(settings: ModelSettings, node_resources: list[dict[str, float]]) -> str:
    """Keep a replica's ranks on one node, unless they exceed every node. `node_resources` has each node's totals.

    With `PACK`, Ray splits a replica as soon as no node has enough free GPUs, and the autoscaler adds no node for it.
    """
    if settings.placement_group_strategy != "auto":
        return settings.placement_group_strategy
    rank_resources = get_rank_resources(settings)

    def can_fit_ranks(resources: dict[str, float], num_ranks: int) -> bool:
        return all(round(amount * num_ranks, 4) <= resources.get(name, 0) for name, amount in rank_resources.items())

    if eligible_nodes := [resources for resources in node_resources if can_fit_ranks(resources, 1)]:
        fits_one_node = any(can_fit_ranks(resources, settings.tensor_parallel_size) for resources in eligible_nodes)
    else:  # the autoscaler has yet to add a node
        fits_one_node = rank_resources.get("GPU", 0) * settings.tensor_parallel_size <= _TYPICAL_GPUS_PER_NODE
    return "STRICT_PACK" if fits_one_node else "PACK"
