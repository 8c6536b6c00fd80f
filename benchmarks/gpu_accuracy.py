"""Mean logprob error from float32, for a few layers of a published config at its real width, with random weights.

The baseline is transformers in bfloat16, if that represents the weights exactly. For fp8, int8 and int4 it is the
quantization scheme computed in float32: the quantized weights, and for fp8 (W8A8) also the quantized activations.

With TRITON_INTERPRET=1, the CUDA backend runs in Triton's interpreter, with an H100's tiles and a smaller workload.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode

from actors.engine.core import EngineCore
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.cuda.autotuner import Autotuner, TunableOp
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.fused_moe import FusedMoEConfig
from actors.worker.kernels.cuda.gemm import GemmConfig
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.model_runner import TorchModelRunner
from actors.worker.quantization.quantized_weight import FP8_MAX, QuantizedWeight
from benchmarks.harness.triton_interpreter import patch_interpreter
from benchmarks.harness.truncated_model import VOCAB_SIZE, save_truncated_model
from serve_app.bench import report
from serve_app.bench.report import Row

QUANTIZED_MARGIN = 1.03  # two correct implementations of a scheme round differently, and have equal errors on average
INTERPRETED_H100 = DeviceProperties(torch.device("cpu"), capability=90, shared_memory_bytes=227 * 1024, num_sms=132)
INTERPRETED_BLOCK_N = 2048  # fewer programs are faster to interpret, and each output's arithmetic stays the same


class Workload(NamedTuple):
    num_sequences: int
    # A few percent of tokens select another expert than in float32, which multiplies their error by 10 or more. The
    # mean is stable only if it includes more than a handful of those.
    num_moe_sequences: int
    num_prompt_tokens: int
    num_decode_steps: int
    min_num_layers: int
    max_experts_per_choice: int  # the number of experts is at most this times top_k


COMPILED_WORKLOAD = Workload(
    num_sequences=4,
    num_moe_sequences=8,
    num_prompt_tokens=256,
    num_decode_steps=128,
    min_num_layers=2,
    max_experts_per_choice=sys.maxsize,
)
# The decode step reaches a second KV block, so that its attention is split.
INTERPRETER_WORKLOAD = Workload(
    num_sequences=2,
    num_moe_sequences=8,
    num_prompt_tokens=64,
    num_decode_steps=1,
    min_num_layers=1,
    max_experts_per_choice=2,
)


class ScoredSequences(NamedTuple):
    token_ids: list[list[int]]
    logprobs: np.ndarray  # [num_sequences, length - 1, VOCAB_SIZE], after each token but the last


class Run(NamedTuple):
    quantization: str
    result: ScoredSequences
    bfloat16_logprobs: np.ndarray  # of transformers
    scheme_logprobs: np.ndarray | None  # of `BaselineBackend`; None if the weights are exact


class BaselineBackend(ReferenceBackend):
    quantizes_embeddings = False  # as in the CUDA backend

    def linear(self, x: Tensor, layer: Any) -> Tensor:
        """Round an fp8 layer's input to fp8, with a dynamic scale per token and per group of the weights."""
        weight = layer.weight
        if isinstance(weight, QuantizedWeight) and weight.scheme == "fp8":
            groups = x.unflatten(1, (-1, weight.group_size))
            scales = groups.abs().amax(2, keepdim=True) / FP8_MAX
            x = ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)
        return super().linear(x, layer)


class UpcastCpuMatmuls(TorchFunctionMode):
    """Multiplies bfloat16 matrices in float32 and rounds the product, as a GPU does. Most CPUs are faster that way."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (F.linear, torch._grouped_mm) and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return function(*(None if tensor is None else tensor.float() for tensor in args), **kwargs).bfloat16()
        return function(*args, **kwargs)


@contextmanager
def interpret_h100_kernels() -> Iterator[None]:
    """Among an H100's Triton candidates, select the largest tile at its highest split-K, and widen it."""

    def rank_config(config: Any) -> tuple[int, ...]:
        gemm = getattr(config, "gemm", config)
        return (gemm.block_n * gemm.block_k, gemm.block_m, gemm.split_k) if isinstance(gemm, GemmConfig) else ()

    def select_config(autotuner: Autotuner, op: TunableOp, layer: Any) -> Any:
        config = max(op.list_configs(INTERPRETED_H100), key=rank_config)
        if isinstance(config, FusedMoEConfig):
            return config._replace(gemm=config.gemm._replace(block_n=INTERPRETED_BLOCK_N))
        return config._replace(block_n=INTERPRETED_BLOCK_N) if isinstance(config, GemmConfig) else config

    with (
        patch_interpreter(),
        patch.object(DeviceProperties, "from_device", return_value=INTERPRETED_H100),
        patch.object(Autotuner, "select_config", select_config),
    ):
        yield


