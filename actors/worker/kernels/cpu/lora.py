"""LoRA for a batch of mixed adapters: shrink computes x @ A.T, and expand adds that times B.T to the base output.

Both work on tiles of four tokens that share an adapter, which need not be adjacent. A matrix is stored as one vector of
outputs after another, each as a sequence of input pairs. Every token's sums are accumulated in the same order in any
tile, so results are batch-invariant.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from torch import Tensor

from actors.protocol.runner import NO_LORA_SLOT
from actors.worker.kernels.cpu.formats import PANEL_WIDTH
from actors.worker.kernels.cpu.int_math import ceil_div, round_up
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Int32Ptr, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.matmul import ACTIVATION_IDS, NO_ACTIVATION, apply_gated_activation
from actors.worker.kernels.cpu.memory import Arena
from actors.worker.kernels.cpu.metadata import LORA_TILE_TOKENS, LORA_TILES, NUM_LORA_TILES, get_array
from actors.worker.kernels.cpu.packing import PackedMatrix, assign_rows_to_panels
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.cpu.simd import (
    Builder,
    advance,
    broadcast,
    define_intrinsic,
    fma,
    i32,
    load,
    reinterpret,
    store,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk
from actors.worker.kernels.lora import LoRALinear, LoRASpec

_PANELS_PER_CHUNK = 32
_PREFETCH_DISTANCE_WORDS = 1024


class CpuLoRALinear(LoRALinear):
    """A slot's matrices are packed for its own rank, so a large `max_rank` does not slow down a small adapter."""

    def __init__(self, base: PackedMatrix, spec: LoRASpec, model_dtype: torch.dtype, arena: Arena) -> None:
        super().__init__(base, spec)
        self.is_bfloat16 = model_dtype == torch.bfloat16  # otherwise the matrices are float32
        self._output_rows = assign_rows_to_panels(base.output_size, is_gated=base.activation is not None).flatten()
        self.vector_groups = spec.output_groups[self._output_rows[::LANES]]
        self.ranks = np.zeros(spec.num_slots, np.int64)
        dtype = torch.bfloat16 if self.is_bfloat16 else torch.float32

        def allocate_slots(size_per_rank: int) -> Tensor:
            memory = arena.allocate(spec.num_slots * spec.max_rank * size_per_rank * dtype.itemsize)
            return memory.view(dtype).view(spec.num_slots, -1)

        self.lora_a = allocate_slots(spec.num_groups * round_up(spec.input_size, 2))
        self.lora_b = allocate_slots(len(self._output_rows))

    def write_slot(self, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        rank = lora_b.shape[1]
        self.ranks[slot] = rank
        if rank:
            self._pack_matrix(lora_a.flatten(0, 1), self.lora_a[slot])
            self._pack_matrix(lora_b[self._output_rows], self.lora_b[slot])

    def _pack_matrix(self, matrix: Tensor, out: Tensor) -> None:
        """A pair of inputs is one vector of 32-bit words in bfloat16, and two vectors in float32."""
        num_rows, width = matrix.shape
        pairs = F.pad(matrix, (0, width % 2)).view(num_rows // LANES, LANES, -1, 2).transpose(1, 2)
        packed = pairs if self.is_bfloat16 else pairs.transpose(2, 3)
        out[: packed.numel()].view(packed.shape).copy_(packed)


def record_lora_linear(
    recorder: CallRecorder,
    x: CpuActivations,
    layer: CpuLoRALinear,
    record_matmul: Callable[[CpuActivations, PackedMatrix], CpuActivations],
) -> CpuActivations:
    """Record the layer for batches without adapters and for those with them. Both write the same output buffer."""
    base = layer.base
    spec = layer.spec
    num_panels = len(base.panels)
    if base.activation is None:
        out = record_matmul(x, base)
        base_output = out
    else:  # the adapter's term precedes the activation
        with recorder.select_variant(has_adapters=False):
            out = record_matmul(x, base)
        with recorder.select_variant(has_adapters=True):
            base_output = record_matmul(x, replace(base, activation=None, output_size=num_panels * PANEL_WIDTH))
    shrunk = recorder.allocate_activations(spec.num_groups * spec.max_rank)
    with recorder.select_variant(has_adapters=True):
        recorder.record_kernel_call(
            compile_lora_shrink(layer.is_bfloat16),
            x=x.data,
            x_stride=x.stride,
            input_size=spec.input_size,
            lora_a=layer.lora_a,
            slot_words=layer.lora_a[0].nbytes // 4,
            ranks=layer.ranks,
            num_groups=spec.num_groups,
            out=shrunk.data,
            out_stride=shrunk.stride,
        )
        recorder.record_kernel_call(
            compile_lora_expand(layer.is_bfloat16),
            x=shrunk.data,
            x_stride=shrunk.stride,
            lora_b=layer.lora_b,
            slot_words=layer.lora_b[0].nbytes // 4,
            ranks=layer.ranks,
            vector_groups=layer.vector_groups,
            num_panels=num_panels,
            base_output=base_output.data,
            base_stride=base_output.stride,
            activation_id=ACTIVATION_IDS[base.activation],
            out=out.data,
            out_stride=out.stride,
        )
    return out


@define_intrinsic(lambda pointer: (types.none, pointer))
def _prefetch(builder: Builder, pointer: Any) -> None:
    # The constants select a read, the highest locality and the data cache.
    builder.call_function("llvm.prefetch.p0", ir.VoidType(), builder.offset(pointer, 0), i32(0), i32(3), i32(1))


@inline
def _get_pair_words(is_bfloat16: bool) -> int:
    return LANES if is_bfloat16 else 2 * LANES


@inline
def _load_pair(weights: Int32Ptr, is_bfloat16: bool) -> tuple[Any, Any]:
    _prefetch(advance(weights, _PREFETCH_DISTANCE_WORDS))
    words = load(weights, 0)
    if is_bfloat16:
        return reinterpret(words << 16), reinterpret(words & ~0xFFFF)
    return reinterpret(words), reinterpret(load(weights, LANES))


@inline
def _get_tile(metadata: Int64Ptr, tile_index: int) -> tuple[int, tuple[int, int, int, int]]:
    """Return the tile's slot and rows. Padding repeats the first row, whose result is then stored more than once."""
    tile = advance(get_array(metadata, LORA_TILES), tile_index * (1 + LORA_TILE_TOKENS))
    first_row = tile[1]
    return tile[0], (first_row, max(tile[2], first_row), max(tile[3], first_row), max(tile[4], first_row))


@inline
def _get_row_pointers(matrix: Float32Ptr, stride: int, rows: tuple) -> tuple:
    return (
        advance(matrix, rows[0] * stride),
        advance(matrix, rows[1] * stride),
        advance(matrix, rows[2] * stride),
        advance(matrix, rows[3] * stride),
    )


@inline
def _load_tile(rows: tuple, column: int) -> tuple:
    return load(rows[0], column), load(rows[1], column), load(rows[2], column), load(rows[3], column)


@inline
def _store_tile(rows: tuple, column: int, values: tuple) -> None:
    store(rows[0], column, values[0])
    store(rows[1], column, values[1])
    store(rows[2], column, values[2])
    store(rows[3], column, values[3])


@inline
def _accumulate_tile(acc: tuple, weights: Any, x_rows: tuple, column: int) -> tuple:
    return (
        fma(weights, x_rows[0][column], acc[0]),
        fma(weights, x_rows[1][column], acc[1]),
        fma(weights, x_rows[2][column], acc[2]),
        fma(weights, x_rows[3][column], acc[3]),
    )


@kernel_factory
def compile_lora_shrink(is_bfloat16: bool) -> Callable:
    def lora_shrink_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,
        x_stride: int,
        input_size: int,
        lora_a: Int32Ptr,  # [num_slots, slot_words]
        slot_words: int,
        ranks: Int64Ptr,  # [num_slots]
        num_groups: int,
        out: Float32Ptr,  # [num_tokens, out_stride]; a row starts with [num_groups, rank]
        out_stride: int,
    ) -> int:
        """A chunk is one tile times one group."""
        num_chunks = metadata[NUM_LORA_TILES] * num_groups
        pair_words = _get_pair_words(is_bfloat16)
        vector_words = ceil_div(input_size, 2) * pair_words
        zero = broadcast(0.0)
        while claim_chunk(worker, num_chunks):
            tile_index, group = divmod(worker[CHUNK_INDEX], num_groups)
            slot, rows = _get_tile(metadata, tile_index)
            if slot == NO_LORA_SLOT:
                continue
            x_rows = _get_row_pointers(x, x_stride, rows)
            out_rows = _get_row_pointers(out, out_stride, rows)
            for column in range(group * ranks[slot], (group + 1) * ranks[slot], LANES):
                weights = advance(lora_a, slot * slot_words + column // LANES * vector_words)
                # Even and odd inputs have separate accumulators, because four alone are bound by FMA latency.
                even = (zero, zero, zero, zero)
                odd = (zero, zero, zero, zero)
                for pair in range(input_size >> 1):
                    even_weights, odd_weights = _load_pair(advance(weights, pair * pair_words), is_bfloat16)
                    even = _accumulate_tile(even, even_weights, x_rows, 2 * pair)
                    odd = _accumulate_tile(odd, odd_weights, x_rows, 2 * pair + 1)
                if input_size & 1:
                    even_weights, _ = _load_pair(advance(weights, vector_words - pair_words), is_bfloat16)
                    even = _accumulate_tile(even, even_weights, x_rows, input_size - 1)
                _store_tile(out_rows, column, (even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]))
        return num_chunks

    return lora_shrink_kernel


@kernel_factory
def compile_lora_expand(is_bfloat16: bool) -> Callable:
    def lora_expand_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # the output of the shrink kernel
        x_stride: int,
        lora_b: Int32Ptr,  # [num_slots, slot_words]
        slot_words: int,
        ranks: Int64Ptr,  # [num_slots]
        vector_groups: Int64Ptr,  # [2 * num_panels]
        num_panels: int,
        base_output: Float32Ptr,  # [num_tokens, base_stride], without the activation
        base_stride: int,
        activation_id: int,
        out: Float32Ptr,  # equal to `base_output` unless there is an activation
        out_stride: int,
    ) -> int:
        """A chunk is one tile times _PANELS_PER_CHUNK panels. It also applies the activation to base model tokens."""
        chunks_per_tile = ceil_div(num_panels, _PANELS_PER_CHUNK)
        num_chunks = metadata[NUM_LORA_TILES] * chunks_per_tile
        pair_words = _get_pair_words(is_bfloat16)
        while claim_chunk(worker, num_chunks):
            tile_index, chunk = divmod(worker[CHUNK_INDEX], chunks_per_tile)
            slot, rows = _get_tile(metadata, tile_index)
            rank = 0 if slot == NO_LORA_SLOT else ranks[slot]
            if rank == 0 and activation_id == NO_ACTIVATION:
                continue
            vector_words = (rank >> 1) * pair_words
            x_rows = _get_row_pointers(x, x_stride, rows)
            base_rows = _get_row_pointers(base_output, base_stride, rows)
            out_rows = _get_row_pointers(out, out_stride, rows)
            for panel in range(chunk * _PANELS_PER_CHUNK, min(num_panels, (chunk + 1) * _PANELS_PER_CHUNK)):
                weights = advance(lora_b, slot * slot_words + 2 * panel * vector_words)
                low = _load_tile(base_rows, panel * PANEL_WIDTH)
                high = _load_tile(base_rows, panel * PANEL_WIDTH + LANES)
                low_start = vector_groups[2 * panel] * rank
                high_start = vector_groups[2 * panel + 1] * rank
                for pair in range(rank >> 1):
                    low_even, low_odd = _load_pair(advance(weights, pair * pair_words), is_bfloat16)
                    high_even, high_odd = _load_pair(advance(weights, vector_words + pair * pair_words), is_bfloat16)
                    low = _accumulate_tile(low, low_even, x_rows, low_start + 2 * pair)
                    high = _accumulate_tile(high, high_even, x_rows, high_start + 2 * pair)
                    low = _accumulate_tile(low, low_odd, x_rows, low_start + 2 * pair + 1)
                    high = _accumulate_tile(high, high_odd, x_rows, high_start + 2 * pair + 1)
                if activation_id == NO_ACTIVATION:
                    _store_tile(out_rows, panel * PANEL_WIDTH, low)
                    _store_tile(out_rows, panel * PANEL_WIDTH + LANES, high)
                    continue
                activated = (
                    apply_gated_activation(activation_id, low[0], high[0]),
                    apply_gated_activation(activation_id, low[1], high[1]),
                    apply_gated_activation(activation_id, low[2], high[2]),
                    apply_gated_activation(activation_id, low[3], high[3]),
                )
                _store_tile(out_rows, panel * LANES, activated)
        return num_chunks

    return lora_expand_kernel
