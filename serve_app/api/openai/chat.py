"""OpenAI's Chat Completions API: /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.body import convert_value, make_unsupported_error, to_json_string
from serve_app.api.content import Content, ReasoningEffort, Verbosity, convert_content, split_reasoning
from serve_app.api.openai.common import OpenAIBaseRequest, OpenAIBaseSerializer
from serve_app.api.openai.logprobs import build_logprob_entries
from serve_app.api.openai.reasoning import ReasoningOptions
from serve_app.api.openai.response_tools import wrap_custom_input
from serve_app.api.openai.tools import FunctionTool, ToolChoice, convert_tool_choice
from serve_app.api.serializer import JsonObject, generate_id
from serve_app.chat.conversation import Conversation, Message, ToolCall
from serve_app.chat.events import Event
from serve_app.processing.input_processor import ProcessedRequest, process_chat_request
from serve_app.processing.output_processor import ChoiceDelta
from serve_app.processing.params import NonNegativeInt, PositiveInt, TopLogprobsCount
from serve_app.processing.response_stream import ResponseStream
from serve_app.processing.served_model import LoadedModel

# Clients disagree on the name of the reasoning field, so both are sent.
_FIELDS_BY_EVENT_TYPE = {"content": ("content",), "reasoning": ("reasoning", "reasoning_content")}


class _FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _CustomCall(Struct):
    name: str
    input: str = ""


class _ChatToolCall(Struct):
    function: _FunctionCall | None = None
    custom: _CustomCall | None = None
    id: str | None = None

    def to_tool_call(self, param: str) -> ToolCall:
        if self.function:
            return ToolCall(self.id or "", self.function.name, to_json_string(self.function.arguments or {}))
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, to_json_string(wrap_custom_input(self.custom.input)))
        raise RequestError(f"`{param}` has no `function`.", param=f"{param}.function")


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: dict[str, Any] | None = None
    audio: Any = None

    def to_message(self, param: str) -> Message:
        if self.audio:
            raise make_unsupported_error("A message's `audio`", f"{param}.audio")
        if self.content is None and self.role in ("system", "developer", "user"):
            raise RequestError(f"`{param}` has no `content`.", param=f"{param}.content")
        content_param = f"{param}.content"
        content = self.content
        reasoning = ""
        if self.role == "assistant":
            content, reasoning = split_reasoning(content, content_param)
        if self.role == "function":  # the deprecated form of a result, which refers to its call by name
            name = self.name or ""
            return Message("tool", convert_content(content, content_param), tool_call_id=name, name=name)
        calls = self.tool_calls or []
        if self.function_call and not calls:  # some clients send a call in both forms
            function = convert_value(self.function_call, _FunctionCall, f"{param}.function_call")
            calls = [_ChatToolCall(function, id=function.name)]
        return Message(
            role=self.role,
            content=convert_content(content, content_param) or self.refusal or "",
            reasoning=self.reasoning or self.reasoning_content or reasoning,
            tool_calls=[call.to_tool_call(f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)],
            tool_call_id=self.tool_call_id or "",
            name=self.name or "",
        )


class ChatRequest(OpenAIBaseRequest, kw_only=True):
    accepts_images: ClassVar[bool] = True

    messages: Annotated[list[ChatMessage], Meta(max_length=limits.MAX_MESSAGES)]
    max_completion_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobsCount = 0
    tools: Annotated[list[FunctionTool], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    verbosity: Verbosity | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: NonNegativeInt | None = None
    include_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def to_conversation(self) -> Conversation:
        messages = [message.to_message(f"messages[{index}]") for index, message in enumerate(self.messages)]
        return Conversation(
            messages=self.reasoning.apply_context(messages),
            tools=[tool.to_tool("tools") for tool in self.tools],
            **convert_tool_choice(self.tool_choice, self.parallel_tool_calls),
            content_constraint=self.get_grammar_spec(),
            content_description=self.response_format.get_description() if self.response_format else "",
            verbosity=self.verbosity,
            reasoning_effort=self.reasoning_effort or self.reasoning.get_effort(),
            thinking_budget=self.reasoning.get_budget(self.thinking_token_budget),
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
            **self.get_template_options(),
        )

    def to_processed_request(self, model: LoadedModel, conversation: Conversation) -> ProcessedRequest:
        if self.top_logprobs and not self.logprobs:
            message = f"`top_logprobs` is {self.top_logprobs}, which requires `logprobs` to be true."
            raise RequestError(message, param="top_logprobs")
        request = process_chat_request(
            model,
            self,
            conversation,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            include_reasoning=self.include_reasoning and not self.reasoning.exclude,
            prompt_logprobs=self.prompt_logprobs,
        )
        request.return_token_ids = self.return_token_ids
        return request

    def create_serializer(self, response: ResponseStream) -> "ChatSerializer":
        return ChatSerializer(self, response)


class ChatSerializer(OpenAIBaseSerializer):
    def __init__(self, request: ChatRequest, response: ResponseStream) -> None:
        object_type = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(request, response, "chatcmpl-", object_type)
        self._empty_content = None if request.tools else ""
        self._tool_call_counts = [0] * len(response.choices)

    def serialize_start(self) -> bytes:
        role_delta = {"role": "assistant", "content": self._empty_content}
        data = b""
        prompt_fields = self._build_prompt_fields(0)
        for choice in self._response.choices:
            data += self._serialize_chunk(_build_chunk_choice(choice.index, role_delta), **prompt_fields)
            prompt_fields = {}
        return data

    def serialize_delta(self, delta: ChoiceDelta) -> bytes:
        index = delta.index
        # These are sent with the first text, or else in a separate chunk.
        unsent_fields = self._build_token_fields(delta) if delta.logprobs or delta.token_ids else None
        data = b""
        for event_type, text in delta.events:
            if event_type == "call":
                data += self._serialize_tool_call_start(index, text)
            elif unsent_fields:
                data += self._serialize_chunk(self._build_text_choice(index, event_type, text) | unsent_fields)
                unsent_fields = None
            else:
                data += self._serialize_text_chunk(index, event_type, text)
        if delta.finish_reason or unsent_fields:
            choice = _build_chunk_choice(index, {}) | (unsent_fields or {})
            choice["finish_reason"] = delta.finish_reason
            data += self._serialize_chunk(choice)
        return data

    def build_full_response(self, choices: list[ChoiceDelta]) -> JsonObject:
        return self._build_body([self._build_full_choice(delta) for delta in choices]) | self._build_prompt_fields(0)

    def _serialize_tool_call_start(self, index: int, function_name: str) -> bytes:
        tool_call = {"index": self._tool_call_counts[index], **_build_tool_call(function_name)}
        self._tool_call_counts[index] += 1
        self._chunk_templates.pop((index, "arguments"), None)  # it contains the index of the previous call
        return self._serialize_chunk(_build_chunk_choice(index, {"tool_calls": [tool_call]}))

    def _build_text_choice(self, index: int, event_type: str, text: str) -> JsonObject:
        if event_type == "arguments":
            tool_call = {"index": self._tool_call_counts[index] - 1, "function": {"arguments": text}}
            return _build_chunk_choice(index, {"tool_calls": [tool_call]})
        return _build_chunk_choice(index, dict.fromkeys(_FIELDS_BY_EVENT_TYPE[event_type], text))

    def _build_full_choice(self, delta: ChoiceDelta) -> JsonObject:
        message = build_message(delta.events, self._empty_content)
        choice = {"index": delta.index, "message": message, "logprobs": None, "finish_reason": delta.finish_reason}
        return choice | self._build_token_fields(delta)

    def _build_token_fields(self, delta: ChoiceDelta) -> JsonObject:
        fields: JsonObject = {}
        if self._includes_logprobs:
            fields["logprobs"] = {"content": build_logprob_entries(self._tokenizer, delta.logprobs), "refusal": None}
        if delta.token_ids is not None:
            fields["token_ids"] = delta.token_ids
        return fields


def build_message(events: list[Event], empty_content: str | None) -> JsonObject:
    """Return the assistant message of a complete choice."""
    message: JsonObject = {"role": "assistant", "content": empty_content, "refusal": None}
    for event_type, text in events:
        if event_type == "call":
            message.setdefault("tool_calls", []).append(_build_tool_call(text))
        elif event_type == "arguments":
            message["tool_calls"][-1]["function"]["arguments"] += text
        else:
            for field in _FIELDS_BY_EVENT_TYPE[event_type]:
                message[field] = (message.get(field) or "") + text
    return message


def _build_chunk_choice(index: int, delta: JsonObject) -> JsonObject:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _build_tool_call(function_name: str) -> JsonObject:
    return {"id": generate_id("call_"), "type": "function", "function": {"name": function_name, "arguments": ""}}
