import sys
from pathlib import Path

import pytest

from benchmarks.harness.servers import run_server
from serve_app.cli.serve import find_free_port


@pytest.fixture(scope="session")
def mock_command():
    return [sys.executable, str(Path(__file__).with_name("mock_server.py"))]


@pytest.fixture(scope="module")
def mock_url(mock_command):
    port = find_free_port()
    with run_server([*mock_command, str(port)], port) as server:
        yield server.url
