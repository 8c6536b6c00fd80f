"""Gated DeltaNet. Decodes run one token at a time, and prefills run in chunks on the tensor cores.

A head's recurrent state is stored as [value_size, key_size], so that each program's part of it is contiguous.
"""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.layernorm import apply_rms_norm
from actors.worker.kernels.cuda.metadata import (
    MAX_DECODE_QUERY_LEN,
    NUM_SEGMENT_FIELDS,
    NUM_SEGMENTS,
    NUM_SEQ_FIELDS,
    NUM_TOKEN_FIELDS,
    SEQ_QUERY_LEN,
    SEQ_SEGMENT_END,
    SEQ_SEGMENT_SLOT,
    SEQ_SOURCE_SLOT,
    SEQ_START_ROW,
    TOKEN_QUERY_OFFSET,
    TOKEN_RECORD_END,
    TOKEN_SOURCE_SLOT,
    AttentionMetadata,
)
from actors.worker.kernels.cuda.triton_utils import next_power_of_2, pdl_wait
from actors.worker.kernels.specs import GatedDeltaNetSpec, GatedDeltaNetWeights

LOG2_CHUNK_SIZE = tl.constexpr(5)
BLOCK_HEADS = tl.constexpr(16)  # heads per program in the convolution and the norm


class DraftRecords(NamedTuple):
    """One layer's inputs at the draft tokens of a batch, from which `recurrent_replay.py` updates its states."""

    conv_inputs: Tensor  # [max_num_recorded_drafts, conv_dim]
    conv_outputs: Tensor  # [max_num_recorded_drafts, conv_dim]
    ba: Tensor  # [max_num_recorded_drafts, 2 * num_value_heads]


@triton.jit
def _load_conv_input(
    query_ptr,  # [query_len, QKVZ_STRIDE]: the sequence's rows of qkvz
    conv_states_ptr,  # [num_slots, CONV_KERNEL_SIZE - 1, CONV_DIM]
    source_slot,
    query_offset,
    channels,
    mask,
    CONV_DIM: tl.constexpr,
    QKVZ_STRIDE: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
):
    """Load the convolution's input at `query_offset`. Negative offsets are read from the state in `source_slot`."""
    # Broadcast before comparing: Triton 3.9's interpreter turns a broadcast scalar comparison into an integer mask.
    query_offset = tl.broadcast_to(query_offset, mask.shape)
    source_slot = tl.broadcast_to(source_slot, mask.shape)
    state_offsets = source_slot * CONV_SLOT_STRIDE + (query_offset + (CONV_KERNEL_SIZE - 1)) * CONV_DIM
    state_ptrs = conv_states_ptr + state_offsets + channels
    from_state = tl.load(state_ptrs, mask=mask & (query_offset < 0) & (source_slot >= 0), other=0.0)
    from_query = tl.load(query_ptr + query_offset * QKVZ_STRIDE + channels, mask=mask & (query_offset >= 0), other=0.0)
    return from_state + from_query.to(tl.float32)


