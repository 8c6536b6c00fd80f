"""Parses the quantization config of NVIDIA's ModelOpt, which may give each layer a different scheme."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from actors.errors import ModelLoadError
from actors.worker.loading.safetensors_reader import IGNORED_WEIGHT_PATTERN, get_canonical_name
from actors.worker.quantization.quantized_weight import NVFP4_GROUP_SIZE, QuantScheme

# A scheme's variants differ in the shape of their scales, or in activation quantization, which is up to the kernels.
SCHEMES_BY_ALGORITHM: dict[str, QuantScheme] = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}


@dataclass(frozen=True)
class ModelOptConfig:
    default_scheme: QuantScheme | None  # None in a mixed-precision checkpoint
    schemes_by_module: dict[str, QuantScheme]
    excluded_patterns: tuple[str, ...]  # glob patterns of unquantized modules

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        config = config.get("quantization") or config
        patterns = config.get("exclude_modules") or config.get("ignore") or ()
        excluded_patterns = tuple(map(_normalize_module_name, patterns))
        if str(config.get("quant_algo")).upper() != "MIXED_PRECISION":
            return cls(_parse_scheme(config), {}, excluded_patterns)
        schemes_by_module = {
            _normalize_module_name(name): _parse_scheme(layer_config)
            for name, layer_config in (config.get("quantized_layers") or {}).items()
            if not IGNORED_WEIGHT_PATTERN.match(_normalize_module_name(name))
        }
        if not schemes_by_module:
            raise ModelLoadError("quantization_config: quant_algo is MIXED_PRECISION, but quantized_layers is empty")
        return cls(None, schemes_by_module, excluded_patterns)

    @property
    def schemes(self) -> set[QuantScheme]:
        return {self.default_scheme} if self.default_scheme else set(self.schemes_by_module.values())

    def get_layer_scheme(self, name: str) -> QuantScheme | None:
        """An entry for a module applies to all the layers in it."""
        parts = name.split(".")
        for length in range(len(parts), 0, -1):
            module_name = ".".join(parts[:length])
            if module_name in self.schemes_by_module:
                return self.schemes_by_module[module_name]
            if any(fnmatchcase(module_name, pattern) for pattern in self.excluded_patterns):
                return None
        return self.default_scheme


def _normalize_module_name(name: str) -> str:
    return get_canonical_name(f"{name}.").removesuffix(".")


def _parse_scheme(config: dict[str, Any]) -> QuantScheme:
    algorithm = config.get("quant_algo")
    scheme = SCHEMES_BY_ALGORITHM.get(str(algorithm).upper())
    if scheme is None:
        names = ", ".join(SCHEMES_BY_ALGORITHM)
        raise ModelLoadError(f"quantization_config: quant_algo {algorithm!r} is not implemented; these are: {names}")
    group_size = config.get("group_size") or NVFP4_GROUP_SIZE
    if scheme == "nvfp4" and group_size != NVFP4_GROUP_SIZE:
        raise ModelLoadError(f"quantization_config: group_size is {group_size}, but NVFP4 needs {NVFP4_GROUP_SIZE}")
    return scheme
