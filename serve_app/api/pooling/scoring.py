"""The rerank API of Cohere and Jina, and vLLM's /score and /classify."""

from typing import ClassVar

import numpy as np
from msgspec import Struct

from actors.errors import RequestError
from serve_app.api.pooling.base import Inputs, PoolingRequest, build_list_response, parse_inputs
from serve_app.api.serializer import JsonObject
from serve_app.processing.params import NonNegativeInt
from serve_app.processing.pooling.input_processor import (
    ProcessedPoolingRequest,
    process_classification_request,
    process_score_request,
)
from serve_app.processing.pooling.output_processor import PoolingResult
from serve_app.processing.served_model import LoadedModel

Texts = str | list[str]


class Document(Struct):
    text: str


class RerankRequest(PoolingRequest, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: NonNegativeInt = 0  # 0 returns all
    return_documents: bool = True
    max_tokens_per_doc: NonNegativeInt = 0  # 0 disables it

    def to_processed_request(self, model: LoadedModel) -> ProcessedPoolingRequest:
        return process_score_request(model, self, [self.query], self._get_texts(), self.max_tokens_per_doc or None)

    def build_response(self, result: PoolingResult, request_id: str) -> JsonObject:
        scores = result.get_scores()
        texts = self._get_texts()
        results = []
        for index in np.argsort(-scores, kind="stable")[: self.top_n or None].tolist():
            entry = {"index": index, "relevance_score": scores.item(index)}
            if self.return_documents:
                entry["document"] = {"text": texts[index]}
            results.append(entry)
        num_tokens = result.request.num_tokens
        return {
            "id": f"rerank-{request_id}",
            "model": result.request.model.name,
            "results": results,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            "meta": {"tokens": {"input_tokens": num_tokens}},  # Cohere's form of `usage`
        }

    def _get_texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]


class ScoreRequest(PoolingRequest, kw_only=True):
    """vLLM accepts three names for each side of the pairs."""

    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None

    def to_processed_request(self, model: LoadedModel) -> ProcessedPoolingRequest:
        queries = self._get_texts("text_1", "data_1", "queries")
        return process_score_request(model, self, queries, self._get_texts("text_2", "data_2", "documents", "items"))

    def build_response(self, result: PoolingResult, request_id: str) -> JsonObject:
        scores = result.get_scores().tolist()
        data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores)]
        return build_list_response(result, f"score-{request_id}", data)

    def _get_texts(self, *field_names: str) -> list[str]:
        values = [getattr(self, name) for name in field_names if getattr(self, name) is not None]
        if len(values) != 1:
            names = ", ".join(f"`{name}`" for name in field_names)
            raise RequestError(f"Send exactly one of {names}.", param=field_names[0])
        return [values[0]] if isinstance(values[0], str) else values[0]


class ClassifyRequest(PoolingRequest, kw_only=True):
    accepts_token_ids: ClassVar[bool] = True

    input: Inputs

    def to_processed_request(self, model: LoadedModel) -> ProcessedPoolingRequest:
        return process_classification_request(model, self, parse_inputs(self.input))

    def build_response(self, result: PoolingResult, request_id: str) -> JsonObject:
        labels = result.request.config.labels
        data = [
            {"index": index, "label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(labels)}
            for index, row in enumerate(result.get_probabilities())
        ]
        return build_list_response(result, f"classify-{request_id}", data)
