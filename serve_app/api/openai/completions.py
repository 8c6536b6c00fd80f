"""OpenAI's Completions API: /v1/completions."""

from codecs import utf_8_decode
from collections import Counter
from functools import partial
from typing import Any, ClassVar

from msgspec.json import encode

from actors.errors import RequestError
from actors.protocol.request import TokenLogprob
from serve_app.api import limits
from serve_app.api.openai.common import OpenAIBaseRequest, OpenAIBaseSerializer
from serve_app.api.openai.logprobs import clamp_logprob, format_token
from serve_app.api.serializer import JsonObject
from serve_app.chat.conversation import Conversation
from serve_app.processing.input_processor import ProcessedRequest, process_completion_request
from serve_app.processing.limits import MAX_CHOICES
from serve_app.processing.output_processor import ChoiceDelta
from serve_app.processing.params import NonNegativeInt, TopLogprobsCount
from serve_app.processing.prompts import Prompt, tokenize_prompts
from serve_app.processing.response_stream import ResponseStream
from serve_app.processing.served_model import LoadedModel
from serve_app.processing.truncation import truncate_tokens

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default
_LOGPROB_ENTRY_BYTES = 32  # the typical JSON size of one token and its logprob
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

# A token's id, bytes and logprob. The first prompt token has no logprob.
_LogprobEntry = tuple[int, bytes, TokenLogprob | None]


