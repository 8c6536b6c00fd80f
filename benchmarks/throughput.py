"""Output tokens per second, including prefill time, of any OpenAI-compatible server."""

from serve_app.bench.runs import run_serving_benchmark

COLUMNS = ["tokens/s", "requests/s", "first p50 ms", "first p99 ms", "token p50 ms", "token p99 ms"]

if __name__ == "__main__":
    run_serving_benchmark(__doc__, default_streams=[32], columns=COLUMNS)
