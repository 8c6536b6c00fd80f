import itertools
import json
import re
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

from actors.errors import RequestError
from actors.protocol.request import GrammarSpec
from tests.grammar.helpers import INTEGER, STRING, make_object_schema, to_json

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def wrap_repeatedly(depth, wrap, value):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"minimum": 5, "maximum": 20_000_000_000}, ["5", "20000000000", "5.5"], ["4.9", "20000000001", "1e11"]),
        ({"type": "integer", "maximum": 2**63 - 1}, [str(2**63 - 1), "-3"], [str(2**63), "1.5"]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0.5", "0.001"], ["0", "0.0", "0." + "9" * 18]),
        ({**DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        ({"maximum": 0}, ["0", "0.0", "-0.5", "-3"], ["0.1", "1"]),
        ({"minimum": -0.0}, ["0", "1e-05"], ["-0.1", "-1e-05"]),
        ({"type": "number"}, ["-1.5e-7"], ["1e999", "1" * 30, "01"]),
        ({"multipleOf": 7, "type": "integer"}, ["-14", "700"], ["15"]),
        ({"multipleOf": 0.01, "minimum": 0}, ["19.99"], ["19.999"]),
        ({"pattern": "^a+$", "minLength": 3}, ['"aaa"'], ['"aa"', '"aab"']),
        ({"pattern": r"^[\w-.]+\/(?<n>\p{Lu})[^]$"}, ['"a-./É\\n"'], ['"a/é "', '"é/E "']),
        ({"pattern": r"^\d\S$"}, ['"1\\""'], ['"٣a"', '"1\\u001c"', '"1\ufeff"']),
        ({"maxLength": 2}, ['"é🫠"', '"\\u00e9\\ud83e\\udee0"'], ['"abc"', '"\\ud83e"', '"\n"']),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"']),
        ({"items": {"enum": [1, 1.0, "a", True]}, "uniqueItems": True}, ['["a", true]'], ['["a", "a"]', "[1, 1.0]"]),
        ({"items": {"enum": list(range(12))}, "uniqueItems": True, "minItems": 2}, ["[3, 11]"], ["[3, 3]", "[3]"]),
        ({"items": [INTEGER], "additionalItems": STRING}, ['[1, "a"]', "[]"], ["[1, 2]"]),
        ({"oneOf": [{"minimum": 2}, INTEGER]}, ["1", "2.5"], ["3", "3.0", "1.5"]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, ['{"b": 1}'], ['{"a": 1, "b": 1}', "{}"]),
        ({"oneOf": [{"items": INTEGER}, {"items": STRING}]}, ["[1]", '["a", "b"]'], ["[]", '[1, "a"]']),
        (
            {"oneOf": [{"additionalProperties": schema} for schema in (INTEGER, STRING)]},
            ['{"a": 1}', '{"a": ""}'],
            ["{}"],
        ),
        ({"oneOf": [{"const": index, "title": "t"} for index in range(600)]}, ["599"], ["600"]),
        ({"not": {"enum": ["a", 1]}}, ['"b"', "2", "null"], ['"a"', '"\\u0061"', "1", "1.0"]),
        ({"if": {"minimum": 5}, "then": {"maximum": 6}, "else": {"const": 0}}, ["0", "6"], ["1", "7"]),
        ({"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}}, ['{"a": 1, "b": 1}', "{}"], ['{"a": 1}']),
        ({"properties": {"a": INTEGER}}, ['{"a": 1, "b": ""}'], ['{"a": 1, "a": ""}', '{"\\u0061": ""}']),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 2}, ['{"b": 1, "c": 1}'], ['{"c": 1, "c": 1}']),
        ({"propertyNames": {"enum": ["a", "b"]}}, ['{"b": 1, "a": 1}'], ['{"c": 1}']),
        ({"properties": {"a": {"required": True}}}, ['{"a": 1}'], ["{}"]),
        ({**DRAFT_4, "definitions": {"a/b": INTEGER}, "$ref": "#/definitions/a~1b", **STRING}, ["1"], ['""']),
        ({**INTEGER, "title": 3, "default": "x", "format": "path", "minimum": None, "x": {"not": 1}}, ["1"], ['""']),
        (
            {**make_object_schema(a=INTEGER), "x-guidance": {"whitespace_pattern": ".*"}},
            ['{"a": 1}'],
            ['{x"a": 1}', '{"a":  1}'],
        ),
        (make_object_schema(why=STRING, answer=STRING), ['{"why": "", "answer": ""}'], ['{"answer": "", "why": ""}']),
        (True, ["1", '{"a": [null]}'], ["", "{'a': 1}"]),
    ],
)
def test_compiler_enforces_keywords(tiny_harness, schema, valid, invalid):
    grammar = tiny_harness.compile(schema)
    assert [text for text in valid + invalid if tiny_harness.accepts(grammar, text)] == valid


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[a./]+$",
        r"^(?=.*a)(?=.*\d).{3,}$",
        r"^(?!^[a.]*$)0*(?:a{0,1}$|(?=[0.]{1,3}$)0?\.0*$)",
        r"a(?!\.|0$).?",
        r"(?=a)..0",
        r'^a(/(?=["0])"?0?)?$',
    ],
)
def test_regex_look_ahead_matches_python_re(tiny_harness, pattern):
    search_grammar = tiny_harness.compile({"pattern": pattern})
    negated_grammar = tiny_harness.compile({"not": {"pattern": pattern}})
    full_match_grammar = tiny_harness.compile(GrammarSpec("regex", pattern))
    for text in ("".join(letters) for length in range(5) for letters in itertools.product('a0./"', repeat=length)):
        has_match = bool(re.search(pattern, text))
        assert tiny_harness.accepts(search_grammar, to_json(text)) == has_match
        assert tiny_harness.accepts(negated_grammar, to_json(text)) != has_match
        assert tiny_harness.accepts(full_match_grammar, text) == bool(re.fullmatch(pattern, text))


