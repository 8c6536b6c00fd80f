"""A checkpoint's chat template: detects its capabilities by rendering probes, renders prompts and tokenizes them."""

import inspect
import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from actors.errors import ModelLoadError, RequestError
from serve_app.chat.tool_schema import RESERVED_NAME_SUFFIX

type TemplateMessage = dict[str, Any]

MAX_ESCAPED_TOKENS = 16384  # each escaped special token costs two tokenizer calls
PROBE_TOOL_NAME = "probe"
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # in ascending order

# The characters that transformers puts around a special token that must be tokenized as text.
_ESCAPE_MARKER, _ESCAPE_END_MARKER = mark_control_tokens("x", re.compile("x")).split("x")
_MAX_SPECIAL_TOKEN_LENGTH = 64
_MAX_ERROR_LENGTH = 400
# For each message, Gemma 4's template runs two searches over all messages and does not break when they succeed, which
# takes 12 s for 2,000 messages. The patch adds the `break`.
_GEMMA4_LOOP_PATTERN = re.compile(r"\{%- if (?:not (prev_nt\.found)|(ns_tool_scan\.stopped)) -%\}")
_GEMMA4_LOOP_PATCH = r"{%- if \1\2 -%}{%- break -%}{%- endif -%}\g<0>"

# A template renders a part of its input if that part's "@" sentinel appears in the output.
_PROBE_SCHEMA = {"type": "object", "properties": {}, "$defs": {"a": {"description": "@defined"}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": PROBE_TOOL_NAME, "description": "@tool", "parameters": _PROBE_SCHEMA},
}
_PROBE_CALL = {"id": "123456789", "type": "function", "function": {"name": PROBE_TOOL_NAME, "arguments": {}}}
_SYSTEM_MESSAGE = {"role": "system", "content": "@system"}
_NON_LEADING_SYSTEM_MESSAGE = {"role": "system", "content": "@late"}
_USER_MESSAGE = {"role": "user", "content": "@user"}
_ASSISTANT_MESSAGE = {"role": "assistant", "content": "@assistant"}
_IMAGE_MESSAGE = {
    "role": "user",
    "content": [{"type": "text", "text": "@before"}, {"type": "image"}, {"type": "text", "text": "@after"}],
}
_CALL_MESSAGE = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
_RESULT_MESSAGE = {"role": "tool", "content": "@result", "tool_call_id": _PROBE_CALL["id"]}


class ChatTemplate:
    """`override` is the `chat_template` setting: Jinja source or a path, used instead of the tokenizer's template."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, override: str | None) -> None:
        self._tokenizer = tokenizer
        template = _load_template(override) if override else tokenizer.chat_template or ""
        self.source: str
        self._patched_source: str | None
        if isinstance(template, dict):
            self.source = "\n".join(template.values())
            self._patched_source = None  # transformers selects one of the named templates for each request
        else:
            self.source = template
            self._patched_source = _GEMMA4_LOOP_PATTERN.sub(_GEMMA4_LOOP_PATCH, template)
        self._reserved_variables = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("self", "messages", "conversations", "bos_token", "eos_token"),
        } - {"documents"}

        self._requires_content_parts = False
        if "@user" not in self._render_probe([_USER_MESSAGE]):  # some vision models' templates ignore a string
            self._requires_content_parts = "@user" in self._render_probe([_wrap_content_in_part(_USER_MESSAGE)])
        # What the template writes for an image in a user message.
        self.image_markup = self._render_probe([_IMAGE_MESSAGE]).partition("@before")[2].partition("@after")[0]

        tools_prompt = self._render_probe([_USER_MESSAGE], [_PROBE_TOOL])
        self.renders_tools = "@tool" in tools_prompt
        # A template that omits `$defs` renders schemas in a notation other than JSON.
        self.rewrites_schemas = self.renders_tools and "@defined" not in tools_prompt
        call_prompt = self._render_probe([_USER_MESSAGE, _CALL_MESSAGE], [_PROBE_TOOL])
        self.rendered_probe_call = call_prompt.partition("@user")[2]
        tool_loop: list[TemplateMessage] = [_USER_MESSAGE, _CALL_MESSAGE, _RESULT_MESSAGE]
        self.renders_tool_results = "tool" in self.source and "@result" in self._render_probe(tool_loop)
        self.renders_result_without_call = "@result" in self._render_probe([_USER_MESSAGE, _RESULT_MESSAGE])

        empty_message = {"role": "assistant", "content": ""}
        self.rejects_empty_assistant_text = not self._render_probe([_USER_MESSAGE, empty_message, _USER_MESSAGE])
        self.requires_alternating_roles = not self._render_probe([_USER_MESSAGE, _USER_MESSAGE])
        self.requires_user_message = "@system" not in self._render_probe([_SYSTEM_MESSAGE], [_PROBE_TOOL])
        # Llama 3's template renders the first message as a user's, whatever its role.
        other_role_prompt = self._render_probe([_ASSISTANT_MESSAGE, _USER_MESSAGE], [_PROBE_TOOL])
        user_role_prompt = self._render_probe([_ASSISTANT_MESSAGE | {"role": "user"}, _USER_MESSAGE], [_PROBE_TOOL])
        self.requires_leading_user_message = other_role_prompt in ("", user_role_prompt)

        first_turn = [_SYSTEM_MESSAGE, _USER_MESSAGE, _ASSISTANT_MESSAGE]
        leading_prompt = self._render_probe(first_turn)
        self.rejects_system = not leading_prompt
        self.drops_system = not self.rejects_system and "@system" not in leading_prompt
        non_leading_prompt = self._render_probe([*first_turn, _NON_LEADING_SYSTEM_MESSAGE, _USER_MESSAGE])
        self.renders_non_leading_system = "@system" in non_leading_prompt and "@late" in non_leading_prompt
        self.default_system_prompt = self._detect_default_system_prompt()
        self.reasoning_efforts = self._detect_reasoning_efforts()

    def check_default_variables(self, variables: dict[str, Any]) -> None:
        if reserved_names := sorted(self._reserved_variables & variables.keys()):
            raise ModelLoadError(f"default_chat_template_kwargs cannot set the reserved variable {reserved_names[0]!r}")

    def render(
        self, messages: list[TemplateMessage], tools: list[Any] | None, variables: dict[str, Any], **options: bool
    ) -> str:
        """Return the prompt text. `variables` go to the template, and `options` to `apply_chat_template`."""
        if not self.source:
            raise RequestError("This model has no chat template. Use completions, or set `chat_template`.")
        reserved_names = sorted(self._reserved_variables & variables.keys())
        if reserved_names:
            message = f"`chat_template_kwargs` cannot set the reserved variable {reserved_names[0]!r}."
            raise RequestError(message, param="chat_template_kwargs")
        try:
            return self._apply_template(messages, tools, **variables, **options).replace(RESERVED_NAME_SUFFIX, "")
        except Exception as error:  # client input can make a template raise any exception
            reason = str(error).partition("\n")[0][:_MAX_ERROR_LENGTH]
            raise RequestError(f"The model's chat template rejected `messages`: {reason}", param="messages") from None

    def encode(self, text: str, is_escaped: bool) -> list[int]:
        """Tokenize `text`. If `is_escaped`, special tokens marked by `escape_special_tokens` are tokenized as text."""
        if not is_escaped or _ESCAPE_MARKER not in text:
            return self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if text.count(_ESCAPE_MARKER) > MAX_ESCAPED_TOKENS:
            message = f"The request's text contains more than {MAX_ESCAPED_TOKENS} special tokens."
            raise RequestError(message, param="messages")
        try:
            return encode_marked_chat(self._tokenizer, text)
        except ValueError as error:
            raise RequestError(str(error), param="messages") from None

    def _apply_template(self, messages: list[TemplateMessage], tools: list[Any] | None, /, **variables: Any) -> str:
        if self._requires_content_parts:
            messages = list(map(_wrap_content_in_part, messages))
        text = self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=self._patched_source, tokenize=False, **variables
        )
        return str(text)

    def _render_probe(self, messages: list[TemplateMessage], tools: list[Any] | None = None, **variables: Any) -> str:
        """Return the rendered text, or "" if the template rejects `messages`."""
        try:
            return self._apply_template(messages, tools, **variables)
        except TemplateSyntaxError as error:
            raise ModelLoadError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from None
        except Exception:
            return ""

    def _detect_reasoning_efforts(self) -> list[str]:
        """Return the values of `reasoning_effort` that the template knows and does not reject.

        Some templates copy any value into the prompt, so a level other than the usual three must occur in the source.
        """
        effort_lines = "\n".join(line for line in self.source.splitlines() if "effort" in line)
        known_efforts = {"low", "medium", "high", *re.findall(r"""(?<=['"])\w+(?=['"])""", effort_lines)}
        return [
            effort
            for effort in REASONING_EFFORTS
            if effort in known_efforts
            and self._render_probe(
                [_USER_MESSAGE], reasoning_effort=effort, enable_thinking=True, add_generation_prompt=True
            )
        ]

    def _detect_default_system_prompt(self) -> str:
        """Return the text that the template renders at the system message's position if there is no such message."""
        prefix, _, suffix = self._render_probe([_SYSTEM_MESSAGE, _USER_MESSAGE]).partition("@system")
        default_prompt = self._render_probe([_USER_MESSAGE])
        if suffix and default_prompt.startswith(prefix) and default_prompt.endswith(suffix):
            return default_prompt[len(prefix) : -len(suffix)]
        return ""


def escape_special_tokens(value: Any, token_pattern: re.Pattern[str]) -> Any:
    """Mark the matches of `token_pattern` in the JSON `value`, so that `ChatTemplate.encode` tokenizes them as text.

    Unlike transformers' `mark_control_tokens`, this also escapes dictionary keys.
    """
    if isinstance(value, dict):
        return {
            escape_special_tokens(key, token_pattern): escape_special_tokens(item, token_pattern)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [escape_special_tokens(item, token_pattern) for item in value]
    if not isinstance(value, str):
        return value
    needs_marking = not value.isascii() or token_pattern.search(value)  # much faster than `mark_control_tokens`
    escaped_value = mark_control_tokens(value, token_pattern) if needs_marking else value
    if value.isidentifier():
        return escaped_value
    # Templates put names and keys in angle brackets, which could complete a special token. Markers on both sides of
    # the value separate it from the brackets.
    bracketed_start = f"<{value[:_MAX_SPECIAL_TOKEN_LENGTH]}>"
    bracketed_end = value[value.rfind("<") :][:_MAX_SPECIAL_TOKEN_LENGTH] + ">"
    if token_pattern.match(bracketed_start) or token_pattern.fullmatch(bracketed_end):
        return _ESCAPE_MARKER + escaped_value + _ESCAPE_MARKER
    return escaped_value


def split_at_special_token(text: str, token: str) -> list[str]:
    """Split a rendered prompt at `token`, except where `escape_special_tokens` has marked it as text."""
    return re.split(f"{re.escape(token)}(?!{_ESCAPE_END_MARKER})", text)


def _wrap_content_in_part(message: TemplateMessage) -> TemplateMessage:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _load_template(source_or_path: str) -> str:
    if "{{" in source_or_path or "{%" in source_or_path:
        return source_or_path
    try:
        return Path(source_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"chat_template is neither Jinja source nor a readable file: {error}") from None
