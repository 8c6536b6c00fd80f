"""Settings, quantization, tensor parallelism and the CUDA backend, for models that run transformers' code."""

import logging

import pytest
import torch

from actors.errors import ModelLoadError
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.load_plan import estimate_memory, plan_model_load
from tests.worker import ranks
from tests.worker.checkpoints import edit_config, edit_tensors
from tests.worker.quantized import save_quantized
from tests.worker.runner_utils import (
    assert_matches_transformers,
    compute_all_logits,
    compute_relative_error,
    make_batch,
    make_runner,
    make_settings,
)
from tests.worker.transformers_backend.architectures import (
    SEQUENCES,
    SETTINGS,
    assert_matches_reference,
    compute_reference_logits,
    find_refusal,
    save_tiny_checkpoint,
    save_tiny_config,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("model_type", "model_impl", "expected"),
    [("llama", "auto", "Headrace's"), ("llama", "transformers", "transformers'"), ("gpt2", "auto", "transformers'")],
)
def test_model_impl_selects_implementation(tmp_path, model_type, model_impl, expected):
    save_tiny_config(tmp_path, model_type)
    assert estimate_memory(make_settings(tmp_path, model_impl=model_impl)).implementation == f"{expected} model code"


def test_runner_logs_implementation(tmp_path, caplog, monkeypatch):
    save_tiny_checkpoint(tmp_path, "gpt2")
    monkeypatch.setattr("actors.worker.model_runner.logger", logging.getLogger("test"))
    with caplog.at_level(logging.INFO):
        make_runner(tmp_path, kv_cache_memory_bytes=2**22)
    assert "with transformers' model code" in caplog.text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_impl": "headrace"}, "architecture 'GPT2LMHeadModel' is not implemented"),
        ({"enable_lora": True}, "LoRA is not implemented for GPT2LMHeadModel"),
        ({"speculative_config": {"model": "some/drafter"}}, "a draft model or MTP head is not implemented"),
        ({"tensor_parallel_size": 2}, "transformers has no tp_plan"),
        ({"hf_overrides": {"architectures": ["GPT2ForTokenClassification"]}}, "not transformers' causal language"),
    ],
)
def test_unsupported_setting_is_rejected(tmp_path, settings, expected):
    save_tiny_config(tmp_path, "gpt2")
    assert expected in find_refusal(tmp_path, **settings)


def test_checkpoint_code_is_never_imported(tmp_path):
    model = save_tiny_checkpoint(tmp_path, "gpt2")
    (tmp_path / "custom.py").write_text("raise SystemExit('imported')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(tmp_path, auto_map=auto_map, attn_implementation="some/kernel-repository")
    assert_matches_reference(tmp_path, model)
    edit_config(tmp_path, model_type="custom", architectures=["CustomForCausalLM"])
    assert "needs the checkpoint's own code, which is never run" in find_refusal(tmp_path)


def test_missing_tensor_fails_load(tmp_path):
    save_tiny_checkpoint(tmp_path, "gpt2")
    edit_tensors(tmp_path, lambda tensors: tensors.pop("transformer.h.1.ln_2.bias"))
    with pytest.raises(ModelLoadError, match=r"lacks the tensor transformer\.h\.1\.ln_2\.bias"):
        make_runner(tmp_path, **SETTINGS)


def test_quantized_tensor_outside_kernels_fails_load(tmp_path):
    save_tiny_checkpoint(tmp_path, "gpt2")
    name = "transformer.wpe.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(ModelLoadError, match="needs it unquantized"):
        make_runner(tmp_path, **SETTINGS)


def test_experts_accept_negative_weights_and_repeated_indices(tmp_path):
    model = save_tiny_checkpoint(tmp_path, "olmoe", num_hidden_layers=1)
    runner = make_runner(tmp_path, None, **SETTINGS)

    def replace_routing(module, arguments):
        hidden_states, top_k_index, top_k_weights = arguments
        return hidden_states, top_k_index // 3, top_k_weights * torch.tensor([2.0, -5.0])

    for module in (model, runner.model.module):
        module.get_submodule("model.layers.0.mlp.experts").register_forward_pre_hook(replace_routing)
    expected = compute_reference_logits(model)
    assert compute_relative_error(compute_all_logits(runner, SEQUENCES), expected) < 1e-4


def test_dummy_weights_need_no_checkpoint(tmp_path):
    save_tiny_config(tmp_path, "olmoe")
    runner = make_runner(tmp_path, None, load_format="dummy", **SETTINGS)
    assert compute_all_logits(runner, SEQUENCES[2:]).isfinite().all()


def test_longrope_context_ends_at_original_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    model = save_tiny_checkpoint(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=128)
    assert plan_model_load(make_settings(tmp_path)).model.config.max_position_embeddings == 128
    assert_matches_reference(tmp_path, model)


@pytest.mark.parametrize(("model_type", "scheme", "max_error"), [("gpt2", "int4", 0.3), ("olmoe", "int8", 0.1)])
def test_quantization_at_load_stays_close(tmp_path, model_type, scheme, max_error):
    expected = compute_reference_logits(save_tiny_checkpoint(tmp_path, model_type))
    actual = compute_all_logits(make_runner(tmp_path, None, quantization=scheme, **SETTINGS), SEQUENCES)
    assert 1e-3 < compute_relative_error(actual, expected) < max_error


@pytest.mark.parametrize("format_name", ["awq", "gptq"])
def test_quantized_checkpoint_matches_transformers(tmp_path, format_name):
    model = save_quantized(tmp_path, format_name)
    assert_matches_transformers(make_runner(tmp_path, ReferenceBackend, **SETTINGS), model, SEQUENCES[2:])


@pytest.mark.parametrize("model_type", ["gpt2", pytest.param("granitemoe", marks=pytest.mark.slow)])
def test_cuda_backend_matches_transformers(tmp_path, model_type, triton_interpreter):
    model = save_tiny_checkpoint(tmp_path, model_type, num_hidden_layers=1)
    runner = make_runner(tmp_path, CudaBackend, device=DEVICE, **SETTINGS)
    token_ids = SEQUENCES[2]
    runner.forward(make_batch([(token_ids[:-1], 0)], [[1]]))
    runner.get_logits()
    runner.executor.store_sampled_tokens(torch.tensor([0, token_ids[-1]], dtype=torch.int32, device=DEVICE))
    placeholder = -2  # stands for the second sampled token
    runner.forward(make_batch([([placeholder], len(token_ids) - 1)], [[1]]))
    expected = compute_reference_logits(model, [token_ids])[-1:]
    assert compute_relative_error(runner.get_logits().cpu(), expected) < 0.01


@pytest.mark.slow
def test_two_ranks_match_transformers(tmp_path):
    overrides_by_model_type = {
        "granite": {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},  # a replicated KV head
        "phi3": {},  # gathered outputs and split inputs
        "olmo2": {},  # a norm over all heads
        "phi": {},
        "deepseek_v3": {},
        "gpt_oss": {},
        "granite_swa": {},
    }
    cases = {}
    expected_logits = {}
    for model_type, overrides in overrides_by_model_type.items():
        model = save_tiny_checkpoint(tmp_path / model_type, model_type, **overrides)
        expected_logits[model_type] = compute_reference_logits(model, ranks.SEQUENCES)
        cases[model_type] = (ranks.compute_logits, tmp_path / model_type, SETTINGS | {"backend_class": None})
    torch.testing.assert_close(ranks.run_on_ranks(2, tmp_path, cases), expected_logits, atol=1e-3, rtol=0)
