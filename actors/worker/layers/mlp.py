"""The gated MLP: down_proj(activation(gate_proj(x)) * up_proj(x))."""

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activation, Activations
from actors.worker.layers.base import Layer
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.weight_loader import WeightLoader


class GatedMLP(Layer):
    def __init__(self, name: str, intermediate_size: int, activation: Activation, has_bias: bool = False) -> None:
        self.name = name
        self.intermediate_size = intermediate_size
        self.activation = activation
        self.has_bias = has_bias

    @property
    def activation_width(self) -> int:
        return 3 * self.intermediate_size

    def count_params(self, hidden_size: int) -> ParamCounts:
        return count_mlp_params(self.name, hidden_size, self.intermediate_size)

    def supports_tp_size(self, tp_size: int, alignment: int) -> bool:
        return can_shard_mlp(self.intermediate_size, tp_size, alignment)

    def load_weights(self, loader: WeightLoader) -> None:
        intermediate_shard = loader.get_intermediate_shard(self.intermediate_size)
        self.gate_up_proj = loader.load_linear(
            [(f"{self.name}.gate_proj", intermediate_shard), (f"{self.name}.up_proj", intermediate_shard)],
            loader.hidden_dim,
            has_bias=self.has_bias,
            activation=self.activation,
        )
        self.down_proj = loader.load_linear(
            [(f"{self.name}.down_proj", loader.hidden_dim)], intermediate_shard, has_bias=self.has_bias
        )

    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        return backend.linear(backend.linear(hidden_states, self.gate_up_proj), self.down_proj)


def count_mlp_params(name: str, hidden_size: int, intermediate_size: int) -> ParamCounts:
    return {
        f"{name}.gate_proj": 2 * hidden_size * intermediate_size,
        f"{name}.down_proj": hidden_size * intermediate_size,
    }


def can_shard_mlp(intermediate_size: int, tp_size: int, alignment: int) -> bool:
    """Shards may differ in size, so `tp_size` need not divide `intermediate_size`."""
    return intermediate_size % alignment == 0 and intermediate_size >= tp_size * alignment
