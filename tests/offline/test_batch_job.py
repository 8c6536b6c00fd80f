"""`headrace run-batch`: on a fake engine in this process, and as a command that is killed."""

import contextlib
import itertools
import json
import os
import random
import resource
import signal
import subprocess
import tracemalloc
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from actors.errors import RequestError, make_unavailable_error
from benchmarks.harness.batch_jobs import build_batch_command, kill_after_progress, read_choices
from serve_app.cli import main
from serve_app.offline import batch_format, batch_job
from serve_app.offline.batch_format import BatchFileError
from serve_app.offline.batch_journal import BatchJournal
from tests.processing.fake_engine import FakeEngineClient


class FakeLocalClient(FakeEngineClient):
    """Records the prompts, and fails once it has received `max_requests`."""

    def __init__(self, directory):
        super().__init__(directory)
        self.max_concurrency = 2
        self.model_info = SimpleNamespace(fingerprint="weights")
        self.receive_outputs = contextlib.nullcontext
        self.prompts = []
        self.max_requests = None
        self.errors = []  # raised by the next requests

    def start(self, settings):
        self.settings = settings
        (self.model_settings,) = settings.models
        return self

    def wait_until_loaded(self, concurrent_task):
        return concurrent_task()

    def close(self):
        pass

    async def submit_request(self, request, cache_policy):
        if len(self.prompts) == self.max_requests:
            raise make_unavailable_error("The engine has failed.")
        if self.errors:
            raise self.errors.pop()
        stream = await super().submit_request(request, cache_policy)
        self.prompts.append(self.prompt_text)
        return stream


@pytest.fixture
def engine(tiny_directory, monkeypatch):
    client = FakeLocalClient(tiny_directory)
    monkeypatch.setattr(batch_job, "LocalEngineClient", client.start)
    monkeypatch.setattr("gc.set_threshold", lambda threshold: None)
    return client


