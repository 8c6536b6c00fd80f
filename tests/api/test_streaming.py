"""Output processing, in streaming and non-streaming responses."""

import copy

import pytest

from tests.api.fake_server import USER_MESSAGES, parse_sse_events, run_server
from tests.processing.fake_engine import (
    FakeOutputStream,
)
from tests.tokenizer_files import get_tokenizer_directory


def request_choice_in_both_modes(server, **fields):
    """Assert that the streaming and the non-streaming response agree, and return the choice of the latter."""
    body = server.post_chat(**fields).json()
    choice = body["choices"][0]
    response = server.post_chat(stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, usage_chunk = parse_sse_events(response)
    parts = [chunk["choices"][0] for chunk in chunks]
    assert "".join(part["delta"].get("content") or "" for part in parts) == choice["message"]["content"]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
    entries = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
    assert entries == (choice["logprobs"]["content"] if choice["logprobs"] else [])
    assert usage_chunk["usage"] == body["usage"]
    return choice


def get_content_and_finish_reason(choice):
    return choice["message"]["content"], choice["finish_reason"]


def test_output_joins_multi_token_characters(server, engine):
    engine.set_output("a🫠龜b")
    assert len(engine.outputs[0]) > 6
    choice = request_choice_in_both_modes(server, logprobs=True)
    assert get_content_and_finish_reason(choice) == ("a🫠龜b", "stop")
    assert bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]).decode() == "a🫠龜b"


def test_output_drops_character_truncated_by_max_tokens(server, engine):
    engine.set_output("a🫠")
    assert get_content_and_finish_reason(request_choice_in_both_modes(server, max_tokens=2)) == ("a", "length")


@pytest.mark.parametrize(("echo", "text"), [(False, "🫠!"), (True, "ab 龜🫠!")])
def test_output_completes_partial_character_of_prompt(server, engine, echo, text):
    first_token_id, *other_token_ids = engine.encode("🫠")
    engine.set_output([*other_token_ids, "!"])
    response = server.post_completion(prompt=[*engine.encode("ab 龜"), first_token_id], echo=echo)
    assert response.json()["choices"][0]["text"] == text


def test_output_preserves_gemma3_indentation():
    code = "def f(x):\n    if x:\n        return '<b>'"
    with run_server({"m": get_tokenizer_directory("gemma3")}) as server:
        engine = server.engine_clients["m"]
        engine.eos_token_id = engine.tokenizer.token_to_id("<eos>")
        engine.set_output(code)
        assert engine.tokenizer.token_to_id("▁▁▁▁") in engine.outputs[0]
        choice = server.post_chat(logprobs=True).json()["choices"][0]
    assert choice["message"]["content"] == code
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == code


def test_prefix_space_and_bos_depend_on_route():
    with run_server({"m": get_tokenizer_directory("mistral")}) as server:
        engine = server.engine_clients["m"]
        engine.set_output("it 龜 it")
        choice = server.post_chat(logprobs=True).json()["choices"][0]
        decoded = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]).decode()
        assert choice["message"]["content"] == decoded == "it 龜 it"
        assert engine.request.sequences[0].prompt_token_ids.count(1) == 1
        assert server.post_completion(prompt="it").json()["choices"][0]["text"] == " it 龜 it"
        assert engine.request.sequences[0].prompt_token_ids == [1, *engine.encode("it")]
        choice = server.post_completion(prompt="it", echo=True, logprobs=0, max_tokens=1).json()["choices"][0]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("it it", [0, 0, 2])
        response = server.post_completion(prompt=engine.encode("it"), echo=True, max_tokens=1)
        assert response.json()["choices"][0]["text"] == "it it"
        assert engine.request.sequences[0].prompt_token_ids == engine.encode("it")


@pytest.mark.parametrize("tokens_per_output", [1, 2, 100])
def test_stop_string_matches_across_tokens(server, engine, tokens_per_output):
    engine.set_output(["go", " ", "E", "ND", ".", "x", "y"])
    engine.tokens_per_output = tokens_per_output
    choice = request_choice_in_both_modes(server, stop=["END."], logprobs=True)
    assert get_content_and_finish_reason(choice) == ("go ", "stop")
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["go", " "]
    assert server.post_chat(stop="END.").json()["usage"]["completion_tokens"] == 5
    assert engine.output_stream.stop_calls == [(0, 5)]