@triton.jit
def _causal_conv1d_kernel(
    qkvz_ptr,  # [num_tokens, QKVZ_STRIDE]
    token_state_info_ptr,  # [num_tokens, NUM_TOKEN_FIELDS]
    conv_states_ptr,  # [num_slots, CONV_KERNEL_SIZE - 1, CONV_DIM]
    conv_weight_ptr,  # [CONV_KERNEL_SIZE, CONV_DIM]
    output_ptr,  # [num_tokens, CONV_DIM]
    ba_ptr,  # [num_tokens, BA_SIZE]
    records,  # DraftRecords or None
    BA_SIZE: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    QKVZ_STRIDE: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Apply the convolution and SiLU, then L2-normalize queries and keys. Grid: (num_tokens, head blocks)."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    token_ptr = token_state_info_ptr + NUM_TOKEN_FIELDS * row
    query_offset = tl.load(token_ptr + TOKEN_QUERY_OFFSET).to(tl.int64)
    source_slot = tl.load(token_ptr + TOKEN_SOURCE_SLOT).to(tl.int64)
    channels = heads * KEY_SIZE + tl.arange(0, KEY_SIZE)[None, :]
    acc = tl.zeros((BLOCK_HEADS, KEY_SIZE), tl.float32)
    mask = channels < CONV_DIM
    query_ptr = qkvz_ptr + (row - query_offset) * QKVZ_STRIDE
    pdl_wait(USE_PDL)
    for tap in tl.static_range(CONV_KERNEL_SIZE):
        tap_offset = query_offset + (tap + 1 - CONV_KERNEL_SIZE)
        x = _load_conv_input(
            query_ptr,
            conv_states_ptr,
            source_slot,
            tap_offset,
            channels,
            mask,
            CONV_DIM,
            QKVZ_STRIDE,
            CONV_KERNEL_SIZE,
            CONV_SLOT_STRIDE,
        )
        acc += x * tl.load(conv_weight_ptr + tap * CONV_DIM + channels, mask=mask, other=0.0)
    acc *= tl.sigmoid(acc)
    acc *= tl.where(heads < 2 * NUM_KEY_HEADS, tl.rsqrt(tl.sum(acc * acc, 1, keep_dims=True) + 1e-6), 1.0)
    tl.store(output_ptr + row * CONV_DIM + channels, acc, mask=mask)
    if records is not None:
        record_row = tl.load(token_ptr + TOKEN_RECORD_END).to(tl.int64) - 1
        if record_row >= 0:
            conv_input = tl.load(qkvz_ptr + row * QKVZ_STRIDE + channels, mask=mask)
            tl.store(records.conv_inputs + record_row * CONV_DIM + channels, conv_input, mask=mask)
            tl.store(records.conv_outputs + record_row * CONV_DIM + channels, acc, mask=mask)
            ba = tl.load(ba_ptr + row * BA_SIZE + channels, mask=channels < BA_SIZE)
            tl.store(records.ba + record_row * BA_SIZE + channels, ba, mask=channels < BA_SIZE)


@triton.jit
def _compute_chunk(state, q, k, v, beta, log_decay, PRECISION: tl.constexpr):
    """Return a chunk's outputs and the recurrent state after it.

    Each token's state update depends linearly on the earlier updates. That triangular system is inverted in diagonal
    blocks that double in size, which stays accurate when keys repeat, unlike a power series.
    """
    # Products of 16-bit inputs are exact, and their operands take half the registers.
    key_products = tl.dot(k, tl.trans(k), input_precision=PRECISION)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    state_outputs = tl.dot(q.to(tl.float32), tl.trans(state), input_precision=PRECISION)
    k = k.to(tl.float32)
    predictions = tl.dot(k, tl.trans(state), input_precision=PRECISION)
    i = tl.arange(0, q.shape[0])[:, None]
    j = tl.arange(0, q.shape[0])[None, :]
    cumulative_log_decay = tl.cumsum(log_decay, 0)
    cumulative_decay = tl.exp(cumulative_log_decay)[:, None]
    decay_mask = tl.where(i >= j, tl.exp(cumulative_log_decay[:, None] - cumulative_log_decay[None, :]), 0.0)
    system = beta[:, None] * decay_mask * key_products
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -system, 0.0))
    for level in tl.static_range(1, LOG2_CHUNK_SIZE):
        off_diagonal = tl.dot(inverse, tl.where((i ^ j) >> level == 1, system, 0.0), input_precision=PRECISION)
        inverse -= tl.dot(off_diagonal, inverse, input_precision=PRECISION)
    errors = beta[:, None] * (v - cumulative_decay * predictions)
    updates = tl.dot(inverse, errors, input_precision=PRECISION)
    output = cumulative_decay * state_outputs
    output += tl.dot(decay_mask * scores, updates, input_precision=PRECISION)
    total_log_decay = tl.min(cumulative_log_decay)  # the last element, because no log decay is positive
    updates *= tl.exp(total_log_decay - cumulative_log_decay)[:, None]
    new_state = tl.exp(total_log_decay) * state + tl.dot(tl.trans(updates), k, input_precision=PRECISION)
    return output, new_state


