"""The Serve request router of the Engine deployments, which applies `PrefixAffinity`."""

import asyncio
import time
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from actors.common.ray_compat import probe_queue_lengths
from serve_app.dispatch.prefix_affinity import PrefixAffinity

PROBE_INTERVAL_S = 1


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._affinity = PrefixAffinity()
        self._next_probe_time = 0.0
        self._probe_task: asyncio.Task[None] | None = None
        self._unresponsive_replica_ids: set[str] = set()  # as of the last probe

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return groups of replicas by preference. Serve uses the least loaded one of the first group with capacity."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # otherwise Serve busy-loops while all replicas are full
        if len(candidate_replicas) == 1 or not pending_request.args:
            return [candidate_replicas]
        attempt = pending_request.args[0]
        self._maybe_start_probe(candidate_replicas)
        excluded_ids = self._unresponsive_replica_ids.union(attempt.excluded_replica_ids)
        replicas = {
            replica.replica_id.unique_id: replica
            for replica in candidate_replicas
            if replica.replica_id.unique_id not in excluded_ids
        }
        if not replicas:
            return [candidate_replicas]
        loads = {
            replica_id: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for replica_id, replica in replicas.items()
        }
        selected_id = self._affinity.select_replica(attempt.request, loads)
        return [[replicas[selected_id]], list(replicas.values())]

    def _maybe_start_probe(self, replicas: list[RunningReplica]) -> None:
        """Refresh the cached queue lengths, at most once per `PROBE_INTERVAL_S`.

        Serve updates a replica's queue length only when it routes a request there, so a replica that once appeared
        overloaded would never be selected again.
        """
        now = time.monotonic()
        if now >= self._next_probe_time:
            self._next_probe_time = now + PROBE_INTERVAL_S
            self._probe_task = asyncio.create_task(self._probe_replicas(replicas))

    async def _probe_replicas(self, replicas: list[RunningReplica]) -> None:
        """Record unresponsive replicas. They have no cached queue length, so they would otherwise appear idle."""
        queue_lengths = await probe_queue_lengths(self, replicas)
        self._unresponsive_replica_ids = {
            replica.replica_id.unique_id for replica, queue_length in queue_lengths if queue_length is None
        }
