"""Chooses the tokens of each step.

There is no prefill or decode phase. A step schedules uncomputed tokens up to `max_num_batched_tokens`; chunked prefill,
prefix caching, jump-forward tokens, speculative decoding and preemption all follow from that.

The token budget is divided equally among the tenants that can use it. Within a tenant, each running sequence gets one
token first, so that prefills never delay decodes. Half of the rest goes to the oldest prefills, so that long prompts do
not starve, and half to the shortest, so that short prompts do not wait for long ones. A prompt is short if it fits in
half of the token budget. While another tenant decodes, a prefill token is charged for its context too, so that deep
prefills do not lengthen that tenant's steps.
"""

import math

import numpy as np

from actors.common.math_utils import ceil_div
from actors.engine.admission_policy import AdmissionPolicy, TenantDemand
from actors.engine.batch_builder import SchedulerOutput, add_drafter_inputs, build_batch
from actors.engine.fair_share import FairSharePolicy
from actors.engine.kv_cache.manager import KVCacheManager
from actors.engine.multimodal.image_scheduler import ImageScheduler
from actors.engine.request_queue import RequestQueue
from actors.engine.sequence import NO_ROW, Sequence, SequenceTable
from actors.engine.spec_decode.draft_scheduler import DraftScheduler
from actors.protocol.engine import IterationStats
from actors.protocol.runner import RunnerCapacity