@pytest.fixture
def run_batch(engine, tiny_directory, tmp_path):
    def run_command(lines, *flags):
        (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
        output_path = tmp_path / "out.jsonl"
        files = ["-i", str(tmp_path / "in.jsonl"), "-o", str(output_path)]
        main(["run-batch", *files, "--model", str(tiny_directory), *map(str, flags)])
        return [json.loads(line) for line in output_path.read_bytes().splitlines()]

    return run_command


@pytest.fixture
def interrupted_lines(run_batch, engine):
    """The input of a job that has failed after 6 of its 20 requests."""
    lines = [make_line(str(index)) for index in range(20)]
    engine.max_requests = 6
    with pytest.raises(SystemExit, match="same command to resume"):
        run_batch(lines)
    engine.max_requests = None
    return lines


def list_errors(results):
    return [result["error"] for result in results]


def make_line(custom_id, url="/v1/completions", method="POST", **fields):
    body = {"prompt": f"prompt {custom_id}", **fields}
    return json.dumps({"custom_id": custom_id, "method": method, "url": url, "body": body}).encode()


def test_bad_lines_get_error_lines_and_harm_no_other(run_batch, monkeypatch):
    monkeypatch.setattr(batch_format, "MAX_LINE_BYTES", 10**6)
    monkeypatch.setenv("HEADRACE_API_KEYS", "not needed")
    bad_lines = {
        b"{oops": "malformed",
        b"[]": "Expected `object`",
        b'{"custom_id": "\xff"}': "The line is invalid",
        b'{"custom_id": "deep", "body": ' + b"[" * 10**5: "The line is invalid",
        b"x" * (3 * 10**6): "larger than",
        b'{"custom_id": "no body", "url": "/v1/completions"}': "`body`",
        make_line(None): "`custom_id` is missing",
        make_line("first"): "same `custom_id`",
        make_line("get", method="GET"): "`method`",
        make_line("route", url="/v1/absent"): "Not Found",
        make_line("page", url="/health"): "Method Not Allowed",
        make_line("range", temperature=-1): "`temperature`",
        make_line("name", model="absent"): "does not exist",
    }
    lines = [b"\xef\xbb\xbf" + make_line("first") + b"\r", b" ", *bad_lines, make_line(7, stream=True)]
    first, *errors, last = run_batch(lines)
    for result, custom_id in ((first, "first"), (last, 7)):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (custom_id, None, 200)
        assert result["response"]["body"]["choices"][0]["text"] == "ok"
    for line_number, (result, fragment) in enumerate(zip(errors, bad_lines.values(), strict=True), 3):
        assert fragment in result["error"]["message"]
        assert result["error"]["line"] == line_number


def test_resumed_job_loses_and_repeats_no_line(run_batch, engine, tmp_path):
    lines = [make_line(str(index)) for index in range(20)]
    for engine.max_requests in (6, 14):
        with pytest.raises(SystemExit, match="same command to resume"):
            run_batch(lines)
        assert not (tmp_path / "out.jsonl").exists()
    with pytest.raises(SystemExit, match="input file differs"):
        run_batch(lines[1:])
    engine.model_info.fingerprint = "other weights"
    with pytest.raises(SystemExit, match="model differs"):
        run_batch(lines)
    engine.model_info.fingerprint = "weights"
    engine.max_requests = None
    results = run_batch(lines)
    assert [(result["custom_id"], result["error"]) for result in results] == [(str(index), None) for index in range(20)]
    assert len(engine.prompts) <= 20 + 2 * engine.max_concurrency  # only requests that were in flight ran again
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_requests_with_shared_prefix_run_consecutively(run_batch, engine):
    generator = random.Random(0)
    prompts = [f"{'common ' * 100}{generator.choice('abc') * 300} question {index}" for index in range(30)]
    run_batch([make_line(index, prompt=prompt) for index, prompt in enumerate(prompts)])
    assert len(list(itertools.groupby(prompt[:1000] for prompt in engine.prompts))) == 3


def test_line_with_lone_surrogate_runs_and_line_with_nan_keeps_custom_id(run_batch, engine, capsys):
    cut, missing = run_batch([make_line("cut", prompt="a\ud83d"), make_line("missing", prompt=float("nan"))])
    assert (cut["error"], engine.prompts) == (None, ["a\ufffd"])
    assert (missing["custom_id"], missing["response"]) == ("missing", None)
    assert "The first error is in line 2: The line is invalid" in capsys.readouterr().out


def test_every_generation_route_runs_and_stores_no_response(run_batch):
    messages = [{"role": "user", "content": "hi"}]
    results = run_batch(
        [
            make_line("responses", "/v1/responses", prompt=None, input="hi"),
            make_line("messages", "/v1/messages", prompt=None, messages=messages, max_tokens=5),
            make_line("tokenize", "/tokenize"),
            make_line("invalid", "/v1/messages", prompt=None),
        ]
    )
    assert [result["response"]["status_code"] for result in results] == [200, 200, 200, 400]
    assert results[0]["response"]["body"]["store"] is False


def test_request_of_failed_step_runs_again(run_batch, engine):
    engine.errors = [RequestError("The model ran out of memory.", 500)] * 2
    assert list_errors(run_batch([make_line("a"), make_line("b")])) == [None, None]
    engine.errors = [RequestError("The model ran out of memory.", 500)] * 2
    assert run_batch([make_line("a")])[0]["response"]["status_code"] == 500


def test_resumed_job_retries_rejected_requests(run_batch, engine):
    lines = [make_line(index) for index in range(20)]
    engine.errors = [RequestError("The prompt exceeds max_model_len.")]
    engine.max_requests = 6
    with pytest.raises(SystemExit):
        run_batch(lines)
    engine.max_requests = None
    assert list_errors(run_batch(lines)) == [None] * 20


def test_resumed_job_accepts_other_line_endings_but_no_other_template(run_batch, interrupted_lines, engine):
    with pytest.raises(SystemExit, match="setting chat_template differs"):
        run_batch(interrupted_lines, "--chat-template", "{{ messages }}")
    interrupted_lines[0] = b"\xef\xbb\xbf" + interrupted_lines[0]
    assert list_errors(run_batch([*(line + b"\r" for line in interrupted_lines), b""])) == [None] * 20
    assert len(engine.prompts) <= 20 + engine.max_concurrency


@pytest.mark.parametrize("num_kept_bytes", [50, 10_000])
def test_truncated_journal_is_reported(run_batch, interrupted_lines, tmp_path, num_kept_bytes):
    os.truncate(tmp_path / "out.jsonl.progress", num_kept_bytes)
    with pytest.raises(SystemExit, match="Delete it to start again"):
        run_batch(interrupted_lines)


def test_job_resumes_after_journal_write_fails(run_batch, tmp_path):
    lines = [make_line(index) for index in range(40)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"disk's space"):
            run_batch(lines)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "out.jsonl.progress").exists()
    assert [(result["custom_id"], result["error"]) for result in run_batch(lines)] == [
        (index, None) for index in range(40)
    ]


