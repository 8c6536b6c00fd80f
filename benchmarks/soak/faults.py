"""Fault injection. Each function injects a fault, waits for recovery, and returns the number of affected requests."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from typing import Literal

import psutil

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.polling import wait_until
from benchmarks.soak.cases import SCHEMA_NONCE_PLACEHOLDER, Request
from benchmarks.soak.responses import Response
from benchmarks.soak.traffic import TrafficGenerator
from serve_app.client import Json

Fault = Callable[[Cluster, TrafficGenerator], int]

REQUEST_BUILDUP_S = 0.5  # requests are short, so a process is suspended this long to have some in flight when killed
STALL_THRESHOLD_S = 10  # far longer than any request takes without a fault


def redeploy(cluster: Cluster, traffic: TrafficGenerator) -> int:
    """Return the number of requests in flight when the last old ingress replica starts to drain."""
    old_pids = _get_replica_pids(cluster)
    old_processes = [cluster.get_process(pid) for pid in old_pids]
    old_processes += cluster.server.find_processes_by_title("RankWorker")
    idle_connection = HTTPConnection(cluster.url.removeprefix("http://"), timeout=60)
    _request_index_page(idle_connection)
    # A model's replicas are replaced only if one of its own settings changes.
    models = [model | {"load_timeout_s": model.get("load_timeout_s", 1800) + 1} for model in cluster.app_args["models"]]
    cluster.update_application(cluster.app_args | {"models": models})
    wait_until(lambda: old_pids.isdisjoint(_get_replica_pids(cluster, "Ingress")))
    num_in_flight = len(traffic.in_flight)
    wait_for_replacements(cluster, old_processes, len(old_pids))
    # This connection still belongs to the old HAProxy process, which was configured with only the old replicas.
    with closing(idle_connection), suppress(ConnectionError):  # HAProxy may have closed it after an idle timeout
        _request_index_page(idle_connection)
    return num_in_flight


def _request_index_page(connection: HTTPConnection) -> None:
    connection.request("GET", "/")
    response = connection.getresponse()
    response.read()
    if response.status != 200:
        raise RuntimeError(f"GET / on an idle keep-alive connection returned status {response.status}")


def inject_engine_fault(
    cluster: Cluster, traffic: TrafficGenerator, process_to_kill: Literal["engine", "rank"] | None
) -> int:
    """Suspend one rank, then kill `process_to_kill` or leave the rank suspended. Return the number of failovers."""
    engine, ranks = _find_newest_replica(cluster, traffic.model)
    num_replicas = len(cluster.list_replicas())
    initial_failovers = count_failovers(cluster)
    rank = traffic.rng.choice(ranks)
    rank.suspend()
    if process_to_kill:
        time.sleep(REQUEST_BUILDUP_S)
        process = engine if process_to_kill == "engine" else rank
        process.kill()
        with suppress(psutil.NoSuchProcess):
            rank.resume()
    wait_for_replacements(cluster, [engine, *ranks], num_replicas)
    return count_failovers(cluster) - initial_failovers


def count_failovers(cluster: Cluster) -> int:
    return int(cluster.get_metrics()["headrace:failovers_total"])


def freeze_engine(cluster: Cluster, traffic: TrafficGenerator) -> int:
    """Return the number of stalled requests. Serve reroutes these itself, so they do not count as failovers."""
    engine, ranks = _find_newest_replica(cluster, traffic.model)
    num_replicas = len(cluster.list_replicas())
    engine.suspend()
    time.sleep(STALL_THRESHOLD_S)
    previously_in_flight = traffic.in_flight.copy()
    time.sleep(STALL_THRESHOLD_S)
    stalled = previously_in_flight & traffic.in_flight.copy()
    wait_for_replacements(cluster, [engine, *ranks], num_replicas)
    wait_until(lambda: traffic.in_flight.copy().isdisjoint(stalled))
    return len(stalled)


def _find_newest_replica(cluster: Cluster, model: str) -> tuple[psutil.Process, list[psutil.Process]]:
    """Return the Engine process and the rank processes of the newest replica.

    Faults always hit the newest replica, so that another one survives the entire run and exposes any leak.
    """
    replica = max(cluster.list_replicas(f"Engine:{model}"), key=lambda replica: replica["start_time_s"])
    return cluster.get_process(replica["pid"]), find_rank_processes(cluster, replica)


def find_rank_processes(cluster: Cluster, replica: Json) -> list[psutil.Process]:
    group_by_pid = {actor["pid"]: actor["placement_group_id"] for actor in cluster.list_resources("actors", "ALIVE")}
    placement_group = group_by_pid.pop(replica["pid"])
    all_ranks = cluster.server.find_processes_by_title("RankWorker")
    return [rank for rank in all_ranks if group_by_pid.get(rank.pid) == placement_group]


def kill_cache(cluster: Cluster, traffic: TrafficGenerator) -> int:
    """Kill the response cache while it has pending lookups. Return the number of requests that bypassed it."""
    (cache,) = cluster.server.find_processes_by_title("ResponseCache")
    initial_bypasses = traffic.num_cache_bypasses
    cache.suspend()
    wait_until(lambda: traffic.num_cache_bypasses > initial_bypasses)
    cache.kill()
    wait_until(lambda: set(cluster.server.find_processes_by_title("ResponseCache")) - {cache})
    restart_time = time.monotonic()
    wait_until(lambda: traffic.last_cache_miss_time > restart_time)
    return traffic.num_cache_bypasses - initial_bypasses


def kill_compiler(cluster: Cluster, traffic: TrafficGenerator) -> int:
    """Kill a grammar compiler while it has pending compilations. Return the number of requests waiting for them."""
    compiler = cluster.server.find_processes_by_title("GrammarCompiler")[0]
    processes = [compiler, *compiler.children(recursive=True)]

    def has_new_schema(request: Request) -> bool:
        return bool(request.schema_nonce) and SCHEMA_NONCE_PLACEHOLDER in request.body_template

    compiler.suspend()
    waiting = wait_for_stalled_requests(traffic, has_new_schema)
    compiler.kill()
    wait_until(lambda: not any(map(is_alive, processes)) and traffic.in_flight.copy().isdisjoint(waiting))
    return len(waiting)


def wait_for_stalled_requests(traffic: TrafficGenerator, predicate: Callable[[Request], bool]) -> list[Response]:
    """Return the requests that match `predicate`, start after this call, and stay open for `REQUEST_BUILDUP_S`."""
    call_time = time.monotonic()

    def is_stalled(response: Response) -> bool:
        is_old = call_time < response.start_time < time.monotonic() - REQUEST_BUILDUP_S
        return is_old and predicate(response.request) and not response.request.disconnect_after_s

    return wait_until(lambda: list(filter(is_stalled, traffic.in_flight.copy())))


def _get_replica_pids(cluster: Cluster, deployment_prefix: str = "") -> set[int]:
    return {replica["pid"] for replica in cluster.list_replicas(deployment_prefix)}


def wait_for_replacements(cluster: Cluster, old_processes: list[psutil.Process], num_replicas: int) -> None:
    wait_until(lambda: not any(map(is_alive, old_processes)))
    old_pids = {process.pid for process in old_processes}
    wait_until(lambda: len(_get_replica_pids(cluster) - old_pids) == num_replicas)
    cluster.wait_until_deployed()


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


# The redeploy comes first, because it would replace the processes in which another fault caused a leak.
FAULTS: dict[str, Fault] = {
    "redeploy": redeploy,
    "killed cache": kill_cache,
    "killed compiler": kill_compiler,
    "killed rank": partial(inject_engine_fault, process_to_kill="rank"),
    "frozen rank": partial(inject_engine_fault, process_to_kill=None),
    "killed Engine": partial(inject_engine_fault, process_to_kill="engine"),
    "frozen Engine": freeze_engine,
}
