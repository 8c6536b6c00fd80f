"""The draft ops of the CUDA backend. Each pass is one CUDA graph, its head and sampling included."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from actors.protocol.runner import ForwardBatch
from actors.worker.kernels.cuda import sampling
from actors.worker.kernels.cuda.activations import CudaActivations, get_ungated_sums, materialize
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.cuda.executor import CudaExecutor
from actors.worker.kernels.cuda.graphs import GraphPool
from actors.worker.kernels.cuda.kv_cache import KVCache, apply_rope_and_cache, make_attention_constants
from actors.worker.kernels.cuda.linear import linear
from actors.worker.kernels.cuda.metadata import BatchShape
from actors.worker.kernels.cuda.sampler import MAX_GRAPH_TOP_K
from actors.worker.kernels.cuda.weights import PackedLinear
from actors.worker.kernels.draft_ops import DraftOps, DraftSamplingParams, PassModel
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.specs import AttentionSpec, RMSNormParams


class CudaPassExecutor(CudaExecutor):
    """Runs a `PassModel`, which has no hidden states, logits or sampler to capture."""

    def _run_model(self) -> Tensor:
        with self._backend.set_forward_context(self._context):
            self.model.forward()
        return torch.empty(0, 0, device=self._backend.device)

    def _run_lm_head(self, token_indices: Tensor, buffer: Tensor | None = None) -> Tensor:
        return self._hidden_states

    def _run_sampler(self) -> None:
        pass

    def _capture_graphs(self) -> None:
        self._hidden_buffer = self._hidden_states
        self._logits_buffer = self._hidden_states
        self._capture_variants(GraphPool())

    def _capture_variants(self, pool: GraphPool) -> None:
        for shape in reversed(self.list_graph_shapes()):
            self._set_dummy_metadata(shape)
            self.forward_graphs[shape] = pool.capture_graph(self._run_model)


class CudaSamplingPassExecutor(CudaPassExecutor):
    """Has graphs with and without top-k, so that only the steps which need it search for the largest logits."""

    def __init__(self, ops: "CudaDraftOps", model: PassModel, limits: BatchLimits) -> None:
        super().__init__(ops.backend, ops.backend.get_attention_policy(), model, limits)
        self._ops = ops
        self._graphs_by_top_k: dict[bool, dict[BatchShape, torch.cuda.CUDAGraph]] = {False: {}, True: {}}

    def _launch_model(self, batch: ForwardBatch, shape: BatchShape | None) -> None:
        self.forward_graphs = self._graphs_by_top_k[self._ops.needs_top_k]
        super()._launch_model(batch, shape)

    def _capture_variants(self, pool: GraphPool) -> None:
        for needs_top_k in (True, False):
            self._ops.needs_top_k = needs_top_k
            self._set_dummy_metadata(self.list_graph_shapes()[-1])
            self._run_model()  # loads the variant's kernels
            self.forward_graphs = self._graphs_by_top_k[needs_top_k]
            super()._capture_variants(pool)


class CudaDraftOps(DraftOps):
    backend: CudaBackend

    def create_executor(
        self, run_pass: Callable[[], None], limits: BatchLimits, samples_tokens: bool = False
    ) -> CudaPassExecutor:
        if samples_tokens:
            return CudaSamplingPassExecutor(self, PassModel(run_pass), limits)
        return CudaPassExecutor(self.backend, self.backend.get_attention_policy(), PassModel(run_pass), limits)

    def load_rows(self, buffer: Tensor) -> CudaActivations:
        num_rows = len(self.backend.forward_context.metadata.input_ids)
        return CudaActivations.from_tensor(buffer[:num_rows].contiguous())

    def store_rows(self, x: CudaActivations, buffer: Tensor) -> None:
        buffer[: x.num_rows] = materialize(self.backend.properties, x)

    def write_kv_cache(
        self,
        kv: CudaActivations,
        spec: AttentionSpec,
        kv_cache: KVCache,
        cos_sin_cache: Tensor,
        norms: Sequence[RMSNormParams],
    ) -> None:
        properties = self.backend.properties
        metadata = self.backend.forward_context.metadata
        layer = make_attention_constants(replace(spec, num_heads=0), kv_cache, metadata.num_cache_groups)
        unused_queries = cos_sin_cache.new_empty(kv.num_rows, 1, dtype=kv.dtype)
        sums = get_ungated_sums(properties, kv)
        apply_rope_and_cache(properties, metadata, sums, unused_queries, kv_cache, layer, cos_sin_cache, norms)

    def compute_logits(self, hidden_states: CudaActivations, head: PackedLinear) -> CudaActivations:
        return linear(self.backend.properties, self.backend.autotuner, hidden_states, head, torch.float32)

    def run_torch(self, function: Callable[..., None], *inputs: CudaActivations) -> None:
        function(*(materialize(self.backend.properties, x) for x in inputs))

    def _sample_token_ids(self, logits: Tensor, params: DraftSamplingParams) -> Tensor:
        packed_params = torch.zeros(len(logits), sampling.NUM_PARAMS.value, dtype=torch.int32, device=logits.device)
        packed_params[:, sampling.BITMASK_INDEX.value].fill_(-1)
        max_top_k = min(MAX_GRAPH_TOP_K, logits.shape[1]) if self.needs_top_k else 0
        if max_top_k:  # a larger top_k is ignored, which can only lower the acceptance rate
            packed_params[:, sampling.TOP_K.value] = params.top_k.masked_fill(params.top_k > max_top_k, 0)
        float_params = packed_params.view(torch.float32)
        float_params[:, sampling.TEMPERATURE.value] = params.temperature
        float_params[:, sampling.TOP_P.value] = params.top_p
        float_params[:, sampling.MIN_P.value] = params.min_p
        seed_halves = params.gumbel_seeds[:, None].view(torch.int32)
        packed_params[:, sampling.SEED_LOW.value : sampling.SEED_HIGH.value + 1] = seed_halves
        # Zeros, because a head may use the ids as indices while kernels are only compiled and not launched.
        token_ids = packed_params.new_zeros(len(logits))
        sampling.sample_tokens(logits.contiguous(), packed_params, packed_params, max_top_k, token_ids)
        return token_ids
