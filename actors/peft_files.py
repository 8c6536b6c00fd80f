"""Reads and validates the files of a LoRA adapter that PEFT has saved, without torch.

Error messages contain no paths, because they reach API clients.
"""

import json
import math
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from actors.errors import ModelLoadError
from actors.protocol.lora import AdapterFiles

CONFIG_FILE_NAME = "adapter_config.json"
WEIGHTS_FILE_NAME = "adapter_model.safetensors"

# Options that change the forward pass, or that store more than A and B matrices of linear layers.
_UNSUPPORTED_OPTIONS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "layer replication",
    "lora_bias": "a bias on the B matrix",
    "modules_to_save": "fully trained modules",
    "target_parameters": "LoRA on expert parameters",
    "trainable_token_indices": "trained token embeddings",
}
# PEFT enables each variant of LoRA with a field of this form, so unknown ones are refused too.
_VARIANT_OPTION_PATTERN = re.compile(r"use_\w+|\w+_config")
_SUPPORTED_VARIANT_OPTION_PATTERN = re.compile(r"use_rslora|(runtime|megatron|eva|loftq|corda|astra|lora_ga)_config")
# These initializations subtract from the base weights, so their adapters do not apply to the published ones.
_BASE_MODIFYING_INIT_PATTERN = re.compile(r"pissa.*|olora|corda|astra|loftq|lora_ga", re.IGNORECASE)
_TENSOR_NAME_PATTERN = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<matrix>[AB])(?:\.\w+)?\.weight")
_SUPPORTED_DTYPES = ("F32", "F16", "BF16")
_HEADER_LENGTH_BYTES = 8

_Rank = Annotated[int, Meta(ge=1)]
_Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]  # excludes NaN and infinity


class AdapterConfig(Struct):
    """The fields that inference needs. The weights file lists the target modules, so `target_modules` is not read."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None

    def get_rank(self, module_name: str) -> int:
        return _look_up_pattern(self.rank_pattern, module_name, self.r)

    def get_scale(self, module_name: str) -> float:
        rank = self.get_rank(module_name)
        alpha = _look_up_pattern(self.alpha_pattern, module_name, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class StoredTensor(Struct):
    """An entry of the safetensors header. After `_read_header`, `data_offsets` are relative to the file's start."""

    dtype: str
    shape: list[Annotated[int, Meta(ge=0)]]
    data_offsets: tuple[Annotated[int, Meta(ge=0)], int]


@dataclass(frozen=True)
class AdapterModule:
    """The weight of the linear layer `name` changes by scale * lora_b @ lora_a."""

    name: str  # in the transformers model on which the adapter was trained
    lora_a: StoredTensor  # [rank, input_size]
    lora_b: StoredTensor  # [output_size, rank]
    rank: int
    scale: float


def read_adapter_files(directory: Path) -> AdapterFiles:
    if not (directory / WEIGHTS_FILE_NAME).exists() and (directory / "adapter_model.bin").exists():
        raise ModelLoadError("adapter_model.bin is a pickle file, which is not supported; save it as safetensors")
    return AdapterFiles(_read_file(directory, CONFIG_FILE_NAME), _read_file(directory, WEIGHTS_FILE_NAME))


def read_adapter_config(directory: Path) -> AdapterConfig:
    return parse_adapter_config(_read_file(directory, CONFIG_FILE_NAME))


def compute_adapter_digest(files: AdapterFiles) -> bytes:
    return sha256(sha256(files.config).digest() + sha256(files.weights).digest()).digest()


def parse_adapter_config(text: bytes) -> AdapterConfig:
    """Raise ModelLoadError for an invalid config, or one that needs more than plain LoRA."""
    try:
        fields = msgspec.convert(json.loads(text), dict[str, Any])
        _check_options(fields)
        return msgspec.convert(fields, AdapterConfig)
    except (ValueError, msgspec.ValidationError) as error:
        raise ModelLoadError(f"{CONFIG_FILE_NAME} is invalid: {error}") from None


