"""Synthetic batches for warm-up and memory profiling."""

import numpy as np

from actors.common.math_utils import ceil_div
from actors.protocol.runner import ForwardBatch, StateIndices


def make_dummy_batch(
    query_lens: list[int], block_size: int, num_computed_tokens: int = 0, num_cache_groups: int = 1
) -> ForwardBatch:
    """Return a batch that samples each sequence's last token, and uses only block 0 and no recurrent state slot."""
    query_start_loc = np.cumsum([0, *query_lens], dtype=np.int32)
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in query_lens]) + num_computed_tokens
    max_num_blocks = ceil_div(num_computed_tokens + max(query_lens), block_size)
    return ForwardBatch(
        input_ids=np.zeros_like(positions),
        positions=positions,
        query_start_loc=query_start_loc,
        seq_lens=np.diff(query_start_loc) + num_computed_tokens,
        block_tables=np.zeros((num_cache_groups, len(query_lens), max_num_blocks), np.int32),
        logits_indices=query_start_loc[1:] - 1,
        prompt_logprob_indices=np.zeros(0, np.int32),
        state_indices=np.array([StateIndices(output_token_count=length) for length in query_lens], np.int32),
    )
