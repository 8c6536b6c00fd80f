import asyncio
import random
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tokenizers import Tokenizer

from actors.errors import RequestError
from actors.settings import ModelSettings
from benchmarks.harness.otlp_collector import TRACEPARENT, read_attributes, run_http_collector
from headrace import InvalidRequestError
from serve_app.handle_methods import HandleMethods
from serve_app.processing import limits
from serve_app.processing.pooling import openai_tokens
from tests.api.conftest import assert_matches_openapi  # noqa: F401
from tests.api.fake_server import USER_MESSAGES, assert_error_response, run_server
from tests.pooling.checkpoints import MAX_SEQ_LENGTH, make_texts, save_classifier, save_model
from tests.pooling.local_server import LocalPoolingClient, embed_texts, post_for_json, score_pairs
from tests.processing.fake_engine import FakeEngineClient

TEXTS = make_texts([4, 12, 1, 7])
(LONG_TEXT,) = make_texts([5000])
# From tiktoken's cl100k_base.
OPENAI_TOKEN_IDS = {
    "Where is Paris?": [9241, 374, 12366, 30],
    "hello": [15339],
    "# Crème <tool_call> 東京 🙂 12345\n ": [
        2,
        4656,
        25253,
        366,
        14506,
        13735,
        29,
        61696,
        109,
        47653,
        28584,
        220,
        4513,
        1774,
        198,
        220,
    ],
}


@pytest.fixture(scope="module")
def directories(tmp_path_factory, smollm_directory):
    return {
        "embedder": save_model(tmp_path_factory.mktemp("embedder"), "bert"),
        "reranker": save_classifier(tmp_path_factory.mktemp("reranker"), "bert"),
        "chat": smollm_directory,
    }


@pytest.fixture(scope="module")
def server(directories):
    engine_clients = {name: LocalPoolingClient(directories[name]) for name in ("embedder", "reranker")}
    with run_server(directories, engine_clients | {"chat": FakeEngineClient(directories["chat"])}) as server:
        yield server


@pytest.fixture
def tokenizer(directories):
    return Tokenizer.from_file(str(directories["embedder"] / "tokenizer.json"))


def get_last_sequences(server, model):
    return server.engine_clients[model].requests[-1].sequences


def test_embeddings_sdk_base64_equals_floats(server, tokenizer):
    response = server.openai.embeddings.create(model="embedder", input=TEXTS)
    assert_array_equal([item.embedding for item in response.data], embed_texts(server, TEXTS))
    assert response.usage.prompt_tokens == sum(len(encoding.ids) for encoding in tokenizer.encode_batch(TEXTS))


def test_embeddings_response_matches_openapi(server, assert_matches_openapi):  # noqa: F811
    assert_matches_openapi(post_for_json(server, "/v1/embeddings", input="a"), "CreateEmbeddingResponse")


def test_embeddings_dimensions_truncates_and_normalizes(server):
    prefixes = embed_texts(server, TEXTS)[:, :10]
    expected = prefixes / np.linalg.norm(prefixes, axis=1, keepdims=True)
    assert_allclose(embed_texts(server, TEXTS, dimensions=10), expected, atol=1e-6)


def test_embeddings_token_ids_equal_text(server, tokenizer):
    expected = embed_texts(server, TEXTS)
    token_ids = [encoding.ids for encoding in tokenizer.encode_batch(TEXTS)]
    assert_array_equal(embed_texts(server, token_ids), expected)
    assert_array_equal(embed_texts(server, token_ids[0]), expected[:1])
    assert_array_equal(embed_texts(server, [ids[1:-1] for ids in token_ids], add_special_tokens=True), expected)


def test_embeddings_openai_token_ids_equal_text(server):
    actual = embed_texts(server, list(OPENAI_TOKEN_IDS.values()))
    assert_array_equal(actual, embed_texts(server, list(OPENAI_TOKEN_IDS)))


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([[64, 65]], "not a cl100k_base encoding"),  # `a` and `b`, which that encoding merges
        ([[101]], "not a cl100k_base encoding"),  # a UTF-8 continuation byte
        ([[-1], [2**63 - 1]], "not a cl100k_base encoding"),
        ([[10], [11], [12], [13], [14]], "could be this model's or OpenAI's"),
        ([[0, 99999, 2]], "outside the range"),
        ([64], "must start with [0]"),
    ],
)
def test_embeddings_rejects_token_ids_of_unknown_tokenizer(server, token_ids, expected):
    assert expected in assert_error_response(server.post("/v1/embeddings", input=token_ids))["message"]


@pytest.mark.parametrize(("prefix", "suffix"), [([], []), ([1], []), ([], [1])])
def test_decode_openai_inputs_rejects_ambiguous_token_ids(tokenizer, prefix, suffix):
    with pytest.raises(RequestError, match="could be this model's or OpenAI's"):
        openai_tokens.decode_openai_inputs([[1, 15339, 1]], tokenizer, prefix, suffix)


