"""Tool calls about images, from the HTTP app through the engine core, on a tiny Qwen3-VL."""

import json

import pytest
from tokenizers import Tokenizer

from actors.engine.core import EngineCore
from actors.grammar.compiler import compile_grammar
from actors.grammar.matcher import GrammarBackend
from actors.grammar.vocabulary import Vocabulary
from actors.protocol.request import ModelInfo, SequenceOutput
from serve_app.dispatch.generation import Generation, OutputSubscriber
from serve_app.engine_client import READY_STATUS
from tests.api.fake_server import run_server
from tests.image_samples import save_image, to_data_url
from tests.worker.multimodal.vision_models import (
    VISION_MODELS,
    assert_matches_transformers,
    draw_noise,
    run_requests,
    save_vision_spec,
)
from tests.worker.runner_utils import make_runner, make_settings

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '[<|image_pad|>]' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
PARAMETERS = {"type": "object", "properties": {"button": {"enum": ["left", "right"]}}, "required": ["button"]}
TOOL = {"type": "function", "function": {"name": "click", "parameters": PARAMETERS}}


class SynchronousEngineClient:
    """An `EngineClient` that runs each request to its end on the event loop, and keeps the last one's result."""

    def __init__(self, directory):
        settings = {"kv_cache_memory_bytes": 2**22, "max_model_len": 512}
        runner = make_runner(directory, **settings)
        vocab_size = runner.capacity.vocab_size
        self._info = ModelInfo(runner.capacity.max_model_len, vocab_size, fingerprint="")
        self._vocabulary = Vocabulary(directory)
        self._core = EngineCore(runner, make_settings(directory, **settings), GrammarBackend(directory, vocab_size))

    def get_status(self):
        return READY_STATUS

    async def get_model_info(self):
        return self._info

    async def compile_grammar(self, spec, tenant):
        return compile_grammar(spec, self._vocabulary)

    async def submit_request(self, request, cache_policy):
        self.request = request
        (self.completion,) = run_requests(self._core, [request])
        generation = Generation(request)
        generation.append_output(SequenceOutput(0, self.completion.token_ids, "stop", self.completion.logprobs or None))
        return OutputSubscriber(generation)


@pytest.fixture
def reference(smollm_directory, tmp_path):
    tokenizer = Tokenizer.from_file(str(smollm_directory / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|image_pad|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    spec = VISION_MODELS["qwen3-vl"]
    text_config = spec.config["text_config"] | {"vocab_size": tokenizer.get_vocab_size()}
    config = spec.config | {"text_config": text_config, "image_token_id": tokenizer.token_to_id("<|image_pad|>")}
    return save_vision_spec(tmp_path, spec._replace(config=config))


def make_image_part(image):
    return {"type": "image_url", "image_url": {"url": to_data_url(save_image(image))}}


def test_tool_loop_with_images_matches_transformers(reference):
    engine = SynchronousEngineClient(reference.directory)
    images = [draw_noise(0), draw_noise(1, width=20, height=35)]
    messages = [{"role": "user", "content": [make_image_part(images[0]), {"type": "text", "text": "Close it."}]}]
    options = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with run_server({"vision": reference.directory}, {"vision": engine}) as server:

        def request_call(**fields):
            response = server.post_chat(messages=messages, max_tokens=100, **options, **fields)
            assert response.status_code == 200, response.text
            message = response.json()["choices"][0]["message"]
            (call,) = message["tool_calls"]
            assert call["function"]["name"] == "click"
            assert json.loads(call["function"]["arguments"]) in ({"button": "left"}, {"button": "right"})
            return message

        message = request_call()  # without logprobs, so that the engine may jump forward
        call_id = message["tool_calls"][0]["id"]
        messages += [message, {"role": "tool", "tool_call_id": call_id, "content": [make_image_part(images[1])]}]
        request_call(logprobs=True, top_logprobs=5)
    assert engine.completion.num_cached_tokens > engine.request.sequences[0].image_placeholders[0].end
    assert_matches_transformers(reference, images, engine.request, engine.completion)
