"""Deploys applications on a server from `run_headrace`, and reads its status and metrics."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.polling import wait_until
from benchmarks.harness.servers import Server
from serve_app.client import Json

APPLICATIONS_PATH = "/api/serve/applications/"
_LOAD_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


class Cluster:
    def __init__(self, server: Server, config: Json) -> None:
        """`config` is the Serve config that `server` was started with."""
        self.server = server
        self.url = server.url
        self.application: Json = config["applications"][0]
        self._http_client = httpx.Client(trust_env=False, timeout=60, headers={"connection": "close"})
        self._dashboard_url = re.findall(r"dashboard at \S*?(http://[\d.:]+)", server.read_log())[0]

    @property
    def app_args(self) -> Json:
        return self.application["args"]

    @property
    def api_keys(self) -> list[str]:
        """The application's API keys, or a placeholder if it has none."""
        return self.app_args.get("api_keys") or ["none"]

    def update_application(self, app_args: Json, **application_fields: Any) -> None:
        """Start a rolling update."""
        self.application = self.application | application_fields | {"args": app_args}
        self.request_dashboard(APPLICATIONS_PATH, "PUT", json={"applications": [self.application]})

    def wait_until_deployed(self) -> None:
        wait_until(lambda: self.get_status().get("status") == "RUNNING" and self.get_health().is_success)

    def get_status(self) -> Json:
        """Return Serve's details of the application, or {} if it is not deployed."""
        applications = self.request_dashboard(APPLICATIONS_PATH).json()["applications"]
        return applications.get(self.application["name"], {})

    def list_replicas(self, deployment_prefix: str = "", state: str | None = "RUNNING") -> list[Json]:
        """Return the replicas of the deployments named `deployment_prefix`*. A `state` of None matches any.

        The default is the ingress and the engines: the storage reports no metrics, and it survives a redeploy.
        """
        return [
            replica
            for name, deployment in self.get_status().get("deployments", {}).items()
            if name.startswith(deployment_prefix or ("Ingress", "Engine"))
            for replica in deployment["replicas"]
            if state in (None, replica["state"])
        ]

    def get_process(self, pid: int) -> psutil.Process:
        """Raise `ValueError` if `pid` is not one of this server's processes."""
        for process in self.server.list_processes():
            if process.pid == pid:
                return process
        raise ValueError(f"pid={pid} is not a process of the server at {self.url}")

    def list_resources(self, resource_type: str, state: str) -> list[Json]:
        """Query Ray's state API. `resource_type` is `actors` or `placement_groups`."""
        query = {"detail": 1, "filter_keys": "state", "filter_predicates": "=", "filter_values": state}
        return self.request_dashboard(f"/api/v0/{resource_type}", params=query).json()["data"]["result"]["result"]

    def get_health(self) -> httpx.Response:
        return self._http_client.get(f"{self.url}/health")

    def get_metrics(self) -> Counter[str]:
        """Return each metric summed over the running replicas.

        This waits until every running replica has reported, so that a missing report is never read as zero.
        """
        return sum(wait_until(self._scrape_replica_metrics), Counter())

    def _scrape_replica_metrics(self) -> list[Counter[str]] | None:
        response = self._http_client.get(f"{self.url}/metrics", headers={"x-api-key": self.api_keys[0]})
        metrics_by_replica: dict[str, Counter[str]] = defaultdict(Counter)
        for family in text_string_to_metric_families(response.text if response.is_success else ""):
            for sample in family.samples:
                metrics_by_replica[sample.labels["replica"]].update({sample.name: sample.value})
        running_ids = {replica["replica_id"] for replica in self.list_replicas()}
        if not running_ids <= metrics_by_replica.keys():
            return None
        return [metrics_by_replica[replica_id] for replica_id in running_ids]

    def is_idle(self) -> bool:
        """Return whether no sequence is running or waiting and every KV block is free."""
        metrics = self.get_metrics()
        return not any(metrics[gauge] for gauge in _LOAD_GAUGES)

    def request_dashboard(self, path: str, method: str = "GET", **request_options: Any) -> httpx.Response:
        token = os.environ.get("RAY_AUTH_TOKEN") or (Path.home() / ".ray/auth_token").read_text().strip()
        headers = {"authorization": f"Bearer {token}"}
        response = self._http_client.request(method, self._dashboard_url + path, headers=headers, **request_options)
        return response.raise_for_status()
