"""Schemas as boolean formulas, and their reduction to a union of `TypeConstraint`s with no `allOf`, `not` or `$ref`.

Every step here is exact or over-approximates the set of values, so a constraint that is found to be unsatisfiable
is unsatisfiable. The Lark writer then under-approximates.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

from actors.errors import RequestError
from actors.grammar.json_schema.regex import matches_pattern

JSON_TYPES = ("object", "array", "string", "number", "boolean", "null")
INFINITY = Decimal("inf")
MAX_ALTERNATIVES = 1000
MAX_EXACT_FLOAT = 2**53  # from here on, a float cannot represent every integer

_JSON_TYPE_BY_CLASS = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}


def get_json_type(value: Any) -> str:
    return _JSON_TYPE_BY_CLASS.get(type(value), "null")


def to_decimal(number: float) -> Decimal:
    """Convert a float below `MAX_EXACT_FLOAT` to its shortest decimal form, and any other number exactly."""
    return Decimal(repr(number)) if abs(number) < MAX_EXACT_FLOAT else Decimal(number)


def deduplicate[T](items: Iterable[T]) -> tuple[T, ...]:
    """Return the distinct `items` in the order of their first occurrence."""
    return tuple(dict.fromkeys(items))


@dataclass(frozen=True)
class SchemaLocation:
    """A keyword of the schema at the JSON pointer `pointer`, or that schema itself if `keyword` is empty."""

    keyword: str
    pointer: str

    def make_error(self, reason: str) -> RequestError:
        subject = f'"{self.keyword}" at' if self.keyword else "the schema at"
        return RequestError(f"Cannot use this JSON schema: {subject} {self.pointer[:300]} {reason}.")


@dataclass(eq=False)
class SchemaFormula:
    """A boolean combination of `operands`, or an atom.

    An atom partitions values into `satisfying` and `violating`. A type that is in neither list satisfies it.
    """

    operator: Literal["and", "or", "not", "atom"]
    location: SchemaLocation
    operands: list["SchemaFormula"] = field(default_factory=list)
    satisfying: list["TypeConstraint"] = field(default_factory=list)
    violating: list["TypeConstraint"] = field(default_factory=list)

    @cached_property
    def constrained_types(self) -> set[str]:
        return {constraint.type for constraint in self.satisfying + self.violating}

    @cached_property
    def negation(self) -> "SchemaFormula":
        return self.operands[0] if self.operator == "not" else SchemaFormula("not", self.location, [self])


Conjunction = tuple[SchemaFormula, ...]  # the empty conjunction allows any value
ROOT_LOCATION = SchemaLocation("", "#")
FALSE_SCHEMA = SchemaFormula("or", ROOT_LOCATION)


def merge_conjunctions(*conjunctions: Conjunction) -> Conjunction:
    return deduplicate(itertools.chain(*conjunctions))


class PatternConstraint(NamedTuple):
    pattern: str
    must_match: bool


class ItemConstraints(NamedTuple):
    """One schema's constraints on an array's items."""

    prefix_items: tuple[Conjunction, ...]
    additional_items: Conjunction = ()

    @classmethod
    def from_index(cls, index: int, schema: Conjunction) -> "ItemConstraints":
        """Constrain only the item at `index`."""
        return cls(((),) * index + (schema,))

    def get_schema(self, index: int) -> Conjunction:
        return self.prefix_items[index] if index < len(self.prefix_items) else self.additional_items


class ViolatingItem(NamedTuple):
    """Some item at `start_index` or later satisfies `schema`, which is the negation of an `items` schema."""

    start_index: int
    schema: Conjunction


@dataclass(frozen=True, eq=False)
class PropertyConstraints:
    """One schema's constraints on an object's property values."""

    properties: dict[str, Conjunction] = field(default_factory=dict)
    pattern_properties: dict[str, Conjunction] = field(default_factory=dict)
    additional_properties: Conjunction = ()

    def get_schema_for_key(self, key: str) -> Conjunction:
        schemas = [schema for pattern, schema in self.pattern_properties.items() if matches_pattern(pattern, key)]
        if key in self.properties:
            schemas.insert(0, self.properties[key])
        return merge_conjunctions(*schemas) if schemas else self.additional_properties

    def get_schema_for_patterns(self, matched_patterns: tuple[str, ...]) -> Conjunction:
        """Return the schema of a key that is not in `properties` and matches exactly `matched_patterns`."""
        schemas = [
            self.pattern_properties[pattern] for pattern in matched_patterns if pattern in self.pattern_properties
        ]
        return merge_conjunctions(*schemas) if schemas else self.additional_properties


@dataclass(frozen=True, eq=False)
class TypeConstraint:
    """A set of values of one JSON type.

    Each field whose default is `()` lists conditions that all apply, so `intersect` concatenates it.
    """

    type: str
    # Inclusive bounds of a number, or of the length of a string, an array or an object.
    minimum: Decimal = -INFINITY
    maximum: Decimal = INFINITY
    allowed_values: tuple[Any, ...] | None = None  # the scalars of an `enum` or a `const`

    excluded_strings: tuple[str, ...] = ()
    patterns: tuple[PatternConstraint, ...] = ()
    integrality: tuple[bool, ...] = ()  # True requires an integer, and False a non-integer
    multiple_of: tuple[Decimal, ...] = ()
    item_constraints: tuple[ItemConstraints, ...] = ()
    unique_items: tuple[SchemaLocation, ...] = ()
    property_constraints: tuple[PropertyConstraints, ...] = ()
    declared_keys: tuple[str, ...] = ()
    required_keys: tuple[str, ...] = ()
    property_names: Conjunction = ()
    discriminator_keys: tuple[str, ...] = ()  # always generated, although a validator does not require them
    complex_keywords: tuple[SchemaLocation, ...] = ()  # reported if the constraint is too complex to enforce

    # Conditions that result from a negation, which the grammar under-approximates or cannot enforce.
    violating_items: tuple[ViolatingItem, ...] = ()
    violating_properties: tuple[PropertyConstraints, ...] = ()  # some property violates each of these
    unenforceable_keywords: tuple[SchemaLocation, ...] = ()
    requires_additional_property: bool = False  # set by the Lark writer, after the last intersection

    def intersect(self, other: "TypeConstraint") -> "TypeConstraint | None":
        """Return the intersection with `other`, which has the same type, or None if it is trivially empty."""
        changes: dict[str, Any] = {
            "minimum": max(self.minimum, other.minimum),
            "maximum": min(self.maximum, other.maximum),
        }
        for field_name, conditions in other.conditions_by_field.items():
            changes[field_name] = deduplicate(getattr(self, field_name) + conditions)
        intersection = replace(self, **changes)
        has_negative_length = intersection.maximum < 0 and self.type != "number"
        if intersection.minimum > intersection.maximum or has_negative_length or len(intersection.integrality) > 1:
            return None
        if self.allowed_values is None and other.allowed_values is None:
            return intersection
        values = self.allowed_values or other.allowed_values or ()
        if self.allowed_values and other.allowed_values:
            other_values = set(other.allowed_values)
            values = tuple(value for value in values if value in other_values)
        values = tuple(filter(intersection.accepts_value, values))
        return replace(intersection, allowed_values=values) if values else None

    @cached_property
    def conditions_by_field(self) -> dict[str, tuple[Any, ...]]:
        """The condition fields that are not empty."""
        return {name: getattr(self, name) for name in _CONDITION_FIELDS if getattr(self, name)}

    def accepts_value(self, value: Any) -> bool:
        """Return whether the scalar `value` satisfies every condition other than `allowed_values`."""
        if self.type == "string":
            return (
                all(matches_pattern(pattern, value) == must_match for pattern, must_match in self.patterns)
                and self.minimum <= len(value) <= self.maximum
                and value not in self.excluded_strings
            )
        if self.type == "number":
            number = to_decimal(value)
            is_integer = value % 1 == 0
            return (
                all(Fraction(number) % Fraction(divisor) == 0 for divisor in self.multiple_of)
                and self.minimum <= number <= self.maximum
                and all(is_integer == must_be_integer for must_be_integer in self.integrality)
            )
        return True

    def get_item_schema(self, index: int) -> Conjunction:
        return merge_conjunctions(*(constraints.get_schema(index) for constraints in self.item_constraints))

    def get_property_schema(self, key: str) -> Conjunction:
        return merge_conjunctions(*(constraints.get_schema_for_key(key) for constraints in self.property_constraints))

    def list_named_keys(self) -> tuple[str, ...]:
        """Return every key that a keyword names, in generation order."""
        constrained_keys = (key for constraints in self.property_constraints for key in constraints.properties)
        return deduplicate([*self.declared_keys, *self.required_keys, *constrained_keys])


_CONDITION_FIELDS = [definition.name for definition in dataclasses.fields(TypeConstraint) if definition.default == ()]


class ConstraintSolver:
    """Reduces conjunctions to disjunctive normal form, with memoization."""

    def __init__(self) -> None:
        self._alternatives: dict[Conjunction, list[TypeConstraint]] = {}
        self._is_unsatisfiable: dict[Conjunction, bool] = {}
        self._in_progress: set[Conjunction] = set()

    def get_alternatives(self, schema: Conjunction) -> list[TypeConstraint]:
        """Return constraints whose union contains every value of `schema`."""
        if schema not in self._alternatives:
            self._in_progress.add(schema)
            alternatives = [TypeConstraint(json_type) for json_type in JSON_TYPES]
            for formula in schema:
                alternatives = self._narrow_alternatives(alternatives, formula, is_satisfied=True)
            self._in_progress.discard(schema)
            self._alternatives[schema] = alternatives
        return self._alternatives[schema]

    def is_unsatisfiable(self, schema: Conjunction) -> bool:
        if schema not in self._is_unsatisfiable and schema not in self._in_progress:
            self._is_unsatisfiable[schema] = False  # the result of a recursive query for the same schema
            self._is_unsatisfiable[schema] = all(map(self._has_no_value, self.get_alternatives(schema)))
        return self._is_unsatisfiable.get(schema, False)

    def _has_no_value(self, constraint: TypeConstraint) -> bool:
        if constraint.type == "array":
            return constraint.minimum > 0 and self.is_unsatisfiable(constraint.get_item_schema(0))
        return any(self.is_unsatisfiable(constraint.get_property_schema(key)) for key in constraint.required_keys)

    def _narrow_alternatives(
        self, alternatives: list[TypeConstraint], formula: SchemaFormula, is_satisfied: bool
    ) -> list[TypeConstraint]:
        """Restrict `alternatives` to the values for which `formula` evaluates to `is_satisfied`."""
        if not alternatives:
            return alternatives
        if formula.operator == "not":
            return self._narrow_alternatives(alternatives, formula.operands[0], not is_satisfied)
        if is_satisfied:
            result = self._apply_formula(alternatives, formula, is_satisfied=True)
        else:
            # Splitting an alternative by each possible violation multiplies their number, so those that already
            # violate `formula`, which are the majority, are not split.
            result = []
            for constraint in alternatives:
                if all(map(self._has_no_value, self._apply_formula([constraint], formula, is_satisfied=True))):
                    result.append(constraint)
                else:
                    violations = self._apply_formula([constraint], formula, is_satisfied=False)
                    result += itertools.filterfalse(self._has_no_value, violations)
        if len(result) > MAX_ALTERNATIVES:
            raise formula.location.make_error(f"expands to {len(result)} alternatives; the limit is {MAX_ALTERNATIVES}")
        return result

    def _apply_formula(
        self, alternatives: list[TypeConstraint], formula: SchemaFormula, is_satisfied: bool
    ) -> list[TypeConstraint]:
        if formula.operator == "atom":
            return _apply_atom(alternatives, formula, is_satisfied)
        # By De Morgan's laws, a violated "or" is also a conjunction over its operands.
        is_conjunction = (formula.operator == "and") == is_satisfied
        if is_conjunction:
            for operand in formula.operands:
                alternatives = self._narrow_alternatives(alternatives, operand, is_satisfied)
            return alternatives
        union = []
        for operand in formula.operands:
            union += self._narrow_alternatives(alternatives, operand, is_satisfied)
        return _merge_alternatives(union)


def _apply_atom(alternatives: list[TypeConstraint], atom: SchemaFormula, is_satisfied: bool) -> list[TypeConstraint]:
    if is_satisfied:
        result = [constraint for constraint in alternatives if constraint.type not in atom.constrained_types]
        atom_constraints = atom.satisfying
    else:
        result = []
        atom_constraints = atom.violating
    for atom_constraint in atom_constraints:
        for constraint in alternatives:
            intersection = constraint.intersect(atom_constraint) if constraint.type == atom_constraint.type else None
            if intersection:
                result.append(intersection)
    return result


def _merge_alternatives(alternatives: list[TypeConstraint]) -> list[TypeConstraint]:
    """Remove duplicates, and merge each type's constants so that a long `oneOf` stays within `MAX_ALTERNATIVES`."""
    result = []
    values_by_type: dict[str, list[Any]] = {}
    for constraint in deduplicate(alternatives):
        if constraint.allowed_values and not constraint.unenforceable_keywords and not constraint.integrality:
            values_by_type.setdefault(constraint.type, []).extend(constraint.allowed_values)
        else:
            result.append(constraint)
    for json_type, values in values_by_type.items():
        result.append(TypeConstraint(json_type, allowed_values=deduplicate(values)))
    return result
