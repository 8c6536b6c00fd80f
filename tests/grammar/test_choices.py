"""The precompiled token index of a standalone `choice` constraint."""

import json
import random

import msgspec
import numpy as np
import pytest

from actors.errors import RequestError
from actors.grammar import choice_index
from actors.grammar.choice_matcher import ChoiceMatcher
from actors.protocol.request import CompiledGrammar, GrammarSpec
from tests.grammar.helpers import GrammarHarness
from tests.tokenizer_files import get_tokenizer_directory, write_tokenizer

SENTIMENTS = ["positive", "negative", "neutral", "The sentiment is mixed, and depends on the reader."]
FRAGMENTS = [
    "a",
    "ab",
    "the",
    " ",
    "  ",
    "\n",
    "\0",
    "é",
    "🫠",
    "|",
    "(",
    "\\",
    "$",
    ".*",
    "/",
    '"',
    "<eos>",
    "<think>",
]


def make_spec(choices):
    return GrammarSpec("choice", json.dumps(choices))


def resume_matcher(harness, grammar, tokens, stop_tokens=()):
    """Build a matcher as the engine does for a sequence that resumes after `tokens`."""
    matcher = harness.backend.create_matcher(grammar, list(stop_tokens))
    for token in tokens:
        matcher.accept_token(token)
    return matcher


def list_outputs(harness, grammar):
    """Return every text that the masks allow. Fail at a state that allows no token."""
    outputs = set()
    visited = {b""}
    paths = [[]]
    for tokens in paths:
        matcher = resume_matcher(harness, grammar, tokens)
        allowed = harness.get_allowed_tokens(matcher)
        assert allowed
        assert (harness.eos_token_id in allowed) == matcher.is_accepting
        if matcher.is_accepting:
            outputs.add(harness.decode(tokens).decode())
        for token in set(allowed) - {harness.eos_token_id}:
            text = harness.decode([*tokens, token])
            if text not in visited:
                visited.add(text)
                paths.append([*tokens, token])
    return outputs


@pytest.fixture(scope="module")
def gemma_harness():
    return GrammarHarness(get_tokenizer_directory("gemma3"), 6600)


