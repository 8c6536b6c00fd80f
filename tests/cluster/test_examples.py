"""The files in examples/, and calls to the application's handle, with the default model."""

import json
import os
import subprocess
import sys

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from benchmarks.harness.cluster import APPLICATIONS_PATH
from benchmarks.harness.polling import wait_until
from benchmarks.harness.servers import ROOT, build_local_ray_env
from tests.cluster.cluster import HTTPX_OPTIONS
from tests.conftest import DEFAULT_MODEL

EXAMPLES_DIRECTORY = ROOT / "examples"
TIMEOUT_S = 280


@pytest.fixture(scope="module")
def app(cluster):
    """examples/ray_serve_llm.yaml, with the composed deployment as a second application."""
    (application,) = yaml.safe_load((EXAMPLES_DIRECTORY / "ray_serve_llm.yaml").read_text())["applications"]
    cluster.deploy(application["args"], application["import_path"], wait=False)
    composed = {"name": "support", "route_prefix": "/support", "import_path": "examples.composed_deployment:app"}
    cluster.request_dashboard(APPLICATIONS_PATH, "PUT", json={"applications": [cluster.application, composed]})
    cluster.wait_until_deployed()
    yield cluster
    cluster.delete_application()


def run_python(*arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": build_local_ray_env()["PYTHONPATH"]} | env
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def test_ray_serve_llm_config_serves_model_id(app):
    (model,) = app.create_openai_client().models.list()
    assert (model.id, model.max_model_len) == ("smollm", 4096)


def test_offline_script_matches_seeded_http_text(app):
    lines = run_python(EXAMPLES_DIRECTORY / "offline.py").splitlines()
    prompts = ["Hello, my name is", "The future of AI is"]
    texts = [
        app.post({"prompt": prompt, "temperature": 0.8, "top_p": 0.95, "seed": 1}).json()["choices"][0]["text"]
        for prompt in prompts
    ]
    assert lines[:2] == [f"{prompt!r} -> {text!r}" for prompt, text in zip(prompts, texts, strict=True)]
    assert "Paris" in lines[2]


def test_batch_file_matches_http_responses(app, tmp_path):
    input_path = EXAMPLES_DIRECTORY / "batch_input.jsonl"
    output_path = tmp_path / "output.jsonl"
    run_python("-m", "serve_app.cli", "run-batch", "-i", input_path, "-o", output_path, "--model", DEFAULT_MODEL)
    requests = map(json.loads, input_path.read_text().splitlines())
    results = map(json.loads, output_path.read_text().splitlines())
    for request, result in zip(requests, results, strict=True):
        assert (result["custom_id"], result["error"]) == (request["custom_id"], None)
        assert result["response"]["body"]["choices"] == app.post(request["body"], path=request["url"]).json()["choices"]
    assert list(tmp_path.iterdir()) == [output_path]


def test_composed_deployment_streams_reply(app):
    def post_ticket():
        response = httpx.post(f"{app.url}/support", content="I was charged twice.", **HTTPX_OPTIONS)
        return response if response.status_code not in (404, 503) else None  # until its replica has started

    response = wait_until(post_ticket)
    assert response.status_code == 200, response.text
    assert response.headers["x-topic"] in ("billing", "shipping", "other")
    assert len(response.text.split()) > 2


def test_ray_data_job_answers_every_parquet_row(app, tmp_path):
    expected_words = {"What is the capital of France?": "Paris", "What is the capital of Italy?": "Rome"}
    pq.write_table(pa.table({"question": list(expected_words)}), tmp_path / "input.parquet")
    script = EXAMPLES_DIRECTORY / "ray_data_parquet.py"
    run_python(script, tmp_path / "input.parquet", tmp_path / "output", RAY_ADDRESS=app.server.get_gcs_address())
    rows = pq.read_table(tmp_path / "output").to_pylist()
    assert sorted(row["question"] for row in rows) == sorted(expected_words)
    assert all(expected_words[row["question"]] in row["answer"] for row in rows)


@pytest.mark.slow
def test_ray_data_job_continues_after_rejected_row(app, tmp_path):
    pq.write_table(pa.table({"question": ["What is the capital of France?", "word " * 5000]}), tmp_path / "in.parquet")
    source = (EXAMPLES_DIRECTORY / "ray_data_parquet.py").read_text()
    script = tmp_path / "job.py"
    script.write_text(source.replace("concurrency=1", "concurrency=1, should_continue_on_error=True"))
    run_python(script, tmp_path / "in.parquet", tmp_path / "output", RAY_ADDRESS=app.server.get_gcs_address())
    rows = [row for path in (tmp_path / "output").iterdir() for row in pq.read_table(path).to_pylist()]
    assert sum("Paris" in (row.get("answer") or "") for row in rows) == 1
    assert sum("context length" in (row.get("__inference_error__") or "") for row in rows) == 1


def test_handle_call_raises_errors_and_propagates_cancellation(app):
    observed = json.loads(run_python("-m", "tests.cluster.handle_driver", app.server.get_gcs_address(), app.url))
    assert observed == {
        "error": {"is_value_error": True, "status": 404, "code": "model_not_found"},
        "stops_after_cancel": {"streaming": True, "unary": True},
    }
