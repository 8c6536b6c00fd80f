"""Queries on a tool's JSON schema, for prompts, the parser and grammars. All of them tolerate a malformed schema."""

import json
import re
import secrets
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from actors.grammar.json_schema.constraints import JSON_TYPES, get_json_type
from actors.grammar.json_schema.parser import is_nullable
from actors.grammar.json_schema.pointer import resolve_pointer
from actors.grammar.json_schema.regex import MAX_FIXED_CHARS

ALL_JSON_TYPES = frozenset(JSON_TYPES)
# The root keywords that a subschema needs in order to be compiled separately.
CONTEXT_KEYWORDS = ("$schema", "$defs", "definitions")
# Gemma 4's template omits a property that is named like a schema keyword. This suffix is appended to such a name
# before rendering, and removed from the rendered prompt.
RESERVED_NAME_SUFFIX = "!" + secrets.token_hex(16)

_RESERVED_NAMES = ("description", "type", "properties", "required", "nullable")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "additionalProperties", "oneOf", "anyOf", "allOf"}
_MAX_DEPTH = 64  # of references and combinators, in `get_json_types`
_MAX_BRANCHES = 64  # a union is expanded again for each property that uses it, so a larger one is not expanded
_MAX_INLINING_GROWTH = 8  # as a multiple of the schema's size; nested references would otherwise grow exponentially
_UNBOUNDED = 2**31


