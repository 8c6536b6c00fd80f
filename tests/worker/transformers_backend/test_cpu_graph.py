"""test_architectures.py runs these graphs on real model code, in each decode step."""

from unittest.mock import Mock

import pytest
import torch

from actors.worker.models.transformers_backend import cpu_graph
from actors.worker.models.transformers_backend.cpu_graph import CpuGraphRunner, run_op


class NumpyBackend:
    """Like the CPU's kernels, it computes without torch's ops."""

    def run_op(self, op, x):
        return torch.from_numpy(op(x.numpy()))


def mix_ops(input_ids, positions):
    x = torch.stack([input_ids, positions], 1).float()
    total = torch.zeros_like(x)
    total[:, :1] += x.pow(2).mean(-1, keepdim=True)
    values, _ = run_op(NumpyBackend(), lambda array: 3 * array, x).sort(-1)
    return torch.cat([total, -values.contiguous()], -1) + 1


def branch_on_value(input_ids, positions):
    return input_ids * 2 if (positions > 2).any() else input_ids * 3


def select_by_value(input_ids, positions):
    return input_ids[positions > 2]


def accumulate_in_constant(input_ids, positions):
    return torch.tensor([1]).add_(positions.sum())


def change_shape_in_place(input_ids, positions):
    return (input_ids + positions).unsqueeze_(0)


def count_function_calls(function, token_counts):
    """Check each result against the function's own."""
    spy = Mock(wraps=function)
    runner = CpuGraphRunner(spy)
    with torch.inference_mode():
        for step, num_tokens in enumerate(token_counts):
            input_ids = torch.arange(num_tokens) * 7 + 5 * step
            positions = torch.arange(num_tokens) + step
            assert torch.equal(runner(input_ids, positions), function(input_ids, positions))
    return spy.call_count


def test_graph_is_captured_once_for_each_small_token_count():
    large_count = cpu_graph.MAX_GRAPH_TOKENS + 1
    assert count_function_calls(mix_ops, [1, 2, 1, large_count, 2, 1, large_count]) == 4


@pytest.mark.parametrize("function", [branch_on_value, select_by_value, accumulate_in_constant, change_shape_in_place])
def test_function_that_cannot_be_replayed_runs_at_every_step(function):
    assert count_function_calls(function, [2] * 4) == 4


def test_graph_over_memory_limit_is_discarded(monkeypatch):
    monkeypatch.setattr(cpu_graph, "MAX_GRAPH_BYTES", 16)
    assert count_function_calls(mix_ops, [1] * 3) == 3
