"""The additional ops of bidirectional encoders, and their definitions in plain torch.

They are in subclasses of the backends, so that a generative model neither imports nor compiles them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.kernels.specs import Activations, AttentionSpec

EncoderFunction = Callable[[Activations], Activations]  # from the input embeddings to the final hidden states


class EncoderExecutor(Protocol):
    def warm_up(self, autotune_kernels: bool) -> None:
        """Compile and capture what steps need."""

    def run_forward(self, inputs_embeds: Tensor, query_start_loc: np.ndarray) -> Tensor:
        """Return the [num_tokens, hidden_size] hidden states, which are valid until the next call."""


class EncoderBackend[Context](KernelBackend[Context], ABC):
    """An `EncoderFunction` may call `linear` and the ops below."""

    @abstractmethod
    def create_encoder_executor(
        self, encode: EncoderFunction, hidden_size: int, limits: BatchLimits
    ) -> EncoderExecutor: ...

    @abstractmethod
    def gelu(self, x: Activations) -> Activations:
        """Return x * (1 + erf(x / sqrt(2))) / 2. May overwrite `x`."""

    @abstractmethod
    def encoder_attention(self, qkv: Activations, spec: AttentionSpec) -> Activations:
        """Attend from each token to all tokens of its sequence.

        A row of `qkv` contains `spec.num_heads` query heads, then as many keys, then as many values.
        """


class ReferenceEncoderBackend(ReferenceBackend, EncoderBackend):
    """Runs eagerly, so it is its own executor."""

    def create_encoder_executor(
        self, encode: EncoderFunction, hidden_size: int, limits: BatchLimits
    ) -> EncoderExecutor:
        self._encode = encode
        return self

    def warm_up(self, autotune_kernels: bool) -> None:
        pass

    def run_forward(self, inputs_embeds: Tensor, query_start_loc: np.ndarray) -> Tensor:
        self._query_start_loc = query_start_loc
        return self._encode(inputs_embeds.float())

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def encoder_attention(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        output = qkv.new_empty(len(qkv), spec.num_heads * spec.head_size)
        for start, end in pairwise(self._query_start_loc.tolist()):
            q, k, v = qkv[start:end].unflatten(1, (3, spec.num_heads, spec.head_size)).permute(1, 2, 0, 3)
            output[start:end] = F.scaled_dot_product_attention(q, k, v, scale=spec.scale).transpose(0, 1).flatten(1)
        return output
