"""Selects the quantization scheme of each weight, and estimates the memory that the weights take."""

from collections.abc import Collection
from typing import Any

from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.loading.checkpoint_formats import CheckpointFormat, parse_checkpoint_format
from actors.worker.quantization.quantized_weight import MIN_GROUP_SIZE, NVFP4_GROUP_SIZE, QuantScheme

# Includes the scales and zero points of groups of MIN_GROUP_SIZE, the only group size of the CPU backend.
BYTES_PER_PARAM: dict[QuantScheme, float] = {
    "fp8": 1,
    "int8": 1 + 2 / MIN_GROUP_SIZE,
    "int4": 0.5 + 3 / MIN_GROUP_SIZE,
    "mxfp4": 0.5 + 2 / MIN_GROUP_SIZE,
    "nvfp4": 0.5 + 2 / NVFP4_GROUP_SIZE,
}
MAX_INT8_QKV_FRACTION = 0.16  # of the decoder layers' parameters, under int4

# The number of parameters of each linear layer, over all ranks. A fused layer has the checkpoint name of its first
# component, and the first expert's entry counts all experts.
ParamCounts = dict[str, int]


class QuantPolicy:
    """Combines the `quantization` setting with the checkpoint's `quantization_config`."""

    def __init__(
        self,
        settings: ModelSettings,
        quantization_config: dict[str, Any],
        backend: KernelBackend,
        param_counts: ParamCounts,
        num_layers: int,
        unquantized_names: Collection[str] = (),
    ) -> None:
        self._unquantized_names = unquantized_names
        self.checkpoint_format = parse_checkpoint_format(quantization_config)
        self.scheme = settings.quantization or self.checkpoint_format.scheme
        self.expert_scheme = self.checkpoint_format.expert_scheme or self.scheme
        self._backend = backend
        self._param_counts = param_counts
        self._num_layer_params = sum(param_counts.values())
        self._num_layers = num_layers
        self._check_schemes()
        if settings.load_format == "dummy":  # dummy weights are generated unquantized, and quantized at load
            self.checkpoint_format = CheckpointFormat()
        if self.checkpoint_format.has_act_order:
            self._check_act_order(settings.tensor_parallel_size)

    @property
    def alignment(self) -> int:
        """The number that the width of every weight shard must be a multiple of."""
        return MIN_GROUP_SIZE if self.expert_scheme else 1

    @property
    def embedding_scheme(self) -> QuantScheme | None:
        quantizes_at_load = self.scheme and not self.checkpoint_format.scheme
        return "int8" if quantizes_at_load and self._backend.quantizes_embeddings else None

    def select_layer_scheme(self, name: str) -> QuantScheme | None:
        """Return the scheme to which the linear layer `name` is quantized at load, or None to load it as stored."""
        if self.checkpoint_format.scheme:  # the layers that a quantized checkpoint left unquantized stay so
            return None
        if name in self._unquantized_names:
            return None
        scheme = self.expert_scheme if ".experts." in name else self.scheme
        if scheme == "int4" and self._is_sensitive_layer(name):
            return "int8"
        return scheme

    def estimate_weight_bytes(self, num_embedding_params: int) -> int:
        """Return the weight bytes of all ranks. Most formats are assumed to quantize every linear layer."""
        total_bytes: float = self.estimate_embedding_bytes(num_embedding_params)
        for name, num_params in self._param_counts.items():
            scheme = self.select_layer_scheme(name) or self.checkpoint_format.get_layer_scheme(name)
            total_bytes += num_params * self._get_bytes_per_param(scheme)
        return int(total_bytes)

    def estimate_embedding_bytes(self, num_params: int) -> int:
        return int(num_params * self._get_bytes_per_param(self.embedding_scheme))

    def _get_bytes_per_param(self, scheme: QuantScheme | None) -> float:
        return BYTES_PER_PARAM[scheme] if scheme else self._backend.dtype.itemsize

    def _is_sensitive_layer(self, name: str) -> bool:
        """Return whether `name` is among the layers that lose the most accuracy per byte in int4.

        They are at most a fifth of all weights.
        """
        layer_index = next((int(part) for part in name.split(".") if part.isdigit()), 0)
        if name.endswith("q_proj"):  # also covers k_proj and v_proj, which are fused with it
            return (layer_index + 1) * self._param_counts[name] <= MAX_INT8_QKV_FRACTION * self._num_layer_params
        is_middle_layer = self._num_layers // 24 <= layer_index < self._num_layers - self._num_layers // 12
        return name.endswith("down_proj") and not is_middle_layer

    def _check_act_order(self, tp_size: int) -> None:
        """Reject from the config alone what would otherwise fail after the weights are downloaded."""
        if any(".experts." in name for name in self._param_counts):
            raise ModelLoadError("the checkpoint's experts are in act order (desc_act), which is not implemented")
        if tp_size > 1:
            raise ModelLoadError(
                f"tensor_parallel_size {tp_size} cannot split weights in act order (desc_act); these sizes work: 1"
            )

    def _check_schemes(self) -> None:
        stored_scheme = self.checkpoint_format.scheme
        if stored_scheme not in (None, self.scheme):
            raise ModelLoadError(f"the checkpoint is already {stored_scheme}; remove `quantization: {self.scheme}`")
        supported_schemes = self._backend.supported_schemes
        for scheme in (self.scheme, *self.checkpoint_format.schemes):
            if scheme and scheme not in supported_schemes:
                raise ModelLoadError(
                    f"this device cannot run {scheme} weights; it can run {', '.join(supported_schemes)}"
                )