@triton.jit
def _gated_delta_rule_kernel(
    qkv_ptr,  # [num_tokens, CONV_DIM]: the output of `_causal_conv1d_kernel`
    qkvz_ptr,  # [num_tokens, QKVZ_STRIDE]
    ba_ptr,  # [num_tokens, 2, NUM_VALUE_HEADS]
    seq_state_info_ptr,  # [num_seqs, NUM_SEQ_FIELDS]
    conv_states_ptr,  # [num_slots, CONV_KERNEL_SIZE - 1, CONV_DIM]
    recurrent_states_ptr,  # [num_slots, NUM_VALUE_HEADS, VALUE_SIZE, KEY_SIZE]
    decay_rates_ptr,  # [NUM_VALUE_HEADS]
    dt_bias_ptr,  # [NUM_VALUE_HEADS]
    output_ptr,  # [num_tokens, NUM_VALUE_HEADS * VALUE_SIZE], or None to update only the states
    NUM_KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    CONV_DIM: tl.constexpr,
    QKVZ_STRIDE: tl.constexpr,
    CONV_KERNEL_SIZE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STATE_SLOT_STRIDE: tl.constexpr,
    MAX_DECODE_QUERY_LEN: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,  # 1 processes only the decodes; a larger size processes only the prefills
    BLOCK_V: tl.constexpr,
    CONV_KERNEL_SIZE_PADDED: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Run the recurrence for one sequence and BLOCK_V values of one head. Grid: (value blocks, num_seqs).

    Each program also saves BLOCK_CHANNELS channels of the convolution state.
    """
    VALUE_DIM: tl.constexpr = NUM_VALUE_HEADS * VALUE_SIZE
    seq_ptr = seq_state_info_ptr + NUM_SEQ_FIELDS * tl.program_id(1)
    value_columns = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    start_row = tl.load(seq_ptr + SEQ_START_ROW).to(tl.int64)
    source_slot = tl.load(seq_ptr + SEQ_SOURCE_SLOT).to(tl.int64)
    query_len = tl.load(seq_ptr + SEQ_QUERY_LEN)
    head = tl.program_id(0) * BLOCK_V // VALUE_SIZE
    key_dims = tl.arange(0, KEY_SIZE)[None, :]
    decay_rate = tl.load(decay_rates_ptr + head)
    dt_bias = tl.load(dt_bias_ptr + head)
    pdl_wait(USE_PDL)
    if (query_len == 0) | (query_len > MAX_DECODE_QUERY_LEN if CHUNK_SIZE == 1 else query_len <= MAX_DECODE_QUERY_LEN):
        return

    state_ptrs = recurrent_states_ptr + value_columns[:, None] * KEY_SIZE + key_dims
    key_columns = head // (NUM_VALUE_HEADS // NUM_KEY_HEADS) * KEY_SIZE + key_dims
    state = tl.load(
        state_ptrs + source_slot * STATE_SLOT_STRIDE,
        mask=tl.broadcast_to(source_slot, (BLOCK_V, KEY_SIZE)) >= 0,  # see `_load_conv_input`
        other=0.0,
    )
    segment_start = 0
    for segment in range(NUM_SEGMENTS):
        target_slot = tl.load(seq_ptr + SEQ_SEGMENT_SLOT + NUM_SEGMENT_FIELDS * segment).to(tl.int64)
        segment_end = tl.load(seq_ptr + SEQ_SEGMENT_END + NUM_SEGMENT_FIELDS * segment)
        for chunk_start in range(segment_start, segment_end, CHUNK_SIZE):
            rows = start_row + chunk_start + tl.arange(0, CHUNK_SIZE)
            mask = chunk_start + tl.arange(0, CHUNK_SIZE) < segment_end
            row_ptrs = qkv_ptr + rows[:, None] * CONV_DIM
            q = tl.load(row_ptrs + key_columns, mask=mask[:, None], other=0.0)
            k = tl.load(row_ptrs + NUM_KEY_HEADS * KEY_SIZE + key_columns, mask=mask[:, None], other=0.0)
            v_ptrs = row_ptrs + 2 * NUM_KEY_HEADS * KEY_SIZE + value_columns[None, :]
            v = tl.load(v_ptrs, mask=mask[:, None], other=0.0).to(tl.float32)
            beta = tl.sigmoid(tl.load(ba_ptr + rows * 2 * NUM_VALUE_HEADS + head, mask=mask, other=0.0).to(tl.float32))
            a = tl.load(ba_ptr + (rows * 2 + 1) * NUM_VALUE_HEADS + head, mask=mask, other=0.0).to(tl.float32) + dt_bias
            softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
            log_decay = tl.where(mask, decay_rate * softplus, 0.0)
            if CHUNK_SIZE == 1:
                state *= tl.exp(log_decay)[:, None]
                state += beta[:, None] * (tl.trans(v) - tl.sum(state * k, 1, keep_dims=True)) * k
                output = tl.sum(state * q, 1)[None, :]
            else:
                IS_FLOAT32: tl.constexpr = qkv_ptr.dtype.element_ty == tl.float32
                output, state = _compute_chunk(state, q, k, v, beta, log_decay, "ieee" if IS_FLOAT32 else "tf32")
            if output_ptr is not None:
                output_ptrs = output_ptr + rows[:, None] * VALUE_DIM + value_columns[None, :]
                tl.store(output_ptrs, output * KEY_SIZE**-0.5, mask=mask[:, None])
        segment_start = segment_end
        if target_slot >= 0:
            taps = tl.arange(0, CONV_KERNEL_SIZE_PADDED)[:, None]
            channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
            conv_mask = (taps < CONV_KERNEL_SIZE - 1) & (channels < CONV_DIM)
            tap_offsets = (segment_end + taps + 1 - CONV_KERNEL_SIZE).to(tl.int64)
            query_ptr = qkvz_ptr + start_row * QKVZ_STRIDE
            conv_state = _load_conv_input(
                query_ptr,
                conv_states_ptr,
                source_slot,
                tap_offsets,
                channels,
                conv_mask,
                CONV_DIM,
                QKVZ_STRIDE,
                CONV_KERNEL_SIZE,
                CONV_SLOT_STRIDE,
            )
            tl.debug_barrier()  # `target_slot` may equal `source_slot`
            conv_state_ptrs = conv_states_ptr + target_slot * CONV_SLOT_STRIDE + taps * CONV_DIM + channels
            tl.store(conv_state_ptrs, conv_state, mask=conv_mask)
            tl.store(state_ptrs + target_slot * STATE_SLOT_STRIDE, state)


@triton.jit
def _gated_rms_norm_kernel(
    x_ptr,  # [num_tokens, NUM_VALUE_HEADS * VALUE_SIZE]
    qkvz_ptr,  # [num_tokens, QKVZ_STRIDE]; the gates z are the last columns
    weight_ptr,  # [VALUE_SIZE]
    output_ptr,  # [num_tokens, NUM_VALUE_HEADS * VALUE_SIZE]
    eps,
    NUM_VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    QKVZ_STRIDE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Compute rms_norm(x) * silu(z) for each head. Grid: (num_tokens, head blocks)."""
    VALUE_DIM: tl.constexpr = NUM_VALUE_HEADS * VALUE_SIZE
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, VALUE_SIZE)[None, :]
    columns = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]) * VALUE_SIZE + dims
    offsets = row * VALUE_DIM + columns
    mask = columns < VALUE_DIM
    pdl_wait(USE_PDL)
    z = tl.load(qkvz_ptr + (row + 1) * QKVZ_STRIDE - VALUE_DIM + columns, mask=mask, other=0.0).to(tl.float32)
    output_ptrs = output_ptr + offsets
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
    normalized = apply_rms_norm(x, tl.load(weight_ptr + dims), eps, VALUE_SIZE)
    tl.store(output_ptrs, normalized * z * tl.sigmoid(z), mask=mask)


