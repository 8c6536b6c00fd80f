"""Admission control and the autoscaling policy."""

import pickle
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from actors.engine.admission import AdmissionController
from actors.engine.autoscaling import compute_target_replicas
from actors.errors import RequestError
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest


def try_reserve(admission, reservations, tenant, num_sequences=1):
    """Return the HTTP status that the request would get."""
    request = EngineRequest("request", [SequenceRequest([1], SamplingParams())] * num_sequences, tenant)
    try:
        reservations.enter_context(admission.reserve_capacity(request))
    except RequestError as error:
        return error.status
    return 200


def test_admission_accepts_only_tenants_below_their_share_when_full():
    admission = AdmissionController(max_num_sequences=4)
    for _ in range(2):
        with ExitStack() as reservations:
            statuses = [try_reserve(admission, reservations, tenant) for tenant in "aaaaabbbcdef"]
        assert statuses == [200] * 4 + [429, 200, 200, 429, 200, 200, 429, 429]


def test_admission_counts_all_sequences_of_request():
    admission = AdmissionController(max_num_sequences=24)
    with ExitStack() as reservations:
        assert try_reserve(admission, reservations, "a", 8 * 128) == 400
        assert try_reserve(admission, reservations, "a", 20) == 200
        assert try_reserve(admission, reservations, "a", 5) == 429
        assert try_reserve(admission, reservations, "a", 4) == 200
        assert try_reserve(admission, reservations, "b", 13) == 429
        assert try_reserve(admission, reservations, "b", 12) == 200


def test_admission_error_names_size_and_limit():
    request = EngineRequest("request", [SequenceRequest([1], SamplingParams())] * 25)
    with (
        pytest.raises(RequestError, match=r"25 sequences .* limit is 24") as raised,
        AdmissionController(max_num_sequences=24).reserve_capacity(request),
    ):
        pass
    # The Engine returns the error through a Serve handle, which pickles it.
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.status, error.param) == (400, "n")


@pytest.mark.parametrize(
    ("running", "waiting", "kv_usage", "requests", "expected"),
    [(0, 0, 0, 0, 0), (0, 0, 0, 0.2, 0.2), (10, 20, 0.1, 30, 3), (2, 2, 0.8, 4, 2), (5, 0, 0.1, 5, 1)],
    ids=["idle", "brief_requests", "long_queue", "full_cache", "light"],
)
def test_autoscaling_follows_queue_length_and_kv_usage(running, waiting, kv_usage, requests, expected):
    context = SimpleNamespace(
        aggregated_metrics={"running": {"a": running}, "waiting": {"a": waiting}, "kv_usage": {"a": kv_usage}},
        total_queued_requests=0,
        total_num_requests=requests,
        config=SimpleNamespace(target_ongoing_requests=10),
    )
    assert compute_target_replicas(context)[0] == pytest.approx(expected)
