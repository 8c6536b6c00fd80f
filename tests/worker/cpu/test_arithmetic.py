"""Tests the packed formats at the limits of their numeric ranges."""

from types import SimpleNamespace

import pytest
import torch

from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cpu.formats import CompressedBFloat16
from actors.worker.kernels.cpu.int16_formats import HAS_FAST_INT16, CompressedInt16
from actors.worker.kernels.cpu.jit import CPU_FEATURES
from actors.worker.kernels.cpu.memory import Arena
from actors.worker.kernels.cpu.packing import pack_matrix, select_format
from actors.worker.kernels.executor import BatchLimits
from actors.worker.quantization.quantized_weight import QuantizedWeight, dequantize
from tests.worker.runner_utils import make_batch

requires_avx2 = pytest.mark.skipif("avx2" not in CPU_FEATURES, reason="the format needs AVX2")
requires_int16 = pytest.mark.skipif(not HAS_FAST_INT16, reason="this CPU does not use the int16 formats")


def compute_matmul(x, weight, x_format=None, weight_format=None):
    """Return x @ weight.T from the kernels, by embedding the rows of `x` and using `weight` as the lm_head."""
    backend = CpuBackend(torch.device("cpu"), torch.float32)
    embedding = pack_matrix(x, None, None, x_format or select_format(x), Arena())
    lm_head = pack_matrix(weight, None, None, weight_format or select_format(weight), Arena())
    model = SimpleNamespace(
        forward=lambda: backend.embed(embedding, 0),
        compute_logits=lambda hidden_states: backend.compute_logits(hidden_states, lm_head),
    )
    num_rows = x.shape[0]
    executor = backend.create_executor(model, BatchLimits(num_rows, num_rows, num_rows, 1))
    executor.launch_forward(make_batch([([row], 0) for row in range(num_rows)], [[0]] * num_rows))
    return executor.get_logits()


@pytest.mark.parametrize("magnitude", [1e-12, 1.0, 1e12])
def test_int8_accumulators_do_not_overflow_on_extreme_products(magnitude):
    torch.manual_seed(0)
    signs = torch.cat([torch.ones(1, 64), -torch.ones(1, 64), torch.randn(30, 64).sign()])
    weight = QuantizedWeight(torch.where(signs > 0, 127, -128).to(torch.int8), torch.full((32, 2), 1e-7))
    x = torch.cat([signs, signs * (torch.rand(32, 64) < 0.3), torch.eye(64)[:8] + torch.eye(64)[1:9]]) * magnitude
    error = compute_matmul(x, weight) - x @ dequantize(weight).T
    assert (error.abs() <= 0.02 * x.abs() @ dequantize(weight).abs().T).all()


def test_mxfp4_decodes_every_value_at_any_scale():
    codes = (torch.arange(64)[:, None] + torch.arange(64)).remainder(16).to(torch.uint8)
    weight = QuantizedWeight(codes, (torch.arange(-64.0, 64, 2)[:, None] + torch.tensor([0, 30])).exp2())
    torch.testing.assert_close(compute_matmul(torch.eye(64), weight), dequantize(weight).T, atol=0, rtol=0.002)


@pytest.mark.parametrize("num_rows", [1, 32])
def test_fp8_decodes_every_value_exactly(num_rows):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes[codes % 128 != 127].view(torch.float8_e4m3fn)[:, None].expand(-1, 32).contiguous()
    actual = compute_matmul(torch.eye(32)[:num_rows], QuantizedWeight(values, torch.ones(254, 1)))
    assert torch.equal(actual, values.float().T[:num_rows])


@requires_avx2
@pytest.mark.parametrize("num_rows", [1, 5, 62])
def test_compressed_bfloat16_is_lossless_for_any_dynamic_range(num_rows):
    torch.manual_seed(0)
    normal = torch.randn(40, 62)
    wide_range = torch.randn(40, 62) * (40 * torch.rand(40, 62)).exp2()
    sparse = normal * (torch.rand(40, 62) < 0.5)
    weight = torch.cat([normal, sparse, wide_range * 1e-20, wide_range * 1e9, 0 * normal]).bfloat16()
    product = compute_matmul(torch.eye(62)[:num_rows], weight, weight_format=CompressedBFloat16())
    assert torch.equal(product, weight.float().T[:num_rows])
    assert torch.equal(compute_matmul(weight, torch.eye(62), x_format=CompressedBFloat16()), weight.float())


