"""Reduces the hidden states of each sequence to one vector, and applies the modules that follow the pooling."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from actors.checkpoint import get_model_directory
from actors.errors import ModelLoadError
from actors.pooling_config import PoolingConfig, PoolingMode, VectorModule
from actors.protocol.pooling import EncoderBatch
from actors.settings import ModelSettings
from actors.worker.kernels.transfer import copy_to_device
from actors.worker.loading.safetensors_reader import CheckpointReader, create_checkpoint_reader
from actors.worker.loading.sharding import DimShard

VectorFunction = Callable[[Tensor], Tensor]  # maps float32 [num_seqs, width] to float32 [num_seqs, another width]

_DENSE_ACTIVATIONS = {
    module_class.__name__: module_class
    for module_class in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}


def pool_hidden_states(hidden_states: Tensor, batch: EncoderBatch, modes: tuple[PoolingMode, ...]) -> Tensor:
    """Return float32 [num_seqs, len(modes) * hidden_size], without synchronizing with the device."""
    hidden_states = hidden_states.float().contiguous()
    return torch.cat([_pool_by_mode(hidden_states, batch, mode) for mode in modes], dim=1)


def _pool_by_mode(hidden_states: Tensor, batch: EncoderBatch, mode: PoolingMode) -> Tensor:
    device = hidden_states.device
    if mode == "cls":
        return hidden_states[copy_to_device(batch.query_start_loc[:-1] + batch.pooling_starts, device)]
    if mode == "lasttoken":
        return hidden_states[copy_to_device(batch.query_start_loc[1:] - 1, device)]
    seq_lens = np.diff(batch.query_start_loc)
    rows = np.flatnonzero(batch.positions >= batch.pooling_starts.repeat(seq_lens))
    row_counts = seq_lens - batch.pooling_starts
    offsets = row_counts.cumsum() - row_counts
    # Unlike `index_add`, `embedding_bag` sums in a fixed order on a GPU.
    bags = (copy_to_device(rows, device), hidden_states, copy_to_device(offsets, device))
    if mode == "max":
        return F.embedding_bag(*bags, mode="max")
    weights = batch.positions[rows] + 1.0 if mode == "weightedmean" else np.ones(len(rows))
    totals = np.add.reduceat(weights, offsets)
    weights /= (np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals).repeat(row_counts)
    return F.embedding_bag(*bags, mode="sum", per_sample_weights=copy_to_device(weights.astype(np.float32), device))


def load_linear(
    reader: CheckpointReader, name: str, output_size: int, input_size: int, has_bias: bool
) -> VectorFunction:
    """Load a layer that runs once per sequence, and so stays in float32 torch."""
    rows = DimShard.unsharded(output_size)
    weight = reader.read(f"{name}.weight", rows, DimShard.unsharded(input_size)).float()
    bias = reader.read(f"{name}.bias", rows).float() if has_bias else None
    return lambda vectors: F.linear(vectors, weight, bias)


def load_vector_modules(settings: ModelSettings, config: PoolingConfig, device: torch.device) -> list[VectorFunction]:
    directory = get_model_directory(settings, weights=True)
    return [_load_vector_module(settings, module, directory / module.path, device) for module in config.modules]


def _load_vector_module(
    settings: ModelSettings, module: VectorModule, directory: Path, device: torch.device
) -> VectorFunction:
    if module.module_type == "Normalize":
        return F.normalize
    options = module.options
    reader = create_checkpoint_reader(settings, directory, device)
    if module.module_type == "LayerNorm":
        size = DimShard.unsharded(options["dimension"])
        weight = reader.read("norm.weight", size).float()
        bias = reader.read("norm.bias", size).float()
        return lambda vectors: F.layer_norm(vectors, weight.shape, weight, bias)
    activation_name = options.get("activation_function", "Tanh").rpartition(".")[2]
    if activation_name not in _DENSE_ACTIVATIONS:
        raise ModelLoadError(f"the activation_function {activation_name} of {module.path} is not implemented")
    activation = _DENSE_ACTIVATIONS[activation_name]()
    output_size = options["out_features"]
    input_size = options["in_features"]
    linear = load_linear(reader, "linear", output_size, input_size, has_bias=options.get("bias", True))
    if not options.get("use_residual"):
        return lambda vectors: activation(linear(vectors))
    residual: VectorFunction = nn.Identity()
    if input_size != output_size:
        residual = load_linear(reader, "residual", output_size, input_size, has_bias=False)
    return lambda vectors: activation(linear(vectors)) + residual(vectors)


def finish_vectors(vectors: Tensor, functions: list[VectorFunction]) -> Callable[[], np.ndarray]:
    """Apply `functions` in order, and start the copy to the host. The returned function waits for it."""
    for function in functions:
        vectors = function(vectors)
    if not vectors.is_cuda:
        return vectors.numpy
    host_vectors = torch.empty(vectors.shape, dtype=vectors.dtype, pin_memory=True).copy_(vectors, non_blocking=True)
    copy_event = torch.cuda.Event()
    copy_event.record()

    def wait_for_vectors() -> np.ndarray:
        copy_event.synchronize()
        return host_vectors.numpy()

    return wait_for_vectors
