"""Locates a checkpoint's files, in a local directory, on the Hugging Face Hub or in an object store."""

import json
import math
import time
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import tqdm

from actors.common.logging import logger
from actors.config_overrides import apply_overrides
from actors.errors import ModelLoadError
from actors.peft_files import (
    CONFIG_FILE_NAME,
    WEIGHTS_FILE_NAME,
    compute_adapter_digest,
    read_adapter_config,
    read_adapter_files,
)
from actors.settings import ModelSettings

PICKLED_WEIGHTS_PATTERN = "pytorch_model*.bin"  # read only for draft models
MASK_EMBEDDING_FILE = "mask_embedding.pt"  # of some DFlash drafters
_SETTINGS_AFFECTING_LOGITS = {
    "runner",
    "model_impl",
    "pooler_config",
    "dtype",
    "load_format",
    "quantization",
    "kv_cache_dtype",
    "mm_processor_kwargs",
}
# The files other than weights that affect serving. Repositories also have others, such as trainer_state.json.
_REQUIRED_FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]*/config.json",
)
_FINGERPRINT_SAMPLES_PER_FILE = 1024
_FINGERPRINT_SAMPLE_BYTES = 256
_PROGRESS_INTERVAL_S = 3
OBJECT_STORE_SCHEMES = ("s3://", "gs://")


def get_source_directory(settings: ModelSettings) -> Path:
    """Return the local directory of `settings.model`, which `settings.revision` refers to, without its weights."""
    return _download_snapshot(settings, settings.model, settings.revision)


def get_model_directory(settings: ModelSettings, weights: bool) -> Path:
    """Return the checkpoint's local directory. Download missing files, including the weights if `weights` is true.

    If `settings.model` is a LoRA adapter, the checkpoint is its base model.
    """
    source = settings.model
    directory = get_source_directory(settings)
    if _is_adapter(directory):
        source, revision = _get_adapter_base(settings, directory)
        directory = _download_snapshot(settings, source, revision)
    if not weights or settings.load_format == "dummy":
        return directory
    # "*.safetensors" would also match the second copy of the weights in Mistral's repositories.
    weight_patterns = [
        "model*.safetensors",
        "[0-9]*/model.safetensors",
        *(path.name for path in list_weight_files(directory)),
    ]
    return _download_snapshot(settings, source, get_commit_hash(directory), *weight_patterns)


def get_adapter_directory(settings: ModelSettings, source: str, revision: str | None = None) -> Path:
    """Return the local directory of a LoRA adapter, with its weights."""
    return _download_snapshot(settings, source, revision, WEIGHTS_FILE_NAME)


def get_merged_adapter_directory(settings: ModelSettings) -> Path | None:
    """Return the directory of `settings.model`, with its weights, if it is a LoRA adapter."""
    directory = get_source_directory(settings)
    if not _is_adapter(directory):
        return None
    return get_adapter_directory(settings, settings.model, get_commit_hash(directory))


def get_drafter_directory(settings: ModelSettings, weights: bool) -> Path:
    """Like `get_model_directory`, for `settings.draft_model`. Pickled weights are downloaded if there are no others."""
    assert settings.draft_model and settings.speculative_config
    directory = _download_snapshot(settings, settings.draft_model, settings.speculative_config.revision)
    if not weights or settings.load_format == "dummy":
        return directory
    commit_hash = get_commit_hash(directory)
    directory = _download_snapshot(
        settings, settings.draft_model, commit_hash, "model*.safetensors", MASK_EMBEDDING_FILE
    )
    if list_weight_files(directory):
        return directory
    return _download_snapshot(settings, settings.draft_model, commit_hash, PICKLED_WEIGHTS_PATTERN)


def list_weight_files(directory: Path) -> list[Path]:
    """As in transformers, `model.safetensors` takes precedence over an index, which may be from an earlier save."""
    single_path = directory / "model.safetensors"
    if single_path.exists():
        return [single_path]
    weight_map = read_json(directory, "model.safetensors.index.json").get("weight_map", {})
    indexed_paths = {directory / name for name in set(weight_map.values())}
    return sorted(indexed_paths or directory.glob("model*.safetensors"))


