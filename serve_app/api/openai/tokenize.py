"""vLLM's extensions to OpenAI's API: /tokenize and /detokenize."""

from typing import Annotated, ClassVar

from msgspec import Meta

from actors.errors import RequestError
from serve_app.api import limits
from serve_app.api.body import BaseRequest
from serve_app.api.openai.chat import ChatMessage, ChatRequest
from serve_app.api.serializer import JsonObject
from serve_app.chat.conversation import Conversation
from serve_app.processing.prompts import get_tokenize_limit, render_prompt, tokenize_prompt, validate_token_ids
from serve_app.processing.served_model import LoadedModel


class TokenizeRequest(ChatRequest, kw_only=True):
    """Either `prompt`, or `messages` and any other chat fields that affect the rendered prompt."""

    messages: Annotated[list[ChatMessage], Meta(max_length=limits.MAX_MESSAGES)] = []
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def build_response(self, model: LoadedModel, conversation: Conversation) -> JsonObject:
        if bool(self.messages) == (self.prompt is not None):
            raise RequestError("Send either `prompt` or `messages`.", param="prompt")
        token_limit = get_tokenize_limit(model)
        if self.prompt is None:
            token_ids = render_prompt(model, conversation, token_limit).prompt_token_ids
        else:
            token_ids = tokenize_prompt(model, self.prompt, self.add_special_tokens, token_limit)
        token_strs = model.text_config.tokenizer.hf.convert_ids_to_tokens(token_ids) if self.return_token_strs else None
        return {
            "count": len(token_ids),
            "max_model_len": model.info.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }


class DetokenizeRequest(BaseRequest, kw_only=True):
    accepts_token_ids: ClassVar[bool] = True

    model: str = ""
    tokens: list[int] = []

    def build_response(self, model: LoadedModel, conversation: Conversation) -> JsonObject:
        token_limit = 2 * get_tokenize_limit(model)  # the length at which /tokenize rejects a text
        if len(self.tokens) > token_limit:
            message = f"`tokens` contains {len(self.tokens)} ids, and the limit is {token_limit}."
            raise RequestError(message, param="tokens")
        validate_token_ids(model, self.tokens, "tokens")
        return {"prompt": model.text_config.tokenizer.decode(self.tokens)}
