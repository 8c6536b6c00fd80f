"""Reads quantized checkpoints. `quantization_config` selects the format, and each layer's tensors give the details."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from actors.errors import ModelLoadError
from actors.worker.loading.modelopt_config import ModelOptConfig
from actors.worker.loading.safetensors_reader import CheckpointReader
from actors.worker.loading.sharding import DimShard
from actors.worker.quantization.quantized_weight import (
    MIN_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    QuantizedWeight,
    QuantScheme,
    Weight,
)

UNQUANTIZED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
AWQ_PACK_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble index of each of an int32's eight outputs
SYMMETRIC_INT4_ZERO_POINT = 8
MODELOPT_FP8_BLOCK_SHAPE = (128, 128)


@dataclass(frozen=True)
class CheckpointFormat:
    """Reads an unquantized checkpoint, and the unquantized layers of a quantized one."""

    scheme: QuantScheme | None = None
    block_shape: tuple[int, int] | None = None  # the rows and columns that share a scale, if the config gives them
    required_tensors: tuple[str, ...] = ()  # optional in the format, but required by this config
    expert_scheme: QuantScheme | None = None  # set if only the experts are quantized
    has_act_order: bool = False  # whether the inputs of a group are scattered, as `g_idx` describes

    @property
    def schemes(self) -> set[QuantScheme]:
        """All the schemes that the device must support."""
        return {scheme for scheme in (self.scheme, self.expert_scheme) if scheme}

    def get_layer_scheme(self, name: str) -> QuantScheme | None:
        """Return the scheme that the config implies for the linear layer `name`, to estimate its memory."""
        return self.scheme

    @property
    def ignored_suffixes(self) -> tuple[str, ...]:
        """Tensors to skip: packed shapes, and static activation and KV scales (the kernels use dynamic ones)."""
        if not self.scheme:
            return ()
        static_scales = [
            f".{name}_scale" for name in ("input", "input_global", "activation", "output", "kv", "q", "k", "v")
        ]
        return (*static_scales, ".input_zero_point", ".input_scale_ub", ".weight_shape")

    def read_weight(self, reader: CheckpointReader, name: str, rows: DimShard, columns: DimShard) -> Weight:
        """Read the shard `rows` x `columns` of the linear layer `name`."""
        return _require_unquantized(name, reader.read(f"{name}.weight", rows, columns))

    def read_transposed_weight(self, reader: CheckpointReader, name: str, rows: DimShard, columns: DimShard) -> Tensor:
        """Like `read_weight`, for an unquantized weight that is stored as [input_size, output_size]."""
        return _require_unquantized(name, reader.read(f"{name}.weight", columns, rows)).T.contiguous()

    def _read_optional(self, reader: CheckpointReader, layer_name: str, tensor_name: str) -> Tensor | None:
        name = f"{layer_name}.{tensor_name}"
        return reader.read(name) if name in reader or tensor_name in self.required_tensors else None

    def _build_quantized_weight(
        self,
        name: str,
        rows: DimShard,
        columns: DimShard,
        qweight: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> QuantizedWeight:
        """`qweight` is this rank's shard. `scales`, `zero_points` and `g_idx` (each input's group) are unsharded."""
        block_rows, block_columns = self._infer_block_shape(name, scales, rows.size, columns.size)
        if zero_points is not None and zero_points.shape != scales.shape:
            raise ModelLoadError(
                f"the zero points of {name} have shape {list(zero_points.shape)}, "
                f"but its scales have shape {list(scales.shape)}"
            )
        is_per_channel = block_columns >= columns.size
        group_size = len(columns) if is_per_channel else math.gcd(block_columns, len(columns), columns.start)
        if group_size % MIN_GROUP_SIZE:
            raise ModelLoadError(
                f"{name} has groups of {block_columns}; only multiples of {MIN_GROUP_SIZE} are implemented"
            )
        scale_rows = torch.arange(rows.start, rows.stop, device=qweight.device)[:, None] // block_rows
        scale_columns = torch.arange(columns.start, columns.stop, group_size, device=qweight.device) // block_columns
        input_permutation = None if g_idx is None else _compute_input_permutation(name, g_idx, block_columns, columns)
        if input_permutation is not None:
            qweight = qweight.view(torch.uint8)[:, input_permutation].view(qweight.dtype)
        if qweight.dtype == torch.uint8:
            if zero_points is None:
                zero_points = torch.full_like(scales, SYMMETRIC_INT4_ZERO_POINT)
            zero_points = zero_points[scale_rows, scale_columns].to(torch.uint8)
        elif zero_points is not None:
            if zero_points.float().any():
                raise ModelLoadError(f"{name} has 8-bit weights with zero points; only symmetric ones are implemented")
            zero_points = None
        scales = scales[scale_rows, scale_columns].float()
        if torch.equal(scales.half().float(), scales):
            scales = scales.half()
        return QuantizedWeight(qweight.contiguous(), scales, zero_points, input_permutation)

    def _infer_block_shape(self, name: str, scales: Tensor, output_size: int, input_size: int) -> tuple[int, int]:
        if self.block_shape:
            block_rows, block_columns = self.block_shape
            if scales.shape == (math.ceil(output_size / block_rows), math.ceil(input_size / block_columns)):
                return self.block_shape
        if len(scales) not in (1, output_size) or input_size % scales.shape[1]:
            raise ModelLoadError(
                f"the scales of {name} have shape {list(scales.shape)}, "
                f"which does not fit its weight of shape {[output_size, input_size]}"
            )
        return output_size // len(scales), input_size // scales.shape[1]


class ScaledWeightFormat(CheckpointFormat):
    """FP8, compressed-tensors and ModelOpt: [output_size, input_size], with any packing along the inputs."""

    def read_weight(self, reader: CheckpointReader, name: str, rows: DimShard, columns: DimShard) -> Weight:
        packed_name = f"{name}.weight_packed"
        if f"{name}.weight_scale_2" in reader:  # ModelOpt
            return _read_nvfp4(reader, name, f"{name}.weight", rows, columns, reader.read(f"{name}.weight_scale_2"))
        if f"{name}.weight_global_scale" in reader:  # compressed-tensors, which stores a divisor
            global_scale = reader.read(f"{name}.weight_global_scale").float().reciprocal()
            return _read_nvfp4(reader, name, packed_name, rows, columns, global_scale)
        if packed_name in reader:
            num_bits = _infer_num_bits(name, reader.get_shape(packed_name)[1], columns.size)
            qweight = _read_packed(reader, packed_name, [rows, columns], packed_dim=1, num_bits=num_bits)
            qweight = _convert_to_signed(qweight, num_bits)
        else:
            num_bits = 8
            qweight = reader.read(f"{name}.weight", rows, columns)
            if qweight.dtype not in (torch.float8_e4m3fn, torch.int8):
                return _require_unquantized(name, qweight)
        # Despite its name, `weight_scale_inv` is also a multiplier.
        scale_name = f"{name}.weight_scale_inv" if f"{name}.weight_scale_inv" in reader else f"{name}.weight_scale"
        scales = reader.read(scale_name)
        if scales.dtype not in UNQUANTIZED_DTYPES:
            raise ModelLoadError(f"the tensor {scale_name} is {scales.dtype}, which is not implemented")
        if scales.ndim == 4:  # ModelOpt's block scales: [row blocks, 1, column blocks, 1]
            scales = scales.flatten(1)
        elif scales.ndim != 2:
            scales = scales.reshape(-1, 1)
        zero_points = self._read_optional(reader, name, "weight_zero_point")
        if zero_points is not None:
            if zero_points.dtype == torch.int32:  # packed along the outputs
                zero_points = _unpack_int32(zero_points, packed_dim=0, num_bits=num_bits)[: rows.size]
                zero_points = _convert_to_signed(zero_points, num_bits)
            else:
                offset = SYMMETRIC_INT4_ZERO_POINT if num_bits == 4 else 0
                zero_points = zero_points.reshape(scales.shape).float() + offset
        g_idx = self._read_optional(reader, name, "weight_g_idx")
        return self._build_quantized_weight(name, rows, columns, qweight, scales, zero_points, g_idx)


@dataclass(frozen=True, kw_only=True)
class ModelOptFormat(ScaledWeightFormat):
    config: ModelOptConfig

    @property
    def schemes(self) -> set[QuantScheme]:
        return self.config.schemes

    def get_layer_scheme(self, name: str) -> QuantScheme | None:
        return self.config.get_layer_scheme(name)


@dataclass(frozen=True)
class GPTQFormat(CheckpointFormat):
    """[input_size, output_size], with weights packed along the inputs and zero points along the outputs."""

    version: int = 1

    def read_weight(self, reader: CheckpointReader, name: str, rows: DimShard, columns: DimShard) -> Weight:
        if f"{name}.weight" in reader:
            return super().read_weight(reader, name, rows, columns)
        num_bits = _infer_num_bits(name, reader.get_shape(f"{name}.qweight")[0], columns.size)
        qweight = _read_packed(reader, f"{name}.qweight", [columns, rows], packed_dim=0, num_bits=num_bits)
        qweight = _convert_to_signed(qweight, num_bits)
        qzeros = reader.read(f"{name}.qzeros")
        if self.version == 1:  # version 1 subtracts 1 from each packed field, borrowing from the next field
            qzeros += 0x11111111 if num_bits == 4 else 0x01010101
        scales = reader.read(f"{name}.scales")
        zero_points = _convert_to_signed(_unpack_int32(qzeros, packed_dim=1, num_bits=num_bits), num_bits)
        g_idx = self._read_optional(reader, name, "g_idx")
        return self._build_quantized_weight(name, rows, columns, qweight.T, scales.T, zero_points.T, g_idx)


class AWQFormat(CheckpointFormat):
    """[input_size, output_size], with weights and zero points packed along the outputs in AWQ_PACK_ORDER."""

    def read_weight(self, reader: CheckpointReader, name: str, rows: DimShard, columns: DimShard) -> Weight:
        if f"{name}.weight" in reader:
            return super().read_weight(reader, name, rows, columns)
        qweight = _read_packed(
            reader, f"{name}.qweight", [columns, rows], packed_dim=1, num_bits=4, pack_order=AWQ_PACK_ORDER
        )
        zero_points = _unpack_int32(reader.read(f"{name}.qzeros"), packed_dim=1, num_bits=4, pack_order=AWQ_PACK_ORDER)
        scales = reader.read(f"{name}.scales")
        return self._build_quantized_weight(name, rows, columns, qweight.T, scales.T, zero_points.T)


class MXFP4Format(CheckpointFormat):
    """[output_size, num_groups, 16 bytes], low nibble first, with one biased exponent per group."""

    def read_weight(self, reader: CheckpointReader, name: str, rows: DimShard, columns: DimShard) -> Weight:
        if ".experts." not in name:
            return super().read_weight(reader, name, rows, columns)
        groups = columns.divide(MIN_GROUP_SIZE)
        packed = reader.read(f"{name}.blocks", rows, groups, DimShard.unsharded(MIN_GROUP_SIZE // 2)).view(torch.uint8)
        exponents = reader.read(f"{name}.scales", rows, groups).view(torch.uint8)
        return QuantizedWeight(_split_nibbles(packed).flatten(1), exponents.view(torch.float8_e8m0fnu).float())


def parse_checkpoint_format(config: dict[str, Any]) -> CheckpointFormat:
    """Return the format that a checkpoint's `quantization_config` describes."""
    if not config:
        return CheckpointFormat()
    methods = ("fp8", "fbgemm_fp8", "compressed-tensors", "awq", "gptq", "mxfp4", "modelopt", "modelopt_fp4")
    method = _get_supported_value(config, "quant_method", default=None, supported=methods)
    if method == "mxfp4":
        return MXFP4Format(expert_scheme="mxfp4")
    if method.startswith("modelopt"):
        modelopt_config = ModelOptConfig.from_dict(config)
        scheme: QuantScheme = "nvfp4" if "nvfp4" in modelopt_config.schemes else "fp8"
        return ModelOptFormat(scheme, MODELOPT_FP8_BLOCK_SHAPE, config=modelopt_config)
    if method == "compressed-tensors":
        return _parse_compressed_tensors_config(config)
    if method in ("fp8", "fbgemm_fp8"):
        _get_supported_value(config, "fmt", default="e4m3", supported=("e4m3",))
        block_size = config.get("weight_block_size")
        return ScaledWeightFormat("fp8", (block_size[0], block_size[1]) if block_size else None)
    block_shape = (1, config["group_size"]) if config.get("group_size", -1) > 0 else None
    if method == "awq":
        _get_supported_value(config, "bits", default=4, supported=(4,))
        _get_supported_value(config, "zero_point", default=True, supported=(True,))
        version_key = "version" if config.get("version") else "format"
        _get_supported_value(config, version_key, default="gemm", supported=("gemm",))
        return AWQFormat("int4", block_shape)
    _get_supported_value(config, "is_marlin_format", default=False, supported=(False,))
    _get_supported_value(config, "pack_dtype", default="int32", supported=("int32",))
    format_key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    format_name = _get_supported_value(config, format_key, default="gptq", supported=("gptq", "gptq_v2"))
    num_bits = _get_supported_value(config, "bits", default=None, supported=(4, 8))
    return GPTQFormat(
        scheme="int4" if num_bits == 4 else "int8",
        block_shape=block_shape,
        required_tensors=("g_idx",) if config.get("desc_act") else (),
        # With one group per row, or with static groups, the order of quantization leaves the groups contiguous.
        has_act_order=bool(config.get("desc_act") and block_shape and not config.get("static_groups")),
        version=1 if format_name == "gptq" else 2,
    )


