"""Bidirectional attention over packed sequences, without a KV cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload

from actors.worker.kernels.cpu import float_attention, int16_attention
from actors.worker.kernels.cpu.float_attention import BLOCK_ROWS
from actors.worker.kernels.cpu.formats import PANEL_WIDTH, PackedFormat
from actors.worker.kernels.cpu.int16_attention import BLOCK_KEYS
from actors.worker.kernels.cpu.int16_formats import Int16
from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import (
    INLINE_OPTIONS,
    Float32Ptr,
    Float64Bits,
    Int64Ptr,
    jitable,
    kernel_factory,
)
from actors.worker.kernels.cpu.metadata import NUM_SEQS, QUERY_START_LOC, get_array
from actors.worker.kernels.cpu.simd import (
    advance,
    bitcast_to_float64,
)
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk


def _dispatch_on_format(float_function: Callable, int16_function: Callable) -> Any:
    """Return a function for kernels, whose first argument is the format that selects one of these two."""

    def call_function(format: PackedFormat, *arguments: Any) -> None:
        raise TypeError("only a kernel can call this function")

    @overload(call_function, jit_options=INLINE_OPTIONS, strict=False)
    def select_function(format: Any, *arguments: Any) -> Callable:
        function = int16_function if isinstance(format.format, Int16) else float_function
        return lambda format, *arguments: function(*arguments)

    return call_function


pack_keys = _dispatch_on_format(float_attention.pack_keys, int16_attention.pack_keys)
pack_values = _dispatch_on_format(float_attention.pack_values, int16_attention.pack_values)
attend = _dispatch_on_format(float_attention.attend, int16_attention.attend)


@jitable
def get_packed_words(seq_len: int, head_size: int) -> int:
    """Return the 32-bit words that hold one head's packed keys, or its values, in either format."""
    return round_up(seq_len, BLOCK_KEYS) * round_up(head_size, 2 * PANEL_WIDTH)


def get_scratch_words(seq_len: int, head_size: int) -> int:
    """Return the scratch memory that `attend` needs in either format."""
    return BLOCK_ROWS * (seq_len + 2 * (head_size + BLOCK_KEYS))


@kernel_factory
def compile_encoder_attention(format: PackedFormat) -> Callable:
    def encoder_attention_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        qkv: Float32Ptr,  # [num_tokens, qkv_stride]
        qkv_stride: int,
        num_heads: int,
        head_size: int,
        scale: Float64Bits,
        out: Float32Ptr,  # [num_tokens, out_stride]
        out_stride: int,
    ) -> int:
        """A chunk is one head of one sequence."""
        num_chunks = metadata[NUM_SEQS] * num_heads
        query_start_loc = get_array(metadata, QUERY_START_LOC)
        hidden_size = num_heads * head_size
        while claim_chunk(worker, num_chunks):
            seq_index, head = divmod(worker[CHUNK_INDEX], num_heads)
            start_row = query_start_loc[seq_index]
            seq_len = query_start_loc[seq_index + 1] - start_row
            packed_keys = scratch
            packed_values = advance(packed_keys, get_packed_words(seq_len, head_size))
            head_scratch = advance(packed_values, get_packed_words(seq_len, head_size))
            queries = advance(qkv, start_row * qkv_stride + head * head_size)
            pack_keys(format, advance(queries, hidden_size), qkv_stride, seq_len, head_size, head_scratch, packed_keys)
            pack_values(format, advance(queries, 2 * hidden_size), qkv_stride, seq_len, head_size, packed_values)
            attend(
                format,
                queries,
                qkv_stride,
                seq_len,
                packed_keys,
                packed_values,
                seq_len,
                head_size,
                np.float32(bitcast_to_float64(scale)),
                head_scratch,
                advance(out, start_row * out_stride + head * head_size),
                out_stride,
            )
        return num_chunks

    return encoder_attention_kernel