def test_five_or_more_model_token_ids_are_never_decoded_as_openai(tokenizer, smollm_directory):
    generator = random.Random(0)
    text = " ".join(make_texts([300]))
    for model_tokenizer in (tokenizer, Tokenizer.from_file(str(smollm_directory / "tokenizer.json"))):
        token_ids = model_tokenizer.encode(text, add_special_tokens=False).ids
        for start in range(300):
            inputs = [token_ids[start : start + generator.randint(5, 14)]]
            with pytest.raises(RequestError):
                openai_tokens.decode_openai_inputs(inputs, model_tokenizer, [0], [2])


def test_one_word_query_of_openai_token_ids_needs_no_setting(server):
    assert_array_equal(embed_texts(server, [[64]]), embed_texts(server, ["a"]))


def test_assume_openai_token_ids_resolves_ambiguous_token_ids(server, directories):
    settings = {"assume_openai_token_ids": True}
    with run_server(
        {"model": directories["embedder"]}, {"model": server.engine_clients["embedder"]}, model_settings=settings
    ) as assuming_server:
        assert_array_equal(embed_texts(assuming_server, [[64]] * 5), embed_texts(server, ["a"] * 5))
        assert_array_equal(embed_texts(assuming_server, [[0, 4, 2]]), embed_texts(server, ["a"]))


def test_handle_embeddings_and_score_equal_http(server):
    methods = HandleMethods()
    methods._api = server.app
    response = asyncio.run(methods.embeddings({"model": "embedder", "input": np.array(TEXTS)}))
    assert_array_equal([item["embedding"] for item in response["data"]], embed_texts(server, TEXTS))
    response = asyncio.run(methods.score({"model": "reranker", "text_1": TEXTS[0], "text_2": TEXTS}))
    expected = score_pairs(server, TEXTS[0], TEXTS, model="reranker")
    assert_array_equal([item["score"] for item in response["data"]], expected)
    with pytest.raises(InvalidRequestError, match="text generation model"):
        asyncio.run(methods.embeddings({"model": "chat", "input": "a"}))


def test_openai_tokenizer_is_downloaded_only_for_hub_model(server, monkeypatch, tmp_path):
    download = Mock(side_effect=OSError("unreachable"))
    monkeypatch.setattr(openai_tokens, "hf_hub_download", download)
    monkeypatch.setattr(openai_tokens, "try_to_load_from_cache", Mock(return_value=None))
    assert "hf download" in assert_error_response(server.post("/v1/embeddings", input=[[15339]]))["message"]
    for model in (str(tmp_path), "s3://bucket/model", "organization/model"):
        openai_tokens.download_openai_tokenizer(ModelSettings(model=model))
        assert download.called == (model == "organization/model")


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_matches_tokenizers_library(server, tokenizer, side):
    generator = random.Random(0)
    for seed in range(25):
        max_tokens = generator.randint(5, MAX_SEQ_LENGTH)
        query, document = make_texts([generator.randint(0, 60), generator.choice([0, 5, 30, 60, 900])], seed)
        if seed % 5 == 0:
            document = f"{' ' * 3000}{document}{' ' * 3000}"
        tokenizer.enable_truncation(max_tokens, direction=side)
        options = {"truncate_prompt_tokens": max_tokens, "truncation_side": side}
        embed_texts(server, document, **options)
        assert get_last_sequences(server, "embedder")[0].prompt_token_ids == tokenizer.encode(document).ids
        score_pairs(server, query, document, model="reranker", **options)
        (sequence,) = get_last_sequences(server, "reranker")
        expected = tokenizer.encode(query, document)
        assert sequence.prompt_token_ids == expected.ids
        assert sequence.pooling_params.token_type_start == expected.type_ids.index(1)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/embeddings", {"input": ["a", LONG_TEXT]}),
        ("/v1/embeddings", {"input": "a " * (MAX_SEQ_LENGTH - 1)}),
        ("/v1/rerank", {"model": "reranker", "query": "a", "documents": [LONG_TEXT]}),
        ("/classify", {"model": "reranker", "input": LONG_TEXT}),
    ],
)
def test_long_input_is_rejected_unless_truncated(server, path, fields):
    error = assert_error_response(server.post(path, **fields))
    assert error["code"] == "context_length_exceeded"
    assert "truncate_prompt_tokens" in error["message"]
    assert server.post(path, **fields, truncate_prompt_tokens=10**6).is_success


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_returns_top_documents_by_score(server, path):
    scores = score_pairs(server, "a query", TEXTS, model="reranker")
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    response = post_for_json(server, path, model="reranker", query="a query", documents=documents, top_n=3)
    assert response["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(-scores)[:3]
    ]


def test_rerank_max_tokens_per_doc_truncates_only_documents(server, tokenizer):
    fields = {"query": "a b c d e", "documents": ["x y z " * 500], "max_tokens_per_doc": 2, "return_documents": False}
    (result,) = post_for_json(server, "/v2/rerank", model="reranker", **fields)["results"]
    assert "document" not in result
    assert get_last_sequences(server, "reranker")[0].prompt_token_ids == tokenizer.encode("a b c d e", "x y").ids


