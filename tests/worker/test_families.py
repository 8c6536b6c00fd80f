"""MoE, recurrent layers, attention sinks and hybrid attention, against transformers and through the engine."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from actors.engine.spec_decode.acceptance import Draft
from actors.errors import ModelLoadError
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.loading.safetensors_reader import CheckpointReader, TensorMetadata
from actors.worker.models.config_cache import read_config
from actors.worker.models.registry import create_model
from actors.worker.quantization.quantized_weight import QuantizedWeight
from tests.engine.fake import EngineHarness
from tests.worker.checkpoints import edit_config, edit_tensors
from tests.worker.families import (
    FAMILIES,
    HYBRID_ATTENTION,
    VARIANTS,
    VISION_CONFIGS,
    save_family,
    save_multimodal,
    save_mxfp4,
    save_quantized_family,
)
from tests.worker.ranks import FAMILY_SEQUENCES as SEQUENCES
from tests.worker.runner_utils import (
    assert_matches_transformers,
    compute_all_logits,
    compute_relative_error,
    compute_transformers_logits,
    make_random_sequences,
    make_runner,
    make_settings,
)

SHORT_SEQUENCES = make_random_sequences(45, 19)


# The default suite runs these on two ranks and quantized, and tests their kernels in test_ops.py.
SLOW_FAMILIES = ("gemma 4 e2b", "glm-4.5", "minimax-m2", "ministral 3")
FAMILY_PARAMS = [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_FAMILIES else []) for name in FAMILIES]


@pytest.fixture(scope="module", params=FAMILY_PARAMS)
def family(request, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    return model_directory, save_family(model_directory, request.param)


def assert_logits_match(model_directory, model, sequences=SHORT_SEQUENCES, backend_class=ReferenceBackend):
    assert_matches_transformers(make_runner(model_directory, backend_class), model, sequences, atol=2e-4)


@pytest.mark.parametrize("backend_class", [ReferenceBackend, None], ids=["reference", "cpu"])
def test_family_logits_match_transformers(family, backend_class):
    assert_logits_match(*family, SEQUENCES, backend_class)


@pytest.mark.slow
def test_family_logits_match_transformers_on_cuda_backend(family, triton_interpreter):
    model_directory, model = family
    if torch.cuda.is_available():
        device = "cuda"
        sequences = SEQUENCES
        chunk_sizes = (23, 17, 3)
    else:  # Triton's interpreter is slow
        device = "cpu"
        sequences = make_random_sequences(15)
        chunk_sizes = (14,)
    runner = make_runner(model_directory, CudaBackend, device=device, kv_cache_memory_bytes=2**23)
    actual = compute_all_logits(runner, sequences, chunk_sizes)
    torch.testing.assert_close(actual, compute_transformers_logits(model, sequences), atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_family_variant_logits_match_transformers(tmp_path, variant):
    assert_logits_match(tmp_path, save_family(tmp_path, variant))


@pytest.mark.parametrize("name", VISION_CONFIGS)
def test_multimodal_checkpoint_loads_as_text_model(tmp_path, name):
    assert_logits_match(tmp_path, save_multimodal(tmp_path, name))


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5 moe"])
def test_moe_loads_experts_stacked_in_one_tensor(tmp_path, name):
    model = save_family(tmp_path / "separate", name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_logits_match(tmp_path, model)


@pytest.mark.parametrize("format_name", ["fp8 by block", "gptq", "awq", "modelopt mixed"])
def test_quantized_hybrid_moe_matches_dequantized_model(tmp_path, format_name):
    assert_logits_match(tmp_path, save_quantized_family(tmp_path, format_name))


def test_moe_rejects_act_order_experts(tmp_path):
    save_quantized_family(tmp_path, "gptq in act order")
    with pytest.raises(ModelLoadError, match="experts are in act order"):
        make_runner(tmp_path)


def load_schemes(model_directory, **settings):
    """Return the quantization schemes of an expert, o_proj and the router."""
    layer = make_runner(model_directory, **settings).model.layers[0]
    gate_up_projs, _ = layer.mlp.experts
    weights = (gate_up_projs[0].weight, layer.attention.o_proj.weight, layer.mlp.router.weight)
    return [weight.scheme if isinstance(weight, QuantizedWeight) else None for weight in weights]


def test_mxfp4_experts_stay_quantized_and_other_layers_follow_setting(tmp_path):
    assert_logits_match(tmp_path, save_mxfp4(tmp_path))
    assert load_schemes(tmp_path) == ["mxfp4", None, None]
    assert load_schemes(tmp_path, load_format="dummy") == ["mxfp4", None, None]
    assert load_schemes(tmp_path, quantization="int8") == ["mxfp4", "int8", None]


@pytest.mark.parametrize("name", FAMILIES)
def test_quantization_at_load_bounds_family_logit_error(tmp_path, name):
    """Every token is routed to all experts, because a routing change due to rounding would dominate the error."""
    _, config_fields = FAMILIES[name]
    overrides = {key: 2 for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config_fields}
    model = save_family(tmp_path, name, **overrides)
    actual = compute_all_logits(
        make_runner(tmp_path, None, quantization="int8", kv_cache_dtype="int8"), SHORT_SEQUENCES
    )
    # Random recurrent layers are sensitive: transformers has an error of 0.07 with the same quantized weights.
    max_error = 0.15 if "qwen3.5" in name else 0.08
    assert 0 < compute_relative_error(actual, compute_transformers_logits(model, SHORT_SEQUENCES)) < max_error


def test_greedy_output_is_invariant_to_caching_chunking_preemption_and_speculation(family, monkeypatch):
    model_directory, model = family
    prompts = make_random_sequences(37, 41, 29)
    runner = make_runner(model_directory, None)
    capacity = runner.capacity

    def create_harness(speculation=False, **limits):
        runner.capacity = replace(capacity, **limits)
        return EngineHarness(runner, speculation=speculation)

    def generate_outputs(harness):
        request_ids = [harness.add_request(prompt, max_tokens=50) for prompt in prompts]
        harness.run_until_finished()
        return [harness.outputs[request_id, 0].token_ids for request_id in request_ids]

    harness = create_harness()
    expected_outputs = generate_outputs(harness)
    for prompt, output in zip(prompts, expected_outputs, strict=True):
        logits = compute_transformers_logits(model, [prompt + output])
        assert logits[len(prompt) - 1 : -1].argmax(1).tolist() == output
    assert generate_outputs(harness) == expected_outputs
    assert harness.stats.num_cached_tokens >= 64
    assert generate_outputs(create_harness(max_num_batched_tokens=7)) == expected_outputs
    harness = create_harness(num_blocks=192 // capacity.block_size)
    assert generate_outputs(harness) == expected_outputs
    assert harness.stats.num_preemptions

    def propose_partly_correct_draft(sequence, token_ids, threshold, in_flight_draft):
        num_tokens = len(token_ids)
        remaining_token_ids = expected_outputs[sequence.request_id - 1][num_tokens - sequence.num_prompt_tokens : -1]
        draft_token_ids = [*remaining_token_ids[: num_tokens % 3], 7, 7]
        return Draft(draft_token_ids, [1.0] * len(draft_token_ids), benefit=1.0)

    monkeypatch.setattr("actors.engine.spec_decode.draft_scheduler.propose_host_draft", propose_partly_correct_draft)
    harness = create_harness(speculation=True)
    assert generate_outputs(harness) == expected_outputs
    assert 0 < harness.stats.num_accepted_tokens < harness.stats.num_draft_tokens


@pytest.mark.parametrize(
    ("name", "field_name", "value"),
    [
        ("gemma 3", "attn_logit_softcapping", 50.0),
        ("gemma 3", "use_bidirectional_attention", True),
        ("gpt-oss", "swiglu_limit", 5.0),
        ("qwen3.5", "attn_output_gate", False),
    ],
)
def test_load_error_names_unimplemented_config_field(tmp_path, name, field_name, value):
    model_type, config_fields = (FAMILIES | VARIANTS)[name]
    AutoConfig.for_model(model_type, **config_fields).save_pretrained(tmp_path)
    edit_config(tmp_path, **{field_name: value})
    with pytest.raises(ModelLoadError, match=f"{field_name} {value} is not implemented; the supported values are"):
        make_runner(tmp_path)


@pytest.mark.parametrize(
    ("name", "unused_tensor"),
    [("glm-4.5", "model.layers.2.eh_proj.weight"), ("gemma 4 e2b", "model.layers.4.self_attn.k_proj.weight")],
)
def test_load_skips_unused_tensors_of_published_checkpoints(tmp_path, name, unused_tensor):
    model = save_family(tmp_path, name)
    edit_tensors(tmp_path, lambda tensors: tensors.update({unused_tensor: torch.ones(2, 2)}))
    assert_logits_match(tmp_path, model)


def test_shared_kv_layers_take_no_cache_memory(tmp_path):
    save_family(tmp_path / "shared", "gemma 4 e4b")
    save_family(tmp_path / "owners", "gemma 4 e4b", **HYBRID_ATTENTION, num_kv_shared_layers=0)
    shared, owners = (make_runner(tmp_path / name).model.get_kv_cache_layout() for name in ("shared", "owners"))
    assert shared == owners


def test_shared_kv_layers_require_source_of_their_type(tmp_path):
    save_family(tmp_path, "gemma 4 e4b")
    with pytest.raises(ModelLoadError, match="num_kv_shared_layers leaves no full_attention layer"):
        make_runner(tmp_path, hf_overrides={"num_kv_shared_layers": 3})


def test_moe_rejects_groups_that_do_not_divide_experts(tmp_path):
    save_family(tmp_path, "glm-4.5", n_group=4)
    with pytest.raises(ModelLoadError, match="n_group=4"):
        make_runner(tmp_path)


def test_moe_rejects_top_k_above_num_experts(tmp_path):
    save_family(tmp_path, "mixtral", num_experts_per_tok=5)
    with pytest.raises(ModelLoadError, match="5 of 4 experts"):
        make_runner(tmp_path)


def test_kv_cache_fits_budget_and_window_pool_is_independent_of_context(family):
    model_directory, _ = family

    def check_capacity(budget_bytes, **settings):
        runner = make_runner(model_directory, kv_cache_memory_bytes=budget_bytes, max_num_batched_tokens=32, **settings)
        capacity = runner.capacity
        layout = runner.model.get_kv_cache_layout()
        block_counts = [capacity.num_blocks, *(num_blocks for _, num_blocks in capacity.sliding_window_groups)]
        used_bytes = np.dot(block_counts, layout.block_bytes)
        if not capacity.blocks_per_state:
            used_bytes += capacity.num_state_slots * layout.state_bytes
        assert 0.9 * budget_bytes < used_bytes <= budget_bytes
        assert capacity.max_model_len <= capacity.num_blocks * capacity.block_size
        assert capacity.num_state_slots >= 2 or not layout.state_bytes
        assert min(block_counts) >= 5
        return capacity

    assert check_capacity(2**17).max_model_len < 512
    assert check_capacity(2**23).max_model_len == 512
    assert (
        check_capacity(2**23, max_model_len=128).sliding_window_groups
        == check_capacity(2**23, max_model_len=512).sliding_window_groups
    )


def test_memory_planner_keeps_cpu_sequence_slots_with_long_context(tmp_path, monkeypatch):
    save_family(tmp_path, "qwen3.5 moe")
    edit_config(tmp_path, max_position_embeddings=2**15)
    monkeypatch.setattr("actors.worker.memory_planner.CPU_KV_CACHE_BYTES", 1)
    assert make_runner(tmp_path, max_model_len=2**15).capacity.num_state_slots > 8


class MetaCheckpointReader(CheckpointReader):
    """Provides the tensors of a transformers model on the meta device, and counts the parameters that are read."""

    def __init__(self, model):
        self.device = torch.device("meta")
        self.metadata = {}
        for name, tensor in model.state_dict().items():
            if name != "lm_head.weight" or not model.config.tie_word_embeddings:
                self._register_tensor(TensorMetadata(Path(), name, list(tensor.shape)))
        self.unused_names = set(self.metadata)
        self.param_counts = {}

    def _load_tensor(self, metadata, shards):
        if metadata.name.endswith("layer_scalar"):  # not a parameter
            return torch.ones(1)
        shape = [len(shard) for shard in shards]
        is_pad_row = "embed_tokens_per_layer" in metadata.name and shape[0] == 1  # read again for placeholder tokens
        if not is_pad_row:
            self.param_counts[metadata.name, metadata.expert_index, shards] = math.prod(shape)
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def concat_meta_weights(weights, dtype):
    """Replaces `concat_weights`, because torch.cat is slow on the meta device."""
    return torch.empty(sum(map(len, weights)), weights[0].shape[1], device="meta")


PUBLISHED_MODELS = [
    "gemma-4-26b-a4b",
    "gemma-4-e4b",
    "gpt-oss-20b",
    "llama-3.1-8b-instruct",
    "mistral-nemo-instruct-2407",
    "qwen2.5-7b-instruct",
    "qwen3-30b-a3b",
    "qwen3-8b",
    "qwen3-8b-fp8",
    "qwen3-coder-480b",
    "qwen3.5-27b",
    "qwen3.6-35b-a3b-nvfp4",
]


@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_published_config_loads_all_transformers_parameters(shared_data_directory, name, monkeypatch):
    monkeypatch.setattr("actors.worker.loading.weight_loader.concat_weights", concat_meta_weights)
    model_directory = shared_data_directory / "models" / name
    config = replace(read_config(model_directory), quantization_config={})
    with torch.device("meta"):
        hf_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_directory).get_text_config())
    model = create_model(config, ReferenceBackend(torch.device("meta"), torch.bfloat16), tp_size=1)
    loader = model.create_loader(make_settings(model_directory, load_format="dummy"), rank=0)
    loader.reader = MetaCheckpointReader(hf_model)
    model.load_weights(loader)
    assert sum(loader.reader.param_counts.values()) == hf_model.num_parameters()
    assert model.estimate_weight_bytes(loader.policy) == pytest.approx(2 * hf_model.num_parameters(), rel=0.003)


def test_published_mixed_precision_config_gives_each_layer_its_scheme(shared_data_directory):
    model_directory = shared_data_directory / "models" / "qwen3.6-35b-a3b-nvfp4"
    model = create_model(read_config(model_directory), ReferenceBackend(torch.device("meta"), torch.bfloat16), 1)
    checkpoint_format = model.create_loader(make_settings(model_directory), rank=0).policy.checkpoint_format
    for name in model.count_layer_params():
        assert checkpoint_format.get_layer_scheme(name) == ("nvfp4" if ".mlp." in name else "fp8"), name
