"""Builds grammar matchers and token masks so that a slow grammar delays only its own sequences.

Normally one batched call computes all masks of a step. That call cannot attribute its time to a sequence, so when it
is too slow, all of its sequences are isolated: each computes its next mask on a background thread, timed individually,
and is not scheduled until the mask is ready. A sequence returns to the batched call after one fast mask.
Accepting a token can take as long as a mask, so an isolated sequence does that on its background thread too.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from enum import Enum, auto
from queue import SimpleQueue
from weakref import WeakValueDictionary

import numpy as np

from actors.engine.batch_builder import SchedulerOutput
from actors.engine.scheduler import Scheduler
from actors.engine.sequence import Sequence
from actors.errors import RequestError
from actors.grammar.matcher import GrammarBackend, GrammarMatcher

MAX_MASK_CPU_TIME_S = 1.0  # a request fails if one mask takes longer
# The time budget of the batched call.
BATCH_BASE_TIME_S = 0.003
BATCH_TIME_PER_MASK_S = 0.0005
MAX_BATCH_OVERRUN_S = 0.03  # accumulated over steps, so that an occasional slow mask isolates nothing
BATCH_TIMEOUT_S = 0.2  # beyond the time budget; the step then continues without the call's sequences
SLOW_MASK_NICENESS = 10


class _Task(Enum):
    BUILD_MATCHER = auto()
    ACCEPT_TOKEN = auto()
    COMPUTE_MASK = auto()


@dataclass(slots=True)
class _IsolationState:
    executor: ThreadPoolExecutor | None = None  # keeps the request's mask thread alive
    is_slow: bool = False  # whether its last individually timed mask was too slow for the batched call
    mask: np.ndarray | None = None
    deferred_token_id: int | None = None  # sampled, but not yet submitted to the matcher


@dataclass(frozen=True, slots=True)
class _TimedMasks:
    masks: np.ndarray
    elapsed_s: float


class StructuredOutputManager:
    def __init__(self, scheduler: Scheduler, grammar_backend: GrammarBackend | None) -> None:
        self._scheduler = scheduler
        self._grammar_backend = grammar_backend
        self._batch_executor = ThreadPoolExecutor(1, "batched-masks")
        self._batch_overrun_s = 0.0
        self._build_executors: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "matchers"))
        self._mask_executors: WeakValueDictionary[tuple[int, bool], ThreadPoolExecutor] = WeakValueDictionary()
        self._isolated: dict[Sequence, _IsolationState] = {}
        self._awaiting_token: list[Sequence] = []  # isolated, with a sample in flight
        self._completed_tasks: SimpleQueue[tuple[Sequence, _Task, Future]] = SimpleQueue()

    def add_sequence(self, sequence: Sequence, output_token_ids: list[int]) -> None:
        """Block `sequence` until its tenant's thread has built a matcher that has consumed `output_token_ids`."""
        self._scheduler.block_sequence(sequence)
        future = self._build_executors[sequence.tenant].submit(self._build_matcher, sequence, output_token_ids)
        self._watch_task(sequence, _Task.BUILD_MATCHER, future)

    def remove_sequence(self, sequence: Sequence) -> None:
        self._isolated.pop(sequence, None)

    def defer_token(self, sequence: Sequence, token_id: int) -> None:
        """Have the background thread of an isolated `sequence` accept `token_id`, before its next mask."""
        self._isolated[sequence].deferred_token_id = token_id

    def iter_completed_tasks(self) -> Iterator[tuple[Sequence, RequestError | None]]:
        """Unblock the sequences whose matcher or mask is ready.

        Yield each sequence whose task has failed, with the error, or whose deferred token is accepted, with None.
        The caller must finish a failed or complete sequence before it resumes the iterator.
        """
        while not self._completed_tasks.empty():
            sequence, task, future = self._completed_tasks.get()
            if sequence.is_finished:
                continue
            error = future.exception()
            if isinstance(error, RequestError):
                yield sequence, error
            elif error is not None:
                yield sequence, RequestError(f"The grammar cannot run on this model: {error}", 500)
            elif task is _Task.ACCEPT_TOKEN:
                yield sequence, None
            elif task is _Task.BUILD_MATCHER:
                self._install_matcher(sequence, future.result())
            else:
                self._install_mask(sequence, future.result())

    def submit_isolated_masks(self) -> None:
        """Start the next mask of each isolated sequence. Call it after the in-flight tokens have been appended."""
        while self._awaiting_token:
            sequence = self._awaiting_token.pop()
            if not sequence.is_finished:
                self._submit_mask(sequence)

    def build_bitmask(
        self, drafts: dict[Sequence, list[int]], step: SchedulerOutput
    ) -> tuple[np.ndarray | None, list[Sequence]]:
        """Return the masks of the sequences in `drafts`, and those sequences in the order of the masks.

        A sequence has one mask, plus one per draft token. If the batched call times out, its sequences have no masks
        and are added to `step.discarded_sequences`.
        """
        isolated = [sequence for sequence in self._isolated if sequence in drafts]
        if isolated:
            drafts = {sequence: draft for sequence, draft in drafts.items() if sequence not in self._isolated}
        mask_arrays = [self._pop_isolated_mask(sequence) for sequence in isolated]
        masked_sequences = isolated
        if drafts and (masks := self._compute_batched_masks(drafts, step)) is not None:
            mask_arrays.append(masks)
            masked_sequences += drafts
        if len(mask_arrays) > 1:
            return np.concatenate(mask_arrays), masked_sequences
        return (mask_arrays[0] if mask_arrays else None), masked_sequences

    def _compute_batched_masks(self, drafts: dict[Sequence, list[int]], step: SchedulerOutput) -> np.ndarray | None:
        items = [(sequence.matcher, draft) for sequence, draft in drafts.items() if sequence.matcher]
        time_budget_s = _get_batch_time_budget(sum(1 + len(draft) for draft in drafts.values()))
        future = self._batch_executor.submit(self._compute_timed_masks, items, time.perf_counter)
        if not wait([future], time_budget_s + BATCH_TIMEOUT_S).done:
            self._abandon_batched_call(list(drafts), step)
            return None
        result = future.result()
        self._batch_overrun_s = max(0.0, self._batch_overrun_s + result.elapsed_s - time_budget_s)
        if self._batch_overrun_s > MAX_BATCH_OVERRUN_S:
            self._batch_overrun_s = 0.0
            for sequence in drafts:
                self._isolated[sequence] = _IsolationState()
                self._block_until_next_mask(sequence)
        return result.masks

    def _abandon_batched_call(self, sequences: list[Sequence], step: SchedulerOutput) -> None:
        """The call cannot be interrupted and keeps its threads and matchers, so replace all of them."""
        assert self._grammar_backend
        self._batch_executor.shutdown(wait=False, cancel_futures=True)
        self._batch_executor = ThreadPoolExecutor(1, "batched-masks")
        self._grammar_backend.replace_executor()
        step.discarded_sequences.update(sequences)
        for sequence in sequences:
            output_token_ids = self._scheduler.table.get_token_ids(sequence)[sequence.num_prompt_tokens :].tolist()
            # The last position must be sampled again, and a recurrent state cannot be rolled back to it.
            self._scheduler.preempt_sequence(sequence)
            sequence.matcher = None
            self._isolated[sequence] = _IsolationState()
            self.add_sequence(sequence, output_token_ids)

    def _pop_isolated_mask(self, sequence: Sequence) -> np.ndarray:
        state = self._isolated[sequence]
        mask = state.mask
        assert mask is not None
        state.mask = None
        if state.is_slow:
            self._block_until_next_mask(sequence)
        else:
            del self._isolated[sequence]
        return mask

    def _block_until_next_mask(self, sequence: Sequence) -> None:
        self._scheduler.block_sequence(sequence)
        self._awaiting_token.append(sequence)

    def _install_matcher(self, sequence: Sequence, matcher: GrammarMatcher) -> None:
        sequence.matcher = matcher
        if sequence in self._isolated:
            self._submit_mask(sequence)
        else:
            self._scheduler.unblock_sequence(sequence)

    def _install_mask(self, sequence: Sequence, result: _TimedMasks) -> None:
        assert self._grammar_backend
        table = self._scheduler.table
        # The mask is slow if the batched call would exceed its time budget with all masks as slow as this one.
        num_masks = max(1, len(self._isolated), int(np.count_nonzero(table.is_running & table.has_grammar)))
        batch_time_s = result.elapsed_s * max(1, num_masks / self._grammar_backend.num_threads)
        state = self._isolated[sequence]
        state.is_slow = batch_time_s > _get_batch_time_budget(num_masks)
        state.mask = result.masks
        self._scheduler.unblock_sequence(sequence)

    def _submit_mask(self, sequence: Sequence) -> None:
        """Each request has its own thread. Masks that are known to be slow run at a lower priority than the model."""
        state = self._isolated[sequence]
        executor_key = (sequence.request_id, state.is_slow)
        executor = self._mask_executors.get(executor_key)
        if executor is None:
            executor = ThreadPoolExecutor(1, "isolated-masks", _lower_thread_priority if state.is_slow else None)
            self._mask_executors[executor_key] = executor
        state.executor = executor
        if state.deferred_token_id is not None:
            assert sequence.matcher
            future = executor.submit(sequence.matcher.accept_token, state.deferred_token_id, release_gil=True)
            self._watch_task(sequence, _Task.ACCEPT_TOKEN, future)
            state.deferred_token_id = None
        self._watch_task(sequence, _Task.COMPUTE_MASK, executor.submit(self._compute_isolated_mask, sequence))

    def _watch_task(self, sequence: Sequence, task: _Task, future: Future) -> None:
        future.add_done_callback(lambda _: self._completed_tasks.put((sequence, task, future)))

    # The remaining methods run on background threads.

    def _build_matcher(self, sequence: Sequence, output_token_ids: list[int]) -> GrammarMatcher | None:
        assert self._grammar_backend and sequence.grammar
        if sequence.is_finished:
            return None
        matcher = self._grammar_backend.create_matcher(sequence.grammar, sequence.sampling_params.stop_token_ids)
        is_slow = False  # reacquiring the GIL after each token would delay the replay of an ordinary grammar
        for token_id in output_token_ids:
            if sequence.is_finished:
                return None
            start_time = time.thread_time()
            matcher.accept_token(token_id, release_gil=is_slow)
            is_slow = is_slow or time.thread_time() - start_time > BATCH_BASE_TIME_S
        return matcher

    def _compute_isolated_mask(self, sequence: Sequence) -> _TimedMasks | None:
        assert sequence.matcher
        if sequence.is_finished:
            return None
        # llguidance computes a single mask on the calling thread, with the GIL released.
        result = self._compute_timed_masks([(sequence.matcher, [])], time.thread_time)
        if result.elapsed_s > MAX_MASK_CPU_TIME_S:
            raise RequestError(
                f"The grammar is too complex: computing the allowed tokens for one position took "
                f"{result.elapsed_s:.2f} s of CPU time, and the limit is {MAX_MASK_CPU_TIME_S:g} s. "
                "Ambiguous rules, such as `text ::= text text`, are the usual cause.",
                code="grammar_too_complex",
            )
        return result

    def _compute_timed_masks(
        self, items: list[tuple[GrammarMatcher, list[int]]], clock: Callable[[], float]
    ) -> _TimedMasks:
        assert self._grammar_backend
        start_time = clock()
        masks = self._grammar_backend.fill_bitmasks(items)
        return _TimedMasks(masks, clock() - start_time)


def _get_batch_time_budget(num_masks: int) -> float:
    return BATCH_BASE_TIME_S + num_masks * BATCH_TIME_PER_MASK_S


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # on other systems, niceness applies to the whole process
        thread_id = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, thread_id) + SLOW_MASK_NICENESS)
