"""The interface through which each API converts a response to its wire format."""

import secrets
from typing import Any, Protocol

from actors.errors import RequestError
from serve_app.processing.output_processor import ChoiceDelta

JsonObject = dict[str, Any]


class ResponseSerializer(Protocol):
    """Serializes one response.

    A streaming response calls `serialize_start`, then `serialize_delta` any number of times, and finally
    `serialize_end` or `serialize_error`. A non-streaming response calls only `build_full_response`.
    """

    def serialize_start(self) -> bytes: ...

    def serialize_delta(self, delta: ChoiceDelta) -> bytes: ...

    def serialize_end(self) -> bytes: ...

    def serialize_error(self, error: RequestError) -> bytes: ...

    def build_full_response(self, choices: list[ChoiceDelta]) -> JsonObject: ...


def generate_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
