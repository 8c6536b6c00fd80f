"""Anthropic's Messages API: /v1/messages and /v1/messages/count_tokens."""

import re
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from pydantic_core import from_json

from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.anthropic.context_management import ContextManagement
from serve_app.api.anthropic.input_messages import InputMessage
from serve_app.api.anthropic.tools import ToolDefinition, ToolSet
from serve_app.api.body import make_unsupported_error
from serve_app.api.constraints import ResponseFormat
from serve_app.api.content import Content, ReasoningEffort, extract_text, merge_consecutive_messages
from serve_app.api.errors import format_anthropic_error
from serve_app.api.requests import GenerationRequest
from serve_app.api.serializer import JsonObject, generate_id
from serve_app.api.sse import encode_sse_event
from serve_app.chat.conversation import Conversation, Message
from serve_app.processing.input_processor import ProcessedRequest, process_chat_request
from serve_app.processing.output_processor import ChoiceDelta
from serve_app.processing.params import NonNegativeInt, StopStringList
from serve_app.processing.prompts import get_tokenize_limit, render_prompt
from serve_app.processing.response_stream import ResponseStream
from serve_app.processing.served_model import LoadedModel

# Claude Code starts its system prompt with a line that varies, which would cause prefix cache misses.
_BILLING_LINE_PATTERN = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
# Maps an output parser's event type to the type of the delta that streams it, and to that delta's text field.
_DELTA_FORMATS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: NonNegativeInt | None = None
    display: str | None = None


class _OutputConfig(Struct, frozen=True):
    effort: ReasoningEffort | None = None
    format: ResponseFormat | None = None
    task_budget: Any = None

    def __post_init__(self) -> None:
        if self.task_budget is not None:
            raise make_unsupported_error("`output_config.task_budget`", "output_config.task_budget")


