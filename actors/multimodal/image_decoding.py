"""Validates image files and decodes them to RGB pixels. Every failure is a `RequestError` that names its cause."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from actors.errors import RequestError

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 2**26  # covers a 64-megapixel photograph
MAX_JPEG_SCANS = 100  # each scan of a progressive JPEG is a pass over all pixels; encoders write about 10
MAX_PARSER_READS = 2**18  # per request. A GIF block takes 1, a JPEG segment 4, and a PNG chunk 1, or 4 if it is kept

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # an allowlist, as some of Pillow's other plugins run external programs
_TRUNCATED_MESSAGE = "The image file is damaged: it is truncated."
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_HEADER = struct.Struct(">I4s")  # the payload's length, and the chunk's type
_PNG_CRC_BYTES = 4
_PNG_REQUIRED_CHUNK_TYPES = frozenset({b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND"})
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_TRANSPOSES = frozenset(_TRANSPOSES_BY_ORIENTATION[orientation] for orientation in (5, 6, 7, 8))


class ReadBudget:
    """Limits the parsing time of the files that share it. Parsers run in Python, so each read has a similar cost."""

    def __init__(self) -> None:
        self._read_count = 0

    def count_read(self) -> None:
        self._read_count += 1
        if self._read_count > MAX_PARSER_READS:
            raise RequestError(
                f"The request's image files have too many chunks: parsing them takes over {MAX_PARSER_READS} reads."
            )


class _BudgetedFile(io.BytesIO):
    def __init__(self, data: bytes, budget: ReadBudget) -> None:
        super().__init__(data)
        self._budget = budget

    def read(self, size: int | None = -1) -> bytes:
        self._budget.count_read()
        return super().read(size)


def read_image_size(data: bytes, budget: ReadBudget | None = None) -> tuple[int, int]:
    """Return the width and height of `decode_image(data)`, and check the file's structure, without decoding it."""
    budget = budget or ReadBudget()
    with _open_image(data, budget) as image:
        if image.format in ("JPEG", "MPO"):
            assert image.fp
            _check_jpeg_scans(data, first_scan_offset=image.fp.tell())
        elif image.format == "GIF":
            _check_gif_frame(data, image.tile[0].offset, budget)
        is_rotated = _read_transpose(image) in _AXIS_SWAPPING_TRANSPOSES
        image.verify()  # for a PNG, checks the CRC of every chunk
        return (image.height, image.width) if is_rotated else image.size


def decode_image(data: bytes) -> Image.Image:
    """Return the first frame as a viewer displays it on a white background: upright, in 8-bit RGB."""
    with _open_image(data, ReadBudget()) as image:
        return _convert_to_upright_rgb(image)


def encode_image(image: Image.Image) -> bytes:
    """Return a lossless file for an in-memory `image`, so that it takes the same path as an uploaded one."""
    _check_pixel_count(image)
    buffer = io.BytesIO()
    _convert_to_upright_rgb(image).save(buffer, "PNG", compress_level=1, icc_profile=None)
    return buffer.getvalue()


@contextmanager
def _open_image(data: bytes, budget: ReadBudget) -> Iterator[ImageFile.ImageFile]:
    """Parse the header and check the limits. Pillow's errors, also those of the `with` block, become a 400."""
    if len(data) > MAX_IMAGE_BYTES:
        raise RequestError(f"The image file is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB.")
    if data.startswith(_PNG_SIGNATURE):
        data = _remove_png_metadata(data, budget)
    try:
        image = Image.open(_BudgetedFile(data, budget), formats=_FORMATS)
        _check_pixel_count(image)
        yield image
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise RequestError("The image is not a PNG, JPEG, WebP or GIF file, or its header is damaged.") from None
    except Image.DecompressionBombError:
        raise RequestError(f"The image has more pixels than the limit of {MAX_IMAGE_PIXELS}.") from None
    except Exception as error:  # Pillow's parsers raise many types, including SyntaxError and struct.error
        raise RequestError(f"The image file is damaged: {str(error)[:200]}.") from None


def _remove_png_metadata(data: bytes, budget: ReadBudget) -> bytes:
    """Pillow would decompress every text and profile chunk, and reject the file if one is large or has a wrong CRC."""
    view = memoryview(data)
    offset = len(_PNG_SIGNATURE)
    parts = [view[:offset]]
    chunk_type = b""
    while chunk_type != b"IEND" and offset + _PNG_CHUNK_HEADER.size <= len(data):
        budget.count_read()
        payload_length, chunk_type = _PNG_CHUNK_HEADER.unpack_from(data, offset)
        end = offset + _PNG_CHUNK_HEADER.size + payload_length + _PNG_CRC_BYTES
        if chunk_type in _PNG_REQUIRED_CHUNK_TYPES:
            parts.append(view[offset:end])
        offset = end
    return b"".join(parts)


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        size = f"{image.width} x {image.height}"
        raise RequestError(f"The image has {size} pixels, which exceeds the limit of {MAX_IMAGE_PIXELS}.")


def _check_jpeg_scans(data: bytes, first_scan_offset: int) -> None:
    """Markers cannot occur inside a scan's data. Cameras append other data, such as a video, after the end marker."""
    end_offset = data.find(_JPEG_END_OF_IMAGE, first_scan_offset)
    if end_offset < 0:
        raise RequestError(_TRUNCATED_MESSAGE)
    scan_count = 1 + data.count(_JPEG_START_OF_SCAN, first_scan_offset, end_offset)
    if scan_count > MAX_JPEG_SCANS:
        raise RequestError(f"The JPEG file has {scan_count} scans, which exceeds the limit of {MAX_JPEG_SCANS}.")


def _check_gif_frame(data: bytes, offset: int, budget: ReadBudget) -> None:
    """A frame's data starts at `offset`, and consists of length-prefixed blocks, of which the last is empty."""
    while offset < len(data) and data[offset]:
        budget.count_read()
        offset += 1 + data[offset]
    if offset >= len(data):
        raise RequestError(_TRUNCATED_MESSAGE)


def _read_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes `image` upright. Like a viewer, ignore malformed EXIF data."""
    with suppress(Exception):
        # The PNG subclass's override decodes all pixels, to search for EXIF data after them, which browsers ignore.
        exif = Image.Image.getexif(image)
        return _TRANSPOSES_BY_ORIENTATION.get(exif.get(ExifTags.Base.Orientation, 1))
    return None


def _convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    transpose = _read_transpose(image)  # before decoding, which can add EXIF data that `read_image_size` does not see
    rgb_image = _convert_to_rgb(image)
    rgb_image.info = {}  # so that no later step applies the orientation or the transparency again
    return rgb_image if transpose is None else rgb_image.transpose(transpose)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _convert_to_8_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError, OSError):  # a malformed profile is ignored
            profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
            transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB")
            return transform.apply(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba_image = image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(rgba_image, mask=rgba_image)
    return background


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit greyscale, which `Image.convert` would clip at 255."""
    samples = np.asarray(image)
    scaled_samples = (samples >> 8).astype(np.uint8)
    if "transparency" in image.info:
        scaled_samples[samples == image.info["transparency"]] = 255
    return Image.fromarray(scaled_samples)
