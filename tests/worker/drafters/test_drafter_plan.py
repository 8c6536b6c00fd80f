"""Tests how drafters are recognized, refused, loaded and counted."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker import load_plan
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.spec_decode.drafter_plan import load_drafter
from serve_app.cli.arguments import build_parser, parse_config
from tests.worker.checkpoints import edit_config, edit_tensors, save_checkpoint
from tests.worker.drafters.checkpoints import (
    DECODER_CONFIG,
    ModelPair,
    build_dflash,
    build_eagle3,
    save_drafter,
    save_mtp_target,
    save_random_pair,
)
from tests.worker.drafters.draft_steps import compute_draft_logits, make_drafting_runner
from tests.worker.runner_utils import make_runner, make_settings

VOCAB_SIZE = 301
GEMMA_31B = ("gemma-4-26b-a4b", {"hidden_size": 5376, "num_hidden_layers": 60})
# For each published drafter: the config of its target, with overrides, and its boundaries and maximum draft count.
PUBLISHED_DRAFTERS = {
    "llama-3.1-8b-eagle3": (("llama-3.1-8b-instruct", {}), [2, 16, 29], 5),
    "qwen3-8b-eagle3": (("qwen3-8b", {}), [2, 18, 33], 5),
    "gpt-oss-20b-eagle3": (("gpt-oss-20b", {}), [2, 12, 22], 5),
    "gemma-4-31b-speculator-eagle3": (GEMMA_31B, [2, 30, 57], 5),
    "gemma-4-e2b-assistant": (("gemma-4-e4b", {"hidden_size": 1536, "num_key_value_heads": 1}), [-1], 5),
    "qwen3-8b-dflash": (("qwen3-8b", {}), [2, 10, 18, 26, 34], 15),
    "qwen3-8b-dspark": (("qwen3-8b", {}), [2, 10, 18, 26, 34], 7),
    "gemma-4-31b-dflash": (GEMMA_31B, [2, 13, 24, 36, 47, 58], 15),
    "gemma-4-31b-speculator-dspark": (GEMMA_31B, [1, 17, 29, 47, 58], 7),
    "qwen3.8-27b-dflash2": (("qwen3.5-27b", {}), [6, 20, 34, 48, 62], 7),
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {method: save_random_pair(tmp_path_factory.mktemp(method), method) for method in ("eagle3", "dflash")}


def copy_pair(pair, directory):
    return pair._replace(drafter_directory=shutil.copytree(pair.drafter_directory, directory / "drafter"))


def compute_logits(pair):
    return compute_draft_logits(make_drafting_runner(pair))[-1]


def plan_pair(pair, **fields):
    settings = make_settings(pair.target_directory, speculative_config=pair.build_speculative_config(**fields))
    return load_plan.plan_model_load(settings, backend_class=ReferenceBackend)


@pytest.mark.parametrize("name", PUBLISHED_DRAFTERS)
def test_published_drafter_loads_with_dummy_weights(tmp_path, monkeypatch, shared_data_directory, name):
    """The matrices have their published sizes, on the meta device."""
    (target_name, overrides), boundaries, max_num_drafts = PUBLISHED_DRAFTERS[name]
    target_config = json.loads((shared_data_directory / "models" / target_name / "config.json").read_text())
    text_config = target_config.get("text_config", target_config)
    text_config |= overrides
    if "num_hidden_layers" in overrides:
        text_config["layer_types"] = text_config["layer_types"][:6] * (overrides["num_hidden_layers"] // 6)
    (tmp_path / "config.json").write_text(json.dumps(target_config))
    settings = make_settings(
        tmp_path,
        load_format="dummy",
        speculative_config={"model": str(shared_data_directory / "drafters" / name), "quantization": "none"},
    )
    monkeypatch.setattr(load_plan, "get_available_memory", lambda *arguments: 2**40)
    plan = load_plan.plan_model_load(settings, backend_class=ReferenceBackend)

    def read_meta_tensor(name, *shards):
        return torch.ones([len(shard) for shard in shards], device="meta" if len(shards) > 1 else "cpu")

    monkeypatch.setattr(plan.drafter.loader.reader, "read", read_meta_tensor)
    monkeypatch.setattr("actors.worker.loading.weight_loader.select_rows", lambda weight, rows: weight)
    runner = load_drafter(settings, plan.drafter, plan.loader, plan.limits)
    assert runner.model.boundaries == boundaries
    assert runner.spec.max_num_drafts == max_num_drafts


@pytest.mark.parametrize(
    ("layer_prefix", "layout_fields"),
    [
        ("midlayer.", {"architectures": ["LlamaForCausalLM"]}),
        (
            "midlayer.",
            {
                "architectures": ["LlamaForCausalLMEagle3"],
                "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
            },
        ),
        ("layers.0.", {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [1, 2, 3]}),
    ],
)
def test_eagle3_layouts_give_equal_logits(tmp_path, layer_prefix, layout_fields):
    save_checkpoint(tmp_path / "target", num_hidden_layers=7)  # its default boundaries are 2, 3 and 4
    config, tensors = build_eagle3("eagle3", VOCAB_SIZE)
    config |= {"eagle_aux_hidden_state_layer_ids": [2, 3, 4], "norm_before_residual": False}
    save_drafter(tmp_path / "speculators", config, tensors)
    flat_config = DECODER_CONFIG | {"vocab_size": VOCAB_SIZE, "draft_vocab_size": config["draft_vocab_size"]}
    renamed_tensors = {name.replace("layers.0.", layer_prefix): tensor for name, tensor in tensors.items()}
    save_drafter(tmp_path / "flat", flat_config | layout_fields, renamed_tensors)
    expected = compute_logits(ModelPair(tmp_path / "target", tmp_path / "speculators"))
    assert torch.equal(compute_logits(ModelPair(tmp_path / "target", tmp_path / "flat")), expected)


def test_dspark_layouts_give_equal_logits(tmp_path):
    pair = save_random_pair(tmp_path, "dspark")
    expected = compute_logits(pair)
    config, tensors = build_dflash("dspark", VOCAB_SIZE)
    config |= config.pop("dflash_config") | {"architectures": ["Qwen3DSparkModel"]}
    save_drafter(pair.drafter_directory, config, tensors)
    assert torch.equal(compute_logits(pair), expected)


def test_pickled_drafter_gives_equal_logits(tmp_path, pairs):
    pair = copy_pair(pairs["eagle3"], tmp_path)
    path = pair.drafter_directory / "model.safetensors"
    torch.save(load_file(path), pair.drafter_directory / "pytorch_model.bin")
    path.unlink()
    assert torch.equal(compute_logits(pair), compute_logits(pairs["eagle3"]))


def test_pickled_drafter_with_code_is_rejected(tmp_path, pairs):
    class CreatesFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    pair = copy_pair(pairs["eagle3"], tmp_path)
    (pair.drafter_directory / "model.safetensors").unlink()
    torch.save({"fc.weight": CreatesFile()}, pair.drafter_directory / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match="objects other than tensors"):
        make_drafting_runner(pair)
    assert not (tmp_path / "executed").exists()


def test_drafter_shares_only_an_equal_embedding(tmp_path, pairs):
    pair = copy_pair(pairs["eagle3"], tmp_path)
    embedding = load_file(pair.target_directory / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(pair.drafter_directory, lambda tensors: tensors.update({"embed_tokens.weight": embedding}))
    assert make_drafting_runner(pair).proposer.model.embed_tokens is None
    edit_tensors(pair.drafter_directory, lambda tensors: tensors["embed_tokens.weight"].neg_())
    assert not torch.equal(compute_logits(pair), compute_logits(pairs["eagle3"]))


def test_mask_embedding_file_replaces_the_mask_token(tmp_path, pairs):
    pair = copy_pair(pairs["dflash"], tmp_path)
    edit_config(pair.drafter_directory, dflash_config={"mask_token_id": 9, "target_layer_ids": [0, 1]})
    embedding = load_file(pair.target_directory / "model.safetensors")["model.embed_tokens.weight"]
    torch.save({"embedding": embedding[3].clone()}, pair.drafter_directory / "mask_embedding.pt")
    assert torch.equal(compute_logits(pair), compute_logits(pairs["dflash"]))


@pytest.mark.parametrize(
    ("method", "config_fields", "message"),
    [
        ("eagle3", {"speculators_model_type": "peagle"}, "speculators_model_type 'peagle' is not implemented"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, "the target has 3"),
        ("eagle3", {"target_hidden_size": 128}, "hidden states of size 128, and the target's have 64"),
        ("eagle3", {"draft_vocab_size": "all"}, "draft_vocab_size"),
        ("dflash", {"architectures": ["Gemma4DSparkModel"]}, "architecture 'Gemma4DSparkModel' is not implemented"),
        ("dflash", {"architectures": ["Qwen3ForCausalLM"]}, "architecture 'Qwen3ForCausalLM' is not implemented"),
        ("dflash", {"architectures": ["Gemma4AssistantForCausalLM"]}, "the target is a Llama"),
        ("dflash", {"model_type": "deepseek_v4"}, "model_type 'deepseek_v4' is not implemented"),
        ("dflash", {"attention_mode": "mla"}, "attention_mode 'mla' is not implemented"),
        ("dflash", {"projector_type": "dspine"}, "projector_type 'dspine' is not implemented"),
        ("dflash", {"attention_sink_bias": True}, "attention_sink_bias"),
        ("dflash", {"vocab_size": 400}, "vocab_size is 400, and the target's 301"),
        ("dflash", {"num_target_layers": 36}, "a target of 36 layers"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id"),
    ],
)
def test_plan_refuses_config_by_name(tmp_path, pairs, method, config_fields, message):
    pair = copy_pair(pairs[method], tmp_path)
    edit_config(pair.drafter_directory, **config_fields)
    with pytest.raises(ModelLoadError, match=f"cannot use the draft model .*{message}"):
        plan_pair(pair)


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        ("eagle3", {"method": "dflash"}, "its method is eagle3"),
        ("dflash", {"num_speculative_tokens": 4}, "at most 3"),
        ("eagle3", {"model": None, "method": "mtp"}, "has no Qwen3.5 `mtp"),
    ],
)
def test_plan_refuses_settings_that_contradict_the_checkpoint(pairs, method, fields, message):
    with pytest.raises(ModelLoadError, match=message):
        plan_pair(pairs[method], **fields)


@pytest.mark.parametrize(
    ("tensor_name", "tensor", "message"),
    [
        ("mask_hidden", torch.zeros(1), "mask_hidden"),
        ("layers.0.mlp_conv.base_kernel", torch.zeros(1), "does not use: layers.0.mlp_conv.base_kernel"),
        ("d2t", torch.full([VOCAB_SIZE // 2], VOCAB_SIZE), "d2t maps to token ids outside"),
    ],
)
def test_load_refuses_tensor_by_name(tmp_path, pairs, tensor_name, tensor, message):
    pair = copy_pair(pairs["eagle3"], tmp_path)
    edit_tensors(pair.drafter_directory, lambda tensors: tensors.update({tensor_name: tensor}))
    with pytest.raises(ModelLoadError, match=message):
        make_drafting_runner(pair)


def test_mtp_head_is_used_if_its_tensors_load(tmp_path):
    save_mtp_target(tmp_path)
    assert make_runner(tmp_path).capacity.drafter.max_num_drafts == 5
    assert make_runner(tmp_path, speculation=False).capacity.drafter is None
    plain_capacity = make_runner(tmp_path, speculative_config={"method": "ngram"}).capacity
    assert plain_capacity.drafter is None

    edit_tensors(tmp_path, lambda tensors: tensors.pop("mtp.norm.weight"))
    assert make_runner(tmp_path).capacity == plain_capacity
    with pytest.raises(ModelLoadError, match=r"cannot use the MTP head: .* mtp\.norm\.weight"):
        make_runner(tmp_path, speculative_config={"method": "qwen3_next_mtp"})

    edit_tensors(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")])
    assert load_plan.plan_model_load(make_settings(tmp_path), backend_class=ReferenceBackend).drafter is None


def test_memory_estimate_counts_the_drafter(pairs):
    pair = pairs["eagle3"]
    options = {"kv_cache_memory_bytes": 2**24, "max_num_batched_tokens": 16}
    plain = load_plan.estimate_memory(make_settings(pair.target_directory, **options))
    estimate = load_plan.estimate_memory(
        make_settings(pair.target_directory, speculative_config=pair.build_speculative_config(), **options)
    )
    file_bytes = (pair.drafter_directory / "model.safetensors").stat().st_size
    assert file_bytes < estimate.draft_bytes < 1.5 * file_bytes
    assert estimate.weight_bytes == plain.weight_bytes + estimate.draft_bytes
    assert estimate.kv_cache_tokens < plain.kv_cache_tokens


def test_speculative_config_accepts_vllm_forms():
    text = '{"method": "EAGLE3", "model": "drafter", "num_speculative_tokens": 3, "draft_tensor_parallel_size": 1}'
    config = parse_config(build_parser("headrace serve", None), ["target", "--speculative-config", text])
    settings = ModelSettings(model="target", speculative_config=text)
    assert config.settings.models[0].speculative_config == settings.speculative_config
    assert (settings.draft_model, settings.speculative_config.method) == ("drafter", "eagle3")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"method": "eagle3"}, "needs `model`"),
        ({"method": "medusa", "model": "drafter"}, "'eagle3', 'mtp'"),
        ({"num_speculative_tokens": 17}, "less than or equal to 16"),
    ],
)
def test_speculative_config_rejects_invalid_fields(fields, message):
    with pytest.raises(ValidationError, match=message):
        ModelSettings(model="target", speculative_config=fields)
