"""Reads shards of a checkpoint's tensors, and tracks which tensors were read."""

import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from actors.checkpoint import list_weight_files
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.loading.sharding import DimShard

# Maps the names of a text model inside a multimodal one, and Mixtral's names, to the canonical ones.
WEIGHT_NAME_MAPPING = {
    r"^language_model\.lm_head": "lm_head",
    r"^(model\.)?(language_model\.)+(model\.)?": "model.",  # some versions of transformers repeat the prefix
    r"^model\.text_model\.": "model.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
# Vision and audio encoders, multi-token prediction heads, and RoPE frequencies, which the config determines.
IGNORED_WEIGHT_PATTERN = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio)|vision_embedder|mtp)\."
    r"|model\.(vision_model|connector)\."
    r"|.*rotary_emb\.inv_freq$"
)
STACKED_EXPERTS_PATTERN = re.compile(r"(?P<prefix>.*\.experts)\.(?P<layer>gate_up_proj|down_proj)[._]?(?P<suffix>.*)")
SAFETENSORS_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
HEADER_LENGTH_BYTES = 8
MAX_NAMES_IN_ERROR = 8


class TensorMetadata(NamedTuple):
    path: Path
    name: str
    shape: list[int]
    dtype: str = ""
    file_offset: int = 0
    expert_index: int | None = None  # set if the stored tensor stacks all experts; `shape` is then one expert's


class CheckpointReader:
    """Reads safetensors files.

    A tensor that stacks all experts appears as one tensor per expert: for example, experts.down_proj_bias appears as
    experts.0.down_proj.bias, experts.1.down_proj.bias and so on.
    """

    ignored_weight_pattern = IGNORED_WEIGHT_PATTERN

    def __init__(self, model_directory: Path, device: torch.device) -> None:
        self.device = device
        self.metadata: dict[str, TensorMetadata] = {}
        for path in self._list_files(model_directory):
            for metadata in _read_header(path):
                self._register_tensor(metadata)
        self.unused_names = set(self.metadata)

    def __contains__(self, name: str) -> bool:
        return name in self.metadata

    def get_shape(self, name: str) -> list[int]:
        if name not in self.metadata:
            raise ModelLoadError(f"the checkpoint lacks the tensor {name}")
        return self.metadata[name].shape

    def read(self, name: str, *shards: DimShard) -> Tensor:
        """Read the tensor `name`, with one of `shards` per dimension. With no `shards`, read all of it in any shape."""
        shape = self.get_shape(name)
        expected_shape = [shard.size for shard in shards]
        if shards and shape != expected_shape:
            raise ModelLoadError(f"the tensor {name} has shape {shape}, but the config implies {expected_shape}")
        self.unused_names.discard(name)
        return self._load_tensor(self.metadata[name], shards)

    def rename_tensors(self, get_new_name: Callable[[str], str | None]) -> None:
        """A tensor whose new name is None is removed."""
        new_names = {name: new_name for name in self.metadata if (new_name := get_new_name(name))}
        self.metadata = {new_name: self.metadata[name] for name, new_name in new_names.items()}
        self.unused_names = {new_names[name] for name in self.unused_names if name in new_names}

    def ignore_suffixes(self, suffixes: tuple[str, ...]) -> None:
        self.unused_names = {name for name in self.unused_names if not name.endswith(suffixes)}

    def ignore_prefixes(self, prefixes: tuple[str, ...]) -> None:
        self.unused_names = {name for name in self.unused_names if not name.startswith(prefixes)}

    def check_all_loaded(self) -> None:
        if self.unused_names:
            names = ", ".join(sorted(self.unused_names)[:MAX_NAMES_IN_ERROR])
            raise ModelLoadError(
                f"the checkpoint has {len(self.unused_names)} tensor(s) that the model does not use: {names}"
            )

    def _list_files(self, model_directory: Path) -> list[Path]:
        paths = list_weight_files(model_directory)
        if not paths:
            raise ModelLoadError(f"{model_directory} has no model*.safetensors; other weight formats are not supported")
        return paths

    def _register_tensor(self, metadata: TensorMetadata) -> None:
        name = get_canonical_name(metadata.name)
        if self.ignored_weight_pattern.match(name):
            return
        self._register_experts(name, metadata)

    def _register_experts(self, name: str, metadata: TensorMetadata) -> None:
        """Register one tensor per expert if `name` stacks them, and otherwise the tensor itself."""
        match = STACKED_EXPERTS_PATTERN.fullmatch(name)
        if not match or not metadata.shape:
            self.metadata[name] = metadata
            return
        suffix = match["suffix"] or "weight"
        if suffix.startswith("scale_"):
            suffix = f"weight_{suffix}"
        num_experts, *expert_shape = metadata.shape
        for index in range(num_experts):
            expert_name = f"{match['prefix']}.{index}.{match['layer']}.{suffix}"
            self.metadata[expert_name] = metadata._replace(shape=expert_shape, expert_index=index)

    def _load_tensor(self, metadata: TensorMetadata, shards: tuple[DimShard, ...]) -> Tensor:
        """Map one tensor read-only. safetensors maps entire files writable, which fails for files larger than RAM."""
        dtype = SAFETENSORS_DTYPES.get(metadata.dtype)
        if dtype is None:
            raise ModelLoadError(f"the tensor {metadata.name} has dtype {metadata.dtype}, which is not implemented")
        stack_index = metadata.expert_index or 0  # an unstacked tensor is mapped as a stack of one
        byte_shape = (stack_index + 1, *metadata.shape, dtype.itemsize)
        with _convert_read_errors(metadata.path):
            mapped_bytes = np.memmap(metadata.path, np.uint8, "r", metadata.file_offset, byte_shape)
        shard_bytes = mapped_bytes[stack_index][tuple(shard.span for shard in shards)]
        return torch.tensor(shard_bytes, device=self.device).view(dtype).squeeze(-1)


class DummyCheckpointReader(CheckpointReader):
    """Generates random weights for `load_format: dummy`. Every replica gets the same values."""

    def read(self, name: str, *shards: DimShard) -> Tensor:
        seed = zlib.crc32(repr((name, [astuple(shard) for shard in shards])).encode())
        generator = torch.Generator(self.device).manual_seed(seed)
        mean = 1.0 if re.search("norm|scal", name) else 0.0
        tensor = torch.empty([len(shard) for shard in shards], device=self.device)
        return tensor.uniform_(mean - 0.03, mean + 0.03, generator=generator)

    def _list_files(self, model_directory: Path) -> list[Path]:
        return []


def get_canonical_name(tensor_name: str) -> str:
    for pattern, replacement in WEIGHT_NAME_MAPPING.items():
        tensor_name = re.sub(pattern, replacement, tensor_name)
    return tensor_name


def create_checkpoint_reader(settings: ModelSettings, directory: Path, device: torch.device) -> CheckpointReader:
    reader_class = DummyCheckpointReader if settings.load_format == "dummy" else CheckpointReader
    return reader_class(directory, device)


def _read_header(path: Path) -> list[TensorMetadata]:
    with _convert_read_errors(path), safe_open(path, "np"), path.open("rb") as file:  # safe_open validates the header
        header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
    header.pop("__metadata__", None)
    data_offset = HEADER_LENGTH_BYTES + header_length
    return [
        TensorMetadata(path, name, entry["shape"], entry["dtype"], data_offset + entry["data_offsets"][0])
        for name, entry in header.items()
    ]


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ModelLoadError(f"cannot read {path}: {error}") from None
