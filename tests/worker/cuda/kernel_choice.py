"""Makes small test batches take the CUDA backend's paths that only tuning or large batches select."""

import random
from enum import Enum

import torch

from actors.worker.kernels.cuda import executor, sdpa, sdpa_ranges
from actors.worker.kernels.cuda.autotuner import Autotuner


def force_kernel_choice(monkeypatch, choice):
    """`choice` is "default", "library" (cuBLAS and cuDNN, with no graph padding) or "random" (for each call)."""
    if choice == "random":
        select_configs(monkeypatch, random.Random(0).choice)
    elif choice == "library":
        select_library_configs(monkeypatch)
        monkeypatch.setattr(executor, "CUDA_GRAPH_SIZES", (1, 2))
        shrink_sdpa_ranges(monkeypatch)


def select_configs(monkeypatch, choose):
    """Make the autotuner return `choose(candidates)`."""
    monkeypatch.setattr(Autotuner, "select_config", lambda self, op, layer: choose(op.list_configs(self._properties)))


def select_library_configs(monkeypatch):
    rng = random.Random(0)
    select_configs(
        monkeypatch,
        lambda configs: rng.choice([config for config in configs if isinstance(config, Enum)] or configs[:1]),
    )


def shrink_sdpa_ranges(monkeypatch):
    monkeypatch.setattr(sdpa_ranges, "QUERY_MULTIPLE", 64)
    monkeypatch.setattr(sdpa_ranges, "SEGMENT_LENGTHS", (128, 64))
    monkeypatch.setattr(sdpa_ranges, "MIN_NUM_PAIRS", 2000)
    monkeypatch.setattr(sdpa_ranges, "MIN_USEFUL_FRACTION", 0)
    emulate_cudnn(monkeypatch)


def emulate_cudnn(monkeypatch):
    """With no GPU, torch's CPU attention stands in for cuDNN. It returns the same log-sum-exp."""

    def call_cpu_attention(query, key, value, scale, is_causal):
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=is_causal, scale=scale
        )

    if not torch.cuda.is_available():
        monkeypatch.setattr(sdpa, "call_cudnn_attention", call_cpu_attention)
