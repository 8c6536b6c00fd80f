"""Runs the same workloads on Headrace and on each peer server, one server at a time, and compares their speeds."""

import argparse
import statistics
import sys
from collections import defaultdict
from contextlib import AbstractContextManager

from benchmarks.harness import servers
from serve_app.bench import report, runs
from serve_app.bench.load import ArrivalPattern
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import Workload
from serve_app.client import ServerClient

# The server names that start Headrace, with their model settings. Any other name is a peer.
HEADRACE_VARIANTS = {"headrace": {"speculation": False}, "headrace+drafts": {"speculation": True}}
COLUMNS = [
    "work",
    "streams",
    "server",
    "tokens/s",
    "spread %",
    "x best peer",
    "x plain text",
    "tokens/pass",
    "first p50 ms",
    "token p50 ms",
    "in",
    "out",
    "failed",
    "start s",
]


def start_server(name: str, options: argparse.Namespace) -> AbstractContextManager[servers.Server]:
    report.log_progress(f"starting {name}")
    if name in HEADRACE_VARIANTS:
        return servers.run_headrace(
            model_overrides={**dict(options.set), **HEADRACE_VARIANTS[name]},
            app_overrides={"response_cache": {"enabled": False}},
            config_path=options.config,
            dashboard=False,
            serve_run=options.serve_run,
        )
    return servers.run_peer(options.peer_command, name)


def measure_server(name: str, options: argparse.Namespace) -> list[Row]:
    with start_server(name, options) as server:
        client = ServerClient(server.url, options.api)
        model = client.get_default_model()
        first_body = next(Workload(seed=options.seed - 1, api=options.api, output_tokens=1).iter_request_bodies(model))
        (first_result,) = runs.run_requests(client, [first_body], ArrivalPattern(), "first token")
        startup_s = None if first_result.error else first_result.end_time - server.start_time
        workloads = [runs.build_workload(options, workload_type) for workload_type in options.work]
        rows = [
            {"server": name, "start s": startup_s, **row}
            for workload in workloads
            for row in runs.measure_workload(client, workload, model, options)
        ]
        if any(row["failed"] for row in rows):
            report.log_progress(f"Requests to {name} failed. {server.get_log_tail()}")
        return rows


def select_median_round(rounds: list[Row]) -> Row:
    """Return the round with the median throughput, extended by statistics over all `rounds`."""
    throughputs = [row["tokens/s"] for row in rounds]
    max_throughput = max(throughputs)
    spread_percent = None
    if len(rounds) > 1 and max_throughput:
        spread_percent = 100 * (max_throughput - min(throughputs)) / max_throughput
    startup_times_s = [row["start s"] for row in rounds if row.get("start s")]
    return rounds[throughputs.index(statistics.median_low(throughputs))] | {
        "spread %": spread_percent,
        "rounds": throughputs,
        "failed": sum(row["failed"] for row in rounds),
        "start s": statistics.median_low(startup_times_s) if startup_times_s else None,
        "starts": startup_times_s,
    }


def add_speedups(rows: list[Row]) -> None:
    """Add the ratio columns to Headrace's rows. A row with failed requests is not comparable and is excluded."""
    successful_rows = [row for row in rows if not row["failed"]]
    for row in successful_rows:
        if row["server"] not in HEADRACE_VARIANTS:
            continue
        candidates = [other for other in successful_rows if other["streams"] == row["streams"]]
        peer_rows = [
            other for other in candidates if other["work"] == row["work"] and other["server"] not in HEADRACE_VARIANTS
        ]
        text_rows = [other for other in candidates if other["work"] == "text" and other["server"] == "headrace"]
        for column, baselines in (("x best peer", peer_rows), ("x plain text", text_rows)):
            if baselines:
                row[column] = row["tokens/s"] / max(baseline["tokens/s"] for baseline in baselines)


def aggregate_rounds(rows: list[Row]) -> list[Row]:
    """Return one row per workload, concurrency and server, with speedups. The text workload comes first."""
    rounds_by_configuration = defaultdict(list)
    for row in rows:
        rounds_by_configuration[row["work"], row["streams"], row["server"]].append(row)
    median_rows = [select_median_round(rounds) for rounds in rounds_by_configuration.values()]
    add_speedups(median_rows)
    return sorted(median_rows, key=lambda row: (row["work"] != "text", row["work"], row["streams"] or 0))


def parse_comparison_options(parser: argparse.ArgumentParser, default_servers: list[str]) -> argparse.Namespace:
    """Add the options that select the servers to `parser`, and parse the command line."""
    parser.add_argument(
        "--servers",
        nargs="+",
        default=default_servers,
        help=f"{' and '.join(HEADRACE_VARIANTS)} start Headrace; other names are peers",
    )
    parser.add_argument(
        "--peer-command", help="starts the peer {name} on 127.0.0.1:{port}; it must serve /health when ready"
    )
    parser.add_argument(
        "--serve-run", action="store_true", help="start Headrace with `serve run` instead of `headrace serve`"
    )
    servers.add_server_options(parser)
    options = parser.parse_args()
    peers = set(options.servers) - set(HEADRACE_VARIANTS)
    if peers and not options.peer_command:
        parser.error(f"--peer-command is required to start {', '.join(sorted(peers))}")
    return options


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument(
        "--work",
        nargs="+",
        type=runs.parse_workload_type,
        default=["text", "records"],
        help="workloads: text, records, prose, or a file of schemas",
    )
    parser.add_argument("--rounds", type=parse_positive_int, default=1, help="runs per server; the median is shown")
    runs.add_load_options(parser, default_streams=[1, 32])
    options = parse_comparison_options(parser, list(HEADRACE_VARIANTS))
    try:
        rows = [row for name in options.servers * options.rounds for row in measure_server(name, options)]
    except servers.ServerError as error:
        sys.exit(str(error))
    report.write_report(options, aggregate_rounds(rows), COLUMNS)


if __name__ == "__main__":
    main()
