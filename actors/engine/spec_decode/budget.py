"""Chooses the numbers of draft tokens that maximize the expected tokens per second."""

from typing import NamedTuple

import numpy as np

from actors.engine.spec_decode.acceptance import ModelAcceptanceTracker
from actors.engine.spec_decode.step_costs import MAX_DRAFTS_PER_SEQUENCE, StepCosts
from actors.protocol.sampling import DraftStopRule

_DRAFT_COUNTS = np.arange(MAX_DRAFTS_PER_SEQUENCE + 1.0)


class ProposalPlan(NamedTuple):
    num_drafts: int = 0  # that the draft model proposes per sequence, at most
    stop_rule: DraftStopRule | None = None


def plan_proposal(
    acceptance: ModelAcceptanceTracker, costs: StepCosts, max_num_drafts: int, can_stop_early: bool
) -> ProposalPlan:
    """With `can_stop_early`, the runner reads each draft token's confidence before it proposes the next."""
    depth_probabilities = acceptance.depth_probabilities[:max_num_drafts]
    best_count = 0
    best_throughput = 1.0
    expected_tokens = 1.0
    for count, probability in enumerate(depth_probabilities, 1):
        expected_tokens += probability
        throughput = expected_tokens / (1 + costs.verification[count] + costs.proposal[count])
        if throughput > best_throughput:
            best_count = count
            best_throughput = throughput
    if not (can_stop_early and acceptance.has_confidences):
        return ProposalPlan(best_count)

    # A token is worth proposing if the earlier ones are accepted with at least this probability. It is then verified
    # only if its own confidence is in one of the best bins.
    min_probabilities = []
    for depth in range(len(depth_probabilities)):
        proposal_cost = costs.proposal[depth + 1] - costs.proposal[depth]
        verification_cost = costs.verification[depth + 1] - costs.verification[depth]
        min_probability = best_throughput * min(
            (proposal_cost + share * verification_cost) / accepted_share
            for share, accepted_share in acceptance.top_bin_shares
        )
        if min_probability >= 1 and depth >= best_count:
            break
        min_probabilities.append(min_probability)
    return ProposalPlan(len(min_probabilities), DraftStopRule(acceptance.bin_rates, np.array(min_probabilities)))


def select_draft_counts(
    probabilities: np.ndarray, num_seqs: int, costs: StepCosts, num_model_drafts: int, max_tokens: int
) -> np.ndarray:
    """Return how many tokens to verify from each row of `probabilities`, and at most `max_tokens` in all.

    A row holds the non-increasing acceptance probabilities of one sequence's draft. The step decodes `num_seqs`
    sequences and proposes `num_model_drafts` tokens for each.
    """
    num_rows, width = probabilities.shape
    flat_probabilities = probabilities.ravel()
    # A probability of 0 marks a position that must not be verified.
    num_candidates = min(max_tokens, max(1, np.count_nonzero(flat_probabilities)))
    order = (-flat_probabilities).argsort(kind="stable")[:num_candidates]  # stable, so that each row yields a prefix
    expected_tokens = num_seqs + flat_probabilities[order].cumsum()
    base_cost = 1 + costs.proposal[num_model_drafts]
    drafts_per_seq = np.arange(1, len(order) + 1) / num_seqs
    throughputs = expected_tokens / (base_cost + np.interp(drafts_per_seq, _DRAFT_COUNTS, costs.verification))
    best_index = throughputs.argmax()
    num_tokens = best_index + 1 if throughputs[best_index] > num_seqs / base_cost else 0
    return np.bincount(order[:num_tokens] // width, minlength=num_rows)
