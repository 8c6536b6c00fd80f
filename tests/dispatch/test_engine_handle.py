"""How `EngineHandle` interprets Serve's deployment details, and the replicas of another version."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from actors.errors import RequestError
from actors.protocol.engine import RetryableFailure
from actors.protocol.request import ModelInfo
from actors.settings import ModelSettings
from serve_app.dispatch.engine_handle import EngineHandle
from serve_app.engine_client import ModelState


def make_details(status, running, stopping=""):
    """Each character of `running` and `stopping` is a replica id."""
    states = dict.fromkeys(running, "RUNNING") | dict.fromkeys(stopping, "STOPPING")
    replicas = [SimpleNamespace(replica_id=replica_id, state=state) for replica_id, state in states.items()]
    return SimpleNamespace(status=status, message="", replicas=replicas)


def make_engine_handle(settings):
    return EngineHandle(SimpleNamespace(deployment_name="Engine"), settings, timeout_s=1)


@pytest.mark.parametrize(
    ("initial_replicas", "details", "expected_call_count"),
    [
        ("a", make_details("UPSCALING", "ab"), 1),
        ("a", make_details("HEALTHY", "a"), 0),
        ("", make_details("HEALTHY", "a"), 0),
        ("a", make_details("UPDATING", "ab"), 0),
        ("b", make_details("HEALTHY", "bc", stopping="a"), 0),
    ],
    ids=["scale_up", "steady", "from_zero", "redeploy", "redeploy_draining"],
)
def test_engine_handle_reports_scale_up_only_for_added_capacity(initial_replicas, details, expected_call_count):
    handle = make_engine_handle(ModelSettings(model="m"))
    handle.on_scale_up = Mock()
    handle.update_status(make_details("HEALTHY", initial_replicas))
    handle.update_status(details)
    assert handle.on_scale_up.call_count == expected_call_count


@pytest.mark.parametrize(
    ("details", "load_error", "min_replicas", "expected"),
    [
        (make_details("UPDATING", ""), None, 1, ModelState.LOADING),
        (make_details("UNHEALTHY", ""), None, 1, ModelState.LOADING),
        (make_details("UPDATING", ""), "out of memory", 1, ModelState.FAILED),
        (make_details("DEPLOY_FAILED", ""), None, 1, ModelState.FAILED),
        (make_details("DEPLOY_FAILED", ""), "out of memory", 0, ModelState.FAILED),
        (make_details("HEALTHY", ""), None, 0, ModelState.READY),
        (make_details("UPSCALING", "a"), "out of memory", 1, ModelState.READY),
    ],
)
def test_engine_handle_derives_model_state(details, load_error, min_replicas, expected):
    settings = ModelSettings(model="m", autoscaling_config={"min_replicas": min_replicas, "max_replicas": 2})
    handle = make_engine_handle(settings)
    handle.update_status(details, load_error)
    assert handle.status.state is expected
    if load_error and expected is ModelState.FAILED:
        assert handle.status.message.endswith(load_error)


def make_serve_handle(**settings):
    """Return a handle to a replica that has `settings`, and that rejects every attempt's fingerprint."""
    describe = AsyncMock(return_value=(ModelSettings(**settings), ModelInfo(100, 10, "old")))
    generate = AsyncMock(return_value=RetryableFailure("a", "fingerprint_mismatch"))
    return SimpleNamespace(deployment_name="Engine", describe=Mock(remote=describe), generate=Mock(remote=generate))


def test_engine_handle_uses_compatible_replica_until_its_own_version_responds():
    settings = ModelSettings(model="m", max_model_len=200)
    serve_handle = make_serve_handle(model="m", max_model_len=100, max_num_seqs=1)
    handle = EngineHandle(serve_handle, settings, timeout_s=1)
    assert asyncio.run(handle.get_model_info()).max_model_len == 100
    serve_handle.describe.remote.return_value = (settings, ModelInfo(200, 10, "old"))
    for _ in range(2):
        handle.update_status(make_details("HEALTHY", "b"))
        assert asyncio.run(handle.get_model_info()).max_model_len == 200
    assert serve_handle.describe.remote.call_count == 2


@pytest.mark.parametrize(
    "changes", [{"model": "n"}, {"revision": "v2"}, {"tokenizer": "t"}, {"quantization": "int8"}, {"enable_lora": True}]
)
def test_engine_handle_ignores_incompatible_replica(changes):
    handle = EngineHandle(make_serve_handle(model="m"), ModelSettings(**{"model": "m"} | changes), timeout_s=0.01)
    assert not asyncio.run(handle.probe_replica())
    with pytest.raises(RequestError, match="is loading"):
        asyncio.run(handle.get_model_info())


@pytest.mark.parametrize(
    ("replica_model", "expected_fingerprint"), [("m", "new"), ("n", "old")], ids=["overwritten", "redeployed"]
)
def test_engine_handle_has_model_info_after_fingerprint_mismatch(replica_model, expected_fingerprint):
    serve_handle = make_serve_handle(model="m")
    handle = EngineHandle(serve_handle, ModelSettings(model="m"), timeout_s=1)
    asyncio.run(handle.get_model_info())
    serve_handle.describe.remote.return_value = (ModelSettings(model=replica_model), ModelInfo(100, 10, "new"))
    assert asyncio.run(handle.run_attempt(Mock())).reason == "fingerprint_mismatch"
    assert asyncio.run(handle.get_model_info()).fingerprint == expected_fingerprint
