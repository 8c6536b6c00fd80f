"""Selects the long prefills that cuDNN's attention may compute, and cuts them into the shapes that it is given.

cuDNN builds a plan for each new pair of query and key lengths, which takes far longer than a step. So it gets only a
few lengths, all run during warm-up: a padded causal square, and for the cached tokens before that, unmasked segments.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from actors.common.math_utils import ceil_div
from actors.protocol.runner import ForwardBatch

QUERY_MULTIPLE = 1024
SEGMENT_LENGTHS = (8192, 2048)  # each divides the one before
# Below this many query-key pairs, gathering the keys and leaving the CUDA graph cost more than cuDNN gains.
MIN_NUM_PAIRS = 4_000_000
MIN_USEFUL_FRACTION = 0.7  # of the pairs that cuDNN computes; the rest is padding


class SdpaRange(NamedTuple):
    """The query of one sequence."""

    seq_index: int
    start_row: int
    query_len: int
    num_computed_tokens: int
    block_table_offset: int

    @property
    def square_start(self) -> int:
        """The position where the causal square starts. Its rows before the query are padding."""
        return self.num_computed_tokens - self.num_computed_tokens % SEGMENT_LENGTHS[-1]

    @property
    def square_len(self) -> int:
        return _pad_length(self.num_computed_tokens + self.query_len - self.square_start)

    @property
    def padded_query_len(self) -> int:
        return _pad_segment_queries(self.query_len)

    def iter_segments(self) -> Iterator[range]:
        """Yield the ranges of positions before the square."""
        start = 0
        for length in SEGMENT_LENGTHS:
            while start + length <= self.square_start:
                yield range(start, start + length)
                start += length


class SdpaShape(NamedTuple):
    query_len: int
    key_len: int
    is_causal: bool


def select_sdpa_ranges(batch: ForwardBatch, max_blocks_per_seq: int) -> list[SdpaRange]:
    query_lens = np.diff(batch.query_start_loc).astype(np.int64)
    pair_counts = query_lens * (batch.seq_lens - query_lens // 2)
    table_width = min(batch.block_tables.shape[2], max_blocks_per_seq)
    ranges = []
    for index in np.flatnonzero(pair_counts >= MIN_NUM_PAIRS).tolist():
        query_len = query_lens.item(index)
        num_computed_tokens = batch.seq_lens.item(index) - query_len
        candidate = SdpaRange(
            index, batch.query_start_loc.item(index), query_len, num_computed_tokens, index * table_width
        )
        num_padded_pairs = candidate.square_len**2 // 2 + candidate.padded_query_len * candidate.square_start
        if pair_counts[index] >= MIN_USEFUL_FRACTION * num_padded_pairs:
            ranges.append(candidate)
    return ranges


def list_sdpa_shapes(max_query_len: int, max_seq_len: int) -> list[SdpaShape]:
    """Return every shape that a range within these limits can have."""
    max_square_len = min(max_query_len + SEGMENT_LENGTHS[-1] - 1, max_seq_len)
    shapes = [SdpaShape(length, length, is_causal=True) for length in _list_padded_lengths(max_square_len)]
    for key_len in SEGMENT_LENGTHS:
        lengths = _list_padded_lengths(min(max_query_len, max_seq_len - key_len))
        query_lens = sorted(set(map(_pad_segment_queries, lengths)))
        shapes += [SdpaShape(query_len, key_len, is_causal=False) for query_len in query_lens]
    return shapes


def get_row_margin() -> int:
    """Return the maximum number of padding rows that a range reads before or after its query."""
    return max(SEGMENT_LENGTHS[-1], 2 * QUERY_MULTIPLE)


def _pad_length(length: int) -> int:
    return ceil_div(length, QUERY_MULTIPLE) * QUERY_MULTIPLE


def _pad_segment_queries(query_len: int) -> int:
    """Longer queries are padded more coarsely, which nearly halves the number of plans."""
    multiple = QUERY_MULTIPLE if query_len <= QUERY_MULTIPLE else 2 * QUERY_MULTIPLE
    return ceil_div(query_len, multiple) * multiple


def _list_padded_lengths(max_length: int) -> range:
    return range(QUERY_MULTIPLE, _pad_length(max_length) + 1, QUERY_MULTIPLE)
