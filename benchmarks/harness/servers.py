"""Starts a server as a subprocess, waits until it is healthy, and stops all of its processes."""

import argparse
import contextlib
import os
import shlex
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml

from actors.settings import Settings
from benchmarks.harness.polling import wait_until
from serve_app.cli.serve import LOCAL_RAY_ENV_VARS, find_free_port
from serve_app.client import Json

ROOT = Path(__file__).parents[2]  # of the repository
DEFAULT_CONFIG_PATH = ROOT / "config.yaml"
_LOG_TAIL_CHARS = 4000
_STARTUP_POLL_INTERVAL_S = 0.1  # bounds the error of a measured start-up time
_CPU_SAMPLE_INTERVAL_S = 0.5
_MAX_IDLE_CORES = 0.5


class ServerError(RuntimeError):
    pass


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path
    start_time: float  # from time.monotonic
    ssl_context: ssl.SSLContext | None = None  # trusts the certificate of an HTTPS `url`

    def list_processes(self) -> list[psutil.Process]:
        """Return the descendants of `process` and the members of its process group, which include orphans."""
        processes = set()
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.update(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.getpgid(process.pid) == self.process.pid:
                    processes.add(process)
        return list(processes)

    def find_processes_by_title(self, substring: str) -> list[psutil.Process]:
        """Return the Ray workers whose process title, which names the actor class or deployment, has `substring`."""
        matches = []
        for process in self.list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                title = " ".join(process.cmdline())
                if title.startswith("ray::") and substring in title:
                    matches.append(process)
        return matches

    def get_raylet(self) -> psutil.Process:
        return next(process for process in self.list_processes() if process.name() == "raylet")

    def get_gcs_address(self) -> str:
        gcs_flag = next(argument for argument in self.get_raylet().cmdline() if argument.startswith("--gcs-address="))
        return gcs_flag.removeprefix("--gcs-address=")

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def get_log_tail(self) -> str:
        return f"End of the server log:\n{self.read_log()[-_LOG_TAIL_CHARS:]}"

    def wait_until_healthy(self, timeout_s: float) -> None:
        def is_healthy() -> bool:
            if self.has_exited():
                raise ServerError(f"The server exited with code {self.process.returncode}. {self.get_log_tail()}")
            try:
                body = client.get(f"{self.url}/health").raise_for_status().text
            except httpx.HTTPError:
                return False
            return '"degraded"' not in body  # some models are still loading; a peer's body may not be JSON

        try:
            with httpx.Client(verify=self.ssl_context or True, trust_env=False, timeout=10) as client:
                wait_until(is_healthy, timeout_s, _STARTUP_POLL_INTERVAL_S)
        except TimeoutError:
            raise ServerError(f"The server was not healthy after {timeout_s:g} s. {self.get_log_tail()}") from None

    def wait_until_idle(self, timeout_s: float = 15) -> None:
        """Wait until background work, such as that after start-up, has ended. A timeout is not an error."""

        def is_idle() -> bool:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes = self.list_processes()
                initial_cpu_s = get_cpu_time_s(processes)
                time.sleep(_CPU_SAMPLE_INTERVAL_S)
                return get_cpu_time_s(processes) - initial_cpu_s < _MAX_IDLE_CORES * _CPU_SAMPLE_INTERVAL_S
            return False

        with contextlib.suppress(TimeoutError):
            wait_until(is_idle, timeout_s)

    def suspend(self) -> None:
        """Stop every process until `resume`, so that the server's background work cannot slow another contender."""
        self._send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._send_signal(signal.SIGCONT)

    def _send_signal(self, signal_number: int) -> None:
        for process in self.list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def stop(self, grace_period_s: float = 5) -> None:
        """Send SIGTERM to `process`, and kill every process that is left after `grace_period_s`."""
        processes = self.list_processes()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self.process.wait(grace_period_s)
        for process in {*processes, *self.list_processes()}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def get_rss_mb(processes: Sequence[psutil.Process]) -> float:
    total_bytes = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_info().rss
    return total_bytes / 1e6


def get_cpu_time_s(processes: Sequence[psutil.Process]) -> float:
    cpu_times = [process.cpu_times() for process in processes]
    return sum(times.user + times.system for times in cpu_times)


@contextlib.contextmanager
def run_server(
    command: Sequence[str],
    port: int,
    timeout_s: float = 600,
    env: Mapping[str, str] | None = None,
    ssl_context: ssl.SSLContext | None = None,
) -> Iterator[Server]:
    """Run `command` in a new process group, and yield once /health succeeds on `port`."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log_file:
        start_time = time.monotonic()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env={**os.environ, **(env or {})},
            process_group=0,
        )
        scheme = "https" if ssl_context else "http"
        server = Server(f"{scheme}://127.0.0.1:{port}", process, Path(log_file.name), start_time, ssl_context)
        try:
            server.wait_until_healthy(timeout_s)
            yield server
        except SystemExit:  # raised on SIGTERM or after a failed warm-up
            print(f"Stopping the server. {server.get_log_tail()}", file=sys.stderr)
            raise
        finally:
            server.stop()


def run_peer(command_template: str, name: str = "") -> contextlib.AbstractContextManager[Server]:
    """Run a command in which `{name}` stands for `name`, and `{port}` for a free port."""
    port = find_free_port()
    arguments = shlex.split(command_template)
    return run_server([argument.replace("{name}", name).replace("{port}", str(port)) for argument in arguments], port)


def read_config(config_path: Path, model_overrides: Json | None = None, app_overrides: Json | None = None) -> Json:
    """Return a Serve config with overrides for the first model's settings and for the application's `args`."""
    config = yaml.safe_load(config_path.read_text())
    app_args = config["applications"][0]["args"]
    app_args["models"][0] |= model_overrides or {}
    app_args |= app_overrides or {}
    return config


def read_settings(config_path: Path, model_overrides: Json | None = None) -> Settings:
    return Settings(**read_config(config_path, model_overrides)["applications"][0]["args"])


def build_local_ray_env(use_headrace_defaults: bool = True) -> dict[str, str]:
    """Return the environment for a new local Ray cluster that imports this checkout."""
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    defaults = LOCAL_RAY_ENV_VARS if use_headrace_defaults else {}
    return defaults | {"RAY_ADDRESS": "local", "PYTHONPATH": python_path}


@contextlib.contextmanager
def run_headrace(
    model_overrides: Json | None = None,
    app_overrides: Json | None = None,
    config_path: Path = DEFAULT_CONFIG_PATH,
    import_path: str | None = None,
    timeout_s: float = 600,
    dashboard: bool = True,
    serve_run: bool = False,
    tls_files: tuple[Path, Path] | None = None,
) -> Iterator[Server]:
    """Run Headrace on a free port with a modified copy of `config_path`.

    Args:
        import_path: Replaces the config's application builder.
        dashboard: Pass `--dashboard`. `Cluster` needs the Ray dashboard to redeploy.
        serve_run: Start with `serve run` instead of `headrace serve`.
        tls_files: A certificate and its key, to serve HTTPS.
    """
    port = find_free_port()
    config = read_config(config_path, model_overrides, app_overrides)
    config["http_options"] = config.get("http_options", {}) | {"host": "127.0.0.1", "port": port}
    if import_path:
        config["applications"][0]["import_path"] = import_path
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config_file:
        yaml.safe_dump(config, config_file)
        if serve_run:
            command = [str(Path(sys.executable).with_name("serve")), "run", config_file.name]
        else:
            command = [sys.executable, "-m", "serve_app.cli", "serve", config_file.name, "--verbose"]
            if dashboard:
                command.append("--dashboard")
        ssl_context = None
        if tls_files:
            certificate_path, key_path = tls_files
            command += ["--ssl-certfile", str(certificate_path), "--ssl-keyfile", str(key_path)]
            ssl_context = ssl.create_default_context(cafile=certificate_path)
        env = build_local_ray_env(use_headrace_defaults=not serve_run)
        with run_server(command, port, timeout_s, env, ssl_context) as server:
            if dashboard and not serve_run:
                # Until it prints its summary, `headrace serve` would treat a redeploy as part of its start-up.
                wait_until(lambda: server.has_exited() or "Headrace is ready" in server.read_log(), timeout_s)
            yield server


def add_server_options(parser: argparse.ArgumentParser) -> None:
    """Add `--config` and `--set`, and make SIGTERM raise `SystemExit` so that `run_server` stops the server."""
    signal.signal(signal.SIGTERM, _exit_on_signal)
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG_PATH, help="the Serve config for Headrace")
    parser.add_argument(
        "--set",
        type=_parse_override,
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="overrides the settings of the config's first model",
    )


def _exit_on_signal(signal_number: int, frame: object) -> None:
    # timeout(1) sends the signal twice, and the second must not interrupt the cleanup.
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def _parse_override(text: str) -> tuple[str, object]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, yaml.safe_load(value)
