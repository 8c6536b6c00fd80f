"""Which changes make a redeploy replace a model's replicas."""

import json
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private.build_app import build_app as build_serve_app
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.deploy_utils import get_deploy_args

from serve_app.app import build_app

GPU_MODEL = {"model": "m", "device": "cuda"}


@pytest.fixture
def get_versions(monkeypatch):
    """A function that returns the version that Serve's controller would receive for each deployment."""

    def compute_versions(**args):
        built_app = build_serve_app(build_app(args), name="app", make_deployment_handle=lambda *_: None)
        versions = {}
        for deployment in built_app.deployments:
            deploy_args = get_deploy_args(
                deployment.name,
                SimpleNamespace(to_proto_bytes=bytes),
                deployment_config=deployment._deployment_config,
                version=repr(args),
            )
            config = DeploymentConfig.from_proto_bytes(deploy_args["deployment_config_proto_bytes"])
            versions[deployment.name] = config.version
        return versions

    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_job_id=str))
    return compute_versions


@pytest.mark.parametrize(
    "changes",
    [{"api_keys": ["new"]}, {"models": [GPU_MODEL, {"model": "other"}]}, {"models": [GPU_MODEL | {"num_replicas": 2}]}],
)
def test_engine_version_ignores_other_settings(get_versions, changes):
    before = get_versions(models=[GPU_MODEL])
    after = get_versions(**{"models": [GPU_MODEL]} | changes)
    assert after["Engine:m"] == before["Engine:m"]
    assert after["StoredResponses"] == before["StoredResponses"]
    assert after["Ingress"] != before["Ingress"]


@pytest.mark.parametrize("changes", [{"max_num_seqs": 3}, {"revision": "v2"}, {"num_replicas": 2}])
def test_engine_version_follows_model_settings_and_core_share(get_versions, changes):
    cpu_model = {"model": "m", "device": "cpu"}
    assert get_versions(models=[cpu_model | changes])["Engine:m"] != get_versions(models=[cpu_model])["Engine:m"]


def test_storage_version_follows_its_settings(get_versions):
    changed = get_versions(models=[GPU_MODEL], stored_responses={"ttl_s": 5})
    assert changed["StoredResponses"] != get_versions(models=[GPU_MODEL])["StoredResponses"]


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("BertModel", False), ("LlamaForCausalLM", True), (7, True)],
    ids=["embedder", "chat", "malformed"],
)
def test_app_has_storage_and_compilers_only_for_text_generation(monkeypatch, tmp_path, architecture, expected):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "cluster_resources", dict)
    monkeypatch.setattr(ray, "nodes", list)
    ingress = build_app({"models": [{"model": str(tmp_path)}]})._bound_deployment
    _settings, _engines, storage = ingress.init_args
    actor_names = [actor.name for actor in ingress._deployment_config.deployment_actors]
    assert (storage is not None) == expected
    assert ("grammar-compiler-0" in actor_names) == expected
