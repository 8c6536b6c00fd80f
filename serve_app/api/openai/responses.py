"""OpenAI's Responses API: /v1/responses."""

from functools import partial
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.body import convert_value
from serve_app.api.constraints import ResponseFormat
from serve_app.api.content import Verbosity, merge_consecutive_messages
from serve_app.api.openai.reasoning import ReasoningOptions
from serve_app.api.openai.response_items import convert_item, make_not_found_error
from serve_app.api.openai.response_tools import ToolList, ToolSet, format_tool_definition
from serve_app.api.openai.responses_serializer import ResponsesSerializer
from serve_app.api.openai.tools import ToolChoice
from serve_app.api.requests import GenerationRequest
from serve_app.api.serializer import JsonObject
from serve_app.chat.conversation import Conversation, Message
from serve_app.processing.input_processor import ProcessedRequest, process_chat_request
from serve_app.processing.params import NonNegativeInt, PositiveInt, TopLogprobsCount
from serve_app.processing.response_stream import ResponseStream
from serve_app.processing.served_model import LoadedModel
from serve_app.processing.truncation import truncate_conversation

_INCLUDE_LOGPROBS = "message.output_text.logprobs"


class _TextOptions(Struct, frozen=True):
    format: JsonObject | None = None
    verbosity: Verbosity | None = None


class ResponsesRequest(GenerationRequest, kw_only=True):
    accepts_images: ClassVar[bool] = True

    input: str | Annotated[list[JsonObject], Meta(max_length=limits.MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    n: Literal[1] = 1
    max_output_tokens: PositiveInt | None = None
    include: list[str] = []
    top_logprobs: TopLogprobsCount = 0
    metadata: dict[str, str] = {}
    text: _TextOptions = _TextOptions()
    tools: ToolList = []
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = True
    thinking_token_budget: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        if self.input == [] and self.previous_response_id is None:
            raise RequestError("Invalid `input`: it is missing or empty.", param="input")

    def get_input_items(self) -> list[JsonObject]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def get_history(self) -> list[JsonObject]:
        """Return the items that precede `input`. Only a handler that stores responses can resolve them."""
        if self.previous_response_id is not None:
            raise make_not_found_error("response", self.previous_response_id, "previous_response_id")
        return []

    def to_conversation(self) -> Conversation:
        text_format = convert_value(self.text.format or {"type": "text"}, ResponseFormat, "text.format")
        tool_choice = convert_value(self.tool_choice, ToolChoice, "tool_choice")
        tools = self._build_tool_set()
        return Conversation(
            messages=self.reasoning.apply_context(self._convert_input(tools)),
            **tools.convert_options(tool_choice, self.parallel_tool_calls),
            content_constraint=text_format.to_grammar_spec("text.format"),
            content_description=text_format.get_description(),
            verbosity=self.text.verbosity,
            reasoning_effort=self.reasoning.get_effort(),
            thinking_budget=self.reasoning.get_budget(self.thinking_token_budget),
            **self.get_template_options(),
        )

    def to_processed_request(self, model: LoadedModel, conversation: Conversation) -> ProcessedRequest:
        includes_logprobs = self.top_logprobs > 0 or _INCLUDE_LOGPROBS in self.include
        process_conversation = partial(
            process_chat_request,
            model,
            self,
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if includes_logprobs else None,
            include_reasoning=self.include_reasoning and not self.reasoning.exclude,
        )
        try:
            return process_conversation(conversation)
        except RequestError as error:
            if self.truncation != "auto" or error.code != "context_length_exceeded":
                raise
        return process_conversation(truncate_conversation(model, conversation, self.max_output_tokens))

    def create_serializer(self, response: ResponseStream) -> ResponsesSerializer:
        request_fields = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": self.previous_response_id,
            "reasoning": {"effort": self.reasoning.effort},
            "store": self.store,
            "text": {"format": self.text.format or {"type": "text"}, "verbosity": self.text.verbosity or "medium"},
            "tool_choice": self.tool_choice,
            "tools": list(map(format_tool_definition, self.tools)),
            "truncation": self.truncation,
        }
        return ResponsesSerializer(response, self._build_tool_set(), request_fields)

    def _get_items_by_param(self) -> dict[str, JsonObject]:
        history = {f"previous_response_id[{index}]": item for index, item in enumerate(self.get_history())}
        return history | {f"input[{index}]": item for index, item in enumerate(self.get_input_items())}

    def _build_tool_set(self) -> ToolSet:
        definitions_by_param = {"tools": self.tools}
        for param, item in self._get_items_by_param().items():
            if item.get("type") == "additional_tools":
                definitions_by_param[f"{param}.tools"] = convert_value(item.get("tools"), ToolList, f"{param}.tools")
        return ToolSet(definitions_by_param)

    def _convert_input(self, tools: ToolSet) -> list[Message]:
        system_messages = [Message("system", self.instructions)] if self.instructions else []
        messages = (convert_item(item, tools, param) for param, item in self._get_items_by_param().items())
        return system_messages + merge_consecutive_messages(filter(None, messages))