def test_compiler_accepts_only_instances_that_pydantic_parses(tiny_harness):
    decimal = {**STRING, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # as Pydantic 2.12 writes it

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"
        price: Annotated[Decimal, pydantic.WithJsonSchema({"anyOf": [{"type": "number"}, decimal]})]

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog"
        fee: Annotated[Decimal, pydantic.Field(max_digits=5, decimal_places=2)]

    adapter = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    grammar = tiny_harness.compile(adapter.json_schema())
    for text in ('{"kind": "cat", "price": "-1.50"}', '{"kind": "dog", "fee": "1.5"}', '{"kind": "dog", "fee": 2}'):
        assert tiny_harness.accepts(grammar, text)
        assert adapter.validate_json(text)
    assert not tiny_harness.accepts(grammar, '{"price": 1}')
    assert not tiny_harness.accepts(grammar, '{"kind": "cat", "price": "."}')


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "int"}, "type"),
        ({"enum": []}, "enum"),
        ({"pattern": "("}, "pattern"),
        ({"pattern": "(?<=a)b"}, "pattern"),
        ({"pattern": "^((?!a).)*$"}, "pattern"),
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"pattern": r"\p{Nonsense}"}, "pattern"),
        ({"pattern": "^(b+|1(a{3000}){3000})$"}, "pattern"),
        ({"pattern": "^(b+|1a*)$", "minLength": 9_000_000}, "minLength"),
        ({"minimum": 2, "maximum": 1}, "minimum"),
        ({"minLength": "2"}, "minLength"),
        ({"maxItems": -1}, "maxItems"),
        ({"multipleOf": 0.123456789}, "multipleOf"),
        ({"type": "integer", "not": {"multipleOf": 2}}, "multipleOf"),
        ({"minProperties": 2}, "minProperties"),
        ({"contains": STRING}, "contains"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "https://schemas.invalid/a.json"}, "$ref"),
        ({"$ref": "file:///absent.json"}, "$ref"),
        ({"$ref": "#/properties/a"}, "$ref"),
    ],
)
def test_compiler_error_names_keyword_and_pointer(tiny_harness, schema, keyword):
    with pytest.raises(RequestError) as error_info:
        tiny_harness.compile({"properties": {"a": schema}})
    assert error_info.value.status == 400
    assert f'"{keyword}" at #/properties/a' in error_info.value.message


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (
            make_object_schema(a=make_object_schema(b={"type": "integer", "minimum": 1.2, "maximum": 1.8})),
            "#/properties/a/properties/b allows",
        ),
        (make_object_schema(a={"$ref": "#"}), "allows no value"),
        (make_object_schema(a={**STRING, "pattern": "^a+$", "maxLength": 0}), "#/properties/a allows no value"),
        ({"anyOf": [{"$ref": "#"}]}, "leads back to itself"),
        (wrap_repeatedly(200, lambda inner: {"items": inner}, {}), "more than 128 levels"),
        ({"const": "\ud83d"}, "not valid JSON"),
        ({"enum": ["b", "a" * 30_000]}, "constant of more than"),
        ({"type": "array", "items": {"const": "a" * 1000}, "minItems": 1000}, "that fits in a response"),
        ([], "neither an object nor a boolean"),
        (GrammarSpec("json", "[" * 100_000), "too deeply"),
        (GrammarSpec("regex", "a)(b"), "not a valid regular expression"),
        (GrammarSpec("regex", r"\bword"), "word boundary"),
        (GrammarSpec("choice", "[]"), "one or more strings"),
        (GrammarSpec("grammar", "root ::= missing"), "missing"),
        (GrammarSpec("grammar", "start: missing"), "missing"),
        (GrammarSpec("grammar", 'start: T\nT: ~"ab" /c/'), "must follow"),
        (GrammarSpec("grammar", "start: <absent>"), "no token <absent>"),
        (GrammarSpec("grammar", 'start: "a" EMPTY\nEMPTY: /a/ & /b/'), "Cannot use this grammar"),
        (GrammarSpec("grammar", 'start: /[0-9]/ stuck\nstuck: stuck "a"'), "dead end"),
        (GrammarSpec("grammar", '%llguidance {"allow_invalid_utf8": true}\nstart: /./'), "options"),
        (GrammarSpec("grammar", "start: a\na[max_tokens=2]: /a{9}/"), "max_tokens"),
        (GrammarSpec("grammar", '{"grammars": [{"json_schema": {}}]}'), "Cannot use this grammar"),
        (GrammarSpec("grammar", 'start: %json {"contains": {}, "x-guidance": {"lenient": true}}'), '"contains"'),
        (GrammarSpec("grammar", "start: @tool", (("tool", '{"enum": []}'),)), '"enum" at tool#'),
    ],
)
def test_compiler_rejects_unusable_constraint_with_reason(tiny_harness, constraint, reason):
    with pytest.raises(RequestError, match=reason):
        tiny_harness.compile(constraint)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({**STRING, "nullable": True}, ["null", '"a"'], ["1"]),
        ({**STRING, "nullable": False}, ['"a"'], ["null"]),
        ({**STRING, "enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"', '"null"']),
        ({**make_object_schema(a=INTEGER), "nullable": True}, ["null", '{"a": 1}'], ['{"a": null}', "{}"]),
        ({"$ref": "#/definitions/count", "nullable": True}, ["null", "1"], ['"a"']),
        ({"allOf": [{"$ref": "#/definitions/count"}], "nullable": True}, ["null", "1"], ['"a"']),
        ({"not": {**STRING, "nullable": True}}, ["1"], ["null", '"a"']),
        ({"nullable": True}, ["null", "1"], []),
        (make_object_schema(nullable=INTEGER), ['{"nullable": 1}'], ["null"]),
    ],
)
@pytest.mark.parametrize("dialect", [{}, DRAFT_4])
def test_nullable_allows_null(tiny_harness, dialect, schema, valid, invalid):
    grammar = tiny_harness.compile({**dialect, **make_object_schema(middle=schema), "definitions": {"count": INTEGER}})
    assert [text for text in valid + invalid if tiny_harness.accepts(grammar, f'{{"middle": {text}}}')] == valid


