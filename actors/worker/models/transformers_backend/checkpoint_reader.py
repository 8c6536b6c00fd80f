"""Presents a checkpoint under the tensor names and shapes of a transformers model, and reads each tensor on demand."""

import re
from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from actors.errors import ModelLoadError
from actors.worker.loading.safetensors_reader import CheckpointReader, TensorMetadata
from actors.worker.loading.sharding import DimShard

EXPERT_TENSOR_PATTERN = re.compile(r"(?P<module>.*)\.(?P<index>\d+)\.(?P<layer>\w+)\.(?P<suffix>\w+)")
EXPERT_LAYER_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
DERIVED_DTYPE = "derived"  # in the metadata of a tensor that is computed from stored ones


class ConvertingCheckpointReader(CheckpointReader):
    """Applies transformers' renamings and conversions, and resolves tied weights.

    The weight of a Conv1D appears transposed, as that of a linear layer. The experts of the modules `expert_names`
    appear one by one, as in the base class, so that a rank reads only its shards, in any format.
    """

    def __init__(
        self, model_directory: Path, device: torch.device, model: PreTrainedModel, expert_names: Collection[str] = ()
    ) -> None:
        self._stored_tensors: list[TensorMetadata] = []
        super().__init__(model_directory, device)
        self._model = model
        self._expert_names = expert_names
        self._state_dict = model.state_dict()
        self._module_names = {name for name, _ in model.named_modules()}
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        # By the name of a conversion's first output: its inputs, each with the source pattern that it matched.
        self._conversion_inputs: dict[str, list[tuple[str, TensorMetadata]]] = {}
        self._derived_loaders: dict[str, Callable[[], Tensor]] = {}
        self._last_conversion: dict[str, Tensor] = {}
        for metadata in sorted(self._stored_tensors, key=lambda metadata: dot_natural_key(metadata.name)):
            self._map_stored_tensor(metadata)
        self._unstack_experts()
        self.unused_names = set(self.metadata)
        self._alias_tied_weights()
        self._transpose_conv1d_weights()

    def _register_tensor(self, metadata: TensorMetadata) -> None:
        self._stored_tensors.append(metadata)

    def _map_stored_tensor(self, metadata: TensorMetadata) -> None:
        name, _ = self._rename(metadata.name, converters=[])
        match = EXPERT_TENSOR_PATTERN.fullmatch(name)
        if match and self._resolve_prefix(match["module"]) in self._expert_names:
            layer_name = EXPERT_LAYER_NAMES.get(match["layer"], match["layer"])
            module_name = self._resolve_prefix(match["module"])
            self.metadata[f"{module_name}.{match['index']}.{layer_name}.{match['suffix']}"] = metadata
            return
        converted_name, source_pattern = self._rename(metadata.name, self._converters)
        if source_pattern is not None and converted_name in self._state_dict:
            self._add_conversion_input(converted_name, source_pattern, metadata)
        elif name in self._state_dict:
            self.metadata[name] = metadata
        else:  # a quantized layer's tensor, or one that needed no renaming
            module_name, _, tensor_name = name.rpartition(".")
            if self._resolve_prefix(module_name) not in self._module_names:
                module_name, _, tensor_name = metadata.name.rpartition(".")
            self.metadata[f"{self._resolve_prefix(module_name)}.{tensor_name}".lstrip(".")] = metadata

    def _rename(self, name: str, converters: list[WeightConverter]) -> tuple[str, str | None]:
        return rename_source_key(name, self._renamings, converters, self._model.base_model_prefix, self._state_dict)

    def _resolve_prefix(self, module_name: str) -> str:
        """Add or remove the base model's prefix, as a checkpoint may be of the model with or without its head."""
        prefix = f"{self._model.base_model_prefix}."
        candidates = (module_name, module_name.removeprefix(prefix), prefix + module_name)
        return next((candidate for candidate in candidates if candidate in self._module_names), module_name)

    def _find_converter(self, source_pattern: str) -> WeightConverter:
        return next(
            converter for converter in reversed(self._converters) if source_pattern in converter.source_patterns
        )

    def _add_conversion_input(self, first_name: str, source_pattern: str, metadata: TensorMetadata) -> None:
        self._conversion_inputs.setdefault(first_name, []).append((source_pattern, metadata))
        target_patterns = self._find_converter(source_pattern).target_patterns
        for target_pattern in target_patterns:
            name = first_name.replace(target_patterns[0], target_pattern)
            if name in self._state_dict:
                shape = list(self._state_dict[name].shape)
                self._add_derived_tensor(name, shape, partial(self._load_converted_tensor, first_name, name))

    def _add_derived_tensor(self, name: str, shape: list[int], load_tensor: Callable[[], Tensor]) -> None:
        self.metadata[name] = TensorMetadata(Path(), name, shape, DERIVED_DTYPE)
        self._derived_loaders[name] = load_tensor

    def _load_converted_tensor(self, first_name: str, name: str) -> Tensor:
        if name not in self._last_conversion:
            self._last_conversion = {}
            inputs = self._conversion_inputs[first_name]
            converter = deepcopy(self._find_converter(inputs[0][0]))
            for source_pattern, metadata in inputs:
                tensor: Any = self._load_tensor(metadata, ())  # accepted in place of the annotated Future
                converter.add_tensor(first_name, metadata.name, source_pattern, tensor)
            self._last_conversion = converter.convert(first_name, model=self._model, config=self._model.config)
        output = self._last_conversion[name]
        return output[0] if isinstance(output, list) else output

    def _unstack_experts(self) -> None:
        for name in list(self.metadata):
            if name.rpartition(".")[0] in self._expert_names:
                self._register_experts(name, self.metadata.pop(name))

    def _alias_tied_weights(self) -> None:
        """As in transformers, a tied weight that the checkpoint stores is loaded as stored."""
        for target_name, source_name in self._model.all_tied_weights_keys.items():
            if source_name in self.metadata:
                self.metadata.setdefault(target_name, self.metadata[source_name])
            elif target_name in self.metadata:
                self.metadata[source_name] = self.metadata[target_name]

    def _transpose_conv1d_weights(self) -> None:
        for module_name, module in self._model.named_modules():
            name = f"{module_name}.weight"
            if isinstance(module, Conv1D) and name in self.metadata:
                stored = self.metadata[name]
                self._add_derived_tensor(name, stored.shape[::-1], partial(self._load_transposed_tensor, stored))

    def _load_transposed_tensor(self, metadata: TensorMetadata) -> Tensor:
        return self._load_tensor(metadata, ()).T

    def _load_tensor(self, metadata: TensorMetadata, shards: tuple[DimShard, ...]) -> Tensor:
        if metadata.dtype != DERIVED_DTYPE:
            return super()._load_tensor(metadata, shards)
        tensor = self._derived_loaders[metadata.name]()
        if metadata.expert_index is not None:
            tensor = tensor[metadata.expert_index]
        if list(tensor.shape) != metadata.shape:
            raise ModelLoadError(
                f"the tensor {metadata.name} has shape {list(tensor.shape)}, but the config implies {metadata.shape}"
            )
        return tensor[tuple(shard.span for shard in shards)].clone(memory_format=torch.contiguous_format)
