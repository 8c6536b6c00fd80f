"""Normalizes the names and values of settings, so that the forms that vLLM accepts work too."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

_VALUE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp8_e4m3": "fp8",
    "safetensors": "auto",
    "gpu": "cuda",
    "none": None,
}
_SIZE_PREFIX_EXPONENTS = {"k": 1, "m": 2, "g": 3}
_HOST_PATTERN = r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?"
_DEFAULT_PORT_SUFFIXES = {"http": ":80", "https": ":443"}


def normalize_setting_name(raw_name: object) -> str:
    return str(raw_name).strip().lstrip("-").replace("-", "_").lower()


def resolve_setting(raw_name: object, value: Any, fields: Mapping[str, FieldInfo]) -> tuple[str, Any]:
    """Return the canonical name and value. As in vLLM, `no-NAME: true` sets the boolean field `NAME` to false."""
    name = normalize_setting_name(raw_name)
    positive_name = name.removeprefix("no_")
    if positive_name == name or positive_name not in get_boolean_names(fields):
        return name, value
    if value is None:
        return positive_name, None
    return positive_name, not parse_boolean(raw_name, value)


def parse_boolean(raw_name: object, value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"{raw_name!r} must be true or false") from None


def get_boolean_names(fields: Mapping[str, FieldInfo]) -> list[str]:
    return [name for name, field in fields.items() if field.annotation is bool]


def normalize_value(value: Any) -> Any:
    """Return the canonical form of an enumerated setting's `value`, such as `bfloat16` for `BF16`."""
    if not isinstance(value, str):
        return value
    value = value.strip().lower()
    return _VALUE_ALIASES.get(value, value)


def convert_auto_to_none(value: Any) -> Any:
    return None if str(value).strip().lower() in ("auto", "-1") else value


def parse_size(value: Any) -> Any:
    """Expand a size suffix. As in vLLM, 8k is 8,000 and 8K is 8,192. With a B, 4GB is decimal and 4GiB binary."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    match = re.fullmatch(r"(?i)(\d+(?:\.\d+)?) ?([kmg])(i?b?)", str(value).strip())
    if match is None:
        return value
    number, prefix, unit = match.groups()
    is_binary = "i" in unit.lower() or (prefix.isupper() and not unit)
    base = 1024 if is_binary else 1000
    return round(float(number) * base ** _SIZE_PREFIX_EXPONENTS[prefix.lower()])


def parse_nested_numbers(value: Any) -> Any:
    """Convert the numeric strings in `value` to numbers. YAML leaves forms such as 1e6 and 4.00 as strings."""
    if isinstance(value, dict):
        return {key: parse_nested_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_nested_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", value):
        return json.loads(value)
    return value


def parse_json_object(value: Any) -> Any:
    """vLLM's config files often have a flag's JSON as a string."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def parse_media_limits(value: Any) -> Any:
    """Also accept the `image=4,video=0` of earlier vLLM releases."""
    if isinstance(value, str) and re.fullmatch(r"(\w+=\d+[, ]*)+", value):
        return dict(re.findall(r"(\w+)=(\d+)", value))
    return parse_json_object(value)


def parse_lora_modules(value: Any) -> Any:
    """Accept a mapping of names to paths, or a list in which a string is `NAME=PATH` or a JSON object, as in vLLM."""
    if isinstance(value, dict):
        return [{"name": name, "path": path} for name, path in value.items()]
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    return [_parse_lora_module(module) if isinstance(module, str) else module for module in value]


def _parse_lora_module(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    name, separator, path = text.partition("=")
    if not separator:
        raise ValueError(f"{text!r} is not NAME=PATH")
    return {"name": name.strip(), "path": path.strip()}


def parse_origins(value: Any) -> list[str]:
    return [_normalize_origin(origin) for origin in _parse_list(value, "origins")]


def parse_media_domains(value: Any) -> list[str]:
    return [_normalize_host(host) for item in _parse_list(value, "hosts") for host in _parse_list(str(item), "hosts")]


def _parse_list(value: Any, item_name: str) -> list[Any]:
    """Accept a list, a JSON list as vLLM's flags take, or a comma-separated string."""
    if isinstance(value, str):
        value = json.loads(value) if re.match(r'\s*\[\s*["\]]', value) else value.split(",")
    if not isinstance(value, list | tuple):
        raise ValueError(f"Input should be a list of {item_name}")
    return list(value)


def _normalize_host(raw_host: object) -> str:
    """Return `host` or `host:port` in lowercase ASCII, without the scheme and the slash of a pasted URL."""
    host = re.sub("^https?://", "", str(raw_host).strip().lower()).removesuffix("/")
    host = host.encode("idna").decode()
    if not re.fullmatch(_HOST_PATTERN, host):
        raise ValueError(f"{raw_host!r} is not a host; write host or host:port, with no path or wildcard")
    return host


def _normalize_origin(raw_origin: object) -> str:
    """Return an origin as browsers serialize it: lowercase, with no default port and no trailing slash."""
    origin = str(raw_origin).strip().lower().removesuffix("/")
    if origin in ("*", "null"):
        return origin
    if not re.fullmatch(f"[a-z][a-z0-9+.-]*://{_HOST_PATTERN}", origin):
        raise ValueError(f"{raw_origin!r} is not an origin; write scheme://host or scheme://host:port, or '*' for all")
    return origin.removesuffix(_DEFAULT_PORT_SUFFIXES.get(urlsplit(origin).scheme, ""))
