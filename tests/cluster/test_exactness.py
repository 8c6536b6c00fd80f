"""The real model in float32, with `tensor_parallel_size` 1 and 3, compared with transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = ["Why is the sky blue?", "Repeat this twice: the quick brown fox jumps.", "Write a haiku about 龜."]
MAX_TOKENS = 16


def generate_reference_outputs(model_directory):
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    texts = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        token_ids = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
        prompt_length = inputs["input_ids"].shape[1]
        texts.append(tokenizer.decode(token_ids[0, prompt_length:], skip_special_tokens=True))
    return texts


@pytest.fixture(scope="module")
def expected_outputs(cluster, smollm_directory):
    """The outputs of transformers, computed while both models are being deployed."""
    settings = {"model": str(smollm_directory), "dtype": "float32", "max_model_len": 256, "max_num_seqs": 8}
    models = [settings | {"served_model_name": f"ranks-{size}", "tensor_parallel_size": size} for size in (1, 3)]
    cluster.deploy({"models": models, "response_cache": {"enabled": False}}, wait=False)
    texts = generate_reference_outputs(smollm_directory)
    cluster.wait_until_deployed()
    return texts


@pytest.mark.parametrize("concurrency", [1, 3], ids=["sequential", "batched"])
@pytest.mark.parametrize("model", ["ranks-1", "ranks-3"])
def test_greedy_output_matches_transformers(cluster, expected_outputs, model, concurrency):
    client = cluster.create_openai_client()

    def generate_text(question):
        messages = [{"role": "user", "content": question}]
        response = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=MAX_TOKENS)
        return response.choices[0].message.content

    with ThreadPoolExecutor(concurrency) as executor:
        assert list(executor.map(generate_text, QUESTIONS)) == expected_outputs


def test_prompt_logprobs_match_across_tensor_parallel_sizes_and_prefix_cache_hits(cluster, expected_outputs):
    client = cluster.create_openai_client()
    request = {"prompt": [list(range(100, 170)), [300, 400]], "echo": True, "logprobs": 1, "max_tokens": 1}

    def get_prompt_logprobs(model):
        choices = client.completions.create(model=model, temperature=0, **request).choices
        assert [len(choice.logprobs.token_logprobs) for choice in choices] == [71, 3]
        return choices[0].logprobs.token_logprobs[1:]

    uncached = get_prompt_logprobs("ranks-1")
    cached = get_prompt_logprobs("ranks-1")
    assert uncached == cached == pytest.approx(get_prompt_logprobs("ranks-3"), abs=1e-3)
