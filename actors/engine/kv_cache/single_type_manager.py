"""The interface that `KVCacheManager` uses for the cache of each layer type."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from actors.engine.kv_cache.block_pool import BlockPool


@dataclass(frozen=True, slots=True)
class PrefixCacheHit:
    block_hashes: list[bytes]  # of the prefix that every layer type has cached
    num_matched_blocks: int  # of the prefix that the full-attention layers have cached, which may be longer


class SingleTypeKVCacheManager(Protocol):
    """Manages one cache group. `row` indexes the `SequenceTable`, and `num_blocks` is a sequence's length in blocks.

    The methods that have a body do nothing by default, for layer types to which they do not apply.
    """

    pool: BlockPool

    def get_cache_hit_mask(self, block_hashes: list[bytes]) -> np.ndarray:
        """Return, for each prefix of 0 to len(block_hashes) blocks, whether a sequence can start after it."""

    def can_add_sequence(self, hit: PrefixCacheHit, num_blocks: int) -> bool: ...

    def add_sequence(self, row: int, hit: PrefixCacheHit) -> None:
        """Reference the cached blocks of `hit`, and allocate the memory that does not depend on the length."""

    def free_sequence(self, row: int) -> None: ...

    def can_grow_sequence(self, row: int, num_blocks: int) -> bool:
        return True

    def grow_sequence(self, row: int, num_blocks: int) -> None:
        """Reserve memory for a length of `num_blocks`."""
        return None

    def remove_skipped_blocks(self, rows: np.ndarray) -> None:
        """Free the blocks that no future token of `rows` attends to."""
        return None

    def allocate_step_blocks(self, rows: np.ndarray, seq_lens: np.ndarray) -> None:
        """Allocate the reserved blocks that a step writes when it extends `rows` to `seq_lens` tokens."""
        return None

    def cache_blocks(self, row: int, block_indices: range, block_hashes: list[bytes]) -> None:
        """Register the full blocks at `block_indices` of the block table in the prefix cache."""
        return None
