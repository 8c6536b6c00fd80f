"""The patched interpreter must round as a GPU does, which these tests confirm where there is one."""

import pytest
import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = tl.constexpr(32)

pytestmark = pytest.mark.usefixtures("triton_interpreter")


@triton.jit
def _add_kernel(left_ptr, right_ptr, output_ptr):
    offsets = tl.arange(0, SIZE * SIZE)
    tl.store(output_ptr + offsets, tl.load(left_ptr + offsets) + tl.load(right_ptr + offsets))


@triton.jit
def _dot_kernel(left_ptr, right_ptr, output_ptr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(output_ptr + offsets, tl.dot(tl.load(left_ptr + offsets), tl.load(right_ptr + offsets)))


def run_kernel(kernel, input_dtype, output_dtype):
    """Return both inputs in float32, and the output."""
    inputs = torch.randn(2, SIZE.value, SIZE.value, generator=torch.Generator().manual_seed(0)).to(DEVICE, input_dtype)
    output = inputs.new_empty(SIZE.value, SIZE.value, dtype=output_dtype)
    kernel.run(grid=(1,), warmup=False, left_ptr=inputs[0], right_ptr=inputs[1], output_ptr=output)
    return *inputs.float(), output


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype"),
    [
        pytest.param(torch.float32, torch.bfloat16, id="to bf16"),
        pytest.param(torch.float32, torch.float8_e4m3fn, id="to fp8"),
        pytest.param(torch.bfloat16, torch.bfloat16, id="in bf16"),
    ],
)
def test_cuda_addition_rounds_to_nearest_even(input_dtype, output_dtype):
    left, right, output = run_kernel(_add_kernel, input_dtype, output_dtype)
    assert torch.equal(output.float(), (left + right).to(output_dtype).float())


def test_cuda_bfloat16_dot_accumulates_in_float32():
    left, right, output = run_kernel(_dot_kernel, torch.bfloat16, torch.float32)
    torch.testing.assert_close(output, left @ right, atol=1e-4, rtol=0)
