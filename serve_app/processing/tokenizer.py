"""A checkpoint's tokenizer, with a table of each token's bytes."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from actors.tokenizer_rules import BYTE_LEVEL_CHARACTERS, TEKKEN_PATTERN, is_byte_level, needs_tekken_pattern

_BYTE_FALLBACK_PATTERN = re.compile("<0x([0-9A-Fa-f]{2})>")
_BYTES_BY_CHARACTER = {character: byte for byte, character in BYTE_LEVEL_CHARACTERS.items()}
_CHUNK_CHARS = 16384
_MAX_UNCHECKED_CHARS_PER_TOKEN = 8


class Tokenizer:
    def __init__(self, directory: Path) -> None:
        # `needs_tekken_pattern` decides instead of transformers, so that the grammars get the same pattern.
        self.hf = PreTrainedTokenizerFast.from_pretrained(directory, fix_mistral_regex=False)
        self._backend = self.hf.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added_tokens = self._backend.get_added_tokens_decoder()
        self.special_token_ids = frozenset(token_id for token_id, token in added_tokens.items() if token.special)
        added_contents = {token.content for token in added_tokens.values()}
        if needs_tekken_pattern(directory, _serialize_component(self._backend.pre_tokenizer), added_contents):
            self._backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated")
        self._token_bytes = self._build_token_bytes_table(added_tokens)
        # SentencePiece prepends a space to a text when encoding, and strips it when decoding.
        probe_token_ids = self.encode("a", add_special_tokens=False)
        self.adds_prefix_space = b"".join(map(self.get_token_bytes, probe_token_ids)) == b" a"

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return empty bytes for an id in the padding by which a model's vocabulary exceeds the tokenizer's."""
        return self._token_bytes[token_id] if token_id < len(self._token_bytes) else b""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each text, without special tokens."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def exceeds_token_limit(self, text: str, token_limit: int) -> bool:
        """Return True if a long `text` has over `2 * token_limit` tokens, and tokenize no more than that many.

        This is a prefilter: False does not mean that `text` fits. The factor covers errors at chunk boundaries.
        """
        if len(text) <= max(_MAX_UNCHECKED_CHARS_PER_TOKEN * token_limit, _CHUNK_CHARS):
            return False
        num_tokens = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            num_tokens += len(self.encode(text[start : start + _CHUNK_CHARS], add_special_tokens=False))
            if num_tokens > 2 * token_limit:
                return True
        return False

    def _build_token_bytes_table(self, added_tokens: dict[int, AddedToken]) -> list[bytes]:
        verbatim_token_ids = set(self.special_token_ids)
        if is_byte_level(_serialize_component(self._backend.decoder)):
            # An added token outside the BPE vocabulary is literal text, in which the decoder would read `é` as a byte.
            model = self._backend.model
            verbatim_token_ids.update(token_id for token_id in added_tokens if model.id_to_token(token_id) is None)
        table = []
        for token_id in range(max(self._backend.get_vocab().values()) + 1):
            if token_id in verbatim_token_ids:
                table.append(added_tokens[token_id].content.encode())
            elif token_id in added_tokens:
                # `id_to_token` would return the normalized content, which may begin with an extra space.
                table.append(self._decode_token_bytes(added_tokens[token_id].content))
            else:
                table.append(self._decode_token_bytes(self._backend.id_to_token(token_id)))
        return table

    def _decode_token_bytes(self, token: str | None) -> bytes:
        if token is None or self._backend.decoder is None:
            return (token or "").encode()
        # Decoders treat the first token of a text differently, so `token` is decoded in second position.
        text = self._backend.decoder.decode(["a", token])[1:]
        if "\ufffd" not in text or "\ufffd" in token:
            return text.encode()
        if byte_fallback := _BYTE_FALLBACK_PATTERN.fullmatch(token):
            return bytes.fromhex(byte_fallback[1])
        return bytes(_BYTES_BY_CHARACTER[character] for character in token)


def _serialize_component(component: Any) -> dict[str, Any] | None:
    """Return a pre-tokenizer or a decoder as it appears in `tokenizer.json`."""
    return None if component is None else json.loads(component.__getstate__())
