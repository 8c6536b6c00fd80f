import json
import runpy
import shlex
import signal
import sys

import psutil
import pytest

from benchmarks import compare, ingress
from benchmarks.dummy_tokenizer import write_tokenizer
from benchmarks.harness import servers
from benchmarks.width import matrix
from serve_app.bench import load
from serve_app.bench.load import ArrivalPattern, RequestResult
from serve_app.bench.workloads import Workload
from serve_app.cli.serve import find_free_port
from serve_app.processing.tokenizer import Tokenizer

BENCHMARKS_DIRECTORY = servers.ROOT / "benchmarks"


@pytest.fixture
def run_benchmark(monkeypatch, tmp_path):
    """A function that runs a benchmark module in this process and returns the rows of its JSON report."""
    monkeypatch.setattr(load, "METRICS_LAG_S", 0)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    report_path = tmp_path / "report.json"

    def run_module(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--json", str(report_path), *arguments])
        runpy.run_path(str(BENCHMARKS_DIRECTORY / f"{name}.py"), run_name="__main__")
        return json.loads(report_path.read_text())["rows"]

    return run_module


@pytest.fixture
def mock_peer_arguments(mock_command):
    return ["--servers", "mock", "--peer-command", f"{shlex.join(mock_command)} {{port}}"]


@pytest.mark.parametrize("name", ["latency", "throughput"])
def test_json_mode_reports_with_and_without_schemas(run_benchmark, mock_url, name, capsys):
    rows = run_benchmark(name, "--url", mock_url, "--json-mode", "--streams", "1")
    assert [(row["work"], row["out"], row["tokens/pass"]) for row in rows] == [
        ("records, no schema", 128, 4),
        ("records", 128, 4),
    ]
    assert "tokens/s" in capsys.readouterr().out


def test_throughput_exits_with_error_when_requests_fail(run_benchmark, mock_url):
    with pytest.raises(SystemExit, match="too busy"):
        run_benchmark("throughput", "--url", mock_url, "--extra", '{"behavior": "reject"}')


def test_compare_starts_and_measures_peer(run_benchmark, mock_peer_arguments):
    rows = run_benchmark("compare", *mock_peer_arguments, "--streams", "2")
    assert [(row["server"], row["work"], row["failed"]) for row in rows] == [
        ("mock", "text", 0),
        ("mock", "records", 0),
    ]


def test_compare_speedup_uses_median_round_and_fastest_successful_peer():
    def make_row(server, throughput, work="text", num_failed=0, startup_s=None):
        row = {"work": work, "streams": 1, "server": server}
        return row | {"tokens/s": throughput, "failed": num_failed, "start s": startup_s}

    rows = [
        make_row("headrace", 90, startup_s=20),
        make_row("headrace", 500, startup_s=12),
        make_row("headrace", 100, startup_s=31),
        make_row("a", 50),
        make_row("b", 20),
        make_row("c", 80, num_failed=1),
        make_row("headrace+drafts", 300, work="records"),
    ]
    headrace_row, *_, speculative_row = compare.aggregate_rounds(rows)
    assert headrace_row["start s"] == 20
    assert (headrace_row["tokens/s"], headrace_row["x best peer"], speculative_row["x plain text"]) == (100, 2, 3)
    assert "x best peer" not in speculative_row


def test_width_runs_each_case_of_group(run_benchmark, mock_peer_arguments):
    rows = run_benchmark("width/__main__", "options", *mock_peer_arguments)
    assert [(row["case"], row["failed"]) for row in rows] == [(case.name, 0) for case in matrix.CASE_GROUPS["options"]]


def test_width_multi_turn_chat_extends_previous_turn():
    case = matrix.Case("", arrivals=ArrivalPattern(2), num_requests=6, is_multi_turn=True)
    chats = [body["messages"] for body in matrix.build_request_bodies(case, Workload(), "m")]
    assert [message["role"] for message in chats[5]] == ["user", "assistant", "user", "assistant", "user"]
    assert chats[5][:3] == chats[3]
    assert chats[4][0] != chats[5][0]


def test_width_speedup_inverts_latency_and_ignores_incomparable_peers():
    def make_row(server, latency_ms, input_tokens, num_failed=0):
        row = {"case": "", "figure": matrix.LATENCY_METRIC, "server": server}
        return row | {"value": latency_ms, "in": input_tokens, "failed": num_failed}

    rows = [
        make_row("headrace", 10, input_tokens=100),
        make_row("a", 30, input_tokens=95),
        make_row("b", 20, input_tokens=100),
        make_row("short", 1, input_tokens=30),
        make_row("c", None, input_tokens=0, num_failed=3),
    ]
    matrix.add_speedups(rows)
    assert [row.get("x best peer") for row in rows] == [2, None, None, None, None]


def test_run_server_kills_orphans_on_exit(mock_command):
    port = find_free_port()
    with servers.run_server(["sh", "-c", f"(sleep 600 &); exec {shlex.join(mock_command)} {port}"], port) as server:
        processes = server.list_processes()
    assert len(processes) == 2
    _, remaining = psutil.wait_procs(processes, timeout=2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining)


def test_run_server_reports_early_exit_with_log():
    command = ["sh", "-c", "echo no such model; exit 1"]
    with pytest.raises(servers.ServerError, match="no such model"), servers.run_server(command, find_free_port()):
        pass


def test_run_server_reports_health_timeout():
    server_context = servers.run_server(["sleep", "600"], find_free_port(), timeout_s=0.05)
    with pytest.raises(servers.ServerError, match=r"not healthy after 0\.05 s"), server_context:
        pass


def test_engine_benchmark_finishes_every_sequence_on_fake_runner(run_benchmark):
    (row,) = run_benchmark("engine", "--fake", "--streams", "5", "--output-tokens", "9")
    assert (row["requests"], row["failed"], row["out"], row["tokens/pass"]) == (5, 0, 9, 1)


def test_ingress_delay_is_measured_from_step_of_each_word():
    # The words identify 10 ms steps in a 40 ms cycle. The first chunk starts the window and is excluded.
    result = RequestResult(0, end_time=8.1, chunk_times=[8.001, 8.023, 8.043], chunk_texts=[" a", " b c", " a"])
    row = ingress.summarize_delivery([result], ["a", "b", "c", "d"])
    assert row["delivered/s"] == pytest.approx(3 / 0.099)
    assert (row["delay p50 ms"], row["delay p99 ms"]) == pytest.approx((3, 12.8))


def test_dummy_tokenizer_decodes_every_id_and_preserves_prompt_length(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"vocab_size": 9000}}')
    write_tokenizer(tmp_path, tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert all(map(tokenizer.get_token_bytes, range(9000)))
    assert not tokenizer.get_token_bytes(9000)
    prompt = next(Workload(api="completions", input_tokens=1000, seed=5).iter_request_bodies(""))["prompt"]
    assert len(tokenizer.encode(prompt)) == pytest.approx(1000, rel=0.1)
