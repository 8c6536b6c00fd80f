"""The soak test's checks, against the real routes with a fake engine. tests/cluster runs the soak test itself."""

import json
import random
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

from actors.errors import RequestError, make_unavailable_error
from benchmarks.soak import responses
from benchmarks.soak.cases import INVALID_FIELDS, build_cases, iter_requests
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.feature_cases import build_feature_cases
from benchmarks.soak.responses import Response, Termination, Verdict
from benchmarks.soak.run import COUNT_COLUMNS, FLOOD_FAULT, SHUTDOWN_FAULT, find_failures, find_resource_leaks
from benchmarks.soak.traffic import NO_FAULT, TrafficGenerator
from tests.api.fake_server import run_server
from tests.processing.fake_engine import HANG

OUTPUT_TEXT = "One two three, and a 龜."


@pytest.fixture(scope="module")
def server(smollm_directory):
    with run_server({"tiny": smollm_directory}) as server:
        yield server


@pytest.fixture
def engine_client(server):
    engine_client = server.engine_clients["tiny"]
    engine_client.reset()
    engine_client.set_output(OUTPUT_TEXT)
    return engine_client


@pytest.fixture
def traffic(server, engine_client):
    """A generator with one baseline of 10 to 19 output tokens for each API, both streaming and non-streaming."""
    case_by_api_mode = {}
    for case in build_cases(312, "tiny", random.Random(0)):
        body = case.body_template
        if case.case_type == "text" and '_tokens": 1' in body and '_tokens": 1,' not in body:
            case_by_api_mode[case.path, '"stream": true' in body] = case
    assert len(case_by_api_mode) == 8
    traffic = TrafficGenerator(server.url, "tiny", list(case_by_api_mode.values()), num_streams=4, seed=0)
    traffic.record_baseline(traffic.cases)
    return traffic


def count_verdicts(traffic, **request_fields):
    traffic.verify_against_baseline(replace(case, **request_fields) for case in traffic.cases)
    return {name: count for name, count in traffic.counts_by_fault.pop(NO_FAULT).items() if name != "requests"}


def test_soak_verdict_is_independent_of_chunking_and_cache_hits(server, engine_client):
    traffic = TrafficGenerator(server.url, "tiny", build_cases(104, "tiny", random.Random(0)), num_streams=4, seed=0)
    traffic.record_baseline(traffic.cases)
    engine_client.tokens_per_output = 3
    engine_client.num_cached_tokens = 5
    assert count_verdicts(traffic, cache_salt="a", schema_nonce="b") == {Verdict.CORRECT: 104}
    assert traffic.failure_examples == {}


@pytest.mark.parametrize(
    ("outputs", "expected_verdicts"),
    [
        pytest.param([OUTPUT_TEXT.replace("two", "too")], {Verdict.INCORRECT: 8}, id="changed_token"),
        pytest.param([OUTPUT_TEXT.replace(" two", "")], {Verdict.INCORRECT: 8}, id="missing_token"),
        pytest.param([OUTPUT_TEXT.replace(" two", " two two")], {Verdict.INCORRECT: 8}, id="repeated_token"),
        pytest.param(["One two"], {Verdict.INCORRECT: 8}, id="early_finish"),
        pytest.param(["One two", make_unavailable_error("Gone.")], {Verdict.SERVER_ERROR: 8}, id="server_error"),
        pytest.param(
            ["One too", RequestError("Gone.", 500)],
            {Verdict.SERVER_ERROR: 4, Verdict.INCORRECT: 4},
            id="changed_token_then_server_error",
        ),
        pytest.param([RequestError("Bad.")], {Verdict.INCORRECT: 8}, id="spurious_client_error"),
        pytest.param(["One", HANG], {Verdict.TIMED_OUT: 8}, id="hang"),
    ],
)
def test_soak_detects_faulty_engine_output(traffic, engine_client, monkeypatch, outputs, expected_verdicts):
    monkeypatch.setattr(responses, "REQUEST_TIMEOUT_S", 0.1 if HANG in outputs else 60)
    engine_client.set_output(outputs)
    assert count_verdicts(traffic) == expected_verdicts


def test_soak_invalid_fields_are_rejected_by_every_api(server, traffic):
    for case in traffic.cases:
        for fields in INVALID_FIELDS:
            response = server.http.post(case.path, json=json.loads(case.body_template) | fields)
            assert response.status_code in (400, 404), (case.path, list(fields))


