"""What differs between the vision families: their modules, processors and calls, and what their decoders need."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from actors.worker.kernels.specs import AttentionSpec

ProcessorOutput = dict[str, Tensor]


class VisionFamily:
    processor_name: ClassVar[str]  # a class of transformers that uses Pillow, because torchvision is not a dependency
    module_names: ClassVar[tuple[str, ...]]  # the tower and the projector, in transformers' base model

    def __init__(self, hf_config: Any) -> None:
        self.hf_config = hf_config
        self.vision_config = hf_config.vision_config

    @property
    def patches_per_token(self) -> int:
        raise NotImplementedError

    @property
    def num_deepstack_layers(self) -> int:
        """The number of decoder layers after which further embeddings are added to the image tokens."""
        return 0

    def adapt_attention_spec(self, spec: AttentionSpec) -> AttentionSpec:
        """Return the `spec` of a decoder layer, with the options that only images need."""
        return spec

    def adapt_processor_config(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def split_inputs(self, inputs: ProcessorOutput, max_num_tiles: int) -> Iterator[ProcessorOutput]:
        """Yield the arguments of each `get_image_features` call for one image, without padding."""
        yield inputs

    def get_embeddings(self, output: Any) -> Tensor:
        """Convert the result of `get_image_features` to [1 + num_deepstack_layers, num_tokens, hidden_size]."""
        return output.pooler_output[0][None]


class Idefics3Family(VisionFamily):
    processor_name = "Idefics3ImageProcessorPil"
    module_names = ("vision_model", "connector")

    @property
    def patches_per_token(self) -> int:
        return self.hf_config.scale_factor**2

    def adapt_processor_config(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"do_pad": False}  # all tiles have one size

    def split_inputs(self, inputs: ProcessorOutput, max_num_tiles: int) -> Iterator[ProcessorOutput]:
        for tiles in inputs["pixel_values"].split(max_num_tiles, dim=1):
            yield {"pixel_values": tiles}


class Qwen3_5Family(VisionFamily):
    processor_name = "Qwen2VLImageProcessorPil"
    module_names = ("visual",)
    default_mrope_section: ClassVar = (11, 11, 10)

    @property
    def patches_per_token(self) -> int:
        return self.vision_config.spatial_merge_size**2

    def adapt_attention_spec(self, spec: AttentionSpec) -> AttentionSpec:
        section = self.hf_config.text_config.rope_parameters.get("mrope_section", self.default_mrope_section)
        return replace(spec, mrope_section=tuple(section))


class Qwen3VLFamily(Qwen3_5Family):
    default_mrope_section = (24, 20, 20)

    @property
    def num_deepstack_layers(self) -> int:
        return len(self.vision_config.deepstack_visual_indexes)

    def get_embeddings(self, output: Any) -> Tensor:
        return torch.stack([images[0] for images in (output.pooler_output, *output.deepstack_features)])


class Gemma3Family(VisionFamily):
    processor_name = "Gemma3ImageProcessorPil"
    module_names = ("vision_tower", "multi_modal_projector")

    @property
    def patches_per_token(self) -> int:
        num_patches = (self.vision_config.image_size // self.vision_config.patch_size) ** 2
        return num_patches // self.hf_config.mm_tokens_per_image

    def adapt_attention_spec(self, spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, bidirectional=True)

    def split_inputs(self, inputs: ProcessorOutput, max_num_tiles: int) -> Iterator[ProcessorOutput]:
        yield {"pixel_values": inputs["pixel_values"]}


class Gemma4Family(VisionFamily):
    processor_name = "Gemma4ImageProcessorPil"
    module_names: ClassVar[tuple[str, ...]] = ("vision_tower", "embed_vision")

    @property
    def patches_per_token(self) -> int:
        return self.vision_config.pooling_kernel_size**2

    def adapt_attention_spec(self, spec: AttentionSpec) -> AttentionSpec:
        is_enabled = self.hf_config.text_config.use_bidirectional_attention == "vision"
        return replace(spec, bidirectional=is_enabled and spec.sliding_window is not None)

    def split_inputs(self, inputs: ProcessorOutput, max_num_tiles: int) -> Iterator[ProcessorOutput]:
        num_patches = int(inputs["num_soft_tokens_per_image"][0]) * self.patches_per_token
        yield {name: inputs[name][:, :num_patches] for name in ("pixel_values", "image_position_ids")}


class Gemma4UnifiedFamily(Gemma4Family):
    """It has no tower: each token is a projection of one large patch."""

    module_names = ("embed_vision",)

    @property
    def patches_per_token(self) -> int:
        return 1

    def adapt_processor_config(self, options: dict[str, Any]) -> dict[str, Any]:
        """Its own processor needs torchvision, and merges small patches to what Gemma 4's gives for large ones."""
        return options | {"patch_size": self.vision_config.model_patch_size, "pooling_kernel_size": 1}


# By config.json's `model_type`, like the prompt formats.
VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "idefics3": Idefics3Family,
    "qwen3_vl": Qwen3VLFamily,
    "qwen3_vl_moe": Qwen3VLFamily,
    "qwen3_5": Qwen3_5Family,
    "qwen3_5_moe": Qwen3_5Family,
    "gemma3": Gemma3Family,
    "gemma4": Gemma4Family,
    "gemma4_unified": Gemma4UnifiedFamily,
}
