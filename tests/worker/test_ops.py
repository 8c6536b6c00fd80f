"""Tests each optimized kernel backend against the reference backend.

Activations are opaque, so each case is a small model: an embedding provides its input, and an identity `lm_head`
exposes its output as logits.
"""

from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from actors.common.math_utils import ceil_div
from actors.protocol.runner import LogitAdjustments, StateIndices
from actors.worker.kernels.executor import BatchLimits
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.kernels.specs import (
    AttentionSpec,
    GatedDeltaNetSpec,
    GatedDeltaNetWeights,
    QueryScaling,
    RMSNormParams,
    RoutingConfig,
)
from actors.worker.layers.rotary import RopeConfig
from actors.worker.quantization.quantize import quantize
from actors.worker.quantization.quantized_weight import QuantizedWeight
from tests.worker.checkpoints import save_checkpoint
from tests.worker.cuda.kernel_choice import force_kernel_choice
from tests.worker.runner_utils import (
    compute_all_logits,
    make_batch,
    make_block_tables,
    make_random_sequences,
    make_runner,
    make_sampling_metadata,
    to_int32_array,
)

BACKEND_IMPORT_PATHS = {
    "cpu": "actors.worker.kernels.cpu.backend:CpuBackend",
    "cuda": "actors.worker.kernels.cuda.backend:CudaBackend",
}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
LIMITS = BatchLimits(
    max_num_tokens=320, max_num_seqs=16, max_num_samples=320, max_blocks_per_seq=64, num_cache_groups=2
)
CPU = torch.device("cpu")
WINDOW_SIZE = 21
VOCAB_SIZE = 97
NUM_IMAGE_ROWS = 11


class BackendUnderTest(NamedTuple):
    name: str
    backend_class: type
    device: torch.device

    @property
    def is_interpreted(self):
        """Whether the kernels run in Triton's interpreter, which is slow."""
        return self.name == "cuda" and self.device == CPU

    @property
    def half_dtype(self):
        return torch.float16 if self.device == CPU else torch.bfloat16


@pytest.fixture(params=BACKEND_IMPORT_PATHS)
def target(request):
    if request.param == "cuda":
        request.getfixturevalue("triton_interpreter")
    uses_gpu = request.param == "cuda" and torch.cuda.is_available()
    device = torch.device("cuda") if uses_gpu else CPU
    return BackendUnderTest(request.param, resolve_name(BACKEND_IMPORT_PATHS[request.param]), device)


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request, target):
    if request.param == torch.float16 and target.is_interpreted:
        pytest.skip("Triton's interpreter is slow, so it runs only one 16-bit dtype")
    return request.param


@pytest.fixture(params=["default", "library", "random"])
def kernel_choice(request, target, monkeypatch):
    """Make the CUDA backend use its default configs, the library's kernels, or random ones among the candidates."""
    if target.name == "cuda":
        force_kernel_choice(monkeypatch, request.param)
    elif request.param != "default":
        pytest.skip("only the CUDA backend has several kernels for an op")


def make_random_tensor(backend, *shape, scale=1.0, dtype=None):
    """The values are generated on the host, so that they are equal on every device."""
    return (torch.randn(shape) * scale).to(backend.device, dtype or backend.dtype)


def make_norm(backend, size):
    weight = 1 + make_random_tensor(backend, size, scale=0.2, dtype=torch.float32)
    return RMSNormParams(backend.pack_vector(weight), 1e-5)


