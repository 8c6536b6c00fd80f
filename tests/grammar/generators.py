"""Seeded generators of JSON values, schemas and logits, for property tests."""

import numpy as np

KEYS = ["a", "b", "c", "ab", "\n"]
NUMBERS = [0, 1, -1, 2, 7, 10, 99, 0.5, -0.25, 0.1, 1e-7, 20_000_000_000, 2**53, 2**63 - 1, -(2**63), 1e23, 1.5e300]
PATTERNS = [
    *("^a", "b$", "a|^b", "^(a|b)+$", "(^|c)a($|b)", "^$", '"', r"\\", r"^\d+$", r"^\D\W\S$", r"^[^\w\s]{2}$"),
    *(r"^.{1,2}$", r"^[\s\S]$", r"^\s$", r"^[^a-c]*$", r"(?i)^ab$", r"^\n", r"^[é-ü]+$", "^ab$"),
    *("^(?!a)", r"^(?=.*b)(?!.*\d).{1,3}$"),
]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
SCALAR_POOLS = [NUMBERS, [*KEYS, "", "12", "é", '"'], [True, False, None], [0, 1, "a"]]


def generate_value(rng, depth=2):
    containers = ["array", "object"] if depth else []
    source = rng.choice([*SCALAR_POOLS, *containers])
    if source == "array":
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if source == "object":
        return {key: generate_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}
    return rng.choice(source)


def generate_schema(rng, depth=3, allow_ref=False):
    """`allow_ref` is set only below an item or a property, where a reference to the root is not an infinite loop."""

    def generate_child():
        return generate_schema(rng, depth - 1, allow_ref=True)

    def generate_operand():
        return generate_schema(rng, depth - 1, allow_ref)

    def sample_from(pool):
        return rng.sample(pool, rng.randint(1, 2))

    generators_by_group = {
        "number": {
            **dict.fromkeys(
                ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: rng.choice(NUMBERS)
            ),
            "multipleOf": lambda: rng.choice([2, 3, 0.5, 0.25, 10]),
        },
        "string": {
            **dict.fromkeys(("minLength", "maxLength"), lambda: rng.randrange(4)),
            "pattern": lambda: rng.choice(PATTERNS),
        },
        "array": {
            **dict.fromkeys(("minItems", "maxItems"), lambda: rng.randrange(4)),
            "items": generate_child,
            "prefixItems": lambda: [generate_child() for _ in range(rng.randint(1, 2))],
            "uniqueItems": lambda: rng.random() < 0.3,
        },
        "object": {
            **dict.fromkeys(("minProperties", "maxProperties"), lambda: rng.randrange(3)),
            "properties": lambda: {key: generate_child() for key in sample_from(KEYS)},
            "patternProperties": lambda: {pattern: generate_child() for pattern in sample_from(PATTERNS)},
            "additionalProperties": generate_child,
            "required": lambda: sample_from(KEYS),
            "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"pattern": "^a"}, {"enum": sample_from(KEYS)}]),
            "dependentRequired": lambda: {rng.choice(KEYS): sample_from(KEYS)},
            "dependentSchemas": lambda: {rng.choice(KEYS): generate_operand()},
        },
        "logic": {
            **dict.fromkeys(
                ("allOf", "anyOf", "oneOf"), lambda: [generate_operand() for _ in range(rng.randint(2, 3))]
            ),
            **dict.fromkeys(("not", "if", "then", "else"), generate_operand),
        },
        "constant": {"enum": lambda: [generate_value(rng) for _ in range(3)], "const": lambda: generate_value(rng)},
    }
    if rng.random() < 0.1:
        return rng.choice([True, False, {"$ref": "#"} if allow_ref else {}])
    group = rng.choice([*generators_by_group, "object", "logic"] if depth > 0 else ["number", "string", "constant"])
    generators = generators_by_group[group]
    if group == "logic" and rng.random() < 0.5:
        generators = generators | generators_by_group[rng.choice(["object", "array"])]
    num_keywords = 1 if group == "constant" else rng.randint(1, 3)
    schema = {keyword: generators[keyword]() for keyword in rng.sample(sorted(generators), num_keywords)}
    if rng.random() < 0.7:
        if group in TYPES:
            schema["type"] = rng.choice([group, group.replace("number", "integer")])
        else:
            schema["type"] = sample_from(TYPES)
    return schema


def make_random_logits(harness, rng):
    """Return a logits function that is biased towards closing punctuation, `KEYS`, escapes and digits."""
    bias = np.zeros(harness.vocab_size)
    for characters, weight in (('"', 4), ("}]", 3), ("abc,\\u09.e-", 2.5)):
        bias[[harness.encode(character)[0] for character in characters]] = weight
    bias[harness.eos_token_id] = 2
    return lambda: bias + rng.gumbel(size=harness.vocab_size)
