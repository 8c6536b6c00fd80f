"""The phases of the soak test: record a baseline, repeat its requests under faults, and check for resource leaks."""

import random
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile

import psutil
from tqdm import tqdm

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.polling import wait_until
from benchmarks.soak.cases import Request, iter_requests
from benchmarks.soak.faults import Fault
from benchmarks.soak.responses import Verdict
from benchmarks.soak.traffic import NO_FAULT, TrafficGenerator
from serve_app.bench.report import Row

PROCESS_ROLES = ("Ingress", "Engine", "RankWorker", "ResponseCache", "StoredResponses", "GrammarCompiler")
COUNT_COLUMNS = ("requests", "cache hits", *(verdict.value for verdict in Verdict))
# Growth beyond the sum of both tolerances is a leak.
RELATIVE_LEAK_TOLERANCE = 0.1
ABSOLUTE_LEAK_TOLERANCES = {"processes": 0, "MB": 10, "files": 10}
CLEANUP_TIMEOUT_S = 75  # a rank keeps its socket to an ingress replica open for 60 s
# Faults are evenly spaced. The fault-free intervals at the end expose a slow leak or an incomplete recovery.
NUM_FINAL_INTERVALS = 3
# A redeploy replaces the storage too if it is the first after `headrace serve`, because `runtime_env` then changes.
STORAGE_RESET_FAULTS = ("redeploy", "killed storage")
FLOOD_FAULT = "flood"
SHUTDOWN_FAULT = "SIGTERM"
# Failover or a retry must hide every other fault from the clients.
FAULTS_WITH_SERVER_ERRORS = ("killed storage", SHUTDOWN_FAULT)
LATENCY_COLUMN = "max latency s"

ResourceUsage = dict[str, Counter[str]]  # by process role, then by unit of ABSOLUTE_LEAK_TOLERANCES


class SoakRun:
    """One soak test of an application that has at least two Engine replicas.

    The constructor records the baseline of every case. It then sends `num_warmup_requests` mixed requests, so that
    the heaps reach their working size before `initial_usage` is measured.
    """

    def __init__(
        self,
        cluster: Cluster,
        model: str,
        cases: list[Request],
        api_keys: list[str],
        num_streams: int,
        num_warmup_requests: int = 0,
        seed: int = 0,
    ) -> None:
        self.traffic = TrafficGenerator(cluster.url, model, cases, num_streams, seed)
        self.failures: list[str] = []
        self.final_usage: ResourceUsage = {}
        self.final_metrics: Counter[str] = Counter()  # of the surviving replicas
        self._cluster = cluster
        self._faults: Sequence[str] = ()
        self._window_stats: dict[str, Row] = {}
        self._requests = iter_requests(cases, api_keys, random.Random(seed))

        baseline_requests = [replace(case, api_key=api_keys[0]) for case in cases]
        self.traffic.record_baseline(tqdm(baseline_requests, "baseline", leave=False, disable=None))
        self.traffic.num_sent = 0
        warmup_requests = islice(self._requests, num_warmup_requests)
        self.traffic.verify_against_baseline(
            tqdm(warmup_requests, "warming up", num_warmup_requests, leave=False, disable=None)
        )
        wait_until(cluster.is_idle)
        self.initial_usage = self._measure_resource_usage()

    def run_with_faults(self, num_requests: int, timeout_s: float, faults: Mapping[str, Fault]) -> None:
        """Inject `faults` under load, and add what went wrong to `failures`.

        The load ends when `num_requests` are sent and the last fault is over, or after `timeout_s`.
        """
        self._faults = list(faults)
        start_time = time.monotonic()
        deadline = start_time + timeout_s
        is_injection_done = False

        def should_continue(_: Request) -> bool:
            if time.monotonic() >= deadline:
                return False
            return not is_injection_done or self.traffic.num_sent < num_requests

        requests = takewhile(should_continue, self._requests)
        progress = tqdm(requests, "soak", num_requests, initial=self.traffic.num_sent, mininterval=1, disable=None)
        with ThreadPoolExecutor(1) as executor:
            load_future = executor.submit(self.traffic.verify_against_baseline, progress)
            try:
                requests_per_interval = num_requests / (len(faults) + NUM_FINAL_INTERVALS)
                for interval_count, fault in enumerate(faults, start=1):
                    self._wait_until_sent(interval_count * requests_per_interval, load_future, timeout_s + 1)
                    if load_future.done() or not self._inject_fault(fault, faults[fault]):
                        break
                is_injection_done = True
                load_future.result()
            finally:
                deadline = 0  # stops the load if this thread raised an exception
                self._window_stats["all"] = {"seconds": time.monotonic() - start_time}
        self._check_for_leaks()

    def run_shutdown(self, terminate_server: Fault) -> None:
        """Resume the load, and call `terminate_server`. No other phase can follow."""
        self._faults = [*self._faults, SHUTDOWN_FAULT]
        with ThreadPoolExecutor(1) as executor:
            load_future = executor.submit(self.traffic.verify_against_baseline, self._requests)
            try:
                self._inject_fault(SHUTDOWN_FAULT, terminate_server)
            finally:
                self.traffic.is_stopped = True
            load_future.result()

    def build_rows(self) -> list[Row]:
        """Return one row per fault, then one for the fault-free periods, then the total."""
        counts_by_window = dict(self.traffic.counts_by_fault)
        counts_by_window["all"] = sum(counts_by_window.values(), Counter())
        latency_by_window = dict(self.traffic.max_latency_by_fault)
        latency_by_window["all"] = max(latency_by_window.values(), default=0)
        rows = []
        for window in (*self._faults, NO_FAULT, "all"):
            counts = counts_by_window.get(window, Counter())
            row = {
                "window": window,
                LATENCY_COLUMN: latency_by_window.get(window),
                **self._window_stats.get(window, {}),
            }
            rows.append(row | {column: counts[column] for column in COUNT_COLUMNS})
        return rows

    def _wait_until_sent(self, num_requests: float, load_future: Future, timeout_s: float) -> None:
        wait_until(lambda: load_future.done() or self.traffic.num_sent >= num_requests, timeout_s)

    def _inject_fault(self, fault: str, inject: Fault) -> bool:
        """Return whether the server recovered."""
        self.traffic.active_fault = fault
        start_time = time.monotonic()
        try:
            num_affected = inject(self._cluster, self.traffic)
        except (TimeoutError, RuntimeError) as error:
            self.failures.append(f"{fault}: {error}")
            return False
        self.traffic.active_fault = NO_FAULT
        duration_s = time.monotonic() - start_time
        self._window_stats[fault] = {"seconds": duration_s, "struck": num_affected}
        tqdm.write(f"{fault}: affected {num_affected} requests, recovered in {duration_s:.0f} s", sys.stderr)
        return True

    def _check_for_leaks(self) -> None:
        def is_leak_free() -> bool:
            self.final_usage = self._measure_resource_usage()
            return not find_resource_leaks(self.initial_usage, self.final_usage)

        try:
            wait_until(self._cluster.is_idle, CLEANUP_TIMEOUT_S)
            self.final_metrics = self._cluster.get_metrics()
        except TimeoutError:
            self.failures.append(f"sequences or KV blocks are still allocated {CLEANUP_TIMEOUT_S} s after the load")
        with suppress(TimeoutError):
            wait_until(is_leak_free, CLEANUP_TIMEOUT_S)
        self.failures += find_resource_leaks(self.initial_usage, self.final_usage)

    def _measure_resource_usage(self) -> ResourceUsage:
        server = self._cluster.server
        processes_by_role = {role: server.find_processes_by_title(role) for role in PROCESS_ROLES}
        compilers = processes_by_role["GrammarCompiler"]
        compilers += [child for compiler in compilers for child in compiler.children(recursive=True)]
        # Idle workers are excluded, because Ray starts and stops them at arbitrary times.
        ray_processes = set(server.list_processes()).difference(
            server.find_processes_by_title("IDLE"), *processes_by_role.values()
        )
        processes_by_role["Ray"] = list(ray_processes)
        return {role: _sum_resource_usage(processes) for role, processes in processes_by_role.items()}


