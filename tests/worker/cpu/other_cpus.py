"""Checks for other CPUs. A process compiles for one CPU, so run `python -m tests.worker.cpu.other_cpus FUNCTION...`."""

import sys

import torch
from llvmlite import ir

from actors.worker.kernels.cpu import jit


def emulate_avx512():
    """Generate the code for AVX-512 with BF16 and VNNI, but replace those instructions by generic LLVM IR."""
    jit.CPU_FEATURES = frozenset({"avx2", "avx512bw", "avx512vnni", "avx512bf16"})
    jit.LANES = 16
    from actors.worker.kernels.cpu import formats, simd

    call_native_function = simd.Builder.call_function

    def call_function(builder, name, return_type, *args):
        if "dpbf16ps" in name:
            acc, weights, x = args
            even_weights, odd_weights = formats.unpack_bfloat16_pairs(
                builder, builder.bitcast(weights, simd.I32_VECTOR)
            )
            even_x, odd_x = formats.unpack_bfloat16_pairs(builder, builder.bitcast(x, simd.I32_VECTOR))
            return builder.fma(even_weights, even_x, builder.fma(odd_weights, odd_x, acc))
        if "vpdpbusd" in name:
            acc, weights, x = args
            product_type = ir.VectorType(simd.i32, 64)
            products = builder.mul(builder.zext(weights, product_type), builder.sext(x, product_type))
            for start in range(4):
                acc = builder.add(acc, builder.shuffle(products, range(start, 64, 4)))
            return acc
        if "pshuf.b" in name:
            table, codes = args
            result = codes
            for lane in map(simd.i32, range(64)):
                entry = builder.extract_element(table, builder.extract_element(result, lane))
                result = builder.insert_element(result, entry, lane)
            return result
        return call_native_function(builder, name, return_type, *args)

    simd.Builder.call_function = call_function
    formats.HAS_X86_INTRINSICS = False


def check_common_ops():
    from actors.worker.kernels.cpu.backend import CpuBackend
    from tests.worker import test_ops
    from tests.worker.cpu import test_eager

    target = test_ops.BackendUnderTest("cpu", CpuBackend, test_ops.CPU)
    test_ops.test_fused_add_rms_norm_matches_reference(target, torch.bfloat16)
    test_ops.test_linear_matches_reference(target, torch.bfloat16, True, "silu")
    for layout_name in ("int8_group32", "int4_act_order"):
        test_ops.test_quantized_linear_matches_reference(target, None, layout_name, None)
    test_ops.assert_attention_matches_reference(target, torch.bfloat16, test_ops.ATTENTION_CASES["head_size_24"])
    test_ops.test_sample_matches_reference(target, 0, 301)
    test_eager.test_layer_norm_matches_definition()
    test_ops.test_tanh_gelu_matches_reference(target)
    test_ops.test_dense_attention_matches_definition(target, 53, 72)


def check_mxfp4_and_gated_delta_rule():
    from actors.worker.kernels.cpu.backend import CpuBackend
    from tests.worker import test_ops

    target = test_ops.BackendUnderTest("cpu", CpuBackend, test_ops.CPU)
    test_ops.test_quantized_linear_matches_reference(target, None, "mxfp4", None)
    test_ops.test_quantized_linear_matches_reference(target, None, "nvfp4", None)
    test_ops.test_gated_delta_rule_matches_reference(
        target, torch.bfloat16, test_ops.GatedDeltaNetSpec(1, 3, 32, 16, 4)
    )


def print_matmul_assembly():
    from actors.worker.kernels.cpu import formats, int8_formats, matmul

    for format in (formats.CompressedBFloat16(), int8_formats.Mxfp4()):
        print(matmul.compile_matmul(format).cfunc._library.get_asm_str())


if __name__ == "__main__":
    for function_name in sys.argv[1:]:
        globals()[function_name]()
