"""Linear layers: the Triton GEMM or a library GEMM, whichever the autotuner found faster for the batch size."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.worker.kernels.cuda.activations import (
    CudaActivations,
    launch_epilogue,
    make_partial_sums,
    materialize,
    quantize_rows,
)
from actors.worker.kernels.cuda.autotuner import CHECK_INDEX, Autotuner, Benchmark, select_check_rows
from actors.worker.kernels.cuda.dequantize import dequantize_weight
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.gemm import GemmConfig, GemmInput, launch_gemm
from actors.worker.kernels.cuda.gemm_configs import (
    add_prefetching_configs,
    list_split_k_configs,
    list_tile_configs,
    round_to_tuned_rows,
)
from actors.worker.kernels.cuda.weights import LinearLayout, PackedLinear
from actors.worker.kernels.reference import apply_gated_activation

# The weights that a GEMM prefetches into L2 while small kernels before it leave the memory bus idle, as a fraction of
# the L2 size. Directly behind another GEMM, a large prefetch would be evicted before its use.
PREFETCH_FRACTION = 0.3
PREFETCH_FRACTION_BEHIND_GEMM = 0.04
MIN_TUNED_ROWS = 8  # no tile is smaller
BLOCK_SCALED_ROW_MULTIPLE = 4  # cuBLAS rejects other row counts
# Without tuning, batches above these sizes use the library GEMM.
MAX_DEFAULT_TRITON_ROWS = {None: 32, "fp8": 64, "int8": 512, "int4": 512, "mxfp4": 512, "nvfp4": 512}


class LibraryGemm(Enum):
    CUBLAS = auto()  # packed weights are first dequantized, one layer at a time
    SCALED_MM = auto()  # fp8, with the scales applied by the library
    UNSCALED_MM = auto()  # fp8, with the scales applied by the next kernel


class LinearOp(NamedTuple):
    layout: LinearLayout
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    num_rows: int

    def list_configs(self, properties: DeviceProperties) -> list[GemmConfig | LibraryGemm]:
        layout = self.layout
        tile_configs = list_tile_configs(properties, layout, self.input_dtype, self.num_rows, can_use_tma=True)
        configs = []
        for config in tile_configs:
            configs += list_split_k_configs(properties, layout, self.num_rows, config)
        configs = add_prefetching_configs(properties, configs, self.num_rows)
        library_configs = self._list_library_configs(properties)
        if self.num_rows > MAX_DEFAULT_TRITON_ROWS[layout.scheme] and not layout.has_fp8_block_scales:
            return [*library_configs, *configs]
        return [*configs, *library_configs]

    def build_benchmark(self, properties: DeviceProperties, layers: Sequence[PackedLinear]) -> Benchmark:
        layout = self.layout
        device = layers[0].tensors.weight.device
        inputs = torch.randn(self.num_rows, layout.input_size, dtype=self.input_dtype, device=device)
        x = CudaActivations.from_tensor(inputs)
        if layout.scheme == "fp8":  # as the norm before the layer does
            quantize_rows(properties, x, layout.group_size)

        def run(config: GemmConfig | LibraryGemm, call_index: int) -> Tensor:
            """Also run the kernel that consumes the output, as it finishes any work that the GEMM leaves to it."""
            output = run_linear(properties, x, layers[call_index % len(layers)], config, self.output_dtype)
            if layout.activation and layout.scheme == "fp8" and call_index != CHECK_INDEX:
                return quantize_rows(properties, output, layout.group_size).data
            if layout.activation:
                return materialize(properties, output)
            result = inputs.new_empty(self.num_rows, output.width, dtype=self.output_dtype)
            launch_epilogue(properties, output, result)
            return result

        check_rows = select_check_rows(self.num_rows, device)
        expected = compute_expected_output(properties, inputs[check_rows], layers[0])
        return Benchmark(run, check_rows, expected, get_tolerance(layout))

    def _list_library_configs(self, properties: DeviceProperties) -> list[LibraryGemm]:
        layout = self.layout
        if layout.scheme != "fp8":
            return [LibraryGemm.CUBLAS]
        if layout.output_size % 16 or layout.input_size % 16:
            return []
        if not layout.group_size:
            return [LibraryGemm.SCALED_MM, LibraryGemm.UNSCALED_MM]
        # cuBLAS has 1x128 block scales on Hopper only.
        is_supported = layout.group_size == 128 and properties.capability == 90 and self.num_rows > MIN_TUNED_ROWS
        return [LibraryGemm.SCALED_MM] if is_supported else []


def linear(
    properties: DeviceProperties,
    autotuner: Autotuner,
    x: CudaActivations,
    layer: PackedLinear,
    dtype: torch.dtype,
    output: Tensor | None = None,
) -> CudaActivations:
    """Return `x` times `layer`, in `dtype`. The result may be written to `output`."""
    op = LinearOp(layer.layout, x.dtype, dtype, round_to_tuned_rows(max(x.num_rows, MIN_TUNED_ROWS)))
    config = autotuner.select_config(op, layer)
    if config is LibraryGemm.SCALED_MM and layer.layout.has_fp8_block_scales and x.num_rows % BLOCK_SCALED_ROW_MULTIPLE:
        config = op.list_configs(properties)[0]  # steps are padded, but `run_op` takes any number of rows
    return run_linear(properties, x, layer, config, dtype, output)


def run_linear(
    properties: DeviceProperties,
    x: CudaActivations,
    layer: PackedLinear,
    config: GemmConfig | LibraryGemm,
    dtype: torch.dtype,
    output: Tensor | None = None,
) -> CudaActivations:
    gemm_input = prepare_gemm_input(properties, x, layer)
    if isinstance(config, LibraryGemm):
        return _call_library_gemm(properties, gemm_input, layer, config, dtype, output)
    is_behind_gemm = x.is_gemm_output and gemm_input.scales is None
    prefetch_bytes = properties.l2_bytes * (PREFETCH_FRACTION_BEHIND_GEMM if is_behind_gemm else PREFETCH_FRACTION)
    return launch_gemm(properties, gemm_input, layer, config, dtype, int(prefetch_bytes), output)


def prepare_gemm_input(properties: DeviceProperties, x: CudaActivations, layer: PackedLinear) -> GemmInput:
    if layer.input_permutation is not None:
        x = CudaActivations.from_tensor(materialize(properties, x).index_select(1, layer.input_permutation))
    if layer.layout.scheme != "fp8":
        return GemmInput(materialize(properties, x))
    quantized = quantize_rows(properties, x, layer.layout.group_size)
    return GemmInput(quantized.data, quantized.scales)


def compute_expected_output(properties: DeviceProperties, inputs: Tensor, layer: PackedLinear) -> Tensor:
    """Return the layer's float32 output as torch computes it, for checking a kernel."""
    if layer.input_permutation is not None:
        inputs = inputs.index_select(1, layer.input_permutation)
    output = F.linear(inputs, dequantize_weight(properties, layer, inputs.dtype)).float()
    if layer.tensors.bias is not None:
        output += layer.tensors.bias
    if layer.layout.activation:
        return apply_gated_activation(output[:, 0::2], output[:, 1::2], layer.layout.activation)
    return output


