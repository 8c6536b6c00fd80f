"""The images of one sequence: their cache keys, and the inputs that they add to a forward pass."""

from hashlib import sha256
from typing import NamedTuple

import numpy as np

from actors.multimodal.prompt_format import ImagePromptFormat, TokenGrid
from actors.protocol.request import EngineRequest, ExtraCacheKey, ImageInput, ImagePlaceholder


class PromptImage(NamedTuple):
    """One occurrence of an image in a prompt."""

    image: ImageInput
    key: bytes  # in the encoder cache. It is salted, so that timing reveals nothing about another tenant's images
    grid: TokenGrid
    start: int
    end: int  # exclusive

    @property
    def extra_cache_key(self) -> ExtraCacheKey:
        return ExtraCacheKey(self.start, self.end, self.image.digest)


def list_prompt_images(
    request: EngineRequest, placeholders: list[ImagePlaceholder], prompt_format: ImagePromptFormat
) -> list[PromptImage]:
    """Return the image of `request` at each of `placeholders`."""
    salt = request.salt
    prompt_images = []
    for placeholder in placeholders:
        image = request.images[placeholder.image_index]
        key = sha256(salt + image.digest).digest()
        grid = prompt_format.get_token_grid(image)
        prompt_images.append(PromptImage(image, key, grid, placeholder.start, placeholder.end))
    return prompt_images


def compute_mrope_offsets(images: list[PromptImage]) -> np.ndarray:
    """Return `ForwardBatch.mrope_offsets` up to the first token after the last image. Later tokens equal that one.

    The token in row r and column c of an image that starts at RoPE position s has the positions (s, s + r, s + c).
    Text continues at s + max(rows, columns), so its offset decreases with each image.
    """
    offsets = np.zeros((images[-1].end + 1, 3), np.int32)
    text_offset = 0
    text_start = 0
    for image in images:
        offsets[text_start : image.start] = text_offset
        token_indices = np.arange(image.grid.num_tokens)
        rows, columns = np.divmod(token_indices, image.grid.num_columns)
        grid_positions = np.stack([np.zeros_like(rows), rows, columns], axis=1)
        offsets[image.start : image.end] = text_offset + grid_positions - token_indices[:, None]
        text_offset += max(image.grid.num_rows, image.grid.num_columns) - image.grid.num_tokens
        text_start = image.end
    offsets[text_start:] = text_offset
    return offsets
