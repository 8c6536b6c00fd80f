"""Drains the server of `headrace serve` after a stop signal."""

import time
from contextlib import suppress
from pathlib import Path

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from actors.common.logging import logger
from serve_app.cli.config import ServerConfig
from serve_app.ingress import DRAIN_MARGIN_S

FLUSH_POLL_INTERVAL_S = 0.2
_TCP_ESTABLISHED = "01"


def drain_server(config: ServerConfig, app_name: str, is_forced: bool) -> None:
    """Return once every open request has finished or has been sent an error. `is_forced` skips the wait."""
    timeout_s = 0 if is_forced else config.settings.drain_timeout_s
    if is_forced:
        logger.info("Ending the open requests with an error")
    else:
        logger.info("Stopping: open requests have drain_timeout_s=%g to finish. A second signal ends them", timeout_s)
    deadline = time.monotonic() + timeout_s + DRAIN_MARGIN_S
    with suppress(RayError, RayServeException, KeyError, TimeoutError):  # a broken server must still stop
        if "Ingress" in serve.status().applications[app_name].deployments:
            broadcast = serve.get_deployment_handle("Ingress", app_name).broadcast("drain_requests", timeout_s)
            broadcast.results(timeout_s=timeout_s + DRAIN_MARGIN_S, return_exceptions=True)
    wait_until_flushed(config, deadline)


def wait_until_flushed(config: ServerConfig, deadline: float) -> None:
    """The last bytes of a response can still be in Serve's proxy or in the TLS proxy, if its client is slow."""
    ports = [address.port for address in (config.address, config.tls_address) if address]
    time.sleep(FLUSH_POLL_INTERVAL_S)
    while any(map(_has_unsent_bytes, ports)) and time.monotonic() < deadline:
        time.sleep(FLUSH_POLL_INTERVAL_S)


def _has_unsent_bytes(port: int) -> bool:
    """Return whether the send queue of any client's connection to `port` is not empty."""
    _, *lines = Path("/proc/net/tcp").read_text().splitlines()
    for line in lines:
        _, local_address, _, state, queue_sizes, *_ = line.split()
        send_queue_size, _, _ = queue_sizes.partition(":")
        if local_address.endswith(f":{port:04X}") and state == _TCP_ESTABLISHED and int(send_queue_size, 16):
            return True
    return False
