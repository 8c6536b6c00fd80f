"""BERT, RoBERTa and XLM-RoBERTa on Headrace's kernels."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from actors.pooling_config import PoolingConfig
from actors.protocol.pooling import EncoderBatch
from actors.settings import ModelSettings
from actors.worker.kernels.encoder import EncoderBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.specs import Activations, AttentionSpec, LayerNormParams, PackedWeight
from actors.worker.kernels.transfer import copy_to_device
from actors.worker.loading.quant_policy import QuantPolicy
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.config import check_supported
from actors.worker.pooling.pooler import VectorFunction, load_linear, pool_hidden_states

BERT_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
_REQUIRED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("max_position_embeddings", "type_vocab_size"),
)
_EMBEDDING_SIZE_FIELDS = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
_DEFAULT_LAYER_NORM_EPS = 1e-12
_DEFAULT_ROBERTA_PAD_TOKEN_ID = 1


def is_native_bert(model_config: dict[str, Any]) -> bool:
    """Return False for the variants that only transformers' code runs."""
    if model_config.get("model_type") not in BERT_MODEL_TYPES:
        return False
    # transformers 5 ignores this field, so it would give wrong results too.
    check_supported("position_embedding_type", model_config.get("position_embedding_type", "absolute"), ("absolute",))
    has_sizes = all(model_config.get(name) for name in _REQUIRED_FIELDS)
    return has_sizes and model_config.get("hidden_act", "gelu") == "gelu" and not model_config.get("is_decoder")


@dataclass(frozen=True)
class _BertLayer:
    qkv_proj: PackedWeight
    o_proj: PackedWeight
    attention_norm: LayerNormParams
    up_proj: PackedWeight
    down_proj: PackedWeight
    output_norm: LayerNormParams


