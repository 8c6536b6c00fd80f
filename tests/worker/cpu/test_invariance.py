"""A token's logits are bit-identical for any batching, any number of threads and any stale cache contents."""

import numpy as np
import pytest
import torch

from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.model_runner import TorchModelRunner
from tests.worker.checkpoints import save_checkpoint
from tests.worker.families import save_family, save_mxfp4
from tests.worker.runner_utils import (
    compute_all_logits,
    make_random_sequences,
    make_runner,
    make_runner_batch,
    make_settings,
)

SLIDING_WINDOW_CONFIG = {
    "use_sliding_window": True,
    "sliding_window": 270,
    "max_window_layers": 1,
    "max_position_embeddings": 1024,
}
SEQUENCES = make_random_sequences(600, 77)
SETTINGS = [{"dtype": "bf16"}, {"quantization": "int8", "kv_cache_dtype": "int8"}, {"quantization": "fp8"}]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_checkpoint(directory, "qwen2", **SLIDING_WINDOW_CONFIG)
    return directory


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_logits_are_independent_of_batching_threads_and_stale_slots(model_directory, settings):
    assert_batch_invariant(model_directory, **settings)


@pytest.mark.parametrize("family", ["qwen3.5 moe", "gemma 4 moe", "gpt-oss"])
def test_logits_are_invariant_with_moe_recurrent_layers_and_sinks(tmp_path, family):
    if family == "gpt-oss":
        save_mxfp4(tmp_path, max_position_embeddings=1024)
    else:
        save_family(tmp_path, family, max_position_embeddings=1024)
    assert_batch_invariant(tmp_path, max_num_seqs=32)  # the sliding window pool must fit both sequences


def assert_batch_invariant(model_directory, **settings):
    baseline_runner = make_runner(model_directory, CpuBackend, **settings)
    expected = torch.cat([compute_all_logits(baseline_runner, [tokens], [250] * 3) for tokens in SEQUENCES])
    assert expected.isfinite().all()
    chunk_sizes_by_thread_count = {2: [128, 1, 2, 3, 7, 128, 128, 128], 5: np.random.default_rng(0).integers(1, 40, 28)}
    for num_threads, chunk_sizes in chunk_sizes_by_thread_count.items():
        runner = TorchModelRunner(make_settings(model_directory, **settings), 0, num_threads, CpuBackend)
        for block in (layer.attention for layer in runner.model.layers):
            (block.cache if hasattr(block, "cache") else block.states).fill_(0xFF)  # NaN in every float type
        assert torch.equal(compute_all_logits(runner, SEQUENCES, chunk_sizes), expected)


def test_attention_over_several_segments_matches_reference(model_directory):
    runner = TorchModelRunner(make_settings(model_directory), 0, 2, CpuBackend)
    actual = compute_all_logits(runner, SEQUENCES[:1], [250, 250, 97])
    expected = compute_all_logits(make_runner(model_directory), SEQUENCES[:1], [250] * 3)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_single_threaded_pass_completes_without_synchronization(model_directory):
    """A follower does not synchronize after the drafter's last pass, but rank 0 may wait for its all-reduce."""
    runner = TorchModelRunner(make_settings(model_directory), 0, 1, CpuBackend)
    logits = runner.executor._get_logits_view(1).fill_(torch.nan)
    runner.forward(make_runner_batch(runner, [(SEQUENCES[1][:6], 0)], [[0]], [0]))
    assert logits.isfinite().all()
