"""One client for each interface. A client runs a round of concurrent requests, and times it."""

import asyncio
import contextlib
import logging
import os
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import uvloop
import yaml

from benchmarks.harness import batch_jobs
from benchmarks.harness.servers import Server, ServerError
from serve_app.cli.serve import LOCAL_RAY_ENV_VARS
from serve_app.client import Json, SSEDecoder

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
EMBEDDINGS_PATH = "/v1/embeddings"
SCORE_PATH = "/v1/score"
_HANDLE_METHODS_BY_PATH = {
    CHAT_PATH: "chat",
    COMPLETIONS_PATH: "completions",
    EMBEDDINGS_PATH: "embeddings",
    SCORE_PATH: "score",
}


@dataclass(frozen=True)
class Round:
    """Concurrent requests to one route."""

    path: str
    bodies: list[Json]  # an empty body is a GET request


class RoundResult(NamedTuple):
    elapsed_s: float
    responses: list[Json]  # of a stream, its last event


type Client = Callable[[Round], RoundResult]


@contextlib.contextmanager
def open_http_client(
    url: str, headers: dict[str, str], ssl_context: ssl.SSLContext | None = None, keep_alive: bool = True
) -> Iterator[Client]:
    """Request bodies are encoded before the timer starts, and responses are decoded after it stops."""

    async def create_session() -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, ssl=ssl_context or True, force_close=not keep_alive)
        return aiohttp.ClientSession(url, connector=connector, headers={"content-type": "application/json"} | headers)

    async def send_request(path: str, data: bytes | None) -> bytes:
        async with session.request(
            "POST" if data else "GET", path, data=data and aiohttp.BytesPayload(data)
        ) as response:
            content = await response.read()
        if response.status != 200:
            raise ServerError(f"{path} returned {response.status}: {content[:300]!r}")
        return content

    async def run_round(requests: Round) -> RoundResult:
        payloads = [msgspec.json.encode(body) if body else None for body in requests.bodies]
        start_time = time.perf_counter()
        contents = await asyncio.gather(*(send_request(requests.path, payload) for payload in payloads))
        return RoundResult(time.perf_counter() - start_time, list(map(_decode_response, contents)))

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        session = runner.run(create_session())
        try:
            yield lambda requests: runner.run(run_round(requests))
        finally:
            runner.run(session.close())


def _decode_response(content: bytes) -> Json:
    return SSEDecoder().feed(content)[-1] if content.startswith((b"data:", b":")) else msgspec.json.decode(content)


@contextlib.contextmanager
def open_handle_client(server: Server) -> Iterator[Client]:
    """This process joins the cluster of `server` as a driver."""
    os.environ.update(LOCAL_RAY_ENV_VARS)  # Ray reads them at import time
    import ray
    from ray import serve

    async def send_request(path: str, body: Json) -> Json:
        method: Any = getattr(streaming_handle if body.get("stream") else handle, _HANDLE_METHODS_BY_PATH[path])
        if body.get("stream"):
            return [chunk async for chunk in method.remote(body)][-1]
        return await method.remote(body)

    async def run_round(requests: Round) -> RoundResult:
        start_time = time.perf_counter()
        responses = await asyncio.gather(*(send_request(requests.path, body) for body in requests.bodies))
        return RoundResult(time.perf_counter() - start_time, responses)

    with (
        ray.init(server.get_gcs_address(), log_to_driver=False, logging_level=logging.WARNING),
        asyncio.Runner() as runner,
    ):
        handle = serve.get_app_handle("headrace")
        streaming_handle = handle.options(stream=True)
        try:
            yield lambda requests: runner.run(run_round(requests))
        finally:
            serve.shutdown()  # also drops the cached controller handle, which the next cluster must not reuse


@contextlib.contextmanager
def open_llm_client(model_settings: Json) -> Iterator[Client]:
    """A round is one call of a method of `LLM`."""
    from headrace import LLM, SamplingParams

    def call_method(requests: Round) -> list[Any]:
        bodies = requests.bodies
        if requests.path == EMBEDDINGS_PATH:
            return llm.embed([text for body in bodies for text in body["input"]], use_tqdm=False)
        if requests.path == SCORE_PATH:
            (body,) = bodies
            return llm.score(body["queries"], body["documents"], use_tqdm=False)
        params = [SamplingParams(temperature=0, max_tokens=body["max_tokens"], ignore_eos=True) for body in bodies]
        if requests.path == CHAT_PATH:
            return llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
        return llm.generate([body["prompt"] for body in bodies], params, use_tqdm=False)

    def run_round(requests: Round) -> RoundResult:
        start_time = time.perf_counter()
        outputs = call_method(requests)
        return RoundResult(time.perf_counter() - start_time, [{"usage": _build_usage(output)} for output in outputs])

    with LLM(**model_settings) as llm:
        yield run_round


def _build_usage(output: Any) -> Json:
    completions = output.outputs if isinstance(output.outputs, list) else []
    num_output_tokens = sum(len(completion.token_ids) for completion in completions)
    return {"prompt_tokens": len(output.prompt_token_ids), "completion_tokens": num_output_tokens}


def create_batch_client(config: Json, directory: Path) -> Client:
    """A round is one `run-batch` job. Its time excludes start-up."""
    input_path = directory / "input.jsonl"
    output_path = directory / "output.jsonl"
    config_path = directory / "config.yaml"
    config_path.write_text(yaml.safe_dump(config))

    def run_round(requests: Round) -> RoundResult:
        batch_jobs.write_batch_file(input_path, requests.path, requests.bodies)
        elapsed_s = batch_jobs.run_batch_command(
            batch_jobs.build_batch_command(input_path, output_path, str(config_path))
        )
        return RoundResult(elapsed_s, batch_jobs.read_response_bodies(output_path))

    return run_round
