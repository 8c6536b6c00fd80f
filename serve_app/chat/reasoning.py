"""Applies a request's reasoning effort and budget to the template's variables, the prompt and the sampler."""

from typing import Any

from actors.protocol.request import ThinkingBudget
from serve_app.chat.conversation import Conversation
from serve_app.chat.formats import ReasoningFormat
from serve_app.chat.output_format import InitialState
from serve_app.chat.template import REASONING_EFFORTS, ChatTemplate

_GENERATION_PROMPT_SUFFIX_LENGTH = 100  # characters that are searched for a reasoning tag


def build_reasoning_kwargs(conversation: Conversation, template: ChatTemplate) -> dict[str, Any]:
    """Return the template variables that control reasoning. Each template reads one of them and ignores the other."""
    effort = conversation.reasoning_effort
    variables: dict[str, Any] = {}
    if effort and (template_effort := _find_nearest_effort(effort, template.reasoning_efforts)):
        variables["reasoning_effort"] = template_effort
    if effort or conversation.thinking_budget is not None:
        variables["enable_thinking"] = effort != "none" and conversation.thinking_budget != 0
    return variables


def _find_nearest_effort(effort: str, supported_efforts: list[str]) -> str | None:
    """Prefer the higher of two equally near levels. Only "none" maps to "none", which disables reasoning."""
    rank = REASONING_EFFORTS.index(effort)
    candidates = [level for level in reversed(supported_efforts) if level != "none" or effort == "none"]
    return min(candidates, key=lambda level: abs(REASONING_EFFORTS.index(level) - rank), default=None)


def resolve_reasoning_state(
    template: ChatTemplate, reasoning_format: ReasoningFormat | None, text: str, is_reasoning_disabled: bool
) -> tuple[str, InitialState]:
    """Return `text`, with an empty reasoning block if that is needed to disable reasoning, and the initial state.

    `text` ends in the template's generation prompt, so the suffix examined here is not client input.
    """
    if reasoning_format is None:
        return text, "turn_start"
    suffix = text[-_GENERATION_PROMPT_SUFFIX_LENGTH:].rstrip()
    if suffix.endswith(reasoning_format.end_tag):
        return text, "after_reasoning"
    is_in_reasoning = suffix.endswith(reasoning_format.start_tag)
    if not is_reasoning_disabled:
        return text, "in_reasoning" if is_in_reasoning else "turn_start"
    if not is_in_reasoning:
        if "enable_thinking" in template.source:
            return text, "after_reasoning"
        text += reasoning_format.start_tag
        if reasoning_format.end_suffix.isspace():
            text += reasoning_format.end_suffix
    return text + reasoning_format.end_tag + reasoning_format.end_suffix, "after_reasoning"


def build_thinking_budget(
    template: ChatTemplate,
    reasoning_format: ReasoningFormat | None,
    max_tokens: int | None,
    initial_state: InitialState,
) -> ThinkingBudget | None:
    if max_tokens is None or reasoning_format is None or initial_state not in ("turn_start", "in_reasoning"):
        return None
    start_token_ids = []
    if initial_state == "turn_start":
        start_token_ids = template.encode(reasoning_format.start_tag, is_escaped=False)
    end_token_ids = template.encode(reasoning_format.end_tag, is_escaped=False)
    return ThinkingBudget(max_tokens, start_token_ids, end_token_ids)
