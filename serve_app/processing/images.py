"""Converts a conversation's images to the engine's inputs. It reads only their headers; the engine decodes them."""

import base64
import binascii
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

from actors.errors import RequestError
from actors.multimodal.prompt_format import ImagePromptFormat
from actors.protocol.request import ImageInput
from serve_app.chat.conversation import Conversation, ImagePart
from serve_app.processing import limits
from serve_app.processing.served_model import LoadedModel

_MAX_DATA_URL_HEADER_CHARS = 1024
_BASE64_CHUNK_CHARS = 2**20  # decoding holds the GIL, so larger chunks would stall the event loop
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")

_OMITTED_IMAGE_TEXT = "[The tool returned an image, which this model cannot view.]"


def omit_tool_images(conversation: Conversation) -> Conversation:
    """Replace each image in a tool result with a note, for a text-only model.

    An agent cannot remove a result from its history, so an error would end its session.
    """
    messages = list(conversation.messages)
    for index, message in enumerate(messages):
        if message.role == "tool" and message.images:
            texts = [part if isinstance(part, str) else _OMITTED_IMAGE_TEXT for part in message.content]
            messages[index] = replace(message, content="\n".join(texts))
    return replace(conversation, messages=messages)


def validate_image_count(model: LoadedModel, parts: Sequence[ImagePart]) -> ImagePromptFormat:
    """Return the model's image format, or raise `RequestError` if it does not accept `parts`, which is not empty."""
    image_format = model.text_config.image_format
    if image_format is None:
        raise RequestError(
            f"{model.name} is served as a text-only model and does not accept images, but `{parts[0].param}` has one.",
            param=parts[0].param,
            code="unsupported_parameter",
        )
    max_count = model.text_config.settings.limit_mm_per_prompt.image
    if len(parts) > max_count:
        message = f"The request has {len(parts)} images, and `limit_mm_per_prompt` allows at most {max_count}."
        raise RequestError(message, param=parts[max_count].param)
    return image_format


def load_images(parts: Sequence[ImagePart], image_format: ImagePromptFormat) -> dict[ImagePart, ImageInput]:
    """Return the input for each of `parts`. Their remote URLs must have been replaced by `download_images`."""
    from actors.multimodal.image_decoding import ReadBudget, read_image_size  # only image requests need Pillow

    read_budget = ReadBudget()
    images = {}
    byte_count = 0
    pixel_count = 0
    for part in parts:
        try:
            data = part.source if isinstance(part.source, bytes) else _decode_data_url(part.source)
            digest = sha256(sha256(data).digest() + part.detail.encode()).digest()
            width, height = read_image_size(data, read_budget)
            image = ImageInput(digest, data, width, height, part.detail)
            image_format.get_token_grid(image)  # raises for a size that the model does not accept
        except RequestError as error:
            raise make_image_error(part, error.message) from None
        images[part] = image
        byte_count += len(image.data)
        pixel_count += image.width * image.height
        check_total_image_bytes(part, byte_count)
        if pixel_count > limits.MAX_TOTAL_IMAGE_PIXELS:
            reason = f"The request's images have more than {limits.MAX_TOTAL_IMAGE_PIXELS} pixels in total."
            raise make_image_error(part, reason)
    return images


def check_total_image_bytes(last_part: ImagePart, byte_count: int) -> None:
    if byte_count > limits.MAX_TOTAL_IMAGE_BYTES:
        reason = f"The request's image files are larger than {limits.MAX_TOTAL_IMAGE_BYTES // 2**20} MiB in total."
        raise make_image_error(last_part, reason)


def make_image_error(part: ImagePart, reason: str) -> RequestError:
    return RequestError(f"Invalid image in `{part.param}`: {reason}", param=part.param, code="invalid_image")


def _decode_data_url(url: str) -> bytes:
    """Accept line breaks, missing padding and the URL-safe alphabet. Ignore the media type, which is often wrong."""
    header, separator, _ = url[:_MAX_DATA_URL_HEADER_CHARS].partition(",")
    normalized_header = header.strip().lower()
    if not (separator and normalized_header.startswith("data:") and normalized_header.endswith("base64")):
        raise RequestError("The URL must start with `data:image/png;base64,` or the like, or be an HTTP or HTTPS URL.")
    decoded_chunks = []
    pending = b""
    try:
        for start in range(len(header) + 1, len(url), _BASE64_CHUNK_CHARS):
            pending += url[start : start + _BASE64_CHUNK_CHARS].encode().translate(_URL_SAFE_TO_STANDARD, b"= \t\r\n")
            aligned_length = len(pending) - len(pending) % 4
            decoded_chunks.append(base64.b64decode(pending[:aligned_length], validate=True))
            pending = pending[aligned_length:]
        decoded_chunks.append(base64.b64decode(pending + b"=" * (-len(pending) % 4), validate=True))
    except binascii.Error:
        raise RequestError("The image data is not valid base64.") from None
    return b"".join(decoded_chunks)
