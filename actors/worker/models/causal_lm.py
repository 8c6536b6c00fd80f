"""The base classes of all model families: a pre-norm decoder layer, and a stack of them with an embedding."""

from abc import ABC, abstractmethod
from typing import ClassVar

from actors.common.logging import logger
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activation, Activations
from actors.worker.layers.base import AttentionLayer, Layer
from actors.worker.layers.cache import CacheAllocator, KVCacheConfig, KVCacheLayout
from actors.worker.layers.hidden_state_capture import HiddenStateCapture
from actors.worker.layers.image_embeddings import ImageEmbeddings
from actors.worker.layers.mlp import GatedMLP
from actors.worker.layers.moe import SparseMoEBlock
from actors.worker.layers.residual import ResidualStream
from actors.worker.loading.quant_policy import ParamCounts, QuantPolicy
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.config import LayerConfig, ModelConfig

MAX_SUGGESTED_TP_SIZE = 128
NUM_PROGRESS_LOGS = 5


class DecoderLayer:
    """x += attention(input_layernorm(x)), then x += mlp(post_attention_layernorm(x))."""

    def __init__(self, name: str, attention: AttentionLayer, mlp: Layer) -> None:
        self.name = name
        self.attention = attention
        self.mlp = mlp

    def get_sublayers(self) -> list[Layer]:
        return [self.attention, self.mlp]

    def load_weights(self, loader: WeightLoader) -> None:
        self.input_layernorm = loader.load_norm(f"{self.name}.input_layernorm")
        self.post_attention_layernorm = loader.load_norm(f"{self.name}.post_attention_layernorm")
        for sublayer in self.get_sublayers():
            sublayer.load_weights(loader)

    def forward(self, backend: KernelBackend, stream: ResidualStream) -> None:
        stream.add_partial_output(self.attention.forward(backend, stream.apply_norm(self.input_layernorm)))
        stream.add_partial_output(self.mlp.forward(backend, stream.apply_norm(self.post_attention_layernorm)))


