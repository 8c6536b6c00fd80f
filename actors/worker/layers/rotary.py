"""Rotary position embeddings (RoPE). The attention op applies them, from the cos/sin cache that is computed here.

See `_apply_rotary_emb` in `kernels/reference.py` and `kernels/cuda/kv_cache.py`, and `_apply_norm_and_rope` in
`kernels/cpu/kv_cache.py`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RopeConfig:
    inv_freq: tuple[float, ...]
    attention_scaling: float  # multiplies the cosines and sines
    num_non_rotary_pairs: int = 0  # the pairs of head dimensions that partial RoPE leaves unchanged

    @property
    def head_size(self) -> int:
        return 2 * (len(self.inv_freq) + self.num_non_rotary_pairs)

    def compute_cos_sin_cache(self, num_positions: int, device: torch.device) -> Tensor:
        """Return float32 [num_positions, head_size]: cosines, then sines. Non-rotary pairs have an angle of zero."""
        angles = torch.arange(num_positions, device=device)[:, None] * torch.tensor(self.inv_freq, device=device)
        zeros = angles.new_zeros(num_positions, self.num_non_rotary_pairs)
        cosines = angles.cos().mul_(self.attention_scaling)
        sines = angles.sin_().mul_(self.attention_scaling)
        return torch.cat([cosines, zeros + 1, sines, zeros], dim=1)

    def get_head_permutation(self) -> Tensor:
        """Return the permutation of head dimensions for partial RoPE.

        Checkpoints store the `rotary_dim` rotary dimensions first, but the kernels rotate dimension i with
        i + head_size / 2. Permuting both Q and K leaves the attention scores unchanged.
        """
        rotary_dim = 2 * len(self.inv_freq)
        sections = torch.arange(self.head_size).tensor_split([rotary_dim])
        return torch.cat([section.view(2, len(section) // 2) for section in sections], dim=1).flatten()
