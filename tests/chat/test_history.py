"""Every history that OpenAI's or Anthropic's API accepts must render on every template, with all its content."""

import itertools
import random
import re

import pytest

from actors.multimodal.prompt_format import Gemma3Format, Gemma4Format, QwenFormat
from actors.protocol.request import ImageInput
from actors.settings import ModelSettings
from serve_app.chat.conversation import Conversation, ImagePart, Message, ToolCall, join_contents
from serve_app.chat.renderer import ChatRenderer
from tests.chat.families import FORMATS_BY_TEMPLATE, WEATHER_TOOL, CheckpointFixture, get_renderer, get_tokenizer

MARKER_PATTERN = re.compile(r"@\d+@")
# Like Gemma 3's: no system or tool role, and strict alternation. Like SmolVLM's first: no string content.
STRICT_TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('Roles must alternate.') if m.role != loop.cycle('user', 'assistant') }}"
    "<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)
IMAGE_TOKENS = (
    "<|image_pad|> <|vision_start|> <|vision_end|> <|image|> <|image> <image|> <start_of_image> <image_soft_token>"
)


class HistoryGenerator:
    """Each text that must reach the prompt is a unique marker. Each image has a unique width."""

    def __init__(self, seed, has_images=False):
        self.random = random.Random(seed)
        self.markers = []
        self.images_by_part = {}
        self._has_images = has_images
        self._call_ids = itertools.count()

    def generate_conversation(self):
        messages = []
        for _ in range(self.random.randint(1, 7)):
            role = self.random.choice(["system", "developer", "user", "user", "assistant", "assistant", "tool", "tool"])
            if role == "tool":
                messages += self._generate_tool_loop()
            elif role == "assistant":
                messages.append(Message(role, self._generate_text(), self.random.choice(["", "Hm."])))
            else:
                messages.append(Message(role, self._generate_content()))
        return Conversation(messages, tools=self.random.choice([[], [WEATHER_TOOL]]))

    def _generate_tool_loop(self):
        calls = [
            ToolCall(f"call_{next(self._call_ids)}", "weather", f'{{"city": "{self._generate_text()}"}}')
            for _ in range(self.random.randint(1, 3))
        ]
        results = [Message("tool", self._generate_content(), tool_call_id=call.id) for call in calls]
        self.random.shuffle(results)
        if self.random.random() < 0.2:  # Responses allows a message between a call and its result
            results.insert(0, Message(self.random.choice(["user", "developer"]), self._generate_content()))
        return [Message("assistant", self._generate_text(), self.random.choice(["", "Hm."]), calls), *results]

    def _generate_text(self):
        if self.random.random() < 0.25:
            return ""
        self.markers.append(f"@{len(self.markers)}@")
        return self.markers[-1]

    def _generate_content(self):
        parts = [self._generate_text()]
        while self._has_images and self.random.random() < 0.4:
            part = ImagePart(b"")
            index = len(self.images_by_part)
            self.images_by_part[part] = ImageInput(bytes([index]), b"", 32 * (index + 1), 32)
            parts += [part, self.random.choice(["", f"#{index}# {IMAGE_TOKENS} <|image_pad|"])]
        return join_contents(parts, "")


@pytest.mark.parametrize("name", [*FORMATS_BY_TEMPLATE, "strict"])
def test_random_history_renders_each_text_once(shared_data_directory, name):
    if name == "strict":
        renderer = get_renderer("generic", STRICT_TEMPLATE)
        tokenizer = get_tokenizer("generic")
    else:
        checkpoint = CheckpointFixture(shared_data_directory, name)
        renderer = checkpoint.renderer
        tokenizer = checkpoint.tokenizer
    for seed in range(150):
        generator = HistoryGenerator(seed)
        conversation = generator.generate_conversation()
        text = tokenizer.decode(renderer.render_conversation(conversation).prompt_token_ids)
        assert sorted(MARKER_PATTERN.findall(text)) == sorted(generator.markers), (conversation.messages, text)


@pytest.mark.parametrize(
    ("name", "format_class", "image_token"),
    [
        ("qwen3.5-27b", QwenFormat, "<|image_pad|>"),
        ("gemma-4-26b-a4b", Gemma4Format, "<|image|>"),
        ("strict", Gemma3Format, "<image_soft_token>"),
    ],
)
def test_random_history_renders_each_image_at_its_position(shared_data_directory, name, format_class, image_token):
    family, _ = FORMATS_BY_TEMPLATE.get(name, ("generic", None))
    tokenizer = get_tokenizer.__wrapped__(family)
    tokenizer.add_tokens(IMAGE_TOKENS.split(), special_tokens=True)
    config = {
        "image_token_id": tokenizer.convert_tokens_to_ids(image_token),
        "vision_config": {"patch_size": 16, "spatial_merge_size": 2},
        "mm_tokens_per_image": 4,
    }
    image_format = format_class(config, {"max_soft_tokens": 70})
    template = (
        STRICT_TEMPLATE if name == "strict" else str(shared_data_directory / f"models/{name}/chat_template.jinja")
    )
    renderer = ChatRenderer(tokenizer, ModelSettings(model="m", chat_template=template), image_format)
    for seed in range(60):
        generator = HistoryGenerator(seed, has_images=True)
        conversation = generator.generate_conversation()
        rendered = renderer.render_conversation(conversation, images_by_part=generator.images_by_part)
        token_ids = rendered.prompt_token_ids
        text = tokenizer.decode(token_ids)
        assert sorted(MARKER_PATTERN.findall(text)) == sorted(generator.markers)
        assert len(rendered.image_placeholders) == len(conversation.images)
        for placeholder in rendered.image_placeholders:
            image = rendered.images[placeholder.image_index]
            expected_token_ids = [config["image_token_id"]] * image_format.get_token_grid(image).num_tokens
            assert token_ids[placeholder.start : placeholder.end] == expected_token_ids
            label = f"#{image.digest[0]}#"
            assert label not in text or label in tokenizer.decode(token_ids[placeholder.end : placeholder.end + 25])


def test_tool_result_image_matches_transformers_on_qwen(shared_data_directory):
    checkpoint = CheckpointFixture(shared_data_directory, "qwen3.5-27b")
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
    expected = checkpoint.render_reference(
        [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": [{"type": "text", "text": "Here:"}, {"type": "image"}]},
        ],
        add_generation_prompt=True,
        tokenize=False,
    )
    messages = [
        Message("user", "Look."),
        Message("assistant", tool_calls=[ToolCall("1", "look", "{}")]),
        Message("tool", ("Here:", ImagePart(b"")), tool_call_id="1"),
    ]
    assert checkpoint.renderer._render_text(Conversation(messages))[0] == expected


@pytest.mark.parametrize(
    ("roles", "expected_text"),
    [
        ("user user", "[INST]0\n\n1[/INST]"),
        ("assistant user", "[INST][/INST]0</s>[INST]1[/INST]"),
        ("system", "[INST]0[/INST]"),
        ("user assistant assistant user", "[INST]0[/INST]1\n\n2</s>[INST]3[/INST]"),
    ],
)
def test_history_alternates_roles_for_mistral(shared_data_directory, roles, expected_text):
    checkpoint = CheckpointFixture(shared_data_directory, "mistral-nemo-instruct-2407")
    messages = [Message(role, str(index)) for index, role in enumerate(roles.split())]
    assert checkpoint.render_text(messages) == "<s>" + expected_text
