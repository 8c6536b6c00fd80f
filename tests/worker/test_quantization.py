"""Quantized checkpoint formats, and quantization at load."""

import json

import pytest
import torch
from transformers import AutoConfig

from actors.errors import ModelLoadError
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.load_plan import plan_model_load
from actors.worker.loading.checkpoint_formats import parse_checkpoint_format
from actors.worker.models.config_cache import read_config
from actors.worker.quantization.quantize import quantize
from actors.worker.quantization.quantized_weight import QuantizedWeight, dequantize
from benchmarks import quality
from tests.worker.checkpoints import TINY_CONFIG, edit_config, edit_tensors, save_checkpoint
from tests.worker.quantized import FORMATS, MODEL_SIZES, make_compressed_config, make_modelopt_config, save_quantized
from tests.worker.runner_utils import (
    assert_matches_transformers,
    make_random_sequences,
    make_runner,
    make_settings,
)

SEQUENCES = make_random_sequences(12)
DOWN_PROJ = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def float32_logprobs(smollm_directory, shared_data_directory):
    texts = quality.read_texts(
        shared_data_directory / "prompts" / "spec-bench.jsonl", make_settings(smollm_directory), 512
    )
    return texts, list(
        quality.iter_logprobs(make_runner(smollm_directory, None, dtype="float32", max_model_len=256), texts)
    )


def get_linear_weights(runner):
    layer = runner.model.layers[0]
    linears = (layer.attention.qkv_proj, layer.attention.o_proj, layer.mlp.gate_up_proj, layer.mlp.down_proj)
    return [linear.weight for linear in linears]


def assert_logits_match(runner, model):
    assert_matches_transformers(runner, model, SEQUENCES)


@pytest.mark.parametrize("format_name", FORMATS)
def test_checkpoint_format_stays_quantized_and_matches_dequantized_model(tmp_path, format_name):
    model = save_quantized(tmp_path, format_name)
    runner = make_runner(tmp_path)
    assert all(isinstance(weight, QuantizedWeight) for weight in get_linear_weights(runner))
    assert_logits_match(runner, model)


@pytest.mark.parametrize("format_name", ["fp8 by tensor", "awq", "gptq", "compressed W4A16 with zeros"])
def test_checkpoint_format_keeps_unquantized_layers(tmp_path, format_name):
    model = save_quantized(tmp_path, format_name, unquantized_layers=("k_proj", "down_proj"))
    runner = make_runner(tmp_path)
    assert [isinstance(weight, QuantizedWeight) for weight in get_linear_weights(runner)] == [False, True, True, False]
    assert_logits_match(runner, model)


def test_gptq_v1_gptq_v2_and_awq_decode_to_same_weight(tmp_path):
    weights = []
    for format_name in ("gptq", "gptq v2", "awq"):
        save_quantized(tmp_path / format_name, format_name)
        weights.append(dequantize(make_runner(tmp_path / format_name).model.layers[0].mlp.down_proj.weight))
    assert torch.equal(weights[0], weights[1])
    assert torch.equal(weights[0], weights[2])


def test_gptq_accepts_only_zero_biases_on_layers_without_bias(tmp_path):
    model = save_quantized(tmp_path, "gptq")
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{DOWN_PROJ}.bias": torch.zeros(128)}))
    assert_logits_match(make_runner(tmp_path), model)
    edit_tensors(tmp_path, lambda tensors: tensors[f"{DOWN_PROJ}.bias"].fill_(1))
    with pytest.raises(ModelLoadError, match=f"{DOWN_PROJ}.bias"):
        make_runner(tmp_path)


