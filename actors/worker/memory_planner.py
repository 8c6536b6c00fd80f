"""Computes a runner's batch limits, and divides its memory among the KV cache pools."""

from bisect import bisect_right
from collections.abc import Callable

import torch

from actors.common.logging import logger
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError
from actors.protocol.runner import get_max_window_blocks
from actors.settings import ModelSettings
from actors.worker.device_memory import GIB
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.layers.cache import KVCacheConfig, KVCacheLayout

CPU_KV_CACHE_BYTES = 2 * GIB  # the default per replica, unless one full-length sequence needs more
CPU_SEQUENCE_SLOTS = 8  # the default CPU cache has this many sequence slots in addition to one full-length context
NUM_LOGIT_COPIES = 4  # at most this many [samples, vocab_size] tensors are alive during sampling and prompt logprobs
TYPICAL_SEQUENCE_LENGTH = 2048  # for dividing memory between full-attention blocks and sequence slots
MAX_RECORDED_DRAFTS = 128  # per step; their inputs take 0.24 GiB for Qwen3.5-27B in bfloat16
NUM_NOMINAL_BLOCKS = 2**16  # the size of cache group 0 if no layer uses it, so that its blocks take no memory


def compute_batch_limits(
    settings: ModelSettings, backend: KernelBackend, layout: KVCacheLayout, max_position_embeddings: int
) -> BatchLimits:
    max_model_len = settings.max_model_len or max_position_embeddings
    if max_model_len > max_position_embeddings:
        raise ModelLoadError(
            f"max_model_len {max_model_len} is more than the model's {max_position_embeddings} positions"
        )
    default_max_num_tokens = max(backend.default_max_num_batched_tokens, settings.max_num_seqs)
    max_num_tokens = settings.max_num_batched_tokens or default_max_num_tokens
    max_num_speculative_samples = min(max_num_tokens, 4 * backend.memory_bound_token_count)
    return BatchLimits(
        max_loras=settings.max_loras if settings.has_lora else 0,
        max_num_tokens=max_num_tokens,
        max_num_seqs=settings.max_num_seqs,
        max_num_samples=max(settings.max_num_seqs, max_num_speculative_samples),
        max_blocks_per_seq=ceil_div(max_model_len, backend.block_size),
        num_cache_groups=len(layout.block_bytes),
        max_num_recorded_drafts=MAX_RECORDED_DRAFTS if settings.speculation and layout.state_bytes else 0,
    )


