"""Decides whether a waiting sequence may start in the step being scheduled, and which sequences it preempts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from actors.common.math_utils import ceil_div
from actors.engine.fair_share import FairSharePolicy
from actors.engine.kv_cache.manager import KVCacheManager
from actors.engine.kv_cache.single_type_manager import PrefixCacheHit
from actors.engine.request_queue import RequestQueue
from actors.engine.sequence import Sequence, SequenceTable
from actors.protocol.runner import RunnerCapacity


@dataclass(slots=True)
class TenantDemand:
    """What one tenant can still schedule in the current step."""

    tenant: str
    tenant_id: int
    running: list[Sequence] = field(default_factory=list)  # those with unscheduled tokens
    can_admit_oldest: bool = True
    can_admit_shortest: bool = True
    can_admit_long: bool = True
    admission_quota: int = 0  # the sequences that it may still admit in the current round


class AdmissionPolicy:
    def __init__(
        self,
        table: SequenceTable,
        kv_cache: KVCacheManager,
        waiting: RequestQueue,
        fair_share: FairSharePolicy,
        capacity: RunnerCapacity,
        max_num_seqs: int,
        preempt_sequence: Callable[[Sequence], None],
    ) -> None:
        self.max_short_prompt_tokens = capacity.max_num_batched_tokens // 2
        self._table = table
        self._kv_cache = kv_cache
        self._waiting = waiting
        self._fair_share = fair_share
        self._capacity = capacity
        self._max_num_seqs = max_num_seqs
        self._preempt_sequence = preempt_sequence
        self.reset_step_state()

    def reset_step_state(self) -> None:
        self.committed_rows: set[int] = set()  # not preemptible; see `KVCacheManager.commit_scheduled_tokens`
        self._share_limit = math.inf  # a tenant whose share has reached this admits nothing
        self._long_share_limit = math.inf  # the same for long prompts; at most `_share_limit`

    def acquire_capacity(self, sequence: Sequence, demand: TenantDemand) -> PrefixCacheHit | None:
        """Return the prefix cache hit with which a waiting `sequence` can be admitted now, or None if it must wait.

        If necessary, this preempts tenants above their fair share, or a long prefill.
        If a running sequence is about to cache more of its prefix, `sequence` is skipped for this step.
        """
        is_short = sequence.num_initial_tokens <= self.max_short_prompt_tokens
        if not is_short and not demand.can_admit_long:
            return None
        share_limit = self._share_limit if is_short else self._long_share_limit
        if share_limit < math.inf:
            share = self._fair_share.get_shares()[demand.tenant_id]
            if share > 0 and share >= share_limit:
                return None
        is_full_with_one_tenant = self._table.num_running == self._max_num_seqs and self._table.num_tenants == 1
        if is_full_with_one_tenant and not (is_short and self._select_long_prefill(sequence, demand)):
            return None
        hit = self._kv_cache.find_longest_cache_hit(sequence)
        if self._kv_cache.is_longer_hit_pending(sequence, hit):
            self._waiting.skip_sequence(sequence)
            return None
        num_tokens = sequence.num_initial_tokens
        while self._table.num_running == self._max_num_seqs or not self._kv_cache.can_add_sequence(hit, num_tokens):
            victim = self._fair_share.select_victim_for_admission(sequence, self.committed_rows)
            if victim is None and is_short and (victim := self._select_long_prefill(sequence, demand)):
                demand.can_admit_long = False  # `victim` is not queued yet, and must not lose its capacity to its peers
            if victim is None:
                self._reserve_capacity(sequence, hit, demand)
                return None
            self._preempt_sequence(victim)
        return hit

    def _select_long_prefill(self, sequence: Sequence, demand: TenantDemand) -> Sequence | None:
        """Return a long prefill of the same tenant that the short `sequence` may preempt.

        The tenant's first prefill in scheduling order is exempt, so that long prompts cannot starve.
        """
        prefills = [other for other in demand.running if not other.has_output and self._table.is_running[other.row]]
        prefills.sort(key=lambda other: other.scheduling_order)
        for other in reversed(prefills[1:]):
            is_long = self._kv_cache.count_unscheduled_tokens(other.row) >= self.max_short_prompt_tokens
            if is_long and other.priority >= sequence.priority and other.row not in self.committed_rows:
                return other
        return None

    def _reserve_capacity(self, sequence: Sequence, hit: PrefixCacheHit, demand: TenantDemand) -> None:
        """Limit the other admissions of this step, so that `sequence`, which does not fit, cannot starve.

        While it waits for older sequences to finish, admitting others does not delay it. Once it waits only for
        younger sequences, its own tenant and the tenants with a larger share stop admitting long prompts. Once those
        younger sequences all have short prompts, they stop admitting short prompts too.
        """
        table = self._table
        is_younger = table.is_running & (table.arrival_indices > sequence.arrival_index)
        is_short = table.num_prompt_tokens <= self.max_short_prompt_tokens
        share = self._fair_share.get_shares()[demand.tenant_id]
        share_limit = self._fair_share.get_share_after_admission(sequence)  # keeps its victims from returning
        long_share_limit = share_limit
        if sequence.num_preemptions:
            demand.can_admit_long = False
        if self._can_fit_without_rows(sequence, hit, is_younger):
            demand.can_admit_long = False
            long_share_limit = share
        waits_for_short_prompts = self._can_fit_without_rows(sequence, hit, is_younger & is_short)
        if waits_for_short_prompts:
            share_limit = share
        has_short_prompt = sequence.num_prompt_tokens <= self.max_short_prompt_tokens
        if waits_for_short_prompts or (sequence.num_preemptions and has_short_prompt):
            demand.can_admit_oldest = False
            demand.can_admit_shortest = False
        self._share_limit = min(self._share_limit, share_limit)
        self._long_share_limit = min(self._long_share_limit, long_share_limit)

    def _can_fit_without_rows(self, sequence: Sequence, hit: PrefixCacheHit, is_row_excluded: np.ndarray) -> bool:
        """Return whether a waiting `sequence` would have enough full-attention blocks if those rows finished."""
        blocks_per_state = self._capacity.blocks_per_state
        num_released_blocks = (self._table.num_blocks[is_row_excluded] + blocks_per_state).sum()
        num_blocks = ceil_div(sequence.num_initial_tokens, self._capacity.block_size)
        num_new_blocks = num_blocks - len(hit.block_hashes) + blocks_per_state
        pool = self._kv_cache.full_attention.pool
        return pool.can_allocate(num_new_blocks - num_released_blocks, pool.find_cached_blocks(hit.block_hashes))