def get_tokenizer_directory(settings: ModelSettings) -> Path:
    if settings.tokenizer:
        directory = _download_snapshot(settings, settings.tokenizer, None)
    else:
        directory = get_source_directory(settings)
        if not (directory / "tokenizer.json").exists():  # an adapter may have its own, or use its base model's
            directory = get_model_directory(settings, weights=False)
    if not (directory / "tokenizer.json").exists():
        raise ModelLoadError(
            f"{settings.tokenizer or settings.model} has no tokenizer.json; "
            "set `tokenizer` to a model id or directory that has one"
        )
    return directory


def read_generation_config(settings: ModelSettings) -> dict[str, Any]:
    """Return the file that `settings.generation_config` selects, without `override_generation_config`."""
    if settings.generation_config == "vllm":
        return {}
    if settings.generation_config == "auto":
        return read_json(get_model_directory(settings, weights=False), "generation_config.json")
    directory = Path(settings.generation_config).expanduser()
    if not (directory / "generation_config.json").is_file():
        raise ModelLoadError(
            f"generation_config is {settings.generation_config!r}; it must be auto, vllm, "
            "or a directory that has a generation_config.json"
        )
    return read_json(directory, "generation_config.json")


def get_commit_hash(directory: Path) -> str:
    """Return the commit of a snapshot from the Hub or an object store, or "" for any other directory."""
    return directory.name if directory.parent.name == "snapshots" else ""


def pin_revision(settings: ModelSettings) -> ModelSettings:
    """Return `settings` with `revision` resolved to a commit, so that all processes read the same files."""
    commit_hash = get_commit_hash(get_source_directory(settings))
    return settings.model_copy(update={"revision": commit_hash}) if commit_hash else settings


def compute_fingerprint(settings: ModelSettings, directory: Path) -> str:
    """Return a digest of the weights, `config.json` and the settings that affect the logits.

    It is independent of the path of `directory`. Weight files are sampled, as reading them in full takes minutes.
    """
    digest = sha256(settings.model_dump_json(include=_SETTINGS_AFFECTING_LOGITS).encode())
    digest.update(json.dumps(read_config_dict(directory, settings.hf_overrides), sort_keys=True).encode())
    digest.update(get_commit_hash(directory).encode())
    if adapter_directory := get_merged_adapter_directory(settings):
        digest.update(compute_adapter_digest(read_adapter_files(adapter_directory)))
    module_paths = [directory / "modules.json", *sorted(directory.glob("[0-9]*_*/*"))]  # of sentence-transformers
    for path in filter(Path.is_file, [*list_weight_files(directory), *module_paths]):
        file_size = path.stat().st_size
        stride = file_size // _FINGERPRINT_SAMPLES_PER_FILE + 1
        with path.open("rb", buffering=0) as file:
            for offset in range(0, file_size, stride):
                file.seek(offset)
                digest.update(file.read(_FINGERPRINT_SAMPLE_BYTES))
    return digest.hexdigest()


def read_config_dict(directory: Path, hf_overrides: dict[str, Any] | None) -> dict[str, Any]:
    """Return the model's effective config.json, or an empty dict if there is none."""
    config = read_json(directory, "config.json")
    if not config:
        return {}
    # ModelOpt has a file of its own. Its earlier releases write nothing to config.json, or omit `quant_method` there.
    if not (config.get("quantization_config") or {}).get("quant_method"):
        modelopt_config = read_json(directory, "hf_quant_config.json").get("quantization") or {}
        if modelopt_config.get("quant_algo"):
            config["quantization_config"] = modelopt_config | {"quant_method": "modelopt"}
    return apply_overrides(config, hf_overrides) if hf_overrides else config


