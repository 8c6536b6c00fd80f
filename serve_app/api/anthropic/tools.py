"""The tools of the Messages API, which blocks in the history can add and remove."""

from typing import Any, Literal

from msgspec import Struct

from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.body import make_unsupported_error
from serve_app.api.content import ToolName, build_tool_description
from serve_app.api.hosted_tools import is_hosted_tool, report_hosted_tools
from serve_app.chat.conversation import Tool


class ToolDefinition(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None

    def to_tool(self) -> Tool:
        if self.type not in (None, "custom"):
            raise make_unsupported_error(f"A tool of type {self.type!r}", "tools")
        if not self.name:
            raise RequestError("A tool in `tools` has no name.", param="tools")
        description = build_tool_description(self.description, self.input_examples)
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class ToolChange(Struct):
    """The `tool` of a `tool_addition` or `tool_removal` block."""

    type: Literal["tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"]
    name: ToolName | None = None
    definition: ToolDefinition | None = None


class ToolSet:
    """A prompt lists its tools once, so it has those that are offered at the end of the history."""

    def __init__(self, definitions: list[ToolDefinition]) -> None:
        self._definitions = definitions
        self._inline_definitions: dict[str | None, ToolDefinition] = {}  # by name
        self._removed_names: set[str | None] = set()

    def apply_change(self, change: ToolChange, is_addition: bool) -> None:
        if is_hosted_tool(change.type):
            return
        name = change.definition.name if change.definition else change.name
        if not is_addition:
            self._removed_names.add(name)
            return
        self._removed_names.discard(name)
        if change.definition:
            self._inline_definitions[name] = change.definition

    def list_offered_tools(self) -> list[Tool]:
        definitions = [tool for tool in self._definitions if tool.name not in self._inline_definitions]
        definitions += self._inline_definitions.values()
        if len(definitions) > limits.MAX_TOOLS:
            raise RequestError(f"The request has more than {limits.MAX_TOOLS} tools.", param="tools")
        tools = [tool.to_tool() for tool in definitions if not is_hosted_tool(tool.type)]
        report_hosted_tools((str(tool.type) for tool in definitions if is_hosted_tool(tool.type)), bool(tools))
        return [tool for tool in tools if tool.name not in self._removed_names]