def _parse_compressed_tensors_config(config: dict[str, Any]) -> CheckpointFormat:
    format_names = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")
    _get_supported_value(config, "format", default=None, supported=(*format_names, "mixed-precision"))
    _get_supported_value(config.get("sparsity_config") or {}, "format", default="dense", supported=("dense",))
    if config.get("transform_config"):
        raise ModelLoadError("quantization_config: transform_config is not implemented")
    schemes: dict[str, QuantScheme] = {"float8": "fp8", "float4": "nvfp4", "int8": "int8", "int4": "int4"}
    group_formats = []
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        _get_supported_value(group, "format", default=format_names[0], supported=format_names)
        weight_type = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        weight_type = _get_supported_value({"weights": weight_type}, "weights", default=None, supported=schemes)
        if weight_type == "float4":  # groups of 32 would be MXFP4
            _get_supported_value(weights, "group_size", default=NVFP4_GROUP_SIZE, supported=(NVFP4_GROUP_SIZE,))
        block_size = weights.get("block_structure") or (1, weights.get("group_size") or 0)
        block_shape = (block_size[0], block_size[1]) if block_size[1] > 0 else None
        required_tensors = []
        if weights.get("symmetric") is False:
            required_tensors.append("weight_zero_point")
        if weights.get("actorder") in (True, "group", "dynamic"):
            required_tensors.append("weight_g_idx")
        group_formats.append(ScaledWeightFormat(schemes[weight_type], block_shape, tuple(required_tensors)))
    if not group_formats:
        raise ModelLoadError("quantization_config: no entry of config_groups quantizes weights")
    # Report fp8 if any group uses it, because it has the strictest hardware requirement.
    primary = next((candidate for candidate in group_formats if candidate.scheme == "fp8"), group_formats[0])
    required_by_all = [
        name for name in primary.required_tensors if all(name in other.required_tensors for other in group_formats)
    ]
    has_act_order = any("weight_g_idx" in candidate.required_tensors for candidate in group_formats)
    return replace(primary, required_tensors=tuple(required_by_all), has_act_order=has_act_order)


