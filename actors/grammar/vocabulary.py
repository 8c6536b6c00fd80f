"""A checkpoint's tokenizer, in the form that llguidance needs."""

import functools
from pathlib import Path

from llguidance import LLTokenizer

from actors.errors import RequestError
from actors.grammar.tokenizer_spec import read_tokenizer_spec

# llguidance parses a grammar recursively, with about 6 KiB of stack per object property, and an overflow is fatal.
STACK_BYTES = 64 * 2**20


class Vocabulary:
    """Control tokens (special tokens, and added tokens such as `<think>`) match no text: a grammar must name them."""

    def __init__(self, tokenizer_directory: Path, vocab_size: int | None = None) -> None:
        spec = read_tokenizer_spec(tokenizer_directory, vocab_size)
        self.control_token_ids = spec.control_token_ids
        self.text_tags = spec.text_tags
        try:
            self.tokenizer = LLTokenizer(spec.json_text, n_vocab=vocab_size, eos_token=spec.eos_token_id)
        except ValueError as error:
            raise RequestError(f"This model's tokenizer does not support structured output: {error}") from None
        self.eos_token_id = self.tokenizer.eos_token
        self.get_token_bytes = functools.cache(self._decode_token)
        self.encode = functools.lru_cache(maxsize=4096)(self.tokenizer.tokenize_bytes)

    @functools.cached_property
    def quote_token_mask(self) -> int:
        """A bitmask of the tokens that contain a double quote."""
        return sum(
            1 << token_id
            for token_bytes, token_ids in self.token_ids_by_bytes.items()
            if b'"' in token_bytes
            for token_id in token_ids
        )

    @functools.cached_property
    def token_ids_by_bytes(self) -> dict[bytes, list[int]]:
        """The text tokens. With byte fallback, two tokens can have the same bytes."""
        token_ids: dict[bytes, list[int]] = {}
        for token_id in range(self.tokenizer.vocab_size):
            token_bytes = self._decode_token(token_id)
            if token_bytes and token_id != self.eos_token_id:
                token_ids.setdefault(token_bytes, []).append(token_id)
        return token_ids

    @functools.cached_property
    def sorted_token_bytes(self) -> list[bytes]:
        return sorted(self.token_ids_by_bytes)

    def _decode_token(self, token_id: int) -> bytes:
        """Return no bytes for a control token, and for an empty token, which llguidance decodes as a placeholder."""
        token_bytes = self.tokenizer.decode_bytes([token_id])
        if self.tokenizer.is_special_token(token_id) or token_bytes == b"<[%d]>" % token_id:
            return b""
        return token_bytes
