"""Adds drafts to a step, under one budget for the draft model, the grammar and n-gram matches.

Drafts take only the tokens, samples and KV cache blocks that a step leaves over, so they never cause a preemption.
"""

from dataclasses import dataclass

import numpy as np

from actors.engine.batch_builder import SchedulerOutput
from actors.engine.kv_cache.manager import KVCacheManager
from actors.engine.sequence import SequenceTable
from actors.engine.spec_decode.acceptance import Draft, ModelAcceptanceTracker
from actors.engine.spec_decode.budget import ProposalPlan, plan_proposal, select_draft_counts
from actors.engine.spec_decode.proposer import propose_host_draft
from actors.engine.spec_decode.step_costs import MAX_DRAFTS_PER_SEQUENCE, StepCostModel, StepCosts, StepShape
from actors.protocol.runner import RunnerCapacity, SamplerOutput
from actors.protocol.sampling import get_confidence_bins

MAX_HOST_THRESHOLD = 0.92  # no n-gram or grammar source sustains a higher acceptance rate
MAX_HOST_PROPOSALS = 32  # the sequences for which one step searches n-grams and grammars; it bounds the host's time
_NO_ROWS = np.empty(0, np.intp)
_NO_PROPOSAL = ProposalPlan()


@dataclass(slots=True)
class _ModelDrafts:
    """The draft model's tokens of one step."""

    rows: np.ndarray
    token_ids: np.ndarray  # [len(rows), num_drafts]; placeholders while the step is in flight
    start_positions: np.ndarray  # of each row's first token; upper bounds while the step is in flight
    confidence_bins: np.ndarray | None = None


