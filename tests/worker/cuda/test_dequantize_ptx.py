"""Executes the dequantization PTX on the host, because Triton's interpreter cannot."""

import pytest
import torch

from actors.worker.kernels.cuda.dequantize import get_dequantize_ptx
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.weights import PLANE_WIDTH, pack_linear
from actors.worker.quantization.quantize import quantize
from actors.worker.quantization.quantized_weight import dequantize

GPU = DeviceProperties(torch.device("cpu"), interpreted=False)
WORD_MASK = 2**32 - 1


def to_pairs(register, dtype):
    return register.to(torch.uint32).contiguous().view(dtype)


def to_register(halves):
    return halves.contiguous().view(torch.uint32).long()


def execute_ptx(ptx, inputs, num_outputs):
    """Run `ptx` on tensors of 32-bit registers."""
    registers = {f"${num_outputs + index}": value for index, value in enumerate(inputs)}
    for instruction in ptx.strip("{}; ").split("; ")[1:]:
        opcode, operand_text = instruction.split(" ", 1)
        target, *sources = operand_text.split(", ")
        a, b, c, lookup_table, *_ = [
            registers[name] if name in registers else torch.full_like(inputs[0], int(name, 0)) for name in sources
        ] + [None] * 4
        match opcode:
            case "mov.b32":
                registers[target] = a
            case "and.b32":
                registers[target] = a & b
            case "shr.u32":
                registers[target] = a >> b
            case "shl.b32":
                registers[target] = a << b & WORD_MASK
            case "lop3.b32":
                assert (lookup_table == (0xF0 & 0xCC | 0xAA)).all()
                registers[target] = a & b | c
            case _:
                dtype = {"fma.rn.bf16x2": torch.bfloat16, "fma.rn.f16x2": torch.float16}[opcode]
                a, b, c = (to_pairs(operand, dtype).double() for operand in (a, b, c))
                registers[target] = to_register((a * b + c).to(dtype))
    return [registers[f"${index}"] for index in range(num_outputs)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["int8", "int4", "mxfp4", "nvfp4"])
def test_dequantize_ptx_matches_reference(scheme, dtype):
    torch.manual_seed(0)
    magnitudes = torch.tensor([1e-3, 1, 30, 0.1]).repeat_interleave(PLANE_WIDTH)
    weight = quantize(torch.randn(16, 128) * magnitudes, scheme)
    if scheme == "int8":
        weight.qweight[:, 0] = -128
    layer = pack_linear(weight, None, None, dtype)
    is_fp4 = scheme.endswith("fp4")
    scale_dtype = torch.bfloat16 if is_fp4 else dtype
    planes = []
    for chunk, words in enumerate(layer.tensors.weight[0]):
        num_planes = 16 // layer.layout.bits_per_weight
        if scheme == "mxfp4":
            scale_words = [(layer.tensors.group_scales[0].long() >> 8 * plane & 255) << 7 for plane in range(4)]
        elif scheme == "nvfp4":
            word_pair = layer.tensors.group_scales[2 * chunk : 2 * chunk + 2].long()
            scale_words = [word_pair[plane // 2] >> plane % 2 * 16 for plane in range(4)]
        else:
            scale_words = layer.tensors.group_scales[chunk * num_planes : (chunk + 1) * num_planes].long()
        halves = [word & 0xFFFF for word in scale_words] + [word >> 16 & 0xFFFF for word in scale_words]
        inputs = [to_register(words), *((half * 0x10001)[:, None].expand(-1, words.shape[1] // 2) for half in halves)]
        outputs = execute_ptx(get_dequantize_ptx(GPU, layer.layout, dtype), inputs, num_planes)
        planes += [to_pairs(output, scale_dtype) for output in outputs]
    actual = torch.cat(planes, 1).float() * layer.tensors.channel_scales[:, None]
    rtol = 0 if is_fp4 else 1.1 * torch.finfo(dtype).eps
    atol = 0 if scale_dtype == torch.bfloat16 else 1e-5  # a scale 30,000 times below the row's largest is subnormal
    torch.testing.assert_close(actual, dequantize(weight), rtol=rtol, atol=atol)
