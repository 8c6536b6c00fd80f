"""Latency of response cache hits and misses, and the prefix cache hit rate of multi-turn chats across replicas."""

import http.client
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from actors.checkpoint import get_model_directory, read_json
from actors.settings import ModelSettings
from benchmarks.harness import servers
from benchmarks.harness.fake_runner import NoOpRunner
from serve_app.bench import report
from serve_app.bench.report import Row
from serve_app.client import Json

NUM_REPETITIONS = 200
NUM_CHATS = 32
NUM_TURNS = 6
CACHED_OUTPUT_TOKENS = 128
BYPASS_CACHE = "no-cache, no-store"
REPLICA_STARTUP_S = 10


def create_runner(settings: ModelSettings, rank: int, num_threads: int) -> NoOpRunner:
    return NoOpRunner(settings, read_json(get_model_directory(settings, weights=False), "config.json")["vocab_size"])


def build_app(args: Json) -> object:
    from actors.worker.worker import RunnerSpec
    from serve_app import app  # imports Ray, which the benchmark process does not need

    return app.build_app(args, RunnerSpec("benchmarks.caches:create_runner", loads_model=False))


class ChatResult(NamedTuple):
    latency_s: float
    cache_status: str  # the x-cache header
    body: Json


class KeepAliveClient:
    """A persistent connection, which excludes connection set-up from the latency. HAProxy balances each request."""

    def __init__(self, url: str, model: str) -> None:
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"))
        self._model = model

    def send_chat(self, messages: list[Json], max_tokens: int, cache_control: str = "") -> ChatResult:
        body = json.dumps({"model": self._model, "messages": messages, "max_tokens": max_tokens, "seed": 1})
        start_time = time.monotonic()
        self._connection.request("POST", "/v1/chat/completions", body.encode(), {"cache-control": cache_control})
        response = self._connection.getresponse()
        response_body = json.loads(response.read())
        return ChatResult(time.monotonic() - start_time, response.getheader("x-cache", ""), response_body)


def make_message(rng: random.Random, role: str = "user") -> Json:
    return {"role": role, "content": " ".join(f"word{rng.randrange(100)}" for _ in range(25))}


def measure_response_cache(client: KeepAliveClient) -> Row:
    """Time hits of `CACHED_OUTPUT_TOKENS` tokens, and compare one-token misses with one-token cache bypasses."""
    rng = random.Random(0)
    latencies_s: dict[str, list[float]] = {"hit": [], "miss": [], "bypass": []}

    def record_latency(messages: list[Json], max_tokens: int, cache_control: str = "") -> None:
        time.sleep(0.01)
        result = client.send_chat(messages, max_tokens, cache_control)
        latencies_s[result.cache_status].append(result.latency_s)

    for _ in range(NUM_REPETITIONS):
        cached_messages = [make_message(rng)]
        client.send_chat(cached_messages, CACHED_OUTPUT_TOKENS)
        record_latency(cached_messages, CACHED_OUTPUT_TOKENS)
        record_latency([make_message(rng)], max_tokens=1)
        record_latency([make_message(rng)], max_tokens=1, cache_control=BYPASS_CACHE)
    miss_overhead_s = statistics.median(latencies_s["miss"]) - statistics.median(latencies_s["bypass"])
    return {
        "hits": len(latencies_s["hit"]),
        **report.compute_percentiles("hit", latencies_s["hit"]),
        "miss adds ms": 1000 * miss_overhead_s,
    }


def measure_prefix_hit_rate(url: str, model: str) -> float:
    """Return the fraction of prompt tokens that hit the prefix cache."""

    def run_chat(seed: int) -> list[Json]:
        client = KeepAliveClient(url, model)
        rng = random.Random(seed)
        messages = []
        usages = []
        for _ in range(NUM_TURNS):
            messages.append(make_message(rng))
            usages.append(client.send_chat(messages, max_tokens=8, cache_control=BYPASS_CACHE).body["usage"])
            messages.append(make_message(rng, role="assistant"))
        return usages

    with ThreadPoolExecutor(8) as executor:
        usages = [usage for chat_usages in executor.map(run_chat, range(1, NUM_CHATS + 1)) for usage in chat_usages]
    num_cached_tokens = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return num_cached_tokens / sum(usage["prompt_tokens"] for usage in usages)


def main() -> None:
    parser = report.create_parser(__doc__)
    servers.add_server_options(parser)
    options = parser.parse_args()
    model = servers.read_settings(options.config, dict(options.set)).models[0].name
    rows = []
    for num_engines, num_ingresses in [(1, 1), (2, 1), (2, 2)]:
        report.log_progress(f"starting {num_engines} engine and {num_ingresses} ingress replicas")
        with servers.run_headrace(
            model_overrides={"num_replicas": num_engines, **dict(options.set)},
            app_overrides={"ingress": {"num_replicas": num_ingresses}},
            config_path=options.config,
            import_path="benchmarks.caches:build_app",
        ) as server:
            time.sleep(REPLICA_STARTUP_S)  # /health succeeds as soon as the first replicas are ready
            row: Row = {"engines": num_engines, "ingresses": num_ingresses}
            row |= measure_response_cache(KeepAliveClient(server.url, model))
            row["prefix hit %"] = 100 * measure_prefix_hit_rate(server.url, model)
            rows.append(row)
    report.write_report(options, rows)


if __name__ == "__main__":
    main()
