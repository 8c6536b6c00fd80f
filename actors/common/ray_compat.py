"""Every use of a private Ray API. Check each function against Ray's source before raising the bound on `ray`.

`ray.serve` is imported inside the functions, so that actors that only need `HEAD_NODE_RESOURCE` do not load it.
"""

import inspect
from typing import TYPE_CHECKING, Any

import msgspec
import ray
from ray.experimental import internal_kv

if TYPE_CHECKING:
    from ray.serve import Deployment
    from ray.serve.handle import DeploymentHandle
    from ray.serve.request_router import RequestRouter, RunningReplica
    from ray.serve.schema import ServeDeploySchema

HEAD_NODE_RESOURCE = "node:__internal_head__"

_MAX_PROBE_BACKOFF_INDEX = 4  # selects Serve's maximum probe timeout, 1 s


class ReplicaDetails(msgspec.Struct):
    replica_id: str
    state: Any  # a string enum


class DeploymentDetails(msgspec.Struct):
    """The fields of `ray.serve.schema.DeploymentDetails` that Headrace reads."""

    status: Any  # a string enum
    message: str
    replicas: list[ReplicaDetails]


def init_local_ray(node_ip_address: str, **options: Any) -> Any:
    """Start a single-node cluster whose processes listen on `node_ip_address`, and return Ray's context."""
    return ray.init("local", _node_ip_address=node_ip_address, **options)


def get_ray_temp_directory() -> str:
    """Return the parent of the session directories. Ray has no public way to find them if `ray.init` fails."""
    from ray._common.utils import get_default_ray_temp_dir

    return get_default_ray_temp_dir()


def is_serve_controller_running() -> bool:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False) is not None


def deploy_serve_config(config: "ServeDeploySchema") -> None:
    """Deploy `config` without waiting for it. The only public equivalent is the dashboard's REST API."""
    _get_serve_client().deploy_apps(config)


def pin_deployment_version(deployment: "Deployment", version: str) -> None:
    """Give `deployment` its own code version, so that its replicas survive a change to the application's `args`.

    Serve sets every deployment's version to a hash of `args`, just before it serializes the deployment's config.
    """
    from ray.serve._private.config import DeploymentConfig

    class PinnedDeploymentConfig(DeploymentConfig):
        def to_proto_bytes(self) -> bytes:
            self.version = version
            return super().to_proto_bytes()

    object.__setattr__(deployment._deployment_config, "__class__", PinnedDeploymentConfig)


def get_deployment_details(app_name: str) -> dict[str, DeploymentDetails]:
    """Return the deployments of `app_name` with each replica's state. `serve.status()` only has counts by state.

    Serve's own schema takes about 10 ms to validate the response, because it pickles each request router's class.
    """
    deployments = _get_serve_client().get_serve_details()["applications"][app_name]["deployments"]
    return msgspec.convert(deployments, dict[str, DeploymentDetails])


def list_running_deployments(app_name: str) -> set[str]:
    """Return the names of the deployments of `app_name` that have a running replica."""
    deployments = get_deployment_details(app_name).items()
    return {name for name, details in deployments if any(replica.state == "RUNNING" for replica in details.replicas)}


async def probe_queue_lengths(
    router: "RequestRouter", replicas: list["RunningReplica"]
) -> list[tuple["RunningReplica", int | None]]:
    """Refresh the queue length cache of `router`. The length is None for a replica that did not respond."""
    return await router._probe_queue_lens(replicas, backoff_index=_MAX_PROBE_BACKOFF_INDEX)


def run_router_in_current_loop(handle: "DeploymentHandle") -> None:
    """Save a thread switch per call of an unused `handle`. Serve's variable for this affects every handle of a node."""
    handle._init(_run_router_in_separate_loop=False)


def is_streaming_handle_call() -> bool:
    """Return whether the running deployment method was called through `handle.options(stream=True)`.

    Serve requires a generator for such a call and rejects one for any other, but does not pass the option to the
    method. It does call the method from a different function in each case.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_call_generator_async":
        frame = frame.f_back
    return frame is not None


def put_kv_entry(namespace: str, key: bytes, value: str) -> None:
    internal_kv._internal_kv_put(key, value, namespace=namespace)


def get_kv_entry(namespace: str, key: bytes) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=namespace)


def delete_kv_entry(namespace: str, key: bytes) -> None:
    internal_kv._internal_kv_del(key, namespace=namespace)


def list_kv_keys(namespace: str) -> list[bytes]:
    return internal_kv._internal_kv_list("", namespace=namespace)


def _get_serve_client() -> Any:
    from ray.serve.context import _get_global_client

    return _get_global_client()
