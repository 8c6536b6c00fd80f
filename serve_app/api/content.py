"""Message content and tool descriptions, which the Chat Completions, Responses and Messages APIs share."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from actors.errors import RequestError
from serve_app.api.body import convert_value, make_unsupported_error, to_json_string
from serve_app.chat.conversation import ImagePart, Message, MessageContent, join_contents

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]

_TEXT_PART_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_REASONING_PART_TYPES = ("thinking", "redacted_thinking", "reasoning")
_IMAGE_PART_TYPES = ("image_url", "input_image", "image")


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    # The remaining fields are validated for each part type, as types use the same names differently.
    image_url: Any = None
    detail: Any = None
    file_id: Any = None
    source: Any = None
    content: Any = None
    title: Any = None
    context: Any = None
    thinking: Any = None
    tool_name: Any = None
    tabs: Any = None
    state_changes: Any = None


Content = str | list[str | ContentPart] | None


class _ImageUrl(Struct):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class _Base64Source(Struct, tag="base64"):
    data: str


class _UrlSource(Struct, tag="url"):
    url: str


class _DocumentSource(Struct):
    type: str
    data: str = ""
    content: Content = None


class _Document(Struct):
    source: _DocumentSource
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct):
    source: str
    title: str
    content: Content


def convert_content(content: Content, param: str) -> MessageContent:
    """Join adjacent text parts with newlines. `param` is the path of `content` in the request."""
    if not isinstance(content, list):
        return content or ""
    return join_contents((_convert_part(part, param) for part in content), "\n")


def extract_text(content: Content, param: str) -> str:
    """Like `convert_content`, for a field that cannot contain images."""
    converted_content = convert_content(content, param)
    if not isinstance(converted_content, str):
        raise make_unsupported_error(f"An image in `{param}`", param)
    return converted_content


def split_reasoning(content: Content, param: str) -> tuple[Content, str]:
    """Return `content` without its reasoning parts, and the text of those."""
    if not isinstance(content, list):
        return content, ""
    remaining_parts = []
    texts = []
    for part in content:
        if isinstance(part, ContentPart) and part.type in _REASONING_PART_TYPES:
            # Mistral's `thinking` is a list of parts.
            texts.append(extract_text(convert_value(part.thinking or part.text, Content, param), param))
        else:
            remaining_parts.append(part)
    return remaining_parts, "\n".join(filter(None, texts))


def _convert_part(part: str | ContentPart, param: str) -> MessageContent | ImagePart:
    if isinstance(part, str):
        return part
    if part.type in _IMAGE_PART_TYPES:
        return _convert_image(part, param)
    if part.type == "document":
        return _convert_document(part, param)
    if part.type == "search_result":
        result = convert_value(asdict(part), _SearchResult, param)
        return f"Search result: {result.title}\nSource: {result.source}\n{extract_text(result.content, param)}"
    if part.type == "tool_reference":
        return f"The tool {convert_value(part.tool_name, ToolName, f'{param}.tool_name')} is available."
    if part.type == "browser_state":
        return f"Browser state: {to_json_string({'tabs': part.tabs, 'changes': part.state_changes or []})}"
    return _extract_part_text(part, param)


def _convert_document(part: ContentPart, param: str) -> MessageContent:
    document = convert_value(asdict(part), _Document, param)
    source = document.source
    if source.type not in ("text", "content"):
        raise make_unsupported_error(f"A document whose source has the type {source.type!r}", param)
    title = f"Document: {document.title}" if document.title else ""
    sections = [title, document.context or "", source.data or convert_content(source.content, param)]
    return join_contents(filter(None, sections), "\n")


def _convert_image(part: ContentPart, param: str) -> ImagePart:
    """Chat has an `image_url` object, Responses an `image_url` string, and Messages a `source`. All APIs take all."""
    if part.source is not None:
        source = convert_value(part.source, _Base64Source | _UrlSource, f"{param}.source")
        url = source.url if isinstance(source, _UrlSource) else f"data:;base64,{source.data}"
        return ImagePart(url, param=param)
    if part.image_url is None:
        if part.file_id is not None:
            raise make_unsupported_error("An image's `file_id`", param)
        raise RequestError(f"A part of type {part.type!r} in `{param}` has no `image_url` or `source`.", param=param)
    fields = part.image_url if isinstance(part.image_url, dict) else {"url": part.image_url}
    image_url = convert_value({"detail": part.detail} | fields, _ImageUrl, f"{param}.image_url")
    return ImagePart(image_url.url.strip(), "low" if image_url.detail == "low" else "high", param)


def _extract_part_text(part: ContentPart, param: str) -> str:
    if part.type not in _TEXT_PART_TYPES:
        raise make_unsupported_error(f"Content of type {part.type!r}", param)
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise RequestError(f"A part of type {part.type!r} in `{param}` has no text.", param=param)
    return text


def merge_consecutive_messages(messages: Iterable[Message]) -> list[Message]:
    """In the Responses and Messages APIs, one user or assistant turn can consist of several messages."""
    merged_messages: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        if role not in ("user", "assistant"):
            merged_messages += group
            continue
        turn = list(group)
        content = join_contents((message.content for message in turn if message.content), "\n")
        reasoning = "\n".join(message.reasoning for message in turn if message.reasoning)
        tool_calls = [call for message in turn for call in message.tool_calls]
        merged_messages.append(Message(role, content, reasoning, tool_calls))
    return merged_messages


def drop_reasoning(messages: list[Message], end_index: int) -> list[Message]:
    """Return `messages` with no reasoning in those before `end_index`."""
    return [replace(message, reasoning="") for message in messages[:end_index]] + messages[end_index:]


def build_tool_description(description: str | None, input_examples: list[dict[str, Any]] | None) -> str:
    """Chat templates have no field for a tool's examples, so they become part of its description."""
    lines = [description] if description else []
    lines += [f"Example input: {to_json_string(example)}" for example in input_examples or ()]
    return "\n".join(lines)
