"""The batch metadata that every kernel reads: one int64 array of scalar fields, array offsets, and those arrays."""

import numpy as np

from actors.protocol.runner import ForwardBatch, StateIndices
from actors.worker.kernels.cpu.jit import Int64Ptr, inline
from actors.worker.kernels.cpu.simd import advance
from actors.worker.kernels.lora import build_lora_tiles

# Scalar fields
NUM_TOKENS = 0
NUM_LOGITS = 1
NUM_TILES = 2
NUM_SEQS = 3
MAX_SEQ_LEN = 4
CACHE_GROUP_STRIDE = 5  # of BLOCK_TABLES

# Array fields, for `get_array`
INPUT_IDS = 6  # [num_tokens]
POSITIONS = 7  # [num_tokens]
BLOCK_TABLE_OFFSETS = 8  # [num_tokens]: the offset of the token's sequence within one cache group of BLOCK_TABLES
TILE_START_LOC = 9  # [num_tiles + 1]: each query tile's first token
BLOCK_TABLES = 10  # [num_cache_groups, num_seqs, max_num_blocks]
QUERY_START_LOC = 11  # [num_seqs + 1]
STATE_INDICES = 12  # [num_seqs, NUM_STATE_COLUMNS], or empty
LOGITS_INDICES = 13  # [num_logits]
LAST_VISIBLE_POSITIONS = 14  # [num_tokens]
IMAGE_EMBEDDING_INDICES = 15  # [num_tokens]; the field is 0 if the batch has none
MROPE_OFFSETS = 16  # [num_tokens, 3]; likewise
LORA_TILES = 17  # [num_lora_tiles, 1 + LORA_TILE_TOKENS], from `build_lora_tiles`

NUM_LORA_TILES = 18  # a scalar; 0 if the batch has no adapter
_NUM_FIELDS = 19

# The columns of STATE_INDICES
INPUT_SLOT = StateIndices._fields.index("input_slot")
SNAPSHOT_SLOT = StateIndices._fields.index("snapshot_slot")
SNAPSHOT_TOKEN_COUNT = StateIndices._fields.index("snapshot_token_count")
OUTPUT_SLOT = StateIndices._fields.index("output_slot")
OUTPUT_TOKEN_COUNT = StateIndices._fields.index("output_token_count")
NUM_STATE_COLUMNS = len(StateIndices._fields)

_TILE_TOKENS = 16  # a query tile is up to this many consecutive tokens of one sequence
LORA_TILE_TOKENS = 4


@inline
def get_array(metadata: Int64Ptr, field: int) -> Int64Ptr:
    return advance(metadata, metadata[field])


def pack_batch_metadata(batch: ForwardBatch, logits_indices: np.ndarray) -> np.ndarray:
    """Return the metadata of `batch`, with logits computed for the tokens at `logits_indices`."""
    num_tokens = len(batch.input_ids)
    query_start_loc = batch.query_start_loc
    num_seqs = len(query_start_loc) - 1
    seq_indices = np.arange(num_seqs).repeat(query_start_loc[1:] - query_start_loc[:-1])
    tile_start_loc = query_start_loc
    if num_tokens - num_seqs >= _TILE_TOKENS:  # otherwise, each query is one tile
        tile_starts = np.flatnonzero((np.arange(num_tokens) - query_start_loc[seq_indices]) % _TILE_TOKENS == 0)
        tile_start_loc = np.append(tile_starts, num_tokens)
    scalars = {
        NUM_TOKENS: num_tokens,
        NUM_LOGITS: len(logits_indices),
        NUM_TILES: len(tile_start_loc) - 1,
        NUM_SEQS: num_seqs,
        MAX_SEQ_LEN: max(batch.seq_lens.tolist()),
        CACHE_GROUP_STRIDE: batch.block_tables[0].size,
    }
    arrays = {
        INPUT_IDS: batch.input_ids,
        POSITIONS: batch.positions,
        BLOCK_TABLE_OFFSETS: seq_indices * batch.block_tables.shape[2],
        TILE_START_LOC: tile_start_loc,
        BLOCK_TABLES: batch.block_tables.ravel(),
        QUERY_START_LOC: query_start_loc,
        STATE_INDICES: query_start_loc[:0] if batch.state_indices is None else batch.state_indices.ravel(),
        LOGITS_INDICES: logits_indices,
    }
    if batch.last_visible_positions is not None:
        arrays[LAST_VISIBLE_POSITIONS] = batch.last_visible_positions
    if batch.image_embedding_indices is not None:
        arrays[IMAGE_EMBEDDING_INDICES] = batch.image_embedding_indices
    if batch.mrope_offsets is not None:
        arrays[MROPE_OFFSETS] = batch.mrope_offsets.ravel()
    if batch.lora_slots is not None:
        lora_tiles = build_lora_tiles(batch, LORA_TILE_TOKENS)
        scalars[NUM_LORA_TILES] = len(lora_tiles)
        arrays[LORA_TILES] = lora_tiles.ravel()
    header = [scalars.get(field, 0) for field in range(_NUM_FIELDS)]
    offset = _NUM_FIELDS
    for field, array in arrays.items():
        header[field] = offset
        offset += len(array)
    if batch.last_visible_positions is None:
        header[LAST_VISIBLE_POSITIONS] = header[POSITIONS]
    return np.concatenate((header, *arrays.values()), dtype=np.int64)


def select_decode_metadata(metadata: np.ndarray, token_indices: np.ndarray, max_position_increase: int) -> np.ndarray:
    """Return the metadata of a causal batch in which each of the tokens at `token_indices` is a query.

    It is valid only for kernels that read no array with an entry per sequence, other than BLOCK_TABLES.
    """
    num_tokens = len(token_indices)
    selected = metadata.copy()
    selected[NUM_TOKENS] = num_tokens
    selected[NUM_TILES] = num_tokens
    selected[MAX_SEQ_LEN] += max_position_increase  # kernels read it as an upper bound
    for field in (INPUT_IDS, POSITIONS, BLOCK_TABLE_OFFSETS):
        offset = metadata.item(field)
        selected[offset : offset + num_tokens] = metadata[offset:][token_indices]
    if offset := metadata.item(MROPE_OFFSETS):
        mrope_offsets = metadata[offset:][: 3 * metadata[NUM_TOKENS]].reshape(-1, 3)
        selected[offset : offset + 3 * num_tokens] = mrope_offsets[token_indices].ravel()
    offset = metadata.item(TILE_START_LOC)
    selected[offset : offset + num_tokens + 1] = np.arange(num_tokens + 1)
    return selected


def pack_encoder_metadata(query_start_loc: np.ndarray) -> np.ndarray:
    """Return the metadata of an encoder's batch, whose only array is QUERY_START_LOC."""
    header = np.zeros(_NUM_FIELDS, np.int64)
    header[NUM_TOKENS] = query_start_loc[-1]
    header[NUM_SEQS] = len(query_start_loc) - 1
    header[QUERY_START_LOC] = _NUM_FIELDS
    return np.concatenate((header, query_start_loc))