class _AnthropicBaseRequest(GenerationRequest, kw_only=True):
    """The fields that determine the prompt."""

    accepts_images: ClassVar[bool] = True

    messages: Annotated[list[InputMessage], Meta(max_length=limits.MAX_MESSAGES)]
    system: Content = None
    tools: Annotated[list[ToolDefinition], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig = _ThinkingConfig()
    output_config: _OutputConfig = _OutputConfig()
    context_management: ContextManagement = ContextManagement()
    output_format: ResponseFormat | None = None  # the deprecated name of `output_config.format`

    def to_conversation(self) -> Conversation:
        system_prompt = _BILLING_LINE_PATTERN.sub("", extract_text(self.system, "system"))
        messages = [Message("system", system_prompt)] if system_prompt else []
        tools = ToolSet(self.tools)
        for index, message in enumerate(self.messages):
            messages += message.to_messages(tools, f"messages[{index}].content")
        tool_choice = self.tool_choice
        output_format = self.output_config.format or self.output_format
        is_thinking_enabled = self.thinking.type != "disabled"
        return Conversation(
            messages=self.context_management.apply_edits(merge_consecutive_messages(messages)),
            tools=tools.list_offered_tools(),
            tool_choice=tool_choice.type if tool_choice.type in ("auto", "none") else "required",
            allowed_tools=[tool_choice.name or ""] if tool_choice.type == "tool" else None,
            parallel_tool_calls=tool_choice.type != "tool" and not tool_choice.disable_parallel_tool_use,
            content_constraint=output_format.to_grammar_spec("output_config.format") if output_format else None,
            content_description=output_format.get_description() if output_format else "",
            reasoning_effort=(self.output_config.effort or "medium") if is_thinking_enabled else "none",
            thinking_budget=self.thinking.budget_tokens if is_thinking_enabled else None,
            continue_final_message=self.messages[-1].role == "assistant",
            **self.get_template_options(),
        )


class CountTokensRequest(_AnthropicBaseRequest, kw_only=True):
    # These do not affect the prompt. They are accepted because clients count the body that they are about to send.
    max_tokens: Any = None
    stop_sequences: Any = None
    compaction: Any = None

    def build_response(self, model: LoadedModel, conversation: Conversation) -> JsonObject:
        rendered = render_prompt(model, conversation, get_tokenize_limit(model))
        return {"input_tokens": len(rendered.prompt_token_ids)}


class MessagesRequest(_AnthropicBaseRequest, kw_only=True):
    n: Literal[1] = 1
    max_tokens: NonNegativeInt  # 0 only fills the prefix cache
    stop_sequences: StopStringList = []

    def get_stop_strings(self) -> list[str]:
        return [*self.stop_sequences, *super().get_stop_strings()]

    def to_processed_request(self, model: LoadedModel, conversation: Conversation) -> ProcessedRequest:
        return process_chat_request(
            model,
            self,
            conversation,
            max_tokens=self.max_tokens,
            include_reasoning=self.thinking.type != "disabled" and self.thinking.display != "omitted",
        )

    def create_serializer(self, response: ResponseStream) -> "MessagesSerializer":
        return MessagesSerializer(self, response)


class MessagesSerializer:
    def __init__(self, request: MessagesRequest, response: ResponseStream) -> None:
        self._response = response
        self._choice = response.choices[0]
        self._is_context_limited = response.request.sampling_params.max_tokens != request.max_tokens
        self._block_event_type = ""  # the type of the events that extend the open block; empty before the first
        self._block_index = -1

    def serialize_start(self) -> bytes:
        message = self._build_message([], stop_reason=None, stop_sequence=None, num_output_tokens=0)
        return encode_sse_event({"type": "message_start", "message": message})

    def serialize_delta(self, delta: ChoiceDelta) -> bytes:
        data = b""
        for event_type, text in delta.events:
            if event_type != self._block_event_type:
                data += self._close_block()
                data += self._open_block(event_type, text)
            if event_type != "call":
                delta_type, text_field = _DELTA_FORMATS[event_type]
                text_delta = {"type": delta_type, text_field: text}
                event = {"type": "content_block_delta", "index": self._block_index, "delta": text_delta}
                data += encode_sse_event(event)
        return data

    def serialize_end(self) -> bytes:
        choice = self._choice
        delta = {"stop_reason": self._get_stop_reason(), "stop_sequence": choice.matched_stop_string}
        usage = self._build_usage(choice.num_output_tokens)
        data = self._close_block()
        data += encode_sse_event({"type": "message_delta", "delta": delta, "usage": usage})
        return data + encode_sse_event({"type": "message_stop"})

    def serialize_error(self, error: RequestError) -> bytes:
        return encode_sse_event(format_anthropic_error(error))

    def build_full_response(self, choices: list[ChoiceDelta]) -> JsonObject:
        blocks: list[JsonObject] = []
        for event_type, text in choices[0].events:
            if event_type == "arguments":
                blocks[-1]["input"] = _parse_tool_input(text)
            else:
                blocks.append(_build_content_block(event_type, text))
        choice = self._choice
        return self._build_message(
            blocks, self._get_stop_reason(), choice.matched_stop_string, choice.num_output_tokens
        )

    def _open_block(self, event_type: str, text: str) -> bytes:
        if event_type == "call":
            self._block_event_type = "arguments"
            block = _build_content_block(event_type, text)
        else:
            self._block_event_type = event_type
            block = _build_content_block(event_type, "")  # `text` follows in a delta
        self._block_index += 1
        return encode_sse_event({"type": "content_block_start", "index": self._block_index, "content_block": block})

    def _close_block(self) -> bytes:
        if not self._block_event_type:
            return b""
        return encode_sse_event({"type": "content_block_stop", "index": self._block_index})

    def _get_stop_reason(self) -> str:
        if self._choice.finish_reason == "tool_calls":
            return "tool_use"
        if self._choice.finish_reason == "length":
            return "model_context_window_exceeded" if self._is_context_limited else "max_tokens"
        return "stop_sequence" if self._choice.matched_stop_string else "end_turn"

    def _build_message(
        self, blocks: list[JsonObject], stop_reason: str | None, stop_sequence: str | None, num_output_tokens: int
    ) -> JsonObject:
        return {
            "id": f"msg_{self._response.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._response.request.model.name,
            "content": blocks,
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": self._build_usage(num_output_tokens),
        }

    def _build_usage(self, num_output_tokens: int) -> JsonObject:
        num_cached_tokens = self._response.num_cached_tokens
        return {
            "input_tokens": self._response.num_prompt_tokens - num_cached_tokens,  # unlike OpenAI's, without cache hits
            "cache_read_input_tokens": num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": num_output_tokens,
        }


def _build_content_block(event_type: str, text: str) -> JsonObject:
    if event_type == "call":
        return {"type": "tool_use", "id": generate_id("toolu_"), "name": text, "input": {}}
    if event_type == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _parse_tool_input(arguments: str) -> JsonObject:
    """`input` must be an object, so return the complete members of truncated `arguments`, or an empty object."""
    try:
        value = from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
