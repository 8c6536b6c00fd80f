"""Validates a request against its model, and resolves it to the form that the engine and the output processor use."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from actors.errors import RequestError, make_context_exceeded_error
from actors.protocol.request import (
    MAX_GREEDY_TEMPERATURE,
    GrammarSpec,
    ImageInput,
    ImagePlaceholder,
    SamplingParams,
    ThinkingBudget,
    normalize_top_k,
)
from serve_app.chat.conversation import Conversation
from serve_app.chat.output_parser import OutputParser
from serve_app.engine_client import ParserKey
from serve_app.processing import limits
from serve_app.processing.params import GenerationParams
from serve_app.processing.prompts import get_tokenize_limit, render_prompt, validate_token_ids
from serve_app.processing.served_model import LoadedModel
from serve_app.processing.stop_strings import StopStringMatcher
from serve_app.processing.truncation import truncate_tokens

_MAX_GREEDY_TOP_P = 1e-6
_GREEDY_SAMPLING = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}


@dataclass(slots=True)
class ProcessedRequest:
    """What the engine generates, and how the output processor converts its tokens to events."""

    model: LoadedModel
    prompts: list[list[int]]
    n: int  # choices per prompt
    sampling_params: SamplingParams
    is_cacheable: bool  # the response is deterministic, and the client allows storing it
    cache_salt: str
    priority: int
    grammar_spec: GrammarSpec | None
    stop_matcher: StopStringMatcher | None
    include_stop_str_in_output: bool
    skipped_token_ids: frozenset[int]  # omitted from the output text
    echo: bool = False  # the response includes the prompts
    return_token_ids: bool = False  # each delta includes its token ids
    # The remaining fields apply only to conversations.
    parser_factory: Callable[[], OutputParser] | None = None
    parser_key: ParserKey | None = None
    strip_prefix_space: bool = False
    include_reasoning: bool = True
    images: list[ImageInput] = field(default_factory=list)
    image_placeholders: list[ImagePlaceholder] = field(default_factory=list)


def process_completion_request(
    model: LoadedModel,
    params: GenerationParams,
    prompts: list[list[int]],
    *,
    max_tokens: int | None,
    grammar_spec: GrammarSpec | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    end_of_turn_token_ids: frozenset[int] = frozenset(),
    thinking_budget: ThinkingBudget | None = None,
) -> ProcessedRequest:
    """Process tokenized `prompts`. With `max_tokens=None`, generation may continue up to `max_model_len`."""
    remaining_context = model.info.max_model_len - max(map(len, prompts), default=0)
    max_tokens = model.text_config.defaults.limit_max_tokens(max_tokens, remaining_context)
    _validate_prompts(model, prompts, params.min_tokens, max_tokens)
    _validate_total_size(params.n * sum(map(len, prompts)), prompt_logprobs)
    validate_token_ids(model, params.logit_bias, "logit_bias")
    validate_token_ids(model, params.stop_token_ids, "stop_token_ids")
    _validate_allowed_token_ids(model, params.allowed_token_ids, grammar_spec)
    sampling_values = _resolve_sampling_defaults(model, params)
    is_greedy = sampling_values["temperature"] == 0
    sampling_params = SamplingParams(
        **sampling_values,
        seed=_resolve_seed(params.seed, is_greedy),
        logit_bias=model.text_config.defaults.merge_logit_bias(params.logit_bias, model.info.vocab_size),
        max_tokens=max_tokens,
        min_tokens=params.min_tokens,
        stop_token_ids=_resolve_stop_token_ids(model, params, end_of_turn_token_ids),
        bad_words_token_ids=_tokenize_bad_words(model, params.bad_words),
        allowed_token_ids=params.allowed_token_ids or [],
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        thinking_budget=thinking_budget,
    )
    return ProcessedRequest(
        model=model,
        prompts=prompts,
        n=params.n,
        sampling_params=sampling_params,
        is_cacheable=params.store and (is_greedy or params.seed is not None),
        cache_salt=params.cache_salt,
        priority=params.priority,
        grammar_spec=grammar_spec,
        stop_matcher=None if grammar_spec else _build_stop_matcher(params),  # it could truncate a constrained value
        include_stop_str_in_output=params.include_stop_str_in_output,
        skipped_token_ids=model.text_config.tokenizer.special_token_ids if params.skip_special_tokens else frozenset(),
    )


def process_chat_request(
    model: LoadedModel,
    params: GenerationParams,
    conversation: Conversation,
    *,
    max_tokens: int | None,
    logprobs: int | None = None,
    include_reasoning: bool = True,
    prompt_logprobs: int | None = None,
) -> ProcessedRequest:
    """A `max_tokens` that exceeds the remaining context is lowered, as clients send large values to any model."""
    max_model_len = model.info.max_model_len
    truncation_limit = params.truncate_prompt_tokens
    token_limit = max_model_len if truncation_limit is None else get_tokenize_limit(model)
    rendered = render_prompt(model, conversation, token_limit)
    prompt = truncate_tokens(model, rendered.prompt_token_ids, truncation_limit, max_tokens)
    if rendered.images and len(prompt) < len(rendered.prompt_token_ids):
        raise RequestError("A prompt with images cannot be truncated.", param="truncate_prompt_tokens")
    if max_tokens and params.min_tokens <= max_tokens:
        max_tokens = max(1, params.min_tokens, min(max_tokens, max_model_len - len(prompt)))
    request = process_completion_request(
        model,
        params,
        [prompt],
        max_tokens=max_tokens,
        grammar_spec=rendered.grammar,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        end_of_turn_token_ids=model.text_config.renderer.stop_token_ids,
        thinking_budget=rendered.thinking_budget,
    )
    # A grammar for tool calls leaves the content unconstrained, so stop strings apply despite it.
    request.stop_matcher = None if conversation.content_constraint else _build_stop_matcher(params)
    request.skipped_token_ids = model.text_config.chat_skipped_token_ids if params.skip_special_tokens else frozenset()
    request.parser_factory = rendered.create_parser
    request.parser_key = _build_parser_key(conversation)
    request.strip_prefix_space = not (conversation.continue_final_message or conversation.content_constraint)
    request.include_reasoning = include_reasoning
    request.echo = prompt_logprobs is not None
    request.images = rendered.images
    request.image_placeholders = rendered.image_placeholders
    return request


def _validate_prompts(model: LoadedModel, prompts: list[list[int]], min_tokens: int, max_tokens: int | None) -> None:
    if max_tokens is not None and min_tokens > max_tokens:
        message = f"`min_tokens` is {min_tokens}, which exceeds the output limit of {max_tokens} tokens."
        raise RequestError(message, param="min_tokens")
    max_model_len = model.info.max_model_len
    num_output_tokens = max(min_tokens, 1) if max_tokens is None else max_tokens
    for prompt in prompts:
        if not prompt:
            raise RequestError("The prompt is empty.", param="prompt")
        if len(prompt) + num_output_tokens > max_model_len:
            raise make_context_exceeded_error(max_model_len, len(prompt), num_output_tokens)
        validate_token_ids(model, prompt, "prompt")


def _validate_allowed_token_ids(model: LoadedModel, token_ids: list[int] | None, grammar: GrammarSpec | None) -> None:
    if token_ids is None:
        return
    if grammar:  # the two masks could have no token in common
        message = "`allowed_token_ids` cannot be combined with structured outputs or with tool calls."
        raise RequestError(message, param="allowed_token_ids")
    validate_token_ids(model, token_ids, "allowed_token_ids")


def _validate_total_size(num_prompt_tokens: int, prompt_logprobs: int | None) -> None:
    """`num_prompt_tokens` is summed over all choices."""
    if num_prompt_tokens > limits.MAX_PROMPT_TOKENS:
        raise RequestError(
            f"The number of prompt tokens times `n` is at least {num_prompt_tokens}, "
            f"and the limit is {limits.MAX_PROMPT_TOKENS}.",
            param="n",
        )
    if prompt_logprobs is None:
        return
    num_logprobs = num_prompt_tokens * (1 + prompt_logprobs)
    if num_logprobs > limits.MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"With `logprobs` of {prompt_logprobs}, the prompts need {num_logprobs} logprobs, "
            f"and the limit is {limits.MAX_PROMPT_LOGPROBS}.",
            param="logprobs",
        )


def _resolve_sampling_defaults(model: LoadedModel, params: GenerationParams) -> dict[str, Any]:
    """Fill unset parameters from the checkpoint, and give every form of greedy sampling the same values."""
    values = dict(model.text_config.defaults.sampling)
    for name in values:
        requested_value = getattr(params, name)
        if requested_value is not None:
            values[name] = requested_value
    values["top_k"] = normalize_top_k(values["top_k"], model.info.vocab_size)
    if values["temperature"] <= MAX_GREEDY_TEMPERATURE or values["top_p"] <= _MAX_GREEDY_TOP_P or values["top_k"] == 1:
        values |= _GREEDY_SAMPLING
    return values


def _resolve_seed(requested_seed: int | None, is_greedy: bool) -> int:
    if is_greedy:
        return 0  # the response cache key includes the seed, so equal greedy requests need equal seeds
    if requested_seed is None:
        return secrets.randbits(64)
    return requested_seed % 2**64


def _resolve_stop_token_ids(
    model: LoadedModel, params: GenerationParams, end_of_turn_token_ids: frozenset[int]
) -> list[int]:
    stop_token_ids = set(params.stop_token_ids)
    if not params.ignore_eos:
        eos_token_ids = model.text_config.eos_token_ids | end_of_turn_token_ids
        stop_token_ids.update(token_id for token_id in eos_token_ids if 0 <= token_id < model.info.vocab_size)
    return sorted(stop_token_ids)


def _tokenize_bad_words(model: LoadedModel, words: list[str]) -> list[list[int]]:
    """A word has other tokens after a space than at the start of a text, so both forms are banned."""
    if not words:
        return []
    texts = [prefix + word.lstrip() for word in words for prefix in ("", " ")]
    return [token_ids for token_ids in model.text_config.tokenizer.encode_batch(texts) if token_ids]


def _build_stop_matcher(params: GenerationParams) -> StopStringMatcher | None:
    stop_strings = params.get_stop_strings()
    return StopStringMatcher(stop_strings) if any(stop_strings) else None


def _build_parser_key(conversation: Conversation) -> ParserKey:
    return ParserKey(
        tool_names=tuple(tool.name for tool in conversation.tools),
        tool_choice=conversation.tool_choice,
        allowed_tools=None if conversation.allowed_tools is None else tuple(conversation.allowed_tools),
        parallel_tool_calls=conversation.parallel_tool_calls,
        continue_final_message=conversation.continue_final_message,
        reasoning_effort=conversation.reasoning_effort,
    )
