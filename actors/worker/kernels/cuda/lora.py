"""LoRA for a batch of mixed adapters: shrink computes x @ A.T, and expand adds that times B.T to the base output.

Both work on tiles of tokens that share an adapter. The tiles and each slot's rank are read from device memory, so one
CUDA graph serves any mix of adapters, including those that are loaded after its capture.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.activations import CudaActivations, make_partial_sums, materialize
from actors.worker.kernels.cuda.autotuner import Autotuner
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.linear import linear
from actors.worker.kernels.cuda.metadata import LORA_TILE_TOKENS
from actors.worker.kernels.cuda.triton_utils import pdl_wait
from actors.worker.kernels.cuda.weights import PackedLinear
from actors.worker.kernels.lora import LORA_BLOCK_SIZE, LoRALinear, LoRASpec

TILE_TOKENS = tl.constexpr(LORA_TILE_TOKENS)
BLOCK_RANK = tl.constexpr(LORA_BLOCK_SIZE)
BLOCK_K = tl.constexpr(128)
MAX_K_SPLITS = 8  # a decode batch has too few tiles to occupy the GPU otherwise
MAX_BLOCK_N = 256


class CudaLoRALinear(LoRALinear):
    def __init__(self, base: PackedLinear, spec: LoRASpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(base, spec)
        self.ungated_base = replace(base, layout=base.layout._replace(activation=None))
        group_starts = spec.output_groups.diff().nonzero().flatten() + 1
        self.block_n = int(np.gcd.reduce([MAX_BLOCK_N, *group_starts.tolist()]))  # no block has outputs of two groups
        self.block_groups = spec.output_groups[:: self.block_n].int().to(device)
        self.ranks = torch.zeros(spec.num_slots, dtype=torch.int32, device=device)
        shape = (spec.num_slots, spec.max_rank, spec.num_groups, spec.input_size)
        self.lora_a = torch.zeros(shape, dtype=dtype, device=device)
        self.lora_b = torch.zeros(spec.num_slots, spec.max_rank, spec.output_size, dtype=dtype, device=device)

    def write_slot(self, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        """The copies run on the default stream, as steps do, so they follow any launched step that reads `slot`."""
        rank = lora_b.shape[1]
        for source, slots in ((lora_a.transpose(0, 1), self.lora_a), (lora_b.T, self.lora_b)):
            staging = torch.empty(source.shape, dtype=slots.dtype, pin_memory=slots.is_cuda).copy_(source)
            slots[slot, :rank].copy_(staging, non_blocking=True)
        self.ranks[slot].fill_(rank)


@triton.jit
def _load_tile(tiles_ptr, ranks_ptr):
    """Return the slot, rank and rows of tile `program_id(0)`. A tile without an adapter has rank 0."""
    tile_ptr = tiles_ptr + tl.program_id(0) * (1 + TILE_TOKENS)
    slot = tl.load(tile_ptr).to(tl.int64)
    rank = tl.load(ranks_ptr + slot, mask=slot >= 0, other=0)
    rows = tl.load(tile_ptr + 1 + tl.arange(0, TILE_TOKENS)).to(tl.int64)
    return slot, rank, rows[:, None]


@triton.jit
def _lora_shrink_kernel(
    x_ptr,  # [num_rows, K]
    lora_a_ptr,  # [num_slots, MAX_RANK, NUM_GROUPS, K]
    ranks_ptr,
    tiles_ptr,
    output_ptr,  # float32 [num_rows, NUM_SPLITS, NUM_GROUPS, MAX_RANK]
    K: tl.constexpr,
    MAX_RANK: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (tiles, groups times rank blocks, NUM_SPLITS)."""
    slot, rank, rows = _load_tile(tiles_ptr, ranks_ptr)
    group = tl.program_id(1) % NUM_GROUPS
    first_rank_index = tl.program_id(1) // NUM_GROUPS * BLOCK_RANK
    split = tl.program_id(2)
    pdl_wait(USE_PDL)
    if first_rank_index < rank:
        rank_indices = first_rank_index + tl.arange(0, BLOCK_RANK)[None, :]
        weight_pointers = lora_a_ptr + ((slot * MAX_RANK + rank_indices) * NUM_GROUPS + group) * K
        acc = tl.zeros((TILE_TOKENS, BLOCK_RANK), tl.float32)
        for offset in range(0, K, NUM_SPLITS * BLOCK_K):
            inputs = offset + split * BLOCK_K + tl.arange(0, BLOCK_K)
            x = tl.load(x_ptr + rows * K + inputs[None, :], mask=(rows >= 0) & (inputs[None, :] < K), other=0.0)
            weights = tl.load(weight_pointers + inputs[:, None], mask=inputs[:, None] < K, other=0.0)
            acc = tl.dot(x, weights, acc, input_precision="ieee")
        offsets = ((rows * NUM_SPLITS + split) * NUM_GROUPS + group) * MAX_RANK + rank_indices
        tl.store(output_ptr + offsets, acc, mask=rows >= 0)


