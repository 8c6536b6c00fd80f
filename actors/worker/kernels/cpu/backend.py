"""The CPU backend. Its ops record kernel calls, which `CpuExecutor` replays at every step."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from actors.protocol.runner import SamplingMetadata
from actors.worker.kernels.backend import KernelBackend, check_torch_output
from actors.worker.kernels.cpu.attention import MAX_PARTIAL_STATES, NO_SLIDING_WINDOW, compile_paged_attention
from actors.worker.kernels.cpu.eager import STANDALONE_LIMITS, EagerRunner
from actors.worker.kernels.cpu.embedding import compile_embedding
from actors.worker.kernels.cpu.encoder_ops import compile_fused_add_layer_norm, compile_gelu
from actors.worker.kernels.cpu.executor import CpuExecutor, KernelStream
from actors.worker.kernels.cpu.formats import PANEL_WIDTH, UNQUANTIZED_FORMATS, Int8KVCache, PackedFormat
from actors.worker.kernels.cpu.gated_delta_net import get_state_size
from actors.worker.kernels.cpu.int16_formats import HAS_FAST_INT16, Int16
from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import LANES, CompiledKernel
from actors.worker.kernels.cpu.kernel_call import encode_call
from actors.worker.kernels.cpu.kv_cache import compile_rope_and_cache, get_page_bytes
from actors.worker.kernels.cpu.layernorm import compile_fused_add_rms_norm
from actors.worker.kernels.cpu.lora import CpuLoRALinear, record_lora_linear
from actors.worker.kernels.cpu.matmul_ops import record_fused_moe, record_matmul
from actors.worker.kernels.cpu.memory import Arena, allocate_resident
from actors.worker.kernels.cpu.metadata import INPUT_IDS, LAST_VISIBLE_POSITIONS, NUM_LOGITS, NUM_TOKENS, POSITIONS
from actors.worker.kernels.cpu.packing import PackedMatrix, pack_matrix, select_format
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.cpu.recurrent_ops import record_gated_delta_rule
from actors.worker.kernels.cpu.sampling import compile_sampling
from actors.worker.kernels.cpu.shm_all_reduce import compile_all_reduce, create_shared_buffer
from actors.worker.kernels.cpu.strassen_ops import StrassenMatrix, pack_strassen_matrix, record_strassen_matmul
from actors.worker.kernels.cpu.thread_pool import ThreadPool
from actors.worker.kernels.cpu.vision import compile_merge_image_embeddings, run_dense_attention
from actors.worker.kernels.executor import BatchLimits, Model
from actors.worker.kernels.lora import LoRASpec
from actors.worker.kernels.specs import (
    Activation,
    AttentionSpec,
    GatedDeltaNetSpec,
    GatedDeltaNetWeights,
    LayerNormParams,
    RMSNormParams,
    RoutingConfig,
)
from actors.worker.quantization.quantized_weight import Weight

SCRATCH_BYTES = 64 << 20  # per thread; pages are committed on first access


class CpuBackend(KernelBackend[CallRecorder]):
    """Activations are float32, whatever the weights are."""

    block_size = PANEL_WIDTH
    draft_ops_class = "actors.worker.kernels.cpu.draft_ops:CpuDraftOps"
    default_max_num_batched_tokens = 512
    memory_bound_token_count = 4
    uses_thread_pool = True
    quantizes_embeddings = True
    supported_cache_dtypes = ("auto", "int8")

    def create_executor(self, model: Model, limits: BatchLimits) -> CpuExecutor:
        return CpuExecutor(self, self._stream, model, limits)

    def synchronize(self) -> None:
        """Wait for the launched passes of all executors."""
        self._stream.synchronize()

    @cached_property
    def _arena(self) -> Arena:
        return Arena()

    @cached_property
    def _lora_arena(self) -> Arena:
        """Apart from the weights, so that its pages are not committed until an adapter is loaded."""
        return Arena()

    @cached_property
    def _stream(self) -> KernelStream:
        return KernelStream(ThreadPool(self.num_threads, SCRATCH_BYTES))

    @cached_property
    def _get_shared_buffer(self) -> Callable[[int], Tensor | None]:
        return lru_cache(create_shared_buffer)

    @property
    def _cache_format(self) -> PackedFormat:
        return UNQUANTIZED_FORMATS[self.dtype] if self.cache_dtype == "auto" else Int8KVCache()

    @property
    def _encoder_format(self) -> PackedFormat:
        """The arithmetic of text and vision encoders."""
        return Int16() if HAS_FAST_INT16 and (self.allows_int16 or self.dtype == torch.bfloat16) else PackedFormat()

    def pack_vector(self, vector: Tensor) -> Tensor:
        return self._arena.allocate(4 * vector.numel()).view(torch.float32).view(vector.shape).copy_(vector)

    def pack_linear(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None
    ) -> PackedMatrix:
        return pack_matrix(weight, bias, activation, select_format(weight), self._arena)

    def pack_encoder_linear(self, weight: Weight, bias: Tensor | None) -> PackedMatrix | StrassenMatrix:
        if isinstance(self._encoder_format, Int16) and isinstance(weight, Tensor):
            return pack_strassen_matrix(weight, bias, self._arena)
        return self.pack_linear(weight, bias)

    def add_lora_slots(self, layer: PackedMatrix, spec: LoRASpec) -> CpuLoRALinear:
        return CpuLoRALinear(layer, spec, self.dtype, self._lora_arena)

    def pack_rope(self, cos_sin_cache: Tensor) -> Tensor:
        return self.pack_vector(cos_sin_cache)

    def get_block_bytes(self, spec: AttentionSpec) -> int:
        return spec.num_kv_heads * get_page_bytes(self._cache_format, spec.head_size)

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> Tensor:
        memory = allocate_resident(num_blocks * self.get_block_bytes(spec), num_rows=spec.num_kv_heads)
        return memory.view(spec.num_kv_heads, num_blocks, -1)

    def get_state_bytes(self, spec: GatedDeltaNetSpec) -> int:
        return 4 * spec.num_key_heads * get_state_size(spec)

    def allocate_recurrent_states(self, spec: GatedDeltaNetSpec, num_slots: int) -> Tensor:
        return allocate_resident(num_slots * self.get_state_bytes(spec))

    # Recording

    def _allocate(self, width: int, max_rows: int = 0, row_count_field: int = NUM_TOKENS) -> CpuActivations:
        return self.forward_context.allocate_activations(width, max_rows, row_count_field)

    def _record(self, kernel: CompiledKernel, /, **arguments: Any) -> None:
        self.forward_context.record_kernel_call(kernel, **arguments)

    def embed(self, embedding: PackedMatrix, vocab_start_index: int) -> CpuActivations:
        out = self._allocate(embedding.input_size)
        self._record(
            compile_embedding(embedding.format),
            panels=embedding.panels,
            panel_bytes=embedding.panels.shape[1],
            vocab_start_index=vocab_start_index,
            vocab_shard_size=embedding.output_size,
            hidden_size=embedding.input_size,
            input_permutation=embedding.input_permutation,
            out=out.data,
            out_stride=out.stride,
        )
        return out

    def merge_image_embeddings(self, x: CpuActivations, embeddings: Tensor | None, accumulate: bool) -> CpuActivations:
        self._record(
            compile_merge_image_embeddings(),
            x=x.data,
            x_stride=x.stride,
            width=x.width,
            embeddings=embeddings,
            accumulate=accumulate,
        )
        return x

    def fused_add_layer_norm(
        self, x: CpuActivations, residual: CpuActivations | None, norm: LayerNormParams
    ) -> CpuActivations:
        out = self._allocate(x.width)
        self._record(
            compile_fused_add_layer_norm(),
            x=x.data,
            residual=residual.data if residual else None,
            stride=x.stride,
            hidden_size=x.width,
            weight=norm.weight,
            bias=norm.bias,
            eps=norm.eps,
            out=out.data,
        )
        return out

    def tanh_gelu(self, x: CpuActivations) -> CpuActivations:
        self._record(compile_gelu(True), x=x.data, stride=x.stride, width=x.width)
        return x

    def fused_add_rms_norm(
        self,
        x: CpuActivations,
        residual: CpuActivations | None,
        norm: RMSNormParams,
        input_norm: RMSNormParams | None = None,
        scale: float = 1.0,
    ) -> tuple[CpuActivations, CpuActivations]:
        out = self._allocate(x.width)
        self._record(
            compile_fused_add_rms_norm(),
            x=x.data,
            residual=residual.data if residual else None,
            stride=x.stride,
            hidden_size=x.width,
            weight=norm.weight,
            eps=norm.eps,
            out=out.data,
            scale=scale,
            input_norm_weight=input_norm.weight if input_norm else None,
            input_norm_eps=input_norm.eps if input_norm else 0.0,
        )
        return out, residual or x

    def linear(self, x: CpuActivations, layer: PackedMatrix | StrassenMatrix | CpuLoRALinear) -> CpuActivations:
        if isinstance(layer, StrassenMatrix):
            return record_strassen_matmul(self.forward_context, x, layer)
        if isinstance(layer, CpuLoRALinear):
            return record_lora_linear(self.forward_context, x, layer, self.linear)
        return record_matmul(self.forward_context, x, layer, NUM_TOKENS)

    def compute_logits(self, hidden_states: CpuActivations, lm_head: PackedMatrix) -> CpuActivations:
        return record_matmul(self.forward_context, hidden_states, lm_head, NUM_LOGITS)

    def fused_moe(
        self,
        x: CpuActivations,
        router_logits: CpuActivations,
        experts: tuple[list[PackedMatrix], ...],
        routing: RoutingConfig,
        shared_output: CpuActivations | None,
    ) -> CpuActivations:
        return record_fused_moe(self.forward_context, x, router_logits, experts, routing, shared_output)

    def record_rope_and_cache(
        self,
        qkv: CpuActivations,
        spec: AttentionSpec,
        kv_cache: Tensor,
        cos_sin_cache: Tensor,
        norms: Sequence[RMSNormParams],
        queries: CpuActivations | None,  # the output; None if `spec` has no query heads
    ) -> dict[str, Any]:
        """Return the arguments that the attention kernel shares with this one."""
        _, num_blocks, page_bytes = kv_cache.shape
        layer_arguments = {
            "kv_cache": kv_cache,
            "num_blocks": num_blocks,
            "page_bytes": page_bytes,
            "num_kv_heads": spec.num_kv_heads,
            "num_queries_per_kv": spec.num_heads // spec.num_kv_heads,
            "head_size": spec.head_size,
            "cache_group": spec.cache_group,
            "queries": queries.data if queries else None,
            "query_stride": queries.width // spec.num_heads if queries else 0,
        }
        q_norm_weight, k_norm_weight, v_norm_weight = [norm.weight for norm in norms] + [None] * (3 - len(norms))
        self._record(
            compile_rope_and_cache(self._cache_format),
            **layer_arguments,
            qkv=qkv.data,
            qkv_stride=qkv.stride,
            cos_sin_cache=cos_sin_cache,
            mrope_section=np.array(spec.mrope_section, np.int64) if spec.mrope_section else None,
            query_scale=spec.scale,
            scaling_beta=spec.query_scaling.beta if spec.query_scaling else 0.0,
            scaling_interval=spec.query_scaling.interval if spec.query_scaling else 0,
            query_only=spec.query_only,
            eps=norms[0].eps if norms else 0.0,
            q_norm_weight=q_norm_weight,
            k_norm_weight=k_norm_weight,
            v_norm_weight=v_norm_weight,
        )
        return layer_arguments

    def attention(
        self,
        qkv: CpuActivations,
        spec: AttentionSpec,
        kv_cache: Tensor,
        cos_sin_cache: Tensor,
        norms: Sequence[RMSNormParams],
        sinks: Tensor | None,
    ) -> CpuActivations:
        head_size = spec.head_size
        # The RoPE kernel stores full vectors, so a head of any other size needs padding.
        query_stride = head_size if head_size % PANEL_WIDTH == 0 else round_up(head_size, LANES) + LANES
        queries = self._allocate(spec.num_heads * query_stride)
        out = self._allocate(spec.num_heads * head_size)
        layer_arguments = self.record_rope_and_cache(qkv, spec, kv_cache, cos_sin_cache, norms, queries)
        partial_states = self._allocate(spec.num_heads * (head_size + PANEL_WIDTH + LANES), MAX_PARTIAL_STATES)
        gates = qkv.data[:, qkv.width - out.width :] if spec.gated else None
        for pass_output in (None, out.data):  # the partial pass, then the final pass
            self._record(
                compile_paged_attention(self._cache_format),
                **layer_arguments,
                sliding_window=spec.sliding_window or NO_SLIDING_WINDOW,
                last_keys_field=LAST_VISIBLE_POSITIONS if spec.bidirectional else POSITIONS,
                num_threads=self.num_threads,
                partial_states=partial_states.data,
                out=pass_output,
                out_stride=out.stride,
                sinks=sinks,
                gates=gates,
                gates_stride=qkv.stride,
            )
        return out

    def gated_delta_rule(
        self,
        qkvz: CpuActivations,
        ba: CpuActivations,
        spec: GatedDeltaNetSpec,
        states: Tensor,
        weights: GatedDeltaNetWeights,
    ) -> CpuActivations:
        return record_gated_delta_rule(self.forward_context, qkvz, ba, spec, states, weights)

    def all_reduce(self, x: CpuActivations) -> CpuActivations:
        slot_size = self.forward_context.limits.max_num_tokens * x.stride
        shared_buffer = self._get_shared_buffer(slot_size)
        if shared_buffer is None:
            data = x.data

            def all_reduce_with_gloo(metadata: np.ndarray) -> None:
                dist.all_reduce(data[: metadata[NUM_TOKENS]])

            self.forward_context.record_python_call(all_reduce_with_gloo)
        else:
            self._record(
                compile_all_reduce(),
                x=x.data,
                stride=x.stride,
                shared_buffer=shared_buffer,
                slot_size=slot_size,
                rank=dist.get_rank(),
                world_size=dist.get_world_size(),
            )
        return x

    def call_torch(self, function: Callable[..., Tensor], *inputs: CpuActivations) -> CpuActivations:
        row_count_field = inputs[0].row_count_field
        input_views = [x.data[:, : x.width] for x in inputs]
        # The output buffer is allocated while recording, so find its width from dummy rows.
        num_dummy_rows = 2
        dummy_output = function(*(torch.zeros(num_dummy_rows, x.width) for x in inputs))
        check_torch_output(function, dummy_output, num_dummy_rows)
        out = self._allocate(dummy_output.shape[1], row_count_field=row_count_field)
        output_view = out.data[:, : out.width]

        @torch.no_grad()
        def run_function(metadata: np.ndarray) -> None:
            num_rows = int(metadata[row_count_field])
            output_view[:num_rows] = function(*(view[:num_rows] for view in input_views))

        self.forward_context.record_python_call(run_function)
        return out

    # Eager execution

    @cached_property
    def _eager_runner(self) -> EagerRunner:
        """`call_eager` replaces it with its executor's runner during a forward pass."""
        return EagerRunner(self, self._stream, STANDALONE_LIMITS)

    def run_op(self, op: Callable[..., CpuActivations], *inputs: Tensor) -> Tensor:
        return self._eager_runner.run_op(op, *inputs)

    def call_eager(
        self, function: Callable[[Tensor, Tensor], Tensor], width: int, is_capturable: bool = True
    ) -> CpuActivations:
        runner = EagerRunner(self, self._stream, self.forward_context.limits)
        out = self._allocate(width)
        output_view = out.data[:, :width]

        @torch.inference_mode()
        def run_function(metadata: np.ndarray) -> None:
            num_tokens = int(metadata[NUM_TOKENS])
            input_ids = torch.tensor(metadata[metadata[INPUT_IDS] :][:num_tokens])
            positions = torch.tensor(metadata[metadata[POSITIONS] :][:num_tokens])
            runner.step_metadata = metadata
            standalone_runner = self._eager_runner
            self._eager_runner = runner
            try:
                output_view[:num_tokens] = function(input_ids, positions)
            finally:
                self._eager_runner = standalone_runner

        self.forward_context.record_python_call(run_function)
        return out

    def run_dense_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return run_dense_attention(self._stream, SCRATCH_BYTES, self._encoder_format, q, k, v, scale)

    # Sampling

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        num_samples, vocab_size = logits.shape
        adjustments = metadata.logit_adjustments
        if adjustments is not None:
            logits_array = logits.numpy()
            values = logits_array[adjustments.sample_indices, adjustments.token_ids]
            with np.errstate(all="ignore"):
                penalized = np.where(values > 0, values / adjustments.penalties, values * adjustments.penalties)
                logits_array[adjustments.sample_indices, adjustments.token_ids] = penalized + adjustments.biases
        token_ids = np.empty(num_samples, np.int32)
        bitmask = (
            np.zeros((0, 0), np.int32)
            if metadata.grammar_bitmask is None
            else np.ascontiguousarray(metadata.grammar_bitmask)
        )
        arrays = {  # keeps any converted copies alive until the kernel is complete
            "temperature": np.ascontiguousarray(metadata.temperature, np.float32),
            "top_k": np.ascontiguousarray(metadata.top_k, np.int32),
            "top_p": np.ascontiguousarray(metadata.top_p, np.float32),
            "min_p": np.ascontiguousarray(metadata.min_p, np.float32),
            "gumbel_seeds": np.ascontiguousarray(metadata.gumbel_seeds, np.uint64),
            "bitmask_indices": np.ascontiguousarray(metadata.bitmask_indices, np.int32),
        }
        kernel_call = encode_call(
            compile_sampling(),
            logits=logits,
            logits_stride=logits.stride(0),
            vocab_size=vocab_size,
            column_ids=None,
            **arrays,
            grammar_bitmask=bitmask,
            bitmask_stride=bitmask.shape[1],
            token_ids=token_ids,
        )
        self._stream.launch(np.array([kernel_call]), np.array([num_samples]), single_threaded=num_samples == 1)
        self._stream.synchronize()
        return torch.from_numpy(token_ids)
