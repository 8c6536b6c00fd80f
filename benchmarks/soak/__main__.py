"""Soak test: mixed requests to tiny random models under injected faults, each compared with a fault-free baseline."""

import argparse
import random
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from actors.checkpoint import get_tokenizer_directory
from benchmarks.harness import servers
from benchmarks.harness.cluster import Cluster
from benchmarks.harness.tiny_model import save_tiny_model
from benchmarks.soak.cases import build_cases
from benchmarks.soak.checkpoints import save_adapters, save_generative_model
from benchmarks.soak.faults import FAULTS, Fault
from benchmarks.soak.feature_cases import ADAPTER_NAMES, EMBEDDER_NAME, build_feature_cases
from benchmarks.soak.feature_faults import FLOOD_API_KEY, FeatureFaults, kill_embedder_rank, kill_storage
from benchmarks.soak.run import COUNT_COLUMNS, FLOOD_FAULT, LATENCY_COLUMN, SHUTDOWN_FAULT, SoakRun, find_failures
from serve_app.bench import report
from serve_app.bench.report import parse_positive_int
from serve_app.client import Json

MODEL_NAME = "tiny"
API_KEYS = ["one", "two"]
# The caches, the queue and the adapter slots are small, so that they fill early and cause eviction and preemption.
COMMON_MODEL_SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "tensor_parallel_size": 2,
    "kv_cache_memory_bytes": 2**24,
    "max_model_len": 4096,
    "max_num_seqs": 64,
    "max_queued_requests": 192,
}
GENERATIVE_MODEL_SETTINGS = {
    "served_model_name": MODEL_NAME,
    "num_replicas": 2,
    "step_timeout_s": 10,
    "speculative_config": {"method": "mtp"},
    "max_loras": len(ADAPTER_NAMES) - 1,
}
APP_OVERRIDES = {
    "ingress": {"num_replicas": 2},
    "api_keys": [*API_KEYS, FLOOD_API_KEY],
    "response_cache": {"max_bytes": 2**20},
    "stored_responses": {"max_bytes": 2**22},
}
# In the order of injection. The first two replace every replica of a model, and so would hide an earlier leak.
FAULT_NAMES = (
    "redeploy",
    "killed ranks mid-stream",
    "killed embedder rank",
    "killed storage",
    FLOOD_FAULT,
    *(name for name in FAULTS if name != "redeploy"),
    SHUTDOWN_FAULT,
)


def save_models(directory: Path) -> list[Json]:
    """Save the checkpoints, and return the settings of the generative model and of the embedder."""
    tokenizer_directory = get_tokenizer_directory(servers.read_settings(servers.DEFAULT_CONFIG_PATH).models[0])
    save_generative_model(directory / MODEL_NAME, tokenizer_directory)
    save_adapters(directory / MODEL_NAME, directory, ADAPTER_NAMES)
    save_tiny_model(directory / EMBEDDER_NAME, tokenizer_directory)
    lora_modules = [f"{name}={directory / name}" for name in ADAPTER_NAMES]
    generative = GENERATIVE_MODEL_SETTINGS | {"model": str(directory / MODEL_NAME), "lora_modules": lora_modules}
    embedder = {"model": str(directory / EMBEDDER_NAME), "served_model_name": EMBEDDER_NAME, "runner": "pooling"}
    return [COMMON_MODEL_SETTINGS | generative, COMMON_MODEL_SETTINGS | embedder]


def parse_options() -> argparse.Namespace:
    parser = report.create_parser(__doc__)
    parser.add_argument(
        "--requests",
        type=parse_positive_int,
        default=20_000,
        help="total requests; exceeded only until the server has recovered from the last fault",
    )
    parser.add_argument("--minutes", type=float, default=30, help="the run fails if --requests takes longer")
    parser.add_argument("--streams", type=parse_positive_int, default=48, help="concurrent requests")
    parser.add_argument("--cases", type=parse_positive_int, default=1248, help="distinct requests to sample from")
    parser.add_argument("--faults", nargs="+", choices=FAULT_NAMES, default=FAULT_NAMES, help="the faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="the random seed of the cases and their order")
    parser.add_argument("--log", type=Path, metavar="FILE", help="copy the server's log to this file")
    servers.add_server_options(parser)
    return parser.parse_args()


def run_soak(cluster: Cluster, options: argparse.Namespace) -> SoakRun:
    rng = random.Random(options.seed)
    num_feature_cases = options.cases // 3
    cases = build_cases(options.cases - num_feature_cases, MODEL_NAME, rng)
    cases += build_feature_cases(num_feature_cases, MODEL_NAME, rng)
    feature_faults = FeatureFaults(cluster, MODEL_NAME, options.seed)
    soak = SoakRun(cluster, MODEL_NAME, cases, API_KEYS, options.streams, options.requests // 10, options.seed)
    all_faults: dict[str, Fault] = FAULTS | {
        "redeploy": feature_faults.redeploy_mid_stream,
        "killed ranks mid-stream": feature_faults.kill_ranks_mid_stream,
        "killed embedder rank": kill_embedder_rank,
        "killed storage": kill_storage,
        FLOOD_FAULT: feature_faults.flood_server,
    }
    faults = {name: all_faults[name] for name in FAULT_NAMES if name in options.faults and name != SHUTDOWN_FAULT}
    try:
        soak.run_with_faults(options.requests, 60 * options.minutes, faults)
        if SHUTDOWN_FAULT in options.faults:
            soak.run_shutdown(feature_faults.terminate_server)
    except KeyboardInterrupt:
        soak.failures.append("the run was interrupted")
    return soak


def report_results(soak: SoakRun, options: argparse.Namespace) -> None:
    rows = soak.build_rows()
    failures = soak.failures + find_failures(rows, options.requests)
    counters = {
        "preemptions": int(soak.final_metrics["vllm:num_preemptions_total"]),
        "draft tokens": int(soak.final_metrics["vllm:spec_decode_num_draft_tokens_total"]),
        "accepted draft tokens": int(soak.final_metrics["vllm:spec_decode_num_accepted_tokens_total"]),
    }
    if not 0 < counters["accepted draft tokens"] < counters["draft tokens"]:
        failures.append("the run did not have both accepted and rejected drafts")
    rows[-1] |= {"before": soak.initial_usage, "after": soak.final_usage, **counters}
    report.write_report(options, rows, ["window", "seconds", "struck", *COUNT_COLUMNS, LATENCY_COLUMN])
    print("On the surviving replicas:", ", ".join(f"{count:,} {name}" for name, count in counters.items()))
    for role, final_usage in soak.final_usage.items():
        changes = [f"{soak.initial_usage[role][unit]:,} to {final_usage[unit]:,} {unit}" for unit in final_usage]
        print(f"{role}:", ", ".join(changes))
    for examples in soak.traffic.failure_examples.values():
        report.log_progress("\n".join(examples))
    if failures:
        sys.exit("The soak test failed: " + "; ".join(failures))


def main() -> None:
    options = parse_options()
    report.log_progress("starting the server")
    with ExitStack() as stack:
        models = save_models(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        models[0] |= dict(options.set)
        app_overrides = APP_OVERRIDES | {"models": models}
        server = stack.enter_context(servers.run_headrace(app_overrides=app_overrides, config_path=options.config))
        if options.log:
            stack.callback(shutil.copyfile, server.log_path, options.log)
        cluster = Cluster(server, servers.read_config(options.config, app_overrides=app_overrides))
        cluster.wait_until_deployed()
        report.log_progress("recording the baseline")
        soak = run_soak(cluster, options)
    report_results(soak, options)


if __name__ == "__main__":
    main()
