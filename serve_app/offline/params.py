"""The arguments of `LLM`'s methods, with vLLM's names and defaults. The HTTP request types validate them."""

import copy
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

from pydantic import BaseModel


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]  # {"image": one or more PIL images}
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Set exactly one of the first five fields."""

    json: str | dict[str, Any] | type[BaseModel] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False  # unused: the whitespace in JSON is always fixed

    def to_request_field(self) -> dict[str, Any]:
        schema = self.json.model_json_schema() if isinstance(self.json, type) else self.json
        return vars(self) | {"json": schema}


@dataclass(kw_only=True)
class SamplingParams:
    """None selects the checkpoint's default, as an omitted field does in an HTTP request."""

    n: int = 1
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    seed: int | None = None
    max_tokens: int | None = 16  # None generates up to `max_model_len`
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # only for `LLM.chat`
    truncate_prompt_tokens: int | None = None
    # Unused: outputs always have their text, in which no space is added between tokens.
    detokenize: bool = True
    spaces_between_special_tokens: bool = True

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool = True
    truncate_prompt_tokens: int | None = None


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int  # unused: an adapter is identified by its content
    lora_path: str | os.PathLike[str]  # a directory, a Hugging Face model id or an object store URL


class PromptOptions(NamedTuple):
    """The arguments of one call that apply to one of its prompts."""

    sampling_params: SamplingParams
    lora_request: LoRARequest | None
    priority: int
