"""Records a traced request's parameters and phase times. Requests that are not traced do not pass through it."""

import time
from typing import Any

from msgspec.structs import replace

from actors.protocol.request import EngineRequest, SequenceOutput
from serve_app.api.request_record import EngineTrace
from serve_app.engine_client import CachePolicy, EngineClient, OutputStream


class TimedEngineClient:
    """Wraps the `EngineClient` of one request."""

    def __init__(self, client: EngineClient, trace: EngineTrace) -> None:
        self._client = client
        self._trace = trace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def submit_request(self, request: EngineRequest, cache_policy: CachePolicy, /) -> OutputStream:
        sequence = request.sequences[0]
        if sequence.pooling_params is None:
            params = sequence.sampling_params
            self._trace.attributes = {
                "gen_ai.request.temperature": params.temperature,
                "gen_ai.request.top_p": params.top_p,
                "gen_ai.request.top_k": params.top_k or None,
                "gen_ai.request.max_tokens": params.max_tokens,
                "gen_ai.request.choice.count": len(request.sequences),
            }
        self._trace.submit_time = time.monotonic()
        stream = await self._client.submit_request(replace(request, is_traced=True), cache_policy)
        return _TimedOutputStream(stream, self._trace)


class _TimedOutputStream:
    def __init__(self, stream: OutputStream, trace: EngineTrace) -> None:
        self.stop = stream.stop
        self.read = self._read_first_outputs
        self._stream = stream
        self._trace = trace

    @property
    def cache_status(self) -> str:
        return self._stream.cache_status

    def close(self) -> None:
        self._trace.close_time = time.monotonic()
        self._stream.close()

    async def _read_first_outputs(self) -> list[SequenceOutput]:
        outputs = await self._stream.read()
        self._trace.first_output_time = time.monotonic()
        self._trace.prefill_time_s = outputs[0].prefill_time_s
        self.read = self._stream.read  # later reads bypass this wrapper
        return outputs
