"""Measures how much drafting and verification lengthen a decode step on this device, for each batch size.

A step's duration, relative to a plain step of the same sequences, is 1 + features @ weights. The features are the draft
tokens per sequence, split into linear segments, and the draft model's first and further tokens. The weights are fitted
to the ratios of consecutive steps' durations, in which the context length and the machine's load cancel out.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

MAX_DRAFTS_PER_SEQUENCE = 16
SEGMENT_BOUNDS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 12, MAX_DRAFTS_PER_SEQUENCE])
NUM_SEGMENTS = len(SEGMENT_BOUNDS) - 1
BUCKETS_PER_OCTAVE = 2  # of the batch size

PRIOR_PROPOSAL_WEIGHTS = (0.1, 0.07)  # of the draft model's first token, and of each further one
PRIOR_DEVIATION = 0.05  # of each weight alone. All segments also share a deviation of half their prior, plus this.
PRIOR_FIRST_TOKEN_DEVIATION = 0.1  # its weight includes the fixed costs of drafting, which vary more
MIN_WEIGHT = 0.002
MIN_NOISE = 0.03  # the standard deviation of a log ratio
NUM_FIT_ITERATIONS = 3  # of Gauss-Newton
# Near break-even, a cost that is too high forgoes almost nothing, and one that is too low makes every step slower.
# So steps are planned with each fitted cost raised by this many standard errors.
NUM_STANDARD_ERRORS = 1.5

MIN_DRAFTS_DIFFERENCE = 0.1  # per sequence; steps that differ by less say little about the weights
MAX_NUM_OBSERVATIONS = 256
MAX_OBSERVATION_AGE = 2048  # steps of the same bucket
# Steps that all have the same drafts measure nothing. So at intervals, two steps are planned with scaled costs.
PROBE_SCALES = (0.5, 3.0)
NUM_PROBE_STEPS = 2  # the first proposes, and the second verifies
MIN_PROBE_INTERVAL = 8
MAX_PROBE_INTERVAL = 256
MAX_FIT_INTERVAL = 64


class StepShape(NamedTuple):
    num_seqs: int
    num_draft_tokens: int  # verified, of all sequences
    num_model_drafts: int  # proposed, per sequence


class StepCosts(NamedTuple):
    """Fractions of a plain step's duration, indexed by the number of draft tokens per sequence."""

    verification: list[float]
    proposal: list[float]


class _Observation(NamedTuple):
    step_index: int
    log_ratio: float  # of the later step's duration to the earlier step's
    earlier_drafts_per_seq: float
    later_drafts_per_seq: float
    earlier_model_drafts: int
    later_model_drafts: int


class StepCostModel:
    def __init__(self, memory_bound_token_count: float) -> None:
        self._memory_bound_token_count = memory_bound_token_count
        self._buckets: dict[int, _Bucket] = {}
        self._previous_step: tuple[StepShape, float] | None = None

    def get_costs(self, num_seqs: int, is_decode: bool) -> StepCosts:
        """A step with a prefill is not measured, so it cannot end a probe, and must not be part of one."""
        return self._get_bucket(num_seqs).get_costs(can_probe=is_decode)

    def record_step(self, shape: StepShape | None, duration_s: float) -> None:
        """Call it for every step, in order. `shape` is None unless the step only decodes."""
        previous_step = self._previous_step
        if shape is None or duration_s <= 0:
            self._previous_step = None
            return
        self._previous_step = (shape, duration_s)
        bucket = self._get_bucket(shape.num_seqs)
        if previous_step:
            previous_shape, previous_duration_s = previous_step
            if previous_shape.num_seqs == shape.num_seqs:
                bucket.add_observation(previous_shape, shape, math.log(duration_s / previous_duration_s))
        bucket.advance_step()

    def _get_bucket(self, num_seqs: int) -> "_Bucket":
        index = round(BUCKETS_PER_OCTAVE * math.log2(num_seqs))
        if index not in self._buckets:
            # Before any measurement, a forward pass costs `memory_bound_token_count` plus its number of tokens.
            self._buckets[index] = _Bucket(num_seqs / (num_seqs + self._memory_bound_token_count))
        return self._buckets[index]


