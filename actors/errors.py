"""The errors that are shown to users: those of a request, and those of loading a model."""

from dataclasses import dataclass

SHUTDOWN_MESSAGE = "The server is shutting down."


@dataclass(eq=False)
class RequestError(Exception):
    """Fails one request. The client receives `message`, with HTTP `status` unless streaming has already started."""

    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None
    retry_after: int | None = None
    should_retry: bool = True  # False overrides the automatic retries of client SDKs

    def __str__(self) -> str:
        return self.message


class ModelLoadError(Exception):
    """A model cannot be served as configured. The message names the cause and, where there is one, the fix."""


class MissingCheckpointError(ModelLoadError):
    """An object store has no files at a URL."""


def make_overloaded_error() -> RequestError:
    return RequestError("The server's queue is full. Try again shortly.", 429, code="overloaded", retry_after=1)


def make_unavailable_error(message: str, should_retry: bool = True) -> RequestError:
    return RequestError(message, 503, code="model_unavailable", retry_after=5, should_retry=should_retry)


def make_adapter_error(adapter_name: str, cause: str) -> RequestError:
    return RequestError(f"Cannot load the adapter {adapter_name!r}: {cause}.", param="model", code="invalid_adapter")


def make_context_exceeded_error(max_model_len: int, num_prompt_tokens: int, max_tokens: int) -> RequestError:
    num_tokens = num_prompt_tokens + max_tokens
    return make_context_length_error(
        max_model_len, f"{num_tokens} tokens ({num_prompt_tokens} in the prompt, {max_tokens} for the output)"
    )


def make_context_length_error(max_model_len: int, requested_length: str) -> RequestError:
    # Clients match on the code and on the opening words to trim their history.
    return RequestError(
        f"This model's maximum context length is {max_model_len} tokens. However, you requested {requested_length}.",
        code="context_length_exceeded",
    )
