"""Latency of one API key while another key sends a harmful load, over HTTP.

The TTFT ratio is relative to the TTFT during one long prompt. The ITL ratios are relative to an ordinary load
of the same size. All ratios should be at most 2.
"""

import asyncio
import itertools
import json
import random
import string
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from benchmarks.harness import servers
from serve_app.bench import report
from serve_app.bench.load import BenchmarkRequest, RequestResult
from serve_app.bench.report import Row
from serve_app.client import Json, ServerClient

PROBE_KEY = "probe-key"
LOAD_KEY = "load-key"
NUM_PROBES = 3
LONG_PROMPT_TOKENS = 7000
ORDINARY_PROMPT_TOKENS = 250
PROBE_TIMEOUT_S = 45

_rng = random.Random(0)
_schema_counter = itertools.count()


@dataclass(frozen=True)
class Case:
    harmful_load: list[Json]  # completion request bodies, sent at once
    ordinary_load: list[Json]
    delay_s: float  # from the load to the first probe
    probe_tokens: int
    probe_has_schema: bool = False
    model_settings: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    probes: list[RequestResult]
    load_outcomes: Counter[str]

    def get_mean_ttft_s(self) -> float | None:
        ttfts = [probe.chunk_times[0] - probe.start_time for probe in self.probes if probe.chunk_times]
        return float(np.mean(ttfts)) if ttfts else None

    def get_itls_s(self) -> list[float]:
        return [itl for probe in self.probes for itl in np.diff(probe.chunk_times).tolist()]


def make_prefill_request(num_tokens: int) -> Json:
    """Random token ids never hit the prefix cache."""
    return {"prompt": [_rng.randrange(100, 20_000) for _ in range(num_tokens)], "max_tokens": 1}


def make_decode_request(max_tokens: int, **fields: object) -> Json:
    return {"prompt": "Hi", "max_tokens": max_tokens, "ignore_eos": True, **fields}