class CompletionRequest(OpenAIBaseRequest, kw_only=True):
    accepts_token_ids: ClassVar[bool] = True

    prompt: str | list[Any]
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: TopLogprobsCount | bool | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def get_prompts(self) -> list[Prompt]:
        """Return `prompt` as a batch."""
        if isinstance(self.prompt, str) or _is_token_id_list(self.prompt):
            return [self.prompt]
        num_choices = len(self.prompt) * self.n
        if num_choices > MAX_CHOICES:
            message = f"The number of prompts times `n` is {num_choices}, and the limit is {MAX_CHOICES}."
            raise RequestError(message, param="prompt")
        if not all(isinstance(prompt, str) or _is_token_id_list(prompt) for prompt in self.prompt):
            raise RequestError("`prompt` must be a string, a list of token ids, or a list of those.", param="prompt")
        return self.prompt

    def to_processed_request(self, model: LoadedModel, conversation: Conversation) -> ProcessedRequest:
        raw_prompts = self.get_prompts()
        echoed_text_bytes = 0
        if self.echo:  # checked before tokenizing, so that the rejection is fast
            echoed_text_bytes = self.n * sum(_count_json_bytes(text) for text in raw_prompts if isinstance(text, str))
            _check_echo_size(echoed_text_bytes)
        truncate_prompt = None
        if self.truncate_prompt_tokens is not None:
            max_tokens = self._get_max_tokens(default=_DEFAULT_MAX_TOKENS)
            truncate_prompt = partial(truncate_tokens, model, limit=self.truncate_prompt_tokens, max_tokens=max_tokens)
        prompts = tokenize_prompts(model, raw_prompts, self.n, self.add_special_tokens, truncate_prompt)
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        prompt_logprobs = self.prompt_logprobs
        if self.echo and logprobs is not None:
            if prompt_logprobs not in (None, logprobs):
                raise RequestError("With `echo`, `prompt_logprobs` must equal `logprobs`.", param="prompt_logprobs")
            prompt_logprobs = logprobs
        request = process_completion_request(
            model,
            self,
            prompts,
            max_tokens=self._resolve_max_tokens(model, prompts),
            grammar_spec=self.get_grammar_spec(),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        request.return_token_ids = self.return_token_ids
        request.echo = self.echo or prompt_logprobs is not None
        if request.echo:
            _check_echo_size(echoed_text_bytes + _count_echoed_token_bytes(request, raw_prompts))
        return request

    def create_serializer(self, response: ResponseStream) -> "CompletionSerializer":
        return CompletionSerializer(self, response)

    def _get_max_tokens(self, default: int) -> int:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return default if self.max_tokens is None else self.max_tokens

    def _resolve_max_tokens(self, model: LoadedModel, prompts: list[list[int]]) -> int:
        remaining_context = model.info.max_model_len - max(map(len, prompts))
        return self._get_max_tokens(default=max(1, self.min_tokens, min(_DEFAULT_MAX_TOKENS, remaining_context)))


class CompletionSerializer(OpenAIBaseSerializer):
    def __init__(self, request: CompletionRequest, response: ResponseStream) -> None:
        super().__init__(request, response, "cmpl-", "text_completion")
        self._get_token_bytes = self._tokenizer.get_token_bytes
        self._text_offsets = [0] * len(response.choices)
        self._started_indices: set[int] = set()  # the choices whose prompt fields have been sent
        self._prompts_to_echo: dict[int, Prompt] = {}  # by choice index; removed once sent
        if request.echo:
            prompts = request.get_prompts() if request.truncate_prompt_tokens is None else response.request.prompts
            self._prompts_to_echo = {choice.index: prompts[choice.index // request.n] for choice in response.choices}

    def serialize_start(self) -> bytes:
        return b""

    def serialize_delta(self, delta: ChoiceDelta) -> bytes:
        if delta.finish_reason or delta.logprobs or delta.token_ids or delta.index in self._prompts_to_echo:
            return self._serialize_chunk(self._build_choice(delta))
        if not delta.events:
            return b""
        event_type, text = delta.events[0]  # without an output parser, a delta has at most one event
        return self._serialize_text_chunk(delta.index, event_type, text)

    def build_full_response(self, choices: list[ChoiceDelta]) -> JsonObject:
        return self._build_body([self._build_choice(delta) for delta in choices])

    def _build_text_choice(self, index: int, event_type: str, text: str) -> JsonObject:
        return {"index": index, "text": text, "logprobs": None, "finish_reason": None}

    def _build_choice(self, delta: ChoiceDelta) -> JsonObject:
        index = delta.index
        text = ""
        if delta.events:
            _, text = delta.events[0]
        entries: list[_LogprobEntry] = list(delta.logprobs or ())
        if index in self._prompts_to_echo:
            prompt_text, prompt_entries = self._echo_prompt(index)
            text = prompt_text + text
            entries = prompt_entries + entries
        logprobs = self._build_logprobs(index, entries) if self._includes_logprobs else None
        choice: JsonObject = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if delta.token_ids is not None:
            choice["token_ids"] = delta.token_ids
        if index not in self._started_indices:
            self._started_indices.add(index)
            choice |= self._build_prompt_fields(index)
        return choice

    def _echo_prompt(self, index: int) -> tuple[str, list[_LogprobEntry]]:
        """Return the text and the logprobs of the prompt of choice `index`, and initialize its text offset."""
        raw_prompt = self._prompts_to_echo.pop(index)
        choice = self._response.choices[index]
        token_bytes = list(map(self._get_token_bytes, choice.prompt_token_ids))
        decoded_text, _ = utf_8_decode(b"".join(token_bytes), "replace", False)
        if isinstance(raw_prompt, str):
            prompt_text = raw_prompt
        elif self._tokenizer.adds_prefix_space:
            prompt_text = decoded_text.removeprefix(" ")
        else:
            prompt_text = decoded_text
        # Negative if the tokenizer prepended a BOS token or a space, which `prompt_text` does not contain.
        self._text_offsets[index] = len(prompt_text) - len(decoded_text)
        if not self._includes_logprobs:
            return prompt_text, []
        return prompt_text, list(
            zip(choice.prompt_token_ids, token_bytes, [None, *choice.prompt_logprobs], strict=True)
        )

    def _build_logprobs(self, index: int, entries: list[_LogprobEntry]) -> JsonObject:
        tokens = []
        token_logprobs: list[float | None] = []
        top_logprobs: list[dict[str, float] | None] = []
        text_offsets = []
        for token_id, token_bytes, logprob in entries:
            tokens.append(format_token(self._get_token_bytes(token_id)))
            token_logprobs.append(None if logprob is None else clamp_logprob(logprob.logprob))
            top_logprobs.append(None if logprob is None else self._build_top_logprobs(token_id, logprob))
            text_offsets.append(max(0, self._text_offsets[index]))
            self._text_offsets[index] += len(token_bytes.translate(None, _UTF8_CONTINUATION_BYTES))
        return {
            "tokens": tokens,
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }

    def _build_top_logprobs(self, sampled_token_id: int, logprob: TokenLogprob) -> dict[str, float]:
        token_ids = [*logprob.top_token_ids, sampled_token_id]
        values = [*logprob.top_logprobs, logprob.logprob]
        top_logprobs: dict[str, float] = {}
        for token_id, value in zip(token_ids, values, strict=True):
            # If two tokens have the same text, the first, which is the more probable, is reported.
            top_logprobs.setdefault(format_token(self._get_token_bytes(token_id)), clamp_logprob(value))
        return top_logprobs


def _count_echoed_token_bytes(request: ProcessedRequest, raw_prompts: list[Prompt]) -> int:
    """Return the JSON size of the prompts that are token ids, and of the logprobs that `n` duplicates."""
    token_counts: Counter[int] = Counter()
    for prompt in raw_prompts:
        if not isinstance(prompt, str):
            token_counts.update(prompt)
    get_token_bytes = request.model.text_config.tokenizer.get_token_bytes
    text_bytes = sum(
        count * _count_json_bytes(get_token_bytes(token_id).decode(errors="replace"))
        for token_id, count in token_counts.items()
    )
    prompt_logprobs = request.sampling_params.prompt_logprobs
    if prompt_logprobs is None:
        return request.n * text_bytes
    # One copy of the logprobs is bounded only by `MAX_PROMPT_LOGPROBS`, which evaluation harnesses rely on.
    entry_count = sum(map(len, request.prompts)) * (2 + prompt_logprobs)
    return request.n * text_bytes + (request.n - 1) * entry_count * _LOGPROB_ENTRY_BYTES


def _count_json_bytes(text: str) -> int:
    """A control character takes six bytes in JSON."""
    return len(encode(text)) - len('""')


def _check_echo_size(byte_count: int) -> None:
    if byte_count > limits.MAX_ECHO_BYTES:
        raise RequestError(
            f"`echo` would add {byte_count} bytes to the response, and the limit is {limits.MAX_ECHO_BYTES}. "
            "Lower `n`, or send shorter prompts.",
            param="echo",
        )


def _is_token_id_list(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}
