"""The pool that full-attention blocks and recurrent states share.

Memory is divided into frames. Frame i is either state slot i, or the `blocks_per_frame` consecutive blocks that start
at block id i * `blocks_per_frame`. A frame is free if nothing in it is referenced, and can then take either use. Steps
execute in order, so a step in flight has finished with a frame before the next step overwrites it.

Any unreferenced block can hold new tokens, but a state needs a free frame, so blocks are packed into few frames.
"""

from collections.abc import Callable, Iterable

import numpy as np

from actors.engine.kv_cache.block_pool import BlockPool


class FramePool(BlockPool):
    """Its ids are frames, and its prefix cache has the state snapshots. `on_evict` receives each reallocated frame."""

    def __init__(self, num_frames: int, on_evict: Callable[[int], None]) -> None:
        super().__init__(num_frames)
        self._on_evict = on_evict

    def free_block_frame(self, frame: int, has_cached_blocks: bool) -> None:
        """Free a frame of KV blocks. If it has cached blocks, it ages in the same LRU order as the snapshots."""
        self.free_blocks([frame])
        self._free_block_ids.move_to_end(frame, last=has_cached_blocks)

    def _evict_block(self) -> int:
        frame = super()._evict_block()
        self._on_evict(frame)
        return frame


class SharedBlockPool(BlockPool):
    """Allocates KV blocks within `frames`, and holds one reference to each frame that has a referenced block.

    New blocks come from one frame at a time: `_free_block_ids` has only the remaining blocks of that frame.
    """

    def __init__(self, num_frames: int, blocks_per_frame: int) -> None:
        super().__init__(num_frames * blocks_per_frame)
        self.frames = FramePool(num_frames, on_evict=self._evict_frame_blocks)
        self._blocks_per_frame = blocks_per_frame
        self._referenced_counts = np.zeros(num_frames, np.int32)  # the referenced blocks of each frame
        self._num_fragmented_blocks = 0  # unreferenced blocks in frames that also have referenced blocks
        self._free_block_ids.clear()

    @property
    def num_free_blocks(self) -> int:
        return self._num_fragmented_blocks + self.frames.num_free_blocks * self._blocks_per_frame

    def can_allocate_with_state(
        self, num_new_blocks: int, cached_block_ids: list[int], snapshot_slots: list[int]
    ) -> bool:
        """Return whether the blocks and one new state fit together, with `snapshot_slots` referenced too."""
        cached_frames = {block_id // self._blocks_per_frame for block_id in cached_block_ids}
        if not self.frames.can_allocate(1, [*cached_frames, *snapshot_slots]):
            return False
        num_state_frames = 1 + self.frames.count_unreferenced(snapshot_slots)
        return self.can_allocate(num_new_blocks + num_state_frames * self._blocks_per_frame, cached_block_ids)

    def allocate_blocks(self, num_new_blocks: int, cached_block_ids: Iterable[int] = ()) -> list[int]:
        block_ids = list(cached_block_ids)
        for block_id in block_ids:
            self._free_block_ids.pop(block_id, None)
            self._add_reference(block_id)
        for _ in range(num_new_blocks):
            if not self._free_block_ids:
                self._select_next_frame()
            block_id = self._evict_block()
            self._add_reference(block_id)
            block_ids.append(block_id)
        return block_ids

    def free_blocks(self, block_ids: list[int]) -> None:
        # Reverse order evicts the frames of a sequence's last blocks first.
        for block_id in reversed(block_ids):
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id]:
                continue
            frame = block_id // self._blocks_per_frame
            self._referenced_counts[frame] -= 1
            self._num_fragmented_blocks += 1
            if self._referenced_counts[frame] == 0:
                self._num_fragmented_blocks -= self._blocks_per_frame
                self.frames.free_block_frame(frame, self._is_any_cached(self._get_block_ids(frame)))

    def _add_reference(self, block_id: int) -> None:
        self._ref_counts[block_id] += 1
        if self._ref_counts[block_id] > 1:
            return
        frame = block_id // self._blocks_per_frame
        if self._referenced_counts[frame] == 0:
            self.frames.allocate_blocks(0, [frame])
            self._num_fragmented_blocks += self._blocks_per_frame
        self._referenced_counts[frame] += 1
        self._num_fragmented_blocks -= 1

    def _select_next_frame(self) -> None:
        """Queue the unreferenced blocks of the fullest partly referenced frame, or else of the next free frame.

        Filling the most used frame lets the others become free. But its cached blocks are usually more recent than
        those of a free frame, so they are evicted only while most of the free memory is fragmented.
        """
        if self._num_fragmented_blocks:
            # A full frame counts as 0.
            most_used_frame = int((self._referenced_counts % self._blocks_per_frame).argmax())
            block_ids = [
                block_id for block_id in self._get_block_ids(most_used_frame) if not self._ref_counts[block_id]
            ]
            is_fragmented = 2 * self._num_fragmented_blocks > self.num_free_blocks
            if is_fragmented or not self._is_any_cached(block_ids):
                block_ids.sort(key=lambda block_id: (block_id in self._hash_by_block_id, -block_id))
                self._free_block_ids.update(dict.fromkeys(block_ids))
                return
        [frame] = self.frames.allocate_blocks(1)
        self.frames.free_blocks([frame])  # `_add_reference` references it again once a block is allocated
        self._free_block_ids.update(dict.fromkeys(self._get_block_ids(frame)))

    def _evict_frame_blocks(self, frame: int) -> None:
        for block_id in self._get_block_ids(frame):
            self._free_block_ids.pop(block_id, None)
            self._uncache_block(block_id)

    def _is_any_cached(self, block_ids: Iterable[int]) -> bool:
        return not self._hash_by_block_id.keys().isdisjoint(block_ids)

    def _get_block_ids(self, frame: int) -> range:
        return range(frame * self._blocks_per_frame, (frame + 1) * self._blocks_per_frame)
