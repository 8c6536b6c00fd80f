"""Compiles a request's constraint into a grammar that has passed a random walk, or raises a `RequestError`."""

import functools
import json
import random
import re
from typing import Annotated

import msgspec
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark

from actors.errors import RequestError
from actors.grammar.choice_index import build_choice_index
from actors.grammar.json_proposer import SchemaHint
from actors.grammar.json_schema.lark_writer import LarkGrammarBuilder
from actors.grammar.json_schema.parser import parse_schema
from actors.grammar.json_schema.regex import PatternError, translate_full_match
from actors.grammar.vocabulary import Vocabulary
from actors.protocol.request import CompiledGrammar, GrammarSpec

_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=1_000_000,
    max_lexer_states=25_000,
    verbose_errors=False,
)
_Choices = Annotated[list[str], msgspec.Meta(min_length=1)]
# llguidance computes all forced text before it fills a mask. Under `/a+/ "ab"` that text is infinite, since the first
# lexeme consumes every "a". This would hang the step loop, so jump-forward decoding is off for a client's grammar.
_NO_FORCING_OPTION = '\n%llguidance {"no_forcing": true}'
_TOOL_PREFIX = re.compile(r"^tool\d+_(?=.)")  # precedes the tool's name in the name of its subgrammar
_GRAMMAR_WALK_TOKENS = 48
_TERMINAL_WALK_TOKENS = 24
# Strings, comments and regexes are matched first, so that their contents cannot match the other alternatives.
_LARK_LEXEME = re.compile(
    r'"(?:\\.|[^"\\\n])*+"'  # string
    r"|(?:#|//)[^\n]*"  # comment
    r"|/(?:\\.|[^/\\])++/"  # regex
    r"|<[^<>\s]+>"  # token reference
    r"|%\w+\s*"  # directive
    r"|\b(?:stop|max_tokens|temperature)\s*="  # rule attribute
    r"|&\s*~"  # difference
    r"|~(?!\s*\d)"  # complement, as opposed to a repetition count
)


def compile_grammar(spec: GrammarSpec, vocabulary: Vocabulary) -> CompiledGrammar:
    try:
        return _SpecCompiler(vocabulary).compile_spec(spec)
    except RecursionError:
        raise RequestError(
            'The schema or grammar is nested too deeply, or a "$ref" leads back to itself with no value between.'
        ) from None


