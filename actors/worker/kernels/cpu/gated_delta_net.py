"""Gated DeltaNet.

A state slot contains one state per key head: the recurrent state matrices of its value heads, as float32 panels with a
k-step per key dimension, followed by the convolution state. One thread updates a state token by token while it stays
in the core's cache. That needs fewer multiply-adds than the chunked algorithm, and its result does not depend on how a
prefill is chunked.
"""

from collections.abc import Callable

import numpy as np

from actors.worker.kernels.cpu.formats import PANEL_WIDTH, PackedFormat
from actors.worker.kernels.cpu.int_math import round_up
from actors.worker.kernels.cpu.jit import LANES, Float32Ptr, Float64Bits, Int64Ptr, inline, kernel_factory
from actors.worker.kernels.cpu.layernorm import apply_rms_norm, compute_dot_product
from actors.worker.kernels.cpu.metadata import (
    INPUT_SLOT,
    NUM_SEQS,
    NUM_STATE_COLUMNS,
    OUTPUT_SLOT,
    OUTPUT_TOKEN_COUNT,
    QUERY_START_LOC,
    SNAPSHOT_SLOT,
    SNAPSHOT_TOKEN_COUNT,
    STATE_INDICES,
    get_array,
)
from actors.worker.kernels.cpu.microkernel import multiply_panel
from actors.worker.kernels.cpu.simd import advance, bitcast_to_float64, broadcast, exp, fma, load, mul_sigmoid, store
from actors.worker.kernels.cpu.thread_pool import CHUNK_INDEX, claim_chunk
from actors.worker.kernels.specs import GatedDeltaNetSpec

_FLOAT32_FORMAT = PackedFormat()
_NUM_QK_HEADS = 2  # a key head's convolution processes its query and its key, and then its value heads


def get_state_size(spec: GatedDeltaNetSpec) -> int:
    """Return the number of float32 values in the state of one key head."""
    padded_key_size = round_up(spec.key_size, PANEL_WIDTH)
    num_value_channels = spec.num_value_heads // spec.num_key_heads * round_up(spec.value_size, PANEL_WIDTH)
    conv_state_size = (spec.conv_kernel_size - 1) * (_NUM_QK_HEADS * padded_key_size + num_value_channels)
    return num_value_channels * spec.key_size + conv_state_size


@inline
def _apply_causal_conv1d(
    x: Float32Ptr,
    size: int,
    weight: Float32Ptr,
    conv_dim: int,
    state_len: int,
    old_state: Float32Ptr,
    new_state: Float32Ptr,
    out: Float32Ptr,
) -> None:
    """Apply the convolution and SiLU to one head of one token. States are [num_vectors, state_len, LANES]."""
    for i in range(0, size, LANES):
        newer_input = load(x, i)
        acc = newer_input * load(weight, state_len * conv_dim + i)
        for tap in range(state_len - 1, -1, -1):
            older_input = load(old_state, i * state_len + tap * LANES)
            store(new_state, i * state_len + tap * LANES, newer_input)
            acc = fma(older_input, load(weight, tap * conv_dim + i), acc)
            newer_input = older_input
        store(out, i, mul_sigmoid(acc, acc))


