"""The description of a request's output that its parser and its tool grammar share."""

from dataclasses import dataclass, field
from typing import Literal

from actors.errors import RequestError
from serve_app.chat.conversation import Conversation, Tool
from serve_app.chat.formats import ReasoningFormat, ToolCallFormat
from serve_app.chat.tool_schema import ALL_JSON_TYPES, ToolSchema, declares_required_properties

# The parser's state at the end of the prompt. At "turn_start" the model may still start reasoning.
InitialState = Literal["turn_start", "in_reasoning", "after_reasoning", "in_content"]
# "exact" is a regex, choice or grammar constraint, under which whitespace is significant.
ContentType = Literal["text", "json", "exact"]

# A root schema with only these keywords is treated as if it had `"additionalProperties": false`.
_BASIC_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputFormat:
    """What the outputs of one request may contain. Both its parser and its grammar are built from this."""

    reasoning_format: ReasoningFormat | None = None
    call_format: ToolCallFormat | None = None  # None if no tool may be called
    tool_schemas: dict[str, ToolSchema] = field(default_factory=dict)  # by tool name
    initial_state: InitialState = "turn_start"
    allows_parallel_calls: bool = True
    requires_call: bool = False
    content_type: ContentType = "text"
    is_constrained: bool = False  # by a grammar

    @property
    def triggers(self) -> tuple[str, ...]:
        """The tags that end unconstrained content."""
        reasoning_triggers = self.reasoning_format.triggers if self.reasoning_format else ()
        call_triggers = self.call_format.triggers if self.call_format else ()
        return reasoning_triggers + call_triggers


def build_output_format(
    conversation: Conversation,
    tools: list[Tool],
    initial_state: InitialState,
    call_format: ToolCallFormat,
    reasoning_format: ReasoningFormat | None,
) -> OutputFormat:
    """`tools` are those of `conversation` that the model may call."""
    requires_call = conversation.tool_choice == "required"
    if requires_call and initial_state == "in_content":
        message = "`tool_choice` cannot require a tool call if `continue_final_message` is true."
        raise RequestError(message, param="tool_choice")
    content_type: ContentType = "text"
    if conversation.content_constraint and not requires_call:
        content_type = "json" if conversation.content_constraint.grammar_type == "json" else "exact"
    has_disallowed_tools = 0 < len(tools) < len(conversation.tools)
    has_strict_tools = any(tool.strict for tool in tools)
    is_constrained = requires_call or content_type != "text" or has_disallowed_tools or has_strict_tools
    return OutputFormat(
        reasoning_format=reasoning_format,
        call_format=call_format if tools else None,
        tool_schemas={
            tool.name: _build_tool_schema(tool, call_format, is_constrained, requires_call) for tool in tools
        },
        initial_state=initial_state,
        allows_parallel_calls=conversation.parallel_tool_calls,
        requires_call=requires_call,
        content_type=content_type,
        is_constrained=is_constrained,
    )


def _build_tool_schema(
    tool: Tool, call_format: ToolCallFormat, is_constrained: bool, requires_call: bool
) -> ToolSchema:
    """Return the schema that the parser and, if `is_constrained`, the grammar use for `tool`."""
    is_enforced = requires_call or tool.strict
    root = {"type": "object"} | (tool.parameters or {"additionalProperties": False})
    if is_enforced and root["type"] != "object":
        raise RequestError(f"`parameters` of tool {tool.name!r} must be a schema of type object.", param="tools")
    # A function accepts only the arguments that it declares, but some clients strip `additionalProperties`.
    is_basic_object = isinstance(root.get("properties"), dict) and root.keys() <= _BASIC_OBJECT_KEYWORDS
    if is_basic_object and declares_required_properties(root):
        root["additionalProperties"] = False
    schema = ToolSchema(root)
    if is_enforced or not is_constrained or not tool.parameters:
        return schema
    # The grammar exists for another reason. This tool's schema might not compile, and must not fail the request.
    return _relax_schema(schema, call_format)


def _relax_schema(schema: ToolSchema, call_format: ToolCallFormat) -> ToolSchema:
    """Return a schema that always compiles, with only what `call_format` needs: property names and their types."""
    if call_format.argument_syntax == "json" or not schema.properties:
        return ToolSchema({"type": "object", "additionalProperties": True})
    properties = {}
    for name, property_schema in schema.properties.items():
        json_types = schema.get_json_types(property_schema)
        properties[name] = {} if json_types == ALL_JSON_TYPES else {"type": sorted(json_types)}
    required = schema.root.get("required")
    required_names = [name for name in properties if name in required] if isinstance(required, list) else []
    return ToolSchema({"type": "object", "properties": properties, "required": required_names})
