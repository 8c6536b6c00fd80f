"""What layers require of the KV cache, and what the memory planner gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from actors.common.math_utils import ceil_div
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import AttentionSpec, GatedDeltaNetSpec, LayerCache, PackedWeight
from actors.worker.layers.rotary import RopeConfig
from actors.worker.layers.shared_buffer import SharedCacheBuffer


@dataclass(frozen=True)
class KVCacheSpec:
    """The cache memory that one layer needs on one rank."""

    block_bytes: int = 0  # per block of `cache_group`
    cache_group: int = 0  # group 0 is full attention, and each later group has one sliding window
    sliding_window: int | None = None
    state_bytes: int = 0  # per recurrent state slot
    draft_record_bytes: int = 0  # per draft token whose inputs a recurrent layer records, at most
    rope: RopeConfig | None = None  # layers with equal values share a cos/sin cache


@dataclass(frozen=True)
class KVCacheLayout:
    """The sum of all layers' `KVCacheSpec`."""

    block_bytes: tuple[int, ...]  # per block of each cache group
    sliding_windows: tuple[int, ...]  # of each cache group after the first
    state_bytes: int  # per recurrent state slot
    draft_record_bytes: int  # per recorded draft token
    rope_bytes: int  # per position, of all cos/sin caches

    @classmethod
    def from_specs(cls, specs: Sequence[KVCacheSpec]) -> Self:
        # A layer of group 0 may have a window too, which then only masks keys.
        window_by_group = {
            spec.cache_group: spec.sliding_window for spec in specs if spec.sliding_window and spec.cache_group
        }
        num_groups = 1 + len(window_by_group)
        block_bytes = [0] * num_groups
        for spec in specs:
            block_bytes[spec.cache_group] += spec.block_bytes
        ropes = {spec.rope for spec in specs if spec.rope}
        return cls(
            block_bytes=tuple(block_bytes),
            sliding_windows=tuple(window_by_group[group] for group in range(1, num_groups)),
            state_bytes=sum(spec.state_bytes for spec in specs),
            draft_record_bytes=sum(spec.draft_record_bytes for spec in specs),
            rope_bytes=torch.float32.itemsize * sum(rope.head_size for rope in ropes),
        )

    def get_blocks_per_state(self, backend: KernelBackend) -> int:
        """Return how many full-attention blocks a state slot occupies if the two share memory, or else 0."""
        if not backend.supports_strided_caches or self.sliding_windows or not self.block_bytes[0]:
            return 0
        return ceil_div(self.state_bytes, self.block_bytes[0])


@dataclass(frozen=True)
class KVCacheConfig:
    """The sizes of the cache pools of one rank. If blocks and states share memory, each count covers all of it."""

    num_blocks: list[int]  # of each cache group
    num_state_slots: int
    max_model_len: int


class CacheAllocator:
    """Allocates the layers' caches with the sizes of a `KVCacheConfig`."""

    def __init__(self, backend: KernelBackend, layout: KVCacheLayout, config: KVCacheConfig) -> None:
        self._backend = backend
        self._config = config
        self._cos_sin_caches: dict[RopeConfig, PackedWeight] = {}
        self._shared_buffer: SharedCacheBuffer | None = None
        if blocks_per_state := layout.get_blocks_per_state(backend):
            self._shared_buffer = SharedCacheBuffer(
                config.num_state_slots, blocks_per_state, layout.block_bytes[0], backend.device
            )

    def allocate_kv_cache(self, spec: AttentionSpec) -> LayerCache:
        if self._shared_buffer:
            return self._shared_buffer.blocks.allocate_like(self._backend.allocate_kv_cache(spec, num_blocks=1))
        return self._backend.allocate_kv_cache(spec, self._config.num_blocks[spec.cache_group])

    def share_kv_cache(self, spec: AttentionSpec, kv_cache: LayerCache) -> LayerCache:
        return self._backend.share_kv_cache(spec, kv_cache)

    def allocate_recurrent_states(self, spec: GatedDeltaNetSpec) -> LayerCache:
        if self._shared_buffer:
            return self._shared_buffer.states.allocate_like(self._backend.allocate_recurrent_states(spec, num_slots=1))
        return self._backend.allocate_recurrent_states(spec, self._config.num_state_slots)

    def get_cos_sin_cache(self, rope: RopeConfig) -> PackedWeight:
        if rope not in self._cos_sin_caches:
            cos_sin_cache = rope.compute_cos_sin_cache(self._config.max_model_len, self._backend.device)
            self._cos_sin_caches[rope] = self._backend.pack_rope(cos_sin_cache)
        return self._cos_sin_caches[rope]
