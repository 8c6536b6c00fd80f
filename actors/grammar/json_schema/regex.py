"""Translates regular expressions for llguidance, whose dialect has no search, no anchors and no JSON escapes.

Validators disagree on what `\\w`, `\\d`, `\\s`, `.` and `$` match. By default a translation under-approximates: it
matches only what both ECMAScript and Python match. With `over_approximate`, which is for text that must not match,
it matches what either does.

A translation is inserted between the slashes of a Lark terminal, since look-ahead needs Lark's `&` and `~`.
"""

import functools
import json
import re
from dataclasses import dataclass, field, replace
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal, NamedTuple

import regex

# llguidance computes all forced text within one engine step, and the compiler's random walk may not reach that text.
MAX_FIXED_CHARS = 20_000


class _CharacterClass(NamedTuple):
    ascii: str
    unicode: str


_ANY_CHARACTER = r"[\x00-\U0010ffff]"
_JSON_ESCAPED_CHARACTERS = '"\\' + "".join(map(chr, range(32)))
_CHARACTER_CLASSES = {
    "DIGIT": _CharacterClass(ascii="0-9", unicode=r"\p{Nd}"),
    "WORD": _CharacterClass(ascii="0-9a-zA-Z_", unicode=r"\p{L}\p{N}_"),
    "SPACE": _CharacterClass(ascii=r"\t-\r\x20", unicode=r"\s\x1c-\x1f\ufeff"),
}
_UNSUPPORTED_OPCODE_DESCRIPTIONS = {
    "GROUPREF": "a back-reference",
    "AT": "a word boundary or an inner anchor",
    **dict.fromkeys(("ASSERT", "ASSERT_NOT"), "look-behind, or look-ahead in a group that repeats or is not last"),
}
# Python's parser has no \p{...}, so each one is replaced by a private-use code point, counted from this one.
_FIRST_PLACEHOLDER = 0x10F000
_ECMASCRIPT_SYNTAX = re.compile(
    r"(?P<unicode_property>\\[pP]\{[\w=]+\})"
    r"|(?P<class_before_dash>\\[dwsDWS])-"
    r"|\\u\{(?P<code_point>\w+)\}"
    r"|\\c(?P<control_letter>[a-zA-Z])"
    r"|\\."
    r"|(?P<any_character>\[\^\])"
    r"|(?P<named_group>\(\?<\w+>)",
    re.DOTALL,
)

# What is adjacent to one side of a subpattern: any text, the boundary of the string, or another subpattern.
Boundary = Literal["unanchored", "anchored", "inner"]


class PatternError(ValueError):
    """The message is a predicate whose subject is the pattern, such as "uses a back-reference"."""


@functools.lru_cache(maxsize=1024)
def translate_json_pattern(pattern: str, over_approximate: bool = False) -> str:
    """Return a regex for the strings that contain a match of `pattern`, as `json.dumps` writes them between quotes."""
    return _RegexTranslator(in_json=True, over_approximate=over_approximate).translate_pattern(pattern, "unanchored")


def translate_full_match(pattern: str) -> str:
    return _RegexTranslator(in_json=False, over_approximate=False).translate_pattern(pattern, "anchored")


def get_min_match_length(pattern: str) -> int:
    min_length, _ = _parser.parse(_to_python_syntax(pattern, unicode_properties=[])).getwidth()
    return int(min_length)


def matches_pattern(pattern: str, text: str) -> bool:
    """Return whether `text` contains a match of `pattern`."""
    return regex.search(_to_python_syntax(pattern, unicode_properties=None), text) is not None


def _to_python_syntax(pattern: str, unicode_properties: list[str] | None) -> str:
    """Rewrite ECMAScript-only syntax. If `unicode_properties` is a list, each `\\p{...}` is moved to it."""

    def rewrite_escape(match: re.Match[str]) -> str:
        if match["unicode_property"] and unicode_properties is not None:
            unicode_properties.append(match["unicode_property"])
            return chr(_FIRST_PLACEHOLDER + len(unicode_properties) - 1)
        if match["code_point"]:
            return f"\\U{match['code_point']:0>8}"
        if match["control_letter"]:
            return f"\\x{ord(match['control_letter']) % 32:02x}"
        if match["class_before_dash"]:
            return match["class_before_dash"] + r"\-"
        if match["any_character"]:
            return r"[\s\S]"
        return "(" if match["named_group"] else match[0]

    return _ECMASCRIPT_SYNTAX.sub(rewrite_escape, pattern)


class _Node(NamedTuple):
    """A node of `re._parser`'s syntax tree."""

    opcode: str
    argument: Any

    def is_anchor(self, *anchor_names: str) -> bool:
        return self.opcode == "AT" and str(self.argument) in anchor_names


