"""Mixture-of-experts layers. Routing stays on the device and shapes depend only on the number of tokens, so a CUDA
graph can replay them. The result has one partial sum per choice, which the next norm adds up."""

# Triton interprets a kernel's annotations, so only constexpr parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.activations import (
    EPILOGUE_BLOCK_SIZE,
    CudaActivations,
    get_ungated_sums,
    load_sums,
    make_partial_sums,
    materialize,
)
from actors.worker.kernels.cuda.autotuner import Autotuner, Benchmark, select_check_rows
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.gemm import (
    GemmConfig,
    build_gemm_arguments,
    compute_tile,
    count_prefetch_steps,
    get_output_width,
    prefetch_weight_tile,
    store_tile,
)
from actors.worker.kernels.cuda.gemm_configs import (
    add_prefetching_configs,
    fit_block_k,
    list_tile_configs,
    round_to_tuned_rows,
)
from actors.worker.kernels.cuda.launch import launch_kernel
from actors.worker.kernels.cuda.linear import (
    PREFETCH_FRACTION,
    compute_expected_output,
    get_tolerance,
    prepare_gemm_input,
)
from actors.worker.kernels.cuda.moe_routing import ExpertAssignment, Router, assign_experts, make_router, rank_experts
from actors.worker.kernels.cuda.triton_utils import pdl_wait
from actors.worker.kernels.cuda.weights import LinearLayout, PackedLinear, select_expert
from actors.worker.kernels.specs import RoutingConfig


class PackedExperts(NamedTuple):
    gate_up_proj: PackedLinear
    down_proj: PackedLinear

    @property
    def num_experts(self) -> int:
        return len(self.gate_up_proj.tensors.weight)


class FusedMoEConfig(NamedTuple):
    gemm: GemmConfig
    # Whether pairs are grouped by expert first. If not, each pair reads its expert's weights itself and the GEMMs do
    # the routing, which saves two kernels and suits batches whose tokens rarely share an expert.
    is_grouped: bool


class MoEOp(NamedTuple):
    gate_up_layout: LinearLayout
    down_layout: LinearLayout
    dtype: torch.dtype
    num_experts: int
    top_k: int
    num_tokens: int

    def list_configs(self, properties: DeviceProperties) -> list[FusedMoEConfig]:
        num_pairs = self.num_tokens * self.top_k
        # Routing is uneven, so a tile should have room for more than the mean number of pairs.
        rows_per_expert = min(self.num_tokens, ceil_div(2 * num_pairs, self.num_experts))
        grouped = [FusedMoEConfig(config, is_grouped=True) for config in self._list_tiles(properties, rows_per_expert)]
        if num_pairs > self.num_experts and self.num_tokens > 1:
            return grouped
        single_row_tiles = add_prefetching_configs(properties, self._list_tiles(properties, 1), num_rows=1)
        ungrouped = [FusedMoEConfig(config, is_grouped=False) for config in single_row_tiles]
        return ungrouped + grouped if self.num_tokens <= 2 else grouped + ungrouped

    def build_benchmark(self, properties: DeviceProperties, layers: Sequence[PackedExperts]) -> Benchmark:
        device = layers[0].down_proj.tensors.weight.device
        inputs = torch.randn(self.num_tokens, self.gate_up_layout.input_size, dtype=self.dtype, device=device)
        logits = torch.randn(self.num_tokens, self.num_experts, device=device)
        positions = torch.zeros(self.num_tokens, dtype=torch.int32, device=device)
        router = make_router(make_partial_sums(logits[None]), positions, self.num_experts, RoutingConfig(self.top_k))
        x = CudaActivations.from_tensor(inputs)
        prepare_gemm_input(properties, x, layers[0].gate_up_proj)  # the norm before the layer quantizes for fp8

        def run(config: FusedMoEConfig, call_index: int) -> Tensor:
            parts = inputs.new_empty(self.top_k, *inputs.shape)
            _run_experts(properties, x, router, layers[call_index % len(layers)], config, parts)
            return materialize(properties, CudaActivations(make_partial_sums(parts), self.dtype))

        check_rows = select_check_rows(self.num_tokens, device)[[0, -1]]
        expected = torch.cat(
            [self._compute_expected(properties, layers[0], inputs[row], logits[row]) for row in check_rows.tolist()]
        )
        return Benchmark(run, check_rows, expected, get_tolerance(self.gate_up_layout))

    def _compute_expected(
        self, properties: DeviceProperties, experts: PackedExperts, inputs: Tensor, logits: Tensor
    ) -> Tensor:
        sorted_logits, expert_ids = logits.sort(descending=True, stable=True)
        outputs = []
        for expert in expert_ids[: self.top_k].tolist():
            gated = compute_expected_output(properties, inputs[None], select_expert(experts.gate_up_proj, expert))
            outputs.append(
                compute_expected_output(properties, gated.to(self.dtype), select_expert(experts.down_proj, expert))
            )
        return sorted_logits[None, : self.top_k].softmax(1) @ torch.cat(outputs)

    def _list_tiles(self, properties: DeviceProperties, num_rows: int) -> list[GemmConfig]:
        return list_tile_configs(properties, self.gate_up_layout, self.dtype, num_rows, can_use_tma=False)


