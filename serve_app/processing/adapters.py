"""Resolves the name of a LoRA adapter to its current files, which it validates and hashes."""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from actors.checkpoint import OBJECT_STORE_SCHEMES, get_adapter_directory, get_commit_hash
from actors.errors import MissingCheckpointError, ModelLoadError, RequestError, make_adapter_error
from actors.peft_files import (
    CONFIG_FILE_NAME,
    WEIGHTS_FILE_NAME,
    compute_adapter_digest,
    list_adapter_modules,
    read_adapter_files,
)
from actors.protocol.lora import AdapterReference
from actors.settings import ModelSettings

MAX_CACHED_ADAPTERS = 4096
MAX_ADAPTER_ID_CHARS = 200
# Path components that start with no dot, and have no character that is special in a URL.
_ADAPTER_ID_PATTERN = re.compile(r"\w[\w.+@=: -]*(/\w[\w.+@=: -]*)*")


@dataclass(frozen=True, slots=True)
class _FileVersion:
    inode: int
    size: int
    change_time_ns: int  # unlike the modification time, copying a file cannot preserve it


class AdapterResolver:
    """The adapters of one model."""

    def __init__(self, settings: ModelSettings) -> None:
        self.module_sources = {module.name: module.path for module in settings.lora_modules}
        self._settings = settings
        self._dynamic_root = settings.lora_config.dynamic_lora_loading_path if settings.lora_config else None
        self._pending: dict[tuple[str, str | None], asyncio.Future[AdapterReference]] = {}
        # A remote adapter is resolved once, so that requests do not wait for the network.
        self._download_adapter = lru_cache(MAX_CACHED_ADAPTERS)(partial(get_adapter_directory, settings))
        self._hash_adapter = lru_cache(MAX_CACHED_ADAPTERS)(self._validate_and_hash)

    def is_dynamic_name(self, name: str) -> bool:
        return self._dynamic_root is not None and name.startswith(f"{self._settings.name}:")

    async def resolve_adapter(self, name: str, source: str | None = None) -> AdapterReference:
        """Resolve an entry of `lora_modules` or a dynamic name, or else raise `RequestError`.

        With `source`, `name` is only a label. `source` is any directory, Hugging Face model id or object store URL, so
        it must not come from an API client.
        """
        key = (name, source)
        if key not in self._pending:  # a burst of requests reads the files once
            self._pending[key] = asyncio.ensure_future(asyncio.to_thread(self.read_adapter, name, source))
            self._pending[key].add_done_callback(lambda _: self._pending.pop(key))
        return await asyncio.shield(self._pending[key])

    def read_adapter(self, name: str, source: str | None = None) -> AdapterReference:
        """The blocking form of `resolve_adapter`. It reads the files again only if they have changed."""
        try:
            source = source or self.module_sources.get(name) or self._find_dynamic_source(name)
            directory = Path(source).expanduser()
            revision = None
            if directory.is_dir():
                source = str(directory.resolve())
                directory = Path(source)
            else:
                directory = self._download_adapter(source)
                revision = get_commit_hash(directory) or None
            versions = tuple(_get_file_version(directory / file) for file in (CONFIG_FILE_NAME, WEIGHTS_FILE_NAME))
            return AdapterReference(name, source, revision, self._hash_adapter(directory, versions))
        except ModelLoadError as error:
            raise make_adapter_error(name, str(error)) from None

    def _find_dynamic_source(self, name: str) -> str:
        """Return a location below the root. Any other name gets the same error, whatever exists outside the root."""
        assert self._dynamic_root
        adapter_id = name.removeprefix(f"{self._settings.name}:")
        is_valid = len(adapter_id) <= MAX_ADAPTER_ID_CHARS and _ADAPTER_ID_PATTERN.fullmatch(adapter_id)
        if is_valid and self._dynamic_root.startswith(OBJECT_STORE_SCHEMES):
            url = f"{self._dynamic_root.rstrip('/')}/{adapter_id}"
            with suppress(MissingCheckpointError):
                self._download_adapter(url)
                return url
        elif is_valid:
            root = Path(os.path.realpath(os.path.expanduser(self._dynamic_root)))
            directory = Path(os.path.realpath(root / adapter_id))
            if directory.is_relative_to(root) and os.path.isfile(directory / CONFIG_FILE_NAME):
                return str(directory)
        message = f"The model {name[:200]!r} does not exist: dynamic_lora_loading_path has no such adapter."
        raise RequestError(message, 404, "model", "model_not_found")

    def _validate_and_hash(self, directory: Path, versions: tuple[_FileVersion | None, ...]) -> bytes:
        """`versions` is only part of the cache key."""
        files = read_adapter_files(directory)
        list_adapter_modules(files, self._settings.max_lora_rank)
        return compute_adapter_digest(files)


def check_lora_settings(settings: ModelSettings) -> None:
    """Raise ModelLoadError for an invalid entry of `lora_modules`, or a missing `dynamic_lora_loading_path`."""
    resolver = AdapterResolver(settings)
    root = settings.lora_config.dynamic_lora_loading_path if settings.lora_config else None
    if root and not root.startswith(OBJECT_STORE_SCHEMES) and not Path(root).expanduser().is_dir():
        raise ModelLoadError(
            f"dynamic_lora_loading_path is {root}, which is neither a directory nor an s3:// or gs:// URL"
        )
    for name in resolver.module_sources:
        try:
            resolver.read_adapter(name)
        except RequestError as error:
            raise ModelLoadError(error.message) from None


def _get_file_version(path: Path) -> _FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None  # reading the file reports the cause
    return _FileVersion(status.st_ino, status.st_size, status.st_ctime_ns)
