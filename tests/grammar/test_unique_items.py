"""`uniqueItems` on values that are not constants."""

import json
import shutil

import jsonschema
import numpy as np
import pytest

from actors.errors import RequestError
from actors.grammar.unique_items import _Position
from actors.grammar.unique_items_scanner import ScanState, scan_bytes
from actors.protocol.request import GrammarSpec
from tests.grammar.helpers import INTEGER, STRING, GrammarHarness, make_object_schema

NUMBER = {"type": "number"}
BOOLEAN = {"type": "boolean"}


def make_set_schema(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


@pytest.fixture(scope="module")
def merged_harness(tmp_path_factory, tiny_tokenizer_directory):
    """Adds tokens of the types that large vocabularies have: runs of digits, and punctuation around quotes."""
    directory = tmp_path_factory.mktemp("tokenizer")
    shutil.copytree(tiny_tokenizer_directory, directory, dirs_exist_ok=True)
    document = json.loads((directory / "tokenizer.json").read_text())
    texts = ["00", "000", "05", "050", "12", "120", "25", "250", "50", "500", "re", "red", "ed", "a.", '\\"', '"."']
    texts += [head + tail for head in ("", ".", ")", "d", "\\n") for tail in ('",', '"]', '"],', '"},', '",Ġ', '",Ġ".')]
    texts += [
        space + text for space in ("", "Ġ") for text in ('"', '".', '"a', '"a.', '"r\\"', '"\\', '["', '[".', "1", "12")
    ]
    vocab = document["model"]["vocab"]
    document["added_tokens"] = [token for token in document["added_tokens"] if token["content"] in vocab]
    for text in texts:
        vocab.setdefault(text, len(vocab))
    (directory / "tokenizer.json").write_text(json.dumps(document))
    return GrammarHarness(directory, len(vocab))


def passes_masks(harness, grammar, text):
    """Return whether the masks allow all of `text`. They force one tokenization of the text that is not a choice."""
    matcher = harness.backend.create_matcher(grammar, [])
    remaining_bytes = text.encode()
    while remaining_bytes:
        mask = harness.compute_masks([(matcher, [])])[0]
        prefixes = (remaining_bytes[:length] for length in range(len(remaining_bytes), 0, -1))
        token_ids = (token for prefix in prefixes for token in harness.vocabulary.token_ids_by_bytes.get(prefix, ()))
        token_id = next((token for token in token_ids if mask[token]), None)
        if token_id is None:
            return False
        matcher.accept_token(token_id)
        remaining_bytes = remaining_bytes.removeprefix(harness.vocabulary.get_token_bytes(token_id))
    return matcher.is_accepting


@pytest.mark.parametrize(
    ("schema", "valid_text", "invalid_text"),
    [
        (make_set_schema(STRING), '["red", "re", "reddish", "", "[", "a, b"]', '["red", "blue", "red"]'),
        (make_set_schema(STRING), r'["é", "\u00e8", "\"", "\\"]', r'["é/🫠", "\u00E9\/\ud83e\udee0"]'),
        (make_set_schema(INTEGER), "[1, 12, 120, -1, 0]", "[12, 1, 12]"),
        (make_set_schema(NUMBER), "[1.0, 1.01, 1.50, 1e1]", "[1.5, 15e-1]"),
        (make_set_schema(NUMBER), "[0, -0.5]", "[0, -0.0]"),
        (make_set_schema({}), '[1, true, "1", [1], {"a": 1}, null]', '[{"a": 1, "b": 2}, {"b": 2.0, "a": 1}]'),
        (make_set_schema({"type": "array", "items": INTEGER}), "[[1, 1], [1], []]", "[[1, 1], [1, 1]]"),
        (make_set_schema(make_set_schema(INTEGER)), "[[1, 2], [2, 1]]", "[[1], [2, 2]]"),
        (
            make_object_schema(note={"const": "[!NOTE] 1, 1, 1-1]"}, set=make_set_schema(INTEGER)),
            '{"note": "[!NOTE] 1, 1, 1-1]", "set": [1, 2]}',
            '{"note": "[!NOTE] 1, 1, 1-1]", "set": [1, 1]}',
        ),
        (make_set_schema(INTEGER, prefixItems=[{"const": 1}]), "[1, 2]", "[1, 1]"),
        (
            make_object_schema(note=STRING, list={"type": "array"}, set=make_set_schema(INTEGER)),
            '{"note": "[1, 1]", "list": [1, 1], "set": [1, 2]}',
            '{"note": "", "list": [], "set": [1, 1]}',
        ),
    ],
)
def test_masks_reject_only_duplicates(smollm_harness, schema, valid_text, invalid_text):
    grammar = smollm_harness.compile(schema)
    assert passes_masks(smollm_harness, grammar, valid_text)
    assert not passes_masks(smollm_harness, grammar, invalid_text)


def test_embedded_schema_leaves_free_text_and_other_schemas_alone(smollm_harness):
    schemas = (("set", json.dumps(make_set_schema(INTEGER))), ("list", json.dumps({"type": "array", "items": INTEGER})))
    lark = 'start: text @list @set\ntext[lazy]: /(?s:.*)/ "END"'
    grammar = smollm_harness.compile(GrammarSpec("grammar", lark, schemas, is_server_generated=True))
    assert passes_masks(smollm_harness, grammar, 'An odd " and [1, 1] END[1, 1][1, 2]')
    assert not passes_masks(smollm_harness, grammar, 'An odd " END[1, 1][1, 1]')


@pytest.mark.parametrize(
    ("items", "num_items"),
    [
        ({"type": "integer", "minimum": 9, "maximum": 12}, 4),
        ({"type": "string", "pattern": "^[ab]{2}$"}, 4),
        (make_object_schema(name=BOOLEAN, b={"enum": ["a", "ab"]}), 4),
        (make_set_schema({"type": "integer", "minimum": 0, "maximum": 1}), 5),
        ({"type": "string", "maxLength": 1}, 6),
    ],
)
@pytest.mark.parametrize("harness_name", ["tiny_harness", "smollm_harness"])
def test_repetitive_model_reaches_no_dead_end(request, harness_name, items, num_items):
    """The logits are constant, so the model always prefers the value that it has already generated."""
    harness = request.getfixturevalue(harness_name)
    schema = make_set_schema(items, minItems=num_items, maxItems=6)
    grammar = harness.compile(schema)
    for seed in range(3):
        logits = np.random.default_rng(seed).random(harness.vocab_size)
        text = harness.generate(harness.backend.create_matcher(grammar, []), logits.copy, 300)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("items", "text"),
    [
        (STRING, r'["re", "red", "z", "r\"\n", "red.", "re'),
        ({"type": "string", "pattern": "^[.)a]{1,2}$"}, '[".", ")", "a.", "a)", "aa'),
        ({"type": "string", "pattern": "^a?[.)]$"}, '[".", ")", "a.'),
        ({"type": "integer", "minimum": -1, "maximum": 120}, "[0, 12, 120, 1, -1, 1"),
        (NUMBER, "[0, 1.5, -0.5, 1.25, -0.05, 1.2500"),
        (make_object_schema(a=INTEGER, b=STRING), '[{"a": 12, "b": "."}, {"a": 12, "b": "x."}, {"a": 1'),
        (make_set_schema(STRING), '[["a", "."], ["a", "b"], ["a'),
    ],
)
def test_masks_equal_search_after_every_token(merged_harness, items, text):
    harness = merged_harness
    matcher = harness.make_matcher(make_set_schema(items))
    unique_items_filter = matcher.unique_items_filter
    for byte in text.encode():
        position = _Position([], unique_items_filter._state)
        matcher.unique_items_filter = None
        grammar_token_ids = harness.get_allowed_tokens(matcher)
        matcher.unique_items_filter = unique_items_filter
        expected = [
            token for token in grammar_token_ids if unique_items_filter._find_distinct_continuation(position, token)
        ]
        assert harness.get_allowed_tokens(matcher) == expected
        matcher.accept_token(harness.vocabulary.token_ids_by_bytes[bytes([byte])][0])


