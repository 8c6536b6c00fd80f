"""The lines of OpenAI's batch input and output files."""

import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from actors.errors import RequestError
from serve_app.api.body import replace_lone_surrogates
from serve_app.api.limits import MAX_BODY_BYTES_WITH_IMAGES

MAX_LINE_BYTES = MAX_BODY_BYTES_WITH_IMAGES
_GZIP_MAGIC = b"\x1f\x8b"
_STREAMING_FIELDS = ("stream", "stream_options")
# The fields that determine a request's prompt, in the order in which they usually contribute to it.
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt", "query")
_SORT_KEY_CHUNK_BYTES = 128  # about one KV cache block
_MAX_SORT_KEY_CHUNKS = 1024


class BatchFileError(Exception):
    """A batch job cannot start or continue. An error in one line is a `RequestError` instead."""


class _InputLine(Struct):
    custom_id: str | int | None = None
    method: Raw = Raw(b'"POST"')
    url: Raw = Raw(b"null")
    body: Raw = Raw(b"null")


class BatchRequest(Struct):
    custom_id: str | int | None = None
    url: str = ""
    body: bytes = b""
    sort_key: bytes = b""  # shares a prefix with the key of any request whose prompt shares a prefix
    error: RequestError | None = None  # set if the line is not a request


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line, truncated to just over `MAX_LINE_BYTES`."""
    line = file.readline(MAX_LINE_BYTES + 1)
    if line.startswith((BOM_UTF16_LE, BOM_UTF16_BE, _GZIP_MAGIC)):
        raise BatchFileError(f"{file.name} is compressed or in UTF-16; it must be JSON Lines in UTF-8")
    while line:
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(MAX_LINE_BYTES)
        line = file.readline(MAX_LINE_BYTES + 1)


def strip_line(line: bytes) -> bytes:
    """Remove what an editor may change on saving. A line that `read_lines` has truncated keeps its length."""
    return line if len(line) > MAX_LINE_BYTES else line.removeprefix(BOM_UTF8).strip()


def parse_line(line: bytes) -> BatchRequest:
    """`line` is a result of `strip_line`."""
    if len(line) > MAX_LINE_BYTES:
        return BatchRequest(error=RequestError(f"The line is larger than {MAX_LINE_BYTES // 2**20} MiB.", 413))
    try:
        entry = _decode_value(replace_lone_surrogates(line), _InputLine, "The line")
    except RequestError as error:
        message = f"{error.message} Each line must be one JSON object without NaN, and end with LF or CRLF."
        return BatchRequest(_recover_custom_id(line), error=RequestError(message))
    try:
        if entry.custom_id is None:
            raise RequestError("`custom_id` is missing.")
        if _decode_value(entry.method, str, "`method`").upper() != "POST":
            raise RequestError("`method` must be POST.")
        url = _decode_value(entry.url, str, "`url`")
        fields = _decode_value(entry.body, dict[str, Raw], "`body`")
    except RequestError as error:
        return BatchRequest(entry.custom_id, error=error)
    body = msgspec.json.encode({name: value for name, value in fields.items() if name not in _STREAMING_FIELDS})
    return BatchRequest(entry.custom_id, f"/{url.strip('/')}", body, _compute_sort_key(fields))


def format_response_line(line_number: int, custom_id: Any, status: int, request_id: str, body: bytes) -> bytes:
    response = {"status_code": status, "request_id": request_id, "body": Raw(body)}
    error = None
    if status != 200:
        details = msgspec.json.decode(body)["error"]
        error = {"code": details.get("code") or details["type"], "message": details["message"], "line": line_number}
    return _format_line(line_number, custom_id, response, error)


def format_error_line(line_number: int, custom_id: Any, error: RequestError) -> bytes:
    details = {"code": error.code or "invalid_line", "message": error.message, "line": line_number}
    return _format_line(line_number, custom_id, None, details)


def _format_line(line_number: int, custom_id: Any, response: Any, error: Any) -> bytes:
    line = {"id": f"batch_req_{line_number}", "custom_id": custom_id, "response": response, "error": error}
    return msgspec.json.encode(line) + b"\n"


def _decode_value(data: bytes | Raw, value_type: Any, description: str) -> Any:
    try:
        return msgspec.json.decode(data, type=value_type)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{description} is invalid: {str(error)[:200]}.") from None


def _recover_custom_id(line: bytes) -> str | int | None:
    """Python's `json` reads the NaN that it writes for a missing value of a data frame."""
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        return msgspec.convert(json.loads(replace_lone_surrogates(line).decode())["custom_id"], str | int)
    return None


def _compute_sort_key(fields: dict[str, Raw]) -> bytes:
    """Hash the prompt in chunks, which keeps the key short however long a shared prefix is."""
    prompt = b"".join(fields[name] for name in _PROMPT_FIELDS if name in fields)
    starts = range(0, len(prompt), _SORT_KEY_CHUNK_BYTES)[:_MAX_SORT_KEY_CHUNKS]
    return b"".join(crc32(prompt[start : start + _SORT_KEY_CHUNK_BYTES]).to_bytes(4) for start in starts)
