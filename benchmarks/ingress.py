"""Overhead of HAProxy, the ingress and the engine loop, with a fake model runner that takes 10 ms per step."""

import json
import sys
from itertools import islice, product
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import servers
from benchmarks.harness.fake_runner import STEP_DURATION_S, get_word_tokens
from serve_app.bench import report, runs
from serve_app.bench.load import API_PATHS, ArrivalPattern, RequestResult
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import Workload
from serve_app.client import Json, ServerClient


def build_app(args: Json) -> Any:
    from actors.worker.worker import RunnerSpec
    from serve_app import app  # imports Ray, which the benchmark process does not need

    return app.build_app(args, RunnerSpec("benchmarks.harness.fake_runner:FixedLatencyRunner", loads_model=False))


def summarize_delivery(results: list[RequestResult], words: list[str]) -> Row:
    """Return the token rate and the delay from step to client, over the period in which all streams were running.

    The index of a word in `words` is the tick of its step, modulo `len(words)`. See `FixedLatencyRunner`.
    """
    successful_results = [result for result in results if not result.error]
    window_start = max((result.chunk_times[0] for result in successful_results), default=0)
    window_end = min((result.end_time for result in successful_results), default=0)
    if window_end <= window_start:
        report.log_progress("some streams ended before others started; increase --seconds")
        return {}
    tick_by_word = {word: tick for tick, word in enumerate(words)}
    cycle_s = len(words) * STEP_DURATION_S
    delays_s = [
        (arrival_time - tick_by_word[word] * STEP_DURATION_S) % cycle_s
        for result in successful_results
        for arrival_time, text in zip(result.chunk_times, result.chunk_texts, strict=True)
        if window_start < arrival_time <= window_end
        for word in text.split()
    ]
    return {
        "delivered/s": len(delays_s) / (window_end - window_start),
        **report.compute_percentiles("delay", np.array(delays_s)),
    }


def measure_burst(
    client: ServerClient, bodies: list[Json], ingress_processes: list[psutil.Process], words: list[str]
) -> Row:
    num_streams = len(bodies)
    initial_cpu_s = servers.get_cpu_time_s(ingress_processes)
    results = runs.run_requests(client, bodies, ArrivalPattern(num_streams), f"{num_streams} streams")
    ingress_cpu_s = servers.get_cpu_time_s(ingress_processes) - initial_cpu_s
    summary = report.summarize_results(results)
    num_tokens = summary["out"] * (num_streams - summary["failed"])
    row = {"failed": summary["failed"], "offered/s": num_streams / STEP_DURATION_S}
    # With a stop string, the server buffers partial words, so chunks no longer identify their steps.
    if bodies[0]["stream"] and "stop" not in bodies[0]:
        row |= summarize_delivery(results, words)
    row["first p99 ms"] = summary["first p99 ms"]
    row["ingress CPU µs/token"] = 1e6 * ingress_cpu_s / num_tokens if num_tokens else None
    row["ingress MB"] = servers.get_rss_mb(ingress_processes)
    return row


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument(
        "--streams",
        type=parse_positive_int,
        nargs="+",
        default=[256],
        help="concurrent streams of 100 tokens/s; one run per value",
    )
    parser.add_argument("--tools", type=int, nargs="+", default=[0], help="tools per chat request; one run per value")
    parser.add_argument("--seconds", type=parse_positive_int, default=10, help="duration of each stream")
    parser.add_argument("--api", choices=API_PATHS, nargs="+", default=["chat"], help="APIs to call; one run per value")
    parser.add_argument(
        "--extra", type=json.loads, nargs="+", default=[{}], metavar="JSON", help="extra body fields; one run per value"
    )
    servers.add_server_options(parser)
    options = parser.parse_args()
    if any(options.tools) and options.api != ["chat"]:
        parser.error("--tools requires --api chat")
    model_overrides = {
        "max_num_seqs": max(options.streams),
        "speculation": False,
        "load_format": "dummy",
        **dict(options.set),
    }
    settings = servers.read_settings(options.config, model_overrides).models[0]
    words = list(get_word_tokens(settings))
    output_tokens = round(options.seconds / STEP_DURATION_S)
    rows = []
    report.log_progress("starting the server")
    with servers.run_headrace(
        model_overrides, config_path=options.config, import_path="benchmarks.ingress:build_app", dashboard=False
    ) as server:
        ingress_processes = server.find_processes_by_title("Ingress")
        if not ingress_processes:
            sys.exit("the server has no process with 'Ingress' in its title")
        for seed, (api, num_tools, extra_fields) in enumerate(product(options.api, options.tools, options.extra)):
            client = ServerClient(server.url, api)
            workload = Workload(
                seed=seed, api=api, output_tokens=output_tokens, num_tools=num_tools, extra_fields=extra_fields
            )
            bodies = workload.iter_request_bodies(settings.name)
            runs.warm_up(client, bodies)
            for num_streams in options.streams:
                row: Row = {"api": api, "extra": " ".join(extra_fields), "tools": num_tools, "streams": num_streams}
                rows.append(row | measure_burst(client, list(islice(bodies, num_streams)), ingress_processes, words))
    report.write_report(options, rows)


if __name__ == "__main__":
    main()
