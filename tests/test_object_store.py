"""Checkpoints in `s3://` and `gs://`, against SeaweedFS on loopback. `make slow-models` installs it.

GCS's XML API is S3's, so one server stands for both.
"""

import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from huggingface_hub import constants
from obstore.exceptions import BaseError
from obstore.store import S3Store

from actors.checkpoint import get_commit_hash, get_model_directory
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from benchmarks.harness.polling import wait_until
from tests.worker.checkpoints import save_checkpoint
from tests.worker.runner_utils import assert_matches_transformers, make_random_sequences, make_runner

pytestmark = pytest.mark.slow

CREDENTIALS = {"access_key_id": "test-key", "secret_access_key": "test-secret"}
IDENTITIES = [
    {"name": "test", "credentials": [{"accessKey": "test-key", "secretKey": "test-secret"}], "actions": ["Admin"]},
    {"name": "anonymous", "actions": ["Read", "List"]},  # for the GCS client, which has no OAuth server here
]


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    program = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[1] / ".venv-seaweedfs/bin")
    if not program:
        pytest.skip("SeaweedFS is not installed")
    directory = tmp_path_factory.mktemp("seaweedfs")
    (directory / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
    flags = [f"{service}.port{suffix}" for service in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
    ports = dict(zip(flags, find_free_ports(len(flags)), strict=True))
    command = [program, "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    store = S3Store(
        "models",  # SeaweedFS creates a bucket at an administrator's first write
        endpoint=f"http://127.0.0.1:{ports['s3.port']}",
        region="us-east-1",
        client_options={"allow_http": True},
        **CREDENTIALS,
    )

    def is_writable():
        with suppress(BaseError, OSError):
            return store.put("ready", b"ready")

    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(is_writable)
            yield store
        finally:
            server.kill()


@pytest.fixture(autouse=True)
def environment(bucket, tmp_path, monkeypatch):
    """Give both clients an endpoint and credentials, so that neither asks a cloud's metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")):
            monkeypatch.delenv(name)
    endpoint = bucket.config["endpoint"]
    for name, value in (CREDENTIALS | {"endpoint": endpoint, "region": "us-east-1", "allow_http": "true"}).items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    account = {"gcs_base_url": endpoint, "disable_oauth": True}
    account |= {"client_email": "", "private_key": "", "private_key_id": ""}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("actors.object_store.CHUNK_BYTES", 50_000)


def upload_model(bucket, tmp_path):
    """Upload a sharded checkpoint under the prefix `tmp_path.name`, and return its model."""
    model = save_checkpoint(tmp_path / "single")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    for path in (tmp_path / "sharded").iterdir():
        bucket.put(f"{tmp_path.name}/{path.name}", path)
    return model


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_object_store_model_matches_transformers(bucket, tmp_path, scheme):
    model = upload_model(bucket, tmp_path)
    runner = make_runner(f"{scheme}://models/{tmp_path.name}/")
    assert_matches_transformers(runner, model, make_random_sequences(20), atol=1e-4)


def test_download_fetches_weights_on_demand_and_tolerates_concurrent_ranks(bucket, tmp_path):
    upload_model(bucket, tmp_path)
    settings = ModelSettings(model=f"s3://models/{tmp_path.name}")
    directory = get_model_directory(settings, weights=False)
    assert not list(directory.glob("*.safetensors"))
    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(lambda _: get_model_directory(settings, weights=True), range(4))) == {directory}
    for path in (tmp_path / "sharded").iterdir():
        assert (directory / path.name).read_bytes() == path.read_bytes()


def test_pinned_revision_never_mixes_versions(bucket, tmp_path, monkeypatch):
    upload_model(bucket, tmp_path)
    settings = ModelSettings(model=f"s3://models/{tmp_path.name}")
    directory = get_model_directory(settings, weights=False)
    pinned = settings.model_copy(update={"revision": get_commit_hash(directory)})
    shard = next((tmp_path / "sharded").glob("*.safetensors"))
    bucket.put(f"{tmp_path.name}/{shard.name}", bytes(shard.stat().st_size))
    assert get_model_directory(settings, weights=False) != directory
    assert get_model_directory(pinned, weights=False) == directory
    with pytest.raises(ModelLoadError, match="cannot download"):
        get_model_directory(pinned, weights=True)
    assert not (directory / shard.name).exists()
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "other node"))
    with pytest.raises(ModelLoadError, match="have changed since"):
        get_model_directory(pinned, weights=False)


def test_download_error_names_cause(monkeypatch):
    with pytest.raises(ModelLoadError, match="has no checkpoint files"):
        get_model_directory(ModelSettings(model="s3://models/absent"), weights=False)
    with pytest.raises(ModelLoadError, match="has no revisions"):
        get_model_directory(ModelSettings(model="s3://models/absent", revision="main"), weights=False)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(ModelLoadError, match="403") as error:
        get_model_directory(ModelSettings(model="s3://models/absent"), weights=False)
    assert "wrong-secret" not in str(error.value)
