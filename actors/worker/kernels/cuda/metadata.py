"""Writes a batch into one persistent device buffer, from which the kernels and the captured CUDA graphs read it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.protocol.runner import ForwardBatch, StateIndices
from actors.worker.kernels.acceptance import get_draft_token_indices
from actors.worker.kernels.cuda.sdpa_ranges import SdpaRange
from actors.worker.kernels.cuda.work_partition import (
    BLOCK_SIZE,
    NUM_ITEM_FIELDS,
    NUM_MERGE_FIELDS,
    TilePolicy,
    partition_work,
)
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.lora import build_lora_tiles
from actors.worker.kernels.transfer import copy_to_device

MAX_DECODE_QUERY_LEN = 32  # a query of up to this many tokens uses the decode kernels
LORA_TILE_TOKENS = 16

# The fields of a token, for recurrent layers.
TOKEN_QUERY_OFFSET = tl.constexpr(0)  # its index within its sequence's query
TOKEN_SOURCE_SLOT = tl.constexpr(1)  # the slot of its sequence's initial state, or -1
TOKEN_RECORD_END = tl.constexpr(2)  # for a draft token, 1 + its row in the `DraftRecords`; otherwise 0
NUM_TOKEN_FIELDS = tl.constexpr(3)

# The fields of a sequence, for recurrent layers. Its query has NUM_SEGMENTS segments, each described by the slot that
# receives the state after it (or -1) and its end offset: the two pairs of `state_indices`, then (-1, query length).
SEQ_START_ROW = tl.constexpr(0)
SEQ_SOURCE_SLOT = tl.constexpr(1)
SEQ_SEGMENT_SLOT = tl.constexpr(2)  # of the first segment
SEQ_SEGMENT_END = tl.constexpr(3)
SEQ_QUERY_LEN = tl.constexpr(7)
NUM_SEQ_FIELDS = tl.constexpr(8)
NUM_SEGMENTS = tl.constexpr(3)
NUM_SEGMENT_FIELDS = tl.constexpr(2)

_ALIGNMENT = 4  # int32s; Triton specializes kernels on 16-byte pointer alignment
_EMPTY_ARRAY = np.empty(0, np.int32)
_ROW_MULTIPLE = 16  # cuBLAS's block-scaled GEMM needs a padded number of rows
_PADDING_VALUES = {
    "lora_tiles": -1,
    "positions": -1,
    "slot_mapping": -1,
    "image_embedding_indices": -1,
}  # other arrays are padded with 0


class AttentionPolicy(NamedTuple):
    decode: TilePolicy
    prefill: TilePolicy


class BatchShape(NamedTuple):
    """The padded shape of a batch. It determines the address and size of every tensor, as CUDA graphs require."""

    num_tokens: int
    has_prefill: bool  # whether a query may be longer than MAX_DECODE_QUERY_LEN
    has_lora: bool = False


@dataclass(frozen=True)
class AttentionMetadata:
    """One batch on the device. Tensors are flat int32 views of the buffer; comments give their logical shapes."""

    logits_indices: Tensor  # [max_num_samples]; at the same address for every batch shape
    input_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]; -1 for padding
    lookaheads: Tensor  # [num_tokens]: how many later positions a token attends to in a bidirectional layer
    image_embedding_indices: Tensor  # [num_tokens]; -1 for text and padding
    mrope_offsets: Tensor  # [num_tokens, 3]
    slot_mapping: Tensor  # [num_tokens, num_cache_groups]: block id * BLOCK_SIZE + offset; -1 for padding
    decode_items: Tensor  # [num_decode_items, NUM_ITEM_FIELDS]; padding items have no tokens
    prefill_items: Tensor  # [num_prefill_items, NUM_ITEM_FIELDS]
    num_merge_items: Tensor  # [1]
    merge_items: Tensor  # [num_merge_items, NUM_MERGE_FIELDS]
    token_state_info: Tensor  # [num_tokens, NUM_TOKEN_FIELDS]
    seq_state_info: Tensor  # [num_seqs, NUM_SEQ_FIELDS], longest query first
    lora_tiles: Tensor  # [num_lora_tiles, 1 + LORA_TILE_TOKENS]; -1 for padding; empty for a batch without adapters
    block_tables: Tensor  # [num_seqs, num_blocks, num_cache_groups]
    num_cache_groups: int
    policy: AttentionPolicy
    max_num_prefills: int  # upper bound on the number of queries longer than MAX_DECODE_QUERY_LEN
    sdpa_ranges: list[SdpaRange]  # the queries that cuDNN may compute
    num_sdpa_items: int  # the number of leading `prefill_items`, which cover exactly `sdpa_ranges`


class MetadataBuffer:
    def __init__(self, device: torch.device, limits: BatchLimits, max_num_tokens: int, policy: AttentionPolicy) -> None:
        self._limits = limits
        self._policy = policy
        largest_shape = BatchShape(pad_row_count(max_num_tokens), has_prefill=True, has_lora=limits.max_loras > 0)
        sizes = self._get_padded_sizes(largest_shape).values()
        block_tables_size = limits.num_cache_groups * limits.max_num_seqs * limits.max_blocks_per_seq
        size = sum(sizes) + _ALIGNMENT * len(sizes) + block_tables_size
        self.tensor = torch.zeros(size, dtype=torch.int32, device=device)

    def write(self, batch: ForwardBatch, shape: BatchShape | None, sdpa_ranges: list[SdpaRange]) -> AttentionMetadata:
        """Copy `batch` to the device, padded to `shape` if there is one."""
        start_rows = batch.query_start_loc[:-1]
        query_lens = np.diff(batch.query_start_loc)
        seq_indices = np.arange(len(query_lens))
        block_tables = batch.block_tables[:, :, : self._limits.max_blocks_per_seq].transpose(1, 2, 0)
        table_offsets = seq_indices * block_tables.shape[1]
        block_ids = block_tables[np.repeat(seq_indices, query_lens), batch.positions // BLOCK_SIZE]

        queries = np.stack([start_rows, query_lens, batch.seq_lens - query_lens, table_offsets], axis=1)
        is_sdpa = np.zeros(len(queries), bool)
        is_sdpa[[sdpa_range.seq_index for sdpa_range in sdpa_ranges]] = True
        is_prefill = query_lens > MAX_DECODE_QUERY_LEN
        policy = self._policy
        decode = partition_work(queries[~is_prefill & ~is_sdpa], policy.decode)
        prefill = partition_work(queries[is_prefill & ~is_sdpa], policy.prefill, policy.decode.max_num_partial_rows)
        sdpa = partition_work(queries[is_sdpa], policy.prefill, can_split=False)
        merge_items = np.concatenate([decode.merge_items, prefill.merge_items])
        token_state_info, seq_state_info = _build_state_info(batch, query_lens)
        lookaheads = batch.positions[:0]  # padded with zeros
        if batch.last_visible_positions is not None:
            lookaheads = batch.last_visible_positions - batch.positions
        arrays = {
            "logits_indices": batch.logits_indices,
            "input_ids": batch.input_ids,
            "positions": batch.positions,
            "lookaheads": lookaheads,
            "image_embedding_indices": _replace_none(batch.image_embedding_indices),
            "mrope_offsets": _replace_none(batch.mrope_offsets),
            "slot_mapping": block_ids * BLOCK_SIZE + batch.positions[:, None] % BLOCK_SIZE,
            "decode_items": decode.items,
            "prefill_items": np.concatenate([sdpa.items, prefill.items]),
            "num_merge_items": np.array([len(merge_items)]),
            "merge_items": merge_items,
            "token_state_info": token_state_info,
            "seq_state_info": seq_state_info,
            "lora_tiles": query_lens[:0] if batch.lora_slots is None else build_lora_tiles(batch, LORA_TILE_TOKENS),
            "block_tables": block_tables,  # last, because its size varies even with `shape`
        }
        sizes = {name: array.size for name, array in arrays.items()}
        if shape:
            sizes |= self._get_padded_sizes(shape)
        else:
            sizes |= self._get_row_sizes(pad_row_count(len(batch.input_ids)))
        return AttentionMetadata(
            **self._copy_arrays(arrays, sizes),
            num_cache_groups=self._limits.num_cache_groups,
            policy=policy,
            max_num_prefills=self._get_max_num_prefills(shape) if shape else int(is_prefill.sum()),
            sdpa_ranges=sdpa_ranges,
            num_sdpa_items=len(sdpa.items),
        )

    def _get_max_num_prefills(self, shape: BatchShape) -> int:
        if not shape.has_prefill:
            return 0
        return min(self._limits.max_num_seqs, shape.num_tokens // (MAX_DECODE_QUERY_LEN + 1))

    def _get_row_sizes(self, num_tokens: int) -> dict[str, int]:
        """Return the sizes of the arrays that have an entry per token or sample."""
        return {
            "logits_indices": self._limits.max_num_samples,
            "input_ids": num_tokens,
            "positions": num_tokens,
            "lookaheads": num_tokens,
            "image_embedding_indices": num_tokens,
            "mrope_offsets": 3 * num_tokens,
            "slot_mapping": self._limits.num_cache_groups * num_tokens,
            "token_state_info": NUM_TOKEN_FIELDS.value * num_tokens,
        }

    def _get_padded_sizes(self, shape: BatchShape) -> dict[str, int]:
        """Return each array's maximum size over all batches of `shape`."""
        decode, prefill = self._policy
        num_tokens = shape.num_tokens
        num_seqs = min(num_tokens, self._limits.max_num_seqs)
        num_decode_items = min(num_tokens, num_seqs + num_tokens // decode.tile_size) + decode.target_num_items
        num_prefill_items = 0
        if shape.has_prefill:
            num_prefill_tiles = self._get_max_num_prefills(shape) + num_tokens // prefill.tile_size
            num_prefill_items = num_prefill_tiles + prefill.target_num_items
        # Each slot, and the base model, can have one partial tile.
        num_lora_tiles = min(num_tokens, num_tokens // LORA_TILE_TOKENS + self._limits.max_loras + 1)
        return self._get_row_sizes(num_tokens) | {
            "decode_items": NUM_ITEM_FIELDS.value * num_decode_items,
            "prefill_items": NUM_ITEM_FIELDS.value * num_prefill_items,
            "lora_tiles": (1 + LORA_TILE_TOKENS) * num_lora_tiles if shape.has_lora else 0,
            "num_merge_items": 1,
            "merge_items": NUM_MERGE_FIELDS.value * num_tokens,
            "seq_state_info": NUM_SEQ_FIELDS.value * num_seqs,
        }

    def _copy_arrays(self, arrays: dict[str, np.ndarray], sizes: dict[str, int]) -> dict[str, Tensor]:
        """Copy `arrays`, padded to `sizes`, to the device in one transfer, and return their views."""
        offsets = {}
        end = 0
        for name in arrays:
            offsets[name] = ceil_div(end, _ALIGNMENT) * _ALIGNMENT
            end = offsets[name] + sizes[name]
        host_buffer = np.zeros(end, np.int32)
        for name, array in arrays.items():
            field = host_buffer[offsets[name] : offsets[name] + sizes[name]]
            field[: array.size] = array.ravel()
            if name in _PADDING_VALUES:
                field[array.size :] = _PADDING_VALUES[name]
        copy_to_device(host_buffer, self.tensor.device, out=self.tensor[:end])
        views = {name: self.tensor[offset : offset + sizes[name]] for name, offset in offsets.items()}
        views["block_tables"] = self.tensor[offsets["block_tables"] :]  # a graph is replayed with larger tables
        return views


def pad_row_count(num_tokens: int) -> int:
    return ceil_div(num_tokens, _ROW_MULTIPLE) * _ROW_MULTIPLE


def _replace_none(array: np.ndarray | None) -> np.ndarray:
    """Replace None by an empty array, so that the field consists of padding."""
    return _EMPTY_ARRAY if array is None else array


def _build_state_info(batch: ForwardBatch, query_lens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `token_state_info` and `seq_state_info`, which are empty if the model has no recurrent layers."""
    if batch.state_indices is None:
        return query_lens[:0], query_lens[:0]
    start_rows = batch.query_start_loc[:-1]
    source_slots = batch.state_indices[:, StateIndices._fields.index("input_slot")]
    query_offsets = np.arange(len(batch.input_ids)) - start_rows.repeat(query_lens)
    record_ends = np.zeros_like(query_offsets)
    if batch.draft_counts is not None:
        draft_indices = get_draft_token_indices(batch)
        record_ends[draft_indices] = np.arange(1, len(draft_indices) + 1)
    token_state_info = np.stack([query_offsets, source_slots.repeat(query_lens), record_ends], axis=1)
    return token_state_info, build_seq_state_info(batch)[np.argsort(-query_lens)]


def build_seq_state_info(batch: ForwardBatch) -> np.ndarray:
    """Return [num_seqs, NUM_SEQ_FIELDS], in the order of `batch`."""
    assert batch.state_indices is not None
    query_lens = np.diff(batch.query_start_loc)
    columns = [batch.query_start_loc[:-1], batch.state_indices, np.full_like(query_lens, -1), query_lens]
    return np.column_stack(columns).astype(np.int32)
