"""Loading, placement, autoscaling and draining, with a fake model runner."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.polling import wait_until
from tests.cluster.cluster import CompletionStream, kill_node

FAKE_APP_IMPORT_PATH = "tests.cluster.runners:build_slow_fake_app"
ENGINE_DEPLOYMENT = "Engine:tiny"
ACTIVE_PLACEMENT_GROUP_STATES = ("PENDING", "PREPARED", "CREATED", "RESCHEDULING")
SEEDED_SAMPLING = {"temperature": 1, "seed": 3}


def deploy_scaled_to_zero_with_invalid_model(cluster, tiny_model_settings):
    autoscaling_config = {"min_replicas": 0, "max_replicas": 2, "upscale_delay_s": 0, "downscale_delay_s": 1}
    valid_model = tiny_model_settings | {"autoscaling_config": autoscaling_config, "max_num_seqs": 32}
    invalid_model = {
        "model": "/no/such/directory",
        "tokenizer": tiny_model_settings["model"],
        "served_model_name": "invalid",
    }
    cluster.deploy({"models": [valid_model, invalid_model]}, FAKE_APP_IMPORT_PATH, wait=False)
    wait_until(lambda: '"tiny":"ready"' in cluster.get_health().text)


def test_autoscaling_scales_up_from_zero_and_drains_on_scale_down(cluster, tiny_model_settings):
    deploy_scaled_to_zero_with_invalid_model(cluster, tiny_model_settings)
    assert [model.id for model in cluster.create_openai_client().models.list()] == ["tiny", "invalid"]
    assert not cluster.list_replicas(ENGINE_DEPLOYMENT, state=None)
    streams = [CompletionStream(cluster, prompt=f"Burst {index}", max_tokens=8000) for index in range(64)]
    # One replica runs at most 32, so this requires that queued requests move to the second replica.
    wait_until(lambda: cluster.get_metrics()["vllm:num_requests_running"] > 48)
    assert len(cluster.list_replicas(ENGINE_DEPLOYMENT)) == 2
    with ThreadPoolExecutor(len(streams)) as executor:
        list(executor.map(CompletionStream.disconnect, streams))
    assert not [stream.error for stream in streams if stream.error]

    # This load is low enough to cause a scale-down, and high enough that the stopped replica has running requests.
    streams = []
    while len(cluster.list_replicas(ENGINE_DEPLOYMENT)) == 2 and len(streams) < 500:
        streams.append(CompletionStream(cluster, max_tokens=100, **SEEDED_SAMPLING))
        time.sleep(0.25)
    assert len(cluster.list_replicas(ENGINE_DEPLOYMENT, state="STOPPING")) == 1
    assert all(stream.wait_for_result() == (streams[0].texts, {0: "length"}) for stream in streams)
    assert not cluster.get_metrics()["headrace:failovers_total"]
    wait_until(lambda: not cluster.list_replicas(ENGINE_DEPLOYMENT, state=None) and not cluster.list_rank_processes())
    assert cluster.get_health().json()["models"]["tiny"] == "ready"


def test_failed_load_reports_cause(cluster, tiny_model_settings):
    deploy_scaled_to_zero_with_invalid_model(cluster, tiny_model_settings)
    cause = "neither a directory nor a model on the hub"
    wait_until(lambda: cause in cluster.get_health().text and cluster.get_status()["status"] == "DEPLOY_FAILED")
    wait_until(lambda: cluster.get_health().json()["states"] == {"tiny": "ready", "invalid": "failed"})
    assert cluster.get_health().raise_for_status().json()["status"] == "degraded"
    assert "Traceback" not in cluster.get_health().text
    response = cluster.post({"model": "invalid", "prompt": "Hi"})
    assert response.status_code == 503
    assert cause in response.text
    assert cause in cluster.server.read_log()


def test_replica_stays_healthy_under_request_burst(cluster, tiny_model_settings):
    deploy_scaled_to_zero_with_invalid_model(cluster, tiny_model_settings)
    body = {"model": "tiny", "prompt": ["Hi"] * 10, "max_tokens": 3}
    with ThreadPoolExecutor(100) as executor:
        assert {response.status_code for response in executor.map(cluster.post, [body] * 100)} == {200}
    assert cluster.get_status()["deployments"][ENGINE_DEPLOYMENT]["status"] != "UNHEALTHY"
    assert not cluster.get_metrics()["headrace:failovers_total"]


def test_placement_reserves_gpus_on_other_nodes_and_streams_survive_node_failure(cluster, tiny_model_settings):
    def start_stream():
        return CompletionStream(cluster, max_tokens=120, **SEEDED_SAMPLING)

    def has_placement_groups():
        return any(cluster.list_resources("placement_groups", state) for state in ACTIVE_PLACEMENT_GROUP_STATES)

    with cluster.add_node() as first_node:
        model_settings = tiny_model_settings | {"device": "cuda", "tensor_parallel_size": 2, "num_replicas": 2}
        cluster.deploy({"models": [model_settings]}, FAKE_APP_IMPORT_PATH, wait=False)
        wait_until(lambda: len(cluster.list_replicas("Engine")) == 1 and cluster.get_health().is_success)
        (placement_group,) = cluster.list_resources("placement_groups", "CREATED")
        assert sum(bundle["unit_resources"]["GPU"] for bundle in placement_group["bundles"]) == 2
        assert sum("RankWorker" in " ".join(child.cmdline()) for child in first_node.children(recursive=True)) == 2
        wait_until(lambda: "GPU" in cluster.get_status()["deployments"][ENGINE_DEPLOYMENT]["message"])
        with cluster.add_node():
            cluster.wait_until_deployed()
            expected = start_stream().wait_for_result()
            streams = [start_stream() for _ in range(8)]
            wait_until(lambda: all(stream.texts for stream in streams))
            kill_node(first_node)
            assert [stream.wait_for_result() for stream in streams] == [expected] * 8
            wait_until(lambda: cluster.get_metrics()["headrace:failovers_total"], timeout_s=10)
            cluster.delete_application()
            wait_until(lambda: not has_placement_groups())
