"""One tensor-parallel rank, independent of Ray. Rank 0 runs the step loop, and the other ranks follow it.

The Engine imports this module before it can start a rank, so torch is reached only through import strings, and other
slow imports are deferred.
"""

import gc
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import zmq

from actors.common.ipc import SocketEndpoint, bind_router_socket
from actors.protocol.runner import ModelRunner, RankRunner, RunnerCapacity
from actors.settings import ModelSettings
from actors.worker.broadcast import BroadcastingRunner, run_follower_loop

LOOPBACK_HOST = "127.0.0.1"

# Runs on rank 0, with its runner, the tokenizer's directory, and the errors after which another step can run.
StepLoopFunction = Callable[[ModelRunner, Path, tuple[type[Exception], ...]], None]


@dataclass(frozen=True)
class RunnerSpec:
    """Selects the `RankRunner` that each rank creates."""

    factory: str  # the import string of a callable that takes (settings, rank, num_threads)
    loads_model: bool = True  # False for a fake runner, which needs no torch, GPU, process group or weights


DEFAULT_RUNNER = RunnerSpec("actors.worker.runner_factory:create_runner")


@dataclass
class WorkerPlacement:
    node_id: str
    gpu_ids: list[str]
    endpoint: SocketEndpoint  # on which this rank receives batches from rank 0
    store_address: tuple[str, int]  # of the process group's store, if this is rank 0 and the ranks span nodes
    loopback_store_address: tuple[str, int]  # the same, if all ranks are on one node


class Worker:
    def __init__(self, settings: ModelSettings, rank: int, host: str) -> None:
        """`host` is the address at which the other nodes reach this one."""
        self._settings = settings
        self._rank = rank
        self._host = host
        self._batch_socket, self._endpoint = bind_router_socket(zmq.Context.instance(), host)
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._store_listener = socket.create_server((host, 0), family=address_family)
        self._loopback_store_listener = socket.create_server((LOOPBACK_HOST, 0))
        self._recoverable_errors: tuple[type[Exception], ...] = (MemoryError,)

    def get_placement(self, node_id: str, gpu_ids: list[str]) -> WorkerPlacement:
        return WorkerPlacement(
            node_id=node_id,
            gpu_ids=gpu_ids,
            endpoint=self._endpoint,
            store_address=self._store_listener.getsockname()[:2],
            loopback_store_address=self._loopback_store_listener.getsockname(),
        )

    def init_distributed(self, placements: list[WorkerPlacement]) -> None:
        """Select this rank's GPU, and join the process group of `placements`, which has one entry per rank."""
        local_placement = placements[self._rank]
        node_placements = [placement for placement in placements if placement.node_id == local_placement.node_id]
        # NCCL uses peer-to-peer transports only between visible GPUs. This must precede CUDA's initialization.
        node_gpu_ids = sorted({gpu_id for placement in node_placements for gpu_id in placement.gpu_ids})
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpu_ids)
        distributed = import_module("actors.worker.distributed")
        self._recoverable_errors = distributed.OUT_OF_MEMORY_ERRORS
        if local_placement.gpu_ids:
            distributed.set_cuda_device(node_gpu_ids.index(local_placement.gpu_ids[0]))
        if len(placements) == 1:
            return
        if len(node_placements) == len(placements):
            host = LOOPBACK_HOST
            store_address = placements[0].loopback_store_address
            listener = self._loopback_store_listener
        else:
            host = self._host
            store_address = placements[0].store_address
            listener = self._store_listener
        distributed.init_process_group(
            self._settings, self._rank, host, store_address, listener if self._rank == 0 else None
        )

    def download_weights(self) -> None:
        from actors.checkpoint import get_drafter_directory, get_model_directory

        get_model_directory(self._settings, weights=True)
        if self._settings.draft_model:
            get_drafter_directory(self._settings, weights=True)

    def load_model(self, runner_spec: RunnerSpec, num_threads: int) -> tuple[RunnerCapacity, str]:
        """Create the runner, and return its capacity and the model's fingerprint."""
        from actors.checkpoint import compute_fingerprint, get_model_directory, get_tokenizer_directory

        settings = self._settings
        self._store_listener.close()
        self._loopback_store_listener.close()
        self._runner: RankRunner = resolve_name(runner_spec.factory)(settings, self._rank, num_threads)
        self._tokenizer_directory = get_tokenizer_directory(settings)
        gc.freeze()  # otherwise each full collection traverses all of torch's objects, which stalls decoding
        return self._runner.capacity, compute_fingerprint(settings, get_model_directory(settings, weights=False))

    def run(self, placements: list[WorkerPlacement], run_step_loop: StepLoopFunction) -> None:
        """Run steps until an exception ends the loop."""
        if self._rank > 0:
            run_follower_loop(self._runner, self._batch_socket)
        elif len(placements) == 1:
            run_step_loop(self._runner, self._tokenizer_directory, self._recoverable_errors)
        else:
            runner = BroadcastingRunner(self._runner, [placement.endpoint for placement in placements[1:]])
            # No error is recoverable: a failed step would leave the other ranks inside a collective.
            run_step_loop(runner, self._tokenizer_directory, ())
