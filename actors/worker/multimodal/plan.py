"""Sizes the vision encoder from the config alone, and adapts the decoder to it."""

import math
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from actors.checkpoint import get_model_directory, read_config_dict
from actors.common.logging import logger
from actors.multimodal.prompt_format import ImagePromptFormat
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.models.config import ModelConfig
from actors.worker.models.transformers_backend.meta_model import build_meta_model, parse_hf_config
from actors.worker.multimodal.families import VISION_FAMILIES
from actors.worker.multimodal.tower import ATTENTION_IMPLEMENTATION

MAX_MEMORY_FRACTION = 0.25  # of the memory that the weights leave; the KV cache needs the rest
MIN_IMAGE_TOKEN_LIMIT = 1280  # memory does not lower the limit further, as only Qwen's images can exceed this
MIN_CACHED_IMAGES = 2  # of the largest size
DEFAULT_CACHE_BYTES = 128 * 2**20
MAX_DEFAULT_CACHE_ROWS = 2**16
MAX_GPU_TILES_PER_CALL = 32  # a CPU gains nothing from batching tiles


class VisionPlan:
    def __init__(
        self, settings: ModelSettings, prompt_format: ImagePromptFormat, config: ModelConfig, backend: KernelBackend
    ) -> None:
        """`config` describes the decoder. Use `decoder_config` in its place."""
        hf_config = parse_hf_config(read_config_dict(get_model_directory(settings, False), settings.hf_overrides))
        self.prompt_format = prompt_format
        self.family = VISION_FAMILIES[hf_config.model_type](hf_config)
        self.decoder_config = self._adapt_decoder_config(config)
        self.meta_model: Any = build_meta_model(AutoModelForImageTextToText, hf_config, backend.activation_dtype)
        # Later than the constructor, which would reject an implementation for a tower that has no attention.
        self.meta_model.config.vision_config._attn_implementation = ATTENTION_IMPLEMENTATION
        self.modules = [self.meta_model.base_model.get_submodule(name) for name in self.family.module_names]
        self.module_prefixes = tuple(
            f"{self.meta_model.base_model_prefix}.{name}." for name in self.family.module_names
        )
        self.weight_bytes = backend.dtype.itemsize * sum(
            parameter.numel() for module in self.modules for parameter in module.parameters()
        )
        self.max_tiles_per_call = MAX_GPU_TILES_PER_CALL if backend.device.type == "cuda" else 1
        self.num_cache_layers = 1 + self.family.num_deepstack_layers
        self._row_bytes = self.num_cache_layers * config.hidden_size * backend.activation_dtype.itemsize
        patch_bytes = self._estimate_patch_bytes(backend.activation_dtype)
        self._token_activation_bytes = self.family.patches_per_token * patch_bytes + 2 * self._row_bytes
        self._largest_grid = prompt_format.get_largest_grid()
        max_model_len = settings.max_model_len or config.max_position_embeddings
        self.max_image_tokens = min(self._largest_grid.num_tokens, max_model_len)
        self.num_cache_rows = 0  # set by `fit_memory`

    def fit_memory(self, free_bytes: int) -> None:
        """Size the encoder cache and limit an image's size, given the `free_bytes` that all weights leave."""
        budget_bytes = int(free_bytes * MAX_MEMORY_FRACTION)
        num_fitting_tokens = budget_bytes // (self._token_activation_bytes + MIN_CACHED_IMAGES * self._row_bytes)
        token_limit = max(num_fitting_tokens, MIN_IMAGE_TOKEN_LIMIT)
        if token_limit < self.max_image_tokens:
            logger.warning(
                "An image is limited to %d tokens and not %d, to fit the memory; set max_pixels in "
                "mm_processor_kwargs to have larger images scaled down",
                token_limit,
                self.max_image_tokens,
            )
            self.max_image_tokens = token_limit
        num_default_rows = min(min(DEFAULT_CACHE_BYTES, budget_bytes // 4) // self._row_bytes, MAX_DEFAULT_CACHE_ROWS)
        self.num_cache_rows = max(MIN_CACHED_IMAGES * self.max_image_tokens, num_default_rows)

    @property
    def cache_bytes(self) -> int:
        return self.num_cache_rows * self._row_bytes

    @property
    def activation_bytes(self) -> int:
        num_tiles = min(self._largest_grid.num_tiles, self.max_tiles_per_call)
        num_tokens = min(self._largest_grid._replace(num_tiles=num_tiles).num_tokens, self.max_image_tokens)
        return num_tokens * self._token_activation_bytes

    @property
    def uses_mrope(self) -> bool:
        return any(layer.attention.spec.mrope_section for layer in self.decoder_config.layers)

    @property
    def is_bidirectional(self) -> bool:
        return any(layer.attention.spec.bidirectional for layer in self.decoder_config.layers)

    def adapt_batch_limits(self, settings: ModelSettings, limits: BatchLimits) -> BatchLimits:
        """Make a bidirectional image fit in half of a step, which leaves the other half for other sequences."""
        min_num_tokens = 2 * self.max_image_tokens
        if not self.is_bidirectional or limits.max_num_tokens >= min_num_tokens:
            return limits
        if settings.max_num_batched_tokens:
            logger.warning(
                "max_num_batched_tokens is raised from %d to %d, because one step must compute a whole image",
                limits.max_num_tokens,
                min_num_tokens,
            )
        return replace(limits, max_num_tokens=min_num_tokens)

    def _adapt_decoder_config(self, config: ModelConfig) -> ModelConfig:
        layers = []
        for layer in config.layers:
            attention = replace(layer.attention, spec=self.family.adapt_attention_spec(layer.attention.spec))
            layers.append(replace(layer, attention=attention))
        return replace(config, layers=tuple(layers))

    def _estimate_patch_bytes(self, dtype: torch.dtype) -> int:
        """Return the peak activation memory per patch: its pixels, and the larger of an MLP's and an attention's."""
        vision_config = self.family.vision_config
        hidden_size = getattr(vision_config, "hidden_size", None) or vision_config.mm_embed_dim
        intermediate_size = getattr(vision_config, "intermediate_size", 0)
        patch_size = getattr(vision_config, "model_patch_size", vision_config.patch_size)
        pixel_shape = (3, getattr(vision_config, "temporal_patch_size", 1), patch_size, patch_size)
        float32_size = torch.float32.itemsize
        mlp_bytes = dtype.itemsize * (3 * intermediate_size + 4 * hidden_size)
        attention_bytes = hidden_size * (6 * dtype.itemsize + 8 * float32_size)  # RoPE and the norms use float32
        return (float32_size + dtype.itemsize) * math.prod(pixel_shape) + max(mlp_bytes, attention_bytes)
