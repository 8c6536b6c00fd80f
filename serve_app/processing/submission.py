"""Submits a processed request to its model's engine client."""

from actors.protocol.request import EngineRequest, SequenceRequest
from serve_app.engine_client import CachePolicy, StopConfig
from serve_app.processing.input_processor import ProcessedRequest
from serve_app.processing.response_stream import ResponseStream


async def submit_request(
    request: ProcessedRequest, request_id: str, tenant: str = "", *, use_cache: bool = True, refresh_cache: bool = False
) -> ResponseStream:
    """Compile the request's grammar, if any, and start generation. The caller must close the returned stream.

    `use_cache=False` bypasses the response cache. `refresh_cache=True` writes to it without reading from it.
    """
    engine_client = request.model.engine_client
    grammar = await engine_client.compile_grammar(request.grammar_spec, tenant) if request.grammar_spec else None
    sequences = [
        SequenceRequest(
            prompt, request.sampling_params, sample_index, grammar, image_placeholders=request.image_placeholders
        )
        for prompt in request.prompts
        for sample_index in range(request.n)
    ]
    engine_request = EngineRequest(
        request_id,
        sequences,
        tenant,
        request.cache_salt,
        request.priority,
        request.images,
        adapter=request.model.adapter,
    )
    can_write = request.is_cacheable and use_cache
    can_read = can_write and not refresh_cache
    cache_policy = CachePolicy(read=can_read, write=can_write, stop_config=_build_stop_config(request))
    output_stream = await engine_client.submit_request(engine_request, cache_policy)
    try:
        return ResponseStream(request, request_id, output_stream)
    except BaseException:
        output_stream.close()
        raise


def _build_stop_config(request: ProcessedRequest) -> StopConfig | None:
    if request.stop_matcher is None:
        return None
    return StopConfig(
        stop_strings=tuple(request.stop_matcher.stop_strings),
        parser_key=request.parser_key,
        strips_leading_space=request.strip_prefix_space,
        skips_special_tokens=bool(request.skipped_token_ids),
    )
