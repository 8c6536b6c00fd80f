"""Embedding lookup in a packed matrix, so that tied embeddings share their memory with `lm_head`."""

from collections.abc import Callable

import numpy as np

from actors.worker.kernels.cpu.formats import PANEL_WIDTH, PackedFormat
from actors.worker.kernels.cpu.jit import LANES, BytePtr, Float32Ptr, Int32Ptr, Int64Ptr, kernel_factory
from actors.worker.kernels.cpu.metadata import INPUT_IDS, NUM_TOKENS, get_array
from actors.worker.kernels.cpu.microkernel import dequantize_step
from actors.worker.kernels.cpu.panel_layout import PANEL_HEADER_BYTES
from actors.worker.kernels.cpu.simd import advance, cast_pointer, is_null, store
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk


@kernel_factory
def compile_embedding(format: PackedFormat) -> Callable:
    inputs_per_step = format.inputs_per_step
    group_size = format.group_size
    group_bytes = format.group_bytes

    def embedding_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        panels: BytePtr,  # [num_panels, panel_bytes]
        panel_bytes: int,
        vocab_start_index: int,
        vocab_shard_size: int,
        hidden_size: int,
        input_permutation: Int32Ptr,  # [hidden_size], nullable
        out: Float32Ptr,  # [num_tokens, out_stride]
        out_stride: int,
    ) -> int:
        """A chunk is one token. Its embedding is one column of one panel, or zeros if it is in another shard."""
        while claim_chunk(worker, metadata[NUM_TOKENS]):
            shard_index = get_array(metadata, INPUT_IDS)[worker[CHUNK_INDEX]] - vocab_start_index
            out_row = advance(out, worker[CHUNK_INDEX] * out_stride)
            if shard_index < 0 or shard_index >= vocab_shard_size:
                for i in range(0, hidden_size, LANES):
                    store(out_row, i, 0.0)
                continue
            panel = advance(panels, shard_index // PANEL_WIDTH * panel_bytes)
            output_scales = cast_pointer(panel, np.float32)
            column = shard_index % PANEL_WIDTH
            for k in range(hidden_size):
                if k % inputs_per_step == 0:
                    group = advance(panel, PANEL_HEADER_BYTES + k // group_size * group_bytes)
                    dequantize_step(format, group, k % group_size // inputs_per_step, scratch)
                value = scratch[k % inputs_per_step * PANEL_WIDTH + column] * output_scales[column]
                out_row[k if is_null(input_permutation) else input_permutation[k]] = value
        return metadata[NUM_TOKENS]

    return embedding_kernel
