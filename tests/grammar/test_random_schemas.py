"""Random schemas, checked against the `jsonschema` package."""

import ipaddress
import json
import random
import re
import uuid
from datetime import date, datetime, time
from urllib.parse import urlsplit

import jsonschema
import numpy as np
import pytest

from actors.errors import RequestError
from tests.grammar.generators import generate_schema, generate_value, make_random_logits
from tests.grammar.helpers import to_json


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_grammar_never_accepts_invalid_instance_of_random_schema(tiny_harness, seed):
    rng = random.Random(seed)
    get_logits = make_random_logits(tiny_harness, np.random.default_rng(seed))
    outputs = []
    instances = [to_json(generate_value(rng)) for _ in range(300)]
    for _ in range(120):
        schema = generate_schema(rng)
        try:
            grammar = tiny_harness.compile(schema)
        except RequestError as error:
            assert " at #" in error.message, schema
            continue
        validator = jsonschema.Draft202012Validator(schema)
        schema_outputs = [
            tiny_harness.generate(tiny_harness.backend.create_matcher(grammar, []), get_logits, 120) for _ in range(5)
        ]
        outputs += schema_outputs
        accepted_instances = [text for text in rng.sample(instances, 10) if tiny_harness.accepts(grammar, text)]
        for text in [*filter(None, schema_outputs), *accepted_instances]:
            assert validator.is_valid(json.loads(text)), (schema, text)
    assert len(outputs) > 300
    assert sum(output is not None for output in outputs) > len(outputs) / 2


def test_grammar_number_ranges_are_exact(tiny_harness):
    rng = random.Random(0)
    for _ in range(60):
        minimum, maximum = sorted(
            round(rng.uniform(-1, 1) * 10 ** rng.randrange(4), rng.randrange(3)) for _ in range(2)
        )
        minimum_keyword, maximum_keyword = rng.choice(
            [("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")]
        )
        schema = {"type": rng.choice(["number", "integer"]), minimum_keyword: minimum, maximum_keyword: maximum + 2}
        grammar = tiny_harness.compile(schema)
        validator = jsonschema.Draft202012Validator(schema)
        for boundary in (minimum, maximum + 2, 0):
            for number in (round(boundary + offset, 3) for offset in (-1, -0.1, -0.001, 0, 0.001, 0.1, 1)):
                number = int(number) if number % 1 == 0 else number
                assert tiny_harness.accepts(grammar, to_json(number)) == validator.is_valid(number), (schema, number)


PARSERS_BY_FORMAT = {
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "date-time": datetime.fromisoformat,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
    "uri": lambda text: urlsplit(text).scheme,
    "email": re.compile(r"[^@\s]+@[^@\s]+\.[^@\s]+").fullmatch,
}


@pytest.mark.parametrize("format_name", PARSERS_BY_FORMAT)
def test_grammar_format_strings_are_parsable(tiny_harness, format_name):
    grammar = tiny_harness.compile({"type": "string", "format": format_name})
    get_logits = make_random_logits(tiny_harness, np.random.default_rng(0))
    attempts = [
        tiny_harness.generate(tiny_harness.backend.create_matcher(grammar, []), get_logits, 400) for _ in range(30)
    ]
    outputs = list(filter(None, attempts))
    assert outputs
    assert all(PARSERS_BY_FORMAT[format_name](json.loads(output)) is not None for output in outputs)