@triton.jit
def _lora_expand_kernel(
    x_ptr,  # the output of the shrink kernel
    lora_b_ptr,  # [num_slots, MAX_RANK, N]
    ranks_ptr,
    tiles_ptr,
    block_groups_ptr,
    output_ptr,  # [num_rows, N], which holds the base output
    N: tl.constexpr,
    MAX_RANK: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (tiles, output blocks)."""
    slot, rank, rows = _load_tile(tiles_ptr, ranks_ptr)
    group = tl.load(block_groups_ptr + tl.program_id(1))
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    pdl_wait(USE_PDL)
    if rank > 0:
        acc = tl.zeros((TILE_TOKENS, BLOCK_N), tl.float32)
        for first_rank_index in range(0, MAX_RANK, BLOCK_RANK):
            if first_rank_index < rank:
                rank_indices = first_rank_index + tl.arange(0, BLOCK_RANK)
                x = tl.zeros((TILE_TOKENS, BLOCK_RANK), tl.float32)
                for split in tl.static_range(NUM_SPLITS):
                    offsets = ((rows * NUM_SPLITS + split) * NUM_GROUPS + group) * MAX_RANK + rank_indices[None, :]
                    x += tl.load(x_ptr + offsets, mask=rows >= 0, other=0.0)
                weight_offsets = (slot * MAX_RANK + rank_indices[:, None]) * N + outputs
                weights = tl.load(lora_b_ptr + weight_offsets, mask=outputs < N, other=0.0)
                acc = tl.dot(x.to(weights.dtype), weights, acc, input_precision="ieee")
        # The columns of a gated layer's output alternate between gate and up.
        columns = outputs % (N // 2) * 2 + outputs // (N // 2) if IS_GATED else outputs
        pointers = output_ptr + rows * N + columns
        mask = (rows >= 0) & (outputs < N)
        tl.store(pointers, tl.load(pointers, mask=mask, other=0.0).to(tl.float32) + acc, mask=mask)


def lora_linear(
    properties: DeviceProperties,
    autotuner: Autotuner,
    x: CudaActivations,
    layer: CudaLoRALinear,
    tiles: Tensor,
    dtype: torch.dtype,
) -> CudaActivations:
    """`tiles` is `AttentionMetadata.lora_tiles`. A gated activation is left to the consumer of the result."""
    if not len(tiles):
        return linear(properties, autotuner, x, layer.base, dtype)
    spec = layer.spec
    num_tiles = len(tiles) // (1 + LORA_TILE_TOKENS)
    activation = layer.base.layout.activation
    num_splits = min(MAX_K_SPLITS, ceil_div(spec.input_size, BLOCK_K.value))
    shrunk = torch.empty(x.num_rows, num_splits, spec.num_groups, spec.max_rank, device=tiles.device)
    common_arguments = {
        "ranks_ptr": layer.ranks,
        "tiles_ptr": tiles,
        "MAX_RANK": spec.max_rank,
        "NUM_GROUPS": spec.num_groups,
        "NUM_SPLITS": num_splits,
        **properties.launch_options,
    }
    launch_kernel(
        _lora_shrink_kernel,
        grid=(num_tiles, spec.num_groups * spec.max_rank // LORA_BLOCK_SIZE, num_splits),
        x_ptr=materialize(properties, x),
        lora_a_ptr=layer.lora_a,
        output_ptr=shrunk,
        K=spec.input_size,
        **common_arguments,
    )
    output = materialize(properties, linear(properties, autotuner, x, layer.ungated_base, dtype))
    launch_kernel(
        _lora_expand_kernel,
        grid=(num_tiles, len(layer.block_groups)),
        x_ptr=shrunk,
        lora_b_ptr=layer.lora_b,
        block_groups_ptr=layer.block_groups,
        output_ptr=output,
        N=spec.output_size,
        IS_GATED=activation is not None,
        BLOCK_N=layer.block_n,
        **common_arguments,
    )
    return CudaActivations(make_partial_sums(output[None]), dtype, activation)
