"""The representation of a chat request that all the HTTP APIs convert to."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from actors.protocol.request import GrammarSpec, ImageDetail

JSON_OBJECT_SCHEMA = '{"type": "object"}'  # the schema of JSON mode
MAX_MESSAGES_AND_CALLS = 8192

_REMOTE_URL_PATTERN = re.compile("https?://", re.IGNORECASE)


@dataclass(frozen=True, slots=True, eq=False)  # compared by identity, as hashing `source` would be slow
class ImagePart:
    source: str | bytes = field(repr=False)  # a `data:`, HTTP or HTTPS URL, or the contents of a file
    detail: ImageDetail = "high"
    param: str = "messages"  # its path in the request, for error messages

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and _REMOTE_URL_PATTERN.match(self.source) is not None


# Content is a tuple only if it has an image. No two of a tuple's texts are adjacent, and none is empty.
type MessageContent = str | tuple[str | ImagePart, ...]


def join_contents(contents: Iterable[MessageContent | ImagePart], separator: str) -> MessageContent:
    """Concatenate `contents`, with `separator` between adjacent texts."""
    parts = [part for content in contents for part in (content if isinstance(content, tuple) else [content])]
    joined_parts: list[Any] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        adjacent_parts: list[Any] = list(group)
        joined_parts += [separator.join(adjacent_parts)] if is_text else adjacent_parts
    if all(isinstance(part, str) for part in joined_parts):
        return "".join(joined_parts)
    return tuple(filter(None, joined_parts))


def list_images(content: MessageContent) -> list[ImagePart]:
    return [] if isinstance(content, str) else [part for part in content if isinstance(part, ImagePart)]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # verbatim from the client, so possibly not valid JSON


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MessageContent = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        """The content without its images."""
        if isinstance(self.content, str):
            return self.content
        return "".join(part for part in self.content if isinstance(part, str))

    @property
    def images(self) -> list[ImagePart]:
        return list_images(self.content)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None  # a JSON schema, or None if the tool takes no arguments
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    # A named tool choice is represented as "required", with one allowed tool and no parallel calls.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # tool names; None allows all tools
    parallel_tool_calls: bool = True
    content_constraint: GrammarSpec | None = None  # applies to the content, after any reasoning
    content_description: str = ""  # rendered in the system prompt after the schema
    schema_in_prompt: bool = True
    verbosity: str | None = None  # "low" and "high" add an instruction to the system prompt
    reasoning_effort: str | None = None  # "none" disables reasoning
    thinking_budget: int | None = None  # the maximum number of reasoning tokens
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False  # overrides add_generation_prompt
    add_generation_prompt: bool = True
    sanitize_control_tokens: bool = True  # if False, special tokens in client text are not escaped

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]
