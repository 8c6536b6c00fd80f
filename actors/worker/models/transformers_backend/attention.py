"""Connects transformers' attention interface to the paged attention op."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, AttentionSpec, PackedWeight
from actors.worker.layers.cache import CacheAllocator, KVCacheSpec
from actors.worker.layers.rotary import RopeConfig
from actors.worker.models.transformers_backend.cpu_graph import run_op

# transformers builds no mask for an implementation that has no mask function.
PAGED_IMPLEMENTATION = "headrace"


@dataclass(frozen=True)
class AttentionCall:
    """One call of the attention interface in a forward pass. Each call has its own KV cache."""

    module_name: str
    spec: AttentionSpec  # its head size is even, and at least that of the keys and that of the values
    sinks_name: str | None


class PagedAttention:
    def __init__(self, backend: KernelBackend, call: AttentionCall) -> None:
        self.call = call
        self.sinks: PackedWeight | None = None
        self._backend = backend
        # The model has already applied its position encoding, so the op gets one that rotates nothing.
        self._rope = RopeConfig(inv_freq=(), attention_scaling=1.0, num_non_rotary_pairs=call.spec.head_size // 2)

    def get_kv_cache_spec(self) -> KVCacheSpec:
        spec = self.call.spec
        return KVCacheSpec(self._backend.get_block_bytes(spec), spec.cache_group, spec.sliding_window, rope=self._rope)

    def allocate_cache(self, allocator: CacheAllocator) -> None:
        self._cos_sin_cache = allocator.get_cos_sin_cache(self._rope)
        self._cache = allocator.allocate_kv_cache(self.call.spec)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map [1, heads, tokens, head size] tensors to [1, tokens, query heads, value size]."""
        spec = self.call.spec
        num_tokens = query.shape[2]
        value_size = value.shape[3]
        heads = [_pad_heads(tensor, spec.head_size).transpose(1, 2) for tensor in (query, key, value)]
        output = run_op(self._backend, self._apply_op, torch.cat(heads, dim=2).view(num_tokens, -1))
        output = output.view(1, num_tokens, spec.num_heads, spec.head_size)
        if value_size < spec.head_size:
            output = output[..., :value_size].contiguous()
        return output.to(value.dtype)

    def _apply_op(self, qkv: Activations) -> Activations:
        return self._backend.attention(qkv, self.call.spec, self._cache, self._cos_sin_cache, (), self.sinks)


def assign_cache_groups(calls: list[AttentionCall]) -> list[AttentionCall]:
    """Put full attention in group 0, and give each window size a group of its own."""
    windows = [None, *sorted({call.spec.sliding_window for call in calls if call.spec.sliding_window})]
    return [
        replace(call, spec=replace(call.spec, cache_group=windows.index(call.spec.sliding_window))) for call in calls
    ]


def redirect_attention(
    model: nn.Module, function: Callable[..., Tensor], implementation: str = PAGED_IMPLEMENTATION
) -> None:
    """Make `model` call `function(module, query, key, value, attention_mask, **options)` for its attention."""
    AttentionInterface.register(implementation, _dispatch_attention)
    for module in model.modules():
        vars(module)["redirected_attention"] = function
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = implementation


def _dispatch_attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return module.redirected_attention(module, *args, **kwargs), None


def _pad_heads(tensor: Tensor, head_size: int) -> Tensor:
    num_missing = head_size - tensor.shape[3]
    return F.pad(tensor, (0, num_missing)) if num_missing else tensor
