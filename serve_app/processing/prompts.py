"""Converts texts and conversations to prompt token ids, and rejects oversized ones before tokenizing them fully."""

from collections.abc import Callable, Collection

from actors.errors import RequestError, make_context_length_error
from actors.protocol.request import ImageInput
from serve_app.chat.conversation import Conversation, ImagePart
from serve_app.chat.renderer import RenderedPrompt
from serve_app.processing import limits
from serve_app.processing.images import load_images, validate_image_count
from serve_app.processing.served_model import LoadedModel

Prompt = str | list[int]  # a text, or token ids


def render_prompt(model: LoadedModel, conversation: Conversation, token_limit: int) -> RenderedPrompt:
    """Remote images in `conversation` must have been replaced by `download_images`."""
    texts = [message.text for message in conversation.messages]
    texts += [call.arguments for message in conversation.messages for call in message.tool_calls]
    _reject_oversized_prompt(model, "".join(texts), token_limit)  # avoids the cost of rendering
    return model.text_config.renderer.render_conversation(
        conversation,
        lambda text: _reject_oversized_prompt(model, text, token_limit),
        load_prompt_images(model, conversation.images, token_limit),
    )


def tokenize_prompt(model: LoadedModel, text: str, add_special_tokens: bool, token_limit: int) -> list[int]:
    _reject_oversized_prompt(model, text, token_limit)
    return model.text_config.tokenizer.encode(text, add_special_tokens)


def tokenize_prompts(
    model: LoadedModel,
    prompts: list[Prompt],
    n: int,
    add_special_tokens: bool,
    truncate_prompt: Callable[[list[int]], list[int]] | None = None,
) -> list[list[int]]:
    """Return the token ids of `prompts`, up to the first one that `process_completion_request` will reject."""
    max_model_len = model.info.max_model_len
    token_limit = get_tokenize_limit(model) if truncate_prompt else max_model_len
    tokenized_prompts = []
    num_tokens = 0
    num_kept_tokens = 0
    for prompt in prompts:
        if not isinstance(prompt, str):
            token_ids = prompt
        elif num_tokens > limits.MAX_BATCH_TEXT_TOKENS:
            raise RequestError(
                f"The texts in `prompt` contain more than {limits.MAX_BATCH_TEXT_TOKENS} tokens. "
                "Send fewer texts, or send token ids.",
                param="prompt",
            )
        else:
            token_ids = tokenize_prompt(model, prompt, add_special_tokens, token_limit)
        num_tokens += len(token_ids)
        if truncate_prompt:
            token_ids = truncate_prompt(token_ids)
        tokenized_prompts.append(token_ids)
        num_kept_tokens += len(token_ids)
        if len(token_ids) > max_model_len or n * num_kept_tokens > limits.MAX_PROMPT_TOKENS:
            break
    return tokenized_prompts


def get_tokenize_limit(model: LoadedModel) -> int:
    """Clients count a prompt's tokens to learn whether it fits, so this limit can exceed `max_model_len`."""
    return max(model.info.max_model_len, limits.MIN_TOKENIZE_LIMIT)


def validate_token_ids(model: LoadedModel, token_ids: Collection[int], param: str) -> None:
    """Raise `RequestError` if an id is outside the vocabulary. `param` names the request field."""
    vocab_size = model.info.vocab_size
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            # JSON integers are unbounded, and `str` raises on very large ones.
            description = f"the token id {token_id}" if token_id.bit_length() <= 64 else "a token id"
            message = f"`{param}` contains {description}, which is outside the range 0 to {vocab_size - 1}."
            raise RequestError(message, param=param)


def load_prompt_images(model: LoadedModel, parts: list[ImagePart], token_limit: int) -> dict[ImagePart, ImageInput]:
    if not parts:
        return {}
    image_format = validate_image_count(model, parts)
    images_by_part = load_images(parts, image_format)
    num_tokens = sum(image_format.get_token_grid(images_by_part[part]).num_tokens for part in parts)
    if num_tokens > 2 * token_limit:  # the same threshold as for text
        raise make_context_length_error(model.info.max_model_len, f"{num_tokens} tokens in images alone")
    return images_by_part


def _reject_oversized_prompt(model: LoadedModel, text: str, token_limit: int) -> None:
    if model.text_config.tokenizer.exceeds_token_limit(text, token_limit):
        requested_length = f"more than {2 * token_limit} tokens in the prompt alone"
        raise make_context_length_error(model.info.max_model_len, requested_length)
