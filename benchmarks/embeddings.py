"""Embedding throughput and latency of Headrace over HTTP, sentence-transformers in process, and any peer servers."""

import argparse
import asyncio
import base64
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop
from sentence_transformers import SentenceTransformer

from benchmarks.harness import servers
from benchmarks.harness.http_connection import JsonConnection
from serve_app.bench import report
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import read_prompts

LONE_QUERY = "How many people live in the capital of France?"
NUM_LONE_QUERIES = 10  # per round
TEXTS_PER_ROUND = 128  # one request for each client of the bulk workload
NUM_WARM_UP_TEXTS = 8
TRUNCATION_MARGIN_TOKENS = 4  # for the special tokens, and for a peer's tokenizer that differs slightly


class Workload(NamedTuple):
    inputs_per_request: int
    num_clients: int


WORKLOADS = (Workload(inputs_per_request=1, num_clients=32), Workload(inputs_per_request=64, num_clients=2))


def read_texts(path: Path, num_texts: int, model: SentenceTransformer) -> tuple[list[str], int]:
    """Return a fixed sample of the prompts, and its token count. Texts are cut to fit, as not every peer truncates."""
    prompts = read_prompts(path)
    assert model.max_seq_length
    max_tokens = model.max_seq_length - TRUNCATION_MARGIN_TOKENS
    texts = []
    for index in np.random.default_rng(0).permutation(len(prompts))[:num_texts]:
        offsets = model.tokenizer(prompts[index], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        _, end = offsets["offset_mapping"][:max_tokens][-1]
        texts.append(prompts[index][:end])
    return texts, sum(map(len, model.tokenizer(texts)["input_ids"]))


@dataclass
class Contender:
    """Accumulates the rounds of one server, or of sentence-transformers."""

    name: str
    lone_latencies_s: list[float] = field(default_factory=list)
    durations_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by work
    embeddings: defaultdict[str, dict[int, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))

    def record_round(self, work: str, duration_s: float, indices: Sequence[int], embeddings: np.ndarray) -> None:
        self.durations_s[work] += duration_s
        self.embeddings[work].update(zip(indices, embeddings, strict=True))

    def get_embeddings(self, work: str, num_texts: int) -> np.ndarray:
        return np.stack([self.embeddings[work][index] for index in range(num_texts)])

    def build_rows(self, expected: np.ndarray) -> list[Row]:
        return [
            {
                "server": self.name,
                "work": work,
                "texts/s": len(expected) / duration_s,
                "lone query ms": 1000 * statistics.median(self.lone_latencies_s),
                "max error": f"{np.abs(self.get_embeddings(work, len(expected)) - expected).max():.0e}",
            }
            for work, duration_s in self.durations_s.items()
        ]


def select_sorted_batches(texts: list[str], batch_size: int, round_index: int, num_rounds: int) -> list[int]:
    """Return the text indices of one round's share of the batches that a single `encode` call would form.

    sentence-transformers sorts its inputs by length to minimize padding, so a random share would make it slower.
    """
    sorted_indices = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    batches = list(itertools.batched(sorted_indices, batch_size, strict=False))
    return [index for batch in batches[round_index::num_rounds] for index in batch]


def run_in_process_round(
    contender: Contender, model: SentenceTransformer, texts: list[str], indices_by_batch_size: dict[int, list[int]]
) -> None:
    model.encode(texts[:NUM_WARM_UP_TEXTS])
    for _ in range(NUM_LONE_QUERIES):
        start_time = time.perf_counter()
        model.encode(LONE_QUERY)
        contender.lone_latencies_s.append(time.perf_counter() - start_time)
    for batch_size, indices in indices_by_batch_size.items():
        start_time = time.perf_counter()
        embeddings = model.encode([texts[index] for index in indices], batch_size=batch_size)
        contender.record_round(f"batch_size {batch_size}", time.perf_counter() - start_time, indices, embeddings)


async def embed_texts(connection: JsonConnection, texts: list[str]) -> list[np.ndarray]:
    response = await connection.post_json({"input": texts, "encoding_format": "base64"})
    return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in response["data"]]


