"""Runs transformers' own code for an embedder or a classifier, eagerly, with Headrace's linear kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    PreTrainedModel,
)

from actors.errors import ModelLoadError
from actors.pooling_config import PoolingConfig, PoolingMode
from actors.protocol.pooling import EncoderBatch
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.encoder import EncoderBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.transfer import copy_to_device
from actors.worker.models.transformers_backend.meta_model import build_meta_model, describe_error, parse_hf_config
from actors.worker.models.transformers_backend.module_loader import load_modules
from actors.worker.pooling.pooler import pool_hidden_states

_DEFAULT_NUM_POSITIONS = 512  # of a model with relative positions, whose checkpoint states no limit
_MAX_PADDING_FRACTION = 0.1
_PROBE_LENGTHS = (5, 12)
_PROBE_TOLERANCE_IN_EPS = 1000  # of the activations' dtype
_MAX_PROBE_TOLERANCE = 0.05
_INT16_PROBE_TOLERANCE = 5e-3  # rounding to int16 amplifies the differences between attention's code paths


class TransformersEncoder:
    """Implements `Encoder`. Sequences of similar lengths are padded and run together."""

    def __init__(self, settings: ModelSettings, config: PoolingConfig, backend: EncoderBackend) -> None:
        if config.score_tokens:
            raise ModelLoadError("scores from token logits need a decoder that Headrace implements natively")
        self.backend: KernelBackend = backend
        eps = torch.finfo(backend.activation_dtype).eps
        may_use_int16 = backend.allows_int16 or backend.dtype == torch.bfloat16
        min_tolerance = _INT16_PROBE_TOLERANCE if may_use_int16 else 0.0
        self._probe_tolerance = max(min_tolerance, min(_PROBE_TOLERANCE_IN_EPS * eps, _MAX_PROBE_TOLERANCE))
        self._settings = settings
        self._config = config
        hf_config = parse_hf_config(config.model_config)
        auto_class: Any = AutoModel
        if type(hf_config) in MODEL_FOR_TEXT_ENCODING_MAPPING:  # for an encoder-decoder model, its encoder
            auto_class = AutoModelForTextEncoding
        if config.has_classifier_head:
            auto_class = AutoModelForSequenceClassification
        self._model = build_meta_model(auto_class, hf_config, backend.activation_dtype)
        if self._model.main_input_name != "input_ids":
            raise ModelLoadError(f"{type(self._model).__name__} takes {self._model.main_input_name}, and not text")
        if not config.has_classifier_head and getattr(self._model, "pooler", None) is not None:
            self._model.pooler = nn.Identity()  # its output is unused, and many checkpoints lack its weights
        self._text_config = self._model.config.get_text_config()
        self._text_config.use_cache = False
        self._allows_padding = False
        self.vocab_size = self._text_config.vocab_size
        self.num_positions = _count_positions(self._model) or config.max_seq_length or _DEFAULT_NUM_POSITIONS
        self.weight_bytes = self._model.num_parameters() * backend.dtype.itemsize

    def load(self, limits: BatchLimits) -> None:
        load_modules(self._model, self._settings, self.backend, quantizes=True)
        torch.set_num_threads(1)  # idle OpenMP threads spin on the cores that the linear kernels need
        batch = _make_probe_batch(self.vocab_size)
        try:
            expected = self.compute_vectors(batch)
        except Exception as error:  # model code may raise any type
            raise ModelLoadError(f"transformers cannot run this model on text: {describe_error(error)}") from None
        if not expected.isfinite().all():
            raise ModelLoadError(f"{type(self._model).__name__} gives values that are not finite")
        # With convolutions or Fourier layers, padding changes the result despite the attention mask.
        if getattr(self._text_config, "pad_token_id", None) is not None or not self._config.has_classifier_head:
            self._allows_padding = True
            padding_error = (self.compute_vectors(batch) - expected).norm()
            self._allows_padding = bool(padding_error <= self._probe_tolerance * expected.norm())

    @torch.inference_mode()
    def compute_vectors(self, batch: EncoderBatch) -> Tensor:
        device = self.backend.device
        seq_lens = np.diff(batch.query_start_loc)
        outputs = []
        output_rows = []
        for seq_indices in self._group_sequences(seq_lens):
            offsets = np.arange(seq_lens[seq_indices].max())
            is_token = offsets < seq_lens[seq_indices, None]
            rows = np.where(is_token, batch.query_start_loc[seq_indices, None] + offsets, 0)
            output = self._run_model(batch, rows, is_token)
            if self._config.has_classifier_head:
                outputs.append(output.logits)
                output_rows.append(seq_indices)
            else:
                outputs.append(output.last_hidden_state.flatten(0, 1)[copy_to_device(np.flatnonzero(is_token), device)])
                output_rows.append(rows[is_token])
        ordered_outputs = torch.cat(outputs)[copy_to_device(np.concatenate(output_rows).argsort(), device)]
        if self._config.has_classifier_head:
            return ordered_outputs.float()
        return pool_hidden_states(ordered_outputs, batch, self._config.modes or self._get_default_modes())

    def _get_default_modes(self) -> tuple[PoolingMode, ...]:
        is_causal = any(getattr(module, "is_causal", False) for module in self._model.modules())
        return ("lasttoken",) if is_causal else ("mean",)

    def _group_sequences(self, seq_lens: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the indices of each group. Padding is accepted while it costs less than another forward pass."""
        free_padding = 4 * self.backend.memory_bound_token_count
        group: list[int] = []
        num_tokens = 0
        for index in np.argsort(-seq_lens, kind="stable").tolist():
            num_tokens += seq_lens[index]
            if group:
                num_padding_tokens = seq_lens[group[0]] * (len(group) + 1) - num_tokens
                if not self._allows_padding or num_padding_tokens > free_padding + _MAX_PADDING_FRACTION * num_tokens:
                    yield np.array(group)
                    group = []
                    num_tokens = seq_lens[index]
            group.append(index)
        yield np.array(group)

    def _run_model(self, batch: EncoderBatch, rows: np.ndarray, is_token: np.ndarray) -> Any:
        pad_token_id = getattr(self._text_config, "pad_token_id", None) or 0
        inputs = {"input_ids": np.where(is_token, batch.input_ids[rows], pad_token_id), "attention_mask": is_token}
        if getattr(self._text_config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = batch.token_type_ids[rows]
        device = self.backend.device
        tensors = {name: copy_to_device(array.astype(np.int64), device) for name, array in inputs.items()}
        return self._model(**tensors, return_dict=True)


def _count_positions(model: PreTrainedModel) -> int:
    """Return 0 if the architecture has no limit. A position table with a padding index starts after that index."""
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return module.num_embeddings - module.padding_idx - 1
    return max(0, getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0)


def _make_probe_batch(vocab_size: int) -> EncoderBatch:
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in _PROBE_LENGTHS])
    return EncoderBatch(
        input_ids=vocab_size // 2 + positions,
        positions=positions,
        token_type_ids=np.zeros_like(positions),
        query_start_loc=np.cumsum([0, *_PROBE_LENGTHS], dtype=np.int32),
        pooling_starts=np.zeros(len(_PROBE_LENGTHS), np.int32),
    )
