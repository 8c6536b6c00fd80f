"""The soak test's random checkpoints: a Qwen3.5 with a vision tower and an MTP head, and its adapters."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.harness.random_adapter import save_random_adapter
from benchmarks.harness.tiny_model import TINY_CONFIG, randomize_weights, save_tiny_tokenizer

_HIDDEN_SIZE = TINY_CONFIG["hidden_size"]
_TEXT_CONFIG = TINY_CONFIG | {
    "max_position_embeddings": 8192,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
}
_VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 2,
    "out_hidden_size": _HIDDEN_SIZE,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
_PROCESSOR_CONFIG = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '[<|image_pad|>]' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_ATTENTION_LAYER_PREFIX = "model.language_model.layers.1."
_LAYER_OUTPUT_SUFFIXES = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
# The MTP head predicts the model without its layers. At this scale, drafts are both accepted and rejected.
_LAYER_OUTPUT_SCALE = 0.05
_ADAPTER_RANK = 8


def save_generative_model(directory: Path, tokenizer_directory: Path) -> None:
    token_config = save_tiny_tokenizer(directory, tokenizer_directory)
    image_token_id = _add_image_token(directory)
    config = AutoConfig.for_model(
        "qwen3_5", text_config=_TEXT_CONFIG | token_config, vision_config=_VISION_CONFIG, image_token_id=image_token_id
    )
    randomize_weights(AutoModelForImageTextToText.from_config(config)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR_CONFIG))
    (directory / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    weights_path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights_path).items()}
    for name, tensor in tensors.items():
        if name.endswith(_LAYER_OUTPUT_SUFFIXES):
            tensor *= _LAYER_OUTPUT_SCALE
    save_file(tensors | _build_mtp_tensors(tensors), weights_path)


def save_adapters(model_directory: Path, root_directory: Path, names: tuple[str, ...]) -> None:
    for seed, name in enumerate(names):
        save_random_adapter(model_directory, root_directory / name, _ADAPTER_RANK, seed)


def _add_image_token(directory: Path) -> int:
    """Rename the last special token to Qwen's image token, and return its id."""
    token = json.loads((directory / "tokenizer.json").read_text())["added_tokens"][-1]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        path = directory / name
        path.write_text(path.read_text().replace(token["content"], "<|image_pad|>"))
    return token["id"]


def _build_mtp_tensors(model_tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return an MTP head that passes the token's embedding through a copy of the attention layer and the final norm."""
    tensors = {
        name.replace(_ATTENTION_LAYER_PREFIX, "mtp.layers.0."): tensor.clone()
        for name, tensor in model_tensors.items()
        if name.startswith(_ATTENTION_LAYER_PREFIX)
    }
    for name in ("embedding", "hidden"):
        tensors[f"mtp.pre_fc_norm_{name}.weight"] = torch.zeros(_HIDDEN_SIZE)  # Qwen3.5's norms scale by 1 + weight
    tensors["mtp.fc.weight"] = torch.eye(_HIDDEN_SIZE, 2 * _HIDDEN_SIZE)
    tensors["mtp.norm.weight"] = model_tensors["model.language_model.norm.weight"].clone()
    return tensors
