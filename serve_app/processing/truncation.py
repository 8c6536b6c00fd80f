"""Shortens a prompt that the client allows to be truncated."""

from bisect import bisect_left
from dataclasses import replace

from actors.errors import RequestError
from serve_app.chat.conversation import Conversation
from serve_app.processing.prompts import render_prompt
from serve_app.processing.served_model import LoadedModel

_INSTRUCTION_ROLES = ("system", "developer")


def truncate_tokens(model: LoadedModel, token_ids: list[int], limit: int | None, max_tokens: int | None) -> list[int]:
    """Keep the last `limit` tokens. A `limit` of -1 keeps as many as the context allows, and None keeps all."""
    if limit is None:
        return token_ids
    if limit == 0:
        raise RequestError("`truncate_prompt_tokens` must be positive or -1, not 0.", param="truncate_prompt_tokens")
    if limit == -1:
        limit = _get_prompt_budget(model, 1 if max_tokens is None else max_tokens)
    return token_ids[-limit:]


def truncate_conversation(model: LoadedModel, conversation: Conversation, max_tokens: int | None) -> Conversation:
    """Drop the oldest messages, except instructions, until the output has space. The last message is always kept."""
    messages = conversation.messages
    budget = _get_prompt_budget(model, max_tokens or model.info.max_model_len // 4)
    # A tool result is dropped together with its call.
    start_indices = [index for index, message in enumerate(messages) if message.role in ("user", "assistant")]
    if not start_indices:
        return conversation

    def drop_messages(start_index: int) -> Conversation:
        instructions = [message for message in messages[:start_index] if message.role in _INSTRUCTION_ROLES]
        return replace(conversation, messages=[*instructions, *messages[start_index:]])

    def fits_budget(start_index: int) -> bool:
        try:
            return len(render_prompt(model, drop_messages(start_index), budget).prompt_token_ids) <= budget
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    return drop_messages(start_indices[bisect_left(start_indices[:-1], True, key=fits_budget)])


def _get_prompt_budget(model: LoadedModel, max_tokens: int) -> int:
    """Clients send large values of `max_tokens` to any model, so the output reserves at most half of the context."""
    max_model_len = model.info.max_model_len
    return max_model_len - min(max_tokens, max_model_len // 2)
