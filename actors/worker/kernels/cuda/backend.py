"""The CUDA backend: Triton kernels, and cuBLAS and cuDNN where they are faster."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from actors.errors import ModelLoadError
from actors.protocol.runner import SamplingMetadata
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.cuda.activations import CudaActivations, materialize
from actors.worker.kernels.cuda.attention import attention, make_attention_policy
from actors.worker.kernels.cuda.attention_tuning import AttentionOp, AttentionWorkload, LibraryAttention
from actors.worker.kernels.cuda.autotuner import Autotuner
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.embedding import embed
from actors.worker.kernels.cuda.executor import CudaExecutor, CudaForwardContext
from actors.worker.kernels.cuda.fused_moe import PackedExperts, fused_moe
from actors.worker.kernels.cuda.gated_delta_rule import gated_delta_rule
from actors.worker.kernels.cuda.kv_cache import KVCache, allocate_kv_cache
from actors.worker.kernels.cuda.layernorm import fused_add_rms_norm
from actors.worker.kernels.cuda.linear import linear
from actors.worker.kernels.cuda.lora import CudaLoRALinear, lora_linear
from actors.worker.kernels.cuda.metadata import AttentionPolicy
from actors.worker.kernels.cuda.recurrent_replay import RecurrentReplay
from actors.worker.kernels.cuda.sampler import CudaSampler
from actors.worker.kernels.cuda.sdpa import build_sdpa_plans
from actors.worker.kernels.cuda.sdpa_ranges import list_sdpa_shapes
from actors.worker.kernels.cuda.triton_utils import next_power_of_2
from actors.worker.kernels.cuda.vision import merge_image_embeddings
from actors.worker.kernels.cuda.weights import PackedLinear, pack_linear, stack_experts
from actors.worker.kernels.cuda.work_partition import BLOCK_SIZE
from actors.worker.kernels.executor import BatchLimits, Model
from actors.worker.kernels.lora import LoRASpec
from actors.worker.kernels.specs import (
    Activation,
    AttentionSpec,
    CacheDtype,
    GatedDeltaNetSpec,
    GatedDeltaNetWeights,
    RMSNormParams,
    RoutingConfig,
)
from actors.worker.quantization.quantized_weight import Weight


class CudaBackend(KernelBackend[CudaForwardContext]):
    block_size = BLOCK_SIZE
    draft_ops_class = "actors.worker.kernels.cuda.draft_ops:CudaDraftOps"
    memory_bound_token_count = 128
    supports_overlap = True
    supports_strided_caches = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: CacheDtype = "auto", num_threads: int = 1
    ) -> None:
        if device.type == "cuda" and device.index is None:  # `torch.cuda.set_device` requires an index
            device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(device, dtype, cache_dtype, num_threads)
        self.properties = DeviceProperties.from_device(device)
        if self.properties.capability < 80:
            raise ModelLoadError(
                f"the GPU has compute capability {self.properties.capability / 10}; the minimum is 8.0"
            )
        if self.properties.capability < 89:  # no fp8 instructions
            self.supported_schemes = ("int8", "int4", "mxfp4", "nvfp4")
            self.supported_cache_dtypes = ("auto", "int8")
        self.default_max_num_batched_tokens = 8192 if self.properties.memory_bytes > 60 * 2**30 else 2048
        self._attention_specs: set[AttentionSpec] = set()  # of all allocated KV caches; they determine the tile sizes
        self._kv_dtype = {"auto": dtype, "fp8": torch.float8_e4m3fn, "int8": torch.int8}[cache_dtype]
        self._fp8_group_sizes: set[int] = set()  # of all packed fp8 layers
        self.autotuner = Autotuner(self.properties)
        self.sampler = CudaSampler()
        self.recurrent_replay = RecurrentReplay()

    def create_executor(self, model: Model, limits: BatchLimits) -> CudaExecutor:
        return CudaExecutor(self, self.get_attention_policy(), model, limits)

    def get_attention_policy(self) -> AttentionPolicy:
        return make_attention_policy(self.properties, self._attention_specs, self.dtype)

    def build_library_plans(self, policy: AttentionPolicy, max_query_len: int, max_seq_len: int) -> None:
        """Build cuDNN's plan for every possible input shape, for the layers that use cuDNN."""
        for spec in self._attention_specs:
            op = AttentionOp(spec, self.dtype, self._kv_dtype, policy, AttentionWorkload.LONG_PREFILL)
            if self.autotuner.select_config(op, layer=None) is LibraryAttention.CUDNN:
                build_sdpa_plans(spec, list_sdpa_shapes(max_query_len, max_seq_len), self.dtype, self.device)

    def pack_linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None
    ) -> PackedLinear:
        layer = pack_linear(weight, bias, activation, self.dtype)
        if layer.layout.scheme == "fp8":
            self._fp8_group_sizes.add(layer.layout.group_size)
        return layer

    def add_lora_slots(self, layer: PackedLinear, spec: LoRASpec) -> CudaLoRALinear:
        return CudaLoRALinear(layer, spec, self.dtype, self.device)

    def pack_experts(self, gate_up_projs: Sequence[PackedLinear], down_projs: Sequence[PackedLinear]) -> PackedExperts:
        return PackedExperts(stack_experts(gate_up_projs), stack_experts(down_projs))

    def allocate_recurrent_states(self, spec: GatedDeltaNetSpec, num_slots: int) -> tuple[Tensor, Tensor]:
        if any(size != max(16, next_power_of_2(size)) for size in (spec.key_size, spec.value_size)):
            raise ModelLoadError(
                "on a GPU, linear attention head sizes must be powers of two and at least 16; "
                f"got key_size={spec.key_size} and value_size={spec.value_size}"
            )
        return super().allocate_recurrent_states(spec, num_slots)

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> KVCache:
        self._attention_specs.add(spec)
        return allocate_kv_cache(spec, num_blocks, self._kv_dtype, self.device)

    def share_kv_cache(self, spec: AttentionSpec, kv_cache: KVCache) -> KVCache:
        self._attention_specs.add(spec)
        return kv_cache

    def embed(self, embedding: PackedLinear, vocab_start_index: int) -> CudaActivations:
        context = self.forward_context
        weight = embedding.tensors.weight
        return CudaActivations.from_tensor(
            embed(context.metadata.input_ids, context.sampled_token_ids, weight, vocab_start_index)
        )

    def merge_image_embeddings(
        self, x: CudaActivations, embeddings: Tensor | None, accumulate: bool
    ) -> CudaActivations:
        tensor = materialize(self.properties, x)
        merge_image_embeddings(tensor, self.forward_context.metadata.image_embedding_indices, embeddings, accumulate)
        return CudaActivations.from_tensor(tensor)

    def fused_add_rms_norm(
        self,
        x: CudaActivations,
        residual: CudaActivations | None,
        norm: RMSNormParams,
        input_norm: RMSNormParams | None = None,
        scale: float = 1.0,
    ) -> tuple[CudaActivations, CudaActivations]:
        fp8_group_size = self._get_fp8_group_size(x.width)
        return fused_add_rms_norm(self.properties, x, residual, norm, input_norm, scale, fp8_group_size)

    def linear(self, x: CudaActivations, layer: PackedLinear | CudaLoRALinear) -> CudaActivations:
        return self._apply_linear(x, layer, self.dtype)

    def attention(
        self,
        qkv: CudaActivations,
        spec: AttentionSpec,
        kv_cache: KVCache,
        cos_sin_cache: Tensor,
        norms: Sequence[RMSNormParams],
        sinks: Tensor | None,
    ) -> CudaActivations:
        metadata = self.forward_context.metadata
        return attention(self.properties, self.autotuner, metadata, qkv, spec, kv_cache, cos_sin_cache, norms, sinks)

    def gated_delta_rule(
        self,
        qkvz: CudaActivations,
        ba: CudaActivations,
        spec: GatedDeltaNetSpec,
        states: tuple[Tensor, Tensor],
        weights: GatedDeltaNetWeights,
    ) -> CudaActivations:
        context = self.forward_context
        qkvz_tensor = materialize(self.properties, qkvz)
        ba_tensor = materialize(self.properties, ba)
        records = None
        if max_num_records := context.max_num_recorded_drafts:
            records = self.recurrent_replay.register_layer(spec, states, weights, ba_tensor, max_num_records)
        output = gated_delta_rule(
            self.properties, context.metadata, qkvz_tensor, ba_tensor, spec, states, weights, records
        )
        return CudaActivations.from_tensor(output)

    def compute_router_logits(self, x: CudaActivations, router: PackedLinear | CudaLoRALinear) -> CudaActivations:
        return self._apply_linear(x, router, torch.float32)

    def fused_moe(
        self,
        x: CudaActivations,
        router_logits: CudaActivations,
        experts: PackedExperts,
        routing: RoutingConfig,
        shared_output: CudaActivations | None,
    ) -> CudaActivations:
        positions = self.forward_context.metadata.positions
        return fused_moe(self.properties, self.autotuner, positions, x, router_logits, experts, routing, shared_output)

    def all_reduce(self, x: CudaActivations) -> CudaActivations:
        tensor = materialize(self.properties, x)
        dist.all_reduce(tensor)
        return CudaActivations.from_tensor(tensor)

    def compute_logits(self, hidden_states: CudaActivations, lm_head: PackedLinear) -> CudaActivations:
        context = self.forward_context
        assert context.logits_indices is not None
        if not len(context.logits_indices):
            return CudaActivations.from_tensor(torch.empty(0, lm_head.layout.output_size, device=self.device))
        selected = materialize(self.properties, hidden_states).index_select(0, context.logits_indices)
        x = CudaActivations.from_tensor(selected)
        return linear(self.properties, self.autotuner, x, lm_head, torch.float32, context.logits_output)

    def call_torch(self, function: Callable[..., Tensor], *inputs: CudaActivations) -> CudaActivations:
        tensors = [materialize(self.properties, x) for x in inputs]
        return CudaActivations.from_tensor(super().call_torch(function, *tensors))

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.dtype

    def run_op(self, op: Callable[..., CudaActivations], *inputs: Tensor) -> Tensor:
        activations = [CudaActivations.from_tensor(_align_tensor(tensor.to(self.dtype))) for tensor in inputs]
        return materialize(self.properties, op(*activations))

    def call_eager(
        self, function: Callable[[Tensor, Tensor], Tensor], width: int, is_capturable: bool = True
    ) -> CudaActivations:
        context = self.forward_context
        context.is_capturable &= is_capturable
        input_ids = context.metadata.input_ids.long()
        sampled_ids = context.sampled_token_ids[(-1 - input_ids).clamp_min(0)]
        positions = context.metadata.positions.long().clamp_min(0)  # padding rows have position -1
        output = function(torch.where(input_ids < 0, sampled_ids, input_ids), positions)
        return CudaActivations.from_tensor(_align_tensor(output.to(self.dtype)))

    def sample(self, logits: Tensor, sampling_metadata: SamplingMetadata) -> Tensor:
        return self.sampler.sample(logits, sampling_metadata)

    def _apply_linear(
        self, x: CudaActivations, layer: PackedLinear | CudaLoRALinear, output_dtype: torch.dtype
    ) -> CudaActivations:
        if isinstance(layer, CudaLoRALinear):
            tiles = self.forward_context.metadata.lora_tiles
            return lora_linear(self.properties, self.autotuner, x, layer, tiles, output_dtype)
        return linear(self.properties, self.autotuner, x, layer, output_dtype)

    def _get_fp8_group_size(self, width: int) -> int | None:
        """Return the group size in which fp8 layers quantize an input of `width`; None if there is no single one."""
        if len(self._fp8_group_sizes) != 1:
            return None
        (group_size,) = self._fp8_group_sizes
        return None if group_size and width % group_size else group_size


def _align_tensor(tensor: Tensor) -> Tensor:
    """Kernels take contiguous rows at an aligned address, which a view of a larger tensor may lack."""
    if tensor.is_contiguous() and not tensor.storage_offset():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
