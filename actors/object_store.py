"""Downloads a checkpoint from S3 or Google Cloud Storage to the local cache.

The cache has the Hub's layout: a snapshot directory is named after its revision, which here is a digest of the
top-level objects' names and ETags. A pinned revision therefore gives every replica the same files.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path, PurePosixPath

import msgspec
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects
from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from actors.errors import MissingCheckpointError, ModelLoadError

CHUNK_BYTES = 8 << 20  # per range request
NUM_CONNECTIONS = 16
_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".safetensors")
_MANIFEST_NAME = ".manifest"


class StoredObject(msgspec.Struct):
    name: str  # relative to the checkpoint's URL
    size: int
    etag: str | None


def download_snapshot(
    url: str,
    revision: str | None,
    allow_patterns: Sequence[str],
    ignore_patterns: Sequence[str],
    report_progress: Callable[[int, int], None],
    cache_directory: Path | None = None,
) -> Path:
    """Download the missing objects under `url` that match the patterns, and return their directory.

    If `revision` and its files are cached, this sends no request. `report_progress` receives the number of bytes
    downloaded so far, and their total.
    """
    if revision and not re.fullmatch("[0-9a-f]{64}", revision):
        raise ModelLoadError(f"revision is {revision!r}, but {url} is not on the hub and has no revisions; remove it")
    with _convert_store_errors(url):
        directory = _resolve_snapshot(url.rstrip("/"), revision, cache_directory)
        objects = msgspec.json.decode((directory / _MANIFEST_NAME).read_bytes(), type=list[StoredObject])
        selected = filter_repo_objects(
            objects,
            allow_patterns=list(allow_patterns),
            ignore_patterns=list(ignore_patterns),
            key=lambda stored: stored.name,
        )
        missing = [stored for stored in selected if not (directory / stored.name).exists()]
        if missing:
            _download_objects(from_url(url), missing, directory, report_progress)
    return directory


def _resolve_snapshot(url: str, revision: str | None, cache_directory: Path | None) -> Path:
    """Return the directory of `revision`, or else of the current objects. It contains at least the manifest."""
    snapshots_directory = Path(cache_directory or constants.HF_ASSETS_CACHE, "headrace", "snapshots")
    if revision and (snapshots_directory / revision / _MANIFEST_NAME).exists():
        return snapshots_directory / revision
    objects = _list_objects(from_url(url))
    # Subdirectories are left out of the digest, because a training run keeps adding them.
    top_level_objects = [stored for stored in objects if "/" not in stored.name]
    if not top_level_objects:
        raise MissingCheckpointError(
            f"{url} has no checkpoint files; the URL must name the directory that has config.json"
        )
    current_revision = sha256(msgspec.json.encode([url, top_level_objects])).hexdigest()
    if revision not in (None, current_revision):
        raise ModelLoadError(f"the files of {url} have changed since the model was deployed; deploy it again")
    directory = snapshots_directory / current_revision
    directory.mkdir(parents=True, exist_ok=True)
    with _write_atomically(directory / _MANIFEST_NAME) as temporary_path:
        if temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(objects))
    return directory


def _list_objects(store: ObjectStore) -> list[StoredObject]:
    """obstore rejects keys with `..` segments, so every name stays inside the snapshot directory."""
    objects = [
        StoredObject(metadata["path"], metadata["size"], metadata["e_tag"])
        for page in store.list()
        for metadata in page
        if PurePosixPath(metadata["path"]).suffix in _CHECKPOINT_SUFFIXES
    ]
    return sorted(objects, key=lambda stored: stored.name)


def _download_objects(
    store: ObjectStore, objects: list[StoredObject], directory: Path, report_progress: Callable[[int, int], None]
) -> None:
    total_bytes = sum(stored.size for stored in objects)
    downloaded_bytes = 0
    for stored in objects:
        path = directory / stored.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with _write_atomically(path) as temporary_path:
            if temporary_path:
                for num_bytes in _download_chunks(store, stored, temporary_path):
                    downloaded_bytes += num_bytes
                    report_progress(downloaded_bytes, total_bytes)


def _download_chunks(store: ObjectStore, stored: StoredObject, path: Path) -> Iterator[int]:
    """Write the object to `path` with parallel range requests, and yield the size of each chunk."""

    def download_chunk(start: int) -> int:
        byte_range = (start, min(start + CHUNK_BYTES, stored.size))
        # `if_match` fails the download if the object is replaced, which would otherwise mix two versions.
        chunk = store.get(stored.name, options={"range": byte_range, "if_match": stored.etag}).bytes()
        with path.open("r+b") as file:
            file.seek(start)
            return file.write(chunk)

    path.write_bytes(b"")
    with ThreadPoolExecutor(NUM_CONNECTIONS) as executor:
        yield from executor.map(download_chunk, range(0, stored.size, CHUNK_BYTES))


@contextmanager
def _write_atomically(path: Path) -> Iterator[Path | None]:
    """Yield a temporary path that then replaces `path`, or None if another process has already written `path`."""
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            yield None
            return
        temporary_path = path.with_name(f".{path.name}.incomplete")
        yield temporary_path
        os.replace(temporary_path, path)


@contextmanager
def _convert_store_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        summary = str(error).partition("\n\nDebug source")[0]  # the rest is a dump of Rust structures
        raise ModelLoadError(f"cannot download {url}: {summary}") from None
