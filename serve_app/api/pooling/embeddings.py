"""OpenAI's /v1/embeddings."""

from typing import Any, ClassVar, Literal

from serve_app.api.pooling.base import Inputs, PoolingRequest, build_list_response, parse_inputs
from serve_app.api.serializer import JsonObject
from serve_app.processing.params import PositiveInt
from serve_app.processing.pooling.input_processor import ProcessedPoolingRequest, process_embedding_request
from serve_app.processing.pooling.output_processor import PoolingResult
from serve_app.processing.served_model import LoadedModel

# The values that the APIs of Cohere, Voyage and NVIDIA use.
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


class EmbeddingRequest(PoolingRequest, kw_only=True):
    accepts_token_ids: ClassVar[bool] = True
    accepts_openai_token_ids: ClassVar[bool] = True

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    input_type: Literal["query", "document", "passage", "search_query", "search_document"] | None = None

    def to_processed_request(self, model: LoadedModel) -> ProcessedPoolingRequest:
        input_type = _INPUT_TYPES.get(self.input_type or "", self.input_type)
        inputs = parse_inputs(self.input)
        is_batch = inputs == self.input  # LangChain never sends a flat list of token ids
        return process_embedding_request(model, self, inputs, input_type, self.accepts_openai_token_ids and is_batch)

    def build_response(self, result: PoolingResult, request_id: str) -> JsonObject:
        embeddings = result.get_embeddings(self.dimensions)
        values: list[Any]
        if self.encoding_format == "base64":
            values = [row.tobytes() for row in embeddings.astype("<f4", copy=False)]  # msgspec writes bytes as base64
        else:
            values = embeddings.tolist()
        data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
        return build_list_response(result, f"embd-{request_id}", data)