def test_score_with_embedder_is_cosine_similarity(server):
    embeddings = embed_texts(server, TEXTS)
    assert_allclose(score_pairs(server, TEXTS[0], TEXTS), embeddings @ embeddings[0], atol=1e-6)
    assert_allclose(score_pairs(server, TEXTS[:2], TEXTS[2:]), (embeddings[:2] * embeddings[2:]).sum(1), atol=1e-6)


def test_score_without_activation_is_logit(server):
    logits = score_pairs(server, "a", TEXTS, model="reranker", use_activation=False)
    assert_allclose(score_pairs(server, "a", TEXTS, model="reranker"), 1 / (1 + np.exp(-logits)), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "path", "fields", "description"),
    [
        ("embedder", "/v1/chat/completions", {"messages": USER_MESSAGES}, "an embedding model"),
        ("embedder", "/v1/completions", {"prompt": "a"}, "an embedding model"),
        ("embedder", "/v1/responses", {"input": "a"}, "an embedding model"),
        ("embedder", "/classify", {"input": "a"}, "an embedding model"),
        ("reranker", "/v1/messages", {"messages": USER_MESSAGES, "max_tokens": 1}, "a reranker"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "a reranker"),
        ("chat", "/v1/embeddings", {"input": "a"}, "a text generation model"),
        ("chat", "/v1/rerank", {"query": "a", "documents": ["b"]}, "a text generation model"),
    ],
)
def test_route_rejects_model_of_another_task(server, model, path, fields, description):
    response = server.post(path, model=model, **fields)
    assert response.status_code == 400
    assert f"{model} cannot serve this request: it is {description}" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input"),
        ("/v1/embeddings", {"input": "", "add_special_tokens": False}, "input"),
        ("/v1/embeddings", {"input": ["a"] * (limits.MAX_POOLING_INPUTS + 1)}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 73}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "binary"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name"),
        ("/v1/embeddings", {"input": "a b c", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"messages": USER_MESSAGES}, "messages"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents[0].text"),
        ("/score", {"text_1": "a"}, "text_2"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, None),
    ],
)
def test_invalid_request_names_field(server, path, fields, param):
    assert assert_error_response(server.post(path, **fields))["param"] == param


def test_numeric_text_is_not_read_as_token_id(server, tokenizer):
    embed_texts(server, ["12", "7"])
    expected = [encoding.ids for encoding in tokenizer.encode_batch(["12", "7"])]
    assert [sequence.prompt_token_ids for sequence in get_last_sequences(server, "embedder")] == expected


@pytest.mark.parametrize(
    ("headers", "fields", "expected"),
    [
        ({}, {}, (True, True)),
        ({"cache-control": "no-cache"}, {}, (False, True)),
        ({"cache-control": "no-store"}, {}, (False, False)),
        ({}, {"store": False}, (False, False)),
    ],
)
def test_embeddings_cache_policy_follows_request(server, headers, fields, expected):
    server.post("/v1/embeddings", headers, input="a", **fields)
    policy = server.engine_clients["embedder"].cache_policies[-1]
    assert (policy.read, policy.write) == expected


def test_model_list_gives_task_of_pooling_models(server):
    tasks = {card["id"]: card.get("task") for card in server.http.get("/v1/models").json()["data"]}
    assert tasks == {"embedder": "embed", "reranker": "classify", "chat": None}


@pytest.mark.parametrize(
    ("model", "path", "fields", "span_name"),
    [
        ("embedder", "/v1/embeddings", {"input": TEXTS}, "embeddings embedder"),
        ("reranker", "/v1/rerank", {"query": TEXTS[0], "documents": TEXTS}, "rerank reranker"),
    ],
)
def test_key_limits_and_traces_cover_pooling(server, directories, model, path, fields, span_name):
    api_keys = [{"name": "alice", "key": "secret", "requests_per_minute": 1, "tokens_per_minute": 1000}]
    with (
        run_http_collector() as collector,
        run_server(
            {model: directories[model]},
            {model: server.engine_clients[model]},
            api_keys=api_keys,
            otlp_traces_endpoint=collector.endpoint,
        ) as limited_server,
    ):
        response = limited_server.post(path, {"x-api-key": "secret", "traceparent": TRACEPARENT}, **fields)
        num_tokens = response.json()["usage"]["total_tokens"]
        assert int(response.headers["x-ratelimit-remaining-tokens"]) == 1000 - num_tokens
        assert_error_response(limited_server.post(path, {"x-api-key": "secret"}, **fields), 429)
    spans = collector.get_spans_by_name()  # stopping the server has flushed them
    assert spans.keys() == {span_name, "queue", "prefill"}
    assert read_attributes(spans[span_name])["gen_ai.usage.input_tokens"] == num_tokens
