"""Compiles the CUDA kernels for a GPU that is not present, as published models' layers launch them.

    python -m tests.worker.cuda.compile_kernels 90 [--all-candidates]

Prints a JSON report. Tensors are on the meta device, so nothing runs.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from enum import Enum
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from actors.protocol.runner import LogitAdjustments
from actors.worker.kernels.cuda import executor as executor_module
from actors.worker.kernels.cuda import sdpa
from actors.worker.kernels.cuda.activations import CudaActivations
from actors.worker.kernels.cuda.autotuner import Autotuner
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.encoder_backend import CudaEncoderBackend
from actors.worker.kernels.draft_ops import DraftSamples, DraftSamplingParams, create_draft_ops
from actors.worker.kernels.dummy_batch import make_dummy_batch
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.lora import LoRASpec
from actors.worker.kernels.specs import (
    AttentionSpec,
    GatedDeltaNetSpec,
    GatedDeltaNetWeights,
    LayerNormParams,
    QueryScaling,
    RMSNormParams,
    RoutingConfig,
)
from actors.worker.quantization.quantized_weight import QuantizedWeight
from tests.worker.runner_utils import make_sampling_metadata, to_int32_array

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
META = torch.device("meta")
LIMITS = BatchLimits(
    max_num_tokens=4096,
    max_num_seqs=256,
    max_num_samples=512,
    max_blocks_per_seq=256,
    num_cache_groups=2,
    max_num_recorded_drafts=128,
)
WIDE_HEADS = (
    AttentionSpec(16, 2, 512, 1.0, mrope_section=(11, 11, 10)),
    AttentionSpec(24, 4, 256, 1.0, 1024, cache_group=1, gated=True, bidirectional=True),
)
GROUP_SIZES = {"int4": 128, "int8": 128, "mxfp4": 32, "fp8 by block": 128}


def make_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def make_weight(scheme, output_size, input_size):
    if scheme is None:
        return make_tensor(output_size, input_size)
    if scheme == "nvfp4":
        codes = make_tensor(output_size, input_size, dtype=torch.uint8)
        scales = make_tensor(output_size, input_size // 16, dtype=torch.float16)
        return QuantizedWeight(codes, scales, row_scales=make_tensor(output_size, dtype=torch.float32))
    dtype = {"int4": torch.uint8, "mxfp4": torch.uint8, "int8": torch.int8}.get(scheme, torch.float8_e4m3fn)
    num_groups = input_size // GROUP_SIZES.get(scheme, input_size)
    scales = make_tensor(output_size, num_groups, dtype=torch.float32)
    zero_points = make_tensor(output_size, num_groups, dtype=torch.uint8) if scheme == "int4" else None
    return QuantizedWeight(make_tensor(output_size, input_size, dtype=dtype), scales, zero_points)


def make_backend(properties, cache_dtype="auto"):
    with patch.object(DeviceProperties, "from_device", return_value=properties):
        return CudaBackend(META, torch.bfloat16, cache_dtype)


def make_executor(backend, hidden_size, run_layer, limits=LIMITS):
    embedding = backend.pack_embedding(make_tensor(128256, hidden_size))
    model = SimpleNamespace(
        forward=lambda: run_layer(backend.embed(embedding, 0)),
        compute_logits=lambda hidden_states: backend.compute_logits(hidden_states, embedding),
    )
    return backend.create_executor(model, limits)


def build_llama_layer(properties, scheme=None, cache_dtype="auto"):
    backend = make_backend(properties, cache_dtype)
    spec = AttentionSpec(32, 8, 128, 0.09)
    qkv_proj = backend.pack_linear(make_weight(scheme, 6144, 4096))
    gate_up_proj = backend.pack_linear(make_weight(scheme, 8192, 4096), None, "silu")
    down_proj = backend.pack_linear(make_weight(scheme, 4096, 4096))
    kv_cache = backend.allocate_kv_cache(spec, 64)
    vector = make_tensor(4096, dtype=torch.float32)
    norm = RMSNormParams(vector, 1e-5)

    def run_layer(x):
        x, residual = backend.fused_add_rms_norm(x, None, norm)
        x = backend.attention(backend.linear(x, qkv_proj), spec, kv_cache, vector, [], None)
        x = backend.linear(backend.linear(x, gate_up_proj), down_proj)
        return backend.fused_add_rms_norm(x, residual, norm)[0]

    return backend, make_executor(backend, 4096, run_layer)


def build_lora_layer(properties):
    backend = make_backend(properties)

    def pack_with_slots(group_sizes, input_size, activation=None):
        groups = torch.arange(len(group_sizes)).repeat_interleave(torch.tensor(group_sizes))
        spec = LoRASpec(4, 32, input_size, len(groups), len(group_sizes), groups)
        return backend.add_lora_slots(
            backend.pack_linear(make_weight(None, len(groups), input_size), None, activation), spec
        )

    gate_up_proj = pack_with_slots([4096, 4096], 4096, "silu")
    down_proj = pack_with_slots([4096], 4096)

    def run_layer(x):
        return backend.linear(backend.linear(x, gate_up_proj), down_proj)

    return backend, make_executor(backend, 4096, run_layer, replace(LIMITS, max_loras=4))


def build_hybrid_layer(properties, scheme=None, activation="gelu", attention_specs=()):
    """Experts, and with any `attention_specs` also those attention layers and a recurrent one."""
    backend = make_backend(properties)
    delta_spec = GatedDeltaNetSpec(16, 48, 128, 128, 4)
    vector = make_tensor(4096, dtype=torch.float32)
    norm = RMSNormParams(vector, 1e-5)
    states = backend.allocate_recurrent_states(delta_spec, 4)
    weights = GatedDeltaNetWeights(vector, vector, vector, norm)
    kv_caches = [backend.allocate_kv_cache(spec, 64) for spec in attention_specs]
    hidden_size = 2880 if scheme == "mxfp4" else 2048
    gate_up_proj = backend.pack_linear(make_weight(scheme, 1536, hidden_size), vector[:1536], activation)
    experts = backend.pack_experts(
        [gate_up_proj] * 32, [backend.pack_linear(make_weight(scheme, hidden_size, 768))] * 32
    )

    router = backend.pack_linear(make_weight(None, 33, hidden_size))

    def run_layer(x):
        def make_input(width):
            return CudaActivations.from_tensor(make_tensor(x.num_rows, width))

        for spec, kv_cache in zip(attention_specs, kv_caches, strict=True):
            num_heads = spec.num_heads * (2 if spec.gated else 1) + 2 * spec.num_kv_heads
            sinks = vector if spec.sliding_window else None
            backend.attention(make_input(num_heads * spec.head_size), spec, kv_cache, vector, [norm] * 3, sinks)
        if attention_specs:
            backend.gated_delta_rule(make_input(16384), make_input(96), delta_spec, states, weights)
            x = backend.merge_image_embeddings(x, None, accumulate=False)
            x = backend.merge_image_embeddings(x, make_tensor(64, hidden_size), accumulate=True)
        x, residual = backend.fused_add_rms_norm(x, None, norm, norm, 2.0)
        router_logits = backend.compute_router_logits(x, router)
        x = backend.fused_moe(x, router_logits, experts, RoutingConfig(4, expert_scales=vector), x)
        return backend.fused_add_rms_norm(x, residual, norm)[0]

    return backend, make_executor(backend, hidden_size, run_layer)


def run_encoder_layer(properties):
    with patch.object(DeviceProperties, "from_device", return_value=properties):
        backend = CudaEncoderBackend(META, torch.float16)
    vector = make_tensor(768, dtype=torch.float32)
    norm = LayerNormParams(vector, vector, 1e-12)
    qkv_proj = backend.pack_linear(make_tensor(2304, 768, dtype=torch.float16), make_tensor(2304, dtype=torch.float32))

    def run_layer(x):
        output = backend.encoder_attention(backend.linear(x, qkv_proj), AttentionSpec(12, 12, 64, 0.125))
        return backend.fused_add_layer_norm(backend.gelu(output), x, norm)

    executor = backend.create_encoder_executor(run_layer, 768, LIMITS)
    executor.run_forward(make_tensor(300, 768), to_int32_array([0, 100, 300]))


def build_sigmoid_moe_layer(properties):
    """Query-only attention with query scaling, and NVFP4 experts with grouped sigmoid or precomputed routing."""
    backend = make_backend(properties)
    spec = AttentionSpec(32, 8, 128, 0.09, query_only=True, query_scaling=QueryScaling(0.1, 16384))
    kv_cache = backend.allocate_kv_cache(spec, 64)
    vector = make_tensor(4096, dtype=torch.float32)
    norm = RMSNormParams(vector, 1e-5)
    gate_up_proj = backend.pack_linear(make_weight("nvfp4", 1536, 4096), None, "silu")
    experts = backend.pack_experts([gate_up_proj] * 32, [backend.pack_linear(make_weight("nvfp4", 4096, 768))] * 32)
    routing = RoutingConfig(4, expert_scales=vector, correction_bias=vector, num_groups=4, top_k_groups=2)

    def run_layer(x):
        x = backend.attention(x, spec, kv_cache, vector, [norm], None)
        x = backend.fused_moe(x, CudaActivations.from_tensor(make_tensor(x.num_rows, 32)), experts, routing, x)
        weights = CudaActivations.from_tensor(make_tensor(x.num_rows, 32))
        x = backend.fused_moe(x, weights, experts, RoutingConfig(4, has_precomputed_weights=True), None)
        return backend.fused_add_rms_norm(x, None, norm)[0]

    return backend, make_executor(backend, 4096, run_layer)


def run_draft_pass(properties):
    """Write keys and values without queries, then run an int8 head and sample a draft."""
    backend = make_backend(properties)
    ops = create_draft_ops(backend)
    spec = AttentionSpec(32, 8, 128, 0.09)
    kv_cache = backend.allocate_kv_cache(spec, 64)
    head = backend.pack_embedding(make_weight("int8", 32000, 2048))
    states = ops.allocate_buffer(1, 2048)
    floats = ops.allocate_buffer(1, dtype=torch.float32)
    params = DraftSamplingParams(floats, floats.int(), floats, floats, floats.long())

    def run_pass():
        x = ops.load_rows(states)
        ops.write_kv_cache(x, spec, kv_cache, floats, [])
        ops.sample_rows(ops.compute_logits(x, head), None, 32000, params, DraftSamples(floats.int(), floats))

    batch = make_dummy_batch([1], backend.block_size, num_cache_groups=2)
    ops.create_executor(run_pass, LIMITS).launch_forward(batch)


def run_step(backend, executor, query_lens, num_computed_tokens=0):
    batch = make_dummy_batch(query_lens, backend.block_size, num_computed_tokens, num_cache_groups=2)
    if executor.limits.max_loras:
        batch.lora_slots = np.zeros_like(batch.seq_lens)
    executor.launch_forward(batch)
    ones = np.ones(1, np.float32)
    edits = LogitAdjustments(to_int32_array([0]), to_int32_array([0]), ones, ones)
    num_samples = len(query_lens)
    backend.sample(
        executor.get_logits(), make_sampling_metadata(num_samples, top_k=num_samples % 3, logit_adjustments=edits)
    )


def select_candidates(choose):
    """Return a patch that makes the autotuner return `choose(candidates)`."""
    return patch.object(Autotuner, "select_config", lambda self, op, layer: choose(op.list_configs(self._properties)))


def launch_each_kernel(properties):
    run_encoder_layer(properties)
    has_fp8 = properties.capability >= 89
    layers_and_sizes = [
        (build_llama_layer(properties, "fp8" if has_fp8 else None, "fp8" if has_fp8 else "int8"), (1, 1100)),
        (build_llama_layer(properties, "int4"), (1, 128)),
        (build_hybrid_layer(properties, attention_specs=WIDE_HEADS), (1100,)),
        (build_hybrid_layer(properties, "mxfp4", "clamped_silu"), (1,)),
        (build_sigmoid_moe_layer(properties), (1,)),
    ]
    run_step(*build_lora_layer(properties), [1])
    run_draft_pass(properties)
    for (backend, executor), query_lens in layers_and_sizes:
        for query_len in query_lens:
            run_step(backend, executor, [query_len])
        executor._run_verification()
    with select_candidates(
        lambda configs: next((config for config in configs if isinstance(config, Enum)), configs[0])
    ):
        run_step(*build_llama_layer(properties, "int4"), [4096], 6144)


def launch_each_candidate(properties):
    schemes = [None, "int8", "int4", "nvfp4", *(["fp8", "fp8 by block"] if properties.capability >= 89 else [])]
    layers = [build_llama_layer(properties, scheme, "fp8" if scheme == "fp8" else "auto") for scheme in schemes]
    layers += [
        build_hybrid_layer(properties, attention_specs=WIDE_HEADS),
        build_hybrid_layer(properties, "mxfp4", "clamped_silu"),
        build_sigmoid_moe_layer(properties),
    ]
    for index in range(16):
        with select_candidates(lambda configs, index=index: configs[index % len(configs)]):
            for backend, executor in layers:
                for query_len in (1, 32, 256, 1024):
                    run_step(backend, executor, [query_len])


def list_late_variants(properties):
    """Return the kernel variants that random steps need and that warm-up did not compile. Nothing is compiled here."""
    late_variants = set()
    requested = set()
    rng = np.random.default_rng(0)
    knobs.runtime.jit_cache_hook = lambda *, key, fn, **_: requested.add(fn.name + key) or True
    schemes = [None, "int4", *(["fp8"] if properties.capability >= 89 else [])]
    layers = [build_llama_layer(properties, scheme) for scheme in schemes]
    layers.append(build_lora_layer(properties))
    for index, (backend, executor) in enumerate([*layers, build_hybrid_layer(properties, attention_specs=WIDE_HEADS)]):
        with select_candidates(lambda configs, index=index: configs[-1 - index % len(configs)]):
            executor.warm_up()
            warmed_up = set(requested)
            for _ in range(30):
                query_lens = [rng.choice([1, 5, 40, 600, 1024, 1500, 3500]), *[1] * rng.choice([0, 2, 15, 31, 200])]
                run_step(backend, executor, query_lens, rng.choice([0, 100, 5000, 12000]))
        late_variants |= requested - warmed_up
        requested.clear()
    knobs.runtime.jit_cache_hook = None
    return sorted(late_variants)


def inspect_machine_code(kernel):
    """Return the kernel's stack frame, which holds its spills, and the shared memory stores in its matrix loops."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        text = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name], text=True)
    instructions = {int(address, 16): line for address, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)}
    loops = []
    for end, line in instructions.items():
        if (branch := re.search(r"BRA.*0x([0-9a-f]+)", line)) and int(branch[1], 16) < end:
            loops.append([line for address, line in instructions.items() if int(branch[1], 16) <= address <= end])
    inner_loop = min(
        (loop for loop in loops if any(re.search(r"(?<!\.)MMA", line) for line in loop)), key=len, default=[]
    )
    return {
        "stack_bytes": int(re.search(r"STACK:(\d+)", text)[1]),
        "loop_spills": sum(bool(re.search(r"\b(STL|LDL)", line)) for line in inner_loop),
        "loop_shared_stores": sum(bool(re.search(r"\bSTS", line)) for line in inner_loop),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_MEMORY_KIB)
    parser.add_argument(
        "--all-candidates", action="store_true", help="compile what the autotuner may choose; takes minutes"
    )
    parser.add_argument("--machine-code", action="store_true", help="also disassemble each kernel")
    options = parser.parse_args()
    target = GPUTarget("cuda", options.capability, 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    shared_memory_bytes = SHARED_MEMORY_KIB[options.capability] * 1024
    properties = DeviceProperties(
        META, "absent", options.capability, shared_memory_bytes, 132, 80 * 2**30, 50 * 2**20, interpreted=False
    )
    reports = {}

    def compile_only(self, *args, warmup, run=JITFunction.run, **arguments):
        kernel = run(self, *args, warmup=True, **arguments)
        if kernel and kernel.hash not in reports:
            reports[kernel.hash] = {
                "name": kernel.name,
                "config": re.sub(r"\{.*?\}|constexpr", "", repr(arguments.get("constants"))),
                "num_warps": kernel.metadata.num_warps,
                "fits": kernel.metadata.shared <= shared_memory_bytes,
                "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
                "starts_early": kernel.metadata.launch_pdl,
                **(inspect_machine_code(kernel) if options.machine_code else {}),
            }

    def call_meta_attention(query, key, value, scale, is_causal):
        return torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)

    JITFunction.run = compile_only
    sdpa.call_cudnn_attention = call_meta_attention
    torch._scaled_mm = lambda a, b, *_, out_dtype, **__: a.new_empty(len(a), b.shape[1], dtype=out_dtype)
    torch.cuda.synchronize = Mock()
    with patch.object(executor_module.CudaExecutor, "_capture_graphs"):
        late_variants = list_late_variants(properties)
    if options.all_candidates:
        launch_each_candidate(properties)
    else:
        launch_each_kernel(properties)
    print(json.dumps({"compiled": list(reports.values()), "late": late_variants}))


if __name__ == "__main__":
    main()
