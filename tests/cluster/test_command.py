"""The `headrace` command, which started the shared cluster."""

import json
import re
import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def default_config(cluster):
    cluster.deploy_default_config()


def test_startup_summary_shows_kv_cache_size_and_working_curl_command(cluster):
    log = cluster.server.read_log()
    num_kv_tokens = int(re.search(r"its KV cache holds (\d+) tokens", log)[1])
    assert re.search(rf"Playground +{cluster.url}/\n.*\n +Device +(cpu|cuda).*\n +KV cache +{num_kv_tokens:,} ", log)
    curl_output = subprocess.check_output(re.search("(?m)^curl .*", log)[0], shell=True)
    assert json.loads(curl_output)["choices"][0]["message"]["content"]


def test_chat_command_prints_response(cluster):
    arguments = ["chat", "--url", cluster.url, "--temperature=0", "--max-tokens=20"]
    command = [sys.executable, "-m", "serve_app.cli", *arguments]
    assert "Paris" in subprocess.check_output(command, input="What is the capital of France?\n", text=True)
