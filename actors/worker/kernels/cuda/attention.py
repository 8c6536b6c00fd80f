"""The attention op: RoPE and the cache write, then the Triton kernels or cuDNN, as the autotuner chose."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from actors.common.math_utils import ceil_div
from actors.worker.kernels.cuda import sdpa_ranges
from actors.worker.kernels.cuda.activations import CudaActivations, get_ungated_sums
from actors.worker.kernels.cuda.attention_tuning import (
    MAX_SMALL_DECODE_TOKENS,
    AttentionOp,
    AttentionWorkload,
    LibraryAttention,
    get_max_tile_size,
)
from actors.worker.kernels.cuda.autotuner import Autotuner
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.kv_cache import (
    KVCache,
    apply_rope_and_cache,
    get_query_stride,
    make_attention_constants,
)
from actors.worker.kernels.cuda.metadata import AttentionMetadata, AttentionPolicy
from actors.worker.kernels.cuda.paged_attention import (
    AttentionInputs,
    allocate_attention_outputs,
    launch_paged_attention,
    merge_attention_splits,
)
from actors.worker.kernels.cuda.sdpa import run_sdpa
from actors.worker.kernels.cuda.work_partition import TilePolicy
from actors.worker.kernels.specs import AttentionSpec, RMSNormParams

DECODE_PROGRAMS_PER_SM = 4
PREFILL_PROGRAMS_PER_SM = 2
MIN_BLOCKS_PER_PREFILL_ITEM = 32


def make_attention_policy(
    properties: DeviceProperties, specs: Collection[AttentionSpec], dtype: torch.dtype
) -> AttentionPolicy:
    """Return the tile and split sizes that all layers of a model share."""
    num_kv_heads = min((spec.num_kv_heads for spec in specs), default=1)
    decode_tile_size = min((max(1, 16 * spec.num_kv_heads // spec.num_heads) for spec in specs), default=1)
    prefill_tile_size = max((get_max_tile_size(spec, dtype) for spec in specs), default=1)
    num_decode_items = ceil_div(DECODE_PROGRAMS_PER_SM * properties.num_sms, num_kv_heads)
    num_prefill_items = ceil_div(PREFILL_PROGRAMS_PER_SM * properties.num_sms, num_kv_heads)
    return AttentionPolicy(
        decode=TilePolicy(decode_tile_size, num_decode_items, min_blocks_per_item=1),
        prefill=TilePolicy(prefill_tile_size, num_prefill_items, MIN_BLOCKS_PER_PREFILL_ITEM),
    )


def attention(
    properties: DeviceProperties,
    autotuner: Autotuner,
    metadata: AttentionMetadata,
    qkv: CudaActivations,
    spec: AttentionSpec,
    kv_cache: KVCache,
    cos_sin_cache: Tensor,
    norms: Sequence[RMSNormParams],
    sinks: Tensor | None,
) -> CudaActivations:
    layer = make_attention_constants(spec, kv_cache, metadata.num_cache_groups)
    margin = sdpa_ranges.get_row_margin() if metadata.sdpa_ranges else 0
    storage = cos_sin_cache.new_empty(qkv.num_rows + 2 * margin, get_query_stride(spec), dtype=qkv.dtype)
    queries = storage[margin : margin + qkv.num_rows]
    sums = get_ungated_sums(properties, qkv)
    apply_rope_and_cache(properties, metadata, sums, queries, kv_cache, layer, cos_sin_cache, norms)
    inputs = AttentionInputs(spec, layer, metadata, queries, kv_cache, sinks)
    outputs = allocate_attention_outputs(inputs)
    op = AttentionOp(spec, qkv.dtype, kv_cache.key_cache.dtype, metadata.policy, AttentionWorkload.PREFILL)
    if len(metadata.prefill_items):
        config = autotuner.select_config(op, layer=None)
        first_item = 0
        if metadata.sdpa_ranges:
            long_config = autotuner.select_config(op._replace(workload=AttentionWorkload.LONG_PREFILL), layer=None)
            if long_config is LibraryAttention.CUDNN:
                first_item = metadata.num_sdpa_items
                for sdpa_range in metadata.sdpa_ranges:
                    run_sdpa(inputs, sdpa_range, outputs.final)
            else:
                config = long_config
        launch_paged_attention(properties, inputs, outputs, config, is_prefill=True, first_item=first_item)
    workload = (
        AttentionWorkload.SMALL_DECODE if qkv.num_rows <= MAX_SMALL_DECODE_TOKENS else AttentionWorkload.LARGE_DECODE
    )
    config = autotuner.select_config(op._replace(workload=workload), layer=None)
    launch_paged_attention(properties, inputs, outputs, config, is_prefill=False)
    merge_attention_splits(properties, inputs, outputs)
    return CudaActivations.from_tensor(outputs.final)
