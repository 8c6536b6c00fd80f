"""The `LLM` class.

The modules that import transformers are imported lazily, so that the ranks start loading before that import.
"""

import asyncio
import inspect
import os
import random
import threading
import weakref
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from actors.common.settings_errors import format_validation_errors
from actors.errors import RequestError
from actors.settings import ModelSettings, Settings
from serve_app.offline.concurrency import run_in_thread
from serve_app.offline.local_engine_client import LocalEngineClient
from serve_app.offline.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from serve_app.offline.params import LoRARequest, PoolingParams, PromptOptions, PromptType, SamplingParams
from serve_app.python_errors import make_api_error

if TYPE_CHECKING:
    from serve_app.offline.generation import GenerationRunner
    from serve_app.offline.pooling import PoolingRunner

Message = Mapping[str, Any]
type OneOrMany[Value] = Value | Sequence[Value]


class LLM:
    """Runs a model on this machine, without Ray. Each method blocks, and returns its results in input order."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any) -> None:
        """`settings` are the model settings of `headrace serve`. `seed` seeds the requests that have no seed."""
        try:
            model_settings = ModelSettings.model_validate({"model": os.fspath(model), **settings})
        except ValidationError as error:
            raise ValueError(format_validation_errors(error)) from None
        self._lock = threading.Lock()
        self._client = LocalEngineClient(Settings.model_construct(models=[model_settings]))
        self._loop = asyncio.new_event_loop()
        self._finalizer = weakref.finalize(self, _release_resources, self._client, self._loop)
        try:
            self._generation, self._pooling = _create_runners(self._client, random.Random(seed))
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: OneOrMany[PromptType],
        sampling_params: OneOrMany[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: OneOrMany[LoRARequest | None] = None,
        priority: Sequence[int] | None = None,
        **request_fields: Any,
    ) -> list[RequestOutput]:
        """Complete each prompt, without a chat template.

        `request_fields` are further fields of /v1/completions, such as `add_special_tokens`.
        """
        prompt_list = _to_prompt_list(prompts)
        options = self._broadcast_options(len(prompt_list), sampling_params, lora_request, priority)
        return self._run(
            self._generation.run_completions(prompt_list, options, _flatten_fields(request_fields), use_tqdm)
        )

    def chat(
        self,
        messages: OneOrMany[Sequence[Message]],
        sampling_params: OneOrMany[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: OneOrMany[LoRARequest | None] = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",  # unused: the format is detected from the template
        **request_fields: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several.

        `request_fields` are further fields of /v1/chat/completions, such as `tools`, `tool_choice`,
        `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message`.
        """
        conversations: list[Any] = list(messages)
        if conversations and isinstance(conversations[0], Mapping):
            conversations = [conversations]
        options = self._broadcast_options(len(conversations), sampling_params, lora_request, None)
        return self._run(
            self._generation.run_chats(conversations, options, chat_template, _flatten_fields(request_fields), use_tqdm)
        )

    def embed(
        self,
        prompts: OneOrMany[PromptType],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        **request_fields: Any,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """`request_fields` are further fields of /v1/embeddings, such as `truncate_prompt_tokens`."""
        fields = _merge_pooling_fields(pooling_params, request_fields)
        return self._run(self._pooling.run_embeddings(_to_prompt_list(prompts), fields, use_tqdm))

    def classify(
        self,
        prompts: OneOrMany[PromptType],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        **request_fields: Any,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        fields = _merge_pooling_fields(pooling_params, request_fields)
        return self._run(self._pooling.run_classifications(_to_prompt_list(prompts), fields, use_tqdm))

    def score(
        self,
        queries: OneOrMany[str],
        documents: OneOrMany[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        **request_fields: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Score each document against the only query, or against the query at its index."""
        fields = _merge_pooling_fields(pooling_params, request_fields)
        return self._run(
            self._pooling.run_scores(_to_prompt_list(queries), _to_prompt_list(documents), fields, use_tqdm)
        )

    def get_tokenizer(self) -> Any:
        """Return transformers' tokenizer for the model."""
        return self._generation.user_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the defaults of the checkpoint's generation_config.json."""
        defaults = self._generation.model.text_config.defaults
        return SamplingParams(**defaults.sampling, max_tokens=defaults.max_output_tokens or SamplingParams.max_tokens)

    def close(self) -> None:
        """Stop the engine and free its memory. Garbage collection and interpreter exit do so too."""
        with self._lock:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _broadcast_options(
        self, num_prompts: int, sampling_params: Any, lora_request: Any, priority: Any
    ) -> list[PromptOptions]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        columns = (
            _broadcast(sampling_params, num_prompts, "sampling_params", SamplingParams),
            _broadcast(lora_request, num_prompts, "lora_request", LoRARequest | None),
            _broadcast(0 if priority is None else priority, num_prompts, "priority", Integral),
        )
        return [PromptOptions(*row) for row in zip(*columns, strict=True)]

    def _run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        async def run_with_outputs() -> Result:
            async with self._client.receive_outputs():
                return await coroutine

        with self._lock, closing(coroutine):
            if not self._finalizer.alive:
                raise RuntimeError("This LLM is closed.")
            try:
                return run_in_thread(self._loop, run_with_outputs())
            except RequestError as error:
                raise make_api_error(error) from None


def _create_runners(client: LocalEngineClient, seed_source: random.Random) -> "tuple[GenerationRunner, PoolingRunner]":
    def load_text_config() -> Any:
        from serve_app.processing.text_config import ModelTextConfig

        return ModelTextConfig(client.model_settings)

    text_config = client.wait_until_loaded(load_text_config)
    from serve_app.offline.generation import GenerationRunner
    from serve_app.offline.pooling import PoolingRunner
    from serve_app.processing.served_model import LoadedModel

    model = LoadedModel(client.model_settings.name, client, client.model_info, text_config)
    return GenerationRunner(model, client, seed_source), PoolingRunner(model, client)


def _release_resources(client: LocalEngineClient, loop: asyncio.AbstractEventLoop) -> None:
    client.close()
    loop.close()


def _to_prompt_list(prompts: Any) -> list[Any]:
    """A text, a dict and a list of token ids are each one prompt."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    prompt_list = list(prompts)
    return [prompt_list] if prompt_list and isinstance(prompt_list[0], Integral) else prompt_list


def _broadcast(value: Any, num_prompts: int, name: str, value_type: Any) -> list[Any]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    values = list(value) if is_list else [value] * num_prompts
    if len(values) != num_prompts:
        raise ValueError(f"`{name}` has {len(values)} entries for {num_prompts} prompts.")
    for entry in values:
        _check_type(entry, name, value_type)
    return values


def _check_type(value: Any, name: str, expected_type: Any) -> None:
    if not isinstance(value, expected_type):
        raise TypeError(f"`{name}` takes {inspect.formatannotation(expected_type)}, not {type(value).__qualname__}.")


def _flatten_fields(request_fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM has `add_special_tokens` and `truncate_prompt_tokens` inside `tokenization_kwargs`."""
    fields = dict(request_fields)
    tokenization_fields = fields.pop("tokenization_kwargs", None) or {}
    return fields | tokenization_fields


def _merge_pooling_fields(params: PoolingParams | None, request_fields: dict[str, Any]) -> dict[str, Any]:
    _check_type(params, "pooling_params", PoolingParams | None)
    return vars(params or PoolingParams()) | _flatten_fields(request_fields)
