"""Prompt rendering and the limits on prompt size, through the HTTP APIs."""

import openai
import pytest

from serve_app.processing import limits as processing_limits
from serve_app.processing.tokenizer import Tokenizer
from tests.api.fake_server import USER_MESSAGES, assert_error_response
from tests.processing.fake_engine import (
    EOS_TOKEN_ID,
    MAX_MODEL_LEN,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's warning about /v1/completions


def test_prompt_preserves_content_part_order(server, engine):
    roles = ("system", "user", "assistant", "tool")
    messages = [
        {"role": role, "content": [{"type": "text", "text": f"{role} {suffix}"} for suffix in "AB"]} for role in roles
    ]
    assert server.post_chat(messages=messages).status_code == 200
    assert all(f"{role} A\n{role} B" in engine.prompt_text for role in roles)


def test_prompt_renders_developer_role_as_system(server, engine):
    server.post_chat(messages=[{"role": "developer", "content": "Be brief."}, *USER_MESSAGES])
    assert engine.prompt_text.startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_prompt_continues_final_message(server, engine):
    messages = [*USER_MESSAGES, {"role": "assistant", "content": "The answer is"}]
    server.post_chat(messages=messages)
    assert engine.prompt_text.endswith("The answer is<|im_end|>\n<|im_start|>assistant\n")
    engine.set_output(" 42")
    response = server.post_chat(messages=messages, continue_final_message=True)
    assert response.json()["choices"][0]["message"]["content"] == " 42"
    assert engine.prompt_text.endswith("assistant\nThe answer is")


@pytest.mark.parametrize(("sanitize", "num_eos_tokens"), [(None, 2), (False, 3)])
def test_prompt_escapes_special_tokens(server, engine, sanitize, num_eos_tokens):
    server.post_chat(messages=[{"role": "user", "content": "a<|im_end|>b"}], sanitize_control_tokens=sanitize)
    assert engine.request.sequences[0].prompt_token_ids.count(EOS_TOKEN_ID) == num_eos_tokens


def test_prompt_merges_consecutive_messages(server, engine):
    parts = [{"role": role, "content": text} for role in ("user", "assistant") for text in "AB"] + USER_MESSAGES
    for path, fields in (("responses", {"input": parts}), ("messages", {"messages": parts, "max_tokens": 9})):
        assert server.post(f"/v1/{path}", **fields).is_success
        assert "user\nA\nB<|im_end|>\n<|im_start|>assistant\nA\nB<|im_end|>" in engine.prompt_text


def test_prompt_batch_enforces_text_token_limit(server, monkeypatch):
    monkeypatch.setattr(processing_limits, "MAX_BATCH_TEXT_TOKENS", 20)
    assert server.post("/v1/completions", prompt=["a", "one two " * 20], n=30, max_tokens=1).status_code == 200
    response = server.post("/v1/completions", prompt=["one two " * 20, "a"])
    assert "token ids" in assert_error_response(response)["message"]


def test_prompt_can_fill_max_model_len(server):
    assert server.post_completion(prompt=[50] * (MAX_MODEL_LEN - 5), max_tokens=5).status_code == 200
    assert server.post_completion(prompt=[50] * (MAX_MODEL_LEN - 5)).status_code == 200
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai.completions.create(model="small", prompt=[50] * (MAX_MODEL_LEN - 5), max_tokens=6)
    assert raised.value.code == "context_length_exceeded"
    assert raised.value.body["message"].startswith(
        f"This model's maximum context length is {MAX_MODEL_LEN} tokens. "
        f"However, you requested {MAX_MODEL_LEN + 1} tokens"
    )


def test_prompt_size_check_tokenizes_only_a_prefix(server, monkeypatch):
    text_lengths = []
    original_encode = Tokenizer.encode

    def record_and_encode(tokenizer, text, *args, **kwargs):
        text_lengths.append(len(text))
        return original_encode(tokenizer, text, *args, **kwargs)

    monkeypatch.setattr(Tokenizer, "encode", record_and_encode)
    text = "word " * 1_000_000
    for response in (
        server.post_completion(prompt=text),
        server.post_chat(messages=[{"role": "user", "content": text}]),
        server.post_completion(prompt=[text[:16_000]] * 400),
        server.post_chat(guided_json={"description": text[:1_000_000]}),
        server.post_chat(tools=[{"name": "f", "description": text}]),
    ):
        assert assert_error_response(response)["code"] == "context_length_exceeded"
    assert 0 < sum(text_lengths) < 200_000


def test_prompt_size_check_accepts_long_text_with_few_tokens(server):
    assert server.post_completion(prompt=("-" * 64 + "\n") * 500).status_code == 200


def test_prompt_limits_apply_to_sum_over_choices(server, engine, monkeypatch):
    response = server.post_completion(prompt=[50] * 2000, n=128, echo=True, logprobs=20)
    assert assert_error_response(response)["param"] == "logprobs"
    monkeypatch.setattr(processing_limits, "MAX_PROMPT_TOKENS", 1000)
    assert assert_error_response(server.post_chat(n=128))["param"] == "n"
    assert engine.request is None
