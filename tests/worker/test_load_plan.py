"""Memory estimates from a config, against the results of loading."""

import pytest

from actors.errors import ModelLoadError
from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.load_plan import estimate_memory, plan_model_load
from tests.worker.checkpoints import edit_config, save_checkpoint
from tests.worker.runner_utils import make_runner, make_settings


@pytest.fixture
def model_directory(tmp_path):
    save_checkpoint(tmp_path)
    return tmp_path


def set_available_memory(monkeypatch, num_bytes):
    monkeypatch.setattr("actors.worker.device_memory.get_available_host_memory", lambda: num_bytes)


@pytest.mark.parametrize("scheme", [None, "fp8", "int8", "int4"])
def test_weight_bytes_estimate_matches_packed_size(model_directory, scheme):
    class CountingBackend(CpuBackend):
        packed_bytes = 0

        def pack_linear(self, *arguments):
            packed = super().pack_linear(*arguments)
            self.packed_bytes += packed.panels.numel()
            return packed

    edit_config(
        model_directory, hidden_size=512, intermediate_size=512, head_dim=128, vocab_size=320, num_hidden_layers=1
    )
    plan = plan_model_load(
        make_settings(model_directory, load_format="dummy", quantization=scheme), backend_class=CountingBackend
    )
    plan.model.load_weights(plan.loader)
    assert plan.weight_bytes == pytest.approx(plan.loader.backend.packed_bytes, rel=0.03)


def test_plan_model_load_rejects_oversized_weights_before_download(model_directory, monkeypatch):
    (model_directory / "model.safetensors").unlink()
    set_available_memory(monkeypatch, 1000)
    with pytest.raises(ModelLoadError, match="the weights need"):
        make_runner(model_directory)


def test_memory_planner_reserves_cos_sin_cache(model_directory, monkeypatch):
    edit_config(model_directory, max_position_embeddings=2**14)
    kv_cache_bytes = 2**14 * 512
    rope_bytes = 2**14 * 16 * 4
    set_available_memory(monkeypatch, kv_cache_bytes + rope_bytes // 2)
    with pytest.raises(ModelLoadError, match="max_model_len is 16384"):
        make_runner(model_directory, max_model_len=2**14)
    set_available_memory(monkeypatch, kv_cache_bytes + rope_bytes * 3 // 2)
    assert (
        make_runner(model_directory, max_model_len=2**14).model.layers[0].attention.cos_sin_cache.nbytes == rope_bytes
    )


def test_estimate_memory_matches_runner_and_counts_other_replicas(model_directory, monkeypatch):
    monkeypatch.setattr("actors.worker.load_plan.resolve_name", lambda name: ReferenceBackend)
    set_available_memory(monkeypatch, 5 * 2**20)
    cache_settings = {"kv_cache_memory_bytes": 2**21}
    capacity = make_runner(model_directory, **cache_settings).capacity
    estimate = estimate_memory(make_settings(model_directory, **cache_settings))
    assert estimate.kv_cache_tokens == capacity.num_blocks * capacity.block_size
    for num_replicas, reserved_host_bytes in ((2, 0), (1, estimate.host_bytes)):
        with pytest.raises(ModelLoadError, match="out of memory"):
            estimate_memory(
                make_settings(model_directory, num_replicas=num_replicas, **cache_settings), reserved_host_bytes
            )
