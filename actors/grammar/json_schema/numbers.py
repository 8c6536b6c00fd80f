"""JSON numbers in a range, as llguidance terminals.

The number of digits is limited, so that generation terminates and no parser rounds a number across a bound.
"""

import json
import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction

from actors.grammar.json_schema.constraints import TypeConstraint

_MAX_DIGITS = 20
_INTEGER_TEMPLATE = "(0|[1-9][0-9]{0,%d})"  # takes the maximum number of digits after the first
_FRACTION = rf"\.[0-9]{{1,{_MAX_DIGITS}}}"
_EXPONENT = "[eE][+-]?[0-9]{1,2}"
_NEGATIVE_EXPONENT_FORM = f"[1-9]({_FRACTION})?e-(0?[1-9]|[1-9][0-9])"  # from 1e-99 to 1
_NON_INTEGER = rf"{_INTEGER_TEMPLATE % 6}\.[0-9]{{0,7}}[1-9]"  # 15 digits at most, so no float rounds it to an integer
_MAX_MULTIPLE = 10**15
_MAX_DIVISOR = 9999  # without leading and trailing zeros; the automaton has one state per remainder


def build_number_terminal(constraint: TypeConstraint) -> str | None:
    """Return the terminal's definition, or None if the range is empty."""
    minimum = constraint.minimum
    maximum = constraint.maximum
    max_digits = _MAX_DIGITS
    for smallest_magnitude in (minimum, maximum.copy_negate()):
        if smallest_magnitude > 0:
            max_digits = max(max_digits, len(str(int(smallest_magnitude))))
    integer = _INTEGER_TEMPLATE % (max_digits - 1)
    if minimum.is_infinite() and maximum.is_infinite() and not constraint.integrality:
        return f"/-?{integer}({_FRACTION})?({_EXPONENT})?/"
    if True in constraint.integrality:
        magnitude = integer
    elif False in constraint.integrality:
        magnitude = _NON_INTEGER
    else:
        magnitude = f"{integer}|{_INTEGER_TEMPLATE % 14}{_FRACTION}"

    alternatives = []
    signed_ranges = [("", minimum, maximum), ('"-" ', maximum.copy_negate(), minimum.copy_negate())]
    for sign, min_magnitude, max_magnitude in signed_ranges:
        if max_magnitude < 0 or (sign and max_magnitude == 0):
            continue
        operands = [f"/{magnitude}/"]
        if min_magnitude > 0:
            operands.append(f"/{_build_lower_bound_regex(min_magnitude, is_exclusive=False)}/")
        elif sign:  # excludes negative zero
            operands.append(f"/{_build_lower_bound_regex(Decimal(0), is_exclusive=True)}/")
        if max_magnitude < 10**max_digits:
            operands.append(f"~/{_build_lower_bound_regex(max_magnitude.copy_abs(), is_exclusive=True)}/")
        alternatives.append(f"{sign}({' & '.join(operands)})")
        if not constraint.integrality and min_magnitude < Decimal("1e-99") and max_magnitude >= 1:
            alternatives.append(f"{sign}/{_NEGATIVE_EXPONENT_FORM}/")
    return " | ".join(alternatives) or None


def _build_lower_bound_regex(bound: Decimal, is_exclusive: bool) -> str:
    """Return a regex for the unsigned decimals above `bound`, and for `bound` itself unless `is_exclusive`."""
    rounding = ROUND_FLOOR if is_exclusive else ROUND_CEILING
    rounded_bound = bound.quantize(Decimal(10) ** -_MAX_DIGITS, rounding, Context(prec=9999))
    integer_part, _, fraction = f"{rounded_bound:f}".partition(".")
    fraction = fraction.rstrip("0")
    integer_patterns = [f"[0-9]{{{len(integer_part) + 1},}}"]
    for index, digit in enumerate(integer_part):
        if digit != "9":
            num_free_digits = len(integer_part) - index - 1
            integer_patterns.append(f"{integer_part[:index]}[{int(digit) + 1}-9][0-9]{{{num_free_digits}}}")
    if not is_exclusive and not fraction:
        integer_patterns.append(integer_part)
    fraction_patterns = [
        f"{fraction[:index]}[{int(digit) + 1}-9]" for index, digit in enumerate(fraction) if digit != "9"
    ]
    fraction_patterns.append(f"{fraction}0*[1-9]" if is_exclusive else fraction)
    return rf"({'|'.join(integer_patterns)})(\.[0-9]*)?|{integer_part}\.({'|'.join(fraction_patterns)})[0-9]*"


def build_multiple_of_rule(constraint: TypeConstraint) -> str | None:
    """Return a `%json` rule, or None if the range contains no multiple.

    Only llguidance's schema compiler can build the automaton for divisibility.
    """
    divisors = list(map(Fraction, constraint.multiple_of))
    if True in constraint.integrality:
        divisors.append(Fraction(1))
    step = Fraction(
        math.lcm(*(divisor.numerator for divisor in divisors)),
        math.gcd(*(divisor.denominator for divisor in divisors)),
    )
    limit = Fraction(_MAX_MULTIPLE, step.denominator)
    lower_bound = -limit if constraint.minimum < -limit else Fraction(constraint.minimum)
    upper_bound = limit if constraint.maximum > limit else Fraction(constraint.maximum)
    minimum = math.ceil(lower_bound / step) * step
    maximum = math.floor(upper_bound / step) * step
    if minimum > maximum:
        return None
    significand = int(str(step * 10**_MAX_DIGITS).strip("0").partition("/")[0])
    if significand > _MAX_DIVISOR:
        location = next(location for location in constraint.complex_keywords if location.keyword == "multipleOf")
        raise location.make_error(f"has too many digits: its significand {significand} exceeds {_MAX_DIVISOR}")
    is_integer = step.denominator == 1
    convert = int if is_integer else float
    schema = {
        "type": "integer" if is_integer else "number",
        "minimum": convert(minimum),
        "maximum": convert(maximum),
        "multipleOf": convert(step),
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"
