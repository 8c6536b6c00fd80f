"""Small images for tests."""

import base64
import io

from PIL import Image

QUADRANT_COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)]


def draw_quadrants(colors=QUADRANT_COLORS, mode="RGB"):
    """Return a 64 x 48 image with one of `colors` in each quadrant, in row-major order."""
    image = Image.new(mode, (64, 48))
    for color, corner in zip(colors, [(0, 0), (32, 0), (0, 24), (32, 24)], strict=True):
        image.paste(Image.new(mode, (32, 24), color), corner)
    return image


def save_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def to_data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
