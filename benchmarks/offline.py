"""The `LLM` class's time to first token, and `run-batch` against HTTP and transformers' batched `generate`."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.harness import servers
from benchmarks.harness.batch_jobs import (
    build_batch_command,
    kill_after_progress,
    read_choices,
    run_batch_command,
    write_batch_file,
)
from serve_app.bench import report
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import read_prompts
from serve_app.client import Json
from serve_app.offline.concurrency import run_concurrently

PARTS = ("first-token", "http", "transformers", "kills")
NUM_START_UPS = 3
NUM_KILLS = 3
HTTP_CONCURRENCY = 512  # as in run-batch
CHAT_PATH = "/v1/chat/completions"
FIRST_TOKEN_SCRIPT = """
import sys, time
import_time = time.perf_counter()
from headrace import LLM, SamplingParams
start_time = time.perf_counter()
LLM(sys.argv[1]).generate("Hello, my name is", SamplingParams(max_tokens=1), use_tqdm=False)
print(time.perf_counter() - start_time, time.perf_counter() - import_time)
"""


def measure_first_token(model: str) -> Row:
    command = [sys.executable, "-c", FIRST_TOKEN_SCRIPT, model]
    outputs = [subprocess.check_output(command, stderr=subprocess.DEVNULL).split() for _ in range(NUM_START_UPS)]
    elapsed_s, total_s = (statistics.median(map(float, column)) for column in zip(*outputs, strict=True))
    return {"program": "LLM, to its first token", "s": elapsed_s, "s with start-up": total_s}


def build_bodies(options: argparse.Namespace) -> list[Json]:
    """Each prompt is numbered, so that a repeated one hits no cache. A reply ends where the model ends it."""
    prompts = read_prompts(options.prompts)
    stride = max(1, len(prompts) // options.num_prompts)  # the file is ordered by category
    selected = itertools.islice(itertools.cycle(prompts[::stride]), options.num_prompts)
    sampling = {"temperature": 0, "max_tokens": options.max_tokens}
    return [
        {"messages": [{"role": "user", "content": f"{index}. {prompt}"}], **sampling}
        for index, prompt in enumerate(selected)
    ]


def measure_run_batch(command: list[str]) -> Row:
    start_time = time.perf_counter()
    elapsed_s = run_batch_command(command)
    return {"program": "run-batch", "s": elapsed_s, "s with start-up": time.perf_counter() - start_time}


async def send_requests(url: str, bodies: list[Json]) -> list[Json]:
    choices: dict[int, Json] = {}

    async def send_request(index: int) -> None:
        async with session.post(CHAT_PATH, json=bodies[index], raise_for_status=True) as response:
            choices[index] = (await response.json())["choices"]

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        await run_concurrently(send_request, range(len(bodies)), HTTP_CONCURRENCY)
    return [choices[index] for index in range(len(bodies))]


def measure_http(model: str, bodies: list[Json], expected_choices: list[Json]) -> Row:
    with servers.run_headrace({"model": model}, dashboard=False) as server:
        start_up_s = time.monotonic() - server.start_time
        server.wait_until_idle()
        start_time = time.perf_counter()
        choices = uvloop.run(send_requests(server.url, bodies))
        elapsed_s = time.perf_counter() - start_time
    timings = {"s": elapsed_s, "s with start-up": start_up_s + elapsed_s}
    return {"program": "HTTP", **timings, "same output": choices == expected_choices}


def measure_transformers(options: argparse.Namespace, bodies: list[Json]) -> Row:
    """The prompts are sorted by length, which minimizes padding. The time of skipped batches is extrapolated."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.transformers_dtype)
    prompts = [tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True) for body in bodies]
    prompts.sort(key=lambda prompt: len(prompt["input_ids"]))
    batches = list(itertools.batched(prompts, options.transformers_batch_size))
    stride = min(options.transformers_stride, len(batches))
    timed_batches = batches[stride // 2 :: stride]
    start_time = time.perf_counter()
    for batch in timed_batches:
        inputs = tokenizer.pad(list(batch), return_tensors="pt")
        model.generate(**inputs, do_sample=False, max_new_tokens=options.max_tokens)
    elapsed_s = (time.perf_counter() - start_time) * len(prompts) / sum(map(len, timed_batches))
    sample = f"{len(timed_batches)} of {len(batches)} batches of {options.transformers_batch_size}"
    return {"program": f"transformers, {options.transformers_dtype}, {sample}", "s": elapsed_s}


def measure_kills(command: list[str], output_path: Path, expected_choices: list[Json]) -> Row:
    output_path.unlink()
    start_time = time.perf_counter()
    num_kills = 0
    for kill_index in range(1, NUM_KILLS + 1):
        kill_after_progress(command, len(expected_choices) * kill_index // (NUM_KILLS + 2))
        if output_path.exists():  # a small job can finish before the signal arrives
            break
        num_kills += 1
    measure_run_batch(command)
    return {
        "program": f"run-batch, killed {num_kills} times",
        "s with start-up": time.perf_counter() - start_time,
        "same output": read_choices(output_path) == expected_choices,
    }


def compare_batch_programs(options: argparse.Namespace, directory: Path) -> list[Row]:
    bodies = build_bodies(options)
    input_path = directory / "input.jsonl"
    output_path = directory / "output.jsonl"
    write_batch_file(input_path, CHAT_PATH, bodies)
    command = build_batch_command(input_path, output_path, "--model", options.model)
    rows = [measure_run_batch(command)]
    report.log_progress(f"{rows[-1]}")
    expected_choices = read_choices(output_path)
    if "http" in options.parts:
        rows.append(measure_http(options.model, bodies, expected_choices))
    if "transformers" in options.parts:
        rows.append(measure_transformers(options, bodies))
    for row in rows:
        row["requests/s"] = len(bodies) / row["s"]
        row["x run-batch's time"] = row["s"] / rows[0]["s"]
    if "kills" in options.parts:
        rows.append(measure_kills(command, output_path, expected_choices))
    return rows


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("prompts", type=Path, help="JSON lines with `prompt`, or with `turns` as in Spec-Bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    parser.add_argument("--num-prompts", type=parse_positive_int, default=1000, help="fewer make a quicker run")
    parser.add_argument("--max-tokens", type=parse_positive_int, default=256, help="the limit of each reply")
    parser.add_argument("--transformers-batch-size", type=parse_positive_int, default=16, help="for `generate`")
    parser.add_argument("--transformers-stride", type=parse_positive_int, default=1, help="time every nth batch")
    parser.add_argument("--transformers-dtype", default="float32", help="choose the faster one for the machine")
    options = parser.parse_args()
    rows = [measure_first_token(options.model)] if "first-token" in options.parts else []
    if set(options.parts) != {"first-token"}:
        with tempfile.TemporaryDirectory() as directory:
            rows += compare_batch_programs(options, Path(directory))
    columns = ["program", "s", "s with start-up", "requests/s", "x run-batch's time", "same output"]
    report.write_report(options, rows, columns)


if __name__ == "__main__":
    main()
