"""The reasoning and tool call syntax of each model family.

Literal fields hold the text that a family is trained to generate; grammars and prompts are built from them. Fields
named `*_pattern` are regular expressions for the larger language that the parser accepts. Every pattern has a bounded
length, and no match is a prefix of a longer match, so the result does not depend on how the output is chunked. A group
named `rest` must match but is not consumed.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from serve_app.chat.xml_syntax import MINIMAX_XML, QWEN_XML, XmlSyntax, make_glm_syntax

TOOL_NAME_PATTERN = r"[\w.:/-]{1,128}"
GEMMA_QUOTE = '<|"|>'

_SPACE = r"\s{0,64}"
_NAME = rf"(?P<name>{TOOL_NAME_PATTERN})"
_OBJECT_START = rf"{_SPACE}(?P<rest>\{{)"
_JSON_CALL_HEADER = (
    rf'\{{{_SPACE}(?:"type":{_SPACE}"function",{_SPACE})?"name"{_SPACE}:{_SPACE}"{_NAME}"{_SPACE},'
    rf'{_SPACE}"(?:arguments|parameters)"{_SPACE}:{_OBJECT_START}'
)
BARE_CALL_START_PATTERN = rf"(?:```(?:json)?{_SPACE})?{_JSON_CALL_HEADER}"
_HARMONY_CONSTRAINT = r"(?:<\|constrain\|>[^<{]{0,64})?"
_HARMONY_HEADER_END = rf"[^<]{{0,64}}{_HARMONY_CONSTRAINT}<\|message\|>"
# A header that the next header or the end of the message interrupts before `<|message|>`.
_HARMONY_ABANDONED_HEADER = (
    rf"(?:to=[^<]{{1,200}})?<\|channel\|>[^<\s]{{0,200}}(?: to=[^<]{{0,200}}| json)?\s{{0,4}}{_HARMONY_CONSTRAINT}"
    r"(?P<rest><\|(?:channel|start|end|call|return)\|>)"
)


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Reasoning is generated as `start_tag TEXT end_tag end_suffix`."""

    tags: tuple[str, ...]  # every tag of the format that a tokenizer may define as an added token
    start_tag: str
    end_tag: str
    start_pattern: str
    start_prefix: str = ""  # whitespace that the family generates before `start_tag`
    end_suffix: str = ""
    template_marker: str = ""  # text that identifies the family's chat template, if `start_tag` does not
    needs_inline_history: bool = False  # the template has no reasoning field, so earlier reasoning goes in the content

    # The remaining fields are for channel formats, in which the content is also a tagged message.
    content_start_tag: str = ""
    commentary_tag: str = ""  # starts content that precedes a tool call
    content_start_pattern: str = ""
    skip_pattern: str = ""  # markup to discard between messages
    # Malformed headers, tried in order if nothing else matches. A group named `reasoning` starts reasoning.
    recovery_patterns: tuple[str, ...] = ()
    triggers: tuple[str, ...] = ()  # tags that end a message's text
    stop_tags: tuple[str, ...] = ()  # tags that end generation

    @property
    def has_channels(self) -> bool:
        return bool(self.content_start_tag)


