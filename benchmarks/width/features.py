"""Times each feature through each interface, with a small and a large load, beside a baseline and a peer."""

import argparse
import statistics
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import servers
from benchmarks.width import clients
from benchmarks.width.cases import CASES, Case, Interface, Measurement
from benchmarks.width.loads import LoadContext
from benchmarks.width.matrix import is_similar_length
from benchmarks.width.server_specs import ALLOWED_ORIGIN, API_KEY, ServerSpec, create_server_spec
from serve_app.bench import report
from serve_app.bench.load import read_token_counts
from serve_app.bench.report import Row

COLUMNS = ["case", "size", "in", "out", "ms", "baseline", "baseline ms", "x baseline", "peer ms", "x peer", "failed"]
_OFFLINE_INTERFACES = ("LLM", "run-batch")


class Timing(NamedTuple):
    """The medians over the rounds of a measurement."""

    elapsed_ms: float
    num_input_tokens: int
    num_output_tokens: int


type Timings = dict[Measurement, Timing | None]  # None if a request failed


def select_cases(names: list[str]) -> list[Case]:
    """A name selects each case that has it as a part of its name or as its server. No name selects all."""
    selected = [case for case in CASES if not names or any(_matches_name(case, name) for name in names)]
    for name in names:
        if not any(_matches_name(case, name) for case in selected):
            raise ValueError(f"no case matches {name!r}; the cases are {', '.join(_list_case_names())}")
    return selected


def _matches_name(case: Case, name: str) -> bool:
    return f"/{name}/" in f"/{case.name}/" or name == case.measurement.server


def _list_case_names() -> list[str]:
    return list(dict.fromkeys(case.name for case in CASES))


def time_measurement(measurement: Measurement, client: clients.Client, prompts_path: Path | None) -> Timing:
    load = measurement.load
    # Equal loads have equal prompts on all servers. On one server, no measurement hits the prefix cache of another.
    seed = zlib.crc32(repr((load.iter_rounds.__name__, load.options, measurement.interface)).encode())
    rounds = load.iter_rounds(LoadContext(client, seed, prompts_path), **dict(load.options))
    results = list(map(client, islice(rounds, load.num_warmup_rounds + load.num_rounds)))
    samples = []
    for elapsed_s, responses in results[load.num_warmup_rounds :]:
        if error := next((response["error"] for response in responses if response.get("error")), None):
            raise servers.ServerError(f"A response has an error: {error}")
        input_counts, output_counts = zip(
            *(read_token_counts(body.get("usage", {})) for body in responses), strict=True
        )
        samples.append((1000 * elapsed_s, sum(input_counts), sum(output_counts)))
    return Timing(*map(statistics.median_low, zip(*samples, strict=True)))


def time_measurements(measurements: list[Measurement], client: clients.Client, prompts_path: Path | None) -> Timings:
    timings: Timings = {}
    for measurement in measurements:
        try:
            timing = time_measurement(measurement, client, prompts_path)
            timings[measurement] = timing
            report.log_progress(f"  {measurement.load.size}: {timing.elapsed_ms:,.1f} ms")
        except servers.ServerError as error:
            report.log_progress(f"{measurement} failed: {error}")
            timings[measurement] = None
    return timings


def _open_online_client(interface: Interface, server: servers.Server) -> AbstractContextManager[clients.Client]:
    if interface == "handle":
        return clients.open_handle_client(server)
    headers = {"authorization": f"Bearer {API_KEY}"}
    if interface == "cross-origin":
        headers["origin"] = ALLOWED_ORIGIN
    return clients.open_http_client(server.url, headers, server.ssl_context, keep_alive=interface != "new connections")


def _open_offline_client(
    interface: Interface, spec: ServerSpec, config_path: Path, directory: Path
) -> AbstractContextManager[clients.Client]:
    if interface == "LLM":
        return clients.open_llm_client(spec.model_settings)
    return nullcontext(clients.create_batch_client(servers.read_config(config_path, spec.model_settings), directory))


