"""The Gemma 4 assistant: small Gemma layers that have only queries, and attend to the target's KV cache."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from torch import Tensor

from actors.checkpoint import read_json
from actors.errors import ModelLoadError
from actors.worker.kernels.draft_ops import DraftOps
from actors.worker.kernels.specs import Activations
from actors.worker.layers.attention import SharedKVAttention
from actors.worker.layers.mlp import GatedMLP
from actors.worker.loading.draft_loader import DraftWeightLoader
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM
from actors.worker.models.config_cache import convert_config
from actors.worker.models.drafters.base import ChainDraftModel, check_fits_target
from actors.worker.models.drafters.config import parse_options
from actors.worker.models.drafters.head import DraftHead
from actors.worker.models.gemma import Gemma4DecoderLayer, Gemma4ForCausalLM


class AssistantOptions(BaseModel):
    text_config: dict[str, Any]
    backbone_hidden_size: PositiveInt
    use_ordered_embeddings: bool = False
    num_centroids: PositiveInt = 2048
    centroid_intermediate_top_k: PositiveInt = 32
    suppress_tokens: list[NonNegativeInt] = []  # from generation_config.json


class AssistantHead(DraftHead):
    """With `use_ordered_embeddings`, the vocabulary is divided into clusters, and only the best ones get logits."""

    def __init__(self, target: CausalLM, hidden_size: int, options: AssistantOptions) -> None:
        super().__init__(target, hidden_size, vocab_size=None, has_untied_weight=True)
        self._options = options
        is_divisible = self.vocab_size % options.num_centroids == 0
        has_enough_centroids = options.centroid_intermediate_top_k <= options.num_centroids
        if options.use_ordered_embeddings and not (is_divisible and has_enough_centroids):
            raise ModelLoadError(
                f"num_centroids={options.num_centroids} must divide vocab_size={self.vocab_size}, and be at least "
                f"centroid_intermediate_top_k={options.centroid_intermediate_top_k}"
            )

    def count_params(self) -> int:
        return 0 if self._options.use_ordered_embeddings else super().count_params()

    def count_tensor_values(self) -> int:
        return super().count_params() if self._options.use_ordered_embeddings else 0

    def load_weights(self, loader: DraftWeightLoader, name: str = "lm_head") -> None:
        if f"{name}.weight" in loader.reader:
            loader.reader.ignore_suffixes(("embed_tokens.weight",))
        else:  # the table is tied to the head, and has no other use
            name = "embed_tokens"
        suppressed_ids = [token_id for token_id in self._options.suppress_tokens if token_id < self.vocab_size]
        self._suppressed_ids = torch.tensor(suppressed_ids, dtype=torch.int64, device=loader.backend.device)
        if not self._options.use_ordered_embeddings:
            super().load_weights(loader, name)
            return
        num_centroids = self._options.num_centroids
        token_ids = loader.load_indices("masked_embedding.token_ordering", self.vocab_size)
        if token_ids.min() < 0 or token_ids.max() >= self.vocab_size:
            raise ModelLoadError(f"token_ordering has token ids outside the vocabulary of {self.vocab_size}")
        self._cluster_token_ids = token_ids.view(num_centroids, -1)
        weight = loader.load_tensor(f"{name}.weight", self.vocab_size, self._hidden_size)
        self._cluster_weights = weight[self._cluster_token_ids]
        self._centroids = loader.load_tensor("masked_embedding.centroids.weight", num_centroids, self._hidden_size)

    def compute_logits(self, ops: DraftOps, hidden_states: Activations) -> Activations:
        if self._options.use_ordered_embeddings:
            logits = ops.backend.call_torch(self._compute_cluster_logits, hidden_states)
        else:
            logits = super().compute_logits(ops, hidden_states)
        return ops.backend.call_torch(self._suppress_tokens, logits) if len(self._suppressed_ids) else logits

    def _compute_cluster_logits(self, hidden_states: Tensor) -> Tensor:
        clusters = (hidden_states @ self._centroids.T).topk(self._options.centroid_intermediate_top_k).indices
        cluster_logits = self._cluster_weights[clusters].flatten(1, 2) @ hidden_states[:, :, None]
        logits = hidden_states.new_full((len(hidden_states), self.vocab_size), -torch.inf)
        return logits.scatter_(1, self._cluster_token_ids[clusters].flatten(1), cluster_logits[:, :, 0])

    def _suppress_tokens(self, logits: Tensor) -> Tensor:
        return logits.index_fill(1, self._suppressed_ids, -torch.inf)


class Gemma4AssistantModel(ChainDraftModel):
    reads_target_cache = True
    has_kv_cache = False
    head: AssistantHead

    def __init__(self, config_dict: dict[str, Any], path: Path, target: CausalLM) -> None:
        if not isinstance(target, Gemma4ForCausalLM):
            raise ModelLoadError(f"it is a Gemma 4 assistant, and the target is a {target.config.architecture}")
        suppress_tokens = read_json(path.parent, "generation_config.json").get("suppress_tokens")
        options = parse_options(AssistantOptions, config_dict | {"suppress_tokens": suppress_tokens})
        check_fits_target(target, options.backbone_hidden_size)
        # The layers share the target's caches, and none of each other's.
        overrides = {"architectures": [f"{target.config.architecture}ForCausalLM"], "num_kv_shared_layers": 0}
        overrides["quantization_config"] = config_dict.get("quantization_config")
        config = convert_config(options.text_config | overrides, path)
        super().__init__(config, target)
        self.layers = []
        for index, layer_config in enumerate(config.layers):
            spec = replace(layer_config.attention.spec, scale=1.0)
            attention_config = replace(layer_config.attention, spec=spec, qk_norm=True)
            kv_source = target.get_kv_source(spec.sliding_window)
            attention = SharedKVAttention(f"layers.{index}.self_attn", attention_config, kv_source)
            mlp = GatedMLP(f"layers.{index}.mlp", layer_config.intermediate_size, target.activation)
            self.layers.append(Gemma4DecoderLayer(f"layers.{index}", attention, mlp))
        self.head = AssistantHead(target, config.hidden_size, options)

    def count_replicated_params(self) -> int:
        return 3 * self.config.hidden_size * self.target.config.hidden_size

    def count_tensor_values(self) -> int:
        return self.head.count_tensor_values()

    def load_weights(self, loader: DraftWeightLoader, target_loader: WeightLoader) -> None:
        hidden_size = self.config.hidden_size
        backbone_size = self.target.config.hidden_size
        self.pre_projection = loader.load_replicated_linear("pre_projection", hidden_size, 2 * backbone_size)
        self.post_projection = loader.load_replicated_linear("post_projection", backbone_size, hidden_size)
        for layer in self.layers:
            layer.load_weights(loader)
        self.norm = loader.load_norm("norm")
        self.head.load_weights(loader)

    def write_context(self) -> None:
        """There is no cache to fill."""

    def run_draft_step(self, state: Activations) -> tuple[Activations, Activations]:
        backend = self.backend
        # Only the scaled residual is used, so any norm of the target's width serves.
        _, embeddings = backend.fused_add_rms_norm(
            self.embed_input_ids(), None, self.target.norm, scale=self.target.embedding_scale
        )
        stream = self.create_stream()
        stream.add_output(backend.linear(self.ops.concat(embeddings, state), self.pre_projection))
        for layer in self.layers:
            layer.forward(backend, stream)
        hidden_states = stream.apply_norm(self.norm)
        return hidden_states, backend.linear(hidden_states, self.post_projection)
