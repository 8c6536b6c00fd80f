"""Reads a request's engine outputs and returns them as deltas, for streaming and non-streaming responses alike."""

import asyncio
import time
from itertools import batched
from operator import attrgetter

from actors.protocol.request import SequenceOutput
from serve_app.chat.events import Event, merge_events
from serve_app.engine_client import OutputStream, copy_output, extend_output
from serve_app.processing.input_processor import ProcessedRequest
from serve_app.processing.output_processor import ChoiceDelta, ChoiceOutputProcessor, TokenWithLogprob

# A cached response arrives as a single output, so it is split up.
_MAX_TOKENS_PER_DELTA = 64  # some clients fail on a very large event
_MAX_TOKENS_PER_BATCH = 512  # bounds the time between yields to the event loop


class ResponseStream:
    def __init__(self, request: ProcessedRequest, request_id: str, output_stream: OutputStream) -> None:
        self.request = request
        self.request_id = request_id
        self.created = int(time.time())
        num_choices = len(request.prompts) * request.n
        self.choices = [ChoiceOutputProcessor(request, index, output_stream) for index in range(num_choices)]
        self.num_unfinished_choices = num_choices
        self.num_prompt_tokens = sum(map(len, request.prompts))
        self._output_stream = output_stream
        self._pending_batches: list[list[SequenceOutput]] = []  # read but not yet processed, in reverse order

    async def read(self) -> list[ChoiceDelta]:
        """Wait for the next deltas. Call this only while `num_unfinished_choices` is positive."""
        if self._pending_batches:
            await asyncio.sleep(0)
            outputs = self._pending_batches.pop()
        else:
            outputs = await self._output_stream.read()
            if len(outputs) > 1 or len(outputs[0].token_ids) > _MAX_TOKENS_PER_DELTA:
                self._pending_batches = _coalesce_into_batches(outputs)[::-1]
                outputs = self._pending_batches.pop()
        deltas = []
        for output in outputs:
            choice = self.choices[output.index]
            if not choice.finish_reason:
                deltas.append(choice.process_output(output))
                if choice.finish_reason:
                    self.num_unfinished_choices -= 1
        return deltas

    async def read_all(self) -> list[ChoiceDelta]:
        """Wait until all choices finish, and return the full response as one delta per choice."""
        events: list[list[Event]] = [[] for _ in self.choices]
        logprobs: list[list[TokenWithLogprob]] = [[] for _ in self.choices]
        token_ids: dict[int, list[int]] = {}
        while self.num_unfinished_choices:
            for delta in await self.read():
                events[delta.index] += delta.events
                logprobs[delta.index] += delta.logprobs or ()
                if delta.token_ids is not None:
                    token_ids.setdefault(delta.index, []).extend(delta.token_ids)
        return [
            ChoiceDelta(index, merge_events(events[index]), logprobs[index], choice.finish_reason, token_ids.get(index))
            for index, choice in enumerate(self.choices)
        ]

    def close(self) -> None:
        """Abort all unfinished choices. The caller must call this exactly once."""
        self._output_stream.close()

    @property
    def cache_status(self) -> str:
        return self._output_stream.cache_status

    @property
    def num_output_tokens(self) -> int:
        return sum(map(attrgetter("num_output_tokens"), self.choices))

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(map(attrgetter("num_reasoning_tokens"), self.choices))

    @property
    def num_cached_tokens(self) -> int:
        """Each prompt counts the minimum over its `n` choices, as the others may have hit that choice's blocks."""
        counts = map(attrgetter("num_cached_tokens"), self.choices)
        return sum(map(min, batched(counts, self.request.n)))


def _coalesce_into_batches(outputs: list[SequenceOutput]) -> list[list[SequenceOutput]]:
    """Merge the outputs of each choice, which lowers the cost per token when there is a backlog, and batch them."""
    outputs_by_index: dict[int, SequenceOutput] = {}
    for output in outputs:
        accumulated = outputs_by_index.get(output.index)
        if accumulated is None:
            outputs_by_index[output.index] = copy_output(output)  # coalesced requests share `output`
        else:
            extend_output(accumulated, output)
    batches: list[list[SequenceOutput]] = []
    remaining_tokens = 0
    for accumulated in outputs_by_index.values():
        chunks = _split_output(accumulated) if len(accumulated.token_ids) > _MAX_TOKENS_PER_DELTA else (accumulated,)
        for chunk in chunks:
            if remaining_tokens <= 0:
                batches.append([])
                remaining_tokens = _MAX_TOKENS_PER_BATCH
            batches[-1].append(chunk)
            remaining_tokens -= len(chunk.token_ids)
    return batches


def _split_output(output: SequenceOutput) -> list[SequenceOutput]:
    chunks = []
    for start in range(0, len(output.token_ids), _MAX_TOKENS_PER_DELTA):
        end = start + _MAX_TOKENS_PER_DELTA
        logprobs = output.logprobs[start:end] if output.logprobs else None
        chunks.append(SequenceOutput(output.index, output.token_ids[start:end], logprobs=logprobs))
    chunks[0].num_cached_tokens = output.num_cached_tokens
    chunks[0].prompt_logprobs = output.prompt_logprobs
    chunks[-1].finish_reason = output.finish_reason
    return chunks
