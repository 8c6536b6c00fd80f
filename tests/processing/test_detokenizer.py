"""Incremental detokenization, against the tokenizer's `decode`."""

import random

import pytest

from serve_app.processing.detokenizer import Detokenizer
from serve_app.processing.tokenizer import Tokenizer
from tests.tokenizer_files import TOKENIZER_NAMES, get_tokenizer_directory, write_tokenizer

FRAGMENTS = [
    "hi",
    " ",
    "    ",
    "\n",
    "\t",
    "é",
    "龜",
    "🫠",
    "\ufffd",
    "<0x41>",
    "Ġ",
    "'s",
    " .",
    "<b>",
    "<think>",
    "<|1.00|>",
]


def detokenize(tokenizer, token_ids):
    return "".join(map(Detokenizer(tokenizer, (), [], strip_prefix_space=True).decode_token, token_ids))


@pytest.mark.parametrize("name", [*TOKENIZER_NAMES, "t5"])
def test_detokenizer_matches_tokenizer_decode(name):
    tokenizer = Tokenizer(get_tokenizer_directory(name))
    rng = random.Random(0)
    for _ in range(300):
        token_ids = tokenizer.encode("".join(rng.choices(FRAGMENTS, k=8)), add_special_tokens=False)
        assert detokenize(tokenizer, token_ids) == tokenizer.decode(token_ids)
    (first_token_id, *_) = tokenizer.encode("hi", add_special_tokens=False)
    for token_id in tokenizer.hf.added_tokens_decoder:
        assert detokenize(tokenizer, [first_token_id, token_id]) == tokenizer.decode([first_token_id, token_id])


def test_detokenizer_matches_tokenizer_on_invalid_utf8(smollm_directory):
    tokenizer = Tokenizer(smollm_directory)
    token_ids = [*random.Random(0).choices([*range(300), *range(0, 49152, 7)], k=20000), 100]
    assert detokenize(tokenizer, token_ids) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("name", ["smollm2", "gemma3"])
def test_detokenizer_restores_non_ascii_added_tokens(name, tmp_path):
    tokenizer = Tokenizer(write_tokenizer(name, tmp_path, ordinary_tokens=["café", "ö", "日本"]))
    text = "a café in Köln, 日本"
    assert detokenize(tokenizer, tokenizer.encode(text, add_special_tokens=False)) == text