@pytest.mark.parametrize(
    ("output", "fields", "expected"),
    [
        ([" together"], {"stop": ["her", "get"]}, (" to", "stop")),
        (["go ", "EN"], {"stop": ["END."]}, ("go EN", "stop")),
        (["go", " ", "EN", "D."], {"stop": ["END."], "max_tokens": 3}, ("go EN", "length")),
        (["a", ".)", "b"], {"stop": [")"]}, ("a.", "stop")),
        (["a", "b"], {"stop": ["b"], "max_tokens": 2}, ("a", "stop")),
        (["a", ".)", "b"], {"stop": ["."], "include_stop_str_in_output": True}, ("a.", "stop")),
        (["a", "b", "a", "b"], {"stop": ["b"], "min_tokens": 2}, ("aba", "stop")),
        (["a", "b"], {"stop": ["", *"cdefgh"]}, ("ab", "stop")),
        ([], {}, ("", "stop")),
        (["a", 1], {"max_tokens": 2}, ("a", "length")),
        (["a", 49155, "b"], {}, ("ab", "stop")),
        (['"\0"\u2028'], {}, ('"\0"\u2028', "stop")),
    ],
)
def test_finish_reason_and_content_follow_stop_conditions(server, engine, output, fields, expected):
    engine.set_output(output)
    assert get_content_and_finish_reason(request_choice_in_both_modes(server, **fields)) == expected


def test_usage_is_sent_once_in_last_chunk(server, engine):
    engine.num_cached_tokens = 16
    response = server.post_chat(stream=True, stream_options={"include_usage": True})
    *chunks, usage_chunk = parse_sse_events(response)
    assert response.text.endswith("data: [DONE]\n\n")
    assert all(chunk["usage"] is None for chunk in chunks)
    assert usage_chunk["choices"] == []
    assert usage_chunk["usage"]["total_tokens"] == len(engine.request.sequences[0].prompt_token_ids) + 2
    assert usage_chunk["usage"]["prompt_tokens_details"] == {"cached_tokens": 16}
    assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, usage_chunk]}) == 1


@pytest.mark.parametrize("options", [None, {}, {"include_usage": None}, {"include_obfuscation": False}])
def test_usage_is_omitted_by_default(server, options):
    response = server.post_chat(stream=True, stream_options=options)
    assert not any("usage" in chunk for chunk in parse_sse_events(response))


def test_continuous_usage_stats_are_sent_in_each_chunk(server, engine):
    engine.set_output(["a", "b", "c"])
    response = server.post_chat(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    chunks = parse_sse_events(response)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1, 2, 3, 4, 4]


def test_choices_start_in_order_with_independent_state(server, engine):
    engine.set_output(["a", "E", "N", "D"], ["E", "b"], ["N", "D", "c", "d", "e"])
    options = {"n": 3, "stop": "END", "stream_options": {"include_usage": True}}
    with server.openai.chat.completions.stream(model="small", messages=USER_MESSAGES, **options) as stream:
        completion = stream.get_final_completion()
    assert [(choice.message.role, choice.message.content) for choice in completion.choices] == [
        ("assistant", text) for text in ("a", "Eb", "NDcde")
    ]
    assert completion.usage.prompt_tokens == len(engine.request.sequences[0].prompt_token_ids)
    assert completion.usage.completion_tokens == 4 + 3 + 6
    assert [choice.sample_index for choice in engine.request.sequences] == [0, 1, 2]


def test_cached_response_is_split_into_small_chunks(server, engine):
    engine.set_output(["a"] * 1000)
    engine.tokens_per_output = 2000
    engine.cache_status = "hit"
    engine.num_cached_tokens = 7
    assert get_content_and_finish_reason(request_choice_in_both_modes(server, logprobs=True)) == ("a" * 1000, "stop")
    response = server.post_chat(stream=True, stream_options={"include_usage": True})
    assert response.headers["x-cache"] == "hit"
    assert max(map(len, response.text.splitlines())) < 1000
    assert parse_sse_events(response)[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 7


def accumulate_stream(server, **fields):
    """Return each choice's text, logprobs and finish reason, the usage, and the number of chunks."""
    response = server.post_chat(stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, usage_chunk = parse_sse_events(response)
    choices = {}
    for (part,) in (chunk["choices"] for chunk in chunks):
        text, entries, _ = choices.get(part["index"], ("", [], None))
        new_entries = part["logprobs"]["content"] if part["logprobs"] else []
        text += part["delta"].get("content") or ""
        choices[part["index"]] = (text, entries + new_entries, part["finish_reason"])
    return choices, usage_chunk["usage"], len(chunks)


@pytest.mark.parametrize("backlog_size", [3, 1000])
@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 2, "stop": "END."}])
def test_output_backlog_is_coalesced_into_fewer_chunks(server, engine, monkeypatch, backlog_size, fields):
    snapshots = []

    async def read_backlog(output_stream):
        outputs = []
        for _ in range(backlog_size):
            outputs += filter(None, (next(sequence, None) for sequence in output_stream.sequences))
        snapshots.append((outputs, copy.deepcopy(outputs)))
        return outputs

    engine.set_output("a🫠龜 b" * 70, "short", "go on " * 40 + "END. unseen")
    engine.num_cached_tokens = 16
    *expected, num_chunks = accumulate_stream(server, n=3, **fields)
    monkeypatch.setattr(FakeOutputStream, "read", read_backlog)
    *actual, num_coalesced_chunks = accumulate_stream(server, n=3, **fields)
    assert actual == expected
    assert num_coalesced_chunks < 0.8 * num_chunks
    assert all(outputs == snapshot for outputs, snapshot in snapshots)  # coalesced requests share these outputs
