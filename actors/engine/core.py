"""The engine core: adds requests, executes one step at a time, and returns outputs, without Ray, sockets or torch."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from actors.engine.batch_builder import SchedulerOutput
from actors.engine.lora_manager import LoRAManager
from actors.engine.multimodal.image_scheduler import ImageScheduler
from actors.engine.output_processor import OutputProcessor
from actors.engine.sampling_metadata import build_sampling_metadata
from actors.engine.scheduler import Scheduler
from actors.engine.sequence import Sequence
from actors.engine.spec_decode.verification import correct_launched_step, verify_drafts
from actors.engine.structured_output import StructuredOutputManager
from actors.errors import RequestError, make_context_exceeded_error
from actors.grammar.matcher import GrammarBackend
from actors.protocol.engine import EngineOutputs, IterationStats, SchedulerStats
from actors.protocol.request import EngineRequest
from actors.protocol.runner import NO_LORA_SLOT, ModelRunner, SamplerOutput
from actors.settings import ModelSettings


class _InFlightStep(NamedTuple):
    scheduler_output: SchedulerOutput
    wait_for_samples: Callable[[], SamplerOutput]


class EngineCore:
    def __init__(
        self,
        runner: ModelRunner,
        settings: ModelSettings,
        grammar_backend: GrammarBackend | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`clock` times the steps, for the draft budget."""
        self.scheduler = Scheduler(
            runner.capacity, settings.max_num_seqs, settings.enable_prefix_caching, settings.speculation
        )
        self._runner = runner
        self._table = self.scheduler.table
        if runner.image_encoder:
            self.scheduler.images = ImageScheduler(self._table, runner.image_encoder)
        self._structured_output = StructuredOutputManager(self.scheduler, grammar_backend)
        self._output_processor = OutputProcessor(self.scheduler, self._structured_output)
        self._lora_manager = LoRAManager(runner, settings, self._output_processor.fail_request, self._suspend_request)
        self._in_flight: _InFlightStep | None = None
        self._clock = clock
        self._last_output_time = clock()

    def has_unfinished_requests(self) -> bool:
        return bool(self._output_processor.requests)

    def add_request(self, request_id: int, request: EngineRequest) -> None:
        max_model_len = self._runner.capacity.max_model_len
        sequences = [Sequence(request_id, request, index, max_model_len) for index in range(len(request.sequences))]
        self._output_processor.requests[request_id] = dict(enumerate(sequences))
        if error := _check_context_length(request, max_model_len) or self._attach_images(request, sequences):
            self._output_processor.fail_request(request_id, error)
            return
        if request.adapter:
            self._lora_manager.add_request(
                request_id, request.tenant, request.adapter, partial(self._start_request, request_id, request)
            )
        else:
            self._start_request(request_id, request, NO_LORA_SLOT)

    def _start_request(self, request_id: int, request: EngineRequest, lora_slot: int) -> None:
        """Queue the sequences that are still unfinished."""
        for sequence in list(self._output_processor.requests.get(request_id, {}).values()):
            sequence_request = request.sequences[sequence.index]
            sequence.lora_slot = lora_slot
            if sequence.is_suspended:
                self.scheduler.resume_sequence(sequence)
            elif sequence_request.resumed_token_ids and sequence.num_initial_tokens >= sequence.max_length:
                self._output_processor.finish_at_max_length(sequence)
            elif sequence_request.grammar:
                self._structured_output.add_sequence(sequence, sequence_request.resumed_token_ids)
            else:
                self.scheduler.add_sequence(sequence)

    def _suspend_request(self, request_id: int) -> None:
        self._update_from_output(launched_step=None)  # the in-flight step needs the request's rows and its LoRA slot
        for sequence in self._output_processor.requests.get(request_id, {}).values():
            self.scheduler.suspend_sequence(sequence)

    def finish_sequence(self, request_id: int, index: int) -> None:
        if sequence := self._output_processor.requests.get(request_id, {}).get(index):
            self._output_processor.finish_sequence(sequence)

    def abort_request(self, request_id: int) -> None:
        self._output_processor.abort_request(request_id)

    def step(self) -> bool:
        """Schedule and launch one forward pass. Return False if there was nothing to do."""
        self._lora_manager.update_slots()
        for sequence, error in self._structured_output.iter_completed_tasks():
            if error:
                self._output_processor.fail_request(sequence.request_id, error)
            else:
                self._output_processor.emit_deferred_output(sequence)
        has_encoded = self._run_encoder()
        step = self.scheduler.schedule(self._in_flight.scheduler_output if self._in_flight else None)
        if step is None:
            return self._update_from_output(launched_step=None) or has_encoded
        self._runner.forward(step.batch)
        self._update_from_output(launched_step=step)
        sampling_metadata = build_sampling_metadata(
            step, self._table, self._structured_output, self._runner.capacity.vocab_size
        )
        self._in_flight = _InFlightStep(step, self._runner.sample(sampling_metadata))
        if step.discarded_sequences or not self._runner.capacity.supports_overlap:
            self._update_from_output(launched_step=None)
        return True

    def abort_step(self, error: RequestError) -> None:
        """Recover after `step` has raised: fail the running requests, and reset the prefix cache.

        The prefix cache lists blocks that the failed step should have written.
        """
        self._in_flight = None
        running_rows = self._table.get_running_rows().tolist()
        for request_id in {self._table.sequences[row].request_id for row in running_rows}:
            self._output_processor.fail_request(request_id, error)
        self.scheduler.kv_cache.reset_prefix_cache()
        self._structured_output.submit_isolated_masks()

    def pop_outputs(self) -> tuple[EngineOutputs, list[int]]:
        """Return the outputs and errors since the last call, and the ids of the requests that have ended in any way."""
        outputs, finished_request_ids = self._output_processor.pop_outputs()
        for request_id in finished_request_ids:
            self._lora_manager.remove_request(request_id)
        return outputs, finished_request_ids

    def pop_iteration_stats(self) -> IterationStats:
        stats = self.scheduler.stats
        self.scheduler.stats = IterationStats()
        return stats

    def get_scheduler_stats(self) -> SchedulerStats:
        num_running = self.scheduler.num_running
        num_sequences = sum(map(len, self._output_processor.requests.values()))
        return SchedulerStats(num_running, num_sequences - num_running, self.scheduler.kv_cache.get_usage())

    def _attach_images(self, request: EngineRequest, sequences: list[Sequence]) -> RequestError | None:
        if not request.images:
            return None
        if self.scheduler.images is None:
            return RequestError("The model is served as a text-only model and does not accept images.")
        try:
            self.scheduler.images.attach_images(sequences, request)
        except RequestError as error:
            return error
        return None

    def _run_encoder(self) -> bool:
        images = self.scheduler.images
        if images is None or not images.run_encoder():
            return False
        self._last_output_time = math.inf  # keeps this step's duration, which includes the encoder, out of the costs
        for request_id, error in images.get_failures().items():
            self._output_processor.fail_request(request_id, error)
        return True

    def _update_from_output(self, launched_step: SchedulerOutput | None) -> bool:
        """Wait for the in-flight step and append its sampled tokens. Return False if no step is in flight.

        `launched_step` is the next step, if it was planned without these tokens. It excludes jump-forward tokens.
        """
        if self._in_flight is None:
            return False
        step, wait_for_samples = self._in_flight
        self._in_flight = None
        output = wait_for_samples()
        output_time = self._clock()
        accepted_counts = verify_drafts(step, output)
        if launched_step:
            correct_launched_step(launched_step, step, output, accepted_counts, self._runner.capacity.max_num_samples)
        draft_scheduler = self.scheduler.draft_scheduler
        allow_jump_forward = launched_step is None and draft_scheduler is not None
        self._output_processor.process_step(step, output, accepted_counts, allow_jump_forward)
        self._structured_output.submit_isolated_masks()
        if draft_scheduler:
            draft_scheduler.update_from_output(step, output, accepted_counts, output_time - self._last_output_time)
        self._last_output_time = output_time
        return True


def _check_context_length(request: EngineRequest, max_model_len: int) -> RequestError | None:
    """Return an error if a prompt plus its `max_tokens` exceeds `max_model_len`.

    A resumed request was accepted by a replica whose `max_model_len` may be larger, so it is truncated instead.
    """
    is_resumed = any(sequence_request.resumed_token_ids for sequence_request in request.sequences)
    for sequence_request in request.sequences:
        max_tokens = sequence_request.sampling_params.max_tokens
        if max_tokens is None or (is_resumed and max_tokens > 0):
            max_tokens = 1
        if (
            not sequence_request.resumed_token_ids
            and len(sequence_request.prompt_token_ids) + max_tokens > max_model_len
        ):
            return make_context_exceeded_error(max_model_len, len(sequence_request.prompt_token_ids), max_tokens)
    return None
