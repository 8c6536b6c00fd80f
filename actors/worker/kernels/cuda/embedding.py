"""Embedding lookup in one vocabulary shard."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.launch import launch_kernel

BLOCK_M = tl.constexpr(16)
BLOCK_N = tl.constexpr(256)


@triton.jit(do_not_specialize=["num_tokens"])
def _embedding_kernel(
    input_ids_ptr,  # [num_tokens]; -1 - k is a placeholder for sampled_token_ids[k]
    sampled_token_ids_ptr,  # [max_num_samples]
    weight_ptr,  # [vocab_shard_size, HIDDEN_SIZE]
    output_ptr,  # [num_tokens, HIDDEN_SIZE]
    num_tokens,
    vocab_start_index,
    vocab_shard_size,
    HIDDEN_SIZE: tl.constexpr,
):
    """Grid: (row blocks, column blocks). Tokens outside the shard produce zeros."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    input_ids = tl.load(input_ids_ptr + rows, mask=rows < num_tokens, other=0)
    is_placeholder = input_ids < 0
    sampled_ids = tl.load(sampled_token_ids_ptr + (-1 - input_ids), mask=is_placeholder, other=0)
    local_ids = tl.where(is_placeholder, sampled_ids, input_ids) - vocab_start_index
    weight_mask = (local_ids >= 0) & (local_ids < vocab_shard_size) & (columns < HIDDEN_SIZE)
    embeddings = tl.load(weight_ptr + local_ids.to(tl.int64) * HIDDEN_SIZE + columns, mask=weight_mask, other=0.0)
    tl.store(output_ptr + rows * HIDDEN_SIZE + columns, embeddings, mask=(rows < num_tokens) & (columns < HIDDEN_SIZE))


def embed(input_ids: Tensor, sampled_token_ids: Tensor, weight: Tensor, vocab_start_index: int) -> Tensor:
    num_tokens = len(input_ids)
    vocab_shard_size, hidden_size = weight.shape
    output = weight.new_empty(num_tokens, hidden_size)
    launch_kernel(
        _embedding_kernel,
        grid=(ceil_div(num_tokens, BLOCK_M.value), ceil_div(hidden_size, BLOCK_N.value)),
        input_ids_ptr=input_ids,
        sampled_token_ids_ptr=sampled_token_ids,
        weight_ptr=weight,
        output_ptr=output,
        num_tokens=num_tokens,
        vocab_start_index=vocab_start_index,
        vocab_shard_size=vocab_shard_size,
        HIDDEN_SIZE=hidden_size,
    )
    return output
