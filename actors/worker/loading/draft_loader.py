"""Reads, quantizes and packs the weights of a draft model."""

import pickle
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.checkpoint import PICKLED_WEIGHTS_PATTERN, list_weight_files
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import PackedWeight
from actors.worker.loading.quant_policy import BYTES_PER_PARAM, QuantPolicy
from actors.worker.loading.safetensors_reader import CheckpointReader, DummyCheckpointReader, TensorMetadata
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.quantization.quantize import quantize
from actors.worker.quantization.quantized_weight import MIN_GROUP_SIZE, QuantScheme

MTP_PREFIX = "mtp."
TRAINING_TENSOR_PATTERN = re.compile(r"t2d$|verifier_")


class DraftCheckpointReader(CheckpointReader):
    """Reads a drafter's own checkpoint, in safetensors or PyTorch format. Names lose the prefix `model.`."""

    def __init__(self, model_directory: Path, device: torch.device) -> None:
        super().__init__(model_directory, device)
        self._pickled_tensors: dict[str, Tensor] = {}
        if not list_weight_files(model_directory):
            for path in sorted(model_directory.glob(PICKLED_WEIGHTS_PATTERN)):
                self._register_pickled_tensors(path)
        if not self.metadata:
            raise ModelLoadError(f"{model_directory} has no model*.safetensors or {PICKLED_WEIGHTS_PATTERN}")
        self.unused_names = set(self.metadata)

    def _list_files(self, model_directory: Path) -> list[Path]:
        return list_weight_files(model_directory)

    def _register_pickled_tensors(self, path: Path) -> None:
        tensors = load_pickled_tensors(path)
        if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise ModelLoadError(f"{path} is not a state dict")
        self._pickled_tensors |= tensors
        for name, tensor in tensors.items():
            self._register_tensor(TensorMetadata(path, name, list(tensor.shape)))

    def _register_tensor(self, metadata: TensorMetadata) -> None:
        name = metadata.name.removeprefix("model.").replace("midlayer.", "layers.0.")
        if not TRAINING_TENSOR_PATTERN.match(name) and not name.endswith("rotary_emb.inv_freq"):
            self.metadata[name] = metadata

    def _load_tensor(self, metadata: TensorMetadata, shards: tuple[DimShard, ...]) -> Tensor:
        if not self._pickled_tensors:
            return super()._load_tensor(metadata, shards)
        shard = self._pickled_tensors[metadata.name].detach()[tuple(shard.span for shard in shards)]
        return shard.to(self.device, memory_format=torch.contiguous_format, copy=True)


class MtpCheckpointReader(CheckpointReader):
    """Reads only the MTP head of a target's checkpoint."""

    ignored_weight_pattern = re.compile(f"(?!{re.escape(MTP_PREFIX)})")


class DraftQuantPolicy(QuantPolicy):
    """Quantizes each weight that is stored unquantized to `load_scheme`, even if the checkpoint quantizes others."""

    def __init__(self, settings: ModelSettings, quantization_config: dict[str, Any], backend: KernelBackend) -> None:
        """`settings.quantization` is the drafter's."""
        target_settings = settings.model_copy(update={"quantization": None})
        super().__init__(target_settings, quantization_config, backend, param_counts={}, num_layers=0)
        self.load_scheme = settings.quantization
        if self.load_scheme and self.load_scheme not in backend.supported_schemes:
            raise ModelLoadError(f"this device cannot run {self.load_scheme} weights")

    @property
    def alignment(self) -> int:
        return MIN_GROUP_SIZE if self.load_scheme else super().alignment

    @property
    def bytes_per_param(self) -> float:
        scheme = self.load_scheme or self.scheme
        return BYTES_PER_PARAM[scheme] if scheme else self._backend.dtype.itemsize

    def select_layer_scheme(self, name: str) -> QuantScheme | None:
        return self.load_scheme


class DraftWeightLoader(WeightLoader):
    policy: DraftQuantPolicy

    def __init__(
        self, reader_class: type[CheckpointReader], download_weights: Callable[[], Path], *args: Any, **options: Any
    ) -> None:
        """The remaining arguments are those of `WeightLoader`."""
        super().__init__(*args, **options)
        self.is_dummy = self._settings.load_format == "dummy"
        self._reader_class = DummyCheckpointReader if self.is_dummy else reader_class
        self._download_weights = download_weights

    @cached_property
    def directory(self) -> Path:
        return self._download_weights()

    @cached_property
    def reader(self) -> CheckpointReader:
        reader = self._reader_class(self.directory, self.backend.device)
        reader.ignore_suffixes(self.policy.checkpoint_format.ignored_suffixes)
        return reader

    def load_replicated_linear(self, name: str, output_size: int, input_size: int) -> PackedWeight:
        """Load a layer of which every rank has a full copy."""
        return self.load_linear([(name, DimShard.unsharded(output_size))], DimShard.unsharded(input_size))

    def pack_vocab_shard(self, weight: Tensor, vocab_size: int, scheme: QuantScheme | None) -> PackedWeight:
        """Pad the result of `load_vocab_shard` to the same number of rows on all ranks, and pack it."""
        weight = F.pad(weight, (0, 0, 0, ceil_div(vocab_size, self.tp_size) - len(weight)))
        return self.backend.pack_embedding(quantize(weight, scheme) if scheme else weight)

    def load_tensor(self, name: str, *shape: int) -> Tensor:
        """Load a whole tensor for plain torch code, in the dtype of the activations."""
        return self.reader.read(name, *map(DimShard.unsharded, shape)).to(self.backend.activation_dtype)

    def load_indices(self, name: str, size: int) -> Tensor:
        """Dummy indices are zeros."""
        if self.is_dummy:
            return torch.zeros(size, dtype=torch.int64, device=self.backend.device)
        return self.reader.read(name, DimShard.unsharded(size)).long()


def load_pickled_tensors(path: Path) -> Any:
    """Read a file from `torch.save`. `weights_only` refuses any pickle that would run code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
        raise ModelLoadError(f"cannot read {path}: it is corrupt, or contains objects other than tensors") from None
