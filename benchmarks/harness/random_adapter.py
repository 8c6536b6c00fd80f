"""Random LoRA adapters in PEFT's format, for a model whose weights need not be present."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from actors.peft_files import CONFIG_FILE_NAME, WEIGHTS_FILE_NAME


def save_random_adapter(model_directory: Path, directory: Path, rank: int, seed: int) -> None:
    """Save a float32 adapter that targets every linear layer except lm_head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_directory))
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            for matrix, shape in (("A", (rank, module.in_features)), ("B", (module.out_features, rank))):
                weight = 0.02 * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{name}.lora_{matrix}.weight"] = weight
    directory.mkdir(parents=True)
    save_file(tensors, directory / WEIGHTS_FILE_NAME)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "base_model_name_or_path": str(model_directory)}
    (directory / CONFIG_FILE_NAME).write_text(json.dumps(config))
