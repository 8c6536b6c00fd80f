"""Validates embedding, classification and scoring requests against their model, and tokenizes their inputs."""

from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from actors.errors import RequestError
from actors.pooling_config import PoolingConfig
from actors.protocol.request import PoolingParams, SamplingParams, SequenceRequest
from serve_app.processing import limits
from serve_app.processing.pooling.input_encoder import EncodedInput, InputEncoder, LengthLimit
from serve_app.processing.pooling.openai_tokens import decode_openai_inputs, has_special_tokens
from serve_app.processing.pooling.params import PoolingOptions
from serve_app.processing.prompts import Prompt, validate_token_ids
from serve_app.processing.served_model import LoadedModel

_PREFILL_ONLY = SamplingParams(max_tokens=0)
_PROMPT_NAMES_BY_INPUT_TYPE = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(slots=True)
class ProcessedPoolingRequest:
    model: LoadedModel
    config: PoolingConfig
    options: PoolingOptions
    sequences: list[SequenceRequest]
    num_queries: int = 0  # when an embedder scores pairs, the number of leading `sequences` that are queries

    @property
    def num_tokens(self) -> int:
        return sum(len(sequence.prompt_token_ids) for sequence in self.sequences)


def process_embedding_request(
    model: LoadedModel,
    options: PoolingOptions,
    inputs: list[Prompt],
    input_type: str | None = None,
    accepts_openai_token_ids: bool = False,
) -> ProcessedPoolingRequest:
    """`input_type` is "query" or "document", and selects the checkpoint's prompt for it, if there is one."""
    model.check_task("embed")
    builder = _SequenceBuilder(model, options)
    if accepts_openai_token_ids:
        inputs = builder.decode_openai_token_ids(inputs)
    builder.add_inputs(inputs, builder.resolve_prompt(input_type))
    return builder.request


def process_classification_request(
    model: LoadedModel, options: PoolingOptions, inputs: list[Prompt]
) -> ProcessedPoolingRequest:
    model.check_task("classify")
    builder = _SequenceBuilder(model, options)
    builder.add_inputs(inputs, builder.resolve_prompt())
    return builder.request


def process_score_request(
    model: LoadedModel,
    options: PoolingOptions,
    queries: list[str],
    documents: list[str],
    max_tokens_per_doc: int | None = None,
) -> ProcessedPoolingRequest:
    """Pair each document with the only query, or with the query at its index.

    A cross-encoder reads each pair as one sequence. An embedder embeds both texts, and scores their cosine similarity.
    """
    model.check_task("classify", "embed")
    if not queries or len(queries) not in (1, len(documents)):
        raise RequestError(f"There are {len(queries)} queries for {len(documents)} documents. Send one, or one each.")
    if max_tokens_per_doc is not None and options.truncation_side == "left":
        raise RequestError("`max_tokens_per_doc` needs `truncation_side` to be right.", param="truncation_side")
    builder = _SequenceBuilder(model, options, truncates=max_tokens_per_doc is not None)
    request = builder.request
    num_labels = len(request.config.labels)
    if num_labels > 1:
        message = f"{model.name} has {num_labels} labels, and scoring needs exactly one. Use /classify."
        raise RequestError(message, param="model")
    if num_labels:
        builder.add_pairs(queries, documents, builder.resolve_prompt(), max_tokens_per_doc)
    else:
        request.num_queries = len(queries)
        builder.add_inputs(list(queries), builder.resolve_prompt("query"))
        builder.add_inputs(list(documents), builder.resolve_prompt("document"), max_tokens_per_doc)
    return request


class _TokenizedText(NamedTuple):
    text: str
    token_ids: list[int]  # without special tokens


