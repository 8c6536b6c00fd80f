"""The program of one rank of a local engine. Its argument is the descriptor of a connection to `RankProcesses`."""

import math
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from actors.common.logging import configure_logging
from actors.engine.entrypoint import run_step_loop
from actors.errors import ModelLoadError
from actors.process import set_gc_threshold
from actors.settings import ModelSettings
from actors.worker.worker import DEFAULT_RUNNER, LOOPBACK_HOST, Worker

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def run_rank(connection: Connection) -> None:
    num_gpus = import_module("actors.worker.load_plan").count_devices()["GPU"]  # `serve_app` must not import torch
    rank, settings, engine_endpoint = connection.recv()
    if settings.device == "auto":
        settings = settings.model_copy(update={"device": "cuda" if num_gpus else "cpu"})
    worker = Worker(settings, rank, LOOPBACK_HOST)
    gpu_ids = [_select_gpu(settings, rank, num_gpus)] if settings.device == "cuda" else []
    connection.send(worker.get_placement("local", gpu_ids))
    placements = connection.recv()
    threading.Thread(target=_exit_on_disconnect, args=(connection,), daemon=True).start()
    worker.init_distributed(placements)
    worker.download_weights()
    num_threads = settings.cpus_per_rank or max(1, _count_cores() // settings.tensor_parallel_size)
    connection.send(worker.load_model(DEFAULT_RUNNER, num_threads))
    worker.run(placements, partial(run_step_loop, settings, engine_endpoint))


def _select_gpu(settings: ModelSettings, rank: int, num_gpus: int) -> str:
    """Return the rank's entry of CUDA_VISIBLE_DEVICES."""
    ranks_per_gpu = int(1 / settings.gpus_per_rank + 1e-6)
    num_required_gpus = math.ceil(settings.tensor_parallel_size / ranks_per_gpu)
    if num_required_gpus > num_gpus:
        raise ModelLoadError(f"the model's ranks need {num_required_gpus} GPU(s), but this machine has {num_gpus}")
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(num_gpus)))
    return visible_ids.split(",")[rank // ranks_per_gpu].strip()


def _count_cores() -> int:
    """Return the physical cores that the process's affinity mask and its container's quota allow."""
    num_cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    with suppress(OSError, ValueError):  # there is no such cgroup, or its quota is "max"
        quota_us, period_us = map(int, _CPU_QUOTA_PATH.read_text().split())
        return min(num_cores, quota_us // period_us)
    return num_cores


def _exit_on_disconnect(connection: Connection) -> None:
    connection.poll(timeout=None)  # the parent sends nothing more, so this returns when it exits
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, but is meant for the parent
    configure_logging()
    set_gc_threshold()
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, BrokenPipeError):  # the parent has exited
        try:
            run_rank(connection)
        except ModelLoadError as error:
            connection.send(error)


if __name__ == "__main__":
    main()
