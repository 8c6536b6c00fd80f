"""Reading PEFT's files, refusing what is not built, and merging an adapter at load."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors.checkpoint import compute_fingerprint, get_model_directory, get_tokenizer_directory
from actors.errors import ModelLoadError
from actors.peft_files import CONFIG_FILE_NAME, WEIGHTS_FILE_NAME, read_adapter_config, read_adapter_files
from actors.protocol.lora import AdapterFiles
from actors.worker.lora.adapter import Adapter
from tests.lora.adapters import load_adapters, save_adapter
from tests.worker.checkpoints import save_checkpoint
from tests.worker.quantized import save_quantized
from tests.worker.runner_utils import (
    assert_matches_transformers,
    compute_all_logits,
    make_random_sequences,
    make_runner,
    make_settings,
)

SEQUENCES = make_random_sequences(25)
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def runner(tiny_llama):
    return make_runner(tiny_llama.directory, enable_lora=True)


@pytest.fixture
def adapter_directory(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama.adapter_directories[0], tmp_path / "adapter")


def edit_adapter_config(directory, **fields):
    path = directory / CONFIG_FILE_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def add_tensors(directory, tensors):
    path = directory / WEIGHTS_FILE_NAME
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | tensors, path)


@pytest.mark.parametrize(("name", "scale"), [("gemma-3-1b-lora", 1), ("qwen2.5-0.5b-lora", 2)])
def test_published_adapter_configs_are_accepted(shared_data_directory, name, scale):
    config = read_adapter_config(shared_data_directory / "adapters" / name)
    assert config.get_rank("model.layers.0.self_attn.q_proj") == 16
    assert config.get_scale("model.layers.0.self_attn.q_proj") == scale


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"use_future_variant": True}, "use_future_variant"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 8}, "gives rank 8"),
        ({"r": 0}, r"adapter_config.json is invalid.*\$\.r"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "invalid pattern"),
    ],
)
def test_load_adapter_refuses_config_by_name(runner, adapter_directory, fields, message):
    edit_adapter_config(adapter_directory, **fields)
    with pytest.raises(ModelLoadError, match=message):
        load_adapters(runner, [adapter_directory])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(16, 301)}, "lora_embedding_A"),
        ({"lm_head.lora_A.weight": torch.ones(16, 64), "lm_head.lora_B.weight": torch.ones(301, 16)}, "lm_head"),
        ({"lm_head.lora_A.weight": torch.ones(16, 64)}, "only lora_A"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(16, 32)}, "another base model"),
        ({f"{Q_PROJ}.lora_A.weight": torch.full((16, 64), torch.inf)}, "infinite"),
        ({f"{Q_PROJ}.lora_A.weight": torch.ones(16, 64, dtype=torch.int8)}, "not a float matrix"),
    ],
)
def test_load_adapter_refuses_tensors_by_name(runner, adapter_directory, tensors, message):
    add_tensors(adapter_directory, tensors)
    with pytest.raises(ModelLoadError, match=message):
        load_adapters(runner, [adapter_directory])


def test_adapter_ignores_untrained_module(adapter_directory):
    expected = Adapter(read_adapter_files(adapter_directory)).modules.keys()
    tensors = {"visual.fc.lora_A.weight": torch.ones(16, 8), "visual.fc.lora_B.weight": torch.zeros(8, 16)}
    add_tensors(adapter_directory, tensors)
    assert Adapter(read_adapter_files(adapter_directory)).modules.keys() == expected


def test_load_adapter_refuses_excess_rank_and_pickle_file(runner, tiny_llama, adapter_directory):
    with pytest.raises(ModelLoadError, match="rank is 24, which exceeds max_lora_rank=16"):
        load_adapters(runner, tiny_llama.adapter_directories[2:])
    (adapter_directory / WEIGHTS_FILE_NAME).rename(adapter_directory / "adapter_model.bin")
    with pytest.raises(ModelLoadError, match=r"adapter_model\.bin"):
        load_adapters(runner, [adapter_directory])


def test_load_adapter_raises_only_load_errors_for_corrupt_files(runner, tiny_llama):
    files = read_adapter_files(tiny_llama.adapter_directories[1])
    header_end = 8 + int.from_bytes(files.weights[:8], "little")
    rng = random.Random(0)
    error_types = set()
    for _ in range(200):
        weights = bytearray(files.weights[: rng.choice([None, None, rng.randrange(header_end, len(files.weights))])])
        weights[rng.randrange(header_end)] = rng.choice(b'019-",]\xff')
        error_types.add(type(runner.load_adapter(0, AdapterFiles(files.config, bytes(weights))).exception()))
    assert error_types - {type(None)} == {ModelLoadError}


def test_runner_fails_at_start_for_adapter_of_another_model(tiny_llama, tmp_path):
    save_checkpoint(tmp_path, intermediate_size=96)
    with pytest.raises(ModelLoadError, match="adapter 'sql': it is for another base model"):
        make_runner(tmp_path, lora_modules=[f"sql={tiny_llama.adapter_directories[0]}"])


@pytest.mark.parametrize("index", range(3))
def test_adapter_as_model_matches_peft(tiny_llama, index):
    runner = make_runner(tiny_llama.adapter_directories[index])
    assert_matches_transformers(runner, tiny_llama.peft_models[index], SEQUENCES)


def test_adapter_as_model_is_merged_before_quantization(tiny_llama, tmp_path):
    peft_model = save_adapter(tiny_llama.model, tmp_path / "adapter", target_modules="all-linear")
    peft_model.merge_and_unload().save_pretrained(tmp_path / "merged")
    actual, expected = (
        compute_all_logits(make_runner(tmp_path / name, quantization="int8"), SEQUENCES)
        for name in ("adapter", "merged")
    )
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_adapter_as_model_refuses_quantized_checkpoint(tmp_path):
    save_adapter(save_quantized(tmp_path / "base", "gptq"), tmp_path / "adapter", target_modules=["q_proj"])
    edit_adapter_config(tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "base"))
    with pytest.raises(ModelLoadError, match="cannot be merged into a quantized checkpoint"):
        make_runner(tmp_path / "adapter")


def test_adapter_as_model_has_own_fingerprint_and_tokenizer(tiny_llama, adapter_directory, smollm_directory):
    all_settings = [make_settings(path) for path in (tiny_llama.directory, *tiny_llama.adapter_directories)]
    fingerprints = {compute_fingerprint(settings, get_model_directory(settings, False)) for settings in all_settings}
    assert len(fingerprints) == len(all_settings)
    edit_adapter_config(adapter_directory, base_model_name_or_path=str(smollm_directory))
    assert get_tokenizer_directory(make_settings(adapter_directory)) == smollm_directory
    (adapter_directory / "tokenizer.json").touch()
    assert get_tokenizer_directory(make_settings(adapter_directory)) == adapter_directory