def get_tolerance(layout: LinearLayout) -> float:
    """Return the relative error that rounding can explain. A kernel that reads the wrong data is off by about 1."""
    return 0.15 if layout.scheme == "fp8" else 0.04


def _call_library_gemm(
    properties: DeviceProperties,
    x: GemmInput,
    layer: PackedLinear,
    config: LibraryGemm,
    dtype: torch.dtype,
    output: Tensor | None,
) -> CudaActivations:
    tensors = layer.tensors
    scales = {}
    if x.scales is None:
        product = _multiply_unquantized(x.data, dequantize_weight(properties, layer, x.data.dtype), dtype, output)
    else:
        if config is LibraryGemm.UNSCALED_MM:
            input_scales = weight_scales = _get_unit_scale(x.data.device)
            scales = {"row_scales": x.scales, "column_scales": tensors.channel_scales}
        elif tensors.channel_scales is not None:
            input_scales = x.scales.view(-1, 1)
            weight_scales = tensors.channel_scales[None]
        else:
            assert tensors.group_scales is not None
            input_scales = x.scales.T
            weight_scales = tensors.group_scales
        # Unscaled products overflow float16, and row scales need bfloat16 on some GPUs.
        product = torch._scaled_mm(
            x.data,
            tensors.weight.T,
            input_scales,
            weight_scales,
            out_dtype=torch.bfloat16,
            use_fast_accum=not layer.layout.group_size,
        )
    sums = make_partial_sums(product[None], bias=tensors.bias, **scales)
    return CudaActivations(sums, dtype, layer.layout.activation, is_gemm_output=True)


def _multiply_unquantized(inputs: Tensor, weight: Tensor, dtype: torch.dtype, output: Tensor | None) -> Tensor:
    if dtype != inputs.dtype and inputs.is_cuda:
        return torch.mm(inputs, weight.T, out_dtype=dtype, out=output)
    return torch.mm(inputs.to(dtype), weight.T.to(dtype), out=output)  # the CPU has no `out_dtype`


@cache
def _get_unit_scale(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
