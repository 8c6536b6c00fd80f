"""Compares the draft logits of MTP and of the Gemma 4 assistant with transformers' classes."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache
from transformers.modeling_layers import MtpLayer

from tests.worker.drafters.checkpoints import ModelPair, save_assistant, save_mtp_target
from tests.worker.drafters.draft_steps import NUM_DRAFTS, SEQUENCES, compute_draft_logits, make_drafting_runner
from tests.worker.families import save_family

MTP_RENAMES = {
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "fc.": "eh_proj.",
    "layers.0.": "mtp_block.",
    "norm.": "post_norm.",
}
CLUSTERED_HEAD = {"use_ordered_embeddings": True, "num_centroids": 7, "centroid_intermediate_top_k": 2}


def load_mtp_layer(directory, target):
    """The Qwen3.5 config has no `num_mtp_layers`, so `MtpModel` cannot build this layer."""
    layer_index = target.config.layer_types.index("full_attention")
    layer = MtpLayer(target.config, type(target.model.layers[0]), type(target.model.norm), layer_index)
    tensors = load_file(directory / "model.safetensors")
    state_dict = {
        name.replace(f"mtp.{prefix}", new_prefix): tensor
        for name, tensor in tensors.items()
        for prefix, new_prefix in MTP_RENAMES.items()
        if name.startswith(f"mtp.{prefix}")
    }
    if num_experts := getattr(target.config, "num_experts", 0):
        prefix = "mtp_block.mlp.experts"
        gates, ups, downs = (
            torch.stack([state_dict.pop(f"{prefix}.{index}.{name}_proj.weight") for index in range(num_experts)])
            for name in ("gate", "up", "down")
        )
        state_dict |= {f"{prefix}.gate_up_proj": torch.cat([gates, ups], dim=1), f"{prefix}.down_proj": downs}
    layer.load_state_dict(state_dict)
    return layer.requires_grad_(False)


def compute_mtp_logits(target, layer, token_ids):
    """Each draft runs the layer on the whole sequence, extended by the earlier drafts' states and tokens."""
    states = target.model(torch.tensor([token_ids[:-1]]), use_cache=False).last_hidden_state
    input_ids = token_ids[1:]
    all_logits = []
    for _ in range(NUM_DRAFTS):
        positions = torch.arange(len(input_ids))[None]
        causal_mask = torch.full((1, 1, len(input_ids), len(input_ids)), -torch.inf).triu(1)
        position_embeddings = target.model.rotary_emb(states, positions.expand(3, 1, -1))
        embeddings = target.model.embed_tokens(torch.tensor([input_ids]))
        output = layer(embeddings, states, position_embeddings, causal_mask, positions, None)[:, -1:]
        all_logits.append(target.lm_head(output)[0, 0])
        states = torch.cat([states, output], dim=1)
        input_ids.append(int(all_logits[-1].argmax()))
    return torch.stack(all_logits)


def compute_assistant_logits(target, assistant, token_ids):
    input_ids = torch.tensor([token_ids[:-1]])
    output = target.model(input_ids, cache=DynamicCache(), return_shared_kv_states=True)
    keys, values = output.shared_kv_states["sliding_attention"]
    window_size = target.config.sliding_window
    kv_states = {
        "full_attention": output.shared_kv_states["full_attention"],
        "sliding_attention": (keys[:, :, -window_size:], values[:, :, -window_size:]),
    }
    state = output.last_hidden_state[:, -1:]
    token_id = torch.tensor([token_ids[-1:]])
    position = torch.tensor([[len(token_ids) - 2]])
    all_logits = []
    for _ in range(NUM_DRAFTS):
        embeddings = torch.cat([target.model.embed_tokens(token_id), state], dim=-1)
        output = assistant(inputs_embeds=embeddings, position_ids=position, shared_kv_states=kv_states)
        all_logits.append(output.logits[0, 0])
        state = output.last_hidden_state
        token_id = output.logits.argmax(-1)
    return torch.stack(all_logits)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5 moe"])
def test_mtp_logits_match_transformers(tmp_path, family):
    target = save_mtp_target(tmp_path, family)
    layer = load_mtp_layer(tmp_path, target)
    *_, actual = compute_draft_logits(make_drafting_runner(ModelPair(tmp_path, None)))
    expected = torch.stack([compute_mtp_logits(target, layer, token_ids) for token_ids in SEQUENCES])
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("target_options", "assistant_options"), [({}, {}), ({"num_kv_shared_layers": 2}, CLUSTERED_HEAD)], ids=str
)
def test_assistant_logits_match_transformers(tmp_path, target_options, assistant_options):
    pair = ModelPair(tmp_path / "target", tmp_path / "assistant")
    layer_types = ["sliding_attention", "full_attention"] * 3
    target = save_family(
        pair.target_directory, "gemma 4", num_hidden_layers=6, layer_types=layer_types, **target_options
    )
    assistant = save_assistant(pair.drafter_directory, target.config.vocab_size, **assistant_options)
    *_, actual = compute_draft_logits(make_drafting_runner(pair))
    expected = torch.stack([compute_assistant_logits(target, assistant, token_ids) for token_ids in SEQUENCES])
    if assistant_options:  # transformers gives the other clusters a value below the minimum
        expected[expected == expected.amin(dim=2, keepdim=True)] = -torch.inf
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


def test_assistant_never_drafts_suppressed_tokens(tmp_path):
    pair = ModelPair(tmp_path / "target", tmp_path / "assistant")
    target = save_family(pair.target_directory, "gemma 4")
    save_assistant(pair.drafter_directory, target.config.vocab_size)
    (pair.drafter_directory / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(299))}))
    token_ids, *_ = compute_draft_logits(make_drafting_runner(pair))
    assert set(token_ids.flatten().tolist()) <= {299, 300}
