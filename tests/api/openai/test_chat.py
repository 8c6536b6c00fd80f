"""Reasoning and tool calls in /v1/chat/completions."""

from typing import NamedTuple

import pytest

from tests.api.fake_server import USER_MESSAGES, assert_error_response
from tests.api.tool_samples import (
    ARGUMENTS,
    CHAT_TOOLS,
    TOOL_CALL_OUTPUT,
    TRUNCATED_OUTPUT,
    format_tool_call,
)


class ChoiceSummary(NamedTuple):
    reasoning: str | None
    content: str | None
    tool_calls: list[tuple[str, str]]
    finish_reason: str


def summarize_choice(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning", None)
    assert reasoning == getattr(message, "reasoning_content", None)
    return ChoiceSummary(reasoning, message.content, calls, choice.finish_reason)


def create_chat_in_both_modes(server, **fields):
    """Assert that the streaming and the non-streaming response agree, and return the latter."""
    request = {"model": server.model, "messages": USER_MESSAGES, "tools": CHAT_TOOLS, **fields}
    non_streamed = server.openai.chat.completions.create(**request)
    with server.openai.chat.completions.stream(**request) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    assert list(map(summarize_choice, streamed.choices)) == list(map(summarize_choice, non_streamed.choices))
    ids = [
        call.id
        for completion in (non_streamed, streamed)
        for choice in completion.choices
        for call in choice.message.tool_calls or ()
    ]
    assert len(set(ids)) == len(ids)
    assert all(len(call_id) == 29 for call_id in ids)
    return non_streamed


@pytest.mark.parametrize("tokens_per_output", [1, 3, 1000])
def test_chat_parses_each_choice_independently(reasoning_server, reasoning_engine, tokens_per_output):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT, "a < b <", format_tool_call("now", "{}"))
    reasoning_engine.tokens_per_output = tokens_per_output
    completion = create_chat_in_both_modes(reasoning_server, n=3)
    assert list(map(summarize_choice, completion.choices)) == [
        ("Hmm.\n\nYes.", "One moment.", [("weather", ARGUMENTS), ("now", "{}")], "tool_calls"),
        (None, "a < b <", [], "stop"),
        (None, None, [("now", "{}")], "tool_calls"),
    ]
    assert completion.choices[1].message.tool_calls is None
    reasoning_token_ids = reasoning_engine.encode(TOOL_CALL_OUTPUT[: TOOL_CALL_OUTPUT.index("\n\nOne")])
    assert completion.usage.completion_tokens_details.reasoning_tokens == len(reasoning_token_ids)


def test_chat_returns_truncated_tool_call_unrepaired(reasoning_server, reasoning_engine):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    choice = create_chat_in_both_modes(
        reasoning_server, max_tokens=len(reasoning_engine.encode(TRUNCATED_OUTPUT))
    ).choices[0]
    summary = summarize_choice(choice)
    assert (summary.tool_calls, summary.finish_reason) == ([("weather", '{"city": "')], "length")


def test_chat_applies_stop_strings_only_to_content(reasoning_server, reasoning_engine):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    summary = summarize_choice(
        create_chat_in_both_modes(reasoning_server, stop=["\n\n", "city", "moment.!"]).choices[0]
    )
    assert (summary.content, summary.finish_reason) == ("One moment.", "tool_calls")
    assert summarize_choice(create_chat_in_both_modes(reasoning_server, stop=["moment"]).choices[0]) == (
        "Hmm.\n\nYes.",
        "One ",
        [],
        "stop",
    )


def test_chat_separates_truncated_reasoning_and_can_exclude_it(reasoning_server, reasoning_engine):
    reasoning_engine.set_output(["<think>", "a", "b", "c"])
    assert summarize_choice(create_chat_in_both_modes(reasoning_server, max_tokens=3, tools=[]).choices[0]) == (
        "ab",
        "",
        [],
        "length",
    )
    assert "reasoning" not in reasoning_server.post_chat(include_reasoning=False).json()["choices"][0]["message"]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("arguments", ['{"c":"Köln"}', {"c": "Köln"}])
def test_chat_renders_reasoning_and_tool_history(reasoning_server, reasoning_engine, field, arguments):
    calls = [{"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}]
    turn = {"role": "assistant", "content": None, field: "I wonder", "tool_calls": calls}
    reasoning_server.post_chat(
        messages=[*USER_MESSAGES, turn, {"role": "tool", "tool_call_id": "c1", "content": "rain"}], tools=CHAT_TOOLS
    )
    assert all(text in reasoning_engine.prompt_text for text in ("I wonder", '"Köln"}', "rain"))
    assert "None" not in reasoning_engine.prompt_text


def test_chat_applies_reasoning_options(reasoning_server, reasoning_engine):
    for fields in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        reasoning_server.post_chat(**fields)
        assert reasoning_engine.prompt_text.endswith("</think>\n\n")
    reasoning_server.post_chat(thinking_token_budget=7)
    assert reasoning_engine.sampling_params.thinking_budget.max_tokens == 7


@pytest.mark.parametrize("choice", [None, "auto", "none"])
def test_chat_treats_empty_tools_as_absent(reasoning_server, reasoning_engine, choice):
    reasoning_server.post_chat()
    expected = reasoning_engine.prompt_text
    assert reasoning_server.post_chat(tools=[], tool_choice=choice).status_code == 200
    assert (reasoning_engine.prompt_text, reasoning_engine.grammar_spec) == (expected, None)


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("required", {"weather", "now"}),
        (CHAT_TOOLS[1], {"now"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": CHAT_TOOLS[:1]}}, {"weather"}),
    ],
)
def test_chat_constrains_required_call_to_allowed_tools(reasoning_server, reasoning_engine, choice, allowed):
    assert reasoning_server.post_chat(tools=CHAT_TOOLS, tool_choice=choice).status_code == 200
    assert {name for name in ("weather", "now") if name in reasoning_engine.grammar_spec.text} == allowed
    assert_error_response(reasoning_server.post_chat(tool_choice=choice))
