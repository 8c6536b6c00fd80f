"""The matrices of one LoRA adapter, by the names of the model's linear layers."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from actors.errors import ModelLoadError
from actors.peft_files import WEIGHTS_FILE_NAME, AdapterModule, StoredTensor, list_adapter_modules
from actors.protocol.lora import AdapterFiles
from actors.worker.loading.safetensors_reader import SAFETENSORS_DTYPES, get_canonical_name
from actors.worker.loading.sharding import DimShard


class Adapter:
    def __init__(self, files: AdapterFiles, max_rank: int | None = None) -> None:
        self._bytes = np.frombuffer(files.weights, np.uint8)
        self.modules: dict[str, AdapterModule] = {}
        for module in list_adapter_modules(files, max_rank):
            # A module that training never reached, such as a vision layer under text-only data, still has B = 0.
            if self._bytes[slice(*module.lora_b.data_offsets)].any():
                self.modules[get_canonical_name(f"{module.name}.weight").removesuffix(".weight")] = module

    def check_modules(self, supported_names: Collection[str]) -> None:
        """Raise ModelLoadError if the adapter changes a module that is not in `supported_names`."""
        for name, module in self.modules.items():
            if name not in supported_names:
                raise ModelLoadError(
                    f"it targets {module.name}, which this model does not have, or on which LoRA is not supported"
                )

    def check_shape(self, name: str, output_size: int, input_size: int) -> None:
        module = self.modules[name]
        shape = [module.lora_b.shape[0], module.lora_a.shape[1]]
        if shape != [output_size, input_size]:
            raise ModelLoadError(
                f"it is for another base model: its {module.name} has shape {shape}, "
                f"and this model's has {[output_size, input_size]}"
            )

    def read_matrices(self, name: str, rows: DimShard, columns: DimShard) -> tuple[Tensor, Tensor]:
        """Return float32 A and B, whose product B @ A is the change to the shard `rows` x `columns` of `name`."""
        self.check_shape(name, rows.size, columns.size)
        module = self.modules[name]
        lora_a = self._read_tensor(name, module.lora_a)
        lora_b = self._read_tensor(name, module.lora_b)
        return lora_a[:, columns.span], lora_b[rows.span] * module.scale

    def merge_into(self, weight: Tensor, name: str, rows: DimShard, columns: DimShard) -> Tensor:
        """Return `weight`, which is the shard `rows` x `columns` of `name`, plus the adapter's change, in float32."""
        lora_a, lora_b = self.read_matrices(name, rows, columns)
        return torch.addmm(weight.float(), lora_b.to(weight.device), lora_a.to(weight.device))

    def _read_tensor(self, name: str, stored: StoredTensor) -> Tensor:
        dtype = SAFETENSORS_DTYPES[stored.dtype]
        data = self._bytes[slice(*stored.data_offsets)]
        if len(data) != math.prod(stored.shape) * dtype.itemsize:
            raise ModelLoadError(f"{WEIGHTS_FILE_NAME} is corrupt: a matrix of {name} has the wrong number of bytes")
        tensor = torch.from_numpy(data.copy()).view(dtype).view(stored.shape).float()
        if not np.isfinite(tensor.numpy()).all():
            raise ModelLoadError(f"{name} has NaN or infinite weights")
        return tensor