def _to_nodes(subpattern: Any) -> list[_Node]:
    return [_Node(str(opcode), argument) for opcode, argument in subpattern]


@dataclass
class _RegexTranslator:
    in_json: bool
    over_approximate: bool
    flags: int = 0
    parser_state: Any = None
    unicode_properties: list[str] = field(default_factory=list)

    def translate_pattern(self, pattern: str, boundary: Boundary) -> str:
        try:
            tree = _parser.parse(_to_python_syntax(pattern, self.unicode_properties))
            self.parser_state = tree.state
            translator = self._copy_with_flags(tree.state.flags, removed_flags=0)
            return translator._translate_sequence(list(tree), boundary, boundary) or "(?:)"
        except (re.error, regex.error, OverflowError) as error:
            raise PatternError(f"is not a valid regular expression ({error})") from None

    def _copy_with_flags(self, added_flags: int, removed_flags: int) -> "_RegexTranslator":
        if added_flags & (re.MULTILINE | re.ASCII):
            raise PatternError("uses the flag m or a, which cannot be enforced")
        return replace(self, flags=(self.flags | added_flags) & ~removed_flags)

    def _translate_sequence(self, items: list[Any], left: Boundary, right: Boundary) -> str:
        """Translate a concatenation. `items` are `re._parser`'s (opcode, argument) pairs."""
        min_length, _ = _parser.SubPattern(self.parser_state, items).getwidth()
        if min_length > MAX_FIXED_CHARS:
            raise PatternError(f"requires at least {min_length} characters; the limit is {MAX_FIXED_CHARS}")
        nodes = _to_nodes(items)
        while left != "inner" and nodes and nodes[0].is_anchor("AT_BEGINNING", "AT_BEGINNING_STRING"):
            nodes = nodes[1:]
            items = items[1:]
            left = "anchored"
        lookahead_index = _find_lookahead(nodes) if right != "inner" else None
        if lookahead_index is not None:
            return self._translate_lookahead(items, lookahead_index, left, right)
        suffix = ""
        while right != "inner" and nodes and nodes[-1].is_anchor("AT_END", "AT_END_STRING"):
            nodes.pop()
            right = "anchored"
            if self.over_approximate:  # Python's `$` also matches before a trailing newline
                suffix = _translate_character(r"[\n]", ignore_case=False, in_json=self.in_json) + "?"
        if not nodes:
            return self._build_padding("unanchored" if "unanchored" in (left, right) else "anchored") + suffix
        translations = []
        for index, node in enumerate(nodes):
            node_left: Boundary = left if index == 0 else "inner"
            node_right: Boundary = right if index == len(nodes) - 1 else "inner"
            translations.append(self._translate_node(node, node_left, node_right))
        return "".join(translations) + suffix

    def _translate_lookahead(self, items: list[Any], index: int, left: Boundary, right: Boundary) -> str:
        """Translate `items`, where `items[index]` is a look-ahead, by intersecting it with the items after it."""
        opcode, (_, body) = items[index]
        is_negated = str(opcode) == "ASSERT_NOT"
        start: Boundary = "anchored" if left == "anchored" and index == 0 else "inner"
        body_translator = replace(self, over_approximate=self.over_approximate != is_negated)
        assertion = body_translator._translate_sequence(list(body), start, "unanchored")
        remainder = self._translate_sequence(items[index + 1 :], start, right)
        complement = "~" if is_negated else ""
        intersection = _embed_lark_expression(f"/{remainder}(?:)/ & {complement}/{assertion}(?:)/")
        return self._translate_sequence(items[:index], left, "inner") + intersection

    def _translate_alternation(self, branches: list[Any], left: Boundary, right: Boundary) -> str:
        translations = [self._translate_sequence(list(branch), left, right) for branch in branches]
        # A literal slash is written as a code point, so any slash here belongs to an embedded Lark expression.
        if any("/" in translation for translation in translations):
            return _embed_lark_expression(" | ".join(f"/{translation}(?:)/" for translation in translations))
        return f"(?:{'|'.join(translations)})"

    def _translate_node(self, node: _Node, left: Boundary, right: Boundary) -> str:
        opcode, argument = node
        ignore_case = bool(self.flags & re.IGNORECASE)
        if opcode == "BRANCH":
            _, branches = argument
            return self._translate_alternation(branches, left, right)
        if opcode == "SUBPATTERN":
            _, added_flags, removed_flags, body = argument
            return self._copy_with_flags(added_flags, removed_flags)._translate_sequence(list(body), left, right)
        if opcode in ("MAX_REPEAT", "MIN_REPEAT"):
            min_count, max_count, body = argument
            if (min_count, max_count) == (0, 1) and re.search("AT_|ASSERT", str(body)):
                # Anchors and look-ahead need `left` and `right`, which a repetition cannot pass on.
                return self._translate_alternation([body, []], left, right)
            upper_limit = "" if max_count == _parser.MAXREPEAT else max_count
            text = f"(?:{self._translate_sequence(list(body), 'inner', 'inner')}){{{min_count},{upper_limit}}}"
        elif opcode == "LITERAL" and argument < 128 and chr(argument).isalnum() and not ignore_case:
            text = chr(argument)
        elif opcode in ("LITERAL", "NOT_LITERAL", "IN", "ANY"):
            text = _translate_character(self._build_character_class(node), ignore_case, self.in_json)
        else:
            description = _UNSUPPORTED_OPCODE_DESCRIPTIONS.get(opcode, opcode.lower().replace("_", " "))
            raise PatternError(f"uses {description}, which cannot be enforced")
        return self._build_padding(left) + text + self._build_padding(right)

    def _build_padding(self, boundary: Boundary) -> str:
        if boundary != "unanchored":
            return ""
        return _translate_character(_ANY_CHARACTER, ignore_case=False, in_json=self.in_json) + "*"

    def _build_character_class(self, node: _Node) -> str:
        if node.opcode == "ANY":
            if self.flags & re.DOTALL:
                return _ANY_CHARACTER
            return r"[^\n]" if self.over_approximate else r"[^\n\r\u2028\u2029]"
        members = _to_nodes(node.argument) if node.opcode == "IN" else [_Node("LITERAL", node.argument)]
        is_negated = node.opcode == "NOT_LITERAL" or members[0].opcode == "NEGATE"
        categories = {str(member.argument) for member in members if member.opcode == "CATEGORY"}
        if not is_negated and any(category.replace("_", "_NOT_") in categories for category in categories):
            return _ANY_CHARACTER  # such as [\s\S]
        over_approximate = self.over_approximate != is_negated
        body = "".join(
            self._translate_class_member(member, over_approximate) for member in members if member.opcode != "NEGATE"
        )
        if not body:  # the class has only surrogates
            return _ANY_CHARACTER if is_negated else f"[^{_ANY_CHARACTER}]"
        return _format_class(body, is_negated)

    def _translate_class_member(self, member: _Node, over_approximate: bool) -> str:
        opcode, argument = member
        if opcode == "CATEGORY":
            _, _, class_name = str(argument).rpartition("_")
            is_negated = "NOT" in str(argument)
            # A regex constraint is in Python's dialect, where `\w` matches every script.
            is_unicode = over_approximate != is_negated or (class_name == "WORD" and not self.in_json)
            character_class = _CHARACTER_CLASSES[class_name]
            return _format_class(character_class.unicode if is_unicode else character_class.ascii, is_negated)
        if opcode == "LITERAL" and 0 <= argument - _FIRST_PLACEHOLDER < len(self.unicode_properties):
            return self.unicode_properties[argument - _FIRST_PLACEHOLDER]
        first, last = argument if opcode == "RANGE" else (argument, argument)
        non_surrogate_ranges = [(first, min(last, 0xD7FF)), (max(first, 0xE000), last)]
        return "".join(f"\\U{start:08x}-\\U{end:08x}" for start, end in non_surrogate_ranges if start <= end)