def _get_supported_value(config: dict[str, Any], key: str, default: Any, supported: Collection[Any]) -> Any:
    """Return `config[key]` in lower case, or `default`. Raise ModelLoadError if the result is not in `supported`."""
    value = default if config.get(key) is None else config[key]
    if isinstance(value, str):
        value = value.lower()
    if value not in supported:
        names = ", ".join(map(str, supported))
        raise ModelLoadError(f"quantization_config: {key} {value!r} is not implemented; these are: {names}")
    return value


def _require_unquantized(name: str, weight: Tensor) -> Tensor:
    if weight.dtype not in UNQUANTIZED_DTYPES:
        raise ModelLoadError(f"the tensor {name}.weight is {weight.dtype}, which does not match quantization_config")
    return weight


def _read_nvfp4(
    reader: CheckpointReader, name: str, packed_name: str, rows: DimShard, columns: DimShard, global_scale: Tensor
) -> QuantizedWeight:
    """Read [output_size, input_size / 2] bytes, low nibble first, and one float8_e4m3fn scale per group."""
    packed = reader.read(packed_name, rows, columns.divide(2))
    scales = reader.read(f"{name}.weight_scale", rows, columns.divide(NVFP4_GROUP_SIZE))
    if (packed.dtype, scales.dtype, global_scale.numel()) != (torch.uint8, torch.float8_e4m3fn, 1):
        raise ModelLoadError(
            f"{name} is not in NVFP4 format: it has {packed.dtype} weights, {scales.dtype} scales and "
            f"{global_scale.numel()} global scale(s)"
        )
    row_scales = global_scale.float().flatten().repeat(len(rows))
    return QuantizedWeight(_split_nibbles(packed).flatten(1), scales.half(), row_scales=row_scales)


