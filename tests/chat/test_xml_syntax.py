"""GLM's and MiniMax's tool calls, whose values have no newline padding."""

import random

import pytest

from actors.settings import ModelSettings
from serve_app.chat.conversation import Tool
from serve_app.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from serve_app.chat.renderer import ChatRenderer
from tests.chat.families import format_output, get_tokenizer, parse_at_every_split, render_prompt

FAMILIES = ["glm45", "glm47", "minimax_m2"]
PROPERTIES = {"path": {"type": "string"}, "body": {"type": "string"}, "mode": {"type": "integer"}}
TOOLS = [Tool("save", parameters={"type": "object", "properties": PROPERTIES})]
VALUE_FRAGMENTS = ["\n", "\n\n", " ", "a", "7", '"', "{", "<", "<b>", "</b>", "</invoke>x", "</think>", "\\n", "é"]


def parse_calls(family, text):
    return parse_at_every_split(render_prompt(family, tools=TOOLS), text).decoded_calls


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_keeps_string_values_exactly(family):
    rng = random.Random(0)
    for _ in range(12):
        arguments = {name: "".join(rng.choices(VALUE_FRAGMENTS, k=rng.randrange(5))) for name in ("path", "body")}
        calls = [("save", arguments)]
        assert parse_calls(family, format_output(family, calls=calls)) == calls


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("missing_index", [0, 1])
def test_parser_recovers_from_missing_closing_tag(family, missing_index):
    calls = [("save", {"path": "a", "body": "b"}), ("save", {"mode": 7})]
    closing_tag = TOOL_CALL_FORMATS[family].xml_syntax.closing_tag
    text = format_output(family, calls=calls).replace("ab"[missing_index] + closing_tag, "ab"[missing_index])
    assert parse_calls(family, text) == calls


@pytest.mark.parametrize(
    ("family", "call_markup", "reasoning_markup", "reasoning_parser"),
    [
        ("glm45", r"'\n<tool_call>' ~ name ~ '\n</tool_call>'", r"'\n<think></think>'", "glm45"),
        ("glm47", "'<tool_call>' ~ name ~ '</tool_call>'", "'<think>'", "think"),
        ("minimax_m2", r"""'<minimax:tool_call>\n<invoke name="' ~ name ~ '">\n</invoke>'""", "'<think>'", "think"),
    ],
)
def test_renderer_detects_formats_from_template(family, call_markup, reasoning_markup, reasoning_parser):
    template = (
        "{% for m in messages %}{{ m.content }}{% for name in m.tool_calls | map(attribute='function.name') %}"
        f"{{{{ {call_markup} }}}}{{% endfor %}}{{% endfor %}}{{{{ {reasoning_markup} }}}}"
    )
    renderer = ChatRenderer(get_tokenizer(family), ModelSettings(model="m", chat_template=template))
    assert renderer.call_format is TOOL_CALL_FORMATS[family]
    assert renderer.reasoning_format is REASONING_FORMATS[reasoning_parser]