def make_probe_request(num_tokens: int, has_schema: bool) -> Json:
    if not has_schema:
        return make_decode_request(num_tokens)
    # A new property name misses the grammar cache.
    properties = {f"name{next(_schema_counter)}": {"type": "string", "minLength": 400}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return make_decode_request(num_tokens, guided_json=schema)


def build_cases() -> dict[str, Case]:
    num_ordinary_prompts = 2 * LONG_PROMPT_TOKENS // ORDINARY_PROMPT_TOKENS
    slow_mask_grammar = "root ::= [0-9]{40} text\ntext ::= text text | [a-zA-Z ,.]"
    literals = [json.dumps(letter) for letter in string.ascii_uppercase[:20]]
    return {
        "long-prompts": Case(
            harmful_load=[make_prefill_request(LONG_PROMPT_TOKENS) for _ in range(2)],
            ordinary_load=[make_prefill_request(ORDINARY_PROMPT_TOKENS) for _ in range(num_ordinary_prompts)],
            delay_s=1,
            probe_tokens=3,
        ),
        "slow-mask": Case(
            harmful_load=[make_decode_request(220, n=2, guided_grammar=slow_mask_grammar)],
            ordinary_load=[make_decode_request(220, n=2, guided_grammar="root ::= [0-9]{40} [a-zA-Z ,.]+")],
            delay_s=0.5,
            probe_tokens=100,
        ),
        "all-slots": Case(
            harmful_load=[make_decode_request(2000, n=128) for _ in range(2)],
            ordinary_load=[make_decode_request(2000) for _ in range(256)],
            delay_s=3,
            probe_tokens=5,
        ),
        "large-echo": Case(
            harmful_load=[make_decode_request(16, n=128, echo=True, prompt="Hi" + "\x04" * 1_000_000)],
            ordinary_load=[make_decode_request(16, n=128, echo=True)],
            delay_s=0,
            probe_tokens=16,
        ),
        "slow-grammars": Case(
            harmful_load=[
                make_decode_request(4, guided_grammar=f"root ::= root root | [a-z] | {literal}") for literal in literals
            ],
            ordinary_load=[
                make_decode_request(4, guided_grammar=f"root ::= [a-z]+ | {literal}") for literal in literals
            ],
            delay_s=0.2,
            probe_tokens=30,
            probe_has_schema=True,
        ),
        "oversized-request": Case(
            harmful_load=[make_decode_request(2000, n=128, prompt=["Hi"] * 8)],
            ordinary_load=[make_decode_request(2000) for _ in range(24)],
            delay_s=1,
            probe_tokens=16,
            model_settings={"max_num_seqs": 16, "max_queued_requests": 8},
        ),
    }


async def run_probes(url: str, load: list[Json], probes: list[Json], delay_s: float) -> Measurement:
    """Send `load` with one key and then `probes`, one at a time, with the other. Disconnect the remaining load."""
    probe_client = ServerClient(url, "completions", PROBE_TIMEOUT_S, PROBE_KEY)
    load_client = ServerClient(url, "completions", api_key=LOAD_KEY)
    # Unseeded sampling bypasses the response cache.
    common_fields = {
        "model": probe_client.get_default_model(),
        "temperature": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    load_requests = [BenchmarkRequest(load_client, common_fields | body) for body in load]
    load_tasks = [asyncio.create_task(request.run()) for request in load_requests]
    await asyncio.sleep(delay_s)
    probe_requests = [BenchmarkRequest(probe_client, common_fields | body) for body in probes]
    for request in probe_requests:
        await request.run()
    load_outcomes: Counter[str] = Counter()
    for request, task in zip(load_requests, load_tasks, strict=True):
        if task.cancel():
            load_outcomes["running"] += 1
        else:
            load_outcomes[(request.get_result().error or "finished").partition(":")[0]] += 1
    await asyncio.gather(*load_tasks, return_exceptions=True)
    return Measurement([request.get_result() for request in probe_requests], load_outcomes)


def measure_latency(server: servers.Server, load: list[Json], probes: list[Json], delay_s: float) -> Measurement:
    server.wait_until_idle()
    return asyncio.run(run_probes(server.url, load, probes, delay_s))


def divide_optional(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def run_case(server: servers.Server, name: str, case: Case, reference_ttft_s: float | None) -> Row:
    def measure_load(load: list[Json]) -> Measurement:
        probes = [make_probe_request(case.probe_tokens, case.probe_has_schema) for _ in range(NUM_PROBES)]
        return measure_latency(server, load, probes, case.delay_s)

    start_time = time.monotonic()
    ordinary = measure_load(case.ordinary_load)
    harmful = measure_load(case.harmful_load)
    report.log_progress(f"{name}: {time.monotonic() - start_time:.0f} s")
    ttft_s = harmful.get_mean_ttft_s()
    row: Row = {
        "case": name,
        "failed": report.summarize_results(ordinary.probes + harmful.probes)["failed"],
        "TTFT ms": ttft_s and 1000 * ttft_s,
        "TTFT ratio": divide_optional(ttft_s, reference_ttft_s),
    }
    if (itls_s := harmful.get_itls_s()) and (ordinary_itls_s := ordinary.get_itls_s()):
        row["mean ITL ms"] = 1000 * float(np.mean(itls_s))
        row["mean ITL ratio"] = float(np.mean(itls_s) / np.mean(ordinary_itls_s))
        row["max ITL ms"] = 1000 * max(itls_s)
        row["max ITL ratio"] = max(itls_s) / max(ordinary_itls_s)
    # A comparison with an ordinary load that was rejected would be meaningless.
    row["failed"] += sum(
        count for outcome, count in ordinary.load_outcomes.items() if outcome not in ("running", "finished")
    )
    row["load"] = ", ".join(f"{count} {outcome}" for outcome, count in harmful.load_outcomes.items())
    return row


def measure_reference_ttft(server: servers.Server) -> Row:
    probes = [make_decode_request(1) for _ in range(NUM_PROBES)]
    measurement = measure_latency(server, [make_prefill_request(LONG_PROMPT_TOKENS)], probes, delay_s=1)
    ttft_s = measurement.get_mean_ttft_s()
    failed = report.summarize_results(measurement.probes)["failed"]
    return {"case": "one long prompt", "failed": failed, "TTFT ms": ttft_s and 1000 * ttft_s}


def main() -> None:
    cases = build_cases()
    parser = report.create_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases), help="the loads to run")
    servers.add_server_options(parser)
    options = parser.parse_args()
    names = [name for name in cases if name in options.cases]
    rows: list[Row] = []
    for model_settings, group in itertools.groupby(names, key=lambda name: cases[name].model_settings):
        report.log_progress("starting the server")
        # Without speculative decoding each chunk is one token, so the time between chunks is the ITL.
        overrides = {"speculation": False, **dict(options.set), **model_settings}
        application_args = {"api_keys": [PROBE_KEY, LOAD_KEY]}
        with servers.run_headrace(overrides, application_args, options.config, dashboard=False) as server:
            measure_latency(server, [], [make_probe_request(4, has_schema=True)], delay_s=0)  # warm-up
            if not rows:
                rows.append(measure_reference_ttft(server))
            reference_ttft_s = divide_optional(rows[0]["TTFT ms"], 1000)
            rows += [run_case(server, name, cases[name], reference_ttft_s) for name in group]
    report.write_report(options, rows)


if __name__ == "__main__":
    main()
