"""Merges image embeddings into the rows of image tokens."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.launch import launch_kernel

BLOCK_SIZE = tl.constexpr(1024)


@triton.jit
def _merge_image_embeddings_kernel(
    x_ptr,  # [num_tokens, WIDTH]
    indices_ptr,  # [num_tokens]; -1 for a text token
    embeddings_ptr,  # [num_embeddings, WIDTH] or None
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
):
    """Grid: (num_tokens, column blocks)."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices_ptr + row).to(tl.int64)
    if index >= 0:
        columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        mask = columns < WIDTH
        values = tl.zeros([BLOCK_SIZE], tl.float32)
        if embeddings_ptr is not None:
            values += tl.load(embeddings_ptr + index * WIDTH + columns, mask=mask, other=0.0)
        if ACCUMULATE:
            values += tl.load(x_ptr + row * WIDTH + columns, mask=mask, other=0.0)
        tl.store(x_ptr + row * WIDTH + columns, values, mask=mask)


def merge_image_embeddings(x: Tensor, indices: Tensor, embeddings: Tensor | None, accumulate: bool) -> None:
    """Update `x` in place. See `KernelBackend.merge_image_embeddings`."""
    num_tokens, width = x.shape
    launch_kernel(
        _merge_image_embeddings_kernel,
        grid=(num_tokens, ceil_div(width, BLOCK_SIZE.value)),
        x_ptr=x,
        indices_ptr=indices,
        embeddings_ptr=embeddings,
        WIDTH=width,
        ACCUMULATE=accumulate,
    )
