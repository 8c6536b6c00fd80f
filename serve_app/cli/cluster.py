"""Starts a local Ray cluster, deploys a config on it as `serve run` does, and waits until the server is ready."""

import io
import json
import logging
import os
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from typing import Any, NoReturn
from urllib.error import HTTPError

import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from actors.common import ray_compat
from actors.common.logging import is_log_record, logger
from actors.errors import ModelLoadError
from actors.load_errors import list_load_errors
from serve_app.cli.config import ServerConfig
from serve_app.cli.processes import set_stop_handler, wait_for_child_exit
from serve_app.cli.shutdown import drain_server
from serve_app.cli.summary import format_summary
from serve_app.cli.validation import check_resources, validate_serve_config
from serve_app.client import ServerClient
from serve_app.engine_client import ModelState

POLL_INTERVAL_S = 0.1


class _LogFilterStream(io.TextIOBase):
    """Passes only Headrace's log records to stderr, as Serve's start-up output cannot be disabled.

    Ray forwards the output of all its processes to this stream, one line per `write` call.
    """

    def write(self, text: str) -> int:
        if is_log_record(text):
            print(text, file=sys.__stderr__)
        return len(text)


def run_cluster(config: ServerConfig) -> NoReturn:
    """Serve `config` until this process is killed. Raise `ModelLoadError` if start-up fails or Ray exits."""
    with redirect_stderr(sys.stderr if config.verbose else _LogFilterStream()):
        session_directory = _start_cluster(config)
    process_name = wait_for_child_exit("raylet", "gcs_server", "haproxy")
    if process_name == "haproxy":  # Serve's own HAProxy is no child of this process
        raise ModelLoadError("the TLS proxy exited unexpectedly")
    raise ModelLoadError(f"Ray's {process_name} process exited unexpectedly; its logs are in {session_directory}")


def _start_cluster(config: ServerConfig) -> str:
    """Start Ray and the application, and print the summary. Return Ray's session directory."""
    start_time = time.monotonic()
    schema = validate_serve_config(config)
    (application,) = schema.applications
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    if schema.controller_options:
        _export_ray_env_vars(schema.controller_options.runtime_env)
    _export_ray_env_vars(application.runtime_env)

    # HAProxy connects to replicas at the node's IP address, and they listen on `host`, so the two must match.
    schema.http_options.host = socket.gethostbyname(config.address.host)
    node_ip_address = "127.0.0.1" if schema.http_options.host == "0.0.0.0" else schema.http_options.host
    context = ray_compat.init_local_ray(
        node_ip_address, namespace="serve", include_dashboard=config.dashboard, logging_level=logging.WARNING
    )
    check_resources(config.settings, ray.cluster_resources())
    if config.dashboard:
        logger.info("Started Ray's dashboard at http://%s", context.dashboard_url)  # the benchmark harness parses this
    _deploy_application(schema)

    url = f"http://{node_ip_address}:{config.address.port}{application.route_prefix}".rstrip("/")
    while not (_is_deployed(application.name) and _is_healthy(url)):
        time.sleep(POLL_INTERVAL_S)
    set_stop_handler(partial(drain_server, config, application.name))
    summary = format_summary(config, url, application.name)
    elapsed_s = time.monotonic() - start_time
    print(f"\nHeadrace is ready, after {elapsed_s:.0f} s. Ctrl-C stops it.\n\n{summary}", flush=True)
    return context["session_dir"]


def _deploy_application(schema: ServeDeploySchema) -> None:
    """Start Serve, and deploy `schema` as soon as the controller runs, while `serve.start` waits for the proxies."""
    logger.info("Starting Serve")
    serve_start = ThreadPoolExecutor().submit(
        serve.start,
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config=schema.logging_config,
        tracing_config=schema.tracing_config,
        controller_options=schema.controller_options,
    )
    logger.info("Starting the replicas")
    while not ray_compat.is_serve_controller_running():
        if serve_start.done():
            serve_start.result()  # raises if Serve failed to start
        time.sleep(POLL_INTERVAL_S)
    ray_compat.deploy_serve_config(schema)
    serve_start.result()


def _export_ray_env_vars(runtime_env: dict[str, Any] | None) -> None:
    """Move Ray's variables from `runtime_env` to `os.environ`, as a worker with a runtime_env imports Ray twice."""
    if not runtime_env:
        return
    env_vars = runtime_env.pop("env_vars", None) or {}
    for name in list(env_vars):
        if re.match("_*RAY_", name):
            os.environ[name] = env_vars.pop(name)
    if env_vars:
        runtime_env["env_vars"] = env_vars


def _is_deployed(app_name: str) -> bool:
    """Return whether the application is running. Raise `ModelLoadError` if it has failed."""
    app_status = serve.status().applications.get(app_name)
    if not app_status:
        return False
    if load_errors := list_load_errors(app_name):  # fail now, without waiting for Serve's retry
        raise ModelLoadError("\n".join(load_errors))
    if app_status.status == "DEPLOY_FAILED":
        messages = [app_status.message, *(deployment.message for deployment in app_status.deployments.values())]
        raise ModelLoadError("\n".join(message for message in messages if message))
    return app_status.status == "RUNNING"


def _is_healthy(url: str) -> bool:
    """Return whether every model is ready. Raise `ModelLoadError` if it reports a failed model."""
    try:
        body = ServerClient(url).get("/health")
    except HTTPError as response:
        body = response.read().decode()
    except OSError:
        return False
    try:
        health = json.loads(body)
    except ValueError:  # an error response from the proxy is not JSON
        return False
    for model_name, state in health.get("states", {}).items():
        if state == ModelState.FAILED:
            raise ModelLoadError(f"cannot serve {model_name}: {health['models'][model_name]}")
    return health.get("status") == "ok"