def compute_outputs(backend, build_op, input_size, output_size, steps, state_indices=None):
    """Return the concatenated outputs of the function `build_op(backend)` over all `steps`.

    Each step lists the query length of every sequence, and `state_indices` has one array per step. In cache group 1,
    the blocks outside a window of WINDOW_SIZE tokens are replaced by block 0, as if they had been freed.
    """
    torch.manual_seed(0)
    embedding = backend.pack_embedding(make_random_tensor(backend, VOCAB_SIZE, input_size))
    op = build_op(backend)
    identity = backend.pack_embedding(torch.eye(output_size, dtype=backend.dtype, device=backend.device))
    model = SimpleNamespace(
        forward=lambda: op(backend.embed(embedding, 0)), compute_logits=lambda x: backend.compute_logits(x, identity)
    )
    executor = backend.create_executor(model, LIMITS)
    num_seqs = len(steps[0])
    num_computed_tokens = np.zeros(num_seqs, int)
    block_tables = make_block_tables(num_seqs, np.sum(steps, 0).max(), backend.block_size)
    block_ends = np.arange(1, block_tables.shape[1] + 1) * backend.block_size
    outputs = []
    for step_index, query_lens in enumerate(steps):
        active_indices = np.flatnonzero(query_lens)
        queries = [
            (torch.randint(VOCAB_SIZE, (query_lens[index],)).tolist(), num_computed_tokens[index])
            for index in active_indices
        ]
        is_outside_window = block_ends <= num_computed_tokens[:, None] + 1 - WINDOW_SIZE
        window_tables = np.where(is_outside_window, 0, block_tables.size - 1 - block_tables)
        batch = make_batch(queries, [block_tables[active_indices], window_tables[active_indices]])
        # Bidirectional layers see blocks of 20 positions, which cross query tiles and cache blocks, then causal ones.
        block_last_positions = np.maximum(batch.positions, batch.positions // 27 * 27 + 19)
        seq_lens = batch.seq_lens.repeat(np.diff(batch.query_start_loc))
        batch.last_visible_positions = np.minimum(block_last_positions, seq_lens - 1)
        rng = np.random.default_rng(step_index)
        if step_index != 1:  # that step must not reuse the previous step's values
            batch.mrope_offsets = -rng.integers(batch.positions[:, None] + 1, size=(len(seq_lens), 3), dtype=np.int32)
            batch.image_embedding_indices = rng.integers(-NUM_IMAGE_ROWS, NUM_IMAGE_ROWS, len(seq_lens), np.int32).clip(
                -1
            )
        if state_indices:
            batch.state_indices = to_int32_array(state_indices[step_index])
        executor.launch_forward(replace(batch, logits_indices=np.arange(sum(query_lens), dtype=np.int32)))
        outputs.append(executor.get_logits().cpu().clone())
        num_computed_tokens += query_lens
    return torch.cat(outputs)


def assert_rows_close(actual, expected, tolerance):
    assert actual.dtype == torch.float32
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-6)).max() < tolerance


def assert_matches_reference(
    target, dtype, build_op, input_size, output_size, steps, tolerance=0.0, cache_dtype="auto", state_indices=None
):
    arguments = (build_op, input_size, output_size, steps, state_indices)
    expected = compute_outputs(ReferenceBackend(CPU, dtype, cache_dtype), *arguments)
    actual = compute_outputs(target.backend_class(target.device, dtype, cache_dtype, 2), *arguments)
    assert_rows_close(actual, expected, max(tolerance, TOLERANCES[dtype]))


def test_fused_add_rms_norm_matches_reference(target, dtype):
    def build_op(backend):
        first_norm = make_norm(backend, 72)
        second_norm = make_norm(backend, 72)

        def forward(x):
            x, residual = backend.fused_add_rms_norm(x, None, first_norm)
            output, _ = backend.fused_add_rms_norm(x, residual, second_norm)
            return output

        return forward

    assert_matches_reference(target, dtype, build_op, 72, 72, steps=[[1], [9]])


def test_fused_add_rms_norm_applies_input_norm_and_scale(target, dtype):
    def build_op(backend):
        norms = [make_norm(backend, 72) for _ in range(5)]

        def forward(x):
            x, residual = backend.fused_add_rms_norm(x, None, norms[0], scale=3.0)
            # `branch` and `residual` are both read again, so this call must not overwrite its input.
            branch, _ = backend.fused_add_rms_norm(residual, None, norms[1])
            x, residual = backend.fused_add_rms_norm(x, residual, norms[2], input_norm=norms[3], scale=0.4)
            _, residual = backend.fused_add_rms_norm(branch, residual, norms[4])
            return residual

        return forward

    assert_matches_reference(target, dtype, build_op, 72, 72, steps=[[1], [9]])


@pytest.mark.parametrize(
    ("has_bias", "activation"),
    [(False, None), (True, None), (False, "silu"), (True, "silu"), (False, "gelu"), (True, "clamped_silu")],
)
def test_linear_matches_reference(target, dtype, has_bias, activation):
    def build_op(backend):
        num_rows = 2 * 88 if activation else 88
        bias = make_random_tensor(backend, num_rows, dtype=torch.float32) if has_bias else None
        weight = make_random_tensor(backend, num_rows, 168, scale=0.4 if activation == "clamped_silu" else 0.1)
        layer = backend.pack_linear(weight, bias, activation)
        return lambda x: backend.linear(x, layer)

    assert_matches_reference(target, dtype, build_op, 168, 88, steps=[[1], [3], [19], [70]])


