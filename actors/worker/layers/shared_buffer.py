"""The memory that the full-attention blocks and the recurrent states of all layers share.

State slot i occupies the same bytes as the `blocks_per_state` blocks from id i * `blocks_per_state` on. The engine
uses them for one purpose at a time; see `actors.engine.kv_cache.shared_pool`.
"""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from actors.worker.kernels.specs import LayerCache


class SharedCacheBuffer:
    def __init__(self, num_state_slots: int, blocks_per_state: int, block_bytes: int, device: torch.device) -> None:
        memory = torch.zeros(num_state_slots, blocks_per_state * block_bytes, dtype=torch.uint8, device=device)
        self.states = ColumnAllocator(memory)
        self.blocks = ColumnAllocator(memory.view(-1, block_bytes))


class ColumnAllocator:
    """Divides the byte columns of `memory`, which has one row per block or state slot, among the layers."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._num_used_columns = 0

    def allocate_like(self, template: LayerCache) -> LayerCache:
        """Return `template` with each tensor replaced by a view of the same dtype and row shape, with all rows."""
        return tree_map_only(Tensor, self._allocate_tensor, template)

    def _allocate_tensor(self, template: Tensor) -> Tensor:
        row_shape = template.shape[1:]
        row_bytes = row_shape.numel() * template.itemsize
        columns = self._memory.narrow(1, self._num_used_columns, row_bytes)
        self._num_used_columns += row_bytes
        return columns.view(template.dtype).unflatten(1, row_shape)
