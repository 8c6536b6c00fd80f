"""Gemma 4's per-layer embeddings: a second table gives each decoder layer an input of its own for every token."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations
from actors.worker.layers.base import Layer
from actors.worker.layers.residual import ResidualStream
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader


@dataclass(frozen=True)
class PerLayerInputConfig:
    size: int  # of one layer's input
    num_layers: int
    vocab_size: int
    pad_token_id: int
    placeholder_token_ids: tuple[int, ...]  # of images and audio, which are looked up as the pad token

    @property
    def total_size(self) -> int:
        return self.num_layers * self.size


class PerLayerEmbedding:
    """Computes the inputs of all layers: the token's row of the table, plus a projection of its main embedding."""

    def __init__(self, config: PerLayerInputConfig, hidden_size: int, rms_norm_eps: float) -> None:
        self.config = config
        self._hidden_size = hidden_size
        self._rms_norm_eps = rms_norm_eps

    def load_weights(self, loader: WeightLoader) -> None:
        config = self.config
        name = "model.embed_tokens_per_layer"
        columns = DimShard.unsharded(config.total_size)
        rows = loader.get_shard(config.vocab_size)
        table = loader.load_dequantized(name, rows, columns)
        pad_rows = DimShard(config.vocab_size, config.pad_token_id, config.pad_token_id + 1)
        for token_id in config.placeholder_token_ids:
            if rows.start <= token_id < rows.stop:
                table[token_id - rows.start] = loader.load_dequantized(name, pad_rows, columns)[0]
        self.vocab_start_index = rows.start
        self.table = loader.pack_embedding(table, len(rows))
        self.projection = loader.load_unquantized_linear([("model.per_layer_model_projection", columns)])
        self._norm_weight = loader.load_norm_weight("model.per_layer_projection_norm", config.size)
        self._table_scale = torch.tensor(config.size**0.5, dtype=loader.backend.dtype).item()  # rounded, as trained

    def forward(self, backend: KernelBackend, stream: ResidualStream) -> Activations:
        """`stream.residual` must be the input of the first layer."""
        table_rows = stream.all_reduce(backend.embed(self.table, self.vocab_start_index))
        return backend.call_torch(self._combine, backend.linear(stream.residual, self.projection), table_rows)

    def _combine(self, projected: Tensor, table_rows: Tensor) -> Tensor:
        size = self.config.size
        scaled = projected.float().unflatten(1, (-1, size)) * self._hidden_size**-0.5
        normalized = F.rms_norm(scaled, (size,), self._norm_weight, self._rms_norm_eps).flatten(1)
        return torch.add(normalized, table_rows, alpha=self._table_scale).mul_(2**-0.5)


class PerLayerInputBlock(Layer):
    """Gates one layer's input by the residual stream. It is small, so every rank runs all of it, with no all-reduce."""

    def __init__(self, name: str, layer_index: int, config: PerLayerInputConfig) -> None:
        self.name = name
        self._size = config.size
        self._columns = slice(layer_index * config.size, (layer_index + 1) * config.size)

    @property
    def activation_width(self) -> int:
        return 2 * self._size

    def count_params(self, hidden_size: int) -> ParamCounts:
        return {
            f"{self.name}.per_layer_input_gate": hidden_size * self._size,
            f"{self.name}.per_layer_projection": hidden_size * self._size,
        }

    def supports_tp_size(self, tp_size: int, alignment: int) -> bool:
        return self._size % alignment == 0

    def load_weights(self, loader: WeightLoader) -> None:
        input_dim = DimShard.unsharded(self._size)
        self.gate = loader.load_linear([(f"{self.name}.per_layer_input_gate", input_dim)], loader.hidden_dim)
        self.projection = loader.load_linear([(f"{self.name}.per_layer_projection", loader.hidden_dim)], input_dim)
        self.output_norm = loader.load_norm(f"{self.name}.post_per_layer_input_norm")

    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        """Return the gate, before its activation."""
        return backend.linear(hidden_states, self.gate)

    def add_to_stream(self, backend: KernelBackend, stream: ResidualStream, scale: float) -> None:
        """Add the gated input to `stream`, and multiply the sum by `scale`."""
        stream.apply_norm(self.output_norm)  # only for its pending addition: the gate reads the unnormalized stream
        gated = backend.call_torch(self._apply_gate, self.forward(backend, stream.residual), stream.per_layer_inputs)
        stream.add_output(backend.linear(gated, self.projection), self.output_norm, scale)

    def _apply_gate(self, gate: Tensor, per_layer_inputs: Tensor) -> Tensor:
        return F.gelu(gate, approximate="tanh").mul_(per_layer_inputs[:, self._columns])
