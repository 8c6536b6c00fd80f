"""The separators and lexeme boundaries of generated JSON.

llguidance's lexer is greedy and does not backtrack, so two alternatives with a common prefix must split it into the
same lexemes. The Lark writer, the tool call grammar and the draft proposer therefore share these definitions.
A property name and `KEY_SEPARATOR` form one lexeme.
"""

import json
import re
from typing import Any

KEY_SEPARATOR = ": "
ITEM_SEPARATOR = ", "
UNIQUE_ARRAY_MARKER = "!"  # occurs only in the probe grammar of `actors.grammar.unique_items`
STRING_PATTERN = r'"(?:[^"\\]|\\.)*+"'

_LEXEME = re.compile(f"{STRING_PATTERN}(?:{KEY_SEPARATOR})?|{ITEM_SEPARATOR}|.")


def serialize_json(value: Any) -> str:
    """Return the only serialization of the constant `value` that a grammar allows."""
    return json.dumps(value, ensure_ascii=False, separators=(ITEM_SEPARATOR, KEY_SEPARATOR))


def split_lexemes(text: str) -> list[str]:
    """Split `text`, a JSON fragment of strings and punctuation, into lexemes."""
    return _LEXEME.findall(text)
