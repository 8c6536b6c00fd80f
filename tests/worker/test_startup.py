"""The process group's interface, its collectives, and the timeouts of a replica's start-up."""

import asyncio
import logging
import os
import re
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker import distributed, startup
from actors.worker.worker import DEFAULT_RUNNER, LOOPBACK_HOST, RunnerSpec, Worker, WorkerPlacement
from benchmarks.harness.servers import ROOT

NODE_ADDRESS = "192.0.2.1"  # only listed as a mock interface's address; nothing binds or connects to it


@pytest.fixture
def environment(monkeypatch):
    interfaces = {"lo": [SimpleNamespace(address=LOOPBACK_HOST)], "eth1": [SimpleNamespace(address=NODE_ADDRESS)]}
    monkeypatch.setattr(distributed.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(("nodes", "interface"), [("aa", "lo"), ("ab", "eth1")], ids=["one_node", "two_nodes"])
def test_init_distributed_pins_gloo_and_nccl_interface(environment, monkeypatch, nodes, interface):
    mock_dist = Mock(is_initialized=lambda: False)
    monkeypatch.setattr(distributed, "dist", mock_dist)
    worker = Worker.__new__(Worker)
    worker._settings = ModelSettings(model="m", tensor_parallel_size=2)
    worker._rank = 1
    worker._host = NODE_ADDRESS
    worker._store_listener = Mock(socket.socket)
    worker._loopback_store_listener = Mock(socket.socket)
    worker.init_distributed([WorkerPlacement(node, [], None, (NODE_ADDRESS, 1), (LOOPBACK_HOST, 2)) for node in nodes])
    assert environment["GLOO_SOCKET_IFNAME"] == interface
    assert environment["NCCL_SOCKET_IFNAME"] == f"={interface}"
    expected_store = {"lo": (LOOPBACK_HOST, 2), "eth1": (NODE_ADDRESS, 1)}[interface]
    assert mock_dist.TCPStore.call_args.args[:2] == expected_store


def test_pin_socket_interface_keeps_operator_value(environment):
    environment["NCCL_SOCKET_IFNAME"] = "ib0"
    distributed.pin_socket_interface(NODE_ADDRESS)
    assert environment["NCCL_SOCKET_IFNAME"] == "ib0"
    assert environment["GLOO_SOCKET_IFNAME"] == "eth1"


def test_source_uses_no_pickling_collective():
    pattern = re.compile(r"\b((all_)?gather_object|(broadcast|scatter|send|recv)_object_list)\b")
    paths = list((ROOT / "actors").rglob("*.py"))
    assert paths
    assert [path for path in paths if pattern.search(path.read_text())] == []


def create_rank(**methods):
    """Return a mock actor handle whose methods return at once, except those in `methods`."""

    async def succeed(*arguments):
        return "loaded"

    names = ("init_distributed", "download_weights", "load_model")
    return SimpleNamespace(**{name: SimpleNamespace(remote=methods.get(name, succeed)) for name in names})


async def hang(*arguments):
    await asyncio.Future()


def load_ranks(workers, runner_spec=DEFAULT_RUNNER, **settings):
    return asyncio.run(startup.load_ranks(workers, [], ModelSettings(model="m", **settings), runner_spec, 1))


def test_load_ranks_reports_hung_join(monkeypatch):
    monkeypatch.setattr(startup, "JOIN_TIMEOUT_S", 0.05)
    with pytest.raises(ModelLoadError, match=r"rank\(s\) \[1\] timed out .* joining .*NCCL_SOCKET_IFNAME"):
        load_ranks([create_rank(), create_rank(init_distributed=hang)])


@pytest.mark.parametrize("loads_model", [True, False])
def test_load_ranks_joins_process_group_for_any_runner_that_loads_model(loads_model):
    init_distributed = AsyncMock()
    load_ranks([create_rank(init_distributed=init_distributed)], RunnerSpec("other:Runner", loads_model))
    assert init_distributed.called == loads_model


def test_load_ranks_reports_hung_load():
    with pytest.raises(ModelLoadError, match=r"rank\(s\) \[0, 2\] timed out .* loading m; .*load_timeout_s"):
        load_ranks([create_rank(load_model=hang), create_rank(), create_rank(load_model=hang)], load_timeout_s=0.05)


def test_load_timeout_excludes_download(monkeypatch, caplog):
    monkeypatch.setattr(startup, "PROGRESS_INTERVAL_S", 0.01)

    async def download_until_logged():
        while len(caplog.messages) < 10:
            await asyncio.sleep(0.01)

    with caplog.at_level(logging.INFO, "headrace"):
        assert load_ranks([create_rank(download_weights=download_until_logged)], load_timeout_s=0.05) == "loaded"
    assert "Rank(s) [0] are still downloading m" in caplog.messages[0]


def test_load_ranks_raises_error_without_waiting_for_other_ranks():
    async def fail(*arguments):
        raise ModelLoadError("out of memory")

    with pytest.raises(ModelLoadError, match="out of memory"):
        load_ranks([create_rank(load_model=hang), create_rank(load_model=fail)])
