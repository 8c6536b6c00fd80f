"""Checks the RayService manifests against the CRD, Serve's schema, Ray's autoscaler and each other."""

import copy
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.kuberay.utils import parse_quantity
from ray.serve.schema import ServeDeploySchema

from actors.common.placement import get_rank_resources
from actors.settings import Settings
from serve_app import build_app
from serve_app.ingress import DRAIN_MARGIN_S

ROOT = Path(__file__).parents[2]


def load_documents(path):
    return list(yaml.safe_load_all(path.read_text()))


class Manifest:
    def __init__(self, path):
        self.service, *self.other_resources = load_documents(path)
        self.cluster = self.service["spec"]["rayClusterConfig"]
        self.head = self.cluster["headGroupSpec"]
        self.workers = self.cluster["workerGroupSpecs"]
        self.groups = [self.head, *self.workers]
        self.config = yaml.safe_load(self.service["spec"]["serveConfigV2"])
        (self.application,) = self.config["applications"]
        self.settings = Settings(**self.application["args"])


def get_pod_spec(group):
    return group["template"]["spec"]


def get_container(group):
    return get_pod_spec(group)["containers"][0]


def get_env_vars(group):
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in get_container(group)["env"]}


def has_resources(node_type, required_resources):
    return all(node_type["resources"].get(name, 0) >= amount for name, amount in required_resources.items())


@pytest.fixture(params=sorted(ROOT.glob("k8s/rayservice-*.yaml")), ids=lambda path: path.stem)
def manifest(request):
    return Manifest(request.param)


