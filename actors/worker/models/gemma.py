"""Gemma 3 and Gemma 4: a scaled embedding, and a norm both before and after each sublayer (sandwich norm)."""

from dataclasses import replace

import torch

from actors.errors import ModelLoadError
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, PackedWeight, RMSNormParams
from actors.worker.layers.attention import Attention, SharedKVAttention
from actors.worker.layers.base import AttentionLayer, Layer
from actors.worker.layers.mlp import GatedMLP
from actors.worker.layers.moe import SparseMoEBlock
from actors.worker.layers.per_layer_input import PerLayerEmbedding, PerLayerInputBlock
from actors.worker.layers.residual import ResidualStream
from actors.worker.loading.quant_policy import QuantPolicy
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


class GemmaDecoderLayer(DecoderLayer):
    """Here, `post_attention_layernorm` normalizes the attention's output, and not the MLP's input."""

    def load_weights(self, loader: WeightLoader) -> None:
        super().load_weights(loader)
        self.pre_feedforward_layernorm = loader.load_norm(f"{self.name}.pre_feedforward_layernorm")
        self.post_feedforward_layernorm = loader.load_norm(f"{self.name}.post_feedforward_layernorm")

    def forward(self, backend: KernelBackend, stream: ResidualStream) -> None:
        self.run_attention(backend, stream)
        self.run_feedforward(backend, stream, scale=1.0)

    def run_attention(self, backend: KernelBackend, stream: ResidualStream) -> None:
        stream.add_partial_output(
            self.attention.forward(backend, stream.apply_norm(self.input_layernorm)), self.post_attention_layernorm
        )

    def run_feedforward(self, backend: KernelBackend, stream: ResidualStream, scale: float) -> None:
        """Add the MLP's output to `stream`, and multiply the sum by `scale`."""
        mlp_output = self.mlp.forward(backend, stream.apply_norm(self.pre_feedforward_layernorm))
        stream.add_partial_output(mlp_output, self.post_feedforward_layernorm, scale)


class Gemma4DecoderLayer(GemmaDecoderLayer):
    """Ends by adding its per-layer input, if the model has them, and multiplying the stream by `layer_scalar`."""

    per_layer_input: PerLayerInputBlock | None = None
    per_layer_embedding: PerLayerEmbedding | None = None  # set in the first layer, which computes all layers' inputs

    def get_sublayers(self) -> list[Layer]:
        sublayers = super().get_sublayers()
        return [*sublayers, self.per_layer_input] if self.per_layer_input else sublayers

    def load_weights(self, loader: WeightLoader) -> None:
        super().load_weights(loader)
        self.layer_scalar = loader.load_float32(f"{self.name}.layer_scalar", DimShard.unsharded(1)).item()
        if self.per_layer_embedding:
            self.per_layer_embedding.load_weights(loader)
        if isinstance(self.attention, SharedKVAttention):  # Google's checkpoints contain these unused tensors
            loader.reader.ignore_prefixes((f"{self.attention.name}.k_", f"{self.attention.name}.v_"))

    def forward(self, backend: KernelBackend, stream: ResidualStream) -> None:
        self.run_attention(backend, stream)
        if self.per_layer_embedding:  # the attention's output is still pending, so `stream.residual` is the embedding
            stream.per_layer_inputs = self.per_layer_embedding.forward(backend, stream)
        if self.per_layer_input:
            self.run_feedforward(backend, stream, scale=1.0)
            self.per_layer_input.add_to_stream(backend, stream, self.layer_scalar)
        else:
            self.run_feedforward(backend, stream, self.layer_scalar)


class Gemma4MoEBlock(SparseMoEBlock):
    """Its input is the unnormalized residual stream: the router and the experts each have their own input norm."""

    def load_weights(self, loader: WeightLoader) -> None:
        router_scale = loader.load_float32(f"{self.name}.router.scale", loader.hidden_dim)
        self.router_norm = loader.build_norm(router_scale * len(router_scale) ** -0.5)
        self.input_norm = loader.load_norm(f"{self.name}.pre_feedforward_layernorm_2")
        expert_scales = loader.load_vector(
            f"{self.name}.router.per_expert_scale", DimShard.unsharded(self.config.num_experts)
        )
        self.routing = replace(self.routing, expert_scales=expert_scales)
        super().load_weights(loader)

    def load_router(self, loader: WeightLoader) -> PackedWeight:
        return loader.load_unquantized_linear(
            [(f"{self.name}.router.proj", DimShard.unsharded(self.config.num_experts))]
        )

    def forward(self, backend: KernelBackend, hidden_states: Activations) -> Activations:
        router_input = _apply_rms_norm(backend, hidden_states, self.router_norm)
        router_logits = backend.compute_router_logits(router_input, self.router)
        expert_input = _apply_rms_norm(backend, hidden_states, self.input_norm)
        return backend.fused_moe(expert_input, router_logits, self.experts, self.routing, None)


