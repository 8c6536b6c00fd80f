"""Grammars on each type of tokenizer."""

import json
import random

import numpy as np
import pytest

from actors.errors import RequestError
from actors.grammar.vocabulary import Vocabulary
from actors.protocol.request import GrammarSpec
from serve_app.processing.detokenizer import Detokenizer
from serve_app.processing.tokenizer import Tokenizer
from tests.grammar.helpers import GrammarHarness, to_json
from tests.tokenizer_files import TOKENIZER_NAMES, get_tokenizer_directory, write_tokenizer

ADDED_TOKENS = ["<div>", "café", "   x", "日本", "<think>", "</div>", "<br />"]
FRAGMENTS = [
    *ADDED_TOKENS,
    "def f(x):",
    "\n",
    "    ",
    "\t",
    " ",
    "é",
    "🫠",
    "▁",
    "Ġ",
    "</s>",
    "<b>",
    "<0x41>",
    "it's",
    "42",
]


@pytest.fixture(scope="module", params=TOKENIZER_NAMES)
def directory(request, tmp_path_factory):
    return write_tokenizer(request.param, tmp_path_factory.mktemp(request.param), ordinary_tokens=ADDED_TOKENS)


@pytest.fixture(scope="module")
def tokenizer(directory):
    return Tokenizer(directory)


@pytest.fixture(scope="module")
def harness(directory, tokenizer):
    return GrammarHarness(directory, len(tokenizer.hf) + 8)


def test_vocabulary_gives_each_token_the_detokenizers_bytes(harness, tokenizer):
    control_token_ids = set(harness.vocabulary.control_token_ids.values())
    assert tokenizer.special_token_ids <= control_token_ids
    for token in range(len(tokenizer.hf)):
        expected = b"" if token in control_token_ids else tokenizer.get_token_bytes(token)
        if not expected.startswith(b"\xff"):  # llguidance's marker of a special token, and never valid UTF-8
            assert harness.vocabulary.get_token_bytes(token) == expected, token


def test_string_mask_allows_ordinary_added_tokens_and_no_control_token(harness, tokenizer):
    allowed = set(harness.get_allowed_tokens(harness.make_matcher({"type": "string"}, text='"a')))
    token_ids = dict(zip(ADDED_TOKENS, tokenizer.hf.convert_tokens_to_ids(ADDED_TOKENS), strict=True))
    assert [content for content, token in token_ids.items() if token not in allowed] == ["<think>"]
    assert allowed.isdisjoint(tokenizer.special_token_ids)


@pytest.mark.parametrize("grammar_type", ["json", "choice"])
def test_constrained_text_is_detokenized_as_written(harness, tokenizer, grammar_type):
    rng = random.Random(0)
    for _ in range(12):
        text = "".join(rng.choices(FRAGMENTS, k=8))
        expected = to_json(text) if grammar_type == "json" else text
        matcher = harness.make_matcher(
            {"const": text} if grammar_type == "json" else GrammarSpec("choice", json.dumps([text]))
        )
        detokenizer = Detokenizer(tokenizer, tokenizer.special_token_ids, [], strip_prefix_space=False)
        actual = ""
        while not matcher.is_finished:
            token = rng.choice(harness.get_allowed_tokens(matcher))
            matcher.accept_token(token)
            actual += detokenizer.decode_token(token)
        assert actual == expected


def test_random_sampling_detokenizes_to_valid_json(harness, tokenizer):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 4, "maxItems": 4}
    rng = np.random.default_rng(0)
    added_tokens = set(tokenizer.hf.added_tokens_decoder)
    matcher = harness.make_matcher(schema)
    detokenizer = Detokenizer(tokenizer, tokenizer.special_token_ids, [], strip_prefix_space=False)
    text = ""
    while not matcher.is_finished:
        allowed = harness.get_allowed_tokens(matcher)
        preferred = sorted(added_tokens.intersection(allowed)) if rng.random() < 0.5 else []
        token = int(rng.choice(preferred or allowed))
        matcher.accept_token(token)
        text += detokenizer.decode_token(token)
    assert [len(item) <= 12 for item in json.loads(text)] == [True] * 4


def test_lark_grammar_may_name_an_html_token(harness):
    assert harness.accepts(harness.compile(GrammarSpec("grammar", "start: <div> /[a-z]/ </div>")), "<div>a</div>")


def test_vocabulary_masks_gemma3_markup_but_not_its_html_or_indentation():
    directory = get_tokenizer_directory("gemma3")
    vocabulary = Vocabulary(directory)
    assert {"<start_of_turn>", "<unused0>", "<eos>"} <= vocabulary.control_token_ids.keys()
    assert {"<b>", "<table>", "<s>"} <= vocabulary.text_tags
    assert vocabulary.encode(b"    ") == [140]


def test_vocabulary_masks_a_token_that_only_the_config_makes_special(tmp_path):
    write_tokenizer("qwen3", tmp_path, ordinary_tokens=["<s>", "[PAD]"])
    config = {"eos_token": "<|im_end|>", "bos_token": "<s>", "additional_special_tokens": ["[PAD]"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert Tokenizer(tmp_path).special_token_ids <= set(Vocabulary(tmp_path).control_token_ids.values())


def test_vocabulary_splits_tekken_text_as_the_prompt_tokenizer_does():
    directory = get_tokenizer_directory("tekken")
    text = "'The' verbs:\n'delete' and 'select'"
    assert Vocabulary(directory).encode(text.encode()) == Tokenizer(directory).encode(text, add_special_tokens=False)


def test_vocabulary_rejects_a_tokenizer_that_cannot_encode_every_byte():
    with pytest.raises(RequestError, match="does not support structured output"):
        Vocabulary(get_tokenizer_directory("t5"))
