"""The interface between the engine core and the vision encoder, which runs on rank 0 only."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from actors.protocol.request import ImageInput

if TYPE_CHECKING:  # importing it loads the hub's client, which the Engine's own process does not need
    from actors.multimodal.prompt_format import ImagePromptFormat

ProcessedImage = Any  # the result of `ImageEncoder.preprocess_image`; opaque to the engine


class ImageEncoder(Protocol):
    prompt_format: "ImagePromptFormat"
    max_image_tokens: int
    num_cache_rows: int  # the encoder cache has one row per image token; at least `max_image_tokens`
    uses_mrope: bool
    # Whether an image's tokens attend to each other, so that one step must compute all of them. They then take at most
    # half of `max_num_batched_tokens`.
    is_bidirectional: bool

    def preprocess_image(self, image: ImageInput) -> ProcessedImage:
        """Decode, resize and normalize `image`. Thread-safe. Raise RequestError if the file is damaged."""

    def encode_image(self, image: ProcessedImage, cache_rows: np.ndarray) -> Generator[float]:
        """Write the embeddings of `image` to `cache_rows`. Closing the generator cancels it.

        The generator yields regularly, with the fraction of one step's encoder budget that it has used since the last
        yield. Steps may run while it is suspended, but no other image may be encoded.
        """