def forbid_unknown_fields(schema):
    """Make unknown fields in `schema` errors. Kubernetes would silently drop them."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    for child in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(child, dict):
            forbid_unknown_fields(child)
    return schema


@pytest.fixture(scope="module")
def crd_validator(shared_data_directory):
    definition = yaml.load((shared_data_directory / "specs/ray.io_rayservices.yaml").read_text(), yaml.CSafeLoader)
    (crd_version,) = (entry for entry in definition["spec"]["versions"] if entry["name"] == "v1")
    return jsonschema.Draft4Validator(forbid_unknown_fields(crd_version["schema"]["openAPIV3Schema"]))


def test_manifest_matches_crd(manifest, crd_validator):
    assert manifest.service["apiVersion"] == "ray.io/v1"
    crd_validator.validate(manifest.service)


def test_crd_validator_rejects_unknown_field(manifest, crd_validator):
    get_container(manifest.workers[0])["readynessProbe"] = {}
    assert not crd_validator.is_valid(manifest.service)


def test_serve_config_is_valid_and_builds(manifest):
    parsed = ServeDeploySchema.model_validate(manifest.config)
    assert set(manifest.config) <= set(ServeDeploySchema.model_fields)
    assert parsed.http_options.host == "0.0.0.0"
    ingress = build_app(manifest.application["args"])._bound_deployment
    assert {override.name for override in parsed.applications[0].deployments} <= {ingress.name}


def test_ray_version_matches_installed_version(manifest):
    assert manifest.cluster["rayVersion"] == version("ray")


def test_shutdown_timeouts_exceed_drain_timeout(manifest):
    drain_timeout_s = manifest.settings.drain_timeout_s + DRAIN_MARGIN_S
    assert manifest.service["spec"]["rayClusterDeletionDelaySeconds"] > drain_timeout_s
    for group in manifest.groups:
        ray_drain_timeout_s = float(get_env_vars(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert drain_timeout_s < ray_drain_timeout_s < get_pod_spec(group)["terminationGracePeriodSeconds"]
        assert float(get_env_vars(group)["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"]) > drain_timeout_s


def test_pod_env_vars_match_config_yaml(manifest):
    expected = load_documents(ROOT / "config.yaml")[0]["controller_options"]["runtime_env"]["env_vars"]
    del expected["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"]  # a Service needs longer to remove a pod
    del expected["RAY_SERVE_HAPROXY_NBTHREAD"]  # a cluster may have many ingress replicas
    del expected["__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"]  # set in the application's runtime_env
    del expected["RAY_worker_niceness"]  # likewise
    for group in manifest.groups:
        assert expected.items() <= get_env_vars(group).items()


def test_startup_and_liveness_probes_check_only_ray(manifest):
    ray_health = {"path": "/api/healthz", "port": 52365}
    for group in manifest.groups:
        assert get_container(group)["startupProbe"]["httpGet"] == ray_health
        assert get_container(group)["livenessProbe"]["httpGet"] == ray_health
    assert get_container(manifest.head)["readinessProbe"]["httpGet"] == ray_health


def test_worker_readiness_probe_checks_proxy(manifest):
    assert manifest.config["proxy_location"] == "EveryNode"
    for group in manifest.workers:
        probe = get_container(group)["readinessProbe"]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in get_container(group)["ports"]}
        assert probe["path"] == "/-/healthz"
        assert ports[probe["port"]] == manifest.config["http_options"]["port"]


def test_shared_memory_size_is_between_object_store_and_pod_limit(manifest):
    claims = {resource["metadata"]["name"] for resource in manifest.other_resources}
    for group in manifest.groups:
        volumes = {volume["name"]: volume for volume in get_pod_spec(group)["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in get_container(group)["volumeMounts"]}
        shm = mounts["/dev/shm"]["emptyDir"]
        memory_limit = get_container(group)["resources"]["limits"]["memory"]
        assert shm["medium"] == "Memory"
        object_store_bytes = int(group["rayStartParams"]["object-store-memory"])
        assert object_store_bytes < parse_quantity(shm["sizeLimit"]) < parse_quantity(memory_limit)
        assert "emptyDir" in mounts["/cache"] or mounts["/cache"]["persistentVolumeClaim"]["claimName"] in claims


def test_manifest_uses_secrets_and_ray_token_auth(manifest):
    assert manifest.cluster["authOptions"]["mode"] == "token"
    assert "api_keys" not in manifest.application["args"]
    for group in manifest.groups:
        assert not get_env_vars(group)["HEADRACE_API_KEYS"]["secretKeyRef"].get("optional")
        assert "secretKeyRef" in get_env_vars(group)["HF_TOKEN"]


def test_autoscaler_can_add_pod_for_every_replica(manifest):
    cluster = {"metadata": {"name": "headrace", "namespace": "default"}, "spec": copy.deepcopy(manifest.cluster)}
    node_types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    (model,) = manifest.settings.models
    assert model.device != "auto"  # the head builds the app before any worker has joined
    engine_resources = {name: amount * model.tensor_parallel_size for name, amount in get_rank_resources(model).items()}
    deployments = [(model, engine_resources)]
    for override in manifest.application.get("deployments", []):
        deployments.append((manifest.settings.ingress, override["ray_actor_options"]["resources"]))
    for replica_settings, required_resources in deployments:
        max_pods = sum(
            node_type["max_workers"] for node_type in node_types if has_resources(node_type, required_resources)
        )
        assert max_pods >= replica_settings.max_replicas
        if replica_settings.autoscaling_config:
            assert manifest.cluster["enableInTreeAutoscaling"]


def test_monitoring_targets_service_and_pods(manifest):
    scrape, monitor = load_documents(ROOT / "k8s/monitoring.yaml")
    (target,) = scrape["spec"]["staticConfigs"][0]["targets"]
    assert re.fullmatch(rf"{manifest.service['metadata']['name']}-serve-svc\..*:8000", target)
    for group in manifest.groups:
        assert monitor["spec"]["selector"]["matchLabels"].items() <= group["template"]["metadata"]["labels"].items()
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in [
            port["name"] for port in get_container(group)["ports"]
        ]


def test_dockerfile_copies_existing_unignored_files():
    ignore_rules = (ROOT / "k8s/Dockerfile.dockerignore").read_text().split()
    copies = re.findall(r"(?m)^COPY (.*) \S+$", (ROOT / "k8s/Dockerfile").read_text())
    sources = [source for line in copies for source in shlex.split(line)]
    assert "serve_app" in sources
    assert all((ROOT / source).exists() and f"!{source}" in ignore_rules for source in sources)


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"])
def test_kernel_cache_is_pod_local(manifest, variable):
    image_value = re.search(rf"{variable}=(\S+)", (ROOT / "k8s/Dockerfile").read_text())[1]
    for group in manifest.groups:
        directory = Path(get_env_vars(group).get(variable, image_value))
        volumes = {volume["name"]: volume for volume in get_pod_spec(group)["volumes"]}
        (mount,) = (
            mount for mount in get_container(group)["volumeMounts"] if directory.is_relative_to(mount["mountPath"])
        )
        assert "emptyDir" in volumes[mount["name"]]