def _iter_clients(
    name: str, interfaces: list[Interface], options: argparse.Namespace
) -> Generator[tuple[Interface, clients.Client]]:
    """Yield a client for each interface. One server serves all online interfaces, and stops before the others run."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spec = create_server_spec(name, directory, options.drafter, stack)
        spec.model_settings |= dict(options.set)
        online_interfaces = [interface for interface in interfaces if interface not in _OFFLINE_INTERFACES]
        with servers.run_headrace(
            spec.model_settings,
            spec.app_settings,
            options.config,
            spec.import_path,
            dashboard=False,
            tls_files=spec.tls_files,
        ) as server:
            # The handle is last, because closing its client stops Serve.
            for interface in sorted(online_interfaces, key=lambda interface: interface == "handle"):
                with _open_online_client(interface, server) as client:
                    server.wait_until_idle()
                    yield interface, client
        for interface in interfaces:
            if interface in _OFFLINE_INTERFACES:
                with _open_offline_client(interface, spec, options.config, directory) as client:
                    yield interface, client


def measure_server(name: str, measurements: list[Measurement], options: argparse.Namespace) -> Timings:
    measurements_by_interface = defaultdict(list)
    for measurement in measurements:
        measurements_by_interface[measurement.interface].append(measurement)
    timings: Timings = {}
    with closing(_iter_clients(name, list(measurements_by_interface), options)) as open_clients:
        for interface, client in open_clients:
            report.log_progress(f"{name}: {interface}")
            timings |= time_measurements(measurements_by_interface[interface], client, options.prompts)
    return timings


def measure_peer(name: str, measurements: list[Measurement], options: argparse.Namespace) -> Timings:
    with servers.run_peer(options.peer_command, name) as server, _open_online_client("http", server) as client:
        report.log_progress(f"{name}: peer")
        return time_measurements(measurements, client, options.prompts)


def measure_cases(cases: list[Case], options: argparse.Namespace) -> Timings:
    """Start each server once, and run each distinct measurement once."""
    measurements = [measurement for case in cases for measurement in (case.baseline, case.measurement, case.peer)]
    measurements_by_server = defaultdict(list)
    for measurement in dict.fromkeys(filter(None, measurements)):
        measurements_by_server[measurement.server, measurement.is_peer].append(measurement)
    timings: Timings = {}
    for (name, is_peer), server_measurements in measurements_by_server.items():
        if not is_peer:
            timings |= measure_server(name, server_measurements, options)
        elif options.peer_command:
            timings |= measure_peer(name, server_measurements, options)
    return timings


def build_row(case: Case, timings: Timings) -> Row:
    """A ratio above 1 means that the case is faster. A peer that fails, or that does other work, gets no ratio."""
    row: Row = {"case": case.name, "size": case.measurement.load.size, "baseline": case.baseline_name}
    timing = timings[case.measurement]
    baseline = timings[case.baseline] if case.baseline else None
    if timing is None or (case.baseline and baseline is None):
        return row | {"failed": 1}
    row |= {"in": timing.num_input_tokens, "out": timing.num_output_tokens, "ms": timing.elapsed_ms}
    if baseline:
        row |= {"baseline ms": baseline.elapsed_ms, "x baseline": baseline.elapsed_ms / timing.elapsed_ms}
    if peer := case.peer and timings.get(case.peer):
        row |= {"peer ms": peer.elapsed_ms, "peer in": peer.num_input_tokens}
        has_equal_output = peer.num_output_tokens == timing.num_output_tokens
        if has_equal_output and is_similar_length(peer.num_input_tokens, timing.num_input_tokens):
            row["x peer"] = peer.elapsed_ms / timing.elapsed_ms
    return row


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"a server, or any part of one of: {', '.join(_list_case_names())}"
    )
    parser.add_argument("--drafter", type=Path, help="a draft model for SmolLM2-135M; without it, `drafts` is skipped")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="JSON lines with `prompt` or `turns`")
    parser.add_argument("--peer-command", help="starts a peer for the model {name} on 127.0.0.1:{port}")
    servers.add_server_options(parser)
    options = parser.parse_args()
    try:
        cases = [case for case in select_cases(options.names) if options.drafter or case.name != "drafts"]
    except ValueError as error:
        parser.error(str(error))
    if not cases:
        parser.error("`drafts` needs --drafter")
    timings = measure_cases(cases, options)
    report.write_report(options, [build_row(case, timings) for case in cases], COLUMNS)


if __name__ == "__main__":
    main()
