"""Adapters on two tensor-parallel ranks, and their transfer from rank 0."""

import random
from functools import partial
from unittest.mock import Mock, call

import pytest
import torch
import zmq

from actors.common.ipc import bind_router_socket
from actors.protocol.lora import AdapterFiles
from actors.worker.broadcast import BroadcastingRunner, run_follower_loop
from actors.worker.kernels.dummy_batch import make_dummy_batch
from tests.lora.adapters import compute_expected_logits
from tests.lora.ranks import compute_last_logits
from tests.worker.ranks import run_on_ranks
from tests.worker.runner_utils import make_random_sequences


@pytest.mark.slow
def test_two_ranks_match_peft_for_mixed_batch_and_merged_adapter(tiny_llama, tmp_path):
    sequences = make_random_sequences(7, 3, 19, 4)
    directories = tiny_llama.adapter_directories
    compute_mixed = partial(compute_last_logits, directories, sequences, [0, 1, 2, -1])
    compute_merged = partial(compute_last_logits, [], sequences, [-1] * 4)
    cases = {
        "mixed": (compute_mixed, tiny_llama.directory, {"enable_lora": True, "max_lora_rank": 24}),
        "merged": (compute_merged, directories[0], {}),
    }
    results = run_on_ranks(2, tmp_path, cases)
    models = {"mixed": [*tiny_llama.peft_models, tiny_llama.model], "merged": tiny_llama.peft_models[:1] * 4}
    for name in cases:
        expected = compute_expected_logits(models[name], sequences)[:, -1]
        torch.testing.assert_close(results[name], expected, atol=1e-4, rtol=0)


def test_follower_receives_each_adapter_intact_before_next_batch():
    socket, endpoint = bind_router_socket(zmq.Context.instance(), "127.0.0.1")
    socket.rcvtimeo = 30_000
    leader = Mock()
    runner = BroadcastingRunner(leader, [endpoint])
    all_files = [AdapterFiles(b"{}", random.Random(size).randbytes(size)) for size in (600_000, 10)]
    for slot, files in enumerate(all_files):
        runner.load_adapter(slot, files).result()
    runner.forward(make_dummy_batch([1], block_size=16))
    follower = Mock(**{"execute_follower_step.side_effect": InterruptedError})
    with socket, pytest.raises(InterruptedError):
        run_follower_loop(follower, socket)
    expected = [call(slot, files) for slot, files in enumerate(all_files)]
    assert follower.load_adapter.call_args_list == leader.load_adapter.call_args_list == expected
