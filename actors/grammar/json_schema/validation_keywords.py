"""Parses the JSON Schema keywords that have no subschemas, such as `type`, `pattern` and `minimum`."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from actors.grammar.json_schema.constraints import (
    FALSE_SCHEMA,
    INFINITY,
    JSON_TYPES,
    MAX_EXACT_FLOAT,
    PatternConstraint,
    PropertyConstraints,
    SchemaFormula,
    SchemaLocation,
    TypeConstraint,
    to_decimal,
)
from actors.grammar.json_schema.formats import FORMAT_PATTERNS
from actors.grammar.json_schema.formula_builders import make_atom
from actors.grammar.json_schema.regex import PatternError, translate_json_pattern

TYPE_BY_LENGTH_KEYWORD = {
    **dict.fromkeys(("minLength", "maxLength"), "string"),
    **dict.fromkeys(("minItems", "maxItems"), "array"),
    **dict.fromkeys(("minProperties", "maxProperties"), "object"),
}
NUMBER_CLASSES = (int, float)


def parse_validation_keyword(schema: dict[str, Any], location: SchemaLocation) -> Iterator[SchemaFormula]:
    """Parse a keyword that has no subschemas."""
    keyword = location.keyword
    value = schema[keyword]
    if isinstance(value, float) and not math.isfinite(value):
        raise location.make_error(f"is {value}, which is not finite")
    if keyword == "type":
        yield parse_type(value, location)
    elif keyword == "required" and isinstance(value, list):
        yield parse_required(value, location)
    elif keyword == "pattern":
        validate_pattern(value, location)
        yield _parse_pattern(value, location)
    elif keyword == "format" and isinstance(value, str) and value in FORMAT_PATTERNS:
        yield _parse_pattern(f"^({FORMAT_PATTERNS[value]})$", location)
    elif keyword == "uniqueItems" and value:
        violating = TypeConstraint("array", minimum=Decimal(2), unenforceable_keywords=(location,))
        yield make_atom(location, TypeConstraint("array", unique_items=(location,)), violating)
    elif keyword == "multipleOf":
        if value <= 0:
            raise location.make_error(f"is {value}, which is not positive")
        satisfying = TypeConstraint("number", multiple_of=(to_decimal(value),), complex_keywords=(location,))
        yield make_atom(location, satisfying, TypeConstraint("number", unenforceable_keywords=(location,)))
    elif keyword.startswith(("min", "max", "exclusive")) and not isinstance(value, bool):
        yield _parse_bound(schema, location)


def _parse_pattern(pattern: str, location: SchemaLocation) -> SchemaFormula:
    def make_constraint(must_match: bool) -> TypeConstraint:
        return TypeConstraint(
            "string", patterns=(PatternConstraint(pattern, must_match),), complex_keywords=(location,)
        )

    # Drafts without `const` use an anchored literal instead, typically to discriminate the branches of a union.
    if re.fullmatch(r"\^[\w -]+\$", pattern):
        satisfying = TypeConstraint("string", allowed_values=(pattern[1:-1],))
    else:
        satisfying = make_constraint(must_match=True)
    return make_atom(location, satisfying, make_constraint(must_match=False))


def _parse_bound(schema: dict[str, Any], location: SchemaLocation) -> SchemaFormula:
    keyword = location.keyword
    value = schema[keyword]
    json_type = TYPE_BY_LENGTH_KEYWORD.get(keyword, "number")
    is_lower_bound = "min" in keyword.lower()
    direction = 1 if is_lower_bound else -1  # from the bound towards the valid values
    maximum_keyword = keyword.replace("min", "max").replace("Min", "Max")
    maximum = schema.get(maximum_keyword)
    if is_lower_bound and type(maximum) in NUMBER_CLASSES and value > maximum:
        raise location.make_error(f'is {value}, which exceeds "{maximum_keyword}" ({maximum})')

    if json_type != "number":
        if value < 0 or value % 1:
            raise location.make_error(f"is {value}, which is not a non-negative integer")
        last_valid = to_decimal(value)
        first_invalid = last_valid - direction
    elif keyword.startswith("exclusive") or schema.get("exclusive" + keyword.title()) is True:
        last_valid = _get_next_representable(value, direction)
        first_invalid = to_decimal(value)
    else:
        last_valid = to_decimal(value)
        first_invalid = _get_next_representable(value, -direction)

    if is_lower_bound:
        satisfying = TypeConstraint(json_type, minimum=last_valid, complex_keywords=(location,))
        violating = TypeConstraint(json_type, maximum=first_invalid)
    else:
        satisfying = TypeConstraint(json_type, maximum=last_valid)
        violating = TypeConstraint(json_type, minimum=first_invalid, complex_keywords=(location,))
    return make_atom(location, satisfying, violating)


def _get_next_representable(number: float, direction: int) -> Decimal:
    """Return the nearest value in `direction` (1 or -1) that a JSON parser distinguishes from `number`."""
    if abs(number) < MAX_EXACT_FLOAT:
        return to_decimal(math.nextafter(number, direction * math.inf))
    return Decimal(int(number) + direction)


def parse_type(value: Any, location: SchemaLocation) -> SchemaFormula:
    type_names = [value] if isinstance(value, str) else value
    for name in type_names:
        if name not in (*JSON_TYPES, "integer", "any"):
            raise location.make_error(f"must be among {', '.join(JSON_TYPES)} and integer, not {name!r:.100}")
    atom = SchemaFormula("atom", location)
    for json_type in JSON_TYPES:
        if json_type in type_names:
            continue
        if json_type == "number" and "integer" in type_names:
            atom.satisfying.append(TypeConstraint(json_type, integrality=(True,)))
            atom.violating.append(TypeConstraint(json_type, integrality=(False,)))
        elif "any" not in type_names:
            atom.violating.append(TypeConstraint(json_type))
    return atom


def parse_required(value: list[Any] | str, location: SchemaLocation) -> SchemaFormula:
    keys = [value] if isinstance(value, str) else value
    violating = []
    for key in keys:
        if not isinstance(key, str):
            raise location.make_error(f"must list strings, not {key!r:.100}")
        violating.append(TypeConstraint("object", property_constraints=(PropertyConstraints({key: (FALSE_SCHEMA,)}),)))
    return make_atom(location, TypeConstraint("object", required_keys=tuple(keys)), *violating)


def validate_pattern(pattern: str, location: SchemaLocation) -> None:
    try:
        translate_json_pattern(pattern)
    except PatternError as error:
        raise location.make_error(str(error)) from None


def build_complement(scalars_by_type: dict[str, list[Any]]) -> list[TypeConstraint]:
    """Return constraints whose union is every value that is not in `scalars_by_type`."""
    complement = [
        TypeConstraint("object"),
        TypeConstraint("array"),
        TypeConstraint("string", excluded_strings=tuple(scalars_by_type["string"])),
    ]
    minimum = -INFINITY
    for number in sorted(scalars_by_type["number"]):
        complement.append(TypeConstraint("number", minimum=minimum, maximum=_get_next_representable(number, -1)))
        minimum = _get_next_representable(number, 1)
    complement.append(TypeConstraint("number", minimum=minimum))
    for boolean in (True, False):
        if boolean not in scalars_by_type["boolean"]:
            complement.append(TypeConstraint("boolean", allowed_values=(boolean,)))
    if not scalars_by_type["null"]:
        complement.append(TypeConstraint("null"))
    return complement
