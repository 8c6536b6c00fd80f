"""Scale-up and scale-down times of Ray's autoscaler for a burst of requests, with nodes that are local processes."""

import json
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import yaml

from benchmarks.harness import servers
from benchmarks.harness.fake_runner import STEP_DURATION_S
from benchmarks.harness.polling import wait_until
from serve_app.bench import report, runs
from serve_app.bench.load import ArrivalPattern
from serve_app.bench.report import Row, parse_positive_int
from serve_app.bench.workloads import Workload
from serve_app.cli.serve import find_free_port
from serve_app.client import Json, ServerClient

BIN_DIRECTORY = Path(sys.executable).parent
HEAD_NODE_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # fixed by Ray's fake_multinode provider
IDLE_TIMEOUT_S = 10
SCALING_TIMEOUT_S = 300
MAX_NUM_SEQS = 8
REQUEST_DURATION_S = 2


def build_cluster_config(max_workers: int, gcs_address: str) -> Json:
    return {
        "cluster_name": "headrace",
        "max_workers": max_workers,
        "provider": {
            "type": "fake_multinode",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "gcs_address": gcs_address,
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {"CPU": 1, "object_store_memory": 10**8},
                "node_config": {},
                "min_workers": 0,
                "max_workers": max_workers,
            },
        },
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": IDLE_TIMEOUT_S / 60,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [],
        "worker_start_ray_commands": [],
    }


def build_start_script(gcs_port: int, cluster_config_path: Path, serve_config_path: Path) -> str:
    """Return a shell script that starts an autoscaling head node and deploys the application on it."""
    head_command = [
        str(BIN_DIRECTORY / "ray"),
        "start",
        "--head",
        "--block",
        "--num-cpus=0",
        f"--port={gcs_port}",
        "--min-worker-port=0",
        "--max-worker-port=0",
        f"--autoscaling-config={cluster_config_path}",
    ]
    serve_command = [str(BIN_DIRECTORY / "serve"), "run", f"--address=127.0.0.1:{gcs_port}", str(serve_config_path)]
    return f"{shlex.join(head_command)} & exec {shlex.join(serve_command)}"


def measure_wait_time(condition: Callable[[], bool], start_time: float) -> float:
    """Return the seconds from `start_time` until `condition` is true."""
    try:
        wait_until(condition, start_time + SCALING_TIMEOUT_S - time.monotonic(), max_interval_s=0.5)
    except TimeoutError:
        sys.exit(f"the cluster did not scale within {SCALING_TIMEOUT_S} s")
    return time.monotonic() - start_time


def measure_scaling(server: servers.Server, model: str, num_replicas: int, duration_s: int) -> Row:
    def count_worker_nodes() -> int:
        raylets = [process for process in server.list_processes() if process.name() == "raylet"]
        return sum(raylet.status() != psutil.STATUS_ZOMBIE for raylet in raylets) - 1  # excludes the head node

    def count_replicas() -> int:
        return len(server.find_processes_by_title("RankWorker.run"))

    num_streams = MAX_NUM_SEQS * num_replicas
    workload = Workload(output_tokens=round(REQUEST_DURATION_S / STEP_DURATION_S))
    bodies = list(islice(workload.iter_request_bodies(model), num_streams * duration_s // REQUEST_DURATION_S))
    arrivals = ArrivalPattern(num_streams, closed_loop=True)
    row = {}
    burst_start_time = time.monotonic()
    with ThreadPoolExecutor(1) as executor:
        burst = executor.submit(runs.run_requests, ServerClient(server.url), bodies, arrivals, "burst")
        row["first replica s"] = measure_wait_time(lambda: count_replicas() >= 1, burst_start_time)
        row["all nodes s"] = measure_wait_time(lambda: count_worker_nodes() >= num_replicas, burst_start_time)
        row["all replicas s"] = measure_wait_time(lambda: count_replicas() >= num_replicas, burst_start_time)
    burst_end_time = time.monotonic()
    row["idle, no replica s"] = measure_wait_time(lambda: count_replicas() == 0, burst_end_time)
    row["idle, no node s"] = measure_wait_time(lambda: count_worker_nodes() == 0, burst_end_time)
    return {"requests": len(bodies), "failed": report.summarize_results(burst.result())["failed"], **row}


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--replicas", type=parse_positive_int, default=2, help="replicas to scale to, one per node")
    parser.add_argument(
        "--seconds", type=parse_positive_int, default=40, help="approximate duration of the burst with all replicas"
    )
    servers.add_server_options(parser)
    options = parser.parse_args()
    model_overrides = {
        "autoscaling_config": {
            "min_replicas": 0,
            "max_replicas": options.replicas,
            "downscale_delay_s": IDLE_TIMEOUT_S,
        },
        "cpus_per_rank": 1,
        "max_num_seqs": MAX_NUM_SEQS,
        "speculation": False,
        **dict(options.set),
    }
    http_port = find_free_port()
    gcs_port = find_free_port()
    serve_config = servers.read_config(options.config, model_overrides)
    serve_config["applications"][0]["import_path"] = "benchmarks.ingress:build_app"
    serve_config["proxy_location"] = "HeadOnly"
    serve_config["http_options"] = {"host": "127.0.0.1", "port": http_port}
    model = servers.read_settings(options.config, dict(options.set)).models[0].name
    with tempfile.TemporaryDirectory() as directory:
        serve_config_path = Path(directory, "serve.yaml")
        serve_config_path.write_text(yaml.safe_dump(serve_config))
        cluster_config_path = Path(directory, "cluster.yaml")
        cluster_config_path.write_text(json.dumps(build_cluster_config(options.replicas, f"127.0.0.1:{gcs_port}")))
        env = servers.build_local_ray_env() | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_NODE_ID,
            # In the default directory, the stale cluster address would make the next `serve run` wait for it.
            "RAY_TMPDIR": directory,
        }
        script = build_start_script(gcs_port, cluster_config_path, serve_config_path)
        with servers.run_server(["sh", "-c", script], http_port, env=env) as server:
            row = measure_scaling(server, model, options.replicas, options.seconds)
    report.write_report(options, [row])


if __name__ == "__main__":
    main()
