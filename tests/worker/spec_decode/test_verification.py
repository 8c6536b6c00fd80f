"""Draft verification in the model runner, on each backend."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from actors.protocol.runner import DRAFT_REQUEST_DTYPE, NO_NEXT_TOKEN, StateIndices
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.executor import BatchOverrides
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.load_plan import plan_model_load
from tests.worker.checkpoints import save_checkpoint
from tests.worker.cuda.test_backend import EmulatedGraphPool
from tests.worker.families import save_family
from tests.worker.runner_utils import (
    make_batch,
    make_random_sequences,
    make_runner,
    make_runner_batch,
    make_settings,
    to_int32_array,
)

CUDA_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL_CACHE = {"kv_cache_memory_bytes": 2**23}
BACKENDS = {
    "cpu": (None, SMALL_CACHE),
    "reference": (ReferenceBackend, SMALL_CACHE),
    "cuda": (CudaBackend, SMALL_CACHE | {"device": CUDA_DEVICE}),
}


def make_backend_runner(directory, backend):
    backend_class, settings = BACKENDS[backend]
    return make_runner(directory, backend_class, **settings)


def to_device(runner, values):
    return torch.tensor(values, dtype=torch.int32, device=runner.backend.device)


def accept_drafts(runner, batch, sampled_ids):
    runner.forward(batch)
    runner.get_logits()
    if isinstance(runner.backend, CudaBackend) and CUDA_DEVICE == "cpu":  # on a GPU, warm-up has captured them
        runner.executor._acceptor.capture_graphs(EmulatedGraphPool(runner.executor))
    if runner.capacity.supports_overlap:
        runner.executor.store_sampled_tokens(to_device(runner, sampled_ids))
    return runner.executor.accept_drafts(batch, to_device(runner, sampled_ids))


@pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.slow)])
def test_replayed_recurrent_state_is_bitwise_equal_to_plain_decoding(tmp_path, triton_interpreter, backend):
    save_family(tmp_path, "qwen3.5", num_hidden_layers=2, layer_types=["linear_attention"] * 2)
    sequences = [[5, 6, 7, 8], [9, 10], [11, 12, 13]]
    valid_lengths = [3, 1, 3]

    def read_states(runner):
        runner.forward(make_runner_batch(runner, [([1], 0)], [[3]], [3]))  # follows the replay on its stream
        runner.get_logits()
        return [tensor.clone() for layer in runner.model.layers for tensor in tree_leaves(layer.attention.states)]

    runner = make_backend_runner(tmp_path, backend)
    for position in range(max(valid_lengths)):
        indices = [index for index, length in enumerate(valid_lengths) if position < length]
        queries = [([sequences[index][position]], position) for index in indices]
        runner.forward(make_runner_batch(runner, queries, [[index] for index in indices], indices))
        runner.get_logits()
    expected = read_states(runner)

    batch = make_runner_batch(runner, [(token_ids, 0) for token_ids in sequences], [[0], [1], [2]], [0, 1, 2])
    batch.state_indices[:, StateIndices._fields.index("output_token_count")] = 1
    batch.logits_indices = np.arange(9, dtype=np.int32)
    batch.draft_counts = to_int32_array([3, 1, 2])
    accept_drafts(runner, batch, [6, 7, 0, 0, 0, 0, 12, 13, 0])
    tolerance = 1e-4 if backend == "reference" else 0  # the reference computes several tokens as one chunk
    torch.testing.assert_close(read_states(runner), expected, atol=tolerance, rtol=0)


def test_load_plan_counts_draft_records(tmp_path, triton_interpreter):
    save_family(tmp_path, "qwen3.5", num_hidden_layers=1, layer_types=["linear_attention"])
    runner = make_backend_runner(tmp_path, "cuda")
    runner.forward(make_runner_batch(runner, [([1], 0)], [[0]], [0]))
    [layer] = runner.backend.recurrent_replay._layers.values()
    plain_plan, plan = (
        plan_model_load(make_settings(tmp_path, device=CUDA_DEVICE, speculation=speculation), backend_class=CudaBackend)
        for speculation in (False, True)
    )
    record_bytes = layer.conv_inputs.nbytes + layer.conv_outputs.nbytes + layer.ba.nbytes
    assert plan.weight_bytes == plain_plan.weight_bytes + record_bytes


def test_accept_drafts_on_cuda_matches_host(tmp_path, triton_interpreter):
    save_checkpoint(tmp_path, num_hidden_layers=1)
    batch = make_batch([([5, 6, 7], 3), ([8, 9], 0), ([10], 7), ([11, 12, 13, 14], 2)], [[0], [1], [2], [3]])
    batch.logits_indices = to_int32_array([0, 1, 2, 5, 7, 8, 9])
    batch.draft_counts = to_int32_array([2, 0, 0, 2])
    batch.next_token_ids = to_int32_array([NO_NEXT_TOKEN, 30, NO_NEXT_TOKEN, NO_NEXT_TOKEN])
    batch.draft_requests = np.array([(2**64 - 3, 0, 3, 0, 0, 1, 0), (77, 3, 3, 0, 0, 1, 0)], DRAFT_REQUEST_DTYPE)
    actual, expected = (
        accept_drafts(make_backend_runner(tmp_path, backend), batch, [6, 20, 21, 22, 13, 14, 23])
        for backend in ("cuda", "reference")
    )
    assert expected.anchor_ids.tolist() == [20, 23]
    valid_rows = [0, 1, 3, 4, 5, 6, 7, 8, 9]
    for anchors in (actual, expected):
        assert anchors.shifted_input_ids[valid_rows].tolist() == [6, 20, 9, 30, 22, 12, 13, 14, 23]
    assert actual.batch_position_offsets.tolist() == [0] * 4
    for name in ("last_token_indices", "anchor_ids", "position_offsets", "gumbel_seeds"):
        assert getattr(actual, name).tolist() == getattr(expected, name).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_launch_with_overrides_equals_corrected_batch(tmp_path, triton_interpreter, backend):
    """The first query moves back into the previous KV cache block."""
    save_checkpoint(tmp_path, num_hidden_layers=1)
    runner = make_backend_runner(tmp_path, backend)
    length = runner.capacity.block_size - 1
    block_tables = [[2, 0], [1, 3]]
    runner.forward(make_batch([(token_ids, 0) for token_ids in make_random_sequences(length, 3)], block_tables))
    runner.get_logits()
    overrides = BatchOverrides(to_device(runner, [5, 6, 7]), to_device(runner, [4, 0]))
    runner.executor.launch_with_overrides(make_batch([([0, 0], length + 4), ([0], 3)], block_tables), overrides)
    actual = runner.executor.get_logits().clone()
    batch = make_batch([([5, 6], length), ([7], 3)], block_tables)
    runner.forward(batch)
    torch.testing.assert_close(actual, runner.get_logits())
