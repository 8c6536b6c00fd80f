"""The `EngineClient` of an engine that runs in child processes."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import zmq
import zmq.asyncio
from msgspec import msgpack

from actors.common.ipc import bind_router_socket
from actors.errors import ModelLoadError, RequestError, make_unavailable_error
from actors.grammar.fork_client import CompilerService
from actors.protocol.engine import AbortRequest, EngineOutputs, FinishSequence, RequestAttempt
from actors.protocol.request import CompiledGrammar, EngineRequest, GrammarSpec, ModelInfo
from actors.settings import Settings
from actors.worker.worker import LOOPBACK_HOST
from serve_app.dispatch.generation import Generation, OutputSubscriber
from serve_app.engine_client import READY_STATUS, CachePolicy, ModelStatus
from serve_app.offline.rank_processes import RankProcesses

_HEALTH_CHECK_INTERVAL_S = 0.5


class LocalEngineClient:
    """It has no response cache and no queue limit. Requests make progress only inside `receive_outputs`."""

    def __init__(self, settings: Settings) -> None:
        """Start the ranks, without waiting for them. The caller must call `wait_until_loaded`, and `close`."""
        if len(settings.models) > 1 or settings.models[0].max_replicas > 1:
            raise ModelLoadError("only one replica of one model runs without a server; use Ray Data for more")
        self._ranks = RankProcesses(settings.models[0].tensor_parallel_size)
        try:
            from actors.checkpoint import pin_revision  # the ranks import torch meanwhile

            self.model_settings = pin_revision(settings.models[0])
        except BaseException:
            self._ranks.kill()
            raise
        self.settings = settings.model_copy(update={"models": [self.model_settings]})
        # A second batch waits in the engine, so that a finished sequence is replaced in the next step.
        self.max_concurrency = 2 * self.model_settings.max_num_seqs
        self.error: RequestError | None = None  # set once the engine has failed
        self._generations: dict[int, Generation] = {}  # by attempt id
        self._attempt_ids = itertools.count()
        self._unresponsive_s = 0.0
        self._compiler = CompilerService(self.settings)
        self._context = zmq.asyncio.Context()
        self._socket, self._endpoint = bind_router_socket(self._context, LOOPBACK_HOST)

    def wait_until_loaded[Result](self, concurrent_task: Callable[[], Result]) -> Result:
        """Call `concurrent_task` while the ranks load, and return its result."""
        with ThreadPoolExecutor(1) as executor:
            try:
                model_info = executor.submit(self._ranks.load_model, self.model_settings, self._endpoint)
                result = concurrent_task()
                self.model_info = model_info.result()
            except BaseException:
                self._ranks.kill()  # ends the executor's thread
                raise
        blocking_socket: zmq.Socket = zmq.Socket.shadow(self._socket.underlying)
        while not blocking_socket.poll(int(_HEALTH_CHECK_INTERVAL_S * 1000)):
            if cause := self._ranks.describe_exit():
                raise ModelLoadError(f"{cause} while starting the engine")
        # The step loop connects twice: once for requests and heartbeats, and later for outputs.
        self._control_identity, _ = blocking_socket.recv_multipart()
        return result

    def close(self) -> None:
        self._ranks.kill()
        self._compiler.close()
        self._socket.close()
        self._context.term()

    @asynccontextmanager
    async def receive_outputs(self) -> AsyncIterator[None]:
        """Deliver the engine's outputs for the duration of the context, and abort the remaining requests at its end."""
        tasks = [asyncio.create_task(self._run_receive_loop()), asyncio.create_task(self._run_health_checks())]
        try:
            yield
        finally:
            for attempt_id in list(self._generations):
                self._end_attempt(attempt_id)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def get_status(self) -> ModelStatus:
        return READY_STATUS

    async def get_model_info(self) -> ModelInfo:
        return self.model_info

    async def compile_grammar(self, spec: GrammarSpec, tenant: str) -> CompiledGrammar:
        return await self._compiler.compile(self.model_settings.name, spec, tenant)

    async def submit_request(self, request: EngineRequest, cache_policy: CachePolicy) -> OutputSubscriber:
        if self.error:
            raise self.error.with_traceback(None)
        attempt_id = next(self._attempt_ids)
        generation = Generation(request)
        generation.on_stop = lambda index, _: self._send_message(FinishSequence(attempt_id, index))
        generation.completion.add_done_callback(lambda _: self._end_attempt(attempt_id))
        self._generations[attempt_id] = generation
        self._send_message(RequestAttempt(attempt_id, request, self._endpoint, self.model_info.fingerprint))
        return OutputSubscriber(generation)

    def get_generation(self, request_id: str) -> Generation:
        """Return the raw outputs of a request that has just been submitted. They grow as it runs."""
        generations = reversed(self._generations.values())
        return next(generation for generation in generations if generation.request.request_id == request_id)

    def _end_attempt(self, attempt_id: int) -> None:
        generation = self._generations.pop(attempt_id, None)
        if generation and not generation.is_finished:
            self._send_message(AbortRequest(attempt_id))

    def _send_message(self, message: RequestAttempt | AbortRequest | FinishSequence) -> None:
        self._socket.send_multipart([self._control_identity, msgpack.encode(message)])  # never blocks

    async def _run_receive_loop(self) -> None:
        decode = msgpack.Decoder(EngineOutputs).decode
        while True:
            identity, payload = await self._socket.recv_multipart()
            self._unresponsive_s = 0.0
            if identity == self._control_identity:
                continue
            message = decode(payload)
            for attempt_id, output in message.outputs:
                if generation := self._generations.get(attempt_id):
                    generation.append_output(output)
            for attempt_id, error in message.failures:
                if generation := self._generations.get(attempt_id):
                    generation.fail(error)

    async def _run_health_checks(self) -> None:
        """Intervals are counted instead of read from a clock, which would include the time of a suspended job."""
        timeout_s = self.model_settings.step_timeout_s
        while not (cause := self._ranks.describe_exit()):
            if self._unresponsive_s > timeout_s:
                cause = f"its step loop has made no progress in step_timeout_s={timeout_s:g}"
                break
            await asyncio.sleep(_HEALTH_CHECK_INTERVAL_S)
            self._unresponsive_s += _HEALTH_CHECK_INTERVAL_S
        self.error = self.error or make_unavailable_error(f"The engine has failed: {cause}.")
        self._ranks.kill()
        for generation in self._generations.values():
            generation.fail(self.error)
