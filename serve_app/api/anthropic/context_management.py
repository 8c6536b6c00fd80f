"""The `context_management` request field of the Messages API."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from serve_app.api import limits
from serve_app.api.body import convert_value, make_unsupported_error
from serve_app.api.content import drop_reasoning
from serve_app.chat.conversation import Message
from serve_app.processing.params import PositiveInt


class _ContextEdit(Struct):
    type: str
    keep: Any = None


class _KeepOption(Struct):
    type: Literal["thinking_turns", "all"]
    value: PositiveInt = 1


class ContextManagement(Struct, frozen=True):
    edits: Annotated[list[_ContextEdit], Meta(max_length=limits.MAX_CONTEXT_EDITS)] = []

    def apply_edits(self, messages: list[Message]) -> list[Message]:
        """Only thinking can be cleared. Claude Code sends that edit by default."""
        for index, edit in enumerate(self.edits):
            param = f"context_management.edits[{index}]"
            if not edit.type.startswith("clear_thinking_"):
                raise make_unsupported_error(f"A `context_management` edit of type {edit.type!r}", param)
            keep = {"type": edit.keep} if isinstance(edit.keep, str) else edit.keep
            keep_option = convert_value(keep or {"type": "thinking_turns"}, _KeepOption, f"{param}.keep")
            if keep_option.type == "thinking_turns":
                messages = drop_reasoning(messages, _find_thinking_turns_start(messages, keep_option.value))
        return messages


def _find_thinking_turns_start(messages: list[Message], turn_count: int) -> int:
    """Return the index at which the last `turn_count` turns with reasoning start. A user message starts a turn."""
    turn_starts: dict[int, None] = {}  # an ordered set
    turn_start = 0
    for index, message in enumerate(messages):
        if message.role == "user":
            turn_start = index
        elif message.reasoning:
            turn_starts[turn_start] = None
    return min(list(turn_starts)[-turn_count:], default=0)
