"""The XML-like notations in which some families write a tool call's arguments. See `formats.py` for the conventions."""

from dataclasses import dataclass

from serve_app.chat.text_buffer import END_OF_OUTPUT

_SPACE = r"\s{0,64}"
_NAME = r"(?P<name>[^<>\n]{1,256})"
_LENIENT_PARAMETER_TAG = rf"<par[a-z]{{0,9}}(?: name=|[=: ]){_NAME}(?P<tag_end>[>\n])"
_ARG_KEY_ELEMENT = rf"<arg_key>{_NAME}</arg_key>{_SPACE}<arg_value>"


@dataclass(frozen=True, kw_only=True)
class XmlSyntax:
    """A parameter is generated as `name_prefix NAME name_suffix VALUE value_suffix`."""

    name_prefix: str
    name_suffix: str
    value_suffix: str
    start_pattern: str  # matches `name_prefix NAME name_suffix`, with a group `name`, but no trailing newline
    lenient_start_pattern: str  # also matches its common misspellings
    function_end_pattern: str  # the start of any markup that may follow the last parameter
    call_end_pattern: str  # the complete markup after the last parameter, which implies a missing closing tag
    call_end: str = ""  # text that ends a value unconditionally

    @property
    def closing_tag(self) -> str:
        return self.value_suffix.strip()

    @property
    def pads_values(self) -> bool:
        """Whether a newline on each side of a value belongs to the markup."""
        return self.value_suffix.startswith("\n")

    @property
    def value_terminators(self) -> tuple[str, ...]:
        """The texts that a grammar must exclude from a raw value, because they can end it."""
        return (self.closing_tag, self.call_end) if self.call_end else (self.closing_tag,)


QWEN_XML = XmlSyntax(
    name_prefix="<parameter=",
    name_suffix=">\n",
    value_suffix="\n</parameter>\n",
    start_pattern=rf"<parameter={_NAME}[>\n]",
    lenient_start_pattern=_LENIENT_PARAMETER_TAG,
    function_end_pattern=r"</fun|</?tool_call>|<function=",
    call_end_pattern=rf"</function>{_SPACE}(?:</tool_call>|{END_OF_OUTPUT})|</tool_call>{END_OF_OUTPUT}",
    call_end="</function>\n</tool_call>",
)
MINIMAX_XML = XmlSyntax(
    name_prefix='<parameter name="',
    name_suffix='">',
    value_suffix="</parameter>\n",
    start_pattern=rf'<parameter name="{_NAME}">',
    lenient_start_pattern=rf'<parameter name="{_NAME}">|{_LENIENT_PARAMETER_TAG}',
    function_end_pattern=r"</?invoke|</?minimax:tool_call>",
    call_end_pattern=rf"</invoke>{_SPACE}(?:</minimax:tool_call>|<invoke name=|{END_OF_OUTPUT})",
)


def make_glm_syntax(line_end: str) -> XmlSyntax:
    """`line_end` follows each element: a newline up to GLM-4.6, and nothing from GLM-4.7."""
    return XmlSyntax(
        name_prefix="<arg_key>",
        name_suffix=f"</arg_key>{line_end}<arg_value>",
        value_suffix=f"</arg_value>{line_end}",
        start_pattern=_ARG_KEY_ELEMENT,
        lenient_start_pattern=rf"<arg_key>{_NAME}(?:</arg_key>)?{_SPACE}<arg_value>",
        function_end_pattern=r"</?tool_call>",
        call_end_pattern=rf"</tool_call>{_SPACE}(?:<tool_call>|{END_OF_OUTPUT})",
    )
