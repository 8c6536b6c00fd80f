"""Parses a request body into a typed request, or raises a 400 error that names the invalid field."""

import re
import string
from codecs import BOM_UTF8
from contextlib import suppress
from itertools import accumulate
from typing import Any, ClassVar, Self

import msgspec

from actors.common.logging import logger
from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.fields import CONSTRAINT_FIELDS, IGNORED_FIELDS
from serve_app.chat.conversation import Conversation

_MAX_UNCHECKED_BODY_BYTES = 2 * limits.MAX_BODY_VALUES  # a value and its comma take at least two bytes
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"{}[],'))
_BASE64_BYTES = (string.ascii_letters + string.digits + "+/-_").encode()
_SCAN_CHUNK_BYTES = 2**20  # a scan holds the GIL, so larger chunks would stall the event loop
_DEPTH_CHANGES = dict(zip(b"{[}]", (1, 1, -1, -1), strict=True))
_EMPTY_CONVERSATION = Conversation(messages=())
_LONE_SURROGATE_PATTERN = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)
_MAX_LOGGED_MESSAGES = 256
_logged_messages: set[str] = set()


class BaseRequest(msgspec.Struct, kw_only=True):
    """The base of all request bodies. It has no fields, so that a subclass can inherit those of another struct."""

    # Fields that are rejected unless the subclass declares them, each with the neutral values that are accepted.
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {}
    accepts_token_ids: ClassVar[bool] = False  # integers are cheap to decode, so `MAX_BODY_VALUES` then excludes them
    accepts_images: ClassVar[bool] = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        raw_fields = decode_json(body, cls.accepts_token_ids)
        if not isinstance(raw_fields, dict):
            raise RequestError("The body must be a JSON object.")
        fields = {name: value for name, value in raw_fields.items() if not _is_absent(name, value)}
        for name in sorted(fields.keys() - cls.__struct_fields__):
            if name not in cls.unsupported_fields:
                if name not in IGNORED_FIELDS:
                    log_once(f"Ignoring the unknown request field {name[:64]!r}")
            elif fields[name] not in cls.unsupported_fields[name]:
                raise make_unsupported_error(f"`{name}`", name)
        return convert_value(fields, cls)

    def to_conversation(self) -> Conversation:
        """Return the request's messages and chat options. A request type without messages has an empty conversation."""
        return _EMPTY_CONVERSATION


def decode_json(body: bytes, accepts_token_ids: bool = False) -> Any:
    """Decode `body` if it is within the limits of a request."""
    if len(body) > limits.MAX_BODY_BYTES:
        check_size_without_images(_count_non_base64_bytes(body))  # bounds the cost of the remaining steps
    _check_body_complexity(body, accepts_token_ids)
    body = body.removeprefix(BOM_UTF8)
    with suppress(ValueError):
        return msgspec.json.decode(body)
    try:
        return msgspec.json.decode(replace_lone_surrogates(body))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None


def replace_lone_surrogates(data: bytes) -> bytes:
    """A JavaScript client that cuts a string inside an emoji writes a lone surrogate, which msgspec rejects."""
    # Escaped backslashes are rewritten first, so that every remaining backslash starts an escape.
    repaired_data, num_repairs = _LONE_SURROGATE_PATTERN.subn(rb"\\ufffd", data.replace(b"\\\\", rb"\u005c"))
    return repaired_data if num_repairs else data


def convert_value(value: Any, target_type: Any, param: str = "") -> Any:
    """Validate `value` as `target_type`, accepting numeric strings. `param` is the path of `value` in the request."""
    try:
        return msgspec.convert(value, target_type, strict=False)
    except msgspec.ValidationError as error:
        # msgspec reports the path of the invalid field only in its message.
        reason, path = re.split(r" - at (?:`key` in )?`\$|$", str(error), maxsplit=1)
        path = path[:200].rstrip("`").removesuffix("[...]")
        if missing_field := re.fullmatch("Object missing required field `(.*)`", reason):
            path += f".{missing_field[1]}"
            reason = "it is missing or empty"
        param = (param + path).lstrip(".")
        raise RequestError(f"Invalid `{param}`: {reason[:200]}.", param=param) from None


def check_size_without_images(num_bytes: int) -> None:
    if num_bytes > limits.MAX_BODY_BYTES:
        raise RequestError(f"The body, without its images, is larger than {limits.MAX_BODY_BYTES // 2**20} MiB.", 413)


def make_unsupported_error(feature: str, param: str) -> RequestError:
    return RequestError(f"{feature[:200]} is not supported by this server.", param=param, code="unsupported_parameter")


def to_json_string(value: Any) -> str:
    """Preserve key order, as a schema's key order determines the output's. A string is assumed to be JSON already."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _is_absent(name: str, value: Any) -> bool:
    return value is None or (value == [] and name not in CONSTRAINT_FIELDS)


def _count_non_base64_bytes(body: bytes) -> int:
    chunks = (body[start : start + _SCAN_CHUNK_BYTES] for start in range(0, len(body), _SCAN_CHUNK_BYTES))
    return sum(len(chunk.translate(None, _BASE64_BYTES)) for chunk in chunks)


def _check_body_complexity(body: bytes, accepts_token_ids: bool) -> None:
    """Limit the value count and the depth before decoding, which blocks the GIL and expands a body up to 30 times."""
    if len(body) < _MAX_UNCHECKED_BODY_BYTES and body.count(b"{") + body.count(b"[") <= limits.MAX_NESTING_DEPTH:
        return
    too_many_values = f"The body contains more than {limits.MAX_BODY_VALUES} values."
    delimiters = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NON_STRUCTURAL_BYTES)
    num_strings = delimiters.count(b'"') // 2
    if num_strings > 2 * limits.MAX_BODY_VALUES:  # a value may have a key, which is a string too
        raise RequestError(too_many_values, 413)
    unquoted_delimiters = b"".join(delimiters.split(b'"')[::2])
    num_values = unquoted_delimiters.count(b"{") + unquoted_delimiters.count(b"[")
    if not accepts_token_ids:
        num_values += unquoted_delimiters.count(b",")
    if num_values > limits.MAX_BODY_VALUES:
        raise RequestError(too_many_values, 413)
    brackets = unquoted_delimiters.replace(b",", b"")[: 2 * limits.MAX_BODY_VALUES]
    depths = accumulate(map(_DEPTH_CHANGES.__getitem__, brackets))
    if max(depths, default=0) > limits.MAX_NESTING_DEPTH:
        raise RequestError(f"The body nests more than {limits.MAX_NESTING_DEPTH} levels deep.")


def log_once(message: str) -> None:
    if message not in _logged_messages and len(_logged_messages) < _MAX_LOGGED_MESSAGES:
        _logged_messages.add(message)
        logger.info("%s", message)
