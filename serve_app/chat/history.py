"""Converts a conversation's messages and tools to the input that one model's chat template accepts."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import msgspec

from serve_app.chat.conversation import ImagePart, Message, MessageContent, Tool, ToolCall, join_contents, list_images
from serve_app.chat.formats import ReasoningFormat, ToolCallFormat
from serve_app.chat.template import ChatTemplate, TemplateMessage
from serve_app.chat.tool_schema import ToolSchema

_SHORT_ID_LENGTH = 9


@dataclass(frozen=True, slots=True, kw_only=True)
class MessageAdapter:
    template: ChatTemplate
    call_format: ToolCallFormat
    reasoning_format: ReasoningFormat | None
    inlines_calls: bool  # earlier calls are written into the content, because the template cannot render them
    # Escapes special tokens. It is applied to all client-provided data, and never to markup that the server adds.
    escape: Callable[[Any], Any]

    def convert_messages(
        self, messages: Sequence[Message], system_additions: list[str]
    ) -> tuple[list[TemplateMessage], list[ImagePart]]:
        """Return the template's `messages`, and the images in the order in which it renders them.

        `system_additions` are appended to the system prompt.
        """
        system_contents, messages = self._extract_system_contents(messages)
        if not self.inlines_calls:
            messages = _relocate_call_texts(messages, self.call_format)
            if self.call_format.single_call_per_message:
                messages = _split_parallel_calls(messages)
        converted = self._convert_turns(messages)
        if self._lacks_user_message(converted):
            converted.insert(0, {"role": "user", "content": ""})
        if self.template.requires_alternating_roles:
            converted = _alternate_roles(converted)
        self._insert_system_prompt(converted, system_contents, system_additions)
        images = [image for message in converted for image in list_images(message["content"])]
        return [message | {"content": self._format_content(message)} for message in converted], images

    def convert_tools(self, tools: Sequence[Tool]) -> list[Any]:
        """Return the template's `tools`."""
        functions = self._build_function_definitions(tools)
        if self.template.rewrites_schemas:
            for function in functions:
                function["parameters"] = ToolSchema(function["parameters"]).inline_refs()
        return [{"type": "function", "function": function} for function in functions]

    def build_tools_prompt(self, tools: Sequence[Tool]) -> str:
        """Return system prompt text that describes `tools`, for a template that does not render them."""
        functions = self._build_function_definitions(tools)
        definitions = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        example = self.call_format.format_calls([("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        return (
            f"You can call these tools:\n{definitions}\n\n"
            f"To call one, write its name and arguments like this:\n{example}"
        )

    def _build_function_definitions(self, tools: Sequence[Tool]) -> list[Any]:
        empty_schema = {"type": "object", "properties": {}}
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters or empty_schema}
            for tool in tools
        ]
        return self.escape(functions)

    def _extract_system_contents(self, messages: Sequence[Message]) -> tuple[list[MessageContent], list[Message]]:
        """Return the parts of the system prompt, and the other messages.

        A non-leading system message becomes part of the system prompt if the template would reject or drop it.
        """
        system_contents = []
        other_messages: list[Message] = []
        for message in messages:
            stays_in_position = bool(other_messages) and self.template.renders_non_leading_system
            if message.role in ("system", "developer") and not stays_in_position:
                system_contents.append(self._escape_content(message.content))
            else:
                other_messages.append(message)
        return system_contents, other_messages

    def _convert_turns(self, messages: Sequence[Message]) -> list[TemplateMessage]:
        """Each returned message has escaped `MessageContent`, which `_format_content` converts for the template."""
        tool_names_by_call_id = {call.id: call.name for message in messages for call in message.tool_calls}
        converted: list[TemplateMessage] = []
        inline_results: list[MessageContent] = []
        follows_call = False
        for message, next_message in zip_longest(messages, messages[1:]):
            content = self._escape_content(message.content)
            if message.role != "tool":
                follows_call = bool(message.tool_calls)
            if message.role in ("system", "developer"):
                converted.append({"role": "system", "content": content})
            elif message.role == "assistant":
                converted.append(self._convert_assistant_message(message))
            elif message.role == "user":
                converted.append({"role": "user", "content": content, "name": self.escape(message.name) or None})
            elif self._renders_tool_result(follows_call):
                name = self.escape(tool_names_by_call_id.get(message.tool_call_id, message.name)) or "unknown"
                call_id = self._convert_call_id(message.tool_call_id)
                converted.append({"role": "tool", "content": content, "name": name, "tool_call_id": call_id})
            else:
                inline_results.append(join_contents(["<tool_response>\n", content, "\n</tool_response>"], ""))
                if next_message is None or next_message.role != "tool":
                    converted.append({"role": "user", "content": join_contents(inline_results, "\n")})
                    inline_results = []
        return converted

    def _renders_tool_result(self, follows_call: bool) -> bool:
        if not follows_call:
            return self.template.renders_tool_results and self.template.renders_result_without_call
        return self.template.renders_tool_results or not self.inlines_calls

    def _lacks_user_message(self, messages: list[TemplateMessage]) -> bool:
        """Return whether the template needs a user message before `messages`, which exclude the system prompt."""
        roles = [message["role"] for message in messages]
        if self.template.requires_leading_user_message:
            return roles[:1] != ["user"]
        return self.template.requires_user_message and "user" not in roles

    def _insert_system_prompt(
        self, messages: list[TemplateMessage], system_contents: list[MessageContent], system_additions: list[str]
    ) -> None:
        template = self.template
        if system_additions and not system_contents and template.default_system_prompt:
            system_contents = [template.default_system_prompt]  # an explicit system message replaces the default
        contents = [*system_contents, *system_additions]
        user_messages = [message for message in messages if message["role"] == "user"]
        if user_messages and (template.drops_system or template.rejects_system):
            # Mistral Nemo's template writes the system prompt before the last user message, but only if that is final.
            target = user_messages[-1] if template.drops_system else user_messages[0]
            target["content"] = _join_paragraphs(*contents, target["content"])
        elif contents:
            messages.insert(0, {"role": "system", "content": _join_paragraphs(*contents)})

    def _escape_content(self, content: MessageContent) -> MessageContent:
        return self.escape(content) if isinstance(content, str) else tuple(map(self.escape, content))

    def _format_content(self, message: TemplateMessage) -> str | list[dict[str, str]]:
        content: MessageContent = message["content"]
        if isinstance(content, str):
            is_empty_response = message["role"] == "assistant" and not content and "tool_calls" not in message
            if is_empty_response and self.template.rejects_empty_assistant_text:
                return [{"type": "text", "text": ""}]
            return content
        if message["role"] == "user":
            return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]
        # Most templates reject or drop an image part in other roles.
        return "".join(part if isinstance(part, str) else self.template.image_markup for part in content)

    def _convert_assistant_message(self, message: Message) -> TemplateMessage:
        content = self.escape(message.text)
        converted: TemplateMessage = {"role": "assistant", "name": self.escape(message.name) or None}
        calls = [(self.escape(call.name), self.escape(_parse_arguments(call))) for call in message.tool_calls]
        if calls and self.inlines_calls:
            if content:
                content += "\n"
            serialized_calls = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
            content += self.call_format.format_calls(serialized_calls)
        elif calls:
            converted["tool_calls"] = [
                {
                    "id": self._convert_call_id(call.id),
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for call, (name, arguments) in zip(message.tool_calls, calls, strict=True)
            ]
        if message.reasoning:
            # Transformers copies `reasoning` to `reasoning_content` and `thinking`.
            converted["reasoning"] = self.escape(message.reasoning)
            reasoning_format = self.reasoning_format
            if reasoning_format and reasoning_format.needs_inline_history:
                content = reasoning_format.start_tag + converted["reasoning"] + reasoning_format.end_tag + content
        converted["content"] = content
        return converted

    def _convert_call_id(self, call_id: str) -> str:
        if self.call_format.needs_short_ids and not re.fullmatch(f"[A-Za-z0-9]{{{_SHORT_ID_LENGTH}}}", call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]
        return str(self.escape(call_id))


def _join_paragraphs(*contents: MessageContent) -> MessageContent:
    return join_contents(filter(None, contents), "\n\n")


def _alternate_roles(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Make user and assistant messages alternate. As in Mistral's templates, calls and results are not counted.

    Adjacent messages of one role are merged. If other messages separate them, an empty message is inserted.
    """
    alternating: list[TemplateMessage] = []
    previous_message: TemplateMessage = {"role": "assistant"}
    merged_contents: list[tuple[TemplateMessage, list[MessageContent]]] = []
    for message in messages:
        role = message["role"]
        if role not in ("user", "assistant") or "tool_calls" in message:
            alternating.append(message)
            continue
        if role == previous_message["role"]:
            if alternating and alternating[-1] is previous_message:
                merged_contents[-1][1].append(message["content"])
                continue
            alternating.append({"role": "user" if role == "assistant" else "assistant", "content": ""})
        alternating.append(message)
        merged_contents.append((message, [message["content"]]))
        previous_message = message
    for message, contents in merged_contents:
        message["content"] = _join_paragraphs(*contents)
    return alternating


def _relocate_call_texts(messages: Sequence[Message], call_format: ToolCallFormat) -> list[Message]:
    """Move the text of each message with tool calls to where the template renders it.

    In a finished turn, templates drop reasoning, so the text moves to the turn's last message instead.
    """
    placement = call_format.content_placement
    turn_end_indices = {index for index, message in enumerate(messages) if _ends_turn(message)}
    last_turn_end_index = max(turn_end_indices, default=-1)
    relocated = []
    deferred_texts: list[str] = []
    for index, message in enumerate(messages):
        if deferred_texts and index in turn_end_indices:
            if message.role != "assistant":
                relocated += [Message("assistant", _join_paragraphs(*deferred_texts)), message]
            else:
                relocated.append(replace(message, content=_join_paragraphs(*deferred_texts, message.content)))
            deferred_texts = []
        elif placement == "same_message" or not (message.tool_calls and message.content):
            relocated.append(message)
        elif placement == "previous_message" or (placement == "turn_end" and index > last_turn_end_index):
            relocated += [replace(message, tool_calls=()), replace(message, content="")]
        elif placement == "reasoning" and index > last_turn_end_index:
            relocated.append(replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.text}".strip()))
        else:
            deferred_texts.append(message.text)
            relocated.append(replace(message, content=""))
    return relocated


def _ends_turn(message: Message) -> bool:
    return message.role != "tool" and not message.tool_calls


def _split_parallel_calls(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with each tool call in a separate message, directly followed by its result."""
    groups: list[list[Message]] = []
    # The groups of the latest calls that have no result yet. Call ids need not be unique.
    pending_groups_by_call_id: dict[str, list[list[Message]]] = {}
    for message in messages:
        if message.role == "tool" and pending_groups_by_call_id.get(message.tool_call_id):
            pending_groups_by_call_id[message.tool_call_id].pop(0).append(message)
        elif message.tool_calls:
            pending_groups_by_call_id = {}
            for index, call in enumerate(message.tool_calls):
                base_message = message if index == 0 else Message("assistant")
                group = [replace(base_message, tool_calls=[call])]
                groups.append(group)
                pending_groups_by_call_id.setdefault(call.id, []).append(group)
        else:
            groups.append([message])
    return [message for group in groups for message in group]


def _parse_arguments(call: ToolCall) -> dict[str, Any]:
    """Return `call.arguments` as an object, which templates require. A failed earlier call may contain any text."""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}")
        if isinstance(arguments, str):  # encoded twice
            arguments = msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        return {"arguments": call.arguments}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}
