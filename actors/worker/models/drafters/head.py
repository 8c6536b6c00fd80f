"""A drafter's vocabulary head."""

from functools import partial

import torch
from torch import Tensor

from actors.errors import ModelLoadError
from actors.worker.distributed import all_gather_logits
from actors.worker.kernels.draft_ops import DraftOps
from actors.worker.kernels.specs import Activations, PackedWeight
from actors.worker.loading.draft_loader import DraftWeightLoader
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM


class DraftHead:
    """Computes logits over the draft vocabulary, which may be a subset of the target's."""

    def __init__(self, target: CausalLM, hidden_size: int, vocab_size: int | None, has_untied_weight: bool) -> None:
        """`has_untied_weight` is for the memory estimate. Until a `load_*` call, this is the target's head."""
        self.vocab_size = vocab_size or target.config.vocab_size
        self.target_ids: Tensor | None = None  # int64 [vocab_size]; None if draft ids are target ids
        self._target = target
        self._hidden_size = hidden_size
        self._is_reduced = self.vocab_size != target.config.vocab_size
        self._has_untied_weight = has_untied_weight or self._is_reduced or hidden_size != target.config.hidden_size
        self._weight: PackedWeight | None = None

    def count_params(self) -> int:
        return self.vocab_size * self._hidden_size if self._has_untied_weight else 0

    def load_weights(self, loader: DraftWeightLoader, name: str = "lm_head") -> None:
        """A head that the checkpoint omits is the target's, if that has the same shape."""
        has_target_shape = not self._is_reduced and self._hidden_size == self._target.config.hidden_size
        if not has_target_shape or f"{name}.weight" in loader.reader or (loader.is_dummy and self._has_untied_weight):
            self._pack_weight(loader, loader.load_vocab_shard(name, self.vocab_size))
        if self._is_reduced or "d2t" in loader.reader:
            self._load_target_ids(loader)

    def load_quantized_target_head(self, loader: DraftWeightLoader, target_loader: WeightLoader) -> None:
        """Each draft reads the whole head, which for a large vocabulary costs more than the drafter's layers."""
        if loader.policy.load_scheme and not target_loader.policy.embedding_scheme:
            is_tied = self._target.config.tie_word_embeddings and "lm_head.weight" not in target_loader.reader
            name = "model.embed_tokens" if is_tied else "lm_head"
            self._pack_weight(loader, target_loader.load_vocab_shard(name, self.vocab_size))

    def compute_logits(self, ops: DraftOps, hidden_states: Activations) -> Activations:
        """Return float32 logits over the whole draft vocabulary, on every rank."""
        logits = ops.compute_logits(hidden_states, self._target.lm_head if self._weight is None else self._weight)
        if self._target.tp_size == 1:
            return logits
        return ops.backend.call_torch(partial(all_gather_logits, vocab_size=self.vocab_size), logits)

    def _pack_weight(self, loader: DraftWeightLoader, weight: Tensor) -> None:
        self._weight = loader.pack_vocab_shard(weight, self.vocab_size, loader.policy.load_scheme)

    def _load_target_ids(self, loader: DraftWeightLoader) -> None:
        """`d2t` stores the difference between each target id and its draft id."""
        offsets = loader.load_indices("d2t", self.vocab_size)
        target_ids = offsets + torch.arange(self.vocab_size, device=offsets.device)
        target_vocab_size = self._target.config.vocab_size
        if target_ids.min() < 0 or target_ids.max() >= target_vocab_size:
            raise ModelLoadError(f"d2t maps to token ids outside the target's vocabulary of {target_vocab_size}")
        if self._is_reduced or offsets.any():
            self.target_ids = target_ids
