"""Runs `LLM.generate` and `LLM.chat` through the server's input and output processing."""

import asyncio
import copy
import dataclasses
import itertools
import os
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from msgspec.structs import replace

from actors.errors import RequestError
from actors.protocol.request import GrammarSpec, SequenceOutput, TokenLogprob
from serve_app.api.body import convert_value
from serve_app.api.openai.chat import ChatRequest, build_message
from serve_app.api.openai.completions import CompletionRequest
from serve_app.api.openai.logprobs import format_token
from serve_app.offline.concurrency import ProgressBar, run_concurrently
from serve_app.offline.inputs import (
    convert_messages,
    get_prompt_content,
    get_prompt_images,
    locate_errors,
    parse_request,
)
from serve_app.offline.local_engine_client import LocalEngineClient
from serve_app.offline.outputs import CompletionOutput, Logprob, RequestOutput
from serve_app.offline.params import PromptOptions, SamplingParams
from serve_app.processing.adapters import AdapterResolver
from serve_app.processing.detokenizer import Detokenizer
from serve_app.processing.image_download import download_images
from serve_app.processing.input_processor import ProcessedRequest
from serve_app.processing.output_processor import ChoiceDelta, ChoiceOutputProcessor
from serve_app.processing.params import PositiveInt, TopLogprobsCount
from serve_app.processing.prompts import load_prompt_images
from serve_app.processing.served_model import LoadedModel
from serve_app.processing.submission import submit_request
from serve_app.processing.text_config import ModelTextConfig

# The fields of `SamplingParams` that mean something else over HTTP. `_apply_output_options` handles them.
_OUTPUT_OPTIONS = ("max_tokens", "logprobs", "prompt_logprobs")
_UNUSED_OPTIONS = ("detokenize", "spaces_between_special_tokens")
# The request fields that would have no effect, each with the argument that replaces it.
_REPLACED_FIELDS = {
    **dict.fromkeys((*_OUTPUT_OPTIONS, "max_completion_tokens", "top_logprobs", "echo"), "sampling_params"),
    "model": "lora_request",
}
_MAX_CACHED_CHAT_TEMPLATES = 4

# Takes the model with the input's adapter, the input, and the request fields for its options.
_InputProcessor = Callable[[LoadedModel, Any, dict[str, Any]], Awaitable[ProcessedRequest]]