class MemoryPlanner:
    """Sizes the cache pools of one rank.

    Full-attention layers need memory per token. Sliding-window and recurrent layers need memory per sequence: a
    sequence slot is one sequence's window blocks and recurrent state. Context lengths here are counted in blocks.

    If states and blocks share a pool, only one sequence slot is reserved, and the engine divides the rest at run time.
    """

    def __init__(
        self,
        settings: ModelSettings,
        backend: KernelBackend,
        layout: KVCacheLayout,
        limits: BatchLimits,
        *,
        vocab_size: int,
        max_position_embeddings: int,
    ) -> None:
        self._settings = settings
        self._backend = backend
        self._layout = layout
        self._blocks_per_state = layout.get_blocks_per_state(backend)
        self._limits = limits
        self._vocab_size = vocab_size
        self._requested_len = settings.max_model_len or max_position_embeddings
        self._max_context_blocks = limits.max_blocks_per_seq
        self._max_num_slots = 2 * limits.max_num_seqs  # the slots that running sequences do not use cache prefixes

    def determine_kv_cache_config(self, available_bytes: int) -> KVCacheConfig:
        """Divide `available_bytes`, the memory that remains after the weights and activations."""
        budget_bytes = self._get_cache_budget(self._subtract_reserved_bytes(available_bytes))
        max_num_slots = 1 if self._blocks_per_state else self._find_balanced_num_slots(budget_bytes)
        context_blocks = self._find_max_context_blocks(budget_bytes, max_num_slots)
        max_model_len = self._resolve_max_model_len(context_blocks, budget_bytes)
        num_slots = _find_max_fitting(
            max_num_slots, lambda count: self._get_required_bytes(context_blocks, count, context_blocks) <= budget_bytes
        )
        full_block_bytes = self._layout.block_bytes[0]
        if full_block_bytes:
            slot_bytes = self._get_required_bytes(0, num_slots, context_blocks)
            num_full_blocks = (budget_bytes - slot_bytes) // full_block_bytes
            if self._blocks_per_state:
                num_full_blocks -= num_full_blocks % self._blocks_per_state
        else:
            num_full_blocks = max(context_blocks, NUM_NOMINAL_BLOCKS)
        return self._build_config(num_full_blocks, num_slots, context_blocks, max_model_len)

    def get_cache_bytes(self, config: KVCacheConfig) -> int:
        pools = zip(config.num_blocks, self._layout.block_bytes, strict=True)
        block_pool_bytes = sum(num_blocks * block_bytes for num_blocks, block_bytes in pools)
        if self._blocks_per_state:
            return block_pool_bytes
        return block_pool_bytes + config.num_state_slots * self._layout.state_bytes

    def _build_config(
        self, num_full_blocks: int, num_slots: int, context_blocks: int, max_model_len: int
    ) -> KVCacheConfig:
        """Return pools with `num_slots` sequence slots, for sequences of at most `context_blocks` blocks."""
        block_size = self._backend.block_size
        num_batch_blocks = self._limits.max_num_tokens // block_size
        num_window_blocks = [
            min(num_slots * get_max_window_blocks(window, block_size) + num_batch_blocks, num_slots * context_blocks)
            for window in self._layout.sliding_windows
        ]
        num_state_slots = num_slots + 1 if self._layout.state_bytes else 0
        if self._blocks_per_state:
            num_state_slots += ceil_div(num_full_blocks, self._blocks_per_state)
            num_full_blocks = num_state_slots * self._blocks_per_state
        return KVCacheConfig([num_full_blocks, *num_window_blocks], num_state_slots, max_model_len)

    def _get_required_bytes(self, num_full_blocks: int, num_slots: int, context_blocks: int) -> int:
        max_model_len = context_blocks * self._backend.block_size
        return self.get_cache_bytes(self._build_config(num_full_blocks, num_slots, context_blocks, max_model_len))

    def _subtract_reserved_bytes(self, available_bytes: int) -> int:
        """Subtract the logits, and the cos/sin caches of the longest context that could fit."""
        logits_bytes = self._limits.max_num_samples * self._vocab_size * torch.float32.itemsize
        available_bytes -= NUM_LOGIT_COPIES * logits_bytes
        rope_bytes_per_block = self._layout.rope_bytes * self._backend.block_size
        context_blocks = _find_max_fitting(
            self._max_context_blocks,
            lambda count: self._get_required_bytes(count, 1, count) + count * rope_bytes_per_block <= available_bytes,
        )
        return max(0, available_bytes - context_blocks * rope_bytes_per_block)

    def _get_cache_budget(self, available_bytes: int) -> int:
        settings = self._settings
        if settings.kv_cache_memory_bytes:
            if settings.kv_cache_memory_bytes > available_bytes:
                raise ModelLoadError(
                    f"out of memory: kv_cache_memory_bytes is {settings.kv_cache_memory_bytes}, but {available_bytes} "
                    "bytes are available per rank after the weights; lower it, or set `quantization`"
                )
            return settings.kv_cache_memory_bytes
        if self._backend.device.type == "cuda":
            return available_bytes
        # Host memory is shared with other processes, so use over half of it only for an explicit max_model_len.
        context_blocks = self._max_context_blocks
        max_num_seqs = self._limits.max_num_seqs
        min_bytes = self._get_required_bytes(context_blocks, 1, context_blocks)
        default_bytes = max(
            CPU_KV_CACHE_BYTES // settings.tensor_parallel_size,
            self._get_required_bytes(context_blocks, min(CPU_SEQUENCE_SLOTS, max_num_seqs), context_blocks),
        )
        max_usable_bytes = self._get_required_bytes(max_num_seqs * context_blocks, self._max_num_slots, context_blocks)
        budget_bytes = min(default_bytes, max_usable_bytes, available_bytes // 2)
        if settings.max_model_len:
            return max(budget_bytes, min(min_bytes, available_bytes))
        return max(budget_bytes, min(min_bytes, available_bytes // 2))

    def _find_balanced_num_slots(self, budget_bytes: int) -> int:
        """Return how many sequences of TYPICAL_SEQUENCE_LENGTH fit, but at least one."""
        max_blocks = self._max_context_blocks
        typical_blocks = min(max_blocks, TYPICAL_SEQUENCE_LENGTH // self._backend.block_size)
        num_slots = _find_max_fitting(
            self._max_num_slots,
            lambda count: self._get_required_bytes(count * typical_blocks, count, max_blocks) <= budget_bytes,
        )
        return max(1, num_slots)

    def _find_max_context_blocks(self, budget_bytes: int, balanced_num_slots: int) -> int:
        """Return the longest context that fits.

        To fit one full-length sequence, give up at most half of the sequence slots, or all but one if `max_model_len`
        is set. If half is not enough, give up none.
        """
        max_blocks = self._max_context_blocks
        half_num_slots = ceil_div(balanced_num_slots, 2)
        if self._settings.max_model_len:
            min_num_slots = 1
        elif self._get_required_bytes(max_blocks, half_num_slots, max_blocks) <= budget_bytes:
            min_num_slots = half_num_slots
        else:
            min_num_slots = balanced_num_slots
        return _find_max_fitting(
            max_blocks, lambda count: self._get_required_bytes(count, min_num_slots, count) <= budget_bytes
        )

    def _resolve_max_model_len(self, context_blocks: int, budget_bytes: int) -> int:
        num_tokens = context_blocks * self._backend.block_size
        if num_tokens < (self._settings.max_model_len or 1):
            raise ModelLoadError(
                f"out of memory: the KV cache of {budget_bytes / GIB:.2f} GiB holds {num_tokens} tokens, and "
                f"max_model_len is {self._requested_len}; lower max_model_len, set `quantization`, or raise "
                "kv_cache_memory_bytes or gpu_memory_utilization"
            )
        if num_tokens < self._requested_len:
            logger.warning(
                "max_model_len is lowered from %d to %d to fit the KV cache", self._requested_len, num_tokens
            )
        return min(num_tokens, self._requested_len)


def _find_max_fitting(max_count: int, is_fitting: Callable[[int], bool]) -> int:
    """Return the largest count from 1 to `max_count` that the monotonic `is_fitting` accepts, or 0 if there is none."""
    return bisect_right(range(1, max_count + 1), False, key=lambda count: not is_fitting(count))
