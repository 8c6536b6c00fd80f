import sys

import pytest

from benchmarks.harness.servers import run_headrace


def pytest_addoption(parser):
    parser.addoption(
        "--url", help="a running server with the default model; by default, one is started from config.yaml"
    )
    parser.addoption(
        "--clients-env", default=sys.prefix, help="the virtual environment in which the clients are installed"
    )


@pytest.fixture(scope="session")
def url(pytestconfig):
    if provided_url := pytestconfig.getoption("--url"):
        yield provided_url.rstrip("/")
    else:
        with run_headrace() as server:
            yield server.url
