"""A served model, whose tokenizer and chat template load in the background."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace

from actors.common.logging import logger
from actors.errors import ModelLoadError, RequestError
from actors.pooling_config import ModelTask
from actors.protocol.lora import AdapterReference
from actors.protocol.request import ModelInfo
from actors.settings import ModelSettings
from serve_app.engine_client import EngineClient, ModelState, ModelStatus
from serve_app.processing.adapters import AdapterResolver
from serve_app.processing.pooling.openai_tokens import download_openai_tokenizer
from serve_app.processing.text_config import ModelTextConfig

TOKENIZER_WAIT_TIMEOUT_S = 30.0  # how long a request waits for the first load attempt
LOAD_RETRY_DELAY_S = 30.0  # grows linearly with the number of failed attempts
_MAX_RETRY_DELAY_MULTIPLIER = 10
_TASK_DESCRIPTIONS = {
    "generate": "a text generation model, for /v1/chat/completions and /v1/completions",
    "embed": "an embedding model, for /v1/embeddings, /v1/rerank and /score",
    "classify": "a reranker or a classifier, for /v1/rerank, /score and /classify",
}


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model that is ready for requests."""

    name: str
    engine_client: EngineClient
    info: ModelInfo
    text_config: ModelTextConfig
    adapter: AdapterReference | None = None

    def with_adapter(self, adapter: AdapterReference) -> "LoadedModel":
        return replace(self, name=adapter.name, adapter=adapter)

    def check_task(self, *accepted_tasks: ModelTask) -> None:
        task = self.text_config.task
        if task not in accepted_tasks:
            message = f"{self.name} cannot serve this request: it is {_TASK_DESCRIPTIONS[task]}."
            raise RequestError(message, param="model", code="unsupported_model")


class ServedModel:
    def __init__(self, settings: ModelSettings, engine_client: EngineClient) -> None:
        self.name = settings.name
        self.aliases = settings.names[1:]
        self.engine_client = engine_client
        self.can_scale_to_zero = settings.min_replicas == 0
        self.adapters = AdapterResolver(settings)
        self._settings = settings
        self._text_config: ModelTextConfig | None = None
        # Reported for as long as `_text_config` is None.
        self._load_status = ModelStatus(ModelState.LOADING, "its tokenizer is loading")
        self._first_attempt: Future[None] = Future()
        self._first_attempt.set_running_or_notify_cancel()  # so that a cancelled request cannot cancel the future

    def start_loading(self) -> None:
        # A daemon thread, so that a download does not block shutdown.
        threading.Thread(target=self._load_files, name=f"load {self.name}", daemon=True).start()

    @property
    def task(self) -> ModelTask | None:
        """None until the tokenizer has loaded."""
        return self._text_config.task if self._text_config else None

    def get_status(self) -> ModelStatus:
        return self._load_status if self._text_config is None else self.engine_client.get_status()

    async def wait_for_tokenizer(self) -> None:
        """Wait at most `TOKENIZER_WAIT_TIMEOUT_S` for the first load attempt, whether it succeeds or fails."""
        if not self._first_attempt.done():
            await asyncio.wait([asyncio.wrap_future(self._first_attempt)], timeout=TOKENIZER_WAIT_TIMEOUT_S)

    async def wait_until_ready(self) -> LoadedModel:
        """Raise `RequestError` if the load failed, or takes longer than `TOKENIZER_WAIT_TIMEOUT_S`."""
        await self.wait_for_tokenizer()
        if self._text_config is None:
            raise RequestError(f"{self.name} cannot be served: {self._load_status.message}", 503, retry_after=5)
        info = await self.engine_client.get_model_info()
        return LoadedModel(self.name, self.engine_client, info, self._text_config)

    def _load_files(self) -> None:
        self._load_with_retries()
        if self.task == "embed":
            download_openai_tokenizer(self._settings)

    def _load_with_retries(self) -> None:
        """Retry indefinitely, because the hub or a volume may be only temporarily unavailable."""
        for attempt in itertools.count(1):
            try:
                self._text_config = ModelTextConfig(self._settings)
                logger.info("Loaded the tokenizer of %s", self.name)
                return
            except Exception as error:
                is_expected = isinstance(error, ModelLoadError)
                logger.error("Cannot serve %s: %s", self.name, error, exc_info=not is_expected)
                message = str(error) if is_expected else f"its tokenizer or config is unreadable: {error!r}"
                self._load_status = ModelStatus(ModelState.FAILED, message)
            finally:
                if attempt == 1:
                    self._first_attempt.set_result(None)
            time.sleep(LOAD_RETRY_DELAY_S * min(attempt, _MAX_RETRY_DELAY_MULTIPLIER))