class Scheduler:
    def __init__(
        self, capacity: RunnerCapacity, max_num_seqs: int, enable_prefix_caching: bool, speculation: bool = False
    ) -> None:
        # A preempted sequence frees its slot at once but keeps its row for one step, to receive an in-flight token.
        self.table = SequenceTable(2 * max_num_seqs, capacity)
        self.kv_cache = KVCacheManager(self.table, capacity, enable_prefix_caching)
        self.images: ImageScheduler | None = None  # set for a model that takes images
        self.draft_scheduler = DraftScheduler(self.table, self.kv_cache, capacity) if speculation else None
        self.stats = IterationStats()
        self._capacity = capacity
        self._max_num_seqs = max_num_seqs
        self._policy = FairSharePolicy(self.table, capacity, max_num_seqs)
        self._waiting = RequestQueue()
        self._admission = AdmissionPolicy(
            self.table, self.kv_cache, self._waiting, self._policy, capacity, max_num_seqs, self.preempt_sequence
        )
        self._preempted: list[Sequence] = []  # since the start of the last `schedule`
        # State of the step being scheduled.
        self._token_budget = 0
        self._decoding_tenant_ids: set[int] = set()  # empty unless several tenants run, and one of them prefills

    @property
    def num_running(self) -> int:
        return self.table.num_running

    def add_sequence(self, sequence: Sequence) -> None:
        """Queue a new or preempted `sequence`. If it is blocked or suspended, it is queued once that ends."""
        self.table.get_tenant_id(sequence.tenant)
        if sequence.is_blocked or sequence.is_suspended:
            return
        num_uncomputed_tokens = sequence.num_initial_tokens
        # A long chat whose history is cached is a short prefill. One lookup per request bounds the hashing done here.
        if sequence.index == 0 and num_uncomputed_tokens > self._admission.max_short_prompt_tokens:
            hit = self.kv_cache.find_longest_cache_hit(sequence)
            num_uncomputed_tokens -= len(hit.block_hashes) * self._capacity.block_size
        self._waiting.add_sequence(sequence, num_uncomputed_tokens)

    def finish_sequence(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        if sequence.row == NO_ROW:
            self._waiting.remove_sequence(sequence)
            return
        if self.table.is_running[sequence.row]:
            self._free_sequence(sequence.row)
        self.table.remove_sequence(sequence)

    def preempt_sequence(self, sequence: Sequence) -> None:
        """Free the slot and the blocks of a running `sequence`. It is recomputed after its next admission."""
        self._token_budget += self.table.num_scheduled_tokens.item(sequence.row)
        self._free_sequence(sequence.row)
        self._preempted.append(sequence)
        sequence.num_preemptions += 1
        self.stats.num_preemptions += 1

    def suspend_sequence(self, sequence: Sequence) -> None:
        """Preempt or dequeue `sequence`, and admit it only after `resume_sequence`. No step may be in flight."""
        sequence.is_suspended = True
        if sequence.row == NO_ROW:
            self._waiting.remove_sequence(sequence)
        elif self.table.is_running[sequence.row]:
            self.preempt_sequence(sequence)

    def resume_sequence(self, sequence: Sequence) -> None:
        sequence.is_suspended = False
        if sequence.row == NO_ROW:
            self.add_sequence(sequence)

    def block_sequence(self, sequence: Sequence) -> None:
        """Schedule no tokens of a new or running `sequence` until `unblock_sequence`."""
        sequence.is_blocked = True
        if sequence.row != NO_ROW:
            self.table.is_blocked[sequence.row] = True
            self.table.can_draft[sequence.row] = False

    def unblock_sequence(self, sequence: Sequence) -> None:
        sequence.is_blocked = False
        if sequence.row == NO_ROW:
            self.add_sequence(sequence)
        else:
            self.table.is_blocked[sequence.row] = False

    def schedule(self, in_flight: SchedulerOutput | None) -> SchedulerOutput | None:
        """Return the next step, or None if there is no token to compute.

        `in_flight` is a launched step whose sampled tokens the host has not read yet.
        """
        table = self.table
        self._requeue_preempted()
        self._token_budget = self._capacity.max_num_batched_tokens
        table.num_scheduled_tokens[:] = 0
        table.target_lengths[:] = table.num_tokens
        if in_flight:
            self._add_output_placeholders(in_flight)
        self._allocate_or_preempt()
        if self.images:
            self._token_budget -= self.images.schedule_bidirectional_images(self._token_budget // 2)

        rows = table.get_running_rows()
        uncomputed_counts = self.kv_cache.get_max_chunk_ends(rows) - table.num_computed_tokens[rows]
        uncomputed_counts[table.is_blocked[rows]] = 0
        num_uncomputed_tokens = int(uncomputed_counts.sum())
        self._decoding_tenant_ids = self._find_decoding_tenants(rows, uncomputed_counts)
        if not self._waiting and not self._decoding_tenant_ids and num_uncomputed_tokens <= self._token_budget:
            table.num_scheduled_tokens[rows] += uncomputed_counts
            self._token_budget -= num_uncomputed_tokens
        else:
            self._schedule_tenants(rows, uncomputed_counts)
        if self.draft_scheduler:
            proposal_rows, proposal_plan = self.draft_scheduler.schedule_drafts(in_flight, self._token_budget)

        rows = table.num_scheduled_tokens.nonzero()[0]
        if len(rows) == 0:
            return None
        self.kv_cache.commit_scheduled_tokens(rows)
        scheduler_output = build_batch(table, self.kv_cache, rows)
        if self.images:
            self.images.add_batch_inputs(scheduler_output.batch, rows)
        drafter = self._capacity.drafter
        if self.draft_scheduler and drafter and (drafter.needs_every_step or len(proposal_rows)):
            add_drafter_inputs(scheduler_output, table, rows, proposal_rows, proposal_plan)
        table.num_computed_tokens[rows] = scheduler_output.batch.seq_lens
        self.stats.batch_token_counts.append(len(scheduler_output.batch.input_ids))
        self.stats.batch_sequence_counts.append(len(rows))
        return scheduler_output

    def _find_decoding_tenants(self, rows: np.ndarray, uncomputed_counts: np.ndarray) -> set[int]:
        if self.table.num_tenants == 1 or not self._capacity.attention_parity_len:
            return set()
        is_prefill = uncomputed_counts > self._capacity.block_size  # jump-forward tokens are not a prefill
        tenant_ids = self.table.tenant_ids[rows]
        if not is_prefill.any() or (tenant_ids == tenant_ids[0]).all():
            return set()
        return set(tenant_ids[~is_prefill].tolist())

    def _requeue_preempted(self) -> None:
        for sequence in self._preempted:
            if not sequence.is_finished:
                sequence.initial_token_ids = self.table.get_token_ids(sequence).copy()
                sequence.num_initial_tokens = len(sequence.initial_token_ids)
                self.table.remove_sequence(sequence)
                self.add_sequence(sequence)
        self._preempted.clear()

    def _add_output_placeholders(self, in_flight: SchedulerOutput) -> None:
        """Plan as if `in_flight` accepts all its drafts. `ForwardBatch` describes how the runner corrects that."""
        table = self.table
        indices = np.array(
            [index for index, sequence in enumerate(in_flight.sampled_sequences) if sequence.row != NO_ROW], np.intp
        )
        rows = in_flight.sampled_rows[indices]
        num_tokens = table.num_tokens[rows] + in_flight.sample_counts[indices] - 1
        table.token_ids[rows, num_tokens] = -in_flight.sample_ends[indices]
        # The last token of a sequence needs no forward pass.
        table.target_lengths[rows] = np.where(num_tokens + 1 < table.max_lengths[rows], num_tokens + 1, num_tokens)

    def _allocate_or_preempt(self) -> None:
        """Allocate blocks for the new tokens of every running sequence, and preempt sequences where none are free."""
        table = self.table
        rows = table.get_running_rows()
        self.kv_cache.remove_skipped_blocks(rows)
        needs_blocks = table.target_lengths[rows] > table.num_blocks[rows] * self._capacity.block_size
        for row in rows[needs_blocks].tolist():
            while table.is_running[row] and not self.kv_cache.allocate_slots(row, table.target_lengths.item(row)):
                self.preempt_sequence(self._policy.select_victim_for_growth())

    def _free_sequence(self, row: int) -> None:
        self.kv_cache.free_sequence(row)
        if self.images:
            self.images.free_sequence(row)
        self.table.is_running[row] = False
        self.table.num_scheduled_tokens[row] = 0
        self.table.num_running -= 1

    def _schedule_tenants(self, rows: np.ndarray, uncomputed_counts: np.ndarray) -> None:
        """Divide the token budget in rounds. What one tenant leaves unused goes to the others in the next round."""
        self._admission.reset_step_state()
        has_tokens = uncomputed_counts > 0
        demands = self._schedule_decodes(rows[has_tokens], uncomputed_counts[has_tokens])
        while demands and self._token_budget:
            if len(demands) > 1:
                # The tenant with the smallest share has the first claim on free slots and blocks.
                shares = self._policy.get_shares().tolist()
                demands.sort(key=lambda demand: shares[demand.tenant_id])
            unsatisfied_demands = []
            for index, demand in enumerate(demands):
                num_remaining_tenants = len(demands) - index
                demand.admission_quota = max(1, (self._max_num_seqs - self.num_running) // num_remaining_tenants)
                max_tokens = ceil_div(self._token_budget, num_remaining_tenants)
                if max_tokens == 0 or self._schedule_tenant(demand, max_tokens):
                    unsatisfied_demands.append(demand)
            demands = unsatisfied_demands
        self._waiting.restore_skipped()

    def _schedule_decodes(self, rows: np.ndarray, uncomputed_counts: np.ndarray) -> list[TenantDemand]:
        """Schedule one token for each of `rows` whose tenant stays within an equal part of the token budget.

        Return the remaining demand of each tenant.
        """
        table = self.table
        demands = {tenant: TenantDemand(tenant, table.get_tenant_id(tenant)) for tenant in self._waiting.get_tenants()}
        tenant_ids = table.tenant_ids[rows]
        row_counts = np.bincount(tenant_ids, minlength=table.num_tenants)
        num_waiting_only_tenants = sum(row_counts.item(demand.tenant_id) == 0 for demand in demands.values())
        num_active_tenants = np.count_nonzero(row_counts) + num_waiting_only_tenants
        is_scheduled = row_counts[tenant_ids] <= self._token_budget // num_active_tenants
        scheduled_rows = rows[is_scheduled]
        table.num_scheduled_tokens[scheduled_rows] = 1
        self._token_budget -= len(scheduled_rows)
        for row in rows[uncomputed_counts > table.num_scheduled_tokens[rows]].tolist():
            sequence = table.sequences[row]
            if sequence.tenant not in demands:
                demands[sequence.tenant] = TenantDemand(sequence.tenant, table.tenant_ids.item(row))
            demands[sequence.tenant].running.append(sequence)
        # A tenant with a sequence preempted in this step admits nothing, as that sequence is not queued yet.
        for sequence in self._preempted:
            if demand := demands.get(sequence.tenant):
                demand.can_admit_oldest = False
                demand.can_admit_shortest = False
        return list(demands.values())

    def _schedule_tenant(self, demand: TenantDemand, max_tokens: int) -> int:
        """Schedule up to `max_tokens` for one tenant, and return how many were scheduled."""
        table = self.table
        demand.running = [
            sequence for sequence in demand.running if self.kv_cache.count_unscheduled_tokens(sequence.row)
        ]
        demand.running.sort(key=lambda sequence: sequence.scheduling_order)
        decode_rows = [sequence.row for sequence in demand.running if table.num_scheduled_tokens[sequence.row] == 0]
        decode_rows = decode_rows[:max_tokens]
        table.num_scheduled_tokens[decode_rows] = 1
        self._token_budget -= len(decode_rows)
        num_tokens = len(decode_rows)
        num_tokens += self._schedule_oldest_first(demand, ceil_div(max_tokens - num_tokens, 2))
        num_tokens += self._schedule_shortest_first(demand, max_tokens - num_tokens)
        return num_tokens

    def _schedule_oldest_first(self, demand: TenantDemand, max_tokens: int) -> int:
        num_tokens = 0
        for sequence in demand.running:
            num_tokens += self._schedule_chunk(sequence, max_tokens - num_tokens)
        while num_tokens < max_tokens and demand.can_admit_oldest and demand.admission_quota:
            entry = self._waiting.peek_oldest(demand.tenant)
            if entry is None:
                break
            if self._try_admit(entry.sequence, demand):
                num_tokens += self._schedule_first_chunk(entry.sequence, demand, max_tokens - num_tokens)
            elif self._waiting.peek_oldest(demand.tenant) is entry:
                demand.can_admit_oldest = False
        return num_tokens

    def _schedule_shortest_first(self, demand: TenantDemand, max_tokens: int) -> int:
        def get_order(sequence: Sequence) -> tuple[int, int]:
            return sequence.priority, self.kv_cache.count_unscheduled_tokens(sequence.row)

        running = sorted(demand.running, key=get_order, reverse=True)
        num_tokens = 0
        while num_tokens < max_tokens:
            entry = None
            if demand.can_admit_shortest and demand.admission_quota:
                entry = self._waiting.peek_shortest(demand.tenant)
            if running and (entry is None or get_order(running[-1]) <= (entry.priority, entry.num_uncomputed_tokens)):
                num_tokens += self._schedule_chunk(running.pop(), max_tokens - num_tokens)
            elif entry is None:
                break
            elif self._try_admit(entry.sequence, demand):
                num_tokens += self._schedule_first_chunk(entry.sequence, demand, max_tokens - num_tokens)
            elif self._waiting.peek_shortest(demand.tenant) is entry:
                demand.can_admit_shortest = False
        return num_tokens

    def _schedule_chunk(self, sequence: Sequence, max_tokens: int) -> int:
        """Spend up to `max_tokens` of the budget on more tokens of a running `sequence`, and return what was spent."""
        if max_tokens == 0:
            return 0
        token_cost = self._get_token_cost(sequence.row)
        num_tokens = min(math.ceil(max_tokens / token_cost), self.kv_cache.count_unscheduled_tokens(sequence.row))
        num_charged_tokens = min(max_tokens, math.ceil(num_tokens * token_cost))
        if num_tokens:
            self.table.num_scheduled_tokens[sequence.row] += num_tokens
            self._token_budget -= num_charged_tokens
            self._admission.committed_rows.add(sequence.row)
            if self._waiting:  # otherwise no sequence can share these blocks, and `schedule` commits all rows at once
                self.kv_cache.commit_chunk(sequence.row)
        return num_charged_tokens

    def _get_token_cost(self, row: int) -> float:
        """Return the budget that one prefill token of `row` takes."""
        if not self._decoding_tenant_ids or self._decoding_tenant_ids == {self.table.tenant_ids.item(row)}:
            return 1
        return 1 + self.table.num_computed_tokens.item(row) / self._capacity.attention_parity_len

    def _schedule_first_chunk(self, sequence: Sequence, demand: TenantDemand, max_tokens: int) -> int:
        num_tokens = self._schedule_chunk(sequence, max_tokens)
        if num_tokens == max_tokens:  # otherwise the sequence has no more tokens to schedule in this step
            demand.running.append(sequence)
        return num_tokens

    def _try_admit(self, sequence: Sequence, demand: TenantDemand) -> bool:
        hit = self._admission.acquire_capacity(sequence, demand)
        if hit is None:
            return False
        demand.admission_quota -= 1
        self._waiting.remove_sequence(sequence)
        row = self.table.add_sequence(sequence)
        self.kv_cache.add_sequence(row, hit)
        num_cached_tokens = len(hit.block_hashes) * self._capacity.block_size
        self.table.num_computed_tokens[row] = num_cached_tokens
        self.table.is_running[row] = True
        self.table.num_running += 1
        if self.images and sequence.images:
            self.images.add_sequence(sequence)
        if sequence.num_preemptions == 0:
            sequence.num_cached_tokens = min(num_cached_tokens, sequence.num_prompt_tokens)
            self.stats.num_prompt_tokens += sequence.num_prompt_tokens
            self.stats.num_cached_tokens += sequence.num_cached_tokens
            self.stats.queue_times_s.append(sequence.mark_scheduled())
        return True