def test_nullable_terminates_recursive_schema(tiny_harness):
    grammar = tiny_harness.compile(make_object_schema(next={"$ref": "#", "nullable": True}))
    assert tiny_harness.accepts(grammar, '{"next": {"next": null}}')
    assert not tiny_harness.accepts(grammar, "null")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"name": "x", "strict": True, "schema": make_object_schema(city=STRING)}, 'wrapper .* its "schema" key'),
        ({"json_schema": {"name": "x", "schema": {}}}, 'wrapper .* its "json_schema" key'),
        ({"name": "f", "description": "", "parameters": make_object_schema()}, 'wrapper .* its "parameters" key'),
        ({"city": "string"}, 'under "properties", as in .*"city"'),
        ({"title": "Place", "city": STRING}, 'under "properties", as in .*"city"'),
        ({"tags": ["str"]}, 'under "properties"'),
        ({"address": {"zip": "int"}}, 'under "properties"'),
    ],
)
def test_compiler_rejects_misplaced_schema_and_names_cause(tiny_harness, schema, cause):
    spec = GrammarSpec("json", json.dumps(schema))
    for constraint in (
        spec,
        GrammarSpec("grammar", "start: @answer", content_constraint=spec, is_server_generated=True),
    ):
        with pytest.raises(RequestError, match=cause) as error_info:
            tiny_harness.compile(constraint)
        assert error_info.value.status == 400


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"title": "string", "description": "Anything.", "default": {"type": "string"}},
        {"$defs": {"a": STRING}, "definitions": {"a": STRING}},
        {"x-type": "string", "version": 2, "owner": "me"},
        {**STRING, "schema": INTEGER, "city": "string"},
    ],
)
def test_compiler_ignores_other_unknown_keywords(tiny_harness, schema):
    assert tiny_harness.accepts(tiny_harness.compile(schema), '"Rome"')


