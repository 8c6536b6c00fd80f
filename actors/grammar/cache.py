"""Caches compiled grammars, and coalesces concurrent compilations of equal specs."""

import asyncio
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import msgspec

from actors.common.lru import LRUCache
from actors.errors import RequestError
from actors.protocol.request import CompiledGrammar, GrammarSpec

_ENTRY_OVERHEAD_BYTES = 512

_CompileFunction = Callable[[], Awaitable[CompiledGrammar]]
_CompileResult = CompiledGrammar | RequestError


def compute_cache_key(model_name: str, spec: GrammarSpec) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode((model_name, spec))).digest()


class GrammarCache:
    """Stores grammars and 400 errors up to `max_bytes`. A compilation is cancelled when its last waiter is.

    Compilations are coalesced only within a tenant, or one tenant would wait in another's queue.
    """

    def __init__(self, max_bytes: int) -> None:
        self._results: LRUCache[bytes, _CompileResult] = LRUCache(max_bytes, _get_entry_size)
        # Both are keyed by (cache key, tenant).
        self._tasks: dict[tuple[bytes, str], asyncio.Task[_CompileResult]] = {}
        self._waiter_counts: Counter[tuple[bytes, str]] = Counter()

    async def get_or_compile(self, key: bytes, tenant: str, compile_spec: _CompileFunction) -> CompiledGrammar:
        result = self._results.get(key)
        if result is None:
            result = await self._join_compilation(key, tenant, compile_spec)
        if isinstance(result, RequestError):
            raise dataclasses.replace(result)  # a copy, so that the cached error accumulates no traceback
        return result

    async def _join_compilation(self, key: bytes, tenant: str, compile_spec: _CompileFunction) -> _CompileResult:
        task_key = (key, tenant)
        if task_key not in self._tasks:
            self._tasks[task_key] = asyncio.create_task(self._compile_and_store(key, compile_spec))
        self._waiter_counts[task_key] += 1
        try:
            return await asyncio.shield(self._tasks[task_key])
        finally:
            self._waiter_counts[task_key] -= 1
            if not self._waiter_counts[task_key]:
                del self._waiter_counts[task_key]
                self._tasks.pop(task_key).cancel()

    async def _compile_and_store(self, key: bytes, compile_spec: _CompileFunction) -> _CompileResult:
        result: _CompileResult
        try:
            result = await compile_spec()
        except RequestError as error:
            result = dataclasses.replace(error)  # drops the traceback, which references the spec
            if error.status != HTTPStatus.BAD_REQUEST:
                return result
        self._results.put(key, result)
        return result


def _get_entry_size(result: _CompileResult) -> int:
    if isinstance(result, RequestError):
        return _ENTRY_OVERHEAD_BYTES + len(result.message)
    parts = (result.definition, result.probe_definition, result.schema_hints, result.choice_index)
    return _ENTRY_OVERHEAD_BYTES + sum(map(len, parts))
