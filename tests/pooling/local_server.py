"""Runs the real HTTP app on real pooling cores and runners, in the test's process."""

import asyncio
import itertools
from contextlib import contextmanager

import numpy as np

from actors.engine.pooling.core import PoolingCore
from actors.protocol.request import ModelInfo
from actors.settings import ModelSettings
from actors.worker.runner_factory import create_runner
from serve_app.dispatch.generation import Generation, OutputSubscriber
from serve_app.engine_client import READY_STATUS
from tests.api.fake_server import run_server


class LocalPoolingClient:
    """An `EngineClient` that steps its core on the event loop."""

    def __init__(self, directory, backend_class=None, **settings):
        settings = ModelSettings(
            model=str(directory), **{"device": "cpu", "dtype": "float32", "max_num_seqs": 8} | settings
        )
        self.runner = create_runner(settings, num_threads=2, backend_class=backend_class)
        self.core = PoolingCore(self.runner, settings)
        self.requests = []
        self.cache_policies = []
        self._generations = {}
        self._request_ids = itertools.count()

    def get_status(self):
        return READY_STATUS

    async def get_model_info(self):
        return ModelInfo(self.runner.capacity.max_model_len, self.runner.capacity.vocab_size, fingerprint="")

    async def submit_request(self, request, cache_policy):
        self.requests.append(request)
        self.cache_policies.append(cache_policy)
        request_id = next(self._request_ids)
        self._generations[request_id] = Generation(request)
        self.core.add_request(request_id, request)
        asyncio.get_running_loop().call_soon(self._run_steps)
        return OutputSubscriber(self._generations[request_id])

    def _run_steps(self):
        while self.core.step():
            pass
        outputs, _ = self.core.pop_outputs()
        for request_id, output in outputs.outputs:
            self._generations[request_id].append_output(output)
        for request_id, error in outputs.failures:
            self._generations[request_id].fail(error)


@contextmanager
def serve_checkpoint(directory, backend_class=None, **settings):
    client = LocalPoolingClient(directory, backend_class, **settings)
    with run_server({"model": directory}, {"model": client}, model_settings=settings) as server:
        yield server


def post_for_json(server, path, **fields):
    response = server.post(path, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def embed_texts(server, texts, **fields):
    return np.array(
        [item["embedding"] for item in post_for_json(server, "/v1/embeddings", input=texts, **fields)["data"]]
    )


def score_pairs(server, query, documents, **fields):
    response = post_for_json(server, "/score", text_1=query, text_2=documents, **fields)
    return np.array([item["score"] for item in response["data"]])
