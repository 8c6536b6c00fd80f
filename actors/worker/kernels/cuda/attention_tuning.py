"""The attention configurations among which the autotuner chooses, and the batches on which it times them."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.worker.kernels.cuda import sdpa_ranges
from actors.worker.kernels.cuda.autotuner import Benchmark, select_check_rows
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.kv_cache import (
    KVCache,
    allocate_kv_cache,
    get_padded_head_size,
    get_query_stride,
    make_attention_constants,
)
from actors.worker.kernels.cuda.metadata import AttentionPolicy, MetadataBuffer
from actors.worker.kernels.cuda.paged_attention import (
    AttentionInputs,
    PagedAttentionConfig,
    allocate_attention_outputs,
    get_block_m,
    launch_paged_attention,
    merge_attention_splits,
)
from actors.worker.kernels.cuda.sdpa import run_sdpa, supports_sdpa
from actors.worker.kernels.cuda.triton_utils import next_power_of_2
from actors.worker.kernels.cuda.work_partition import BLOCK_SIZE
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.specs import AttentionSpec

MAX_SMALL_DECODE_TOKENS = 16
TOLERANCE = 0.03


class BatchSize(NamedTuple):
    num_seqs: int
    query_len: int
    num_computed_tokens: int


class AttentionWorkload(Enum):
    SMALL_DECODE = auto()
    LARGE_DECODE = auto()
    PREFILL = auto()
    LONG_PREFILL = auto()

    @property
    def is_prefill(self) -> bool:
        return self in (AttentionWorkload.PREFILL, AttentionWorkload.LONG_PREFILL)


BATCH_SIZES = {
    AttentionWorkload.SMALL_DECODE: BatchSize(num_seqs=1, query_len=1, num_computed_tokens=4000),
    AttentionWorkload.LARGE_DECODE: BatchSize(num_seqs=192, query_len=1, num_computed_tokens=1000),
    AttentionWorkload.PREFILL: BatchSize(num_seqs=2, query_len=1024, num_computed_tokens=0),
    AttentionWorkload.LONG_PREFILL: BatchSize(num_seqs=1, query_len=4096, num_computed_tokens=4096),
}


class LibraryAttention(Enum):
    CUDNN = auto()


class AttentionOp(NamedTuple):
    spec: AttentionSpec
    dtype: torch.dtype
    cache_dtype: torch.dtype
    policy: AttentionPolicy
    workload: AttentionWorkload

    def list_configs(self, properties: DeviceProperties) -> list[PagedAttentionConfig | LibraryAttention]:
        configs: list[PagedAttentionConfig | LibraryAttention] = []
        for config in self._list_prefill_configs() if self.workload.is_prefill else self._list_decode_configs():
            configs.append(self._fit_shared_memory(properties, config))
        if self.workload is AttentionWorkload.LONG_PREFILL and supports_sdpa(self.spec, self.dtype):
            configs.append(LibraryAttention.CUDNN)
        return list(dict.fromkeys(configs))

    def build_benchmark(self, properties: DeviceProperties, layers: Sequence[None]) -> Benchmark:
        device = properties.device
        spec = replace(self.spec, gated=False, cache_group=0)
        size = BATCH_SIZES[self.workload]
        batch = make_dummy_batch([size.query_len] * size.num_seqs, BLOCK_SIZE, size.num_computed_tokens)
        num_blocks = batch.block_tables.size
        batch.block_tables = np.random.default_rng(0).permutation(num_blocks).reshape(batch.block_tables.shape)
        num_tokens = len(batch.input_ids)
        limits = BatchLimits(num_tokens, size.num_seqs, size.num_seqs, max_blocks_per_seq=num_blocks // size.num_seqs)
        ranges = sdpa_ranges.select_sdpa_ranges(batch, limits.max_blocks_per_seq)
        metadata = MetadataBuffer(device, limits, num_tokens, self.policy).write(batch, None, ranges)
        # Several caches keep a small batch from being served from L2.
        num_caches = 8 if self.workload is AttentionWorkload.SMALL_DECODE else 1
        caches = [self._make_random_cache(num_blocks, device) for _ in range(num_caches)]
        queries = torch.randn(num_tokens, get_query_stride(spec), dtype=self.dtype, device=device)
        layer = make_attention_constants(spec, caches[0], num_cache_groups=1)

        def run(config: PagedAttentionConfig | LibraryAttention, call_index: int) -> Tensor:
            inputs = AttentionInputs(spec, layer, metadata, queries, caches[call_index % num_caches], sinks=None)
            outputs = allocate_attention_outputs(inputs)
            if isinstance(config, LibraryAttention):
                run_sdpa(inputs, ranges[0], outputs.final)  # the workload's lengths need no padding rows
            else:
                launch_paged_attention(properties, inputs, outputs, config, self.workload.is_prefill)
                merge_attention_splits(properties, inputs, outputs)
            return outputs.final

        check_rows = select_check_rows(num_tokens, device)
        expected = []
        for row in check_rows.tolist():
            block_table = torch.tensor(batch.block_tables[0, row // size.query_len], device=device)
            expected.append(
                _compute_expected_row(spec, queries[row], caches[0], block_table, batch.positions.item(row))
            )
        return Benchmark(run, check_rows, torch.stack(expected), TOLERANCE)

    def _list_decode_configs(self) -> list[PagedAttentionConfig]:
        tile_size = self.policy.decode.tile_size
        warp_counts = [4, 2]
        # A single warp converts 8-bit keys in its registers, without staging them in shared memory.
        if self.dtype.itemsize == 2 and self.spec.head_size <= 128 and get_block_m(self.spec, tile_size) == 16:
            warp_counts = [1, 2, 4] if self.cache_dtype.itemsize == 1 else [4, 2, 1]
        configs = [
            PagedAttentionConfig(tile_size, BLOCK_SIZE, warps, stages) for warps in warp_counts for stages in (3, 5)
        ]
        if self.workload is AttentionWorkload.SMALL_DECODE:
            configs += [config._replace(num_prefetch_blocks=2) for config in configs]
        return configs

    def _list_prefill_configs(self) -> list[PagedAttentionConfig]:
        tile_size = min(self.policy.prefill.tile_size, get_max_tile_size(self.spec, self.dtype))
        if get_block_m(self.spec, tile_size) < 128:
            warp_counts = (8, 4) if self.spec.head_size > 128 else (4, 8)  # four warps spill such heads' accumulators
            return [
                PagedAttentionConfig(tile_size, BLOCK_SIZE, warps, stages) for warps in warp_counts for stages in (3, 5)
            ]
        return [
            PagedAttentionConfig(tile_size, BLOCK_SIZE, num_warps=8, num_stages=3),
            PagedAttentionConfig(tile_size, BLOCK_SIZE, num_warps=8, num_stages=5),
            PagedAttentionConfig(tile_size, BLOCK_SIZE, num_warps=8, num_stages=4, max_registers=128),
            PagedAttentionConfig(tile_size, BLOCK_SIZE, num_warps=4, num_stages=4),
            PagedAttentionConfig(max(1, tile_size // 2), BLOCK_SIZE, num_warps=4, num_stages=4),
        ]

    def _fit_shared_memory(self, properties: DeviceProperties, config: PagedAttentionConfig) -> PagedAttentionConfig:
        """Lower `block_n` for wide heads, and then `num_stages`, until the pipeline's buffers fit."""
        head_size = get_padded_head_size(self.spec)
        head_bytes = head_size * self.dtype.itemsize
        block_n = max(16, min(config.block_n, next_power_of_2(properties.shared_memory_bytes // 12 // head_bytes)))
        num_converted_tiles = 2 if self.cache_dtype.itemsize == 1 else 1
        reserved_bytes = (
            get_block_m(self.spec, config.tokens_per_program) + num_converted_tiles * block_n
        ) * head_bytes
        stage_bytes = 2 * block_n * head_size * self.cache_dtype.itemsize
        num_stages = properties.get_num_stages(config.num_stages, stage_bytes, reserved_bytes)
        return config._replace(block_n=block_n, num_stages=num_stages)

    def _make_random_cache(self, num_blocks: int, device: torch.device) -> KVCache:
        cache = allocate_kv_cache(self.spec, num_blocks, self.cache_dtype, device)
        magnitude = 1.0 if cache.key_scales is None else 20.0
        for tensor in (cache.key_cache, cache.value_cache):
            tensor.copy_(torch.randn_like(tensor, dtype=self.dtype) * magnitude)
        for scales in (cache.key_scales, cache.value_scales):
            if scales is not None:
                scales.uniform_(0.5 / magnitude, 1 / magnitude)
        return cache


def get_max_tile_size(spec: AttentionSpec, dtype: torch.dtype) -> int:
    """Return the prefill tokens whose queries, for one KV head, fill 128 rows or 32 KiB."""
    num_rows = min(128, 2**15 // (next_power_of_2(spec.head_size) * dtype.itemsize))
    return max(1, num_rows * spec.num_kv_heads // spec.num_heads)


def _compute_expected_row(
    spec: AttentionSpec, query: Tensor, cache: KVCache, block_table: Tensor, position: int
) -> Tensor:
    start = max(0, position + 1 - spec.sliding_window) if spec.sliding_window else 0

    def gather(tensor: Tensor, scales: Tensor | None) -> Tensor:
        blocks = tensor.view(torch.uint8)[block_table].view(tensor.dtype).float()
        if scales is not None:
            blocks *= scales[block_table][..., None]
        return blocks.transpose(0, 1).flatten(1, 2)[:, start : position + 1]

    queries = query.float().view(spec.num_kv_heads, -1, spec.head_size)
    scores = queries @ gather(cache.key_cache, cache.key_scales).mT * spec.scale
    return (scores.softmax(-1) @ gather(cache.value_cache, cache.value_scales)).flatten()
