import json
import random

import pytest

from serve_app.bench import report, runs
from serve_app.bench.load import ArrivalPattern, RequestResult
from serve_app.cli.serve import find_free_port
from serve_app.client import ServerClient, SSEDecoder

BODY = {"stream": True, "max_tokens": 5}
HANG_TIMEOUT_S = 0.3
RESPONSES_EVENTS = [
    {"type": "response.created", "response": {"status": "in_progress", "usage": None, "error": None}},
    {"type": "response.output_text.delta", "delta": "hi"},
    {"type": "response.output_text.done", "text": "hi"},
    {"response": {"status": "incomplete", "text": {}, "usage": {"input_tokens": 7, "output_tokens": 5}}},
]
MESSAGES_EVENTS = [
    {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 0}}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}},
    {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 5}},
    {"type": "message_stop"},
]
COMPLETIONS_EVENTS = [
    {"choices": [{"index": 0, "text": "hi", "finish_reason": "length"}]},
    {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}},
]


def send_request(url, **fields):
    timeout_s = HANG_TIMEOUT_S if fields.get("behavior") == "hang" else 60
    (result,) = runs.run_requests(ServerClient(url, timeout_s=timeout_s), [BODY | fields], ArrivalPattern(), "")
    return result


@pytest.mark.parametrize("url_suffix", ["", "/", "/v1", "/v1/"])
def test_request_counts_tokens_from_usage_and_skips_role_chunk(mock_url, url_suffix):
    result = send_request(mock_url + url_suffix)
    assert (result.error, result.input_tokens, result.output_tokens) == (None, 7, 5)
    assert result.chunk_texts == ["two wörds", " and more"]


def test_request_counts_tokens_of_non_streaming_response(mock_url):
    result = send_request(mock_url, stream=False)
    assert (result.error, result.output_tokens, result.chunk_times) == (None, 5, [])


@pytest.mark.parametrize("events", [RESPONSES_EVENTS, MESSAGES_EVENTS, COMPLETIONS_EVENTS])
def test_request_parses_events_of_every_api(mock_url, events):
    result = send_request(mock_url, behavior="replay", events=events)
    assert (result.error, result.input_tokens, result.output_tokens, result.chunk_texts) == (None, 7, 5, ["hi"])


@pytest.mark.parametrize(
    ("behavior", "expected_error"),
    [
        ("reject", "429"),
        ("error_event", "engine died"),
        ("no_finish_reason", "no finish"),
        ("no_usage", "no usage"),
        ("hang", "Timeout"),
    ],
)
def test_failed_request_reports_cause_and_adds_no_tokens(mock_url, behavior, expected_error):
    result = send_request(mock_url, behavior=behavior)
    assert expected_error in result.error
    assert report.summarize_results([result])["tokens/s"] == 0


def test_request_to_closed_port_fails():
    assert "Refused" in send_request(f"127.0.0.1:{find_free_port()}").error


@pytest.mark.parametrize("closed_loop", [False, True])
def test_concurrency_is_limited_to_num_streams(mock_url, closed_loop):
    results = runs.run_requests(ServerClient(mock_url), [BODY] * 7, ArrivalPattern(3, closed_loop), "")
    assert not any(result.error for result in results)
    concurrencies = [
        sum(other.start_time <= result.start_time < other.end_time for other in results) for result in results
    ]
    assert max(concurrencies) == 3


def test_poisson_arrivals_do_not_wait_for_responses(mock_url):
    client = ServerClient(mock_url, timeout_s=HANG_TIMEOUT_S)
    results = runs.run_requests(client, [BODY | {"behavior": "hang"}] * 4, ArrivalPattern(request_rate=1000), "")
    assert max(result.start_time for result in results) < min(result.end_time for result in results)


def test_summary_computes_metrics_from_successful_results():
    successful = RequestResult(start_time=0, end_time=3, input_tokens=9, output_tokens=5, chunk_times=[1, 1.5, 3])
    failed = RequestResult(start_time=0, end_time=10, error="disconnected", output_tokens=99, chunk_times=[9])
    row = report.summarize_results([successful, failed])
    assert (row["failed"], row["tokens/s"], row["out"]) == (1, 0.5, 5)
    assert (row["first p50 ms"], row["token p50 ms"], row["gap p50 ms"]) == (1000, 500, 1000)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_sse_decoder_is_independent_of_chunk_boundaries(newline):
    events = [{"text": "data: 龜\n"}, {"text": "[DONE]"}, {}]
    lines = [": comment", "event: delta", *(f"data: {json.dumps(event, ensure_ascii=False)}" for event in events)]
    stream = "".join(line + 2 * newline for line in [*lines, "data: [DONE]"]).encode()
    rng = random.Random(0)
    for _ in range(100):
        offsets = sorted(rng.sample(range(len(stream)), rng.randint(0, 30)))
        chunks = [stream[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
        decoder = SSEDecoder()
        assert [event for chunk in chunks for event in decoder.feed(chunk)] == events
        assert decoder.is_done
