"""Removes the alternatives of a generated Lark grammar that cannot be completed."""

import heapq
import re
from collections import defaultdict

_MAX_SHORTEST_LENGTH = 500_000  # approximately in characters
_SYMBOL = re.compile(r"\b([rTj]\d+)(?:\)\{(\d+))?")  # a `LarkGrammarBuilder` symbol and its minimum repetition count


def prune_unproductive_rules(rules: dict[str, list[str]], terminal_min_lengths: dict[str, int]) -> dict[str, list[str]]:
    """Keep the alternatives that derive a text of at most `_MAX_SHORTEST_LENGTH` characters.

    Any other alternative is a dead end, or forces more text than a response can contain. This is Knuth's
    generalization of Dijkstra's algorithm to grammars.
    """
    min_lengths = dict(terminal_min_lengths)
    productive_alternatives: defaultdict[str, set[str]] = defaultdict(set)
    dependents: defaultdict[str, list[tuple[str, str, set[str]]]] = defaultdict(list)
    heap: list[tuple[int, str]] = []

    def evaluate_alternative(name: str, alternative: str) -> None:
        length = sum(int(count or 1) * (1 + min_lengths[symbol]) for symbol, count in _SYMBOL.findall(alternative))
        if length <= _MAX_SHORTEST_LENGTH:
            productive_alternatives[name].add(alternative)
            heapq.heappush(heap, (length, name))

    for name, alternatives in rules.items():
        for alternative in alternatives:
            unresolved = {symbol for symbol, _ in _SYMBOL.findall(alternative) if symbol not in terminal_min_lengths}
            for symbol in unresolved:
                dependents[symbol].append((name, alternative, unresolved))
            if not unresolved:
                evaluate_alternative(name, alternative)
    while heap:
        length, resolved_rule = heapq.heappop(heap)
        min_lengths.setdefault(resolved_rule, length)
        for name, alternative, unresolved in dependents.pop(resolved_rule, ()):
            unresolved.remove(resolved_rule)
            if not unresolved:
                evaluate_alternative(name, alternative)
    return {
        name: [alternative for alternative in alternatives if alternative in productive_alternatives[name]]
        for name, alternatives in rules.items()
        if name in productive_alternatives
    }