def _find_lookahead(nodes: list[_Node]) -> int | None:
    """Return the index of the first look-around assertion in `nodes`, or None if there is none or it looks behind."""
    for index, node in enumerate(nodes):
        if node.opcode in ("ASSERT", "ASSERT_NOT"):
            direction, _ = node.argument
            return index if direction >= 0 else None
    return None


def _format_class(body: str, is_negated: bool) -> str:
    return f"[^{body}]" if is_negated else f"[{body}]"


def _embed_lark_expression(expression: str) -> str:
    """Close the enclosing regex literal, insert the Lark `expression`, and open another regex literal."""
    return f"(?:)/ ({expression}) /(?:)"


@functools.lru_cache(maxsize=4096)
def _translate_character(character_class: str, ignore_case: bool, in_json: bool) -> str:
    """Return a regex for one character of `character_class`. If `in_json`, it matches the character's JSON escape."""
    flag = "i" if ignore_case else ""
    escaped_characters = regex.findall(f"(?V1){character_class}", _JSON_ESCAPED_CHARACTERS) if in_json else []
    if not escaped_characters:
        return f"(?{flag}:{character_class})"
    escapes = "|".join(re.escape(json.dumps(character)[2:-1]) for character in escaped_characters)
    return rf'(?:(?{flag}:[{character_class}&&[^"\\\x00-\x1f]])|\\(?:{escapes}))'
