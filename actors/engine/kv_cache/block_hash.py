"""Chained block hashes, which are the keys of the prefix cache."""

from hashlib import sha256

import numpy as np
from msgspec import msgpack

from actors.engine.sequence import Sequence


def extend_block_hashes(sequence: Sequence, token_ids: np.ndarray, block_size: int, token_shift: int = 0) -> None:
    """Append a hash to `sequence.block_hashes` for each full block of `token_ids` that has none.

    A hash covers the previous block's hash (or the cache salt), the block's token ids, and the extra keys whose token
    ranges overlap the block. It also covers the `token_shift` tokens after the block, which must be in `token_ids`.
    """
    block_hashes = sequence.block_hashes
    for start in range(len(block_hashes) * block_size, len(token_ids) - token_shift - block_size + 1, block_size):
        end = start + block_size + token_shift
        parent_hash = block_hashes[-1] if block_hashes else sequence.cache_salt
        content = parent_hash + token_ids[start:end].tobytes()
        if sequence.extra_cache_keys:
            extra_keys = [key for key in sequence.extra_cache_keys if key.start < end and key.end > start]
            if extra_keys:
                content += msgpack.encode(extra_keys)
        block_hashes.append(sha256(content).digest())
