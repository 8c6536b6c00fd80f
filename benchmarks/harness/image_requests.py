"""Synthetic images, and their form in the request bodies of each API."""

import base64
import functools
import io

import numpy as np
from PIL import Image, ImageDraw

from serve_app.client import Json

IMAGE_APIS = ("chat", "responses", "messages")
_NUM_SHAPES = 12
_MAX_NOISE = 12  # of 255; gives a 12-megapixel JPEG the size that a camera's has


def draw_image(seed: int, size: tuple[int, int]) -> Image.Image:
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", size, "white")
    for _ in range(_NUM_SHAPES):
        corners = np.sort(rng.integers(size, size=(2, 2)), axis=0)
        ImageDraw.Draw(image).ellipse(corners.ravel().tolist(), fill=tuple(rng.integers(256, size=3).tolist()))
    return image


def draw_noisy_image(seed: int, size: tuple[int, int]) -> Image.Image:
    """Return an image that compresses about as poorly as a photograph."""
    return Image.blend(draw_image(seed, size), _generate_noise(size), _MAX_NOISE / 128)


def encode_data_url(image: Image.Image, file_format: str) -> str:
    file = io.BytesIO()
    image.save(file, file_format, quality=92)
    return f"data:image/{file_format};base64,{base64.b64encode(file.getvalue()).decode()}"


def add_images(body: Json, api: str, data_urls: list[str]) -> None:
    """Insert images before the text of the only message of `body`."""
    parts = [_build_image_part(api, data_url) for data_url in data_urls]
    if api == "responses":
        body["input"] = [{"role": "user", "content": [*parts, {"type": "input_text", "text": body["input"]}]}]
    else:
        (message,) = body["messages"]
        message["content"] = [*parts, {"type": "text", "text": message["content"]}]


def _build_image_part(api: str, data_url: str) -> Json:
    if api == "chat":
        return {"type": "image_url", "image_url": {"url": data_url}}
    if api == "responses":
        return {"type": "input_image", "image_url": data_url}
    media_type, _, data = data_url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


@functools.cache
def _generate_noise(size: tuple[int, int]) -> Image.Image:
    width, height = size
    return Image.frombytes("RGB", size, np.random.default_rng(0).bytes(3 * width * height))
