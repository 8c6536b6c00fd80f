"""Puts the vision encoder's output into the decoder's activations."""

from torch import Tensor

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations


class ImageEmbeddings:
    """Only rank 0 has the encoder cache. It merges it into partial outputs, whose all-reduce reaches the other ranks.

    Until `attach_cache` is called, it adds no op to a forward pass.
    """

    def __init__(self) -> None:
        self._is_enabled = False
        self._cache: Tensor | None = None

    def attach_cache(self, cache: Tensor | None) -> None:
        """`cache` is [1 + the number of DeepStack layers, num_rows, hidden_size] on rank 0, and None on the others."""
        self._is_enabled = True
        self._cache = cache

    def replace_token_embeddings(self, backend: KernelBackend, partial_embeddings: Activations) -> Activations:
        if not self._is_enabled:
            return partial_embeddings
        embeddings = None if self._cache is None else self._cache[0]
        return backend.merge_image_embeddings(partial_embeddings, embeddings, accumulate=False)

    def add_deepstack_embeddings(
        self, backend: KernelBackend, partial_output: Activations, layer_index: int
    ) -> Activations:
        if self._cache is None or 1 + layer_index >= len(self._cache):
            return partial_output
        return backend.merge_image_embeddings(partial_output, self._cache[1 + layer_index], accumulate=True)
