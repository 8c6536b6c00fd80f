"""Inter-token latency of one stream: alone, while schemas compile, and with one CPU-bound process per compiler."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil

from benchmarks.harness import servers
from serve_app.bench import report, runs
from serve_app.bench.load import ArrivalPattern, RequestResult
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import Workload
from serve_app.client import Json, ServerClient

# A cached prompt and one output token, so that a request costs little besides compiling its schema.
MINIMAL_REQUEST_FIELDS = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def measure_itl(client: ServerClient, bodies: Iterator[Json], background_load: Callable[[], object]) -> Row:
    """Stream one response at a time until `background_load` returns, and summarize the inter-token latency."""

    def run_background_load() -> float:
        background_load()
        return time.monotonic()

    results: list[RequestResult] = []
    with ThreadPoolExecutor(1) as executor:
        start_time = time.monotonic()
        load_future = executor.submit(run_background_load)
        while not results or not load_future.done():
            results += runs.run_requests(client, [next(bodies)], ArrivalPattern(), "streaming")
        end_time = load_future.result()
    itls_s = np.concatenate(
        [np.diff([chunk_time for chunk_time in result.chunk_times if chunk_time <= end_time]) for result in results]
    )
    return {
        "failed": report.summarize_results(results)["failed"],
        "seconds": end_time - start_time,
        "gaps": len(itls_s),
        **report.compute_percentiles("gap", itls_s),
    }


@contextlib.contextmanager
def run_cpu_load(num_processes: int, niceness: int, duration_s: float) -> Iterator[None]:
    """Start processes that spin for `duration_s`, and wait for them on exit."""
    script = f"import time\nend = time.monotonic() + {duration_s}\nwhile time.monotonic() < end: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(num_processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", script]))
            psutil.Process(process.pid).nice(niceness)
        yield


def resend_requests(client: ServerClient, bodies: list[Json], duration_s: float) -> None:
    """Send `bodies` one at a time, evenly spaced over `duration_s`."""
    for body in bodies:
        next_send_time = time.monotonic() + duration_s / len(bodies)
        runs.run_requests(client, [body], ArrivalPattern(), "cached")
        time.sleep(max(0, next_send_time - time.monotonic()))


def measure_interference(server: servers.Server, schema_workload: Workload, num_compilers: int) -> list[Row]:
    client = ServerClient(server.url)
    model = client.get_default_model()
    stream_bodies = Workload(input_tokens=16, output_tokens=512).iter_request_bodies(model)
    schema_bodies = list(islice(schema_workload.iter_request_bodies(model), schema_workload.num_schemas))
    runs.warm_up(client, Workload("prose").iter_request_bodies(model))
    compile_results: list[RequestResult] = []

    def compile_schemas() -> None:
        arrivals = ArrivalPattern(num_compilers, closed_loop=True)
        compile_results.extend(runs.run_requests(client, schema_bodies, arrivals, "compiling"))

    compile_row = measure_itl(client, stream_bodies, compile_schemas)
    num_rejected = sum((result.error or "").startswith("HTTP 400") for result in compile_results)
    compile_row["failed"] += report.summarize_results(compile_results)["failed"] - num_rejected
    duration_s = compile_row["seconds"]
    compilers = server.find_processes_by_title("GrammarCompiler")
    niceness = max(child.nice() for compiler in compilers for child in compiler.children())

    def run_control_load() -> None:
        """Reproduce the CPU load and the requests of `compile_schemas`, with every grammar already cached."""
        with run_cpu_load(num_compilers, niceness, duration_s):
            resend_requests(client, schema_bodies, duration_s)

    control_row = measure_itl(client, stream_bodies, run_control_load)
    idle_row = measure_itl(client, stream_bodies, lambda: time.sleep(duration_s))
    return [
        {"beside": "nothing", **idle_row},
        {"beside": f"{len(compile_results)} new schemas ({num_rejected} refused)", **compile_row},
        {"beside": f"{num_compilers} busy, and the same requests cached", **control_row},
    ]


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument(
        "--work",
        type=runs.parse_workload_type,
        default="records",
        help="records, prose, or a file with a `schema` on each line",
    )
    parser.add_argument("--num-schemas", type=parse_positive_int, default=200, help="schemas to compile")
    servers.add_server_options(parser)
    options = parser.parse_args()
    num_compilers = servers.read_settings(options.config).grammar.num_compilers
    schema_workload = Workload(options.work, num_schemas=options.num_schemas, extra_fields=MINIMAL_REQUEST_FIELDS)
    report.log_progress("starting the server")
    with servers.run_headrace({"speculation": False, **dict(options.set)}, config_path=options.config) as server:
        rows = measure_interference(server, schema_workload, num_compilers)
    report.write_report(options, rows)


if __name__ == "__main__":
    main()
