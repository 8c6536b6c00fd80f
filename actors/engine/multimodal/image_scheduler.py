"""Schedules the images of running sequences, and ends each prefill chunk before the first image that is not encoded.

A sequence references its next images in prompt order, and releases each once its tokens are computed. It can therefore
always progress with what it holds, however small the encoder cache is. Images inside a prefix hit are never encoded.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from actors.engine.multimodal.encoder_cache import EncoderCache, EncoderCacheEntry
from actors.engine.multimodal.prompt_images import PromptImage, compute_mrope_offsets, list_prompt_images
from actors.engine.sequence import Sequence, SequenceTable
from actors.errors import RequestError
from actors.protocol.image_encoder import ImageEncoder
from actors.protocol.request import EngineRequest
from actors.protocol.runner import ForwardBatch

NO_CHUNK_LIMIT = np.iinfo(np.int32).max


@dataclass(slots=True, eq=False)
class _Prefill:
    """A running sequence that has uncomputed image tokens."""

    sequence: Sequence
    images: deque[PromptImage]  # those with uncomputed tokens
    mrope_offsets: np.ndarray | None
    entries: deque[EncoderCacheEntry] = field(default_factory=deque)  # of the first of `images`

    @property
    def next_image(self) -> PromptImage | None:
        """The first image without an entry."""
        return self.images[len(self.entries)] if len(self.entries) < len(self.images) else None

    def get_encoded_length(self) -> int:
        """Return the number of leading tokens that need no further encoding."""
        for index, image in enumerate(self.images):
            if index == len(self.entries) or not self.entries[index].is_encoded:
                return image.start
        return NO_CHUNK_LIMIT


class ImageScheduler:
    """Owns the `chunk_limits` column of the `SequenceTable`."""

    def __init__(self, table: SequenceTable, encoder: ImageEncoder) -> None:
        self._table = table
        self._chunk_limits = np.full(table.num_rows, NO_CHUNK_LIMIT, np.int32)
        table.chunk_limits = self._chunk_limits
        self._encoder = encoder
        self._cache = EncoderCache(encoder)
        self._prefills: dict[int, _Prefill] = {}  # by row, in order of admission
        self._text_offsets = np.zeros(table.num_rows, np.int32)  # the M-RoPE offset after each row's last image

    def attach_images(self, sequences: list[Sequence], request: EngineRequest) -> None:
        """Give the new `sequences` of `request` their images. Raise RequestError if the model cannot take one."""
        # The samples of one prompt share the result, so that a large `n` does not delay a step.
        for placeholders, samples in groupby(sequences, lambda item: request.sequences[item.index].image_placeholders):
            images = list_prompt_images(request, placeholders, self._encoder.prompt_format)
            self._check_image_sizes(images)
            image_keys = [image.extra_cache_key for image in images]
            for sequence in samples:
                sequence.images = images
                sequence.extra_cache_keys = sequence.extra_cache_keys + image_keys

    def add_sequence(self, sequence: Sequence) -> None:
        """Track a `sequence` with images that has just been admitted."""
        row = sequence.row
        mrope_offsets = None
        if self._encoder.uses_mrope:
            mrope_offsets = compute_mrope_offsets(sequence.images)
            self._text_offsets[row] = mrope_offsets[-1, 0]
        self._prefills[row] = _Prefill(sequence, deque(sequence.images), mrope_offsets)
        self._update_prefill(row)

    def free_sequence(self, row: int) -> None:
        self._text_offsets[row] = 0
        self._chunk_limits[row] = NO_CHUNK_LIMIT
        if prefill := self._prefills.pop(row, None):
            for entry in prefill.entries:
                self._cache.release_entry(entry)

    def run_encoder(self) -> bool:
        """Spend one step's encoder budget, before the step is scheduled. Return False if there was nothing to do."""
        if not self._prefills:
            return False
        self._update_prefills()
        self._create_entries()
        has_run = self._cache.run_encoder()
        self._create_entries()  # so that preprocessing overlaps the step
        self._update_prefills()
        return has_run

    def get_failures(self) -> dict[int, RequestError]:
        """Return the error of each request with an image that cannot be encoded."""
        return {
            prefill.sequence.request_id: entry.error
            for prefill in self._prefills.values()
            for entry in prefill.entries
            if entry.error
        }

    def schedule_bidirectional_images(self, token_budget: int) -> int:
        """Schedule chunks that contain whole images, oldest sequence first, and return their number of tokens.

        The scheduler may end a chunk at any token, so `chunk_limits` keeps it out of all bidirectional images.
        """
        if not self._encoder.is_bidirectional:
            return 0
        table = self._table
        num_tokens = 0
        for row, prefill in self._prefills.items():
            start = table.num_computed_tokens.item(row)
            end = min(start + token_budget - num_tokens, prefill.get_encoded_length(), table.num_tokens.item(row))
            end = next((image.start for image in prefill.images if image.start < end < image.end), end)
            if end >= prefill.images[0].end and not table.is_blocked[row]:
                table.num_scheduled_tokens[row] = end - start
                self._chunk_limits[row] = start
                num_tokens += end - start
        return num_tokens

    def add_batch_inputs(self, batch: ForwardBatch, rows: np.ndarray) -> None:
        """Set the image fields of `batch`, which has a query for each of `rows`."""
        if self._encoder.uses_mrope and self._text_offsets[rows].any():
            self._initialize_mrope_offsets(batch, rows)
        if not self._prefills:
            return
        for seq_index, row in enumerate(rows.tolist()):
            if row in self._prefills:
                self._add_prefill_inputs(batch, rows, seq_index)

    def _check_image_sizes(self, images: list[PromptImage]) -> None:
        for image in images:
            if image.grid.num_tokens > self._encoder.max_image_tokens:
                raise RequestError(
                    f"An image of {image.image.width}x{image.image.height} pixels has {image.grid.num_tokens} tokens, "
                    f"and this server has memory for {self._encoder.max_image_tokens}. Send a smaller image, or set "
                    "its detail to low."
                )

    def _initialize_mrope_offsets(self, batch: ForwardBatch, rows: np.ndarray) -> np.ndarray:
        if batch.mrope_offsets is None:
            batch.mrope_offsets = self._text_offsets[rows].repeat(3 * np.diff(batch.query_start_loc)).reshape(-1, 3)
        return batch.mrope_offsets

    def _add_prefill_inputs(self, batch: ForwardBatch, rows: np.ndarray, seq_index: int) -> None:
        row = rows.item(seq_index)
        prefill = self._prefills[row]
        first_token = batch.query_start_loc.item(seq_index)
        start = batch.positions.item(first_token)
        end = batch.seq_lens.item(seq_index)
        if prefill.mrope_offsets is not None:
            offsets = prefill.mrope_offsets[start:end]
            self._initialize_mrope_offsets(batch, rows)[first_token : first_token + len(offsets)] = offsets
        for image, entry in zip(prefill.images, prefill.entries, strict=False):
            if image.start >= end:
                break
            token_ids = self._table.token_ids[row, image.start : image.end]
            positions = image.start + np.flatnonzero(token_ids == self._encoder.prompt_format.image_token_id)
            is_in_chunk = (positions >= start) & (positions < end)
            token_indices = first_token + positions[is_in_chunk] - start
            if batch.image_embedding_indices is None:
                batch.image_embedding_indices = np.full_like(batch.positions, -1)
            batch.image_embedding_indices[token_indices] = entry.rows[is_in_chunk]
            if self._encoder.is_bidirectional:
                if batch.last_visible_positions is None:
                    batch.last_visible_positions = batch.positions.copy()
                batch.last_visible_positions[token_indices] = image.end - 1

    def _update_prefills(self) -> None:
        for row in list(self._prefills):
            self._update_prefill(row)

    def _update_prefill(self, row: int) -> None:
        """Release the computed images of `row`, acquire the next ones that have entries, and set its chunk limit."""
        prefill = self._prefills[row]
        num_computed_tokens = self._table.num_computed_tokens.item(row)
        while prefill.images and prefill.images[0].end <= num_computed_tokens:
            prefill.images.popleft()
            if prefill.entries:
                self._cache.release_entry(prefill.entries.popleft())
        if not prefill.images:
            del self._prefills[row]
            self._chunk_limits[row] = NO_CHUNK_LIMIT
            return
        while (image := prefill.next_image) and (entry := self._cache.acquire_entry(image.key)):
            prefill.entries.append(entry)
        chunk_limit = prefill.images[0].start if self._encoder.is_bidirectional else prefill.get_encoded_length()
        self._chunk_limits[row] = max(chunk_limit, num_computed_tokens)

    def _create_entries(self) -> None:
        """Start on further images, alternating between tenants. None overtakes one that does not fit yet."""

        def get_order(prefill: _Prefill) -> tuple[int, tuple[int, int]]:
            return self._cache.count_pending_images(prefill.sequence.tenant), prefill.sequence.scheduling_order

        while candidates := [prefill for prefill in self._prefills.values() if prefill.next_image]:
            prefill = min(candidates, key=get_order)
            image = prefill.images[len(prefill.entries)]
            entry = self._cache.acquire_entry(image.key) or self._cache.create_entry(
                image.key, image.image, image.grid.num_tokens, prefill.sequence.tenant
            )
            if entry is None:
                return
            prefill.entries.append(entry)
