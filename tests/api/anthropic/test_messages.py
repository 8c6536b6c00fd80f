"""/v1/messages."""

import json

import anthropic
import pytest

from tests.api.fake_server import USER_MESSAGES
from tests.api.tool_samples import (
    ARGUMENTS,
    MESSAGES_TOOLS,
    THINKING,
    TOOL_CALL_OUTPUT,
    TRUNCATED_OUTPUT,
)
from tests.processing.fake_engine import (
    MAX_MODEL_LEN,
)


def create_message_in_both_modes(server, **fields):
    """Assert that the streaming and the non-streaming response agree, and return the latter."""
    request = {"model": server.model, "messages": USER_MESSAGES, "max_tokens": 200, **fields}
    with server.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    non_streamed = server.anthropic.messages.create(**request)
    id_fields = {"id": True, "content": {"__all__": {"id"}}}
    expected = non_streamed.model_dump(exclude=id_fields, exclude_none=True)
    assert streamed.model_dump(exclude=id_fields, exclude_none=True) == expected
    anthropic.types.Message.model_validate(non_streamed.to_dict())
    return non_streamed


def test_messages_supports_tool_loop(reasoning_server, reasoning_engine):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    reasoning_engine.num_cached_tokens = 16
    request = {"system": [{"type": "text", "text": "Be brief."}], "tools": MESSAGES_TOOLS, "thinking": THINKING}
    message = create_message_in_both_modes(reasoning_server, **request)
    reasoning, text, first_call, second_call = message.content
    assert (reasoning.thinking, text.text, message.stop_reason) == ("Hmm.\n\nYes.", "One moment.", "tool_use")
    assert first_call.name == "weather"
    assert first_call.input == json.loads(ARGUMENTS)
    assert second_call.name == "now"
    assert second_call.input == {}
    count = reasoning_server.anthropic.messages.count_tokens(
        model="reasoning", messages=USER_MESSAGES, **request
    ).input_tokens
    assert (
        count
        == len(reasoning_engine.request.sequences[0].prompt_token_ids)
        == message.usage.input_tokens + message.usage.cache_read_input_tokens
    )
    tool_results = [
        {"type": "tool_result", "tool_use_id": first_call.id, "content": [{"type": "text", "text": "rain"}]},
        {"type": "tool_result", "tool_use_id": second_call.id, "content": "no clock", "is_error": True},
    ]
    history = [
        *USER_MESSAGES,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": tool_results},
    ]
    create_message_in_both_modes(reasoning_server, messages=history, **request)
    offsets = [
        reasoning_engine.prompt_text.index(text)
        for text in ("Be brief.", "Hmm.", "One moment.", "Kö", "rain", "Error: no")
    ]
    assert offsets == sorted(offsets)


def test_messages_reports_stop_reason(reasoning_server, reasoning_engine):
    reasoning_engine.set_output("a b c")
    assert create_message_in_both_modes(reasoning_server).stop_reason == "end_turn"
    assert reasoning_engine.prompt_text.endswith("</think>\n\n")
    assert create_message_in_both_modes(reasoning_server, max_tokens=2).stop_reason == "max_tokens"
    message = create_message_in_both_modes(reasoning_server, stop_sequences=["x", " c"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("a b", "stop_sequence", " c")
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    message = create_message_in_both_modes(
        reasoning_server,
        tools=MESSAGES_TOOLS,
        thinking=THINKING,
        max_tokens=len(reasoning_engine.encode(TRUNCATED_OUTPUT)),
    )
    assert (message.content[-1].input, message.stop_reason) == ({}, "max_tokens")
    long_messages = [{"role": "user", "content": " word" * (MAX_MODEL_LEN - 20)}]
    assert (
        create_message_in_both_modes(reasoning_server, messages=long_messages).stop_reason
        == "model_context_window_exceeded"
    )


def test_messages_continues_final_assistant_message(server, engine):
    create_message_in_both_modes(server, messages=[*USER_MESSAGES, {"role": "assistant", "content": "It is"}])
    assert engine.prompt_text.endswith("assistant\nIt is")


def test_messages_strips_billing_line(server, engine):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")]
    assert server.post("/v1/messages", system=system, messages=USER_MESSAGES, max_tokens=9).is_success
    assert engine.prompt_text.startswith("<|im_start|>system\nBe brief.<|im_end|>")


@pytest.mark.parametrize(
    ("fields", "status", "expected_text"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "web_search_20250305"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]},
            400,
            "A document",
        ),
        ({"messages": [{"role": "user", "content": " word" * MAX_MODEL_LEN}]}, 400, "prompt is too long"),
    ],
)
def test_messages_errors_use_anthropic_format(server, fields, status, expected_text):
    response = server.post("/v1/messages", **{"messages": USER_MESSAGES, "max_tokens": 9, **fields})
    assert response.status_code == status
    assert expected_text in anthropic.types.ErrorResponse.model_validate(response.json()).error.message
