"""Validates the messages, the tools and the tool choice of a conversation."""

import re

from actors.errors import RequestError
from serve_app.chat.conversation import MAX_MESSAGES_AND_CALLS, Conversation, Tool
from serve_app.chat.formats import TOOL_NAME_PATTERN

# Some templates take quadratic time in this count.
MAX_CALLS_PER_MESSAGE = 256
_MAX_QUOTED_NAME_LENGTH = 200  # in an error message


def validate_messages(conversation: Conversation) -> None:
    messages = conversation.messages
    if not messages:
        raise RequestError("`messages` must contain at least one message.", param="messages")
    call_counts = [len(message.tool_calls) for message in messages]
    item_count = len(messages) + sum(call_counts)
    if item_count > MAX_MESSAGES_AND_CALLS:
        raise RequestError(
            f"`messages` may contain at most {MAX_MESSAGES_AND_CALLS} messages and tool calls, but has {item_count}.",
            param="messages",
        )
    if max(call_counts) > MAX_CALLS_PER_MESSAGE:
        raise RequestError(
            f"A message contains {max(call_counts)} tool calls, which exceeds the limit of {MAX_CALLS_PER_MESSAGE}.",
            param="messages",
        )
    for message in messages:
        if message.role == "assistant" and message.images:
            param = message.images[0].param
            raise RequestError(f"An assistant message cannot contain an image, but `{param}` has one.", param=param)
    if conversation.continue_final_message and messages[-1].tool_calls:
        raise RequestError(
            "`continue_final_message` is true, but a message with tool calls cannot be continued.",
            param="continue_final_message",
        )


def select_callable_tools(conversation: Conversation) -> list[Tool]:
    """Validate the tools and the tool choice, and return the tools that the model may call."""
    tools_by_name: dict[str, Tool] = {}
    for tool in conversation.tools:
        if not re.fullmatch(TOOL_NAME_PATTERN, tool.name):
            raise RequestError(
                f"The tool name {tool.name[:_MAX_QUOTED_NAME_LENGTH]!r} must consist of 1 to 128 letters, digits and "
                "characters of _-.:/",
                param="tools",
            )
        if tools_by_name.setdefault(tool.name, tool) != tool:
            raise RequestError(f"Two different tools are named {tool.name!r}.", param="tools")
    allowed_names = dict.fromkeys(tools_by_name if conversation.allowed_tools is None else conversation.allowed_tools)
    for name in allowed_names:
        if name not in tools_by_name:
            message = f"`tool_choice` names {name[:_MAX_QUOTED_NAME_LENGTH]!r}, which is not in `tools`."
            raise RequestError(message, param="tool_choice")
    if conversation.tool_choice == "required" and not allowed_names:
        raise RequestError("`tool_choice` requires a tool call, but no tool is offered.", param="tool_choice")
    if conversation.tool_choice == "none":
        return []
    return [tools_by_name[name] for name in allowed_names]
