"""What is known about one HTTP request, for its log line, its metrics and its trace. It holds no prompt text."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from actors.common.api_keys import ANONYMOUS_KEY_NAME, KeyLimits
from actors.errors import RequestError
from serve_app.api.errors import format_openai_error

RECORD_KEY = "headrace.record"  # the scope key of the `RequestRecord`


@dataclass(slots=True)
class EngineTrace:
    """The times are from `time.monotonic`."""

    attributes: dict[str, Any] = field(default_factory=dict)
    submit_time: float | None = None
    first_output_time: float | None = None
    prefill_time_s: float = 0.0
    close_time: float | None = None


@dataclass(slots=True)
class RequestRecord:
    route: str  # a route's path template, so that clients cannot create metric series
    # The client controls x-request-id, so that header may not be unique.
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    start_time: float = field(default_factory=time.monotonic)
    key_name: str = ANONYMOUS_KEY_NAME
    key_limits: KeyLimits | None = None
    model_name: str = ""
    adapter_name: str = ""
    status: int = 0  # of an error that ends a stream, this is the error's status and not 200
    reason: str = ""
    param: str = ""
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    cache_status: str = ""
    finish_reasons: list[str] = field(default_factory=list)
    response_headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    engine_trace: EngineTrace | None = None  # None unless tracing is enabled

    def set_error(self, error: RequestError) -> None:
        """`error.message` is not recorded, because it can quote the request."""
        self.status = error.status
        self.reason = error.code or format_openai_error(error)["error"]["type"]
        self.param = error.param or ""

    def set_disconnected(self) -> None:
        if not self.reason:
            self.status = 499  # nginx's status code
            self.reason = "client_disconnected"
