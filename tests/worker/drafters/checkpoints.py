"""Tiny checkpoints of each draft method, with a target that they fit.

`save_random_pair` has random weights. `save_exact_pair` has a drafter that predicts its target by construction.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

from tests.worker.checkpoints import TINY_CONFIG, edit_config, edit_tensors, randomize_weights, save_checkpoint
from tests.worker.families import GEMMA4, save_family

HIDDEN_SIZE = TINY_CONFIG["hidden_size"]
HEAD_SIZE = 32
NUM_TARGET_LAYERS = 3
BLOCK_SIZE = 4
RANK = 8
DECODER_CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 16,  # less than the served context, as in published drafters
}
METHODS = ("eagle3", "mtp", "assistant", "dflash", "dspark", "dflash2")
EXACT_METHODS = ("eagle3", "mtp", "assistant", "dspark")


class ModelPair(NamedTuple):
    target_directory: Path
    drafter_directory: Path | None  # None for MTP, whose head is in the target's checkpoint

    def build_speculative_config(self, **fields):
        source = {"model": str(self.drafter_directory)} if self.drafter_directory else {"method": "mtp"}
        return source | fields


def save_random_pair(directory, method, **target_options):
    """`target_options` are those of `save_checkpoint`, such as `tokenizer` and `vocab_size`."""
    target_directory = directory / "target"
    drafter_directory = directory / "drafter"
    if method == "mtp":
        save_mtp_target(target_directory, **target_options)
        return ModelPair(target_directory, None)
    if method == "assistant":
        target = save_family(target_directory, "gemma 4", **target_options)
        save_assistant(drafter_directory, target.config.vocab_size)
    else:
        target = save_checkpoint(target_directory, num_hidden_layers=NUM_TARGET_LAYERS, **target_options)
        build_drafter = build_eagle3 if method == "eagle3" else build_dflash
        save_drafter(drafter_directory, *build_drafter(method, target.config.vocab_size))
    return ModelPair(target_directory, drafter_directory)


def save_exact_pair(directory, method, context_weight=0.0, **target_options):
    """Save a target whose logits depend only on the last token, and a drafter that computes the same logits.

    `context_weight` scales the outputs of the target's layers, which the drafter ignores. At 0, every draft is accepted
    at any temperature. At about 0.02, most are, and the target's output depends on its caches.
    """
    if method == "assistant":
        target_options["final_logit_softcapping"] = None
    pair = save_random_pair(directory, method, **target_options)

    def attenuate_layers(tensors):
        output_names = ("post_attention_layernorm", "post_feedforward_layernorm")  # Gemma normalizes each output
        if method != "assistant":
            output_names = ("o_proj", "out_proj", "down_proj")
        for name, tensor in tensors.items():
            if name.startswith("model.layers.") and name.split(".")[-2] in output_names:
                tensor *= context_weight
            elif name.endswith("layer_scalar"):
                tensor.fill_(1)

    edit_tensors(pair.target_directory, attenuate_layers)
    target_tensors = load_file(pair.target_directory / "model.safetensors")
    make_exact = {
        "eagle3": _make_eagle3_exact,
        "mtp": _make_mtp_exact,
        "assistant": _make_assistant_exact,
        "dspark": _make_dspark_exact,
    }
    make_exact[method](pair.drafter_directory or pair.target_directory, target_tensors)
    return pair


def set_eagle3_window(pair, sliding_window):
    """Also split the heads, so that each of two KV heads serves two query heads."""
    config = json.loads((pair.drafter_directory / "config.json").read_text())["transformer_layer_config"]
    config |= {"layer_types": ["sliding_attention"], "sliding_window": sliding_window}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD_SIZE // 2}
    edit_config(pair.drafter_directory, transformer_layer_config=config)
    names = ["layers.0.self_attn.k_proj.weight", "layers.0.self_attn.v_proj.weight"]
    edit_tensors(
        pair.drafter_directory, lambda tensors: tensors.update({name: tensors[name][:HEAD_SIZE] for name in names})
    )


def save_drafter(directory, config, tensors):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, directory / "model.safetensors")


def build_eagle3(method, vocab_size):
    """Return the config and the tensors, in the layout of speculators and with a reduced vocabulary."""
    config = {
        "speculators_model_type": method,
        "transformer_layer_config": DECODER_CONFIG | {"vocab_size": vocab_size},
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
        "norm_before_residual": True,
        "draft_vocab_size": vocab_size // 2,
    }
    shapes = _list_layer_shapes("layers.0", attention_input_size=2 * HIDDEN_SIZE)
    shapes["layers.0.hidden_norm.weight"] = [HIDDEN_SIZE]
    shapes["fc.weight"] = [HIDDEN_SIZE, 3 * HIDDEN_SIZE]
    shapes["norm.weight"] = [HIDDEN_SIZE]
    return config, _make_random_tensors(shapes) | _make_reduced_head(vocab_size)


def build_dflash(method, vocab_size):
    """Return the config and the tensors, in the layout of z-lab and SpecForge."""
    options = {"mask_token_id": 3, "target_layer_ids": [0, 1]}
    config = DECODER_CONFIG | {
        "architectures": [{"dflash": "DFlash", "dspark": "DSpark", "dflash2": "DFlash2"}[method] + "DraftModel"],
        "model_type": "qwen3",
        "vocab_size": vocab_size,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 9,
        "block_size": BLOCK_SIZE,
        "dflash_config": options,
    }
    shapes = {"fc.weight": [HIDDEN_SIZE, 2 * HIDDEN_SIZE], "hidden_norm.weight": [HIDDEN_SIZE]}
    shapes["norm.weight"] = [HIDDEN_SIZE]
    for prefix in ("layers.0", "layers.1"):
        shapes |= _list_layer_shapes(prefix, HIDDEN_SIZE)
        shapes |= {f"{prefix}.self_attn.{name}_norm.weight": [HEAD_SIZE] for name in "qk"}
        for name in ("attention_conv", "mlp_conv") if method == "dflash2" else ():
            shapes[f"{prefix}.{name}.base_kernel"] = [2, 2, HIDDEN_SIZE]
            shapes[f"{prefix}.{name}.kernel_projection.weight"] = [2 * 2 * HIDDEN_SIZE // 16, HIDDEN_SIZE]
    if method == "dspark":
        options |= {"markov_rank": RANK, "enable_confidence_head": True}
        shapes |= {f"markov_head.markov_w{index}.weight": [vocab_size, RANK] for index in (1, 2)}
        shapes |= {"confidence_head.proj.weight": [1, HIDDEN_SIZE + RANK], "confidence_head.proj.bias": [1]}
    if method == "dflash2":
        options |= {"selector_rank": RANK}
        shapes |= {f"candidate_selector.{name}_codebook": [vocab_size, RANK] for name in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = [RANK, HIDDEN_SIZE]
    return config, _make_random_tensors(shapes)


def save_mtp_target(directory, family="qwen3.5", **target_options):
    """Save a Qwen3.5 with an MTP head, and return it without the head."""
    target = save_family(directory, family, **target_options)
    add_mtp_head(directory, f"model.layers.{target.config.layer_types.index('full_attention')}.")
    return target


def add_mtp_head(directory, layer_prefix):
    """Add a random head whose decoder layer has the shapes of the checkpoint's layer `layer_prefix`."""

    def add_head(tensors):
        shapes = {
            name.replace(layer_prefix, "mtp.layers.0."): tensor.shape
            for name, tensor in tensors.items()
            if name.startswith(layer_prefix)
        }
        shapes |= {
            f"mtp.{name}.weight": [HIDDEN_SIZE] for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        shapes["mtp.fc.weight"] = [HIDDEN_SIZE, 2 * HIDDEN_SIZE]
        tensors.update(_make_random_tensors(shapes, norm_mean=0.0))

    edit_tensors(directory, add_head)
    edit_config(directory, mtp_num_hidden_layers=1)


def save_assistant(directory, vocab_size, hidden_size=32, **options):
    """Save and return an assistant for the family "gemma 4"."""
    text_fields = TINY_CONFIG | GEMMA4 | {"vocab_size": vocab_size, "hidden_size": hidden_size}
    text_fields |= {"attention_k_eq_v": False, "final_logit_softcapping": None, "vocab_size_per_layer_input": 0}
    text_fields["use_bidirectional_attention"] = None
    text_config = AutoConfig.for_model("gemma4_text", **text_fields)
    config = Gemma4AssistantConfig(text_config=text_config, backbone_hidden_size=HIDDEN_SIZE, **options)
    assistant = Gemma4AssistantForCausalLM(config)
    masked_embedding = assistant.masked_embedding
    assistant.masked_embedding = None  # its integer buffer cannot be randomized with the weights
    randomize_weights(assistant, seed=1)
    if masked_embedding:
        masked_embedding.token_ordering = torch.randperm(vocab_size)
        assistant.masked_embedding = masked_embedding.requires_grad_(False)
    assistant.save_pretrained(directory)
    return assistant


def _list_layer_shapes(prefix, attention_input_size):
    intermediate_size = DECODER_CONFIG["intermediate_size"]
    shapes = {f"self_attn.{name}_proj": [HIDDEN_SIZE, attention_input_size] for name in "qkv"}
    shapes["self_attn.o_proj"] = [HIDDEN_SIZE, HIDDEN_SIZE]
    shapes |= {f"mlp.{name}_proj": [intermediate_size, HIDDEN_SIZE] for name in ("gate", "up")}
    shapes["mlp.down_proj"] = [HIDDEN_SIZE, intermediate_size]
    shapes |= {"input_layernorm": [HIDDEN_SIZE], "post_attention_layernorm": [HIDDEN_SIZE]}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _make_random_tensors(shapes, norm_mean=1.0):
    torch.manual_seed(1)
    return {
        name: norm_mean + 0.2 * torch.randn(shape) if "norm" in name else torch.randn(shape) * shape[-1] ** -0.5
        for name, shape in shapes.items()
    }


def _make_reduced_head(vocab_size):
    draft_vocab_size = vocab_size // 2
    target_ids = torch.randperm(vocab_size)[:draft_vocab_size].sort().values
    return {
        "lm_head.weight": torch.randn(draft_vocab_size, HIDDEN_SIZE) * HIDDEN_SIZE**-0.5,
        "d2t": target_ids - torch.arange(draft_vocab_size),
        "t2d": torch.isin(torch.arange(vocab_size), target_ids),
    }


def _get_head_weight(target_tensors):
    return target_tensors.get("lm_head.weight", target_tensors["model.embed_tokens.weight"])


def _make_eagle3_exact(directory, target_tensors):
    """Only attention carries the embedding into the residual stream, so each row attends to itself.

    With equal and constant queries and keys, RoPE gives the highest score to a distance of 0.
    """
    vocab_size = len(target_tensors["model.embed_tokens.weight"])
    target_ids = torch.randperm(vocab_size)

    def edit(tensors):
        del tensors["t2d"]
        for name in ("hidden_norm", "self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj"):
            tensors[f"layers.0.{name}.weight"].zero_()
        tensors["layers.0.input_layernorm.weight"].fill_(1)
        tensors["layers.0.self_attn.v_proj.weight"] = torch.eye(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        tensors["layers.0.self_attn.o_proj.weight"] = torch.eye(HIDDEN_SIZE)
        for name, bias in {"q": 10.0, "k": 10.0, "v": 0.0, "o": 0.0}.items():
            tensors[f"layers.0.self_attn.{name}_proj.bias"] = torch.full([HIDDEN_SIZE], bias)
        tensors["norm.weight"] = target_tensors["model.norm.weight"]
        tensors["lm_head.weight"] = _get_head_weight(target_tensors)[target_ids]
        tensors["d2t"] = target_ids - torch.arange(vocab_size)

    edit_tensors(directory, edit)
    decoder_config = DECODER_CONFIG | {"vocab_size": vocab_size, "attention_bias": True}
    edit_config(directory, transformer_layer_config=decoder_config, draft_vocab_size=vocab_size)


def _make_mtp_exact(directory, target_tensors):
    def edit(tensors):
        for name in ("pre_fc_norm_embedding", "layers.0.self_attn.o_proj", "layers.0.mlp.down_proj"):
            tensors[f"mtp.{name}.weight"].zero_()  # this family's norms scale by 1 + weight
        tensors["mtp.fc.weight"] = torch.eye(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()

    edit_tensors(directory, edit)


def _make_assistant_exact(directory, target_tensors):
    save_assistant(directory, len(target_tensors["model.embed_tokens.weight"]), HIDDEN_SIZE)

    def edit(tensors):
        for name, tensor in tensors.items():
            if "post_attention_layernorm" in name or "post_feedforward_layernorm" in name:
                tensor.zero_()
            elif name.endswith("layer_scalar"):
                tensor.fill_(1)
        tensors["pre_projection.weight"] = torch.eye(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        tensors["model.norm.weight"] = target_tensors["model.norm.weight"]
        tensors["model.embed_tokens.weight"] = _get_head_weight(target_tensors)

    edit_tensors(directory, edit)


def _make_dspark_exact(directory, target_tensors):
    """The backbone's logits are 0, and the Markov head is the target's final norm and head."""
    embeddings = target_tensors["model.embed_tokens.weight"]

    def edit(tensors):
        tensors["norm.weight"].zero_()
        normalized = torch.rms_norm(embeddings, [HIDDEN_SIZE], target_tensors["model.norm.weight"], eps=1e-6)
        tensors["markov_head.markov_w1.weight"] = normalized
        tensors["markov_head.markov_w2.weight"] = _get_head_weight(target_tensors)
        tensors["confidence_head.proj.weight"] = torch.zeros(1, 2 * HIDDEN_SIZE)
        tensors["confidence_head.proj.bias"].fill_(5)

    edit_tensors(directory, edit)
    options = json.loads((directory / "config.json").read_text())["dflash_config"]
    edit_config(directory, dflash_config=options | {"markov_rank": HIDDEN_SIZE})