def _infer_num_bits(name: str, num_words: int, num_values: int) -> int:
    if num_words * 32 not in (4 * num_values, 8 * num_values):
        raise ModelLoadError(
            f"{name} packs {num_values} values in {num_words} words; only 4 and 8 bits are implemented"
        )
    return num_words * 32 // num_values


def _convert_to_signed(values: Tensor, num_bits: int) -> Tensor:
    """Remove the offset of 128 from packed 8-bit values. 4-bit values keep their offset, as a zero point."""
    return values if num_bits == 4 else (values ^ 128).view(torch.int8)


def _split_nibbles(packed: Tensor) -> Tensor:
    """Return each byte's low and high nibble, in a new last dimension."""
    return torch.stack([packed & 15, packed >> 4], dim=-1)


def _unpack_int32(words: Tensor, packed_dim: int, num_bits: int, pack_order: list[int] | None = None) -> Tensor:
    """Unpack a 2-D int32 tensor to uint8, least significant bits first unless `pack_order` is given."""
    values = words.movedim(packed_dim, -1).flatten().view(torch.uint8)
    if num_bits == 4:
        values = _split_nibbles(values)
    if pack_order:
        values = values.view(-1, len(pack_order))[:, pack_order]
    return values.view(words.shape[1 - packed_dim], -1).movedim(-1, packed_dim)


