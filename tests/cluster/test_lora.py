"""Adapters on a real deployment: tensor parallelism, dynamic loading and failover."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.polling import wait_until
from tests.cluster.cluster import CompletionStream
from tests.lora.adapters import ADAPTER_OPTIONS, save_adapter

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def peft_models(cluster, tiny_model_settings, tmp_path_factory):
    """By served name. Each of two replicas has two ranks, and fewer slots than there are adapters."""
    root = tmp_path_factory.mktemp("adapters")
    model = AutoModelForCausalLM.from_pretrained(tiny_model_settings["model"])
    models = {"tiny": model}
    for index, options in enumerate(ADAPTER_OPTIONS.values()):
        models[f"tiny:{index}"] = save_adapter(model, root / str(index), seed=index, **options)
    models["static"] = models["tiny:0"]
    lora_settings = {
        "lora_modules": [f"static={root / '0'}"],
        "lora_config": {"dynamic_lora_loading_path": str(root)},
        "max_loras": 2,
        "max_lora_rank": 24,
    }
    cluster.deploy({"models": [tiny_model_settings | lora_settings | {"tensor_parallel_size": 2, "num_replicas": 2}]})
    return models


def test_concurrent_adapter_requests_match_peft(cluster, tiny_model_settings, peft_models):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model_settings["model"])
    prompt = list(range(300, 340))
    client = cluster.create_openai_client()

    def generate_text(name):
        return client.completions.create(model=name, prompt=prompt, temperature=0, max_tokens=12).choices[0].text

    def generate_expected_text(model):
        token_ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
        return tokenizer.decode(token_ids[0, len(prompt) :], skip_special_tokens=True)

    expected = list(map(generate_expected_text, peft_models.values()))
    assert len(set(expected)) == 4
    with ThreadPoolExecutor(len(peft_models)) as executor:
        assert list(executor.map(generate_text, peft_models)) == expected
    assert list(map(generate_text, peft_models)) == expected  # from the response cache


def test_adapter_stream_is_unchanged_by_failover(cluster, peft_models):
    request = {"model": "tiny:2", "max_tokens": 3000, "temperature": 1, "seed": 3}
    expected = CompletionStream(cluster, **request).wait_for_result()
    stream = CompletionStream(cluster, **request)
    wait_until(lambda: stream.texts)
    for process in cluster.list_rank_processes():
        process.kill()
    assert not stream.finish_reasons
    assert stream.wait_for_result() == expected
