"""Measured runs against a server URL, and their command-line options."""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import uvloop
from tqdm import tqdm

from serve_app.bench import report
from serve_app.bench.load import API_PATHS, ArrivalPattern, RequestResult, get_token_counters, send_requests
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import Workload, get_max_tokens_field
from serve_app.client import Json, ServerClient

_MIN_DEFAULT_REQUESTS = 8
_NUM_WARMUP_REQUESTS = 8  # equals the default of --num-schemas, so that the warm-up compiles every schema
_WARMUP_OUTPUT_TOKENS = 8


def add_load_options(parser: argparse.ArgumentParser, default_streams: list[int]) -> None:
    parser.add_argument(
        "--streams",
        type=parse_positive_int,
        nargs="+",
        default=default_streams,
        help="concurrent requests per burst; one run per value",
    )
    parser.add_argument(
        "--requests", type=parse_positive_int, help="requests per run; by default one burst, and at least 8"
    )
    parser.add_argument("--refill", action="store_true", help="closed loop: send a new request as soon as one ends")
    parser.add_argument("--rate", type=float, help="open loop: Poisson arrivals at this many requests per second")
    parser.add_argument("--api", choices=API_PATHS, default="chat", help="the API to call")
    parser.add_argument(
        "--input-tokens",
        type=parse_positive_int,
        help="approximate prompt length without the chat template; by default 90",
    )
    parser.add_argument("--output-tokens", type=parse_positive_int, default=128, help="output tokens per request")
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="JSON lines with `prompt` or `turns`; replaces generated prompts"
    )
    parser.add_argument(
        "--shared-prefix-tokens", type=int, default=0, help="approximate length of a prefix common to all prompts"
    )
    parser.add_argument("--tools", type=int, default=0, help="tool definitions per chat request")
    parser.add_argument("--num-schemas", type=parse_positive_int, default=8, help="distinct schemas, used round-robin")
    parser.add_argument("--extra", type=json.loads, default={}, metavar="JSON", help="extra request body fields")
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="random by default, so that prompts miss every cache"
    )


def parse_workload_type(text: str) -> str:
    if text not in ("text", "records", "prose") and not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not text, records, prose or a file of schemas")
    return text


def build_workload(options: argparse.Namespace, workload_type: str, constrained: bool = True) -> Workload:
    if options.api not in ("chat", "completions") and (workload_type != "text" or options.tools):
        sys.exit(f"--api {options.api} supports only the text workload, with no schemas and no --tools")
    return Workload(
        workload_type=workload_type,
        seed=options.seed,
        api=options.api,
        input_tokens=options.input_tokens,
        output_tokens=options.output_tokens,
        prompts_path=options.prompts,
        constrained=constrained,
        num_schemas=options.num_schemas,
        shared_prefix_tokens=options.shared_prefix_tokens,
        num_tools=options.tools,
        extra_fields=options.extra,
    )


def run_requests(client: ServerClient, bodies: list[Json], arrivals: ArrivalPattern, label: str) -> list[RequestResult]:
    """Send `bodies` with a progress bar titled `label`, and return their results in order."""
    with tqdm(total=len(bodies), desc=label, mininterval=1, leave=False, disable=None) as progress:
        requests = uvloop.run(send_requests(client, bodies, arrivals, progress.update))
    return [request.get_result() for request in requests]


def warm_up(client: ServerClient, bodies: Iterator[Json]) -> None:
    """Send short requests as one batch and then one alone. Exit if all of them fail."""
    output_limit = {get_max_tokens_field(client.api): _WARMUP_OUTPUT_TOKENS}
    warmup_bodies = [body | output_limit for body in islice(bodies, _NUM_WARMUP_REQUESTS)]
    results = run_requests(client, warmup_bodies, ArrivalPattern(_NUM_WARMUP_REQUESTS - 1), "warming up")
    if all(result.error for result in results):
        sys.exit(f"every warm-up request to {client.base_url} failed: {results[0].error}")


def measure_workload(
    client: ServerClient, workload: Workload, model: str, options: argparse.Namespace
) -> Iterator[Row]:
    """Yield one row per value of `options.streams`, or a single row if `options.rate` is set."""
    bodies = workload.iter_request_bodies(model)
    warm_up(client, bodies)
    name = Path(workload.workload_type).stem
    if not workload.constrained:
        name += ", no schema"
    counters = get_token_counters(client)
    stream_counts = options.streams[:1] if options.rate else options.streams
    for num_streams in stream_counts:
        label = f"{name}, {options.rate} a second" if options.rate else f"{name}, {num_streams} at a time"
        num_requests = options.requests or max(num_streams, _MIN_DEFAULT_REQUESTS)
        arrivals = ArrivalPattern(num_streams, closed_loop=options.refill, request_rate=options.rate)
        row = report.summarize_results(run_requests(client, list(islice(bodies, num_requests)), arrivals, label))
        previous_counters = counters
        counters = get_token_counters(client)
        num_tokens = counters.generated_tokens - previous_counters.generated_tokens
        num_passes = counters.forward_passes - previous_counters.forward_passes
        report.log_progress(f"{label}: {row['tokens/s']:,.1f} tokens/s")
        row["tokens/pass"] = num_tokens / num_passes if num_passes else None
        yield {"work": name, "streams": None if options.rate else num_streams, **row}


def run_serving_benchmark(
    description: str | None,
    default_streams: list[int],
    columns: list[str],
    argv: list[str] | None = None,
    program_name: str | None = None,
) -> None:
    """Run `headrace bench`, `benchmarks.latency` or `benchmarks.throughput`, which differ only in these arguments."""
    parser = report.create_parser(description)
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000", help="the server; the API key is read from OPENAI_API_KEY"
    )
    parser.add_argument("--model", help="by default the first model that the server lists")
    parser.add_argument(
        "--json-mode",
        nargs="?",
        const="records",
        type=parse_workload_type,
        metavar="WORK",
        help="run with and without schemas: records, prose, or a file with a `schema` on each line",
    )
    add_load_options(parser, default_streams)
    if program_name:
        parser.prog = program_name
    options = parser.parse_args(argv)
    client = ServerClient(options.url, options.api)
    try:
        model = options.model or client.get_default_model()
    except OSError as error:
        sys.exit(f"cannot list the models of {client.base_url}: {error}")
    workload_type = options.json_mode or "text"
    workloads = [build_workload(options, workload_type)]
    if workload_type != "text":
        workloads.insert(0, build_workload(options, workload_type, constrained=False))
    rows = [row for workload in workloads for row in measure_workload(client, workload, model, options)]
    report.write_report(options, rows, ["work", "streams", "requests", "failed", "in", "out", *columns, "tokens/pass"])
