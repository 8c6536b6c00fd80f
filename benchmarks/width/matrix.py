"""Compares Headrace with its peers on many workloads: request sizes, sampling options, APIs and CPU contention."""

import argparse
import contextlib
import random
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import compare
from benchmarks.harness import servers
from serve_app.bench import report, runs
from serve_app.bench.load import API_PATHS, ArrivalPattern
from serve_app.bench.report import Row
from serve_app.bench.workloads import Workload
from serve_app.client import Json, ServerClient

THROUGHPUT_METRIC = "tokens/s"
LATENCY_METRIC = "reply p50 ms"
MAX_ITL_METRIC = "longest gap ms"
COLUMNS = ["case", "server", "figure", "value", "x best peer", "in", "out", "seconds", "peak MB", "failed"]
PROMPT_LENGTH_TOLERANCE = 0.1  # a peer whose mean prompt length differs by a larger fraction is not comparable
DEFAULT_WORKLOAD_FIELDS: dict[str, Any] = {"input_tokens": 70, "output_tokens": 48}
SEQUENTIAL = ArrivalPattern(num_streams=1)
DEFAULT_ARRIVALS = ArrivalPattern(num_streams=4)


@dataclass(frozen=True)
class Case:
    name: str
    workload_fields: dict[str, Any] = field(default_factory=dict)  # override DEFAULT_WORKLOAD_FIELDS
    arrivals: ArrivalPattern = DEFAULT_ARRIVALS
    num_requests: int = 12
    metric: str = THROUGHPUT_METRIC  # the column of `summarize_results` that is compared
    is_multi_turn: bool = False  # each burst continues the chats of the previous burst
    long_prompt_tokens: int = 0  # if set, the last request is a prefill of this length that delays the others
    with_cpu_contention: bool = False  # another process occupies one core


def _make_prefill_case(input_tokens: int, num_requests: int) -> Case:
    workload_fields = {"input_tokens": input_tokens, "output_tokens": 1}
    return Case(f"Prompt of {input_tokens:,}", workload_fields, SEQUENTIAL, num_requests, LATENCY_METRIC)


def _make_burst_case(num_streams: int, num_requests: int) -> Case:
    return Case(f"{num_streams} at a time", arrivals=ArrivalPattern(num_streams), num_requests=num_requests)


def _make_contention_case(num_streams: int, num_requests: int) -> Case:
    case = _make_burst_case(num_streams, num_requests)
    return replace(case, name=f"{case.name}, busy", with_cpu_contention=True)


def _make_decode_case(output_tokens: int) -> Case:
    return Case(f"Output of {output_tokens:,}", {"output_tokens": output_tokens}, SEQUENTIAL, num_requests=1)


def _make_sampling_case(name: str, **sampling_fields: Any) -> Case:
    return Case(name, {"extra_fields": {"temperature": 0.9, **sampling_fields}})


def _make_api_case(api: str, stream: bool) -> Case:
    if stream:
        return Case(f"{api.title()}, streamed", {"api": api})
    return Case(f"{api.title()}, whole", {"api": api, "extra_fields": {"stream": False}})


_PROMPT_LOGPROBS_WORKLOAD_FIELDS = {
    "api": "completions",
    "input_tokens": 300,
    "output_tokens": 1,
    "extra_fields": {"echo": True, "logprobs": 1, "stream": False},
}
CASE_GROUPS = {
    "bursts": [_make_burst_case(1, num_requests=4), _make_burst_case(32, num_requests=32)],
    "sizes": [
        _make_prefill_case(16, num_requests=9),
        _make_prefill_case(250, num_requests=3),
        _make_prefill_case(1500, num_requests=1),
        Case("Whole prompts", {"input_tokens": None}, SEQUENTIAL, num_requests=5),
        _make_burst_case(4, num_requests=8),
        Case("Steady arrivals", arrivals=ArrivalPattern(request_rate=0.7), num_requests=10, metric=LATENCY_METRIC),
        Case(
            "Beside a long prompt",
            {"output_tokens": 80},
            ArrivalPattern(request_rate=2),
            num_requests=2,
            metric=MAX_ITL_METRIC,
            long_prompt_tokens=1500,
        ),
    ],
    "long": [
        _make_prefill_case(780, num_requests=3),
        _make_prefill_case(7800, num_requests=1),
        _make_decode_case(200),
        _make_decode_case(2000),
    ],
    "crowd": [_make_burst_case(25, num_requests=25), _make_burst_case(256, num_requests=256)],
    "options": [
        _make_sampling_case("Top-p", top_p=0.9, top_k=0, min_p=0),
        _make_sampling_case("Top-k", top_k=40),
        _make_sampling_case("Penalties", presence_penalty=0.5, frequency_penalty=0.5),
        _make_sampling_case("Logprobs", logprobs=True, top_logprobs=5),
        # Compared by latency, because some servers omit the additional choices from `usage`.
        replace(_make_sampling_case("n = 8", n=8), arrivals=SEQUENTIAL, num_requests=3, metric=LATENCY_METRIC),
        _make_sampling_case("64 stop strings", stop=[f"\nEnd of part {index}." for index in range(64)]),
        Case("Chats of 5 turns", {"shared_prefix_tokens": 300}, num_requests=20, is_multi_turn=True),
        Case("64 tools", {"num_tools": 64}),
        Case("A new schema each", {"workload_type": "records", "num_schemas": 10_000}),
    ],
    "scoring": [
        Case("Prompt scoring", _PROMPT_LOGPROBS_WORKLOAD_FIELDS, SEQUENTIAL, num_requests=3, metric=LATENCY_METRIC)
    ],
    "apis": [_make_api_case(api, stream) for api in API_PATHS for stream in (True, False)],
    "busy": [_make_contention_case(1, num_requests=4), _make_contention_case(16, num_requests=16)],
}


