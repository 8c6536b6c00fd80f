"""The kernels that only vision models use: attention without a mask or a cache, and the image embedding merge."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from actors.worker.kernels.cpu.encoder_attention import (
    attend,
    get_packed_words,
    get_scratch_words,
    pack_keys,
    pack_values,
)
from actors.worker.kernels.cpu.executor import KernelStream
from actors.worker.kernels.cpu.float_attention import BLOCK_ROWS
from actors.worker.kernels.cpu.formats import PackedFormat
from actors.worker.kernels.cpu.int_math import ceil_div
from actors.worker.kernels.cpu.jit import Float32Ptr, Float64Bits, Int64Ptr, kernel_factory
from actors.worker.kernels.cpu.kernel_call import encode_call
from actors.worker.kernels.cpu.metadata import IMAGE_EMBEDDING_INDICES, NUM_TOKENS, get_array
from actors.worker.kernels.cpu.simd import advance, bitcast_to_float64, is_null
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk


def run_dense_attention(
    stream: KernelStream, scratch_bytes: int, format: PackedFormat, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> Tensor:
    """See `KernelBackend.run_dense_attention`. Threads share the packed heads, as there may be only one."""
    num_tokens, num_heads, head_size = q.shape
    if 4 * get_scratch_words(num_tokens, head_size) > scratch_bytes:
        raise MemoryError(f"the attention scores of num_tokens={num_tokens} exceed scratch_bytes={scratch_bytes}")
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q.float(), k.float(), v.float()))
    packed_kv = torch.empty(num_heads, 2, get_packed_words(num_tokens, head_size))
    out = torch.empty(num_tokens, num_heads, head_size)
    shared_arguments = {
        "num_heads": num_heads,
        "head_size": head_size,
        "packed_kv": packed_kv,
        "packed_kv_stride": packed_kv.stride(1),
    }
    pack_call = encode_call(
        compile_pack_keys_and_values(format),
        **shared_arguments,
        k=k,
        k_token_stride=k.stride(0),
        k_head_stride=k.stride(1),
        v=v,
        v_token_stride=v.stride(0),
        v_head_stride=v.stride(1),
    )
    attention_call = encode_call(
        compile_dense_attention(format),
        **shared_arguments,
        q=q,
        q_token_stride=q.stride(0),
        q_head_stride=q.stride(1),
        scale=scale,
        out=out,
    )
    stream.launch(np.array([pack_call, attention_call]), np.array([num_tokens]))
    stream.synchronize()
    return out


@kernel_factory
def compile_pack_keys_and_values(format: PackedFormat) -> Callable:
    def pack_keys_and_values_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        num_heads: int,
        head_size: int,
        packed_kv: Float32Ptr,  # [num_heads, 2, packed_kv_stride]: each head's keys, then its values
        packed_kv_stride: int,
        k: Float32Ptr,
        k_token_stride: int,
        k_head_stride: int,
        v: Float32Ptr,
        v_token_stride: int,
        v_head_stride: int,
    ) -> int:
        """A chunk is the keys or the values of one head."""
        num_tokens = metadata[NUM_TOKENS]
        while claim_chunk(worker, 2 * num_heads):
            head = worker[CHUNK_INDEX] // 2
            out = advance(packed_kv, worker[CHUNK_INDEX] * packed_kv_stride)
            if worker[CHUNK_INDEX] % 2 == 0:
                pack_keys(format, advance(k, head * k_head_stride), k_token_stride, num_tokens, head_size, scratch, out)
            else:
                pack_values(format, advance(v, head * v_head_stride), v_token_stride, num_tokens, head_size, out)
        return 2 * num_heads

    return pack_keys_and_values_kernel


@kernel_factory
def compile_dense_attention(format: PackedFormat) -> Callable:
    def dense_attention_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        num_heads: int,
        head_size: int,
        packed_kv: Float32Ptr,
        packed_kv_stride: int,
        q: Float32Ptr,
        q_token_stride: int,
        q_head_stride: int,
        scale: Float64Bits,
        out: Float32Ptr,  # [num_tokens, num_heads, head_size]
    ) -> int:
        """A chunk is one head of BLOCK_ROWS tokens."""
        num_tokens = metadata[NUM_TOKENS]
        chunks_per_head = ceil_div(num_tokens, BLOCK_ROWS)
        while claim_chunk(worker, num_heads * chunks_per_head):
            head, chunk_in_head = divmod(worker[CHUNK_INDEX], chunks_per_head)
            first_token = chunk_in_head * BLOCK_ROWS
            attend(
                format,
                advance(q, first_token * q_token_stride + head * q_head_stride),
                q_token_stride,
                min(BLOCK_ROWS, num_tokens - first_token),
                advance(packed_kv, 2 * head * packed_kv_stride),
                advance(packed_kv, (2 * head + 1) * packed_kv_stride),
                num_tokens,
                head_size,
                np.float32(bitcast_to_float64(scale)),
                scratch,
                advance(out, (first_token * num_heads + head) * head_size),
                num_heads * head_size,
            )
        return num_heads * chunks_per_head

    return dense_attention_kernel


@kernel_factory
def compile_merge_image_embeddings() -> Callable:
    def merge_image_embeddings_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # [num_tokens, x_stride]
        x_stride: int,
        width: int,
        embeddings: Float32Ptr,  # [num_embeddings, width], nullable
        accumulate: int,
    ) -> int:
        """A chunk is one token."""
        num_chunks = metadata[NUM_TOKENS] if metadata[IMAGE_EMBEDDING_INDICES] else 0
        while claim_chunk(worker, num_chunks):
            index = get_array(metadata, IMAGE_EMBEDDING_INDICES)[worker[CHUNK_INDEX]]
            if index < 0:
                continue
            row = advance(x, worker[CHUNK_INDEX] * x_stride)
            for i in range(width):
                value = np.float32(0) if is_null(embeddings) else embeddings[index * width + i]
                row[i] = row[i] + value if accumulate else value
        return num_chunks

    return merge_image_embeddings_kernel
