"""Accuracy, memory and throughput of each quantization scheme. Accuracy is the KL divergence from float32."""

import argparse
import gc
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actors.engine.core import EngineCore
from actors.protocol.request import SamplingParams
from actors.settings import ModelSettings
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.specs import RMSNormParams
from actors.worker.model_runner import TorchModelRunner
from benchmarks.engine import measure_burst
from benchmarks.harness import servers
from benchmarks.harness.fake_runner import load_tokenizer
from serve_app.bench import report
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import read_prompts

NON_WEIGHT_ATTRIBUTES = {"cache", "states", "cos_sin_cache"}
MAX_TOKENS_PER_TEXT = 256
THROUGHPUT_PROMPT_TOKENS = 32


def read_texts(path: Path, settings: ModelSettings, num_tokens: int) -> list[list[int]]:
    """Return the token ids of text prefixes in a fixed random order, at most `num_tokens` in total.

    The texts are the prompts of a .jsonl file, or the paragraphs of any other file.
    """
    texts = read_prompts(path) if path.suffix == ".jsonl" else path.read_text("utf-8-sig").split("\n\n")
    tokenizer = load_tokenizer(settings)
    sequences = []
    num_remaining = num_tokens
    for index in np.random.default_rng(0).permutation(len(texts)):
        token_ids = tokenizer.encode(texts[index]).ids[: min(MAX_TOKENS_PER_TEXT, num_remaining)]
        if token_ids:
            sequences.append(token_ids)
            num_remaining -= len(token_ids)
    return sequences


def iter_logprobs(runner: TorchModelRunner, sequences: list[list[int]]) -> Iterator[torch.Tensor]:
    """Yield the logprobs at every position of each sequence, with shape [num_tokens, vocab_size]."""
    for token_ids in sequences:
        batch = make_dummy_batch(
            [len(token_ids)], runner.capacity.block_size, num_cache_groups=runner.limits.num_cache_groups
        )
        batch.input_ids[:] = token_ids
        batch.block_tables[:] = np.arange(batch.block_tables.shape[2])
        batch.logits_indices = batch.logits_indices[:0]
        batch.prompt_logprob_indices = batch.positions
        runner.forward(batch)
        runner.get_logits()
        yield torch.cat([logits.log_softmax(1).cpu() for logits in runner.iter_prompt_logits()])


def compute_kl_divergence(logprobs: Iterator[torch.Tensor], reference_logprobs: list[torch.Tensor]) -> Row:
    """Return the mean of KL(reference || actual) and the top-1 agreement over all positions."""
    total_divergence = 0.0
    num_top_matches = 0
    for actual, reference in zip(logprobs, reference_logprobs, strict=True):
        total_divergence += float((reference.exp() * (reference - actual)).sum())
        num_top_matches += int((reference.argmax(1) == actual.argmax(1)).sum())
    num_positions = sum(map(len, reference_logprobs))
    return {"KL": f"{total_divergence / num_positions:.4f}", "same top %": 100 * num_top_matches / num_positions}


def get_weight_bytes(module: Any) -> int:
    """Return the size of the weight matrices under `module`, in whichever packed form the kernel backend stores."""
    if isinstance(module, torch.Tensor):
        return module.nbytes
    if isinstance(module, RMSNormParams):
        return 0
    if isinstance(module, list | tuple):
        return sum(map(get_weight_bytes, module))
    attributes = getattr(module, "__dict__", {})
    return sum(get_weight_bytes(value) for name, value in attributes.items() if name not in NON_WEIGHT_ATTRIBUTES)


def measure_memory(runner: TorchModelRunner) -> Row:
    model = runner.model
    layer_bytes = get_weight_bytes(model.layers)
    embedding_bytes = get_weight_bytes(model.embed_tokens)
    if model.lm_head is not model.embed_tokens:
        embedding_bytes += get_weight_bytes(model.lm_head)
    bf16_layer_bytes = torch.bfloat16.itemsize * sum(model.count_layer_params().values())
    return {
        "all weights MB": (layer_bytes + embedding_bytes) / 1e6,
        "layers / bf16": f"{layer_bytes / bf16_layer_bytes:.3f}",
        "KV bytes a token": sum(model.get_kv_cache_layout().block_bytes) // runner.capacity.block_size,
    }


def measure_throughput(runner: TorchModelRunner, settings: ModelSettings, batch_sizes: list[int]) -> Row:
    """Return the decode throughput at each batch size, computed from the median step time."""
    core = EngineCore(runner, settings)
    rng = np.random.default_rng(0)
    row = {}
    for batch_size in batch_sizes:
        prompts = rng.integers(runner.capacity.vocab_size, size=(batch_size, THROUGHPUT_PROMPT_TOKENS)).tolist()
        max_tokens = max(32, (MAX_TOKENS_PER_TEXT - THROUGHPUT_PROMPT_TOKENS) // batch_size)
        step_ms = measure_burst(core, prompts, SamplingParams(temperature=0, max_tokens=max_tokens))["step p50 ms"]
        row[f"tokens/s at {batch_size}"] = 1000 * batch_size / step_ms if step_ms else None
    return row


def load_runner(options: argparse.Namespace, **scheme_settings: str) -> tuple[TorchModelRunner, ModelSettings]:
    report.log_progress(f"loading with {scheme_settings}")
    overrides = {
        "max_num_seqs": max(options.streams, default=1),
        "max_model_len": MAX_TOKENS_PER_TEXT,
        "speculation": False,
        **dict(options.set),
        **scheme_settings,
        "tensor_parallel_size": 1,
    }
    settings = servers.read_settings(options.config, overrides).models[0]
    return TorchModelRunner(settings, 0, options.threads), settings


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="text, or JSON lines with `prompt` or `turns`; required for KL"
    )
    parser.add_argument("--tokens", type=parse_positive_int, default=4096, help="positions to compare")
    parser.add_argument(
        "--schemes", nargs="+", default=["none", "fp8", "int8", "int4", "none+int8"], help="WEIGHTS or WEIGHTS+CACHE"
    )
    parser.add_argument(
        "--streams", type=parse_positive_int, nargs="*", default=[1, 32], help="batch sizes; no value skips the timing"
    )
    parser.add_argument("--threads", type=parse_positive_int, default=os.cpu_count(), help="threads of a CPU model")
    servers.add_server_options(parser)
    options = parser.parse_args()
    sequences = []
    reference_logprobs = []
    if options.prompts:
        runner, settings = load_runner(options, dtype="float32", quantization="none", kv_cache_dtype="auto")
        sequences = read_texts(options.prompts, settings, options.tokens)
        reference_logprobs = list(iter_logprobs(runner, sequences))
        del runner
    rows = []
    for scheme in options.schemes:
        gc.collect()  # frees the previous model, which is in a reference cycle with its kernel backend
        quantization, _, kv_cache_dtype = scheme.partition("+")
        start_time = time.monotonic()
        runner, settings = load_runner(options, quantization=quantization, kv_cache_dtype=kv_cache_dtype or "auto")
        row = {"weights": quantization, "cache": settings.kv_cache_dtype, "load s": time.monotonic() - start_time}
        if sequences:
            row |= compute_kl_divergence(iter_logprobs(runner, sequences), reference_logprobs)
        rows.append(row | measure_memory(runner) | measure_throughput(runner, settings, options.streams))
        del runner
    report.write_report(options, rows)


if __name__ == "__main__":
    main()
