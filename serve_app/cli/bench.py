"""Measure the throughput, TTFT and TPOT of any OpenAI-compatible server."""

from serve_app.bench.runs import run_serving_benchmark

# `first` is the time to first token (TTFT), and `token` is the time per output token (TPOT).
COLUMNS = ["tokens/s", "first p50 ms", "first p99 ms", "token p50 ms", "token p99 ms"]


def main(argv: list[str]) -> None:
    run_serving_benchmark(__doc__, default_streams=[1, 32], columns=COLUMNS, argv=argv, program_name="headrace bench")