class BertEncoder:
    """Implements `Encoder`."""

    def __init__(self, settings: ModelSettings, config: PoolingConfig, backend: EncoderBackend) -> None:
        model_config = config.model_config
        self.backend = backend
        self._settings = settings
        self._config = config
        self._hidden_size = model_config["hidden_size"]
        self._intermediate_size = model_config["intermediate_size"]
        self._num_layers = model_config["num_hidden_layers"]
        self._is_roberta = model_config["model_type"] != "bert"
        self._pad_token_id = model_config.get("pad_token_id", _DEFAULT_ROBERTA_PAD_TOKEN_ID)
        num_heads = model_config["num_attention_heads"]
        head_size = self._hidden_size // num_heads
        self._attention_spec = AttentionSpec(num_heads, num_heads, head_size, scale=head_size**-0.5)
        self.vocab_size = model_config["vocab_size"]
        self.num_positions = model_config["max_position_embeddings"]
        if self._is_roberta:
            self.num_positions -= self._pad_token_id + 1
        quantization_config = model_config.get("quantization_config") or {}
        self._policy = QuantPolicy(settings, quantization_config, backend, self._count_params(), self._num_layers)
        check_supported(f"hidden_size % {self._policy.alignment}", self._hidden_size % self._policy.alignment, (0,))
        embedding_bytes = self.vocab_size * self._hidden_size * backend.activation_dtype.itemsize
        self.weight_bytes = embedding_bytes + self._policy.estimate_weight_bytes(num_embedding_params=0)

    def load(self, limits: BatchLimits) -> None:
        loader = WeightLoader(
            self._settings,
            self.backend,
            0,
            self._policy,
            hidden_size=self._hidden_size,
            rms_norm_eps=0.0,
            norm_weight_offset=0.0,
        )
        loader.reader.rename_tensors(self._rename_tensor)
        self._load_embeddings(loader)
        self._embedding_norm = self._load_norm(loader, "embeddings.LayerNorm")
        self._layers = [self._load_layer(loader, f"encoder.layer.{index}") for index in range(self._num_layers)]
        self._classifier = self._load_classifier(loader) if self._config.has_classifier_head else None
        loader.reader.check_all_loaded()
        self.executor = self.backend.create_encoder_executor(self._encode, self._hidden_size, limits)
        self.executor.warm_up(self._settings.autotune_kernels)

    def compute_vectors(self, batch: EncoderBatch) -> Tensor:
        token_type_ids = np.minimum(batch.token_type_ids, self._config.model_config["type_vocab_size"] - 1)
        rows = np.stack([batch.input_ids, self._get_position_ids(batch), token_type_ids], axis=1) + self._table_offsets
        embeddings = F.embedding_bag(copy_to_device(rows, self.backend.device), self._embeddings, mode="sum")
        hidden_states = self.executor.run_forward(embeddings, batch.query_start_loc)
        if self._classifier:
            return self._classifier(pool_hidden_states(hidden_states, batch, ("cls",)))
        return pool_hidden_states(hidden_states, batch, self._config.modes or ("mean",))

    def _encode(self, embeddings: Activations) -> Activations:
        backend = self.backend
        x = backend.fused_add_layer_norm(embeddings, None, self._embedding_norm)
        for layer in self._layers:
            output = backend.encoder_attention(backend.linear(x, layer.qkv_proj), self._attention_spec)
            x = backend.fused_add_layer_norm(backend.linear(output, layer.o_proj), x, layer.attention_norm)
            output = backend.gelu(backend.linear(x, layer.up_proj))
            x = backend.fused_add_layer_norm(backend.linear(output, layer.down_proj), x, layer.output_norm)
        return x

    def _get_position_ids(self, batch: EncoderBatch) -> np.ndarray:
        """RoBERTa counts from `pad_token_id` + 1, and skips any padding token that the text spells out."""
        if not self._is_roberta:
            return batch.positions
        is_counted = batch.input_ids != self._pad_token_id
        counts = np.concatenate(([0], is_counted.cumsum()))
        sequence_counts = counts[1:] - counts[batch.query_start_loc[:-1]].repeat(np.diff(batch.query_start_loc))
        return np.where(is_counted, sequence_counts, 0) + self._pad_token_id

    def _count_params(self) -> dict[str, int]:
        counts = {}
        for index in range(self._num_layers):
            name = f"encoder.layer.{index}"
            counts[f"{name}.attention.self.query"] = 3 * self._hidden_size**2
            counts[f"{name}.attention.output.dense"] = self._hidden_size**2
            counts[f"{name}.intermediate.dense"] = self._hidden_size * self._intermediate_size
            counts[f"{name}.output.dense"] = self._hidden_size * self._intermediate_size
        return counts

    def _rename_tensor(self, name: str) -> str | None:
        """Drop the base model's prefix, the buffers of older versions of transformers, and the unused heads."""
        name = re.sub(r"^(bert|roberta)\.", "", name)
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        used_prefixes: tuple[str, ...] = ("embeddings.", "encoder.")
        if self._config.has_classifier_head:
            used_prefixes += ("classifier.",) if self._is_roberta else ("classifier.", "pooler.")
        return name if name.startswith(used_prefixes) and not name.endswith("_ids") else None

    def _load_embeddings(self, loader: WeightLoader) -> None:
        """Concatenate the three tables, so that one lookup sums a token's rows."""
        tables = []
        for kind, size_field in _EMBEDDING_SIZE_FIELDS.items():
            rows = DimShard.unsharded(self._config.model_config[size_field])
            tables.append(loader.reader.read(f"embeddings.{kind}_embeddings.weight", rows, loader.hidden_dim))
        self._embeddings = torch.cat(tables).to(self.backend.activation_dtype)
        self._table_offsets = np.cumsum([0, *map(len, tables[:-1])])

    def _load_norm(self, loader: WeightLoader, name: str) -> LayerNormParams:
        return LayerNormParams(
            weight=loader.load_vector(f"{name}.weight", loader.hidden_dim),
            bias=loader.load_vector(f"{name}.bias", loader.hidden_dim),
            eps=self._config.model_config.get("layer_norm_eps", _DEFAULT_LAYER_NORM_EPS),
        )

    def _load_layer(self, loader: WeightLoader, name: str) -> _BertLayer:
        hidden = loader.hidden_dim
        intermediate = DimShard.unsharded(self._intermediate_size)
        qkv_outputs = [(f"{name}.attention.self.{projection}", hidden) for projection in ("query", "key", "value")]
        return _BertLayer(
            qkv_proj=loader.load_encoder_linear(qkv_outputs, hidden, has_bias=True),
            o_proj=loader.load_encoder_linear([(f"{name}.attention.output.dense", hidden)], hidden, has_bias=True),
            attention_norm=self._load_norm(loader, f"{name}.attention.output.LayerNorm"),
            up_proj=loader.load_encoder_linear([(f"{name}.intermediate.dense", intermediate)], hidden, has_bias=True),
            down_proj=loader.load_encoder_linear([(f"{name}.output.dense", hidden)], intermediate, has_bias=True),
            output_norm=self._load_norm(loader, f"{name}.output.LayerNorm"),
        )

    def _load_classifier(self, loader: WeightLoader) -> VectorFunction:
        dense_name = "classifier.dense" if self._is_roberta else "pooler.dense"
        output_name = "classifier.out_proj" if self._is_roberta else "classifier"
        dense = load_linear(loader.reader, dense_name, self._hidden_size, self._hidden_size, has_bias=True)
        output = load_linear(loader.reader, output_name, len(self._config.labels), self._hidden_size, has_bias=True)
        return lambda vectors: output(torch.tanh(dense(vectors)))