@pytest.mark.parametrize("fixture_name", ["tiny_harness", "smollm_harness", "gemma_harness"])
def test_choice_index_allows_exactly_the_choices(request, fixture_name):
    harness = request.getfixturevalue(fixture_name)
    rng = random.Random(0)
    choice_lists = [[""], ["", "a"], ["a", "abc"], ["abc", "a", "a"], ["1", "10", "100", "1000"]]
    for _ in range(40):
        choice_lists.append(["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 4))) for _ in range(rng.randint(1, 6))])
    for choices in choice_lists:
        grammar = harness.compile(make_spec(choices))
        assert isinstance(resume_matcher(harness, grammar, []).automaton, ChoiceMatcher) == any(choices), choices
        assert list_outputs(harness, grammar) == set(choices)


def test_choice_index_is_small_and_deterministic(smollm_harness):
    grammar = smollm_harness.compile(make_spec(SENTIMENTS))
    assert 0 < len(grammar.choice_index) < 4096
    assert grammar.choice_index == smollm_harness.compile(make_spec(SENTIMENTS[::-1])).choice_index
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(grammar), type=CompiledGrammar) == grammar


def test_choice_index_is_not_built_for_a_regex_or_a_choice_inside_a_grammar(tiny_harness):
    nested = GrammarSpec(
        "grammar", "start: <think> @answer", content_constraint=make_spec(["a"]), is_server_generated=True
    )
    for spec in (nested, GrammarSpec("regex", "a|b")):
        assert not tiny_harness.compile(spec).choice_index


def test_choice_matcher_first_mask_equals_llguidances(smollm_harness):
    indexed = smollm_harness.make_matcher(make_spec(SENTIMENTS))
    assert smollm_harness.get_allowed_tokens(indexed) == smollm_harness.get_allowed_tokens(
        smollm_harness.make_matcher(GrammarSpec("regex", "|".join(SENTIMENTS)))
    )


def test_choice_matcher_jumps_forward_with_the_canonical_tokens(smollm_harness):
    grammar = smollm_harness.compile(make_spec(SENTIMENTS))
    first_token, *other_tokens = smollm_harness.encode(SENTIMENTS[-1])
    matcher = resume_matcher(smollm_harness, grammar, [first_token])
    assert matcher.get_jump_forward_tokens() == other_tokens
    for token in other_tokens:
        assert smollm_harness.get_allowed_tokens(matcher) == [token]
        matcher.accept_token(token)
    assert matcher.is_finished


def test_choice_matcher_jumps_over_a_common_prefix_and_stops_at_a_complete_choice(smollm_harness):
    assert smollm_harness.make_matcher(
        make_spec(["The answer is yes", "The answer is no"])
    ).get_jump_forward_tokens() == smollm_harness.encode("The answer is")
    assert smollm_harness.make_matcher(
        make_spec(["New York", "New York City"])
    ).get_jump_forward_tokens() == smollm_harness.encode("New York")


def test_choice_matcher_draft_rows_equal_the_masks_of_resumed_sequences(smollm_harness):
    grammar = smollm_harness.compile(make_spec(SENTIMENTS))
    tokens = smollm_harness.encode(SENTIMENTS[-1])
    expected = [
        smollm_harness.compute_masks([(resume_matcher(smollm_harness, grammar, tokens[:count]), [])])[0]
        for count in range(len(tokens))
    ]
    matcher = resume_matcher(smollm_harness, grammar, [])
    schema_matcher = smollm_harness.make_matcher({"type": "integer"})
    masks = smollm_harness.compute_masks(
        [(schema_matcher, []), (matcher, tokens[:-1]), (matcher, [tokens[0], tokens[0], smollm_harness.eos_token_id])]
    )
    assert (masks[0] == smollm_harness.compute_masks([(schema_matcher, [])])[0]).all()
    assert (masks[1 : 1 + len(tokens)] == expected).all()
    assert (masks[-4:-2] == expected[:2]).all()
    assert matcher.count_valid_tokens([*tokens[:3], tokens[0]]) == 3
    assert smollm_harness.get_allowed_tokens(matcher) == np.flatnonzero(expected[0]).tolist()


def test_choice_matcher_allows_stop_tokens_only_after_a_complete_choice(tiny_harness):
    stop_tokens = [
        tiny_harness.eos_token_id,
        tiny_harness.vocabulary.control_token_ids["<end>"],
        *tiny_harness.encode("x"),
    ]
    grammar = tiny_harness.compile(make_spec(["q", "qz", "x"]))
    assert tiny_harness.get_allowed_tokens(
        resume_matcher(tiny_harness, grammar, [], stop_tokens)
    ) == tiny_harness.encode("q")
    for stop_token in stop_tokens:
        matcher = resume_matcher(tiny_harness, grammar, tiny_harness.encode("q"), stop_tokens)
        assert set(tiny_harness.get_allowed_tokens(matcher)) == {*stop_tokens, *tiny_harness.encode("z")}
        matcher.accept_token(stop_token)
        assert matcher.is_finished


def test_choice_matcher_treats_a_required_stop_token_as_text(tiny_harness):
    matcher = tiny_harness.make_matcher(make_spec(["xyz"]), tiny_harness.encode("x") + tiny_harness.encode("z"))
    assert matcher.get_jump_forward_tokens() == []
    assert tiny_harness.generate(matcher, lambda: np.zeros(tiny_harness.vocab_size), 10) == "xyz"


def test_choice_matcher_rejects_a_resumed_token_that_is_in_no_choice(tiny_harness):
    with pytest.raises(RequestError, match="does not continue any of the choices"):
        tiny_harness.make_matcher(make_spec(["x"]), text="y")


@pytest.mark.parametrize(
    ("choices", "is_indexed"),
    [
        ([f"label {index}" for index in range(800)], True),
        (["word " * 1600], True),
        ([f"label {index}" for index in range(5000)], False),
        (["word " * 3000], False),
    ],
)
def test_choice_index_leaves_a_list_past_its_limit_to_llguidance(smollm_harness, choices, is_indexed):
    grammar = smollm_harness.compile(make_spec(choices))
    assert bool(grammar.choice_index) == is_indexed
    matcher = resume_matcher(smollm_harness, grammar, smollm_harness.encode(choices[-1]))
    assert matcher.is_accepting


def test_choice_index_is_not_built_past_the_transition_limit(smollm_harness, monkeypatch):
    monkeypatch.setattr(choice_index, "MAX_TRANSITIONS", 10)
    grammar = smollm_harness.compile(make_spec(SENTIMENTS))
    assert not grammar.choice_index
    assert list_outputs(smollm_harness, grammar) == set(SENTIMENTS)


def test_choice_matcher_is_not_used_if_the_model_lacks_an_indexed_token(tmp_path):
    write_tokenizer("qwen3", tmp_path, ordinary_tokens=["zzzz"])
    (added_token,) = GrammarHarness(tmp_path, 7000).encode("zzzz")
    harness = GrammarHarness(tmp_path, added_token)
    grammar = harness.compile(make_spec(["zzzz"]))
    assert grammar.choice_index
    assert list_outputs(harness, grammar) == {"zzzz"}
