"""Reads, quantizes and packs one rank's shard of each weight, one weight at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.checkpoint import get_model_directory
from actors.common.logging import logger
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activation, PackedWeight, RMSNormParams
from actors.worker.loading.quant_policy import QuantPolicy
from actors.worker.loading.safetensors_reader import CheckpointReader, create_checkpoint_reader
from actors.worker.loading.sharding import DimShard
from actors.worker.quantization.quantize import quantize
from actors.worker.quantization.quantized_weight import (
    MIN_GROUP_SIZE,
    QuantizedWeight,
    QuantScheme,
    Weight,
    concat_weights,
    dequantize,
    has_same_layout,
    select_rows,
)

# The checkpoint's linear layers that are fused into one, each as its name and the rows to load. They share an input.
OutputShards = list[tuple[str, DimShard]]


class Embeddings(NamedTuple):
    vocab_start_index: int  # the first token of this rank's vocabulary shard
    embed_tokens: PackedWeight
    lm_head: PackedWeight


class WeightLoader:
    def __init__(
        self,
        settings: ModelSettings,
        backend: KernelBackend,
        rank: int,
        policy: QuantPolicy,
        *,
        hidden_size: int,
        rms_norm_eps: float,
        norm_weight_offset: float,
    ) -> None:
        self.backend = backend
        self.rank = rank
        self.tp_size = settings.tensor_parallel_size
        self.policy = policy
        self.hidden_dim = DimShard.unsharded(hidden_size)
        # Hooks for LoRA. The first changes each weight before it is quantized, and the second wraps each packed layer.
        self.merge_adapter: Callable[[Weight, str, DimShard, DimShard], Weight] | None = None
        self.add_lora_slots: Callable[[PackedWeight, OutputShards, DimShard, Tensor | None], PackedWeight] | None = None
        self._settings = settings
        self._rms_norm_eps = rms_norm_eps
        self._norm_weight_offset = norm_weight_offset

    @cached_property
    def reader(self) -> CheckpointReader:
        """The first access downloads the weights."""
        directory = get_model_directory(self._settings, weights=True)
        reader = create_checkpoint_reader(self._settings, directory, self.backend.device)
        reader.ignore_suffixes(self.policy.checkpoint_format.ignored_suffixes)
        return reader

    def get_shard(self, num_units: int, unit_size: int = 1) -> DimShard:
        """Return this rank's shard of `num_units` indivisible units. Adjacent ranks replicate a unit if too few."""
        start = self.rank * num_units // self.tp_size
        stop = max(start + 1, (self.rank + 1) * num_units // self.tp_size)
        return DimShard(num_units * unit_size, start * unit_size, stop * unit_size)

    def get_intermediate_shard(self, intermediate_size: int) -> DimShard:
        """Return this rank's shard of an MLP. Shards may differ in size, so that none splits a quantization group."""
        is_groupable = intermediate_size % MIN_GROUP_SIZE == 0 and intermediate_size >= MIN_GROUP_SIZE * self.tp_size
        unit_size = MIN_GROUP_SIZE if is_groupable else 1
        return self.get_shard(intermediate_size // unit_size, unit_size)

    def load_float32(self, name: str, *shards: DimShard) -> Tensor:
        return self.reader.read(name, *shards).float()

    def load_vector(self, name: str, shard: DimShard) -> PackedWeight:
        return self.backend.pack_vector(self.load_float32(name, shard))

    def load_norm_weight(self, name: str, size: int) -> Tensor:
        return self.load_float32(f"{name}.weight", DimShard.unsharded(size)) + self._norm_weight_offset

    def load_norm(self, name: str) -> RMSNormParams:
        """Load an RMSNorm over the hidden dimension."""
        return self.build_norm(self.load_norm_weight(name, self.hidden_dim.size))

    def build_norm(self, weight: Tensor) -> RMSNormParams:
        return RMSNormParams(self.backend.pack_vector(weight), self._rms_norm_eps)

    def load_linear(
        self,
        outputs: OutputShards,
        inputs: DimShard,
        *,
        has_bias: bool = False,
        activation: Activation | None = None,
        row_permutation: Tensor | None = None,
    ) -> PackedWeight:
        """Fuse `outputs` into one linear layer, whose row i is row `row_permutation[i]` of their concatenation."""
        weight, bias = self._load_fused_weight(outputs, inputs, has_bias, row_permutation)
        layer = self.backend.pack_linear(weight, bias, activation)
        return self.add_lora_slots(layer, outputs, inputs, row_permutation) if self.add_lora_slots else layer

    def load_encoder_linear(self, outputs: OutputShards, inputs: DimShard, *, has_bias: bool) -> PackedWeight:
        """Like `load_linear`, for a text or vision encoder."""
        return self.backend.pack_encoder_linear(*self._load_fused_weight(outputs, inputs, has_bias, None))

    def load_unquantized_linear(self, outputs: OutputShards, *, has_bias: bool = False) -> PackedWeight:
        """Load a small layer that is sensitive to rounding, such as a router. Its input is the hidden state."""
        weight = torch.cat([self.load_dequantized(name, rows, self.hidden_dim) for name, rows in outputs])
        layer = self.backend.pack_linear(weight, self._load_bias(outputs, has_bias))
        return self.add_lora_slots(layer, outputs, self.hidden_dim, None) if self.add_lora_slots else layer

    def load_expert_linears(
        self,
        name: str,
        num_experts: int,
        outputs: OutputShards,
        inputs: DimShard,
        *,
        has_bias: bool = False,
        activation: Activation | None = None,
        row_permutation: Tensor | None = None,
        is_transposed: bool = False,
    ) -> list[PackedWeight]:
        """Like `load_linear`, for each expert of the module `name`. The names in `outputs` are relative to an expert.

        With `is_transposed`, the weights are unquantized and stored as [input_size, output_size].
        """
        weights = []
        biases = []
        for index in range(num_experts):
            expert_outputs = [(f"{name}.{index}.{layer_name}", rows) for layer_name, rows in outputs]
            weight, bias = self._load_fused_weight(expert_outputs, inputs, has_bias, row_permutation, is_transposed)
            weights.append(weight)
            biases.append(bias)
        return [
            self.backend.pack_linear(weight, bias, activation)
            for weight, bias in zip(_unify_expert_layouts(name, weights), biases, strict=True)
        ]

    def load_embeddings(self, vocab_size: int, tie_word_embeddings: bool) -> Embeddings:
        """Load this rank's vocabulary shard, padded so that it has the same number of rows on all ranks."""
        num_rows = ceil_div(vocab_size, self.tp_size)
        embedding_weight = self.load_vocab_shard("model.embed_tokens", vocab_size)
        lm_head_weight = None
        if not tie_word_embeddings or "lm_head.weight" in self.reader:
            lm_head_weight = self.load_vocab_shard("lm_head", vocab_size)
        embed_tokens = self.pack_embedding(embedding_weight, num_rows)
        # As in transformers, a stored lm_head that differs from the embedding overrides `tie_word_embeddings`.
        if lm_head_weight is None or (tie_word_embeddings and torch.equal(lm_head_weight, embedding_weight)):
            return Embeddings(self.rank * num_rows, embed_tokens, lm_head=embed_tokens)
        return Embeddings(self.rank * num_rows, embed_tokens, lm_head=self.pack_embedding(lm_head_weight, num_rows))

    def load_vocab_shard(self, name: str, vocab_size: int) -> Tensor:
        rows, _ = self._get_vocab_shard(vocab_size)
        return self.load_dequantized(name, rows, self.hidden_dim)

    def load_lm_head(self, name: str, vocab_size: int, bias_scale: float | None) -> PackedWeight:
        """Like `load_embeddings`, for a head alone. It has a bias, multiplied by `bias_scale`, unless that is None."""
        rows, num_rows = self._get_vocab_shard(vocab_size)
        weight = self.load_dequantized(name, rows, self.hidden_dim)
        if bias_scale is None:
            return self.pack_embedding(weight, num_rows)
        bias = self.load_float32(f"{name}.bias", rows) * bias_scale
        padding = (0, num_rows - len(rows))
        return self.backend.pack_linear(F.pad(weight, (0, 0, *padding)), F.pad(bias, padding))

    def _get_vocab_shard(self, vocab_size: int) -> tuple[DimShard, int]:
        """Return this rank's tokens, and the number of rows that every rank pads them to."""
        num_rows = ceil_div(vocab_size, self.tp_size)
        return DimShard(vocab_size, self.rank * num_rows, min(vocab_size, (self.rank + 1) * num_rows)), num_rows

    def pack_embedding(self, weight: Tensor, num_rows: int) -> PackedWeight:
        if len(weight) < num_rows:
            weight = F.pad(weight, (0, 0, 0, num_rows - len(weight)))
        scheme = self.policy.embedding_scheme
        return self.backend.pack_embedding(quantize(weight, scheme) if scheme else weight)

    def load_dequantized(self, name: str, rows: DimShard, columns: DimShard) -> Tensor:
        weight = self._load_weight(name, rows, columns, scheme=None)
        return weight if isinstance(weight, Tensor) else dequantize(weight).to(self.backend.dtype)

    def _load_fused_weight(
        self,
        outputs: OutputShards,
        inputs: DimShard,
        has_bias: bool,
        row_permutation: Tensor | None,
        is_transposed: bool = False,
    ) -> tuple[Weight, Tensor | None]:
        names = [name for name, _ in outputs]
        scheme = self.policy.select_layer_scheme(names[0])
        components = [self._load_weight(name, rows, inputs, scheme, is_transposed) for name, rows in outputs]
        weight = concat_weights(components, self.backend.dtype)
        if isinstance(weight, Tensor) and any(isinstance(component, QuantizedWeight) for component in components):
            logger.warning("%s have different quantization layouts, so they are dequantized", ", ".join(names))
        bias = self._load_bias(outputs, has_bias)
        if inputs.start != 0:  # the outputs of a row-parallel layer are all-reduced, so only one rank adds the bias
            bias = None
        if row_permutation is None:
            return weight, bias
        return select_rows(weight, row_permutation), None if bias is None else bias[row_permutation]

    def _load_weight(
        self, name: str, rows: DimShard, columns: DimShard, scheme: QuantScheme | None, is_transposed: bool = False
    ) -> Weight:
        checkpoint_format = self.policy.checkpoint_format
        read_weight = checkpoint_format.read_transposed_weight if is_transposed else checkpoint_format.read_weight
        weight = read_weight(self.reader, name, rows, columns)
        if self.merge_adapter:
            weight = self.merge_adapter(weight, name, rows, columns)
        if isinstance(weight, QuantizedWeight):
            return weight
        return quantize(weight, scheme) if scheme else weight.to(self.backend.dtype)

    def _load_bias(self, outputs: OutputShards, has_bias: bool) -> Tensor | None:
        if has_bias:
            return torch.cat([self.load_float32(f"{name}.bias", rows) for name, rows in outputs])
        # AutoGPTQ wrote a zero bias for every layer. A nonzero one is marked as unused, which fails the load.
        for name, _ in outputs:
            bias_name = f"{name}.bias"
            if bias_name in self.reader and self.reader.read(bias_name).any():
                self.reader.unused_names.add(bias_name)
        return None


def _unify_expert_layouts(name: str, weights: Sequence[Weight]) -> Sequence[Weight]:
    """Convert the scales of `weights` to one dtype. One kernel reads all experts, so they must share a layout."""
    quantized_weights = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized_weights:
        return weights
    first_weight = quantized_weights[0]
    has_one_layout = all(has_same_layout(first_weight, weight) for weight in weights)
    if first_weight.input_permutation is not None or not has_one_layout:
        raise ModelLoadError(
            f"{name} are in act order or have different quantization layouts, which is not implemented"
        )
    scale_dtype = max((weight.scales.dtype for weight in quantized_weights), key=lambda dtype: dtype.itemsize)
    return [replace(weight, scales=weight.scales.to(scale_dtype)) for weight in quantized_weights]