def _sum_resource_usage(processes: list[psutil.Process]) -> Counter[str]:
    usage: Counter[str] = Counter()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            rss_mb = process.memory_info().rss // 10**6
            if rss_mb:  # a zombie has none
                usage.update(processes=1, MB=rss_mb, files=process.num_fds())
    return usage


def find_failures(
    rows: list[Row], num_requests: int, faults_with_server_errors: Sequence[str] = FAULTS_WITH_SERVER_ERRORS
) -> list[str]:
    """Return the errors in the rows of `SoakRun.build_rows`, and the reasons why the run is inconclusive."""
    *fault_rows, no_fault_row, total_row = rows
    failures = [
        f"{total_row[verdict]} responses were {verdict}"
        for verdict in (Verdict.INCORRECT, Verdict.TRUNCATED, Verdict.TIMED_OUT)
        if total_row[verdict]
    ]
    failures += [f"{row['window']}: no request was affected" for row in fault_rows if not row.get("struck")]
    for row in (*fault_rows, no_fault_row):
        if row[Verdict.NOT_FOUND] and row["window"] not in STORAGE_RESET_FAULTS:
            failures.append(f"{row['window']}: {row[Verdict.NOT_FOUND]} stored responses were not found")
        if row[Verdict.SERVER_ERROR] and row["window"] not in faults_with_server_errors:
            failures.append(f"{row['window']}: {row[Verdict.SERVER_ERROR]} requests got a server error")
    if total_row["requests"] < num_requests:
        failures.append(f"timed out after {total_row['requests']} of {num_requests} requests")
    if total_row["cache hits"] > total_row["requests"] / 2:
        failures.append(f"{total_row['cache hits']} of {total_row['requests']} requests hit the response cache")
    return failures


def find_resource_leaks(initial_usage: ResourceUsage, final_usage: ResourceUsage) -> list[str]:
    leaks = []
    for role in initial_usage:
        for unit, absolute_tolerance in ABSOLUTE_LEAK_TOLERANCES.items():
            initial = initial_usage[role][unit]
            final = final_usage[role][unit]
            if final > initial * (1 + RELATIVE_LEAK_TOLERANCE) + absolute_tolerance:
                leaks.append(f"{role} grew from {initial} to {final} {unit}")
    return leaks
