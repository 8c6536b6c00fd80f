"""/v1/responses."""

import pytest

from actors.errors import RequestError
from tests.api.fake_server import USER_MESSAGES, assert_error_response, parse_sse_events
from tests.api.tool_samples import (
    ARGUMENTS,
    CHAT_TOOLS,
    RESPONSES_TOOLS,
    TOOL_CALL_OUTPUT,
    format_tool_call,
)


@pytest.mark.parametrize(
    ("output", "fields", "final_status"),
    [
        ("<think>a</think>b" + format_tool_call("now", "{}"), {"tools": RESPONSES_TOOLS}, "completed"),
        ("a b c", {"max_output_tokens": 2, "top_logprobs": 1}, "incomplete"),
        ("", {"instructions": "x", "reasoning": {"effort": "none"}}, "completed"),
        (["a", RequestError("Unavailable.", 503)], {}, "failed"),
    ],
)
def test_responses_events_match_openapi_schema(
    reasoning_server, reasoning_engine, assert_matches_openapi, output, fields, final_status
):
    reasoning_engine.set_output(output)
    stream = parse_sse_events(reasoning_server.post("/v1/responses", input="hi", stream=True, **fields))
    for event in stream:
        assert_matches_openapi(event, "ResponseStreamEvent")
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", f"response.{final_status}")
    added = [event["item"] for event in stream if event["type"] == "response.output_item.added"]
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert [item["id"] for item in added] == [item["id"] for item in done] != []
    assert done == stream[-1]["response"]["output"]


def test_responses_tool_loop_renders_same_prompt_as_chat(reasoning_server, reasoning_engine):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    request = {"model": "reasoning", "instructions": "Be brief.", "tools": RESPONSES_TOOLS}
    with reasoning_server.openai.responses.stream(input="hi", **request) as stream:
        streamed = stream.get_final_response()
    non_streamed = reasoning_server.openai.responses.create(input="hi", **request)
    for response in (streamed, non_streamed):
        reasoning, _, first, second = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hmm.\n\nYes.", "One moment.")
        assert (first.name, first.arguments, second.name, second.arguments) == ("weather", ARGUMENTS, "now", "{}")
    tool_results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "rain"} for item in non_streamed.output[2:]
    ]
    reasoning_server.openai.responses.create(input=[*USER_MESSAGES, *non_streamed.output, *tool_results], **request)
    prompt = reasoning_engine.prompt_text
    turn = reasoning_server.post_chat(tools=CHAT_TOOLS).json()["choices"][0]["message"]
    tool_results = [{"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in turn["tool_calls"]]
    reasoning_server.post_chat(
        messages=[{"role": "system", "content": "Be brief."}, *USER_MESSAGES, turn, *tool_results], tools=CHAT_TOOLS
    )
    assert prompt == reasoning_engine.prompt_text
    assert prompt.count("rain") == 2


@pytest.mark.parametrize("stream", [False, True])
def test_responses_logprob_bytes_concatenate_to_text(server, engine, stream):
    engine.set_output("a🫠b")
    response = server.post("/v1/responses", input="hi", include=["message.output_text.logprobs"], stream=stream)
    (part,) = (parse_sse_events(response)[-1]["response"] if stream else response.json())["output"][0]["content"]
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == part["text"] == "a🫠b"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True}, "background"),
        ({"truncation": "middle"}, "truncation"),
        ({"n": 2}, "n"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
    ],
)
def test_responses_rejects_unsupported_field_by_name(server, fields, param):
    assert assert_error_response(server.post("/v1/responses", **{"input": "hi", **fields}))["param"] == param
