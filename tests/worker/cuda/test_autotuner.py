"""The autotuner's decisions, and the correctness of every candidate that it can choose."""

from typing import NamedTuple

import pytest
import torch
from huggingface_hub import constants

from actors.errors import ModelLoadError
from actors.worker.kernels.cuda import attention_tuning, autotuner
from actors.worker.kernels.cuda.attention import make_attention_policy
from actors.worker.kernels.cuda.attention_tuning import AttentionOp, AttentionWorkload, BatchSize
from actors.worker.kernels.cuda.autotuner import Autotuner, Benchmark, compute_row_error
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.fused_moe import MoEOp
from actors.worker.kernels.cuda.linear import LinearOp
from actors.worker.kernels.specs import AttentionSpec
from actors.worker.quantization.quantize import quantize
from actors.worker.quantization.quantized_weight import QuantizedWeight
from tests.worker.checkpoints import save_checkpoint
from tests.worker.cuda.kernel_choice import shrink_sdpa_ranges
from tests.worker.runner_utils import compute_all_logits, compute_relative_error, make_random_sequences, make_runner

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
SCHEMES = [None, "fp8", "fp8 by block", "int8", "int4", "mxfp4"]
MICROSECONDS = {"default": 5.0, "fast": 2.0, "wrong": 1.0, "nan": 1.0, "too large": 1.0}


class FakeOp(NamedTuple):
    size: int

    def list_configs(self, properties):
        return list(MICROSECONDS)

    def build_benchmark(self, properties, layers):
        def run(config, call_index):
            if config == "too large":
                raise RuntimeError("out of resources")
            return torch.full((1, 4), {"wrong": 2.0, "nan": torch.nan}.get(config, 1.0))

        return Benchmark(run, torch.tensor([0]), torch.ones(1, 4), tolerance=0.01)


@pytest.fixture
def timed_configs(monkeypatch, tmp_path):
    """Replace the GPU timer, and return the list of the configs that it times."""
    configs = []

    class FakeTimer:
        def measure_microseconds(self, function):
            configs.extend(function.args)
            return MICROSECONDS[configs[-1]]

    monkeypatch.setattr(autotuner, "GraphTimer", FakeTimer)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")
    return configs


def tune_fake_op(gpu_name="GPU A"):
    tuner = Autotuner(DeviceProperties(DEVICE, gpu_name))
    assert tuner.select_config(FakeOp(1), layer=None) == "default"
    tuner.tune(lambda: tuner.select_config(FakeOp(1), layer=None))
    return tuner.select_config(FakeOp(1), layer=None)


def test_autotuner_selects_fastest_correct_config(timed_configs):
    assert tune_fake_op() == "fast"
    assert timed_configs == ["default", "fast"]


def test_autotuner_reuses_choices_for_same_gpu_only(timed_configs):
    tune_fake_op()
    assert tune_fake_op() == "fast"
    assert len(timed_configs) == 2
    tune_fake_op("GPU B")
    assert len(timed_configs) == 4


@pytest.mark.parametrize("content", [b"", b'{"Fake', b"[1]"])
def test_autotuner_replaces_damaged_choices_file(timed_configs, content):
    tune_fake_op()
    autotuner.get_choices_path(DeviceProperties(DEVICE, "GPU A")).write_bytes(content)
    assert tune_fake_op() == "fast"


def test_autotuner_works_without_writable_cache(timed_configs, tmp_path):
    (tmp_path / "assets").touch()  # a file where the directory should be
    assert tune_fake_op() == "fast"


def test_autotuner_fails_and_saves_nothing_without_correct_candidate(timed_configs, monkeypatch):
    monkeypatch.setattr(FakeOp, "list_configs", lambda self, properties: ["wrong", "too large"])
    tuner = Autotuner(DeviceProperties(DEVICE))
    with pytest.raises(ModelLoadError, match="no kernel candidate"):
        tuner.tune(lambda: tuner.select_config(FakeOp(1), layer=None))
    assert not autotuner.get_choices_path(DeviceProperties(DEVICE)).exists()


