"""How `headrace serve` detects readiness and filters the start-up log."""

import logging

import pytest

from actors.common.logging import create_formatter, is_log_record
from actors.errors import ModelLoadError
from serve_app.cli.cluster import _is_healthy
from serve_app.engine_client import ModelState, ModelStatus
from tests.api.fake_server import run_server


def test_health_poll_reads_state_not_message(smollm_directory):
    with run_server({"m": smollm_directory}) as server:
        assert _is_healthy(server.url)
        server.engine_clients["m"].status = ModelStatus(ModelState.LOADING, "the load has failed")
        assert not _is_healthy(server.url)
        server.engine_clients["m"].status = ModelStatus(ModelState.FAILED, "it is loading")
        with pytest.raises(ModelLoadError, match="cannot serve m: it is loading"):
            _is_healthy(server.url)


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING, logging.ERROR])
@pytest.mark.parametrize("message", ["", "any text", "ModelLoadError: {0}"])
def test_is_log_record_accepts_formatter_output(level, message):
    record = logging.LogRecord("headrace", level, "", 0, message, None, None)
    assert is_log_record(create_formatter().format(record))


@pytest.mark.parametrize(
    "line",
    [
        "INFO 2027-01-07 10:00:00,123 controller 42 -- Deploying new version",
        "2027-01-07 10:00:00,123\tINFO worker.py:2000 -- Started a local Ray instance.",
        "",
    ],
)
def test_is_log_record_rejects_ray_output(line):
    assert not is_log_record(line)
