"""The input items of the Responses API, and their conversion to messages."""

from typing import Any, Literal

from msgspec import Struct

from actors.errors import RequestError
from serve_app.api.body import convert_value, make_unsupported_error, to_json_string
from serve_app.api.content import Content, ContentPart, convert_content, extract_text
from serve_app.api.openai.response_tools import ToolSet, wrap_custom_input
from serve_app.api.serializer import JsonObject
from serve_app.chat.conversation import Message, ToolCall

_METADATA_FIELDS = ("id", "type", "status", "call_id", "fingerprint")
_MCP_ITEM_TYPES = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None


class _CallItem(Struct):
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: Content = None


def get_referenced_id(item: JsonObject) -> str | None:
    """Return the id that `item` refers to, or None if it is not a reference. A reference may omit its `type`."""
    is_reference = item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))
    item_id = item.get("id")
    return item_id if is_reference and isinstance(item_id, str) else None


def make_not_found_error(object_type: str, object_id: str, param: str | None = None) -> RequestError:
    """The error must not reveal whether the id has expired, or belongs to another API key."""
    return RequestError(
        f"No {object_type} with the id {object_id[:200]!r} is stored. "
        "It may have expired, or its request had `store: false`.",
        404,
        param,
        "previous_response_not_found" if param == "previous_response_id" else "not_found",
    )


def convert_item(item: JsonObject, tools: ToolSet, param: str) -> Message | None:
    """Return None for an item that is not part of the history. `param` is the path of `item` in the request."""
    if (item_id := get_referenced_id(item)) is not None:
        raise make_not_found_error("item", item_id, param)
    item_type = convert_value(item.get("type") or "message", str, f"{param}.type")
    match item_type:
        case "message":
            message = convert_value(item, _MessageItem, param)
            if not message.role or message.content is None:
                raise RequestError(f"`{param}` needs a `role` and a `content`.", param=param)
            return Message(message.role, convert_content(message.content, f"{param}.content"))
        case "reasoning":
            message = convert_value(item, _MessageItem, param)
            return Message("assistant", reasoning=extract_text(message.content or message.summary, f"{param}.content"))
        case "function_call" | "custom_tool_call":
            call = convert_value(item, _CallItem, param)
            if not call.name:
                raise RequestError(f"`{param}` has no `name`.", param=param)
            arguments = call.arguments if item_type == "function_call" else wrap_custom_input(call.input or "")
            name = tools.get_prompt_name(call.name, call.namespace)
            tool_call = ToolCall(call.call_id or "", name, to_json_string(arguments or {}))
            return Message("assistant", tool_calls=[tool_call])
        case "function_call_output" | "custom_tool_call_output":
            call = convert_value(item, _CallItem, param)
            return Message("tool", convert_content(call.output, f"{param}.output"), tool_call_id=call.call_id or "")
        case "additional_tools":
            return None
        case "item_reference":
            raise RequestError(f"`{param}` has no `id`.", param=param)
    return _convert_builtin_tool_item(item, item_type, param)


def normalize_item(item: JsonObject) -> JsonObject:
    """Return an input item without the shorthand forms that only a request may use."""
    item = {"status": "completed"} | item | {"type": item.get("type") or "message"}
    if item["type"] == "message" and isinstance(item["content"], str):
        part: JsonObject = {"type": "input_text", "text": item["content"]}
        if item["role"] == "assistant":
            part |= {"type": "output_text", "annotations": [], "logprobs": []}
        item["content"] = [part]
    return item


def _convert_builtin_tool_item(item: JsonObject, item_type: str, param: str) -> Message:
    """Convert the record of one of OpenAI's own tools, from a conversation that started on another server."""
    fields = {name: value for name, value in item.items() if name not in _METADATA_FIELDS}
    if item_type == "image_generation_call":
        fields.pop("result", None)  # an image in base64, which would fill the context as text
    payload = to_json_string(fields)
    call_id = convert_value(item.get("call_id") or "", str, f"{param}.call_id")
    if item_type == "computer_call_output":
        screenshot = convert_value(item.get("output"), ContentPart, f"{param}.output")
        screenshot.type = "input_image"
        return Message("tool", convert_content([screenshot], f"{param}.output"), tool_call_id=call_id)
    if item_type.endswith("_output"):
        return Message("tool", payload, tool_call_id=call_id)
    if (item_type.endswith("_call") or item_type == "program") and call_id:
        return Message("assistant", tool_calls=[ToolCall(call_id, item_type.removesuffix("_call"), payload)])
    if item_type.endswith("_call") or item_type in _MCP_ITEM_TYPES:  # a hosted call contains its result
        return Message("assistant", f"{item_type}: {payload}")
    raise make_unsupported_error(f"An input item of type {item_type!r}", param)