def build_request_bodies(case: Case, workload: Workload, model: str) -> list[Json]:
    bodies = list(islice(workload.iter_request_bodies(model), case.num_requests))
    if case.long_prompt_tokens:
        prefill_workload = replace(workload, input_tokens=case.long_prompt_tokens, output_tokens=1)
        bodies[-1] = next(prefill_workload.iter_request_bodies(model))
    if case.is_multi_turn:
        # The assistant messages are synthetic, so that all servers receive the same prompts.
        turn_bodies = replace(workload, seed=workload.seed + 1, shared_prefix_tokens=0).iter_request_bodies(model)
        for previous_body, body in zip(bodies, bodies[case.arrivals.num_streams :], strict=False):
            assistant_message = next(turn_bodies)["messages"][0] | {"role": "assistant"}
            user_message = next(turn_bodies)["messages"][0]
            body["messages"] = [*previous_body["messages"], assistant_message, user_message]
    return bodies


@contextlib.contextmanager
def sample_memory(server: servers.Server) -> Iterator[list[float]]:
    """Yield a list to which the server's resident memory, in MB, is appended every second."""
    processes = server.list_processes()
    stop_event = threading.Event()
    samples_mb = [servers.get_rss_mb(processes)]

    def collect_samples() -> None:
        while not stop_event.wait(1):
            samples_mb.append(servers.get_rss_mb(processes))

    threading.Thread(target=collect_samples, daemon=True).start()
    try:
        yield samples_mb
    finally:
        stop_event.set()


def measure_case(case: Case, server: servers.Server, options: argparse.Namespace) -> Row:
    seed = random.Random(f"{options.seed} {case.name}").randrange(10**6)
    workload = Workload(seed=seed, prompts_path=options.prompts, **DEFAULT_WORKLOAD_FIELDS | case.workload_fields)
    client = ServerClient(server.url, workload.api)
    model = client.get_default_model()
    warmup_workload = replace(workload, seed=seed - 1, input_tokens=16, output_tokens=min(4, workload.output_tokens))
    warmup_bodies = list(islice(warmup_workload.iter_request_bodies(model), 2))
    runs.run_requests(client, warmup_bodies, ArrivalPattern(len(warmup_bodies)), "warming up")
    bodies = build_request_bodies(case, workload, model)
    with contextlib.ExitStack() as stack:
        if case.with_cpu_contention:
            spinning_process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinning_process.kill)
        samples_mb = stack.enter_context(sample_memory(server))
        row = report.summarize_results(runs.run_requests(client, bodies, case.arrivals, case.name))
    report.log_progress(f"{case.name}: {row[case.metric] or 0:,.1f} {case.metric}")
    return {"case": case.name, "figure": case.metric, "value": row[case.metric], "peak MB": max(samples_mb), **row}


def is_comparable_peer(row: Row, other: Row) -> bool:
    """Return whether `other` is a peer that completed the case of `row` with prompts of about the same length."""
    if other["case"] != row["case"] or other["server"] in compare.HEADRACE_VARIANTS or other["failed"]:
        return False
    return is_similar_length(other["in"], row["in"])


def is_similar_length(peer_prompt_length: float, prompt_length: float) -> bool:
    return abs(peer_prompt_length - prompt_length) <= PROMPT_LENGTH_TOLERANCE * prompt_length


def compute_speedup(row: Row, peer_row: Row) -> float:
    """Return a ratio that is above 1 if `row` is faster, for both throughput and latency metrics."""
    if row["figure"] == THROUGHPUT_METRIC:
        return row["value"] / peer_row["value"]
    return peer_row["value"] / row["value"]


def add_speedups(rows: list[Row]) -> None:
    """Add `x best peer` to each of Headrace's rows that has no failed request and has a comparable peer."""
    for row in rows:
        if row["server"] not in compare.HEADRACE_VARIANTS or row["failed"]:
            continue
        speedups = [compute_speedup(row, other) for other in rows if is_comparable_peer(row, other)]
        if speedups:
            row["x best peer"] = min(speedups)


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("groups", nargs="+", choices=CASE_GROUPS, metavar="GROUP", help=", ".join(CASE_GROUPS))
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="JSON lines with `prompt` or `turns`")
    parser.add_argument("--seed", type=int, default=0, help="the random seed of the prompts")
    options = compare.parse_comparison_options(parser, default_servers=["headrace"])
    cases = [case for group in options.groups for case in CASE_GROUPS[group]]
    rows = []
    for server_name in options.servers:
        with compare.start_server(server_name, options) as server:
            server.wait_until_idle()
            rows += [{"server": server_name} | measure_case(case, server, options) for case in cases]
    add_speedups(rows)
    case_names = [case.name for case in cases]
    report.write_report(options, sorted(rows, key=lambda row: case_names.index(row["case"])), COLUMNS)
