"""What the backends share for LoRA: the layer interface, and the grouping of a batch's tokens by adapter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from actors.protocol.runner import ForwardBatch
from actors.worker.kernels.specs import PackedWeight

LORA_BLOCK_SIZE = 16  # every rank is a multiple of it, and this many consecutive outputs belong to one group


@dataclass(frozen=True)
class LoRASpec:
    """The adapter slots of one linear layer on one rank.

    A fused layer has a group of outputs for each of its components, and each group has its own A matrix.
    """

    num_slots: int
    max_rank: int
    input_size: int
    output_size: int  # before a gated activation halves it
    num_groups: int
    output_groups: Tensor  # int64 [output_size], on the host: the group of each output


class LoRALinear(ABC):
    """A linear layer with adapter slots, which `KernelBackend.linear` accepts in place of `base`.

    For a token with an adapter, output n gains lora_b[n] @ lora_a[output_groups[n]] @ x before any gated activation.
    """

    def __init__(self, base: PackedWeight, spec: LoRASpec) -> None:
        self.base = base
        self.spec = spec

    @abstractmethod
    def write_slot(self, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        """Store float32 host tensors: `lora_a` [num_groups, rank, input_size] and `lora_b` [output_size, rank].

        A rank of 0 leaves the layer's output unchanged. Any thread may call this while steps run, provided that no
        batch with `slot` is launched during the call.
        """


def get_token_slots(batch: ForwardBatch) -> np.ndarray:
    assert batch.lora_slots is not None
    return batch.lora_slots.repeat(np.diff(batch.query_start_loc))


def build_lora_tiles(batch: ForwardBatch, tile_size: int) -> np.ndarray:
    """Return int32 [num_tiles, 1 + tile_size]: a slot, then ascending indices of tokens that use it, padded with -1.

    Tiles are sorted by slot. Every token is in one tile, including the tokens whose slot is NO_LORA_SLOT.
    """
    token_slots = get_token_slots(batch)
    token_indices = token_slots.argsort(kind="stable")
    sorted_slots = token_slots[token_indices]
    columns = (np.arange(len(sorted_slots)) - sorted_slots.searchsorted(sorted_slots)) % tile_size
    tile_indices = (columns == 0).cumsum() - 1
    tiles = np.full((tile_indices[-1] + 1, 1 + tile_size), -1, np.int32)
    tiles[tile_indices, 0] = sorted_slots
    tiles[tile_indices, 1 + columns] = token_indices
    return tiles
