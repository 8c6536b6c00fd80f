"""Converts a text, or a pair of texts, to the token ids that sentence-transformers would give the model."""

from dataclasses import dataclass
from typing import NamedTuple

from actors.errors import ModelLoadError, RequestError, make_context_length_error
from actors.pooling_config import PoolingConfig
from serve_app.chat.renderer import ChatRenderer
from serve_app.processing.tokenizer import Tokenizer

_INITIAL_CHARS_PER_TOKEN = 5
# Cutting a text changes its last tokens: up to 100 of them with WordPiece, which maps a longer word to one token.
_CUT_MARGIN_TOKENS = 104


@dataclass(frozen=True, slots=True)
class LengthLimit:
    max_tokens: int  # including special tokens
    truncation_side: str | None  # None rejects a longer input


class EncodedInput(NamedTuple):
    token_ids: list[int]
    token_type_start: int = 0  # the first position with token type 1; 0 if there is none


class _SpecialTokenLayout(NamedTuple):
    """The special tokens before each text and, finally, after the last one."""

    separators: list[list[int]]
    second_type_offset: int | None = None  # the index in `separators[1]` at which token type 1 starts


class InputEncoder:
    """Tokenizes each text on its own, so that a query is tokenized once for all of its documents."""

    def __init__(self, config: PoolingConfig, tokenizer: Tokenizer, renderer: ChatRenderer) -> None:
        self.config = config
        self._tokenizer = tokenizer
        self._renderer = renderer
        self.single_layout = _probe_layout(tokenizer, "a")
        self._pair_layout = _probe_layout(tokenizer, "a", "b")

    def tokenize_texts(self, texts: list[str], limit: LengthLimit) -> list[list[int]]:
        """Return token ids without special tokens. Of a long text, only a part that exceeds `limit` is tokenized."""
        if self.config.do_lower_case:
            texts = [text.lower() for text in texts]
        num_needed_tokens = limit.max_tokens + _CUT_MARGIN_TOKENS
        num_chars = _INITIAL_CHARS_PER_TOKEN * num_needed_tokens
        results: list[list[int]] = [[] for _ in texts]
        pending_indices = list(range(len(texts)))
        while pending_indices:
            span = slice(-num_chars, None) if limit.truncation_side == "left" else slice(num_chars)
            parts = self._tokenizer.encode_batch([texts[index][span] for index in pending_indices])
            for index, token_ids in zip(pending_indices, parts, strict=True):
                results[index] = token_ids
            pending_indices = [
                index
                for index in pending_indices
                if len(texts[index]) > num_chars and len(results[index]) < num_needed_tokens
            ]
            num_chars *= 2
        return results

    def count_prompt_tokens(self, prompt: str) -> int:
        """Return the number of leading tokens that `prompt` accounts for, with the special tokens before it."""
        text = prompt.lower() if self.config.do_lower_case else prompt
        return len(self.single_layout.separators[0]) + len(self._tokenizer.encode(text, add_special_tokens=False))

    def join_segments(self, segments: list[list[int]], limit: LengthLimit, add_special_tokens: bool) -> EncodedInput:
        """Truncate one or two tokenized texts to fit `limit`, and put the special tokens around them."""
        layout = self.single_layout if len(segments) == 1 else self._pair_layout
        separators = layout.separators if add_special_tokens else [[]] * len(layout.separators)
        segments = _truncate_segments(segments, sum(map(len, separators)), limit)
        token_ids = separators[0] + segments[0] + separators[1]
        if len(segments) == 1:
            return EncodedInput(token_ids)
        token_type_start = 0
        if layout.second_type_offset is not None:
            token_type_start = (
                len(separators[0]) + len(segments[0]) + min(layout.second_type_offset, len(separators[1]))
            )
        return EncodedInput(token_ids + segments[1] + separators[2], token_type_start)

    def render_messages(
        self, prompt: str, texts: list[str], segments: list[list[int]], limit: LengthLimit
    ) -> list[int]:
        """Render one or two `texts`, whose token ids are `segments`, with the chat template.

        Truncation shortens the texts, so that the template's closing tokens remain.
        """
        roles = ("user",) if len(texts) == 1 else ("query", "document")
        num_template_tokens = 0
        while True:
            kept_segments = _truncate_segments(segments, num_template_tokens, limit)
            messages = [{"role": "system", "content": prompt}] if prompt else []
            for role, text, segment, kept in zip(roles, texts, segments, kept_segments, strict=True):
                content = text if len(kept) == len(segment) else self._tokenizer.decode(kept)
                messages.append({"role": role, "content": content})
            token_ids = self._renderer.encode_messages(messages, self.config.chat_template_kwargs or {})
            if len(token_ids) <= limit.max_tokens:
                return token_ids
            num_template_tokens = max(num_template_tokens + 1, len(token_ids) - sum(map(len, kept_segments)))

    def check_template(self) -> None:
        """A template that ignores the roles of a pair would give every document the same score."""
        if self.config.chat_template_kwargs is None or not self.config.labels:
            return
        limit = LengthLimit(max_tokens=2**31, truncation_side=None)
        try:
            results = [self.render_messages("", ["a", text], [[], []], limit) for text in ("b", "c")]
        except RequestError as error:
            raise ModelLoadError(f"The chat template cannot render a query and a document: {error}") from None
        if results[0] == results[1]:
            raise ModelLoadError("The chat template does not render the message whose role is `document`")


def _truncate_segments(segments: list[list[int]], num_special_tokens: int, limit: LengthLimit) -> list[list[int]]:
    """Remove tokens from the longest segment first, as the tokenizers library does."""
    lengths = [len(segment) for segment in segments]
    budget = limit.max_tokens - num_special_tokens
    if sum(lengths) <= budget:
        return segments
    if limit.truncation_side is None:
        requested_length = (
            f"at least {sum(lengths) + num_special_tokens} tokens in one input. "
            "Shorten it, or set `truncate_prompt_tokens` to -1"
        )
        raise make_context_length_error(limit.max_tokens, requested_length)
    if budget < len(segments):
        message = f"Truncating to {limit.max_tokens} tokens leaves no text beside {num_special_tokens} special tokens."
        raise RequestError(message, param="truncate_prompt_tokens")
    if len(segments) == 1:
        lengths = [budget]
    else:
        shorter_length = min(*lengths, budget // 2)
        longer_length = budget - shorter_length
        lengths = [longer_length, shorter_length] if lengths[0] > lengths[1] else [shorter_length, longer_length]
    if limit.truncation_side == "left":
        return [segment[len(segment) - length :] for segment, length in zip(segments, lengths, strict=True)]
    return [segment[:length] for segment, length in zip(segments, lengths, strict=True)]


def _probe_layout(tokenizer: Tokenizer, *texts: str) -> _SpecialTokenLayout:
    encoding = tokenizer.hf.backend_tokenizer.encode(*texts)
    separators: list[list[int]] = [[] for _ in range(len(texts) + 1)]
    middle_type_ids = []
    second_type_id = 0
    separator_index = 0
    for token_id, type_id, text_index in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
        if text_index is None:
            separators[separator_index].append(token_id)
            if separator_index == 1:
                middle_type_ids.append(type_id)
        else:
            separator_index = text_index + 1
            second_type_id = type_id
    return _SpecialTokenLayout(separators, middle_type_ids.count(0) if second_type_id else None)
