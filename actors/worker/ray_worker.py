"""The Ray actor that wraps a `Worker`. Its class and method names appear in process titles."""

import psutil
import ray

from actors.common.logging import configure_logging
from actors.process import set_gc_threshold
from actors.protocol.runner import RunnerCapacity
from actors.settings import ModelSettings
from actors.worker.worker import RunnerSpec, StepLoopFunction, Worker, WorkerPlacement


class RankWorker:
    def __init__(self, settings: ModelSettings, rank: int) -> None:
        configure_logging()
        set_gc_threshold()
        self._settings = settings
        self._node_id = ray.get_runtime_context().get_node_id()
        self._worker = Worker(settings, rank, ray.util.get_node_ip_address())

    def get_placement(self) -> WorkerPlacement:
        return self._worker.get_placement(self._node_id, [str(gpu_id) for gpu_id in ray.get_gpu_ids()])

    def init_distributed(self, placements: list[WorkerPlacement]) -> None:
        self._worker.init_distributed(placements)

    def download_weights(self) -> None:
        self._worker.download_weights()

    def load_model(self, runner_spec: RunnerSpec, num_cpu_ranks: int) -> tuple[RunnerCapacity, str]:
        """Unless `cpus_per_rank` is set, the node's cores are divided among `num_cpu_ranks` ranks."""
        num_threads = self._settings.cpus_per_rank or max(1, _count_cores(self._node_id) // num_cpu_ranks)
        return self._worker.load_model(runner_spec, num_threads)

    def run(self, placements: list[WorkerPlacement], run_step_loop: StepLoopFunction) -> None:
        self._worker.run(placements, run_step_loop)


def _count_cores(node_id: str) -> int:
    """Return the usable physical cores. Ray's CPU count respects a container's limit, but includes hyperthreads."""
    num_cpus = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == node_id)
    return min(int(num_cpus), psutil.cpu_count(logical=False) or 1)
