"""Serve a model or a config file on this machine, until Ctrl-C."""

import argparse
import os
import secrets
import socket
import sys
from contextlib import suppress
from dataclasses import replace

from actors.common.api_keys import DIGEST_PREFIX, get_key_digest
from actors.common.logging import configure_logging, logger
from actors.errors import ModelLoadError
from actors.settings import Settings
from serve_app.cli.arguments import build_parser, parse_config
from serve_app.cli.config import ListenAddress, ServerConfig
from serve_app.cli.processes import supervise_child
from serve_app.cli.tls import start_tls_proxy

# Defaults for variables that Ray reads at import time.
LOCAL_RAY_ENV_VARS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # run the model at normal priority
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, do not copy the working directory for each worker
    "RAY_worker_maximum_startup_concurrency": "16",  # the default is the core count, which delays the Engine's start
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # scan for new log files 2 times per second instead of 10
    # On a busy machine, these processes take longer to start than the default timeouts allow.
    "RAY_gcs_server_port_wait_time_s": "300",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": "300",
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
}
# Only the dashboard needs Ray's metrics; `/metrics` does not use them.
NO_DASHBOARD_ENV_VARS = {
    "RAY_enable_metrics_collection": "0",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",  # otherwise a Python actor parses a log line for each request
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # between two scans of the node's processes
}
# These ports have fixed defaults in Serve, which would allow only one server per machine.
AUXILIARY_PORT_ENV_VARS = (
    "RAY_SERVE_HAPROXY_METRICS_PORT",
    "RAY_SERVE_HAPROXY_STATS_PORT",
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT",
)
# Below the ephemeral port range, from which a Ray process could be assigned a port between its selection and its use.
FREE_PORT_RANGE = range(20000, 30000)


def main(argv: list[str]) -> None:
    config = parse_config(build_parser("headrace serve", __doc__), argv)
    _reexec_without_api_keys(config.settings, argv)
    _check_address_available(config.address)
    _set_default_env_vars(config)
    configure_logging()
    logger.info("Starting Ray")
    supervise_child(child_task=lambda: _run_server(config), parent_task=lambda: _check_models_exist(config.settings))


def find_free_port() -> int:
    while True:
        port = secrets.choice(FREE_PORT_RANGE)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _check_address_available(address: ListenAddress) -> None:
    try:
        socket.create_server((address.host, address.port)).close()
    except OSError as error:
        # `create_server` appends the address to the message, in parentheses.
        cause = error.strerror.partition(" (")[0] if error.strerror else error
        raise ModelLoadError(f"cannot listen on {address.host}:{address.port}: {cause}; set --port or --host") from None


def _set_default_env_vars(config: ServerConfig) -> None:
    defaults = LOCAL_RAY_ENV_VARS if config.dashboard else LOCAL_RAY_ENV_VARS | NO_DASHBOARD_ENV_VARS
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    for name in AUXILIARY_PORT_ENV_VARS:
        os.environ.setdefault(name, str(find_free_port()))


def _reexec_without_api_keys(settings: Settings, argv: list[str]) -> None:
    """If the command line has `--api-key`, replace this process by one with the keys' digests in its environment.

    Every user of the machine can read a process's command line, and Ray logs it.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", nargs="+")
    options, other_arguments = parser.parse_known_args(argv)
    is_process_command_line = sys.orig_argv[-len(argv) :] == argv  # False if a Python caller passed `argv`
    if options.api_key and is_process_command_line:
        digests = [DIGEST_PREFIX + get_key_digest(api_key.get_secret_value()) for api_key in settings.api_keys]
        command = [*sys.orig_argv[: -len(argv)], *other_arguments]
        os.execve(sys.executable, command, os.environ | {"HEADRACE_API_KEYS": ",".join(digests)})


def _run_server(config: ServerConfig) -> None:
    from serve_app.cli.cluster import run_cluster  # imports Ray, so it must follow `_set_default_env_vars`
    from serve_app.cli.startup_errors import report_startup_failure

    if config.tls.ssl_certfile:
        config = _enable_tls(config)
    with report_startup_failure(config.verbose):
        run_cluster(config)


def _enable_tls(config: ServerConfig) -> ServerConfig:
    """Return a config in which Serve listens on loopback, so that no plaintext HTTP port is exposed."""
    backend_address = ListenAddress(host="127.0.0.1", port=find_free_port())
    with socket.create_server((config.address.host, config.address.port)) as listener:
        start_tls_proxy(config.tls, listener, backend_address.port)
    config.document["http_options"].update(backend_address.model_dump())
    return replace(config, address=backend_address, tls_address=config.address)


def _check_models_exist(settings: Settings) -> None:
    """Report a mistyped model, tokenizer or adapter without waiting for Ray to start."""
    from actors.checkpoint import get_model_directory, get_tokenizer_directory
    from serve_app.processing.adapters import check_lora_settings

    for model in settings.models:
        get_model_directory(model, weights=False)
        get_tokenizer_directory(model)
        check_lora_settings(model)
