"""The base classes of the draft models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from actors.errors import ModelLoadError
from actors.worker.kernels.draft_ops import create_draft_ops
from actors.worker.kernels.specs import Activations, RMSNormParams
from actors.worker.layers.base import Layer
from actors.worker.layers.hidden_state_capture import FINAL_NORM_OUTPUT, HiddenStateCapture
from actors.worker.layers.residual import ResidualStream
from actors.worker.loading.draft_loader import DraftWeightLoader
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import ModelConfig
from actors.worker.models.drafters.head import DraftHead

DEFAULT_MAX_CHAIN_DRAFTS = 5


class DraftModel(ABC):
    """One rank's shard of a draft model. The constructor reads no weights, and checks that the model fits `target`.

    Call `load_weights`, then `attach_to_target`, and only then allocate the target's KV cache and create executors.
    """

    norm_weight_offset: ClassVar[float] = 0.0
    reads_target_cache: ClassVar[bool] = False  # if so, it has no context pass and drafts at the target's last position
    has_kv_cache = True
    layers: Sequence[DecoderLayer]
    head: DraftHead

    def __init__(self, config: ModelConfig, target: CausalLM, boundaries: Sequence[int]) -> None:
        self.config = config
        self.target = target
        self.backend = target.backend
        self.ops = create_draft_ops(target.backend)
        self.boundaries = sorted(boundaries)
        self.captured_width = len(boundaries) * target.config.hidden_size
        self.embed_tokens = None  # None stands for the target's
        if config.vocab_size != target.config.vocab_size:
            raise ModelLoadError(f"its vocab_size is {config.vocab_size}, and the target's {target.config.vocab_size}")

    # Memory planning, which needs no weights

    @abstractmethod
    def count_replicated_params(self) -> int:
        """Return the size of the linear layers of which every rank has a full copy."""

    def count_sharded_params(self) -> int:
        hidden_size = self.config.hidden_size
        return sum(sum(sublayer.count_params(hidden_size).values()) for sublayer in self._list_sublayers())

    def count_tensor_values(self) -> int:
        """Return the size of the unpacked tensors that every rank has for plain torch code."""
        return 0

    def estimate_rank_bytes(self, bytes_per_param: float, max_num_tokens: int) -> int:
        """Return one rank's bytes for the weights and the captured hidden states."""
        num_sharded_params = self.count_sharded_params() + self.head.count_params()
        num_params = num_sharded_params // self.target.tp_size + self.count_replicated_params()
        num_values = self.count_tensor_values() + max_num_tokens * self.captured_width
        return int(num_params * bytes_per_param) + num_values * self.backend.activation_dtype.itemsize

    def supports_alignment(self, alignment: int) -> bool:
        """Return whether the layers can be divided among the ranks, in widths that are multiples of `alignment`."""
        if self.config.hidden_size % alignment or self.target.config.hidden_size % alignment:
            return False
        return all(sublayer.supports_tp_size(self.target.tp_size, alignment) for sublayer in self._list_sublayers())

    # Loading

    @abstractmethod
    def load_weights(self, loader: DraftWeightLoader, target_loader: WeightLoader) -> None:
        """The target's weights need not be loaded yet."""

    def attach_to_target(self, max_num_tokens: int) -> None:
        """Make the target's forward pass capture the hidden states that this model reads."""
        self.capture = HiddenStateCapture(self.ops, self.boundaries, self.target.config.hidden_size, max_num_tokens)
        self.target.hidden_state_capture = self.capture

    def load_untied_embedding(self, loader: DraftWeightLoader, target_loader: WeightLoader) -> None:
        """Many checkpoints store a copy of the target's table, which then takes no memory."""
        vocab_size = self.config.vocab_size
        has_target_width = self.config.hidden_size == self.target.config.hidden_size
        if has_target_width and "embed_tokens.weight" not in loader.reader:
            return
        weight = loader.load_vocab_shard("embed_tokens", vocab_size)
        if not has_target_width or not weight.equal(target_loader.load_vocab_shard("model.embed_tokens", vocab_size)):
            self.embed_tokens = loader.pack_vocab_shard(weight, vocab_size, scheme=None)

    # Helpers for the passes

    @abstractmethod
    def write_context(self) -> None:
        """The context pass: fill any KV cache and state buffer for the rows of the target's last forward pass."""

    def create_stream(self) -> ResidualStream:
        return ResidualStream(self.backend, self.target.tp_size)

    def embed_input_ids(self) -> Activations:
        """Return the embeddings without the target's scale."""
        table = self.target.embed_tokens if self.embed_tokens is None else self.embed_tokens
        return self.create_stream().all_reduce(self.backend.embed(table, self.target.vocab_start_index))

    def apply_norm(self, x: Activations, norm: RMSNormParams) -> Activations:
        normalized, _ = self.backend.fused_add_rms_norm(x, None, norm)
        return normalized

    def _list_sublayers(self) -> list[Layer]:
        return [sublayer for layer in self.layers for sublayer in layer.get_sublayers()]


class ChainDraftModel(DraftModel):
    """Drafts one token per pass, from a state and the previous token. The first state comes from the target."""

    def __init__(self, config: ModelConfig, target: CausalLM, boundaries: Sequence[int] = (FINAL_NORM_OUTPUT,)) -> None:
        super().__init__(config, target, boundaries)

    @property
    def context_states(self) -> Tensor:
        """The buffer with the state at each row of the target's last forward pass. Valid after `write_context`."""
        return self.capture.buffer

    @abstractmethod
    def run_draft_step(self, state: Activations) -> tuple[Activations, Activations]:
        """Return the input of the head and the next state. May overwrite `state`."""


def check_fits_target(target: CausalLM, target_hidden_size: int, boundaries: Sequence[int] = ()) -> None:
    """Raise ModelLoadError unless `target` has the hidden states that a drafter was trained on."""
    if target_hidden_size != target.config.hidden_size:
        raise ModelLoadError(
            f"it reads hidden states of size {target_hidden_size}, and the target's have {target.config.hidden_size}"
        )
    if not all(0 <= boundary <= len(target.layers) for boundary in boundaries):
        raise ModelLoadError(
            f"it reads the hidden states after {list(boundaries)} layers, and the target has {len(target.layers)}"
        )
