import re
from unittest.mock import Mock

import pytest
import yaml
from huggingface_hub.errors import GatedRepoError
from pydantic import TypeAdapter
from ray.serve.schema import ServeDeploySchema

from actors.checkpoint import compute_fingerprint, get_model_directory
from actors.errors import ModelLoadError
from actors.settings import (
    AutoscalingSettings,
    CacheSettings,
    GrammarSettings,
    ModelSettings,
    Settings,
    StoredResponseSettings,
)
from benchmarks.harness.servers import ROOT
from serve_app import build_app

CONFIG_PATHS = [ROOT / "config.yaml", *sorted(ROOT.glob("configs/*.yaml"))]


@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: path.name)
def test_shipped_config_builds_with_default_serve_options(path):
    config = yaml.safe_load(path.read_text())
    default_config = yaml.safe_load(CONFIG_PATHS[0].read_text())
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert build_app(application.args)
    assert config["controller_options"] == default_config["controller_options"]
    assert application.runtime_env == default_config["applications"][0]["runtime_env"]


def test_settings_normalize_names_and_values():
    raw_values = {"model": "m", "--tensor-parallel-size": "2", "dtype": "BF16", "quantization": "FP8", "revision": None}
    assert ModelSettings(**raw_values) == ModelSettings(
        model="m", tensor_parallel_size=2, dtype="bfloat16", quantization="fp8"
    )


@pytest.mark.parametrize(("raw_size", "size"), [("8k", 8000), ("8K", 8192), ("1.5 GB", 15 * 10**8), ("2mib", 2**21)])
def test_size_suffixes_match_vllm(raw_size, size):
    assert ModelSettings(model="m", kv_cache_memory_bytes=raw_size).kv_cache_memory_bytes == size


def test_manual_lists_each_setting_with_default_and_description():
    settings_classes = (
        Settings,
        ModelSettings,
        AutoscalingSettings,
        CacheSettings,
        StoredResponseSettings,
        GrammarSettings,
    )
    for settings_class, section in zip(
        settings_classes, (ROOT / "docs/reference/settings.md").read_text().split("\n## ")[1:], strict=True
    ):
        rows = {name: row for name, *row in re.findall(r"(?m)^\| `(\w+)` \| ?(.*?) \| ?(.*?) ?\|$", section)}
        assert rows.keys() == settings_class.model_fields.keys()
        for name, field in settings_class.model_fields.items():
            default, description = rows[name]
            assert description.startswith(field.description or "")
            if isinstance(field.default, str | int | float):
                assert TypeAdapter(field.rebuild_annotation()).validate_python(default.strip("`")) == field.default


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"models": [{"model": "m", "tensor_paralel_size": 2}]}, "did you mean 'tensor_parallel_size'"),
        ({"models": [{"model": "m", "dtype": "int3"}]}, "args.models.0.dtype"),
        ({"models": [{"model": "m"}, {"model": "m"}]}, "two models are named 'm'"),
        ({"models": [{"model": "m", "num_replicas": 2, "autoscaling_config": {"max_replicas": 3}}]}, "not both"),
        ({"api_keys": ["hunter2"]}, "args.models: Field required"),
    ],
)
def test_settings_error_names_setting_and_omits_api_key(args, message):
    with pytest.raises(ValueError, match=message) as raised:
        build_app(args)
    assert "hunter2" not in str(raised.value)


def test_get_model_directory_reports_gated_repository(monkeypatch):
    def raise_gated_error(*args, **kwargs):
        raise GatedRepoError("403", response=Mock(headers={}))

    monkeypatch.setattr("actors.checkpoint.snapshot_download", raise_gated_error)
    with pytest.raises(ModelLoadError, match="is gated"):
        get_model_directory(ModelSettings(model="someone/model"), weights=True)


def test_fingerprint_depends_on_weights_and_quantization_but_not_path(tmp_path):
    def compute_for_checkpoint(name, weights, **settings):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        (tmp_path / name / "model.safetensors").write_bytes(weights)
        return compute_fingerprint(ModelSettings(model=str(tmp_path / name), **settings), tmp_path / name)

    original = compute_for_checkpoint("a", b"1" * 9000)
    assert original == compute_for_checkpoint("b", b"1" * 9000, max_num_seqs=3)
    with_other_weights = compute_for_checkpoint("c", b"1" * 8999 + b"2")
    with_quantization = compute_for_checkpoint("d", b"1" * 9000, quantization="int8")
    assert len({original, with_other_weights, with_quantization}) == 3


@pytest.mark.parametrize("variable", ["HEADRACE_API_KEYS", "VLLM_API_KEY"])
@pytest.mark.parametrize("value", ["", " \n", ","])
def test_settings_reject_empty_key_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} is set but empty"):
        build_app({"models": [{"model": "m"}]})


def test_settings_reject_empty_key_list():
    with pytest.raises(ValueError, match="api_keys is empty"):
        build_app({"models": [{"model": "m"}], "api_keys": []})


@pytest.mark.parametrize(
    "raw_origins",
    ['["https://a.example", "http://b.example:81"]', "HTTPS://a.example:443/, http://b.example:81"],
)
def test_allowed_origins_are_normalized(raw_origins):
    settings = Settings(models=[{"model": "m"}], allowed_origins=raw_origins)
    assert settings.allowed_origins == ["https://a.example", "http://b.example:81"]


@pytest.mark.parametrize("raw_origins", ["a.example", "https://a.example/chat", "https://*.example", "", "[", 5])
def test_allowed_origins_rejects_malformed_origin(raw_origins):
    with pytest.raises(ValueError, match="allowed_origins"):
        build_app({"models": [{"model": "m"}], "allowed_origins": raw_origins})


@pytest.mark.parametrize("weights", [False, True])
def test_get_model_directory_rejects_adapter_next_to_model_weights(tmp_path, weights):
    for name in ("adapter_config.json", "config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(ModelLoadError, match=r"contains adapter_config\.json"):
        get_model_directory(ModelSettings(model=str(tmp_path)), weights)
