"""Finds the sliding window of each attention call, from the mask that transformers would build for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AttentionMaskInterface

from actors.errors import ModelLoadError

MASK_TRACING_IMPLEMENTATION = "headrace_mask_tracing"
# A mask is evaluated for a query near the start, and for one beyond any window or chunk that a model uses.
QUERY_POSITIONS = (5, 2**18 + 5)


def get_sliding_window(mask: Tensor) -> int | None:
    """Return the window of a mask that was built under MASK_TRACING_IMPLEMENTATION, or None for full attention."""
    if not hasattr(mask, "mask_function"):
        raise ModelLoadError("computes its own attention mask")
    window = vars(mask)["local_size"]
    with _disable_current_modes():
        if not _is_causal_window(mask.mask_function, window):
            raise ModelLoadError("has an attention mask that is neither causal nor a causal sliding window")
    return window


def _is_causal_window(mask_function: Callable[..., Tensor], window: int | None) -> bool:
    first_index = torch.zeros(1, dtype=torch.int64)
    for query_position in QUERY_POSITIONS:
        key_positions = torch.arange(query_position + 2)
        expected = key_positions <= query_position
        if window:
            expected &= key_positions > query_position - window
        try:
            actual = mask_function(first_index, first_index, first_index + query_position, key_positions)
        except (RuntimeError, IndexError):  # it depends on tensors of the traced input
            return False
        if actual.is_meta or not torch.equal(actual, expected):
            return False
    return True


def _create_placeholder_mask(
    q_length: int, kv_length: int, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Tensor:
    mask = torch.empty(1, 1, q_length, kv_length, dtype=torch.bool, device="meta")
    vars(mask).update(mask_function=mask_function, local_size=local_size)
    return mask


AttentionMaskInterface.register(MASK_TRACING_IMPLEMENTATION, _create_placeholder_mask)
