"""Builds a tiny random checkpoint of any causal architecture, and compares its logits with transformers'."""

import dataclasses
import inspect

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from actors.errors import ModelLoadError
from actors.worker.load_plan import plan_model_load
from tests.worker.checkpoints import randomize_weights
from tests.worker.runner_utils import (
    compute_all_logits,
    make_random_sequences,
    make_runner,
    make_runner_batch,
    make_settings,
)

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB_SIZE = 301
SEQUENCES = make_random_sequences(70, 46, 9, vocab_size=VOCAB_SIZE)
SETTINGS = {"model_impl": "transformers", "kv_cache_memory_bytes": 2**24, "max_model_len": 128, "dtype": "float32"}
MAX_NUM_PARAMS = 20_000_000
# Each value replaces the default of any of its fields that a config has.
TINY_VALUES = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size"),
    (128, "intermediate_size n_inner ffn_dim decoder_ffn_dim ffn_hidden_size dff shared_intermediate_size"),
    (128, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    (64, "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads"),
    (16, "head_dim global_head_dim v_head_dim qk_nope_head_dim hidden_size_per_layer_input"),
    (8, "qk_rope_head_dim rotary_dim"),
    (32, "kv_lora_rank q_lora_rank"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts n_group"),
    (1, "topk_group first_k_dense_replace"),
    (24, "sliding_window"),
    (512, "max_position_embeddings n_positions"),
    (1, "pad_token_id bos_token_id eos_token_id decoder_start_token_id"),
    (True, "is_decoder"),
    (False, "is_encoder_decoder"),
]
TINY_FIELDS = {name: value for value, names in TINY_VALUES for name in names.split()}
# For the configs whose other fields depend on those above, or whose defaults leave a required field unset.
FIELDS_BY_MODEL_TYPE = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["attention"] * 4, "logits_scaling": 4.0, "position_embedding_type": "rope"},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "zaya": {"num_experts_per_tok": 1},
}
# Their tiny config is not valid, or is still large. They are refused, which needs no weights, at their default size.
DEFAULT_SIZE_MODEL_TYPES = ("dots3_note", "kolibri1_1", "mamba2", "zamba", "zamba2")


def make_tiny_config(model_type, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    if model_type in DEFAULT_SIZE_MODEL_TYPES:
        return config_class()
    names = {field.name for field in dataclasses.fields(config_class)} | set(inspect.signature(config_class).parameters)
    fields = {name: value for name, value in TINY_FIELDS.items() if name in names}
    if "kv_lora_rank" in fields:  # latent attention
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        fields.pop("head_dim", None)
    for name in config_class.sub_configs.keys() - FIELDS_BY_MODEL_TYPE.get(model_type, {}):
        default = getattr(config_class(), name) if name in ("text_config", "vision_config", "audio_config") else None
        if default is not None and default.model_type in CONFIG_MAPPING:
            fields[name] = make_tiny_config(default.model_type).to_dict()
    return config_class(**fields | FIELDS_BY_MODEL_TYPE.get(model_type, {}) | overrides)


def save_tiny_config(directory, model_type, **overrides):
    """Save config.json only, as `headrace check` downloads no weights."""
    config = make_tiny_config(model_type, **overrides)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    config.to_json_file(directory / "config.json")
    return config


def save_tiny_checkpoint(directory, model_type, **overrides):
    config = make_tiny_config(model_type, **overrides)
    with torch.device("meta"):
        num_params = AutoModelForCausalLM.from_config(config).num_parameters()
    assert num_params < MAX_NUM_PARAMS
    model = randomize_weights(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(directory)
    save_tiny_config(directory, model_type, **overrides)  # of a multimodal model, the text config alone was saved
    return model


def find_refusal(directory, **settings):
    """Return the reason for which `headrace check` refuses the model, or None."""
    try:
        plan_model_load(make_settings(directory, **SETTINGS | settings))
    except ModelLoadError as error:
        return str(error)
    return None


@torch.no_grad()
def compute_reference_logits(model, sequences=SEQUENCES):
    return torch.cat([model(torch.tensor([token_ids]), use_cache=False).logits[0] for token_ids in sequences])


def compute_prefix_hit_logits(runner, token_ids):
    """Return the last logits of a sequence whose first block another sequence computed."""
    block_size = runner.capacity.block_size
    other_ids = token_ids[:block_size] + token_ids[:5]
    runner.forward(make_runner_batch(runner, [(other_ids, 0)], [[4, 1]], [0]))
    runner.get_logits()
    block_table = [4, *range(6, 6 + len(token_ids) // block_size)]
    runner.forward(make_runner_batch(runner, [(token_ids[block_size:], block_size)], np.array([block_table]), [0]))
    return runner.get_logits()[0].cpu().clone()


def assert_matches_reference(directory, model, backend_class=None):
    """Compare every position's logits, with three sequences in a batch, chunked prefill, decoding and a prefix hit."""
    runner = make_runner(directory, backend_class, **SETTINGS)
    expected = compute_reference_logits(model)
    atol = 1e-3 * float(expected.std())
    torch.testing.assert_close(compute_all_logits(runner, SEQUENCES), expected, atol=atol, rtol=0)
    actual = compute_prefix_hit_logits(runner, SEQUENCES[0])
    torch.testing.assert_close(actual, expected[len(SEQUENCES[0]) - 1], atol=atol, rtol=0)
