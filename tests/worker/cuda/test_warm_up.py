"""Runs the host code of a GPU's warm-up and graph capture, which the interpreter skips. No kernel is launched."""

import gc
from dataclasses import replace
from unittest.mock import MagicMock, Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from actors.worker.kernels.cuda import draft_ops, executor, sampler
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.cuda.graphs import GraphPool
from actors.worker.kernels.dummy_batch import make_dummy_batch
from tests.worker.checkpoints import save_checkpoint
from tests.worker.drafters.checkpoints import METHODS, save_random_pair
from tests.worker.runner_utils import make_runner

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, every runner captures real graphs")

SETTINGS = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**22, "max_num_seqs": 3, "max_num_batched_tokens": 40}
HOST_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CaptureChecker(TorchDispatchMode):
    """Fails on the ops that a CUDA graph cannot capture: those that read a tensor on the host, or copy from it."""

    def capture_graph(self, function):
        self._ops = set()
        with self:
            function()
        return Mock(ops=self._ops)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self._ops.add(op)
        if op is torch.ops.aten.index.Tensor:  # its output shape is dynamic only for a mask
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert HOST_DEPENDENT_TAGS.isdisjoint(op.tags) and op is not torch.ops.aten.lift_fresh.default, op
        return op(*args, **kwargs or {})


@pytest.fixture
def warm_up_executors(monkeypatch):
    monkeypatch.setattr(InterpretedFunction, "run", lambda *arguments, **options: None)
    monkeypatch.setattr(torch.cuda, "synchronize", Mock())
    monkeypatch.setattr(CudaBackend, "build_library_plans", Mock())
    for module in (draft_ops, executor, sampler):
        monkeypatch.setattr(module, "GraphPool", CaptureChecker)

    def warm_up(runner):
        runner.backend.properties = replace(runner.backend.properties, interpreted=False)
        executors = [runner.executor, *(runner.proposer.create_executors(runner.limits) if runner.proposer else [])]
        for model_executor in executors:
            model_executor.warm_up()
        return executors

    return warm_up


@pytest.mark.parametrize("method", METHODS)
def test_warm_up_captures_target_and_drafter_in_bfloat16(tmp_path, warm_up_executors, method):
    pair = save_random_pair(tmp_path, method)
    speculative_config = pair.build_speculative_config()
    runner = make_runner(pair.target_directory, CudaBackend, speculative_config=speculative_config, **SETTINGS)
    executors = warm_up_executors(runner)
    assert len(executors) > 1
    for model_executor in executors:
        assert sorted(model_executor.forward_graphs) == model_executor.list_graph_shapes()
    assert list(runner.executor._acceptor._graphs) == ([0, 1, 2, 4] if method == "mtp" else [0])


def test_graph_capture_disables_garbage_collection(monkeypatch):
    for name in ("Stream", "stream", "graph_pool_handle", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    gc_states = []
    GraphPool().capture_graph(lambda: gc_states.append(gc.isenabled()))
    assert [*gc_states, gc.isenabled()] == [False, True]


def test_draft_pass_replays_top_k_graph_only_if_needed(tmp_path, warm_up_executors):
    pair = save_random_pair(tmp_path, "eagle3")
    speculative_config = pair.build_speculative_config()
    runner = make_runner(pair.target_directory, CudaBackend, speculative_config=speculative_config, **SETTINGS)
    draft_executor = warm_up_executors(runner)[-1]
    batch = make_dummy_batch([1], runner.capacity.block_size)
    batch.logits_indices = batch.logits_indices[:0]
    for needs_top_k in (False, True):
        runner.proposer.model.ops.needs_top_k = needs_top_k
        draft_executor.launch_forward(batch)
        [graph] = [graph for graph in draft_executor.forward_graphs.values() if graph.replay.called]
        assert (torch.ops.aten.topk.default in graph.ops) == needs_top_k


@pytest.mark.parametrize("is_capturable", [False, True])
def test_warm_up_captures_only_a_capturable_model(tmp_path, warm_up_executors, is_capturable):
    save_checkpoint(tmp_path, num_hidden_layers=1)
    runner = make_runner(tmp_path, CudaBackend, **SETTINGS)
    hidden_size = runner.model.config.hidden_size
    runner.model.forward = lambda: runner.backend.call_eager(
        lambda input_ids, positions: torch.zeros(len(input_ids), hidden_size), hidden_size, is_capturable
    )
    warm_up_executors(runner)
    assert bool(runner.executor.forward_graphs) == is_capturable
