"""The compiler actors that all ingress replicas share, and each replica's client for them."""

import asyncio
import itertools
from contextlib import suppress

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.serve.config import DeploymentActorConfig

from actors.common.placement import HEAD_NODE_ACTOR_OPTIONS
from actors.errors import RequestError
from actors.grammar.cache import GrammarCache, compute_cache_key
from actors.grammar.fork_client import CompilerService
from actors.protocol.request import CompiledGrammar, GrammarSpec
from actors.settings import Settings

_STARTUP_TIMEOUT_S = 60  # for a compiler's tokenizer to load on a busy machine
_RETRY_INTERVAL_S = 0.5
# Calls beyond this number wait in Ray's FIFO queue, where one tenant's would block another's. Ray's default is 1,000.
_MAX_CONCURRENT_CALLS = 100_000


@ray.remote
class GrammarCompiler:
    def __init__(self, settings: Settings) -> None:
        self._service = CompilerService(settings)

    async def compile(self, model_name: str, spec: GrammarSpec, tenant: str) -> CompiledGrammar | dict[str, object]:
        """Return the grammar, or the fields of a `RequestError`, since Ray would log a raised exception."""
        try:
            return await self._service.compile(model_name, spec, tenant)
        except RequestError as error:
            return vars(error)


def build_compiler_actor_configs(settings: Settings) -> list[DeploymentActorConfig]:
    return [
        DeploymentActorConfig(
            name=_get_actor_name(index),
            actor_class=GrammarCompiler,
            init_args=(settings,),
            actor_options=HEAD_NODE_ACTOR_OPTIONS | {"max_concurrency": _MAX_CONCURRENT_CALLS},
        )
        for index in range(settings.grammar.num_compilers)
    ]


class GrammarPool:
    """Routes by the spec's hash, so that one actor coalesces and caches equal specs from all replicas."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.grammar
        self._cache = GrammarCache(settings.grammar.cache_bytes)
        self._actors: dict[int, ActorHandle] = {}

    async def compile(self, model_name: str, spec: GrammarSpec, tenant: str) -> CompiledGrammar:
        key = compute_cache_key(model_name, spec)
        return await self._cache.get_or_compile(
            key, tenant, lambda: self._compile_with_retry(key, model_name, spec, tenant)
        )

    async def _compile_with_retry(self, key: bytes, model_name: str, spec: GrammarSpec, tenant: str) -> CompiledGrammar:
        """Try each actor, starting at the one for `key`. If all are dead, wait for Serve to replace one."""
        num_compilers = self._settings.num_compilers
        timeout_s = _STARTUP_TIMEOUT_S + 6 * self._settings.compile_timeout_s
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for attempt in itertools.count():
                    index = (int.from_bytes(key) + attempt) % num_compilers
                    try:
                        result = await self._call_actor(index, model_name, spec, tenant)
                    except (RayError, ValueError):
                        self._actors.pop(index, None)
                        await asyncio.sleep(_RETRY_INTERVAL_S if attempt >= num_compilers else 0)
                        continue
                    if isinstance(result, dict):
                        raise RequestError(**result)
                    return result
        raise RequestError(
            f"No grammar compiler is available: none of {num_compilers} responded within {timeout_s:g} s.",
            status=503,
            retry_after=5,
        )

    async def _call_actor(self, index: int, model_name: str, spec: GrammarSpec, tenant: str) -> CompiledGrammar | dict:
        if index not in self._actors:
            self._actors[index] = await asyncio.to_thread(serve.get_deployment_actor, _get_actor_name(index))
        result_ref: ray.ObjectRef = self._actors[index].compile.remote(model_name, spec, tenant)
        try:
            return await result_ref
        except asyncio.CancelledError:
            asyncio.get_running_loop().run_in_executor(None, ray.cancel, result_ref)
            raise


def _get_actor_name(index: int) -> str:
    return f"grammar-compiler-{index}"
