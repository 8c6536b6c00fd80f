"""Malformed constraints. Each is rejected with status 400, or compiles to a grammar that the engine can run."""

import contextlib
import copy
import json
import random
import re

import numpy as np
import pytest

from actors.errors import RequestError
from actors.protocol.request import GrammarSpec
from tests.grammar.generators import generate_schema, make_random_logits

KEYWORDS = ["$ref", "$id", "id", "$anchor", "$schema", "type", "enum", "const", "items", "required", "properties"]
KEYWORDS += ["format", "pattern", "multipleOf", "minimum", "maxLength", "minItems", "oneOf", "not", "then"]
KEYWORDS += ["dependencies", "additionalItems", "prefixItems", "patternProperties", "discriminator", "exclusiveMaximum"]
UNUSUAL_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    0.5,
    1e308,
    5e-324,
    10**400,
    "",
    "#",
    "#/items/0",
    "#a",
    "http://[",
    "date",
    "\0",
]
UNUSUAL_VALUES += ["draft-03", "draft-04", [], [[]], [None], [{}], ["a", 1], {}, {"a": None}, {"a": [1]}, {"$ref": "#"}]
PATTERN_FRAGMENTS = [
    *'ab/"é🫠.^$|*+?()[]-\\ ',
    "(?=",
    "(?!",
    "(?:",
    "(?i)",
    "(?s:",
    "(?x)",
    "[^",
    "{2}",
    "{0}",
    "{1,3}",
]
PATTERN_FRAGMENTS += [r"\d", r"\W", r"\s", r"\p{L}", r"\P{x}", r"\u{1F600}", r"\ud83d", r"\cA", r"\Z", "(?<n>", "[a-c]"]
LARK_FRAGMENTS = [
    '"a"',
    '"ab"',
    "/a+/",
    "/[ab]/",
    "x",
    "T",
    "|",
    "?",
    "*",
    "+",
    "(",
    ")",
    "{2}",
    "<eos>",
    "<[3-9]>",
    '""',
]
LARK_FRAGMENTS += [
    '%json {"type": "null"}',
    "@x",
    "&",
    "~",
    '\nx: "b"',
    "\nx: x",
    "\nT: /b*/",
    "\n%ignore",
    "#",
    "[lazy]",
]


def iter_objects(node):
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from iter_objects(child)


def generate_spec(grammar_type, rng):
    if grammar_type == "grammar":
        return GrammarSpec(grammar_type, "start: " + " ".join(rng.choices(LARK_FRAGMENTS, k=rng.randint(1, 7))))
    if grammar_type == "regex":
        return GrammarSpec(grammar_type, "".join(rng.choices(PATTERN_FRAGMENTS, k=rng.randint(1, 6))))
    schema = {"allOf": [generate_schema(rng, 2)]}
    for node in rng.choices(list(iter_objects(schema)), k=rng.randint(1, 3)):
        node[rng.choice([*KEYWORDS, *node])] = copy.deepcopy(rng.choice(UNUSUAL_VALUES))
    if rng.random() < 0.3:
        schema = {"type": "string", "pattern": generate_spec("regex", rng).text, rng.choice(["const", "title"]): "ab"}
    return GrammarSpec(grammar_type, json.dumps(schema))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # `re` warns of a `[` inside a character class
@pytest.mark.parametrize("grammar_type", ["json", "regex", "grammar"])
def test_compiler_never_raises_server_error(tiny_harness, grammar_type, seed=0, num_specs=400):
    rng = random.Random(seed)
    get_logits = make_random_logits(tiny_harness, np.random.default_rng(seed))
    num_finished = 0
    for _ in range(num_specs):
        spec = generate_spec(grammar_type, rng)
        try:
            text = tiny_harness.generate(tiny_harness.make_matcher(spec), get_logits, 30)
        except RequestError as error:
            assert error.status == 400, spec
            continue
        if text is None:
            continue
        num_finished += 1
        if grammar_type == "regex":
            with contextlib.suppress(re.error):  # ECMAScript-only syntax
                assert re.fullmatch(spec.text, text) or "[^]" in spec.text, spec
    assert num_finished > num_specs / 40
