"""When a new ingress replica starts to serve during a redeploy. tests/test_operations.py runs one on a server."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from actors import cutover as engine_cutover
from actors.common import ray_compat
from actors.settings import ModelSettings
from serve_app.dispatch import cutover


@pytest.fixture
def app(monkeypatch):
    """An application with a running ingress replica and a running engine replica of the previous weights."""
    settings = ModelSettings(model="m")
    handle = SimpleNamespace(deployment_name="Engine", settings=settings, probe_replica=AsyncMock(return_value=False))
    app = SimpleNamespace(handle=handle, running_names={"Ingress", "Engine"}, entries={})
    monkeypatch.setattr(ray_compat, "put_kv_entry", lambda _, key, value: app.entries.update({key: value}))
    monkeypatch.setattr(ray_compat, "get_kv_entry", lambda _, key: app.entries.get(key))
    monkeypatch.setattr(ray_compat, "delete_kv_entry", lambda _, key: app.entries.pop(key, None))
    monkeypatch.setattr(cutover, "list_running_deployments", lambda _: app.running_names.copy())
    monkeypatch.setattr(cutover, "POLL_INTERVAL_S", 0.001)
    monkeypatch.setattr(engine_cutover, "CUTOVER_DELAY_S", 0)
    return app


async def load_engine(app):
    await engine_cutover.run_requested_cutover("app", app.handle.settings)


async def start_compatible_engine(app):
    app.handle.probe_replica.return_value = True


async def stop_old_engine(app):
    app.running_names.remove("Engine")


async def stop_old_ingress(app):
    app.running_names.remove("Ingress")


@pytest.mark.parametrize("end_wait", [load_engine, start_compatible_engine, stop_old_engine, stop_old_ingress])
def test_cutover_waits_only_while_old_ingress_is_needed(app, end_wait):
    async def run_redeploy():
        task = asyncio.create_task(cutover.wait_for_cutover("app", "Ingress", [app.handle]))
        while app.handle.probe_replica.call_count < 3 and not task.done():
            await asyncio.sleep(0.001)
        assert not task.done()
        await end_wait(app)
        await asyncio.wait_for(task, 10)

    asyncio.run(run_redeploy())
    assert app.entries == {}


@pytest.mark.parametrize("is_scaled_to_zero", [False, True])
def test_cutover_is_not_ended_by_unchanged_model_that_answers_late(app, is_scaled_to_zero):
    probe_replica = AsyncMock(side_effect=[None, True])
    unchanged = SimpleNamespace(deployment_name="Other", settings=ModelSettings(model="n"), probe_replica=probe_replica)
    if not is_scaled_to_zero:
        app.running_names.add("Other")

    async def run_redeploy():
        task = asyncio.create_task(cutover.wait_for_cutover("app", "Ingress", [unchanged, app.handle]))
        while app.handle.probe_replica.call_count < 6 and not task.done():
            if app.handle.probe_replica.called:
                app.running_names.add("Other")
                await engine_cutover.run_requested_cutover("app", unchanged.settings)
            await asyncio.sleep(0.001)
        assert not task.done()
        await load_engine(app)
        await asyncio.wait_for(task, 10)

    asyncio.run(run_redeploy())


def test_cutover_does_not_call_model_without_replicas(app):
    app.running_names.remove("Engine")
    asyncio.run(cutover.wait_for_cutover("app", "Ingress", [app.handle]))
    app.handle.probe_replica.assert_not_called()


def test_cutover_is_not_requested_for_compatible_model(app):
    app.handle.probe_replica.return_value = True
    app.entries["of another model"] = "requested"
    asyncio.run(cutover.wait_for_cutover("app", "Ingress", [app.handle]))
    assert app.handle.probe_replica.call_count == 1
    assert app.entries == {"of another model": "requested"}