class _Bucket:
    """The costs of one range of batch sizes."""

    def __init__(self, prior_token_cost: float) -> None:
        self._prior_weights = np.array([*[prior_token_cost] * NUM_SEGMENTS, *PRIOR_PROPOSAL_WEIGHTS])
        covariance = np.eye(len(self._prior_weights)) * PRIOR_DEVIATION**2
        covariance[:NUM_SEGMENTS, :NUM_SEGMENTS] += (prior_token_cost / 2 + PRIOR_DEVIATION) ** 2
        covariance[NUM_SEGMENTS, NUM_SEGMENTS] = PRIOR_FIRST_TOKEN_DEVIATION**2
        self._prior_precision = np.linalg.inv(covariance)
        self._observations: deque[_Observation] = deque(maxlen=MAX_NUM_OBSERVATIONS)
        # Those in which only one step proposes. Only they measure the first token's cost, and they can be rare.
        self._switch_observations: deque[_Observation] = deque(maxlen=MAX_NUM_OBSERVATIONS)
        self._step_index = 0
        self._fit_step = MIN_PROBE_INTERVAL
        self._probe_step = MIN_PROBE_INTERVAL
        self._probe_scales = itertools.cycle(PROBE_SCALES)
        self._probe_scale = next(self._probe_scales)
        self._update_costs([])

    def get_costs(self, can_probe: bool) -> StepCosts:
        if not can_probe or self._step_index < self._probe_step:
            return self._costs
        return StepCosts(*([self._probe_scale * cost for cost in costs] for costs in self._costs))

    def add_observation(self, earlier: StepShape, later: StepShape, log_ratio: float) -> None:
        earlier_drafts = earlier.num_draft_tokens / earlier.num_seqs
        later_drafts = later.num_draft_tokens / later.num_seqs
        has_equal_proposals = earlier.num_model_drafts == later.num_model_drafts
        if has_equal_proposals and abs(later_drafts - earlier_drafts) < MIN_DRAFTS_DIFFERENCE:
            return
        model_drafts = (earlier.num_model_drafts, later.num_model_drafts)
        observations = self._switch_observations if model_drafts.count(0) == 1 else self._observations
        observations.append(_Observation(self._step_index, log_ratio, earlier_drafts, later_drafts, *model_drafts))

    def advance_step(self) -> None:
        """The intervals between probes and between fits grow with the number of steps."""
        self._step_index += 1
        if self._step_index == self._probe_step + NUM_PROBE_STEPS:
            self._probe_step += min(self._probe_step, MAX_PROBE_INTERVAL)
            self._probe_scale = next(self._probe_scales)
        if self._step_index == self._fit_step:
            self._fit_step += min(self._fit_step // 2, MAX_FIT_INTERVAL)
            observations = [
                observation
                for observation in itertools.chain(self._observations, self._switch_observations)
                if observation.step_index >= self._step_index - MAX_OBSERVATION_AGE
            ]
            self._update_costs(observations)

    def _update_costs(self, observations: list[_Observation]) -> None:
        if observations:
            self._weights, covariance = self._fit_weights(observations)
        else:
            self._weights = self._prior_weights
            covariance = np.zeros_like(self._prior_precision)
        self._costs = StepCosts(
            verification=_tabulate_costs(_VERIFICATION_FEATURES, self._weights, covariance),
            proposal=_tabulate_costs(_PROPOSAL_FEATURES, self._weights, covariance),
        )

    def _fit_weights(self, observations: list[_Observation]) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable weights and their covariance. Cauchy weights discount stalled steps."""
        columns = _Observation(*np.array(observations).T)
        earlier_features = _build_features(columns.earlier_drafts_per_seq, columns.earlier_model_drafts)
        later_features = _build_features(columns.later_drafts_per_seq, columns.later_model_drafts)
        weights = self._weights
        for _ in range(NUM_FIT_ITERATIONS):
            earlier_costs = 1 + earlier_features @ weights
            later_costs = 1 + later_features @ weights
            residuals = columns.log_ratio - np.log(later_costs / earlier_costs)
            jacobian = later_features / later_costs[:, None] - earlier_features / earlier_costs[:, None]
            noise = max(MIN_NOISE, 1.5 * float(np.sort(abs(residuals))[len(residuals) // 2]))
            weighted_jacobian = jacobian.T / (noise**2 + residuals**2 / 4)
            gradient = weighted_jacobian @ residuals + self._prior_precision @ (self._prior_weights - weights)
            covariance = np.linalg.inv(weighted_jacobian @ jacobian + self._prior_precision)
            weights = np.maximum(weights + covariance @ gradient, MIN_WEIGHT)
        return weights, covariance


def _build_features(drafts_per_seq: np.ndarray | float, num_model_drafts: np.ndarray | int) -> np.ndarray:
    segments = (np.reshape(drafts_per_seq, (-1, 1)) - SEGMENT_BOUNDS[:-1]).clip(0, np.diff(SEGMENT_BOUNDS))
    return np.column_stack([segments, np.minimum(num_model_drafts, 1), np.maximum(num_model_drafts - 1, 0)])


_COUNTS = np.arange(MAX_DRAFTS_PER_SEQUENCE + 1)
_VERIFICATION_FEATURES = _build_features(_COUNTS, np.zeros_like(_COUNTS))
_PROPOSAL_FEATURES = _build_features(np.zeros_like(_COUNTS), _COUNTS)


def _tabulate_costs(features: np.ndarray, weights: np.ndarray, covariance: np.ndarray) -> list[float]:
    """Return an upper bound for each row of `features`. A bound also holds for all smaller counts."""
    standard_errors = np.sqrt((features @ covariance * features).sum(axis=1))
    bounds = features @ weights + NUM_STANDARD_ERRORS * standard_errors
    return np.minimum.accumulate(bounds[::-1])[::-1].tolist()