def test_draft_masks_equal_masks_of_rebuilt_matcher(smollm_harness):
    """A failover rebuilds the matcher from the output's tokens."""
    grammar = smollm_harness.compile(make_set_schema(STRING))
    draft = smollm_harness.encode('["red", "blue", "red"]')
    draft_masks = smollm_harness.compute_masks([(smollm_harness.backend.create_matcher(grammar, []), draft)])
    assert not draft_masks[len(draft) - 1, draft[-1]]
    for length in range(len(draft)):
        matcher = smollm_harness.backend.create_matcher(grammar, [])
        for token_id in draft[:length]:
            matcher.accept_token(token_id)
        assert (smollm_harness.compute_masks([(matcher, [])])[0] == draft_masks[length]).all()


def test_jump_forward_tokens_complete_distinct_records(smollm_harness):
    grammar = smollm_harness.compile(make_set_schema(make_object_schema(color=STRING, kind={"const": "paint"})))
    text = json.dumps([{"color": color, "kind": "paint"} for color in ("red", "reddish", "blue")])
    stats = smollm_harness.replay(grammar, text)
    assert stats.num_forward_passes < stats.num_tokens
    assert passes_masks(smollm_harness, grammar, text)
    matcher = smollm_harness.backend.create_matcher(grammar, [])
    for token_id in smollm_harness.encode('[{"color": "red", "kind": "paint"}, {"color": "red'):
        matcher.accept_token(token_id)
    assert not any(
        smollm_harness.decode([token]).startswith(b'"') for token in smollm_harness.get_allowed_tokens(matcher)
    )


def test_too_few_distinct_values_is_an_error(tiny_harness):
    matcher = tiny_harness.make_matcher(make_set_schema({"type": "integer", "minimum": 1, "maximum": 2}, minItems=3))
    with pytest.raises(RequestError, match="too few distinct values"):
        tiny_harness.generate(matcher, lambda: np.zeros(tiny_harness.vocab_size), 50)


def test_scanner_accepts_text_that_is_not_json():
    rng = np.random.default_rng(0)
    lexemes = [*(bytes([byte]) for byte in b'[]{},"\\-.e1 \xff'), rb"\ud800", rb"\udc00", rb"\uzzzz"]
    for _ in range(500):
        text = b"[" + b"".join(lexemes[index] for index in rng.integers(len(lexemes), size=20))
        state = scan_bytes(ScanState(), text, lambda prefix: len(prefix) % 2 == 1)
        assert state is None or state.depth >= len(state.arrays)


def test_other_schemas_have_no_filter(tiny_harness):
    assert tiny_harness.make_matcher({"type": "array", "items": STRING}).unique_items_filter is None
    assert tiny_harness.make_matcher(make_set_schema({"enum": [1, 2]})).unique_items_filter is None


def test_schema_error_names_tool(tiny_harness):
    spec = GrammarSpec("grammar", "start: @tool0_submit", (("tool0_submit", '{"minItems": -1}'),))
    with pytest.raises(RequestError, match=" submit#"):
        tiny_harness.compile(spec)
