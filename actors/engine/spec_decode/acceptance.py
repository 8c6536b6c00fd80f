"""Estimates the probability that a draft token is accepted, from the outcomes of earlier drafts of its source.

An outcome needs no verification: a draft is compared with the tokens that were then generated.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from actors.protocol.sampling import NUM_CONFIDENCE_BINS

MAX_DRAFT_TOKENS = 12  # of an n-gram or grammar draft
GRAMMAR_SOURCE = 0
FORCED_SOURCE = 1  # the other sources are n-gram sizes
EMA_WEIGHT = 0.15

MODEL_PRIOR_RATE = 0.7
MODEL_PRIOR_WEIGHT = 4.0  # in outcomes
# Per step. An estimate without new outcomes returns to its prior, so a drafter that was switched off is tried again.
MODEL_OUTCOME_DECAY = 0.995
MODEL_UPDATE_INTERVAL = 8  # steps


@dataclass(slots=True)
class AcceptanceRate:
    first_token: float
    later_token: float  # given that the previous draft token was accepted


PRIOR_ACCEPTANCE_RATES = {
    GRAMMAR_SOURCE: AcceptanceRate(0.9, 0.95),
    FORCED_SOURCE: AcceptanceRate(1.0, 1.0),
    2: AcceptanceRate(0.25, 0.5),
    3: AcceptanceRate(0.4, 0.6),
    5: AcceptanceRate(0.6, 0.8),
}


class Draft(NamedTuple):
    token_ids: list[int]
    probabilities: list[float]  # that each token and all earlier ones are accepted
    benefit: float  # the sum of the probabilities' excess over the break-even threshold


def count_common_prefix(draft_token_ids: list[int], actual_token_ids: list[int]) -> int:
    length = 0
    for draft_token_id, actual_token_id in zip(draft_token_ids, actual_token_ids, strict=False):
        if draft_token_id != actual_token_id:
            break
        length += 1
    return length


class AcceptanceTracker:
    """The acceptance rates of one sequence's n-gram and grammar drafts."""

    def __init__(self) -> None:
        self._rates = {source: replace(rate) for source, rate in PRIOR_ACCEPTANCE_RATES.items()}
        self._proposals: dict[int, list[int]] = {}
        self._proposal_position = 0

    def record_proposals(self, proposals: dict[int, list[int]], token_ids: np.ndarray) -> None:
        """Compare the previous proposals with `token_ids`, and keep `proposals` (by source), which follow them."""
        if self._proposals:
            self._update_rates(token_ids[self._proposal_position :][:MAX_DRAFT_TOKENS].tolist())
        self._proposals = proposals
        self._proposal_position = len(token_ids)

    def select_best_draft(self, threshold: float, in_flight_draft: list[int] | None) -> Draft | None:
        """Return the recorded proposal with the highest benefit, up to where its probability falls to `threshold`.

        `in_flight_draft` is the draft, possibly empty, of a launched step whose tokens the host has not read. If a
        proposal is right, that step generates their common prefix and one more token, so the result starts after those.
        """
        best_draft = None
        for source, token_ids in self._proposals.items():
            start = 0 if in_flight_draft is None else count_common_prefix(token_ids, in_flight_draft) + 1
            rate = self._rates[source]
            probability = rate.first_token * rate.later_token**start
            probabilities = []
            for _ in range(min(len(token_ids) - start, MAX_DRAFT_TOKENS)):
                if probability <= threshold:
                    break
                probabilities.append(probability)
                probability *= rate.later_token
            benefit = sum(probabilities) - threshold * len(probabilities)
            if probabilities and (best_draft is None or benefit > best_draft.benefit):
                best_draft = Draft(token_ids[start : start + len(probabilities)], probabilities, benefit)
        return best_draft

    def _update_rates(self, actual_token_ids: list[int]) -> None:
        for source, draft_token_ids in self._proposals.items():
            rate = self._rates[source]
            num_accepted_tokens = count_common_prefix(draft_token_ids, actual_token_ids)
            for index in range(min(num_accepted_tokens + 1, len(draft_token_ids), len(actual_token_ids))):
                outcome = 1.0 if index < num_accepted_tokens else 0.0
                if index == 0:
                    rate.first_token += EMA_WEIGHT * (outcome - rate.first_token)
                else:
                    rate.later_token += EMA_WEIGHT * (outcome - rate.later_token)


