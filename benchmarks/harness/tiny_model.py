"""Tiny random checkpoints, saved by transformers."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TINY_CONFIG = {
    "vocab_size": 301,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_TRUNCATED_VOCAB_SIZE = 4096


def randomize_weights[Model: torch.nn.Module](model: Model, seed: int = 0) -> Model:
    """Randomize every tensor in place, because the default ones and zeros of norms and biases would hide bugs."""
    torch.manual_seed(seed)
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        if name.endswith("A_log"):
            tensor.normal_(mean=-3, std=2)  # so that some recurrent states decay slowly
            continue
        mean = tensor.mean().item() if "norm" in name or "scal" in name else 0.0
        std = tensor.shape[-1] ** -0.5 if tensor.ndim > 1 and "bias" not in name else 0.2
        tensor.normal_(mean, std)
    return model


def save_checkpoint(
    directory: Path, model_type: str = "llama", tokenizer: Path | None = None, seed: int = 0, **config_overrides: Any
) -> Any:
    """Save a random float32 model and return it. `tokenizer` is a model directory to copy the tokenizer from."""
    config = dict(TINY_CONFIG)
    if tokenizer:
        config |= _copy_tokenizer(directory, tokenizer)
    config |= config_overrides
    model = randomize_weights(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config)), seed)
    model.save_pretrained(directory)
    return model


def save_tiny_model(directory: Path, tokenizer_directory: Path) -> None:
    """Save a servable model whose forward pass costs little compared with the rest of the server."""
    save_checkpoint(directory, max_position_embeddings=8192, **save_tiny_tokenizer(directory, tokenizer_directory))


def save_tiny_tokenizer(directory: Path, tokenizer_directory: Path) -> dict[str, Any]:
    """Save the lowest ids of a BPE tokenizer, and return the fields of config.json that describe them.

    They are the special tokens, the bytes and the most frequent merges.
    """
    token_config = _copy_tokenizer(directory, tokenizer_directory)
    tokenizer_path = directory / "tokenizer.json"
    document = json.loads(tokenizer_path.read_text())
    bpe = document["model"]
    bpe["vocab"] = {token: token_id for token, token_id in bpe["vocab"].items() if token_id < _TRUNCATED_VOCAB_SIZE}
    bpe["merges"] = [merge for merge in bpe["merges"] if "".join(merge).replace(" ", "") in bpe["vocab"]]
    tokenizer_path.write_text(json.dumps(document))
    return token_config | {"vocab_size": _TRUNCATED_VOCAB_SIZE}


def _copy_tokenizer(directory: Path, tokenizer_directory: Path) -> dict[str, Any]:
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_directory / name, directory / name)
    source_config = json.loads((tokenizer_directory / "config.json").read_text())
    return {key: source_config[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
