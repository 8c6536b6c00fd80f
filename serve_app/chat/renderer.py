"""Renders a conversation to prompt token ids, with the grammar and the parser for the model's output."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerFast

from actors.errors import RequestError
from actors.multimodal.prompt_format import ImagePromptFormat
from actors.protocol.request import GrammarSpec, ImageInput, ImagePlaceholder, ThinkingBudget
from actors.settings import ModelSettings
from serve_app.chat.conversation import Conversation, ImagePart
from serve_app.chat.format_detection import resolve_call_format, resolve_reasoning_format
from serve_app.chat.formats import TOOL_CALL_FORMATS
from serve_app.chat.history import MessageAdapter
from serve_app.chat.instructions import build_instructions
from serve_app.chat.output_format import InitialState, build_output_format
from serve_app.chat.output_parser import OutputParser
from serve_app.chat.reasoning import build_reasoning_kwargs, build_thinking_budget, resolve_reasoning_state
from serve_app.chat.template import (
    PROBE_TOOL_NAME,
    ChatTemplate,
    TemplateMessage,
    escape_special_tokens,
    split_at_special_token,
)
from serve_app.chat.text_buffer import discard_text
from serve_app.chat.tool_grammar import build_output_grammar
from serve_app.chat.validation import select_callable_tools, validate_messages


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    prompt_token_ids: list[int]
    grammar: GrammarSpec | None
    thinking_budget: ThinkingBudget | None
    create_parser: Callable[[], OutputParser]  # called once for each choice
    images: list[ImageInput]  # each distinct image once
    image_placeholders: list[ImagePlaceholder]


class ChatRenderer:
    """One model's chat template and output formats. It is immutable after construction, and so thread-safe."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, settings: ModelSettings, image_format: ImagePromptFormat | None = None
    ) -> None:
        template = ChatTemplate(tokenizer, settings.chat_template)
        self._image_format = image_format
        self._template = template
        self._default_variables = settings.default_chat_template_kwargs
        template.check_default_variables(self._default_variables)
        call_format = resolve_call_format(settings.tool_call_parser, template)
        self.call_format = call_format or TOOL_CALL_FORMATS["hermes"]
        self.reasoning_format = resolve_reasoning_format(settings.reasoning_parser, template)
        # If the template's call format is unknown, it must not render tools or calls: the model would imitate a
        # syntax that the parser cannot read.
        is_format_known = call_format is not None
        self._template_renders_tools = is_format_known and template.renders_tools
        template_renders_calls = is_format_known and PROBE_TOOL_NAME in template.rendered_probe_call
        self._inlines_calls = self.call_format.needs_inline_history or not template_renders_calls

        format_tags = self.call_format.tags
        stop_tags = self.call_format.stop_tags
        if self.reasoning_format:
            format_tags += self.reasoning_format.tags
            stop_tags += self.reasoning_format.stop_tags
        added_tokens = tokenizer.added_tokens_decoder
        tag_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.content in format_tags}
        # llguidance treats these as special tokens, which a grammar can match only by id.
        self._special_tag_ids = {
            tag: token_id
            for tag, token_id in tag_ids.items()
            if added_tokens[token_id].special or (tag.startswith("<") and tag.endswith(">"))
        }
        # These end a turn, in addition to the EOS tokens.
        self.stop_token_ids = frozenset(tag_ids[tag] for tag in stop_tags if tag in tag_ids)
        # The detokenizer must pass these to the parser, even if they are special tokens.
        self.visible_token_ids = frozenset(tag_ids.values()) - self.stop_token_ids

        escaped_tokens = [
            token.content
            for token in added_tokens.values()
            if token.special or token.content in tag_ids or _is_template_tag(token.content, template)
        ]
        if image_format:  # a tokenizer may not mark these as special
            image_token = added_tokens.get(image_format.image_token_id, image_format.placeholder)
            escaped_tokens += [image_format.placeholder, str(image_token)]
        escaped_tokens.sort(key=len, reverse=True)  # the longest match must win
        self._escaped_token_pattern = re.compile("|".join(map(re.escape, escaped_tokens)) or "(?!)")

    def render_conversation(
        self,
        conversation: Conversation,
        check_size: Callable[[str], None] = discard_text,
        images_by_part: Mapping[ImagePart, ImageInput] = {},
    ) -> RenderedPrompt:
        """`check_size` is called with the prompt text before it is tokenized, and may raise to reject it.

        `images_by_part` must contain all of `conversation.images`.
        """
        try:
            tools = select_callable_tools(conversation)
            text, initial_state, image_parts = self._render_text(conversation)
            check_size(text)
            output_format = build_output_format(
                conversation, tools, initial_state, self.call_format, self.reasoning_format
            )
            grammar = conversation.content_constraint
            if output_format.is_constrained and (output_format.call_format or output_format.reasoning_format):
                grammar = build_output_grammar(output_format, grammar, self._special_tag_ids)
        except RecursionError:
            message = "A schema, a tool call's arguments or `chat_template_kwargs` is nested too deeply."
            raise RequestError(message) from None
        prompt_images = [images_by_part[part] for part in image_parts]
        if prompt_images:
            text = self.expand_image_placeholders(text, prompt_images)
        token_ids = self._template.encode(text, is_escaped=conversation.sanitize_control_tokens)
        return RenderedPrompt(
            token_ids,
            grammar,
            build_thinking_budget(self._template, self.reasoning_format, conversation.thinking_budget, initial_state),
            functools.partial(OutputParser, output_format),
            *self.locate_images(token_ids, prompt_images),
        )

    def expand_image_placeholders(self, text: str, prompt_images: list[ImageInput]) -> str:
        assert self._image_format
        placeholder = self._image_format.placeholder
        *segments, last_segment = split_at_special_token(text, placeholder)
        if len(segments) != len(prompt_images):
            raise RequestError(
                f"The request has {len(prompt_images)} images, but the prompt has {len(segments)} {placeholder} "
                "tokens. The model's chat template must write one for each image.",
                param="messages",
            )
        expansions = map(self._image_format.expand_placeholder, prompt_images)
        return "".join(map(operator.add, segments, expansions)) + last_segment

    def locate_images(
        self, token_ids: list[int], prompt_images: list[ImageInput]
    ) -> tuple[list[ImageInput], list[ImagePlaceholder]]:
        """Return the distinct images, and the position of each of `prompt_images` in `token_ids`."""
        if not prompt_images:
            return [], []
        assert self._image_format
        images = list({image.digest: image for image in prompt_images}.values())
        indices_by_digest = {image.digest: index for index, image in enumerate(images)}
        image_indices = [indices_by_digest[image.digest] for image in prompt_images]
        return images, self._image_format.find_placeholders(token_ids, images, image_indices)

    def encode_messages(self, messages: list[TemplateMessage], variables: dict[str, Any]) -> list[int]:
        """Render and tokenize `messages` unchanged, for a pooling model whose template defines the roles."""
        variables = self._default_variables | variables
        add_generation_prompt = variables.pop("add_generation_prompt", False)
        escaped_messages = escape_special_tokens(messages, self._escaped_token_pattern)
        text = self._template.render(escaped_messages, None, variables, add_generation_prompt=add_generation_prompt)
        return self._template.encode(text, is_escaped=True)

    def _render_text(self, conversation: Conversation) -> tuple[str, InitialState, list[ImagePart]]:
        """Return the prompt text, the parser's state at its end, and the images in the order of their placeholders."""
        validate_messages(conversation)

        def escape(value: Any) -> Any:
            if not conversation.sanitize_control_tokens:
                return value
            return escape_special_tokens(value, self._escaped_token_pattern)

        adapter = MessageAdapter(
            template=self._template,
            call_format=self.call_format,
            reasoning_format=self.reasoning_format,
            inlines_calls=self._inlines_calls,
            escape=escape,
        )
        template_tools = None
        system_additions = []
        if conversation.tools and conversation.tool_choice != "none":
            if self._template_renders_tools:
                template_tools = adapter.convert_tools(conversation.tools)
            else:
                system_additions.append(adapter.build_tools_prompt(conversation.tools))
        system_additions += build_instructions(conversation, escape)
        variables = self._default_variables | build_reasoning_kwargs(conversation, self._template)
        variables |= escape(conversation.chat_template_kwargs)
        add_generation_prompt = conversation.add_generation_prompt and not conversation.continue_final_message
        template_messages, image_parts = adapter.convert_messages(conversation.messages, system_additions)
        text = self._template.render(
            template_messages,
            template_tools,
            variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )
        if conversation.continue_final_message:
            return text, "in_content", image_parts
        if not add_generation_prompt:
            return text, "turn_start", image_parts
        is_reasoning_disabled = variables.get("enable_thinking") is False
        return *resolve_reasoning_state(self._template, self.reasoning_format, text, is_reasoning_disabled), image_parts


def _is_template_tag(token: str, template: ChatTemplate) -> bool:
    """Return whether the added `token` is markup of `template`. Added tokens can also be words or runs of spaces."""
    return len(token) > 2 and token.startswith(("<", "[")) and token in template.source