class ToolSchema:
    """The schema of a tool's parameters. Types are memoized by node, so a shared definition is visited once."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self._json_types_by_node_id: dict[int, frozenset[str]] = {}

    def resolve_ref(self, reference: Any) -> Any:
        """Return the node at the JSON pointer `reference`, or None if this schema has no such node."""
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        try:
            return resolve_pointer(self.root, unquote(reference[1:]))
        except LookupError:
            return None

    @cached_property
    def properties(self) -> dict[str, Any]:
        """The schema of each declared argument, including those behind `$ref`, `allOf`, `anyOf` and `oneOf`."""
        properties: dict[str, Any] = {}
        queue = [self.root]
        visited_ids = set()
        for node in queue:
            if not isinstance(node, dict) or id(node) in visited_ids:
                continue
            visited_ids.add(id(node))
            if isinstance(node.get("properties"), dict):
                for name, property_schema in node["properties"].items():
                    properties.setdefault(name, property_schema)
            queue += [self.resolve_ref(node.get("$ref")), *_get_list_items(node, "allOf", "anyOf", "oneOf")]
        return properties

    def get_json_types(self, node: Any, depth: int = 0) -> frozenset[str]:
        """Return the JSON types that an instance of `node` may have. "integer" is reported as "number"."""
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ALL_JSON_TYPES
        if id(node) not in self._json_types_by_node_id:
            self._json_types_by_node_id[id(node)] = self._compute_json_types(node, depth) or ALL_JSON_TYPES
        return self._json_types_by_node_id[id(node)]

    def _compute_json_types(self, node: dict[str, Any], depth: int) -> frozenset[str]:
        type_names = _get_list_items(node, "type") or [node.get("type")]
        declared_types = ALL_JSON_TYPES & {"number" if name == "integer" else str(name) for name in type_names}
        json_types = declared_types or ALL_JSON_TYPES
        values = [node["const"]] if "const" in node else _get_list_items(node, "enum")
        if values:
            json_types &= set(map(get_json_type, values))
        for subschema in [self.resolve_ref(node.get("$ref")), *_get_list_items(node, "allOf")]:
            json_types &= self.get_json_types(subschema, depth + 1)
        branches = _get_list_items(node, "anyOf", "oneOf")
        if branches:
            json_types &= {json_type for branch in branches for json_type in self.get_json_types(branch, depth + 1)}
        if is_nullable(node):
            json_types |= {"null"}
        return json_types

    def expand_union(self, node: Any) -> list[Any]:
        """Return schemas whose union is `node`, by expanding `$ref`, `anyOf` and lists of types."""
        queue = [node]
        branches = []
        visited_ids = set()
        for subschema in queue:
            if len(queue) > _MAX_BRANCHES:
                return [node]
            if id(subschema) in visited_ids:
                continue
            visited_ids.add(id(subschema))
            keywords = get_constraint_keywords(subschema) if isinstance(subschema, dict) else set()
            target = self.resolve_ref(subschema["$ref"]) if keywords == {"$ref"} else None
            if target is not None:
                queue.append(target)
            elif keywords == {"anyOf"} and _get_list_items(subschema, "anyOf"):
                queue += subschema["anyOf"]
            elif keywords == {"type"} and _get_list_items(subschema, "type"):
                branches += [{"type": type_name} for type_name in subschema["type"]]
            else:
                branches.append(subschema)
        return branches or [node]

    def inline_refs(self) -> Any:
        """Return a copy for templates that render a schema in a notation with no `$ref` or `anyOf`.

        References are replaced by their targets, a union with null becomes `nullable`, and `anyOf` becomes `oneOf`.
        """
        remaining_size = _MAX_INLINING_GROWTH * len(str(self.root))

        def inline_node(node: Any, ancestor_ids: tuple[int, ...]) -> Any:
            nonlocal remaining_size
            if isinstance(node, list):
                return [inline_node(item, ancestor_ids) for item in node]
            if not isinstance(node, dict):
                return node
            siblings = {key: value for key, value in node.items() if key not in ("$ref", "allOf", "anyOf")}
            target = self.resolve_ref(node.get("$ref"))
            if isinstance(target, dict) and id(target) not in ancestor_ids and remaining_size > 0:
                remaining_size -= len(str(target))
                return inline_node(target | siblings, (*ancestor_ids, id(target)))
            branches = _get_list_items(node, "allOf", "anyOf")
            non_null_branches = [branch for branch in branches if branch != {"type": "null"}]
            if len(non_null_branches) == 1 and isinstance(non_null_branches[0], dict):
                merged_node = non_null_branches[0] | siblings
                if len(branches) > 1:
                    merged_node["nullable"] = True
                return inline_node(merged_node, ancestor_ids)

            node = _simplify_type(node)
            if "anyOf" in node and "oneOf" not in node:
                node["oneOf"] = node.pop("anyOf")
            if isinstance(node.get("properties"), dict):
                node["properties"] = {
                    _escape_reserved_name(name): inline_node(property_schema, ancestor_ids)
                    for name, property_schema in node["properties"].items()
                }
            if isinstance(node.get("required"), list):
                node["required"] = list(map(_escape_reserved_name, node["required"]))
            for keyword in node.keys() & _SUBSCHEMA_KEYWORDS:
                node[keyword] = inline_node(node[keyword], ancestor_ids)
            if node.keys() & {"enum", "oneOf"} and not isinstance(node.get("default", ""), str):
                # gpt-oss's template concatenates this default with a string.
                node["default"] = json.dumps(node["default"], ensure_ascii=False)
            return node

        return inline_node(self.root, (id(self.root),))

    def is_raw_text(self, node: Any) -> bool:
        """Return whether a grammar can enforce `node` on an unquoted value and leave its type unambiguous."""
        return self.get_json_types(node) <= {"string", "null"} and all(
            is_simple_string(branch) or get_string_choices(branch) or branch == {"type": "null"}
            for branch in self.expand_union(node)
        )


def get_constraint_keywords(node: dict[str, Any]) -> set[str]:
    """Return the keywords of `node` that may constrain an instance."""
    return node.keys() - _ANNOTATIONS - set(CONTEXT_KEYWORDS)


def is_simple_string(node: Any) -> bool:
    """Return whether `node` is a string schema with no constraint other than a valid length range."""
    if not isinstance(node, dict) or node.get("type") != "string":
        return False
    has_only_length = get_constraint_keywords(node) <= {"type", "minLength", "maxLength"}
    return has_only_length and _is_valid_range(node.get("minLength", 0), node.get("maxLength", _UNBOUNDED))


def is_simple_array(node: Any) -> bool:
    """Return whether `node` is an array schema with only `items` and a length range that allows an item."""
    if not isinstance(node, dict) or node.get("type") != "array" or not isinstance(node.get("items"), dict):
        return False
    max_items = node.get("maxItems", _UNBOUNDED)
    has_only_length = get_constraint_keywords(node) <= {"type", "items", "minItems", "maxItems"}
    return has_only_length and _is_valid_range(node.get("minItems", 0), max_items) and max_items > 0


def is_simple_object(node: Any) -> bool:
    """Return whether `node` is an object schema that `properties` and `required` fully describe.

    Every property name must also be valid without quotes.
    """
    if not isinstance(node, dict) or node.get("type") != "object" or node.get("additionalProperties"):
        return False
    properties = node.get("properties", {})
    return (
        get_constraint_keywords(node) <= {"type", "properties", "required", "additionalProperties"}
        and ("properties" in node or node.get("additionalProperties") is False)
        and isinstance(properties, dict)
        and all(re.fullmatch(r"[\w.$@-]{1,256}", name) for name in properties)
        and all(isinstance(property_schema, dict) for property_schema in properties.values())
        and declares_required_properties(node)
    )


def declares_required_properties(node: dict[str, Any]) -> bool:
    """Return whether `required` is a list of names that are all in `properties`."""
    required_names = node.get("required", [])
    properties = node.get("properties", {})
    return isinstance(required_names, list) and all(
        isinstance(name, str) and name in properties for name in required_names
    )


def get_string_choices(node: Any) -> list[str]:
    """Return the strings of a `const` or `enum` that is the only constraint of `node`, or else an empty list.

    The list is also empty if a string, written without quotes, could be parsed as a tag or as null.
    """
    if not isinstance(node, dict) or node.get("type", "string") != "string":
        return []
    keywords = get_constraint_keywords(node) - {"type"}
    if keywords == {"const"}:
        values = [node["const"]]
    elif keywords == {"enum"}:
        values = _get_list_items(node, "enum")
    else:
        return []
    return values if all(map(_is_valid_raw_choice, values)) else []


def _simplify_type(node: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with a single `type` if possible, because templates render `enum` and `properties` only then."""
    node = dict(node)
    if isinstance(node.get("const"), str):
        node["enum"] = [node.pop("const")]
    values = [value for value in _get_list_items(node, "enum") if value is not None]
    if "type" not in node and values and all(isinstance(value, str) for value in values):
        node["type"] = ["string", "null"] if None in node["enum"] else "string"
    type_names = [name for name in _get_list_items(node, "type") if name != "null"]
    if len(type_names) == 1:
        if "null" in node["type"]:
            node["nullable"] = True
        node["type"] = type_names[0]
        if values:
            node["enum"] = values
    return node


def _is_valid_raw_choice(value: Any) -> bool:
    if not isinstance(value, str) or len(value) > MAX_FIXED_CHARS:
        return False
    return "<" not in value and value.strip() not in ("null", "None")


def _is_valid_range(minimum: Any, maximum: Any) -> bool:
    return type(minimum) is int and type(maximum) is int and 0 <= minimum <= maximum


def _escape_reserved_name(name: Any) -> Any:
    return name + RESERVED_NAME_SUFFIX if name in _RESERVED_NAMES else name


def _get_list_items(node: dict[str, Any], *keywords: str) -> list[Any]:
    """Concatenate the values of those `keywords` that are lists."""
    return [item for keyword in keywords if isinstance(node.get(keyword), list) for item in node[keyword]]
