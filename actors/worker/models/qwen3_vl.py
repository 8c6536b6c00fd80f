"""The decoder of Qwen3-VL, dense and MoE: Qwen3's, whose first layers add further image embeddings (DeepStack)."""

from dataclasses import replace

from actors.worker.kernels.backend import KernelBackend
from actors.worker.layers.attention import Attention
from actors.worker.layers.base import AttentionLayer, Layer
from actors.worker.layers.image_embeddings import ImageEmbeddings
from actors.worker.layers.residual import ResidualStream
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig


class DeepStackDecoderLayer(DecoderLayer):
    def __init__(self, name: str, attention: AttentionLayer, mlp: Layer, image_embeddings: ImageEmbeddings) -> None:
        super().__init__(name, attention, mlp)
        self._image_embeddings = image_embeddings
        self._layer_index = int(name.rpartition(".")[2])

    def forward(self, backend: KernelBackend, stream: ResidualStream) -> None:
        stream.add_partial_output(self.attention.forward(backend, stream.apply_norm(self.input_layernorm)))
        mlp_output = self.mlp.forward(backend, stream.apply_norm(self.post_attention_layernorm))
        stream.add_partial_output(
            self._image_embeddings.add_deepstack_embeddings(backend, mlp_output, self._layer_index)
        )


class Qwen3VLForCausalLM(CausalLM):
    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        attention = Attention(f"{name}.self_attn", replace(layer_config.attention, qk_norm=True))
        mlp = self.build_mlp(f"{name}.mlp", layer_config)
        return DeepStackDecoderLayer(name, attention, mlp, self.image_embeddings)
