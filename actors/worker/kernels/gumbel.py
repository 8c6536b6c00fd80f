"""The Gumbel noise used for sampling. It depends only on the token id and the sample's seed, on every backend."""

import torch
from torch import Tensor

HASH_MULTIPLIER_1 = 0x9E3779B1
HASH_MULTIPLIER_2 = 0x7FEB352D
HASH_MULTIPLIER_3 = 0x846CA68B
_UINT32_MASK = 0xFFFFFFFF


def compute_gumbel_noise(seed: int, token_ids: Tensor) -> Tensor:
    """Return -log(-log(u)), where u is a uint32 hash of the token id and the two halves of the 64-bit `seed`."""
    seed_low = seed & _UINT32_MASK
    seed_high = seed >> 32
    x = (token_ids.long() * HASH_MULTIPLIER_1 + seed_low) & _UINT32_MASK
    x = (((x ^ (x >> 16)) * HASH_MULTIPLIER_2) & _UINT32_MASK) ^ seed_high
    x = ((x ^ (x >> 15)) * HASH_MULTIPLIER_3) & _UINT32_MASK
    x ^= x >> 16
    uniform = ((x >> 9).float() + 0.5) / 2**23  # exact in float32, and strictly inside (0, 1)
    return -torch.log(-torch.log(uniform))
