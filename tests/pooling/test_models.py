"""Compares tiny checkpoints, served over HTTP, with sentence-transformers and transformers."""

import json

import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling

from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.cpu.int16_formats import HAS_FAST_INT16
from actors.worker.kernels.cuda.encoder_backend import CudaEncoderBackend
from actors.worker.kernels.encoder import ReferenceEncoderBackend
from actors.worker.pooling.bert import BertEncoder
from actors.worker.pooling.decoder_runner import DecoderPoolingRunner
from actors.worker.runner_factory import estimate_runner_memory
from tests.pooling.checkpoints import MAX_SEQ_LENGTH, make_texts, save_classifier, save_embedder, save_model
from tests.pooling.local_server import embed_texts, post_for_json, score_pairs, serve_checkpoint
from tests.worker.conftest import triton_interpreter  # noqa: F401

TEXTS = [*make_texts([1, 30, 7, 200, 8, 2, 16, 17, 40, 3]), "", "a [PAD] b"]
TOLERANCE = 1e-4
RERANKER_TEMPLATE = (
    "[CLS]{% for message in messages %}{{ message.role }}: {{ message.content }}. {% endfor %}answer: [SEP]"
)


def mark_slow(*model_types):
    return [pytest.param(model_type, marks=pytest.mark.slow) for model_type in model_types]


def get_hidden_size(model_type):
    return 64 if model_type in ("qwen3", "gpt2", "t5") else 72


@pytest.mark.parametrize(
    "model_type", ["bert", "xlm-roberta", "mpnet", *mark_slow("convbert", "roberta", "modernbert", "t5", "qwen3")]
)
def test_mean_pooling_matches_sentence_transformers(model_type, tmp_path):
    save_embedder(tmp_path, model_type, [Pooling(get_hidden_size(model_type)), Normalize()])
    # One at a time, because padding changes ConvBERT's results in sentence-transformers.
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS, batch_size=1)
    with serve_checkpoint(tmp_path, max_num_batched_tokens=80) as server:
        assert_allclose(embed_texts(server, TEXTS, truncate_prompt_tokens=-1), expected, atol=TOLERANCE)
        is_native = isinstance(server.engine_clients["model"].runner.encoder, BertEncoder)
    assert is_native == (model_type in ("bert", "roberta", "xlm-roberta"))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_all_modules_and_prompts_match_sentence_transformers(include_prompt, tmp_path):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    modules = [
        Pooling(72, modes, include_prompt=include_prompt),
        Dense(6 * 72, 40, use_residual=True),
        Normalize(),
        LayerNorm(40),
        Dense(40, 24, bias=False, activation_function=torch.nn.Identity()),
    ]
    prompts = {"query": "Find: ", "document": "Text: ", "other": "Any other: "}
    save_embedder(tmp_path, "bert", modules, do_lower_case=True, prompts=prompts, default_prompt_name="other")
    reference = SentenceTransformer(str(tmp_path), device="cpu")
    texts = TEXTS[:3]
    with serve_checkpoint(tmp_path) as server:
        assert_allclose(embed_texts(server, texts), reference.encode(texts), atol=TOLERANCE)
        assert_allclose(embed_texts(server, texts, prompt_name="query"), reference.encode_query(texts), atol=TOLERANCE)
        actual = embed_texts(server, texts, input_type="passage")
        assert_allclose(actual, reference.encode_document(texts), atol=TOLERANCE)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "qwen3", "electra", *mark_slow("llama", "gpt2")])
def test_cross_encoder_matches_sentence_transformers(model_type, tmp_path):
    save_classifier(tmp_path, model_type)
    reference = CrossEncoder(str(tmp_path), device="cpu")
    documents = make_texts([1, 30, 7, 45, 22], seed=1)
    with serve_checkpoint(tmp_path) as server:
        for query in make_texts([3, 28]):
            expected = reference.predict([(query, document) for document in documents])
            assert_allclose(score_pairs(server, query, documents, truncate_prompt_tokens=-1), expected, atol=TOLERANCE)


def test_classifier_matches_transformers(tmp_path):
    save_classifier(tmp_path, "roberta", num_labels=3, id2label={0: "negative", 1: "neutral", 2: "positive"})
    expected = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(TEXTS[:3])
    with serve_checkpoint(tmp_path) as server:
        data = post_for_json(server, "/classify", input=TEXTS[:3])["data"]
        assert "Use /classify" in server.post("/score", text_1="a", text_2="b").text
    assert [item["label"] for item in data] == [item["label"] for item in expected]
    assert_allclose([max(item["probs"]) for item in data], [item["score"] for item in expected], atol=TOLERANCE)


