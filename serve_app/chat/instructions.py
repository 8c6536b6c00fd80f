"""The paragraphs that request options add to the system prompt."""

from collections.abc import Callable
from typing import Any

import msgspec

from serve_app.chat.conversation import JSON_OBJECT_SCHEMA, Conversation

_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers concise.", "high": "Give thorough, detailed answers."}


def build_instructions(conversation: Conversation, escape: Callable[[Any], Any]) -> list[str]:
    """`escape` is applied to the text that the client provided."""
    instructions = _build_schema_instructions(conversation, escape)
    if conversation.verbosity in _VERBOSITY_INSTRUCTIONS:
        instructions.append(_VERBOSITY_INSTRUCTIONS[conversation.verbosity])
    return instructions


def _build_schema_instructions(conversation: Conversation, escape: Callable[[Any], Any]) -> list[str]:
    """Return the paragraphs of the system prompt that describe a JSON content constraint."""
    constraint = conversation.content_constraint
    if constraint is None or constraint.grammar_type != "json" or not conversation.schema_in_prompt:
        return []
    if constraint.text == JSON_OBJECT_SCHEMA:
        instructions = ["Answer with a JSON object."]
    else:
        instructions = [f"Answer with JSON that follows this schema:\n{escape(_format_schema(constraint.text))}"]
    if conversation.content_description:
        instructions.append(escape(conversation.content_description))
    return instructions


def _format_schema(schema_text: str) -> str:
    """Return `schema_text` on one line, with Unicode escapes decoded. The grammar compiler rejects invalid JSON."""
    try:
        return msgspec.json.format(msgspec.json.encode(msgspec.json.decode(schema_text)), indent=0).decode()
    except msgspec.DecodeError:
        return schema_text