class QuantizedLayout(NamedTuple):
    scheme: str
    input_size: int
    group_size: int
    scale_dtype: torch.dtype = torch.float16
    is_permuted: bool = False


QUANTIZED_LAYOUTS = {
    "fp8_per_channel": QuantizedLayout("fp8", 160, 160, torch.float32),
    "fp8_per_block": QuantizedLayout("fp8", 256, 128, torch.float32),
    "int8_per_channel": QuantizedLayout("int8", 160, 160, torch.float32),
    "int8_group32": QuantizedLayout("int8", 160, 32),
    "int8_group128": QuantizedLayout("int8", 384, 128),
    "int4_group32": QuantizedLayout("int4", 160, 32),
    "int4_group128": QuantizedLayout("int4", 384, 128),
    "int4_per_channel": QuantizedLayout("int4", 96, 96, torch.float32),
    "int4_act_order": QuantizedLayout("int4", 256, 64, is_permuted=True),
    "mxfp4": QuantizedLayout("mxfp4", 160, 32, torch.float32),
    "nvfp4": QuantizedLayout("nvfp4", 160, 16),
}
VALUE_MAGNITUDES = {"fp8": 100, "int8": 70, "int4": 6, "mxfp4": 3}  # typical, before scaling


def make_quantized_weight(backend, num_rows, layout):
    shape = (num_rows, layout.input_size)
    if layout.scheme == "nvfp4":
        magnitudes = (0.2 + torch.rand(num_rows, layout.input_size // 16)).repeat_interleave(16, 1)
        return quantize((torch.randn(shape) * magnitudes / layout.input_size**0.5).to(backend.device), "nvfp4")
    scale_shape = (num_rows, layout.input_size // layout.group_size)
    zero_points = torch.randint(16, scale_shape, dtype=torch.uint8) if layout.scheme == "int4" else None
    values_by_scheme = {
        "fp8": (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn),
        "int8": torch.randint(-128, 128, shape, dtype=torch.int8),
        "int4": torch.randint(16, shape, dtype=torch.uint8),
        "mxfp4": torch.randint(16, shape, dtype=torch.uint8),
    }
    scales = (0.5 + torch.rand(scale_shape)) / VALUE_MAGNITUDES[layout.scheme] / layout.input_size**0.5
    scales = scales.to(layout.scale_dtype)
    if layout.scheme == "mxfp4":
        scales = scales.float().log2().round().exp2()
    permutation = torch.randperm(layout.input_size).int() if layout.is_permuted else None
    tensors = (values_by_scheme[layout.scheme], scales, zero_points, permutation)
    return QuantizedWeight(*(None if tensor is None else tensor.to(backend.device) for tensor in tensors))


@pytest.mark.parametrize("layout_name", QUANTIZED_LAYOUTS)
@pytest.mark.parametrize("activation", [pytest.param(None, marks=pytest.mark.slow), "silu"])
def test_quantized_linear_matches_reference(target, kernel_choice, layout_name, activation):
    layout = QUANTIZED_LAYOUTS[layout_name]

    def build_op(backend):
        num_rows = 2 * 80 if activation else 80
        bias = make_random_tensor(backend, num_rows, dtype=torch.float32)
        layer = backend.pack_linear(make_quantized_weight(backend, num_rows, layout), bias, activation)
        return lambda x: backend.linear(x, layer)

    # A backend may quantize the activations to the weights' 8-bit dtype.
    tolerance = 0.08 if layout.scheme == "fp8" else 0.025
    steps = [[1], [5], [66]]
    assert_matches_reference(target, target.half_dtype, build_op, layout.input_size, 80, steps, tolerance)


@pytest.mark.parametrize("output_size", [32, 64, 128, 160, 256, 448])
def test_linear_single_row_covers_all_output_panels(target, output_size):
    def build_op(backend):
        layer = backend.pack_linear(make_quantized_weight(backend, output_size, QuantizedLayout("int8", 64, 32)))
        return lambda x: backend.linear(x, layer)

    assert_matches_reference(target, target.half_dtype, build_op, 64, output_size, steps=[[1]], tolerance=0.025)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_embedding_returns_zeros_outside_vocabulary_shard(target, scheme):
    if scheme and not target.backend_class.quantizes_embeddings:
        pytest.skip("this backend does not quantize embeddings")

    def compute_logits(backend):
        torch.manual_seed(0)
        if scheme:
            weight = make_quantized_weight(backend, 45, QuantizedLayout(scheme, 64, 32))
        else:
            weight = make_random_tensor(backend, 45, 64)
        embedding = backend.pack_embedding(weight)
        model = SimpleNamespace(
            forward=lambda: backend.embed(embedding, 50), compute_logits=lambda x: backend.compute_logits(x, embedding)
        )
        executor = backend.create_executor(model, LIMITS)
        executor.launch_forward(make_batch([([0, 49, 50, 77, 94, 95, 60], 0)], [[0]]))
        last_token_logits = executor.get_logits().cpu().clone()
        return torch.cat([last_token_logits, executor.compute_logits_at(to_int32_array(range(6))).cpu()])

    actual = compute_logits(target.backend_class(target.device, torch.float32))
    expected = compute_logits(ReferenceBackend(CPU, torch.float32))
    assert expected.any(dim=1).tolist() == [True, False, False, True, True, True, False]
    assert_rows_close(actual, expected, 0.025 if scheme else 1e-4)


def assert_moe_matches_reference(
    target, dtype, make_weight, hidden_size, intermediate_size, activation, all_features, tolerance=0.0
):
    """`all_features` adds biases, expert scales, a shared expert and a softmax over all router logits."""

    def build_op(backend):
        def make_linear(num_rows, num_columns, activation=None):
            bias = make_random_tensor(backend, num_rows, dtype=torch.float32) if all_features else None
            return backend.pack_linear(make_weight(backend, num_rows, num_columns), bias, activation)

        gate_up_layers = [make_linear(2 * intermediate_size, hidden_size, activation) for _ in range(6)]
        down_layers = [make_linear(hidden_size, intermediate_size) for _ in range(6)]
        experts = backend.pack_experts(gate_up_layers, down_layers)
        # The router's logits are copies of inputs, so that rounding cannot change the routing. Experts 1 and 3 tie.
        input_indices = [0, 1, 2, 1, 3, 4]
        if all_features:
            input_indices.append(5)  # the shared expert's gate
        router = backend.pack_linear(torch.eye(hidden_size, dtype=backend.dtype, device=backend.device)[input_indices])
        shared_expert = backend.pack_linear(make_random_tensor(backend, hidden_size, hidden_size, scale=0.1))
        if all_features:
            routing = RoutingConfig(top_k=3, renormalize=False, expert_scales=make_norm(backend, 6).weight)
        else:
            routing = RoutingConfig(top_k=2)

        def forward(x):
            router_logits = backend.linear(x, router)
            shared_output = backend.linear(x, shared_expert) if all_features else None
            return backend.fused_moe(x, router_logits, experts, routing, shared_output)

        return forward

    steps = [[3]] if target.is_interpreted and not all_features else [[1], [3], [75]]
    assert_matches_reference(target, dtype, build_op, hidden_size, hidden_size, steps, tolerance)


@pytest.mark.parametrize(("activation", "all_features"), [("silu", False), ("gelu", True)])
def test_fused_moe_matches_reference(target, dtype, activation, all_features):
    make_weight = partial(make_random_tensor, scale=0.1)
    assert_moe_matches_reference(target, dtype, make_weight, 72, 40, activation, all_features)


@pytest.mark.parametrize(
    "layout_name", ["fp8_per_channel", "fp8_per_block", "int8_group32", "int4_group32", "mxfp4", "nvfp4"]
)
def test_quantized_fused_moe_matches_reference(target, layout_name):
    layout = QUANTIZED_LAYOUTS[layout_name]
    is_per_channel = layout.group_size == layout.input_size

    def make_weight(backend, num_rows, num_columns):
        group_size = num_columns if is_per_channel else layout.group_size
        return make_quantized_weight(backend, num_rows, layout._replace(input_size=num_columns, group_size=group_size))

    assert_moe_matches_reference(
        target,
        target.half_dtype,
        make_weight,
        hidden_size=layout.input_size,
        intermediate_size=layout.input_size // 2 if layout.group_size == 128 else 96,
        activation="clamped_silu" if layout.scheme == "mxfp4" else "silu",
        all_features=layout.scheme == "mxfp4",
        tolerance=0.12 if layout.scheme == "fp8" else 0.04,
    )


@pytest.mark.parametrize(("num_groups", "top_k_groups", "renormalize"), [(1, 1, True), (3, 2, True), (4, 1, False)])
def test_fused_moe_sigmoid_routing_matches_reference(target, num_groups, top_k_groups, renormalize):
    def build_op(backend):
        def make_linear(num_rows, activation=None):
            return backend.pack_linear(make_random_tensor(backend, num_rows, 32, scale=0.2), None, activation)

        experts = backend.pack_experts(
            [make_linear(64, "silu") for _ in range(12)], [make_linear(32) for _ in range(12)]
        )
        router = backend.pack_linear(torch.eye(12, 32, dtype=backend.dtype, device=backend.device))
        shared_expert = make_linear(32)
        bias = backend.pack_vector(make_random_tensor(backend, 12, scale=0.3, dtype=torch.float32) - 1)
        routing = RoutingConfig(3, renormalize, None, bias, num_groups, top_k_groups)
        return lambda x: backend.fused_moe(
            x, backend.linear(x, router), experts, routing, backend.linear(x, shared_expert)
        )

    steps = [[3]] if target.is_interpreted else [[1], [3], [75]]
    assert_matches_reference(target, torch.float32, build_op, 32, 32, steps)


def test_fused_moe_precomputed_weights_match_reference(target):
    def build_op(backend):
        def make_linear(num_rows, activation=None):
            return backend.pack_linear(make_random_tensor(backend, num_rows, 32, scale=0.2), None, activation)

        experts = backend.pack_experts([make_linear(64, "silu") for _ in range(6)], [make_linear(32) for _ in range(6)])
        router = backend.pack_linear(torch.eye(6, 32, dtype=backend.dtype, device=backend.device))
        routing = RoutingConfig(3, has_precomputed_weights=True)
        return lambda x: backend.fused_moe(x, backend.linear(x, router), experts, routing, None)

    steps = [[3]] if target.is_interpreted else [[1], [75]]
    assert_matches_reference(target, torch.float32, build_op, 32, 32, steps)


def make_state_indices(input_slot, output_slot, output_token_count, **snapshot_fields):
    return StateIndices(input_slot, output_slot=output_slot, output_token_count=output_token_count, **snapshot_fields)


DELTA_RULE_STEPS = [[90, 1, 0], [40, 1, 2], [5, 4, 1], [1, 1, 1], [0, 3, 0]]
DELTA_RULE_STATE_INDICES = [
    # Two prefills from zeros, one of which writes a snapshot.
    [make_state_indices(-1, 0, 90, snapshot_slot=4, snapshot_token_count=64), make_state_indices(-1, 1, 1)],
    # A prefill chunk, a decode, and a prefill from that snapshot.
    [make_state_indices(0, 0, 40), make_state_indices(1, 1, 1), make_state_indices(4, 2, 2)],
    # Draft tokens, which are excluded from the saved state.
    [
        make_state_indices(0, 0, 1),
        make_state_indices(1, 1, 2, snapshot_slot=3, snapshot_token_count=1),
        make_state_indices(2, 2, 1),
    ],
    # Decodes, one of which writes a snapshot.
    [
        make_state_indices(0, 0, 1, snapshot_slot=4, snapshot_token_count=1),
        make_state_indices(3, 1, 1),
        make_state_indices(2, 2, 1),
    ],
    # A prefill from that snapshot.
    [make_state_indices(4, 1, 3)],
]


@pytest.mark.parametrize(
    "spec", [GatedDeltaNetSpec(1, 3, 32, 16, 4), GatedDeltaNetSpec(2, 2, 16, 64, 4)], ids=["grouped", "large_values"]
)
def test_gated_delta_rule_matches_reference(target, dtype, spec):
    interpreted_dtype = torch.float32 if spec.num_key_heads == 1 else torch.bfloat16
    if target.is_interpreted and dtype != interpreted_dtype:
        pytest.skip("Triton's interpreter is slow, so it runs one dtype for each spec")
    num_heads = spec.num_value_heads
    output_size = num_heads * spec.value_size
    input_size = spec.conv_dim + output_size

    def build_op(backend):
        conv_weight = make_random_tensor(backend, spec.conv_kernel_size, spec.conv_dim, scale=0.5, dtype=torch.float32)
        log_decay_rates = make_random_tensor(backend, num_heads, scale=2, dtype=torch.float32) - 2
        dt_bias = make_random_tensor(backend, num_heads, dtype=torch.float32)
        weights = GatedDeltaNetWeights(
            conv_weight=backend.pack_vector(conv_weight),
            decay_rates=backend.pack_vector(-log_decay_rates.exp()),
            dt_bias=backend.pack_vector(dt_bias),
            norm=make_norm(backend, spec.value_size),
        )
        states = backend.allocate_recurrent_states(spec, 5)
        ba_proj = backend.pack_linear(make_random_tensor(backend, 2 * num_heads, input_size, scale=0.1))
        return lambda x: backend.gated_delta_rule(x, backend.linear(x, ba_proj), spec, states, weights)

    assert_matches_reference(
        target,
        dtype,
        build_op,
        input_size,
        output_size,
        DELTA_RULE_STEPS,
        tolerance=3 * TOLERANCES[dtype],
        state_indices=DELTA_RULE_STATE_INDICES,
    )


class AttentionCase(NamedTuple):
    spec: AttentionSpec
    num_norms: int = 0  # 2 normalizes Q and K, and 3 also V
    has_sinks: bool = False


ATTENTION_CASES = {
    "gqa": AttentionCase(AttentionSpec(6, 2, 64, 0.125)),
    "qk_norm": AttentionCase(AttentionSpec(2, 1, 128, 0.09), num_norms=2),
    "head_size_24": AttentionCase(AttentionSpec(2, 2, 24, 0.2), num_norms=2),
    "mqa": AttentionCase(AttentionSpec(20, 1, 16, 0.25)),
    "sliding_window": AttentionCase(AttentionSpec(2, 1, 32, 0.18, sliding_window=WINDOW_SIZE, cache_group=1)),
    "sliding_window_with_sinks": AttentionCase(
        AttentionSpec(4, 2, 16, 0.25, sliding_window=WINDOW_SIZE, cache_group=1), has_sinks=True
    ),
    "gated": AttentionCase(AttentionSpec(4, 2, 32, 0.18, gated=True), num_norms=2),
    "query_scaling": AttentionCase(AttentionSpec(2, 1, 16, 0.25, query_scaling=QueryScaling(0.4, 20))),
    "mrope": AttentionCase(AttentionSpec(2, 1, 40, 0.16, mrope_section=(9, 5, 3)), num_norms=2),
    "head_size_512_with_v_norm": AttentionCase(AttentionSpec(2, 1, 512, 0.05), num_norms=3),
}
# Prefills, a prefill chunk with decodes, draft verification, decodes, and a single decode.
MIXED_STEPS = [[70, 1, 9], [58, 1, 1], [3, 4, 1], [1, 1, 1], [1, 0, 0]]


def assert_attention_matches_reference(target, dtype, case, steps=MIXED_STEPS, **options):
    spec = case.spec
    max_seq_len = int(np.sum(steps, 0).max())

    def build_op(backend):
        frequencies = tuple(100.0 ** (-2 * index / spec.head_size) for index in range(spec.head_size // 2))
        rope = backend.pack_rope(RopeConfig(frequencies, 1.0).compute_cos_sin_cache(max_seq_len, backend.device))
        norms = [make_norm(backend, spec.head_size) for _ in range(case.num_norms)]
        sinks = None
        if case.has_sinks:
            sinks = backend.pack_vector(make_random_tensor(backend, spec.num_heads, scale=2, dtype=torch.float32))
        kv_cache = backend.allocate_kv_cache(spec, len(steps[0]) * ceil_div(max_seq_len, backend.block_size))
        return lambda x: backend.attention(x, spec, kv_cache, rope, norms, sinks)

    output_size = spec.num_heads * spec.head_size
    input_size = output_size + 2 * spec.num_kv_heads * spec.head_size
    if spec.gated:
        input_size += output_size
    assert_matches_reference(target, dtype, build_op, input_size, output_size, steps, **options)


@pytest.mark.parametrize("case_name", ATTENTION_CASES)
def test_attention_matches_reference(target, case_name):
    assert_attention_matches_reference(target, torch.float32, ATTENTION_CASES[case_name])


@pytest.mark.parametrize("window_options", [{}, {"sliding_window": WINDOW_SIZE, "cache_group": 1}], ids=str)
def test_attention_query_only_reads_cache_of_other_layer(target, window_options):
    source_spec = AttentionSpec(4, 2, 16, 0.25, **window_options)
    spec = replace(source_spec, query_only=True)

    def build_op(backend):
        frequencies = tuple(100.0 ** (-index / 8) for index in range(8))
        rope = backend.pack_rope(RopeConfig(frequencies, 1.0).compute_cos_sin_cache(64, backend.device))
        q_norm = make_norm(backend, 16)
        source_cache = backend.allocate_kv_cache(source_spec, 2 * ceil_div(44, backend.block_size))
        kv_cache = backend.share_kv_cache(spec, source_cache)

        def run_layers(x):
            queries = backend.attention(x, source_spec, source_cache, rope, [], None)
            return backend.attention(queries, spec, kv_cache, rope, [q_norm], None)

        return run_layers

    assert_matches_reference(target, torch.float32, build_op, 128, 64, [[40, 2], [3, 1], [1, 1]])


@pytest.mark.parametrize("window_size", [None, WINDOW_SIZE])
def test_bidirectional_attention_matches_reference(target, window_size):
    spec = AttentionSpec(4, 2, 16, 0.25, window_size, cache_group=1 if window_size else 0, bidirectional=True)
    steps = [[70, 2], [3, 1]] if target.is_interpreted else [[70, 2], [176, 1], [17, 0], [3, 9]]
    assert_attention_matches_reference(target, torch.float32, AttentionCase(spec), steps)


@pytest.mark.parametrize(("has_embeddings", "accumulate"), [(True, False), (True, True), (False, False)])
def test_merge_image_embeddings_matches_reference(target, has_embeddings, accumulate):
    def build_op(backend):
        embeddings = make_random_tensor(backend, NUM_IMAGE_ROWS, 44) if has_embeddings else None
        return lambda x: backend.merge_image_embeddings(x, embeddings, accumulate)

    assert_matches_reference(target, torch.float32, build_op, 44, 44, [[20, 2], [3, 1], [1, 1]])


def test_tanh_gelu_matches_reference(target):
    assert_matches_reference(target, torch.float32, lambda backend: backend.tanh_gelu, 44, 44, [[20, 2]])


@pytest.mark.parametrize(("num_tokens", "head_size"), [(1, 8), (53, 72), (160, 64)])
def test_dense_attention_matches_definition(target, num_tokens, head_size):
    backend = target.backend_class(target.device, torch.float32, "auto", 2)
    torch.manual_seed(0)
    q, k, v = make_random_tensor(backend, num_tokens, 3, 5, head_size).unbind(1)
    weights = (0.3 * torch.einsum("qhd,khd->hqk", q, k)).softmax(2)
    expected = torch.einsum("hqk,khd->qhd", weights, v)
    torch.testing.assert_close(backend.run_dense_attention(q, k, v, 0.3), expected, atol=1e-4, rtol=0)


def test_attention_supports_each_dtype(target, dtype):
    assert_attention_matches_reference(target, dtype, ATTENTION_CASES["qk_norm"], steps=[[70, 2], [1, 1]])


@pytest.mark.parametrize(("gated", "has_sinks"), [(False, False), (True, False), (False, True)])
@pytest.mark.slow
def test_attention_batches_long_prefill_with_decode(target, kernel_choice, gated, has_sinks):
    case = AttentionCase(AttentionSpec(2, 1, 16, 0.25, gated=gated), has_sinks=has_sinks)
    assert_attention_matches_reference(target, torch.float16, case, steps=[[2, 0], [1, 170], [1, 1]])


@pytest.mark.parametrize(("cache_dtype", "tolerance"), [("auto", 0), ("int8", 0.025)])
def test_attention_prefills_chunk_after_cached_tokens(target, kernel_choice, cache_dtype, tolerance):
    case = AttentionCase(AttentionSpec(2, 1, 16, 0.25, gated=True), has_sinks=True)
    steps = [[1, 200], [1, 70]]
    assert_attention_matches_reference(target, torch.float16, case, steps, cache_dtype=cache_dtype, tolerance=tolerance)


@pytest.mark.parametrize("cache_dtype", ["fp8", "int8"])
@pytest.mark.parametrize("activation_dtype", [torch.float32, torch.float16], ids=str)
def test_attention_supports_quantized_kv_cache(target, cache_dtype, activation_dtype):
    if cache_dtype not in target.backend_class(target.device, torch.float32).supported_cache_dtypes:
        pytest.skip(f"kv_cache_dtype={cache_dtype} is not supported on this device")
    assert_attention_matches_reference(
        target,
        activation_dtype,
        ATTENTION_CASES["gqa"],
        steps=[[70, 2], [3, 1], [1, 1]],
        tolerance=0.08 if cache_dtype == "fp8" else 0.025,
        cache_dtype=cache_dtype,
    )


def sample_with_target_and_reference(target, logits, metadata):
    """Return the actual and the expected token ids."""
    backend = target.backend_class(target.device, torch.float32, "auto", 2)
    strided_logits = torch.nn.functional.pad(logits, (0, 3), value=99.0).to(target.device)[:, :-3]
    actual = backend.sample(strided_logits, metadata)
    assert actual.dtype == torch.int32
    expected = ReferenceBackend(CPU, torch.float32).sample(logits.clone(), metadata)
    return actual.tolist(), expected.tolist()


@pytest.mark.parametrize(("seed", "vocab_size"), [(0, 301), (1, 301), (2, 9001)])
def test_sample_matches_reference(target, seed, vocab_size):
    rng = np.random.default_rng(seed)
    num_samples = 24
    logits = torch.tensor(rng.normal(0, 2, (num_samples, vocab_size)), dtype=torch.float32)
    logits[::3] = logits[::3].mul(4).round() / 4  # creates ties
    flat_indices = rng.choice(logits.numel(), logits.numel() // 10, replace=False).astype(np.int32)
    adjustments = LogitAdjustments(
        sample_indices=flat_indices // vocab_size,
        token_ids=flat_indices % vocab_size,
        penalties=np.float32(rng.choice([1, 1.3, 0.7], len(flat_indices))),
        biases=np.float32(rng.choice([0, 2, -1, -np.inf], len(flat_indices))),
    )
    metadata = make_sampling_metadata(
        num_samples,
        temperature=rng.choice([0, 1e-5, 0.7, 1, 2, 2], num_samples),
        top_k=rng.choice([0, 0, 1, 5, 200], num_samples),
        top_p=rng.choice([1, 1, 1e-9, 0.3, 0.9], num_samples),
        min_p=rng.choice([0, 0, 0, 0.2, 1], num_samples),
        gumbel_seeds=rng.integers(2**64, size=num_samples, dtype=np.uint64),
        logit_adjustments=adjustments,
        grammar_bitmask=rng.integers(-(2**31), 2**31, (3, ceil_div(vocab_size, 32)), dtype=np.int32),
        bitmask_indices=rng.integers(-1, 3, num_samples),
    )
    actual, expected = sample_with_target_and_reference(target, logits, metadata)
    assert actual == expected


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1e-5, "top_k": 5, "top_p": 0.5}], ids=str)
def test_sample_returns_valid_token_for_non_finite_logits_and_empty_bitmask(target, options):
    logits = torch.zeros(5, 70)
    logits[0] = torch.nan
    logits[1] = -torch.inf
    logits[2, :69] = torch.nan
    logits[3, 40] = torch.inf
    metadata = make_sampling_metadata(
        5, grammar_bitmask=np.zeros((1, 3), np.int32), bitmask_indices=[-1, -1, -1, -1, 0], **options
    )
    actual, expected = sample_with_target_and_reference(target, logits, metadata)
    assert expected == [0, 0, 69, 40, 0]
    assert actual[2:4] == [69, 40]
    assert all(0 <= token_id < 70 for token_id in actual)


@pytest.mark.parametrize(
    ("model_type", "config", "settings", "tolerance"),
    [
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, {}, 1e-4),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, {"dtype": "fp16"}, 0.01),
        ("llama", {}, {"quantization": "int4", "kv_cache_dtype": "int8"}, 0.1),
    ],
)
def test_model_logits_match_reference(target, tmp_path, model_type, config, settings, tolerance):
    save_checkpoint(tmp_path, model_type, **config)
    sequences = make_random_sequences(14, 5)
    chunk_sizes = (11, 2)
    runner = make_runner(tmp_path, target.backend_class, device=target.device.type, **settings)
    actual = compute_all_logits(runner, sequences, chunk_sizes)
    expected = compute_all_logits(make_runner(tmp_path, **settings), sequences, chunk_sizes)
    assert_rows_close(actual, expected, tolerance)
