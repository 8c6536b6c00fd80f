"""Disconnects, overload, caching and process failures, with two Engine replicas and two ingress replicas."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from benchmarks.harness.polling import wait_until
from benchmarks.soak.cases import build_cases
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.run import SoakRun, find_failures
from tests.cluster.cluster import CompletionStream
from tests.cluster.runners import CRASH_TOKEN_ID, OUT_OF_MEMORY_TOKEN_ID

API_KEYS = ["first-secret", "second-secret"]
DIRECT_INGRESS_PORTS = range(30000, 31001)  # Serve's default range


@pytest.fixture(scope="module")
def app(cluster, tiny_model_settings):
    model_settings = tiny_model_settings | {
        "num_replicas": 2,
        "max_num_seqs": 24,
        "max_queued_requests": 8,
        "max_num_batched_tokens": 64,
        "step_timeout_s": 6,
    }
    app_args = {
        "models": [model_settings],
        "ingress": {"num_replicas": 2},
        "api_keys": API_KEYS,
        "max_failovers": 1,
        "drain_timeout_s": 5,
    }
    cluster.deploy(app_args, "tests.cluster.runners:build_slow_model_app")
    return cluster


def get_ingress_urls(app):
    """Return the URL of each ingress replica, which bypasses HAProxy."""
    urls = []
    for replica in app.list_replicas("Ingress"):
        connections = psutil.Process(replica["pid"]).net_connections()
        ports = [connection.laddr.port for connection in connections if connection.status == psutil.CONN_LISTEN]
        port = next(port for port in ports if port in DIRECT_INGRESS_PORTS)
        urls.append(f"http://127.0.0.1:{port}")
    return urls


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("body_fields", "gauge"),
    [
        pytest.param({"n": 2}, "vllm:num_requests_running", id="decoding"),
        pytest.param({"prompt": [100] * 3900, "max_tokens": 190}, "vllm:num_requests_running", id="prefilling"),
        pytest.param({"n": 30}, "vllm:num_requests_waiting", id="queued"),
    ],
)
def test_disconnect_aborts_generation_and_frees_blocks(app, stream, body_fields, gauge):
    request = {"model": "tiny", "prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "cache_salt": str(stream)}
    body = json.dumps(request | body_fields | {"stream": stream}).encode()
    headers = f"host: x\r\nx-api-key: {app.api_key}\r\ncontent-length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(app.url).port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode() + body)
        wait_until(lambda: app.get_metrics()[gauge])
    wait_until(app.is_idle, timeout_s=30)  # without the abort, generation would take 80 s


def test_full_queue_rejects_only_overloading_tenant(app):
    streams = [CompletionStream(app, prompt=f"Flood {index}", n=16, max_tokens=4000) for index in range(7)]
    rejected = wait_until(lambda: [stream for stream in streams if stream.error])[0]
    assert (rejected.response.status_code, rejected.error["code"]) == (429, "overloaded")
    assert int(rejected.response.headers["retry-after"]) < 120
    # This request preempts a sequence of the first tenant, whose streams are still running.
    _, finish_reasons = CompletionStream(app, api_key=API_KEYS[1], max_tokens=3).wait_for_result()
    assert finish_reasons == {0: "length"}
    with ThreadPoolExecutor(len(streams)) as executor:
        list(executor.map(CompletionStream.disconnect, streams))
    wait_until(app.is_idle)


def test_out_of_memory_fails_request_without_restarting_replica(app):
    ranks = set(app.list_rank_processes())
    assert app.post({"model": "tiny", "prompt": [OUT_OF_MEMORY_TOKEN_ID]}).status_code == 500
    assert app.post({"model": "tiny", "prompt": "Hi", "max_tokens": 2}).status_code == 200
    assert set(app.list_rank_processes()) == ranks


def test_response_cache_is_shared_by_ingress_replicas_and_isolated_by_tenant(app):
    body = {"model": "tiny", "prompt": list(range(200, 300)), "max_tokens": 5, "temperature": 0}
    first_url, second_url = get_ingress_urls(app)

    def is_cache_reachable(url):
        return app.post(body | {"max_tokens": 1}, url=url).headers["x-cache"] == "hit"

    wait_until(lambda: is_cache_reachable(first_url) and is_cache_reachable(second_url))
    original = app.post(body, url=first_url)
    repeated = app.post(body, url=second_url)
    other_tenant = app.post(body, api_key=API_KEYS[1])
    assert [response.headers["x-cache"] for response in (original, repeated, other_tenant)] == ["miss", "hit", "miss"]
    assert original.json()["choices"] == repeated.json()["choices"]
    assert original.json()["id"] != repeated.json()["id"]
    assert other_tenant.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert app.post(body, api_key="wrong").status_code == 401
    assert not any(api_key in app.server.read_log() for api_key in API_KEYS)


def test_coalesced_generation_survives_disconnect_of_first_client(app):
    first_url, second_url = get_ingress_urls(app)
    request = {"prompt": "Shared", "max_tokens": 150}
    reference = CompletionStream(app, **request)
    leader = CompletionStream(app, url=first_url, use_cache=True, **request)
    wait_until(lambda: leader.texts)
    followers = [CompletionStream(app, url=url, use_cache=True, **request) for url in (first_url, second_url)]
    wait_until(lambda: all(follower.texts for follower in followers))
    leader.disconnect()
    assert [follower.response.headers["x-cache"] for follower in followers] == ["hit", "hit"]
    assert [follower.wait_for_result() for follower in followers] == [reference.wait_for_result()] * 2


def test_prefix_affinity_routes_each_turn_to_cached_prefix(app):
    def measure_hit_rates(chat_index):
        """Return the prefix cache hit rate of each turn after the first."""
        first_token_id = 1000 + 300 * chat_index
        prompt = list(range(first_token_id, first_token_id + 280))
        hit_rates = []
        for turn_index in range(3):
            usage = app.post({"model": "tiny", "prompt": prompt, "max_tokens": 1}).json()["usage"]
            hit_rates.append(usage["prompt_tokens_details"]["cached_tokens"] / len(prompt))
            prompt += [500 + turn_index] * 20
        return hit_rates[1:]

    with ThreadPoolExecutor(4) as executor:
        assert min(min(hit_rates) for hit_rates in executor.map(measure_hit_rates, range(8))) > 0.8


@pytest.fixture(scope="module")
def soak_results(app):
    """A short soak run, and a stream that is longer than the drain timeout of its redeploy."""
    soak = SoakRun(app, "tiny", build_cases(104, "tiny", random.Random(0)), API_KEYS, num_streams=12)
    long_stream = CompletionStream(app, max_tokens=8000)
    wait_until(lambda: long_stream.texts)
    faults = {name: fault for name, fault in FAULTS.items() if name != "frozen Engine"}  # its recovery is too slow
    soak.run_with_faults(num_requests=300, timeout_s=600, faults=faults)
    return soak, long_stream


def test_soak_has_correct_responses_and_no_leaks_under_faults(soak_results):
    soak, _ = soak_results
    rows = soak.build_rows()
    # The redeploy's `drain_timeout_s` can be too short for a long response on a slow machine.
    failures = soak.failures + find_failures(rows, num_requests=300, faults_with_server_errors=["redeploy"])
    assert failures == [], "\n".join(map(str, [*rows, soak.traffic.failure_examples]))


def test_drain_timeout_ends_stream_with_error_event(soak_results):
    _, long_stream = soak_results
    assert (long_stream.error["code"], long_stream.finish_reasons) == ("model_unavailable", {})


def test_failover_is_bounded_for_request_that_crashes_replicas(app):
    response = app.post({"model": "tiny", "prompt": [CRASH_TOKEN_ID]})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "model_unavailable")
