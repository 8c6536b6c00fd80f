"""The JSON pointer and lexeme functions that the schema compiler shares with tool calling."""

import random

import pytest

from actors.grammar.json_schema.lexemes import serialize_json, split_lexemes
from actors.grammar.json_schema.pointer import append_pointer, resolve_pointer


def test_resolve_pointer_inverts_append_pointer():
    rng = random.Random(0)
    for _ in range(200):
        key = "".join(rng.choices("~/01a", k=rng.randrange(5)))
        pointer = append_pointer(append_pointer("", key), 1)
        assert resolve_pointer({key: [None, "target"]}, pointer) == "target"


@pytest.mark.parametrize("pointer", ["/b", "/a/2", "/a/-1", "/a/01", "/a/x", "/a/0/0", "/a/" + "9" * 5000])
def test_resolve_pointer_raises_lookup_error(pointer):
    with pytest.raises(LookupError):
        resolve_pointer({"a": ["text", "text"]}, pointer)


def test_split_lexemes_joins_key_and_separator():
    text = serialize_json({"name": 'a", b', "arguments": {}})
    assert split_lexemes(text) == ["{", '"name": ', '"a\\", b"', ", ", '"arguments": ', "{", "}", "}"]