class GenerationRunner:
    def __init__(self, model: LoadedModel, client: LocalEngineClient, seed_source: random.Random) -> None:
        self.model = model
        self._client = client
        self._seed_source = seed_source
        self._tokenizer = model.text_config.tokenizer
        self._adapters = AdapterResolver(client.model_settings)
        self._request_ids = map(str, itertools.count())
        self._load_chat_template = lru_cache(_MAX_CACHED_CHAT_TEMPLATES)(partial(_load_chat_template, model))

    @cached_property
    def user_tokenizer(self) -> Any:
        """A copy, because a call with `truncation` or `padding` changes the state of transformers' tokenizer."""
        return copy.deepcopy(self._tokenizer.hf)

    async def run_completions(
        self, prompts: Sequence[Any], options: Sequence[PromptOptions], request_fields: dict[str, Any], use_tqdm: bool
    ) -> list[RequestOutput]:
        outputs = await self._run_requests(self.model, _process_prompt, prompts, options, request_fields, use_tqdm)
        for output, content in zip(outputs, map(get_prompt_content, prompts), strict=True):
            if isinstance(content, str):
                output.prompt = content
        return outputs

    async def run_chats(
        self,
        conversations: Sequence[Any],
        options: Sequence[PromptOptions],
        chat_template: str | None,
        request_fields: dict[str, Any],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        model = self._load_chat_template(chat_template) if chat_template else self.model
        return await self._run_requests(model, _process_conversation, conversations, options, request_fields, use_tqdm)

    async def _run_requests(
        self,
        base_model: LoadedModel,
        process_input: _InputProcessor,
        inputs: Sequence[Any],
        options: Sequence[PromptOptions],
        request_fields: dict[str, Any],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """Validate all inputs before any runs, so that a mistake in the last one wastes no generation."""
        base_model.check_task("generate")
        for name in sorted(request_fields.keys() & _REPLACED_FIELDS):
            raise RequestError(f"The argument `{name}` is not supported; use `{_REPLACED_FIELDS[name]}`.", param=name)
        requests = []
        compiled_specs: set[GrammarSpec] = set()
        for index, (raw_input, prompt_options) in enumerate(zip(inputs, options, strict=True)):
            with locate_errors(f"Prompt {index}"):
                model = self._attach_adapter(base_model, prompt_options)
                request = await process_input(
                    model, raw_input, self._build_request_fields(prompt_options, request_fields)
                )
                _apply_output_options(request, prompt_options.sampling_params)
                if request.grammar_spec and request.grammar_spec not in compiled_specs:
                    compiled_specs.add(request.grammar_spec)
                    await self._client.compile_grammar(request.grammar_spec, tenant="")
            requests.append(request)
            await asyncio.sleep(0)  # lets Ctrl-C cancel this loop
        request_ids = list(itertools.islice(self._request_ids, len(requests)))
        outputs: dict[int, RequestOutput] = {}

        async def run_request(index: int) -> None:
            with locate_errors(f"Prompt {index}"):
                outputs[index] = await self._generate(requests[index], request_ids[index], options[index])
            progress.record_requests(1, sum(len(choice.token_ids) for choice in outputs[index].outputs))

        order = sorted(range(len(requests)), key=lambda index: _get_submission_order(requests[index]))
        with ProgressBar(len(requests), disable=not use_tqdm) as progress:
            await run_concurrently(run_request, order, self._client.max_concurrency)
        return [outputs[index] for index in range(len(requests))]

    def _attach_adapter(self, model: LoadedModel, options: PromptOptions) -> LoadedModel:
        if options.lora_request is None:
            return model
        adapter = self._adapters.read_adapter(options.lora_request.lora_name, os.fspath(options.lora_request.lora_path))
        return model.with_adapter(adapter)

    def _build_request_fields(self, options: PromptOptions, request_fields: dict[str, Any]) -> dict[str, Any]:
        params = options.sampling_params
        fields = {name: value for name, value in vars(params).items() if name not in _OUTPUT_OPTIONS + _UNUSED_OPTIONS}
        fields["priority"] = options.priority
        if params.seed is None:
            fields["seed"] = self._seed_source.getrandbits(63)
        if params.structured_outputs:
            fields["structured_outputs"] = params.structured_outputs.to_request_field()
        fields |= request_fields
        if fields["truncate_prompt_tokens"] == -1 and isinstance(params.max_tokens, int):
            fields["max_tokens"] = min(params.max_tokens, self.model.info.max_model_len // 2)  # reserves its context
        return fields

    async def _generate(self, request: ProcessedRequest, request_id: str, options: PromptOptions) -> RequestOutput:
        response = await submit_request(request, request_id)
        try:
            generation = self._client.get_generation(request_id)
            deltas = await response.read_all()
        finally:
            response.close()
        (prompt_token_ids,) = request.prompts
        prompt_logprobs = None
        if request.sampling_params.prompt_logprobs is not None:
            prompt_logprobs = [None, *self._convert_logprobs(prompt_token_ids[1:], response.choices[0].prompt_logprobs)]
        return RequestOutput(
            request_id=request_id,
            prompt=self._tokenizer.decode(prompt_token_ids),
            prompt_token_ids=prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[
                self._build_choice(request, choice, delta, generation.outputs[choice.index], options.sampling_params)
                for choice, delta in zip(response.choices, deltas, strict=True)
            ],
            num_cached_tokens=response.num_cached_tokens,
            lora_request=options.lora_request,
        )

    def _build_choice(
        self,
        request: ProcessedRequest,
        choice: ChoiceOutputProcessor,
        delta: ChoiceDelta,
        raw_output: SequenceOutput,
        params: SamplingParams,
    ) -> CompletionOutput:
        token_ids = raw_output.token_ids[: choice.num_output_tokens]  # the engine can run past a stop string
        logprobs = (raw_output.logprobs or [])[: len(token_ids)]
        has_logprobs = params.logprobs is not None
        stop_reason: int | str | None = choice.matched_stop_string
        if not stop_reason and delta.finish_reason == "stop" and set(token_ids[-1:]) & set(params.stop_token_ids or ()):
            stop_reason = token_ids[-1]
        message = build_message(delta.events, empty_content="")
        text = message["content"]
        # vLLM constrains the whole output, so scripts pass `text` to a JSON parser.
        if (choice.num_reasoning_tokens or "tool_calls" in message) and not params.structured_outputs:
            text = _decode_unparsed_text(request, token_ids, choice.matched_stop_string, params.skip_special_tokens)
        return CompletionOutput(
            index=choice.index,
            text=text,
            token_ids=token_ids,
            cumulative_logprob=sum(entry.logprob for entry in logprobs) if has_logprobs else None,
            logprobs=self._convert_logprobs(token_ids, logprobs) if has_logprobs else None,
            finish_reason=delta.finish_reason,
            stop_reason=stop_reason,
            content=message["content"],
            reasoning=message.get("reasoning"),
            tool_calls=message.get("tool_calls", []),
        )

    def _convert_logprobs(self, token_ids: list[int], entries: list[TokenLogprob]) -> list[dict[int, Logprob]]:
        """As in vLLM, each dict starts with the chosen token."""
        converted = []
        for token_id, entry in zip(token_ids, entries, strict=True):
            logprobs = {token_id: Logprob(entry.logprob, None, self._format_token(token_id))}
            for rank, (top_token_id, value) in enumerate(zip(entry.top_token_ids, entry.top_logprobs, strict=True), 1):
                logprobs[top_token_id] = Logprob(value, rank, self._format_token(top_token_id))
            converted.append(logprobs)
        return converted

    def _format_token(self, token_id: int) -> str:
        return format_token(self._tokenizer.get_token_bytes(token_id))


def _load_chat_template(model: LoadedModel, chat_template: str) -> LoadedModel:
    settings = model.text_config.settings.model_copy(update={"chat_template": chat_template})
    return dataclasses.replace(model, text_config=ModelTextConfig(settings))


def _get_submission_order(request: ProcessedRequest) -> tuple[int, bytes, list[list[int]]]:
    """Requests that share an adapter and a prefix are adjacent, so that they run before either is evicted."""
    adapter = request.model.adapter
    return request.priority, adapter.digest if adapter else b"", request.prompts


def _decode_unparsed_text(
    request: ProcessedRequest, token_ids: list[int], stop_string: str | None, skip_special_tokens: bool
) -> str:
    """Return a choice's text as the model generated it, up to its stop token or `stop_string`."""
    tokenizer = request.model.text_config.tokenizer
    if not stop_string and token_ids[-1] in request.sampling_params.stop_token_ids:
        token_ids = token_ids[:-1]
    skipped_token_ids = tokenizer.special_token_ids if skip_special_tokens else frozenset()
    detokenizer = Detokenizer(tokenizer, skipped_token_ids, request.prompts[0], request.strip_prefix_space)
    token_texts = list(map(detokenizer.decode_token, token_ids))
    text = "".join(token_texts)
    if not stop_string or stop_string not in text:
        return text
    # The last token can complete several matches, and the first of them counts. The reasoning may have earlier ones.
    last_token_start = len(text) - len(token_texts[-1])
    end = text.find(stop_string, max(0, min(last_token_start - len(stop_string) + 1, text.rfind(stop_string))))
    return text[: end + len(stop_string) if request.include_stop_str_in_output else end]


async def _process_conversation(model: LoadedModel, messages: Any, fields: dict[str, Any]) -> ProcessedRequest:
    request = parse_request(ChatRequest, fields | {"messages": convert_messages(messages)})
    return request.to_processed_request(model, await download_images(model, request.to_conversation()))


async def _process_prompt(model: LoadedModel, prompt: Any, fields: dict[str, Any]) -> ProcessedRequest:
    content = get_prompt_content(prompt)
    if isinstance(prompt, Mapping) and "cache_salt" in prompt:
        fields = fields | {"cache_salt": prompt["cache_salt"]}
    parts = get_prompt_images(prompt)
    images = list(load_prompt_images(model, parts, model.info.max_model_len).values())
    if images:
        if not isinstance(content, str):
            raise RequestError("`multi_modal_data` needs a text `prompt`, not token ids.", param="multi_modal_data")
        content = model.text_config.renderer.expand_image_placeholders(content, images)
    request = parse_request(CompletionRequest, fields | {"prompt": [content]})
    processed = request.to_processed_request(model, request.to_conversation())
    processed.images, processed.image_placeholders = model.text_config.renderer.locate_images(
        processed.prompts[0], images
    )
    return processed


def _apply_output_options(request: ProcessedRequest, params: SamplingParams) -> None:
    """As in vLLM's `LLM`, a `max_tokens` beyond the context is lowered instead of rejected."""
    max_tokens = convert_value(params.max_tokens, PositiveInt | None, "max_tokens")
    remaining_context = request.model.info.max_model_len - len(request.prompts[0])
    if max_tokens is not None:
        if params.min_tokens > max_tokens:
            raise RequestError(
                f"`min_tokens` is {params.min_tokens}, and `max_tokens` {max_tokens}.", param="min_tokens"
            )
        max_tokens = min(max_tokens, remaining_context)
    request.sampling_params = replace(
        request.sampling_params,
        max_tokens=request.model.text_config.defaults.limit_max_tokens(max_tokens, remaining_context),
        logprobs=convert_value(params.logprobs, TopLogprobsCount | None, "logprobs"),
        prompt_logprobs=convert_value(params.prompt_logprobs, TopLogprobsCount | None, "prompt_logprobs"),
    )
