"""The messages for a start-up that fails outside the model: in Ray, or in the GPU's driver."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker import distributed
from actors.worker.load_plan import get_torch_device
from serve_app.cli.serve import find_free_port
from serve_app.cli.startup_errors import report_startup_failure


def test_ray_timeout_is_one_line_with_log_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    log_directory = tmp_path / f"ray/session_2027-01-01_{os.getpid()}/logs"
    log_directory.mkdir(parents=True)
    (tmp_path / "ray/session_2027-01-02_0/logs").mkdir(parents=True)
    with pytest.raises(ModelLoadError) as raised, report_startup_failure(verbose=False):
        raise TimeoutError("HTTP proxies not available\nafter 60s.")
    (line,) = str(raised.value).splitlines()
    assert "TimeoutError: HTTP proxies not available after 60s. The load average is" in line
    assert f"logs are in {log_directory}," in line


def test_old_driver_is_named_instead_of_falling_back_to_cpu(monkeypatch):
    def get_driver_version(version_reference):
        version_reference._obj.value = 12040

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("ctypes.CDLL", lambda name: SimpleNamespace(cuDriverGetVersion=get_driver_version))
    message = r"supports CUDA 12\.4, but torch \S+ needs CUDA 13\.0"
    with pytest.raises(ModelLoadError, match=message):
        get_torch_device(ModelSettings(model="m"))
    with pytest.raises(ModelLoadError, match=message):
        distributed.set_cuda_device(0)
    assert get_torch_device(ModelSettings(model="m", device="cpu")).type == "cpu"


@pytest.mark.slow
def test_serve_reports_real_ray_timeout_without_traceback(smollm_directory):
    command = [sys.executable, "-m", "serve_app.cli", "serve", smollm_directory, f"--port={find_free_port()}"]
    environment = os.environ | {"RAY_gcs_server_port_wait_time_s": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.match(r"headrace: Ray failed to start: .* logs are in \S+/logs,", result.stderr.splitlines()[-1])
