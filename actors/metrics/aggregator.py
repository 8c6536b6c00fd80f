"""Aggregates every replica's metrics in one actor, so that any ingress replica can export the whole application's."""

import asyncio
import time
from typing import Any, NamedTuple

import ray
from prometheus_client import CollectorRegistry, Metric, generate_latest
from ray.actor import ActorHandle
from ray.exceptions import RayError

from actors.common.placement import HEAD_NODE_ACTOR_OPTIONS

PUSH_INTERVAL_S = 1
REPLICA_TTL_S = 10  # a replica's metrics are dropped this long after its last push
RENDER_TIMEOUT_S = 10


class _MetricsSnapshot(NamedTuple):
    push_time: float
    families: list[Metric]


class MetricsAggregator:
    """The Ray actor. It is also a Prometheus collector, which adds a `replica` label to every sample."""

    def __init__(self) -> None:
        self._snapshots: dict[str, _MetricsSnapshot] = {}  # by replica id

    def push_metrics(self, replica_id: str, families: list[Metric]) -> None:
        now = time.monotonic()
        self._snapshots = {
            key: snapshot for key, snapshot in self._snapshots.items() if now - snapshot.push_time < REPLICA_TTL_S
        }
        self._snapshots[replica_id] = _MetricsSnapshot(now, families)

    def collect(self) -> list[Metric]:
        merged_families: dict[str, Metric] = {}
        for replica_id, snapshot in self._snapshots.items():
            for family in snapshot.families:
                if family.name not in merged_families:
                    merged_families[family.name] = Metric(family.name, family.documentation, family.type)
                merged_families[family.name].samples += [
                    sample._replace(labels=sample.labels | {"replica": replica_id}) for sample in family.samples
                ]
        return list(merged_families.values())

    def render_metrics(self) -> bytes:
        return generate_latest(self)


class MetricsReporter:
    """Pushes one replica's metrics to the aggregator.

    The aggregator exits with the replica that created it. Each push has cumulative totals, so a restart loses nothing.
    """

    def __init__(self, app_name: str, replica_id: str) -> None:
        self._aggregator_name = f"{app_name}-metrics"
        self._replica_id = replica_id
        self._registries: list[CollectorRegistry] = []
        self._aggregator: ActorHandle | None = None

    def create_registry(self) -> CollectorRegistry:
        registry = CollectorRegistry()
        self._registries.append(registry)
        return registry

    async def run_push_loop(self) -> None:
        while True:
            await asyncio.sleep(PUSH_INTERVAL_S)
            await self._push_metrics()

    async def render_metrics(self) -> bytes | None:
        """Return all replicas' metrics in Prometheus's text format, or None if the aggregator is unavailable."""
        try:
            async with asyncio.timeout(RENDER_TIMEOUT_S):
                aggregator = await self._push_metrics()
                return await aggregator.render_metrics.remote() if aggregator else None
        except (RayError, TimeoutError):
            return None

    async def _push_metrics(self) -> ActorHandle | None:
        """Return the aggregator, or None if the push failed."""
        try:
            aggregator = self._aggregator or await asyncio.to_thread(self._get_or_create_aggregator)
            self._aggregator = aggregator
            families = [family for registry in self._registries for family in registry.collect()]
            await aggregator.push_metrics.remote(self._replica_id, families)
        except (RayError, ValueError):
            self._aggregator = None
        return self._aggregator

    def _get_or_create_aggregator(self) -> ActorHandle:
        actor_class: Any = ray.remote(**HEAD_NODE_ACTOR_OPTIONS)(MetricsAggregator)
        options = {"name": self._aggregator_name, "get_if_exists": True, "scheduling_strategy": "DEFAULT"}
        return actor_class.options(**options).remote()
