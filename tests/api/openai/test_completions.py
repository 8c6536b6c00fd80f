"""/v1/completions."""

import pytest

from tests.api.fake_server import assert_error_response, parse_sse_events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's warning about /v1/completions


@pytest.mark.parametrize("max_tokens", [1, 0])
@pytest.mark.parametrize("output", ["ok", []], ids=["text", "eos"])
def test_completions_echo_returns_one_logprob_per_token(server, engine, max_tokens, output):
    engine.set_output(output)
    prompts = [engine.encode("The sky is blue"), engine.encode("Hi there")]
    fields = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    completion = server.openai.completions.create(model="small", **fields)
    for prompt, choice in zip(prompts, completion.choices, strict=True):
        logprobs = choice.logprobs
        assert len(logprobs.tokens) == len(logprobs.token_logprobs) == len(prompt) + max_tokens
        assert logprobs.token_logprobs[0] is None
        assert logprobs.top_logprobs[0] is None
        pairs = list(zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True))[1:]
        assert [value == max(top.values()) for value, top in pairs] == [index % 2 == 0 for index in range(len(pairs))]
        prompt_offsets = zip(logprobs.tokens[: len(prompt)], logprobs.text_offset, strict=False)
        assert all(choice.text.startswith(token, offset) for token, offset in prompt_offsets)
    response = server.post_completion(stream=True, **fields)
    streamed = sorted((chunk["choices"][0] for chunk in parse_sse_events(response)), key=str)
    assert streamed == server.post_completion(**fields).json()["choices"]


def test_completions_group_choices_by_prompt(server, engine):
    engine.set_output("a", "b", "c", "d")
    for prompt in (["x", "y"], [engine.encode("x"), engine.encode("y")]):
        completion = server.openai.completions.create(model="small", prompt=prompt, n=2, echo=True)
        assert [(choice.index, choice.text) for choice in completion.choices] == list(
            enumerate(["xa", "xb", "yc", "yd"])
        )
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (2, 8)
        assert [choice.sample_index for choice in engine.request.sequences] == [0, 1, 0, 1]


@pytest.mark.parametrize("prompt", ["", [], [[]], [9999999], [-1], [1, "x"], [True], [1.5], ["x"] * 1025, 5])
def test_completions_reject_invalid_prompt(server, engine, prompt):
    assert assert_error_response(server.post_completion(prompt=prompt))["param"] == "prompt"
    assert engine.request is None
