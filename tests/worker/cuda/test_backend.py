"""Behavior that only the CUDA backend has: padded batches, tokens that stay on the device, and CUDA graphs."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from actors.worker.kernels.cuda import executor, sampler, sdpa
from actors.worker.kernels.cuda.activations import CudaActivations, materialize
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.linear import LibraryGemm
from actors.worker.quantization.quantized_weight import QuantizedWeight
from tests.worker.checkpoints import save_checkpoint
from tests.worker.cuda.kernel_choice import select_configs, select_library_configs
from tests.worker.families import FAMILIES, save_family, save_mxfp4
from tests.worker.quantized import save_quantized
from tests.worker.ranks import SEQUENCES, compute_logits, run_on_ranks
from tests.worker.runner_utils import (
    compute_all_logits,
    compute_relative_error,
    compute_transformers_logits,
    make_batch,
    make_random_sequences,
    make_runner,
    make_runner_batch,
    make_sampling_metadata,
    to_int32_array,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL_CACHE = {"kv_cache_memory_bytes": 2**26}
CHUNK_SIZES = (1100, 200, 33, 3)


@pytest.mark.parametrize(("device", "expected_index"), [("cuda", 3), ("cuda:0", 0)])
def test_cuda_backend_resolves_device_index(monkeypatch, device, expected_index):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(DeviceProperties, "from_device", lambda device: DeviceProperties(device))
    assert CudaBackend(torch.device(device), torch.float16).device == torch.device("cuda", expected_index)


def test_placeholders_resolve_to_previous_sampled_tokens(tmp_path, triton_interpreter):
    save_checkpoint(tmp_path, num_hidden_layers=1)

    def generate(runner):
        runner.forward(make_batch([([5, 6], 0), ([7], 0)], [[0], [1]]))
        first = runner.sample(make_sampling_metadata(2, temperature=1))
        tokens = [-1, -2] if runner.capacity.supports_overlap else first().token_ids
        runner.forward(make_batch([([tokens[1]], 1), ([tokens[0]], 2)], [[1], [0]]))
        second = runner.sample(make_sampling_metadata(2, temperature=1, logprob_sample_indices=to_int32_array([0, 1])))
        runner.forward(replace(make_batch([([1], 0)], [[2]]), logits_indices=to_int32_array([])))
        assert len(runner.sample(make_sampling_metadata(0))().token_ids) == 0
        return [*first().token_ids, *second().token_ids, *second().logprobs.token_logprobs]

    actual = generate(make_runner(tmp_path, CudaBackend, device=DEVICE, **SMALL_CACHE))
    np.testing.assert_allclose(actual, generate(make_runner(tmp_path)), atol=1e-4)


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_attention_ignores_stale_nans_in_kv_cache(tmp_path, triton_interpreter, cache):
    save_checkpoint(tmp_path, num_hidden_layers=1)
    runner = make_runner(tmp_path, CudaBackend, device=DEVICE, kv_cache_dtype=cache, **SMALL_CACHE)
    for tensor in runner.model.layers[0].attention.cache:
        if tensor is not None and tensor.is_floating_point():
            tensor.fill_(torch.nan)
    assert compute_all_logits(runner, make_random_sequences(4), [3]).isfinite().all()


def test_padding_rows_do_not_write_cache_or_state(tmp_path, triton_interpreter, monkeypatch):
    """Padding is zeros, which refer to block 0 and state 0."""
    monkeypatch.setattr(CudaBackend, "supports_strided_caches", False)  # so that each tensor has its own memory
    save_family(tmp_path, "qwen3.5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    runner = make_runner(tmp_path, CudaBackend, device=DEVICE, kv_cache_memory_bytes=2**22)
    recurrent, full = (layer.attention for layer in runner.model.layers)
    caches = [tensor.fill_(7) for tensor in (*recurrent.states, *full.cache[:2])]
    runner.forward(make_runner_batch(runner, [([5, 6, 7], 0)], [[1]], [1]))
    assert [(tensor != 7).flatten(1).any(1).nonzero().tolist() for tensor in caches] == [[[1]]] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 0.03),
        ({"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.15),
        ({"quantization": "fp8", "dtype": "float16"}, 0.15),
        ({"quantization": "int8", "kv_cache_dtype": "int8"}, 0.06),
        ({"quantization": "int4"}, 0.06),
        ({"quantization": "int4", "dtype": "float16"}, 0.06),
    ],
    ids=str,
)
def test_cuda_graphs_match_reference(tmp_path, settings, tolerance):
    save_checkpoint(
        tmp_path, "qwen3", hidden_size=2048, intermediate_size=2304, head_dim=128, max_position_embeddings=2048
    )
    settings = SMALL_CACHE | {"dtype": "bfloat16", "max_num_batched_tokens": 2048} | settings
    runner = make_runner(tmp_path, CudaBackend, device="cuda", **settings)
    reference = make_runner(tmp_path, **settings)
    assert sorted(runner.executor.forward_graphs) == runner.executor.list_graph_shapes()
    sequences = make_random_sequences(1340, 600, 70)
    actual = compute_all_logits(runner, sequences, CHUNK_SIZES)
    assert compute_relative_error(actual, compute_all_logits(reference, sequences, CHUNK_SIZES)) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8 by block", "compressed W8A8", "compressed W4A16 with zeros", "awq", "gptq"])
def test_quantized_checkpoint_matches_transformers(tmp_path, format):
    model = save_quantized(tmp_path, format)
    sequences = make_random_sequences(90, 40)
    runner = make_runner(tmp_path, CudaBackend, device="cuda", dtype="float16", **SMALL_CACHE)
    actual = compute_all_logits(runner, sequences, (70, 3))
    tolerance = 0.15 if "fp8" in format else 0.06
    assert compute_relative_error(actual, compute_transformers_logits(model, sequences)) < tolerance


PUBLISHED_HEADS = {
    "qwen3.5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gemma 3": {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 1024},
    "gemma 4 moe": {"head_dim": 256, "global_head_dim": 512, "sliding_window": 1024},
    "gpt-oss": {"head_dim": 64, "sliding_window": 128},
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_model_family_matches_reference(tmp_path, family):
    """Rounding may change a token's experts, which moves its logits far. So this checks the median of each chunk."""
    sizes = PUBLISHED_HEADS.get(family, {}) | {"hidden_size": 256, "max_position_embeddings": 2048}
    if family == "gpt-oss":
        save_mxfp4(tmp_path, **sizes)
    else:
        save_family(tmp_path, family, **sizes)
    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 2**28}
    runner = make_runner(tmp_path, CudaBackend, device="cuda", **settings)
    reference = make_runner(tmp_path, **settings)
    assert sorted(runner.executor.forward_graphs) == runner.executor.list_graph_shapes()
    sequences = make_random_sequences(1360, 600, 70)
    actual = compute_all_logits(runner, sequences, CHUNK_SIZES)
    expected = compute_all_logits(reference, sequences, CHUNK_SIZES)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.isfinite().all()
    assert all(rows.median() < 0.1 for rows in errors.split([1024, 76, 200, 36, 24, 600, 70]))