def test_soak_continues_stored_response_and_detects_its_loss(server, engine_client):
    cases = build_feature_cases(30, "tiny", random.Random(0))
    case = next(case for case in cases if case.first_turn and "image" not in case.first_turn.body_template)
    traffic = TrafficGenerator(server.url, "tiny", [case], num_streams=1, seed=0)
    traffic.record_baseline([case])
    assert count_verdicts(traffic) == {Verdict.CORRECT: 1}
    unstored_body = json.dumps(json.loads(case.first_turn.body_template) | {"store": False})
    unstored_turn = replace(case.first_turn, body_template=unstored_body)
    assert count_verdicts(traffic, first_turn=unstored_turn) == {Verdict.NOT_FOUND: 1}


def test_soak_verifies_partial_response_after_disconnect(traffic):
    def classify_text(text):
        body = b'data: {"choices":[{"index":0,"text":"%b"}]}\n\ndata: {"choi' % text
        response = Response(traffic.cases[0], status=200, body=body, termination=Termination.CLIENT_DISCONNECT)
        return response.classify({"status": "200", "/choices[0]/text": "One two"})

    assert classify_text(b"One") is Verdict.DISCONNECTED
    assert classify_text(b"two") is Verdict.INCORRECT


def test_soak_detects_missing_final_event_and_wrong_model_name(server, traffic):
    for case in traffic.cases:
        body = server.http.post(case.path, content=case.encode_body()).content
        response = Response(case, status=200, body=body, termination=Termination.COMPLETED)
        expected = response.flatten_content()
        if b"\n\n" in body:
            assert response.classify(expected) is Verdict.CORRECT
            assert replace(response, body=b": keep-alive\n\n" + body).classify(expected) is Verdict.CORRECT
            assert replace(response, body=body.replace(b'"tiny"', b'"other"')).classify(expected) is Verdict.INCORRECT
            final_event_offset = body.rindex(b"\n\n", 0, -2) + 2
            assert replace(response, body=body[:final_event_offset]).classify(expected) is Verdict.TRUNCATED


def test_soak_requests_cover_each_client_behavior_and_mostly_miss_response_cache():
    rng = random.Random(0)
    requests = list(islice(iter_requests(build_cases(13, "tiny", rng), ["a", "b"], rng), 1000))
    for field_name in ("is_slow_client", "disconnect_after_s", "schema_nonce"):
        assert 10 < sum(bool(getattr(request, field_name)) for request in requests) < 200
    assert sum(not (request.cache_salt or request.cache_control) for request in requests) < 300


@pytest.mark.parametrize(
    ("window", "counts", "expected_failure"),
    [
        (SHUTDOWN_FAULT, {"refused": 5}, None),
        (NO_FAULT, {"refused": 1}, "got a server error"),
        ("killed rank", {"refused": 1}, "got a server error"),
        ("killed cache", {"struck": 0}, "no request was affected"),
        ("redeploy", {"not found": 1}, None),
        ("killed rank", {"not found": 1}, "stored responses were not found"),
        (FLOOD_FAULT, {"refused": 1}, "got a server error"),
        ("all", {"cut": 1}, "were cut"),
        ("all", {"cache hits": 60}, "hit the response cache"),
        ("all", {"requests": 99}, "timed out"),
    ],
)
def test_soak_fails_on_error_or_inconclusive_run(window, counts, expected_failure):
    row_by_window = {
        name: dict.fromkeys(COUNT_COLUMNS, 0) | {"window": name, "struck": 1, "requests": 100}
        for name in (*FAULTS, FLOOD_FAULT, SHUTDOWN_FAULT, NO_FAULT, "all")
    }
    row_by_window[window] |= counts
    failures = find_failures(list(row_by_window.values()), num_requests=100)
    if expected_failure is None:
        assert failures == []
    else:
        (failure,) = failures
        assert expected_failure in failure


def test_soak_reports_resource_leak():
    initial_usage = {"Ingress": Counter(processes=2, MB=400, files=100)}
    assert find_resource_leaks(initial_usage, {"Ingress": Counter(processes=2, MB=420, files=105)}) == []
    assert len(find_resource_leaks(initial_usage, {"Ingress": Counter(processes=3, MB=500, files=200)})) == 3
