"""The CUDA kernels' logprob error at published models' real widths. Without a GPU, each case takes minutes."""

import json
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "quantization"),
    [("gpt-oss-20b", "none"), ("llama-3.1-8b-instruct", "fp8")],
)
def test_gpu_accuracy_is_within_baseline_error(shared_data_directory, tmp_path, model, quantization):
    report_path = tmp_path / "report.json"
    arguments = [shared_data_directory / "models" / model, "--quantization", quantization, "--json", report_path]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_accuracy", *arguments], check=True)
    [row] = json.loads(report_path.read_text())["rows"]
    assert float(row["mean ratio"]) <= float(row["limit"]) < 1.05