def get_recurrence_arguments(
    spec: GatedDeltaNetSpec, states: tuple[Tensor, Tensor], chunk_size: int
) -> tuple[int, dict[str, Any]]:
    """Return the number of value blocks of `_gated_delta_rule_kernel`, and its arguments that describe the layer."""
    conv_states, recurrent_states = states
    block_v = min(spec.value_size, 32)
    num_value_blocks = spec.num_value_heads * spec.value_size // block_v
    return num_value_blocks, {
        "NUM_KEY_HEADS": spec.num_key_heads,
        "KEY_SIZE": spec.key_size,
        "CONV_DIM": spec.conv_dim,
        "CONV_KERNEL_SIZE": spec.conv_kernel_size,
        "CONV_SLOT_STRIDE": conv_states.stride(0),
        "NUM_VALUE_HEADS": spec.num_value_heads,
        "VALUE_SIZE": spec.value_size,
        "STATE_SLOT_STRIDE": recurrent_states.stride(0),
        "MAX_DECODE_QUERY_LEN": MAX_DECODE_QUERY_LEN,
        "BLOCK_V": block_v,
        "CONV_KERNEL_SIZE_PADDED": next_power_of_2(spec.conv_kernel_size),
        "BLOCK_CHANNELS": next_power_of_2(ceil_div(spec.conv_dim, num_value_blocks)),
        "num_warps": 4 if chunk_size == 1 else 8,
        "num_stages": 1,
    }


