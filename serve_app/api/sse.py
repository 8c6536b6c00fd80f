"""Encodes server-sent events."""

from msgspec.json import encode

from serve_app.api.serializer import JsonObject

SSE_CONTENT_TYPE = b"text/event-stream; charset=utf-8"
SSE_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # disables nginx's response buffering
)


def encode_sse_data(data: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode(data)


def encode_sse_event(data: JsonObject) -> bytes:
    """Encode an event whose name is `data["type"]`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