@pytest.mark.gpu
def test_forward_and_sample_do_not_synchronize(tmp_path):
    save_checkpoint(tmp_path)
    runner = make_runner(tmp_path, CudaBackend, device="cuda", gpu_memory_utilization=0.3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        runner.forward(make_batch([([5, 6], 0)], [[0]]))
        wait = runner.sample(
            make_sampling_metadata(1, temperature=1, top_k=3, top_p=0.9, logprob_sample_indices=to_int32_array([0]))
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert wait().logprobs.token_logprobs[0] < 0


@pytest.mark.gpu
def test_tensor_parallel_ranks_share_one_gpu(tmp_path):
    save_checkpoint(tmp_path)
    job = compute_logits, tmp_path, {"backend_class": CudaBackend, "device": "cuda", **SMALL_CACHE}
    actual = run_on_ranks(2, tmp_path, {"job": job})["job"]
    assert compute_relative_error(actual, compute_all_logits(make_runner(tmp_path), SEQUENCES)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_cudnn_prefill_over_cached_blocks_matches_triton(tmp_path, monkeypatch, cache_dtype):
    save_checkpoint(tmp_path, "qwen3", head_dim=128, max_position_embeddings=16384)
    settings = {"dtype": "bfloat16", "kv_cache_dtype": cache_dtype, "max_num_batched_tokens": 4096}
    runner = make_runner(tmp_path, CudaBackend, device="cuda", kv_cache_memory_bytes=2**28, **settings)
    sequences = make_random_sequences(14000)
    chunk_sizes = (4000, 3900, 4096, 2004)
    expected = compute_all_logits(runner, sequences, chunk_sizes)
    attend = Mock(wraps=sdpa.call_cudnn_attention)
    monkeypatch.setattr(sdpa, "call_cudnn_attention", attend)
    select_library_configs(monkeypatch)
    actual = compute_all_logits(runner, sequences, chunk_sizes)
    assert attend.call_count >= 10
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [0, 20, 200])
def test_sampler_graph_matches_eager_sampling(tmp_path, top_k):
    save_checkpoint(tmp_path)
    runner = make_runner(tmp_path, CudaBackend, device="cuda", **SMALL_CACHE)
    runner.forward(make_batch([([token_id], 0) for token_id in range(5)], [[block] for block in range(5)]))
    bitmasks = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 10), dtype=np.int32)
    metadata = make_sampling_metadata(
        5, temperature=1, top_k=top_k, top_p=0.9, grammar_bitmask=bitmasks, bitmask_indices=[1, -1, 0, 0, -1]
    )
    expected = runner.backend.sample(runner.get_logits().clone(), metadata).tolist()
    assert runner.sample(metadata)().token_ids.tolist() == expected


