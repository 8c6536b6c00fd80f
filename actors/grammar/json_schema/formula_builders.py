"""Constructors of `SchemaFormula` for the schema parser."""

from actors.grammar.json_schema.constraints import (
    Conjunction,
    SchemaFormula,
    SchemaLocation,
    TypeConstraint,
)


def negate_subschema(subschema: Conjunction) -> Conjunction:
    (formula,) = subschema
    return (formula.negation,)


def make_atom(location: SchemaLocation, satisfying: TypeConstraint, *violating: TypeConstraint) -> SchemaFormula:
    return SchemaFormula("atom", location, satisfying=[satisfying], violating=list(violating))


def make_and(location: SchemaLocation, *operands: SchemaFormula) -> SchemaFormula:
    return operands[0] if len(operands) == 1 else SchemaFormula("and", location, list(operands))


def make_mutually_exclusive(location: SchemaLocation, branches: list[SchemaFormula]) -> list[SchemaFormula]:
    """Combine each of `branches` with the negation of all the others."""
    return [
        make_and(location, branch, *(other.negation for other in branches if other is not branch))
        for branch in branches
    ]


def make_conditional(
    location: SchemaLocation, condition: SchemaFormula, consequent: SchemaFormula, alternative: SchemaFormula
) -> SchemaFormula:
    operands = [make_and(location, condition, consequent), make_and(location, condition.negation, alternative)]
    return SchemaFormula("or", location, operands)
