"""Measures the output parser on chunks of four characters: `python -m benchmarks.parser`."""

import json
import time

from serve_app.chat.formats import GEMMA_QUOTE, REASONING_FORMATS, TOOL_CALL_FORMATS
from serve_app.chat.output_format import OutputFormat
from serve_app.chat.output_parser import OutputParser
from serve_app.chat.tool_schema import ToolSchema

CHARACTERS_PER_TOKEN = 4
NUM_RUNS = 5
CODE_LINE = 'if count < limit:\n    print("The quick brown fox jumps over the lazy dog", items[count])\n'
PROSE_LINE = "The quick brown fox jumps over the lazy dog, and then it rests in the shade for a while.\n"
TOOL_SCHEMAS = {"write": ToolSchema({"properties": {"text": {"type": "string"}}})}


def measure_parse_time(output_format: OutputFormat, text: str) -> float:
    """Return the minimum time to parse `text` over `NUM_RUNS` runs, in seconds."""
    chunks = [text[offset : offset + CHARACTERS_PER_TOKEN] for offset in range(0, len(text), CHARACTERS_PER_TOKEN)]
    durations_s = []
    for _ in range(NUM_RUNS):
        parser = OutputParser(output_format)
        start_time = time.perf_counter()
        for chunk in chunks:
            parser.feed(chunk)
        parser.finish(is_truncated=False)
        durations_s.append(time.perf_counter() - start_time)
    return min(durations_s)


def build_call_text(format_name: str, argument_length: int) -> str:
    """Return a tool call with one string argument of `argument_length` characters."""
    call_format = TOOL_CALL_FORMATS[format_name]
    text = (CODE_LINE * argument_length)[:argument_length]
    arguments_by_syntax = {
        "json": json.dumps({"text": text}),
        "xml": f"<parameter=text>\n{text}\n</parameter>\n",
        "gemma": f"{{text:{GEMMA_QUOTE}{text}{GEMMA_QUOTE}}}",
    }
    return call_format.format_calls([("write", arguments_by_syntax[call_format.argument_syntax])])


def main() -> None:
    print("| One string argument | 10 KB, ms | 100 KB, ms | Ratio |\n|---|--:|--:|--:|")
    for format_name in ("hermes", "qwen3_xml", "gemma4"):
        output_format = OutputFormat(call_format=TOOL_CALL_FORMATS[format_name], tool_schemas=TOOL_SCHEMAS)
        small_ms = measure_parse_time(output_format, build_call_text(format_name, 10_000)) * 1e3
        large_ms = measure_parse_time(output_format, build_call_text(format_name, 100_000)) * 1e3
        print(f"| `{format_name}` | {small_ms:.1f} | {large_ms:.1f} | {large_ms / small_ms:.1f} |")

    print("\n| Prose | µs a token |\n|---|--:|")
    format_with_tools = OutputFormat(
        reasoning_format=REASONING_FORMATS["think"], call_format=TOOL_CALL_FORMATS["hermes"], tool_schemas=TOOL_SCHEMAS
    )
    for label, output_format, prefix in (
        ("No tools", OutputFormat(), ""),
        ("Tools offered", format_with_tools, ""),
        ("Reasoning", format_with_tools, "<think>"),
    ):
        text = prefix + PROSE_LINE * 1000
        num_tokens = len(text) / CHARACTERS_PER_TOKEN
        print(f"| {label} | {measure_parse_time(output_format, text) / num_tokens * 1e6:.2f} |")


if __name__ == "__main__":
    main()
