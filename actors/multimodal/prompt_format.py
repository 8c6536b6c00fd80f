"""How each model family represents an image in a prompt, computed from the image's size alone.

transformers' processors import torch, so their size arithmetic is repeated here for the ingress and the engine. The
tests compare the two.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from actors.checkpoint import get_model_directory, read_config_dict, read_json
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError, RequestError
from actors.protocol.request import ImageDetail, ImageInput, ImagePlaceholder
from actors.settings import ModelSettings

LOW_DETAIL_PIXELS = 512 * 512


class TokenGrid(NamedTuple):
    """An image's tokens: `num_tiles` grids, each of which the vision encoder processes separately."""

    num_rows: int
    num_columns: int
    num_tiles: int = 1

    @property
    def num_tokens(self) -> int:
        return self.num_rows * self.num_columns * self.num_tiles


class ImagePromptFormat(ABC):
    placeholder: ClassVar[str]  # what the chat template writes for an image, and `expand_placeholder` replaces
    # The processor options that `mm_processor_kwargs` may override, with transformers' defaults.
    default_options: ClassVar[dict[str, Any]]

    def __init__(self, config: dict[str, Any], options: dict[str, Any]) -> None:
        """`config` is config.json, and `options` configures the image processor."""
        self._config = config
        self._options = self.default_options | {name: value for name, value in options.items() if value is not None}
        self.image_token_id: int = config.get("image_token_id", config.get("image_token_index", -1))

    @abstractmethod
    def get_token_grid(self, image: ImageInput) -> TokenGrid:
        """Raise RequestError if the model cannot take an image of this size."""

    @abstractmethod
    def expand_placeholder(self, image: ImageInput) -> str:
        """Return the text that replaces `placeholder`. Its newlines may merge with adjacent ones into one token."""

    @abstractmethod
    def get_largest_grid(self) -> TokenGrid:
        """Return a grid with at least as many tokens as any image has."""

    def get_processor_options(self, detail: ImageDetail) -> dict[str, Any]:
        """Return the keyword arguments of transformers' image processor."""
        return {name: self._options[name] for name in self.default_options}

    def find_placeholders(
        self, token_ids: Sequence[int], images: Sequence[ImageInput], image_indices: Sequence[int]
    ) -> list[ImagePlaceholder]:
        """Locate the images of an expanded prompt. `image_indices` index `images`, in the order of the prompt."""
        positions = [position for position, token_id in enumerate(token_ids) if token_id == self.image_token_id]
        token_counts = [self.get_token_grid(images[index]).num_tokens for index in image_indices]
        if len(positions) != sum(token_counts):
            raise RequestError(
                f"The prompt has {len(positions)} image tokens, but its {len(image_indices)} image(s) need "
                f"{sum(token_counts)}. The chat template must write {self.placeholder} once for each image."
            )
        placeholders = []
        offset = 0
        for index, num_tokens in zip(image_indices, token_counts, strict=True):
            placeholders.append(ImagePlaceholder(index, positions[offset], positions[offset + num_tokens - 1] + 1))
            offset += num_tokens
        return placeholders


