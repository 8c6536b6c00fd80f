"""The tile configurations among which the autotuner chooses."""

import math
from bisect import bisect_left

import torch

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.gemm import GemmConfig
from actors.worker.kernels.cuda.triton_utils import next_power_of_2
from actors.worker.kernels.cuda.weights import MAX_GROUP_SIZE, LinearLayout

# A batch uses the config that was tuned for the next of these row counts.
TUNED_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
MAX_SPLIT_K = 8
MAX_PREFETCH_ROWS = 64
_EPILOGUE_SHARED_BYTES = 8 * 1024

# For each block_m: (block_n, bytes of a weight row per step, num_warps, num_stages, use_tma). The first is the default.
_ROW_MAJOR_TILES = {
    16: [(64, 256, 4, 6, False), (32, 256, 2, 6, False), (16, 512, 1, 4, False), (64, 512, 4, 4, False)],
    32: [(64, 256, 4, 6, False), (32, 256, 2, 6, False)],
    64: [(64, 256, 4, 4, False), (128, 128, 4, 6, True), (64, 256, 4, 6, True)],
    128: [(128, 128, 8, 4, False), (128, 128, 4, 3, True), (64, 128, 4, 6, True), (128, 128, 8, 6, True)],
    256: [(128, 128, 8, 4, False), (128, 128, 8, 4, True)],
}
# Likewise, with columns per step in place of bytes.
_PACKED_TILES = {
    8: [(64, 128, 4, 5, False), (32, 128, 2, 7, False), (128, 128, 4, 4, False), (64, 256, 4, 4, False)],
    16: [(64, 128, 4, 5, False), (128, 128, 4, 4, False)],
    32: [(64, 128, 4, 4, False), (128, 128, 4, 4, False)],
    64: [(64, 128, 4, 3, False), (128, 128, 4, 3, True)],
    128: [(128, 128, 8, 3, False), (64, 128, 4, 3, True), (128, 128, 4, 3, True), (256, 128, 8, 3, True)],
    256: [(128, 128, 8, 3, False), (128, 128, 8, 3, True)],
}


def round_to_tuned_rows(num_rows: int) -> int:
    return TUNED_ROW_COUNTS[min(bisect_left(TUNED_ROW_COUNTS, num_rows), len(TUNED_ROW_COUNTS) - 1)]


def list_tile_configs(
    properties: DeviceProperties, layout: LinearLayout, dtype: torch.dtype, num_rows: int, can_use_tma: bool
) -> list[GemmConfig]:
    """Return the configs for `num_rows` input rows of `dtype`. The first is the default."""
    input_bytes = 1 if layout.scheme == "fp8" else dtype.itemsize  # fp8 layers quantize their input
    tiles = _PACKED_TILES if layout.is_packed else _ROW_MAJOR_TILES
    has_block_scales = layout.has_fp8_block_scales
    max_block_m = 128 if has_block_scales else 256
    block_m = min(max(next_power_of_2(num_rows), min(tiles)), max_block_m)
    block_ms = [block_m]
    if block_m >= 128:  # smaller tiles make more programs
        block_ms = [block_m // 2, block_m] if block_m == 256 else [block_m, block_m // 2]
    has_tma = properties.capability >= 90 or properties.interpreted
    can_use_tma = can_use_tma and has_tma and layout.input_size * input_bytes % 16 == 0
    configs = []
    for block_m in block_ms:
        for block_n, step_size, num_warps, num_stages, use_tma in tiles[block_m]:
            if layout.scheme == "fp8" and block_n < 64:  # only `wgmma`, with 64 outputs or more, multiplies in fp8
                continue
            if has_block_scales and block_m * block_n > 2048 * num_warps:  # two accumulators would spill
                continue
            block_k = step_size if layout.is_packed else step_size // input_bytes
            config = GemmConfig(block_m, block_n, block_k, num_warps, num_stages, use_tma and can_use_tma)
            configs.append(_fit_shared_memory(properties, layout, input_bytes, fit_block_k(layout, config)))
    return list(dict.fromkeys(configs))


def list_split_k_configs(
    properties: DeviceProperties, layout: LinearLayout, num_rows: int, config: GemmConfig
) -> list[GemmConfig]:
    """Return `config` at each split_k that gives the SMs between half a program and about eight programs each."""
    num_programs = ceil_div(num_rows, config.block_m) * ceil_div(layout.output_size, config.block_n)
    num_steps = ceil_div(layout.input_size, config.block_k)
    max_programs = properties.num_sms * (8 if config.block_m <= 32 else 2)
    split_ks = [1]
    while 2 * split_ks[-1] <= min(MAX_SPLIT_K, num_steps // 2, max_programs // num_programs):
        split_ks.append(2 * split_ks[-1])
    return [config._replace(split_k=split_k) for split_k in split_ks]


def add_prefetching_configs(properties: DeviceProperties, configs: list[GemmConfig], num_rows: int) -> list[GemmConfig]:
    """Prefetching needs dependent launches, and helps only while memory bounds the GEMM. It adds no kernel variant."""
    if properties.capability < 90 or num_rows > MAX_PREFETCH_ROWS:
        return configs
    return configs + [config._replace(prefetches=True) for config in configs]


def fit_block_k(layout: LinearLayout, config: GemmConfig) -> GemmConfig:
    """Return `config` with a block_k that `layout` allows."""
    if layout.is_packed:  # packed weights are loaded with no mask
        padded_input_size = ceil_div(layout.input_size, MAX_GROUP_SIZE) * MAX_GROUP_SIZE
        return config._replace(block_k=math.gcd(config.block_k, padded_input_size))
    return config._replace(block_k=layout.group_size or config.block_k)


def _fit_shared_memory(
    properties: DeviceProperties, layout: LinearLayout, input_bytes: int, config: GemmConfig
) -> GemmConfig:
    """Lower `config.num_stages` until the pipeline's buffers fit."""
    weight_bits = layout.bits_per_weight if layout.is_packed else 8 * input_bytes
    stage_bytes = config.block_k * (config.block_m * input_bytes + config.block_n * weight_bits // 8)
    if layout.group_size:
        stage_bytes += 4 * (config.block_n * config.block_k // layout.group_size + config.block_m)
    return config._replace(num_stages=properties.get_num_stages(config.num_stages, stage_bytes, _EPILOGUE_SHARED_BYTES))
