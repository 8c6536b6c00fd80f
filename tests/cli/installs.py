"""Smoke-tests each clean install. pytest does not collect this file; `make test-installs` runs it."""

import subprocess

import httpx
import psutil
import pytest

from benchmarks.harness.servers import ROOT, run_server
from serve_app.cli.serve import find_free_port
from tests.conftest import DEFAULT_MODEL


@pytest.mark.parametrize("environment", [".venv-pip-wheel", ".venv-pip-git", ".venv-uv-wheel", ".venv-uv-git"])
def test_install_serves_from_empty_directory_and_stops(environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    executable = ROOT / environment / "bin/headrace"
    port = find_free_port()

    def run_headrace(*arguments):
        return subprocess.run([executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    with run_server([executable, "serve", DEFAULT_MODEL, "--port", str(port)], port) as server:
        question = "What is the capital of France?"
        assert "Paris" in run_headrace("chat", "--url", server.url, "--temperature=0", "-q", question)
        report = run_headrace("bench", "--url", server.url, "--streams=2", "--requests=2", "--output-tokens=4")
        assert "tokens/s" in report
        assert "<script" in httpx.get(server.url).text
        body = {"prompt": "Hi", "guided_choice": ["yes"]}
        assert httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["choices"][0]["text"] == "yes"
        processes = server.list_processes()
        assert any("haproxy" in process.name() for process in processes)
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert not [process for process in processes if psutil.pid_exists(process.pid)]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("environment", [".venv-pip-wheel", ".venv-uv-git"])
def test_install_runs_python_api_from_empty_directory(environment, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = [ROOT / environment / "bin/python", ROOT / "examples/offline.py"]
    assert "Paris" in subprocess.check_output(command, cwd=tmp_path, text=True)
