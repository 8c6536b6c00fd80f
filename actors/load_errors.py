"""Passes a model's load error from its Engine to the ingress and the CLI, through Ray's key-value store.

Serve's status has a failed constructor's exception only as part of a formatted traceback.
"""

from actors.common import ray_compat
from actors.settings import ModelSettings


def record_load_error(app_name: str, settings: ModelSettings, message: str) -> None:
    ray_compat.put_kv_entry(_build_namespace(app_name), _build_key(settings), message)


def clear_load_error(app_name: str, settings: ModelSettings) -> None:
    ray_compat.delete_kv_entry(_build_namespace(app_name), _build_key(settings))


def get_load_error(app_name: str, settings: ModelSettings) -> str | None:
    return _read_message(app_name, _build_key(settings))


def list_load_errors(app_name: str) -> list[str]:
    keys = ray_compat.list_kv_keys(_build_namespace(app_name))
    return [message for key in keys if (message := _read_message(app_name, key))]


def _read_message(app_name: str, key: bytes) -> str | None:
    value = ray_compat.get_kv_entry(_build_namespace(app_name), key)
    return value.decode() if value else None


def _build_namespace(app_name: str) -> str:
    return f"headrace-load-errors/{app_name}"


def _build_key(settings: ModelSettings) -> bytes:
    """A redeploy with corrected settings has another key, so it does not report the previous error."""
    return settings.compute_digest().encode()
