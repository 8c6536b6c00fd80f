"""Parses tool calls that are complete JSON objects, which the output parser buffers instead of streaming."""

import json
import re
from typing import Any, NamedTuple

from serve_app.chat.formats import TOOL_NAME_PATTERN, ToolCallFormat
from serve_app.chat.json_repair import repair_json_object

_JSON_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_BARE_CALL_SEPARATOR = re.compile(r"(?:\s|```(?:json)?)*")


class ParsedCall(NamedTuple):
    name: str
    arguments: str


def parse_bare_calls(text: str, call_format: ToolCallFormat) -> list[ParsedCall]:
    """Parse JSON calls, which may be in code fences. Return no calls if `text` contains anything else."""
    calls = []
    end = 0
    while (separator := _BARE_CALL_SEPARATOR.match(text, end)) and separator.end() < len(text):
        try:
            _, end = json.JSONDecoder().raw_decode(text, separator.end())
        except (ValueError, RecursionError):
            return []
        call = parse_json_call(text[separator.end() : end], call_format)
        if call is None:
            return []
        calls.append(call)
    return calls


def parse_json_call(text: str, call_format: ToolCallFormat) -> ParsedCall | None:
    """Parse `{"name": ..., "arguments": ...}`. Return None if `text` is not a tool call."""
    call = load_json_object(text)
    if call is None or not call.keys() <= _JSON_CALL_KEYS:
        return None
    name = call.get("name")
    if not isinstance(name, str) or not re.fullmatch(TOOL_NAME_PATTERN, name):
        return None
    arguments = call.get("arguments") or call.get("parameters") or {}
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(arguments, ensure_ascii=False)
        except RecursionError:
            return None
    arguments = arguments.encode(errors="replace").decode()  # a JSON escape can decode to a lone surrogate
    return ParsedCall(name, repair_json_object(arguments, call_format))


def load_json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
