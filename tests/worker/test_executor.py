"""`ModelExecutor` and `call_torch`, on every backend."""

from types import SimpleNamespace

import pytest
import torch

from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.kernels.specs import RMSNormParams
from tests.worker.runner_utils import make_batch, to_int32_array

VOCAB_SIZE = 50
HIDDEN_SIZE = 40
LIMITS = BatchLimits(max_num_tokens=16, max_num_seqs=2, max_num_samples=8, max_blocks_per_seq=2)
TOKEN_IDS = [3, 1, 4, 1, 5]


@pytest.fixture(params=[ReferenceBackend, CpuBackend, CudaBackend], ids=["reference", "cpu", "cuda"])
def backend(request):
    device = "cpu"
    if request.param is CudaBackend:
        request.getfixturevalue("triton_interpreter")
        device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    return request.param(torch.device(device), torch.float32, num_threads=2)


def create_executor(backend, body=lambda x: x, transform_logits=lambda x: x):
    """Return an executor for `body` between a random embedding and its tied lm_head, and the embedding's weight."""
    weight = torch.randn(VOCAB_SIZE, HIDDEN_SIZE)
    embedding = backend.pack_embedding(weight.to(backend.device))
    model = SimpleNamespace(
        forward=lambda: body(backend.embed(embedding, 0)),
        compute_logits=lambda hidden_states: transform_logits(backend.compute_logits(hidden_states, embedding)),
    )
    executor = backend.create_executor(model, LIMITS)
    if backend.device.type == "cuda":
        executor.warm_up()  # captures the CUDA graphs
    return executor, weight


def launch_tokens(executor, token_ids):
    executor.launch_forward(make_batch([(token_ids, 0)], [[0]]))


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=1e-4)


def test_gather_hidden_states_returns_a_copy_of_the_requested_rows(backend):
    executor, weight = create_executor(backend)
    launch_tokens(executor, TOKEN_IDS)
    hidden_states = executor.gather_hidden_states(to_int32_array([4, 0, 2]))
    launch_tokens(executor, [9] * 5)
    executor.get_logits()
    assert_close(hidden_states, weight[[5, 3, 4]])
    assert executor.gather_hidden_states(to_int32_array([])).shape == (0, HIDDEN_SIZE)


def test_executors_share_a_backend_without_invalidating_results(backend):
    first_executor, first_weight = create_executor(backend)
    second_executor, second_weight = create_executor(backend)
    launch_tokens(first_executor, TOKEN_IDS)
    launch_tokens(second_executor, [7, 8])
    first_logits = first_executor.get_logits()
    assert_close(second_executor.get_logits(), second_weight[[8]] @ second_weight.T)
    assert_close(first_logits, first_weight[[5]] @ first_weight.T)
    assert_close(first_executor.compute_logits_at(to_int32_array([0, 2])), first_weight[[3, 4]] @ first_weight.T)
    assert_close(second_executor.gather_hidden_states(to_int32_array([0])), second_weight[[7]])


def test_call_torch_runs_between_kernels_at_every_step(backend):
    projection = torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE) / 8
    layer = backend.pack_linear(projection.to(backend.device))

    def body(x):
        activated = backend.call_torch(torch.tanh, x)
        concatenated = backend.call_torch(lambda *inputs: torch.cat(inputs, dim=1).double(), x, activated)
        return backend.linear(concatenated, layer)

    executor, weight = create_executor(backend, body)
    for token_ids in (TOKEN_IDS, [9], list(range(16))):
        launch_tokens(executor, token_ids)
        expected = torch.cat([weight[token_ids], weight[token_ids].tanh()], dim=1) @ projection.T
        assert_close(executor.get_logits(), expected[-1:] @ weight.T)
        assert_close(executor.gather_hidden_states(to_int32_array(range(len(token_ids)))), expected)


def test_call_torch_transforms_logits(backend):
    executor, weight = create_executor(backend, transform_logits=lambda x: backend.call_torch(torch.neg, x))
    launch_tokens(executor, TOKEN_IDS)
    assert_close(executor.get_logits(), -weight[[5]] @ weight.T)
    assert_close(executor.compute_logits_at(to_int32_array([0, 1, 2])), -weight[[3, 1, 4]] @ weight.T)


def test_call_torch_output_does_not_alias_its_input(backend):
    norm = RMSNormParams(backend.pack_vector(torch.ones(HIDDEN_SIZE, device=backend.device)), eps=1e-5)

    def body(x):
        backend.fused_add_rms_norm(backend.call_torch(lambda rows: rows, x), None, norm, scale=3.0)  # overwrites
        return x

    executor, weight = create_executor(backend, body)
    launch_tokens(executor, TOKEN_IDS)
    assert_close(executor.gather_hidden_states(to_int32_array(range(5))), weight[TOKEN_IDS])


def test_call_torch_rejects_a_changed_row_count(backend):
    with pytest.raises(ValueError, match=r"call_torch.*returned shape"):
        executor, _ = create_executor(backend, lambda x: backend.call_torch(lambda rows: rows[:1], x))
        launch_tokens(executor, TOKEN_IDS)


def test_embed_requires_a_forward_context(backend):
    embedding = backend.pack_embedding(torch.randn(VOCAB_SIZE, HIDDEN_SIZE, device=backend.device))
    with pytest.raises(RuntimeError, match="No forward context"):
        backend.embed(embedding, 0)
