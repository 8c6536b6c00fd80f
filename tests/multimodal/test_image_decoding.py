"""Image files in the forms that cameras, browsers and editors write, and damaged ones."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from actors.errors import RequestError
from actors.multimodal import image_decoding
from actors.multimodal.image_decoding import decode_image, encode_image, read_image_size
from tests.image_samples import QUADRANT_COLORS, draw_quadrants, save_image

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
WHITE = (255, 255, 255)


def assert_quadrant_colors(data, expected_colors):
    image = decode_image(data)
    assert image.mode == "RGB"
    assert read_image_size(data) == image.size
    centers = [(image.width * column // 4, image.height * row // 4) for row in (1, 3) for column in (1, 3)]
    np.testing.assert_allclose([image.getpixel(center) for center in centers], expected_colors, atol=6)


def build_png(width, height, bit_depth, color_type, scanlines, extra_chunks=()):
    """Pillow cannot write 16-bit color, or a header that misstates the size."""
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    data = b"\x89PNG\r\n\x1a\n"
    for name, payload in [(b"IHDR", header), *extra_chunks, (b"IDAT", zlib.compress(scanlines)), (b"IEND", b"")]:
        data += struct.pack(">I", len(payload)) + name + payload + struct.pack(">I", zlib.crc32(name + payload))
    return data


def build_cmyk_profile():
    """Return an ICC profile under which K is black, and any other ink is a neutral grey of lightness 50."""
    identity_curve = bytes(range(256))
    lightnesses = [255, 0] + [128, 0] * 7  # at the 16 corners of the CMYK grid, where K varies fastest
    lab_grid = b"".join(bytes([lightness, 128, 128]) for lightness in lightnesses)
    identity_matrix = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity_matrix + identity_curve * 4 + lab_grid
    table += identity_curve * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize(
    ("image_format", "mode", "options"),
    [
        *((image_format, "RGB", {}) for image_format in FORMATS),
        ("PNG", "P", {}),
        ("PNG", "RGBA", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "CMYK", {"icc_profile": b"malformed"}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0malformed"}),
        ("PNG", "RGB", {"exif": b"Exif\0\0malformed"}),
        ("WEBP", "RGB", {"lossless": True}),
    ],
)
def test_decode_image_preserves_colors(image_format, mode, options):
    assert_quadrant_colors(save_image(draw_quadrants().convert(mode), image_format, **options), QUADRANT_COLORS)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_decode_image_applies_exif_orientation(image_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = save_image(draw_quadrants(), image_format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert read_image_size(data) == expected.size == ((48, 64) if 5 <= orientation <= 8 else (64, 48))
    assert decode_image(data).tobytes() == expected.tobytes()
    assert ImageOps.exif_transpose(decode_image(data)).tobytes() == expected.tobytes()
    assert decode_image(encode_image(Image.open(io.BytesIO(data)))).tobytes() == expected.tobytes()


@pytest.mark.parametrize("image_format", ["PNG", "WEBP"])
def test_decode_image_composites_alpha_on_white(image_format):
    image = draw_quadrants([(0, 0, 0, 0), (0, 0, 0, 255), (255, 0, 0, 128), (0, 0, 255, 0)], "RGBA")
    assert_quadrant_colors(save_image(image, image_format), [WHITE, (0, 0, 0), (255, 127, 127), WHITE])


@pytest.mark.parametrize(("image_format", "mode"), [("PNG", "P"), ("GIF", "P"), ("PNG", "RGB")])
def test_decode_image_replaces_transparent_color_with_white(image_format, mode):
    image = draw_quadrants().convert(mode)
    data = save_image(image, image_format, transparency=image.getpixel((0, 0)))
    assert_quadrant_colors(data, [WHITE, *QUADRANT_COLORS[1:]])


@pytest.mark.parametrize(
    ("mode", "samples", "options", "expected_levels"),
    [
        ("1", [0, 1, 1, 0], {}, [0, 255, 255, 0]),
        ("L", [0, 64, 128, 255], {}, [0, 64, 128, 255]),
        ("LA", [(0, 0), (64, 255), (0, 128), (255, 255)], {}, [255, 64, 127, 255]),
        ("I;16", [0, 16384, 32768, 65535], {}, [0, 64, 128, 255]),
        ("I;16", [0, 1, 32768, 65535], {"transparency": 1}, [0, 255, 128, 255]),
    ],
)
def test_decode_image_converts_greyscale(mode, samples, options, expected_levels):
    data = save_image(draw_quadrants(samples, mode), "PNG", **options)
    assert_quadrant_colors(data, [(level,) * 3 for level in expected_levels])


def test_decode_image_scales_16_bit_color():
    scanline = b"\0" + struct.pack(">8H", 65535, 32768, 0, 65535, 0, 0, 0, 0)
    assert decode_image(build_png(2, 1, 16, 6, scanline)).tobytes() == bytes([255, 128, 0, *WHITE])


def test_decode_image_applies_cmyk_profile():
    image = draw_quadrants([(0, 0, 0, 0), (255, 0, 0, 0), (0, 255, 0, 0), (0, 0, 0, 255)], "CMYK")
    data = save_image(image, "JPEG", icc_profile=build_cmyk_profile())
    assert_quadrant_colors(data, [WHITE, (119, 119, 119), (119, 119, 119), (0, 0, 0)])


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "MPO"])
def test_decode_image_returns_first_frame(image_format):
    second_frame = draw_quadrants(QUADRANT_COLORS[::-1])
    data = save_image(draw_quadrants(), image_format, save_all=True, append_images=[second_frame])
    assert_quadrant_colors(data, QUADRANT_COLORS)


def test_decode_image_ignores_data_after_jpeg():
    assert_quadrant_colors(save_image(draw_quadrants(), "JPEG") + b"\xff\xda" * 1000, QUADRANT_COLORS)


def test_read_image_size_rejects_invalid_file_without_decoding(monkeypatch):
    png, jpeg, webp, gif = (save_image(draw_quadrants(), image_format) for image_format in FORMATS)
    expected_messages = {
        b"": "not a PNG, JPEG, WebP or GIF",
        b"<svg/>": "not a PNG, JPEG, WebP or GIF",
        save_image(draw_quadrants(), "TIFF"): "not a PNG, JPEG, WebP or GIF",
        png[:-30]: "damaged",
        png[:-30] + bytes([png[-30] ^ 1]) + png[-29:]: "damaged",
        jpeg[:-30]: "truncated",
        gif[:-30]: "truncated",
        webp[:-30]: "damaged",
        jpeg[:-2] + b"\xff\xda" * 100 + jpeg[-2:]: "101 scans",
        build_png(8193, 8192, 8, 2, b""): "8193 x 8192 pixels",
        build_png(100_000, 100_000, 8, 2, b""): "more pixels than the limit",
        png + bytes(image_decoding.MAX_IMAGE_BYTES): "32 MiB",
    }
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("the pixels were decoded"))
    assert set(map(read_image_size, (png, jpeg, webp, gif))) == {(64, 48)}
    for data, expected_message in expected_messages.items():
        with pytest.raises(RequestError, match=expected_message):
            read_image_size(data)


def test_decode_image_ignores_large_or_damaged_png_metadata():
    oversized_payload = b"name\0\0" + zlib.compress(bytes(2**21))  # Pillow decompresses at most 1 MiB
    chunks = [(b"iCCP", oversized_payload), (b"zTXt", oversized_payload), (b"tEXt", b"name\0value")]
    data = build_png(1, 1, 8, 2, b"\0\1\2\3", chunks).replace(b"value", b"other")  # invalidates a CRC
    assert read_image_size(data) == (1, 1)
    assert decode_image(data).tobytes() == b"\1\2\3"


def test_read_image_size_rejects_file_with_too_many_chunks(monkeypatch):
    monkeypatch.setattr(image_decoding, "MAX_PARSER_READS", 200)
    jpeg = save_image(draw_quadrants(), "JPEG")
    gif = save_image(draw_quadrants(), "GIF")
    padded_files = [
        build_png(1, 1, 8, 2, bytes(4), [(b"juNk", b"")] * 200),
        build_png(1, 1, 8, 2, bytes(4), [(b"IDAT", b"")] * 100),
        jpeg[:2] + b"\xff\xfe\0\2" * 200 + jpeg[2:],  # empty comments
        jpeg[:2] + b"\xff" * 400 + jpeg[2:],  # fill bytes
        gif[:-2] + b"\1\0" * 200 + gif[-2:],  # one-byte blocks
    ]
    assert read_image_size(jpeg) == read_image_size(gif) == (64, 48)
    for data in padded_files:
        with pytest.raises(RequestError, match="too many chunks"):
            read_image_size(data)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("image_format", FORMATS)
def test_mutated_file_is_rejected_or_decodes_to_reported_size(image_format, monkeypatch):
    monkeypatch.setattr(image_decoding, "MAX_IMAGE_PIXELS", 2**16)
    generator = random.Random(0)
    original = save_image(draw_quadrants(), image_format)
    rejection_count = 0
    for _ in range(300):
        data = bytearray(original)
        offset = generator.randrange(len(data))
        data[offset : offset + generator.choice([1, 1, 4, len(data)])] = generator.randbytes(1)
        try:
            assert read_image_size(bytes(data)) == decode_image(bytes(data)).size
        except RequestError as error:
            assert error.status == 400
            rejection_count += 1
    assert rejection_count > 50