def list_adapter_modules(files: AdapterFiles, max_rank: int | None = None) -> list[AdapterModule]:
    """Raise ModelLoadError for any defect of `files` that is independent of the base model."""
    config = parse_adapter_config(files.config)
    matrices_by_module: dict[str, dict[str, StoredTensor]] = {}
    for tensor_name, tensor in _read_header(files.weights).items():
        match = _TENSOR_NAME_PATTERN.fullmatch(tensor_name)
        if not match:
            raise ModelLoadError(f"the tensor {tensor_name} is not supported; only LoRA on linear layers is")
        if tensor.dtype not in _SUPPORTED_DTYPES or len(tensor.shape) != 2:
            raise ModelLoadError(f"the tensor {tensor_name} is {tensor.dtype} {tensor.shape}, not a float matrix")
        matrices_by_module.setdefault(match["module"], {})[match["matrix"]] = tensor
    if not matrices_by_module:
        raise ModelLoadError(f"{WEIGHTS_FILE_NAME} has no tensors")
    modules = [_build_module(name, matrices, config) for name, matrices in matrices_by_module.items()]
    rank = max(module.rank for module in modules)
    if max_rank and rank > max_rank:
        raise ModelLoadError(f"its rank is {rank}, which exceeds max_lora_rank={max_rank}")
    return modules


def _read_file(directory: Path, name: str) -> bytes:
    try:
        return (directory / name).read_bytes()
    except OSError as error:
        raise ModelLoadError(f"cannot read {name}: {error.strerror}") from None


def _check_options(fields: dict[str, Any]) -> None:
    if fields.get("peft_type", "LORA") != "LORA":
        raise ModelLoadError(f"peft_type {fields['peft_type']} is not supported; only LORA is")
    if fields.get("bias") not in (None, "none"):
        raise ModelLoadError(f"bias={fields['bias']!r} (trained biases) is not supported")
    if _BASE_MODIFYING_INIT_PATTERN.fullmatch(str(fields.get("init_lora_weights"))):
        raise ModelLoadError(
            f"init_lora_weights={fields['init_lora_weights']!r} changes the base weights, which is not supported; "
            "convert the adapter to plain LoRA with PEFT's path_initial_model_for_weight_conversion"
        )
    for name, value in fields.items():
        is_variant = _VARIANT_OPTION_PATTERN.fullmatch(name) and not _SUPPORTED_VARIANT_OPTION_PATTERN.fullmatch(name)
        if value and (is_variant or name in _UNSUPPORTED_OPTIONS):
            feature = _UNSUPPORTED_OPTIONS.get(name, "a variant of LoRA")
            raise ModelLoadError(f"{name} ({feature}) is not supported; merge the adapter with PEFT, and serve that")


def _look_up_pattern[T](values_by_pattern: dict[str, T] | None, module_name: str, default: T) -> T:
    """As in PEFT, the first regex that matches whole components at the end of `module_name` wins."""
    for pattern, value in (values_by_pattern or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module_name):
                return value
        except re.error as error:
            raise ModelLoadError(f"{CONFIG_FILE_NAME} has the invalid pattern {pattern!r}: {error}") from None
    return default


def _read_header(weights: bytes) -> dict[str, StoredTensor]:
    """safetensors' own reader copies all tensors while it holds the GIL, which would stall the step loop."""
    data_offset = _HEADER_LENGTH_BYTES + int.from_bytes(weights[:_HEADER_LENGTH_BYTES], "little")
    try:
        header = msgspec.json.decode(memoryview(weights)[_HEADER_LENGTH_BYTES:data_offset], type=dict[str, Any])
        header.pop("__metadata__", None)
        tensors = msgspec.convert(header, dict[str, StoredTensor])
    except msgspec.DecodeError:
        raise ModelLoadError(f"{WEIGHTS_FILE_NAME} is not a safetensors file; is it a Git LFS pointer?") from None
    for tensor in tensors.values():
        start, end = tensor.data_offsets
        tensor.data_offsets = (data_offset + start, data_offset + end)
        if data_offset + end > len(weights):
            raise ModelLoadError(f"{WEIGHTS_FILE_NAME} is truncated")
    return tensors


def _build_module(name: str, matrices: dict[str, StoredTensor], config: AdapterConfig) -> AdapterModule:
    if len(matrices) != 2:
        raise ModelLoadError(f"{name} has only lora_{next(iter(matrices))}; it needs both lora_A and lora_B")
    lora_a = matrices["A"]
    lora_b = matrices["B"]
    rank = config.get_rank(name)
    if lora_a.shape[0] != rank or lora_b.shape[1] != rank:
        raise ModelLoadError(
            f"{name} has matrices of shapes {lora_a.shape} and {lora_b.shape}, but {CONFIG_FILE_NAME} gives rank {rank}"
        )
    return AdapterModule(name, lora_a, lora_b, rank, config.get_scale(name))
