"""`headrace check` and `headrace chat`, run in the test process."""

import io
import json
import sys

import pytest

from serve_app.cli import SUBCOMMAND_DESCRIPTIONS, main
from serve_app.client import ServerClient
from tests.worker.checkpoints import save_checkpoint


@pytest.fixture
def run_headrace(monkeypatch, capsys):
    def run_command(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return run_command


@pytest.fixture
def set_response_events(monkeypatch):
    def set_events(*events):
        """Respond to every request with `events`. Return the list to which request bodies are appended."""
        request_bodies = []
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

        def open_fake_response(self, path, body, timeout_s):
            request_bodies.append(body)
            return io.BytesIO(stream)

        monkeypatch.setattr(ServerClient, "open", open_fake_response)
        return request_bodies

    return set_events


def make_chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


@pytest.mark.parametrize("subcommand", SUBCOMMAND_DESCRIPTIONS)
def test_main_passes_argv_to_subcommand(subcommand, capsys):
    process_argv = sys.argv.copy()
    with pytest.raises(SystemExit, match="0"):
        main([subcommand, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: headrace {subcommand} ")
    assert sys.argv == process_argv


def test_check_reports_capacity_without_weights(run_headrace, smollm_directory, tmp_path):
    save_checkpoint(tmp_path, tokenizer=smollm_directory)
    (tmp_path / "model.safetensors").unlink()
    arguments = ["check", tmp_path, "--device=cpu", "--max-num-seqs=2"]
    assert "holds 1,024 tokens, and a context up to 512" in run_headrace(*arguments).out
    with pytest.raises(SystemExit, match="out of memory"):
        run_headrace(*arguments, "--kv-cache-memory-bytes=9999G")
    with pytest.raises(SystemExit, match="hermes"):
        run_headrace(*arguments, "--tool-call-parser=x")


def test_chat_keeps_history_and_strips_control_characters(run_headrace, set_response_events):
    request_bodies = set_response_events(
        make_chunk(reasoning="Hm"), make_chunk(content="Hi\x1b[2J"), make_chunk("stop")
    )
    captured = run_headrace("chat", "--model=m", stdin="a\n\nb\n")
    assert captured.out == "Hi[2J\n" * 2
    assert captured.err == "Hm" * 2
    assert [message["content"] for message in request_bodies[1]["messages"]] == ["a", "Hi\x1b[2J", "b"]


@pytest.mark.parametrize(
    ("last_event", "expected_message"),
    [({}, "without a finish_reason"), ({"error": {"message": "No replica"}}, "No replica")],
)
def test_chat_exits_with_error_on_failed_stream(
    run_headrace, set_response_events, capsys, last_event, expected_message
):
    set_response_events(make_chunk(content="Hi"), last_event)
    with pytest.raises(SystemExit, match="1"):
        run_headrace("chat", "--model=m", "-q", "a")
    assert expected_message in capsys.readouterr().err
