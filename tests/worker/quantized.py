"""Rewrites a tiny checkpoint in each supported quantized format.

The packing is bit-identical to that of AutoGPTQ 0.7.1, AutoAWQ 0.2.7 and compressed-tensors 0.21.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from actors.common.math_utils import ceil_div
from tests.worker.checkpoints import edit_config, edit_tensors, save_checkpoint

MODEL_SIZES = {"hidden_size": 128, "intermediate_size": 896, "num_hidden_layers": 1}
MIN_MLP_SIZE = 384  # every dimension of the tiny models' attention weights is smaller


class QuantFormat(NamedTuple):
    generate_layer: Callable  # maps a weight's shape to (dequantized weight, checkpoint tensors by suffix)
    quantization_config: dict


class IntegerWeight(NamedTuple):
    qweight: torch.Tensor  # unsigned
    zero_points: torch.Tensor
    scales: torch.Tensor
    g_idx: torch.Tensor  # the group of each input
    dequantized: torch.Tensor


def pack_int32(values, num_bits=4, pack_order=None):
    """Pack the last dimension of `values` into int32, lowest bits first."""
    values = values.numpy().astype(np.uint32).reshape(len(values), -1, 32 // num_bits)
    if pack_order is not None:
        values = values[..., pack_order]
    shifts = np.arange(0, 32, num_bits, dtype=np.uint32)
    return torch.tensor((values << shifts).sum(-1, dtype=np.uint32).view(np.int32))


def generate_integer_weight(shape, num_bits, group_size, symmetric, act_order=False):
    output_size, input_size = shape
    qweight = torch.randint(2**num_bits, shape)
    zero_points = torch.randint(2**num_bits, (output_size, input_size // group_size))
    if symmetric:
        zero_points.fill_(2 ** (num_bits - 1))
    scales = ((0.5 + torch.rand(zero_points.shape)) * 2 / 2**num_bits / input_size**0.5).half()
    input_order = torch.arange(input_size)
    if act_order:
        input_order = torch.randperm(input_size, generator=torch.Generator().manual_seed(0))
    g_idx = input_order // group_size
    dequantized = (qweight - zero_points[:, g_idx]) * scales[:, g_idx].float()
    return IntegerWeight(qweight, zero_points, scales, g_idx.int(), dequantized)


def make_gptq_format(version=1, num_bits=4, group_size=128, act_order=False):
    def generate_layer(shape):
        layer_group_size = group_size if group_size > 0 else shape[1]
        weight = generate_integer_weight(shape, num_bits, layer_group_size, num_bits == 8, act_order)
        qzeros = pack_int32(weight.zero_points.T, num_bits)
        if version == 1:  # stores each zero point minus one
            qzeros -= pack_int32(torch.ones_like(weight.zero_points.T), num_bits)
        qweight = pack_int32(weight.qweight, num_bits).T
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": weight.scales.T, "g_idx": weight.g_idx}
        return weight.dequantized, tensors

    config = {"quant_method": "gptq", "bits": num_bits, "group_size": group_size, "desc_act": act_order}
    if version == 2:
        config["checkpoint_format"] = "gptq_v2"
    return QuantFormat(generate_layer, config)


def make_awq_format():
    def generate_layer(shape):
        weight = generate_integer_weight(shape, num_bits=4, group_size=128, symmetric=False)
        pack_order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {
            "qweight": pack_int32(weight.qweight.T, 4, pack_order),
            "qzeros": pack_int32(weight.zero_points.T, 4, pack_order),
            "scales": weight.scales.T,
        }
        return weight.dequantized, tensors

    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
    return QuantFormat(generate_layer, config)


def make_compressed_config(format_name, **weight_args):
    groups = {"group_0": {"targets": ["Linear"], "weights": weight_args}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups, "ignore": ["lm_head"]}


def make_compressed_packed_format(num_bits=4, symmetric=True, act_order=False):
    def generate_layer(shape):
        weight = generate_integer_weight(shape, num_bits, 128, symmetric, act_order)
        tensors = {
            "weight_packed": pack_int32(weight.qweight, num_bits),
            "weight_scale": weight.scales,
            "weight_shape": torch.tensor(shape),
        }
        if not symmetric:
            tensors["weight_zero_point"] = pack_int32(weight.zero_points.T, num_bits).T
        if act_order:
            tensors["weight_g_idx"] = weight.g_idx
        return weight.dequantized, tensors

    weight_args = {"symmetric": symmetric, "actorder": "group" if act_order else None}
    config = make_compressed_config("pack-quantized", type="int", num_bits=num_bits, group_size=128, **weight_args)
    return QuantFormat(generate_layer, config)


def make_compressed_int8_format():
    def generate_layer(shape):
        weight = generate_integer_weight(shape, num_bits=8, group_size=shape[1], symmetric=True)
        return weight.dequantized, {"weight": (weight.qweight - 128).to(torch.int8), "weight_scale": weight.scales}

    config = make_compressed_config("int-quantized", type="int", num_bits=8, strategy="channel")
    return QuantFormat(generate_layer, config)


def make_fp8_format(strategy, compressed=False):
    def generate_layer(shape):
        output_size, input_size = shape
        block_rows, block_columns = {"tensor": shape, "channel": (1, input_size), "block": (128, 128)}[strategy]
        qweight = (torch.randn(shape) * 80).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales_shape = (ceil_div(output_size, block_rows), ceil_div(input_size, block_columns))
        scales = (0.5 + torch.rand(scales_shape)) / 80 / input_size**0.5
        expanded_scales = scales.repeat_interleave(block_rows, 0).repeat_interleave(block_columns, 1)
        tensors = {"weight": qweight}
        if strategy == "tensor":
            tensors["weight_scale"] = scales[0, 0]
            tensors["input_scale"] = torch.tensor(1.0)
            tensors["activation_scale"] = torch.tensor(1.0)  # transformers' name for input_scale
        elif strategy == "block" and not compressed:
            tensors["weight_scale_inv"] = scales
        else:
            tensors["weight_scale"] = scales
        return qweight.float() * expanded_scales[:output_size, :input_size], tensors

    block_shape = [128, 128] if strategy == "block" else None
    if compressed:
        config = make_compressed_config("float-quantized", type="float", num_bits=8, block_structure=block_shape)
    else:
        config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block_shape}
    return QuantFormat(generate_layer, config)


def make_nvfp4_format(compressed=False):
    def generate_layer(shape):
        output_size, input_size = shape
        codes = torch.randint(16, shape, dtype=torch.uint8)
        scales = (448 * torch.rand(output_size, input_size // 16)).to(torch.float8_e4m3fn)
        global_scale = (0.5 + torch.rand(())) / 750 / input_size**0.5
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8]
        weight = torch.where(codes < 8, magnitudes, -magnitudes) * scales.float().repeat_interleave(16, 1)
        packed = codes[:, ::2] | codes[:, 1::2] << 4
        if compressed:
            tensors = {"weight_packed": packed, "weight_global_scale": 1 / global_scale[None]}
            tensors["input_global_scale"] = torch.ones(1)
        else:
            tensors = {"weight": packed, "weight_scale_2": global_scale, "input_scale": torch.tensor(1.0)}
        return weight * global_scale, tensors | {"weight_scale": scales}

    if compressed:
        config = make_compressed_config("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16)
        return QuantFormat(generate_layer, config)
    return QuantFormat(generate_layer, make_modelopt_config("NVFP4"))


def make_modelopt_config(algorithm, **fields):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **fields}


def make_modelopt_fp8_format(strategy, algorithm):
    def generate_layer(shape):
        weight, tensors = make_fp8_format(strategy, compressed=True).generate_layer(shape)
        scales = tensors["weight_scale"]
        if strategy == "block":
            tensors["weight_scale"] = scales[:, None, :, None]
        elif strategy == "channel":
            tensors["weight_scale"] = scales.flatten()
        return weight, tensors

    return QuantFormat(generate_layer, make_modelopt_config(algorithm))


def make_modelopt_mixed_format():
    """As in NVIDIA's Qwen3.6 MoE, the MLPs are NVFP4 and the attention is FP8."""

    def generate_layer(shape):
        is_mlp = max(shape) >= MIN_MLP_SIZE
        return (make_nvfp4_format() if is_mlp else make_fp8_format("tensor")).generate_layer(shape)

    layers = {"model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    layers["model.layers.0.linear_attn.out_proj"] = {"quant_algo": "FP8"}
    return QuantFormat(generate_layer, make_modelopt_config("MIXED_PRECISION", quantized_layers=layers))


FORMATS = {
    "modelopt fp8": make_modelopt_fp8_format("tensor", "FP8"),
    "modelopt fp8 by channel": make_modelopt_fp8_format("channel", "FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt fp8 by block": make_modelopt_fp8_format("block", "FP8_PB_WO"),
    "modelopt nvfp4": make_nvfp4_format(),
    "modelopt mixed": make_modelopt_mixed_format(),
    "compressed nvfp4": make_nvfp4_format(compressed=True),
    "fp8 by tensor": make_fp8_format("tensor"),
    "fp8 by channel": make_fp8_format("channel"),
    "fp8 by block": make_fp8_format("block"),
    "compressed fp8 by channel": make_fp8_format("channel", compressed=True),
    "compressed fp8 by block": make_fp8_format("block", compressed=True),
    "compressed W8A8": make_compressed_int8_format(),
    "compressed W8A16": make_compressed_packed_format(num_bits=8),
    "compressed W4A16": make_compressed_packed_format(),
    "compressed W4A16 with zeros": make_compressed_packed_format(symmetric=False),
    "compressed W4A16 in act order": make_compressed_packed_format(act_order=True),
    "awq": make_awq_format(),
    "gptq": make_gptq_format(),
    "gptq v2": make_gptq_format(version=2),
    "gptq by channel": make_gptq_format(group_size=-1),
    "gptq in 8 bits": make_gptq_format(num_bits=8),
    "gptq in act order": make_gptq_format(group_size=32, act_order=True),
}


def save_quantized(directory, format_name, unquantized_layers=()):
    """Save a quantized checkpoint, and return a float32 transformers model with its dequantized weights."""
    model = save_checkpoint(directory, "qwen2", **MODEL_SIZES)
    quant_format = FORMATS[format_name]

    def replace_weights(tensors):
        for name, layer in model.named_modules():
            if name.endswith("_proj") and not name.endswith(unquantized_layers):
                weight, layer_tensors = quant_format.generate_layer(tuple(tensors.pop(f"{name}.weight").shape))
                layer.weight.copy_(weight)
                tensors.update({f"{name}.{suffix}": tensor for suffix, tensor in layer_tensors.items()})

    edit_tensors(directory, replace_weights)
    edit_config(directory, quantization_config=quant_format.quantization_config)
    return model
