"""The `messages` of the Messages API, and the conversion of their content blocks."""

import re
from typing import Any, Literal

from msgspec import Struct

from serve_app.api.anthropic.tools import ToolChange, ToolSet
from serve_app.api.body import convert_value, to_json_string
from serve_app.api.content import Content, ContentPart, convert_content, split_reasoning
from serve_app.chat.conversation import Message, ToolCall, join_contents

_ENCRYPTED_FIELD_PATTERN = re.compile(r'"encrypted_\w{1,32}":"[^"]*",?')


class _ContentBlock(ContentPart):
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    is_error: bool | None = None
    tool: Any = None


class _ToolResult(Struct):
    content: Content


class InputMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_ContentBlock]

    def to_messages(self, tools: ToolSet, param: str) -> list[Message]:
        """Apply this message's tool changes to `tools`, and convert its other blocks.

        A user message can contain tool results, which chat templates expect as separate messages.
        """
        role: Any = "developer" if self.role == "system" else self.role  # a developer message is valid at any index
        if isinstance(self.content, str):
            return [Message(role, self.content)]
        tool_results = []
        tool_calls = []
        content_parts: list[str | ContentPart] = []
        for block in self.content:
            match self.role, block.type:
                case "user", "tool_result":
                    tool_results.append(_convert_tool_result(block, param))
                case "assistant", "tool_use":
                    tool_calls.append(ToolCall(block.id, block.name, to_json_string(block.input or {})))
                case "assistant", block_type if block_type.endswith(("_tool_use", "_tool_result")):
                    content_parts.append(_describe_hosted_tool_block(block))
                case _, "tool_addition" | "tool_removal":
                    change = convert_value(block.tool, ToolChange, f"{param}.tool")
                    tools.apply_change(change, is_addition=block.type == "tool_addition")
                case _, "compaction":  # a summary of earlier turns, or null if Anthropic's server failed to write one
                    content_parts.append(convert_value(block.content or "", str, f"{param}.content"))
                case _, "fallback" | "mcp_tool_listing":  # the state of Anthropic's server, with no text for the model
                    pass
                case _:
                    content_parts.append(block)
        if not content_parts and (tool_results or self.role == "system"):
            return tool_results
        content, reasoning = split_reasoning(content_parts, param) if role == "assistant" else (content_parts, "")
        return [*tool_results, Message(role, convert_content(content, param), reasoning, tool_calls)]


def _describe_hosted_tool_block(block: _ContentBlock) -> str:
    """Return the text of a call that Anthropic's server executed, or of its result."""
    if block.type.endswith("_tool_use"):
        return f"{block.name}: {to_json_string(block.input)}"
    return f"{block.type}: {_ENCRYPTED_FIELD_PATTERN.sub('', to_json_string(block.content))}"


def _convert_tool_result(block: _ContentBlock, param: str) -> Message:
    result = convert_value({"content": block.content}, _ToolResult, param)
    content = convert_content(result.content, param)
    if block.is_error:
        content = join_contents(["Error: ", content], "")
    return Message("tool", content, tool_call_id=block.tool_use_id)