def _read_packed(
    reader: CheckpointReader,
    name: str,
    shards: list[DimShard],
    packed_dim: int,
    num_bits: int,
    pack_order: list[int] | None = None,
) -> Tensor:
    """Read and unpack `shards`, which count unpacked values and need not be aligned to int32 words."""
    pack_factor = 32 // num_bits
    shard = shards[packed_dim]
    word_shards = list(shards)
    word_shards[packed_dim] = DimShard(
        shard.size // pack_factor, shard.start // pack_factor, math.ceil(shard.stop / pack_factor)
    )
    values = _unpack_int32(reader.read(name, *word_shards), packed_dim, num_bits, pack_order)
    return values.narrow(packed_dim, shard.start % pack_factor, len(shard))


def _compute_input_permutation(name: str, g_idx: Tensor, group_size: int, columns: DimShard) -> Tensor | None:
    """Return the column order that makes the groups of an act-order layer contiguous, or None if they already are."""
    if (g_idx == -1).all():  # compressed-tensors uses -1 for no reordering
        return None
    contiguous_g_idx = torch.arange(columns.size, device=g_idx.device) // group_size
    sorted_g_idx, permutation = g_idx.long().sort(stable=True)
    if not torch.equal(sorted_g_idx, contiguous_g_idx):
        raise ModelLoadError(f"the group indices (g_idx) of {name} do not form groups of {group_size}")
    if torch.equal(g_idx.long(), contiguous_g_idx):
        return None
    if len(columns) < columns.size:
        raise ModelLoadError(f"tensor_parallel_size cannot split the act-order layer {name}; these sizes work: 1")
    return permutation.int()
