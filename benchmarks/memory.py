"""Resident memory of the server's processes over thousands of requests, of which every fifth has a JSON schema."""

from collections.abc import Iterator
from itertools import count, islice

from benchmarks.harness import servers
from serve_app.bench import report, runs
from serve_app.bench.load import ArrivalPattern
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import Workload
from serve_app.client import Json, ServerClient

NUM_MEASUREMENTS = 10
SCHEMA_REQUEST_INTERVAL = 5
PROCESS_TITLES = ("Ingress", "Engine", "RankWorker")


def iter_mixed_bodies(model: str) -> Iterator[Json]:
    text_bodies = Workload("text", input_tokens=16, output_tokens=8).iter_request_bodies(model)
    schema_bodies = Workload("records", input_tokens=16, output_tokens=8).iter_request_bodies(model)
    for index in count():
        yield next(schema_bodies if index % SCHEMA_REQUEST_INTERVAL == 0 else text_bodies)


def measure_rss(server: servers.Server) -> Row:
    row = {"all MB": servers.get_rss_mb(server.list_processes())}
    for title in PROCESS_TITLES:
        row[f"{title} MB"] = servers.get_rss_mb(server.find_processes_by_title(title))
    return row


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--requests", type=parse_positive_int, default=5000, help="total requests")
    parser.add_argument("--streams", type=parse_positive_int, default=32, help="concurrent requests")
    servers.add_server_options(parser)
    options = parser.parse_args()
    requests_per_measurement = max(1, options.requests // NUM_MEASUREMENTS)
    arrivals = ArrivalPattern(options.streams, closed_loop=True)
    rows = []
    report.log_progress("starting the server")
    with servers.run_headrace(dict(options.set), config_path=options.config) as server:
        client = ServerClient(server.url)
        bodies = iter_mixed_bodies(client.get_default_model())
        for index in range(NUM_MEASUREMENTS):
            num_sent = (index + 1) * requests_per_measurement
            batch = list(islice(bodies, requests_per_measurement))
            results = runs.run_requests(client, batch, arrivals, f"to {num_sent}")
            row = {"requests": num_sent, "failed": report.summarize_results(results)["failed"], **measure_rss(server)}
            report.log_progress(f"{row['all MB']:,.0f} MB after {num_sent} requests")
            rows.append(row)
    report.write_report(options, rows)


if __name__ == "__main__":
    main()
