"""The interface that models are written against: weight packing and ops. `reference.py` defines each op's result.

A model only passes handles from one op to the next, with no arithmetic (except inside `call_torch`) and no branch on
data. An executor may therefore record one forward pass and replay it at every step. For the same reason, ops read the
batch from the forward context and not from their arguments.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.protocol.runner import SamplingMetadata
from actors.worker.kernels.executor import BatchLimits, Model, ModelExecutor
from actors.worker.kernels.lora import LoRALinear, LoRASpec
from actors.worker.kernels.specs import (
    Activation,
    Activations,
    AttentionSpec,
    CacheDtype,
    GatedDeltaNetSpec,
    GatedDeltaNetWeights,
    LayerCache,
    LayerNormParams,
    PackedWeight,
    RMSNormParams,
    RoutingConfig,
)
from actors.worker.quantization.quantized_weight import Weight


class KernelBackend[Context](ABC):
    """Packs weights and implements the ops for one device. It holds no model, so several executors can share it."""

    block_size: int
    draft_ops_class: str  # the import string of its `DraftOps`, which only a model with a drafter loads
    default_max_num_batched_tokens: int
    memory_bound_token_count: int  # about the batch size at which a forward pass becomes compute-bound
    supports_overlap = False  # whether a batch may contain placeholders for `ModelExecutor.store_sampled_tokens`
    # Whether dimension 0 of every cache tensor is the block or the state slot, and the ops accept any stride there.
    supports_strided_caches = False
    uses_thread_pool = False  # whether ops run on a pool of threads, which leaves torch's own ops with one thread
    quantizes_embeddings = False  # whether quantization at load also converts the embedding and lm_head to int8
    allows_int16 = False  # whether an encoder may use 16-bit fixed point for a `dtype` other than bfloat16
    supported_schemes: tuple[str, ...] = ("fp8", "int8", "int4", "mxfp4", "nvfp4")
    supported_cache_dtypes: tuple[str, ...] = ("auto", "fp8", "int8")

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: CacheDtype = "auto", num_threads: int = 1
    ) -> None:
        """`dtype` applies to unquantized weights and to an `auto` KV cache. Activations are at least as precise."""
        self.device = device
        self.dtype = dtype
        self.cache_dtype = cache_dtype
        self.num_threads = num_threads
        self._forward_context: Context | None = None

    # Execution

    @abstractmethod
    def create_executor(self, model: Model, limits: BatchLimits) -> ModelExecutor:
        """Return an executor for `model`, whose weights must be packed and whose caches must be allocated."""

    @contextmanager
    def set_forward_context(self, context: Context) -> Iterator[None]:
        """Make an executor's state visible to the ops while the executor calls its model."""
        previous_context = self._forward_context
        self._forward_context = context
        try:
            yield
        finally:
            self._forward_context = previous_context

    @property
    def forward_context(self) -> Context:
        if self._forward_context is None:
            raise RuntimeError("No forward context is set: this op must be called by a model in a ModelExecutor")
        return self._forward_context

    # Weight packing. Tensors arrive contiguous on `device`, and the backend may keep them.

    def pack_vector(self, vector: Tensor) -> PackedWeight:
        return vector

    @abstractmethod
    def pack_linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None
    ) -> PackedWeight:
        """With `activation`, the layer is gated: the first half of its outputs gate the second half."""

    def pack_encoder_linear(self, weight: Weight, bias: Tensor | None) -> PackedWeight:
        """Like `pack_linear`, for a layer of a text or vision encoder, whose batches are compute-bound."""
        return self.pack_linear(weight, bias)

    def add_lora_slots(self, layer: PackedWeight, spec: LoRASpec) -> LoRALinear:
        """Wrap a result of `pack_linear`. A batch without adapters runs the same kernels as `layer` alone."""
        raise NotImplementedError

    def pack_experts(self, gate_up_projs: Sequence[PackedWeight], down_projs: Sequence[PackedWeight]) -> PackedWeight:
        """Take ownership of each expert's two layers, from `pack_linear`.

        The layers of one list have the same shape and layout, and no input permutation.
        """
        return gate_up_projs, down_projs

    def pack_embedding(self, weight: Weight) -> PackedWeight:
        """Pack one row per token of this rank's vocabulary shard, for `embed`, `compute_logits` or both."""
        return self.pack_linear(weight)

    def pack_rope(self, cos_sin_cache: Tensor) -> PackedWeight:
        """Pack float32 [positions, head_size]: cosines, then sines. RoPE pairs dimension i with i + head_size / 2."""
        return cos_sin_cache

    # Cache allocation

    @abstractmethod
    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> LayerCache:
        """Allocate one layer's KV cache and touch all its pages, so that the process does not grow later."""

    def share_kv_cache(self, spec: AttentionSpec, kv_cache: LayerCache) -> LayerCache:
        """Return the cache for a `query_only` layer that attends to `kv_cache`, which belongs to another layer."""
        return kv_cache

    def get_block_bytes(self, spec: AttentionSpec) -> int:
        """Return the size of one KV cache block of one layer."""
        is_quantized = self.cache_dtype != "auto"
        head_bytes = spec.head_size + torch.float32.itemsize if is_quantized else spec.head_size * self.dtype.itemsize
        return 2 * self.block_size * spec.num_kv_heads * head_bytes

    def allocate_recurrent_states(self, spec: GatedDeltaNetSpec, num_slots: int) -> LayerCache:
        """Allocate each slot's float32 convolution state (its last inputs) and recurrent state."""
        conv_states = torch.zeros(num_slots, spec.conv_kernel_size - 1, spec.conv_dim, device=self.device)
        recurrent_states = conv_states.new_zeros(num_slots, spec.num_value_heads, spec.key_size, spec.value_size)
        return conv_states, recurrent_states

    def get_state_bytes(self, spec: GatedDeltaNetSpec) -> int:
        """Return the size of one state slot of one layer."""
        conv_state_size = (spec.conv_kernel_size - 1) * spec.conv_dim
        recurrent_state_size = spec.num_value_heads * spec.key_size * spec.value_size
        return torch.float32.itemsize * (conv_state_size + recurrent_state_size)

    # Ops. `Activations` stay valid while the model refers to them, unless an op says that it may overwrite them.

    @abstractmethod
    def embed(self, embedding: PackedWeight, vocab_start_index: int) -> Activations:
        """Return row `token_id - vocab_start_index` of `embedding`, or zeros if the token is in another shard."""

    def merge_image_embeddings(self, x: Activations, embeddings: Tensor | None, accumulate: bool) -> Activations:
        """Replace the row of each image token by its row of `embeddings`, or add that row if `accumulate` is set.

        `ForwardBatch.image_embedding_indices` selects the rows. `embeddings` is a contiguous tensor of
        `activation_dtype`, and None stands for zeros. May overwrite `x`.
        """
        raise NotImplementedError

    def fused_add_layer_norm(self, x: Activations, residual: Activations | None, norm: LayerNormParams) -> Activations:
        """Return norm(x + residual)."""
        raise NotImplementedError

    def tanh_gelu(self, x: Activations) -> Activations:
        """Apply GELU with the tanh approximation. May overwrite `x`."""
        return self.call_torch(partial(F.gelu, approximate="tanh"), x)

    @abstractmethod
    def fused_add_rms_norm(
        self,
        x: Activations,
        residual: Activations | None,
        norm: RMSNormParams,
        input_norm: RMSNormParams | None = None,
        scale: float = 1.0,
    ) -> tuple[Activations, Activations]:
        """Return norm(new_residual) and new_residual = (input_norm(x) + residual) * scale.

        May overwrite `x` and `residual`. With no `residual`, `input_norm` or `scale`, `x` is unchanged.
        """

    @abstractmethod
    def linear(self, x: Activations, layer: PackedWeight) -> Activations: ...

    @abstractmethod
    def attention(
        self,
        qkv: Activations,
        spec: AttentionSpec,
        kv_cache: LayerCache,
        cos_sin_cache: PackedWeight,
        norms: Sequence[RMSNormParams],
        sinks: PackedWeight | None,
    ) -> Activations:
        """Normalize each head, apply RoPE, write all keys and values to `kv_cache`, then attend causally.

        A row of `qkv` contains all query heads, then keys, values and any gates; it may be overwritten.
        `norms` is empty, (q_norm, k_norm) or (q_norm, k_norm, v_norm), all with the same eps.
        If `spec.query_only`, `qkv` has no keys and values, `norms` is at most (q_norm,), and `kv_cache` is only read.
        `sinks` has one logit per query head, which joins the softmax unscaled, with a value of zero.
        """

    def gated_delta_rule(
        self,
        qkvz: Activations,
        ba: Activations,
        spec: GatedDeltaNetSpec,
        states: LayerCache,
        weights: GatedDeltaNetWeights,
    ) -> Activations:
        """Run a Gated DeltaNet layer. `ForwardBatch.state_indices` gives the slots of `states` to read and write.

        A row of `qkvz` contains all query heads, then keys, values and one gate z per value; it may be overwritten.
        A row of `ba` contains b for each value head, then a for each value head.

        q, k and v pass through a causal convolution and SiLU. Each query and key head is divided by
        sqrt(sum of squares + 1e-6), and queries also by sqrt(key_size). Then, for each token and value head:
            S *= exp(decay_rate * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            y = norm(q @ S) * silu(z)
        """
        raise NotImplementedError

    def compute_router_logits(self, x: Activations, router: PackedWeight) -> Activations:
        """Apply a linear layer for `fused_moe`, with a float32 output. In 16 bits, close experts' logits would tie."""
        return self.linear(x, router)

    def fused_moe(
        self,
        x: Activations,
        router_logits: Activations,
        experts: PackedWeight,
        routing: RoutingConfig,
        shared_output: Activations | None,
    ) -> Activations:
        """Return the weighted sum of each token's selected experts. Other experts' weights are not read.

        `shared_output` is added, and may be overwritten. If `router_logits` has one more column than there are
        experts, `shared_output` is first multiplied by the sigmoid of that column.
        """
        raise NotImplementedError

    @abstractmethod
    def all_reduce(self, x: Activations) -> Activations:
        """Sum `x` over torch.distributed's default group. Not called with one rank."""

    @abstractmethod
    def compute_logits(self, hidden_states: Activations, lm_head: PackedWeight) -> Activations:
        """Return float32 logits at `ForwardBatch.logits_indices`, or at the indices given to `compute_logits_at`."""

    def call_torch(self, function: Callable[..., Tensor], *inputs: Activations) -> Activations:
        """Run plain torch inside a model: return `function(*inputs)`, converted to the dtype of the first input.

        `function` maps one or more [num_rows, width] tensors on `device` to one [num_rows, output width] tensor, and
        must not modify its inputs. It may be called on dummy rows, be given padding rows, or be captured in a CUDA
        graph. It must therefore treat rows independently, have no side effects and not synchronize with the device.

        This default serves backends whose `Activations` are tensors.
        """
        output = function(*inputs)
        check_torch_output(function, output, num_rows=len(inputs[0]))
        # Copy, because `output` may alias an input or a constant, and a later op may overwrite the result.
        return output.to(inputs[0].dtype, memory_format=torch.contiguous_format, copy=True)

    # Eager execution, for models whose code is plain torch

    @property
    def activation_dtype(self) -> torch.dtype:
        """The dtype of the tensors that `run_op` returns."""
        return torch.float32

    def run_op(self, op: Callable[..., Activations], *inputs: Tensor) -> Tensor:
        """Return `op(*inputs)` at once, as a tensor. `inputs` are [num_rows, width] tensors, and may be overwritten.

        `op` calls this backend's ops, and follows the rules of a model: it may be recorded once and replayed whenever
        an equal `op` is passed. `linear` takes any number of rows at any time. The other ops must run inside
        `call_eager`, on one row per token.
        """
        return op(*(tensor.to(self.activation_dtype) for tensor in inputs))

    def call_eager(
        self, function: Callable[[Tensor, Tensor], Tensor], width: int, is_capturable: bool = True
    ) -> Activations:
        """Run `function(input_ids, positions)` at every step. It returns [num_tokens, `width`], and may call `run_op`.

        Its arguments are int64 [num_tokens] tensors, which may end in padding. If `is_capturable`, it may be captured
        in a CUDA graph, so it must neither synchronize with the device nor copy from the host.
        """
        raise NotImplementedError

    def run_dense_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Attend from each token to all tokens, at once. Inputs and output are [num_tokens, num_heads, head_size]."""
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # the fused kernels need a batch dimension
        return F.scaled_dot_product_attention(q, k, v, scale=scale)[0].transpose(0, 1)

    # Sampling

    @abstractmethod
    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """Return int32 [num_samples] token ids from `logits`, which has at least one row of the full vocabulary.

        The rows of `logits` may be strided, and may be overwritten.
        """


def check_torch_output(function: Callable[..., Tensor], output: Tensor, num_rows: int) -> None:
    """Raise ValueError unless `output`, the result of a `call_torch` function, has one row per input row."""
    if output.ndim != 2 or len(output) != num_rows:
        raise ValueError(f"call_torch: {function!r} returned shape {list(output.shape)}, expected [{num_rows}, width]")
