"""The tools that OpenAI's and Anthropic's servers execute. Agents offer them by default, and work without them."""

import re
from collections.abc import Iterable

from serve_app.api.body import log_once, make_unsupported_error

_HOSTED_TYPE_PATTERN = re.compile(
    "web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation"
    "|programmatic_tool_calling|mcp|advisor|clock|video_read"
)


def is_hosted_tool(tool_type: str | None) -> bool:
    """A type may end in a version, as in `web_search_20250305`."""
    return _HOSTED_TYPE_PATTERN.match(tool_type or "") is not None


def report_hosted_tools(tool_types: Iterable[str], has_callable_tools: bool) -> None:
    """Log the types that are omitted. A request with no other tools depends on them, so it is rejected."""
    for tool_type in tool_types:
        if not has_callable_tools:
            raise make_unsupported_error(f"A tool of type {tool_type!r}", "tools")
        log_once(f"Omitting the hosted tool {tool_type[:64]!r} from prompts")
