"""Qwen3.5 with its KV blocks and recurrent states in one buffer."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.load_plan import estimate_memory, plan_model_load
from serve_app.cli.check import _format_estimate
from tests.engine.fake import EngineHarness
from tests.worker.families import save_family
from tests.worker.runner_utils import compute_transformers_logits, make_random_sequences, make_runner, make_settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYER_TYPES = ["linear_attention", "full_attention"]


def get_frame_bytes(model_directory, backend_class, **settings):
    model = plan_model_load(make_settings(model_directory, **settings), backend_class=backend_class).model
    layout = model.get_kv_cache_layout()
    return layout.get_blocks_per_state(model.backend) * layout.block_bytes[0]


def get_buffer(runner):
    conv_states, _ = runner.model.layers[0].attention.states
    return conv_states.new_empty(0, dtype=torch.uint8).set_(conv_states.untyped_storage())


def assert_outputs_match_transformers(harness, model, prompts, max_tokens):
    request_ids = [harness.add_request(prompt, max_tokens=max_tokens) for prompt in prompts]
    harness.run_until_finished()
    for request_id, prompt in zip(request_ids, prompts, strict=True):
        output = harness.outputs[request_id, 0].token_ids
        assert len(output) == max_tokens
        assert compute_transformers_logits(model, [prompt + output])[len(prompt) - 1 : -1].argmax(1).tolist() == output


def test_shared_buffer_output_matches_transformers_under_memory_pressure(tmp_path):
    model = save_family(tmp_path, "qwen3.5")
    runner = make_runner(tmp_path, kv_cache_memory_bytes=6 * get_frame_bytes(tmp_path, ReferenceBackend))
    get_buffer(runner).fill_(0xFF)  # NaN in every float type
    harness = EngineHarness(runner)
    frame_len = runner.capacity.blocks_per_state * runner.capacity.block_size
    assert_outputs_match_transformers(harness, model, make_random_sequences(*range(frame_len - 8, frame_len - 4)), 12)
    assert harness.stats.num_preemptions
    [long_prompt] = make_random_sequences(3 * frame_len + 8)
    for _ in range(2):
        assert_outputs_match_transformers(harness, model, [long_prompt], 4)
    assert harness.stats.num_cached_tokens


def test_shared_buffer_output_matches_transformers_on_cuda_backend(tmp_path, triton_interpreter):
    model = save_family(tmp_path, "qwen3.5", num_hidden_layers=2, layer_types=LAYER_TYPES)
    cache_bytes = 4 * get_frame_bytes(tmp_path, CudaBackend, device=DEVICE)
    runner = make_runner(tmp_path, CudaBackend, device=DEVICE, kv_cache_memory_bytes=cache_bytes)
    get_buffer(runner).fill_(0xFF)  # NaN in every float type
    assert_outputs_match_transformers(EngineHarness(runner), model, make_random_sequences(3, 4, 5), 2)


@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("backend_class", [ReferenceBackend, CudaBackend])
def test_shared_buffer_gives_layers_disjoint_aligned_views(tmp_path, backend_class, cache_dtype):
    save_family(tmp_path, "qwen3.5", num_hidden_layers=4, layer_types=2 * LAYER_TYPES)
    settings = make_settings(tmp_path, kv_cache_dtype=cache_dtype, kv_cache_memory_bytes=2**20)
    plan = plan_model_load(settings, backend_class=backend_class)
    plan.model.load_weights(plan.loader)
    plan.model.allocate_kv_cache(plan.memory_planner.determine_kv_cache_config(2**30))
    layers = [layer.attention for layer in plan.model.layers]
    states = tree_leaves([layer.states for layer in layers[::2]])
    blocks = [tensor for tensor in tree_leaves([layer.cache for layer in layers[1::2]]) if tensor is not None]
    for tensors in (states, blocks):
        for index, tensor in enumerate(tensors):
            assert tensor[0].is_contiguous()
            assert tensor.stride(0) % 16 == tensor.data_ptr() % 16 == 0
            tensor.fill_(index)
        assert all((tensor == index).all() for index, tensor in enumerate(tensors))
    blocks_per_state = len(blocks[0]) // len(states[0])
    assert states[0][3].data_ptr() == blocks[0][3 * blocks_per_state].data_ptr()


def test_memory_planner_gives_one_context_all_but_two_frames(tmp_path, monkeypatch):
    monkeypatch.setattr("actors.worker.load_plan.resolve_name", lambda name: ReferenceBackend)
    save_family(tmp_path, "qwen3.5")
    frame_bytes = get_frame_bytes(tmp_path, ReferenceBackend)
    estimate = estimate_memory(make_settings(tmp_path, kv_cache_memory_bytes=6 * frame_bytes - 1))
    assert estimate.kv_cache_bytes == 5 * frame_bytes
    assert estimate.kv_cache_tokens == 5 * estimate.tokens_per_state
    assert estimate.max_model_len == 3 * estimate.tokens_per_state
    assert f"recurrent state takes {estimate.tokens_per_state} of" in _format_estimate(estimate, tp_size=1)
