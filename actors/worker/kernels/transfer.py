"""Asynchronous copies between the host and the device."""

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Copy `array` without synchronizing. torch does not reuse the pinned staging buffer until the copy has run."""
    if device.type == "cpu" and out is None:
        return torch.from_numpy(array.copy())
    staging = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=device.type == "cuda")
    staging.numpy()[...] = array
    if out is None:
        return staging.to(device, non_blocking=True)
    return out.copy_(staging, non_blocking=True)


def copy_to_host(tensor: Tensor) -> Tensor:
    """From a GPU, the copy goes to new pinned memory, and is complete only when the current stream reaches it."""
    if tensor.is_cpu:
        return torch.from_numpy(tensor.numpy().copy())
    return tensor.to("cpu", non_blocking=True, copy=True)
