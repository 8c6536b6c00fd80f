"""Real weights on a real server, with each kind of model. `make slow-models` downloads the weights."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling

from benchmarks.harness.polling import wait_until
from benchmarks.harness.servers import ROOT, read_settings, run_headrace
from serve_app.bench.workloads import read_prompts
from tests.api.fake_server import USER_MESSAGES
from tests.pooling.checkpoints import make_texts, save_embedder

pytestmark = pytest.mark.slow

CONFIG_PATH = ROOT / "configs" / "retrieval.yaml"
API_KEY = "key-of-the-pooling-tests"
EMBEDDERS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
# The default precision has 16 bits. Embeddings have unit length, and logits range from -12 to 12.
EMBEDDING_TOLERANCE = 5e-4
LOGIT_TOLERANCE = 2e-2
TRUNCATE = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def decoder_directory(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("decoder"), "qwen3", [Pooling(64, "lasttoken")])


@pytest.fixture(scope="module")
def server(decoder_directory):
    models = [model.model_dump(exclude_unset=True) for model in read_settings(CONFIG_PATH).models]
    models += [{"model": EMBEDDERS[name], "served_model_name": name, "device": "cpu"} for name in ("e5", "mpnet")]
    models.append(
        {"model": str(decoder_directory), "served_model_name": "decoder", "device": "cpu", "tensor_parallel_size": 2}
    )
    with run_headrace(
        app_overrides={"models": models, "api_keys": [API_KEY]}, config_path=CONFIG_PATH, dashboard=False
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=API_KEY, max_retries=0)


@pytest.fixture(scope="module")
def http_client(server):
    return httpx.Client(base_url=server.url, headers={"x-api-key": API_KEY}, trust_env=False, timeout=120)


@pytest.fixture(scope="module")
def texts(shared_data_directory):
    prompts = read_prompts(shared_data_directory / "prompts/spec-bench.jsonl")[::80]
    return [*prompts, "", "  Crème brûlée, 東京 and 🙂\n", "a [SEP] b </s> <pad> c"]


def embed_texts(client, model, texts, **fields):
    response = client.embeddings.create(model=model, input=texts, extra_body=TRUNCATE | fields)
    return np.array([item.embedding for item in response.data])


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_match_sentence_transformers_alone_and_batched(client, texts, name):
    expected = SentenceTransformer(EMBEDDERS[name], device="cpu").encode(texts, batch_size=1)
    alone = np.concatenate([embed_texts(client, name, text, store=False) for text in texts])
    with ThreadPoolExecutor() as executor:
        parts = executor.map(
            lambda part: embed_texts(client, name, part, store=False), [texts[:2], texts[2:7], texts[7:]]
        )
    batched = np.concatenate(list(parts))
    print(name, "max error:", np.abs(alone - expected).max(), np.abs(batched - expected).max())
    assert_allclose(alone, expected, atol=EMBEDDING_TOLERANCE)
    assert_allclose(batched, expected, atol=EMBEDDING_TOLERANCE)


def test_rerank_matches_sentence_transformers_alone_and_batched(http_client, texts):
    query = "What should I see on a trip to Hawaii?"
    reference = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    expected = reference.predict([(query, text) for text in texts])

    def get_scores(documents):
        body = {"model": "reranker", "query": query, "documents": documents} | TRUNCATE
        results = http_client.post("/v2/rerank", json=body).raise_for_status().json()["results"]
        return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]

    scores = get_scores(texts)
    print("reranker max error:", np.abs(scores - expected).max())
    assert_allclose(scores, expected, atol=LOGIT_TOLERANCE)
    assert_allclose([get_scores([text])[0] for text in texts], expected, atol=LOGIT_TOLERANCE)


def test_tensor_parallel_decoder_matches_sentence_transformers(client, decoder_directory):
    texts = make_texts([1, 30, 200])
    expected = SentenceTransformer(str(decoder_directory), device="cpu").encode(texts)
    assert_allclose(embed_texts(client, "decoder", texts), expected, atol=1e-4)


def test_chat_model_generates_beside_pooling_models(client):
    response = client.chat.completions.create(model="chat", messages=USER_MESSAGES, max_tokens=2, temperature=0)
    assert response.usage.completion_tokens == 2


def test_embeddings_use_keys_response_cache_and_metrics(server, http_client):
    body = {"model": "embedder", "input": ["one cached text", "another"]}
    assert httpx.post(f"{server.url}/v1/embeddings", json=body, trust_env=False).status_code == 401
    first, second = (http_client.post("/v1/embeddings", json=body) for _ in range(2))
    assert (first.headers["x-cache"], second.headers["x-cache"]) == ("miss", "hit")
    assert first.json()["data"] == second.json()["data"]

    def has_prompt_tokens():
        lines = http_client.get("/metrics").text.splitlines()
        counters = [line for line in lines if line.startswith("vllm:prompt_tokens_total") and '"embedder"' in line]
        return any(float(line.split()[-1]) > 0 for line in counters)

    wait_until(has_prompt_tokens)


def test_embeddings_request_survives_loss_of_its_replica(server, client, http_client, texts):
    expected = embed_texts(client, "embedder", texts)
    (engine,) = server.find_processes_by_title("Engine:embedder")
    with ThreadPoolExecutor() as executor:
        future = executor.submit(embed_texts, client, "embedder", texts * 30)
        time.sleep(1)
        assert not future.done()
        engine.kill()
        assert_array_equal(future.result(), np.tile(expected, (30, 1)))
    assert "is failing over" in server.read_log()


def test_frequent_requests_survive_loss_of_replica_that_holds_their_lease(server, client, texts):
    expected = embed_texts(client, "embedder", texts)
    (engine,) = server.find_processes_by_title("Engine:embedder")
    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(embed_texts, client, "embedder", [text]) for text in texts * 10]
        futures[len(futures) // 2].result()
        engine.kill()
        actual = np.concatenate([future.result() for future in futures])
    assert_allclose(actual, np.tile(expected, (10, 1)), atol=EMBEDDING_TOLERANCE)
