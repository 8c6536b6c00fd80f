"""Reference-counted KV cache blocks, and the prefix cache that maps block hashes to them."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A free block stays in the prefix cache until it is the least recently used and is allocated again."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        self._free_block_ids = OrderedDict.fromkeys(range(num_blocks))  # in eviction order
        self._block_id_by_hash: dict[bytes, int] = {}
        self._hash_by_block_id: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._free_block_ids)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_id_by_hash

    def find_cached_blocks(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Return the block ids of the longest cached prefix of `block_hashes`."""
        block_ids = []
        for block_hash in block_hashes:
            block_id = self._block_id_by_hash.get(block_hash)
            if block_id is None:
                break
            block_ids.append(block_id)
        return block_ids

    def count_unreferenced(self, block_ids: Iterable[int]) -> int:
        return sum(self._ref_counts[block_id] == 0 for block_id in block_ids)

    def can_allocate(self, num_new_blocks: int, cached_block_ids: Iterable[int] = ()) -> bool:
        return num_new_blocks + self.count_unreferenced(cached_block_ids) <= self.num_free_blocks

    def allocate_blocks(self, num_new_blocks: int, cached_block_ids: Iterable[int] = ()) -> list[int]:
        """Return `cached_block_ids` followed by `num_new_blocks` new block ids, and add a reference to each."""
        block_ids = list(cached_block_ids)
        for block_id in block_ids:
            self._free_block_ids.pop(block_id, None)
        block_ids += [self._evict_block() for _ in range(num_new_blocks)]
        for block_id in block_ids:
            self._ref_counts[block_id] += 1
        return block_ids

    def free_blocks(self, block_ids: list[int]) -> None:
        # Reverse order evicts a sequence's last blocks first: they cannot be hit without the blocks before them.
        for block_id in reversed(block_ids):
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id] == 0:
                self._free_block_ids[block_id] = None
                self._free_block_ids.move_to_end(block_id, last=block_id in self._hash_by_block_id)

    def cache_block(self, block_id: int, block_hash: bytes) -> None:
        """Register `block_id` in the prefix cache, unless another block already has `block_hash`."""
        if self._block_id_by_hash.setdefault(block_hash, block_id) == block_id:
            self._hash_by_block_id[block_id] = block_hash

    def reset_prefix_cache(self) -> None:
        self._block_id_by_hash.clear()
        self._hash_by_block_id.clear()

    def _evict_block(self) -> int:
        block_id, _ = self._free_block_ids.popitem(last=False)
        self._uncache_block(block_id)
        return block_id

    def _uncache_block(self, block_id: int) -> None:
        block_hash = self._hash_by_block_id.pop(block_id, None)
        if block_hash is not None:
            del self._block_id_by_hash[block_hash]