class Gemma4MoEDecoderLayer(Gemma4DecoderLayer):
    """Runs an MoE block in parallel with the dense MLP. Each output is normalized, and then so is their sum."""

    def __init__(self, name: str, attention: AttentionLayer, mlp: Layer, moe: Gemma4MoEBlock) -> None:
        super().__init__(name, attention, mlp)
        self.moe = moe

    def get_sublayers(self) -> list[Layer]:
        return [*super().get_sublayers(), self.moe]

    def load_weights(self, loader: WeightLoader) -> None:
        super().load_weights(loader)
        self.mlp_output_norm = loader.load_norm(f"{self.name}.post_feedforward_layernorm_1")
        self.moe_output_norm = loader.load_norm(f"{self.name}.post_feedforward_layernorm_2")

    def run_feedforward(self, backend: KernelBackend, stream: ResidualStream, scale: float) -> None:
        mlp_output = stream.all_reduce(self.mlp.forward(backend, stream.apply_norm(self.pre_feedforward_layernorm)))
        mlp_output = _apply_rms_norm(backend, mlp_output, self.mlp_output_norm)
        moe_output = stream.all_reduce(self.moe.forward(backend, stream.residual))
        output, _ = backend.fused_add_rms_norm(
            moe_output, mlp_output, self.post_feedforward_layernorm, self.moe_output_norm
        )
        stream.add_output(output, scale=scale)


class GemmaCausalLM(CausalLM):
    """What the Gemma generations have in common."""

    activation = "gelu"
    activation_config_field = "hidden_activation"
    supported_activation_names = ("gelu_pytorch_tanh",)
    supports_float16 = False  # its activations overflow

    def get_embedding_scale(self) -> float:
        """Return sqrt(hidden_size), rounded to the model's dtype as in transformers."""
        return torch.tensor(self.config.hidden_size**0.5, dtype=self.backend.dtype).item()


class Gemma3ForCausalLM(GemmaCausalLM):
    norm_weight_offset = 1.0

    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        attention = Attention(f"{name}.self_attn", replace(layer_config.attention, qk_norm=True))
        return GemmaDecoderLayer(name, attention, self.build_mlp(f"{name}.mlp", layer_config))


class Gemma4ForCausalLM(GemmaCausalLM):
    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        spec = replace(layer_config.attention.spec, scale=1.0)
        attention_config = replace(layer_config.attention, spec=spec, qk_norm=True, v_norm=True)
        if layer_config.shares_kv_cache:
            kv_source = self.get_kv_source(spec.sliding_window)
            attention: Attention = SharedKVAttention(f"{name}.self_attn", attention_config, kv_source)
        else:
            attention = Attention(f"{name}.self_attn", attention_config)
        mlp = GatedMLP(f"{name}.mlp", layer_config.intermediate_size, self.activation, self.config.mlp_bias)
        if layer_config.moe:
            moe = Gemma4MoEBlock(name, layer_config.moe, self.activation)
            layer: Gemma4DecoderLayer = Gemma4MoEDecoderLayer(name, attention, mlp, moe)
        else:
            layer = Gemma4DecoderLayer(name, attention, mlp)
        config = self.config
        if config.per_layer_input:
            layer.per_layer_input = PerLayerInputBlock(name, len(self.layers), config.per_layer_input)
            if not self.layers:
                layer.per_layer_embedding = PerLayerEmbedding(
                    config.per_layer_input, config.hidden_size, config.rms_norm_eps
                )
        return layer

    def get_kv_source(self, sliding_window: int | None) -> Attention:
        """Return the last attention layer with a KV cache that is sliding if `sliding_window` is set, or else full."""
        for layer in reversed(self.layers):
            attention = layer.attention
            assert isinstance(attention, Attention)
            spec = attention.config.spec
            if not spec.query_only and bool(spec.sliding_window) == bool(sliding_window):
                return attention
        layer_type = "sliding_attention" if sliding_window else "full_attention"
        raise ModelLoadError(f"num_kv_shared_layers leaves no {layer_type} layer with a KV cache to share")

    def estimate_weight_bytes(self, policy: QuantPolicy) -> int:
        num_bytes = super().estimate_weight_bytes(policy)
        if per_layer_input := self.config.per_layer_input:
            num_bytes += policy.estimate_embedding_bytes(per_layer_input.vocab_size * per_layer_input.total_size)
            num_bytes += self.config.hidden_size * per_layer_input.total_size * self.backend.dtype.itemsize
        return num_bytes


def _apply_rms_norm(backend: KernelBackend, hidden_states: Activations, norm: RMSNormParams) -> Activations:
    normalized, _ = backend.fused_add_rms_norm(hidden_states, None, norm)
    return normalized
