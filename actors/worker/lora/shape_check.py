"""Checks that `lora_modules` fit their model, without the model's weights."""

from dataclasses import replace

import torch
from torch import Tensor

from actors.checkpoint import get_model_directory
from actors.settings import ModelSettings
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.loading.safetensors_reader import DummyCheckpointReader
from actors.worker.loading.sharding import DimShard
from actors.worker.lora.slots import AdapterSlots
from actors.worker.models.config_cache import read_config
from actors.worker.models.registry import create_model


class _ShapeOnlyReader(DummyCheckpointReader):
    """Returns matrices on the meta device, which take no memory."""

    def read(self, name: str, *shards: DimShard) -> Tensor:
        if len(shards) < 2:
            return super().read(name, *shards)
        return torch.empty([len(shard) for shard in shards], device="meta")


def check_adapter_shapes(settings: ModelSettings) -> None:
    """Raise the ModelLoadError that loading the model would raise for an adapter."""
    directory = get_model_directory(settings, weights=False)
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    config = replace(read_config(directory, settings.hf_overrides), quantization_config={})
    model = create_model(config, backend, tp_size=1)
    loader = model.create_loader(settings.model_copy(update={"quantization": None, "tensor_parallel_size": 1}), rank=0)
    loader.reader = _ShapeOnlyReader(directory, backend.device)
    slots = AdapterSlots(settings, backend)
    loader.add_lora_slots = slots.add_layer
    model.load_weights(loader)
    slots.check_lora_modules()
