"""Fills an attention layer's KV cache for tokens whose attention output is not needed."""

import torch

from actors.worker.kernels.draft_ops import DraftOps
from actors.worker.kernels.specs import Activations
from actors.worker.layers.attention import Attention
from actors.worker.loading.weight_loader import WeightLoader


class KVCacheWriter:
    """Has a second copy of the key and value projections of `attention`, so that it does not compute queries."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def count_params(self, hidden_size: int) -> int:
        config = self._attention.config
        return (config.input_size or hidden_size) * 2 * config.spec.num_kv_heads * config.spec.head_size

    def load_weights(self, loader: WeightLoader) -> None:
        attention = self._attention
        config = attention.config
        kv_rows = loader.get_shard(config.spec.num_kv_heads, config.spec.head_size)
        k_rows, v_rows = torch.arange(2 * len(kv_rows)).view(2, -1, config.spec.head_size)
        self._kv_proj = loader.load_linear(
            [(f"{attention.name}.k_proj", kv_rows), (f"{attention.name}.v_proj", kv_rows)],
            attention.get_input_dim(loader),
            has_bias=config.qkv_bias,
            row_permutation=torch.cat([k_rows[:, config.rope.get_head_permutation()], v_rows]).flatten(),
        )

    def write_cache(self, ops: DraftOps, hidden_states: Activations) -> None:
        attention = self._attention
        kv = ops.backend.linear(hidden_states, self._kv_proj)
        ops.write_kv_cache(kv, attention.spec, attention.cache, attention.cos_sin_cache, attention.norms)