@triton.jit(do_not_specialize=["num_tokens", "num_pairs"])
def _grouped_moe_gemm_kernel(
    x,  # GemmInput, with a row per token, or if IS_DOWN_PROJ per pair
    layer,  # LinearTensors
    output_ptr,  # a row per pair
    assignment,  # ExpertAssignment
    num_tokens,
    num_pairs,
    output_size,
    input_size,
    constants,  # GemmConstants
    IS_DOWN_PROJ: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Multiply BLOCK_M pairs of one expert. Grid: (output blocks, an upper bound on the tiles of pairs)."""
    first_output = tl.program_id(0) * constants.BLOCK_N
    tile_index = tl.program_id(1)
    pdl_wait(USE_PDL)
    pair_counts = tl.load(assignment.pair_counts + tl.arange(0, assignment.NUM_EXPERTS_PADDED))
    tile_counts = tl.cdiv(pair_counts, constants.BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile_index
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert == assignment.NUM_EXPERTS_PADDED:
        return
    first_offset = (tile_index - tl.sum(tl.where(is_earlier, tile_counts, 0))) * constants.BLOCK_M
    offsets = first_offset + tl.arange(0, constants.BLOCK_M)
    mask = offsets < tl.load(assignment.pair_counts + expert)
    pairs = tl.load(assignment.pair_ids + expert * num_tokens + offsets, mask=mask, other=0)
    num_input_rows = num_pairs if IS_DOWN_PROJ else num_tokens
    input_rows = pairs if IS_DOWN_PROJ else pairs % num_tokens
    num_steps = tl.cdiv(input_size, constants.BLOCK_K)
    tile = compute_tile(
        x,
        input_rows,
        mask,
        num_input_rows,
        layer,
        expert,
        first_output,
        0,
        num_steps,
        output_size,
        input_size,
        constants,
    )
    if IS_DOWN_PROJ:
        tile *= tl.load(assignment.pair_weights + pairs, mask=mask, other=0.0)[:, None]
    store_tile(tile, output_ptr, pairs, mask, first_output, output_size, constants)


@triton.jit(do_not_specialize=["num_prefetch_steps"])
def _routed_moe_gemm_kernel(
    x,  # GemmInput, with a row per token, or if IS_DOWN_PROJ per pair
    layer,  # LinearTensors
    output_ptr,  # a row per pair
    router,  # Router
    output_size,
    input_size,
    num_prefetch_steps,
    constants,  # GemmConstants
    IS_DOWN_PROJ: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Route one pair and multiply it. Grid: (output blocks, num_tokens, TOP_K)."""
    first_output = tl.program_id(0) * constants.BLOCK_N
    token = tl.program_id(1)
    pair = tl.program_id(2) * tl.num_programs(1) + token
    is_padding = tl.load(router.positions + token) < 0
    if not IS_DOWN_PROJ:
        pdl_wait(USE_PDL)
    # The logits are final before down_proj starts, because gate_up_proj lets it start only after its own wait.
    choice_indices, weights = rank_experts(router, token)
    is_chosen = choice_indices == tl.program_id(2)
    expert = tl.sum(tl.where(is_chosen, tl.arange(0, router.NUM_EXPERTS_PADDED), 0))
    if IS_DOWN_PROJ:
        weight = tl.sum(tl.where(is_chosen, weights, 0.0))
        if USE_PDL:
            num_steps = tl.where(is_padding, 0, num_prefetch_steps)
            prefetch_weight_tile(layer, expert, first_output, 0, num_steps, output_size, input_size, constants)
        pdl_wait(USE_PDL)
    if is_padding:
        return
    rows = tl.arange(0, constants.BLOCK_M)
    num_input_rows = tl.num_programs(1) * (router.TOP_K if IS_DOWN_PROJ else 1)
    input_rows = rows + (pair if IS_DOWN_PROJ else token)
    end_step = tl.cdiv(input_size, constants.BLOCK_K)
    tile = compute_tile(
        x,
        input_rows,
        rows == 0,
        num_input_rows,
        layer,
        expert,
        first_output,
        0,
        end_step,
        output_size,
        input_size,
        constants,
    )
    if IS_DOWN_PROJ:
        tile *= weight
    store_tile(tile, output_ptr, pair + rows, rows == 0, first_output, output_size, constants)


@triton.jit
def _gate_shared_expert_kernel(
    sums,  # PartialSums of the shared expert
    router,  # Router. A logit after the experts' is the gate
    output_ptr,  # [num_tokens, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Grid: (num_tokens, column blocks)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    gate_column = router.NUM_EXPERTS + tl.arange(0, 1)
    pdl_wait(USE_PDL)
    values = load_sums(sums, token, columns, columns < WIDTH, WIDTH)
    if router.LOGITS_WIDTH > router.NUM_EXPERTS:
        gate = load_sums(router.logits, token, gate_column, gate_column < router.LOGITS_WIDTH, router.LOGITS_WIDTH)
        values *= tl.sigmoid(gate)
    tl.store(output_ptr + token * WIDTH + columns, values, mask=columns < WIDTH)


def fused_moe(
    properties: DeviceProperties,
    autotuner: Autotuner,
    positions: Tensor,
    x: CudaActivations,
    router_logits: CudaActivations,
    experts: PackedExperts,
    routing: RoutingConfig,
    shared_output: CudaActivations | None,
) -> CudaActivations:
    op = MoEOp(
        experts.gate_up_proj.layout,
        experts.down_proj.layout,
        x.dtype,
        experts.num_experts,
        routing.top_k,
        round_to_tuned_rows(x.num_rows),
    )
    router = make_router(get_ungated_sums(properties, router_logits), positions, experts.num_experts, routing)
    num_parts = routing.top_k if shared_output is None else routing.top_k + 1
    parts = x.sums.parts.new_empty(num_parts, x.num_rows, x.width, dtype=x.dtype)
    if shared_output is not None:
        launch_kernel(
            _gate_shared_expert_kernel,
            grid=(x.num_rows, ceil_div(x.width, EPILOGUE_BLOCK_SIZE)),
            sums=get_ungated_sums(properties, shared_output),
            router=router,
            output_ptr=parts[-1],
            WIDTH=x.width,
            BLOCK_SIZE=EPILOGUE_BLOCK_SIZE,
            **properties.launch_options,
        )
    _run_experts(properties, x, router, experts, autotuner.select_config(op, experts), parts)
    return CudaActivations(make_partial_sums(parts), x.dtype, is_gemm_output=True)


def _run_experts(
    properties: DeviceProperties,
    x: CudaActivations,
    router: Router,
    experts: PackedExperts,
    config: FusedMoEConfig,
    output: Tensor,
) -> None:
    """Write each pair's weighted output to its row of `output`."""
    routes = assign_experts(properties, router) if config.is_grouped else router
    num_tokens = x.num_rows
    top_k = router.TOP_K.value
    gated = output.new_empty(num_tokens * top_k, get_output_width(experts.gate_up_proj.layout))
    gated_activations = replace(CudaActivations.from_tensor(gated), is_gemm_output=True)
    _launch_moe_gemm(properties, x, experts.gate_up_proj, config.gemm, routes, num_tokens, top_k, gated)
    _launch_moe_gemm(properties, gated_activations, experts.down_proj, config.gemm, routes, num_tokens, top_k, output)


def _launch_moe_gemm(
    properties: DeviceProperties,
    x: CudaActivations,
    layer: PackedLinear,
    config: GemmConfig,
    routes: Router | ExpertAssignment,
    num_tokens: int,
    top_k: int,
    output: Tensor,
) -> None:
    config = fit_block_k(layer.layout, config)
    arguments = build_gemm_arguments(properties, prepare_gemm_input(properties, x, layer), layer, config)
    arguments |= {"output_ptr": output, "IS_DOWN_PROJ": layer.layout.activation is None}
    num_output_blocks = ceil_div(layer.layout.output_size, config.block_n)
    num_pairs = num_tokens * top_k
    if isinstance(routes, Router):
        prefetch_bytes = int(properties.l2_bytes * PREFETCH_FRACTION) // num_pairs
        launch_kernel(
            _routed_moe_gemm_kernel,
            grid=(num_output_blocks, num_tokens, top_k),
            router=routes,
            num_prefetch_steps=count_prefetch_steps(layer, config, prefetch_bytes),
            **arguments,
        )
        return
    # Each expert's last tile may be partly empty. Programs that start together share their input rows.
    max_num_tiles = min(num_pairs, num_pairs // config.block_m + len(layer.tensors.weight))
    launch_kernel(
        _grouped_moe_gemm_kernel,
        grid=(num_output_blocks, max_num_tiles),
        assignment=routes,
        num_tokens=num_tokens,
        num_pairs=num_pairs,
        **arguments,
    )