def gated_delta_rule(
    properties: DeviceProperties,
    metadata: AttentionMetadata,
    qkvz: Tensor,
    ba: Tensor,
    spec: GatedDeltaNetSpec,
    states: tuple[Tensor, Tensor],
    weights: GatedDeltaNetWeights,
    records: DraftRecords | None,
) -> Tensor:
    num_tokens, qkvz_stride = qkvz.shape
    conv_states, recurrent_states = states
    value_dim = spec.num_value_heads * spec.value_size
    qkv = qkvz.new_empty(num_tokens, spec.conv_dim)
    output = qkvz.new_empty(num_tokens, value_dim)
    recurrence_output = torch.empty_like(output, dtype=torch.float32)
    launch_kernel(
        _causal_conv1d_kernel,
        grid=(num_tokens, ceil_div(spec.conv_dim, BLOCK_HEADS.value * spec.key_size)),
        qkvz_ptr=qkvz,
        token_state_info_ptr=metadata.token_state_info,
        conv_states_ptr=conv_states,
        conv_weight_ptr=weights.conv_weight,
        output_ptr=qkv,
        ba_ptr=ba,
        records=records,
        BA_SIZE=ba.shape[1],
        NUM_KEY_HEADS=spec.num_key_heads,
        KEY_SIZE=spec.key_size,
        CONV_DIM=spec.conv_dim,
        QKVZ_STRIDE=qkvz_stride,
        CONV_KERNEL_SIZE=spec.conv_kernel_size,
        CONV_SLOT_STRIDE=conv_states.stride(0),
        **properties.launch_options,
    )
    prefill_launch = (metadata.max_num_prefills, 2**LOG2_CHUNK_SIZE.value)
    decode_launch = (len(metadata.seq_state_info) // NUM_SEQ_FIELDS.value, 1)
    for num_seqs, chunk_size in (prefill_launch, decode_launch):
        if not num_seqs:
            continue
        num_value_blocks, layer_arguments = get_recurrence_arguments(spec, states, chunk_size)
        launch_kernel(
            _gated_delta_rule_kernel,
            grid=(num_value_blocks, num_seqs),
            qkv_ptr=qkv,
            qkvz_ptr=qkvz,
            ba_ptr=ba,
            seq_state_info_ptr=metadata.seq_state_info,
            conv_states_ptr=conv_states,
            recurrent_states_ptr=recurrent_states,
            decay_rates_ptr=weights.decay_rates,
            dt_bias_ptr=weights.dt_bias,
            output_ptr=recurrence_output,
            QKVZ_STRIDE=qkvz_stride,
            CHUNK_SIZE=chunk_size,
            **layer_arguments,
            **properties.launch_options,
        )
    launch_kernel(
        _gated_rms_norm_kernel,
        grid=(num_tokens, ceil_div(spec.num_value_heads, BLOCK_HEADS.value)),
        x_ptr=recurrence_output,
        qkvz_ptr=qkvz,
        weight_ptr=weights.norm.weight,
        output_ptr=output,
        eps=weights.norm.eps,
        NUM_VALUE_HEADS=spec.num_value_heads,
        VALUE_SIZE=spec.value_size,
        QKVZ_STRIDE=qkvz_stride,
        **properties.launch_options,
    )
    return output
