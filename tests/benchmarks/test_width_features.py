from dataclasses import replace

import pytest

from benchmarks.width import clients, features
from benchmarks.width.cases import CASES
from benchmarks.width.features import Timing


def test_every_case_has_two_sizes_and_a_comparison():
    for name in {case.name for case in CASES}:
        small, large = (case for case in CASES if case.name == name)
        assert small.measurement != large.measurement
        assert small.baseline or small.peer
        assert small.measurement != small.baseline


def test_select_cases_matches_whole_name_parts_and_servers():
    def select_names(*names):
        return {case.name for case in features.select_cases(list(names))}

    assert select_names("tls", "stored/get") == {"tls", "tls/handshakes", "stored/get"}
    assert select_names("gpt2") == {"fallback/gpt2"}
    assert "LLM/score" in select_names("reranker")
    with pytest.raises(ValueError, match="no case matches 'tl'"):
        select_names("tl")


def test_time_measurement_sums_usage_of_concurrent_streams(mock_url):
    measurement = features.select_cases(["handle/stream"])[1].measurement
    measurement = replace(measurement, load=replace(measurement.load, num_rounds=1, num_warmup_rounds=0))
    with clients.open_http_client(mock_url, {}) as client:
        timing = features.time_measurement(measurement, client, prompts_path=None)
    assert timing.num_output_tokens == 16 * 256


@pytest.mark.parametrize(
    ("peer_timing", "expected_ratio"),
    [(Timing(30, 95, 48), 3), (Timing(30, 50, 48), None), (Timing(30, 100, 20), None), (None, None)],
)
def test_build_row_compares_peer_only_on_equal_work(peer_timing, expected_ratio):
    case, _ = features.select_cases(["lora/static"])
    timings = {case.measurement: Timing(10, 100, 48), case.baseline: Timing(8, 100, 48), case.peer: peer_timing}
    row = features.build_row(case, timings)
    assert (row["x baseline"], row.get("x peer")) == (0.8, expected_ratio)
    assert features.build_row(case, timings | {case.baseline: None})["failed"] == 1
