"""`PrefixRouter` on Serve's real base class, with fake replicas."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID

from actors.common.ipc import SocketEndpoint
from actors.protocol.engine import RequestAttempt
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from serve_app.dispatch.router import PrefixRouter

DEPLOYMENT_ID = DeploymentID("Engine", "app")


@dataclass
class FakeReplica:
    name: str
    cached_load: int
    actual_load: int
    response_delay_s: float = 0

    @property
    def replica_id(self):
        return ReplicaID(self.name, DEPLOYMENT_ID)

    async def get_queue_len(self, **_):
        return await asyncio.sleep(self.response_delay_s, self.actual_load)


async def route_before_and_after_probe(replicas):
    """Return the names of the replicas that the router prefers before and after it has probed their loads."""
    router = PrefixRouter(DEPLOYMENT_ID, DeploymentHandleSource.REPLICA, use_replica_queue_len_cache=True)
    router.initialize_state()
    for replica in replicas:
        router.on_new_queue_len_info(replica.replica_id, replica.cached_load)
    attempt = RequestAttempt(
        1, EngineRequest("request", [SequenceRequest([1], SamplingParams())]), SocketEndpoint("", b""), ""
    )
    selected_names = []
    for _ in range(2):
        pending_request = SimpleNamespace(args=[attempt], routing_context=SimpleNamespace())
        (preferred_replica,), _fallback_replicas = await router.choose_replicas(replicas, pending_request)
        selected_names.append(preferred_replica.name)
        await router._probe_task
    return selected_names


def test_router_detects_busy_replica_becoming_idle():
    replicas = [
        FakeReplica("was busy", cached_load=50, actual_load=0),
        FakeReplica("other", cached_load=3, actual_load=3),
    ]
    assert asyncio.run(route_before_and_after_probe(replicas)) == ["other", "was busy"]


def test_router_skips_unresponsive_replica():
    replicas = [
        FakeReplica("unresponsive", cached_load=0, actual_load=0, response_delay_s=60),
        FakeReplica("other", cached_load=30, actual_load=30),
    ]
    assert asyncio.run(route_before_and_after_probe(replicas)) == ["unresponsive", "other"]