def test_decoder_embedder_matches_with_chunked_prefill_and_prefix_cache(tmp_path):
    save_embedder(tmp_path, "qwen3", [Pooling(64, "lasttoken"), Normalize()])
    # As in Qwen3-Embedding, the config names the causal LM, and the tensors are those of the base model.
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["Qwen3ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    with serve_checkpoint(tmp_path, max_num_batched_tokens=40) as server:
        client = server.engine_clients["model"]
        for _ in range(2):
            assert_allclose(embed_texts(server, TEXTS, truncate_prompt_tokens=-1), expected, atol=TOLERANCE)
    assert isinstance(client.runner, DecoderPoolingRunner)
    assert client.core.pop_iteration_stats().num_cached_tokens > 0
    assert client.core.get_scheduler_stats().kv_cache_usage == 0


def test_causal_lm_reranker_matches_sentence_transformers(tmp_path):
    save_model(tmp_path / "base", "qwen3", transformers.AutoModelForCausalLM, RERANKER_TEMPLATE)
    reference = CrossEncoder(
        str(tmp_path / "base"), device="cpu", prompts={"task": "Judge"}, default_prompt_name="task"
    )
    reference.save(str(tmp_path), create_model_card=False)
    documents = make_texts([1, 12, 7])
    expected = reference.predict([("a query", document) for document in documents])
    with serve_checkpoint(tmp_path) as server:
        assert_allclose(score_pairs(server, "a query", documents), expected, atol=TOLERANCE)
        score_pairs(server, "a query", ["[SEP] " + "long " * 500], truncate_prompt_tokens=-1)
        (sequence,) = server.engine_clients["model"].requests[-1].sequences
    assert len(sequence.prompt_token_ids) == MAX_SEQ_LENGTH
    assert sequence.prompt_token_ids.index(2) == MAX_SEQ_LENGTH - 1  # only the template's [SEP] is a special token


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("bert"), "bert", transformers.AutoModelForMaskedLM)


@pytest.mark.usefixtures("triton_interpreter")
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", TOLERANCE), pytest.param("float16", 4e-3, marks=pytest.mark.slow)]
)
def test_cuda_kernels_match_reference_backend(bert_directory, dtype, tolerance):
    texts = make_texts([1, 36, 4])  # the second one has two query tiles
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with serve_checkpoint(bert_directory, ReferenceEncoderBackend) as server:
        expected = embed_texts(server, texts)
    with serve_checkpoint(bert_directory, CudaEncoderBackend, dtype=dtype, device=device) as server:
        assert_allclose(embed_texts(server, texts), expected, atol=tolerance)


@pytest.mark.usefixtures("triton_interpreter")
def test_transformers_encoder_on_cuda_kernels_matches_cpu(tmp_path):
    save_model(tmp_path, "mpnet")
    texts = make_texts([1, 4])
    with serve_checkpoint(tmp_path) as server:
        expected = embed_texts(server, texts)
    with serve_checkpoint(
        tmp_path, CudaEncoderBackend, device="cuda" if torch.cuda.is_available() else "cpu"
    ) as server:
        assert_allclose(embed_texts(server, texts), expected, atol=TOLERANCE)


def test_default_precision_is_close_to_float32(bert_directory):
    with serve_checkpoint(bert_directory) as server:
        expected = embed_texts(server, TEXTS, truncate_prompt_tokens=-1)
    with serve_checkpoint(bert_directory, dtype="auto") as server:
        assert_allclose(embed_texts(server, TEXTS, truncate_prompt_tokens=-1), expected, atol=5e-4)


@pytest.mark.skipif(not HAS_FAST_INT16, reason="this CPU has no int16 kernels")
def test_mpnet_default_precision_is_int16(tmp_path):
    save_model(tmp_path, "mpnet")
    with serve_checkpoint(tmp_path) as server:
        expected = embed_texts(server, TEXTS, truncate_prompt_tokens=-1)
    with serve_checkpoint(tmp_path, dtype="auto") as server:
        assert 1e-6 < abs(embed_texts(server, TEXTS, truncate_prompt_tokens=-1) - expected).max() < 5e-4


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_cpu_embedding_does_not_depend_on_batch(bert_directory, dtype):
    with serve_checkpoint(bert_directory, dtype=dtype) as server:
        batched = embed_texts(server, TEXTS, truncate_prompt_tokens=-1)
        assert_array_equal(batched, [embed_texts(server, text, truncate_prompt_tokens=-1)[0] for text in TEXTS])


def test_pooler_config_overrides_default_pooling(bert_directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_directory)
    output = transformers.AutoModel.from_pretrained(bert_directory)(**tokenizer(TEXTS[1], return_tensors="pt"))
    with serve_checkpoint(bert_directory, pooler_config={"pooling_type": "CLS", "normalize": False}) as server:
        assert_allclose(embed_texts(server, TEXTS[1]), output.last_hidden_state[:, 0].detach(), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 2}, "use num_replicas"),
        ({"enable_lora": True}, "LoRA adapters are not implemented"),
        ({"max_model_len": 131}, "more than the model's 130 positions"),
        ({"hf_overrides": {"position_embedding_type": "alibi"}}, "position_embedding_type"),
        ({"hf_overrides": {"auto_map": {"AutoModel": "custom.Model"}}}, "never run"),
        ({"hf_overrides": {"hidden_act": "relu"}, "model_impl": "headrace"}, "has no encoder"),
    ],
)
def test_memory_estimate_rejects_unsupported_encoder(bert_directory, settings, message):
    with pytest.raises(ModelLoadError, match=message):
        estimate_runner_memory(ModelSettings(model=str(bert_directory), device="cpu", **settings))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"type": "custom_st.Pooling", "path": "1_Pooling"}, "never run"),
        ({"type": "sentence_transformers.models.LSTM", "path": "1_LSTM"}, "LSTM .* is not implemented"),
        ({"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}, "1_Pooling/config.json is missing"),
        ({"type": "sentence_transformers.models.Dense", "path": "../other"}, "not a subdirectory"),
        ({"path": "1_Pooling"}, "entry 1 of modules.json has no type"),
    ],
)
def test_memory_estimate_rejects_unsupported_module(module, message, tmp_path):
    transformer = {"type": "sentence_transformers.models.Transformer", "path": ""}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    (tmp_path / "modules.json").write_text(json.dumps([transformer, module]))
    with pytest.raises(ModelLoadError, match=message):
        estimate_runner_memory(ModelSettings(model=str(tmp_path), device="cpu"))
