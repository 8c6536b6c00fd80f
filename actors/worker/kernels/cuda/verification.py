"""Accepts draft tokens on the device, and corrects batches that the host planned before it knew the outcome.

Acceptance and the recurrent replay are one CUDA graph. The correction is one kernel before the next model graph.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.protocol import sampling
from actors.protocol.runner import DRAFT_REQUEST_DTYPE, ForwardBatch
from actors.worker.kernels.acceptance import Anchors, build_replay_batch
from actors.worker.kernels.cuda.graphs import GraphPool
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.metadata import (
    MAX_DECODE_QUERY_LEN,
    NUM_SEGMENT_FIELDS,
    NUM_SEQ_FIELDS,
    SEQ_QUERY_LEN,
    SEQ_SEGMENT_END,
    AttentionMetadata,
    build_seq_state_info,
)
from actors.worker.kernels.cuda.recurrent_replay import RecurrentReplay
from actors.worker.kernels.cuda.triton_utils import next_power_of_2
from actors.worker.kernels.cuda.work_partition import (
    BLOCK_SIZE,
    ITEM_NUM_TOKENS,
    ITEM_START_POSITION,
    ITEM_START_ROW,
    NUM_ITEM_FIELDS,
)
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.transfer import copy_to_device

SEED_INCREMENT = tl.constexpr(sampling.SEED_INCREMENT)
SEED_MULTIPLIER_1 = tl.constexpr(sampling.SEED_MULTIPLIER_1)
SEED_MULTIPLIER_2 = tl.constexpr(sampling.SEED_MULTIPLIER_2)
BLOCK = tl.constexpr(256)
BLOCK_DRAFTS = tl.constexpr(MAX_DECODE_QUERY_LEN)  # more than any draft's length

# The int64 fields of a batch, for `_accept_drafts_kernel`. The offsets are into the metadata buffer.
NUM_SEQS = tl.constexpr(0)
INPUT_IDS_OFFSET = tl.constexpr(1)
POSITIONS_OFFSET = tl.constexpr(2)
NUM_BATCH_FIELDS = tl.constexpr(3)

# The int64 fields of a sequence, which follow those of the batch. An index is -1 where it does not apply.
START_ROW = tl.constexpr(0)
QUERY_LEN = tl.constexpr(1)
DRAFT_COUNT = tl.constexpr(2)
LAST_SAMPLE_INDEX = tl.constexpr(3)
NEXT_TOKEN_ID = tl.constexpr(4)  # if it is not sampled
PLANNED_LAST_POSITION = tl.constexpr(5)
REPLAY_INDEX = tl.constexpr(6)
PROPOSAL_INDEX = tl.constexpr(7)
SEED = tl.constexpr(8)
NUM_FIELDS = tl.constexpr(9)

# The fields of a token, for `_correct_batch_kernel`.
TOKEN_OFFSET_INDEX = tl.constexpr(0)  # into the position offsets, or -1
TOKEN_BLOCK_TABLE_OFFSET = tl.constexpr(1)
NUM_TOKEN_FIELDS = tl.constexpr(2)


@triton.jit(do_not_specialize=["max_num_seqs"])
def _accept_drafts_kernel(
    batch_info_ptr,  # [NUM_BATCH_FIELDS + num_seqs * NUM_FIELDS]
    metadata_ptr,  # `MetadataBuffer.tensor`
    sampled_ids_ptr,  # [num_samples]; each sequence's last entry receives its anchor
    rejected_counts_ptr,  # [num_samples]; output, at each sequence's last sample
    replay_state_info_ptr,  # [num_replayed_seqs, NUM_SEQ_FIELDS]; receives the accepted counts
    shifted_ids_ptr,  # [num_tokens]; output, like the rest
    batch_offsets_ptr,  # [num_seqs]
    last_token_indices_ptr,  # [num_proposals]
    anchor_ids_ptr,  # [num_proposals]
    position_offsets_ptr,  # [num_proposals]
    gumbel_seeds_ptr,  # [BLOCK_DRAFTS, max_num_seqs]
    max_num_seqs,
):
    """Grid: (at least num_seqs,)."""
    if tl.program_id(0) >= tl.load(batch_info_ptr + NUM_SEQS):
        return
    input_ids_ptr = metadata_ptr + tl.load(batch_info_ptr + INPUT_IDS_OFFSET)
    positions_ptr = metadata_ptr + tl.load(batch_info_ptr + POSITIONS_OFFSET)
    seq_ptr = batch_info_ptr + NUM_BATCH_FIELDS + tl.program_id(0) * NUM_FIELDS
    start_row = tl.load(seq_ptr + START_ROW)
    end_row = start_row + tl.load(seq_ptr + QUERY_LEN)
    draft_count = tl.load(seq_ptr + DRAFT_COUNT)
    last_sample_index = tl.load(seq_ptr + LAST_SAMPLE_INDEX)
    samples_ptr = sampled_ids_ptr + last_sample_index - draft_count
    depths = tl.arange(0, BLOCK_DRAFTS)
    draft_ids = tl.load(input_ids_ptr + end_row - draft_count + depths, mask=depths < draft_count, other=-1)
    sampled_ids = tl.load(samples_ptr + depths, mask=depths < draft_count, other=-2)
    num_accepted = tl.min(tl.where(draft_ids == sampled_ids, BLOCK_DRAFTS, depths))
    num_rejected = draft_count - num_accepted
    last_row = end_row - 1 - num_rejected
    next_token_id = tl.load(seq_ptr + NEXT_TOKEN_ID).to(tl.int32)
    if last_sample_index >= 0:
        next_token_id = tl.load(samples_ptr + num_accepted)
        tl.store(sampled_ids_ptr + last_sample_index, next_token_id)
        tl.store(rejected_counts_ptr + last_sample_index, num_rejected)

    replay_index = tl.load(seq_ptr + REPLAY_INDEX)
    if replay_index >= 0:
        replay_ptr = replay_state_info_ptr + replay_index * NUM_SEQ_FIELDS
        tl.store(replay_ptr + SEQ_SEGMENT_END + NUM_SEGMENT_FIELDS, num_accepted)  # the segment that is saved
        tl.store(replay_ptr + SEQ_QUERY_LEN, num_accepted)

    for block_start in range(start_row, end_row, BLOCK):
        rows = block_start + tl.arange(0, BLOCK)
        shifted_ids = tl.load(input_ids_ptr + rows + 1, mask=rows < last_row, other=0)
        tl.store(shifted_ids_ptr + rows, tl.where(rows < last_row, shifted_ids, next_token_id), mask=rows < end_row)
    last_position = tl.load(positions_ptr + last_row)
    position_offset = tl.load(seq_ptr + PLANNED_LAST_POSITION) - last_position
    tl.store(batch_offsets_ptr + tl.program_id(0), position_offset - num_rejected)

    proposal_index = tl.load(seq_ptr + PROPOSAL_INDEX)
    if proposal_index >= 0:
        tl.store(last_token_indices_ptr + proposal_index, last_row)
        tl.store(anchor_ids_ptr + proposal_index, next_token_id)
        tl.store(position_offsets_ptr + proposal_index, position_offset)
        # The same seeds as `compute_gumbel_seeds`.
        seeds = tl.load(seq_ptr + SEED).to(tl.uint64, bitcast=True)
        seeds += (last_position + 1 + depths).to(tl.uint64) * SEED_INCREMENT
        seeds = (seeds ^ (seeds >> 30)) * SEED_MULTIPLIER_1
        seeds = (seeds ^ (seeds >> 27)) * SEED_MULTIPLIER_2
        seeds ^= seeds >> 31
        tl.store(gumbel_seeds_ptr + depths * max_num_seqs + proposal_index, seeds.to(tl.int64, bitcast=True))


@triton.jit
def _load_position_offsets(token_info_ptr, position_offsets_ptr, rows, mask):
    offset_indices = tl.load(token_info_ptr + rows * NUM_TOKEN_FIELDS + TOKEN_OFFSET_INDEX, mask=mask, other=-1)
    return tl.load(position_offsets_ptr + offset_indices, mask=offset_indices >= 0, other=0)


@triton.jit(do_not_specialize=["num_tokens", "num_items"], do_not_specialize_on_alignment=["position_offsets_ptr"])
def _correct_batch_kernel(
    token_info_ptr,  # [num_tokens, NUM_TOKEN_FIELDS]
    position_offsets_ptr,
    sampled_ids_ptr,  # the values of placeholders
    block_tables_ptr,  # [num_seqs, num_blocks, NUM_CACHE_GROUPS]
    input_ids_ptr,  # [num_tokens]; updated in place, like the rest
    positions_ptr,  # [num_tokens]
    slot_mapping_ptr,  # [num_tokens, NUM_CACHE_GROUPS]
    items_ptr,  # [num_items, NUM_ITEM_FIELDS]
    num_tokens,
    num_items,
    NUM_CACHE_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Resolve placeholders, and lower the positions of tokens and of work items. Grid: (blocks of either,)."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = indices < num_tokens
    input_ids = tl.load(input_ids_ptr + indices, mask=mask, other=0)
    resolved_ids = tl.load(sampled_ids_ptr + (-1 - input_ids), mask=input_ids < 0, other=0)
    tl.store(input_ids_ptr + indices, resolved_ids, mask=input_ids < 0)
    positions = tl.load(positions_ptr + indices, mask=mask, other=0)
    positions -= _load_position_offsets(token_info_ptr, position_offsets_ptr, indices, mask)
    tl.store(positions_ptr + indices, positions, mask=mask)
    table_offsets = tl.load(token_info_ptr + indices * NUM_TOKEN_FIELDS + TOKEN_BLOCK_TABLE_OFFSET, mask=mask, other=0)
    block_ptrs = block_tables_ptr + (table_offsets + positions // BLOCK_SIZE) * NUM_CACHE_GROUPS
    for group in tl.static_range(NUM_CACHE_GROUPS):
        slots = tl.load(block_ptrs + group, mask=mask, other=0) * BLOCK_SIZE + positions % BLOCK_SIZE
        tl.store(slot_mapping_ptr + indices * NUM_CACHE_GROUPS + group, slots, mask=mask)

    item_ptrs = items_ptr + indices * NUM_ITEM_FIELDS
    item_mask = tl.load(item_ptrs + ITEM_NUM_TOKENS, mask=indices < num_items, other=0) > 0
    start_rows = tl.load(item_ptrs + ITEM_START_ROW, mask=item_mask, other=0)
    start_positions = tl.load(item_ptrs + ITEM_START_POSITION, mask=item_mask, other=0)
    start_positions -= _load_position_offsets(token_info_ptr, position_offsets_ptr, start_rows, item_mask)
    tl.store(item_ptrs + ITEM_START_POSITION, start_positions, mask=item_mask)


def correct_batch(
    batch: ForwardBatch,
    metadata: AttentionMetadata,
    block_table_width: int,
    position_offsets: Tensor,
    offset_indices: np.ndarray,
    sampled_ids: Tensor,
) -> None:
    """Lower the positions of sequence i by `position_offsets[offset_indices[i]]`, unless that index is -1.

    Only a query of the decode kernels may have an offset. They divide its keys among the planned splits themselves.
    """
    table_offsets = np.arange(len(offset_indices)) * block_table_width
    seq_info = np.stack([offset_indices, table_offsets], axis=1, dtype=np.int32)
    num_tokens = len(batch.input_ids)
    num_items = len(metadata.decode_items) // NUM_ITEM_FIELDS.value
    launch_kernel(
        _correct_batch_kernel,
        grid=(ceil_div(max(num_tokens, num_items), BLOCK.value),),
        token_info_ptr=copy_to_device(seq_info.repeat(np.diff(batch.query_start_loc), axis=0), sampled_ids.device),
        position_offsets_ptr=position_offsets,
        sampled_ids_ptr=sampled_ids,
        block_tables_ptr=metadata.block_tables,
        input_ids_ptr=metadata.input_ids,
        positions_ptr=metadata.positions,
        slot_mapping_ptr=metadata.slot_mapping,
        items_ptr=metadata.decode_items,
        num_tokens=num_tokens,
        num_items=num_items,
        NUM_CACHE_GROUPS=metadata.num_cache_groups,
        BLOCK_SIZE=BLOCK_SIZE,
    )


class DraftAcceptor:
    """Accepts drafts, and replays them into any recurrent states. Its buffers keep their addresses for the graphs."""

    def __init__(
        self, limits: BatchLimits, metadata_tensor: Tensor, sampled_ids: Tensor, recurrent_replay: RecurrentReplay
    ) -> None:
        self._limits = limits
        self._metadata_tensor = metadata_tensor
        self._sampled_ids = sampled_ids
        self._recurrent_replay = recurrent_replay
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by the padded number of replayed sequences
        max_num_seqs = limits.max_num_seqs
        allocate = sampled_ids.new_zeros
        self.rejected_counts = allocate(limits.max_num_samples)  # at each sequence's last sample
        self._batch_info = allocate(NUM_BATCH_FIELDS.value + max_num_seqs * NUM_FIELDS.value, dtype=torch.int64)
        self._replay_state_info = allocate(next_power_of_2(max_num_seqs), NUM_SEQ_FIELDS.value)
        self._shifted_ids = allocate(limits.max_num_tokens)
        self._batch_offsets = allocate(max_num_seqs)
        self._last_token_indices = allocate(max_num_seqs)
        self._anchor_ids = allocate(max_num_seqs)
        self._position_offsets = allocate(max_num_seqs)
        self._gumbel_seeds = allocate(BLOCK_DRAFTS.value, max_num_seqs, dtype=torch.int64)

    def capture_graphs(self, pool: GraphPool) -> None:
        """`accept_drafts` must have run before, with a replay if the model has recurrent layers."""
        sizes = [0]
        if self._recurrent_replay.has_layers:
            sizes += [2**exponent for exponent in range(len(self._replay_state_info).bit_length())]
        for size in sizes:
            self._graphs[size] = pool.capture_graph(partial(self._launch_kernels, self._limits.max_num_seqs, size))

    def accept_drafts(self, batch: ForwardBatch, metadata: AttentionMetadata) -> Anchors:
        """Write each sampled sequence's anchor and its rejected count to the entries of its last sample.

        The result is valid until the next call.
        """
        num_seqs = len(batch.seq_lens)
        requests = np.empty(0, DRAFT_REQUEST_DTYPE) if batch.draft_requests is None else batch.draft_requests
        batch_fields = [num_seqs, metadata.input_ids.storage_offset(), metadata.positions.storage_offset()]
        batch_info = np.append(np.array(batch_fields, np.int64), _build_seq_info(batch, requests))
        copy_to_device(batch_info, self._batch_info.device, out=self._batch_info[: len(batch_info)])
        num_replayed_seqs = self._write_replay_state_info(batch)
        if self._graphs:
            self._graphs[num_replayed_seqs].replay()
        else:
            self._launch_kernels(num_seqs, num_replayed_seqs)
        return Anchors(
            shifted_input_ids=self._shifted_ids[: len(batch.input_ids)],
            batch_position_offsets=self._batch_offsets[:num_seqs],
            last_token_indices=self._last_token_indices[: len(requests)],
            anchor_ids=self._anchor_ids[: len(requests)],
            position_offsets=self._position_offsets[: len(requests)],
            gumbel_seeds=self._gumbel_seeds[: requests["num_drafts"].max(initial=0), : len(requests)],
        )

    def _write_replay_state_info(self, batch: ForwardBatch) -> int:
        """Return the number of sequences to replay, padded with empty queries to a power of 2."""
        if batch.draft_counts is None or batch.state_indices is None:
            return 0
        state_info = build_seq_state_info(build_replay_batch(batch, rejected_counts=batch.draft_counts))
        padded = np.zeros((next_power_of_2(len(state_info)), NUM_SEQ_FIELDS.value), np.int32)
        padded[: len(state_info)] = state_info
        copy_to_device(padded, self._replay_state_info.device, out=self._replay_state_info[: len(padded)])
        return len(padded)

    def _launch_kernels(self, num_seqs: int, num_replayed_seqs: int) -> None:
        launch_kernel(
            _accept_drafts_kernel,
            grid=(num_seqs,),
            batch_info_ptr=self._batch_info,
            metadata_ptr=self._metadata_tensor,
            sampled_ids_ptr=self._sampled_ids,
            rejected_counts_ptr=self.rejected_counts,
            replay_state_info_ptr=self._replay_state_info,
            shifted_ids_ptr=self._shifted_ids,
            batch_offsets_ptr=self._batch_offsets,
            last_token_indices_ptr=self._last_token_indices,
            anchor_ids_ptr=self._anchor_ids,
            position_offsets_ptr=self._position_offsets,
            gumbel_seeds_ptr=self._gumbel_seeds,
            max_num_seqs=self._limits.max_num_seqs,
        )
        if num_replayed_seqs:
            self._recurrent_replay.replay_drafts(self._replay_state_info[:num_replayed_seqs])


def _build_seq_info(batch: ForwardBatch, requests: np.ndarray) -> np.ndarray:
    seq_info = np.full((len(batch.seq_lens), NUM_FIELDS.value), -1, np.int64)
    sample_ends = batch.logits_indices.searchsorted(batch.query_start_loc)
    seq_info[:, START_ROW.value] = batch.query_start_loc[:-1]
    seq_info[:, QUERY_LEN.value] = np.diff(batch.query_start_loc)
    seq_info[:, DRAFT_COUNT.value] = 0 if batch.draft_counts is None else batch.draft_counts
    seq_info[:, LAST_SAMPLE_INDEX.value] = np.where(np.diff(sample_ends) > 0, sample_ends[1:] - 1, -1)
    seq_info[:, NEXT_TOKEN_ID.value] = 0 if batch.next_token_ids is None else batch.next_token_ids
    seq_info[:, PLANNED_LAST_POSITION.value] = batch.seq_lens - 1
    if batch.draft_counts is not None and batch.state_indices is not None:
        replayed_indices = batch.draft_counts.nonzero()[0]
        seq_info[replayed_indices, REPLAY_INDEX.value] = np.arange(len(replayed_indices))
    seq_info[requests["seq_index"], PROPOSAL_INDEX.value] = np.arange(len(requests))
    seq_info[requests["seq_index"], SEED.value] = requests["seed"].astype(np.int64)
    return seq_info
