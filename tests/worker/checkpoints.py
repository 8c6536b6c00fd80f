"""Creates and edits tiny random checkpoints."""

import json

from safetensors.torch import load_file, save_file

from benchmarks.harness.tiny_model import TINY_CONFIG, randomize_weights, save_checkpoint

__all__ = ["TINY_CONFIG", "edit_config", "edit_tensors", "randomize_weights", "save_checkpoint"]


def edit_config(directory, **config_fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config_fields))


def edit_tensors(directory, edit):
    """Rewrite model.safetensors after calling `edit`, which mutates the dict of tensors."""
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
