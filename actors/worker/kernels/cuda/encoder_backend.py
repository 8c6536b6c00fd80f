"""The CUDA backend of encoders, and its executor, which pads a batch to a captured size and replays a CUDA graph."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

from actors.worker.kernels.cuda import encoder_ops
from actors.worker.kernels.cuda.activations import CudaActivations, materialize
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.cuda.encoder_ops import NUM_TILE_FIELDS, TILE_SIZE
from actors.worker.kernels.cuda.graphs import GraphPool
from actors.worker.kernels.cuda.launch import skip_launches
from actors.worker.kernels.encoder import EncoderBackend, EncoderFunction
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.specs import AttentionSpec, LayerNormParams
from actors.worker.kernels.transfer import copy_to_device

_MIN_PADDED_SIZE = 16
_SIZES_PER_DOUBLING = 8  # so that padding is at most an eighth of a large batch


class CudaEncoderBackend(CudaBackend, EncoderBackend):
    query_tiles: Tensor  # of the running forward pass; the executor sets it

    def create_encoder_executor(
        self, encode: EncoderFunction, hidden_size: int, limits: BatchLimits
    ) -> "CudaEncoderExecutor":
        return CudaEncoderExecutor(self, encode, hidden_size, limits)

    def fused_add_layer_norm(
        self, x: CudaActivations, residual: CudaActivations | None, norm: LayerNormParams
    ) -> CudaActivations:
        return encoder_ops.fused_add_layer_norm(self.properties, x, residual, norm)

    def gelu(self, x: CudaActivations) -> CudaActivations:
        return encoder_ops.gelu(self.properties, x)

    def encoder_attention(self, qkv: CudaActivations, spec: AttentionSpec) -> CudaActivations:
        return encoder_ops.encoder_attention(self.properties, self.query_tiles, qkv, spec)


class CudaEncoderExecutor:
    """Padding rows hold arbitrary values. They are in no query tile, so they never reach another row."""

    def __init__(
        self, backend: CudaEncoderBackend, encode: EncoderFunction, hidden_size: int, limits: BatchLimits
    ) -> None:
        self._backend = backend
        self._encode = encode
        self._max_num_seqs = limits.max_num_seqs
        self._padded_sizes = _list_padded_sizes(limits.max_num_tokens)
        max_size = self._padded_sizes[-1]
        self._inputs = torch.zeros(max_size, hidden_size, dtype=backend.dtype, device=backend.device)
        self._outputs = torch.zeros_like(self._inputs)
        tiles_shape = (self._get_max_num_tiles(max_size), NUM_TILE_FIELDS.value)
        self._tiles = torch.zeros(tiles_shape, dtype=torch.int32, device=backend.device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def warm_up(self, autotune_kernels: bool) -> None:
        if self._backend.properties.interpreted:
            return
        if autotune_kernels:
            self._backend.autotuner.tune(self._run_each_size)
        with skip_launches():
            self._run_each_size()
        self._run_each_size()
        torch.cuda.synchronize()
        pool = GraphPool()
        for size in reversed(self._padded_sizes):  # largest first, so that the smaller graphs reuse its memory
            self._graphs[size] = pool.capture_graph(partial(self._run_encoder, size))
        torch.cuda.synchronize()

    def run_forward(self, inputs_embeds: Tensor, query_start_loc: np.ndarray) -> Tensor:
        num_tokens = len(inputs_embeds)
        size = self._padded_sizes[bisect_left(self._padded_sizes, num_tokens)]
        tiles = _build_query_tiles(query_start_loc, self._get_max_num_tiles(size))
        copy_to_device(tiles, self._backend.device, out=self._tiles[: len(tiles)])
        self._inputs[:num_tokens] = inputs_embeds
        if size in self._graphs:
            self._graphs[size].replay()
        else:
            self._run_encoder(size)
        return self._outputs[:num_tokens]

    def _get_max_num_tiles(self, num_tokens: int) -> int:
        return min(num_tokens, self._max_num_seqs + num_tokens // TILE_SIZE.value)

    def _run_encoder(self, size: int) -> None:
        self._backend.query_tiles = self._tiles[: self._get_max_num_tiles(size)]
        hidden_states = self._encode(CudaActivations.from_tensor(self._inputs[:size]))
        self._outputs[:size] = materialize(self._backend.properties, hidden_states)

    def _run_each_size(self) -> None:
        for size in self._padded_sizes:
            self._run_encoder(size)


def _list_padded_sizes(max_num_tokens: int) -> list[int]:
    sizes = [_MIN_PADDED_SIZE]
    while sizes[-1] < max_num_tokens:
        power_of_2 = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + max(_MIN_PADDED_SIZE, power_of_2 // _SIZES_PER_DOUBLING))
    return sizes


def _build_query_tiles(query_start_loc: np.ndarray, num_padded_tiles: int) -> np.ndarray:
    seq_lens = np.diff(query_start_loc)
    seq_starts = query_start_loc[:-1].repeat(seq_lens)
    seq_ends = query_start_loc[1:].repeat(seq_lens)
    start_rows = np.flatnonzero((np.arange(len(seq_starts)) - seq_starts) % TILE_SIZE.value == 0)
    tiles = np.zeros((num_padded_tiles, NUM_TILE_FIELDS.value), np.int32)
    tiles[: len(start_rows)] = np.stack([start_rows, seq_starts[start_rows], seq_ends[start_rows]], axis=1)
    return tiles