class CallDelimiters(NamedTuple):
    prefix: str  # precedes the first call's name
    infix: str  # separates a call's name from its arguments


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """Tool calls are generated as `prefix NAME infix ARGUMENTS (separator NAME infix ARGUMENTS)* suffix`."""

    tags: tuple[str, ...]  # every tag of the format that a tokenizer may define as an added token
    delimiters: tuple[CallDelimiters, ...]  # alternatives; the chat template uses the first
    separator: str | None  # None if a call ends the turn
    suffix: str
    triggers: tuple[str, ...]  # tags at which a call may interrupt the content
    header_pattern: str  # everything before one call's arguments, with a group `name`
    skip_pattern: str = ""  # markup to discard after the arguments
    argument_syntax: Literal["json", "xml", "gemma"] = "json"
    xml_syntax: XmlSyntax = QWEN_XML  # applies if `argument_syntax` is "xml"
    terminators: tuple[str, ...] = ()  # markup that ends an unterminated JSON string if it starts a line
    json_call_pattern: str = ""  # precedes a call that is a single JSON object with its keys in any order
    untagged_call_pattern: str = ""  # the start of a call with no tag, which is recognized only before any content
    allows_bare_calls: bool = False  # a response that consists only of JSON calls to offered tools needs no tags
    stop_tags: tuple[str, ...] = ()  # tags that end generation

    # Requirements of the family's chat template on earlier messages.
    needs_inline_history: bool = False  # the template renders calls incorrectly, so they go in the content
    single_call_per_message: bool = False
    # Where the content of a message with calls goes. In an unfinished turn, "turn_end" is "previous_message".
    content_placement: Literal["same_message", "previous_message", "reasoning", "turn_end"] = "same_message"
    needs_short_ids: bool = False

    def format_calls(self, calls: list[tuple[str, str]]) -> str:
        """Return the text that the model would generate for `calls`, a list of (name, serialized arguments)."""
        prefix, infix = self.delimiters[0]
        separator = self.suffix + prefix if self.separator is None else self.separator
        return prefix + separator.join(name + infix + arguments for name, arguments in calls) + self.suffix


def _make_glm_call_format(line_end: str) -> ToolCallFormat:
    return ToolCallFormat(
        tags=(
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
            "<|observation|>",
        ),
        delimiters=(CallDelimiters("<tool_call>", line_end),),
        separator=f"</tool_call>{line_end}<tool_call>",
        suffix="</tool_call>",
        triggers=("<tool_call>",),
        header_pattern=rf"<tool_call>{_SPACE}{_NAME}{_SPACE}(?P<rest>[<{{])",
        skip_pattern=r"</tool_call>|<\|observation\|>",
        argument_syntax="xml",
        xml_syntax=make_glm_syntax(line_end),
        terminators=("</arg_value>", "</tool_call>"),
        json_call_pattern=rf"<tool_call>{_OBJECT_START}",
        stop_tags=("<|observation|>",),
    )


REASONING_FORMATS = {
    "harmony": ReasoningFormat(
        tags=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
        start_tag="<|channel|>analysis<|message|>",
        end_tag="<|end|>",
        start_pattern=rf"<\|channel\|>analysis{_HARMONY_HEADER_END}",
        end_suffix="<|start|>assistant",
        content_start_tag="<|channel|>final<|message|>",
        commentary_tag="<|channel|>commentary<|message|>",
        content_start_pattern=rf"(?:to=[^<]{{1,200}})?<\|channel\|>[^<]{{0,200}}{_HARMONY_HEADER_END}",
        skip_pattern=rf"<\|(?:end|call|return)\|>|<\|start\|>assistant|{_HARMONY_ABANDONED_HEADER}",
        recovery_patterns=(
            r"<\|channel\|>(?:(?P<reasoning>analysis)|final|commentary)",
            r"<\|(?:start|constrain)\|>[^<]{0,200}(?P<rest><\|)",
            r"<\|(?:start|channel|constrain|message)\|>",
        ),
        triggers=("<|end|>", "<|start|>", "<|channel|>", "<|return|>"),
        stop_tags=("<|return|>", "<|call|>"),
    ),
    "gemma4": ReasoningFormat(
        tags=("<|channel>", "<channel|>"),
        start_tag="<|channel>thought",
        end_tag="<channel|>",
        start_pattern=r"<\|channel>thought",
    ),
    "mistral": ReasoningFormat(
        tags=("[THINK]", "[/THINK]"),
        start_tag="[THINK]",
        end_tag="[/THINK]",
        start_pattern=r"\[THINK\]",
        needs_inline_history=True,
    ),
    "glm45": ReasoningFormat(
        tags=("<think>", "</think>"),
        start_tag="<think>",
        end_tag="</think>",
        start_pattern="<think>",
        start_prefix="\n",
        end_suffix="\n",
        template_marker=r"\n<think></think>",
    ),
    "think": ReasoningFormat(
        tags=("<think>", "</think>"),
        start_tag="<think>",
        end_tag="</think>",
        start_pattern="<think>",
        end_suffix="\n\n",
    ),
}