def read_json(directory: Path, name: str) -> dict[str, Any]:
    """Return the parsed file, or an empty dict if it does not exist."""
    path = directory / name
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}") from None


class _DownloadProgressLogger(tqdm):
    """Logs the progress of slow downloads. The Hub's bars appear for cached files too, and Ray forwards only lines."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the download

    def __init__(self, name: str = "", **options: Any) -> None:
        super().__init__(**options | {"disable": True})
        is_byte_counter = options.get("unit") == "B" and not name.endswith("transfer")
        self._next_log_time = time.monotonic() + _PROGRESS_INTERVAL_S if is_byte_counter else math.inf

    def update(self, n: float | None = 1) -> None:
        self.report_progress(self.n + (n or 0), self.total)

    def report_progress(self, downloaded_bytes: float, total_bytes: float) -> None:
        self.n = downloaded_bytes
        if time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + _PROGRESS_INTERVAL_S
            logger.info("Downloaded %.2f of %.2f GB", downloaded_bytes / 1e9, total_bytes / 1e9)


def _is_adapter(directory: Path) -> bool:
    return (directory / CONFIG_FILE_NAME).exists()


def _get_adapter_base(settings: ModelSettings, directory: Path) -> tuple[str, str | None]:
    """Return the source and the revision of the base model of the adapter in `directory`."""
    if list_weight_files(directory):
        raise ModelLoadError(
            f"{settings.model} contains adapter_config.json and a model's weights, which may be merged already. "
            "If they are, remove that file; otherwise move the adapter to a directory of its own"
        )
    config = read_adapter_config(directory)
    if not config.base_model_name_or_path:
        raise ModelLoadError(
            f"{settings.model} is an adapter with no base_model_name_or_path; serve its base with `lora_modules`"
        )
    return config.base_model_name_or_path, config.revision


def _download_snapshot(settings: ModelSettings, source: str, revision: str | None, *weight_patterns: str) -> Path:
    """Return the directory of `source`, which is a local path, a model id or the URL of an object store.

    If `revision` is a cached commit hash, this sends no request to the Hub. `build_app` resolves branches to hashes.
    """
    directory = Path(source).expanduser()
    if directory.is_dir():
        return directory
    allow_patterns = ["*.json", "*.jinja", *weight_patterns]
    ignore_patterns = ["[!0-9]*/*"]  # the modules of sentence-transformers are in numbered subdirectories
    cache_directory = Path(settings.download_dir).expanduser().absolute() if settings.download_dir else None
    if source.startswith(OBJECT_STORE_SCHEMES):
        from actors.object_store import download_snapshot  # imports obstore

        progress_logger = _DownloadProgressLogger(unit="B")
        return download_snapshot(
            source, revision, allow_patterns, ignore_patterns, progress_logger.report_progress, cache_directory
        )
    download_files = partial(
        snapshot_download,
        source,
        revision=revision,
        cache_dir=cache_directory,
        tqdm_class=_DownloadProgressLogger,
        ignore_patterns=ignore_patterns,
    )
    try:
        try:
            snapshot_path = download_files(allow_patterns=allow_patterns)
        except LocalEntryNotFoundError:  # the hub is unreachable, but the cache may have the files that matter
            snapshot_path = download_files(allow_patterns=[*_REQUIRED_FILE_PATTERNS, *weight_patterns])
    except GatedRepoError:
        raise ModelLoadError(f"{source} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except RevisionNotFoundError:
        raise ModelLoadError(f"{source} has no revision {revision!r}") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise ModelLoadError(
            f"{source} is neither a directory nor a model on the hub (a private model needs HF_TOKEN)"
        ) from None
    except LocalEntryNotFoundError as error:
        raise ModelLoadError(
            f"{source} is not a directory or in the cache, and downloading it from the hub failed: {error}"
        ) from None
    except PermissionError as error:
        raise ModelLoadError(f"cannot write {error.filename}: {error.strerror}; set `download_dir`") from None
    return Path(snapshot_path)
