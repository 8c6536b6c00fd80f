"""N-gram speculative decoding (prompt lookup): proposes what followed an earlier occurrence of the last tokens."""

import itertools

import numpy as np

NGRAM_SIZES = (2, 3, 5)
MAX_SEARCH_TOKENS = 8192  # bounds the cost of a search


def propose_ngram_draft(token_ids: np.ndarray, num_draft_tokens: int) -> tuple[int, list[int]]:
    """Return the size of the longest suffix that occurred before, and the tokens after its latest occurrence.

    Return (0, []) if there is no match.
    """
    token_ids = token_ids[-MAX_SEARCH_TOKENS:]
    data = token_ids.tobytes()
    item_size = token_ids.itemsize
    matched_size = 0
    draft_start = 0
    for ngram_size in NGRAM_SIZES:
        offset = data.rfind(data[-ngram_size * item_size :], 0, len(data) - item_size)
        if offset < 0 or offset % item_size:
            break
        matched_size = ngram_size
        draft_start = offset // item_size + ngram_size
    if matched_size == 0:
        return 0, []
    # A continuation that reaches the end of `token_ids` is periodic, so it is repeated.
    continuation = token_ids[draft_start : draft_start + num_draft_tokens].tolist()
    return matched_size, list(itertools.islice(itertools.cycle(continuation), num_draft_tokens))
