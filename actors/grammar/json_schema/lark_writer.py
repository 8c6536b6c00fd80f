"""Builds the Lark grammar of a JSON schema. Every text that it accepts is valid, and every prefix can be completed.

llguidance's schema compiler lets `"\\u0061"` repeat the key `"a"` with another type, counts repeated keys towards
`minProperties`, and accepts numbers that round onto an exclusive bound. It also has no `not`, `if` or `dependencies`.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from actors.grammar.json_proposer import NO_HINT_INDEX, PropertyHint, SchemaHint
from actors.grammar.json_schema.constraints import (
    FALSE_SCHEMA,
    MAX_ALTERNATIVES,
    ROOT_LOCATION,
    Conjunction,
    ConstraintSolver,
    ItemConstraints,
    PatternConstraint,
    PropertyConstraints,
    TypeConstraint,
    deduplicate,
    merge_conjunctions,
)
from actors.grammar.json_schema.lexemes import ITEM_SEPARATOR, KEY_SEPARATOR, UNIQUE_ARRAY_MARKER, serialize_json
from actors.grammar.json_schema.numbers import build_multiple_of_rule, build_number_terminal
from actors.grammar.json_schema.pruning import prune_unproductive_rules
from actors.grammar.json_schema.regex import get_min_match_length
from actors.grammar.json_schema.terminals import (
    CHARACTER_TERMINALS,
    build_string_terminal,
    format_quantifier,
    get_length_bounds,
    is_enumerable,
    join_literals,
    serialize_values,
)

_COMMA = json.dumps(ITEM_SEPARATOR)
_ARRAY_END = '"]"'
_OBJECT_END = '"}"'
_VALUE_PREFIXES = {"object": "{", "array": "[", "string": '"', "number": "", "boolean": "true"}
_MAX_UNORDERED_ITEMS = 8  # unique items in any order need one rule per subset
_MAX_OVERLAPPING_PATTERNS = 4  # with more `patternProperties`, a generated key matches at most one
_FAIL_RULE = "r0"  # has no alternatives


class LarkGrammar(NamedTuple):
    text: str
    probe_text: str  # for `UniqueItemsFilter`; empty if the grammar alone enforces the schema


class _ValueRule(NamedTuple):
    name: str
    hint_index: int


class _Element(NamedTuple):
    """A property or an item that occurs at most once."""

    expression: str
    is_required: bool


class LarkGrammarBuilder:
    """Builds one grammar, and appends a draft hint for each of its subschemas to `hints`.

    `is_satisfiable` returns whether a Lark grammar matches any text, and raises `ValueError` if that is too costly.
    """

    def __init__(self, is_satisfiable: Callable[[str], bool], hints: list[SchemaHint]) -> None:
        self._is_satisfiable = is_satisfiable
        self._hints = hints
        self._solver = ConstraintSolver()
        self._rules: dict[str, list[str]] = {_FAIL_RULE: []}  # each rule's alternatives
        self._terminals_by_definition: dict[str, str] = {}
        self._terminal_min_lengths: dict[str, int] = {}
        self._value_rules: dict[Conjunction, _ValueRule] = {}
        self._schema_queue: list[Conjunction] = []
        self._unique_array_rules: list[str] = []  # each follows the `[` of an array that needs `UniqueItemsFilter`

    def build_grammar(self, root: Conjunction) -> LarkGrammar:
        start_rule = self._get_value_rule(root).name
        for schema in self._schema_queue:  # grows during the loop
            self._define_value_rule(schema)
        productive_rules = prune_unproductive_rules(self._rules, self._terminal_min_lengths)
        if start_rule not in productive_rules:
            location = ROOT_LOCATION
            for schema, rule in self._value_rules.items():  # breadth first, so the deepest cause is reported
                if rule.name not in productive_rules and _is_user_defined(schema):
                    location = schema[0].location
            raise location.make_error("allows no value that fits in a response")
        lines = [f"start: {start_rule}", CHARACTER_TERMINALS]
        for definition, symbol in self._terminals_by_definition.items():
            if symbol != _FAIL_RULE:
                lines.append(f"{symbol}: {definition}")
        marked_rules = {
            name: [*productive_rules[name], json.dumps(UNIQUE_ARRAY_MARKER)]
            for name in self._unique_array_rules
            if name in productive_rules
        }
        probe_text = _format_grammar(lines, productive_rules | marked_rules) if marked_rules else ""
        return LarkGrammar(_format_grammar(lines, productive_rules), probe_text)

    def _get_value_rule(self, schema: Conjunction) -> _ValueRule:
        """Return the rule for the values of `schema`. It is defined later, which allows recursive schemas."""
        if schema not in self._value_rules:
            self._value_rules[schema] = _ValueRule(self._add_rule([]), len(self._hints))
            self._hints.append(SchemaHint())
            self._schema_queue.append(schema)
        return self._value_rules[schema]

    def _add_rule(self, alternatives: list[str]) -> str:
        name = f"r{len(self._rules)}"
        self._rules[name] = alternatives
        return name

    def _add_terminal(self, definition: str | None, source: TypeConstraint | None = None, min_length: int = 1) -> str:
        """Return the symbol for `definition`, or `_FAIL_RULE` if it matches no text.

        Satisfiability is checked only with a `source`, whose keyword is reported if the check is too costly.
        """
        if definition is None:
            return _FAIL_RULE
        if definition in self._terminals_by_definition:
            return self._terminals_by_definition[definition]
        prefix = "j" if definition.startswith("%") else "T"  # `%json` is valid only in a rule, whose name is lowercase
        symbol = f"{prefix}{len(self._terminals_by_definition)}"
        try:
            if source and not self._is_satisfiable(f"start: {symbol}\n{symbol}: {definition}{CHARACTER_TERMINALS}"):
                symbol = _FAIL_RULE
        except ValueError:
            location = source.complex_keywords[-1] if source and source.complex_keywords else ROOT_LOCATION
            raise location.make_error("is too complex to enforce") from None
        self._terminals_by_definition[definition] = symbol
        if symbol != _FAIL_RULE:
            self._terminal_min_lengths[symbol] = min_length
        return symbol

    def _add_literals(self, texts: list[str]) -> str:
        return self._add_terminal(join_literals(texts), min_length=min(map(len, texts)))

    def _define_value_rule(self, schema: Conjunction) -> None:
        rule = self._value_rules[schema]
        hint = self._hints[rule.hint_index]
        constraints = self._solver.get_alternatives(schema)
        enforceable = [constraint for constraint in constraints if not constraint.unenforceable_keywords]
        if constraints and not enforceable and _is_user_defined(schema):
            location = constraints[0].unenforceable_keywords[0]
            raise location.make_error('cannot be enforced under "not", "if" or an overlapping "oneOf"')
        alternatives = []
        for constraint in enforceable:
            if constraint.type == "object":
                required_keys = constraint.required_keys + constraint.discriminator_keys
                for variant in self._expand_violations(replace(constraint, required_keys=required_keys)):
                    alternatives.append(self._build_object(variant, hint))
            elif constraint.type == "array":
                alternatives.append(self._build_array(constraint, hint))
            else:
                alternatives.append(self._build_scalar(constraint))
        self._rules[rule.name] = list(deduplicate(alternatives))
        hint.prefix = _predict_prefix(enforceable).encode() if schema else b'"'

    def _build_scalar(self, constraint: TypeConstraint) -> str:
        if is_enumerable(constraint):
            return self._add_literals(serialize_values(constraint))
        if constraint.type == "string":
            min_length, _ = get_length_bounds(constraint)
            match_lengths = [
                max(get_min_match_length(pattern), min_length)
                for pattern, must_match in constraint.patterns
                if must_match
            ]
            source = constraint if constraint.patterns or constraint.excluded_strings else None
            return self._add_terminal(build_string_terminal(constraint), source, max(match_lengths, default=1))
        if constraint.multiple_of:
            if False in constraint.integrality:
                return _FAIL_RULE
            return self._add_terminal(build_multiple_of_rule(constraint), constraint)
        is_bounded = constraint.minimum.is_finite() or constraint.maximum.is_finite()
        return self._add_terminal(build_number_terminal(constraint), constraint if is_bounded else None)

    def _build_array(self, constraint: TypeConstraint, hint: SchemaHint) -> str:
        # A violating item is generated at the first index at which it may occur.
        violations = tuple(ItemConstraints.from_index(*item) for item in constraint.violating_items)
        constraint = replace(constraint, item_constraints=constraint.item_constraints + violations)
        min_items, max_items = get_length_bounds(constraint)
        prefix_length = max((len(items.prefix_items) for items in constraint.item_constraints), default=0)
        is_unique = bool(constraint.unique_items) and max_items not in (0, 1)
        if is_unique and not prefix_length and (enum_array := self._build_unique_enum_array(constraint)):
            return enum_array
        item_rule = self._get_value_rule(constraint.get_item_schema(prefix_length))
        if hint.item_index == NO_HINT_INDEX:
            hint.item_index = item_rule.hint_index
        remainder = self._add_repetition(
            item_rule.name,
            min_count=min_items - prefix_length,
            max_count=None if max_items is None else max_items - prefix_length,
            prefix=_COMMA if prefix_length else "",
            terminator=_ARRAY_END,
        )
        for index in reversed(range(prefix_length)):
            alternatives = [_ARRAY_END] if index >= min_items else []
            if max_items is None or index < max_items:
                separator = f"{_COMMA} " if index else ""
                item = self._get_value_rule(constraint.get_item_schema(index)).name
                alternatives.append(f"{separator}{item} {remainder}")
            remainder = self._add_rule(alternatives)
        if is_unique:
            self._unique_array_rules.append(remainder)
        return f'"[" {remainder}'

    def _add_repetition(self, item: str, min_count: int, max_count: int | None, prefix: str, terminator: str) -> str:
        """Add a rule for a comma-separated list of `item` and then `terminator`. `prefix` precedes the first item."""
        alternatives = [terminator] if min_count <= 0 else []
        if max_count == 1:
            alternatives.append(f"{prefix} {item} {terminator}")
        elif max_count is None or max_count > 1:
            quantifier = format_quantifier(max(min_count - 1, 0), None if max_count is None else max_count - 1)
            alternatives.append(f"{prefix} {item} ({_COMMA} {item}){quantifier} {terminator}")
        return self._add_rule(alternatives)

    def _build_unique_enum_array(self, constraint: TypeConstraint) -> str | None:
        """Return None unless the items are constants, whose uniqueness a grammar can express."""
        item_alternatives = self._solver.get_alternatives(constraint.get_item_schema(0))
        enforceable = [alternative for alternative in item_alternatives if not alternative.unenforceable_keywords]
        if not all(map(is_enumerable, enforceable)):
            return None
        texts_by_value = {}
        for text in itertools.chain.from_iterable(map(serialize_values, enforceable)):
            value = json.loads(text)
            texts_by_value[isinstance(value, bool), value] = text  # in JSON, 1 equals 1.0 but not true
        items = [self._add_literals([text]) for text in texts_by_value.values()]
        min_items, max_items = get_length_bounds(constraint)
        if len(items) > _MAX_UNORDERED_ITEMS:
            elements = [_Element(item, is_required=False) for item in items]
            return '"[" ' + self._add_ordered_elements(elements, min_items, max_items, _ARRAY_END)
        remainders: dict[frozenset[str], str] = {}  # keyed by the items generated so far
        for count in reversed(range(len(items) + 1)):
            separator = _COMMA if count else ""
            for used_items in map(frozenset, itertools.combinations(items, count)):
                alternatives = [
                    f"{separator} {item} {remainders[used_items | {item}]}"
                    for item in items
                    if item not in used_items and count != max_items
                ]
                if count >= min_items:
                    alternatives.append(_ARRAY_END)
                remainders[used_items] = self._add_rule(alternatives)
        return f'"[" {remainders[frozenset()]}'

    def _expand_violations(self, constraint: TypeConstraint) -> list[TypeConstraint]:
        """Return a variant of `constraint` for each choice of the properties that cause its `violating_properties`."""
        variants = [constraint]
        for violated in constraint.violating_properties:
            variants = [expanded for variant in variants for expanded in self._iter_violations(variant, violated)]
            if len(variants) > MAX_ALTERNATIVES:
                location = (violated.additional_properties or (FALSE_SCHEMA,))[0].location
                raise location.make_error(
                    f'overlaps too many branches of "oneOf": {len(variants)} alternatives exceed {MAX_ALTERNATIVES}'
                )
        return variants

    def _iter_violations(self, constraint: TypeConstraint, violated: PropertyConstraints) -> Iterator[TypeConstraint]:
        """Yield subsets of `constraint` in which some property violates `violated`."""
        named_keys = constraint.list_named_keys()
        schemas_by_key = {
            key: violated.get_schema_for_key(key)
            for key in named_keys
            if not self._solver.is_unsatisfiable(constraint.get_property_schema(key))
        }
        for key in constraint.required_keys:
            combined_schema = merge_conjunctions(constraint.get_property_schema(key), schemas_by_key.get(key, ()))
            if self._solver.is_unsatisfiable(combined_schema):  # every value of `constraint` is already a violation
                yield constraint
                return
        for key, schema in schemas_by_key.items():
            for formula in schema:
                negated = PropertyConstraints({key: () if formula is FALSE_SCHEMA else (formula.negation,)})
                yield replace(
                    constraint,
                    property_constraints=(*constraint.property_constraints, negated),
                    required_keys=(*constraint.required_keys, key),
                )
        if violated.additional_properties and not violated.pattern_properties:
            # Alternatively there are additional properties, all of which are violations.
            (formula,) = violated.additional_properties
            negated = PropertyConstraints(
                properties=dict.fromkeys([*named_keys, *violated.properties], ()),
                additional_properties=() if formula is FALSE_SCHEMA else (formula.negation,),
            )
            yield replace(
                constraint,
                property_constraints=(*constraint.property_constraints, negated),
                requires_additional_property=True,
            )

    def _build_object(self, constraint: TypeConstraint, hint: SchemaHint) -> str:
        named_keys = constraint.list_named_keys()
        name_alternatives = self._solver.get_alternatives(constraint.property_names)
        key_constraints = [alternative for alternative in name_alternatives if alternative.type == "string"]
        elements = []
        for key in named_keys:
            schema = constraint.get_property_schema(key)
            is_required = key in constraint.required_keys
            if FALSE_SCHEMA in schema or not _is_key_allowed(key, key_constraints):
                if is_required:
                    return _FAIL_RULE
                continue
            key_lexeme = serialize_json(key) + KEY_SEPARATOR
            key_terminal = self._add_literals([key_lexeme])
            value_rule = self._get_value_rule(schema)
            elements.append(_Element(f"{key_terminal} {value_rule.name}", is_required))
            if is_required or key in constraint.declared_keys:
                hint.properties.setdefault(key_lexeme.encode(), PropertyHint(value_rule.hint_index, is_required))
        additional_properties: list[str] = []
        for key_constraint in key_constraints:
            additional_properties += self._iter_additional_properties(constraint, key_constraint, named_keys)
        min_properties, max_properties = get_length_bounds(constraint)
        if additional_properties and min_properties > len(elements) + 1:
            location = next(
                location
                for location in reversed(constraint.complex_keywords)
                if location.keyword in ("minProperties", "maxProperties")
            )
            raise location.make_error(
                f"cannot be enforced: it requires {min_properties} properties, {len(elements)} are declared, "
                "and additional keys could repeat"
            )
        return '"{" ' + self._add_ordered_elements(
            elements,
            min_properties,
            max_properties,
            _OBJECT_END,
            tail=self._add_rule(additional_properties) if additional_properties else None,
            requires_tail=constraint.requires_additional_property,
        )

    def _iter_additional_properties(
        self, constraint: TypeConstraint, key_constraint: TypeConstraint, named_keys: tuple[str, ...]
    ) -> Iterator[str]:
        """Yield an expression for each set of patterns that a key other than `named_keys` can match."""
        property_constraints = constraint.property_constraints
        patterns = deduplicate(pattern for entry in property_constraints for pattern in entry.pattern_properties)
        max_matches = len(patterns) if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 1
        for num_matches in range(max_matches + 1):
            for matched in itertools.combinations(patterns, num_matches):
                schema = merge_conjunctions(*(entry.get_schema_for_patterns(matched) for entry in property_constraints))
                if FALSE_SCHEMA in schema:
                    continue
                key_patterns = tuple(PatternConstraint(pattern, pattern in matched) for pattern in patterns)
                key = replace(
                    key_constraint,
                    patterns=key_constraint.patterns + key_patterns,
                    excluded_strings=key_constraint.excluded_strings + named_keys,
                )
                source = constraint if key.patterns or constraint.property_names else None
                key_terminal = self._add_terminal(build_string_terminal(key, KEY_SEPARATOR), source)
                yield f"{key_terminal} {self._get_value_rule(schema).name}"

    def _add_ordered_elements(
        self,
        elements: list[_Element],
        min_count: int,
        max_count: int | None,
        terminator: str,
        tail: str | None = None,
        requires_tail: bool = False,
    ) -> str:
        """Add a rule for a subsequence of `elements`, then any number of `tail`, then `terminator`.

        Repetitions of `tail` may have equal keys, so together they count as one towards `min_count`.
        """
        if max_count is not None and max_count >= len(elements) and not tail:
            max_count = None
        # The rules track the number of elements generated so far, and larger numbers are equivalent to this one.
        max_tracked_count = min(max(min_count, 1) if max_count is None else max_count, len(elements))
        # For each count, the rule that starts at the next element. The rules are built from the last element backwards.
        next_rules = {}
        for count in range(max_tracked_count + 1):
            if tail and count + 1 >= min_count and count != max_count:
                max_tail_count = None if max_count is None else max_count - count
                next_rules[count] = self._add_repetition(tail, 1, max_tail_count, prefix="", terminator=terminator)
            else:
                next_rules[count] = _FAIL_RULE
        can_terminate = not requires_tail

        def add_continuation(count: int) -> str:
            alternatives = [f"{_COMMA} {next_rules[count]}" if count else next_rules[count]]
            if can_terminate and count >= min_count:
                alternatives.append(terminator)
            return self._add_rule(alternatives)

        for index, element in reversed(list(enumerate(elements))):
            incremented_counts = [
                min(count + 1, max_tracked_count) for count in range(min(index, max_tracked_count) + 1)
            ]
            continuations = {count: add_continuation(count) for count in deduplicate(incremented_counts)}
            for count, incremented_count in enumerate(incremented_counts):
                alternatives = []
                if count != max_count:
                    alternatives.append(f"{element.expression} {continuations[incremented_count]}")
                if not element.is_required:
                    alternatives.append(next_rules[count])
                next_rules[count] = self._add_rule(alternatives)
            if element.is_required:
                can_terminate = False
        return add_continuation(0)


def _format_grammar(header_lines: list[str], rules: dict[str, list[str]]) -> str:
    return "\n".join(header_lines + [f"{name}: {' | '.join(alternatives)}" for name, alternatives in rules.items()])


def _is_user_defined(schema: Conjunction) -> bool:
    """Return whether `schema` consists of the request's subschemas, and not of formulas derived by negation."""
    return bool(schema) and all(formula.operator == "and" for formula in schema)


def _is_key_allowed(key: str, key_constraints: list[TypeConstraint]) -> bool:
    return any(
        constraint.accepts_value(key) and (not constraint.allowed_values or key in constraint.allowed_values)
        for constraint in key_constraints
    )


def _predict_prefix(alternatives: list[TypeConstraint]) -> str:
    """Return the likely prefix of a value of the first alternative that is not null."""
    for constraint in alternatives:
        if constraint.type != "null":
            return serialize_values(constraint)[0] if constraint.allowed_values else _VALUE_PREFIXES[constraint.type]
    return ""
