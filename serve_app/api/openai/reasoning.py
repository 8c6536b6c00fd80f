"""The `reasoning` request field of the Chat Completions and Responses APIs."""

from typing import Literal

from msgspec import Struct

from serve_app.api.content import ReasoningEffort, drop_reasoning
from serve_app.chat.conversation import Message
from serve_app.processing.params import NonNegativeInt


class ReasoningOptions(Struct, frozen=True):
    """The `reasoning` object of Responses. Clients send it to chat too, with OpenRouter's additional fields."""

    effort: ReasoningEffort | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    enabled: bool | None = None
    max_tokens: NonNegativeInt | None = None
    exclude: bool | None = None

    def get_effort(self) -> ReasoningEffort | None:
        if self.enabled is False:
            return "none"
        if self.enabled and self.effort is None:
            return "medium"
        return self.effort

    def get_budget(self, thinking_token_budget: int | None) -> int | None:
        return self.max_tokens if thinking_token_budget is None else thinking_token_budget

    def apply_context(self, messages: list[Message]) -> list[Message]:
        """Unless `context` is `current_turn`, the chat template decides which earlier reasoning the model sees."""
        if self.context != "current_turn":
            return messages
        user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
        return drop_reasoning(messages, max(user_indices, default=0))
