"""The rules of sampling and draft verification that the engine and the model runner both apply."""

from typing import NamedTuple

import numpy as np

# The constants of SplitMix64.
SEED_INCREMENT = 0x9E3779B97F4A7C15
SEED_MULTIPLIER_1 = 0xBF58476D1CE4E5B9
SEED_MULTIPLIER_2 = 0x94D049BB133111EB

NUM_CONFIDENCE_BINS = 10


class DraftStopRule(NamedTuple):
    """Drafting stops before draft i if all earlier ones are accepted with a mean below `min_probabilities[i]`."""

    bin_rates: np.ndarray  # [NUM_CONFIDENCE_BINS]: the acceptance rate of each confidence bin
    min_probabilities: np.ndarray  # [num_drafts]


def compute_gumbel_seeds(sequence_seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return SplitMix64's output at each position, so that noise is independent of the batch, drafts and replica."""
    seeds = sequence_seeds + positions.astype(np.uint64) * SEED_INCREMENT
    seeds = (seeds ^ (seeds >> 30)) * SEED_MULTIPLIER_1
    seeds = (seeds ^ (seeds >> 27)) * SEED_MULTIPLIER_2
    return seeds ^ (seeds >> 31)


def count_accepted_drafts(
    input_ids: np.ndarray, sampled_ids: np.ndarray, last_sample_indices: np.ndarray, draft_counts: np.ndarray
) -> np.ndarray:
    """Return how many of each sequence's leading draft tokens equal the token that was sampled before them.

    `input_ids` and `sampled_ids` have one entry per sample, and a sequence has one sample more than draft tokens.
    This replaces rejection sampling: the Gumbel noise depends only on the seed, the position and the token id.
    """
    first_indices = last_sample_indices - draft_counts
    return find_first_mismatches(input_ids, sampled_ids, last_sample_indices, first_indices) - first_indices


def find_first_mismatches(
    input_ids: np.ndarray, output_ids: np.ndarray, last_indices: np.ndarray, start_indices: np.ndarray
) -> np.ndarray:
    """From each of `start_indices` on, find the first output that is not the next input, or that ends a sequence."""
    is_mismatch = np.empty(len(output_ids), np.bool_)
    np.not_equal(output_ids[:-1], input_ids[1:], out=is_mismatch[:-1])
    is_mismatch[last_indices] = True
    mismatch_indices = is_mismatch.nonzero()[0]
    return mismatch_indices[mismatch_indices.searchsorted(start_indices)]


def get_confidence_bins(confidences: np.ndarray) -> np.ndarray:
    """Return the bin of each of a draft model's confidences. NaN is in the lowest."""
    return np.fmin(np.fmax(confidences * NUM_CONFIDENCE_BINS, 0), NUM_CONFIDENCE_BINS - 1).astype(np.intp)
