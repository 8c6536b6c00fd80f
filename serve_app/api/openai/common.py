"""What the Chat Completions and Completions APIs share: structured output fields, usage, and the chunk format."""

from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from actors.errors import RequestError
from actors.protocol.request import GrammarSpec
from serve_app.api.body import make_unsupported_error
from serve_app.api.constraints import JsonSchema, ResponseFormat, StructuredOutputs, select_single_constraint
from serve_app.api.errors import format_openai_error
from serve_app.api.openai.logprobs import build_prompt_logprobs
from serve_app.api.requests import GenerationRequest
from serve_app.api.serializer import JsonObject
from serve_app.api.sse import encode_sse_data
from serve_app.processing.params import TopLogprobsCount
from serve_app.processing.response_stream import ResponseStream

_TEXT_PLACEHOLDER = "\0"


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBaseRequest(GenerationRequest, kw_only=True):
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = None
    prompt_logprobs: TopLogprobsCount | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def __post_init__(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise make_unsupported_error(f"A `best_of` other than `n` ({self.n})", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise make_unsupported_error("`prompt_logprobs` with `stream`", "prompt_logprobs")

    def get_grammar_spec(self) -> GrammarSpec | None:
        guided_fields = StructuredOutputs(
            json=self.guided_json, regex=self.guided_regex, choice=self.guided_choice, grammar=self.guided_grammar
        )
        specs = guided_fields.to_grammar_specs("guided_")
        if self.structured_outputs:
            specs |= self.structured_outputs.to_grammar_specs("structured_outputs.")
        if self.response_format and (spec := self.response_format.to_grammar_spec("response_format")):
            specs["response_format"] = spec
        return select_single_constraint(specs)


class OpenAIBaseSerializer(ABC):
    def __init__(self, request: OpenAIBaseRequest, response: ResponseStream, id_prefix: str, object_type: str) -> None:
        self._response = response
        self._tokenizer = response.request.model.text_config.tokenizer
        self._includes_logprobs = response.request.sampling_params.logprobs is not None
        self._num_prompt_logprobs = request.prompt_logprobs
        self._common_fields = {
            "id": id_prefix + response.request_id,
            "object": object_type,
            "created": response.created,
            "model": response.request.model.name,
        }
        self._continuous_usage_stats = request.stream_options.continuous_usage_stats
        self._include_usage = request.stream_options.include_usage
        # For each choice index and event type, a serialized chunk that is split where its text belongs.
        self._chunk_templates: dict[tuple[int, str], list[bytes]] = {}

    def serialize_end(self) -> bytes:
        usage_chunk = encode_sse_data(self._build_body([])) if self._include_usage else b""
        return usage_chunk + b"data: [DONE]\n\n"

    def serialize_error(self, error: RequestError) -> bytes:
        return encode_sse_data(format_openai_error(error))

    @abstractmethod
    def _build_text_choice(self, index: int, event_type: str, text: str) -> JsonObject:
        """Return the element of `choices` for a chunk that contains only `text`."""

    def _build_prompt_fields(self, index: int) -> JsonObject:
        """Return vLLM's fields for the prompt of choice `index`, if the request asks for them."""
        choice = self._response.choices[index]
        fields: JsonObject = {}
        if self._response.request.return_token_ids:
            fields["prompt_token_ids"] = choice.prompt_token_ids
        if self._num_prompt_logprobs is not None:
            fields["prompt_logprobs"] = build_prompt_logprobs(
                self._tokenizer, choice.prompt_token_ids, choice.prompt_logprobs, self._num_prompt_logprobs
            )
        return fields

    def _serialize_chunk(self, choice: JsonObject, **fields: Any) -> bytes:
        chunk = {**self._common_fields, "choices": [choice], **fields}
        if self._continuous_usage_stats:
            chunk["usage"] = self._build_usage()
        elif self._include_usage and chunk["object"] != "text_completion":  # whose schema forbids a null `usage`
            chunk["usage"] = None
        return encode_sse_data(chunk)

    def _serialize_text_chunk(self, index: int, event_type: str, text: str) -> bytes:
        """The fast path. Most chunks differ only in `text`, so the surrounding bytes are serialized once."""
        template = self._chunk_templates.get((index, event_type))
        if template is None:
            if self._continuous_usage_stats:
                return self._serialize_chunk(self._build_text_choice(index, event_type, text))
            placeholder_chunk = self._serialize_chunk(self._build_text_choice(index, event_type, _TEXT_PLACEHOLDER))
            template = placeholder_chunk.split(encode(_TEXT_PLACEHOLDER))
            self._chunk_templates[index, event_type] = template
        return encode(text).join(template)

    def _build_body(self, choices: list[JsonObject]) -> JsonObject:
        return {**self._common_fields, "choices": choices, "usage": self._build_usage()}

    def _build_usage(self) -> JsonObject:
        response = self._response
        num_output_tokens = response.num_output_tokens
        return {
            "prompt_tokens": response.num_prompt_tokens,
            "completion_tokens": num_output_tokens,
            "total_tokens": response.num_prompt_tokens + num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": response.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": response.num_reasoning_tokens},
        }
