"""Builds a grammar in llguidance's Lark syntax. Methods return expressions to use in further rules."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from actors.errors import RequestError

# The limit on all rules and subschemas together. Each subschema counts with its copy of the shared definitions.
MAX_GRAMMAR_BYTES = 8 * 2**20


class LarkBuilder:
    """`special_tag_ids` maps each tag that is a special token to its token id."""

    def __init__(self, special_tag_ids: dict[str, int]) -> None:
        self.lines: list[str] = []
        self.schema_names: dict[str, str] = {}  # by the schema's JSON text
        self._special_tag_ids = special_tag_ids
        self._tag_pattern = re.compile(f"({'|'.join(map(re.escape, special_tag_ids)) or '(?!)'})")
        self._names_by_definition: dict[str, str] = {}
        self._name_counter = itertools.count()
        self._total_size = 0

    def allocate_name(self, prefix: str = "r") -> str:
        """Return an unused name. In Lark, a lowercase `prefix` names a rule and an uppercase one a terminal."""
        return f"{prefix}{next(self._name_counter)}"

    def define_rule(self, body: str, options: str = "") -> str:
        return self._define_symbol("r", options, body)

    def define_terminal(self, body: str) -> str:
        return self._define_symbol("T", "", body)

    def define_schema(self, tool_name: str, schema: Any) -> str:
        """Register the JSON `schema` as a subgrammar, and return a reference to it."""
        schema_text = json.dumps(schema)
        self._check_size_limit(schema_text)
        name = f"tool{len(self.schema_names)}_{re.sub('[^A-Za-z0-9]', '_', tool_name)}"
        return "@" + self.schema_names.setdefault(schema_text, name)

    def define_free_text(self, excluded_tags: Iterable[str], quantifier: str = "*", excluded_start: str = "") -> str:
        """Define a terminal for text that contains none of `excluded_tags` and does not start with `excluded_start`.

        The parser sees only text, so a tag must be excluded even if it is generated as ordinary tokens.
        `excluded_start` is a regex, and `quantifier` bounds the number of characters.
        """
        body = f"/(?s:.{quantifier})/"
        tag_pattern = "|".join(map(escape_regex, excluded_tags))
        if tag_pattern:
            body += f" & ~/(?s:.*)({tag_pattern})(?s:.*)/"
        if excluded_start:
            body += rf" & ~/\s*({excluded_start})(?s:.*)/"
        return self.define_terminal(body)

    def format_literal(self, text: str) -> str:
        """Return an expression for `text`, in which special tokens are matched by id."""
        symbols = []
        for segment in self._split_at_tags(text):
            token_id = self._special_tag_ids.get(segment)
            symbols.append(quote_literal(segment) if token_id is None else f"<[{token_id}]>")
        return " ".join(symbols)

    def terminate_with(self, terminal: str, end_text: str) -> str:
        """Return an expression for `terminal` followed by `end_text`.

        The lexer is greedy and does not backtrack, so unbounded text and its terminator must form one lazy lexeme.
        """
        terminator = self._split_at_tags(end_text)[0]
        alternatives = [self.define_rule(f"{terminal} {quote_literal(terminator)}", options="[lazy]")]
        if terminator in self._special_tag_ids:
            alternatives.append(f"{terminal} {self.format_literal(terminator)}")
        return f"{join_alternatives(alternatives)} {self.format_literal(end_text.removeprefix(terminator))}"

    def _split_at_tags(self, text: str) -> list[str]:
        return [segment for segment in self._tag_pattern.split(text) if segment]

    def _define_symbol(self, prefix: str, options: str, body: str) -> str:
        """Return the name of the symbol with this definition, and add it if it is new."""
        self._check_size_limit(body)
        definition = prefix + options + body
        if definition not in self._names_by_definition:
            name = self.allocate_name(prefix)
            self._names_by_definition[definition] = name
            self.lines.append(f"{name}{options}: {body}")
        return self._names_by_definition[definition]

    def _check_size_limit(self, added_text: str) -> None:
        self._total_size += len(added_text)
        if self._total_size > MAX_GRAMMAR_BYTES:
            raise RequestError(f"The schemas in `tools` expand to more than {MAX_GRAMMAR_BYTES} bytes.", param="tools")


def quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def escape_regex(tag: str) -> str:
    """Escape the regex metacharacters that occur in the formats' tags."""
    return re.sub(r"[][|/]", r"\\\g<0>", tag).replace("\n", r"\n")


def join_alternatives(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"
