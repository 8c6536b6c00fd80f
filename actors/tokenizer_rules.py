"""Corrections to `tokenizer.json` on which the ingress and the grammars must agree."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from actors.checkpoint import read_json

# The pattern in Mistral's own `tekken.json`, which transformers applies under `fix_mistral_regex`.
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MISTRAL_MODEL_TYPES = frozenset({"mistral", "mistral3", "ministral", "pixtral", "voxtral"})


def needs_tekken_pattern(directory: Path, pre_tokenizer: dict[str, Any] | None, added_tokens: Container[str]) -> bool:
    """Whether this is Mistral's byte-level tokenizer, which several checkpoints publish with tiktoken's pattern.

    transformers decides by `config.json` alone, so its flag would also rewrite another family's tokenizer in a
    checkpoint that has Mistral's architecture or no `model_type`.
    """
    step_types = [step["type"] for step in (pre_tokenizer or {}).get("pretokenizers", [])]
    if step_types != ["Split", "ByteLevel"] or "</s>" not in added_tokens:
        return False
    model_type = read_json(directory, "config.json").get("model_type")
    if model_type is None:
        return "[INST]" in added_tokens
    return model_type in _MISTRAL_MODEL_TYPES


def is_byte_level(decoder: dict[str, Any] | None) -> bool:
    """Whether `decoder` maps each character of a token to one byte, as GPT-2's does."""
    if decoder is None:
        return False
    return any(step["type"] == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def _map_bytes_to_characters() -> dict[int, str]:
    printable_bytes = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    other_bytes = [byte for byte in range(0x100) if byte not in printable_bytes]
    characters = {byte: chr(byte) for byte in printable_bytes}
    return characters | {byte: chr(0x100 + index) for index, byte in enumerate(other_bytes)}


# GPT-2's alphabet. transformers has the same table, but takes seconds to import.
BYTE_LEVEL_CHARACTERS = _map_bytes_to_characters()