@pytest.mark.gpu
def test_autotuned_model_matches_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")
    save_checkpoint(tmp_path)
    settings = {"dtype": "bfloat16", "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**26}
    runner = make_runner(tmp_path, CudaBackend, device="cuda", autotune_kernels=True, **settings)
    assert "LinearOp" in autotuner.get_choices_path(runner.backend.properties).read_text()
    sequences = make_random_sequences(45)
    expected = compute_all_logits(make_runner(tmp_path, **settings), sequences)
    assert compute_relative_error(compute_all_logits(runner, sequences), expected) < 0.03


def pack_random_linear(backend, scheme, output_size, input_size, activation=None):
    weight = torch.randn(output_size, input_size, device=DEVICE) / input_size**0.5
    if scheme == "fp8 by block":
        scales = torch.rand(output_size, input_size // 128, device=DEVICE) + 0.5
        weight = QuantizedWeight((weight * 100).to(torch.float8_e4m3fn), scales / 100)
    else:
        weight = quantize(weight, scheme) if scheme else weight.to(DTYPE)
    return backend.pack_linear(weight, torch.randn(output_size, device=DEVICE) / 4, activation)


def assert_candidates_match_library(backend, op, layer):
    benchmark = op.build_benchmark(backend.properties, [layer])
    configs = op.list_configs(backend.properties)
    errors = {
        config: compute_row_error(benchmark.run(config, 0)[benchmark.check_rows], benchmark.expected)
        for config in configs
    }
    assert {config: error for config, error in errors.items() if not error <= benchmark.tolerance} == {}


@pytest.fixture
def backend(triton_interpreter):
    torch.manual_seed(0)
    return CudaBackend(DEVICE, DTYPE)


@pytest.mark.parametrize("num_rows", [8, 72, 264] if HAS_GPU else [8, 72])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow
def test_linear_candidates_match_library(backend, scheme, num_rows):
    layer = pack_random_linear(backend, scheme, 288 if HAS_GPU else 64, 512, "silu")
    assert_candidates_match_library(backend, LinearOp(layer.layout, DTYPE, DTYPE, num_rows), layer)


@pytest.mark.parametrize("num_tokens", [2, 100] if HAS_GPU else [1])
@pytest.mark.parametrize("scheme", SCHEMES if HAS_GPU else ["fp8 by block", "mxfp4"])
def test_moe_candidates_match_library(backend, scheme, num_tokens):
    gate_up_projs = [pack_random_linear(backend, scheme, 256, 128, "silu") for _ in range(4)]
    experts = backend.pack_experts(gate_up_projs, [pack_random_linear(backend, scheme, 128, 128) for _ in range(4)])
    op = MoEOp(experts.gate_up_proj.layout, experts.down_proj.layout, DTYPE, 4, 2, num_tokens)
    assert_candidates_match_library(backend, op, experts)


@pytest.mark.parametrize("cache_dtype", [DTYPE, torch.float8_e4m3fn], ids=["auto", "fp8"])
@pytest.mark.parametrize("workload", [AttentionWorkload.SMALL_DECODE, AttentionWorkload.LONG_PREFILL])
def test_attention_candidates_match_library(backend, monkeypatch, workload, cache_dtype):
    if not HAS_GPU:
        shrink_sdpa_ranges(monkeypatch)
        monkeypatch.setitem(attention_tuning.BATCH_SIZES, workload, BatchSize(1, 64 if workload.is_prefill else 1, 192))
    spec = AttentionSpec(8, 2, 128, 0.09) if HAS_GPU else AttentionSpec(2, 1, 16, 0.25)
    policy = make_attention_policy(backend.properties, [spec], DTYPE)
    assert_candidates_match_library(backend, AttentionOp(spec, DTYPE, cache_dtype, policy, workload), layer=None)