@pytest.mark.parametrize(
    ("format_name", "tensor"),
    [
        ("fp8 by tensor", "weight_scale"),
        ("awq", "qzeros"),
        ("gptq in act order", "g_idx"),
        ("compressed W4A16 with zeros", "weight_zero_point"),
        ("compressed W4A16 in act order", "weight_g_idx"),
    ],
)
def test_load_error_names_missing_quantization_tensor(tmp_path, format_name, tensor):
    save_quantized(tmp_path, format_name)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{DOWN_PROJ}.{tensor}"))
    with pytest.raises(ModelLoadError, match=f"lacks the tensor {DOWN_PROJ}.{tensor}"):
        make_runner(tmp_path)


def test_load_error_names_scale_of_unquantized_weight(tmp_path):
    save_quantized(tmp_path, "fp8 by tensor", unquantized_layers=("down_proj",))
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{DOWN_PROJ}.weight_scale": torch.ones(())}))
    with pytest.raises(ModelLoadError, match=f"does not use: {DOWN_PROJ}.weight_scale"):
        make_runner(tmp_path)


def test_load_rejects_fp8_weights_without_quantization_config(tmp_path):
    save_quantized(tmp_path, "fp8 by tensor")
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ModelLoadError, match="float8_e4m3fn"):
        make_runner(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        (make_compressed_config("mxfp4-pack-quantized", type="float", num_bits=4), "mxfp4"),
        (make_compressed_config("mixed-precision", type="float", num_bits=4, group_size=32), "group_size 32"),
        (make_modelopt_config("NVFP4_AWQ"), "NVFP4_AWQ"),
        (make_modelopt_config("NVFP4", group_size=32), "group_size is 32"),
        (make_modelopt_config("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "MXFP8"}}), "MXFP8"),
        (make_compressed_config("pack-quantized", type="int", num_bits=2), "int2"),
        (make_compressed_config("pack-quantized", num_bits=4) | {"transform_config": {"u": {}}}, "transform_config"),
        (make_compressed_config("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_parse_checkpoint_format_names_unsupported_value(config, message):
    with pytest.raises(ModelLoadError, match=message):
        parse_checkpoint_format(config)


@pytest.mark.parametrize(("format_name", "bytes_per_param"), [("modelopt fp8", 1), ("modelopt nvfp4", 0.625)])
def test_modelopt_checkpoint_with_only_hf_quant_config_is_planned_and_loaded(tmp_path, format_name, bytes_per_param):
    model = save_quantized(tmp_path, format_name, unquantized_layers=("q_proj", "k_proj", "v_proj", "o_proj"))
    edit_config(tmp_path, quantization_config=None)
    unquantized_bytes = plan_model_load(make_settings(tmp_path)).weight_bytes
    quantization = {
        "quant_algo": FORMATS[format_name].quantization_config["quant_algo"],
        "kv_cache_quant_algo": "FP8",
        "exclude_modules": ["lm_head", "model.layers.0.self_attn*"],
    }
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    num_mlp_params = sum(weight.numel() for weight in model.model.layers[0].mlp.parameters())
    saved_bytes = unquantized_bytes - plan_model_load(make_settings(tmp_path)).weight_bytes
    assert saved_bytes == num_mlp_params * (torch.float32.itemsize - bytes_per_param)
    assert_logits_match(make_runner(tmp_path), model)


def test_plan_rejects_mixed_precision_if_device_lacks_one_scheme(tmp_path, monkeypatch):
    save_quantized(tmp_path, "modelopt mixed")
    monkeypatch.setattr(ReferenceBackend, "supported_schemes", ("nvfp4",))
    with pytest.raises(ModelLoadError, match="cannot run fp8 weights"):
        plan_model_load(make_settings(tmp_path), backend_class=ReferenceBackend)


@pytest.mark.parametrize("format_name", ["gptq in act order", "compressed W4A16 in act order"])
@pytest.mark.parametrize(
    ("model_type", "tp_size", "message"), [("qwen2", 4, "these sizes work: 1"), ("mixtral", 1, "experts are in act")]
)
def test_plan_rejects_act_order_without_weights(tmp_path, format_name, model_type, tp_size, message):
    config = AutoConfig.for_model(model_type, **TINY_CONFIG | MODEL_SIZES)
    config.quantization_config = FORMATS[format_name].quantization_config
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=message):
        plan_model_load(make_settings(tmp_path, tensor_parallel_size=tp_size))


@pytest.mark.parametrize("fields", [{"group_size": -1}, {"static_groups": True}], ids=str)
def test_desc_act_with_contiguous_groups_is_not_act_order(fields):
    assert not parse_checkpoint_format(FORMATS["gptq in act order"].quantization_config | fields).has_act_order


def test_load_rejects_requantization(tmp_path):
    model = save_quantized(tmp_path, "awq")
    assert_logits_match(make_runner(tmp_path, quantization="int4"), model)
    with pytest.raises(ModelLoadError, match="already int4"):
        make_runner(tmp_path, quantization="fp8")


def test_dummy_weights_follow_published_fp8_config(tmp_path, shared_data_directory):
    published_directory = shared_data_directory / "models" / "qwen3-8b-fp8"
    assert parse_checkpoint_format(read_config(published_directory).quantization_config).block_shape == (128, 128)
    save_checkpoint(tmp_path, "qwen3")
    edit_config(
        tmp_path,
        quantization_config=json.loads((published_directory / "config.json").read_text())["quantization_config"],
    )
    assert {weight.scheme for weight in get_linear_weights(make_runner(tmp_path, load_format="dummy"))} == {"fp8"}


# Round-to-nearest int4 in groups of 32 has an error of 0.081.
@pytest.mark.parametrize(("scheme", "max_error"), [("fp8", 0.028), ("int8", 0.006), ("int4", 0.077)])
@pytest.mark.parametrize("magnitude", [0.002, 1, 300])
def test_quantize_error_is_bounded(scheme, max_error, magnitude):
    weight = torch.randn(300, 512, generator=torch.Generator().manual_seed(0)) * magnitude
    assert (dequantize(quantize(weight, scheme)) - weight).norm() / weight.norm() < max_error


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4"])
def test_quantize_preserves_zero_and_constant_rows(scheme):
    weight = torch.tensor([0.0, 0.5, -2.0])[:, None].repeat(1, 64)
    torch.testing.assert_close(dequantize(quantize(weight, scheme)), weight, rtol=0.01, atol=0)


def test_load_rejects_width_not_multiple_of_group_size(tmp_path):
    save_checkpoint(tmp_path, intermediate_size=100)
    with pytest.raises(ModelLoadError, match="multiple of 32"):
        make_runner(tmp_path, quantization="int8")


@pytest.mark.parametrize(
    ("scheme", "max_kl", "max_size_ratio"), [("fp8", 0.03, 0.56), ("int8", 0.006, 0.56), ("int4", 0.15, 0.35)]
)
@pytest.mark.slow
def test_quantization_of_real_model_bounds_kl_and_size(
    smollm_directory, float32_logprobs, scheme, max_kl, max_size_ratio
):
    texts, expected_logprobs = float32_logprobs
    runner = make_runner(smollm_directory, None, quantization=scheme, max_model_len=256)
    assert float(quality.compute_kl_divergence(quality.iter_logprobs(runner, texts), expected_logprobs)["KL"]) <= max_kl
    assert float(quality.measure_memory(runner)["layers / bf16"]) <= max_size_ratio


def test_int8_kv_cache_bounds_kl_and_fits_more_tokens(smollm_directory, float32_logprobs):
    texts, expected_logprobs = float32_logprobs
    unquantized_runner, int8_runner = (
        make_runner(smollm_directory, None, kv_cache_dtype=cache_dtype, kv_cache_memory_bytes=2**25)
        for cache_dtype in ("auto", "int8")
    )
    assert int8_runner.capacity.max_model_len >= 1.8 * unquantized_runner.capacity.max_model_len
    assert (
        float(quality.compute_kl_divergence(quality.iter_logprobs(int8_runner, texts), expected_logprobs)["KL"])
        <= 0.006
    )
