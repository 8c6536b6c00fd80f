"""The results of `LLM`'s methods, with vLLM's field names."""

from dataclasses import dataclass
from typing import Any

from serve_app.offline.params import LoRARequest


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # 1 is the most probable token; None if the token is not among the requested top tokens
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str  # includes any reasoning and tool calls, unless `structured_outputs` is set
    token_ids: list[int]  # all generated tokens, including a stop token
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token, by token id
    finish_reason: str | None
    stop_reason: int | str | None  # the entry of `stop` or `stop_token_ids` that matched
    # These three are the parts of `text`, as in a message of /v1/chat/completions.
    content: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]  # in OpenAI's format


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    lora_request: LoRARequest | None
    finished: bool = True


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput[Output]:
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    finished: bool = True
