"""vLLM's additional fields of chat and completions."""

import pytest

from actors.engine.logits_processors import FORCING_BIAS, create_logits_processor
from actors.protocol.request import SamplingParams, SequenceRequest
from tests.api.fake_server import assert_error_response, parse_sse_events
from tests.processing.fake_engine import EOS_TOKEN_ID, MAX_MODEL_LEN


@pytest.mark.parametrize("method_name", ["post_chat", "post_completion"])
@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_equal_those_of_engine(server, engine, method_name, stream):
    engine.set_output("a 🫠 b")
    response = getattr(server, method_name)(return_token_ids=True, stream=stream)
    bodies = parse_sse_events(response) if stream else [response.json()]
    token_ids = [token_id for body in bodies for token_id in body["choices"][0].get("token_ids", ())]
    assert token_ids == [*engine.encode("a 🫠 b"), EOS_TOKEN_ID]
    container = bodies[0] if method_name == "post_chat" else bodies[0]["choices"][0]
    assert container["prompt_token_ids"] == engine.request.sequences[0].prompt_token_ids


def test_prompt_logprobs_have_entry_for_each_token(server, engine):
    chat_positions = server.post_chat(prompt_logprobs=1).json()["prompt_logprobs"]
    assert len(chat_positions) == len(engine.request.sequences[0].prompt_token_ids)
    (choice,) = server.post_completion(prompt=[200, 201, 202], prompt_logprobs=1).json()["choices"]
    first, second, third = choice["prompt_logprobs"]
    assert (first, choice["text"]) == (None, "ok")
    assert {token: entry["rank"] for token, entry in second.items()} == {"201": 1}
    assert {token: entry["rank"] for token, entry in third.items()} == {"202": None, "100": 1}
    assert third["202"]["logprob"] == pytest.approx(-1.102)
    assert assert_error_response(server.post_chat(prompt_logprobs=1, stream=True))["param"] == "prompt_logprobs"


def test_truncation_keeps_last_tokens(server, engine):
    body = server.post_completion(prompt="one two three", truncate_prompt_tokens=2, echo=True).json()
    assert (engine.prompt_text, body["choices"][0]["text"]) == (" two three", " two threeok")
    messages = [{"role": "user", "content": " word" * 9000}]
    body = server.post_chat(messages=messages, truncate_prompt_tokens=-1, max_tokens=48).json()
    assert body["usage"]["prompt_tokens"] == MAX_MODEL_LEN - 48
    assert engine.prompt_text.endswith("assistant\n")
    assert assert_error_response(server.post_chat(truncate_prompt_tokens=0))["param"] == "truncate_prompt_tokens"


def test_allowed_token_ids_reach_engine_unless_invalid(server, engine):
    server.post_completion(allowed_token_ids=[7, 5])
    assert engine.sampling_params.allowed_token_ids == [7, 5]
    for fields in ({"allowed_token_ids": [10**7]}, {"allowed_token_ids": [5], "guided_regex": "a+"}):
        assert assert_error_response(server.post_chat(**fields))["param"] == "allowed_token_ids"


def test_bad_words_are_tokenized_with_and_without_space(server, engine):
    server.post_chat(bad_words=["New York"])
    assert engine.sampling_params.bad_words_token_ids == [engine.encode("New York"), engine.encode(" New York")]
    assert assert_error_response(server.post_chat(bad_words=[" "]))["param"] == "bad_words[0]"


def test_bad_word_bans_its_last_token_across_failover_and_drafts():
    params = SamplingParams(bad_words_token_ids=[[9], [1, 2, 3], [2, 4]], frequency_penalty=1)
    processor = create_logits_processor(SequenceRequest([2], params, resumed_token_ids=[1]))
    for _ in range(2):  # a draft must not change the state
        adjustments = processor.iter_adjustments([2, 5, 2])
        banned_tokens = [set(row["token"][row["bias"] == -FORCING_BIAS].tolist()) for row in adjustments]
        assert banned_tokens == [{9}, {9, 3, 4}, {9}, {9, 4}]
