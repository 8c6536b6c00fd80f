"""Appends a step's sampled tokens to their sequences, checks the stop conditions, and collects the outputs."""

from typing import Literal

import numpy as np

from actors.engine.batch_builder import SchedulerOutput
from actors.engine.scheduler import Scheduler
from actors.engine.sequence import Sequence
from actors.engine.structured_output import StructuredOutputManager
from actors.errors import RequestError
from actors.protocol.engine import EngineOutputs
from actors.protocol.request import SequenceOutput, TokenLogprob
from actors.protocol.runner import LogprobArrays, SamplerOutput


class OutputProcessor:
    """Tracks each request from its arrival until all of its sequences have finished."""

    def __init__(self, scheduler: Scheduler, structured_output: StructuredOutputManager) -> None:
        self.requests: dict[int, dict[int, Sequence]] = {}  # the unfinished sequences, by request id and index
        self._scheduler = scheduler
        self._table = scheduler.table
        self._structured_output = structured_output
        self._outputs = EngineOutputs()
        self._finished_request_ids: list[int] = []
        self._deferred_outputs: dict[Sequence, SequenceOutput] = {}  # until the matcher has accepted their token

    def pop_outputs(self) -> tuple[EngineOutputs, list[int]]:
        """Return the outputs and errors since the last call, and the ids of the requests that have ended in any way."""
        results = (self._outputs, self._finished_request_ids)
        self._outputs = EngineOutputs()
        self._finished_request_ids = []
        return results

    def finish_sequence(self, sequence: Sequence) -> None:
        self._scheduler.finish_sequence(sequence)
        self._structured_output.remove_sequence(sequence)
        self._deferred_outputs.pop(sequence, None)
        sequences = self.requests[sequence.request_id]
        del sequences[sequence.index]
        if not sequences:
            del self.requests[sequence.request_id]
            self._finished_request_ids.append(sequence.request_id)

    def finish_at_max_length(self, sequence: Sequence) -> None:
        """Finish a resumed `sequence` that has no room for another token."""
        num_output_tokens = sequence.num_initial_tokens - sequence.num_prompt_tokens
        output = SequenceOutput(sequence.index, [], finish_reason="length", token_offset=num_output_tokens)
        self._outputs.outputs.append((sequence.request_id, output))
        self.finish_sequence(sequence)

    def abort_request(self, request_id: int) -> None:
        for sequence in list(self.requests.get(request_id, {}).values()):
            self.finish_sequence(sequence)

    def fail_request(self, request_id: int, error: RequestError) -> None:
        self._outputs.failures.append((request_id, error))
        self.abort_request(request_id)

    def process_step(
        self,
        step: SchedulerOutput,
        sampler_output: SamplerOutput,
        accepted_counts: np.ndarray,
        allow_jump_forward: bool,
    ) -> None:
        """`accepted_counts` has the number of accepted draft tokens of each of `step.sampled_sequences`."""
        self._record_prompt_logprobs(step, sampler_output)
        if step.has_draft_tokens:
            self._roll_back_drafts(step, accepted_counts)
        logprobs_by_sequence = _split_logprobs(step, sampler_output)
        sampled_token_ids = sampler_output.token_ids.tolist()
        starts = (step.sample_ends - step.sample_counts).tolist()
        for sequence, start, num_accepted_tokens in zip(
            step.sampled_sequences, starts, accepted_counts.tolist(), strict=True
        ):
            if sequence.is_finished or sequence in step.discarded_sequences:
                continue
            token_ids = sampled_token_ids[start : start + num_accepted_tokens + 1]
            try:
                self._process_tokens(sequence, token_ids, logprobs_by_sequence.get(sequence), allow_jump_forward)
            except RequestError as error:
                self.fail_request(sequence.request_id, error)
        self._scheduler.stats.num_sequence_steps += len(step.sampled_sequences) - len(step.discarded_sequences)

    def emit_deferred_output(self, sequence: Sequence) -> None:
        """Emit the token that a background thread has accepted for `sequence`."""
        assert sequence.matcher
        output = self._deferred_outputs.pop(sequence)
        if sequence.matcher.is_finished:
            output.finish_reason = "stop"
        self._emit_output(sequence, output)

    def _record_prompt_logprobs(self, step: SchedulerOutput, sampler_output: SamplerOutput) -> None:
        start = 0
        for sequence, count in step.prompt_logprob_counts.items():
            assert sampler_output.prompt_logprobs and sequence.prompt_logprobs is not None
            num_top_logprobs = sequence.sampling_params.prompt_logprobs or 0
            sequence.prompt_logprobs += _slice_logprobs(sampler_output.prompt_logprobs, start, count, num_top_logprobs)
            start += count

    def _roll_back_drafts(self, step: SchedulerOutput, accepted_counts: np.ndarray) -> None:
        """Subtract the rejected tokens from the lengths that were planned, also for any step launched since."""
        # The row of a finished sequence may already belong to another.
        is_unfinished = np.array([not sequence.is_finished for sequence in step.sampled_sequences])
        draft_counts = step.sample_counts[is_unfinished] - 1
        accepted_counts = accepted_counts[is_unfinished]
        self._table.num_computed_tokens[step.sampled_rows[is_unfinished]] -= draft_counts - accepted_counts
        stats = self._scheduler.stats
        stats.num_draft_tokens += sum(draft_counts.tolist())
        stats.num_accepted_tokens += sum(accepted_counts.tolist())

    def _process_tokens(
        self, sequence: Sequence, token_ids: list[int], logprobs: list[TokenLogprob] | None, allow_jump_forward: bool
    ) -> None:
        stats = self._scheduler.stats
        num_output_tokens = self._table.num_tokens.item(sequence.row) - sequence.num_prompt_tokens
        output = SequenceOutput(sequence.index, [], token_offset=num_output_tokens)
        # A blocked sequence is isolated. Only in the step that isolates it can it have accepted draft tokens.
        is_deferred = sequence.is_blocked and len(token_ids) == 1
        output.finish_reason = self._append_tokens(sequence, token_ids, output, is_deferred)
        if logprobs is not None:
            output.logprobs = logprobs[: len(output.token_ids)]
        elif allow_jump_forward and sequence.matcher and not sequence.is_blocked and not output.finish_reason:
            num_sampled_tokens = len(output.token_ids)
            output.finish_reason = self._append_tokens(sequence, sequence.matcher.get_jump_forward_tokens(), output)
            stats.num_jump_forward_tokens += len(output.token_ids) - num_sampled_tokens
        if is_deferred and output.token_ids:
            self._deferred_outputs[sequence] = output
        else:
            self._emit_output(sequence, output)

    def _emit_output(self, sequence: Sequence, output: SequenceOutput) -> None:
        if not sequence.has_output:
            sequence.has_output = True
            output.num_cached_tokens = sequence.num_cached_tokens
            output.prompt_logprobs = sequence.prompt_logprobs
            output.prefill_time_s = sequence.measure_prefill_time_s()
        self._outputs.outputs.append((sequence.request_id, output))
        self._scheduler.stats.num_generated_tokens += len(output.token_ids)
        if output.finish_reason:
            self.finish_sequence(sequence)

    def _append_tokens(
        self, sequence: Sequence, token_ids: list[int], output: SequenceOutput, is_deferred: bool = False
    ) -> Literal["stop", "length"] | None:
        """Append `token_ids` to `sequence` and `output` until one finishes the sequence. Return the finish reason."""
        table = self._table
        row = sequence.row
        matcher = sequence.matcher
        length = table.num_tokens.item(row)
        finish_reason: Literal["stop"] | None = None
        for token_id in token_ids[: sequence.max_length - length]:
            table.token_ids[row, length] = token_id
            length += 1
            output.token_ids.append(token_id)
            if is_deferred:
                self._structured_output.defer_token(sequence, token_id)
            elif matcher:
                matcher.accept_token(token_id)
                if matcher.is_finished:
                    finish_reason = "stop"
                    break
            elif token_id in sequence.stop_token_ids:
                finish_reason = "stop"
                break
            if sequence.logits_processor:
                sequence.logits_processor.append_token(token_id)
        table.num_tokens[row] = length
        return finish_reason or ("length" if length == sequence.max_length else None)


def _split_logprobs(step: SchedulerOutput, sampler_output: SamplerOutput) -> dict[Sequence, list[TokenLogprob]]:
    if sampler_output.logprobs is None:
        return {}
    logprobs_by_sequence = {}
    start = 0
    for sequence, count in zip(step.sampled_sequences, step.sample_counts.tolist(), strict=True):
        num_top_logprobs = sequence.sampling_params.logprobs
        if num_top_logprobs is not None:
            logprobs_by_sequence[sequence] = _slice_logprobs(sampler_output.logprobs, start, count, num_top_logprobs)
            start += count
    return logprobs_by_sequence


def _slice_logprobs(logprobs: LogprobArrays, start: int, count: int, num_top_logprobs: int) -> list[TokenLogprob]:
    rows = slice(start, start + count)
    top_token_ids = logprobs.top_token_ids[rows, :num_top_logprobs].tolist()
    top_logprobs = logprobs.top_logprobs[rows, :num_top_logprobs].tolist()
    return list(map(TokenLogprob, logprobs.token_logprobs[rows].tolist(), top_token_ids, top_logprobs))