@inline
def _apply_delta_rule(
    q: Float32Ptr,
    k: Float32Ptr,  # must equal `q + padded_key_size`, as the two are rows of one matmul
    padded_key_size: int,
    key_size: int,
    v: Float32Ptr,  # overwritten by the output, and followed by 2 * PANEL_WIDTH values of scratch
    padded_value_size: int,
    beta_logit: float,
    log_decay: float,
    old_state: Float32Ptr,
    new_state: Float32Ptr,
) -> None:
    """Update the recurrent state of one value head by one token."""
    q_scale = 1 / np.sqrt((compute_dot_product(q, q, key_size) + 1e-6) * key_size)
    k_scale = 1 / np.sqrt(compute_dot_product(k, k, key_size) + 1e-6)
    q_dot_k = compute_dot_product(q, k, key_size)
    q_products = advance(v, padded_value_size)  # q @ panel
    k_products = advance(q_products, PANEL_WIDTH)  # k @ panel
    decay = exp(broadcast(log_decay))
    scaled_beta = mul_sigmoid(broadcast(k_scale), broadcast(beta_logit))
    row_bytes = 4 * PANEL_WIDTH
    for column in range(0, padded_value_size, PANEL_WIDTH):
        old_panel = advance(old_state, column * key_size)
        new_panel = advance(new_state, column * key_size)
        next_panel = advance(old_panel, PANEL_WIDTH * key_size)
        multiply_panel(
            _FLOAT32_FORMAT,
            2,
            q,
            4 * padded_key_size,
            old_panel,
            key_size,
            q_products,
            row_bytes,
            next_panel,
            row_bytes,
        )
        low_delta = (load(v, column) - load(k_products, 0) * decay * k_scale) * scaled_beta
        high_delta = (load(v, column + LANES) - load(k_products, LANES) * decay * k_scale) * scaled_beta
        store(v, column, fma(low_delta, q_dot_k, load(q_products, 0) * decay) * q_scale)
        store(v, column + LANES, fma(high_delta, q_dot_k, load(q_products, LANES) * decay) * q_scale)
        for i in range(key_size):
            key = broadcast(k[i])
            offset = i * PANEL_WIDTH
            store(new_panel, offset, fma(low_delta, key, load(old_panel, offset) * decay))
            store(new_panel, offset + LANES, fma(high_delta, key, load(old_panel, offset + LANES) * decay))