class DraftScheduler:
    def __init__(self, table: SequenceTable, kv_cache: KVCacheManager, capacity: RunnerCapacity) -> None:
        self._table = table
        self._kv_cache = kv_cache
        self._capacity = capacity
        self._max_draft_len = MAX_DRAFTS_PER_SEQUENCE
        if capacity.supports_overlap and capacity.sliding_window_groups:
            # A window keeps its blocks for any outcome of the draft in flight, and has only one block to spare.
            self._max_draft_len = min(self._max_draft_len, (capacity.block_size + 1) // 2)
        self._cost_model = StepCostModel(capacity.memory_bound_token_count)
        self._model_acceptance = ModelAcceptanceTracker(capacity.drafter.max_num_drafts if capacity.drafter else 0)
        self._model_drafts: _ModelDrafts | None = None  # of the last step whose output was read
        self._num_steps = 0
        self._search_order = np.zeros(table.num_rows, np.int64)  # the step of the last fruitless search, or 0

    def schedule_drafts(self, in_flight: SchedulerOutput | None, token_budget: int) -> tuple[np.ndarray, ProposalPlan]:
        """Add draft tokens to the scheduled rows, and allocate the draft model's slots for the next drafts.

        Return the rows for which the draft model is to propose in this step, and its plan.
        """
        table = self._table
        num_scheduled_tokens = table.num_scheduled_tokens
        is_sampled = (table.num_computed_tokens + num_scheduled_tokens == table.target_lengths) & (
            num_scheduled_tokens > 0
        )
        rows = is_sampled.nonzero()[0]
        if len(rows) == 0:
            table.can_draft[:] = False
            return _NO_ROWS, _NO_PROPOSAL
        self._num_steps += 1
        costs = self._cost_model.get_costs(len(rows), is_decode=bool(num_scheduled_tokens.sum() == len(rows)))
        max_tokens = min(self._capacity.max_num_samples - len(rows), self._capacity.max_num_draft_tokens)
        plan = _NO_PROPOSAL
        if self._capacity.drafter:
            max_count = min(self._max_draft_len, max_tokens // len(rows))
            plan = plan_proposal(self._model_acceptance, costs, max_count, not self._capacity.supports_overlap)
        if min(max_tokens, token_budget) > 0:
            self._add_draft_tokens(rows, in_flight, costs, plan.num_drafts, min(max_tokens, token_budget))
        table.can_draft[:] = is_sampled
        return (self._allocate_lookahead_slots(rows, plan.num_drafts) if plan.num_drafts else _NO_ROWS), plan

    def update_from_output(
        self, step: SchedulerOutput, output: SamplerOutput, accepted_counts: np.ndarray, duration_s: float
    ) -> None:
        """Update the measured step costs and acceptance rates. Call it after the step's tokens are appended."""
        num_seqs = len(step.sampled_rows)
        num_draft_tokens = len(step.sample_positions) - num_seqs
        is_decode = len(step.batch.input_ids) == len(step.sample_positions)
        num_model_drafts = 0 if output.draft_token_ids is None else output.draft_token_ids.shape[1]
        shape = StepShape(num_seqs, num_draft_tokens, num_model_drafts) if is_decode else None
        self._cost_model.record_step(shape, duration_s)
        if self._capacity.drafter is None:
            return
        if self._model_drafts:
            self._record_model_outcomes(self._model_drafts)
        self._model_acceptance.record_step()
        self._model_drafts = None
        if output.draft_token_ids is not None:
            anchor_positions = step.sample_positions[step.sample_ends - step.sample_counts] + accepted_counts + 1
            self._model_drafts = _ModelDrafts(
                rows=step.proposal_rows,
                token_ids=output.draft_token_ids,
                start_positions=anchor_positions[step.sampled_rows.searchsorted(step.proposal_rows)] + 1,
            )
            if output.draft_confidences is not None:
                self._model_drafts.confidence_bins = get_confidence_bins(output.draft_confidences)

    def _add_draft_tokens(
        self,
        sampled_rows: np.ndarray,
        in_flight: SchedulerOutput | None,
        costs: StepCosts,
        num_model_drafts: int,
        max_tokens: int,
    ) -> None:
        table = self._table
        rows = sampled_rows[table.can_draft[sampled_rows]]
        threshold = costs.verification[1]
        host_drafts = self._propose_host_drafts(rows, in_flight, threshold)
        model_drafts = self._model_drafts if in_flight is None else self._build_placeholder_drafts(in_flight)
        if not host_drafts and model_drafts is None:
            return

        token_ids, probabilities = self._merge_drafts(model_drafts, host_drafts, rows, threshold)
        if len(probabilities) == 0:
            return
        starts = table.target_lengths[rows]
        depths = np.arange(probabilities.shape[1])
        # The last token of a sequence needs no forward pass.
        probabilities[depths >= (table.max_lengths[rows] - starts - 1)[:, None]] = 0
        counts = select_draft_counts(probabilities, len(sampled_rows), costs, num_model_drafts, max_tokens)
        counts[~self._kv_cache.allocate_slots_where_free(rows, starts + counts)] = 0
        indices, draft_depths = (depths < counts[:, None]).nonzero()
        table.token_ids[rows[indices], starts[indices] + draft_depths] = token_ids[indices, draft_depths]
        table.num_scheduled_tokens[rows] += counts

    def _merge_drafts(
        self, model_drafts: _ModelDrafts | None, host_drafts: dict[int, Draft], rows: np.ndarray, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids and acceptance probabilities of the more beneficial draft of each of `rows`."""
        table = self._table
        width = self._max_draft_len if host_drafts or model_drafts is None else model_drafts.token_ids.shape[1]
        token_ids = np.zeros((table.num_rows, width), np.int32)
        probabilities = np.zeros((table.num_rows, width))
        if model_drafts:
            model_rows = model_drafts.rows
            num_drafts = model_drafts.token_ids.shape[1]
            token_ids[model_rows, :num_drafts] = model_drafts.token_ids
            if model_drafts.confidence_bins is None:
                probabilities[model_rows, :num_drafts] = self._model_acceptance.depth_probabilities[:num_drafts]
            else:
                estimates = self._model_acceptance.estimate_probabilities(model_drafts.confidence_bins)
                probabilities[model_rows, :num_drafts] = estimates
            # Jump-forward tokens may have taken the drafts' positions.
            probabilities[model_rows[model_drafts.start_positions != table.target_lengths[model_rows]]] = 0
        for row, draft in host_drafts.items():
            model_benefit = sum(max(0, probability - threshold) for probability in probabilities[row].tolist())
            if draft.benefit > model_benefit:
                length = min(len(draft.token_ids), width)
                token_ids[row, :length] = draft.token_ids[:length]
                probabilities[row] = draft.probabilities[:length] + [0] * (width - length)
        return token_ids[rows], probabilities[rows]

    def _propose_host_drafts(
        self, rows: np.ndarray, in_flight: SchedulerOutput | None, threshold: float
    ) -> dict[int, Draft]:
        """Return drafts by row. In a large batch, rows whose last search succeeded come first; the others rotate."""
        if threshold >= MAX_HOST_THRESHOLD:
            return {}
        if len(rows) > MAX_HOST_PROPOSALS:
            rows = rows[self._search_order[rows].argpartition(MAX_HOST_PROPOSALS)[:MAX_HOST_PROPOSALS]]
        table = self._table
        in_flight_drafts = [None] * len(rows) if in_flight is None else in_flight.get_draft_token_ids(rows)
        drafts = {}
        for row, in_flight_draft in zip(rows.tolist(), in_flight_drafts, strict=True):
            sequence = table.sequences[row]
            draft = propose_host_draft(sequence, table.get_token_ids(sequence), threshold, in_flight_draft)
            self._search_order[row] = 0 if draft else self._num_steps
            if draft:
                drafts[row] = draft
        return drafts

    def _build_placeholder_drafts(self, in_flight: SchedulerOutput) -> _ModelDrafts | None:
        rows = in_flight.proposal_rows
        if len(rows) == 0:
            return None
        draft_indices = np.arange(len(rows) * in_flight.num_model_drafts).reshape(len(rows), -1)
        placeholders = -1 - self._capacity.max_num_samples - draft_indices
        return _ModelDrafts(rows, placeholders, self._table.target_lengths[rows])

    def _allocate_lookahead_slots(self, rows: np.ndarray, num_drafts: int) -> np.ndarray:
        """Return those of `rows` that can use another draft, and have the slots that the draft model writes."""
        table = self._table
        capacity = self._capacity
        assert capacity.drafter
        ends = table.num_computed_tokens[rows] + table.num_scheduled_tokens[rows] + capacity.drafter.num_lookahead_slots
        can_propose = (ends <= capacity.max_model_len) & (table.target_lengths[rows] + 2 < table.max_lengths[rows])
        max_num_tokens = min(capacity.max_num_samples, capacity.max_num_batched_tokens)
        indices = can_propose.nonzero()[0][: max_num_tokens // max(capacity.drafter.query_len, num_drafts)]
        rows = rows[indices]
        return rows[self._kv_cache.allocate_slots_where_free(rows, ends[indices])]

    def _record_model_outcomes(self, drafts: _ModelDrafts) -> None:
        table = self._table
        rows = drafts.rows[:, None]
        positions = drafts.start_positions[:, None] + np.arange(drafts.token_ids.shape[1])
        is_generated = (positions < table.num_tokens[rows]) & table.is_running[rows]
        is_match = table.token_ids[rows, np.minimum(positions, self._capacity.max_model_len)] == drafts.token_ids
        self._model_acceptance.record_outcomes(is_match, is_generated, drafts.confidence_bins)
