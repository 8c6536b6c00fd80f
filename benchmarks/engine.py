"""Throughput and step time of the engine without HTTP or Ray. With --fake, a step is only the host's overhead."""

import argparse
import itertools
import os
import time
from collections.abc import Sequence

import msgspec
import numpy as np

from actors.engine.core import EngineCore
from actors.protocol.lora import AdapterReference
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from actors.protocol.runner import ModelRunner
from actors.settings import ModelSettings
from benchmarks.harness import servers
from benchmarks.harness.fake_runner import DraftingNoOpRunner, NoOpRunner
from serve_app.bench import report
from serve_app.bench.load import RequestResult
from serve_app.bench.report import Row, parse_positive_int

COLUMNS = [
    "streams",
    "failed",
    "tokens/s",
    "prefill tokens/s",
    "first p50 ms",
    "first p99 ms",
    "token p50 ms",
    "step p50 ms",
    "step p99 ms",
    "tokens/pass",
]


def measure_burst(
    core: EngineCore,
    prompts: list[list[int]],
    sampling_params: SamplingParams,
    adapters: Sequence[AdapterReference] = (),
) -> Row:
    """Add all `prompts` at once and step `core` until they finish. The prompts take `adapters` in turn.

    The `step` columns cover only the steps in which every sequence is decoding.
    """
    start_time = time.monotonic()
    for index, prompt in enumerate(prompts):
        adapter = adapters[index % len(adapters)] if adapters else None
        core.add_request(
            index, EngineRequest(str(index), [SequenceRequest(prompt, sampling_params, index)], adapter=adapter)
        )
    results = [RequestResult(start_time, start_time, input_tokens=len(prompt)) for prompt in prompts]
    step_intervals = []
    while core.has_unfinished_requests():
        step_start = time.monotonic()
        core.step()
        step_outputs, _ = core.pop_outputs()
        msgspec.msgpack.encode(step_outputs.outputs)  # the server's engine loop also pays for this
        step_end = time.monotonic()
        step_intervals.append((step_start, step_end))
        for index, output in step_outputs.outputs:
            result = results[index]
            result.chunk_times.append(step_end)
            result.end_time = step_end
            result.output_tokens += len(output.token_ids)
        for index, error in step_outputs.failures:
            results[index].error = str(error)
    core.step()  # drains the step that may still be in flight
    first_token_times = [result.chunk_times[0] for result in results if result.chunk_times]
    prefill_end = max(first_token_times, default=time.monotonic())
    first_finish = min(result.end_time for result in results)
    decode_steps_s = [end - start for start, end in step_intervals if prefill_end <= start and end < first_finish]
    stats = core.pop_iteration_stats()
    return {
        "streams": len(prompts),
        **report.summarize_results(results),
        **report.compute_percentiles("step", decode_steps_s),
        "prefill tokens/s": stats.num_prompt_tokens / (prefill_end - start_time),
        "tokens/pass": stats.num_generated_tokens / max(stats.num_sequence_steps, 1),
    }


def load_runner(options: argparse.Namespace, settings: ModelSettings) -> ModelRunner:
    if options.fake_drafts:
        return DraftingNoOpRunner(settings, options.fake_drafts)
    if options.fake:
        return NoOpRunner(settings)
    from actors.worker.model_runner import TorchModelRunner  # imports torch, which --fake does not need

    return TorchModelRunner(settings, 0, options.threads)


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--fake", action="store_true", help="use a no-op model runner")
    parser.add_argument(
        "--fake-drafts", type=parse_positive_int, help="like --fake, with this many draft tokens per sequence and step"
    )
    parser.add_argument(
        "--streams",
        type=parse_positive_int,
        nargs="+",
        help="sequences per burst; by default 1 and 32, or 512 with --fake",
    )
    parser.add_argument("--input-tokens", type=parse_positive_int, default=120, help="random tokens per prompt")
    parser.add_argument("--output-tokens", type=parse_positive_int, default=128, help="output tokens per sequence")
    parser.add_argument("--temperature", type=float, default=0, help="0 is greedy")
    parser.add_argument("--threads", type=parse_positive_int, default=os.cpu_count(), help="threads of a CPU model")
    servers.add_server_options(parser)
    options = parser.parse_args()
    options.fake = options.fake or options.fake_drafts is not None
    batch_sizes = options.streams or ([512] if options.fake else [1, 32])
    overrides = {
        "max_num_seqs": max(batch_sizes),
        "speculation": bool(options.fake_drafts),
        **dict(options.set),
        "tensor_parallel_size": 1,
    }
    settings = servers.read_settings(options.config, overrides).models[0]
    report.log_progress(f"loading {'a fake runner' if options.fake else settings.model}")
    runner = load_runner(options, settings)
    # All steps of a fake device take equally long, whatever the host's share is.
    clock = itertools.count().__next__ if options.fake else time.perf_counter
    core = EngineCore(runner, settings, clock=clock)
    rng = np.random.default_rng(0)

    def measure_batch(batch_size: int, max_tokens: int) -> Row:
        report.log_progress(f"{batch_size} sequences of {max_tokens} tokens")
        prompts = rng.integers(runner.capacity.vocab_size, size=(batch_size, options.input_tokens)).tolist()
        return measure_burst(core, prompts, SamplingParams(temperature=options.temperature, max_tokens=max_tokens))

    measure_batch(batch_size=2, max_tokens=4)  # warm-up
    rows = [measure_batch(batch_size, options.output_tokens) for batch_size in batch_sizes]
    report.write_report(options, rows, COLUMNS)


if __name__ == "__main__":
    main()