@requires_avx2
@pytest.mark.parametrize("sparsity", [0, 0.5])
def test_compressed_bfloat16_shrinks_typical_weights_by_a_fifth(sparsity):
    torch.manual_seed(0)
    weight = (0.02 * torch.randn(512, 1024)).bfloat16()
    packed = pack_matrix(weight * (torch.rand(weight.shape) >= sparsity), None, None, CompressedBFloat16(), Arena())
    assert packed.panels.nbytes + packed.exception_blocks.nbytes < 0.81 * weight.nbytes


@requires_int16
@pytest.mark.parametrize(("num_rows", "input_size"), [(8, 1), (16, 23), (131, 576), (37, 4096)])
def test_int16_matmul_is_within_rounding_error_at_extremes(num_rows, input_size):
    """Multiplying the rows by themselves and by their negations gives the largest possible dot products."""
    x = torch.randn(num_rows, input_size, generator=torch.Generator().manual_seed(0))
    x[0] = 0
    x[1] = 255 / 128
    x[2, 0] = 255 * 64
    x[3, -1] = -255 * 64
    x[4] *= 1e-12
    x[5] *= 1e6
    x = x.bfloat16().float()
    weight = torch.cat([x, -x]).bfloat16()
    errors = (
        compute_matmul(x, weight, weight_format=CompressedInt16()).double() - x.double() @ weight.double().T
    ).abs()
    norm_products = x.double().norm(dim=1, keepdim=True) * weight.double().norm(dim=1)
    assert (errors <= norm_products * min(1e-3, max(input_size**0.5, 2) / (2**14 - 1))).all()
    assert (errors[6:] / norm_products[6:])[:, 6:num_rows].median() < 5e-5


@requires_int16
def test_int16_matmul_gives_equal_bits_for_every_tile_shape():
    torch.manual_seed(0)
    x = torch.randn(150, 320)
    weight = torch.randn(70, 320).bfloat16()
    expected = compute_matmul(x, weight, weight_format=CompressedInt16())
    for num_rows in (*range(1, 10), 129, 150):
        assert torch.equal(compute_matmul(x[:num_rows], weight, weight_format=CompressedInt16()), expected[:num_rows])


@requires_int16
def test_int16_matmul_propagates_nan_only_to_its_row_and_column():
    x = torch.ones(3, 40)
    x[1, 7] = torch.nan
    weight = torch.ones(16, 40, dtype=torch.bfloat16)
    weight[1, 9] = torch.nan
    weight[2, 39] = torch.inf
    expected = (x @ weight.float().T).nan_to_num(torch.nan, posinf=torch.nan)
    actual = compute_matmul(x, weight, weight_format=CompressedInt16())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0, equal_nan=True)


@requires_int16
@pytest.mark.parametrize("magnitude", [1e-12, 1.0, 1e12])
def test_compressed_int16_rounds_only_weights_far_below_the_largest_of_their_group(magnitude):
    torch.manual_seed(0)
    weight = (magnitude * torch.randn(64, 256) * (12 * torch.rand(64, 256)).exp2()).bfloat16()
    errors = (compute_matmul(weight, torch.eye(256), x_format=CompressedInt16()) - weight).abs().view(64, 2, 128)
    magnitudes = weight.float().abs().view(64, 2, 128)
    largest = magnitudes.amax(dim=2, keepdim=True)
    assert not errors[magnitudes >= largest / 64].any()
    assert (errors <= largest / 2**14).all()


def test_grouped_format_preserves_all_zero_rows():
    scales = torch.ones(32, 2)
    scales[::2] = 0
    weight = QuantizedWeight(torch.ones(32, 64, dtype=torch.int8), scales)
    assert torch.equal(compute_matmul(weight, torch.eye(64)), dequantize(weight))