class ModelAcceptanceTracker:
    """A draft model's acceptance rates over all sequences, each given that the earlier draft tokens were accepted.

    It keeps a rate per depth, for drafts whose confidences the host does not have, and a rate per confidence bin.
    """

    def __init__(self, max_num_drafts: int) -> None:
        self._depth_counts = np.zeros((max_num_drafts, 2))  # rejections, acceptances
        self._bin_counts = np.zeros((NUM_CONFIDENCE_BINS, 2))
        self._bin_priors = (np.arange(NUM_CONFIDENCE_BINS) + 0.5) / NUM_CONFIDENCE_BINS
        self._num_steps = 0
        self.has_confidences = False
        self._update_rates()

    def estimate_probabilities(self, confidence_bins: np.ndarray) -> np.ndarray:
        """Return, for [num_seqs, num_drafts] bins, the probability that a token and all earlier ones are accepted."""
        return self.bin_rates[confidence_bins].cumprod(1)

    def record_outcomes(self, is_match: np.ndarray, is_generated: np.ndarray, bins: np.ndarray | None) -> None:
        """Count [num_seqs, num_drafts] draft tokens, at the generated positions up to each row's first mismatch."""
        is_generated[:, 1:] &= np.logical_and.accumulate(is_match[:, :-1], axis=1)
        outcomes = is_match[is_generated]
        _add_outcomes(self._depth_counts, is_generated.nonzero()[1], outcomes)
        if bins is not None:
            self.has_confidences = True
            _add_outcomes(self._bin_counts, bins[is_generated], outcomes)

    def record_step(self) -> None:
        self._num_steps += 1
        if self._num_steps % MODEL_UPDATE_INTERVAL == 0:
            self._depth_counts *= MODEL_OUTCOME_DECAY**MODEL_UPDATE_INTERVAL
            self._bin_counts *= MODEL_OUTCOME_DECAY**MODEL_UPDATE_INTERVAL
            self._update_rates()

    def _update_rates(self) -> None:
        rejected_counts, accepted_counts = self._bin_counts.T
        self.bin_rates = _estimate_rate(rejected_counts, accepted_counts, self._bin_priors)
        order = (-self.bin_rates).argsort()
        bin_sizes = self._bin_counts.sum(1)[order] + MODEL_PRIOR_WEIGHT / NUM_CONFIDENCE_BINS
        bin_shares = bin_sizes / bin_sizes.sum()
        accepted_shares = bin_shares * self.bin_rates[order]
        # For the best 1, 2, ... bins: the shares of all draft tokens that are in them, and that are also accepted.
        self.top_bin_shares = list(zip(bin_shares.cumsum().tolist(), accepted_shares.cumsum().tolist(), strict=True))
        self.depth_probabilities: list[float] = []  # that the token at each depth and all earlier ones are accepted
        probability = 1.0
        rate = MODEL_PRIOR_RATE
        for num_rejected, num_accepted in self._depth_counts.tolist():
            rate = _estimate_rate(num_rejected, num_accepted, prior_rate=rate)
            probability *= rate
            self.depth_probabilities.append(probability)


def _add_outcomes(counts: np.ndarray, indices: np.ndarray, is_accepted: np.ndarray) -> None:
    """Increment the rejections or acceptances in the rows of `counts` at `indices`, which may repeat."""
    flat_indices = np.ravel_multi_index((indices, is_accepted), counts.shape)
    counts += np.bincount(flat_indices, minlength=counts.size).reshape(counts.shape)


def _estimate_rate[Rate: (float, np.ndarray)](num_rejected: Rate, num_accepted: Rate, prior_rate: Rate) -> Rate:
    return (num_accepted + MODEL_PRIOR_WEIGHT * prior_rate) / (num_accepted + num_rejected + MODEL_PRIOR_WEIGHT)
