"""JSON pointers (RFC 6901)."""

import re
from typing import Any

_ARRAY_INDEX = re.compile("0|[1-9][0-9]{0,8}")


def append_pointer(pointer: str, segment: str | int) -> str:
    """Return the pointer to the child `segment` of the value at `pointer`."""
    escaped_segment = str(segment).replace("~", "~0").replace("/", "~1")
    return f"{pointer}/{escaped_segment}"


def resolve_pointer(document: Any, pointer: str) -> Any:
    """Return the value at `pointer`, which is already percent-decoded. Raise `LookupError` if there is none."""
    value = document
    for segment in pointer.split("/")[1:]:
        if isinstance(value, dict):
            value = value[segment.replace("~1", "/").replace("~0", "~")]
        elif isinstance(value, list) and _ARRAY_INDEX.fullmatch(segment):
            value = value[int(segment)]
        else:
            raise LookupError(f"Segment {segment!r} of the JSON pointer {pointer!r} is not a key or an index")
    return value
