"""`serve run`, which shares no start-up code with `headrace serve`. It exits before the shared cluster starts."""

import os
import subprocess
import sys

import httpx
import pytest

from benchmarks.harness.servers import build_local_ray_env, run_headrace
from benchmarks.harness.tiny_model import save_tiny_model
from tests.conftest import DEFAULT_MODEL

API_KEY = "sesame-4711"


def test_serve_run_serves_default_config_without_logging_api_key(smollm_directory):
    body = {"model": DEFAULT_MODEL, "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    with run_headrace(app_overrides={"api_keys": [API_KEY]}, serve_run=True) as server:
        response = httpx.post(f"{server.url}/v1/completions", json=body, headers={"x-api-key": API_KEY}, timeout=60)
        assert "Paris" in response.json()["choices"][0]["text"]
        assert API_KEY not in server.read_log()


@pytest.mark.slow
def test_application_bound_into_other_deployment_serves_handle_calls(smollm_directory, tmp_path):
    save_tiny_model(tmp_path, smollm_directory)
    command = [sys.executable, "-m", "tests.cluster.bound_driver", tmp_path]
    assert "(5, True)" in subprocess.check_output(
        command, env=os.environ | build_local_ray_env(), text=True, timeout=280
    )
