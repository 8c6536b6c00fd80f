"""Serves each request from an identical in-flight request, the response cache or an engine, in that order."""

import asyncio
import contextvars
from hashlib import sha256
from http import HTTPStatus
from typing import Protocol

from msgspec import msgpack

from actors.common.ipc import SocketEndpoint
from actors.common.logging import logger
from actors.errors import RequestError, make_unavailable_error
from actors.metrics.definitions import IngressMetrics
from actors.protocol.request import EngineRequest, SequenceOutput
from serve_app.dispatch.coalescing import RequestCoalescer
from serve_app.dispatch.failover import FailoverRunner
from serve_app.dispatch.generation import CLIENT_CLOSED_REQUEST, Generation, OutputSubscriber
from serve_app.engine_client import CachePolicy, StopConfig

_decode_cached_outputs = msgpack.Decoder(list[SequenceOutput]).decode


class CacheUnavailableError(Exception):
    """The response cache is disconnected or has timed out."""


class CacheClient(Protocol):
    async def look_up_entry(self, cache_key: bytes) -> bytes | SocketEndpoint | None:
        """Return the cached outputs, or the endpoint of the ingress replica that is generating them.

        None is a miss, which makes the caller the owner of `cache_key` until it calls `complete_entry`.
        """

    async def complete_entry(self, cache_key: bytes, encoded_outputs: bytes | None) -> None:
        """Release the ownership of `cache_key`, and store `encoded_outputs` unless it is None."""


def compute_cache_key(request: EngineRequest, fingerprint: str, stop_config: StopConfig | None) -> bytes:
    """Hash `request.sequences` in full, so that no field that affects the engine's output can be omitted."""
    image_digests = [image.digest for image in request.images]
    return sha256(msgpack.encode((request.sequences, image_digests, request.salt, fingerprint, stop_config))).digest()


class Dispatcher:
    """Dispatches the requests of one model. `cache` is None if the response cache is disabled."""

    def __init__(
        self, failover: FailoverRunner, coalescer: RequestCoalescer, cache: CacheClient | None, metrics: IngressMetrics
    ) -> None:
        self._failover = failover
        self._coalescer = coalescer
        self._cache = cache
        self._metrics = metrics
        self._generations_by_task: dict[asyncio.Task[None], Generation] = {}

    def submit_request(self, request: EngineRequest, cache_policy: CachePolicy, fingerprint: str) -> OutputSubscriber:
        cache_key = None
        if self._cache and (cache_policy.read or cache_policy.write):
            cache_key = compute_cache_key(request, fingerprint, cache_policy.stop_config)
        if cache_key and cache_policy.read:
            subscriber = self._coalescer.subscribe_local(cache_key)
            if subscriber:
                self._metrics.response_cache_counters["hit"].inc()
                return subscriber
        generation = Generation(request)
        if cache_key and cache_policy.write:
            self._coalescer.register_generation(cache_key, generation)
        # Use an empty context: Serve cancels the calls made in a request's context when that request is cancelled,
        # but other subscribers may still need this generation.
        task = asyncio.create_task(
            self._run_generation(generation, cache_policy, cache_key, fingerprint), context=contextvars.Context()
        )
        self._generations_by_task[task] = generation
        task.add_done_callback(self._generations_by_task.pop)
        return OutputSubscriber(generation)

    def fail_all_requests(self, message: str) -> None:
        for generation in self._generations_by_task.values():
            generation.fail(make_unavailable_error(message))

    async def _run_generation(
        self, generation: Generation, cache_policy: CachePolicy, cache_key: bytes | None, fingerprint: str
    ) -> None:
        start_time = asyncio.get_running_loop().time()
        try:
            if cache_key and cache_policy.read:
                await self._read_from_cache(generation, cache_key)
            self._metrics.response_cache_counters[generation.cache_status].inc()
            if generation.completion.done():
                return
            generation.completion.add_done_callback(lambda _: self._record_metrics(generation, start_time))
            failover_task = asyncio.ensure_future(self._failover.run_generation(generation, fingerprint))
            # Write to the cache as soon as the outputs are complete, which can be before the engine call returns.
            futures: list[asyncio.Future] = [failover_task, generation.completion]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if cache_key:
                await self._complete_cache_entry(generation, cache_key, cache_policy)
            await failover_task
        except Exception:
            logger.exception("Request %s failed", generation.request.request_id)
            message = "The server failed while running this request."
            generation.fail(RequestError(message, HTTPStatus.INTERNAL_SERVER_ERROR.value))
        finally:
            if cache_key:
                self._coalescer.remove_generation(cache_key, generation)

    async def _read_from_cache(self, generation: Generation, cache_key: bytes) -> None:
        """Append the cached outputs to `generation`, or those of the ingress replica that owns `cache_key`."""
        assert self._cache
        try:
            entry = await self._cache.look_up_entry(cache_key)
        except CacheUnavailableError:
            return
        generation.cache_status = "hit"  # set first, as subscribers read it with their first output
        if isinstance(entry, bytes):
            for output in _decode_cached_outputs(entry):
                generation.append_output(output)
        elif entry is not None:
            await self._coalescer.subscribe_remote(generation, cache_key, leader=entry)
        if not generation.outputs:
            generation.cache_status = "miss"

    async def _complete_cache_entry(self, generation: Generation, cache_key: bytes, cache_policy: CachePolicy) -> None:
        assert self._cache
        encoded_outputs = None
        if cache_policy.write and generation.is_finished:
            encoded_outputs = msgpack.encode(list(generation.outputs.values()))
        await self._cache.complete_entry(cache_key, encoded_outputs)

    def _record_metrics(self, generation: Generation, start_time: float) -> None:
        """Record the finish reasons, TTFT, end-to-end latency and TPOT of a completed generation."""
        metrics = self._metrics
        end_time = asyncio.get_running_loop().time()
        was_aborted = generation.error is not None and generation.error.status == CLIENT_CLOSED_REQUEST
        metrics.finish_reason_counters["abort" if was_aborted else "error"].inc(len(generation.unfinished_indices))
        for output in generation.outputs.values():
            if output.finish_reason:
                metrics.finish_reason_counters[output.finish_reason].inc()
        if generation.first_output_time is None:
            return
        metrics.time_to_first_token.observe(generation.first_output_time - start_time)
        if not generation.is_finished:
            return
        metrics.e2e_latency.observe(end_time - start_time)
        tokens_per_choice = generation.num_tokens / len(generation.request.sequences)
        if tokens_per_choice > 1:
            metrics.time_per_output_token.observe((end_time - generation.first_output_time) / (tokens_per_choice - 1))