@kernel_factory
def compile_gated_delta_rule() -> Callable:
    def gated_delta_rule_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        qkvz: Float32Ptr,  # [num_tokens, qkvz_stride]
        qkvz_stride: int,
        ba: Float32Ptr,  # [num_tokens, ba_stride]
        ba_stride: int,
        out: Float32Ptr,  # [num_tokens, out_stride]
        out_stride: int,  # 0 for a replay, which has no output and stops after OUTPUT_TOKEN_COUNT tokens
        num_key_heads: int,
        num_value_heads: int,
        key_size: int,
        value_size: int,
        conv_kernel_size: int,
        states: Float32Ptr,  # [num_slots, num_key_heads, state_size]
        state_size: int,
        conv_weight: Float32Ptr,  # [conv_kernel_size, conv_dim]
        decay_rates: Float32Ptr,  # [num_value_heads]
        dt_bias: Float32Ptr,  # [num_value_heads]
        norm_weight: Float32Ptr,  # [value_size]
        eps: Float64Bits,
    ) -> int:
        """A chunk is one key head of one sequence.

        The first OUTPUT_TOKEN_COUNT tokens update the state in OUTPUT_SLOT, and later tokens a copy in `scratch`.
        """
        num_values_per_key = num_value_heads // num_key_heads
        conv_state_len = conv_kernel_size - 1
        first_value_channel = _NUM_QK_HEADS * num_key_heads * key_size
        conv_dim = first_value_channel + num_value_heads * value_size
        padded_key_size = round_up(key_size, PANEL_WIDTH)
        padded_value_size = round_up(value_size, PANEL_WIDTH)
        q = advance(scratch, state_size)
        k = advance(scratch, state_size + padded_key_size)
        v = advance(scratch, state_size + 2 * padded_key_size)
        while claim_chunk(worker, num_key_heads * metadata[NUM_SEQS]):
            key_head, seq_index = divmod(worker[CHUNK_INDEX], metadata[NUM_SEQS])
            query_start_loc = get_array(metadata, QUERY_START_LOC)
            state_indices = advance(get_array(metadata, STATE_INDICES), NUM_STATE_COLUMNS * seq_index)
            if state_indices[INPUT_SLOT] >= 0:
                old_state = advance(states, (state_indices[INPUT_SLOT] * num_key_heads + key_head) * state_size)
            else:
                old_state = scratch
                for i in range(0, state_size, LANES):
                    store(scratch, i, 0.0)

            query_end = query_start_loc[seq_index + 1]
            if out_stride == 0:
                query_end = query_start_loc[seq_index] + state_indices[OUTPUT_TOKEN_COUNT]
            for token in range(query_start_loc[seq_index], query_end):
                token_count = token + 1 - query_start_loc[seq_index]
                row = advance(qkvz, token * qkvz_stride)
                conv_offset = num_values_per_key * padded_value_size * key_size
                new_state = scratch
                if state_indices[OUTPUT_SLOT] >= 0 and token_count <= state_indices[OUTPUT_TOKEN_COUNT]:
                    new_state = advance(states, (state_indices[OUTPUT_SLOT] * num_key_heads + key_head) * state_size)
                for head_index in range(_NUM_QK_HEADS + num_values_per_key):
                    value_index = head_index - _NUM_QK_HEADS
                    value_head = key_head * num_values_per_key + value_index
                    is_query_or_key = head_index < _NUM_QK_HEADS
                    if is_query_or_key:
                        channel = (head_index * num_key_heads + key_head) * key_size
                        head_size = key_size
                        conv_out = advance(q, head_index * padded_key_size)
                    else:
                        channel = first_value_channel + value_head * value_size
                        head_size = value_size
                        conv_out = v
                    _apply_causal_conv1d(
                        x=advance(row, channel),
                        size=head_size,
                        weight=advance(conv_weight, channel),
                        conv_dim=conv_dim,
                        state_len=conv_state_len,
                        old_state=advance(old_state, conv_offset),
                        new_state=advance(new_state, conv_offset),
                        out=conv_out,
                    )
                    conv_offset += conv_state_len * (padded_key_size if is_query_or_key else padded_value_size)
                    if is_query_or_key:
                        continue

                    beta_logit = ba[token * ba_stride + value_head]
                    dt = ba[token * ba_stride + num_value_heads + value_head] + dt_bias[value_head]
                    softplus = max(dt, 0) + np.log1p(np.exp(-abs(dt)))
                    matrix_offset = value_index * padded_value_size * key_size
                    _apply_delta_rule(
                        q=q,
                        k=k,
                        padded_key_size=padded_key_size,
                        key_size=key_size,
                        v=v,
                        padded_value_size=padded_value_size,
                        beta_logit=beta_logit,
                        log_decay=decay_rates[value_head] * softplus,
                        old_state=advance(old_state, matrix_offset),
                        new_state=advance(new_state, matrix_offset),
                    )
                    if out_stride == 0:
                        continue
                    apply_rms_norm(v, value_size, norm_weight, bitcast_to_float64(eps), v)
                    for i in range(0, value_size, LANES):
                        z = load(row, conv_dim + value_head * value_size + i)
                        store(v, i, load(v, i) * mul_sigmoid(z, z))
                    for i in range(value_size):
                        out[token * out_stride + value_head * value_size + i] = v[i]
                if state_indices[SNAPSHOT_SLOT] >= 0 and token_count == state_indices[SNAPSHOT_TOKEN_COUNT]:
                    snapshot = advance(states, (state_indices[SNAPSHOT_SLOT] * num_key_heads + key_head) * state_size)
                    for i in range(0, state_size, LANES):
                        store(snapshot, i, load(new_state, i))
                old_state = new_state
        return num_key_heads * metadata[NUM_SEQS]

    return gated_delta_rule_kernel


@kernel_factory
def compile_record_drafts() -> Callable:
    def record_drafts_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        x: Float32Ptr,  # [num_tokens, stride]
        stride: int,
        records: Float32Ptr,  # [max_num_records, stride]
        max_num_records: int,
    ) -> int:
        """Copy the rows of the tokens that the saved states exclude, which are the draft tokens. It has one chunk."""
        while claim_chunk(worker, 1):
            query_start_loc = get_array(metadata, QUERY_START_LOC)
            num_records = 0
            for seq_index in range(metadata[NUM_SEQS]):
                state_indices = advance(get_array(metadata, STATE_INDICES), NUM_STATE_COLUMNS * seq_index)
                first_draft = query_start_loc[seq_index] + state_indices[OUTPUT_TOKEN_COUNT]
                num_drafts = min(query_start_loc[seq_index + 1] - first_draft, max_num_records - num_records)
                for i in range(0, num_drafts * stride, LANES):
                    store(records, num_records * stride + i, load(x, first_draft * stride + i))
                num_records += num_drafts
        return 1

    return record_drafts_kernel
