"""The draft ops of the reference backend."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.draft_ops import DraftOps
from actors.worker.kernels.specs import AttentionSpec, RMSNormParams


class ReferenceDraftOps(DraftOps):
    def load_rows(self, buffer: Tensor) -> Tensor:
        return buffer[: len(self.backend.forward_context.batch.input_ids)]

    def store_rows(self, x: Tensor, buffer: Tensor) -> None:
        buffer[: len(x)] = x

    def write_kv_cache(
        self, kv: Tensor, spec: AttentionSpec, kv_cache: Tensor, cos_sin_cache: Tensor, norms: Sequence[RMSNormParams]
    ) -> None:
        qkv = F.pad(kv, (spec.num_heads * spec.head_size, 0))
        self.backend.attention(qkv, replace(spec, gated=False), kv_cache, cos_sin_cache, norms, None)

    def run_torch(self, function: Callable[..., None], *inputs: Tensor) -> None:
        function(*inputs)
