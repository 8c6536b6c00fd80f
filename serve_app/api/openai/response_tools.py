"""The tools of the Responses API. The model sees custom tools and the members of namespaces as plain functions."""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from pydantic_core import from_json

from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.body import convert_value, to_json_string
from serve_app.api.hosted_tools import is_hosted_tool, report_hosted_tools
from serve_app.api.openai.tools import FunctionTool, ToolChoice, convert_tool_choice
from serve_app.api.serializer import JsonObject
from serve_app.chat.conversation import Tool

ToolList = Annotated[list[JsonObject], Meta(max_length=limits.MAX_TOOLS)]


class _InputFormat(Struct, frozen=True):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _ToolDefinition(FunctionTool, kw_only=True):
    format: _InputFormat | None = None  # of a custom tool
    tools: ToolList = []  # of a namespace

    def to_tool(self, param: str) -> Tool:
        if self.type != "custom":
            return super().to_tool(param)
        input_format = self.format or _InputFormat()
        description = self.description or ""
        input_schema = {"type": "string", "description": "The tool's input, as plain text."}
        if input_format.type == "grammar":
            description += f"\nThe input must match this {input_format.syntax} grammar:\n{input_format.definition}"
            if input_format.syntax == "regex":
                input_schema["pattern"] = f"^(?:{input_format.definition})$"
        parameters = {"type": "object", "properties": {"input": input_schema}, "required": ["input"]}
        return Tool(self.get_name(param), description.strip(), parameters, strict="pattern" in input_schema)


class ToolIdentity(NamedTuple):
    """How the client refers to a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ToolSet:
    """A request's tools. The prompt qualifies a tool's name with its namespace only if the name is ambiguous."""

    def __init__(self, definitions_by_param: dict[str, list[JsonObject]]) -> None:
        self._members: list[tuple[ToolIdentity, Tool]] = []
        self._hosted_types: list[str] = []
        for param, definitions in definitions_by_param.items():
            self._add_definitions(definitions, param)
        report_hosted_tools(self._hosted_types, has_callable_tools=bool(self._members))

        name_counts = Counter(identity.name for identity, _ in self._members)
        self.tools: list[Tool] = []
        self._identities: dict[str, ToolIdentity] = {}
        self._prompt_names: dict[tuple[str, str | None], str] = {}
        for identity, tool in self._members:
            if identity.namespace and name_counts[identity.name] > 1:
                tool = replace(tool, name=f"{identity.namespace}.{identity.name}")
            self.tools.append(tool)
            self._identities[tool.name] = identity
            self._prompt_names[identity.name, identity.namespace] = tool.name

    def get_prompt_name(self, name: str, namespace: str | None) -> str:
        return self._prompt_names.get((name, namespace), name)

    def get_identity(self, prompt_name: str) -> ToolIdentity:
        return self._identities.get(prompt_name) or ToolIdentity(prompt_name)

    def convert_options(self, tool_choice: ToolChoice, parallel_tool_calls: bool) -> dict[str, Any]:
        """Return the `Conversation` fields that describe the tools."""
        return {"tools": self.tools} | convert_tool_choice(tool_choice, parallel_tool_calls, self._resolve_choice)

    def _resolve_choice(self, tool: FunctionTool) -> list[str]:
        if tool.type == "namespace":
            return [name for name, identity in self._identities.items() if identity.namespace == tool.name]
        name = tool.get_name("tool_choice") if tool.type == "custom" else tool.to_tool("tool_choice").name
        return [self.get_prompt_name(name, tool.namespace)]

    def _add_definitions(
        self, definitions: list[JsonObject], param: str, namespace: _ToolDefinition | None = None
    ) -> None:
        for index, fields in enumerate(definitions):
            tool_type = str(fields.get("type"))
            if is_hosted_tool(tool_type):
                self._hosted_types.append(tool_type)
                continue
            definition = convert_value(fields, _ToolDefinition, f"{param}[{index}]")
            if tool_type == "namespace" and namespace is None:
                self._add_definitions(definition.tools, f"{param}[{index}].tools", definition)
                continue
            tool = definition.to_tool("tools")
            identity = ToolIdentity(tool.name, is_custom=tool_type == "custom")
            if namespace:
                identity = identity._replace(namespace=namespace.get_name("tools"))
                # The namespace's description can be long, so only its first member has it.
                summary = f" {namespace.description}" if index == 0 and namespace.description else ""
                tool = replace(tool, description=f"Namespace: {namespace.name}.{summary}\n{tool.description}".strip())
            self._members.append((identity, tool))
            if len(self._members) > limits.MAX_TOOLS:
                raise RequestError(f"The request has more than {limits.MAX_TOOLS} tools.", param="tools")


def format_tool_definition(fields: JsonObject) -> JsonObject:
    """Return a request's tool as the response object repeats it, where a function has all of its fields."""
    if fields.get("type", "function") != "function":
        return fields
    return {"type": "function", **vars(convert_value(fields, FunctionTool).to_tool("tools"))}


def wrap_custom_input(text: str) -> JsonObject:
    return {"input": text}


def unwrap_custom_input(arguments: str) -> str:
    """Return a custom tool's input from the possibly truncated `arguments`, even if the model misnamed the key."""
    try:
        value = from_json(arguments, allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    if "input" in value:
        return to_json_string(value["input"])
    texts = [member for member in value.values() if isinstance(member, str)]
    if len(texts) == len(value) <= 1:
        return "".join(texts)
    return arguments
