"""Parses a JSON schema of any draft into formulas. Only what the root can reach is parsed, and nothing is fetched."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from actors.grammar.json_schema.constraints import (
    FALSE_SCHEMA,
    JSON_TYPES,
    Conjunction,
    ItemConstraints,
    PropertyConstraints,
    SchemaFormula,
    SchemaLocation,
    TypeConstraint,
    ViolatingItem,
    get_json_type,
)
from actors.grammar.json_schema.formula_builders import (
    make_and,
    make_atom,
    make_conditional,
    make_mutually_exclusive,
    negate_subschema,
)
from actors.grammar.json_schema.pointer import append_pointer, resolve_pointer
from actors.grammar.json_schema.validation_keywords import (
    NUMBER_CLASSES,
    TYPE_BY_LENGTH_KEYWORD,
    build_complement,
    parse_required,
    parse_type,
    parse_validation_keyword,
    validate_pattern,
)

MAX_DEPTH = 128

_UNSUPPORTED_KEYWORDS = ("contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef")
_DRAFT_3_KEYWORDS = ("extends", "disallow", "divisibleBy")
_DEPENDENCY_KEYWORDS = ("dependencies", "dependentRequired", "dependentSchemas")
# These split alternatives and must not determine the order of keys, so they are applied last.
_CONDITIONAL_KEYWORDS = ("not", "if", *_DEPENDENCY_KEYWORDS)
_VALUE_CLASSES_BY_KEYWORD: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("$ref", "pattern"), (str,)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties", *_DEPENDENCY_KEYWORDS), (dict,)),
    **dict.fromkeys(("additionalProperties", "propertyNames", "not", "if"), (dict, bool)),
    **dict.fromkeys(("minimum", "maximum", "multipleOf", *TYPE_BY_LENGTH_KEYWORD), NUMBER_CLASSES),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*NUMBER_CLASSES, bool)),
    "type": (str, list),
    "required": (list, bool),
    "items": (dict, bool, list),
    "uniqueItems": (bool,),
}
_ASSERTIONS = {*_VALUE_CLASSES_BY_KEYWORD, *_UNSUPPORTED_KEYWORDS, *_DRAFT_3_KEYWORDS, "const", "format"}
# Keywords that assert nothing by themselves, and whose values may contain type names.
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "id", "definitions", "components"),
    *("then", "else", "additionalItems", "contentSchema"),
}
_INSTANCE_KEYWORDS = ("const", "enum", "default", "examples")  # their values are instances, not schemas
_WRAPPER_KEYS = ("schema", "json_schema", "parameters", "input_schema")
_TYPE_NAMES = {*JSON_TYPES, "integer", "str", "int", "float", "bool", "list", "dict"}


class _Subschema(NamedTuple):
    schema: Any
    pointer: str


def parse_schema(text: str, name: str = "") -> Conjunction:
    """Parse the JSON text of a schema. `name` is the prefix of the pointers in error messages."""
    location = SchemaLocation("", f"{name}#")
    try:
        schema = json.loads(text)
        json.dumps(schema, ensure_ascii=False).encode()  # rejects a lone surrogate, which cannot be generated
    except ValueError as error:
        raise location.make_error(f"is not valid JSON ({error})") from None
    # A named schema is a tool's parameters or a subgrammar, where any value may be intended.
    if not name and isinstance(schema, dict) and _ASSERTIONS.isdisjoint(schema):
        _reject_misplaced_schema(schema, location)
    return _SchemaParser(schema, location.pointer).parse_root()


def is_nullable(schema: dict[str, Any]) -> bool:
    """Return whether OpenAPI 3.0's `nullable` is set.

    Schema generators also combine it with `enum`, `$ref` and `allOf`, so it overrides all sibling keywords.
    """
    return schema.get("nullable") is True


def _reject_misplaced_schema(root: dict[str, Any], location: SchemaLocation) -> None:
    """Raise if the unknown keys of `root`, which has no assertion and so allows any value, indicate a mistake."""
    unknown = {key: value for key, value in root.items() if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))}
    for key in _WRAPPER_KEYS:
        if isinstance(unknown.get(key), dict):
            raise location.make_error(
                f'looks like a wrapper and would allow any value; send the value of its "{key}" key'
            )
    for key, value in unknown.items():
        if _contains_type_name(value):
            example = json.dumps({"type": "object", "properties": {key[:100]: {"type": "string"}}})
            raise location.make_error(
                f'looks like a map of property names to types and would allow any value; put them under "properties", '
                f"as in {example}"
            )


def _contains_type_name(value: Any) -> bool:
    """Return whether `value` is a type name, or a list or an object that contains one, such as `{"type": "string"}`."""
    if isinstance(value, dict):
        return "$ref" in value or "enum" in value or any(map(_contains_type_name, value.values()))
    if isinstance(value, list):
        return any(map(_contains_type_name, value))
    return isinstance(value, str) and value.lower() in _TYPE_NAMES


class _SchemaParser:
    def __init__(self, root: Any, pointer: str) -> None:
        self._root = _Subschema(root, pointer)
        dialect = str(root.get("$schema", "")) if isinstance(root, dict) else ""
        draft_match = re.search(r"draft[-/](\d+)", dialect)
        self._draft = int(draft_match[1]) if draft_match else 2020
        self._ignores_ref_siblings = self._draft <= 7
        self._subschemas_by_uri = {"": self._root}
        # Both are keyed by `id(schema)`. `_queue` keeps synthesized schemas alive, so that no id is reused.
        self._base_uris: dict[int, str] = {}
        self._formulas: dict[int, SchemaFormula] = {}
        self._queue: list[tuple[dict[str, Any], SchemaFormula]] = []

    def parse_root(self) -> Conjunction:
        self._index_uris(self._root.schema, self._root.pointer, base_uri="", depth=0)
        conjunction = self._get_conjunction(*self._root)
        for schema, formula in self._queue:  # grows during the loop
            formula.operands = self._parse_keywords(schema, formula.location)
        return conjunction

    def _parse_keywords(self, schema: dict[str, Any], location: SchemaLocation) -> list[SchemaFormula]:
        """Return formulas whose conjunction is `schema`."""
        keywords = [key for key in schema if key in _ASSERTIONS and (schema[key] is not None or key == "const")]
        if self._ignores_ref_siblings and isinstance(schema.get("$ref"), str):
            keywords = ["$ref"]
        for keyword in keywords:
            value = schema[keyword]
            if keyword in _VALUE_CLASSES_BY_KEYWORD and type(value) not in _VALUE_CLASSES_BY_KEYWORD[keyword]:
                reason = f"has a value of the wrong type ({get_json_type(value)})"
                raise SchemaLocation(keyword, location.pointer).make_error(reason)
        formulas: list[SchemaFormula] = []
        for keyword in sorted(keywords, key=lambda key: (key != "type", key in _CONDITIONAL_KEYWORDS)):
            formulas += self._parse_keyword(schema, SchemaLocation(keyword, location.pointer))
        if not is_nullable(schema):
            return formulas
        nullable_location = SchemaLocation("nullable", location.pointer)
        operands = [SchemaFormula("and", location, formulas), parse_type("null", nullable_location)]
        return [SchemaFormula("or", nullable_location, operands)]

    def _index_uris(self, value: Any, pointer: str, base_uri: str, depth: int, is_instance: bool = False) -> None:
        """Record the base URI of each subschema of `value`, and each `$id` and anchor that a `$ref` can name."""
        if depth > MAX_DEPTH:
            raise SchemaLocation("", pointer).make_error(f"is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict) and not is_instance:
            subschema = _Subschema(value, pointer)
            identifier = value.get("id" if self._draft <= 4 else "$id")
            if isinstance(identifier, str) and not (self._ignores_ref_siblings and "$ref" in value):
                base_uri, anchor = _resolve_uri(base_uri, identifier)
                if anchor:
                    self._subschemas_by_uri.setdefault(f"{base_uri}#{anchor}", subschema)
                self._subschemas_by_uri.setdefault(base_uri, subschema)
            for keyword in value.keys() & {"$anchor", "$dynamicAnchor"}:
                self._subschemas_by_uri.setdefault(f"{base_uri}#{value[keyword]}", subschema)
            self._base_uris[id(value)] = base_uri
        has_keyword_keys = not pointer.endswith(("/properties", "/$defs", "/definitions"))
        for key, child in _iter_children(value):
            if isinstance(child, dict | list):
                is_child_instance = is_instance or (has_keyword_keys and key in _INSTANCE_KEYWORDS)
                self._index_uris(child, append_pointer(pointer, key), base_uri, depth + 1, is_child_instance)

    def _resolve_ref(self, schema: dict[str, Any], pointer: str) -> _Subschema:
        uri, fragment = _resolve_uri(self._base_uris.get(id(schema), ""), schema["$ref"])
        try:
            if fragment and not fragment.startswith("/"):
                return self._subschemas_by_uri[f"{uri}#{fragment}"]
            document = self._subschemas_by_uri[uri]
            return _Subschema(resolve_pointer(document.schema, fragment), document.pointer + fragment)
        except LookupError:
            reason = f"is {schema['$ref'][:200]!r}, which is not in this schema; external references are never fetched"
            raise SchemaLocation("$ref", pointer).make_error(reason) from None

    def _get_conjunction(self, schema: Any, pointer: str) -> Conjunction:
        """Return at most one formula for `schema`. Its operands are parsed later, which allows recursive schemas."""
        visited_ids = set()
        while self._is_alias(schema):
            if id(schema) in visited_ids:
                raise SchemaLocation("$ref", pointer).make_error("leads back to itself")
            visited_ids.add(id(schema))
            schema, pointer = self._resolve_ref(schema, pointer)
        if isinstance(schema, bool):
            return () if schema else (FALSE_SCHEMA,)
        if not isinstance(schema, dict):
            reason = f"is neither an object nor a boolean (its type is {get_json_type(schema)})"
            raise SchemaLocation("", pointer).make_error(reason)
        if _ASSERTIONS.isdisjoint(schema):
            return ()
        if id(schema) not in self._formulas:
            self._formulas[id(schema)] = SchemaFormula("and", SchemaLocation("", pointer))
            self._queue.append((schema, self._formulas[id(schema)]))
        return (self._formulas[id(schema)],)

    def _is_alias(self, schema: Any) -> bool:
        """Return whether `schema` is equivalent to the target of its `$ref`."""
        if not isinstance(schema, dict) or not isinstance(schema.get("$ref"), str) or is_nullable(schema):
            return False
        return self._ignores_ref_siblings or len(_ASSERTIONS & schema.keys()) == 1

    def _get_subschema(
        self, schema: dict[str, Any], location: SchemaLocation, keyword: str, *path: str | int
    ) -> Conjunction:
        """Return the subschema at `path` under `keyword`. An absent keyword allows any value."""
        value = schema.get(keyword)
        if value is None:
            return ()
        pointer = append_pointer(location.pointer, keyword)
        for segment in path:
            value = value[segment]
            pointer = append_pointer(pointer, segment)
        return self._get_conjunction(value, pointer)

    def _parse_keyword(self, schema: dict[str, Any], location: SchemaLocation) -> Iterator[SchemaFormula]:
        keyword = location.keyword
        value = schema[keyword]

        def get_operand(keyword: str, *path: str | int) -> SchemaFormula:
            return make_and(location, *self._get_subschema(schema, location, keyword, *path))

        if keyword in _UNSUPPORTED_KEYWORDS or (keyword in _DRAFT_3_KEYWORDS and self._draft == 3):
            if not (keyword.startswith("unevaluated") and value in (True, {})):
                raise location.make_error("cannot be enforced")
        elif keyword == "$ref":
            yield from self._get_conjunction(*self._resolve_ref(schema, location.pointer))
        elif keyword in ("allOf", "anyOf", "oneOf"):
            operands = [get_operand(keyword, index) for index in range(len(value))]
            if keyword == "oneOf" and not _has_only_distinct_constants(value):
                operands = make_mutually_exclusive(location, operands)
            yield SchemaFormula("and" if keyword == "allOf" else "or", location, operands)
            match schema.get("discriminator"):  # Pydantic requires this property even if it has a default
                case {"propertyName": str(key)}:
                    yield make_atom(location, TypeConstraint("object", discriminator_keys=(key,)))
        elif keyword == "not":
            yield SchemaFormula("not", location, [get_operand("not")])
        elif keyword == "if":
            yield make_conditional(location, get_operand("if"), get_operand("then"), get_operand("else"))
        elif keyword in _DEPENDENCY_KEYWORDS:
            for key, dependency in value.items():
                if isinstance(dependency, list | str):
                    consequent = parse_required(dependency, location)
                else:
                    consequent = get_operand(keyword, key)
                has_key = make_and(location, parse_type("object", location), parse_required([key], location))
                yield make_conditional(location, has_key, consequent, make_and(location))
        elif keyword in ("const", "enum"):
            yield self._parse_constants([value] if keyword == "const" else value, location)
        elif keyword in ("items", "prefixItems"):
            yield self._parse_items(schema, location)
        elif keyword == "properties":
            yield from self._parse_properties(schema, location)
        elif keyword in ("patternProperties", "additionalProperties"):
            yield from self._parse_undeclared_properties(schema, location)
        elif keyword == "propertyNames":
            satisfying = TypeConstraint("object", property_names=self._get_subschema(schema, location, keyword))
            violating = TypeConstraint("object", minimum=Decimal(1), unenforceable_keywords=(location,))
            yield make_atom(location, satisfying, violating)
        else:
            yield from parse_validation_keyword(schema, location)

    def _parse_constants(self, values: list[Any], location: SchemaLocation) -> SchemaFormula:
        if not values:
            raise location.make_error("is empty")
        values_by_type: dict[str, list[Any]] = {json_type: [] for json_type in JSON_TYPES}
        for value in values:
            if isinstance(value, float) and not math.isfinite(value):
                raise location.make_error(f"contains {value}, which is not finite")
            values_by_type[get_json_type(value)].append(value)
        containers = values_by_type.pop("object") + values_by_type.pop("array")
        atom = SchemaFormula("atom", location, violating=build_complement(values_by_type))
        for json_type, scalars in values_by_type.items():
            if scalars:
                atom.satisfying.append(TypeConstraint(json_type, allowed_values=tuple(scalars)))
        if not containers:
            return atom
        operands = [atom]
        for container in containers:
            operands += self._get_conjunction(_convert_const_to_schema(container), location.pointer)
        return SchemaFormula("or", location, operands)

    def _parse_items(self, schema: dict[str, Any], location: SchemaLocation) -> SchemaFormula:
        keyword = location.keyword
        prefix_items: list[Conjunction]
        if isinstance(schema[keyword], list):
            prefix_length = len(schema[keyword])
            prefix_items = [self._get_subschema(schema, location, keyword, index) for index in range(prefix_length)]
            additional_items = self._get_subschema(schema, location, "additionalItems") if keyword == "items" else ()
        else:
            prefix_length = len(schema.get("prefixItems") or ()) if self._draft >= 2020 else 0
            prefix_items = [()] * prefix_length
            additional_items = self._get_subschema(schema, location, keyword)
        violating = []
        for index, item_schema in enumerate(prefix_items):
            if item_schema:
                negated = ItemConstraints.from_index(index, negate_subschema(item_schema))
                violating.append(TypeConstraint("array", minimum=Decimal(index + 1), item_constraints=(negated,)))
        if additional_items:
            item = ViolatingItem(prefix_length, negate_subschema(additional_items))
            violating.append(TypeConstraint("array", minimum=Decimal(prefix_length + 1), violating_items=(item,)))
        constraints = ItemConstraints(tuple(prefix_items), additional_items)
        return make_atom(location, TypeConstraint("array", item_constraints=(constraints,)), *violating)

    def _parse_properties(self, schema: dict[str, Any], location: SchemaLocation) -> Iterator[SchemaFormula]:
        properties = {key: self._get_subschema(schema, location, "properties", key) for key in schema["properties"]}
        violating = []
        for key, property_schema in properties.items():
            if property_schema:
                negated = PropertyConstraints({key: negate_subschema(property_schema)})
                violating.append(TypeConstraint("object", property_constraints=(negated,), required_keys=(key,)))
        constraints = PropertyConstraints(properties)
        satisfying = TypeConstraint("object", property_constraints=(constraints,), declared_keys=tuple(properties))
        yield make_atom(location, satisfying, *violating)
        # `"required": true` inside a property is draft 3's syntax, which also occurs in schemas of later drafts.
        required_keys = [
            key
            for key, subschema in schema["properties"].items()
            if isinstance(subschema, dict) and subschema.get("required") is True
        ]
        if required_keys:
            yield parse_required(required_keys, location)

    def _parse_undeclared_properties(self, schema: dict[str, Any], location: SchemaLocation) -> Iterator[SchemaFormula]:
        """Parse `patternProperties` or `additionalProperties`."""
        keyword = location.keyword
        patterns = list(schema.get("patternProperties") or ())
        for pattern in patterns:
            validate_pattern(pattern, SchemaLocation("patternProperties", location.pointer))
        if keyword == "patternProperties":
            subschemas = {pattern: self._get_subschema(schema, location, keyword, pattern) for pattern in patterns}
            constraints = PropertyConstraints(pattern_properties=subschemas)
        else:
            constraints = PropertyConstraints(
                properties=dict.fromkeys(schema.get("properties") or (), ()),
                pattern_properties=dict.fromkeys(patterns, ()),
                additional_properties=self._get_subschema(schema, location, keyword),
            )
        if constraints.additional_properties or any(constraints.pattern_properties.values()):
            complex_keywords = (location,) if patterns else ()
            satisfying = TypeConstraint(
                "object", property_constraints=(constraints,), complex_keywords=complex_keywords
            )
            violating = TypeConstraint("object", minimum=Decimal(1), violating_properties=(constraints,))
            yield make_atom(location, satisfying, violating)


def _convert_const_to_schema(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "items": items, "minItems": len(value), "maxItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _has_only_distinct_constants(branches: list[Any]) -> bool:
    values = [branch.get("const") if isinstance(branch, dict) and "$ref" not in branch else None for branch in branches]
    return all(isinstance(value, str | int) for value in values) and len(set(values)) == len(values)


def _iter_children(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def _resolve_uri(base_uri: str, reference: str) -> tuple[str, str]:
    """Return the absolute URI of `reference` and its percent-decoded fragment."""
    if reference.startswith("#"):
        return base_uri, unquote(reference[1:])
    try:
        uri, fragment = urldefrag(urljoin(base_uri, reference))
    except ValueError:
        return reference, ""
    return uri, unquote(fragment)
