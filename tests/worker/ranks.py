"""Runs functions on the runners of a tensor-parallel group of processes."""

import os
from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from actors.errors import ModelLoadError
from actors.worker.kernels.cpu.backend import CpuBackend
from tests.worker.runner_utils import (
    compute_all_logits,
    make_random_sequences,
    make_runner,
    make_runner_batch,
    make_sampling_metadata,
)

SEQUENCES = make_random_sequences(45, 30)
PREFIX_LENGTH = 6  # short, because Triton's interpreter is slow
FAMILY_SEQUENCES = make_random_sequences(93, 30)  # the first has 43 prefill tokens and 50 decode tokens


class SharedMemoryBackend(CpuBackend):
    def create_executor(self, *arguments):
        executor = super().create_executor(*arguments)
        assert not executor.step_recording.segments  # no all-reduce uses gloo
        return executor


class GlooBackend(CpuBackend):
    """Simulates that rank 1 is on another machine."""

    def create_executor(self, *arguments):
        with patch("os.readlink", side_effect=FileNotFoundError) if dist.get_rank() else nullcontext():
            executor = super().create_executor(*arguments)
        assert executor.step_recording.segments
        return executor


def compute_logits(runner):
    return compute_all_logits(runner, SEQUENCES)


def compute_prefix_logits(runner):
    return compute_all_logits(runner, [SEQUENCES[0][:PREFIX_LENGTH]], (PREFIX_LENGTH - 1,))


def compute_family_logits(runner):
    return compute_all_logits(runner, FAMILY_SEQUENCES)


def sample_with_prompt_logprobs(runner):
    """Return a sampled token and the prompt logprobs, through the calls that the step loop makes."""
    batch = make_runner_batch(runner, [(SEQUENCES[1][:6], 0)], [[0]], [0], prompt_logprobs=True)
    if runner.rank:
        return runner.execute_follower_step(batch)
    runner.forward(batch)
    output = runner.sample(make_sampling_metadata(1, temperature=1, prompt_target_ids=batch.input_ids[::-1].copy()))()
    return torch.tensor([*output.token_ids, *output.prompt_logprobs.token_logprobs], dtype=torch.float32)


def run_on_ranks(tp_size, output_directory, cases):
    """Run each (function, model directory, settings) of `cases`. Return rank 0's results or ModelLoadError messages."""
    mp.spawn(_run_rank, (tp_size, output_directory, cases), tp_size)
    return torch.load(output_directory / "results.pt")


def _run_rank(rank, tp_size, output_directory, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{output_directory / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), tp_size, rank)
    results = {}
    for name, (function, model_directory, settings) in cases.items():
        try:
            results[name] = function(make_runner(model_directory, rank=rank, tensor_parallel_size=tp_size, **settings))
        except ModelLoadError as error:
            results[name] = str(error)
    if rank == 0:
        torch.save(results, output_directory / "results.pt")
    dist.barrier()
    os._exit(0)  # a thread that still frees a tensor while Python shuts down would abort the process
