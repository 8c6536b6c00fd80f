"""SmolVLM's real weights behind a real server, against transformers' greedy text."""

import base64
import json
from functools import cache

import anthropic
import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.harness.servers import run_headrace
from tests.image_samples import save_image, to_data_url

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR_OPTIONS = {"size": {"longest_edge": 1024}}  # 3 tiles, where the default of 2048 gives 9
MAX_TOKENS = 24
QUESTION = "What shape is in this image, and what color is it?"


def draw_shape(color, shape):
    image = Image.new("RGB", (600, 300), "white")
    draw = ImageDraw.Draw(image)
    if shape == "circle":
        draw.ellipse((190, 40, 410, 260), fill=color)
    elif shape == "square":
        draw.rectangle((200, 50, 400, 250), fill=color)
    else:
        draw.polygon([(300, 40), (180, 260), (420, 260)], fill=color)
    return image


@pytest.fixture(scope="module")
def server_url():
    model_settings = {"model": MODEL, "dtype": "float32", "mm_processor_kwargs": PROCESSOR_OPTIONS}
    with run_headrace(model_settings, {"response_cache": {"enabled": False}}, dashboard=False) as server:
        yield server.url


@pytest.fixture(scope="module")
def generate_reference():
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)

    @cache
    def generate(shapes, question):
        content = [*({"type": "image"} for _ in shapes), {"type": "text", "text": question}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [draw_shape(*shape) for shape in shapes]
        inputs = processor(text=prompt, images=images, return_tensors="pt", **PROCESSOR_OPTIONS)
        num_prompt_tokens = inputs["input_ids"].shape[1]
        token_ids = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, num_prompt_tokens:]
        return processor.decode(token_ids, skip_special_tokens=True).strip(), num_prompt_tokens

    return generate


def call_chat(url, files, question, detail="auto", **options):
    content = [{"type": "image_url", "image_url": {"url": to_data_url(file), "detail": detail}} for file in files]
    response = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": [*content, {"type": "text", "text": question}]}],
        temperature=0,
        max_tokens=MAX_TOKENS,
        **options,
    )
    return response.choices[0].message.content.strip(), response.usage.prompt_tokens


def call_responses(url, files, question):
    content = [{"type": "input_image", "image_url": to_data_url(file)} for file in files]
    response = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses.create(
        model=MODEL,
        input=[{"role": "user", "content": [*content, {"type": "input_text", "text": question}]}],
        temperature=0,
        max_output_tokens=MAX_TOKENS,
    )
    return response.output_text.strip(), response.usage.input_tokens


def call_messages(url, files, question):
    sources = [{"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()} for file in files]
    content = [{"type": "image", "source": source} for source in sources]
    response = anthropic.Anthropic(base_url=url, api_key="none").messages.create(
        model=MODEL,
        messages=[{"role": "user", "content": [*content, {"type": "text", "text": question}]}],
        max_tokens=MAX_TOKENS,
        extra_body={"temperature": 0},
    )
    usage = response.usage
    return response.content[0].text.strip(), usage.input_tokens + (usage.cache_read_input_tokens or 0)


@pytest.mark.parametrize("call_api", [call_chat, call_responses, call_messages])
@pytest.mark.parametrize(
    ("shapes", "question"),
    [((("red", "circle"),), QUESTION), ((("blue", "square"), ("red", "circle")), "Describe both images.")],
    ids=["one image", "two images"],
)
def test_smolvlm_matches_transformers_greedy_text(server_url, generate_reference, call_api, shapes, question):
    files = [save_image(draw_shape(*shape)) for shape in shapes]
    assert call_api(server_url, files, question) == generate_reference(shapes, question)


def test_smolvlm_follows_json_schema_about_image(server_url):
    schema = {
        "type": "object",
        "properties": {"color": {"enum": ["red", "blue", "green"]}},
        "required": ["color"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "color", "schema": schema}}
    for color in ("red", "blue"):
        files = [save_image(draw_shape(color, "square"))]
        text, _ = call_chat(server_url, files, "What color is the shape?", "low", response_format=response_format)
        assert json.loads(text)["color"] == color


@pytest.mark.parametrize(("color", "shape"), [("red", "circle"), ("blue", "square"), ("green", "triangle")])
def test_smolvlm_names_color_and_shape(server_url, color, shape):
    files = [save_image(draw_shape(color, shape).crop((150, 0, 450, 300)))]  # one tile would distort a wide image
    assert color in call_chat(server_url, files, "What color is the shape?", detail="low")[0].lower()
    assert shape in call_chat(server_url, files, "What is the name of the shape?", detail="low")[0].lower()
