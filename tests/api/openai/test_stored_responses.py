"""`previous_response_id`, `item_reference` and /v1/responses/{id}."""

import asyncio

import openai
import pytest
from openai.types.responses import ResponseItemList

from actors.settings import StoredResponseSettings
from actors.stored_responses import StoredItem, StoredResponse, StoredResponses
from serve_app.api import limits
from tests.api.fake_server import assert_error_response, parse_sse_events, run_server
from tests.api.tool_samples import RESPONSES_TOOLS, TOOL_CALL_OUTPUT
from tests.image_samples import draw_quadrants, save_image, to_data_url

PATH = "/v1/responses"


@pytest.mark.parametrize("stream", [False, True])
def test_stored_history_renders_same_prompt_as_explicit_history(reasoning_server, reasoning_engine, stream):
    reasoning_engine.set_output(TOOL_CALL_OUTPUT)
    question = {"role": "user", "content": "Weather?"}
    response = reasoning_server.post(PATH, input=[question], instructions="Old.", tools=RESPONSES_TOOLS, stream=stream)
    first = parse_sse_events(response)[-1]["response"] if stream else response.json()
    assert reasoning_server.http.get(f"{PATH}/{first['id']}").json() == first
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": "rain"} for item in first["output"][2:]
    ]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = []
    for fields in (
        {"input": [question, *first["output"], *results]},
        {"input": results, "previous_response_id": first["id"]},
        {"input": [question, *references, *results]},
        {"input": [question, *({"id": item["id"]} for item in first["output"]), *results]},
    ):
        assert reasoning_server.post(PATH, tools=RESPONSES_TOOLS, **fields).status_code == 200
        prompts.append(reasoning_engine.prompt_text)
    assert len(set(prompts)) == 1


def test_response_outlives_the_one_that_it_continues(server, engine):
    responses = server.openai.responses
    first = responses.create(model="small", input="one")
    second = responses.create(model="small", input="two", previous_response_id=first.id)
    assert second.previous_response_id == first.id
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    responses.create(model="small", input="three", previous_response_id=second.id)
    assert all(f"user\n{text}" in engine.prompt_text for text in ("one", "two", "three"))
    assert [item.content[0].text for item in responses.input_items.list(second.id, limit=2)] == ["two", "ok", "one"]
    page = server.http.get(f"{PATH}/{second.id}/input_items?order=asc").json()
    assert page["data"][0]["content"][0]["text"] == "one"
    ResponseItemList.model_validate(page)


def test_input_is_optional_only_with_previous_response(server, engine):
    response_id = server.post(PATH, input="one").json()["id"]
    assert server.post(PATH, input=[], previous_response_id=response_id).status_code == 200
    assert "user\none" in engine.prompt_text
    assert assert_error_response(server.post(PATH, input=[]))["param"] == "input"


def test_foreign_id_gets_same_404_as_deleted_id(smollm_directory):
    with run_server({"small": smollm_directory}, api_keys=["owner", "other"]) as server:
        owner = {"x-api-key": "owner"}
        response = server.post(PATH, owner, input="hi").json()
        url = f"{PATH}/{response['id']}"

        def collect_errors(headers):
            results = [
                server.post(PATH, headers, input="hi", previous_response_id=response["id"]),
                server.post(PATH, headers, input=[{"type": "item_reference", "id": response["output"][0]["id"]}]),
                server.http.get(url, headers=headers),
                server.http.get(f"{url}/input_items", headers=headers),
                server.http.delete(url, headers=headers),
            ]
            return [assert_error_response(result, 404) for result in results]

        foreign_errors = collect_errors({"x-api-key": "other"})
        assert server.http.delete(url, headers=owner).json()["deleted"]
        assert collect_errors(owner) == foreign_errors


def test_store_false_keeps_nothing(server):
    response = server.post(PATH, input="hi", store=False).json()
    assert response["store"] is False
    assert_error_response(server.http.get(f"{PATH}/{response['id']}"), 404)
    assert_error_response(server.post(PATH, input=[{"id": response["output"][0]["id"]}]), 404)


def test_stored_image_reaches_engine_and_counts_against_max_bytes(vision_directory):
    image_url = to_data_url(save_image(draw_quadrants(), compress_level=0))
    settings = {"max_bytes": len(image_url) * 3 // 2}
    with run_server({"vision": vision_directory}, stored_responses=settings) as server:

        def send_image(text):
            content = [{"type": "input_image", "image_url": image_url}, {"type": "input_text", "text": text}]
            return server.post(PATH, input=[{"role": "user", "content": content}]).json()["id"]

        first_id = send_image("one")
        assert server.post(PATH, input="And?", previous_response_id=first_id, store=False).status_code == 200
        assert len(server.engine_clients["vision"].request.images) == 1
        send_image("two")
        assert_error_response(server.http.get(f"{PATH}/{first_id}"), 404)


def test_references_cannot_exceed_body_limit(server, monkeypatch):
    item_id = server.post(PATH, input="hi").json()["output"][0]["id"]
    monkeypatch.setattr(limits, "MAX_BODY_BYTES_WITH_IMAGES", 1000)
    assert_error_response(server.post(PATH, input=[{"id": item_id}] * 20), 413)


def make_response(*item_ids):
    return StoredResponse(b"{}", [StoredItem(item_id, b"x" * 10_000) for item_id in item_ids], [])


def test_storage_shares_items_and_evicts_from_largest_tenant():
    async def run_scenario():
        storage = StoredResponses(StoredResponseSettings(max_bytes=50_000))
        assert await storage.put_response("quiet", "kept", make_response("a"))
        for index in range(5):
            assert await storage.put_response("busy", f"shared{index}", make_response("a", "b"))
        assert await storage.get_response("busy", "shared0")
        for index in range(10):
            assert await storage.put_response("busy", f"new{index}", make_response(f"item{index}"))
            assert storage.num_bytes <= 50_000
        assert await storage.get_items("busy", ["a"]) == [None]
        assert not await storage.put_response("busy", "oversized", make_response(*"abcde"))
        assert await storage.get_response("quiet", "kept")

    asyncio.run(run_scenario())


def test_storage_frees_expired_response_without_a_request():
    async def run_scenario():
        storage = StoredResponses(StoredResponseSettings(ttl_s=0.01))
        assert await storage.put_response("", "id", make_response("a"))
        await asyncio.sleep(0.02)
        assert storage.num_bytes == 0
        assert await storage.get_response("", "id") is None

    asyncio.run(run_scenario())


def test_storage_does_not_scan_items_that_share_an_id():
    comparisons = []

    class CountingBytes(bytes):
        __hash__ = bytes.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return bytes.__eq__(self, other)

    async def run_scenario():
        storage = StoredResponses(StoredResponseSettings())
        items = [StoredItem("__fake_id__", CountingBytes(b"%d" % index)) for index in range(200)]
        assert await storage.put_response("", "id", StoredResponse(b"{}", items, []))
        assert (await storage.get_items("", ["__fake_id__"]))[0] is items[0]
        assert await storage.delete_response("", "id")
        assert storage.num_bytes == 0

    asyncio.run(run_scenario())
    assert len(comparisons) < 200
