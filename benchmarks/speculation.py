"""Compares plain decoding, n-gram drafts and a draft model over HTTP, on equal seeded requests.

The servers run side by side and take turns at each burst of requests, so that a drift in the machine's speed cancels.
Replies end where the model ends them. They must be equal on every server, as drafts change no token.
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import servers
from serve_app.bench import report, runs
from serve_app.bench.load import ArrivalPattern, RequestResult, TokenCounters, get_token_counters
from serve_app.bench.report import Row, parse_positive_int
from serve_app.client import Json, ServerClient

PLAIN = "none"
COLUMNS = [
    "temperature",
    "streams",
    "drafts",
    "tokens/s",
    "x plain",
    "standard error",
    "x plain after first token",
    "tokens/pass",
    "in",
    "out",
    "changed",
    "failed",
]

Rounds = list[list[RequestResult]]  # one server's results, by round


@contextlib.contextmanager
def run_servers(options: argparse.Namespace) -> Iterator[dict[str, ServerClient]]:
    """Yield a client for plain decoding and for each of `options.drafts`."""
    model_overrides: dict[str, Json] = {
        PLAIN: {"speculation": False},
        "n-gram": {},
        "model": {"speculative_config": {"model": str(options.drafter.resolve())}},
    }
    with contextlib.ExitStack() as stack:
        clients = {}
        for name in (PLAIN, *options.drafts):
            server_context = servers.run_headrace(
                model_overrides={**dict(options.set), **model_overrides[name]},
                app_overrides={"response_cache": {"enabled": False}},
                config_path=options.config,
                dashboard=False,
            )
            server = stack.enter_context(server_context)
            clients[name] = ServerClient(server.url, options.api)
        server.wait_until_idle()
        yield clients


def run_rounds(clients: dict[str, ServerClient], bodies: list[Json], arrivals: ArrivalPattern) -> dict[str, Rounds]:
    """Send each burst of `bodies` to every server. Their order reverses after each round."""
    is_bursty = not (arrivals.closed_loop or arrivals.request_rate)
    rounds: dict[str, Rounds] = {name: [] for name in clients}
    names = list(clients)
    round_size = arrivals.num_streams if is_bursty else len(bodies)
    for start in range(0, len(bodies), round_size):
        for name in names:
            rounds[name].append(runs.run_requests(clients[name], bodies[start : start + round_size], arrivals, name))
        names.reverse()
    return rounds


def compare_rounds(rounds: Rounds, plain_rounds: Rounds) -> Row:
    """Return the metrics of `rounds`. Their time excludes the other servers' turns."""
    results = list(itertools.chain(*rounds))
    plain_results = list(itertools.chain(*plain_rounds))
    durations_s = _get_durations_s(rounds)
    plain_durations_s = _get_durations_s(plain_rounds)
    summary = report.summarize_results(results)
    speedup = float(plain_durations_s.sum() / durations_s.sum())
    row = {name: summary[name] for name in ("requests", "failed", "in", "out")} | {
        "tokens/s": float(sum(result.output_tokens for result in results) / durations_s.sum()),
        "x plain": speedup,
        "changed": sum(
            "".join(result.chunk_texts) != "".join(plain_result.chunk_texts)
            for result, plain_result in zip(results, plain_results, strict=True)
        ),
        "round seconds": durations_s.tolist(),
    }
    if decode_time_s := _sum_decode_time_s(results):
        row["x plain after first token"] = _sum_decode_time_s(plain_results) / decode_time_s
    if len(rounds) > 1:  # the standard error of a ratio estimator
        residuals_s = plain_durations_s - speedup * durations_s
        row["standard error"] = float(residuals_s.std(ddof=1) * len(rounds) ** 0.5 / durations_s.sum())
    return row


def _get_durations_s(rounds: Rounds) -> np.ndarray:
    end_times = [max(result.end_time for result in results) for results in rounds]
    start_times = [min(result.start_time for result in results) for results in rounds]
    return np.subtract(end_times, start_times)


def _sum_decode_time_s(results: list[RequestResult]) -> float:
    return sum(result.end_time - result.chunk_times[0] for result in results if result.chunk_times)


def _read_counters(clients: dict[str, ServerClient]) -> dict[str, TokenCounters]:
    with ThreadPoolExecutor() as pool:  # each call waits for a server's next metrics report
        return dict(zip(clients, pool.map(get_token_counters, clients.values()), strict=True))


def measure_temperature(
    clients: dict[str, ServerClient], temperature: float, workload_seed: int, options: argparse.Namespace
) -> Iterator[Row]:
    extra_fields = {"temperature": temperature, "seed": options.seed, "ignore_eos": False, **options.extra}
    workload = replace(runs.build_workload(options, "text"), seed=workload_seed, extra_fields=extra_fields)
    model = clients[PLAIN].get_default_model()
    for client in clients.values():
        runs.warm_up(client, replace(workload, prompts_path=None).iter_request_bodies(model))
    bodies = workload.iter_request_bodies(model)
    counters = _read_counters(clients)
    for num_streams in options.streams[:1] if options.rate else options.streams:
        num_requests = options.requests or options.rounds * num_streams
        arrivals = ArrivalPattern(num_streams, closed_loop=options.refill, request_rate=options.rate)
        rounds = run_rounds(clients, list(itertools.islice(bodies, num_requests)), arrivals)
        previous_counters = counters
        counters = _read_counters(clients)
        for name in clients:
            row = compare_rounds(rounds[name], rounds[PLAIN])
            num_tokens = counters[name].generated_tokens - previous_counters[name].generated_tokens
            num_passes = counters[name].forward_passes - previous_counters[name].forward_passes
            row["tokens/pass"] = num_tokens / num_passes if num_passes else None
            report.log_progress(f"temperature {temperature}, {num_streams} at a time, {name}: {row['x plain']:.2f}x")
            yield {"temperature": temperature, "streams": None if options.rate else num_streams, "drafts": name, **row}


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--drafter", type=Path, required=True, help="the draft model's directory")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 0.8])
    parser.add_argument("--drafts", nargs="+", choices=["n-gram", "model"], default=["n-gram", "model"])
    parser.add_argument("--rounds", type=parse_positive_int, default=8, help="bursts per run, unless --requests is set")
    runs.add_load_options(parser, default_streams=[1, 4, 32, 128])
    servers.add_server_options(parser)
    options = parser.parse_args()
    rows: list[Row] = []
    with run_servers(options) as clients:
        for index, temperature in enumerate(options.temperatures):
            # Each temperature has another workload seed, so that its prompts miss the prefix cache.
            rows += measure_temperature(clients, temperature, options.seed + index, options)
    report.write_report(options, rows, COLUMNS)


if __name__ == "__main__":
    main()
