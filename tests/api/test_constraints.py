"""The request fields that select structured output."""

import json

import openai
import pydantic
import pytest

from actors.protocol.request import MAX_SPEC_CHARS, GrammarSpec
from tests.api.fake_server import USER_MESSAGES, assert_error_response, run_server
from tests.api.tool_samples import (
    City,
)
from tests.processing.fake_engine import (
    GRAMMAR_END,
)

SCHEMA = {"type": "object", "properties": {"why": {"type": "string"}, "answer": {"type": "integer"}}}
SCHEMA_SPEC = GrammarSpec("json", json.dumps(SCHEMA, separators=(",", ":")))


@pytest.mark.parametrize(
    ("fields", "spec"),
    [
        ({"response_format": {"type": "json_object"}}, GrammarSpec("json", '{"type": "object"}')),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, SCHEMA_SPEC),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}, SCHEMA_SPEC),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, SCHEMA_SPEC),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, SCHEMA_SPEC),
        ({"guided_json": SCHEMA_SPEC.text}, SCHEMA_SPEC),
        ({"guided_json": {}}, GrammarSpec("json", "{}")),
        ({"guided_json": False}, GrammarSpec("json", "false")),
        ({"guided_regex": "a+"}, GrammarSpec("regex", "a+")),
        ({"guided_choice": ["b", "a"]}, GrammarSpec("choice", '["b","a"]')),
        ({"guided_grammar": 'start: "a"'}, GrammarSpec("grammar", 'start: "a"')),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, SCHEMA_SPEC),
        ({"structured_outputs": {"choice": ["a"]}}, GrammarSpec("choice", '["a"]')),
        ({"response_format": {"type": "text"}}, None),
    ],
)
@pytest.mark.parametrize("method", ["post_chat", "post_completion"])
def test_constraint_reaches_each_choice(server, engine, fields, spec, method):
    assert getattr(server, method)(n=2, **fields).status_code == 200
    assert engine.grammar_spec == spec
    assert [bool(choice.grammar) for choice in engine.request.sequences] == [bool(spec)] * 2


def test_constraint_size_limit_precedes_parsing(server):
    assert "the limit is" in assert_error_response(server.post_chat(guided_json="[" * (MAX_SPEC_CHARS + 1)))["message"]


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_constraint_field_is_rejected_by_other_apis(server, path):
    prompt = {"input": "hi"} if path == "/v1/responses" else {"messages": USER_MESSAGES}
    response = server.post(path, **prompt, guided_regex="a")
    assert response.status_code == 400
    assert "guided_regex" in response.json()["error"]["message"]


def test_constraint_schema_is_rendered_unless_disabled(server, engine):
    server.post_chat(guided_json=SCHEMA)
    assert '"why"' in engine.prompt_text
    server.post_chat(guided_json=SCHEMA, schema_in_prompt=False)
    assert '"why"' not in engine.prompt_text
    server.post_chat(response_format={"type": "json_object"})
    assert "JSON object" in engine.prompt_text
    assert "{" not in engine.prompt_text  # a small model would copy a schema


def test_constraint_disables_stop_strings_but_not_max_tokens(server, engine):
    class Explanation(pydantic.BaseModel):
        why: str

    engine.set_output(['{"why": "a, b"}', GRAMMAR_END])
    request = {"model": "small", "messages": USER_MESSAGES, "response_format": Explanation}
    assert server.openai.chat.completions.parse(**request, stop=[","]).choices[0].message.parsed == Explanation(
        why="a, b"
    )
    assert server.post_completion(guided_json=SCHEMA, stop=",").json()["choices"][0]["text"] == '{"why": "a, b"}'
    with pytest.raises(openai.LengthFinishReasonError):
        server.openai.chat.completions.parse(**request, max_tokens=3)


def test_constraint_works_with_sdk_parse_helpers(server, engine):
    engine.set_output(['{"city": "Köln"}', GRAMMAR_END])
    assert server.openai.responses.parse(model="small", input="hi", text_format=City).output_parsed.city == "Köln"
    assert json.loads(engine.grammar_spec.text)["required"] == ["city"]
    engine.grammar_spec = None
    result = server.anthropic.messages.parse(model="small", messages=USER_MESSAGES, max_tokens=99, output_format=City)
    assert result.parsed_output.city == "Köln"
    assert json.loads(engine.grammar_spec.text)["required"] == ["city"]


def test_constraint_is_compiled_for_tenant_of_api_key(smollm_directory):
    tenants = set()
    with run_server({"m": smollm_directory}, api_keys=["key-one", "key-two"]) as server:
        engine = server.engine_clients["m"]
        for key in ("key-one", "key-two"):
            assert server.post_chat(headers={"x-api-key": key}, guided_choice=["ok"]).is_success
            assert engine.grammar_spec.grammar_type == "choice"
            assert engine.compile_tenant == engine.request.tenant
            tenants.add(engine.compile_tenant)
    assert len(tenants) == 2
