"""Runs `LLM.embed`, `LLM.classify` and `LLM.score` through the server's input and output processing."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from actors.errors import RequestError
from serve_app.api.pooling.base import PoolingRequest
from serve_app.api.pooling.embeddings import EmbeddingRequest
from serve_app.api.pooling.scoring import ClassifyRequest, ScoreRequest
from serve_app.offline.concurrency import ProgressBar, run_concurrently
from serve_app.offline.inputs import get_prompt_content, get_prompt_images, locate_errors, parse_request
from serve_app.offline.local_engine_client import LocalEngineClient
from serve_app.offline.outputs import ClassificationOutput, EmbeddingOutput, PoolingRequestOutput, ScoringOutput
from serve_app.processing.limits import MAX_POOLING_TOKENS
from serve_app.processing.pooling.output_processor import PoolingResult, run_pooling_request
from serve_app.processing.served_model import LoadedModel

_MAX_INPUTS_PER_REQUEST = 64


class _OfflineEmbeddingRequest(EmbeddingRequest):
    accepts_openai_token_ids: ClassVar[bool] = False  # `prompt_token_ids` are always the model's own


class PoolingRunner:
    def __init__(self, model: LoadedModel, client: LocalEngineClient) -> None:
        self._model = model
        self._request_ids = map(str, itertools.count())
        # A scored pair can take two sequences.
        self._chunk_size = max(1, min(_MAX_INPUTS_PER_REQUEST, MAX_POOLING_TOKENS // (2 * model.info.max_model_len)))
        self._max_concurrency = max(2, client.max_concurrency // self._chunk_size)

    async def run_embeddings(
        self, prompts: Sequence[Any], fields: dict[str, Any], use_tqdm: bool
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        def convert_result(request: EmbeddingRequest, result: PoolingResult) -> list[EmbeddingOutput]:
            return list(map(EmbeddingOutput, result.get_embeddings(request.dimensions).tolist()))

        def build_request(chunk: slice) -> EmbeddingRequest:
            return parse_request(_OfflineEmbeddingRequest, fields | {"input": _get_contents(prompts[chunk])})

        return await self._run_chunks(len(prompts), build_request, convert_result, use_tqdm)

    async def run_classifications(
        self, prompts: Sequence[Any], fields: dict[str, Any], use_tqdm: bool
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        def convert_result(request: ClassifyRequest, result: PoolingResult) -> list[ClassificationOutput]:
            return list(map(ClassificationOutput, result.get_probabilities().tolist()))

        def build_request(chunk: slice) -> ClassifyRequest:
            return parse_request(ClassifyRequest, fields | {"input": _get_contents(prompts[chunk])})

        return await self._run_chunks(len(prompts), build_request, convert_result, use_tqdm)

    async def run_scores(
        self, queries: Sequence[Any], documents: Sequence[Any], fields: dict[str, Any], use_tqdm: bool
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries for {len(documents)} documents. Pass one, or one each."
            )

        def convert_result(request: ScoreRequest, result: PoolingResult) -> list[ScoringOutput]:
            return list(map(ScoringOutput, result.get_scores().tolist()))

        def build_request(chunk: slice) -> ScoreRequest:
            chunk_queries = queries if len(queries) == 1 else queries[chunk]
            pairs = {"queries": _get_contents(chunk_queries), "documents": _get_contents(documents[chunk])}
            return parse_request(ScoreRequest, fields | pairs)

        return await self._run_chunks(len(documents), build_request, convert_result, use_tqdm)

    async def _run_chunks[Request: PoolingRequest, Output](
        self,
        num_inputs: int,
        build_request: Callable[[slice], Request],
        convert_result: Callable[[Request, PoolingResult], list[Output]],
        use_tqdm: bool,
    ) -> list[PoolingRequestOutput[Output]]:
        """Split the inputs into requests that are within the server's limits, and validate all before any runs."""
        chunks = []
        for start in range(0, num_inputs, self._chunk_size):
            with locate_errors(f"Counting from input {start}"):
                request = build_request(slice(start, start + self._chunk_size))
                chunks.append((start, request, request.to_processed_request(self._model)))
            await asyncio.sleep(0)  # lets Ctrl-C cancel this loop
        request_ids = list(itertools.islice(self._request_ids, num_inputs))
        outputs: dict[int, PoolingRequestOutput[Output]] = {}

        async def run_chunk(chunk_index: int) -> None:
            start, request, processed = chunks[chunk_index]
            values = convert_result(request, await run_pooling_request(processed, request_ids[start]))
            sequences = processed.sequences[processed.num_queries :]
            for index, (value, sequence) in enumerate(zip(values, sequences, strict=True), start):
                outputs[index] = PoolingRequestOutput(request_ids[index], value, sequence.prompt_token_ids)
            progress.record_requests(len(values))

        with ProgressBar(num_inputs, disable=not use_tqdm) as progress:
            await run_concurrently(run_chunk, range(len(chunks)), self._max_concurrency)
        return [outputs[index] for index in range(num_inputs)]


def _get_contents(prompts: Sequence[Any]) -> list[Any]:
    if any(map(get_prompt_images, prompts)):
        raise RequestError("Embedders and classifiers do not accept images.", param="multi_modal_data")
    return list(map(get_prompt_content, prompts))
