"""Headrace's Python API. See docs/use/python.md."""

from actors.errors import ModelLoadError
from serve_app import build_app
from serve_app.offline.llm import LLM
from serve_app.offline.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from serve_app.offline.params import (
    LoRARequest,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from serve_app.python_errors import APIError, InvalidRequestError

__all__ = [
    "LLM",
    "APIError",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "ModelLoadError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "build_app",
]
