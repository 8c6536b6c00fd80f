"""Runs a model's ranks as child processes.

The caller's process then keeps its GIL, its torch settings and its GPU memory, and needs no `__main__` guard.
"""

import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from actors.common.ipc import SocketEndpoint
from actors.errors import ModelLoadError
from actors.protocol.request import ModelInfo
from actors.settings import ModelSettings

_RANK_MODULE = "serve_app.offline.rank_main"


class RankProcesses:
    """The ranks exit when this process does, however it ends."""

    def __init__(self, num_ranks: int) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        for _ in range(num_ranks):
            connection, child_connection = Pipe()
            with child_connection:
                descriptor = child_connection.fileno()
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", _RANK_MODULE, str(descriptor)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[descriptor],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
            self._processes.append(process)
            self._connections.append(connection)

    def load_model(self, settings: ModelSettings, engine_endpoint: SocketEndpoint) -> ModelInfo:
        """Wait until every rank has loaded its shard, or raise `ModelLoadError`."""
        for rank, connection in enumerate(self._connections):
            connection.send((rank, settings, engine_endpoint))
        placements = self._receive_replies()
        for connection in self._connections:
            connection.send(placements)
        capacity, fingerprint = self._receive_replies()[0]
        kv_cache_tokens = capacity.num_blocks * capacity.block_size
        return ModelInfo(capacity.max_model_len, capacity.vocab_size, fingerprint, kv_cache_tokens)

    def describe_exit(self) -> str | None:
        """Return None if all ranks are running."""
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                return f"rank {rank} has exited with code {process.returncode}"
        return None

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def _receive_replies(self) -> list[Any]:
        """Raise the first error at once, because the other ranks may be waiting for its rank in a collective."""
        replies: dict[Connection, Any] = {}
        while pending := [connection for connection in self._connections if connection not in replies]:
            connection: Any = wait(pending)[0]
            try:
                replies[connection] = connection.recv()
            except (EOFError, ConnectionError):
                self._processes[self._connections.index(connection)].wait()
                raise ModelLoadError(f"{self.describe_exit()} while loading the model") from None
            if isinstance(replies[connection], ModelLoadError):
                raise replies[connection]
        return [replies[connection] for connection in self._connections]
