"""The accumulated output of one engine request, and the streams that subscribe to it."""

import asyncio
from collections.abc import Callable

from actors.errors import RequestError
from actors.protocol.request import EngineRequest, SequenceOutput
from serve_app.engine_client import copy_output, extend_output

MAX_LOGPROBS = 2**22  # per request, including top logprobs; all are buffered until the request ends
CLIENT_CLOSED_REQUEST = 499  # nginx's status code


class Generation:
    """Merges the sources of a request's output into one stream.

    A source is an engine replica, its successor after a failover, another ingress replica or the response cache.
    """

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.outputs: dict[int, SequenceOutput] = {}  # accumulated, by choice index
        self.unfinished_indices = set(range(len(request.sequences)))
        self.error: RequestError | None = None
        self.cache_status = "bypass"
        # Resolved when all choices have finished, or when the request has failed or been aborted.
        self.completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Forwards the arguments of `stop_choice` to the current source.
        self.on_stop: Callable[[int, int], None] | None = None
        self.first_output_time: float | None = None
        self.subscribers: list[OutputSubscriber] = []
        self._num_logprobs = 0

    @property
    def is_finished(self) -> bool:
        """Whether every choice has a finish reason. False after a failure."""
        return not self.unfinished_indices

    @property
    def num_tokens(self) -> int:
        return sum(len(output.token_ids) for output in self.outputs.values())

    def append_output(self, delta: SequenceOutput) -> bool:
        """Append `delta` to its choice and notify the subscribers.

        Return False and append nothing if earlier tokens are missing, as a connection reset drops queued messages.
        """
        if delta.index not in self.unfinished_indices or self.error:
            return True
        accumulated = self.outputs.get(delta.index)
        expected_offset = len(accumulated.token_ids) if accumulated else 0
        if delta.token_offset != expected_offset:
            return False
        if delta.logprobs:
            self._num_logprobs += len(delta.logprobs) * (1 + len(delta.logprobs[0].top_token_ids))
            if self._num_logprobs > MAX_LOGPROBS:
                message = f"The response exceeds the limit of {MAX_LOGPROBS} logprobs. Lower logprobs, max_tokens or n."
                self.fail(RequestError(message, param="logprobs"))
                return True
        if accumulated is None:
            if self.first_output_time is None:
                self.first_output_time = asyncio.get_running_loop().time()
            self.outputs[delta.index] = copy_output(delta)
        else:
            extend_output(accumulated, delta)
        if delta.finish_reason:
            self._mark_finished(delta.index)
        for subscriber in self.subscribers:
            subscriber.unread_outputs.append(delta)
            subscriber.notify()
        return True

    def stop_choice(self, index: int, num_tokens: int) -> None:
        """Finish choice `index` and truncate it to `num_tokens`, so that the response cache stores no later token."""
        accumulated = self.outputs.get(index)
        if index not in self.unfinished_indices or accumulated is None:
            return
        accumulated.finish_reason = "stop"
        del accumulated.token_ids[num_tokens:]
        if accumulated.logprobs:
            del accumulated.logprobs[num_tokens:]
        self._mark_finished(index)
        if self.on_stop:
            self.on_stop(index, num_tokens)

    def fail(self, error: RequestError) -> None:
        if self.completion.done():
            return
        self.error = error
        self.completion.set_result(None)
        for subscriber in self.subscribers:
            subscriber.notify()

    def _mark_finished(self, index: int) -> None:
        self.unfinished_indices.remove(index)
        if not self.unfinished_indices and not self.completion.done():
            self.completion.set_result(None)


class OutputSubscriber:
    """One client's `OutputStream` over a generation. Closing the last subscriber aborts the generation."""

    def __init__(self, generation: Generation, is_coalesced: bool = False) -> None:
        self.unread_outputs = [copy_output(output) for output in generation.outputs.values()]
        self._generation = generation
        self._is_coalesced = is_coalesced  # whether another request started `generation`
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        generation.subscribers.append(self)

    @property
    def cache_status(self) -> str:
        return "hit" if self._is_coalesced else self._generation.cache_status

    async def read(self) -> list[SequenceOutput]:
        while not self.unread_outputs:
            if error := self._generation.error:
                raise error.with_traceback(None)
            self._waiter = self._loop.create_future()
            await self._waiter
        outputs = self.unread_outputs
        self.unread_outputs = []
        return outputs

    def notify(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def stop(self, index: int, num_tokens: int) -> None:
        self._generation.stop_choice(index, num_tokens)

    def close(self) -> None:
        subscribers = self._generation.subscribers
        if self in subscribers:
            subscribers.remove(self)
        if not subscribers:
            self._generation.fail(RequestError("The client disconnected.", CLIENT_CLOSED_REQUEST))
