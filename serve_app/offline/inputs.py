"""Converts the arguments of `LLM`'s methods to the request types of the HTTP API, which validate them."""

import base64
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from PIL.Image import Image

from actors.errors import RequestError
from actors.multimodal.image_decoding import encode_image
from serve_app.api.body import BaseRequest
from serve_app.api.in_process import encode_request
from serve_app.chat.conversation import ImagePart

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "cache_salt")


def parse_request[Request: BaseRequest](request_type: type[Request], fields: dict[str, Any]) -> Request:
    """Unlike over HTTP, an unknown field is an error, as it is a mistyped argument."""
    known_names = {*request_type.__struct_fields__, *request_type.unsupported_fields}
    for name, value in fields.items():
        if name not in known_names and value is not None:
            raise RequestError(f"The argument `{name}` is not supported.", param=name)
    return request_type.parse(encode_request(fields))


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Prefix the message of a `RequestError` with the `location` of its input."""
    try:
        yield
    except RequestError as error:
        raise replace(error, message=f"{location}: {error.message}") from None


def get_prompt_content(prompt: Any) -> Any:
    """Return the text or the token ids of a `PromptType`."""
    if not isinstance(prompt, Mapping):
        return prompt
    for key in prompt:
        if key not in _PROMPT_KEYS:
            raise RequestError(f"The key {key!r} is not supported. A prompt can have: {', '.join(_PROMPT_KEYS)}.")
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def get_prompt_images(prompt: Any) -> list[ImagePart]:
    data = (prompt.get("multi_modal_data") or {}) if isinstance(prompt, Mapping) else {}
    if data.keys() - {"image"}:
        raise RequestError("`multi_modal_data` supports only the key `image`.", param="multi_modal_data")
    images = data.get("image", [])
    if not isinstance(images, list | tuple):
        images = [images]
    return [ImagePart(_encode_pil_image(image), param="multi_modal_data") for image in images]


def convert_messages(messages: Any) -> Any:
    """Replace vLLM's `image_pil` parts by data URLs. Anything malformed is left for the request type to reject."""
    if isinstance(messages, list | tuple):
        return [convert_messages(item) for item in messages]
    if not isinstance(messages, Mapping):
        return messages
    if "image_pil" in messages:
        data = base64.b64encode(_encode_pil_image(messages["image_pil"])).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    if "content" in messages:
        return {**messages, "content": convert_messages(messages["content"])}
    return messages


def _encode_pil_image(image: Any) -> bytes:
    if not isinstance(image, Image):
        raise RequestError(f"An image must be a PIL image, but has the type {type(image).__name__}.")
    return encode_image(image)