class EmulatedGraphPool:
    """Replays a function with the metadata views that it had at capture, as a graph keeps their addresses."""

    def __init__(self, executor):
        self._executor = executor

    def capture_graph(self, function):
        captured_context = self._executor._context

        def replay():
            current_context = self._executor._context
            self._executor._context = captured_context
            function()
            self._executor._context = current_context

        return SimpleNamespace(replay=replay)


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests replay real graphs")
def test_graph_replay_reads_each_batch_through_captured_addresses(tmp_path, triton_interpreter, monkeypatch):
    save_checkpoint(tmp_path, num_hidden_layers=1)
    runner = make_runner(tmp_path, CudaBackend, max_num_batched_tokens=48, **SMALL_CACHE)
    runner.forward(make_batch([([1], 0)], [[0]]))
    for module in (executor, sampler):
        monkeypatch.setattr(module, "GraphPool", lambda: EmulatedGraphPool(runner.executor))
    monkeypatch.setattr(runner.executor, "_logits_sizes", [1, 4, 8])
    monkeypatch.setattr(runner.executor, "limits", replace(runner.executor.limits, max_num_samples=8))
    runner.executor._capture_graphs()
    reference = make_runner(tmp_path)
    steps = [[([5] * 37, 0), ([6, 7], 0), ([8], 0)], [([9], 37), ([3], 2), ([4], 1)], [([2], 38)]]
    for queries in steps:
        batch = make_batch(queries, [[0], [1], [2]][: len(queries)])
        metadata = make_sampling_metadata(len(queries), temperature=1, top_k=len(queries) - 1, top_p=0.9)
        runner.forward(batch)
        reference.forward(
            replace(batch, block_tables=np.arange(12, dtype=np.int32).reshape(1, 3, 4)[:, : len(queries)])
        )
        torch.testing.assert_close(runner.get_logits(), reference.get_logits(), atol=1e-4, rtol=0)
        assert runner.get_logits().data_ptr() == runner.executor._logits_buffer.data_ptr()
        assert runner.sample(metadata)().token_ids.tolist() == reference.sample(metadata)().token_ids.tolist()


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, 0.01), ("fp8", 0.15), ("int4", 0.02)])
@pytest.mark.parametrize("choice", ["split_k", "library"])
def test_norm_and_rope_finish_deferred_gemm_outputs(
    tmp_path, triton_interpreter, monkeypatch, choice, quantization, tolerance
):
    def choose(configs):
        if choice == "split_k":
            return max(configs, key=lambda config: getattr(config, "split_k", 0))
        return configs[-1]

    select_configs(monkeypatch, choose)
    save_checkpoint(tmp_path, "qwen2", hidden_size=512, intermediate_size=512, num_hidden_layers=1)
    settings = {"dtype": "float16", "quantization": quantization, **SMALL_CACHE}
    sequences = make_random_sequences(3)
    actual = compute_all_logits(make_runner(tmp_path, CudaBackend, device=DEVICE, **settings), sequences, [3])
    expected = compute_all_logits(make_runner(tmp_path, **settings), sequences, [3])
    assert compute_relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("config_index", [0, -1], ids=["triton", "library"])
def test_cuda_router_logits_resolve_bfloat16_ties(triton_interpreter, monkeypatch, config_index):
    select_configs(monkeypatch, lambda configs: configs[config_index])
    backend = CudaBackend(torch.device(DEVICE), torch.bfloat16)
    weight = torch.zeros(2, 64, dtype=torch.bfloat16, device=DEVICE)
    weight[:, 0] = 4
    weight[1, 1] = 2**-10
    x = CudaActivations.from_tensor(weight.new_ones(1, 64))
    logits = backend.compute_router_logits(x, backend.pack_linear(weight))
    assert materialize(backend.properties, logits).tolist() == [[4, 4 + 2**-10]]


def test_cuda_block_scaled_fp8_linear_accepts_unpadded_rows(triton_interpreter, monkeypatch):
    """cuBLAS needs a multiple of 4 rows, even if the autotuner chose it for the padded size."""
    select_configs(monkeypatch, lambda configs: LibraryGemm.SCALED_MM)
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")))
    backend = CudaBackend(torch.device(DEVICE), torch.bfloat16)
    qweight = torch.ones(64, 256, device=DEVICE).to(torch.float8_e4m3fn)
    layer = backend.pack_linear(QuantizedWeight(qweight, torch.ones(64, 2, device=DEVICE)))
    output = backend.run_op(partial(backend.linear, layer=layer), torch.ones(13, 256, device=DEVICE))
    assert output.tolist() == [[256] * 64] * 13
