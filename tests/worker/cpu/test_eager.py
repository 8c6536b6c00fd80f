import pytest
import torch

from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cpu.eager import STANDALONE_LIMITS
from actors.worker.kernels.specs import LayerNormParams


@pytest.mark.parametrize("width", [64, 40], ids=["whole_panels", "padded"])
@pytest.mark.parametrize("num_rows", [1, 9, STANDALONE_LIMITS.max_num_tokens + 3])
def test_run_op_gives_equal_results_for_contiguous_and_strided_inputs(width, num_rows):
    """Only contiguous tensors of whole panels are used in place of the op's buffers."""
    torch.manual_seed(0)
    backend = CpuBackend(torch.device("cpu"), torch.bfloat16, num_threads=2)
    weight = torch.randn(width, width).bfloat16()
    layer = backend.pack_linear(weight)

    def apply_layer_twice(x):
        return backend.linear(backend.linear(x, layer), layer)

    strided_x = torch.randn(num_rows, 2 * width)[:, ::2]
    contiguous_x = strided_x.contiguous()
    output = backend.run_op(apply_layer_twice, contiguous_x)
    assert torch.equal(output, backend.run_op(apply_layer_twice, strided_x))
    assert torch.equal(contiguous_x, strided_x)
    expected = contiguous_x @ weight.float().T @ weight.float().T
    assert (output - expected).norm() < 0.01 * expected.norm()


def test_layer_norm_matches_definition():
    backend = CpuBackend(torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    x = torch.randn(9, 77) + 5
    weight, bias = torch.randn(2, 77)
    norm = LayerNormParams(backend.pack_vector(weight), backend.pack_vector(bias), 1e-5)
    actual = backend.run_op(lambda rows: backend.fused_add_layer_norm(rows, rows, norm), x)
    torch.testing.assert_close(actual, torch.nn.functional.layer_norm(2 * x, (77,), weight, bias))
