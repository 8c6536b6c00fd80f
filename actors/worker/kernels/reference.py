"""Every op in plain torch: the definition that the optimized backends are tested against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from actors.protocol.runner import NO_LORA_SLOT, ForwardBatch, SamplingMetadata, StateIndices
from actors.worker.kernels.acceptance import get_draft_token_indices
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits, Model, ModelExecutor
from actors.worker.kernels.gumbel import compute_gumbel_noise
from actors.worker.kernels.lora import LoRALinear, LoRASpec, get_token_slots
from actors.worker.kernels.specs import (
    ROUTING_SUM_EPS,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionSpec,
    GatedDeltaNetSpec,
    GatedDeltaNetWeights,
    LayerNormParams,
    RMSNormParams,
    RoutingConfig,
)
from actors.worker.quantization.quantized_weight import FP8_MAX, INT8_MAX, Weight, dequantize, select_rows

FLOAT32_MAX = torch.finfo(torch.float32).max
DELTA_RULE_CHUNK_SIZE = 64


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None
    activation: Activation | None


class ReferenceLoRALinear(LoRALinear):
    def __init__(self, base: Linear, spec: LoRASpec) -> None:
        super().__init__(base, spec)
        self._matrices: dict[int, tuple[Tensor, Tensor]] = {}

    def write_slot(self, slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        self._matrices[slot] = (lora_a, lora_b)

    def compute_delta(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        delta = torch.zeros(len(x), self.spec.output_size)
        token_slots = get_token_slots(batch)
        for slot in set(token_slots.tolist()) - {NO_LORA_SLOT}:
            lora_a, lora_b = self._matrices[slot]
            rows = torch.from_numpy(token_slots == slot)
            outputs_by_group = x.cpu()[rows] @ lora_a.mT @ lora_b.T  # [num_groups, num_rows, output_size]
            delta[rows] = outputs_by_group[self.spec.output_groups, :, torch.arange(self.spec.output_size)].T
        return delta.to(x.device)


@dataclass(frozen=True)
class ReferenceForwardContext:
    batch: ForwardBatch
    logits_indices: np.ndarray
    replay_calls: list[Callable[[], Tensor]] = field(default_factory=list)  # each recurrent layer, on the draft tokens

    @property
    def query_slices(self) -> list[slice]:
        """The rows of each sequence."""
        return [slice(start, end) for start, end in pairwise(self.batch.query_start_loc.tolist())]


class ReferenceBackend(KernelBackend[ReferenceForwardContext]):
    """Computes in float32, regardless of the storage dtype of the weights and the KV cache."""

    block_size = 16
    draft_ops_class = "actors.worker.kernels.reference_draft_ops:ReferenceDraftOps"
    default_max_num_batched_tokens = 512
    memory_bound_token_count = 8
    supports_strided_caches = True
    quantizes_embeddings = True

    def create_executor(self, model: Model, limits: BatchLimits) -> ModelExecutor:
        return ReferenceExecutor(self, model, limits)

    def pack_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation | None = None) -> Linear:
        return Linear(weight, bias, activation)

    def add_lora_slots(self, layer: Linear, spec: LoRASpec) -> ReferenceLoRALinear:
        return ReferenceLoRALinear(layer, spec)

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> Tensor:
        dtype = self.dtype if self.cache_dtype == "auto" else torch.float32
        shape = (num_blocks, self.block_size, 2, spec.num_kv_heads, spec.head_size)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def get_block_bytes(self, spec: AttentionSpec) -> int:
        return self.allocate_kv_cache(spec, num_blocks=1).nbytes

    def embed(self, embedding: Linear, vocab_start_index: int) -> Tensor:
        local_ids = self._to_tensor(self.forward_context.batch.input_ids) - vocab_start_index
        clamped_ids = local_ids.clamp(0, embedding.weight.shape[0] - 1)
        rows = dequantize(select_rows(embedding.weight, clamped_ids))
        return rows.masked_fill((local_ids != clamped_ids)[:, None], 0)

    def merge_image_embeddings(self, x: Tensor, embeddings: Tensor | None, accumulate: bool) -> Tensor:
        indices = self.forward_context.batch.image_embedding_indices
        if indices is None:
            return x
        is_image = self._to_tensor(indices >= 0)
        if not accumulate:
            x[is_image] = 0
        if embeddings is not None:
            x[is_image] += embeddings[self._to_tensor(indices)[is_image]]
        return x

    def fused_add_rms_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm: RMSNormParams,
        input_norm: RMSNormParams | None = None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        if input_norm is not None:
            x = _apply_rms_norm(x, input_norm)
        if residual is not None:
            x = x + residual
        new_residual = x * scale
        return _apply_rms_norm(new_residual, norm), new_residual

    def fused_add_layer_norm(self, x: Tensor, residual: Tensor | None, norm: LayerNormParams) -> Tensor:
        return F.layer_norm(x if residual is None else x + residual, x.shape[1:], norm.weight, norm.bias, norm.eps)

    def linear(self, x: Tensor, layer: Linear | ReferenceLoRALinear) -> Tensor:
        base = layer.base if isinstance(layer, LoRALinear) else layer
        bias = None if base.bias is None else base.bias.float()
        output = F.linear(x, dequantize(base.weight), bias)
        if isinstance(layer, LoRALinear) and self.forward_context.batch.lora_slots is not None:
            output += layer.compute_delta(x, self.forward_context.batch)
        if base.activation is None:
            return output
        gate, up = output.chunk(2, dim=1)
        return apply_gated_activation(gate, up, base.activation)

    def attention(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        kv_cache: Tensor,
        cos_sin_cache: Tensor,
        norms: Sequence[RMSNormParams],
        sinks: Tensor | None,
    ) -> Tensor:
        batch = self.forward_context.batch
        query_slices = self.forward_context.query_slices
        num_gate_heads = spec.num_heads if spec.gated else 0
        head_counts = [spec.num_heads, spec.num_projected_kv_heads, spec.num_projected_kv_heads, num_gate_heads]
        projections = list(qkv.unflatten(1, (-1, spec.head_size)).split(head_counts, dim=1))
        for index, norm in enumerate(norms):
            projections[index] = _apply_rms_norm(projections[index], norm)
        q, k, v, gates = projections
        cos_sin = cos_sin_cache.gather(0, self._to_tensor(_get_rope_positions(batch, spec)))[:, None]
        q = _apply_rotary_emb(q, cos_sin)
        if spec.query_scaling:
            num_intervals = self._to_tensor(batch.positions // spec.query_scaling.interval)
            q = q * (1 + spec.query_scaling.beta * num_intervals.log1p())[:, None, None]
        visible_slots = [self._get_visible_slots(batch, index, spec) for index in range(len(query_slices))]
        if not spec.query_only:
            k = _apply_rotary_emb(k, cos_sin)
            new_kv = self._fake_quantize_kv(torch.stack([k, v], dim=1)).to(kv_cache.dtype)
            # Write every sequence before reading any: one may attend to a shared block that another fills.
            for rows, (block_ids, offsets) in zip(query_slices, visible_slots, strict=True):
                query_len = rows.stop - rows.start
                kv_cache[block_ids[-query_len:], offsets[-query_len:]] = new_kv[rows]
        lookaheads = torch.zeros(len(q), dtype=torch.int32, device=self.device)
        if spec.bidirectional and batch.last_visible_positions is not None:
            lookaheads = self._to_tensor(batch.last_visible_positions - batch.positions)
        outputs = [
            _compute_attention(q[rows], kv_cache[slots].transpose(0, 1).float(), spec, sinks, lookaheads[rows])
            for rows, slots in zip(query_slices, visible_slots, strict=True)
        ]
        output = torch.cat(outputs)
        if spec.gated:
            output = output * gates.sigmoid()
        return output.flatten(1)

    def gated_delta_rule(
        self,
        qkvz: Tensor,
        ba: Tensor,
        spec: GatedDeltaNetSpec,
        states: tuple[Tensor, Tensor],
        weights: GatedDeltaNetWeights,
    ) -> Tensor:
        context = self.forward_context
        assert context.batch.state_indices is not None
        if context.batch.draft_counts is not None:
            draft_rows = self._to_tensor(get_draft_token_indices(context.batch))
            replay_call = partial(self.gated_delta_rule, qkvz[draft_rows], ba[draft_rows], spec, states, weights)
            context.replay_calls.append(replay_call)
        conv_states, recurrent_states = states
        b, a = ba.chunk(2, dim=1)
        beta = b.sigmoid()
        log_decay = weights.decay_rates * F.softplus(a + weights.dt_bias)
        outputs = []
        for rows, index_row in zip(context.query_slices, context.batch.state_indices.tolist(), strict=True):
            indices = StateIndices(*index_row)
            if indices.input_slot >= 0:
                conv_state = conv_states[indices.input_slot].clone()
                state = recurrent_states[indices.input_slot].clone()
            else:
                conv_state = torch.zeros_like(conv_states[0])
                state = torch.zeros_like(recurrent_states[0])
            segment_start = rows.start
            segments = (
                (indices.snapshot_slot, rows.start + indices.snapshot_token_count),
                (indices.output_slot, rows.start + indices.output_token_count),
                (-1, rows.stop),
            )
            for slot, segment_end in segments:
                for start, end in pairwise([*range(segment_start, segment_end, DELTA_RULE_CHUNK_SIZE), segment_end]):
                    conv_input = torch.cat([conv_state, qkvz[start:end, : spec.conv_dim]])
                    qkv = F.silu((conv_input.unfold(0, spec.conv_kernel_size, 1) * weights.conv_weight.T).sum(2))
                    conv_state = conv_input[end - start :]
                    output, state = _compute_delta_rule_chunk(
                        qkv, beta[start:end].T, log_decay[start:end].T, state, spec
                    )
                    outputs.append(output)
                if slot >= 0:
                    conv_states[slot] = conv_state
                    recurrent_states[slot] = state
                segment_start = segment_end
        return _apply_rms_norm(torch.cat(outputs), weights.norm).flatten(1) * F.silu(qkvz[:, spec.conv_dim :])

    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: tuple[list[Linear], ...],
        routing: RoutingConfig,
        shared_output: Tensor | None,
    ) -> Tensor:
        gate_up_projs, down_projs = experts
        num_experts = len(gate_up_projs)
        output = torch.zeros_like(x) if shared_output is None else shared_output.clone()
        if router_logits.shape[1] > num_experts:
            output *= router_logits[:, num_experts:].sigmoid()
        topk_ids, topk_weights = _route_tokens(router_logits[:, :num_experts], routing)
        for expert_id in topk_ids.unique().tolist():
            rows, topk_indices = torch.where(topk_ids == expert_id)
            expert_output = self.linear(self.linear(x[rows], gate_up_projs[expert_id]), down_projs[expert_id])
            output[rows] += expert_output * topk_weights[rows, topk_indices, None]
        return output

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def compute_logits(self, hidden_states: Tensor, lm_head: Linear) -> Tensor:
        return self.linear(hidden_states[self._to_tensor(self.forward_context.logits_indices)], lm_head)

    def call_eager(
        self, function: Callable[[Tensor, Tensor], Tensor], width: int, is_capturable: bool = True
    ) -> Tensor:
        batch = self.forward_context.batch
        return function(self._to_tensor(batch.input_ids).long(), self._to_tensor(batch.positions).long())

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        if metadata.logit_adjustments:
            indices = (
                self._to_tensor(metadata.logit_adjustments.sample_indices),
                self._to_tensor(metadata.logit_adjustments.token_ids),
            )
            penalties = self._to_tensor(metadata.logit_adjustments.penalties)
            original = logits[indices]
            penalized = torch.where(original > 0, original / penalties, original * penalties)
            logits[indices] = penalized + self._to_tensor(metadata.logit_adjustments.biases)
        token_ids = [_sample_row(row, metadata, index) for index, row in enumerate(logits.cpu())]
        return torch.tensor(token_ids, dtype=torch.int32, device=self.device)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def _get_visible_slots(self, batch: ForwardBatch, seq_index: int, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
        """Return the block id and offset of each position that any query token of sequence `seq_index` attends to."""
        first_position = 0
        if spec.sliding_window:
            first_position = max(0, batch.positions[batch.query_start_loc[seq_index]] + 1 - spec.sliding_window)
        block_indices, offsets = np.divmod(np.arange(first_position, batch.seq_lens[seq_index]), self.block_size)
        block_ids = batch.block_tables[spec.cache_group, seq_index, block_indices]
        return self._to_tensor(block_ids), self._to_tensor(offsets)

    def _fake_quantize_kv(self, kv: Tensor) -> Tensor:
        """Round `kv` to `cache_dtype` with one scale per token and head, and convert it back to float32."""
        if self.cache_dtype == "auto":
            return kv
        absmax = kv.abs().amax(-1, keepdim=True).clamp_min(1e-20)
        if self.cache_dtype == "int8":
            scale = absmax / INT8_MAX
            return (kv / scale).round() * scale
        scale = absmax / FP8_MAX
        return (kv / scale).to(torch.float8_e4m3fn).float() * scale


class ReferenceExecutor(ModelExecutor):
    """Runs the model eagerly at every step."""

    def __init__(self, backend: ReferenceBackend, model: Model, limits: BatchLimits) -> None:
        super().__init__(model, limits)
        self._backend = backend

    def launch_forward(self, batch: ForwardBatch) -> None:
        self._batch = batch
        self._context = ReferenceForwardContext(batch, batch.logits_indices)
        with self._backend.set_forward_context(self._context):
            self._hidden_states = self.model.forward()
            self._logits = self.model.compute_logits(self._hidden_states)

    def get_logits(self) -> Tensor:
        return self._logits

    def compute_logits_at(self, token_indices: np.ndarray) -> Tensor:
        with self._backend.set_forward_context(ReferenceForwardContext(self._batch, token_indices)):
            return self.model.compute_logits(self._hidden_states)

    def gather_hidden_states(self, token_indices: np.ndarray) -> Tensor:
        return self._hidden_states[torch.tensor(token_indices)]

    def replay_drafts(self, replay_batch: ForwardBatch) -> None:
        with self._backend.set_forward_context(ReferenceForwardContext(replay_batch, replay_batch.logits_indices)):
            for replay_call in self._context.replay_calls:
                replay_call()


def apply_gated_activation(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return F.silu(gate) * up
    if activation == "gelu":
        return F.gelu(gate, approximate="tanh") * up
    gate = gate.clamp_max(SWIGLU_LIMIT)
    return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


def _route_tokens(logits: Tensor, routing: RoutingConfig) -> tuple[Tensor, Tensor]:
    """Return the ids and the weights of each token's experts."""
    if routing.has_precomputed_weights:
        topk_ids = logits.abs().argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
        return topk_ids, logits.gather(1, topk_ids)
    if routing.correction_bias is None:
        weights = logits.softmax(1)
        scores = logits
    else:
        weights = logits.sigmoid()
        scores = weights + routing.correction_bias
    if routing.top_k_groups < routing.num_groups:
        groups = scores.unflatten(1, (routing.num_groups, -1))
        group_ranks = groups.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        scores = groups.masked_fill(group_ranks[..., None] >= routing.top_k_groups, -torch.inf).flatten(1)
    topk_ids = scores.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    topk_weights = weights.gather(1, topk_ids)
    if routing.renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True) + ROUTING_SUM_EPS
    if routing.expert_scales is not None:
        topk_weights *= routing.expert_scales[topk_ids]
    return topk_ids, topk_weights