async def run_workload(url: str, texts: list[str], workload: Workload) -> np.ndarray:
    embeddings: dict[int, np.ndarray] = {}

    async def run_client(starts: Iterator[int]) -> None:
        with closing(JsonConnection(url)) as connection:
            for start in starts:
                request_texts = texts[start : start + workload.inputs_per_request]
                embeddings.update(enumerate(await embed_texts(connection, request_texts), start))

    shared_starts = iter(range(0, len(texts), workload.inputs_per_request))
    await asyncio.gather(*(run_client(shared_starts) for _ in range(workload.num_clients)))
    return np.stack([embeddings[index] for index in range(len(texts))])


async def run_server_round(contender: Contender, url: str, texts: list[str], indices: Sequence[int]) -> None:
    await run_workload(url, texts[:NUM_WARM_UP_TEXTS], WORKLOADS[0])
    with closing(JsonConnection(url)) as connection:
        for _ in range(NUM_LONE_QUERIES):
            start_time = time.perf_counter()
            await embed_texts(connection, [LONE_QUERY])
            contender.lone_latencies_s.append(time.perf_counter() - start_time)
    for workload in WORKLOADS:
        start_time = time.perf_counter()
        embeddings = await run_workload(url, [texts[index] for index in indices], workload)
        work = f"{workload.inputs_per_request} per request, {workload.num_clients} clients"
        contender.record_round(work, time.perf_counter() - start_time, indices, embeddings)


def run_rounds(model: SentenceTransformer, texts: list[str], options: argparse.Namespace) -> list[Contender]:
    """Alternate between the contenders, so that a drift in the machine's speed affects them all alike."""
    in_process = Contender("sentence-transformers")
    server_contenders = []
    with ExitStack() as stack:
        for name, peer_command in [("headrace", None), *options.peer]:
            report.log_progress(f"starting {name}")
            server = stack.enter_context(start_server(peer_command, options))
            stack.callback(server.resume)
            server.wait_until_idle()
            server.suspend()
            server_contenders.append((server, Contender(name)))
        rounds = list(itertools.batched(range(len(texts)), TEXTS_PER_ROUND, strict=False))
        for round_index, indices in enumerate(rounds):
            report.log_progress(f"round {round_index + 1} of {len(rounds)}")
            batches = {
                size: select_sorted_batches(texts, size, round_index, len(rounds)) for size in options.batch_sizes
            }
            run_in_process_round(in_process, model, texts, batches)
            for server, contender in server_contenders:
                server.resume()
                server.wait_until_idle()
                uvloop.run(run_server_round(contender, f"{server.url}/v1/embeddings", texts, indices))
                server.suspend()
    return [in_process, *(contender for _, contender in server_contenders)]


def start_server(peer_command: str | None, options: argparse.Namespace) -> AbstractContextManager[servers.Server]:
    if peer_command:
        return servers.run_peer(peer_command)
    return servers.run_headrace(
        model_overrides={"model": options.model, **dict(options.set)},
        app_overrides={"response_cache": {"enabled": False}},
        config_path=options.config,
        dashboard=False,
    )


def main() -> None:
    parser = report.create_parser(__doc__)
    servers.add_server_options(parser)
    parser.add_argument("prompts", type=Path, help="JSON lines with `prompt`, or with `turns` as in Spec-Bench")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="the embedding model")
    parser.add_argument("--num-texts", type=parse_positive_int, default=480, help="fewer make a quicker run")
    parser.add_argument(
        "--batch-sizes", type=parse_positive_int, nargs="+", default=[4, 8, 16, 32], help="of sentence-transformers"
    )
    parser.add_argument(
        "--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"), help="a server to start on {port}"
    )
    options = parser.parse_args()
    model = SentenceTransformer(options.model)
    texts, num_tokens = read_texts(options.prompts, options.num_texts, model)
    report.log_progress(f"{len(texts)} texts of {num_tokens / len(texts):.0f} tokens on average")
    in_process, *server_contenders = run_rounds(model, texts, options)
    best_work = min(in_process.durations_s, key=lambda work: in_process.durations_s[work])
    best_in_process = len(texts) / in_process.durations_s[best_work]
    expected = in_process.get_embeddings(best_work, len(texts))
    rows = [row for contender in [in_process, *server_contenders] for row in contender.build_rows(expected)]
    for row in rows:
        row["tokens/s"] = row["texts/s"] * num_tokens / len(texts)
        row["x best in process"] = row["texts/s"] / best_in_process
    report.write_report(options, rows)


if __name__ == "__main__":
    main()
