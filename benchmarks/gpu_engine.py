"""Decode and prefill speed of the engine on a GPU, without HTTP or Ray.

A case is `decode:CONCURRENCY:CONTEXT`, `prefill:NUM_PROMPTS:PROMPT_TOKENS`, or `full:CONCURRENCY:TOKENS`, which is the
steady state of requests with that many input and as many output tokens, each replaced when it finishes.

Only `draft:CONCURRENCY:CONTEXT` uses speculative decoding. It times a step that proposes and verifies --num-drafts
tokens of the model's drafter per sequence, whether they are accepted or not, and divides that by a plain step.
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from actors.engine.core import EngineCore
from actors.engine.spec_decode import draft_scheduler
from actors.engine.spec_decode.budget import ProposalPlan
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from actors.settings import ModelSettings
from actors.worker.model_runner import TorchModelRunner
from benchmarks.harness import servers
from serve_app.bench import report
from serve_app.bench.report import Row, parse_positive_int

NUM_DECODE_STEPS = 32
NUM_FULL_LOAD_STEPS = 150
NUM_PROFILED_KERNELS = 14


class Case(NamedTuple):
    workload: str
    concurrency: int
    num_tokens: int


def parse_case(text: str) -> Case:
    workload, concurrency, num_tokens = text.split(":")
    if workload not in ("decode", "prefill", "full", "draft"):
        raise argparse.ArgumentTypeError(f"unknown workload {workload!r}")
    return Case(workload, int(concurrency), int(num_tokens))


class EngineDriver:
    def __init__(self, core: EngineCore, vocab_size: int, print_profile: bool, max_tokens_per_step: int = 1) -> None:
        self._max_tokens_per_step = max_tokens_per_step
        self._core = core
        self._vocab_size = vocab_size
        self._print_profile = print_profile
        self._rng = np.random.default_rng(0)
        self._request_ids = itertools.count()
        self._prefilling: set[int] = set()
        self._unfinished: set[int] = set()

    def measure_case(self, case: Case) -> Row:
        measure = {"decode": self._measure_decode, "prefill": self._measure_prefill, "full": self._measure_full_load}
        row = {"case": ":".join(map(str, case)), **measure[case.workload](case)}
        for request_id in self._unfinished:
            self._core.abort_request(request_id)
        self._unfinished.clear()
        self._prefilling.clear()
        self._run_steps(2)  # drains the step in flight
        return row

    def _measure_decode(self, case: Case) -> Row:
        for _ in range(case.concurrency):
            self._add_request(case.num_tokens, (NUM_DECODE_STEPS + case.concurrency + 32) * self._max_tokens_per_step)
        self._finish_prefills()
        self._run_steps(2)
        start_time = time.perf_counter()
        num_tokens = self._run_steps(NUM_DECODE_STEPS)
        elapsed_s = time.perf_counter() - start_time
        with self._profile(case, num_repeats=4):
            self._run_steps(4)
        return {
            "tokens/s": num_tokens / elapsed_s,
            "ms": 1000 * elapsed_s / NUM_DECODE_STEPS,
            "tokens/step": num_tokens / NUM_DECODE_STEPS,
        }

    def _measure_prefill(self, case: Case) -> Row:
        """Report the median time from adding the prompts to the last first token."""
        durations_s = [self._time_prefill(case) for _ in range(5 if case.concurrency * case.num_tokens < 4096 else 2)]
        if self._print_profile:
            with self._profile(case, num_repeats=1):
                self._time_prefill(case)
        duration_s = statistics.median(durations_s)
        return {"tokens/s": case.concurrency * case.num_tokens / duration_s, "ms": 1000 * duration_s}

    def _measure_full_load(self, case: Case) -> Row:
        """The first requests start at evenly spaced stages of their output, as in the steady state."""
        for index in range(case.concurrency):
            num_generated = case.num_tokens * (case.concurrency - 1 - index) // case.concurrency
            # The earlier requests decode while the later ones prefill, which takes about a step per 8,000 tokens.
            num_early_steps = (case.concurrency - index) * case.num_tokens // 5500
            self._add_request(case.num_tokens + num_generated, case.num_tokens - num_generated + num_early_steps)
        self._finish_prefills()

        def run_refilled_steps(num_steps: int) -> int:
            num_tokens = 0
            for _ in range(num_steps):
                while len(self._unfinished) < case.concurrency:
                    self._add_request(case.num_tokens, case.num_tokens)
                num_tokens += self._run_steps(1)
            return num_tokens

        run_refilled_steps(20)
        self._core.pop_iteration_stats()
        start_time = time.perf_counter()
        num_tokens = run_refilled_steps(NUM_FULL_LOAD_STEPS)
        elapsed_s = time.perf_counter() - start_time
        num_input_tokens = self._core.pop_iteration_stats().num_prompt_tokens
        with self._profile(case, num_repeats=10):
            run_refilled_steps(10)
        step_ms = 1000 * elapsed_s / NUM_FULL_LOAD_STEPS
        return {"tokens/s": num_tokens / elapsed_s, "ms": step_ms, "input tokens/s": num_input_tokens / elapsed_s}

    def _time_prefill(self, case: Case) -> float:
        self._run_steps(1)
        for _ in range(case.concurrency):
            self._add_request(case.num_tokens, max_tokens=1)
        start_time = time.perf_counter()
        self._finish_prefills()
        return time.perf_counter() - start_time

    def _add_request(self, num_prompt_tokens: int, max_tokens: int) -> None:
        request_id = next(self._request_ids)
        prompt = self._rng.integers(self._vocab_size, size=num_prompt_tokens).tolist()
        sampling_params = SamplingParams(temperature=0, max_tokens=max_tokens)
        self._core.add_request(request_id, EngineRequest(str(request_id), [SequenceRequest(prompt, sampling_params)]))
        self._prefilling.add(request_id)
        self._unfinished.add(request_id)

    def _finish_prefills(self) -> None:
        while self._prefilling:
            self._run_steps(1)

    def _run_steps(self, num_steps: int) -> int:
        """Return the number of output tokens."""
        num_tokens = 0
        for _ in range(num_steps):
            self._core.step()
            engine_outputs, _ = self._core.pop_outputs()
            for _, error in engine_outputs.failures:
                raise RuntimeError(f"A request failed: {error}")
            for request_id, output in engine_outputs.outputs:
                num_tokens += len(output.token_ids)
                self._prefilling.discard(request_id)
                if output.finish_reason:
                    self._unfinished.discard(request_id)
        return num_tokens

    def _profile(self, case: Case, num_repeats: int) -> AbstractContextManager[None]:
        return print_kernel_profile(case, num_repeats) if self._print_profile else nullcontext()


def measure_draft_case(
    runner: TorchModelRunner, settings: ModelSettings, case: Case, num_drafts: int, print_profile: bool
) -> Row:
    drafter = runner.capacity.drafter
    if drafter is None or drafter.max_num_drafts < num_drafts:
        raise SystemExit(f"a draft case needs a speculative_config with num_speculative_tokens >= {num_drafts}")
    if case.concurrency * (num_drafts + 1) > runner.capacity.max_num_samples:
        raise SystemExit(f"{case} needs more than the {runner.capacity.max_num_samples} samples of a step")

    def measure_decode(speculation: bool) -> tuple[Row, int]:
        """Return the measurements, and the median number of tokens in a step."""
        core = EngineCore(runner, settings.model_copy(update={"speculation": speculation}))
        driver = EngineDriver(core, runner.capacity.vocab_size, print_profile, max_tokens_per_step=num_drafts + 1)
        row = driver.measure_case(case._replace(workload="decode"))
        return row, statistics.median_high(core.pop_iteration_stats().batch_token_counts[-NUM_DECODE_STEPS:])

    plain_row, _ = measure_decode(speculation=False)
    with patch.multiple(
        draft_scheduler,
        plan_proposal=lambda *_: ProposalPlan(num_drafts),
        select_draft_counts=lambda probabilities, *_: np.count_nonzero(probabilities, axis=1),
        propose_host_draft=lambda *_: None,
    ):
        draft_row, num_step_tokens = measure_decode(speculation=True)
    return draft_row | {
        "case": ":".join(map(str, case)),
        "verified/step": num_step_tokens - case.concurrency,
        "plain ms": plain_row["ms"],
        "plain steps": draft_row["ms"] / plain_row["ms"],
    }


@contextmanager
def print_kernel_profile(case: Case, num_repeats: int) -> Iterator[None]:
    """Print each kernel's share of the time. Dependent launches overlap, so a kernel is charged for the time between
    its predecessor's end and its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        yield
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    durations_us = defaultdict(list)
    for previous, event in itertools.pairwise(events):
        name = f"{event.name[:44]} after {previous.name[:20]}"
        durations_us[name].append(event.time_range.end - previous.time_range.end)
    report.log_progress(f"{case}: {len(events) / num_repeats:.0f} launches")
    for name, durations in sorted(durations_us.items(), key=lambda item: -sum(item[1]))[:NUM_PROFILED_KERNELS]:
        report.log_progress(
            f"  {sum(durations) / num_repeats:9.0f} us, {statistics.mean(durations):7.1f} us each: {name}"
        )


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--cases", type=parse_case, nargs="+", default=[Case("decode", 1, 512)], help="see above")
    parser.add_argument("--profile", action="store_true", help="also print where each case spends its time")
    parser.add_argument("--num-drafts", type=parse_positive_int, default=4, help="per sequence, in a draft case")
    servers.add_server_options(parser)
    options = parser.parse_args()
    max_num_seqs = max(case.concurrency for case in options.cases)
    overrides = {
        "max_num_seqs": max(max_num_seqs, 256),
        "speculation": any(case.workload == "draft" for case in options.cases),
        **dict(options.set),
        "tensor_parallel_size": 1,
    }
    settings = servers.read_settings(options.config, overrides).models[0]
    start_time = time.monotonic()
    runner = TorchModelRunner(settings)
    report.log_progress(f"Started in {time.monotonic() - start_time:.1f} s: {runner.capacity}")
    plain_settings = settings.model_copy(update={"speculation": False})
    rows = []
    try:
        for case in options.cases:
            if case.workload == "draft":
                rows.append(measure_draft_case(runner, settings, case, options.num_drafts, options.profile))
            else:
                driver = EngineDriver(EngineCore(runner, plain_settings), runner.capacity.vocab_size, options.profile)
                rows.append(driver.measure_case(case))
    finally:  # a timeout or a failed case keeps the earlier rows
        if rows:
            report.write_report(options, rows)


if __name__ == "__main__":
    main()
