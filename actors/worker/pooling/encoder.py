"""The interface of a model that reads entire sequences, and has no KV cache."""

from typing import Protocol

from torch import Tensor

from actors.protocol.pooling import EncoderBatch
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits


class Encoder(Protocol):
    """Its constructor reads no weights, and raises ModelLoadError if the model cannot run."""

    num_positions: int  # the longest sequence that the architecture allows
    vocab_size: int
    weight_bytes: int  # an estimate

    @property
    def backend(self) -> KernelBackend: ...

    def load(self, limits: BatchLimits) -> None:
        """Load the weights, and warm up."""

    def compute_vectors(self, batch: EncoderBatch) -> Tensor:
        """Return float32 [num_seqs, width]: the pooled hidden states, or the logits of a classifier."""
