"""Allocates the rows of the encoder cache, and fills them: preprocessing on threads, then encoding under a budget."""

import traceback
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from actors.common.logging import logger
from actors.errors import RequestError
from actors.protocol.image_encoder import ImageEncoder, ProcessedImage
from actors.protocol.request import ImageInput

MAX_PENDING_IMAGES = 4  # bounds the memory of preprocessed images, and the work that is ahead of another tenant's image


@dataclass(slots=True, eq=False)
class EncoderCacheEntry:
    key: bytes
    rows: np.ndarray
    tenant: str
    ref_count: int = 0
    is_encoded: bool = False
    error: RequestError | None = None


class EncoderCache:
    """Entries are reference-counted. An encoded entry without references stays until its rows are needed."""

    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        self._entries: dict[bytes, EncoderCacheEntry] = {}
        self._evictable: dict[bytes, EncoderCacheEntry] = {}  # least recently used first
        self._free_rows = np.arange(encoder.num_cache_rows, dtype=np.int32)
        self._num_available_rows = encoder.num_cache_rows  # free or evictable
        self._pending: dict[EncoderCacheEntry, Future[ProcessedImage]] = {}  # oldest first
        self._encoding_entry: EncoderCacheEntry | None = None
        self._encoding: Generator[float] | None = None
        self._executor = ThreadPoolExecutor(MAX_PENDING_IMAGES, "preprocess images")

    def count_pending_images(self, tenant: str) -> int:
        return sum(entry.tenant == tenant for entry in self._pending)

    def acquire_entry(self, key: bytes) -> EncoderCacheEntry | None:
        """Return a new reference to the entry of `key`, which may be pending, or None if there is no such entry."""
        entry = self._entries.get(key)
        if entry is not None:
            entry.ref_count += 1
            if self._evictable.pop(key, None):
                self._num_available_rows -= len(entry.rows)
        return entry

    def create_entry(self, key: bytes, image: ImageInput, num_tokens: int, tenant: str) -> EncoderCacheEntry | None:
        """Start preprocessing `image`, and return a reference to its entry. Return None if there is no capacity yet."""
        if len(self._pending) == MAX_PENDING_IMAGES or num_tokens > self._num_available_rows:
            return None
        while len(self._free_rows) < num_tokens:
            self._remove_entry(self._evictable.pop(next(iter(self._evictable))))
        rows, self._free_rows = np.split(self._free_rows, [num_tokens])
        self._num_available_rows -= num_tokens
        entry = EncoderCacheEntry(key, rows.copy(), tenant, ref_count=1)
        self._entries[key] = entry
        self._pending[entry] = self._executor.submit(self._encoder.preprocess_image, image)
        return entry

    def release_entry(self, entry: EncoderCacheEntry) -> None:
        """Drop one reference. Without references, a pending entry is cancelled."""
        entry.ref_count -= 1
        if entry.ref_count:
            return
        self._num_available_rows += len(entry.rows)
        if entry.is_encoded:
            self._evictable[entry.key] = entry
        else:
            self._stop_encoding(entry)
            self._remove_entry(entry)

    def run_encoder(self) -> bool:
        """Encode preprocessed images until the step's budget is used. Return False if there was nothing to do."""
        remaining_budget = 1.0
        has_run = False
        while remaining_budget > 0:
            entry = self._encoding_entry or next(
                (item for item, future in self._pending.items() if future.done()), None
            )
            if entry is None:
                break
            has_run = True
            try:
                remaining_budget -= self._advance_encoding(entry)
            except Exception as error:  # the encoder shares no state with the decoder, so only its requests fail
                entry.error = _convert_error(error)
                traceback.clear_frames(error.__traceback__)  # a reference cycle would keep the activations allocated
                self._stop_encoding(entry)
        return has_run

    def _advance_encoding(self, entry: EncoderCacheEntry) -> float:
        """Run the encoder to its next yield, and return the budget that it has used."""
        if self._encoding is None:
            self._encoding = self._encoder.encode_image(self._pending[entry].result(), entry.rows)
            self._encoding_entry = entry
        used_budget = next(self._encoding, None)
        if used_budget is not None:
            return used_budget
        entry.is_encoded = True
        self._stop_encoding(entry)
        return 0.0

    def _stop_encoding(self, entry: EncoderCacheEntry) -> None:
        if future := self._pending.pop(entry, None):
            future.cancel()
        if self._encoding and entry is self._encoding_entry:
            self._encoding.close()
            self._encoding = None
            self._encoding_entry = None

    def _remove_entry(self, entry: EncoderCacheEntry) -> None:
        del self._entries[entry.key]
        self._free_rows = np.concatenate([self._free_rows, entry.rows])


def _convert_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("Encoding an image has failed", exc_info=error)
    return RequestError("The model failed to encode an image of this request.", 500)