class _SpecCompiler:
    """Accumulates the subgrammars, draft hints and named tokens of one spec."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._hints: list[SchemaHint] = []
        self._subgrammars: list[dict[str, str]] = []
        self._named_token_ids: list[int] = []
        self._probes_by_lark: dict[str, str] = {}

    def compile_spec(self, spec: GrammarSpec) -> CompiledGrammar:
        lark = self._translate_spec(spec)
        grammars = [{"lark_grammar": lark}, *self._subgrammars]
        definition = json.dumps({"grammars": grammars})
        try:
            if not _validate_by_random_walk(self._vocabulary, definition, _GRAMMAR_WALK_TOKENS):
                raise ValueError("no text matches it")
        except ValueError as error:
            raise RequestError(
                f"Cannot use this {'schema' if spec.grammar_type == 'json' else spec.grammar_type}: {error}"
            ) from None
        choice_index = (
            build_choice_index(_parse_choices(spec.text), self._vocabulary) if spec.grammar_type == "choice" else b""
        )
        return CompiledGrammar(
            definition,
            msgspec.msgpack.encode(self._hints),
            tuple(set(self._named_token_ids)),
            choice_index,
            self._build_probe_definition(grammars),
        )

    def _build_probe_definition(self, grammars: list[dict[str, str]]) -> str:
        if not self._probes_by_lark:
            return ""
        probes = []
        for grammar in grammars:
            lark = grammar["lark_grammar"]
            probes.append(grammar | {"lark_grammar": self._probes_by_lark.get(lark, lark)})
        return json.dumps({"grammars": probes})

    def _translate_spec(self, spec: GrammarSpec) -> str:
        if spec.grammar_type == "json":
            return self._translate_schema(spec.text)
        if spec.grammar_type in ("regex", "choice"):
            return _translate_regex_or_choice(spec)
        if spec.content_constraint:
            self._add_subgrammar("answer", self._translate_spec(spec.content_constraint))
        for name, schema_text in spec.schemas:
            self._add_subgrammar(name, self._translate_schema(schema_text, _TOOL_PREFIX.sub("", name)))
        lark = self._rewrite_lark(_convert_to_lark(spec.text))
        return lark if spec.is_server_generated else lark + _NO_FORCING_OPTION

    def _add_subgrammar(self, name: str, lark: str) -> None:
        self._subgrammars.append({"name": name, "lark_grammar": lark})

    def _translate_schema(self, schema_text: str, name: str = "") -> str:
        is_satisfiable = functools.partial(_validate_by_random_walk, self._vocabulary, max_tokens=_TERMINAL_WALK_TOKENS)
        grammar = LarkGrammarBuilder(is_satisfiable, self._hints).build_grammar(parse_schema(schema_text, name))
        if not grammar.probe_text:
            return grammar.text
        # Another subgrammar may have the same rules without `uniqueItems`, so a comment makes this text distinct.
        lark = f"{grammar.text}\n// probe {len(self._probes_by_lark)}"
        self._probes_by_lark[lark] = grammar.probe_text
        return lark

    def _rewrite_lark(self, lark: str) -> str:
        """Resolve token names, compile inline schemas, and reject syntax that relaxes a grammar or breaks rollback."""
        segments = []
        position = 0
        while match := _LARK_LEXEME.search(lark, position):
            segments.append(lark[position : match.start()])
            lexeme = match[0]
            position = match.end()
            if lexeme.startswith("<"):
                lexeme = self._resolve_token_reference(lexeme)
            elif lexeme.startswith(("%json", "%llguidance", "%regex")):
                lexeme, position = self._rewrite_directive(match)
            elif lexeme == "~":  # a bare complement also matches invalid UTF-8 and control tokens
                raise RequestError("Cannot use this grammar: `~` must follow `&`, as in `/(?s:.*)/ & ~/a/`.")
            elif lexeme[0].isalpha():
                raise RequestError(f"Cannot use this grammar: the attribute {lexeme.rstrip('= ')} is not supported.")
            segments.append(lexeme)
        segments.append(lark[position:])
        return "".join(segments)

    def _rewrite_directive(self, match: re.Match[str]) -> tuple[str, int]:
        """Return the replacement for a directive and its JSON argument, and the position after the argument."""
        directive = match[0].strip()
        try:
            argument, end = json.JSONDecoder().raw_decode(match.string, match.end())
        except ValueError:
            raise RequestError(f"Cannot use this grammar: {directive} is not followed by JSON.") from None
        if directive.startswith("%json"):
            name = f"inline-{len(self._subgrammars)}"
            self._add_subgrammar(name, self._translate_schema(json.dumps(argument), name))
            return f"@{name} ", end
        if directive.startswith("%llguidance") and argument:
            raise RequestError(f"Cannot use this grammar: %llguidance options are not supported ({argument!r:.100}).")
        return match.string[match.start() : end], end

    def _resolve_token_reference(self, reference: str) -> str:
        if reference in self._vocabulary.text_tags:
            return json.dumps(reference)
        if reference in self._vocabulary.control_token_ids:
            reference = f"<[{self._vocabulary.control_token_ids[reference]}]>"
        elif not reference.startswith("<["):
            raise RequestError(f"Cannot use this grammar: the model has no token {reference[:100]}.")
        if re.fullmatch(r"<\[[\d,]+\]>", reference):
            self._named_token_ids += map(int, re.findall(r"\d{1,9}", reference))
        return reference


def _convert_to_lark(text: str) -> str:
    """Convert `text` if it is GBNF, and return it unchanged otherwise."""
    if not re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", text):
        return text
    try:
        return gbnf_to_lark(text)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # `gbnf_to_lark` raises no more specific type
        raise RequestError(f"Cannot use this GBNF grammar: {str(error)[:300]}") from None


def _translate_regex_or_choice(spec: GrammarSpec) -> str:
    try:
        if spec.grammar_type == "regex":
            translate_full_match(spec.text)  # rejects a pattern such as `a)(b`, which is valid inside a group
            pattern = re.sub(r"(?s)^\(\?([is]+)\)(.*)", r"(?\1:\2)", spec.text)  # global flags are invalid there
        else:
            pattern = "|".join(map(re.escape, _parse_choices(spec.text)))
        return f"start: TEXT\nTEXT: /{translate_full_match(f'(?:{pattern})')}/"
    except PatternError as error:
        raise RequestError(f"Cannot use this {spec.grammar_type}: it {error}.") from None


def _parse_choices(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=_Choices)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The choices must be a list of one or more strings: {error}") from None


def _validate_by_random_walk(vocabulary: Vocabulary, definition: str, max_tokens: int) -> bool:
    """Return whether the grammar matches any text. Raise `ValueError` if it fails within `max_tokens` random tokens."""
    matcher = LLMatcher(vocabulary.tokenizer, definition, log_level=0, limits=_PARSER_LIMITS)
    rng = random.Random(0)
    num_tokens = 0
    while num_tokens < max_tokens and not matcher.is_stopped():
        mask = int.from_bytes(matcher.compute_bitmask(), "little") & ~(1 << vocabulary.eos_token_id)
        if not mask:
            break
        if num_tokens % 2 == 1:
            # Every second token closes the current string if possible, so that the walk gets past the first string.
            mask = mask & vocabulary.quote_token_mask or mask
        matcher.consume_token(_find_next_set_bit(mask, start=rng.randrange(mask.bit_length())))
        num_tokens += 1
    error = matcher.get_error().partition("\n")[0]
    if "NoExtensionBias" in error:
        if num_tokens:
            raise ValueError(f"it has a dead end: after {num_tokens} tokens, neither a token nor EOS is allowed")
        return False
    if error or not matcher.rollback(num_tokens):
        raise ValueError((error or matcher.get_error())[:300])
    return True


def _find_next_set_bit(mask: int, start: int) -> int:
    shifted_mask = mask >> start
    lowest_bit = shifted_mask & -shifted_mask
    return start + lowest_bit.bit_length() - 1
