"""Runs a pooling request on its engine, and converts the vectors to embeddings, probabilities or scores."""

from dataclasses import dataclass

import numpy as np

from actors.errors import RequestError
from actors.pooling_config import ScoreActivation
from actors.protocol.request import EngineRequest
from serve_app.engine_client import CachePolicy
from serve_app.processing.pooling.input_processor import ProcessedPoolingRequest

_MIN_NORM = 1e-12


@dataclass(frozen=True, slots=True)
class PoolingResult:
    request: ProcessedPoolingRequest
    vectors: np.ndarray  # float32 [num_sequences, width], before the final normalization or activation
    cache_status: str

    def get_embeddings(self, dimensions: int | None = None) -> np.ndarray:
        """Keep the first `dimensions` values of each embedding, before any normalization."""
        width = self.vectors.shape[1]
        if dimensions is not None and dimensions > width:
            message = f"`dimensions` is {dimensions}, but the embeddings of {self.request.model.name} have {width}."
            raise RequestError(message, param="dimensions")
        embeddings = self.vectors[:, :dimensions]
        normalizes = self.request.config.normalize and self.request.options.use_activation
        return _normalize_rows(embeddings) if normalizes else embeddings

    def get_probabilities(self) -> np.ndarray:
        """Return [num_inputs, num_labels]."""
        config = self.request.config
        if len(config.labels) == 1:
            return self._apply_activation(config.score_activation or "sigmoid")
        if config.model_config.get("problem_type") == "regression":
            return self.vectors
        # sentence-transformers stores Identity for every model with several labels, and applies softmax on request.
        return self._apply_activation("sigmoid" if config.score_activation == "sigmoid" else "softmax")

    def get_scores(self) -> np.ndarray:
        """Return one score per document."""
        num_queries = self.request.num_queries
        if not num_queries:
            return self.get_probabilities()[:, 0]
        embeddings = _normalize_rows(self.vectors)
        return (embeddings[:num_queries] * embeddings[num_queries:]).sum(axis=1)

    def _apply_activation(self, activation: ScoreActivation) -> np.ndarray:
        logits = self.vectors
        if activation == "identity" or not self.request.options.use_activation:
            return logits
        if activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


async def run_pooling_request(
    request: ProcessedPoolingRequest,
    request_id: str,
    tenant: str = "",
    *,
    use_cache: bool = True,
    refresh_cache: bool = False,
) -> PoolingResult:
    """`use_cache=False` bypasses the response cache. `refresh_cache=True` writes to it without reading from it."""
    options = request.options
    engine_request = EngineRequest(request_id, request.sequences, tenant, options.cache_salt, options.priority)
    can_write = options.store and use_cache
    cache_policy = CachePolicy(read=can_write and not refresh_cache, write=can_write)
    output_stream = await request.model.engine_client.submit_request(engine_request, cache_policy)
    vectors: dict[int, bytes] = {}
    try:
        while len(vectors) < len(request.sequences):
            for output in await output_stream.read():
                vectors[output.index] = output.vector
    finally:
        output_stream.close()
    data = bytearray().join(vectors[index] for index in range(len(vectors)))
    return PoolingResult(request, np.frombuffer(data, np.float32).reshape(len(vectors), -1), output_stream.cache_status)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
