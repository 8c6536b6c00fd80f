"""The `tools` and `tool_choice` request fields of the Chat Completions and Responses APIs."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from actors.errors import RequestError
from serve_app.api.body import make_unsupported_error
from serve_app.api.content import ToolName, build_tool_description
from serve_app.chat.conversation import Tool


class FunctionDefinition(Struct, kw_only=True):
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None  # Anthropic's field, which gateways forward


class FunctionTool(FunctionDefinition, kw_only=True):
    """Chat Completions nests the definition under `function`, and Responses does not. Both APIs accept both forms."""

    type: str = "function"
    function: FunctionDefinition | None = None
    namespace: str | None = None  # in the `tool_choice` of Responses

    def get_name(self, param: str) -> str:
        name = (self.function or self).name
        if not name:
            raise RequestError(f"A {self.type} in `{param}` has no name.", param=param)
        return name

    def to_tool(self, param: str) -> Tool:
        if self.type != "function":
            raise make_unsupported_error(f"A tool of type {self.type!r}", param)
        function = self.function or self
        description = build_tool_description(function.description, function.input_examples)
        return Tool(self.get_name(param), description, function.parameters, bool(function.strict))


class _AllowedTools(Struct):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = []


class ToolChoiceObject(FunctionTool, kw_only=True):
    """A named function, or a list of allowed tools, which Chat Completions nests under `allowed_tools`."""

    allowed_tools: _AllowedTools | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = []


ToolChoice = Literal["auto", "none", "required"] | ToolChoiceObject


def convert_tool_choice(
    tool_choice: ToolChoice,
    parallel_tool_calls: bool,
    resolve_names: Callable[[FunctionTool], list[str]] = lambda tool: [tool.to_tool("tool_choice").name],
) -> dict[str, Any]:
    """Return the `Conversation` fields for these request fields. `resolve_names` lists an entry's tools."""
    fields = {"parallel_tool_calls": parallel_tool_calls}
    if isinstance(tool_choice, str):
        return fields | {"tool_choice": tool_choice}
    if tool_choice.type != "allowed_tools":
        return {"tool_choice": "required", "allowed_tools": resolve_names(tool_choice), "parallel_tool_calls": False}
    allowed_tools = tool_choice.allowed_tools or _AllowedTools(tool_choice.mode, tool_choice.tools)
    names = [name for tool in allowed_tools.tools for name in resolve_names(tool)]
    return fields | {"tool_choice": allowed_tools.mode, "allowed_tools": names}
