"""The process management of `headrace serve`, with a stub in place of Ray."""

import os
import signal
import socket
import subprocess
import sys
from hashlib import sha256

import psutil
import pytest

from serve_app.cli.serve import find_free_port

# The stub starts an orphan in a new session that ignores SIGTERM, prints its pid, and blocks like a model load.
STUB_SCRIPT = """
import os, time
from actors.errors import ModelLoadError
from serve_app.cli import main, processes, serve

def drain_stub_server(is_forced):
    print(f"is_forced={is_forced}", flush=True)
    time.sleep(float(os.environ["FORCED_STOP_S" if is_forced else "DRAIN_S"]))

def run_stub_server(config):
    if "DRAIN_S" in os.environ:
        processes.set_stop_handler(drain_stub_server)
    os.system("trap '' TERM; setsid sleep 600 &")
    print(os.getpid(), flush=True)
    if config.settings.models[0].model == "bad":
        raise ModelLoadError("out of memory")
    time.sleep(600)

serve._run_server = run_stub_server
serve._check_models_exist = lambda settings: None
main()
"""


@pytest.fixture
def start_serve(tmp_path):
    script_path = tmp_path / "headrace.py"
    script_path.write_text(STUB_SCRIPT)

    def start_process(*arguments):
        command = [sys.executable, script_path, "serve", "--port", str(find_free_port()), *arguments]
        return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)

    return start_process


def wait_for_process_tree(process):
    """Return stderr once all descendants have exited, which closes the pipes that they inherited."""
    _, stderr = process.communicate(timeout=30)
    return stderr


@pytest.mark.parametrize(
    ("target", "signal_number", "expected_returncode"),
    [
        ("group", signal.SIGINT, 0),
        ("parent", signal.SIGTERM, 0),
        ("parent", signal.SIGKILL, -9),
        ("child", signal.SIGKILL, 9),
    ],
)
def test_serve_signal_kills_all_descendants(start_serve, target, signal_number, expected_returncode):
    process = start_serve("m")
    child_pid = int(process.stdout.readline())
    pids_by_target = {"group": -process.pid, "parent": process.pid, "child": child_pid}
    os.kill(pids_by_target[target], signal_number)
    stderr = wait_for_process_tree(process)
    assert process.returncode == expected_returncode
    assert "Traceback" not in stderr


@pytest.mark.parametrize(("drain_s", "forced_stop_s", "num_signals"), [(0, 0, 1), (600, 0, 2), (600, 600, 3)])
def test_serve_signals_drain_then_force_then_kill(start_serve, monkeypatch, drain_s, forced_stop_s, num_signals):
    monkeypatch.setenv("DRAIN_S", str(drain_s))
    monkeypatch.setenv("FORCED_STOP_S", str(forced_stop_s))
    process = start_serve("m")
    process.stdout.readline()
    for expected_line in ["is_forced=False\n", "is_forced=True\n", ""][:num_signals]:
        process.terminate()
        assert process.stdout.readline() == expected_line
    stderr = wait_for_process_tree(process)
    assert process.returncode == 0
    assert "Traceback" not in stderr


def test_serve_load_error_is_printed_and_kills_all_descendants(start_serve):
    process = start_serve("bad")
    stderr = wait_for_process_tree(process)
    assert process.returncode == 1
    assert stderr.splitlines()[1:] == ["headrace: out of memory"]


def test_serve_reports_port_in_use(start_serve):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        process = start_serve("m", "--port", str(port))
        stderr = wait_for_process_tree(process)
    assert process.returncode == 1
    assert "Address already in use; set --port" in stderr


def test_serve_moves_api_keys_from_command_line_to_digests(start_serve):
    process = start_serve("m", "--api-key", "hunter2", "--api_key=hunter3", "--dtype", "bf16")
    child = psutil.Process(int(process.stdout.readline()))
    command_line = process.cmdline()
    digests = child.environ()["HEADRACE_API_KEYS"].split(",")
    process.terminate()
    wait_for_process_tree(process)
    assert process.returncode == 0
    assert command_line[-3:] == ["m", "--dtype", "bf16"]
    assert digests == [f"sha256:{sha256(api_key).hexdigest()}" for api_key in (b"hunter2", b"hunter3")]


def test_serve_help_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "serve_app.cli", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--tensor-parallel-size" in result.stdout
    assert not {"ray", "torch", "transformers", "huggingface_hub"} & set(result.stderr.split())
