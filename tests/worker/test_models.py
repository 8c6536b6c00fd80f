"""Llama variants, against transformers."""

import pytest
import torch

from tests.worker.checkpoints import edit_config, edit_tensors, save_checkpoint
from tests.worker.runner_utils import (
    assert_matches_transformers,
    make_random_sequences,
    make_runner,
)

ROPE_SCALING = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3_ROPE = ROPE_SCALING | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
HYBRID_LAYER_TYPES = ["sliding_attention", "full_attention"]
VARIANTS = {
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen2.5, yarn": ("qwen2", {"rope_parameters": ROPE_SCALING | {"rope_type": "yarn"}}),
    "qwen2.5, window off": ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}),
    "qwen2.5, one sliding layer": ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral, sliding": ("mistral", {"sliding_window": 19, "head_dim": 24}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", {"sliding_window": 8, "layer_types": HYBRID_LAYER_TYPES, "head_dim": 16}),
}
SEQUENCES = make_random_sequences(50, 30, 47)


def assert_logits_match(model_directory, model):
    assert_matches_transformers(make_runner(model_directory), model, SEQUENCES)


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_variant_logits_match_transformers(tmp_path, variant):
    model_type, config_fields = VARIANTS[variant]
    assert_logits_match(tmp_path, save_checkpoint(tmp_path, model_type, **config_fields))


def test_config_in_transformers_4_format_gives_same_logits(tmp_path):
    model = save_checkpoint(tmp_path, "qwen2", rope_parameters=ROPE_SCALING | {"rope_type": "yarn"})
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    edit_config(tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling, layer_types=None)
    edit_tensors(
        tmp_path, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    )
    assert_logits_match(tmp_path, model)


def test_checkpoint_with_multiple_files_loads(tmp_path):
    model = save_checkpoint(tmp_path / "single")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2
    assert_logits_match(tmp_path / "sharded", model)


def test_stored_lm_head_overrides_tie_word_embeddings(tmp_path):
    model = save_checkpoint(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_logits_match(tmp_path, model)
