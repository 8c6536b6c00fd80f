"""MiniMax-M2: sigmoid-routed experts, and query and key norms that span all heads."""

import torch
from torch import Tensor

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations
from actors.worker.layers.attention import Attention, AttentionConfig
from actors.worker.layers.moe import SigmoidMoEBlock
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


class MiniMaxM2Attention(Attention):
    """Normalizes all query heads as one vector, and likewise all key heads, which takes an all-reduce."""

    def __init__(self, name: str, config: AttentionConfig, rms_norm_eps: float) -> None:
        super().__init__(name, config)
        self._rms_norm_eps = rms_norm_eps

    def load_weights(self, loader: WeightLoader) -> None:
        super().load_weights(loader)
        spec = self.config.spec
        head_permutation = self.config.rope.get_head_permutation()
        weights = []
        for norm_name, num_heads in (("q_norm", spec.num_heads), ("k_norm", spec.num_kv_heads)):
            weight = loader.load_float32(f"{self.name}.{norm_name}.weight", loader.get_shard(num_heads, spec.head_size))
            weights.append(weight.view(-1, spec.head_size)[:, head_permutation].flatten())
        self._q_norm_weight, self._k_norm_weight = weights
        self._qkv_sizes = [len(self._q_norm_weight), len(self._k_norm_weight), len(self._k_norm_weight)]
        self._tp_size = loader.tp_size

    def project_qkv(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        qkv = super().project_qkv(backend, hidden_states)
        mean_squares = backend.call_torch(self._compute_mean_squares, qkv)
        if self._tp_size > 1:
            mean_squares = backend.all_reduce(mean_squares)
        return backend.call_torch(self._normalize, qkv, mean_squares)

    def _compute_mean_squares(self, qkv: Tensor) -> Tensor:
        """Return this rank's terms of the two means. Replicated KV heads are counted equally often."""
        q, k, _ = qkv.float().square().split(self._qkv_sizes, dim=1)
        return torch.stack([q.mean(1), k.mean(1)], dim=1) / self._tp_size

    def _normalize(self, qkv: Tensor, mean_squares: Tensor) -> Tensor:
        q, k, v = qkv.split(self._qkv_sizes, dim=1)
        q_scale, k_scale = (mean_squares.float() + self._rms_norm_eps).rsqrt().split(1, dim=1)
        return torch.cat([q * q_scale * self._q_norm_weight, k * k_scale * self._k_norm_weight, v], dim=1)


class MiniMaxM2MoEBlock(SigmoidMoEBlock):
    correction_bias_name = "e_score_correction_bias"


class MiniMaxM2ForCausalLM(CausalLM):
    supports_float16 = False  # the mean squares of its queries and keys are activations too, and could overflow
    supports_partial_rotary_factor = True

    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        attention = MiniMaxM2Attention(f"{name}.self_attn", layer_config.attention, self.config.rms_norm_eps)
        if layer_config.moe:
            return DecoderLayer(name, attention, MiniMaxM2MoEBlock(f"{name}.mlp", layer_config.moe, self.activation))
        return DecoderLayer(name, attention, self.build_mlp(f"{name}.mlp", layer_config))
