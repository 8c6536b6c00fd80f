"""Input processing, submission and output processing, called directly as an in-process API would."""

import asyncio

import pytest

from actors.errors import RequestError
from actors.settings import ModelSettings
from serve_app.chat.conversation import Conversation, Message
from serve_app.processing.input_processor import process_chat_request, process_completion_request
from serve_app.processing.params import GenerationParams
from serve_app.processing.prompts import tokenize_prompts
from serve_app.processing.served_model import ServedModel
from serve_app.processing.submission import submit_request
from tests.processing.fake_engine import FakeEngineClient


@pytest.fixture(scope="module")
def model(smollm_directory):
    served_model = ServedModel(ModelSettings(model=str(smollm_directory)), FakeEngineClient(smollm_directory))
    served_model.start_loading()
    return asyncio.run(served_model.wait_until_ready())


async def generate_choices(request):
    response = await submit_request(request, "request-id")
    try:
        return await response.read_all()
    finally:
        response.close()


def test_submit_request_generates_chat_response_without_http(model):
    model.engine_client.set_output("Paris. END unseen")
    conversation = Conversation([Message("user", "The capital of France?")])
    request = process_chat_request(model, GenerationParams(stop=" END"), conversation, max_tokens=20)
    (choice,) = asyncio.run(generate_choices(request))
    assert choice.events == [("content", "Paris.")]
    assert choice.finish_reason == "stop"
    assert model.engine_client.prompt_text.endswith("The capital of France?<|im_end|>\n<|im_start|>assistant\n")


def test_submit_request_generates_completion_batch_without_http(model):
    model.engine_client.set_output("a b c", "d e f")
    prompts = tokenize_prompts(model, ["x", [50, 51]], n=1, add_special_tokens=True)
    request = process_completion_request(model, GenerationParams(), prompts, max_tokens=2)
    choices = asyncio.run(generate_choices(request))
    assert [choice.events for choice in choices] == [[("content", "a b")], [("content", "d e")]]
    assert [choice.finish_reason for choice in choices] == ["length", "length"]


@pytest.mark.parametrize(
    ("token_id", "expected"), [(-7, "the token id -7"), (10**5000, "a token id")], ids=["-7", "huge"]
)
def test_process_completion_request_rejects_token_id_outside_vocabulary(model, token_id, expected):
    with pytest.raises(RequestError, match=f"`prompt` contains {expected}, which is outside"):
        process_completion_request(model, GenerationParams(), [[token_id]], max_tokens=1)