TOOL_CALL_FORMATS = {
    "hermes": ToolCallFormat(
        tags=("<tool_call>", "</tool_call>"),
        delimiters=(CallDelimiters('<tool_call>\n{"name": "', '", "arguments": '),),
        separator='}\n</tool_call>\n<tool_call>\n{"name": "',
        suffix="}\n</tool_call>",
        triggers=("<tool_call>",),
        header_pattern=rf"<tool_call>{_SPACE}{_JSON_CALL_HEADER}",
        skip_pattern=r"[,}]|</tool_call>",
        terminators=("</tool_call>",),
        json_call_pattern=rf"<tool_call>{_OBJECT_START}",
        allows_bare_calls=True,
    ),
    "qwen3_xml": ToolCallFormat(
        tags=("<tool_call>", "</tool_call>", "<function=", "</function>"),
        delimiters=(CallDelimiters("<tool_call>\n<function=", ">\n"),),
        separator="</function>\n</tool_call>\n<tool_call>\n<function=",
        suffix="</function>\n</tool_call>",
        triggers=("<tool_call>", "<function="),  # Qwen3-Coder often omits `<tool_call>`
        header_pattern=rf"(?:<tool_call>{_SPACE}<?|<)function={_NAME}[>\n]{_SPACE}(?P<rest>[<{{])",
        skip_pattern=r"</fun\w{0,8}[>\n]|</tool_call>",
        argument_syntax="xml",
        terminators=("</parameter>", "</function>", "</tool_call>"),
        json_call_pattern=rf"<tool_call>{_OBJECT_START}",
    ),
    "glm45": _make_glm_call_format(line_end="\n"),
    "glm47": _make_glm_call_format(line_end=""),  # must follow glm45, whose templates it would also match
    "minimax_m2": ToolCallFormat(
        tags=("<minimax:tool_call>", "</minimax:tool_call>", "</invoke>"),
        delimiters=(CallDelimiters('<minimax:tool_call>\n<invoke name="', '">\n'),),
        separator='</invoke>\n<invoke name="',
        suffix="</invoke>\n</minimax:tool_call>",
        triggers=("<minimax:tool_call>",),
        header_pattern=rf"""(?:<minimax:tool_call>{_SPACE})?<invoke name=["']?{_NAME}["']?>{_SPACE}(?P<rest>[<{{])""",
        skip_pattern=r"</invoke>|</minimax:tool_call>",
        argument_syntax="xml",
        xml_syntax=MINIMAX_XML,
        terminators=("</parameter>", "</invoke>", "</minimax:tool_call>"),
    ),
    "mistral_nemo": ToolCallFormat(
        tags=("[TOOL_CALLS]",),
        delimiters=(CallDelimiters('[TOOL_CALLS][{"name": "', '", "arguments": '),),
        separator='}, {"name": "',
        suffix="}]",
        triggers=("[TOOL_CALLS]",),
        header_pattern=rf"(?:\[TOOL_CALLS\]{_SPACE}\[?{_SPACE})?{_JSON_CALL_HEADER}",
        skip_pattern=rf'[,}}\]]|"id":{_SPACE}"[^"]{{0,64}}"',
        json_call_pattern=rf"(?:\[TOOL_CALLS\]{_SPACE}\[?)?{_OBJECT_START}",
        needs_short_ids=True,
        content_placement="turn_end",  # the template drops it, and allows one message without calls in a turn
    ),
    "mistral": ToolCallFormat(
        tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        delimiters=(CallDelimiters("[TOOL_CALLS]", "[ARGS]"),),
        separator="[TOOL_CALLS]",
        suffix="",
        triggers=("[TOOL_CALLS]",),
        header_pattern=rf"\[TOOL_CALLS\]{_SPACE}{_NAME}(?:\[CALL_ID\]\w{{0,64}})?(?:\[ARGS\])?{_OBJECT_START}",
    ),
    "deepseek": ToolCallFormat(
        tags=(
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁call▁begin｜>",
            "<｜tool▁sep｜>",
            "<｜tool▁call▁end｜>",
            "<｜tool▁calls▁end｜>",
        ),
        delimiters=(
            CallDelimiters("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n"),
        ),
        separator="\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        suffix="\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        triggers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
        header_pattern=(
            rf"(?:<｜tool▁calls▁begin｜>{_SPACE})?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?{_NAME}"
            rf"(?:<｜tool▁sep｜>|{_SPACE}```(?:json)?)?{_OBJECT_START}"
        ),
        skip_pattern=rf"(?:```{_SPACE})?<｜tool▁calls?▁end｜>",
        terminators=("```<｜tool▁call▁end｜>",),
        needs_inline_history=True,  # the template emits the opening tag only for the first message with calls
    ),
    "gemma4": ToolCallFormat(
        tags=("<|tool_call>", "<tool_call|>", "<|tool_response>", GEMMA_QUOTE),
        delimiters=(CallDelimiters("<|tool_call>call:", ""),),
        separator="<tool_call|><|tool_call>call:",
        suffix="<tool_call|>",
        triggers=("<|tool_call>",),
        header_pattern=rf"<\|tool_call>{_SPACE}(?:call:)?{_NAME}{_SPACE}(?P<rest>[{{(])",
        skip_pattern=r"[})]|<tool_call\|>|<\|tool_response>",
        argument_syntax="gemma",
        stop_tags=("<|tool_response>",),
        content_placement="reasoning",  # the template renders content after the tool results and ends the turn there
    ),
    "harmony": ToolCallFormat(
        tags=("<|channel|>", "<|constrain|>", "<|message|>"),
        delimiters=(
            CallDelimiters(" to=functions.", "<|channel|>commentary json<|message|>"),
            CallDelimiters("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
        ),
        separator=None,
        suffix="",
        triggers=("<|channel|>",),
        header_pattern=(
            rf"(?:to=functions\.{_NAME}{_SPACE}<\|(?:channel|constrain)\|>"
            rf"|<\|channel\|>\w{{0,128}}\s{{0,4}}to=functions\.{_NAME})"
            rf"(?:{_SPACE}<\|channel\|>)?[^<{{]{{0,64}}{_HARMONY_CONSTRAINT}(?:<\|message\|>|(?P<rest>\{{))"
        ),
        untagged_call_pattern="to=",
        single_call_per_message=True,
        content_placement="reasoning",  # the template rejects a message with content, reasoning and a call
    ),
    "llama3_json": ToolCallFormat(
        tags=("<|python_tag|>", "<|eom_id|>"),
        delimiters=(
            CallDelimiters('{"name": "', '", "parameters": '),
            CallDelimiters('<|python_tag|>{"name": "', '", "parameters": '),
        ),
        separator='}; {"name": "',
        suffix="}",
        triggers=("<|python_tag|>",),
        header_pattern=rf"(?:<\|python_tag\|>{_SPACE})?{_JSON_CALL_HEADER}",
        skip_pattern=r"[;,}]",
        json_call_pattern=rf'(?:<\|python_tag\|>{_SPACE})?(?P<rest>\{{){_SPACE}"(?:name|type|parameters)"',
        untagged_call_pattern=r'\{\s*"(name|type)"',
        stop_tags=("<|eom_id|>",),
        single_call_per_message=True,
        content_placement="previous_message",  # the template drops the content of a message with a call
    ),
}
