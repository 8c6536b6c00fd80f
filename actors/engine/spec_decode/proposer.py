"""Proposes draft tokens on the host, from n-gram matches and from the grammar."""

import numpy as np

from actors.engine.sequence import Sequence
from actors.engine.spec_decode.acceptance import (
    FORCED_SOURCE,
    GRAMMAR_SOURCE,
    MAX_DRAFT_TOKENS,
    AcceptanceTracker,
    Draft,
)
from actors.engine.spec_decode.ngram import propose_ngram_draft


def propose_host_draft(
    sequence: Sequence, token_ids: np.ndarray, threshold: float, in_flight_draft: list[int] | None
) -> Draft | None:
    """Return the best continuation of `token_ids`. `AcceptanceTracker.select_best_draft` describes the arguments."""
    matcher = sequence.matcher
    num_in_flight_tokens = 0 if in_flight_draft is None else len(in_flight_draft) + 1
    proposals = {}
    ngram_size, ngram_draft = propose_ngram_draft(token_ids, num_in_flight_tokens + MAX_DRAFT_TOKENS)
    if ngram_draft:
        proposals[ngram_size] = ngram_draft[: matcher.count_valid_tokens(ngram_draft)] if matcher else ngram_draft
    if matcher:
        proposals[GRAMMAR_SOURCE] = matcher.propose_draft(min_probability=threshold)
        # Forced tokens are a draft where they could not be appended: with logprobs, or after a launched step.
        proposals[FORCED_SOURCE] = matcher.get_jump_forward_tokens()
    if sequence.acceptance_tracker is None:
        sequence.acceptance_tracker = AcceptanceTracker()
    sequence.acceptance_tracker.record_proposals(proposals, token_ids)
    return sequence.acceptance_tracker.select_best_draft(threshold, in_flight_draft)
