"""Runs a native decoder as an embedder or a classifier, which pools the hidden state of each sequence's last token."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from tokenizers import Tokenizer

from actors.checkpoint import get_model_directory, get_tokenizer_directory
from actors.errors import ModelLoadError
from actors.pooling_config import PoolingConfig, resolve_max_model_len
from actors.protocol.runner import ForwardBatch
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.load_plan import LoadPlan
from actors.worker.loading.safetensors_reader import CheckpointReader
from actors.worker.loading.sharding import DimShard
from actors.worker.model_runner import TorchModelRunner
from actors.worker.models.config import ModelConfig, check_supported
from actors.worker.models.config_cache import read_config
from actors.worker.models.registry import MODEL_REGISTRY
from actors.worker.pooling.pooler import VectorFunction, finish_vectors, load_linear, load_vector_modules


def get_decoder_settings(settings: ModelSettings, config: PoolingConfig) -> ModelSettings | None:
    """Return settings that load the checkpoint as a causal LM with no lm_head, or None if no native decoder fits."""
    model_config = config.model_config
    model_type = (model_config.get("text_config") or model_config).get("model_type")
    names = [name for name, spec in MODEL_REGISTRY.items() if spec.model_type == model_type]
    is_bidirectional = model_config.get("is_causal") is False or model_config.get("use_bidirectional_attention") is True
    pools_last_token = config.modes in ((), ("lasttoken",))
    if not names or is_bidirectional or not pools_last_token or settings.model_impl == "transformers":
        return None
    overrides = {"architectures": [f"{names[0]}ForCausalLM"], "tie_word_embeddings": True}
    hf_overrides = (settings.hf_overrides or {}) | overrides
    updates = {
        "hf_overrides": hf_overrides,
        "speculation": False,
        "language_model_only": True,
        "model_impl": "headrace",
    }
    num_positions = read_config(get_model_directory(settings, weights=False), hf_overrides).max_position_embeddings
    max_model_len = resolve_max_model_len(settings, config, num_positions)
    if max_model_len < num_positions:  # otherwise the memory planner may lower it to fit the KV cache
        updates["max_model_len"] = max_model_len
    return settings.model_copy(update=updates)


class DecoderPoolingRunner(TorchModelRunner):
    """Implements `PoolingRunner[ForwardBatch]`. `settings` must come from `get_decoder_settings`."""

    def __init__(
        self,
        settings: ModelSettings,
        config: PoolingConfig,
        rank: int = 0,
        num_threads: int | None = None,
        backend_class: type[KernelBackend] | None = None,
    ) -> None:
        self._pooling_config = config
        super().__init__(settings, rank, num_threads, backend_class)
        self.capacity = replace(self.capacity, is_pooling=True)

    def forward(self, batch: ForwardBatch) -> None:
        self._pooled_indices = batch.logits_indices.copy()
        self.executor.launch_forward(replace(batch, logits_indices=batch.logits_indices[:0]))

    def pool(self) -> Callable[[], np.ndarray]:
        return finish_vectors(self.executor.gather_hidden_states(self._pooled_indices), self._vector_functions)

    def execute_follower_step(self, batch: ForwardBatch) -> None:
        self.forward(batch)
        self.executor.get_logits()  # there are none, but on a CPU this call completes the forward pass

    def _load_model(self, settings: ModelSettings, plan: LoadPlan) -> None:
        config = self._pooling_config
        reader = plan.loader.reader
        reader.rename_tensors(_add_base_model_prefix)
        self._vector_functions = load_vector_modules(settings, config, reader.device)
        if config.score_tokens:
            token_ids = _resolve_token_ids(settings, config.score_tokens)
            self._vector_functions.insert(0, _load_token_scorer(reader, plan.model.config, token_ids))
        elif config.has_classifier_head:
            hidden_size = plan.model.config.hidden_size
            head = load_linear(reader, "score", len(config.labels), hidden_size, has_bias="score.bias" in reader)
            self._vector_functions.insert(0, head)
        reader.rename_tensors(lambda name: None if name.startswith(("lm_head.", "score.")) else name)
        super()._load_model(settings, plan)


def _add_base_model_prefix(name: str) -> str:
    """An embedder is usually saved without its causal LM wrapper."""
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def _resolve_token_ids(settings: ModelSettings, tokens: tuple[int | str, ...]) -> list[int]:
    tokenizer = Tokenizer.from_file(str(get_tokenizer_directory(settings) / "tokenizer.json"))
    token_ids = [tokenizer.token_to_id(token) if isinstance(token, str) else token for token in tokens]
    if None in token_ids:
        raise ModelLoadError(f"classifier_from_token {list(tokens)} has a token that is not in the vocabulary")
    return cast(list[int], token_ids)


def _load_token_scorer(reader: CheckpointReader, config: ModelConfig, token_ids: list[int]) -> VectorFunction:
    """Return the logit of the last of `token_ids`, minus that of the first if there are two."""
    check_supported("final_logit_softcapping of a reranker", config.final_logit_softcapping, (None,))
    name = "lm_head.weight" if "lm_head.weight" in reader else "model.embed_tokens.weight"
    columns = DimShard.unsharded(config.hidden_size)
    rows = [reader.read(name, DimShard(config.vocab_size, token_id, token_id + 1), columns) for token_id in token_ids]
    weight = rows[-1].float()
    if len(rows) > 1:
        weight = weight - rows[0].float()
    return lambda vectors: torch.mm(vectors, weight.T)
