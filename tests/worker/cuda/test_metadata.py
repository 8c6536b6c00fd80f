from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from actors.worker.kernels.cuda import sdpa_ranges
from actors.worker.kernels.cuda.metadata import MAX_DECODE_QUERY_LEN, AttentionPolicy, BatchShape, MetadataBuffer
from actors.worker.kernels.cuda.work_partition import (
    BLOCK_SIZE,
    ITEM_NUM_SPLITS,
    ITEM_START_POSITION,
    NUM_ITEM_FIELDS,
    NUM_MERGE_FIELDS,
    TilePolicy,
    partition_work,
)
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.executor import BatchLimits
from tests.worker.cuda.kernel_choice import shrink_sdpa_ranges
from tests.worker.runner_utils import make_batch, make_block_tables

MAX_CONTEXT = 2000


def make_random_batch(rng, max_num_tokens):
    boundaries = np.unique([0, *rng.integers(1, max_num_tokens + 1, rng.integers(1, 17))])
    queries = [([1] * (end - start), rng.choice([0, 5, 64, 200, MAX_CONTEXT])) for start, end in pairwise(boundaries)]
    return make_batch(queries, make_block_tables(len(queries), MAX_CONTEXT + max_num_tokens, BLOCK_SIZE))


@pytest.mark.parametrize(
    ("padded_size", "decode_tile_size", "prefill_tile_size"),
    [(8, 4, 32), (80, 1, 1), (512, 2, 18), (512, 16, 128), (None, 4, 32)],
)
def test_work_items_cover_each_row_and_padded_tensors_keep_addresses(
    monkeypatch, padded_size, decode_tile_size, prefill_tile_size
):
    shrink_sdpa_ranges(monkeypatch)
    rng = np.random.default_rng(0)
    policy = AttentionPolicy(TilePolicy(decode_tile_size, 20, 1), TilePolicy(prefill_tile_size, 30, 2))
    limits = BatchLimits(max_num_tokens=512, max_num_seqs=16, max_num_samples=16, max_blocks_per_seq=40)
    buffer = MetadataBuffer(torch.device("cpu"), limits, 512, policy)
    shape = padded_size and BatchShape(padded_size, has_prefill=padded_size > MAX_DECODE_QUERY_LEN)
    layouts = set()
    for _ in range(50):
        batch = make_random_batch(rng, padded_size or 512)
        ranges = [] if shape else sdpa_ranges.select_sdpa_ranges(batch, limits.max_blocks_per_seq)
        metadata = buffer.write(batch, shape, ranges)
        items = torch.cat([metadata.prefill_items, metadata.decode_items]).view(-1, NUM_ITEM_FIELDS.value).tolist()
        covered_rows = []
        partial_rows = Counter()
        for row, num_tokens, position, table_offset, split, num_splits, partial_row in items:
            if num_tokens and split == 0:
                covered_rows += [(row + index, position + index) for index in range(num_tokens)]
                block_id = metadata.block_tables[table_offset + position // BLOCK_SIZE]
                assert metadata.slot_mapping[row] == block_id * BLOCK_SIZE + position % BLOCK_SIZE
            if num_splits > 1:
                partial_rows.update(
                    (row + index, partial_row + index * num_splits + split) for index in range(num_tokens)
                )
        assert sorted(covered_rows) == list(enumerate(batch.positions))

        merge_items = metadata.merge_items.view(-1, NUM_MERGE_FIELDS.value)[: int(metadata.num_merge_items)].tolist()
        merged = Counter((row, first + split) for row, first, num_splits in merge_items for split in range(num_splits))
        assert merged == partial_rows
        used_rows = [partial_row for _, partial_row in partial_rows.elements()]
        assert len(set(used_rows)) == len(used_rows)
        assert max(used_rows, default=0) < policy.decode.max_num_partial_rows + policy.prefill.max_num_partial_rows

        sdpa_rows = [row + index for row, count, *_ in items[: metadata.num_sdpa_items] for index in range(count)]
        assert sorted(sdpa_rows) == [each.start_row + index for each in ranges for index in range(each.query_len)]
        assert (metadata.slot_mapping[len(batch.input_ids) :] == -1).all()
        tensors = [field for field in vars(metadata).values() if isinstance(field, torch.Tensor)]
        layouts.add(tuple((tensor.data_ptr(), len(tensor)) for tensor in tensors))
    assert len(layouts) == 1 or not shape


@pytest.mark.parametrize("num_short_sequences", [0, 127])
def test_partition_splits_long_context_by_its_share_of_work(num_short_sequences):
    positions = np.array([31999] + [511] * num_short_sequences)
    queries = np.stack([np.arange(len(positions)), np.ones_like(positions), positions, np.zeros_like(positions)], 1)
    items = partition_work(queries, TilePolicy(tile_size=4, target_num_items=66, min_blocks_per_item=1)).items
    blocks_per_item = (items[:, ITEM_START_POSITION.value] + 1) / BLOCK_SIZE / items[:, ITEM_NUM_SPLITS.value]
    assert blocks_per_item.max() <= blocks_per_item.sum() / 66 + 1
    assert len(items) <= len(queries) + 66


def test_sdpa_ranges_use_only_planned_shapes_and_cover_all_keys():
    rng = np.random.default_rng(0)
    max_query_len = 8000
    max_seq_len = 70_000
    planned_shapes = set(sdpa_ranges.list_sdpa_shapes(max_query_len, max_seq_len))
    num_ranges = 0
    for _ in range(200):
        query_len = int(rng.integers(1, max_query_len + 1))
        batch = make_dummy_batch([query_len], BLOCK_SIZE, int(rng.integers(max_seq_len - query_len + 1)))
        for each in sdpa_ranges.select_sdpa_ranges(batch, max_blocks_per_seq=2000):
            num_ranges += 1
            segment_lens = [len(segment) for segment in each.iter_segments()]
            assert sum(segment_lens) == each.square_start
            assert each.square_start + each.square_len >= batch.seq_lens[0]
            assert (each.square_len, each.square_len, True) in planned_shapes
            assert all((each.padded_query_len, length, False) in planned_shapes for length in segment_lens)
    assert num_ranges > 100
