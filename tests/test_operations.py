"""Redeploying, shared key limits, traces and shutdown, on servers of their own with a fake model runner."""

import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from benchmarks.harness.otlp_collector import TRACEPARENT, run_grpc_collector
from benchmarks.harness.polling import wait_until
from benchmarks.harness.servers import DEFAULT_CONFIG_PATH, read_config, run_headrace
from benchmarks.harness.tiny_model import save_checkpoint, save_tiny_model, save_tiny_tokenizer
from tests.cluster.cluster import ClusterFixture, CompletionStream
from tests.cluster.runners import LOAD_BLOCKER_NAME, STEP_DELAY_S

pytestmark = pytest.mark.slow

IMPORT_PATH = "tests.cluster.runners:build_slow_fake_app"


@pytest.fixture(scope="module")
def model_settings(smollm_directory, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("tiny")
    save_tiny_model(model_directory, smollm_directory)
    return {"model": str(model_directory), "served_model_name": "tiny", "device": "cpu"}


@contextmanager
def run_cluster(**app_args):
    config = read_config(DEFAULT_CONFIG_PATH, app_overrides=app_args)
    config["applications"][0]["import_path"] = IMPORT_PATH
    with run_headrace(app_overrides=app_args, import_path=IMPORT_PATH) as server:
        yield ClusterFixture(server, config)


def start_streams(cluster, *token_counts):
    streams = [CompletionStream(cluster, max_tokens=num_tokens) for num_tokens in token_counts]
    wait_until(lambda: all(stream.texts for stream in streams))
    return streams


def assert_ends_with_shutdown_error(cluster, stream):
    stream.join(60)
    assert stream.error["message"] == "The server is shutting down."
    assert cluster.server.process.wait(60) == 0


def list_replica_ids(cluster, deployment_prefix, state=None):
    return {replica["replica_id"] for replica in cluster.list_replicas(deployment_prefix, state)}


def replace_ingress(cluster, **changes):
    ingress_ids = list_replica_ids(cluster, "Ingress")
    cluster.update_application(cluster.app_args | changes)
    wait_until(lambda: list_replica_ids(cluster, "Ingress").isdisjoint(ingress_ids))


def redeploy_application(cluster, **changes):
    """Return the ids of the first model's replicas, once the ingress has been replaced."""
    replace_ingress(cluster, **changes)
    cluster.wait_until_deployed()
    wait_until(lambda: len(list_replica_ids(cluster, "Engine:tiny")) == 1)
    return list_replica_ids(cluster, "Engine:tiny")


@contextmanager
def block_load(model_settings):
    blocker_path = Path(model_settings["model"], LOAD_BLOCKER_NAME)
    blocker_path.touch()
    try:
        yield
    finally:
        blocker_path.unlink()


def assert_request_succeeds(cluster):
    assert CompletionStream(cluster, max_tokens=2).wait_for_result()[1] == {0: "length"}


def check_redeploy_of_limit_and_model_list(cluster, model_settings):
    """The new ingress uses the old engine replica, and the old ingress still enforces `drain_timeout_s`."""
    (stream,) = start_streams(cluster, 8000)
    with block_load(model_settings):
        replace_ingress(cluster, models=[model_settings | {"max_model_len": 1000}])
        stream.join(60)
        assert stream.error["message"] == "The server is shutting down."
        assert_request_succeeds(cluster)
    cluster.wait_until_deployed()
    model_url = f"{cluster.url}/v1/models/tiny"
    wait_until(lambda: httpx.get(model_url, trust_env=False).json()["max_model_len"] == 1000)


def check_redeploy_of_weights(cluster, new_model_settings):
    """The old ingress serves until the new weights have loaded, and no request fails during the cutover."""
    old_ids = list_replica_ids(cluster, "", "RUNNING")
    with block_load(new_model_settings):
        cluster.update_application(cluster.app_args | {"models": [new_model_settings]})
        wait_until(lambda: "The previous deployment serves all requests" in cluster.server.read_log())
        assert_request_succeeds(cluster)
        assert list_replica_ids(cluster, "", "RUNNING") == old_ids
    while not old_ids.isdisjoint(list_replica_ids(cluster, "")):
        assert_request_succeeds(cluster)
    assert_request_succeeds(cluster)


def test_redeploy_serves_requests_while_model_loads(model_settings, smollm_directory, tmp_path):
    save_checkpoint(tmp_path, seed=1, **save_tiny_tokenizer(tmp_path, smollm_directory))
    removed_model_settings = model_settings | {"served_model_name": "removed"}
    with run_cluster(models=[model_settings, removed_model_settings], drain_timeout_s=6) as cluster:
        check_redeploy_of_limit_and_model_list(cluster, model_settings)
        check_redeploy_of_weights(cluster, model_settings | {"model": str(tmp_path)})


def check_limits_span_ingress_replicas(cluster):
    assert len(cluster.list_replicas("Ingress")) == 2
    body = {"model": "tiny", "prompt": "Hi", "max_tokens": 1}
    stream = CompletionStream(cluster, api_key="limited", max_tokens=8000)
    wait_until(lambda: stream.texts)
    assert {cluster.post(body, "limited").status_code for _ in range(10)} == {429}
    stream.disconnect()
    wait_until(lambda: cluster.post(body, "limited").is_success)
    assert {cluster.post(body, "limited").status_code for _ in range(10)} == {200}


def test_server_redeploys_without_reload_and_drains_on_sigterm(model_settings):
    with run_grpc_collector() as collector, run_cluster(models=[model_settings], api_keys=["kept", "old"]) as cluster:
        # `headrace serve` has removed Ray's variables from `runtime_env`, so this replaces every replica.
        old_engine_ids = redeploy_application(cluster)
        old_client = cluster.create_openai_client()
        stored_response = old_client.responses.create(model="tiny", input="Hi", max_output_tokens=16)
        new_engine_ids = redeploy_application(
            cluster,
            api_keys=["new", "kept", {"name": "alice", "key": "limited", "max_concurrent_requests": 1}],
            models=[model_settings, model_settings | {"served_model_name": "second"}],
            ingress={"num_replicas": 2},
            otlp_traces_endpoint=collector.endpoint,
        )
        body = {"model": "tiny", "prompt": "Hi", "max_tokens": 10, "ignore_eos": True}
        assert cluster.post(body, "old").status_code == 401
        assert old_client.responses.retrieve(stored_response.id).output == stored_response.output
        assert cluster.post(body | {"model": "second"}).is_success
        check_limits_span_ingress_replicas(cluster)
        wait_until(lambda: cluster.get_metrics()["headrace:requests_total"] >= 24)
        assert cluster.get_metrics()["headrace:model_ready"] == 4
        client = cluster.create_openai_client()
        client.completions.create(model="tiny", prompt="Hi", max_tokens=10, extra_headers={"traceparent": TRACEPARENT})

        *short_streams, long_stream = start_streams(cluster, 150, 150, 150, 8000)
        cluster.server.process.terminate()
        wait_until(lambda: cluster.get_health().json()["status"] == "draining")
        assert [stream.wait_for_result()[1] for stream in short_streams] == [{0: "length"}] * 3
        assert cluster.post(body).status_code == 503
        assert long_stream.is_alive()
        cluster.server.process.terminate()
        assert_ends_with_shutdown_error(cluster, long_stream)

    assert new_engine_ids == old_engine_ids
    prefill_span = collector.get_spans_by_name()["prefill"]
    assert prefill_span.end_time_unix_nano - prefill_span.start_time_unix_nano >= STEP_DELAY_S * 1e9


def test_sigterm_ends_streams_with_error_after_drain_timeout(model_settings):
    with run_cluster(models=[model_settings], drain_timeout_s=2) as cluster:
        (stream,) = start_streams(cluster, 8000)
        signal_time = time.monotonic()
        cluster.server.process.terminate()
        stream.join(60)
        assert time.monotonic() - signal_time >= 2
        assert_ends_with_shutdown_error(cluster, stream)
