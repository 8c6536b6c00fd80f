"""Builds the Lark terminals for the strings and constants of a JSON schema."""

import json

from actors.grammar.json_schema.constraints import (
    ROOT_LOCATION,
    TypeConstraint,
)
from actors.grammar.json_schema.lexemes import serialize_json
from actors.grammar.json_schema.regex import MAX_FIXED_CHARS, translate_json_pattern

_HEX = "[0-9a-fA-F]"
_CODE_POINT = rf"[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
# CHAR allows every JSON escape. PLAIN allows one encoding per character, for text that is compared with a pattern or
# with a key.
CHARACTER_TERMINALS = rf"""
Q: "\""
CHAR: /[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u({_CODE_POINT})/
PLAIN: /[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])/
"""
_UNBOUNDED_COUNT = 10**7  # no output reaches this length, so a larger maximum is ignored


def is_enumerable(constraint: TypeConstraint) -> bool:
    return bool(constraint.allowed_values) or constraint.type in ("boolean", "null")


def get_length_bounds(constraint: TypeConstraint) -> tuple[int, int | None]:
    max_length = int(constraint.maximum) if constraint.maximum < _UNBOUNDED_COUNT else None
    return int(constraint.minimum.max(0)), max_length


def serialize_values(constraint: TypeConstraint) -> list[str]:
    """Return the JSON text of each value of an enumerable `constraint`."""
    values = constraint.allowed_values or ((True, False) if constraint.type == "boolean" else (None,))
    return [serialize_json(int(value) if True in constraint.integrality else value) for value in values]


def format_quantifier(min_count: int, max_count: int | None) -> str:
    return f"{{{min_count},{'' if max_count is None else max_count}}}"


def join_literals(texts: list[str]) -> str:
    max_length = max(map(len, texts))
    if max_length > MAX_FIXED_CHARS:
        raise ROOT_LOCATION.make_error(
            f"has a key or a constant of more than {MAX_FIXED_CHARS} characters (it has {max_length})"
        )
    return " | ".join(map(json.dumps, texts))


def build_string_terminal(constraint: TypeConstraint, suffix: str = "") -> str:
    """Return a terminal's definition for the quoted strings of `constraint`, each followed by `suffix`."""
    min_length, max_length = get_length_bounds(constraint)
    if constraint.patterns and min_length > MAX_FIXED_CHARS:
        raise constraint.complex_keywords[-1].make_error(
            f"requires {min_length} characters; the limit for a string with a pattern is {MAX_FIXED_CHARS}"
        )
    terminator = json.dumps('"' + suffix)
    has_required_pattern = any(must_match for _, must_match in constraint.patterns)
    if constraint.allowed_values:
        operands = [f"({join_literals([text + suffix for text in serialize_values(constraint)])})"]
    elif has_required_pattern and min_length == 0 and max_length is None:
        operands = []
    elif max_length == 0:
        operands = [f"(Q {terminator})"]
    else:
        character = "PLAIN" if constraint.patterns or constraint.excluded_strings or suffix else "CHAR"
        operands = [f"(Q {character}{format_quantifier(min_length, max_length)} {terminator})"]
    for pattern, must_match in constraint.patterns:
        complement = "" if must_match else "~"
        translation = translate_json_pattern(pattern, over_approximate=not must_match)
        operands.append(f"{complement}(Q /{translation}/ {terminator})")
    if constraint.excluded_strings:
        excluded_texts = [serialize_json(value) + suffix for value in constraint.excluded_strings]
        operands.append(f"~({join_literals(excluded_texts)})")
    return " & ".join(operands)