def _apply_rms_norm(x: Tensor, norm: RMSNormParams) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight.float(), norm.eps)


def _get_rope_positions(batch: ForwardBatch, spec: AttentionSpec) -> np.ndarray:
    """Return int64 [num_tokens, head_size]: the position for each column of the cos/sin cache."""
    positions = batch.positions[:, None] + np.zeros(spec.head_size, np.int64)
    if spec.mrope_section is None or batch.mrope_offsets is None:
        return positions
    frequency_indices = np.arange(spec.head_size) % (spec.head_size // 2)
    axes = frequency_indices % 3
    axes[frequency_indices >= 3 * np.array(spec.mrope_section)[axes]] = 0
    return positions + batch.mrope_offsets[:, axes]


def _apply_rotary_emb(x: Tensor, cos_sin: Tensor) -> Tensor:
    x1, x2 = x.chunk(2, dim=-1)
    cos, sin = cos_sin.chunk(2, dim=-1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1)


def _compute_attention(q: Tensor, kv: Tensor, spec: AttentionSpec, sinks: Tensor | None, lookaheads: Tensor) -> Tensor:
    """Compute attention for one sequence, whose queries are the last `len(q)` positions of `kv`.

    Each query attends to the earlier positions, its own, and the next `lookaheads` positions.
    """
    positions = torch.arange(kv.shape[1], device=q.device)
    distance = positions[-len(q) :, None] - positions
    is_visible = (distance >= -lookaheads[:, None]) & (distance < (spec.sliding_window or len(positions)))
    k, v = kv.repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=2)
    scores = (torch.einsum("qhd,khd->hqk", q, k) * spec.scale).masked_fill(~is_visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(v)], v)


