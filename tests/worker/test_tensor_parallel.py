"""Two tensor-parallel ranks, against transformers and against one rank."""

from collections import defaultdict
from functools import partial

import pytest
import torch

from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.reference import ReferenceBackend
from tests.worker.checkpoints import save_checkpoint
from tests.worker.families import FAMILIES, save_family, save_mxfp4, save_quantized_family
from tests.worker.quantized import save_quantized
from tests.worker.ranks import (
    FAMILY_SEQUENCES,
    PREFIX_LENGTH,
    SEQUENCES,
    GlooBackend,
    SharedMemoryBackend,
    compute_family_logits,
    compute_logits,
    compute_prefix_logits,
    run_on_ranks,
    sample_with_prompt_logprobs,
)
from tests.worker.runner_utils import compute_relative_error, compute_transformers_logits, make_runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LLAMA_VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen2, fewer KV heads than ranks": ("qwen2", {"num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 19}),
}

QUANTIZED_FORMATS = [
    "fp8 by tensor",
    "fp8 by block",
    "compressed W8A8",
    "compressed W4A16 with zeros",
    "awq",
    "gptq",
    "modelopt fp8",
    "modelopt nvfp4",
]
CUDA_SETTINGS = {"backend_class": CudaBackend, "device": DEVICE, "max_model_len": 64, "kv_cache_memory_bytes": 2**20}
OPTIMIZED_BACKEND_CASES = {f"{name} on the CPU": (name, {"backend_class": None}) for name in QUANTIZED_FORMATS} | {
    "awq on CUDA": ("awq", CUDA_SETTINGS),
    "nvfp4 on CUDA": ("modelopt nvfp4", CUDA_SETTINGS),
}
SAVE_FUNCTIONS = {name: partial(save_family, family=name) for name in FAMILIES} | {
    "gemma 4 e4b": partial(save_family, family="gemma 4 e4b"),
    "qwen3.8": partial(save_family, family="qwen3.8"),
    "minimax-m2, fewer KV heads than ranks": partial(save_family, family="minimax-m2", num_key_value_heads=1),
    "mxfp4, with unequal shards": partial(save_mxfp4, intermediate_size=96),
    "experts in gptq": partial(save_quantized_family, format_name="gptq"),
}


@pytest.fixture(scope="module")
def tp2_results(tmp_path_factory):
    """Return (actual, expected) by case name. One process group runs all cases, because starting it is slow."""
    cases = {}
    expected = {}
    directories = defaultdict(lambda: tmp_path_factory.mktemp("model"))

    def add_case(name, function, model_name, expected_result, **settings):
        cases[name] = (function, directories[model_name], settings)
        expected[name] = expected_result

    for name, (model_type, config_fields) in LLAMA_VARIANTS.items():
        model = save_checkpoint(directories[name], model_type, **config_fields)
        add_case(name, compute_logits, name, compute_transformers_logits(model, SEQUENCES))
    add_case("shared memory", compute_logits, "llama", expected["llama"], backend_class=SharedMemoryBackend)
    add_case("gloo", compute_logits, "llama", expected["llama"], backend_class=GlooBackend)
    single_rank_output = sample_with_prompt_logprobs(make_runner(directories["mistral"]))
    add_case("sampling", sample_with_prompt_logprobs, "mistral", single_rank_output)
    for name in [*QUANTIZED_FORMATS, "gptq in act order"]:
        model = save_quantized(directories[name], name)
        add_case(name, compute_logits, name, compute_transformers_logits(model, SEQUENCES))
    for name, (format_name, settings) in OPTIMIZED_BACKEND_CASES.items():
        add_case(name, compute_prefix_logits, format_name, expected[format_name][:PREFIX_LENGTH], **settings)
    single_rank_logits = compute_logits(make_runner(directories["llama"], quantization="int4"))
    add_case("int4 at load", compute_logits, "llama", single_rank_logits, quantization="int4")
    for name, save_model in SAVE_FUNCTIONS.items():
        expected_logits = compute_transformers_logits(save_model(directories[name]), FAMILY_SEQUENCES)
        backend_class = None if name in FAMILIES else ReferenceBackend
        add_case(name, compute_family_logits, name, expected_logits, backend_class=backend_class)
    add_case("cuda", sample_with_prompt_logprobs, "mistral", single_rank_output, **CUDA_SETTINGS)
    actual = run_on_ranks(2, tmp_path_factory.mktemp("ranks"), cases)
    return {name: (actual[name], expected[name]) for name in cases}


@pytest.mark.parametrize("model", [*LLAMA_VARIANTS, "shared memory", "gloo"])
def test_tensor_parallel_llama_logits_match_transformers(tp2_results, model):
    torch.testing.assert_close(*tp2_results[model], atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", SAVE_FUNCTIONS)
def test_tensor_parallel_family_logits_match_transformers(tp2_results, model):
    torch.testing.assert_close(*tp2_results[model], atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", ["sampling", "cuda"])
def test_tensor_parallel_follower_matches_sampling_and_prompt_logprobs(tp2_results, case):
    torch.testing.assert_close(*tp2_results[case], atol=1e-4, rtol=0)


@pytest.mark.parametrize("format_name", [*QUANTIZED_FORMATS, "int4 at load"])
def test_tensor_parallel_quantized_logits_match_when_shards_split_group(tp2_results, format_name):
    torch.testing.assert_close(*tp2_results[format_name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", OPTIMIZED_BACKEND_CASES)
def test_tensor_parallel_optimized_backends_load_quantized_shards(tp2_results, case):
    assert compute_relative_error(*tp2_results[case]) < 0.03  # they quantize activations to 8 bits


def test_tensor_parallel_rejects_act_order_and_lists_valid_sizes(tp2_results):
    error_message, _ = tp2_results["gptq in act order"]
    assert error_message.endswith("these sizes work: 1")
