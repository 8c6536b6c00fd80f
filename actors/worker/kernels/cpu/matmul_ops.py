"""Records the kernel calls of linear layers and of mixtures of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from actors.worker.kernels.cpu.activation_packing import compile_pack_activations
from actors.worker.kernels.cpu.formats import GROUP_SIZE
from actors.worker.kernels.cpu.matmul import ACTIVATION_IDS, MAX_FUSED_PACKING_ROWS, NUM_BLOCK_FIELDS, compile_matmul
from actors.worker.kernels.cpu.metadata import NUM_LOGITS, NUM_TOKENS
from actors.worker.kernels.cpu.moe import compile_moe_routing, compile_moe_sum
from actors.worker.kernels.cpu.packing import PackedMatrix
from actors.worker.kernels.cpu.recorder import CallRecorder, CpuActivations
from actors.worker.kernels.specs import (
    RoutingConfig,
)

_FLOATS_PER_INT64 = 2  # index arrays are allocated as float32 activation buffers


@dataclass(frozen=True)
class _ExpertAssignment:
    """The arguments that make a matmul multiply each row by its expert's matrix."""

    top_k: int
    blocks: Tensor  # from the routing kernel
    matrices: Sequence[PackedMatrix]


def record_matmul(
    recorder: CallRecorder,
    x: CpuActivations,
    matrix: PackedMatrix,
    row_count_field: int,
    row_indices: Tensor | None = None,
    experts: _ExpertAssignment | None = None,
) -> CpuActivations:
    """Multiply the rows of `x` at `row_indices`, or all rows. With `experts`, `matrix` only gives the layout."""
    format = matrix.format
    rows_per_token = experts.top_k if experts else 1
    max_rows = recorder.get_max_rows(row_count_field) * rows_per_token
    needs_gather = row_indices is not None or row_count_field == NUM_LOGITS
    needs_padding = matrix.num_steps * format.inputs_per_step > matrix.input_size
    needs_conversion = format.activation_dtype is not np.float32
    needs_copy = needs_gather or needs_padding or matrix.input_permutation is not None
    can_fuse_packing = needs_conversion and not needs_copy and matrix.input_size % GROUP_SIZE == 0
    packed_x = x
    if needs_copy or needs_conversion:
        packed_x = recorder.allocate_activations(format.get_row_words(matrix.input_size), max_rows)
        recorder.record_kernel_call(
            compile_pack_activations(format),
            row_count_field=row_count_field,
            rows_per_token=rows_per_token,
            x=x.data,
            x_stride=x.stride,
            input_size=x.width,
            input_permutation=matrix.input_permutation,
            out=packed_x.data,
            out_stride_bytes=4 * packed_x.stride,
            row_indices=row_indices,
            max_skipped_rows=MAX_FUSED_PACKING_ROWS if can_fuse_packing else 0,
        )
    out = recorder.allocate_activations(matrix.output_size, max_rows, row_count_field)
    num_panels, panel_bytes = matrix.panels.shape
    expert_addresses = [expert.panels.data_ptr() for expert in experts.matrices] if experts else []
    recorder.record_kernel_call(
        compile_matmul(format),
        row_count_field=row_count_field,
        rows_per_token=rows_per_token,
        x=packed_x.data,
        x_stride_bytes=4 * packed_x.stride,
        unpacked_x=x.data if can_fuse_packing else None,
        unpacked_x_stride=x.stride,
        panels=matrix.panels,
        num_panels=num_panels,
        panel_bytes=panel_bytes,
        num_steps=matrix.num_steps,
        activation_id=ACTIVATION_IDS[matrix.activation],
        out=out.data,
        out_stride=out.stride,
        expert_blocks=experts.blocks if experts else None,
        expert_addresses=np.array(expert_addresses, np.int64),
        num_experts=len(expert_addresses),
    )
    return out


def record_fused_moe(
    recorder: CallRecorder,
    x: CpuActivations,
    router_logits: CpuActivations,
    experts: tuple[list[PackedMatrix], ...],
    routing: RoutingConfig,
    shared_output: CpuActivations | None,
) -> CpuActivations:
    gate_up_projs, down_projs = experts
    top_k = routing.top_k
    topk_weights = recorder.allocate_activations(top_k)
    sorted_row_indices = recorder.allocate_activations(_FLOATS_PER_INT64 * top_k)
    token_indices = recorder.allocate_activations(_FLOATS_PER_INT64 * top_k)
    expert_blocks = recorder.allocate_activations(_FLOATS_PER_INT64 * NUM_BLOCK_FIELDS * top_k)
    routing_arguments = {
        "top_k": top_k,
        "num_experts": len(gate_up_projs),
        "router_logits": router_logits.data,
        "logits_stride": router_logits.stride,
        "topk_weights": topk_weights.data,
        "sorted_row_indices": sorted_row_indices.data,
    }
    recorder.record_kernel_call(
        compile_moe_routing(),
        **routing_arguments,
        has_precomputed_weights=routing.has_precomputed_weights,
        renormalize=routing.renormalize,
        expert_scales=routing.expert_scales,
        correction_bias=routing.correction_bias,
        num_groups=routing.num_groups,
        top_k_groups=routing.top_k_groups,
        token_indices=token_indices.data,
        expert_blocks=expert_blocks.data,
    )
    gate_up_experts = _ExpertAssignment(top_k, expert_blocks.data, gate_up_projs)
    x = record_matmul(
        recorder, x, gate_up_projs[0], NUM_TOKENS, row_indices=token_indices.data, experts=gate_up_experts
    )
    down_experts = _ExpertAssignment(top_k, expert_blocks.data, down_projs)
    x = record_matmul(recorder, x, down_projs[0], NUM_TOKENS, experts=down_experts)
    out = recorder.allocate_activations(x.width)
    recorder.record_kernel_call(
        compile_moe_sum(),
        **routing_arguments,
        expert_outputs=x.data,
        shared_output=shared_output.data if shared_output else None,
        has_shared_gate=router_logits.width > len(gate_up_projs),
        out=out.data,
        stride=out.stride,
        hidden_size=out.width,
    )
    return out
