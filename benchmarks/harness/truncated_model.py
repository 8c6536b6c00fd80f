"""Saves a few layers of a published config at its real width, with random weights in the published format."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

VOCAB_SIZE = 1024
_EXPERT_COUNT_FIELDS = ("num_experts", "num_local_experts")
_MXFP4_GROUP_SIZE = 32
_MXFP4_EXPONENTS = (118, 122)  # a half-open range; the weights' deviation is then about 0.02, as for the others


def save_truncated_model(
    config_directory: Path, output_directory: Path, device: str, min_num_layers: int, max_experts_per_choice: int
) -> tuple[Any, str | None]:
    """Return the bfloat16 transformers model, and the checkpoint's format: "mxfp4", "fp8" (block-scaled) or None."""
    full_config = json.loads((config_directory / "config.json").read_text())
    quantization_config = full_config.pop("quantization_config", {})
    config = _truncate_config(full_config.get("text_config", full_config), min_num_layers, max_experts_per_choice)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).eval()
    tensors = model.state_dict()
    checkpoint_format = quantization_config.get("quant_method")
    if checkpoint_format == "mxfp4":
        _generate_mxfp4_experts(model, tensors)
    elif checkpoint_format == "fp8" and quantization_config.get("weight_block_size"):
        _quantize_fp8_blocks(tensors, *quantization_config["weight_block_size"])
    else:
        checkpoint_format = None
    model.save_pretrained(output_directory, state_dict=tensors)
    if checkpoint_format:
        config_path = output_directory / "config.json"
        saved_config = json.loads(config_path.read_text())
        config_path.write_text(json.dumps(saved_config | {"quantization_config": quantization_config}))
    return model, checkpoint_format


def _truncate_config(config: dict[str, Any], min_num_layers: int, max_experts_per_choice: int) -> dict[str, Any]:
    """Keep one layer of each type, in their order."""
    config = config | {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    layer_types = list(dict.fromkeys(config.get("layer_types") or []))
    config["num_hidden_layers"] = max(min_num_layers, len(layer_types))
    if layer_types:
        config["layer_types"] = (layer_types * min_num_layers)[: config["num_hidden_layers"]]
    for name in _EXPERT_COUNT_FIELDS:
        if config.get(name):
            top_k = config.get("num_experts_per_tok") or config["top_k_experts"]
            config[name] = min(config[name], max_experts_per_choice * top_k)
    return config


def _generate_mxfp4_experts(model: Any, tensors: dict[str, Tensor]) -> None:
    """Replace the experts' weights by random codes, and overwrite the model's parameters with their exact values."""
    for name in [name for name in tensors if name.endswith("_proj")]:
        num_experts, input_size, output_size = tensors[name].shape
        # Column-major, because a CPU multiplies by row-major bfloat16 weights about 20 times more slowly.
        weight = tensors.pop(name).view(num_experts, output_size, input_size).mT
        model.get_parameter(name).data = weight
        shape = (num_experts, output_size, input_size // _MXFP4_GROUP_SIZE)
        blocks = torch.randint(256, (*shape, _MXFP4_GROUP_SIZE // 2), dtype=torch.uint8, device=weight.device)
        exponents = torch.randint(*_MXFP4_EXPONENTS, shape, dtype=torch.uint8, device=weight.device)
        for expert in range(num_experts):  # one at a time bounds the temporaries
            weight[expert] = convert_moe_packed_tensors(blocks[expert][None], exponents[expert][None])[0]
        tensors[f"{name}_blocks"] = blocks
        tensors[f"{name}_scales"] = exponents


def _quantize_fp8_blocks(tensors: dict[str, Tensor], block_rows: int, block_columns: int) -> None:
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        blocks = tensors[name].float().unflatten(1, (-1, block_columns)).unflatten(0, (-1, block_rows))
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0]
