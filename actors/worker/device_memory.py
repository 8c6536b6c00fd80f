"""Measures the memory that a rank has available, and the peak memory of a forward pass."""

from hashlib import sha256
from pathlib import Path

import numpy as np
import psutil
import torch

from actors.settings import ModelSettings
from actors.worker.distributed import all_gather_int
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.executor import BatchLimits, ModelExecutor
from actors.worker.layers.cache import KVCacheConfig
from actors.worker.models.causal_lm import CausalLM
from actors.worker.spec_decode.draft_runners import DraftRunner

GIB = 2**30
GPU_RESERVED_BYTES = 3 * GIB // 2  # for the CUDA context, NCCL's buffers, CUDA graphs and allocator overhead
FRAGMENTATION_FACTOR = 2  # forward passes of other sizes fragment the allocator's pool
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def get_available_memory(settings: ModelSettings, device: torch.device) -> int:
    """Return the bytes that every rank can still allocate. Ranks on one device divide it evenly. A collective call."""
    if device.type == "cpu":
        return min(all_gather_int(get_available_host_memory())) // settings.tensor_parallel_size
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    device_id = int.from_bytes(sha256(uuid.encode()).digest()[:8], signed=True)
    torch.cuda.empty_cache()
    num_ranks_on_device = all_gather_int(device_id).count(device_id)
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    budget_bytes = int(total_bytes * settings.gpu_memory_utilization) // num_ranks_on_device
    available_bytes = min(budget_bytes - torch.cuda.memory_reserved(device), free_bytes // num_ranks_on_device)
    return min(all_gather_int(available_bytes - GPU_RESERVED_BYTES))


def get_available_host_memory() -> int:
    """Return the available bytes within any cgroup limit. The page cache counts as available, as it is reclaimable."""
    available_bytes = psutil.virtual_memory().available
    limit_path = CGROUP_DIRECTORY / "memory.max"
    limit = limit_path.read_text().strip() if limit_path.exists() else "max"
    if not limit.isdigit():
        return available_bytes
    usage = dict(line.split() for line in (CGROUP_DIRECTORY / "memory.stat").read_text().splitlines())
    return min(available_bytes, int(limit) - int(usage["anon"]) - int(usage["shmem"]))


def profile_peak_memory(
    model: CausalLM, limits: BatchLimits, autotune_kernels: bool, drafter: DraftRunner | None = None
) -> int:
    """Return the GPU bytes to reserve for activations, by running the largest forward pass. A collective call."""
    backend = model.backend
    max_model_len = limits.max_blocks_per_seq * backend.block_size
    model.allocate_kv_cache(
        KVCacheConfig([1] * limits.num_cache_groups, num_state_slots=1, max_model_len=max_model_len)
    )
    executors = [backend.create_executor(model, limits), *(drafter.create_executors(limits) if drafter else [])]
    # Each executor's graphs have their own memory pool, so the peaks add up.
    peak_bytes = sum(_measure_peak_bytes(executor, backend.block_size, autotune_kernels) for executor in executors)
    return max(all_gather_int(FRAGMENTATION_FACTOR * peak_bytes))


def _measure_peak_bytes(executor: ModelExecutor, block_size: int, autotune_kernels: bool) -> int:
    limits = executor.limits
    if autotune_kernels:  # first, because the choices affect the peak; later executors of the backend share them
        executor.tune_kernels()
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    query_len = min(limits.max_num_tokens, limits.max_blocks_per_seq * block_size)
    query_lens = [query_len] * min(limits.max_num_seqs, limits.max_num_tokens // query_len)
    batch = make_dummy_batch(query_lens, block_size, num_cache_groups=limits.num_cache_groups)
    if limits.max_loras:  # with adapters, a gated layer stores its output before the activation
        batch.lora_slots = np.zeros_like(batch.seq_lens)
    executor.launch_forward(batch)
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - baseline_bytes