class Idefics3Format(ImagePromptFormat):
    """The image is scaled up or down, and split into square tiles. A last tile shows the whole image."""

    placeholder = "<image>"
    default_options: ClassVar = {
        "do_image_splitting": True,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
    }
    _MAX_EDGE = 4096

    def get_token_grid(self, image: ImageInput) -> TokenGrid:
        side = self._get_tile_side()
        num_tile_rows, num_tile_columns = self._count_tiles(image)
        return TokenGrid(side, side, num_tile_rows * num_tile_columns + 1)

    def expand_placeholder(self, image: ImageInput) -> str:
        separator = "<fake_token_around_image>"
        tile = self.placeholder * self._get_tile_side() ** 2
        num_tile_rows, num_tile_columns = self._count_tiles(image)
        lines = [
            "".join(f"{separator}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(num_tile_columns)) + "\n"
            for row in range(num_tile_rows)
        ]
        if lines:
            lines.append("\n")
        return "".join(lines) + f"{separator}<global-img>{tile}{separator}"

    def get_largest_grid(self) -> TokenGrid:
        edge = self._options["size"]["longest_edge"]
        return self.get_token_grid(ImageInput(b"", b"", width=edge, height=edge))

    def get_processor_options(self, detail: ImageDetail) -> dict[str, Any]:
        options = super().get_processor_options(detail)
        options["do_resize"] = True  # without it, the number of tiles has no limit
        if detail == "low":
            options["do_image_splitting"] = False
        return options

    def _get_tile_side(self) -> int:
        num_patches = self._options["max_image_size"]["longest_edge"] // self._config["vision_config"]["patch_size"]
        return num_patches // self._config.get("scale_factor", 2)

    def _count_tiles(self, image: ImageInput) -> tuple[int, int]:
        """Return the rows and columns of tiles, or zeros if the image is not split."""
        if not self.get_processor_options(image.detail)["do_image_splitting"]:
            return 0, 0
        is_landscape = image.width >= image.height

        def scale_short_edge(long_edge: int, old_long_edge: int, old_short_edge: int) -> int:
            # The two orientations round differently in floating point, as in transformers.
            if is_landscape:
                return int(long_edge / (old_long_edge / old_short_edge))
            return int(long_edge * (old_short_edge / old_long_edge))

        long_edge = self._options["size"]["longest_edge"]
        short_edge = scale_short_edge(long_edge, max(image.width, image.height), min(image.width, image.height))
        short_edge = max(1, short_edge + short_edge % 2)
        if long_edge > self._MAX_EDGE:
            short_edge = max(1, scale_short_edge(self._MAX_EDGE, long_edge, short_edge))
            long_edge = self._MAX_EDGE
        tile_edge = self._options["max_image_size"]["longest_edge"]
        num_long_tiles = ceil_div(long_edge, tile_edge)
        if num_long_tiles == 1:
            return 0, 0
        num_short_tiles = ceil_div(scale_short_edge(num_long_tiles * tile_edge, long_edge, short_edge), tile_edge)
        if num_short_tiles == 0:
            raise RequestError(f"An image of {image.width}x{image.height} pixels is too narrow for this model.")
        return (num_short_tiles, num_long_tiles) if is_landscape else (num_long_tiles, num_short_tiles)


class QwenFormat(ImagePromptFormat):
    """One token per square of `patch_size * merge_size` pixels. `size` bounds the area, despite its keys' names."""

    placeholder = "<|image_pad|>"
    default_options: ClassVar = {"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}}
    _MAX_ASPECT_RATIO = 200

    def get_token_grid(self, image: ImageInput) -> TokenGrid:
        height = image.height
        width = image.width
        if max(height, width) / min(height, width) > self._MAX_ASPECT_RATIO:
            raise RequestError(
                f"An image of {width}x{height} pixels has an aspect ratio above {self._MAX_ASPECT_RATIO}, the limit."
            )
        size = self.get_processor_options(image.detail)["size"]
        unit = self._get_token_edge()
        grid = TokenGrid(round(height / unit), round(width / unit))
        if grid.num_tokens * unit**2 > size["longest_edge"]:
            scale = math.sqrt(height * width / size["longest_edge"])
            return TokenGrid(max(1, math.floor(height / scale / unit)), max(1, math.floor(width / scale / unit)))
        if grid.num_tokens * unit**2 < size["shortest_edge"]:
            scale = math.sqrt(size["shortest_edge"] / (height * width))
            return TokenGrid(math.ceil(height * scale / unit), math.ceil(width * scale / unit))
        return grid

    def expand_placeholder(self, image: ImageInput) -> str:
        return self.placeholder * self.get_token_grid(image).num_tokens

    def get_largest_grid(self) -> TokenGrid:
        size = self.get_processor_options("high")["size"]
        min_tokens = size["shortest_edge"] // self._get_token_edge() ** 2
        max_tokens = size["longest_edge"] // self._get_token_edge() ** 2
        # Rounding up adds at most one row and one column to a small or narrow image.
        max_side = math.isqrt(self._MAX_ASPECT_RATIO * (max_tokens + 1)) + 1
        return TokenGrid(1, max(max_tokens, min_tokens + 2 * max_side))

    def get_processor_options(self, detail: ImageDetail) -> dict[str, Any]:
        size = self._options["size"]
        max_pixels = self._options.get("max_pixels") or size["longest_edge"]
        if detail == "low":
            max_pixels = min(max_pixels, LOW_DETAIL_PIXELS)
        min_pixels = min(max_pixels, self._options.get("min_pixels") or size["shortest_edge"])
        return {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}}

    def _get_token_edge(self) -> int:
        vision_config = self._config["vision_config"]
        return vision_config["patch_size"] * vision_config["spatial_merge_size"]


class Gemma3Format(ImagePromptFormat):
    """Every image is resized to the same square."""

    placeholder = "<start_of_image>"
    default_options: ClassVar = {}

    def get_token_grid(self, image: ImageInput) -> TokenGrid:
        return self.get_largest_grid()

    def expand_placeholder(self, image: ImageInput) -> str:
        image_tokens = "<image_soft_token>" * self.get_token_grid(image).num_tokens
        return f"\n\n<start_of_image>{image_tokens}<end_of_image>\n\n"

    def get_largest_grid(self) -> TokenGrid:
        side = math.isqrt(self._config.get("mm_tokens_per_image", 256))
        return TokenGrid(side, side)

    def get_processor_options(self, detail: ImageDetail) -> dict[str, Any]:
        return {"do_pan_and_scan": False}


class Gemma4Format(ImagePromptFormat):
    """The image is scaled up or down to at most `max_soft_tokens` tokens, and keeps its aspect ratio."""

    placeholder = "<|image|>"
    default_options: ClassVar = {"max_soft_tokens": 280}
    _LOW_DETAIL_TOKENS = 70

    def get_token_grid(self, image: ImageInput) -> TokenGrid:
        max_tokens = self.get_processor_options(image.detail)["max_soft_tokens"]
        unit = self._get_token_edge()
        scale = math.sqrt(max_tokens * unit**2 / (image.height * image.width))
        grid = TokenGrid(math.floor(scale * image.height / unit), math.floor(scale * image.width / unit))
        if grid.num_rows == 0:
            return TokenGrid(1, min(image.width // image.height, max_tokens))
        if grid.num_columns == 0:
            return TokenGrid(min(image.height // image.width, max_tokens), 1)
        return grid

    def expand_placeholder(self, image: ImageInput) -> str:
        return f"<|image>{self.placeholder * self.get_token_grid(image).num_tokens}<image|>"

    def get_largest_grid(self) -> TokenGrid:
        return TokenGrid(1, self._options["max_soft_tokens"])

    def get_processor_options(self, detail: ImageDetail) -> dict[str, Any]:
        return {"max_soft_tokens": self._LOW_DETAIL_TOKENS if detail == "low" else self._options["max_soft_tokens"]}

    def _get_token_edge(self) -> int:
        return self._options.get("patch_size", 16) * self._options.get("pooling_kernel_size", 3)


# By config.json's `model_type`.
_FORMAT_CLASSES: dict[str, type[ImagePromptFormat]] = {
    "idefics3": Idefics3Format,
    "qwen3_vl": QwenFormat,
    "qwen3_vl_moe": QwenFormat,
    "qwen3_5": QwenFormat,
    "qwen3_5_moe": QwenFormat,
    "gemma3": Gemma3Format,
    "gemma4": Gemma4Format,
    "gemma4_unified": Gemma4Format,
}


def load_image_prompt_format(settings: ModelSettings) -> ImagePromptFormat | None:
    """Return None if the model takes no images, as served with `settings`."""
    if settings.language_model_only or settings.limit_mm_per_prompt.image == 0 or settings.model_impl == "transformers":
        return None
    directory = get_model_directory(settings, weights=False)
    config = read_config_dict(directory, settings.hf_overrides)
    format_class = _FORMAT_CLASSES.get(config.get("model_type", ""))
    options = read_processor_options(directory)
    # Text-only fine-tunes often keep the vision config, but not the processor's.
    if format_class is None or not config.get("vision_config") or not options:
        return None
    supported_names = set(format_class.default_options)
    if format_class is QwenFormat:
        supported_names |= {"min_pixels", "max_pixels"}
    if unknown_names := sorted(settings.mm_processor_kwargs.keys() - supported_names):
        raise ModelLoadError(f"mm_processor_kwargs has {unknown_names}; this model supports {sorted(supported_names)}")
    for name, value in settings.mm_processor_kwargs.items():
        old_value = options.get(name) or format_class.default_options.get(name)
        is_nested = isinstance(old_value, dict) and isinstance(value, dict)
        options[name] = old_value | value if is_nested else value  # `size` may override only one of its two bounds
    return format_class(config, options)


def read_processor_options(directory: Path) -> dict[str, Any]:
    """Return the image processor's config. transformers 5 nests it in the processor's."""
    nested_options = read_json(directory, "processor_config.json").get("image_processor")
    return nested_options or read_json(directory, "preprocessor_config.json")
