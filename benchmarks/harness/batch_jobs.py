"""Runs and interrupts `headrace run-batch`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from serve_app.client import Json


def build_batch_command(input_path: Path, output_path: Path, *flags: str) -> list[str]:
    return [sys.executable, "-m", "serve_app.cli", "run-batch", "-i", str(input_path), "-o", str(output_path), *flags]


def write_batch_file(input_path: Path, url: str, bodies: list[Json]) -> None:
    lines = [json.dumps({"custom_id": str(index), "url": url, "body": body}) for index, body in enumerate(bodies)]
    input_path.write_text("\n".join(lines))


def run_batch_command(command: list[str]) -> float:
    """Run `command`, and return the duration of its requests in seconds, which excludes start-up."""
    summary = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
    (elapsed_s,) = re.findall(r"ran for ([\d.]+) s", summary)
    return float(elapsed_s)


def kill_after_progress(command: list[str], num_lines: int, signal_number: int = signal.SIGKILL) -> int:
    """Run `command`, signal it once its progress bar shows `num_lines`, and return its exit code.

    This returns only when the job's child processes, which share its stderr, have exited too.
    """
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TQDM_MININTERVAL": "0"}
    ) as job:
        assert job.stderr
        for line in job.stderr:  # text mode also splits at the bar's carriage returns
            progress = re.search(r"\| (\d+)/\d+ ", line)
            if progress and int(progress[1]) >= num_lines:
                job.send_signal(signal_number)
                break
        job.stderr.read()
    return job.returncode


def read_response_bodies(output_path: Path) -> list[Json]:
    return [json.loads(line)["response"]["body"] for line in output_path.read_bytes().splitlines()]


def read_choices(output_path: Path) -> list[Json]:
    return [body["choices"] for body in read_response_bodies(output_path)]
