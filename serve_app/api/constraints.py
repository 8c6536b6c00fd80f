"""The request fields that select structured output, and their conversion to a `GrammarSpec`."""

from typing import Any, Literal

from msgspec import Struct

from actors.errors import RequestError
from actors.protocol.request import GrammarSpec
from serve_app.api.body import convert_value, make_unsupported_error, to_json_string
from serve_app.chat.conversation import JSON_OBJECT_SCHEMA

JsonSchema = dict[str, Any] | str | bool  # some clients send a schema as a JSON string

_GRAMMAR_TYPES: tuple[Literal["json", "regex", "choice", "grammar"], ...] = ("json", "regex", "choice", "grammar")


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "json"]
    json_schema: dict[str, Any] | None = None
    schema: JsonSchema | None = None  # used by Responses, by Messages, and by some clients with json_object
    description: str | None = None  # used by Responses

    def get_description(self) -> str:
        """Return the description that accompanies the schema. It is meant for the model, not for the grammar."""
        wrapper = self.json_schema or {}
        description = wrapper.get("description") if "schema" in wrapper else None
        return convert_value(description or self.description or "", str, "json_schema.description")

    def to_grammar_spec(self, param: str) -> GrammarSpec | None:
        wrapper = self.json_schema or {}
        schema = wrapper.get("schema", self.schema)
        if schema is None and wrapper.keys() - {"name", "description", "strict", "schema"}:
            schema = wrapper  # `json_schema` is the schema itself, without OpenAI's wrapper
        if self.type == "text":
            if schema is not None:
                raise RequestError(f"`{param}` has a schema, so its type must be json_schema, not text.", param=param)
            return None
        if schema is None and self.type == "json_schema":
            raise RequestError(f"`{param}` has the type json_schema, but no `schema`.", param=param)
        return GrammarSpec("json", JSON_OBJECT_SCHEMA if schema is None else to_json_string(schema))


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's `structured_outputs` field."""

    json: JsonSchema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: bool | None = None
    # These two are ignored, because they request this server's only behavior.
    disable_any_whitespace: bool | None = None
    disable_fallback: bool | None = None

    def to_grammar_specs(self, param_prefix: str) -> dict[str, GrammarSpec]:
        """Return the constraints that are set, keyed by `param_prefix` plus the field name."""
        for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
            if getattr(self, name):
                raise make_unsupported_error(f"`{param_prefix}{name}`", param_prefix + name)
        if self.choice == []:
            param = f"{param_prefix}choice"
            raise RequestError(f"`{param}` is empty; list at least one choice.", param=param)
        specs = {}
        for grammar_type in _GRAMMAR_TYPES:
            value = getattr(self, grammar_type)
            if value is not None:
                specs[param_prefix + grammar_type] = GrammarSpec(grammar_type, to_json_string(value))
        if self.json_object:
            specs[param_prefix + "json_object"] = GrammarSpec("json", JSON_OBJECT_SCHEMA)
        return specs


def select_single_constraint(specs: dict[str, GrammarSpec]) -> GrammarSpec | None:
    """`specs` is keyed by request field. Raise `RequestError` if two of them conflict."""
    if any(spec.grammar_type == "json" and spec.text != JSON_OBJECT_SCHEMA for spec in specs.values()):
        # Clients often enable JSON mode in addition to a schema.
        specs = {name: spec for name, spec in specs.items() if spec.text != JSON_OBJECT_SCHEMA}
    if len(set(specs.values())) > 1:
        names = " and ".join(f"`{name}`" for name in specs)
        raise RequestError(f"{names} each constrain the output; send only one.", param=next(iter(specs)))
    return next(iter(specs.values()), None)