def test_compiler_prunes_branch_with_exponential_minimum_length(tiny_harness):
    exponential_definitions = {
        str(index): make_object_schema(**{key: {"$ref": f"#/$defs/{index + 1}"} for key in "ab"}) for index in range(40)
    }
    grammar = tiny_harness.compile(
        {"$defs": exponential_definitions | {"40": {"const": 1}}, "anyOf": [STRING, {"$ref": "#/$defs/0"}]}
    )
    assert tiny_harness.accepts(grammar, '"a"')
    assert tiny_harness.encode("{")[0] not in tiny_harness.get_allowed_tokens(
        tiny_harness.backend.create_matcher(grammar, [])
    )


def test_compiler_does_not_limit_recursion_depth(tiny_harness):
    def make_tree_schema(reference):
        return make_object_schema(children={"type": "array", "items": {"$ref": reference}})

    value = to_json(wrap_repeatedly(40, lambda inner: {"children": [inner]}, {"children": []}))
    assert tiny_harness.accepts(tiny_harness.compile(make_tree_schema("#")), value)
    assert tiny_harness.accepts(
        tiny_harness.compile({"$defs": {"t": make_tree_schema("#/$defs/t")}, "$ref": "#/$defs/t"}), value
    )
    chain = {str(index): make_object_schema(a={"$ref": f"#/$defs/{index + 1}"}) for index in range(300)} | {
        "300": INTEGER
    }
    assert tiny_harness.accepts(
        tiny_harness.compile({"$defs": chain, "$ref": "#/$defs/0"}), '{"a": ' * 300 + "1" + "}" * 300
    )


def test_compiler_accepts_large_schemas(tiny_harness):
    assert tiny_harness.accepts(
        tiny_harness.compile({"enum": [f"value {index}" for index in range(5000)]}), '"value 4999"'
    )
    arrays = wrap_repeatedly(8, lambda inner: {"type": "array", "items": inner, "maxItems": 1000}, INTEGER)
    assert tiny_harness.accepts(tiny_harness.compile(arrays), "[[[[[[[[1, 2]]]]]]]]")
    optional = {"properties": {f"k{index}": INTEGER for index in range(1000)}, "additionalProperties": False}
    assert tiny_harness.accepts(tiny_harness.compile(optional), '{"k3": 1, "k999": 2}')
    tools = tuple(
        (f"t{index}", json.dumps(make_object_schema(**{f"a{index}": {"multipleOf": index + 2}})))
        for index in range(300)
    )
    lark = "start: " + " | ".join(f'"{name} " @{name}' for name, _ in tools)
    assert tiny_harness.accepts(tiny_harness.compile(GrammarSpec("grammar", lark, tools)), 't299 {"a299": 602}')


@pytest.mark.parametrize(
    ("spec", "valid", "invalid"),
    [
        (GrammarSpec("choice", json.dumps(["a.b", "a", "é/\n", "(x"])), ["a.b", "a", "é/\n", "(x"], ["axb", ""]),
        (GrammarSpec("regex", r"^\d{2}/\w+$"), ["12/ab", "12/да"], ["1/a", "12/a b"]),
        (GrammarSpec("regex", "(?i)yes|no"), ["YES", "no"], ["yesno"]),
        (GrammarSpec("grammar", 'root ::= item ("," item)*  # a list\nitem ::= [a-c]+'), ["ab,c"], ["ab,"]),
        (GrammarSpec("grammar", 'start: "%json <x>" /<y>/ // stop=\n'), ["%json <x><y>"], [""]),
        (GrammarSpec("grammar", 'start: T "~" ~ 2\nT: /[ab]/ & ~"a"'), ["b~~"], ["a~~"]),
        (GrammarSpec("grammar", 'start: "=" %json {"not": {"const": 1}}'), ["=2"], ["=1"]),
        (
            GrammarSpec("grammar", 'start: "=" @answer', content_constraint=GrammarSpec("choice", '["a"]')),
            ["=a"],
            ["a"],
        ),
    ],
)
def test_compiler_enforces_choices_regexes_and_grammars(tiny_harness, spec, valid, invalid):
    grammar = tiny_harness.compile(spec)
    assert [text for text in valid + invalid if tiny_harness.accepts(grammar, text)] == valid
