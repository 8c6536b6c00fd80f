"""Reading a Hugging Face cache in `download_dir`, with the hub offline."""

import json

import pytest

from actors.checkpoint import get_adapter_directory, get_model_directory, get_tokenizer_directory
from actors.errors import ModelLoadError
from actors.settings import ModelSettings

COMMIT_HASH = "1" * 40
CACHED_FILES = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")


@pytest.fixture
def snapshot_directory(tmp_path, monkeypatch):
    """The cache lacks the repository's training logs, as it does when transformers has filled it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--model"
    names = (*CACHED_FILES, "trainer_state.json", "all_results.json")
    files = {name: {"size": 2, "blob_id": "2" * 40} for name in names}
    contents = {f"snapshots/{COMMIT_HASH}/{name}": "{}" for name in CACHED_FILES}
    contents["refs/main"] = COMMIT_HASH
    contents[f"trees/{COMMIT_HASH}.json"] = json.dumps({"format_version": 1, "files": files})
    for name, text in contents.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    return repository / "snapshots" / COMMIT_HASH


def test_cache_in_download_dir_needs_no_training_logs(snapshot_directory, tmp_path):
    settings = ModelSettings(model="someone/model", tokenizer="someone/model", download_dir=str(tmp_path))
    assert get_model_directory(settings, weights=True) == snapshot_directory
    assert get_tokenizer_directory(settings) == snapshot_directory
    assert get_adapter_directory(settings, "someone/model") == snapshot_directory


@pytest.mark.parametrize("name", CACHED_FILES)
def test_cache_without_required_file_is_rejected(snapshot_directory, tmp_path, name):
    (snapshot_directory / name).unlink()
    with pytest.raises(ModelLoadError, match="downloading it from the hub failed"):
        get_model_directory(ModelSettings(model="someone/model", download_dir=str(tmp_path)), weights=True)
