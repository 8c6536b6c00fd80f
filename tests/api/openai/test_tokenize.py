"""/tokenize and /detokenize."""

from tests.api.fake_server import USER_MESSAGES, assert_error_response

TOOL = {"type": "function", "function": {"name": "f"}}


def test_tokenize_round_trips_and_matches_chat_prompt(server, engine):
    tokens = server.post("/tokenize", prompt="a 龜<|im_end|>").json()["tokens"]
    assert server.post("/detokenize", tokens=tokens).json() == {"prompt": "a 龜<|im_end|>"}
    server.post_chat(tools=[TOOL])
    response = server.post("/tokenize", messages=USER_MESSAGES, tools=[TOOL])
    assert response.json()["tokens"] == engine.request.sequences[0].prompt_token_ids
    assert server.post("/tokenize", prompt=" word" * 9000).json()["count"] == 9000
    assert assert_error_response(server.post("/detokenize", tokens=[-1]))["param"] == "tokens"
    assert assert_error_response(server.post("/tokenize"))["param"] == "prompt"
    assert server.post("/tokenize", prompt="a", return_token_strs=True).json()["token_strs"] == ["a"]
