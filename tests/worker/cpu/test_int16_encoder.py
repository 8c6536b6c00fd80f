"""Tests the fixed-point linear layers and attention of encoders, at the limits of their numeric ranges too."""

import pytest
import torch
import torch.nn.functional as F

from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cpu.int16_formats import HAS_FAST_INT16

pytestmark = pytest.mark.skipif(not HAS_FAST_INT16, reason="this CPU does not use the int16 formats")


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return CpuBackend(torch.device("cpu"), torch.bfloat16, num_threads=2)


def make_linear(backend, weight, bias=None):
    layer = backend.pack_encoder_linear(weight, bias)

    def apply_op(x):
        return backend.linear(x, layer)

    return lambda x: backend.run_op(apply_op, x)


def compute_attention(q, k, v, scale):
    heads = (x.double().transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, scale=scale).transpose(0, 1).float()


@pytest.mark.parametrize(
    ("num_rows", "output_size", "input_size"), [(1, 1, 1), (7, 33, 23), (64, 96, 384), (515, 130, 513), (9, 64, 4304)]
)
def test_linear_is_as_precise_as_float16(backend, num_rows, output_size, input_size):
    x = torch.randn(num_rows, input_size)
    weight = torch.randn(output_size, input_size)
    bias = torch.randn(output_size)
    expected = F.linear(x, weight, bias)
    assert (make_linear(backend, weight, bias)(x) - expected).norm() < 3e-4 * expected.norm()


@pytest.mark.parametrize("input_size", [32, 40, 512, 1536])
def test_linear_does_not_overflow_at_extremes(backend, input_size):
    """Rows of equal magnitudes reach the limits on norms, and sparse rows reach those on magnitudes."""
    signs = torch.cat([torch.ones(2, input_size), -torch.ones(2, input_size), torch.randn(60, input_size).sign()])
    rows = torch.cat([signs, signs * (torch.arange(input_size) % 16 < 4), signs * (torch.arange(input_size) % 64 < 4)])
    x = rows * torch.tensor([1.0, 1e-12, 1e12]).repeat(64)[:, None]
    errors = make_linear(backend, rows)(x).double() - x.double() @ rows.double().T
    assert (errors.abs() <= 1e-3 * x.double().norm(dim=1, keepdim=True) * rows.norm(dim=1)).all()


def test_linear_gives_a_row_equal_bits_in_any_batch(backend):
    x = torch.randn(40, 600) * (20 * torch.rand(40, 1)).exp2()
    linear = make_linear(backend, torch.randn(70, 600))
    expected = linear(x)
    for num_rows in (1, 2, 5, 39):
        rows = torch.randperm(40)[:num_rows]
        assert torch.equal(linear(x[rows]), expected[rows])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_linear_confines_a_non_finite_scale_to_its_row_or_column(backend, value):
    x = torch.randn(4, 40)
    weight = torch.randn(64, 40)
    expected = make_linear(backend, weight)(x)
    x[1, 7] = value
    weight[35, 39] = value
    expected[1] = torch.nan
    expected[:, 35] = torch.nan
    torch.testing.assert_close(make_linear(backend, weight)(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("num_tokens", "head_size"), [(1, 8), (31, 32), (53, 72), (128, 20), (129, 64), (700, 80), (40, 512)]
)
@pytest.mark.parametrize("sharpness", [0.0, 1.0, 4.0])
def test_attention_is_as_precise_as_float16(backend, num_tokens, head_size, sharpness):
    q, k, v = torch.randn(num_tokens, 3, 2, head_size).unbind(1)
    q = q * sharpness
    expected = compute_attention(q, k, v, head_size**-0.5)
    assert (backend.run_dense_attention(q, k, v, head_size**-0.5) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("magnitude", [1e-6, 1.0, 1e6])
def test_attention_does_not_overflow_at_extremes(backend, magnitude):
    """Equal keys give every value the largest weight, and the largest scores if the query equals them."""
    k = torch.full((300, 1, 64), magnitude)
    q = k * torch.tensor([1.0, -1.0]).repeat(150)[:, None, None]
    v = k * torch.randn(64).sign()
    torch.testing.assert_close(backend.run_dense_attention(q, k, v, 1.0), v, rtol=1e-3, atol=0)


def test_attention_keeps_the_mass_of_many_small_weights(backend):
    """One key has 95% of the mass. Each other weight would round to 0 on the scale of that key's."""
    num_tokens = 2048
    q = torch.ones(num_tokens, 1, 1)
    k = torch.zeros_like(q)
    k[0] = torch.tensor(19.0 * num_tokens).log()
    v = torch.ones_like(q)
    v[0] = 0
    assert (backend.run_dense_attention(q, k, v, 1.0) - 0.05).abs().max() < 0.004


@pytest.mark.parametrize("operand_index", range(3), ids=["query", "key", "value"])
def test_attention_propagates_nan_within_its_head(backend, operand_index):
    operands = torch.randn(3, 150, 2, 32)
    operands[operand_index, 140, 0, 5] = torch.nan
    q, k, v = operands
    expected = torch.einsum("hqk,khd->qhd", (0.2 * torch.einsum("qhd,khd->hqk", q, k)).softmax(2), v)
    actual = backend.run_dense_attention(q, k, v, 0.2)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0, equal_nan=True)
