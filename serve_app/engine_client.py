"""The interface between request processing and the engines. It carries token ids, and its callers import no Ray."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from actors.protocol.request import CompiledGrammar, EngineRequest, GrammarSpec, ModelInfo, SequenceOutput


class ModelState(StrEnum):
    READY = "ready"  # includes a model that is scaled to zero, as a request starts it
    LOADING = "loading"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class ModelStatus:
    """Programs read `state`. `message` is human-readable, and its wording may change."""

    state: ModelState
    message: str


READY_STATUS = ModelStatus(ModelState.READY, "ready")


class ParserKey(Struct, frozen=True):
    """The request options under which the output parser can find different content in the same tokens."""

    tool_names: tuple[str, ...]
    tool_choice: str
    allowed_tools: tuple[str, ...] | None
    parallel_tool_calls: bool
    continue_final_message: bool
    reasoning_effort: str | None


class StopConfig(Struct, frozen=True):
    """Determines where the output processor stops a sequence. It is part of the response cache key."""

    stop_strings: tuple[str, ...]
    parser_key: ParserKey | None = None
    strips_leading_space: bool = False
    skips_special_tokens: bool = False


@dataclass(frozen=True, slots=True)
class CachePolicy:
    """Whether a request may read from the response cache, and whether it may write to it."""

    read: bool = False
    write: bool = False
    stop_config: StopConfig | None = None


class OutputStream(Protocol):
    """The outputs of one submitted request."""

    @property
    def cache_status(self) -> str:
        """One of "hit", "miss" and "bypass". It is valid after the first `read`."""

    async def read(self) -> list[SequenceOutput]:
        """Wait for outputs, and return all that are pending, in order. Raise `RequestError` if the request failed."""

    def stop(self, index: int, num_tokens: int) -> None:
        """Finish sequence `index` after its first `num_tokens` tokens. `read` may return later outputs of it."""

    def close(self) -> None:
        """Abort all unfinished sequences. The caller must call this exactly once."""


class EngineClient(Protocol):
    """The engine replicas of one model. Every coroutine has a timeout, and raises `RequestError` on failure."""

    def get_status(self) -> ModelStatus: ...

    async def get_model_info(self) -> ModelInfo: ...

    async def compile_grammar(self, spec: GrammarSpec, tenant: str) -> CompiledGrammar: ...

    async def submit_request(self, request: EngineRequest, cache_policy: CachePolicy, /) -> OutputStream:
        """A rejection, such as for a full queue, may be raised here or by the first `OutputStream.read`."""


def copy_output(output: SequenceOutput) -> SequenceOutput:
    """Return a copy that `extend_output` can modify without affecting `output`."""
    logprobs = None if output.logprobs is None else output.logprobs[:]
    return replace(output, token_ids=output.token_ids[:], logprobs=logprobs)


def extend_output(accumulated: SequenceOutput, delta: SequenceOutput) -> None:
    """Append `delta`, the next output of the same sequence, to `accumulated`."""
    accumulated.token_ids += delta.token_ids
    accumulated.finish_reason = delta.finish_reason
    if delta.logprobs:
        accumulated.logprobs = accumulated.logprobs or []
        accumulated.logprobs += delta.logprobs
