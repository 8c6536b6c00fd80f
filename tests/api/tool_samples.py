"""Tool definitions in each API's format, and a model output that calls them."""

import pydantic

CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": "weather", "description": "Gets it.", "parameters": CITY_SCHEMA}, {"name": "now"}]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
MESSAGES_TOOLS = [{"name": "weather", "input_schema": CITY_SCHEMA}, {"name": "now", "input_schema": {"type": "object"}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
ARGUMENTS = '{"city": "Kö\\"ln </tool_call>"}'


def format_tool_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TOOL_CALL_OUTPUT = "\n".join(
    [
        "<think>\nHmm.\n\nYes.\n</think>\n\nOne moment.",
        format_tool_call("weather", ARGUMENTS),
        format_tool_call("now", "{}"),
    ]
)
TRUNCATED_OUTPUT = TOOL_CALL_OUTPUT[: TOOL_CALL_OUTPUT.index("Kö")]


class City(pydantic.BaseModel):
    city: str