class CausalLM(ABC):
    """One rank's shard of a decoder-only language model. A family implements `build_layer`.

    The constructor reads no weights. Call `create_loader`, `load_weights` and `allocate_kv_cache`, in that order.
    """

    implementation: ClassVar[str] = "Headrace's model code"  # for the log
    is_native: ClassVar[bool] = True  # whether it has `layers`, which drafters and vision encoders attach to
    activation: ClassVar[Activation] = "silu"
    activation_config_field: ClassVar[str] = "hidden_act"
    supported_activation_names: ClassVar[tuple[str, ...]] = ("silu", "swish")  # the values of that field
    norm_weight_offset: ClassVar[float] = 0.0  # added to the stored weights of RMSNorms
    supports_float16: ClassVar[bool] = True
    supports_partial_rotary_factor: ClassVar[bool] = False

    def __init__(self, config: ModelConfig, backend: KernelBackend, tp_size: int) -> None:
        self.config = config
        self.backend = backend
        self.tp_size = tp_size
        self.embedding_scale = self.get_embedding_scale()
        self.draft_attention_layers: list[AttentionLayer] = []  # a drafter's, which use this model's block ids
        self.hidden_state_capture: HiddenStateCapture | None = None
        self.image_embeddings = ImageEmbeddings()
        self.layers: list[DecoderLayer] = []
        for index, layer_config in enumerate(config.layers):  # `build_layer` may refer to the earlier layers
            self.layers.append(self.build_layer(f"model.layers.{index}", layer_config))

    @abstractmethod
    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        """Return the decoder layer whose checkpoint tensors have the prefix `name`."""

    def build_mlp(self, name: str, layer_config: LayerConfig) -> Layer:
        if layer_config.moe:
            return SparseMoEBlock(name, layer_config.moe, self.activation)
        return GatedMLP(name, layer_config.intermediate_size, self.activation, self.config.mlp_bias)

    def get_embedding_scale(self) -> float:
        return 1.0

    # Memory planning, which needs no weights

    def count_layer_params(self) -> ParamCounts:
        param_counts: ParamCounts = {}
        for sublayer in self._list_sublayers():
            param_counts |= sublayer.count_params(self.config.hidden_size)
        return param_counts

    def estimate_weight_bytes(self, policy: QuantPolicy) -> int:
        """Return the weight bytes of all ranks together."""
        num_embeddings = 1 if self.config.tie_word_embeddings else 2
        return policy.estimate_weight_bytes(num_embeddings * self.config.vocab_size * self.config.hidden_size)

    def get_max_activation_width(self) -> int:
        return max(sum(sublayer.activation_width for sublayer in layer.get_sublayers()) for layer in self.layers)

    def estimate_macs_per_token(self) -> int:
        """Return about the multiply-accumulates of the linear layers, over all ranks."""
        return self.config.hidden_size * sum(sublayer.activation_width for sublayer in self._list_sublayers())

    def estimate_attention_parity_len(self) -> int:
        """Return about the context length at which attention costs as much as the linear layers; 0 if it never does."""
        attention_macs = sum(layer.attention.macs_per_context_token for layer in self.layers)
        return self.estimate_macs_per_token() // attention_macs if attention_macs else 0

    def get_kv_cache_layout(self) -> KVCacheLayout:
        specs = [layer.get_kv_cache_spec(self.backend, self.tp_size) for layer in self._list_cached_layers()]
        return KVCacheLayout.from_specs(specs)

    def supports_tp_size(self, tp_size: int, alignment: int) -> bool:
        if self.config.hidden_size % alignment:
            return False
        return all(sublayer.supports_tp_size(tp_size, alignment) for sublayer in self._list_sublayers())

    # Loading

    def create_loader(self, settings: ModelSettings, rank: int) -> WeightLoader:
        """Raise ModelLoadError if the model cannot be quantized or sharded as `settings` require."""
        config = self.config
        policy = QuantPolicy(
            settings, config.quantization_config, self.backend, self.count_layer_params(), len(self.layers)
        )
        self._check_tp_size(policy)
        return WeightLoader(
            settings,
            self.backend,
            rank,
            policy,
            hidden_size=config.hidden_size,
            rms_norm_eps=config.rms_norm_eps,
            norm_weight_offset=self.norm_weight_offset,
        )

    def load_weights(self, loader: WeightLoader) -> None:
        self.vocab_start_index, self.embed_tokens, self.lm_head = loader.load_embeddings(
            self.config.vocab_size, self.config.tie_word_embeddings
        )
        log_interval = ceil_div(len(self.layers), NUM_PROGRESS_LOGS)
        for num_loaded, layer in enumerate(self.layers, 1):
            layer.load_weights(loader)
            if loader.rank == 0 and num_loaded % log_interval == 0:
                logger.info("Loaded %d of %d layers", num_loaded, len(self.layers))
        self.norm = loader.load_norm("model.norm")
        loader.reader.check_all_loaded()

    def allocate_kv_cache(self, cache_config: KVCacheConfig) -> None:
        self.kv_cache_config = cache_config
        allocator = CacheAllocator(self.backend, self.get_kv_cache_layout(), cache_config)
        for layer in self._list_cached_layers():
            layer.allocate_cache(allocator)

    # The `Model` protocol of `ModelExecutor`

    def forward(self) -> Activations:
        backend = self.backend
        stream = ResidualStream(backend, self.tp_size)
        embeddings = backend.embed(self.embed_tokens, self.vocab_start_index)
        embeddings = self.image_embeddings.replace_token_embeddings(backend, embeddings)
        stream.add_partial_output(embeddings, scale=self.embedding_scale)
        return self.run_layers(stream)

    def run_layers(self, stream: ResidualStream) -> Activations:
        """Run the decoder layers and the final norm on `stream`, which has the embeddings pending."""
        capture = self.hidden_state_capture
        for index, layer in enumerate(self.layers):
            if capture:
                capture.capture_boundary(index, stream)
            layer.forward(self.backend, stream)
        hidden_states = stream.apply_norm(self.norm)
        if capture:
            capture.finish_pass(len(self.layers), stream.residual, hidden_states)
        return hidden_states

    def compute_logits(self, hidden_states: Activations) -> Activations:
        return self.backend.compute_logits(hidden_states, self.lm_head)

    def _list_cached_layers(self) -> list[AttentionLayer]:
        return [*(layer.attention for layer in self.layers), *self.draft_attention_layers]

    def _list_sublayers(self) -> list[Layer]:
        return [sublayer for layer in self.layers for sublayer in layer.get_sublayers()]

    def _check_tp_size(self, policy: QuantPolicy) -> None:
        alignment = policy.alignment
        if self.supports_tp_size(self.tp_size, alignment):
            return
        sizes = [size for size in range(1, MAX_SUGGESTED_TP_SIZE + 1) if self.supports_tp_size(size, alignment)]
        if not sizes:
            raise ModelLoadError(
                f"quantization {policy.expert_scheme} needs weights whose width is a multiple of {alignment}"
            )
        raise ModelLoadError(
            f"tensor_parallel_size {self.tp_size} does not divide this model's heads and weights; "
            f"these sizes work: {', '.join(map(str, sizes))}"
        )
