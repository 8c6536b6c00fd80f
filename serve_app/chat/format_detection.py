"""Selects a model's tool call and reasoning formats, from its settings or else from its chat template."""

from actors.errors import ModelLoadError
from serve_app.chat.formats import REASONING_FORMATS, TOOL_CALL_FORMATS, ReasoningFormat, ToolCallFormat
from serve_app.chat.template import PROBE_TOOL_NAME, ChatTemplate

_VLLM_PARSER_ALIASES = {
    "qwen3_coder": "qwen3_xml",
    "deepseek_v3": "deepseek",
    "openai": "harmony",
    "qwen3": "think",
    "deepseek_r1": "think",
    "minimax_m2": "think",
    "openai_gptoss": "harmony",
}


def resolve_call_format(tool_call_parser: str, template: ChatTemplate) -> ToolCallFormat | None:
    """Return None if `tool_call_parser` is "auto" and the format of `template` is unknown."""
    return _resolve_format("tool_call_parser", tool_call_parser, TOOL_CALL_FORMATS, _detect_call_format(template))


def resolve_reasoning_format(reasoning_parser: str, template: ChatTemplate) -> ReasoningFormat | None:
    formats = REASONING_FORMATS | {"none": None}
    return _resolve_format("reasoning_parser", reasoning_parser, formats, _detect_reasoning_format(template))


def _detect_call_format(template: ChatTemplate) -> ToolCallFormat | None:
    for call_format in TOOL_CALL_FORMATS.values():
        prefix, infix = call_format.delimiters[0]
        if prefix + PROBE_TOOL_NAME + infix in template.rendered_probe_call:
            return call_format
    return None


def _detect_reasoning_format(template: ChatTemplate) -> ReasoningFormat | None:
    for reasoning_format in REASONING_FORMATS.values():
        if (reasoning_format.template_marker or reasoning_format.start_tag) in template.source:
            return reasoning_format
    return None


def _resolve_format[Format](
    setting_name: str, setting_value: str, formats: dict[str, Format], detected_format: Format | None
) -> Format | None:
    """Return the entry of `formats` that `setting_value` names, or `detected_format` for "auto"."""
    name = setting_value.strip().lower().replace("-", "_")
    if name == "auto":
        return detected_format
    if name not in formats:
        name = _VLLM_PARSER_ALIASES.get(name, name)
    if name not in formats:
        raise ModelLoadError(f"{setting_name} must be auto or one of {', '.join(formats)}, not {setting_value!r}")
    return formats[name]
