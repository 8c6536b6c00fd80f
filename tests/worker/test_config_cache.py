"""A converted config is read from the cache unchanged, and without importing transformers."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import constants

from actors.worker.models.config_cache import read_config
from tests.worker.checkpoints import edit_config
from tests.worker.families import FAMILIES, save_family

LLAMA_CONFIG = {"model_type": "llama", "num_hidden_layers": 2}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_CONFIG))
    return tmp_path / "assets"


def assert_round_trips(model_directory, monkeypatch):
    expected = read_config(model_directory)
    with monkeypatch.context() as patch:
        patch.delattr("actors.worker.models.hf_config.convert_hf_config")
        assert read_config(model_directory) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_config_cache_round_trips_each_family(cache_directory, tmp_path, monkeypatch, family):
    save_family(tmp_path, family)
    assert_round_trips(tmp_path, monkeypatch)


def test_config_cache_round_trips_published_configs(cache_directory, shared_data_directory, monkeypatch):
    for name in ("llama-3.1-8b-instruct", "qwen3-8b-fp8", "qwen3.5-27b", "gemma-4-26b-a4b", "gpt-oss-20b"):
        assert_round_trips(shared_data_directory / "models" / name, monkeypatch)


def test_config_cache_misses_after_config_edit(cache_directory, tmp_path):
    read_config(tmp_path)
    edit_config(tmp_path, num_hidden_layers=3)
    assert len(read_config(tmp_path).layers) == 3


def test_config_cache_misses_after_source_edit_in_subpackage(cache_directory, tmp_path, monkeypatch):
    source_path = tmp_path / "source" / "layers" / "new_subpackage" / "rotary.py"
    source_path.parent.mkdir(parents=True)
    monkeypatch.setattr("actors.worker.models.config_cache.SOURCE_DIRECTORY", tmp_path / "source")
    for source in ("theta = 1", "theta = 2", "theta = 2"):
        source_path.write_text(source)
        read_config(tmp_path)
    assert len(list(cache_directory.rglob("*.json"))) == 2


def test_config_cache_replaces_truncated_entry(cache_directory, tmp_path):
    expected = read_config(tmp_path)
    (entry,) = cache_directory.rglob("*.json")
    entry_bytes = entry.read_bytes()
    entry.write_bytes(entry_bytes[:200])
    assert read_config(tmp_path) == expected
    assert entry.read_bytes() == entry_bytes


def test_config_cache_tolerates_unwritable_directory(cache_directory, tmp_path):
    cache_directory.touch()
    assert len(read_config(tmp_path).layers) == 2


def test_config_cache_hit_does_not_import_transformers(cache_directory, tmp_path):
    read_config(tmp_path)
    script = (
        "import sys, pathlib, actors.worker.model_runner, actors.grammar.matcher, actors.worker.load_plan as plan;"
        f"plan.read_config(pathlib.Path({str(tmp_path)!r})); print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
