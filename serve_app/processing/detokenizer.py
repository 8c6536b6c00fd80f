"""Incremental detokenization, which buffers the bytes of an incomplete UTF-8 character."""

from codecs import utf_8_decode
from collections.abc import Container, Sequence

from serve_app.processing.tokenizer import Tokenizer

_MAX_INCOMPLETE_CHARACTER_BYTES = 3


class Detokenizer:
    """Decodes each token's bytes. Unlike `DecodeStream`, it takes constant time per token on invalid UTF-8."""

    __slots__ = ("_get_token_bytes", "_pending_bytes", "_skipped_token_ids", "_strip_prefix_space", "last_token_bytes")

    def __init__(
        self,
        tokenizer: Tokenizer,
        skipped_token_ids: Container[int],
        prompt_token_ids: Sequence[int],
        strip_prefix_space: bool,
    ) -> None:
        """`strip_prefix_space` drops the space that a SentencePiece tokenizer prepends to a text."""
        self._get_token_bytes = tokenizer.get_token_bytes
        self._skipped_token_ids = skipped_token_ids
        self._strip_prefix_space = strip_prefix_space and tokenizer.adds_prefix_space
        self.last_token_bytes = b""  # what the last token added to the text
        # A prompt of token ids can end inside a character, which the output then completes.
        prompt_suffix = b"".join(map(tokenizer.get_token_bytes, prompt_token_ids[-_MAX_INCOMPLETE_CHARACTER_BYTES:]))
        _, num_decoded_bytes = utf_8_decode(prompt_suffix, "replace", False)
        self._pending_bytes = prompt_suffix[num_decoded_bytes:]

    def decode_token(self, token_id: int) -> str:
        """Return the characters that `token_id` completes. A character left incomplete at the end is dropped."""
        token_bytes = b"" if token_id in self._skipped_token_ids else self._get_token_bytes(token_id)
        if self._strip_prefix_space and token_bytes:
            token_bytes = token_bytes.removeprefix(b" ")
            self._strip_prefix_space = False
        self.last_token_bytes = token_bytes
        data = self._pending_bytes + token_bytes
        text, num_decoded_bytes = utf_8_decode(data, "replace", False)
        self._pending_bytes = data[num_decoded_bytes:]
        return text