def _compute_delta_rule_chunk(
    qkv: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor, spec: GatedDeltaNetSpec
) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs and the recurrent state after it.

    Each token's state update depends linearly on the earlier updates, so all updates solve one triangular system.
    """
    qk_size = 2 * spec.num_key_heads * spec.key_size
    qk = qkv[:, :qk_size].unflatten(1, (2, -1, spec.key_size)).permute(1, 2, 0, 3)
    qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(spec.num_value_heads // spec.num_key_heads, dim=1)  # [heads, tokens, key_size]
    v = qkv[:, qk_size:].unflatten(1, (-1, spec.value_size)).transpose(0, 1)
    beta = beta[..., None]
    cumulative_log_decay = log_decay.double().cumsum(1)[..., None]
    cumulative_decay = cumulative_log_decay.exp().float()
    decay_mask = (cumulative_log_decay - cumulative_log_decay.mT).exp().tril().float()
    errors = beta * (v - cumulative_decay * (k @ state))
    updates = torch.linalg.solve_triangular(beta * decay_mask * (k @ k.mT), errors, upper=False, unitriangular=True)
    output = (cumulative_decay * (q @ state) + (decay_mask * (q @ k.mT)) @ updates) * spec.key_size**-0.5
    new_state = cumulative_decay[:, -1:] * state + (decay_mask[:, -1:] * k.mT) @ updates
    return output.transpose(0, 1), new_state


def _sample_row(logits: Tensor, metadata: SamplingMetadata, index: int) -> int:
    """Sample row `index`. Equal logits are kept or dropped together, NaN counts as -inf, and all -inf gives token 0."""
    token_ids = torch.arange(len(logits))
    logits = logits.nan_to_num(nan=-torch.inf, posinf=FLOAT32_MAX, neginf=-torch.inf)
    if metadata.grammar_bitmask is not None and metadata.bitmask_indices[index] >= 0:
        bitmask = torch.tensor(metadata.grammar_bitmask[metadata.bitmask_indices[index]])
        allowed_bits = (bitmask[token_ids // 32] >> (token_ids % 32)) & 1
        logits[allowed_bits == 0] = -torch.inf
    if metadata.temperature[index] == 0 or logits.max() == -torch.inf:
        return int(logits.argmax())
    scaled = (logits - logits.max()) / float(metadata.temperature[index])
    scaled[scaled.exp() < float(metadata.min_p[index])] = -torch.inf
    if metadata.top_k[index]:
        scaled[scaled < scaled.topk(int(metadata.top_k[index])).values[-1]] = -torch.inf
    if metadata.top_p[index] < 1:
        sorted_logits = scaled.sort(descending=True).values
        cumulative_mass = sorted_logits.double().exp().cumsum(0)
        last_index = torch.searchsorted(cumulative_mass, cumulative_mass[-1] * float(metadata.top_p[index]))
        scaled[scaled < sorted_logits[last_index]] = -torch.inf
    return int((scaled + compute_gumbel_noise(int(metadata.gumbel_seeds[index]), token_ids)).argmax())
