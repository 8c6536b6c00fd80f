"""Samples tokens and computes logprobs, and copies the results to the host without blocking."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.protocol.runner import LogprobArrays, SamplerOutput, SamplingMetadata
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.transfer import copy_to_device, copy_to_host


class _LogprobsTensors(NamedTuple):
    """Host tensors, whose copy from a GPU may still be in progress."""

    logprobs: Tensor
    top_token_ids: Tensor
    top_logprobs: Tensor


class Sampler:
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend
        self._is_cuda = backend.device.type == "cuda"

    def sample(
        self,
        logits: Tensor,
        prompt_logits_chunks: Iterable[Tensor],
        metadata: SamplingMetadata,
        on_sampled: Callable[[Tensor], None],
    ) -> Callable[[], SamplerOutput]:
        """Launch sampling, and return a function that waits for the result.

        `on_sampled` receives the token ids on the device. `prompt_logits_chunks` is consumed after the last use of
        `logits`, so it may overwrite them.
        """
        token_ids, logprobs_chunks = self._sample_tokens(logits, metadata, on_sampled)
        del logits  # the memory plan has no space for them in addition to the prompt logits
        prompt_logprobs_chunks = self._compute_prompt_logprobs(prompt_logits_chunks, metadata)
        copy_done_event = torch.cuda.current_stream().record_event() if self._is_cuda else None

        def wait_for_output() -> SamplerOutput:
            if copy_done_event is not None:
                copy_done_event.synchronize()
            return SamplerOutput(
                token_ids.numpy(), _concat_logprobs(logprobs_chunks), _concat_logprobs(prompt_logprobs_chunks)
            )

        return wait_for_output

    def _sample_tokens(
        self, logits: Tensor, metadata: SamplingMetadata, on_sampled: Callable[[Tensor], None]
    ) -> tuple[Tensor, list[_LogprobsTensors]]:
        backend = self._backend
        raw_logits = None
        if len(metadata.logprob_sample_indices):
            logprob_indices = copy_to_device(metadata.logprob_sample_indices, backend.device)
            raw_logits = logits[logprob_indices]  # a copy, because sampling may overwrite `logits`
        token_ids = backend.sample(logits, metadata) if len(logits) else torch.empty(0, dtype=torch.int32)
        on_sampled(token_ids)
        logprobs_chunks = []
        if raw_logits is not None:
            logprobs_chunks.append(_compute_logprobs(raw_logits, token_ids[logprob_indices], metadata.num_top_logprobs))
        if self._is_cuda or backend.supports_overlap:
            token_ids = copy_to_host(token_ids)
        return token_ids, logprobs_chunks

    def _compute_prompt_logprobs(
        self, logits_chunks: Iterable[Tensor], metadata: SamplingMetadata
    ) -> list[_LogprobsTensors]:
        logprobs_chunks = []
        start = 0
        for logits in logits_chunks:
            stop = start + len(logits)
            target_ids = copy_to_device(metadata.prompt_target_ids[start:stop], self._backend.device)
            logprobs_chunks.append(_compute_logprobs(logits, target_ids, metadata.num_top_logprobs))
            start = stop
        return logprobs_chunks


def _compute_logprobs(logits: Tensor, token_ids: Tensor, num_top_logprobs: int) -> _LogprobsTensors:
    logprobs = logits.log_softmax(1)
    top = logprobs.topk(min(num_top_logprobs, logprobs.shape[1]))
    token_logprobs = logprobs.gather(1, token_ids.long()[:, None])[:, 0]
    return _LogprobsTensors(copy_to_host(token_logprobs), copy_to_host(top.indices.int()), copy_to_host(top.values))


def _concat_logprobs(chunks: list[_LogprobsTensors]) -> LogprobArrays | None:
    if not chunks:
        return None
    return LogprobArrays(
        token_logprobs=np.concatenate([chunk.logprobs for chunk in chunks]),
        top_token_ids=np.concatenate([chunk.top_token_ids for chunk in chunks]),
        top_logprobs=np.concatenate([chunk.top_logprobs for chunk in chunks]),
    )
