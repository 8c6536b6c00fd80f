"""Backend-independent descriptions of layers, which a model passes to the ops of a `KernelBackend`."""

from dataclasses import dataclass
from typing import Any, Literal

# Opaque handles. Each backend has its own types for them.
Activations = Any  # one row per token of the batch
PackedWeight = Any  # the result of a `KernelBackend.pack_*` method
LayerCache = Any  # one layer's KV cache or recurrent states

# Gated activations of a gate g and a value u:
#   silu:          g * sigmoid(g) * u
#   gelu:          gelu(g) * u, with the tanh approximation
#   clamped_silu:  g * sigmoid(SWIGLU_ALPHA * g) * (u + 1), after clamping g and |u| to at most SWIGLU_LIMIT
Activation = Literal["silu", "gelu", "clamped_silu"]
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0

ROUTING_SUM_EPS = 1e-20  # added to the sum of the selected experts' sigmoids, which can underflow to 0

CacheDtype = Literal["auto", "fp8", "int8"]  # the 8-bit dtypes store one scale per token and KV head


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies each query by 1 + beta * log(1 + position // interval), to sharpen attention in long contexts."""

    beta: float
    interval: int


@dataclass(frozen=True)
class AttentionSpec:
    """One attention layer on one rank. Query head h reads KV head h // (num_heads // num_kv_heads)."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    sliding_window: int | None = None  # a token attends to itself and the previous sliding_window - 1 tokens
    cache_group: int = 0  # index into `ForwardBatch.block_tables`
    gated: bool = False  # whether each output is multiplied by the sigmoid of its gate
    query_only: bool = False  # whether the layer has no keys and values, and reads the KV cache of another layer
    query_scaling: QueryScaling | None = None
    # Whether a token also attends to later ones, up to `ForwardBatch.last_visible_positions` and despite any window.
    bidirectional: bool = False
    # Interleaved M-RoPE: frequency j uses the row position if j % 3 == 1 and j < 3 * mrope_section[1], the column
    # position if j % 3 == 2 and j < 3 * mrope_section[2], and otherwise the time position.
    mrope_section: tuple[int, int, int] | None = None

    @property
    def num_projected_kv_heads(self) -> int:
        """The number of key heads, and of value heads, in the input of the attention op."""
        return 0 if self.query_only else self.num_kv_heads


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    """One Gated DeltaNet layer on one rank. Value head h reads key head h // (num_value_heads // num_key_heads)."""

    num_key_heads: int  # also the number of query heads
    num_value_heads: int
    key_size: int
    value_size: int
    conv_kernel_size: int

    @property
    def conv_dim(self) -> int:
        """The number of channels of the causal convolution: all query, key and value heads."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size


@dataclass(frozen=True)
class RMSNormParams:
    """RMSNorm: x * rsqrt(mean(x * x) + eps) * weight."""

    weight: PackedWeight  # from `pack_vector`
    eps: float


@dataclass(frozen=True)
class LayerNormParams:
    """LayerNorm: (x - mean(x)) * rsqrt(var(x) + eps) * weight + bias."""

    weight: PackedWeight  # from `pack_vector`, like `bias`
    bias: PackedWeight
    eps: float


@dataclass(frozen=True)
class GatedDeltaNetWeights:
    """The float32 parameters of a Gated DeltaNet layer, each from `pack_vector`."""

    conv_weight: PackedWeight  # [conv_kernel_size, conv_dim]; the last row multiplies the current token
    decay_rates: PackedWeight  # [num_value_heads]: -exp(A_log)
    dt_bias: PackedWeight  # [num_value_heads]
    norm: RMSNormParams  # applied to each output head


@dataclass(frozen=True)
class RoutingConfig:
    """MoE routing: a token selects the `top_k` experts with the highest scores. The lower index wins a tie.

    By default, the scores are the router's logits, and the routing weights are their softmax. With `correction_bias`,
    the weights are sigmoid(logits), and the scores are the weights plus that bias.
    """

    top_k: int
    renormalize: bool = True  # whether the weights of the selected experts are divided by their sum
    expert_scales: PackedWeight | None = None  # [num_experts] from `pack_vector`; multiplies the routing weights
    correction_bias: PackedWeight | None = None  # [num_experts] from `pack_vector`
    # Only experts of the `top_k_groups` best groups are selected. A group's score is the sum of its two highest.
    num_groups: int = 1  # of consecutive experts; more than one requires `correction_bias`
    top_k_groups: int = 1
    # If True, the logits are the final routing weights, which may be negative, and the scores are their magnitudes.
    has_precomputed_weights: bool = False
