"""Runs the real HTTP app on fake engine clients."""

import json
import shutil
import threading
from contextlib import contextmanager

import anthropic
import httpx
import openai
import uvicorn
from prometheus_client import CollectorRegistry
from tokenizers import Tokenizer

from actors.settings import Settings
from benchmarks.harness.polling import wait_until
from serve_app.api.routes import build_api
from tests.processing.fake_engine import FakeEngineClient

USER_MESSAGES = [{"role": "user", "content": "hi"}]
TIMEOUT_S = 120


class Server:
    """Clients of a running server. The `post` methods default to its first model."""

    def __init__(self, url, app, engine_clients, metrics_registry):
        self.metrics_registry = metrics_registry
        self.url = url
        self.app = app
        self.engine_clients = engine_clients
        self.model = next(iter(engine_clients))
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT_S)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def post(self, path, headers=None, **fields):
        return self.http.post(path, content=json.dumps({"model": self.model, **fields}), headers=headers)

    def post_chat(self, **fields):
        return self.post("/v1/chat/completions", **{"messages": USER_MESSAGES, **fields})

    def post_completion(self, **fields):
        return self.post("/v1/completions", **{"prompt": "hi", **fields})


def parse_sse_events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    payloads = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


def assert_error_response(response, status=400):
    """Assert that `response` has `status` and OpenAI's error format, and return its `error` object."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def write_reasoning_checkpoint(directory, smollm_directory, shared_data_directory):
    """Combine SmolLM2's vocabulary with Qwen3's chat template, which supports reasoning and tools."""
    for name in ("config.json", "generation_config.json"):
        shutil.copy(smollm_directory / name, directory)
    tokenizer = Tokenizer.from_file(str(smollm_directory / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (directory / "chat_template.jinja").symlink_to(shared_data_directory / "models/qwen3-8b/chat_template.jinja")


@contextmanager
def run_server(model_directories, engine_clients=None, wait_until_healthy=True, model_settings=None, **settings):
    """`model_directories` and `engine_clients` are keyed by served model name."""
    models = [
        {"model": str(directory), "served_model_name": name, **(model_settings or {})}
        for name, directory in model_directories.items()
    ]
    if engine_clients is None:
        engine_clients = {name: FakeEngineClient(directory) for name, directory in model_directories.items()}
    metrics_registry = CollectorRegistry()
    app = build_api(Settings(models=models, **settings), engine_clients, metrics_registry=metrics_registry)
    config = uvicorn.Config(app, port=0, log_config=None, access_log=False, timeout_keep_alive=600)
    uvicorn_server = uvicorn.Server(config)
    thread = threading.Thread(target=uvicorn_server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: uvicorn_server.started)
        _, port = uvicorn_server.servers[0].sockets[0].getsockname()
        server = Server(f"http://127.0.0.1:{port}", app, engine_clients, metrics_registry)
        if wait_until_healthy:
            wait_until(lambda: server.http.get("/health").json()["status"] == "ok")
        yield server
    finally:
        uvicorn_server.should_exit = True
        thread.join(10)
