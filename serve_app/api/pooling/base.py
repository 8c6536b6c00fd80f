"""The base of the requests that run an embedder or a classifier."""

import time
from typing import Any, ClassVar

from actors.errors import RequestError
from serve_app.api.body import BaseRequest
from serve_app.api.serializer import JsonObject
from serve_app.processing.pooling.input_processor import ProcessedPoolingRequest
from serve_app.processing.pooling.output_processor import PoolingResult
from serve_app.processing.pooling.params import PoolingOptions
from serve_app.processing.prompts import Prompt
from serve_app.processing.served_model import LoadedModel

Inputs = str | list[int | str | list[int]]


class PoolingRequest(PoolingOptions, BaseRequest, kw_only=True):
    """Each API's subclass implements the two abstract methods."""

    # Fields of vLLM, Cohere and Jina that would change the result, each with the values that do not.
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("messages", "chat_template", "instruction", "task", "output_dimension"), ()),
        **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), ({},)),
        **dict.fromkeys(("stream", "late_chunking"), (False,)),
        **dict.fromkeys(("normalize", "activation"), (True,)),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "max_chunks_per_doc": (1,),
        "max_tokens_per_query": (0,),
        "rank_fields": (["text"],),
    }

    model: str = ""

    def to_processed_request(self, model: LoadedModel) -> ProcessedPoolingRequest:
        raise NotImplementedError

    def build_response(self, result: PoolingResult, request_id: str) -> JsonObject:
        raise NotImplementedError


def parse_inputs(value: Inputs) -> list[Prompt]:
    """Accept a text, a list of token ids, or a list of either."""
    if isinstance(value, str):
        return [value]
    prompts: list[Prompt] = [item for item in value if not isinstance(item, int)]
    if len(prompts) == len(value):
        return prompts
    if prompts:
        raise RequestError("`input` mixes token ids with texts or lists.", param="input")
    return [[item for item in value if isinstance(item, int)]]


def build_list_response(result: PoolingResult, response_id: str, data: list[JsonObject]) -> JsonObject:
    num_tokens = result.request.num_tokens
    return {
        "id": response_id,
        "object": "list",
        "created": int(time.time()),
        "model": result.request.model.name,
        "data": data,
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }
