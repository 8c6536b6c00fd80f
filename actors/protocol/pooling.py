"""The interface between the pooling core and the runner of an embedder or a classifier. Arrays are int32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from actors.protocol.runner import ForwardBatch, RunnerCapacity


@dataclass(slots=True)
class EncoderBatch:
    """Entire sequences, concatenated without padding."""

    input_ids: np.ndarray  # [num_tokens]
    positions: np.ndarray  # [num_tokens]
    token_type_ids: np.ndarray  # [num_tokens]
    query_start_loc: np.ndarray  # [num_seqs + 1]: the offset of each sequence in `input_ids`
    pooling_starts: np.ndarray  # [num_seqs]: the first position that is pooled; less than the sequence's length


class PoolingRunner[Batch: (EncoderBatch, ForwardBatch)](Protocol):
    """Each step calls `forward` and then `pool`.

    A runner without a KV cache (`capacity.num_blocks` is 0) takes an `EncoderBatch`, and returns one vector for each
    sequence. Otherwise it takes a `ForwardBatch`, and returns one vector for each of its `logits_indices`.
    """

    capacity: RunnerCapacity

    def forward(self, batch: Batch) -> None:
        """Launch the forward pass."""

    def pool(self) -> Callable[[], np.ndarray]:
        """Launch pooling. The returned function waits for the float32 vectors, and may follow the next `forward`."""
