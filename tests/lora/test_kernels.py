"""Mixed batches on each kernel backend, against PEFT."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from actors.protocol.runner import NO_LORA_SLOT
from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cuda import executor, sampler
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.lora import build_lora_tiles
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.lora.shape_check import check_adapter_shapes
from tests.lora.adapters import compute_expected_logits, compute_mixed_logits, load_adapters, save_adapter
from tests.worker.checkpoints import save_checkpoint
from tests.worker.cuda.test_backend import EmulatedGraphPool
from tests.worker.families import FAMILIES, VARIANTS, save_family, save_multimodal
from tests.worker.quantized import save_quantized
from tests.worker.runner_utils import compute_relative_error, make_random_sequences, make_runner, make_settings

SEQUENCES = make_random_sequences(7, 3, 19, 4, 2)
SLOTS = [2, NO_LORA_SLOT, 0, 1, 2]
CUDA_SETTINGS = {"device": "cuda" if torch.cuda.is_available() else "cpu", "max_model_len": 64}
SLOW_CUDA = pytest.param(CudaBackend, marks=pytest.mark.slow)
SAVE_FUNCTIONS = {
    "unaligned sizes": partial(save_checkpoint, intermediate_size=75, head_dim=12),
    "qwen3.5": partial(save_family, family="qwen3.5"),
    "gemma 4, with keys as values": partial(save_family, family="gemma 4 unified"),
}


def make_lora_runner(model_directory, backend_class, adapter_directories, **settings):
    settings |= {"enable_lora": True, "max_loras": 3, "max_lora_rank": 24, "kv_cache_memory_bytes": 2**22}
    runner = make_runner(
        model_directory, backend_class, **settings, **CUDA_SETTINGS if backend_class is CudaBackend else {}
    )
    load_adapters(runner, adapter_directories)
    return runner


def compute_peft_logits(tiny_llama):
    models = [tiny_llama.model if slot == NO_LORA_SLOT else tiny_llama.peft_models[slot] for slot in SLOTS]
    return compute_expected_logits(models, SEQUENCES)


@pytest.mark.parametrize("backend_class", [ReferenceBackend, CpuBackend, CudaBackend])
def test_mixed_batch_logits_match_peft(tiny_llama, backend_class, triton_interpreter):
    runner = make_lora_runner(tiny_llama.directory, backend_class, tiny_llama.adapter_directories)
    expected = compute_peft_logits(tiny_llama)
    assert compute_relative_error(compute_expected_logits([tiny_llama.model] * 5, SEQUENCES), expected) > 0.1
    torch.testing.assert_close(compute_mixed_logits(runner, SEQUENCES, SLOTS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend_class", [ReferenceBackend, CpuBackend, SLOW_CUDA])
@pytest.mark.parametrize("model_name", SAVE_FUNCTIONS)
def test_fused_and_permuted_layers_match_peft(tmp_path, model_name, backend_class, triton_interpreter):
    model = SAVE_FUNCTIONS[model_name](tmp_path / "base")
    peft_model = save_adapter(model, tmp_path / "adapter", r=8, lora_alpha=16, target_modules="all-linear")
    runner = make_lora_runner(tmp_path / "base", backend_class, [tmp_path / "adapter"])
    expected = compute_expected_logits([peft_model, model], SEQUENCES[:2])
    torch.testing.assert_close(compute_mixed_logits(runner, SEQUENCES[:2], [0, -1]), expected, atol=3e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | VARIANTS)
def test_each_family_matches_peft_with_adapter_on_dense_layers(tmp_path, family):
    model = save_family(tmp_path / "base", family)
    linear_names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    # In a mixture of experts, PEFT takes the name of any MLP layer to include the routed experts.
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    excluded_pattern = r"lm_head|\.mlp\." if has_experts else "lm_head"
    target_pattern = "|".join(name for name in linear_names if not re.search(excluded_pattern, name))
    peft_model = save_adapter(model, tmp_path / "adapter", target_modules=target_pattern)
    check_adapter_shapes(make_settings(tmp_path / "base", lora_modules={"adapter": str(tmp_path / "adapter")}))
    runner = make_lora_runner(tmp_path / "base", CpuBackend, [tmp_path / "adapter"])
    expected = compute_expected_logits([peft_model, model], SEQUENCES[:2])
    torch.testing.assert_close(compute_mixed_logits(runner, SEQUENCES[:2], [0, -1]), expected, atol=3e-4, rtol=0)


def test_multimodal_adapter_applies_to_language_model(tmp_path):
    model = save_multimodal(tmp_path / "base", "gemma 3")
    peft_model = save_adapter(model, tmp_path / "adapter", target_modules=r".*language.*\.(q|down)_proj")
    runner = make_lora_runner(tmp_path / "base", ReferenceBackend, [tmp_path / "adapter"])
    expected = compute_expected_logits([peft_model], SEQUENCES[:1])
    torch.testing.assert_close(compute_mixed_logits(runner, SEQUENCES[:1], [0]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend_class", [ReferenceBackend, CpuBackend, SLOW_CUDA])
@pytest.mark.parametrize("format_name", ["gptq in act order", "fp8 by block"])
def test_quantized_base_matches_peft_on_dequantized_weights(tmp_path, format_name, backend_class, triton_interpreter):
    model = save_quantized(tmp_path / "base", format_name)
    peft_model = save_adapter(model, tmp_path / "adapter", r=8, lora_alpha=32, target_modules="all-linear")
    runner = make_lora_runner(tmp_path / "base", backend_class, [tmp_path / "adapter"])
    expected = compute_expected_logits([peft_model, model], SEQUENCES[:2])
    assert compute_relative_error(compute_expected_logits([model] * 2, SEQUENCES[:2]), expected) > 0.3
    assert compute_relative_error(compute_mixed_logits(runner, SEQUENCES[:2], [0, -1]), expected) < 0.1


def test_cpu_bfloat16_logits_are_close_and_batch_invariant(tiny_llama):
    runner = make_lora_runner(tiny_llama.directory, CpuBackend, tiny_llama.adapter_directories, dtype="bfloat16")
    logits = compute_mixed_logits(runner, SEQUENCES, SLOTS)
    assert compute_relative_error(logits, compute_peft_logits(tiny_llama)) < 0.03
    for index, slot in enumerate(SLOTS):
        slots = None if slot == NO_LORA_SLOT else [slot]
        assert torch.equal(compute_mixed_logits(runner, [SEQUENCES[index]], slots)[0], logits[index])


def test_cpu_batch_without_adapters_runs_same_kernels(tiny_llama):
    runners = [make_runner(tiny_llama.directory, CpuBackend, enable_lora=is_enabled) for is_enabled in (False, True)]
    plain_addresses, lora_addresses = (runner.executor.step_recording.final_calls[:, 0] for runner in runners)
    assert lora_addresses.tolist() == plain_addresses.tolist()


@pytest.mark.parametrize("backend_class", [CpuBackend, SLOW_CUDA])
def test_slot_keeps_nothing_of_previous_adapter(tiny_llama, backend_class, triton_interpreter):
    runner = make_lora_runner(tiny_llama.directory, backend_class, tiny_llama.adapter_directories[2:])
    load_adapters(runner, tiny_llama.adapter_directories[1:2])
    expected = compute_expected_logits(tiny_llama.peft_models[1:2], SEQUENCES[:1])
    torch.testing.assert_close(compute_mixed_logits(runner, SEQUENCES[:1], [0]), expected, atol=1e-4, rtol=0)


def test_cuda_graph_shapes_cover_batches_with_and_without_adapters(tiny_llama):
    plain_shapes, lora_shapes = (
        make_runner(
            tiny_llama.directory, CudaBackend, enable_lora=is_enabled, **CUDA_SETTINGS
        ).executor.list_graph_shapes()
        for is_enabled in (False, True)
    )
    assert set(lora_shapes) == {*plain_shapes, *(shape._replace(has_lora=True) for shape in plain_shapes)}


@pytest.mark.slow
def test_cuda_graphs_serve_adapters_loaded_after_capture(tiny_llama, triton_interpreter, monkeypatch):
    """Without a GPU, a replay is emulated: the model runs with the metadata views that it had at capture."""
    runner = make_lora_runner(tiny_llama.directory, CudaBackend, [], max_num_batched_tokens=48)
    if not torch.cuda.is_available():
        compute_mixed_logits(runner, SEQUENCES[-1:], None)
        for module in (executor, sampler):
            monkeypatch.setattr(module, "GraphPool", lambda: EmulatedGraphPool(runner.executor))
        monkeypatch.setattr(runner.executor, "_logits_sizes", [1, 4, 8])
        monkeypatch.setattr(runner.executor, "limits", replace(runner.executor.limits, max_num_samples=8))
        runner.executor._capture_graphs()
    assert sorted(runner.executor.forward_graphs) == runner.executor.list_graph_shapes()
    load_adapters(runner, tiny_llama.adapter_directories)
    logits = compute_mixed_logits(runner, SEQUENCES, SLOTS)
    torch.testing.assert_close(logits, compute_peft_logits(tiny_llama), atol=1e-4, rtol=0)
    expected = compute_expected_logits([tiny_llama.model] * 2, SEQUENCES[:2])
    torch.testing.assert_close(compute_mixed_logits(runner, SEQUENCES[:2], None), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(20))
def test_build_lora_tiles_assigns_each_token_once_to_its_slot(seed):
    rng = np.random.default_rng(seed)
    query_lens = rng.choice([1, 1, 3, 16, 40], size=rng.integers(1, 12))
    batch = make_dummy_batch(query_lens.tolist(), block_size=16)
    batch.lora_slots = rng.integers(-1, 4, size=len(query_lens), dtype=np.int32)
    tiles = build_lora_tiles(batch, tile_size=4)
    assignments = sorted((row, slot) for slot, *rows in tiles.tolist() for row in rows if row >= 0)
    assert assignments == list(enumerate(batch.lora_slots.repeat(query_lens).tolist()))
    assert len(tiles) <= query_lens.sum() // 4 + len(set(batch.lora_slots.tolist()))
