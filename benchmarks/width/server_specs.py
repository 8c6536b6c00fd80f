"""The settings of each server that the feature cases run on."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from actors.checkpoint import get_model_directory
from actors.settings import ModelSettings
from benchmarks.harness.certificates import create_certificate
from benchmarks.harness.otlp_collector import run_grpc_collector
from serve_app.client import Json

MODEL_NAME = "base"  # of every server's model
STATIC_ADAPTER_NAME = "adapter"
API_KEY = "benchmark-key"
ALLOWED_ORIGIN = "https://app.example.com"
DYNAMIC_ADAPTER_RANKS = (4, 64)
NUM_DYNAMIC_ADAPTERS = 3  # of each rank

SMOLLM_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER_ID = "sentence-transformers/all-MiniLM-L6-v2"
_MODEL_SETTINGS: dict[str, Json] = {
    "smollm": {"model": SMOLLM_ID},
    "transformers": {"model": SMOLLM_ID, "model_impl": "transformers"},
    "gpt2": {"model": "openai-community/gpt2"},
    "embedder": {"model": EMBEDDER_ID},
    "reranker": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"},
    "vision": {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "mm_processor_kwargs": {"size": {"longest_edge": 1024}},  # three tiles for an aspect ratio of 2
    },
}
_FAKE_MODEL_SETTINGS = {"model": SMOLLM_ID, "load_format": "dummy", "max_num_seqs": 64}
_STATIC_ADAPTER_RANK = 16
_UNREACHED_LIMITS = {"requests_per_minute": 10**9, "tokens_per_minute": 10**12, "max_concurrent_requests": 10**6}


@dataclass
class ServerSpec:
    model_settings: Json
    app_settings: Json = field(default_factory=dict)
    import_path: str | None = None
    tls_files: tuple[Path, Path] | None = None


def create_server_spec(name: str, directory: Path, drafter: Path | None, stack: ExitStack) -> ServerSpec:
    """Write the server's files to `directory`, and start in `stack` the services that it needs."""
    if name.startswith("fake"):
        spec = _create_fake_spec(name, directory, stack)
    elif name == "tiny":
        from benchmarks.harness.tiny_model import save_tiny_model  # imports torch

        save_tiny_model(directory / name, _get_smollm_directory())
        spec = ServerSpec({"model": str(directory / name)})
    elif name == "drafts":
        assert drafter
        speculative_config = {"model": str(drafter.resolve())}
        spec = ServerSpec({"model": SMOLLM_ID, "speculation": True, "speculative_config": speculative_config})
    elif name == "smollm":
        spec = ServerSpec(_MODEL_SETTINGS[name] | _save_adapters(directory))
    else:
        spec = ServerSpec(_MODEL_SETTINGS[name])
    common_settings = {"served_model_name": MODEL_NAME, "speculation": False, "kv_cache_memory_bytes": 2**29}
    spec.model_settings = common_settings | spec.model_settings
    spec.app_settings |= {"response_cache": {"enabled": False}}
    return spec


def get_dynamic_adapter_name(rank: int, index: int) -> str:
    return f"rank-{rank}-{index}"


def _create_fake_spec(name: str, directory: Path, stack: ExitStack) -> ServerSpec:
    """The model runner returns random tokens at once, so the server's own overhead is all that is timed."""
    spec = ServerSpec(_FAKE_MODEL_SETTINGS, {"allowed_origins": [ALLOWED_ORIGIN]}, "benchmarks.caches:build_app")
    if name == "fake+keys":
        spec.app_settings["api_keys"] = [{"name": "benchmark", "key": API_KEY, **_UNREACHED_LIMITS}]
    elif name == "fake+tracing":
        spec.app_settings["otlp_traces_endpoint"] = stack.enter_context(run_grpc_collector()).endpoint
    elif name == "fake+tls":
        spec.tls_files = create_certificate(directory, "server")
    return spec


def _save_adapters(directory: Path) -> Json:
    """Return the model settings that serve the saved adapters."""
    from benchmarks.harness.random_adapter import save_random_adapter  # imports torch

    model_directory = _get_smollm_directory()
    save_random_adapter(model_directory, directory / STATIC_ADAPTER_NAME, _STATIC_ADAPTER_RANK, seed=0)
    for rank in DYNAMIC_ADAPTER_RANKS:
        for index in range(NUM_DYNAMIC_ADAPTERS):
            save_random_adapter(model_directory, directory / get_dynamic_adapter_name(rank, index), rank, seed=index)
    return {
        "lora_modules": [{"name": STATIC_ADAPTER_NAME, "path": str(directory / STATIC_ADAPTER_NAME)}],
        "lora_config": {"dynamic_lora_loading_path": str(directory)},
        "max_lora_rank": max(DYNAMIC_ADAPTER_RANKS),
    }


def _get_smollm_directory() -> Path:
    return get_model_directory(ModelSettings(model=SMOLLM_ID), weights=False)
