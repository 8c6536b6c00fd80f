"""The unmodified config.yaml, with the real model."""

import json
import re
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest

from benchmarks.harness.polling import wait_until
from benchmarks.harness.servers import ROOT
from tests.cluster.cluster import BYPASS_CACHE_HEADERS
from tests.conftest import DEFAULT_MODEL

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
CITY_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


class Location(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    is_capital: bool


@pytest.fixture(scope="module")
def client(cluster):
    cluster.deploy_default_config()
    return cluster.create_openai_client()


def test_openai_sdk_streaming_matches_non_streaming(client):
    request = {"model": DEFAULT_MODEL, "messages": MESSAGES, "temperature": 0, "max_tokens": 40}
    expected = client.chat.completions.create(**request, extra_headers=BYPASS_CACHE_HEADERS).choices[0]
    with client.chat.completions.stream(**request, extra_headers=BYPASS_CACHE_HEADERS) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert "Paris" in expected.message.content
    assert (streamed.message.content, streamed.finish_reason) == (expected.message.content, "stop")
    assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]


def test_structured_output_parses_for_each_choice(client):
    completion = client.chat.completions.parse(
        model=DEFAULT_MODEL, messages=MESSAGES, response_format=Location, n=2, seed=1
    )
    assert [type(choice.message.parsed) for choice in completion.choices] == [Location, Location]


def test_stored_response_is_continued_and_deleted(client):
    options = {"model": DEFAULT_MODEL, "temperature": 0, "max_output_tokens": 8}
    first = client.responses.create(input=QUESTION, **options)
    second = client.responses.create(input="Why?", previous_response_id=first.id, **options)
    assert second.usage.input_tokens > first.usage.total_tokens
    assert client.responses.retrieve(first.id).output_text == first.output_text
    client.responses.create(input=[{"type": "item_reference", "id": first.output[0].id}, *MESSAGES], **options)
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_unique_items_are_distinct_when_model_would_repeat(client):
    messages = [{"role": "user", "content": 'Repeat this exactly: ["red", "red", "red", "red"]'}]
    schema = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 4, "maxItems": 4}

    def count_distinct_items(schema):
        body = {"guided_json": schema, "schema_in_prompt": False}
        completion = client.chat.completions.create(
            model=DEFAULT_MODEL, messages=messages, temperature=0, extra_body=body
        )
        return len(set(json.loads(completion.choices[0].message.content)))

    assert count_distinct_items(schema) < count_distinct_items(schema | {"uniqueItems": True}) == 4


def test_bad_word_is_not_generated(client):
    request = {"model": DEFAULT_MODEL, "messages": MESSAGES, "temperature": 0, "max_tokens": 12}
    assert "Paris" in client.chat.completions.create(**request).choices[0].message.content
    completion = client.chat.completions.create(
        **request, extra_body={"bad_words": ["Paris"], "return_token_ids": True}
    )
    assert len(completion.choices[0].token_ids) == completion.usage.completion_tokens
    assert "Paris" not in completion.choices[0].message.content


def test_outlines_client_supports_each_output_type(client):
    import outlines  # the import takes seconds, which would delay test collection

    sampling = {"temperature": 0, "max_tokens": 60}
    model = outlines.from_vllm(client, DEFAULT_MODEL)
    assert model(QUESTION, Literal["Paris", "Rome"], **sampling) in ("Paris", "Rome")
    assert re.fullmatch("[0-9]{4}", model(QUESTION, outlines.types.Regex("[0-9]{4}"), **sampling))
    assert model(QUESTION, outlines.types.CFG('start: "It is " ("Paris" | "Rome")'), **sampling).startswith("It is ")
    assert Location.model_validate_json("".join(model.stream(QUESTION, Location, **sampling)))
    assert Location.model_validate_json(outlines.from_openai(client, DEFAULT_MODEL)(QUESTION, Location, **sampling))


def test_choice_constraint_applies_to_each_sample(client):
    choices = ["The capital is Paris.", "The capital is Paris, of course.", "Rome"]
    constraint = {"structured_outputs": {"choice": choices}}
    completion = client.chat.completions.create(
        model=DEFAULT_MODEL, messages=MESSAGES, n=4, seed=1, extra_body=constraint
    )
    assert {choice.message.content for choice in completion.choices} <= set(choices)
    assert {choice.finish_reason for choice in completion.choices} == {"stop"}


def test_invalid_schema_returns_400_when_streaming(client, cluster):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "int"}}}
    body = {"model": DEFAULT_MODEL, "messages": MESSAGES, "stream": True, "response_format": response_format}
    response = cluster.post(body, path="/v1/chat/completions")
    assert response.status_code == 400
    assert "int" in response.json()["error"]["message"]


def test_openai_sdk_runs_tool_loop(client):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY_SCHEMA}}]
    request = {"model": DEFAULT_MODEL, "tools": tools, "temperature": 0, "max_tokens": 60}
    tool_choice = {"type": "function", "function": {"name": "weather"}}
    message = client.chat.completions.create(messages=MESSAGES, tool_choice=tool_choice, **request).choices[0].message
    (tool_call,) = message.tool_calls
    assert json.loads(tool_call.function.arguments)["city"] in ("Paris", "Rome")
    history = [*MESSAGES, message, {"role": "tool", "tool_call_id": tool_call.id, "content": "Sunny"}]
    assert client.chat.completions.create(messages=history, tool_choice="none", **request).choices[0].message.content


def test_anthropic_sdk_streams_tool_call(client, cluster):
    anthropic_client = anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0)
    with anthropic_client.messages.stream(
        model=DEFAULT_MODEL,
        messages=MESSAGES,
        tools=[{"name": "weather", "input_schema": CITY_SCHEMA}],
        tool_choice={"type": "tool", "name": "weather"},
        max_tokens=60,
        extra_body={"temperature": 0},
    ) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    assert message.content[-1].input["city"] in ("Paris", "Rome")


def test_response_cache_hits_across_apis(client):
    messages = [{"role": "user", "content": "Name a fruit."}]
    request = {"model": DEFAULT_MODEL, "temperature": 0}
    first = client.chat.completions.with_raw_response.create(messages=messages, max_tokens=9, **request)
    second = client.responses.with_raw_response.create(input=messages, max_output_tokens=9, **request)
    assert (first.headers["x-cache"], second.headers["x-cache"]) == ("miss", "hit")
    assert second.parse().output_text == first.parse().choices[0].message.content


def test_ingress_has_small_rss_and_does_not_load_torch(client, cluster):
    (ingress,) = cluster.server.find_processes_by_title("headrace:Ingress")
    assert not [mapping.path for mapping in ingress.memory_maps() if "libtorch" in mapping.path]
    assert ingress.memory_info().rss < 370e6  # of which 70 MB is pandas, which Serve imports if it is installed


def test_metrics_include_every_name_in_grafana_dashboard(client, cluster):
    (dashboard_path,) = ROOT.glob("k8s/**/*dashboard*.json")
    metric_names = set(re.findall(r"(?:vllm|headrace):\w+", dashboard_path.read_text()))
    assert len(metric_names) > 10
    wait_until(lambda: cluster.get_metrics()["vllm:generation_tokens_total"])
    assert metric_names <= set(re.findall(r"^[\w:]+", httpx.get(f"{cluster.url}/metrics").text, re.MULTILINE))


def test_log_has_load_progress_and_no_prompt_text(client, cluster):
    log = cluster.server.read_log()
    assert "Loaded 30 of 30 layers" in log
    assert "France" not in log