class _SequenceBuilder:
    def __init__(self, model: LoadedModel, options: PoolingOptions, truncates: bool = False) -> None:
        assert model.text_config.input_encoder
        self._encoder: InputEncoder = model.text_config.input_encoder
        self._model = model
        self._options = options
        self._config = self._encoder.config
        self._limit = _resolve_length_limit(options, model.info.max_model_len, truncates)
        self._uses_template = self._config.chat_template_kwargs is not None
        self._num_tokens = 0
        self.request = ProcessedPoolingRequest(model, self._config, options, [])

    def resolve_prompt(self, input_type: str | None = None) -> str:
        prompts = self._config.prompts
        name = self._options.prompt_name
        if name is None:
            candidates = (*_PROMPT_NAMES_BY_INPUT_TYPE.get(input_type or "", ()), self._config.default_prompt_name)
            return next((prompts[candidate] for candidate in candidates if candidate and prompts.get(candidate)), "")
        if name not in prompts:
            message = f"{self._model.name} has no prompt {name[:200]!r}. It has: {', '.join(prompts) or 'none'}."
            raise RequestError(message, param="prompt_name")
        return prompts[name]

    def decode_openai_token_ids(self, inputs: list[Prompt]) -> list[Prompt]:
        """Return `inputs` unchanged, unless all of them are token ids of OpenAI's tokenizer."""
        _check_input_count(len(inputs))
        token_id_lists = [item for item in inputs if not isinstance(item, str)]
        if len(token_id_lists) < len(inputs) or self._options.add_special_tokens is not None:
            return inputs
        text_config = self._model.text_config
        prefix, suffix = self._encoder.single_layout.separators
        tokenizer = text_config.tokenizer.hf.backend_tokenizer
        assume_openai_token_ids = text_config.settings.assume_openai_token_ids
        return list(decode_openai_inputs(token_id_lists, tokenizer, prefix, suffix, assume_openai_token_ids) or inputs)

    def add_inputs(self, inputs: list[Prompt], prompt: str, max_text_tokens: int | None = None) -> None:
        _check_input_count(len(inputs))
        prefix = "" if self._uses_template else prompt
        texts = iter(self._tokenize([prefix + item for item in inputs if isinstance(item, str)], max_text_tokens))
        pooling_start = 0
        if prefix and not self._config.includes_prompt:
            pooling_start = self._encoder.count_prompt_tokens(prefix)
        for item in inputs:
            if isinstance(item, str):
                self._add_sequence(self._encode_texts(prompt, next(texts)), pooling_start)
            else:
                self._add_sequence(self._encode_token_ids(item))

    def add_pairs(self, queries: list[str], documents: list[str], prompt: str, max_tokens_per_doc: int | None) -> None:
        _check_input_count(len(documents))
        prefix = "" if self._uses_template else prompt
        tokenized_queries = self._tokenize([prefix + query for query in queries], max_text_tokens=None)
        for query, document in zip(cycle(tokenized_queries), self._tokenize(documents, max_tokens_per_doc)):
            self._add_sequence(self._encode_texts(prompt, query, document))

    def _tokenize(self, texts: list[str], max_text_tokens: int | None) -> list[_TokenizedText]:
        results = []
        for text, token_ids in zip(texts, self._encoder.tokenize_texts(texts, self._limit), strict=True):
            if max_text_tokens is not None and len(token_ids) > max_text_tokens:
                token_ids = token_ids[:max_text_tokens]
                text = self._model.text_config.tokenizer.decode(token_ids)
            results.append(_TokenizedText(text, token_ids))
        return results

    def _encode_texts(self, prompt: str, *texts: _TokenizedText) -> EncodedInput:
        segments = [text.token_ids for text in texts]
        if self._uses_template:
            contents = [text.text for text in texts]
            return EncodedInput(self._encoder.render_messages(prompt, contents, segments, self._limit))
        return self._encoder.join_segments(segments, self._limit, self._options.add_special_tokens is not False)

    def _encode_token_ids(self, token_ids: list[int]) -> EncodedInput:
        validate_token_ids(self._model, token_ids, "input")
        if self._options.add_special_tokens is not None:
            return self._encoder.join_segments([token_ids], self._limit, self._options.add_special_tokens)
        prefix, suffix = self._encoder.single_layout.separators
        if not has_special_tokens(token_ids, prefix, suffix):
            message = (
                f"The token ids in `input` must start with {prefix} and end with {suffix}, as this model's tokenizer "
                "produces them, unless `add_special_tokens` is set."
            )
            raise RequestError(message, param="input")
        text_token_ids = token_ids[len(prefix) : len(token_ids) - len(suffix)]
        return self._encoder.join_segments([text_token_ids], self._limit, add_special_tokens=True)

    def _add_sequence(self, encoded_input: EncodedInput, pooling_start: int = 0) -> None:
        token_ids = encoded_input.token_ids
        if self._config.has_classifier_head:  # transformers classifies a decoder's last token that is not padding
            while len(token_ids) > 1 and token_ids[-1] == self._config.model_config.get("pad_token_id"):
                token_ids.pop()
        if not token_ids:
            raise RequestError(f"Input {len(self.request.sequences)} is empty.", param="input")
        validate_token_ids(self._model, token_ids, "input")  # a tokenizer may have added tokens that the model lacks
        self._num_tokens += len(token_ids)
        if self._num_tokens > limits.MAX_POOLING_TOKENS:
            raise RequestError(f"The inputs contain more than {limits.MAX_POOLING_TOKENS} tokens.", param="input")
        pooling_params = PoolingParams(encoded_input.token_type_start, pooling_start)
        self.request.sequences.append(SequenceRequest(token_ids, _PREFILL_ONLY, pooling_params=pooling_params))


def _check_input_count(num_inputs: int) -> None:
    if not 1 <= num_inputs <= limits.MAX_POOLING_INPUTS:
        message = f"The request has {num_inputs} inputs, and it must have 1 to {limits.MAX_POOLING_INPUTS}."
        raise RequestError(message, param="input")


def _resolve_length_limit(options: PoolingOptions, max_model_len: int, truncates: bool) -> LengthLimit:
    max_tokens = options.truncate_prompt_tokens
    if max_tokens is None:
        return LengthLimit(max_model_len, options.truncation_side if truncates else None)
    if max_tokens == 0:
        raise RequestError("`truncate_prompt_tokens` must be positive, or -1.", param="truncate_prompt_tokens")
    return LengthLimit(max_model_len if max_tokens == -1 else min(max_tokens, max_model_len), options.truncation_side)
