"""Gated DeltaNet: linear attention with a fixed-size recurrent state per sequence."""

from dataclasses import replace

import torch

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, GatedDeltaNetSpec, GatedDeltaNetWeights
from actors.worker.layers.base import AttentionLayer
from actors.worker.layers.cache import CacheAllocator, KVCacheSpec
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader


class GatedDeltaNet(AttentionLayer):
    def __init__(self, name: str, full_spec: GatedDeltaNetSpec) -> None:
        """`full_spec` describes all ranks together."""
        self.name = name
        self.full_spec = full_spec
        self._value_dim = full_spec.num_value_heads * full_spec.value_size
        self._in_proj_output_size = full_spec.conv_dim + self._value_dim + 2 * full_spec.num_value_heads

    @property
    def activation_width(self) -> int:
        return self._in_proj_output_size

    def count_params(self, hidden_size: int) -> ParamCounts:
        return {
            f"{self.name}.in_proj_qkv": hidden_size * self._in_proj_output_size,
            f"{self.name}.out_proj": hidden_size * self._value_dim,
        }

    def supports_tp_size(self, tp_size: int, alignment: int) -> bool:
        return self.full_spec.num_key_heads % tp_size == 0 and self._value_dim % (tp_size * alignment) == 0

    def get_sharded_spec(self, tp_size: int) -> GatedDeltaNetSpec:
        spec = self.full_spec
        return replace(
            spec, num_key_heads=spec.num_key_heads // tp_size, num_value_heads=spec.num_value_heads // tp_size
        )

    def get_kv_cache_spec(self, backend: KernelBackend, tp_size: int) -> KVCacheSpec:
        spec = self.get_sharded_spec(tp_size)
        num_recorded_values = 2 * (spec.conv_dim + spec.num_value_heads)  # the convolution's input and output, and `ba`
        return KVCacheSpec(
            state_bytes=backend.get_state_bytes(spec),
            draft_record_bytes=num_recorded_values * backend.activation_dtype.itemsize,
        )

    def load_weights(self, loader: WeightLoader) -> None:
        name = self.name
        full_spec = self.full_spec
        self.spec = self.get_sharded_spec(loader.tp_size)
        head_shard = loader.get_shard(full_spec.num_value_heads)
        key_shard = loader.get_shard(full_spec.num_key_heads, full_spec.key_size)
        value_shard = loader.get_shard(full_spec.num_value_heads, full_spec.value_size)
        qkv_shards = [
            key_shard.offset_into(full_spec.conv_dim, 0),
            key_shard.offset_into(full_spec.conv_dim, key_shard.size),
            value_shard.offset_into(full_spec.conv_dim, 2 * key_shard.size),
        ]
        qkv_outputs = [(f"{name}.in_proj_qkv", shard) for shard in qkv_shards]
        self.in_proj_qkvz = loader.load_linear([*qkv_outputs, (f"{name}.in_proj_z", value_shard)], loader.hidden_dim)
        self.in_proj_ba = loader.load_unquantized_linear(
            [(f"{name}.in_proj_b", head_shard), (f"{name}.in_proj_a", head_shard)]
        )
        self.o_proj = loader.load_linear([(f"{name}.out_proj", loader.hidden_dim)], value_shard)

        kernel_dims = (DimShard.unsharded(1), DimShard.unsharded(full_spec.conv_kernel_size))
        conv_weight = torch.cat(
            [loader.load_float32(f"{name}.conv1d.weight", shard, *kernel_dims) for shard in qkv_shards]
        )
        # Unlike the model's other norms, this one stores its weight without an offset.
        norm_weight = loader.load_float32(f"{name}.norm.weight", DimShard.unsharded(full_spec.value_size))
        self.weights = GatedDeltaNetWeights(
            conv_weight=loader.backend.pack_vector(conv_weight[:, 0].T.contiguous()),
            decay_rates=loader.backend.pack_vector(-loader.load_float32(f"{name}.A_log", head_shard).exp()),
            dt_bias=loader.load_vector(f"{name}.dt_bias", head_shard),
            norm=loader.build_norm(norm_weight),
        )

    def allocate_cache(self, allocator: CacheAllocator) -> None:
        self.states = allocator.allocate_recurrent_states(self.spec)

    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        ba = backend.linear(hidden_states, self.in_proj_ba)
        attn_output = backend.gated_delta_rule(
            backend.linear(hidden_states, self.in_proj_qkvz), ba, self.spec, self.states, self.weights
        )
        return backend.linear(attn_output, self.o_proj)
