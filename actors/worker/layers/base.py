"""The interfaces of the layers that a decoder layer is built from."""

from abc import ABC, abstractmethod

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations
from actors.worker.layers.cache import CacheAllocator, KVCacheSpec
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.weight_loader import WeightLoader


class Layer(ABC):
    """A tensor-parallel layer. It is created without weights, so that memory can be planned before any download."""

    @property
    @abstractmethod
    def activation_width(self) -> int:
        """The approximate number of intermediate values per token, over all ranks."""

    @abstractmethod
    def count_params(self, hidden_size: int) -> ParamCounts:
        """Return the size of each linear layer. Routers, norms and biases are negligible, and are omitted."""

    @abstractmethod
    def supports_tp_size(self, tp_size: int, alignment: int) -> bool:
        """Return whether each of `tp_size` ranks can have a shard whose width is a multiple of `alignment`."""

    @abstractmethod
    def load_weights(self, loader: WeightLoader) -> None: ...

    @abstractmethod
    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        """Return this rank's partial output. The caller all-reduces it."""


class AttentionLayer(Layer):
    """A layer that has a KV cache or a recurrent state."""

    @property
    def macs_per_context_token(self) -> int:
        """The multiply-accumulates that each token of context adds to a query token; 0 if that cost is bounded."""
        return 0

    @abstractmethod
    def get_kv_cache_spec(self, backend: KernelBackend, tp_size: int) -> KVCacheSpec: ...

    @abstractmethod
    def allocate_cache(self, allocator: CacheAllocator) -> None:
        """Allocate the cache, replacing any previous one. Call it after `load_weights`."""
