"""Grouped-query attention with RoPE, over the full context or a sliding window."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from actors.errors import ModelLoadError
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, AttentionSpec, RMSNormParams
from actors.worker.layers.base import AttentionLayer
from actors.worker.layers.cache import CacheAllocator, KVCacheSpec
from actors.worker.layers.rotary import RopeConfig
from actors.worker.loading.quant_policy import ParamCounts
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader


@dataclass(frozen=True)
class AttentionConfig:
    spec: AttentionSpec  # of all ranks together. If it is `gated`, q_proj stores a gate after each query head
    rope: RopeConfig
    qkv_bias: bool = False
    o_proj_bias: bool = False
    attention_k_eq_v: bool = False  # whether k_proj also produces the values
    qk_norm: bool = False
    v_norm: bool = False  # an RMSNorm without a weight; requires `qk_norm`
    has_sinks: bool = False
    input_size: int | None = None  # of the query, key and value projections; None is the hidden size


class Attention(AttentionLayer):
    def __init__(self, name: str, config: AttentionConfig) -> None:
        self.name = name
        self.config = config
        spec = config.spec
        self._q_rows_per_head = 2 * spec.head_size if spec.gated else spec.head_size
        kv_size = spec.num_projected_kv_heads * spec.head_size
        self._qkv_output_size = spec.num_heads * self._q_rows_per_head + 2 * kv_size
        self._o_proj_input_size = spec.num_heads * spec.head_size

    @property
    def activation_width(self) -> int:
        return self._qkv_output_size

    @property
    def macs_per_context_token(self) -> int:
        return 0 if self.config.spec.sliding_window else 2 * self._o_proj_input_size

    def count_params(self, hidden_size: int) -> ParamCounts:
        return {
            f"{self.name}.q_proj": (self.config.input_size or hidden_size) * self._qkv_output_size,
            f"{self.name}.o_proj": hidden_size * self._o_proj_input_size,
        }

    def supports_tp_size(self, tp_size: int, alignment: int) -> bool:
        spec = self.config.spec
        can_shard_kv_heads = spec.num_kv_heads % tp_size == 0 or tp_size % spec.num_kv_heads == 0
        is_aligned = self._o_proj_input_size % (tp_size * alignment) == 0
        return spec.num_heads % tp_size == 0 and can_shard_kv_heads and is_aligned

    def get_sharded_spec(self, tp_size: int) -> AttentionSpec:
        """Return one rank's heads. With fewer KV heads than ranks, adjacent ranks replicate a KV head."""
        spec = self.config.spec
        return replace(spec, num_heads=spec.num_heads // tp_size, num_kv_heads=max(1, spec.num_kv_heads // tp_size))

    def get_input_dim(self, loader: WeightLoader) -> DimShard:
        return DimShard.unsharded(self.config.input_size or loader.hidden_dim.size)

    def get_kv_cache_spec(self, backend: KernelBackend, tp_size: int) -> KVCacheSpec:
        spec = self.get_sharded_spec(tp_size)
        return KVCacheSpec(
            block_bytes=backend.get_block_bytes(spec),
            cache_group=spec.cache_group,
            sliding_window=spec.sliding_window,
            rope=self.config.rope,
        )

    def load_weights(self, loader: WeightLoader) -> None:
        config = self.config
        full_spec = config.spec
        self.spec = self.get_sharded_spec(loader.tp_size)
        q_rows = loader.get_shard(full_spec.num_heads, self._q_rows_per_head)
        outputs = [(f"{self.name}.q_proj", q_rows)]
        if not full_spec.query_only:
            kv_rows = loader.get_shard(full_spec.num_kv_heads, full_spec.head_size)
            v_proj_name = "k_proj" if config.attention_k_eq_v else "v_proj"
            outputs += [(f"{self.name}.k_proj", kv_rows), (f"{self.name}.{v_proj_name}", kv_rows)]
        self.qkv_proj = loader.load_linear(
            outputs, self.get_input_dim(loader), has_bias=config.qkv_bias, row_permutation=self._get_qkv_permutation()
        )
        self._load_o_proj(loader)
        self.norms = self._load_head_norms(loader)
        self.sinks = None
        if config.has_sinks:
            self.sinks = loader.load_vector(f"{self.name}.sinks", loader.get_shard(full_spec.num_heads))

    def allocate_cache(self, allocator: CacheAllocator) -> None:
        self.cos_sin_cache = allocator.get_cos_sin_cache(self.config.rope)
        self.cache = allocator.allocate_kv_cache(self.spec)

    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        attn_output = backend.attention(
            self.project_qkv(backend, hidden_states),
            self.spec,
            self.cache,
            self.cos_sin_cache,
            self.norms,
            self.sinks,
        )
        return backend.linear(attn_output, self.o_proj)

    def project_qkv(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        return backend.linear(hidden_states, self.qkv_proj)

    def _load_o_proj(self, loader: WeightLoader) -> None:
        self.o_proj = loader.load_linear(
            [(f"{self.name}.o_proj", loader.hidden_dim)],
            loader.get_shard(self.config.spec.num_heads, self.config.spec.head_size),
            has_bias=self.config.o_proj_bias,
        )

    def _get_qkv_permutation(self) -> Tensor | None:
        """Return the row order that the attention op reads: Q and K permuted for partial RoPE, then V, then gates."""
        if not self.spec.gated and not self.config.rope.num_non_rotary_pairs:
            return None
        head_permutation = self.config.rope.get_head_permutation()
        num_q_rows = self.spec.num_heads * self._q_rows_per_head
        num_kv_rows = self.spec.num_projected_kv_heads * self.spec.head_size
        q_rows, k_rows, v_rows = torch.arange(num_q_rows + 2 * num_kv_rows).split(
            [num_q_rows, num_kv_rows, num_kv_rows]
        )
        q_rows = q_rows.view(self.spec.num_heads, -1)
        k_rows = k_rows.view(self.spec.num_projected_kv_heads, self.spec.head_size)
        gate_rows = q_rows[:, self.spec.head_size :]
        sections = (q_rows[:, head_permutation], k_rows[:, head_permutation], v_rows, gate_rows)
        return torch.cat([rows.flatten() for rows in sections])

    def _load_head_norms(self, loader: WeightLoader) -> list[RMSNormParams]:
        if not self.config.qk_norm:
            return []
        head_permutation = self.config.rope.get_head_permutation()
        norm_names = ("q_norm",) if self.spec.query_only else ("q_norm", "k_norm")
        weights = [
            loader.load_norm_weight(f"{self.name}.{norm_name}", self.spec.head_size)[head_permutation]
            for norm_name in norm_names
        ]
        if self.config.v_norm and not self.spec.query_only:
            weights.append(torch.ones_like(weights[0]))
        return [loader.build_norm(weight) for weight in weights]


class SingleTokenAttention(Attention):
    """Attention with a `sliding_window` of 1. Each head's output is its own token's value, so there is no KV cache."""

    def count_params(self, hidden_size: int) -> ParamCounts:
        return {
            f"{self.name}.v_proj": (self.config.input_size or hidden_size) * self._o_proj_input_size,
            f"{self.name}.o_proj": hidden_size * self._o_proj_input_size,
        }

    def get_kv_cache_spec(self, backend: KernelBackend, tp_size: int) -> KVCacheSpec:
        return KVCacheSpec()

    def load_weights(self, loader: WeightLoader) -> None:
        spec = self.get_sharded_spec(loader.tp_size)
        kv_rows = loader.get_shard(self.config.spec.num_kv_heads, spec.head_size)
        head_rows = torch.arange(len(kv_rows)).view(-1, spec.head_size)
        self.v_proj = loader.load_linear(
            [(f"{self.name}.v_proj", kv_rows)],
            self.get_input_dim(loader),
            has_bias=self.config.qkv_bias,
            row_permutation=head_rows.repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=0).flatten(),
        )
        self._load_o_proj(loader)
        loader.reader.ignore_prefixes((f"{self.name}.q_", f"{self.name}.k_"))

    def allocate_cache(self, allocator: CacheAllocator) -> None:
        """There is no cache."""

    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        return backend.linear(backend.linear(hidden_states, self.v_proj), self.o_proj)


class SharedKVAttention(Attention):
    """Computes only queries, and attends to the KV cache of `kv_source`, which must run and be allocated earlier."""

    def __init__(self, name: str, config: AttentionConfig, kv_source: Attention) -> None:
        source_spec = kv_source.config.spec
        if config.spec.head_size != source_spec.head_size or config.spec.num_heads % source_spec.num_kv_heads:
            raise ModelLoadError(
                f"{name} has {config.spec.num_heads} heads of size {config.spec.head_size}, and cannot attend to the "
                f"{source_spec.num_kv_heads} KV heads of size {source_spec.head_size} of {kv_source.name}"
            )
        spec = replace(
            config.spec,
            query_only=True,
            num_kv_heads=source_spec.num_kv_heads,
            sliding_window=source_spec.sliding_window,
            cache_group=source_spec.cache_group,
        )
        super().__init__(name, replace(config, spec=spec))
        self.kv_source = kv_source

    def get_kv_cache_spec(self, backend: KernelBackend, tp_size: int) -> KVCacheSpec:
        return KVCacheSpec(rope=self.config.rope)

    def allocate_cache(self, allocator: CacheAllocator) -> None:
        self.cos_sin_cache = allocator.get_cos_sin_cache(self.config.rope)
        self.cache = allocator.share_kv_cache(self.spec, self.kv_source.cache)
