"""Runs the sampling kernels, from a CUDA graph if the logits are in the buffer that the graphs were captured for."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.protocol.runner import SamplingMetadata
from actors.worker.kernels.cuda import sampling
from actors.worker.kernels.cuda.graphs import GraphPool
from actors.worker.kernels.transfer import copy_to_device

MAX_GRAPH_TOP_K = 64  # covers the defaults of published checkpoints


class CudaSampler:
    def __init__(self) -> None:
        self._graphs: _SamplerGraphs | None = None

    def capture_graphs(self, logits_buffer: Tensor, sizes: Sequence[int]) -> None:
        """Capture sampling from the first rows of `logits_buffer`, for each padded number of rows in `sizes`."""
        self._graphs = _SamplerGraphs(logits_buffer, sizes)

    def sample(self, logits: Tensor, sampling_metadata: SamplingMetadata) -> Tensor:
        if sampling_metadata.logit_adjustments and len(sampling_metadata.logit_adjustments.token_ids):
            sampling.apply_logit_adjustments(logits, sampling_metadata.logit_adjustments)
        if self._graphs and self._graphs.can_sample(logits, sampling_metadata):
            return self._graphs.sample(sampling_metadata)
        params = copy_to_device(sampling.pack_sampling_params(sampling_metadata), logits.device)
        # For an input that is not read, pass any tensor of its dtype: None would compile another kernel variant.
        bitmasks = (
            params
            if sampling_metadata.grammar_bitmask is None
            else copy_to_device(sampling_metadata.grammar_bitmask, logits.device)
        )
        token_ids = params.new_empty(len(logits))
        sampling.sample_tokens(logits, params, bitmasks, int(sampling_metadata.top_k.max()), token_ids)
        return token_ids


class _SamplerGraphs:
    """A graph for each padded number of rows, with and without top-k."""

    def __init__(self, logits: Tensor, sizes: Sequence[int]) -> None:
        self._logits = logits
        self._sizes = sizes
        max_num_rows, vocab_size = logits.shape
        self._max_top_k = min(MAX_GRAPH_TOP_K, vocab_size)
        self._params = logits.new_zeros(max_num_rows, sampling.NUM_PARAMS.value, dtype=torch.int32)
        self._bitmasks = self._params.new_zeros(max_num_rows, ceil_div(vocab_size, 32))
        self._token_ids = self._params.new_zeros(max_num_rows)
        self._graphs = {}
        sampling.sample_tokens(logits, self._params, self._bitmasks, self._max_top_k, self._token_ids)
        pool = GraphPool()
        for size in reversed(sizes):
            for max_top_k in (self._max_top_k, 0):
                sample = partial(
                    sampling.sample_tokens, logits[:size], self._params, self._bitmasks, max_top_k, self._token_ids
                )
                self._graphs[size, max_top_k > 0] = pool.capture_graph(sample)

    def can_sample(self, logits: Tensor, sampling_metadata: SamplingMetadata) -> bool:
        is_captured = logits.data_ptr() == self._logits.data_ptr() and logits.shape[1] == self._logits.shape[1]
        num_bitmasks = 0 if sampling_metadata.grammar_bitmask is None else len(sampling_metadata.grammar_bitmask)
        return is_captured and sampling_metadata.top_k.max() <= self._max_top_k and num_bitmasks <= len(self._bitmasks)

    def sample(self, sampling_metadata: SamplingMetadata) -> Tensor:
        num_rows = len(sampling_metadata.temperature)
        size = self._sizes[bisect_left(self._sizes, num_rows)]
        params = np.zeros((size, sampling.NUM_PARAMS.value), np.int32)
        params[:num_rows] = sampling.pack_sampling_params(sampling_metadata)
        params[num_rows:, sampling.TOP_P.value] = np.float32(1).view(np.int32)  # padding rows never resample
        copy_to_device(params, self._logits.device, out=self._params[:size])
        if sampling_metadata.grammar_bitmask is not None:
            copy_to_device(
                sampling_metadata.grammar_bitmask,
                self._logits.device,
                out=self._bitmasks[: len(sampling_metadata.grammar_bitmask)],
            )
        self._graphs[size, bool(sampling_metadata.top_k.any())].replay()
        return self._token_ids[:num_rows]
