"""Time to first token, time per output token and inter-chunk latency of any OpenAI-compatible server."""

from serve_app.bench.runs import run_serving_benchmark

COLUMNS = ["first p50 ms", "first p99 ms", "token p50 ms", "token p99 ms", "gap p50 ms", "gap p99 ms", "tokens/s"]

if __name__ == "__main__":
    run_serving_benchmark(__doc__, default_streams=[1], columns=COLUMNS)
