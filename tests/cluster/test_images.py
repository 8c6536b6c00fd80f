"""The response cache and failover with images, on two replicas whose tokens depend on the pixels."""

import pytest
from PIL import Image

from actors.settings import ModelSettings
from benchmarks.harness.fake_runner import get_word_tokens
from benchmarks.harness.polling import wait_until
from tests.cluster.image_runner import CRASH_FILE_NAME
from tests.image_samples import save_image, to_data_url

pytestmark = pytest.mark.slow

MODEL_SETTINGS = {
    "served_model_name": "vision",
    "device": "cpu",
    "num_replicas": 2,
    "max_num_seqs": 2,
    "max_model_len": 256,
    "enable_prefix_caching": False,
    "speculation": False,
}


@pytest.fixture(scope="module")
def app(cluster, vision_directory):
    app_args = {"models": [{"model": str(vision_directory), **MODEL_SETTINGS}], "api_keys": ["secret"]}
    cluster.deploy(app_args, "tests.cluster.image_runner:build_image_app")
    return cluster


@pytest.fixture(scope="module")
def words(vision_directory):
    return list(get_word_tokens(ModelSettings(model=str(vision_directory))))


def build_request(red, size=(64, 48), **fields):
    url = to_data_url(save_image(Image.new("RGB", size, (red, 0, 0)), compress_level=0))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return {"model": "vision", "messages": messages, "temperature": 0, **fields}


def test_response_cache_separates_requests_that_differ_only_in_pixels(app, words):
    for red, cache_status in [(10, "miss"), (20, "miss"), (10, "hit")]:
        response = app.post(build_request(red, max_tokens=1), path="/v1/chat/completions")
        completion = response.json()
        assert response.headers["x-cache"] == cache_status
        expected_word = words[red + completion["usage"]["prompt_tokens"]]
        assert completion["choices"][0]["message"]["content"].strip() == expected_word


def test_stream_with_large_image_survives_replica_failure(app, words, vision_directory):
    # The uncompressed file exceeds the size limit of a body without images.
    request = build_request(30, (2000, 1500), max_tokens=100, stream=True, stream_options={"include_usage": True})
    texts = []
    for chunk in app.create_openai_client().chat.completions.create(**request):
        texts += [choice.delta.content or "" for choice in chunk.choices]
        if len(texts) == 3:
            (vision_directory / CRASH_FILE_NAME).touch()
    assert "".join(texts).split() == words[30 + chunk.usage.prompt_tokens :][:100]
    wait_until(lambda: app.get_metrics()["headrace:failovers_total"] >= 1)
