"""The two types of POST request: those that generate tokens, and those that only use the tokenizer."""

from typing import Any, ClassVar, Protocol, Self

from serve_app.api.body import BaseRequest
from serve_app.api.fields import NEUTRAL_VALUES
from serve_app.api.serializer import JsonObject, ResponseSerializer
from serve_app.chat.conversation import Conversation
from serve_app.processing.input_processor import ProcessedRequest
from serve_app.processing.params import GenerationParams
from serve_app.processing.response_stream import ResponseStream
from serve_app.processing.served_model import LoadedModel


class GenerationRequest(GenerationParams, BaseRequest, kw_only=True):
    """The fields that all generation APIs share. Each API's subclass implements the two abstract methods."""

    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = NEUTRAL_VALUES

    model: str = ""
    stream: bool = False
    schema_in_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    sanitize_control_tokens: bool = True

    def to_processed_request(self, model: LoadedModel, conversation: Conversation) -> ProcessedRequest:
        """`conversation` is the result of `to_conversation`, with its remote images downloaded."""
        raise NotImplementedError

    def create_serializer(self, response: ResponseStream) -> ResponseSerializer:
        raise NotImplementedError

    def get_template_options(self) -> dict[str, Any]:
        """Return the `Conversation` fields that have the same name in every API."""
        return {
            "schema_in_prompt": self.schema_in_prompt,
            "chat_template_kwargs": self.chat_template_kwargs,
            "sanitize_control_tokens": self.sanitize_control_tokens,
        }


class TokenizerRequest(Protocol):
    """A request whose response is computed without running the model."""

    accepts_images: ClassVar[bool]
    model: str

    @classmethod
    def parse(cls, body: bytes) -> Self: ...

    def to_conversation(self) -> Conversation: ...

    def build_response(self, model: LoadedModel, conversation: Conversation) -> JsonObject: ...
