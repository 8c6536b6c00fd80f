"""Schemas from JSONSchemaBench and from the JSON Schema Test Suite, each with valid and invalid instances."""

import json

import jsonschema
import pytest
import referencing
from llguidance import LLMatcher

from actors.errors import RequestError
from actors.protocol.request import CompiledGrammar
from tests.grammar.helpers import INTEGER, to_json


def load_records(harness, path):
    """Return the records of `path`, each with either a "grammar" or an "error"."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record in records:
        try:
            record["grammar"] = harness.compile(record["schema"])
        except RequestError as error:
            record["error"] = error.message
    return records


@pytest.fixture(scope="module")
def records(smollm_harness, shared_data_directory):
    return load_records(smollm_harness, shared_data_directory / "schemas" / "schemas-dev.jsonl")


def filter_compiled(records):
    return [record for record in records if "grammar" in record]


def iter_structural_keywords(schema, value, validator):
    """Yield the keywords of `schema`, and of its subschemas that `value` satisfies, that affect the order of keys."""
    if not isinstance(schema, dict):
        return
    for keyword, argument in schema.items():
        if keyword == "$ref" and argument.startswith("#"):
            resolver = referencing.Registry().resolver()
            target = referencing.Resource.opaque(validator.schema).pointer(argument[1:], resolver).contents
            yield from iter_structural_keywords(target, value, validator)
        elif keyword in ("allOf", "anyOf", "oneOf"):
            for branch in argument:
                if validator.evolve(schema=branch).is_valid(value):
                    yield from iter_structural_keywords(branch, value, validator)
        elif keyword in ("properties", "patternProperties", "additionalProperties", "items", "required"):
            yield keyword, argument


def sort_keys_as_declared(value, schemas, validator):
    """Return `value` with its keys in the order in which `schemas` declare them, and undeclared keys last."""
    if not isinstance(value, dict | list):
        return value
    keywords = [pair for schema in schemas for pair in iter_structural_keywords(schema, value, validator)]

    def get_arguments(name):
        return [argument for keyword, argument in keywords if keyword == name]

    if isinstance(value, list):
        return [sort_keys_as_declared(item, get_arguments("items"), validator) for item in value]
    property_maps = get_arguments("properties")
    declared_keys = [key for properties in property_maps for key in properties]
    required_keys = [key for keys in get_arguments("required") if isinstance(keys, list) for key in keys]
    fallback_schemas = get_arguments("additionalProperties")
    fallback_schemas += [schema for patterns in get_arguments("patternProperties") for schema in patterns.values()]
    sorted_value = {}
    for key in dict.fromkeys([*declared_keys, *required_keys, *value]):
        if key in value:
            property_schemas = [properties[key] for properties in property_maps if key in properties]
            sorted_value[key] = sort_keys_as_declared(value[key], property_schemas or fallback_schemas, validator)
    return sorted_value


def serialize_in_declared_order(record, label="valid"):
    schema = record["schema"]
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    return [to_json(sort_keys_as_declared(value, [schema], validator)) for value in record[label]]


def compile_with_llguidance(schema, **options):
    return CompiledGrammar(LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=options))


def test_compiler_accepts_real_schemas_or_names_the_keyword(records):
    errors = [record["error"] for record in records if "error" in record]
    assert len(errors) <= 0.02 * len(records)
    assert all('" at #/' in error or "would allow any value" in error for error in errors)


def test_grammar_rejects_invalid_instances_in_any_key_order(smollm_harness, records):
    for record in filter_compiled(records):
        for text in {*map(to_json, record["invalid"]), *serialize_in_declared_order(record, "invalid")}:
            assert not smollm_harness.accepts(record["grammar"], text), record["id"]


def test_grammar_accepts_valid_instances_in_declared_order(smollm_harness, records):
    rejected_ids = [
        record["id"]
        for record in filter_compiled(records)
        for text in serialize_in_declared_order(record)
        if not smollm_harness.accepts(record["grammar"], text)
    ]
    assert rejected_ids == []


def test_jump_forward_and_drafts_halve_forward_passes(smollm_harness, records):
    all_stats = [
        smollm_harness.replay(record["grammar"], text)
        for record in filter_compiled(records[::4])
        for text in serialize_in_declared_order(record)
    ]
    assert sum(stats.num_tokens for stats in all_stats) > 1.8 * sum(stats.num_forward_passes for stats in all_stats)


def test_grammar_rejects_invalid_instances_of_official_suite(tiny_harness, shared_data_directory):
    records = filter_compiled(load_records(tiny_harness, shared_data_directory / "schemas" / "suite-2020-12.jsonl"))
    assert len(records) > 220
    for record in records:
        for value in record["invalid"]:
            assert not tiny_harness.accepts(record["grammar"], to_json(value)), (record["id"], value)
            assert not tiny_harness.accepts(record["grammar"], json.dumps(value)), (record["id"], value)


# The tests below justify `actors.grammar.json_schema`. If a new llguidance fails all of them, use its compiler.


def test_compiler_accepts_more_real_schemas_than_llguidance(records):
    # `coerce_one_of` treats `oneOf` as `anyOf`, which is unsound, and with which llguidance accepts the most schemas.
    grammars = [compile_with_llguidance(record["schema"], coerce_one_of=True) for record in records]
    errors = [LLMatcher.validate_grammar_with_warnings(grammar.definition) for grammar in grammars]
    num_accepted_by_llguidance = sum(not is_error for is_error, _ in errors)
    assert 0.9 * len(records) < num_accepted_by_llguidance < len(filter_compiled(records))


@pytest.mark.parametrize(
    ("schema", "invalid_text"),
    [
        ({"properties": {"a": INTEGER}}, '{"a": 1, "\\u0061": "x"}'),
        ({"exclusiveMaximum": 1}, "0." + "9" * 20),
    ],
)
def test_compiler_rejects_invalid_instance_that_llguidance_accepts(tiny_harness, schema, invalid_text):
    assert not jsonschema.Draft202012Validator(schema).is_valid(json.loads(invalid_text))
    assert tiny_harness.accepts(compile_with_llguidance(schema), invalid_text)
    assert not tiny_harness.accepts(tiny_harness.compile(schema), invalid_text)


def test_compiler_rejects_min_properties_that_llguidance_meets_with_repeated_keys(tiny_harness):
    schema = {"minProperties": 2}
    assert tiny_harness.accepts(compile_with_llguidance(schema), '{"a": 1, "a": 1}')
    with pytest.raises(RequestError, match='"minProperties" at # cannot be enforced'):
        tiny_harness.compile(schema)
