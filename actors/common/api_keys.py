"""Reads API keys from the settings and the environment, and hashes them."""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, fields
from hashlib import sha256
from typing import Any

from pydantic import SecretStr

DIGEST_PREFIX = "sha256:"  # marks a configured key that is a SHA-256 digest instead of plaintext
DEFAULT_KEY_NAME = "unnamed"
ANONYMOUS_KEY_NAME = "anonymous"  # in the logs and metrics of a request without a valid key
_KEY_NAME_PATTERN = re.compile(r"[\w .@:/-]{1,64}")


@dataclass(frozen=True, slots=True)
class KeyLimits:
    """None is unlimited."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent_requests: int | None = None


@dataclass(frozen=True, slots=True)
class ApiKey:
    key: SecretStr
    name: str = DEFAULT_KEY_NAME  # keys with the same name share their quota, so that a key can be rotated
    limits: KeyLimits | None = None

    def get_secret_value(self) -> str:
        return self.key.get_secret_value()

    @property
    def digest(self) -> str:
        return get_key_digest(self.get_secret_value())


def hash_api_key(key: bytes) -> str:
    return sha256(key).hexdigest()


def get_key_digest(configured_key: str) -> str:
    """Return the lowercase hex digest of `configured_key`, which is plaintext or begins with `DIGEST_PREFIX`."""
    if configured_key.startswith(DIGEST_PREFIX):
        return configured_key.removeprefix(DIGEST_PREFIX).lower()
    return hash_api_key(configured_key.encode())


def parse_api_keys(raw_value: Any) -> list[ApiKey]:
    """Return the distinct keys of the environment and of `raw_value`, the `api_keys` setting. No error quotes a key."""
    configured_keys = []
    for entry in raw_value if isinstance(raw_value, list | tuple) else [raw_value]:
        if isinstance(entry, ApiKey):
            configured_keys.append(entry)
        elif isinstance(entry, dict):
            configured_keys += _parse_named_keys(entry)
        else:
            configured_keys += map(ApiKey, _parse_key_text(entry))
    limits_by_name: dict[str, KeyLimits | None] = {}
    for api_key in configured_keys:
        if limits_by_name.setdefault(api_key.name, api_key.limits) != api_key.limits:
            raise ValueError(f"the API keys named {api_key.name!r} share a quota, so they must have equal limits")
    return add_environment_keys(configured_keys)


def add_environment_keys(configured_keys: Iterable[ApiKey]) -> list[ApiKey]:
    """Return the keys in HEADRACE_API_KEYS and `configured_keys`. As in vLLM, VLLM_API_KEY is only a fallback."""
    variable = _read_key_variable("HEADRACE_API_KEYS")
    api_keys = [*map(ApiKey, _parse_key_text(variable) if variable else ()), *configured_keys]
    if not api_keys and (vllm_key := _read_key_variable("VLLM_API_KEY")):
        # This is a single key, which may contain the separators of a key list.
        return [ApiKey(SecretStr(DIGEST_PREFIX + get_key_digest(vllm_key)))]
    keys_by_digest: dict[str, ApiKey] = {}
    for api_key in api_keys:
        previous = keys_by_digest.get(api_key.digest)
        if previous is None or previous.name == DEFAULT_KEY_NAME:  # an unnamed duplicate must not remove the limits
            keys_by_digest[api_key.digest] = api_key
        elif api_key.name not in (DEFAULT_KEY_NAME, previous.name):
            raise ValueError(f"one API key has two names, {previous.name!r} and {api_key.name!r}")
    return list(keys_by_digest.values())


def _parse_named_keys(entry: dict[Any, Any]) -> list[ApiKey]:
    limit_names = [field.name for field in fields(KeyLimits)]
    values = {str(name).replace("-", "_"): value for name, value in entry.items() if value is not None}
    if not {"name", "key"} <= values.keys() <= {"name", "key", *limit_names}:  # an unknown field may be a key
        raise ValueError(
            f"a named API key needs `name` and `key`, and its only other fields are {', '.join(limit_names)}"
        )
    keys = _parse_key_text(values.pop("key"))
    name = unicodedata.normalize("NFC", str(values.pop("name")))
    if not _KEY_NAME_PATTERN.fullmatch(name) or name in (DEFAULT_KEY_NAME, ANONYMOUS_KEY_NAME):
        raise ValueError(
            "the `name` of an API key must have 1 to 64 letters, digits, spaces or `_.@:/-`, "
            f"and must not be {DEFAULT_KEY_NAME!r} or {ANONYMOUS_KEY_NAME!r}"
        )
    if any(get_key_digest(key.get_secret_value()) == hash_api_key(name.encode()) for key in keys):
        raise ValueError("the `name` of an API key appears in logs, so it must differ from `key`")
    for limit_name, value in values.items():
        if not re.fullmatch("[1-9][0-9_]*(?<!_)", str(value)):
            raise ValueError(f"`{limit_name}` of the API key {name!r} must be a positive integer")
        values[limit_name] = int(value)
    return [ApiKey(key, name, KeyLimits(**values) if values else None) for key in keys]


def _parse_key_text(text: Any) -> list[SecretStr]:
    if isinstance(text, SecretStr):
        text = text.get_secret_value()
    keys = _split_keys(str(text))
    # An unset variable in a templated config must not disable authentication.
    if type(text) not in (str, int) or not keys:
        raise ValueError("each API key must be text, and not empty")
    for key in keys:
        if key.startswith(DIGEST_PREFIX) and not re.fullmatch("[0-9a-fA-F]{64}", key.removeprefix(DIGEST_PREFIX)):
            raise ValueError(f"the prefix {DIGEST_PREFIX!r} of an API key must be followed by 64 hex digits")
        # `printf %s $KEY | sha256sum` prints this digest if KEY is unset, and a request without a key would match it.
        if get_key_digest(key) == hash_api_key(b""):
            raise ValueError(f"an API key with the prefix {DIGEST_PREFIX!r} is the digest of an empty key")
    return [SecretStr(key) for key in keys]


def _read_key_variable(name: str) -> str:
    """An empty variable usually means a missing secret, which must not disable authentication."""
    value = os.environ.get(name)
    if value is None:
        return ""
    if not _split_keys(value):
        raise ValueError(f"{name} is set but empty; set it to a key, or unset it to serve without authentication")
    return value.strip()


def _split_keys(text: str) -> list[str]:
    return text.replace(",", " ").split()
