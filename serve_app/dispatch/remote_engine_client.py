"""The `EngineClient` of a model that is served by a Ray Serve deployment."""

from actors.grammar.pool import GrammarPool
from actors.metrics.definitions import IngressMetrics
from actors.protocol.request import CompiledGrammar, EngineRequest, GrammarSpec, ModelInfo
from serve_app.dispatch.dispatcher import Dispatcher
from serve_app.dispatch.engine_handle import EngineHandle
from serve_app.engine_client import CachePolicy, ModelStatus, OutputStream


class RemoteEngineClient:
    def __init__(
        self,
        model_name: str,
        engine_handle: EngineHandle,
        dispatcher: Dispatcher,
        grammar_pool: GrammarPool,
        metrics: IngressMetrics,
    ) -> None:
        self.engine_handle = engine_handle
        self.dispatcher = dispatcher
        self._model_name = model_name
        self._grammar_pool = grammar_pool
        self._metrics = metrics

    def get_status(self) -> ModelStatus:
        return self.engine_handle.status

    async def get_model_info(self) -> ModelInfo:
        return await self.engine_handle.get_model_info()

    async def compile_grammar(self, spec: GrammarSpec, tenant: str) -> CompiledGrammar:
        result_label = "refused"
        try:
            with self._metrics.grammar_compile_time.time():
                grammar = await self._grammar_pool.compile(self._model_name, spec, tenant)
            result_label = "ok"
            return grammar
        finally:
            self._metrics.grammar_counters[result_label].inc()

    async def submit_request(self, request: EngineRequest, cache_policy: CachePolicy) -> OutputStream:
        model_info = await self.get_model_info()
        return self.dispatcher.submit_request(request, cache_policy, model_info.fingerprint)