def run_engine(
    settings: ModelSettings, prompts: list[list[int]], max_tokens: int, backend_class: type[KernelBackend] | None = None
) -> ScoredSequences:
    core = EngineCore(TorchModelRunner(settings, backend_class=backend_class), settings)
    sampling_params = SamplingParams(max_tokens=max_tokens, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE)
    core.add_request(
        0, EngineRequest("0", [SequenceRequest(prompt, sampling_params, index) for index, prompt in enumerate(prompts)])
    )
    token_ids = [list(prompt) for prompt in prompts]
    logprobs: list[list[np.ndarray]] = [[] for _ in prompts]
    while core.has_unfinished_requests():
        core.step()
        for _, output in core.pop_outputs()[0].outputs:
            token_ids[output.index] += output.token_ids
            for entry in (output.prompt_logprobs or []) + (output.logprobs or []):
                logprobs[output.index].append(np.array(entry.top_logprobs)[np.argsort(entry.top_token_ids)])
    return ScoredSequences(token_ids, np.array(logprobs))


@torch.inference_mode()
def score_with_transformers(model: Any, token_ids: list[list[int]]) -> np.ndarray:
    with UpcastCpuMatmuls():
        logits = model(torch.tensor(token_ids, device=model.device)[:, :-1], use_cache=False).logits
    return logits.float().log_softmax(2).cpu().numpy()


def compute_errors(name: str, actual: np.ndarray, expected: np.ndarray, num_prompt_tokens: int) -> Row:
    prefill, decode = np.split(np.abs(actual - expected), [num_prompt_tokens], axis=1)
    return {f"{name} prefill": f"{prefill.mean():.4f}", f"{name} decode": f"{decode.mean():.4f}"}


def compare_run(run: Run, expected: np.ndarray, num_prompt_tokens: int) -> Row:
    """A quantized run may have its scheme's error plus bfloat16's. They are independent, so their squares add."""
    baseline = run.bfloat16_logprobs if run.scheme_logprobs is None else run.scheme_logprobs
    errors, baseline_errors, bfloat16_errors = (
        np.abs(logprobs - expected).mean(2) for logprobs in (run.result.logprobs, baseline, run.bfloat16_logprobs)
    )
    max_ratio = 1.0
    if run.scheme_logprobs is not None:
        max_ratio = QUANTIZED_MARGIN * np.hypot(1, bfloat16_errors.mean() / baseline_errors.mean())
    mean_ratio = errors.mean() / baseline_errors.mean()
    return {
        "quantization": run.quantization,
        "positions": errors.size,
        **compute_errors("headrace", run.result.logprobs, expected, num_prompt_tokens),
        **compute_errors("baseline", baseline, expected, num_prompt_tokens),
        "median ratio": f"{np.median(errors) / np.median(baseline_errors):.2f}",
        "mean ratio": f"{mean_ratio:.2f}",
        "limit": f"{max_ratio:.2f}",
        "passed": bool(mean_ratio <= max_ratio),
    }


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("config_directory", type=Path, help="contains the model's config.json")
    parser.add_argument(
        "--quantization",
        nargs="+",
        default=["none"],
        choices=["none", "fp8", "int8", "int4"],
        help="at load time; a checkpoint in MXFP4 or block-scaled fp8 keeps its format",
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="the limits are those of cuda")
    options = parser.parse_args()
    is_interpreted = triton.knobs.runtime.interpret and options.device == "cuda"
    workload = INTERPRETER_WORKLOAD if is_interpreted else COMPILED_WORKLOAD
    device: Literal["cuda", "cpu"] = "cpu" if is_interpreted else options.device
    max_tokens = 1 + workload.num_decode_steps
    runs = []
    with tempfile.TemporaryDirectory() as model_directory:
        model, checkpoint_format = save_truncated_model(
            options.config_directory,
            Path(model_directory),
            device,
            workload.min_num_layers,
            workload.max_experts_per_choice,
        )
        has_experts = any("experts" in name for name in model.state_dict())
        num_sequences = workload.num_moe_sequences if has_experts else workload.num_sequences
        prompts = np.random.default_rng(0).integers(VOCAB_SIZE, size=(num_sequences, workload.num_prompt_tokens))
        for quantization in options.quantization:
            settings = ModelSettings(
                model=model_directory,
                device=device,
                dtype="bfloat16",
                quantization=None if quantization == "none" else quantization,
                speculation=False,
                max_model_len=1024,
                max_num_seqs=8,
                max_num_batched_tokens=1024,
                kv_cache_memory_bytes=2**28,
            )
            if is_interpreted:
                with interpret_h100_kernels():
                    result = run_engine(settings, prompts.tolist(), max_tokens, CudaBackend)
            else:
                result = run_engine(settings, prompts.tolist(), max_tokens)
            bfloat16_logprobs = score_with_transformers(model, result.token_ids)
            scheme_logprobs = None
            if settings.quantization or checkpoint_format == "fp8":
                scheme_logprobs = run_engine(settings, result.token_ids, 0, BaselineBackend).logprobs
            name = settings.quantization or checkpoint_format or "none"
            runs.append(Run(name, result, bfloat16_logprobs, scheme_logprobs))
    model.float()
    rows = []
    for run in runs:
        expected = score_with_transformers(model, run.result.token_ids)
        rows.append({"model": options.config_directory.name} | compare_run(run, expected, workload.num_prompt_tokens))
    report.write_report(options, rows)
    if failed := [row["quantization"] for row in rows if not row["passed"]]:
        sys.exit(f"the mean ratio exceeds its limit for quantization={', '.join(failed)}")


if __name__ == "__main__":
    main()
