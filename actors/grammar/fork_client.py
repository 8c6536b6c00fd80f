"""Runs each compilation in a separate process, so that a resource limit or a cancellation affects no other."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys

import msgspec

from actors.errors import RequestError
from actors.grammar.cache import GrammarCache, compute_cache_key
from actors.grammar.fair_lock import FairLock
from actors.grammar.fork_protocol import START_MARKER, CompileRequest, encode_request
from actors.protocol.request import CompiledGrammar, GrammarSpec
from actors.settings import GrammarSettings, ModelSettings, Settings

FORK_SERVER_MODULE = "actors.grammar.fork_server"
# The CPU timeouts of the tiers before the last, whose timeout is `compile_timeout_s`. Most schemas fit the first.
_FAST_TIER_TIMEOUTS_S = (0.1, 0.5)


class CompilerService:
    """One compiler actor's cache, and its fork server for each model."""

    def __init__(self, settings: Settings) -> None:
        self._cache = GrammarCache(settings.grammar.cache_bytes)
        self._clients = {model.name: _ForkServerClient(model, settings.grammar) for model in settings.models}

    async def compile(self, model_name: str, spec: GrammarSpec, tenant: str) -> CompiledGrammar:
        client = self._clients[model_name]
        key = compute_cache_key(model_name, spec)
        return await self._cache.get_or_compile(key, tenant, lambda: client.compile(spec, tenant))

    def close(self) -> None:
        for client in self._clients.values():
            client.close()


class _ForkServerClient:
    """Starts the fork server at the first compilation, and restarts it if it exits. It exits with this process."""

    def __init__(self, model: ModelSettings, settings: GrammarSettings) -> None:
        self._model = model
        self._settings = settings
        self._fork_server: subprocess.Popen[bytes] | None = None
        # A compilation that exceeds a tier's timeout restarts in the next tier, so slow ones never block fast ones.
        timeouts_s = [timeout_s for timeout_s in _FAST_TIER_TIMEOUTS_S if timeout_s < settings.compile_timeout_s]
        self._locks_by_timeout = {timeout_s: FairLock() for timeout_s in [*timeouts_s, settings.compile_timeout_s]}
        self._arrival_numbers = itertools.count()

    async def compile(self, spec: GrammarSpec, tenant: str) -> CompiledGrammar:
        arrival_number = next(self._arrival_numbers)
        for timeout_s, lock in self._locks_by_timeout.items():
            request = CompileRequest(spec, timeout_s)
            async with lock.acquire(tenant, arrival_number):
                # An empty response means that the fork server has exited, and the retry starts a new one.
                response = await self._send_request(request) or await self._send_request(request)
            if not response:
                message = f"The grammar compiler for model {self._model.name!r} cannot start."
                raise RequestError(message, status=503, retry_after=1)
            try:
                result = msgspec.msgpack.decode(response[len(START_MARKER) :], type=CompiledGrammar | str)
            except msgspec.DecodeError:  # the process exceeded a limit
                continue
            if isinstance(result, str):
                raise RequestError(result)
            return result
        raise RequestError(
            "The schema or grammar is too costly: compiling it exceeded "
            f"compile_timeout_s={self._settings.compile_timeout_s:g} or "
            f"compile_memory_bytes={self._settings.compile_memory_bytes}, or its rules nest too deeply."
        )

    async def _send_request(self, request: CompileRequest) -> bytearray:
        if self._fork_server is None or self._fork_server.poll() is not None:
            self._start_fork_server()
        loop = asyncio.get_running_loop()
        response = bytearray()
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket, contextlib.suppress(ConnectionError, BlockingIOError):
            socket.send_fds(self._control_socket, [b"."], [child_socket.fileno()])  # needs one byte of data
            child_socket.close()
            parent_socket.setblocking(False)
            await loop.sock_sendall(parent_socket, encode_request(request))
            while chunk := await loop.sock_recv(parent_socket, 2**16):
                response += chunk
        if not response:
            self.close()  # `poll` does not yet report a fork server that is exiting
        return response

    def close(self) -> None:
        if self._fork_server is not None:
            self._control_socket.close()
            self._fork_server.kill()
            self._fork_server.wait()

    def _start_fork_server(self) -> None:
        self.close()
        self._control_socket, child_socket = socket.socketpair()
        self._control_socket.setblocking(False)
        arguments = [self._model.model_dump_json(), str(self._settings.compile_memory_bytes)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # Ray extends `sys.path` at run time
        environment["OMP_NUM_THREADS"] = "1"  # otherwise importing NumPy starts threads, which make forking unsafe
        with child_socket:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-m", FORK_SERVER_MODULE, *arguments], stdin=child_socket.fileno(), env=environment
            )