def test_job_resumes_after_output_write_fails_and_keeps_file_mode(run_batch, engine, tmp_path):
    output_path = tmp_path / "out.jsonl"
    output_path.touch(0o600)
    with patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(SystemExit, match="No space"):
        run_batch([make_line("a")])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.progress"]
    assert list_errors(run_batch([make_line("a")])) == [None]
    assert (len(engine.prompts), output_path.stat().st_mode & 0o777) == (1, 0o600)


def test_input_is_read_from_stdin(run_batch, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, make_line("piped"))
    os.close(write_descriptor)
    with open(read_descriptor) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert [result["custom_id"] for result in run_batch([], "-i", "-")] == ["piped"]


def test_output_that_is_input_or_pipe_or_url_is_rejected(run_batch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    descriptors = os.pipe()
    for output in ("in.jsonl", "-", ".", f"/dev/fd/{descriptors[1]}"):
        with pytest.raises(SystemExit, match="regular file other than the input"):
            run_batch([make_line("a")], "-o", output)
    os.close(descriptors[0])
    os.close(descriptors[1])
    with pytest.raises(SystemExit):
        run_batch([make_line("a")], "-o", "s3://bucket/out.jsonl")
    assert "not a URL" in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [make_line("a")]


def test_journal_rejects_second_job(tmp_path):
    with contextlib.closing(BatchJournal(tmp_path / "journal")), pytest.raises(BatchFileError, match="another"):
        BatchJournal(tmp_path / "journal")


def test_journal_memory_does_not_grow_with_input(tmp_path):
    with contextlib.closing(BatchJournal(tmp_path / "journal")) as journal:
        tracemalloc.start()
        try:
            journal.load_input(make_line(index) for index in range(3000))
            for request in journal.iter_pending_requests():
                journal.record_result(request, request.body, status=200)
            num_results = sum(1 for _ in journal.iter_results())
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert num_results == 3000
    assert peak_bytes < 100_000


@pytest.mark.slow
def test_killed_command_gives_same_output(tiny_directory, tmp_path):
    input_path = tmp_path / "in.jsonl"
    output_path = tmp_path / "out.jsonl"
    input_path.write_bytes(b"\n".join(make_line(index, seed=index, max_tokens=20) for index in range(400)))
    flags = ["--model", str(tiny_directory), "--max-num-seqs", "4", "--device", "cpu", "--cpus-per-rank", "1"]
    command = build_batch_command(input_path, output_path, *flags)
    assert kill_after_progress(command, 50) == -signal.SIGKILL
    log_path = tmp_path / "out.jsonl.progress-wal"
    os.truncate(log_path, log_path.stat().st_size - 20_001)  # as after a power failure
    assert kill_after_progress(command, 150, signal.SIGINT) == 128 + signal.SIGINT
    assert kill_after_progress(command, 250) == -signal.SIGKILL
    subprocess.run(command, check=True)
    resumed_choices = read_choices(output_path)
    subprocess.run(command, check=True)
    assert len(resumed_choices) == 400
    assert resumed_choices == read_choices(output_path)
