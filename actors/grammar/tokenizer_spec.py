"""Rewrites `tokenizer.json` so that llguidance gives each token the bytes that the detokenizer gives it."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from actors.checkpoint import read_json
from actors.tokenizer_rules import BYTE_LEVEL_CHARACTERS, TEKKEN_PATTERN, is_byte_level, needs_tekken_pattern

# `special` does not separate markup from text: neither Qwen's `<think>` nor Gemma's `<table>` has it.
_HTML_ELEMENTS = (
    "a|abbr|address|article|aside|b|blockquote|body|br|button|caption|cite|code|col|colgroup|dd|del|details|div|dl|dt|em"
    "|figcaption|figure|font|footer|form|h[1-6]|head|header|hr|html|i|iframe|img|input|ins|kbd|label|li|link|main|mark"
    "|meta|nav|ol|option|p|pre|q|s|script|section|select|small|span|strong|style|sub|sup|table|tbody|td|textarea|tfoot"
    "|th|thead|title|tr|u|ul"
)
_HTML_TAG = re.compile(rf"</?(?:{_HTML_ELEMENTS}) ?/?>")
# Unicode noncharacters, which no text contains.
_CONTROL_MARKER = "\U0010fffe"
_SPACE_MARKER = "\U0010ffff"


class TokenizerSpec(NamedTuple):
    json_text: str
    eos_token_id: int | None
    control_token_ids: dict[str, int]
    text_tags: frozenset[str]  # added tokens such as `<b>`, which look like control tokens and are text


def read_tokenizer_spec(directory: Path, vocab_size: int | None) -> TokenizerSpec:
    """Return the rewritten tokenizer, without added tokens from id `vocab_size` on, which have no logit."""
    spec = read_json(directory, "tokenizer.json")
    config = read_json(directory, "tokenizer_config.json")
    added_tokens = [token for token in spec.get("added_tokens", []) if vocab_size is None or token["id"] < vocab_size]
    if needs_tekken_pattern(directory, spec.get("pre_tokenizer"), {token["content"] for token in added_tokens}):
        spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": TEKKEN_PATTERN}
    # Jump-forward text must be encoded byte for byte, so it is not normalized.
    if (spec.get("normalizer") or {}).get("type") in ("NFC", "NFKC"):
        spec["normalizer"] = None
    spec.update(padding=None, truncation=None, added_tokens=[])

    byte_level = is_byte_level(spec.get("decoder"))
    special_contents = _read_special_contents(config)
    vocab = spec["model"]["vocab"]
    control_token_ids: dict[str, int] = {}
    text_tags: set[str] = set()
    for token in sorted(added_tokens, key=lambda token: token["id"]):
        content = token["content"]
        is_tag = content.startswith("<") and content.endswith(">")
        name = content
        if byte_level and content not in vocab:
            name = "".join(BYTE_LEVEL_CHARACTERS[byte] for byte in content.encode())
        if token["special"] or content in special_contents or (is_tag and not _HTML_TAG.fullmatch(content)):
            control_token_ids[content] = token["id"]
            _add_control_token(spec, token)
        elif name != content and set(content) - set(BYTE_LEVEL_CHARACTERS.values()) and not is_tag:
            # llguidance reads a name that is outside the byte-level alphabet as UTF-8, which is correct here.
            _add_text_token(spec, token)
        elif name != content and name in vocab:
            _add_control_token(spec, token)  # masked; another token has the same bytes
        elif is_tag or name != content:
            # As an added token, llguidance would treat a tag as special and read `é` as the single byte 0xE9.
            _set_token_name(vocab, token, name)
        else:
            _add_text_token(spec, token)
        if is_tag and content not in control_token_ids:
            text_tags.add(content)

    json_text = json.dumps(spec, ensure_ascii=False)
    if not byte_level:
        # Otherwise a literal `▁` in jump-forward text is encoded as a space, and not as byte fallback tokens.
        json_text = json_text.replace("▁", _SPACE_MARKER)
    eos_token_id = control_token_ids.get(_get_content(config.get("eos_token")))
    return TokenizerSpec(json_text, eos_token_id, control_token_ids, frozenset(text_tags))


def _read_special_contents(config: dict[str, Any]) -> set[str]:
    """Return the tokens that transformers makes special on loading, regardless of their flag in `tokenizer.json`."""
    entries = [value for key, value in config.items() if key.endswith("_token")]
    entries += [entry for entry in config.get("added_tokens_decoder", {}).values() if entry.get("special")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra_tokens = config.get(key) or []
        entries += extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens
    return {_get_content(entry) for entry in entries}


def _get_content(entry: Any) -> str:
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) else ""


def _add_control_token(spec: dict[str, Any], token: dict[str, Any]) -> None:
    # Under its original name, the tokenizer would emit it for jump-forward text that only quotes it.
    name = f"<{_CONTROL_MARKER}{token['id']}>"
    _set_token_name(spec["model"]["vocab"], token, name)
    spec["added_tokens"].append(token | {"content": name, "special": True})


def _add_text_token(spec: dict[str, Any], token: dict[str, Any]) -> None:
    _set_token_name(spec["model"]["vocab"], token, token["content"])
    # `lstrip` and `rstrip` would drop the adjacent whitespace from jump-forward text.
    spec["added_tokens"].append(token | {"lstrip": False, "rstrip": False})


def _set_token_name(vocab: dict[str, int] | list[list[Any]], token: dict[str, Any], name: str) -> None:
    """Every added token gets a vocabulary entry: `tokenizers` renumbers those without one, ignoring their `id`."""
    if isinstance(vocab, dict):
        vocab.pop(token["content"], None)
        vocab[name] = token["id"]
    elif token["id"] < len(vocab):
        _, score = vocab[token["id"]]
        vocab[token["id"]] = [name, score]
    else:
        vocab.append([name, 0.0])
